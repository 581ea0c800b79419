"""Fits on a cluster of two processes, against the same fits in this one."""

import gc
import os
import pickle
import signal
import time
from functools import partial
from traceback import extract_stack
from unittest.mock import patch

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss

from maxmargin import (
    SVC,
    SVDD,
    SVR,
    ApproximateSVC,
    NotSeparableError,
    NuSVC,
    NuSVR,
    OneClassSVM,
    certify,
)
from maxmargin.estimators.base import model_of
from tests.clusters import (  # noqa: F401
    assert_same_optimum,
    at_random,
    at_round,
    client,
    in_chunks,
    labeled_rows,
    sorted_by_class,
)

pytest.importorskip("distributed")
pytestmark = pytest.mark.usefixtures("client")


def scores(model, X):
    return getattr(model, "decision_function", model.predict)(X)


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
    up, low = residual[beta < 3 * y].max(), residual[beta > 3 * (y - 1)].min()
    assert up - low <= model.certificate_.kkt_violation + 1e-12 <= 1e-3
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


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_hard_margin_at_the_edge_of_float64_is_not_refused():
    X, y = load_breast_cancer(return_X_y=True)
    X = np.tile(X, 4)
    assert SVC(C=np.inf, kernel="poly", degree=1).fit(in_chunks(X), y).score(X, y) == 1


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
    from maxmargin.distributed.smo.communicator import Communicator, Mailbox

    gc.collect()
    return len(dask_worker.data) + sum(type(x) in (Communicator, Mailbox) for x in gc.get_objects())


def assert_nothing_is_left(dask_client):
    deadline = time.monotonic() + 20
    while any(dask_client.run(holdings).values()):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_bad_input_is_named_and_leaves_nothing(client):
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
        ("X contains NaN", ApproximateSVC(), (np.where(last[:, None], np.nan, X), y)),
        ("finite C", ApproximateSVC(C=np.inf), (X, y)),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(in_chunks(arguments[0]), *arguments[1:])
        assert not hasattr(model, "n_features_in_")
    assert_nothing_is_left(client)


def test_ctrl_c_leaves_nothing_but_a_checkpoint(client, at_round, tmp_path):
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


def test_no_row_passes_through_the_client_in_a_round(monkeypatch):
    X, y, _ = sorted_by_class(6000)
    X, sizes = np.tile(X, 10) + np.random.default_rng(0).normal(size=(6000, 40)), []
    monkeypatch.setattr(
        "maxmargin.distributed.job.Job.record_round",
        lambda job, output, report: sizes.append(len(pickle.dumps(report))),
    )
    SVC().fit(in_chunks(X), y)
    assert len(sizes) > 2
    assert max(sizes) < X.nbytes / 50


def shorten_steps():
    patch(
        "maxmargin.distributed.smo.rounds._best_length",
        lambda *terms: 0.6 if terms[-1] > 1 else 1.0,
    ).start()


def restore_steps():
    patch.stopall()


@pytest.mark.parametrize("model", [SVC(C=10), SVR(), NuSVR(nu=0.3)], ids=repr)
def test_a_shortened_step_keeps_the_fit_exact(model, client, request):
    client.run(shorten_steps)
    request.addfinalizer(partial(client.run, restore_steps))
    X, labels, target = sorted_by_class(5000)
    y = labels if is_classifier(model) else target
    spread = clone(model).fit(in_chunks(X), y)
    assert_same_optimum(spread, clone(model).fit(X, y))
    assert certify(spread, X, y).status == "optimal"


def vote_early_and_find_drift():
    patch("maxmargin.distributed.smo.rounds._FIRST_VOTE", 1e7).start()
    patch("maxmargin.distributed.smo.backend.ClusterBackend.has_drifted", lambda *_: True).start()


@pytest.mark.parametrize("model", [SVC(C=10), SVR()], ids=repr)
def test_rounds_that_a_vote_cuts_short_are_exact_and_repeatable(model, client, request):
    X, labels, target = sorted_by_class(6000)
    y = labels if is_classifier(model) else target
    uncut = clone(model).fit(in_chunks(X), y)
    client.run(vote_early_and_find_drift)
    request.addfinalizer(partial(client.run, restore_steps))
    cut, again = (clone(model).fit(in_chunks(X), y) for _ in range(2))
    assert cut.n_iter_ != uncut.n_iter_
    assert_same_optimum(cut, uncut)
    assert certify(cut, X, y).status == "optimal"
    np.testing.assert_array_equal(cut.dual_coef_, again.dual_coef_)


@pytest.mark.parametrize("bin_bytes", [0, 12_000, 2**27], ids=["spread", "bins", "one bin"])
@pytest.mark.parametrize("model", [SVC(tol=1e-6), NuSVC(nu=0.6, kernel="linear")], ids=repr)
def test_class_pairs_wherever_they_are_solved(model, bin_bytes, monkeypatch, tmp_path, at_round):
    rounds = at_round(0, int)
    monkeypatch.setattr("maxmargin.distributed.batches.BIN_BYTES", bin_bytes)
    X, y, _ = sorted_by_class(500, classes=5)
    spread = clone(model).set_params(checkpoint=tmp_path / "state").fit(in_chunks(X + 1e4), y)
    local = clone(model).fit(X + 1e4, y)
    assert_same_optimum(spread, local)
    assert bool(rounds) == (bin_bytes == 0)
    for each in (spread, local):
        each.set_params(decision_function_shape="ovo")
    np.testing.assert_allclose(scores(spread, X + 1e4), scores(local, X + 1e4), atol=0.02)
    assert clone(spread).fit(in_chunks(X + 1e4), y).n_iter_.sum() < spread.n_iter_.sum() / 5


@pytest.mark.parametrize(
    ("model", "classes"),
    [
        (SVC(probability=True), 2),
        (SVC(probability="calibrated", C=0.01), 2),
        (NuSVC(probability="calibrated", nu=0.3), 2),
        (SVC(probability="calibrated"), 4),
    ],
    ids=repr,
)
def test_probabilities_are_as_good_as_on_one_machine(model, classes):
    X, y, _ = sorted_by_class(6000, classes)
    model = clone(model).set_params(random_state=0)
    spread, local = clone(model).fit(in_chunks(X[::2]), y[::2]), model.fit(X[::2], y[::2])
    np.testing.assert_allclose(spread.predict_proba(X), local.predict_proba(X), atol=0.06)
    losses = [log_loss(y[1::2], each.predict_proba(X[1::2])) for each in (spread, local)]
    assert losses[0] < 1.01 * losses[1]


@pytest.mark.parametrize("limit", [{"max_iter": 0}, {"max_time": 1e-3}], ids=repr)
@pytest.mark.parametrize("kind", ["pair", "pairs", "regression", "centers"])
def test_a_fit_that_stops_before_its_first_step_gives_a_constant(kind, limit):
    X, y, _ = sorted_by_class(300, 3 if kind == "pairs" else 2)
    model = {"regression": SVR, "centers": ApproximateSVC}.get(kind, SVC)(**limit)
    with pytest.warns(ConvergenceWarning, match=next(iter(limit))):
        model.fit(in_chunks(X), y)
    assert np.ptp(scores(model, X), axis=0).max() == 0
    assert model.predict(in_chunks(X)).compute().shape == (300,)


def failing(victim, A, B):
    if os.getpid() == victim and any(frame.name == "_round" for frame in extract_stack()):
        raise ZeroDivisionError("of the user's own")
    return A @ B.T


def test_an_error_on_one_worker_frees_those_that_wait_for_it(client):
    X, y, _ = sorted_by_class(9000)
    kernel = partial(failing, min(client.run(os.getpid).values()))
    with pytest.raises(ZeroDivisionError, match="user's own"):
        SVC(kernel=kernel).fit(in_chunks(X), y)
    assert_nothing_is_left(client)


def test_a_killed_worker_loses_nothing(client, at_round, caplog):
    X, y, _ = sorted_by_class(5000)
    local, victim = SVC(C=10).fit(X, y), min(client.run(os.getpid).values())
    violations = at_round(3, lambda: os.kill(victim, signal.SIGKILL))
    spread = SVC(C=10).fit(in_chunks(X), in_chunks(y))
    assert "Lost a worker" in caplog.text
    assert_same_optimum(spread, local)
    assert violations.count(violations[0]) == 1, "the fit started again from zero"


def test_data_that_dies_with_its_worker_is_a_clear_error(client, at_round):
    import dask.array as da

    X, y, _ = sorted_by_class(3000)
    pids, scattered = client.run(os.getpid), client.scatter(X)

    def kill_its_holders():
        """A task on another worker leaves a copy there, from which the fit would go on."""
        for address in client.who_has([scattered])[scattered.key]:
            os.kill(pids[address], signal.SIGKILL)

    at_round(2, kill_its_holders)
    with pytest.raises(RuntimeError, match="cannot compute it again") as caught:
        SVC().fit(da.from_delayed(scattered, X.shape, float), y)
    assert "broadcast" not in str(caught.value), "the Active Memory Manager drops the copies"


def test_rows_that_come_back_in_another_order_start_the_fit_again(
    client, at_round, caplog, monkeypatch
):
    import dask.dataframe as dd

    known = labeled_rows(3000).assign(label=lambda rows: np.digitize(rows.a, [-0.5, 0.5]))
    rows = dd.from_pandas(known, npartitions=4).map_partitions(at_random)
    monkeypatch.setattr("maxmargin.distributed.batches.BIN_BYTES", 0)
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


def test_rows_that_come_back_with_other_values_are_a_clear_error(client, at_round):
    X, y, _ = sorted_by_class(3000)
    noisy = in_chunks(X).map_blocks(lambda rows: np.random.default_rng().normal(rows, 0.01))
    victim = min(client.run(os.getpid).values())
    at_round(2, lambda: os.kill(victim, signal.SIGKILL))
    with pytest.raises(RuntimeError, match="gave other values"):
        SVC().fit(noisy, y)
