"""Fits on a cluster of two processes, against the same fits in this one."""

import gc
import os
import signal
import threading
import time

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning

from maxmargin import SVC, SVDD, SVR, NotSeparableError, NuSVC, NuSVR, OneClassSVM
from maxmargin.backends.cluster.shared_kernel import SharedKernel
from maxmargin.estimators.base import model_of
from maxmargin.kernels import Polynomial
from tests.clusters import (  # noqa: F401
    assert_same_optimum,
    at_random,
    client,
    in_chunks,
    labelled_rows,
    sorted_by_class,
)

pytest.importorskip("distributed")
pytestmark = pytest.mark.usefixtures("client")


def scores(model, X):
    return getattr(model, "decision_function", model.predict)(X)


@pytest.fixture
def at_round(monkeypatch):
    """Arranges for an action in the middle of the next fit, and lists that fit's violations."""
    from maxmargin.backends.cluster.backend import ClusterBackend

    def arrange(number, action):
        violations, block, survey = [], ClusterBackend.block, ClusterBackend.survey
        latest = []

        def noting(self, *arguments):
            latest[:] = [survey(self, *arguments)]
            return latest[0]

        def counting(self, variables):
            violations.append(latest[0].violation)
            if len(violations) == number:
                action()
            return block(self, variables)

        monkeypatch.setattr(ClusterBackend, "survey", noting)
        monkeypatch.setattr(ClusterBackend, "block", counting)
        return violations

    return arrange


@pytest.mark.parametrize(
    "model",
    [
        SVC(C=10),
        SVC(kernel="linear"),
        SVC(kernel="poly", degree=2, coef0=1, C=0.1),
        SVC(tol=1e-8),
        NuSVC(nu=0.3),
        SVR(),
        NuSVR(nu=0.3),
        OneClassSVM(nu=0.2),
        SVDD(nu=0.2),
    ],
    ids=repr,
)
def test_every_formulation_reaches_the_local_optimum_on_sorted_uneven_shards(model):
    X, labels, target = sorted_by_class(5000)
    y = labels if is_classifier(model) else target
    spread = clone(model).fit(in_chunks(X, (2500, 0, 1700, 800)), in_chunks(y, 3))
    local = clone(model).fit(X, y)
    assert_same_optimum(spread, local)
    assert spread._gamma == pytest.approx(local._gamma, rel=1e-12)
    assert spread.shape_fit_ == X.shape
    np.testing.assert_array_equal(spread.support_vectors_, X[spread.support_])
    np.testing.assert_allclose(scores(spread, X[::50]), scores(local, X[::50]), atol=0.02)


def test_the_certificate_holds_for_the_model_when_tiles_are_skipped():
    X, y, _ = sorted_by_class(10_000)
    model = SVC(C=3, gamma=6).fit(in_chunks(X), in_chunks(y))
    sign, beta = 2.0 * y - 1, np.zeros(len(y))
    beta[model.support_] = model.dual_coef_[0]
    residual = sign - model.decision_function(X)
    rise, fall = residual[beta < 3 * y].max(), residual[beta > 3 * (y - 1)].min()
    assert rise - fall <= model.certificate_.kkt_violation + 1e-12 <= 1e-3
    assert abs(beta.sum()) < 1e-9


def test_frames_of_unknown_size_with_weights_and_named_classes():
    import dask.dataframe as dd
    import pandas as pd

    X, labels, _ = sorted_by_class(900, classes=4)
    weight = np.random.default_rng(1).integers(0, 3, 900) * (labels != 1)
    table = pd.DataFrame(X, columns=list("abcd")).assign(y=[f"c{k}" for k in labels], w=weight)
    frame = dd.from_pandas(table.assign(at=range(900)), npartitions=9)
    frame, table = frame[frame["at"] >= 150], table[150:]
    model, columns = SVC(class_weight="balanced", tol=1e-6), list("abcd")
    spread = clone(model).fit(frame[columns], frame["y"], frame["w"])
    local = clone(model).fit(table[columns], table["y"], table["w"])
    assert_same_optimum(spread, local)
    assert spread.classes_.tolist() == ["c0", "c2", "c3"]
    assert spread.feature_names_in_.tolist() == columns
    np.testing.assert_array_equal(spread.support_, local.support_)
    np.testing.assert_allclose(spread.dual_coef_, local.dual_coef_, atol=1e-3)
    lazy = spread.predict(frame[columns])
    np.testing.assert_array_equal(lazy.compute(), local.predict(table[columns]))


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_sparse_shards_with_several_targets(kernel):
    X = sp.random_array((2400, 600), density=0.01, format="csr", rng=0)
    y = X @ np.random.default_rng(0).normal(size=(600, 2))
    spread = SVR(kernel=kernel, C=0.3).fit(in_chunks(X), y)
    local = SVR(kernel=kernel, C=0.3).fit(X, y)
    assert_same_optimum(spread, local)
    np.testing.assert_allclose(spread.predict(in_chunks(X)).compute(), local.predict(X), atol=0.02)


@pytest.mark.parametrize("stray", [0.0, 0.3])
def test_integer_features_even_if_one_shard_has_a_fraction(stray):
    X = np.random.default_rng(0).integers(0, 9, (2400, 40)).astype(float)
    y = X[:, 0] > X[:, 1]
    X[-1, 0] += stray
    assert_same_optimum(SVC().fit(in_chunks(X), y), SVC().fit(X, y))


def test_a_python_kernel_and_a_warm_start():
    X, y, _ = sorted_by_class(300)
    model = SVC(kernel=lambda A, B: (A @ B.T / 40 + 1) ** 2, warm_start=True)
    local = clone(model).fit(X, y)
    cold = model.fit(in_chunks(X), y).n_iter_[0]
    np.testing.assert_allclose(scores(model, X), scores(local, X), atol=0.01)
    assert model.fit(in_chunks(X), y).n_iter_[0] < cold / 10


def test_hard_margins():
    X, _, _ = sorted_by_class(3000)
    y = X[:, 0] > 3
    X[:, 0] += y
    model = SVC(C=np.inf)
    assert_same_optimum(clone(model).fit(in_chunks(X), y), clone(model).fit(X, y))
    with pytest.raises(NotSeparableError) as caught:
        model.fit(in_chunks(np.array([[0.0], [1], [5], [1]]), 2), [0, 0, 1, 1])
    assert set(caught.value.rows[:2]) == {1, 3}


def test_prediction_is_lazy():
    X, y, _ = sorted_by_class(60, classes=3)
    model = SVC().fit(X, y)
    poisoned = np.vstack([X, np.full((1, 4), np.nan)])
    lazy = model.decision_function(in_chunks(poisoned, (60, 1)))
    assert lazy.shape == (61, 3)
    np.testing.assert_array_equal(lazy[:60].compute(), model.decision_function(X))
    with pytest.raises(ValueError, match="NaN"):
        lazy.compute()


def holdings(dask_worker):
    from maxmargin.backends.cluster.share import Share

    gc.collect()
    threads = sum(thread.name.startswith("maxmargin-shard") for thread in threading.enumerate())
    return threads + len(dask_worker.data) + sum(type(x) is Share for x in gc.get_objects())


def assert_nothing_is_left(dask_client):
    deadline = time.monotonic() + 20
    while any(dask_client.run(holdings).values()):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_bad_input_is_named_and_leaves_nothing(client):  # noqa: F811
    X, y, _ = sorted_by_class(40)
    last = np.arange(40) == 39
    for message, model, arguments in [
        ("X contains NaN", SVC(), (np.where(last[:, None], np.nan, X), y)),
        ("y contains NaN", SVC(), (X, np.where(last, np.nan, y))),
        ("NaN or None", SVC(), (X, np.where(last, None, y.astype(str)))),
        ("only one class", SVC(), (X, 0 * y)),
        ("y has 39", SVC(), (X, y[1:])),
        ("negative in row 39", SVR(), (X, y, np.where(last, -1, 1))),
        ("Every sample weight is zero", SVR(), (X, y, 0)),
        ("nu is infeasible", NuSVC(), (X, last)),
        ("probability=True", SVC(probability=True), (X, y)),
        ("probability='calibrated'", SVC(probability="calibrated"), (X, y)),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(in_chunks(arguments[0]), *arguments[1:])
        assert not hasattr(model, "n_features_in_")
    assert_nothing_is_left(client)


def test_ctrl_c_leaves_nothing_but_a_checkpoint(client, at_round, tmp_path):  # noqa: F811
    X, y, _ = sorted_by_class(5000)
    model = SVC(C=10, checkpoint=tmp_path / "state")
    # Dask places the chunks anew for each fit, so one fit's rounds say little of another's.
    violations = at_round(3, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        model.fit(in_chunks(X), y)
    assert_nothing_is_left(client)
    assert_same_optimum(model.fit(in_chunks(X), y), SVC(C=10).fit(X, y))
    assert violations.count(violations[0]) == 1, "the fit started again from zero"
    with pytest.raises(ValueError, match="other data"):
        model.fit(in_chunks(X), 1 - y)


def test_a_limit_gives_a_true_certificate():
    X, y, _ = sorted_by_class(3000)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        short = SVC(max_iter=300).fit(in_chunks(X), y).certificate_
    assert short.dual_objective < SVC().fit(X, y).certificate_.dual_objective
    assert SVC().fit(X, y).certificate_.primal_objective < short.primal_objective


def test_the_bytes_of_a_round_do_not_grow_with_the_rows():
    def bytes_per_round(count):
        X, y, _ = sorted_by_class(count)
        with pytest.warns(ConvergenceWarning):
            model = SVC(max_iter=2500, C=100, shrinking=False).fit(in_chunks(X), y)
        return (
            model_of(model).diagnostics.traffic["advance"]["bytes"]
            / model_of(model).diagnostics.traffic["advance"]["calls"]
        )

    assert bytes_per_round(40_000) < 1.5 * bytes_per_round(5000)


def test_a_killed_worker_loses_nothing(client, at_round, caplog):  # noqa: F811
    X, y, _ = sorted_by_class(5000)
    local, victim = SVC(C=10).fit(X, y), min(client.run(os.getpid).values())
    violations = at_round(3, lambda: os.kill(victim, signal.SIGKILL))
    spread = SVC(C=10).fit(in_chunks(X), in_chunks(y))
    assert "Lost a worker" in caplog.text
    assert_same_optimum(spread, local)
    assert violations.count(violations[0]) == 1, "the fit started again from zero"


def test_data_that_dies_with_its_worker_is_a_clear_error(client, at_round):  # noqa: F811
    import dask.array as da

    X, y, _ = sorted_by_class(3000)
    address, victim = min(client.run(os.getpid).items())
    scattered = da.from_delayed(client.scatter(X, workers=[address]), X.shape, float)
    at_round(2, lambda: os.kill(victim, signal.SIGKILL))
    with pytest.raises(RuntimeError, match="cannot compute it again"):
        SVC().fit(scattered, y)


def test_rows_that_come_back_in_another_order_start_the_fit_again(client, at_round, caplog):  # noqa: F811
    import dask.dataframe as dd

    known = labelled_rows(3000).assign(label=lambda rows: np.digitize(rows.a, [-0.5, 0.5]))
    rows = dd.from_pandas(known, npartitions=4).map_partitions(at_random)
    local, victim = (
        SVC().fit(known[["a", "b"]], known["label"]),
        min(client.run(os.getpid).values()),
    )
    whole = model_of(SVC().fit(rows[["a", "b"]], rows["label"])).diagnostics.profile.rounds
    at_round(whole // 2 + 1, lambda: os.kill(victim, signal.SIGKILL))  # after the first class pair
    spread = SVC().fit(rows[["a", "b"]], rows["label"])
    assert "in another order" in caplog.text
    assert_same_optimum(spread, local)
    np.testing.assert_allclose(
        scores(spread, known[["a", "b"]]), scores(local, known[["a", "b"]]), atol=0.02
    )


def test_rows_that_come_back_with_other_values_are_a_clear_error(client, at_round):  # noqa: F811
    X, y, _ = sorted_by_class(3000)
    noisy = in_chunks(X).map_blocks(lambda rows: np.random.default_rng().normal(rows, 0.01))
    victim = min(client.run(os.getpid).values())
    at_round(2, lambda: os.kill(victim, signal.SIGKILL))
    with pytest.raises(RuntimeError, match="gave other values"):
        SVC().fit(noisy, y)


@pytest.mark.parametrize("ones", [0.2, 0.7], ids=["flags", "levels"])
def test_rows_of_zeros_share_an_integer_layout(ones):
    random = np.random.default_rng(0)
    X = (random.random((80, 40)) < ones) * (random.integers(1, 9, (80, 40)) if ones > 0.5 else 1.0)
    shared = SharedKernel.suited_to(Polynomial(2, 1.0, 3.0), X.astype(float), balanced=False)
    assert shared.reference[0].levels is not None
    gram = shared.tiles(np.zeros((2, 40)), np.float64).gram(np.arange(2), 1)
    assert (gram[:, :2] == 9).all()
