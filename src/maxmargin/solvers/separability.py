"""Detects that a hard margin (C = ∞) has no solution, and finds the rows in conflict."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._idioms import public
from maxmargin._types import Data, Floats, Indices
from maxmargin.optim.duality import KKTReport
from maxmargin.optim.problem import DualProblem
from maxmargin.optim.solution import Solution

#: The linear program cannot be interrupted, so it is tried only up to this many multiply-adds.
_MOST_WORK = 3e8
#: The time limit that HiGHS gets for it.
_MOST_SECONDS = 1.0
#: If the bound on the rounding of ‖w‖² is over this many times ‖w‖², the scores are only rounding.
_MOST_NORM_ERROR = 16


@public
class NotSeparableError(ValueError):
    """With ``C=inf``, no function of the kernel fits every row.

    Attributes
    ----------
    rows : ndarray of int
        Training rows that are in conflict by themselves, those that weigh most in it first.
    """

    def __init__(self, message: str, rows: Any = ()) -> None:
        super().__init__(message)
        self.rows = np.asarray(rows, dtype=np.intp)


def refuse_if_inseparable(
    solution: Solution,
    problem: DualProblem,
    beta: Floats,
    residual: Floats,
    linear_rows: Data | None,
) -> None:
    """Raise `NotSeparableError` if SMO ended because β diverged along a ray with Kβ = 0.

    Under a linear kernel `linear_rows` is the data, and a linear program decides if time allows.
    """
    if solution.status != "stalled" or solution.report.primal < math.inf:
        return
    if linear_rows is not None:
        with suppress(TimeoutError):
            # The ray's own rows make a small program. Only if they hold no conflict are all needed.
            for variables in (np.flatnonzero(beta), np.arange(problem.size)):
                ray = _linear_ray(linear_rows, problem.take(variables))
                if ray is not None:
                    raise _not_separable_error(problem, problem.rows[variables], ray, "")
            return
    if not _separates_clearly(problem, residual, solution.report):
        raise _not_separable_error(problem, problem.rows, beta, ", to within float64")


def _separates_clearly(problem: DualProblem, residual: Floats, report: KKTReport) -> bool:
    """Return whether a classifier's computed scores clear half of the margin in every row.

    The data is then not called inseparable, even if the bound on the rounding is a little too wide
    to prove otherwise. Scores that are only rounding may clear it by chance, and do not count.
    """
    if problem.kind != "hard" or report.norm_error > _MOST_NORM_ERROR * report.squared_norm:
        return False
    is_positive = problem.upper > 0
    return bool(residual[is_positive].max() - residual[~is_positive].min() < 1)


def _linear_ray(X: Data, problem: DualProblem) -> Floats | None:
    """Find a β with Xᵀβ = 0 and Σβ = 0 that raises the dual objective, or return None.

    By Farkas's lemma there is one exactly if the primal is infeasible. Raise TimeoutError if it
    would take too long to tell.
    """
    from scipy.optimize import linprog  # slow to import, and seldom needed

    if problem.size == 0:
        return None
    rows = sp.csr_array(X[problem.rows])
    used, columns = np.unique(rows.indices, return_inverse=True)
    if problem.size * min(problem.size, len(used)) ** 2 > _MOST_WORK:
        raise TimeoutError
    sizes = np.zeros(len(used))
    np.maximum.at(sizes, columns, np.abs(rows.data))
    scaled = rows.data / np.where(sizes > 0, sizes, 1.0)[columns]
    rows = sp.csr_array((scaled, columns, rows.indptr), shape=(problem.size, len(used)))
    moments = sp.vstack([rows.T, np.ones((1, problem.size))])
    # The variables are the positive and negative parts of β, where its bounds allow them.
    allowed = np.r_[problem.upper > 0, problem.lower < 0]
    gain = (np.r_[problem.target, -problem.target] - problem.epsilon)[allowed]
    result = linprog(
        -gain / (np.abs(gain).max() or 1.0),
        A_ub=np.ones((1, len(gain))),
        b_ub=[1.0],
        A_eq=sp.hstack([moments, -moments], format="csc")[:, allowed],
        b_eq=np.zeros(len(used) + 1),
        method="highs",
        options={"time_limit": _MOST_SECONDS},
    )
    if result.status == 1:
        raise TimeoutError
    if not result.success or result.fun > -1e-9:
        return None
    parts = np.zeros(2 * problem.size)
    parts[allowed] = result.x
    return parts[: problem.size] - parts[problem.size :]


def _not_separable_error(
    problem: DualProblem, rows: Indices, ray: Floats, caveat: str
) -> NotSeparableError:
    """Build the error, with the rows that weigh most in `ray` named first."""
    size = np.abs(ray)
    order = np.argsort(-size, kind="stable")
    conflicting = rows[order[size[order] > 1e-9 * size.max()]]
    shown = ", ".join(map(str, conflicting[:10])) + (", …" if len(conflicting) > 10 else "")
    if problem.kind == "hard":
        conflict, cure = "separates the classes", "Use a finite C"
    else:
        conflict, cure = "passes within epsilon of every target", "Use a finite C, or raise epsilon"
    return NotSeparableError(
        f"With C=inf there is no solution: no function of this kernel {conflict}{caveat}. "
        f"Rows {shown} conflict (the error's `rows` lists all {len(conflicting)}). {cure}.",
        conflicting,
    )
