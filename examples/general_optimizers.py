"""Gives one small soft-margin problem to SciPy's general methods, and to our solver.

    python examples/general_optimizers.py

Each answer (w, b) is judged by the same objective, ½‖w‖² + C Σ max(0, 1 − y(⟨w, x⟩ + b)). Our
certificate bounds its minimum from below.
"""

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, linprog, minimize
from sklearn.datasets import load_wine
from sklearn.preprocessing import scale

from maxmargin import SVC

X, cultivar = load_wine(return_X_y=True)
X, y, C = scale(X), np.where(cultivar == 1, 1.0, -1.0), 1.0
n, d = X.shape
# With v = (w, b), the margins are A v, and the penalty is ½ vᵀ P v.
A = y[:, None] * np.column_stack([X, np.ones(n)])
P = np.diag(np.r_[np.ones(d), 0.0])
START = np.zeros(d + 1)


def objective(v):
    return v @ P @ v / 2 + C * np.maximum(1 - A @ v, 0).sum()


def gradient(v):
    """A subgradient: the hinge has no derivative where a row is exactly on the margin."""
    return P @ v - C * A[A @ v < 1].sum(axis=0)


def subgradient_descent():
    """SciPy has no plain descent. With steps of 1/t it converges, slowly and with no proof."""
    v = START
    for step in range(1, 2001):
        v = v - gradient(v) / (step + 10)
    return v, step


def conjugate_gradients():
    """SciPy's first-order method. Its line search expects a smooth function."""
    result = minimize(objective, START, jac=gradient, method="CG")
    return result.x, result.nit


def newton():
    """The Hessian is P wherever it exists, so it knows nothing of the data."""
    result = minimize(objective, START, jac=gradient, hess=lambda v: P, method="Newton-CG")
    return result.x, result.nit


def nelder_mead():
    result = minimize(objective, START, method="Nelder-Mead")
    return result.x, result.nit


def linear_programming():
    """Exact, but for another problem: ‖w‖₁ in place of ½‖w‖². The variables are v⁺, v⁻ and ξ."""
    cost = np.r_[P.diagonal(), P.diagonal(), np.full(n, C)]
    result = linprog(cost, A_ub=-np.hstack([A, -A, np.eye(n)]), b_ub=-np.ones(n))
    return result.x[: d + 1] - result.x[d + 1 : 2 * d + 2], result.nit


def quadratic_programming():
    """The dual, given to a general method. It is exact, and its steps cost about n³."""
    Q = A[:, :d] @ A[:, :d].T
    result = minimize(
        lambda alpha: (alpha @ Q @ alpha / 2 - alpha.sum(), Q @ alpha - 1),
        np.zeros(n),
        jac=True,
        bounds=Bounds(0, C),
        constraints=LinearConstraint(y, 0, 0),
        method="SLSQP",
        options={"ftol": 1e-12, "maxiter": 500},
    )
    w, free = result.x @ A[:, :d], (result.x > 1e-6) & (result.x < C - 1e-6)
    return np.r_[w, np.mean(y[free] - X[free] @ w)], result.nit


def compare():
    """Each method's objective, its relative excess over the proven bound, and its iterations."""
    model = SVC(kernel="linear", C=C).fit(X, y)
    answers = {
        "subgradient descent": subgradient_descent(),
        "conjugate gradients": conjugate_gradients(),
        "Newton-CG": newton(),
        "Nelder-Mead": nelder_mead(),
        "linear program (L1)": linear_programming(),
        "SLSQP on the dual": quadratic_programming(),
        "maxmargin": (np.r_[model.coef_[0], model.intercept_], model.n_iter_[0]),
    }
    bound = model.certificate_.dual_objective
    return {
        name: (objective(v), objective(v) / bound - 1, iterations)
        for name, (v, iterations) in answers.items()
    }


if __name__ == "__main__":
    print(f"{'method':<22}{'objective':>12}{'excess':>10}{'iterations':>12}")
    for name, (value, excess, iterations) in compare().items():
        print(f"{name:<22}{value:>12.6f}{excess:>10.0e}{iterations:>12}")
