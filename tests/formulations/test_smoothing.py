"""The smoothed loss on every path, against Clarabel, closed forms and its own definition."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import maxmargin
from maxmargin import SVC, SVR, ApproximateSVC, ApproximateSVR, certify
from maxmargin.solvers.linear import coordinate_descent
from maxmargin.solvers.reduced_set import newton
from tests import oracle
from tests.clusters import client, in_chunks  # noqa: F401
from tests.problems import blobs, force_blocks, force_general, scores, task, use_thresholds

#: Some rows end beyond the quadratic part of the loss, some within it, and some cost nothing.
PARAMS = {"C": 3.0, "gamma": 0.4, "smoothing": 0.3}
both = pytest.mark.parametrize("name", ["SVC", "SVR"])


def weighted_task(name, n=100):
    X, y = task(name, n)
    X[:5] = X[5:10]
    return X, y, np.random.default_rng(0).choice([0.0, 0.5, 1.0, 3.0], n, p=[0.1, 0.2, 0.5, 0.2])


def made(name, **changes):
    return getattr(maxmargin, name)(**PARAMS | changes)


def optimum(name, params, K, y, weight):
    """Clarabel's solution of the usual dual, with smoothing / (C weight) added to K's diagonal."""
    ridge = params["smoothing"] / params["C"] / np.where(weight > 0, weight, 1)
    found = oracle.solve(oracle.dual_of(name, params, K, y, weight), K + np.diag(ridge))
    assert found.solved
    return found


def loss(model, values, y, weight):
    slack = 1 - (2 * y - 1) * values if hasattr(model, "classes_") else abs(y - values) - 0.1
    return model.C * weight * oracle.huber(slack, model.smoothing)


def objective(model, X, y, weight):
    beta, centers = oracle.dense(model.dual_coef_)[0], model.support_vectors_
    squared_norm = beta @ oracle.gram(model.get_params(), centers, centers) @ beta
    return squared_norm / 2 + loss(model, scores(model, X), y, weight).sum()


def assert_brackets(certificate, best, reached):
    assert certificate.dual_objective <= best * (1 + 1e-8)
    assert best * (1 - 1e-8) <= reached <= certificate.primal_objective * (1 + 1e-12)


@both
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize("path", ["batched", "one block", "blocks", "sparse and cached blocks"])
def test_agrees_with_clarabel(name, kernel, path, monkeypatch):
    X, y, weight = weighted_task(name)
    if path == "one block":
        force_general(monkeypatch)
    if "blocks" in path:
        force_blocks(monkeypatch, cache="cached" in path)
    data = sp.csr_array(X) if "sparse" in path else X
    K = oracle.gram(PARAMS | {"kernel": kernel}, X, X)
    best = optimum(name, PARAMS, K, y, weight)
    for tol in (1e-3, 1e-7):
        model = made(name, kernel=kernel, tol=tol).fit(data, y, weight)
        for found in (model.certificate_, certify(model, data, y, weight)):
            assert found.status == "optimal"
            assert_brackets(found, best.objective, objective(model, X, y, weight))
            # The gap is quadratic in the violation, down to the rounding.
            assert found.relative_gap <= 10 * tol**2 + 1e-11
    assert_allclose(scores(model, X), K @ best.coefficients + best.multipliers[0], atol=1e-4)


@pytest.mark.parametrize("n", [200, 2500])
def test_with_no_tube_and_no_bound_reached_it_is_kernel_ridge_regression(n):
    X, y = task("SVR", n)
    weight = np.random.default_rng(0).uniform(0.5, 2, n)
    model = SVR(gamma=0.4, epsilon=0, C=50, smoothing=10, tol=1e-7).fit(X, y, weight)
    system = oracle.gram(PARAMS, X, X) + np.diag(10 / (50 * weight))
    for_y, for_ones = np.linalg.solve(system, np.c_[y, np.ones(n)]).T
    intercept = for_y.sum() / for_ones.sum()
    assert model.certificate_.status == "optimal"
    assert_allclose(model.intercept_, intercept, atol=1e-6)
    assert_allclose(oracle.signed_coefficients(model, n), for_y - intercept * for_ones, atol=1e-5)


@both
def test_certify_tells_one_smoothing_from_another(name):
    X, y, weight = weighted_task(name)
    model = made(name).fit(X, y, weight)
    for other in (0.0, 0.6):
        assert certify(model.set_params(smoothing=other), X, y, weight).status == "suboptimal"


@both
@pytest.mark.parametrize("start", ["interior point", "coordinate descent"])
def test_a_linear_start_is_for_the_smoothed_loss(name, start, monkeypatch):
    force_blocks(monkeypatch)
    monkeypatch.setattr(coordinate_descent, "_START_PASSES", 1000)
    X, y, weight = weighted_task(name, 600)
    C = 30.0 if start == "interior point" else 0.03
    model = made(name, kernel="linear", C=C).fit(X, y, weight)
    assert (model.plan_.start, model.certificate_.status) == (start, "optimal")
    assert model.n_iter_ < len(X) / 20


@both
@pytest.mark.parametrize("cache", [False, True])
def test_a_path_and_a_warm_start_reach_the_optimum(name, cache, monkeypatch):
    force_blocks(monkeypatch, cache)
    X, y, weight = weighted_task(name)
    Cs, warm = [0.05, 3.0, 40.0], made(name, warm_start=True, smoothing=0).fit(X, y, weight)
    path = maxmargin.regularization_path(made(name), X, y, Cs, sample_weight=weight)
    for C, on_path in zip(Cs, path.models, strict=True):
        best = optimum(name, PARAMS | {"C": C}, oracle.gram(PARAMS, X, X), y, weight).objective
        for model in (on_path, warm.set_params(**PARAMS | {"C": C}).fit(X, y, weight)):
            assert model.certificate_.status == "optimal"
            assert_brackets(model.certificate_, best, objective(model, X, y, weight))


def test_probabilities_do_not_depend_on_the_path(monkeypatch):
    X, y = blobs(300, classes=3)
    model = made("SVC", smoothing=2, probability=True, random_state=0)
    batched = model.fit(X, y).predict_proba(X)
    force_blocks(monkeypatch)
    assert_allclose(model.fit(X, y).predict_proba(X), batched, atol=0.02)


@pytest.mark.parametrize(("first", "second"), [(0.0, 0.3), (0.3, 0.0), (0.3, 0.6)])
def test_a_checkpoint_resumes_only_its_own_smoothing(first, second, tmp_path):
    X, y = task("SVR")
    model = made("SVR", smoothing=first, checkpoint=tmp_path / "fit").fit(X, y)
    assert clone(model).fit(X, y).n_iter_ == 0
    with pytest.raises(ValueError, match=f"smoothing={first}, not {second}"):
        model.set_params(smoothing=second).fit(X, y)


def test_a_fit_that_stops_short_is_no_worse_than_the_best_constant():
    X, y, weight = weighted_task("SVR")
    y = np.exp(2 * y)  # skewed, so that the best constant depends on the loss
    with pytest.warns(ConvergenceWarning):
        model = made("SVR", smoothing=5, max_iter=0).fit(X, y, weight)
    least = minimize_scalar(lambda constant: loss(model, constant, y, weight).sum()).fun
    assert loss(model, model.predict(X), y, weight).sum() == pytest.approx(least, 1e-10)
    assert model.certificate_.primal_objective == pytest.approx(least, 1e-10)


@both
@pytest.mark.parametrize("smoothing", [1e-4, 0.3, 5.0])
@pytest.mark.parametrize("method", ["exactly", "by sets", "by Newton"])
def test_on_centers_the_bounds_hold_the_best_function_of_their_span(
    name, smoothing, method, monkeypatch
):
    if method != "exactly":
        use_thresholds(monkeypatch, largest_exact_on_centers=4)
    if method == "by Newton":
        monkeypatch.setattr(newton, "FEW_SUPPORT_VECTORS", -1)
    X, y, weight = weighted_task(name)
    model = made(f"Approximate{name}", smoothing=smoothing, n_centers=12, tol=1e-5, random_state=0)
    centers, params = model.fit(X, y, weight).support_vectors_, model.get_params()
    across, reached = oracle.gram(params, centers, X), objective(model, X, y, weight)
    projected = across.T @ np.linalg.solve(oracle.gram(params, centers, centers), across)
    assert model.certificate_.status == "approximate"
    assert model.certificate_.relative_gap <= 1e-5
    assert_brackets(
        model.certificate_, optimum(name, params, projected, y, weight).objective, reached
    )
    if method == "by Newton":
        exact = optimum(name, params, oracle.gram(params, X, X), y, weight).objective
        assert_brackets(certify(model, X, y, weight), exact, reached)


@both
def test_the_penalties_are_smoothed_in_every_copy(name, tmp_path):
    X, y, weight = weighted_task(name)
    model = made(name).fit(X, y, weight)
    maxmargin.save(model, tmp_path / "model")
    copies = maxmargin.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))
    for each in (model, *copies, maxmargin.compress(model, X, 10, random_state=0)):
        assert each.smoothing == PARAMS["smoothing"]
        expected = loss(model, scores(each, X), y, weight)
        assert_allclose(each.slack_report(X, y, weight).penalty, expected, atol=1e-12)
    assert_allclose(scores(maxmargin.to_sklearn(model), X), scores(model, X), atol=1e-10)


def test_the_margin_of_a_precomputed_kernel_leaves_out_the_ridge():
    X, y, weight = weighted_task("SVC")
    K = oracle.gram(PARAMS, X, X)
    model = made("SVC", kernel="precomputed").fit(K, y, weight)
    beta = oracle.signed_coefficients(model, len(X))
    assert model.margin_ == pytest.approx((beta @ K @ beta) ** -0.5)


@pytest.mark.parametrize("kind", [SVC, SVR, ApproximateSVC, ApproximateSVR])
def test_bad_values_are_refused(kind):
    X, y = blobs()
    for value in (-1, np.inf, np.nan, "2"):
        with pytest.raises(ValueError, match="'smoothing' parameter"):
            kind(smoothing=value).fit(X, y)
    with pytest.raises(ValueError, match="Use a finite C, or smoothing=0"):
        kind(smoothing=1, C=np.inf).fit(X, y)


def test_a_device_takes_it_only_on_centers():
    X, y = blobs(300)
    pytest.importorskip("torch")
    exact = made("SVC", device="torch-cpu").fit(X, y)
    assert "device: cpu (only the host fits a smoothed loss exactly)" in str(exact.plan_)
    np.testing.assert_array_equal(exact.dual_coef_, made("SVC").fit(X, y).dual_coef_)
    model = made("ApproximateSVC", n_centers=12, random_state=0, device="torch-cpu").fit(X, y)
    reached = objective(model, X, y, 1.0)
    assert model.certificate_.dual_objective == pytest.approx(reached, 1e-3)


@pytest.mark.usefixtures("client")
def test_a_cluster_takes_it_only_on_centers():
    X, y = blobs(3000)
    with pytest.raises(ValueError, match=r"Pass X\.compute\(\)"):
        made("SVC").fit(in_chunks(X), y)
    model = made("ApproximateSVC", n_centers=12, random_state=0).fit(in_chunks(X), y)
    reached = objective(model, X, y, 1.0)
    assert model.certificate_.dual_objective == pytest.approx(reached, 1e-3)
