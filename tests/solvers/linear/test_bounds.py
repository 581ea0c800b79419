"""On hostile but legal data, each certificate is judged by plain formulas in extended precision."""

import warnings
from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse as sp

from maxmargin import LinearSVC, LinearSVR
from maxmargin.optim.design import Design
from maxmargin.solvers.linear import bounds, solve
from maxmargin.solvers.linear.batched import BatchedLinearSolver

WIDE = np.longdouble
FILL = 9.97e36

pytestmark = pytest.mark.skipif(np.finfo(WIDE).eps > 1e-18, reason="no extended precision here")

MODELS = {
    "squared hinge": lambda: LinearSVC(),
    "hinge": lambda: LinearSVC(loss="hinge"),
    "l1": lambda: LinearSVC(penalty="l1"),
    "crammer-singer": lambda: LinearSVC(multi_class="crammer_singer"),
    "tube": lambda: LinearSVR(epsilon=0.1),
    "squared tube": lambda: LinearSVR(epsilon=0.1, loss="squared_epsilon_insensitive"),
}


def filled(X, rng, fraction, columns=1):
    chosen = rng.random((len(X), columns)) < fraction
    chosen[0] = True
    X[:, :columns][chosen] = FILL
    return X


DATA = {
    "one fill value": lambda X, rng: filled(X, rng, 0),
    "fill values in few rows": lambda X, rng: filled(X, rng, 0.05, 2),
    "fill values in most rows": lambda X, rng: filled(X, rng, 0.8),
    "timestamps": lambda X, rng: X + np.eye(X.shape[1])[0] * 1.7 * 1e3 ** rng.integers(3, 7),
    "start and end times": lambda X, rng: (
        X + np.eye(X.shape[1])[:2].sum(0) * 10 ** rng.uniform(9, 15)
    ),
    "columns of any scale": lambda X, rng: X * 10 ** rng.uniform(-12, 12, X.shape[1]),
    "large sparse values": lambda X, rng: sp.csr_array(
        X * (rng.random(X.shape) < 0.3) * np.where(rng.random(X.shape) < 0.1, 1e12, 1)
    ),
}


def hostile_problem(kind, name, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=[(60, 3), (120, 8), (12, 30)][seed % 3])
    y = X[:, 0] - X[:, 1] + X[:, 2] + 0.5 * rng.normal(size=len(X))
    if "tube" not in name:
        y = y.argsort().argsort() * (3 if name == "crammer-singer" else 2) // len(y)
    return DATA[kind](X, rng), y


def fit_with_multipliers(model, X, y, monkeypatch):
    certify, combine, betas, summed = solve.certify, bounds._bounded_combination, {}, []

    def watching(design, beta, extended):
        summed.append(beta.copy())
        return combine(design, beta, extended)

    def keeping_beta(*arguments):
        w, certificate = certify(*arguments)
        betas[certificate.primal_objective, certificate.dual_objective] = summed[-1]
        return w, certificate

    def keeping_small_beta(solver, losses, plain=BatchedLinearSolver.solve):
        batch = plain(solver, losses)
        betas[tuple(batch.results[0, 2:])] = batch.beta[0]
        return batch

    with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(bounds, "_bounded_combination", watching)
        patch.setattr(solve, "certify", keeping_beta)
        patch.setattr(BatchedLinearSolver, "solve", keeping_small_beta)
        certificate = model.fit(X, y).certificate_
    return betas[certificate.primal_objective, certificate.dual_objective].astype(WIDE)


def truth(name, model, X, y, beta):
    """The primal and dual objectives at C = 1, and how far β is from suiting the scores."""
    X = np.c_[X.toarray() if sp.issparse(X) else X, np.ones(len(y))].astype(WIDE)
    w = np.c_[np.atleast_2d(model.coef_), model.intercept_].T.astype(WIDE)
    scores, combination = X @ w, X.T @ beta
    if name == "crammer-singer":
        own = np.eye(3)[y]
        slope = own - scores
        lead = slope - slope.min(axis=1, keepdims=True)
        primal = (w**2).sum() / 2 + (lead * own).sum()
        return primal, (beta * own).sum() - (combination**2).sum() / 2, lead[beta < own].max()

    tube, squared = "tube" in name, name not in ("hinge", "tube")
    target, epsilon = (y, 0.1) if tube else (2.0 * y - 1, 0.0)
    residual = target - scores[:, 0]
    miss = np.maximum(np.abs(residual) - epsilon if tube else target * residual, 0)
    loss = (miss**2 if squared else miss).sum()

    cap = np.inf if squared else 1.0
    slope = residual - squared * beta / 2
    up = (slope - np.where(beta >= 0, epsilon, -epsilon))[beta < np.where(tube | (y > 0), cap, 0)]
    down = (-slope - np.where(beta <= 0, epsilon, -epsilon))[
        beta > np.where(tube | (y == 0), -cap, 0)
    ]
    violation = np.r_[up, down, 0].max()

    def gain(beta):
        return target @ beta - epsilon * np.abs(beta).sum() - squared * (beta @ beta) / 4

    if name != "l1":
        return (w**2).sum() / 2 + loss, gain(beta) - combination @ combination / 2, violation
    off = np.where(w[:, 0] == 0, np.abs(combination) - 1, np.abs(combination - np.sign(w[:, 0])))
    return (
        np.abs(w).sum() + loss,
        gain(beta / max(np.abs(combination).max(), 1)),
        max(violation, *off),
    )


def assert_honest(kind, name, seed, monkeypatch):
    X, y = hostile_problem(kind, name, seed)
    model = MODELS[name]().set_params(max_iter=250)
    beta = fit_with_multipliers(model, X, y, monkeypatch)
    primal, dual, violation = truth(name, model, X, y, beta)
    certificate = model.certificate_
    assert certificate.primal_objective >= primal * (1 - 1e-12)
    assert certificate.dual_objective <= dual + 1e-12 * abs(dual)
    assert certificate.kkt_violation >= violation * (1 - 1e-12)
    if certificate.status == "optimal":
        assert violation <= model.tol
        assert primal - dual <= 10 * model.tol * primal
    return certificate.status


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("kind", DATA)
@pytest.mark.usefixtures("either_linear_path")
def test_the_certificate_is_on_the_safe_side(kind, name, monkeypatch):
    seed = list(DATA).index(kind) + list(MODELS).index(name)
    assert_honest(kind, name, seed, monkeypatch)


@pytest.mark.parametrize("name", MODELS)
def test_timestamps_are_proved(name, monkeypatch):
    monkeypatch.setitem(DATA, "times", lambda X, _: X * [1e9, 1, 1] + [1.7e12, 0, 0])
    assert assert_honest("times", name, 0, monkeypatch) == "optimal"


@pytest.mark.parametrize("rows", [400, 30_000, 200_000])
def test_the_sum_of_repeated_rows_is_within_its_bound(rows):
    X = np.tile(np.random.default_rng(0).uniform(0.1, 1, 6), (rows, 1))
    beta = np.where(np.arange(rows) < 3 * rows // 4, 1.0, -3.0)  # so the exact sum is zero
    total, slack, _ = bounds._bounded_combination(Design(X), beta, extended=False)
    assert (np.abs(total) <= slack).all()
    assert (slack <= 1e-11 * (np.abs(beta) @ X)).all()


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_the_extended_sum_is_within_its_bound_of_the_exact_one(storage):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 3)) + np.array([1.7e12, 1e5, 0])
    beta = np.sort(rng.normal(size=(3000, 2)), axis=0)  # so the partial sums grow large
    beta -= beta.mean(axis=0)
    total, slack, _ = bounds._bounded_combination(Design(storage(X)), beta, extended=True)
    for j, k in np.ndindex(total.shape):
        exact = sum(Fraction(x) * Fraction(b) for x, b in zip(X[:, j], beta[:, k], strict=True))
        error = abs(Fraction(*total[j, k].as_integer_ratio()) - exact)
        assert error <= slack[j, 0] <= 1e-18 * np.abs(X[:, j]) @ np.abs(beta[:, k])
