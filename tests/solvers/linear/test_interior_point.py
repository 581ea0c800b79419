import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

from maxmargin import LinearSVR, OneClassSVM
from maxmargin.optim.control import Control
from maxmargin.optim.problem import DualProblem
from maxmargin.solvers.linear import interior_point, solve
from maxmargin.solvers.linear.interior_point import interior_point_start
from tests.problems import force_general

KINDS = ["classification", "regression", "novelty", "nu-margin", "nu-tube"]


def formulate(kind, signal, C):
    n, sign = len(signal), np.where(signal > 0, 1.0, -1.0)
    rows, zeros, caps = np.arange(n), np.zeros(n), np.full(n, C)
    if kind == "regression":
        return DualProblem(rows, signal, -caps, caps, zeros, epsilon=0.1)
    if kind == "novelty":
        return DualProblem(rows, zeros, zeros, caps, 0.305 * caps, kind=kind)
    if kind == "nu-tube":
        rows, sign = np.r_[rows, rows], np.repeat([1.0, -1.0], n)
    box = np.minimum(C * sign, 0), np.maximum(C * sign, 0)
    if kind == "classification":
        return DualProblem(rows, sign, *box, zeros)
    fraction = np.where(sign > 0, 1 / (sign > 0).sum(), -1 / (sign < 0).sum())
    target = signal[rows] if kind == "nu-tube" else zeros
    return DualProblem(rows, target, *box, 0.3025 * n * C * fraction, kind=kind)


def groups_of(problem):
    return [problem.upper > 0, problem.lower < 0] if problem.split else [slice(None)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("C", [0.01, 1.0, 100.0])
@pytest.mark.parametrize("scales", [[1, 1, 1, 1], [1e-2, 1, 30, 1e3]])
def test_start_is_feasible_and_meets_the_kkt_conditions(kind, C, scales):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 4))
    problem = formulate(kind, X.sum(axis=1) + rng.normal(size=300), C)
    X = (X + 2) * scales
    beta = interior_point_start(X, problem, Control(tol=1e-3))

    assert (problem.lower <= beta).all()
    assert (beta <= problem.upper).all()
    scores = X[problem.rows] @ (beta @ X[problem.rows])
    slope = problem.target - scores
    up = np.where(beta < problem.upper, slope - np.where(beta >= 0, 1, -1) * problem.epsilon, -1e99)
    down = np.where(beta > problem.lower, slope - np.where(beta > 0, 1, -1) * problem.epsilon, 1e99)
    for group in groups_of(problem):
        assert beta[group].sum() == pytest.approx(problem.start[group].sum(), abs=1e-12 * C)
        assert up[group].max() - down[group].min() <= 1e-4 * max(1, np.abs(scores).max())


@pytest.mark.parametrize("kind", ["novelty", "nu-margin"])
def test_an_optimum_of_zero_needs_no_interior_point(kind, monkeypatch):
    monkeypatch.delattr(interior_point, "InteriorPoint")
    rng = np.random.default_rng(0)
    # One-hot columns are dependent, and a rare one forces its rows' β onto a bound.
    X = np.c_[rng.normal(size=(400, 3)), np.eye(3)[rng.integers(3, size=400)] - 1 / 3]
    X = np.c_[X, np.arange(400) == 0]
    problem = formulate(kind, X[:, 0] + 4 * rng.normal(size=400), 1.0)
    beta = interior_point_start(X, problem, Control(tol=1e-3))
    assert ((problem.lower <= beta) & (beta <= problem.upper)).all()
    assert beta @ X == pytest.approx(0, abs=1e-11)
    for group in groups_of(problem):
        assert beta[group].sum() == pytest.approx(problem.start[group].sum(), abs=1e-12)


@pytest.mark.parametrize("offset", [0, 1])
def test_a_one_class_fit_of_standardized_flags_is_projected(offset):
    rng = np.random.default_rng(0)
    X = scale(np.c_[np.eye(20)[rng.integers(20, size=800)], rng.normal(size=(800, 20))])
    X[:, 0] += 0.1 * offset  # the flags are dependent, so this takes the origin out of their span
    model = OneClassSVM(kernel="linear", nu=0.05).fit(X, sample_weight=rng.uniform(0.5, 2, 800))
    assert (model.plan_.start, model.certificate_.status) == ("projection", "optimal")
    assert (np.abs(model.dual_coef_ @ model.support_vectors_).max() > 1e-11) == bool(offset)
    assert (model.n_iter_ > 0) == bool(offset)


def test_unscaled_breast_cancer_closes_the_gap():
    X, y = load_breast_cancer(return_X_y=True)
    problem = formulate("classification", y - 0.5, 1.0)
    beta = interior_point_start(X, problem, Control(tol=1e-3))
    w = beta @ X
    loss = minimize_scalar(lambda b: np.maximum(0, 1 - problem.target * (X @ w + b)).sum()).fun
    assert problem.target @ beta - w @ w / 2 == pytest.approx(48.8757, abs=1e-4)
    assert w @ w / 2 + loss == pytest.approx(48.8757, abs=1e-3)


def test_box_with_one_feasible_point():
    X, ones = np.random.default_rng(1).normal(size=(30, 2)), np.ones(30)
    problem = DualProblem(np.arange(30), 0 * ones, 0 * ones, ones, ones, kind="novelty")
    assert interior_point_start(X, problem, Control(tol=1e-3)) == pytest.approx(ones, abs=1e-14)


def test_passed_deadline_gives_the_start_back():
    X = np.random.default_rng(2).normal(size=(30, 2))
    problem = formulate("novelty", X[:, 0], 1.0)
    beta = interior_point_start(X, problem, Control(tol=1e-3, deadline=0))
    assert np.array_equal(beta, problem.start)


@pytest.mark.parametrize(("rows", "is_skipped"), [(150, True), (1500, False)])
def test_the_augmented_lagrangian_is_skipped_if_many_rows_lie_at_a_kink(
    rows, is_skipped, monkeypatch
):
    random = np.random.default_rng(0)
    X = random.normal(size=(rows, 100))
    y = X[:, 0] + random.normal(size=rows)
    force_general(monkeypatch)
    model = LinearSVR(C=0.1).fit(X, y)
    monkeypatch.setattr(solve, "_MANY_AT_KINK", 1.0)
    patient = LinearSVR(C=0.1).fit(X, y)
    assert model.certificate_.status == patient.certificate_.status == "optimal"
    assert model.n_iter_ < patient.n_iter_ if is_skipped else model.n_iter_ == patient.n_iter_
    np.testing.assert_allclose(model.coef_, patient.coef_, atol=1e-3)
