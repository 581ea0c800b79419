"""The problems on which SMO alone never ends."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import ConvergenceWarning

import maxmargin
from maxmargin import SVC, SVDD, SVR, NuSVC, NuSVR
from maxmargin.solvers.smo import interior_point_start, starts
from tests import oracle
from tests.problems import blobs, force_blocks, scores, task
from tests.stress.random_problems import draw


def unscaled(X):
    return X * [1, 30, 1e3, 2e4] + [5, 50, 0, 6e4]


def near_duplicates(X):
    half = len(X) // 2
    return np.r_[X[:half], X[1 : half + 1] + 1e-7]


HARD = {
    "unscaled": (unscaled, {"kernel": "linear"}),
    "huge C": (lambda X: X, {"C": 1e7, "gamma": 1e-3}),
    "high degree": (lambda X: X[:, :2] + 5, {"kernel": "poly", "degree": 4, "gamma": 0.3}),
    "near duplicates": (near_duplicates, {"C": 1e4, "gamma": 0.05}),
}


@pytest.mark.parametrize("n", [100, 2600])
@pytest.mark.parametrize("name", ["SVC", "SVR"])
@pytest.mark.parametrize("case", HARD)
def test_reaches_the_optimum(case, name, n):
    distort, params = HARD[case]
    X, y = task(name, n=n)
    X = distort(X)
    model = getattr(maxmargin, name)(**params).fit(X, y)
    assert model.certificate_.status == "optimal"
    if params.get("kernel") == "linear":
        X = X - X.mean(axis=0)  # the same problem, with less rounding in the check
    K, beta = oracle.gram(params, X, X), oracle.signed_coefficients(model, n)
    assert oracle.kkt_violation(name, params, K, y, np.ones(n), beta) <= 1.05e-3


@pytest.mark.parametrize("name", ["SVC", "SVR"])
@pytest.mark.parametrize("rounded", [np.float32, np.float16, lambda K: K.round(4)])
def test_a_matrix_that_rounding_has_made_indefinite(name, rounded):
    X, y = task(name, n=500)
    K = rounded(X @ X.T).astype(float)
    assert np.linalg.eigvalsh(K)[0] < -1e-7
    params = {"kernel": "precomputed", "C": 1e4}
    model = getattr(maxmargin, name)(**params, max_iter=100_000).fit(K, y)
    beta = oracle.signed_coefficients(model, len(y))
    assert oracle.kkt_violation(name, params, K, y, np.ones(len(y)), beta) <= 1.05e-3


def test_unscaled_breast_cancer():
    X, y = load_breast_cancer(return_X_y=True)
    model = SVC(kernel="linear").fit(X, y)
    loss = np.maximum(0, 1 - (2 * y - 1) * (X @ model.coef_[0] + model.intercept_)).sum()
    assert_allclose((model.coef_**2).sum() / 2 + loss, 48.8757, atol=1e-4)


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
def test_a_timestamp_offset_changes_nothing(kernel, layout):
    X, y = blobs()
    X = (20 * X).round()
    shifted = layout(X + np.array([1.7e9, 0, 0, 0]))
    model = SVC(kernel=kernel, gamma=1e-3, tol=1e-7)
    assert_allclose(scores(model.fit(shifted, y), shifted), scores(model.fit(X, y), X), atol=1e-5)


def test_a_timestamp_in_a_rare_sparse_column():
    random = np.random.default_rng(0)
    X = random.random((400, 600)) * (random.random((400, 600)) < 0.01)
    X[::20, 10] = 1.7e9 + random.normal(size=20)
    y = X[:, 11:300].sum(axis=1) > X[:, 300:].sum(axis=1)
    model = SVC(gamma=0.25).fit(sp.csr_array(X), y)
    K = oracle.gram({"gamma": 0.25}, X, X)
    beta = oracle.signed_coefficients(model, len(y))
    assert oracle.kkt_violation("SVC", {}, K, y, np.ones(len(y)), beta) <= 1e-3
    assert_allclose(scores(model, sp.csr_array(X)), K @ beta + model.intercept_, atol=1e-6)


def test_an_income_column_with_many_support_vectors():
    X, y = blobs(2500, spread=0.7)
    X = X * [1, 10, 1e5, 1] + [0, 50, 1e5, 0]
    model = SVC(kernel="linear").fit(X, y)
    loss = np.maximum(0, 1 - (2 * y - 1) * scores(model, X)).sum()
    assert model.certificate_.status == "optimal"
    assert_allclose((model.coef_**2).sum() / 2 + loss, model.certificate_.dual_objective, rtol=1e-4)


@pytest.mark.parametrize("name", ["SVDD", "OneClassSVM"])
def test_identical_rows(name):
    model = getattr(maxmargin, name)(nu=0.1).fit(np.ones((2500, 3)))
    assert model.certificate_.status == "optimal"
    assert model.predict(np.ones((1, 3))) == 1


def test_a_huge_target_offset_changes_nothing():
    X, y = task("SVR")
    assert_allclose(SVR().fit(X, y + 1e9).predict(X) - 1e9, SVR().fit(X, y).predict(X), atol=1e-3)


@pytest.mark.parametrize("C", [1e6, 1e12, 1e30])
def test_huge_c_on_separable_classes_closes_the_gap(C):
    X, y = blobs(spread=6)
    model = SVC(C=C, gamma=0.1).fit(X, y)
    loss = np.maximum(0, 1 - (2 * y - 1) * scores(model, X)).sum()
    hard = SVC(C=np.inf, gamma=0.1, tol=1e-8).fit(X, y).certificate_.dual_objective
    assert model.certificate_.relative_gap <= 1e-2
    assert C * loss <= 1e-2 * hard
    assert_allclose(model.certificate_.dual_objective, hard, rtol=1e-2)


def test_beyond_float64_the_warning_names_the_feature():
    X, y = blobs(200)
    frame = pd.DataFrame(X * [1, 1, 1e11, 1], columns=["a", "b", "revenue", "d"])
    with pytest.warns(ConvergenceWarning, match="scale of feature 'revenue'"):
        model = SVC(kernel="linear").fit(frame, y)
    assert model.certificate_.status == "stalled"


@pytest.mark.parametrize("n", [60, 2400])
def test_a_tolerance_below_float64_stalls(n):
    with pytest.warns(ConvergenceWarning, match="stalled"):
        model = SVC(tol=1e-300).fit(*blobs(n))
    assert model.certificate_.kkt_violation < 1e-9


@pytest.mark.parametrize("n", [200, 3000])
def test_nu_too_small_for_a_margin_is_reported(n):
    with pytest.warns(ConvergenceWarning, match="Raise nu"):
        NuSVC(kernel="linear", nu=0.05).fit(*blobs(n, spread=0.5))


def test_a_gap_that_scaling_cannot_close_is_closed_by_smo(monkeypatch):
    force_blocks(monkeypatch, cache=True)
    name, params, X, y, weight, *_ = draw(878)
    assert name == "SVR"
    assert SVR(**params).fit(X, y, weight).certificate_.status == "optimal"


@pytest.mark.parametrize(
    ("scale", "params", "status"),
    [
        (1, {"gamma": 0.01, "C": 1e9}, "optimal"),
        # C times the rounding of the scores is more than the whole objective, which is 9e-13.
        (1e5, {"kernel": "linear", "C": 100}, "stalled"),
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_tube_of_no_width_keeps_the_digits_of_small_coefficients(scale, params, status):
    random = np.random.default_rng(0)
    X, y = scale * random.normal(size=(40, 60)), 0.1 * random.normal(size=40)
    model = NuSVR(**params).fit(X, y)
    assert model.certificate_.status == status
    K, beta = oracle.gram(params, X, X), oracle.signed_coefficients(model, 40)
    assert oracle.kkt_violation("NuSVR", params, K, y, np.ones(40), beta) <= 1e-3
    assert_allclose(model.predict(X), y, atol=1e-3)


def test_nu_classification_goes_on_while_it_has_no_margin_yet():
    name, params, X, y, weight, *_ = draw(4561)
    assert name == "NuSVC"
    assert NuSVC(**params).fit(X, y, weight).certificate_.status == "optimal"


@pytest.mark.parametrize("n", [200, 2600])
@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
def test_a_linear_sphere_moves_with_the_data(layout, n):
    X = (20 * blobs(n)[0]).round()
    shifted = layout(X + np.array([1.7e9, 0, 0, 0]))
    near, far = (SVDD(kernel="linear", nu=0.1).fit(each) for each in (X, shifted))
    assert far.certificate_.status == maxmargin.certify(far, shifted).status == "optimal"
    assert_allclose(far.decision_function(shifted), near.decision_function(X), atol=1e-3)
    assert np.mean(far.predict(shifted) == -1) <= 0.1


@pytest.mark.parametrize(
    "seed", [3053, 4543, 5311], ids=["residuals coarser than tol", "no margin", "a start at w = 0"]
)
def test_what_float64_cannot_certify_stalls(seed):
    name, params, X, y, weight, *_ = draw(seed)
    with pytest.warns(ConvergenceWarning):
        model = getattr(maxmargin, name)(**params, max_time=10).fit(X, y, weight)
    assert model.certificate_.status == "stalled"


@pytest.mark.parametrize("n", [900, 2600])
def test_newton_steps_on_many_free_variables_give_the_same_bits_on_any_threads(n):
    X, y = task("SVR", n, features=6)
    params = {"C": 3000.0, "gamma": 0.15, "epsilon": 0.1}
    alone, shared = (SVR(**params, n_jobs=n_jobs).fit(X, y) for n_jobs in (1, 3))
    assert np.array_equal(alone.dual_coef_, shared.dual_coef_)
    assert np.count_nonzero(np.abs(alone.dual_coef_) < params["C"]) > n / 4
    # SMO iterations alone take thousands for each row.
    assert alone.n_iter_ < 100 * n
    K, beta = oracle.gram(params, X, X), oracle.signed_coefficients(alone, n)
    assert oracle.kkt_violation("SVR", params, K, y, np.ones(n), beta) <= alone.tol


def counted_interior_points(monkeypatch, module):
    calls, start = [], module.interior_point_start
    monkeypatch.setattr(
        module, "interior_point_start", lambda *given: calls.append(1) or start(*given)
    )
    return calls


@pytest.mark.parametrize(
    ("first_class", "gap", "needs_start"), [(20, 2, False), (1000, 8, False), (1000, 2, True)]
)
def test_few_support_vectors_need_no_interior_point(first_class, gap, needs_start, monkeypatch):
    calls = counted_interior_points(monkeypatch, starts)
    X, y = np.random.default_rng(0).normal(size=(3000, 5)), np.arange(3000) < first_class
    X[y, 0] += gap
    assert maxmargin.SVC(kernel="linear", C=100).fit(X, y).certificate_.status == "optimal"
    assert bool(calls) == needs_start


@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
def test_slow_smo_on_few_support_vectors_restarts_from_an_interior_point(layout, monkeypatch):
    at_first = counted_interior_points(monkeypatch, starts)
    later = counted_interior_points(monkeypatch, interior_point_start)
    monkeypatch.setattr(interior_point_start, "_LINEAR_STEPS", 0)
    X, y = np.random.default_rng(0).normal(size=(6000, 20)), np.arange(6000) < 3000
    X[y, 0] += 3.7
    X *= np.logspace(0, -1, 20)
    model = maxmargin.SVC(kernel="linear", C=1e4).fit(layout(X), y)
    assert (len(at_first), len(later)) == (0, 1)
    assert maxmargin.certify(model, X, y).status == "optimal"
    assert model.n_iter_ < 2 * len(y)
