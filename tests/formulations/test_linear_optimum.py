"""Each linear formulation against Clarabel, and on the data that stops first-order methods."""

import clarabel
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.datasets import load_breast_cancer, load_wine

from maxmargin import LinearSVC, LinearSVR
from maxmargin.optim import newton_step
from maxmargin.solvers.linear import solve
from tests.problems import force_general

FORMULATIONS = {
    "squared hinge": (LinearSVC, {}),
    "hinge": (LinearSVC, {"loss": "hinge"}),
    "l1": (LinearSVC, {"penalty": "l1"}),
    "crammer-singer": (LinearSVC, {"multi_class": "crammer_singer"}),
    "tube": (LinearSVR, {"epsilon": 0.2}),
    "absolute": (LinearSVR, {}),
    "squared tube": (LinearSVR, {"epsilon": 0.2, "loss": "squared_epsilon_insensitive"}),
}
each_formulation = pytest.mark.parametrize("name", FORMULATIONS)


def make(name, **params):
    estimator, own = FORMULATIONS[name]
    return estimator(**own, **params)


def sample(name, rng, n, d):
    X = rng.normal(size=(n, d))
    signal = X @ rng.normal(size=(d, 3)) * 2 / d**0.5 + rng.normal(size=(n, 3))
    if name == "crammer-singer":
        return X, np.r_[0, 1, 2, signal[3:].argmax(axis=1)]
    return X, signal[:, 0] if FORMULATIONS[name][0] is LinearSVR else signal[:, 0] > 0


def constraints(model, X, y):
    """(A, b, owner): the slack of row owner[r] is at least b[r] − A[r] w."""
    n = len(y)
    if model.fit_intercept:
        X = np.c_[X, np.full(n, model.intercept_scaling)]
    if isinstance(model, LinearSVR):
        return np.r_[X, -X], np.r_[y, -y] - model.epsilon, np.tile(np.arange(n), 2)
    if model.multi_class == "ovr":
        return X * np.where(y, 1, -1)[:, None], np.ones(n), np.arange(n)
    unit = np.eye(y.max() + 1)
    owner, rival = np.nonzero(1 - unit[y])
    A = [np.kron(unit[y[i]] - unit[m], X[i]) for i, m in zip(owner, rival, strict=True)]
    return np.array(A), np.ones(len(owner)), owner


def power_of(model):
    return 2 if "squared" in model.loss and getattr(model, "multi_class", "ovr") == "ovr" else 1


def objective(model, X, y, weights):
    w = np.atleast_2d(model.coef_)
    if model.fit_intercept:
        w = np.c_[w, model.intercept_ / model.intercept_scaling]
    A, b, owner = constraints(model, X, y)
    slack = np.zeros(len(y))
    np.maximum.at(slack, owner, b - A @ w.ravel())
    penalty = np.abs(w).sum() if getattr(model, "penalty", "") == "l1" else (w**2).sum() / 2
    return penalty + model.C * weights @ slack ** power_of(model)


def clarabel_optimum(model, X, y, weights):
    A, b, owner = constraints(model, X, y)
    l1, squared = getattr(model, "penalty", "") == "l1", power_of(model) == 2
    A = np.c_[A, -A] if l1 else A
    n, d, cost = len(y), A.shape[1], model.C * weights
    non_negative = np.eye(d + n)[0 if l1 else d :]
    G = np.r_[np.c_[A, np.eye(n)[owner]], non_negative]
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    solution = clarabel.DefaultSolver(
        sp.diags(np.r_[np.full(d, 1.0 - l1), 2 * cost * squared], format="csc"),
        np.r_[np.full(d, float(l1)), cost * (not squared)],
        sp.csc_matrix(-G),
        -np.r_[b, np.zeros(len(non_negative))],
        [clarabel.NonnegativeConeT(len(G))],
        settings,
    ).solve()
    assert solution.status == clarabel.SolverStatus.Solved
    return solution.obj_val


def assert_agrees_with_clarabel(name, seed):
    rng = np.random.default_rng(seed)
    X, y = sample(name, rng, *[(80, 4), (50, 20), (15, 40)][seed % 3])
    X = (X + rng.choice([0, 3])) * (rng.random(X.shape) < rng.choice([0.25, 1]))
    weights = np.r_[1, 1, 1, rng.choice([0, 0.5, 1, 3], len(y) - 3)]
    model = make(
        name,
        C=10 ** rng.uniform(-2, 2),
        fit_intercept=bool(rng.random() < 0.7),
        intercept_scaling=rng.choice([1.0, 5.0]),
        tol=1e-7,
    ).fit(sp.csr_array(X) if seed % 2 else X, y, sample_weight=weights)

    optimum, certificate = clarabel_optimum(model, X, y, weights), model.certificate_
    assert certificate.status == "optimal"
    assert certificate.primal_objective == pytest.approx(objective(model, X, y, weights), rel=1e-9)
    assert certificate.primal_objective == pytest.approx(optimum, rel=2e-6, abs=1e-7)
    assert certificate.dual_objective == pytest.approx(optimum, rel=2e-6, abs=1e-7)


@each_formulation
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.usefixtures("either_linear_path")
def test_agrees_with_clarabel(name, seed):
    assert_agrees_with_clarabel(name, seed)


@each_formulation
@pytest.mark.parametrize("seed", range(3))
def test_agrees_with_clarabel_where_nothing_can_be_factorized(name, seed, monkeypatch):
    force_general(monkeypatch)
    for module in (newton_step, solve):
        monkeypatch.setattr(module, "MAX_DIRECT_SIZE", 0)
    assert_agrees_with_clarabel(name, seed)


@pytest.mark.parametrize("n_classes", [2, 12])
@pytest.mark.usefixtures("either_linear_path")
def test_the_joint_problem_agrees_with_clarabel_for_any_classes(n_classes):
    rng = np.random.default_rng(0)
    y, weights = np.arange(36) % n_classes, rng.uniform(0.5, 2, 36)
    X = rng.normal(size=(36, 8)) + rng.normal(size=(n_classes, 8))[y]
    model = make("crammer-singer", C=0.3, tol=1e-7).fit(X, y, weights)
    optimum, certificate = clarabel_optimum(model, X, y, weights), model.certificate_
    assert certificate.dual_objective == pytest.approx(optimum, rel=2e-6)
    assert certificate.primal_objective == pytest.approx(optimum, rel=2e-6)
    if n_classes == 2:  # the model keeps only the difference of the two classes' weights
        halves = np.array([-0.5, 0.5])
        model.coef_, model.intercept_ = halves[:, None] * model.coef_, halves * model.intercept_
    assert objective(model, X, y, weights) == pytest.approx(optimum, rel=2e-6)


@each_formulation
@pytest.mark.parametrize("max_iter", [0, 1, 2])
def test_an_early_stop_still_brackets_the_optimum(name, max_iter):
    X, y = sample(name, np.random.default_rng(0), 60, 20)
    model, weights = make(name, max_iter=max_iter, C=10, tol=1e-9), np.ones(60)
    with pytest.warns(UserWarning, match="KKT violation of .* Raise max_iter"):
        certificate = model.fit(X, y).certificate_
    assert (certificate.status, model.n_iter_) == ("iteration_limit", max_iter)
    assert certificate.primal_objective == pytest.approx(objective(model, X, y, weights))
    optimum = clarabel_optimum(model, X, y, weights)
    assert certificate.dual_objective <= optimum * (1 + 1e-7)
    assert certificate.primal_objective >= optimum * (1 - 1e-7)


AWKWARD = {
    "unscaled": (2000, 6, lambda X: (X + 3) * np.logspace(-2, 5, 6)),
    "timestamps": (500, 3, lambda X: X * [1e6, 1, 1] + [1.7e9, 0, 0]),
    "repeated rows and columns": (400, 2, lambda X: np.tile(X.round(), 2)),
    "wide and uncentered": (40, 3000, lambda X: X + 10),
    "tiny": (50, 3, lambda X: X * 1e-12),
    "all zero": (20, 2, lambda X: X * 0),
}


@each_formulation
@pytest.mark.parametrize("kind", AWKWARD)
@pytest.mark.usefixtures("either_linear_path")
def test_ill_conditioned_data_is_solved(name, kind):
    n, d, distort = AWKWARD[kind]
    X, y = sample(name, np.random.default_rng(1), n, d)
    X = distort(X)
    model = make(name).fit(X, y)
    assert model.certificate_.status == "optimal"
    reached = objective(model, X, y, np.ones(n))
    assert reached == pytest.approx(model.certificate_.dual_objective, rel=1e-3)


@pytest.mark.parametrize("name", ["squared hinge", "hinge", "l1", "crammer-singer"])
@pytest.mark.parametrize("load", [load_breast_cancer, load_wine])
@pytest.mark.parametrize("C", [1, 1e5])
def test_unscaled_real_data_is_solved(name, load, C):
    assert make(name, C=C).fit(*load(return_X_y=True)).certificate_.status == "optimal"
