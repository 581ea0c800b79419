"""Making β feasible: starting points, guesses for another C, and repair of a drifted Σβ."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from maxmargin._arrays import Segments
from maxmargin._native import engine
from maxmargin._types import Floats
from maxmargin.optim.problem import DualProblem

#: Above this fraction of its bound, a coefficient is on the bound but for rounding.
ON_BOUND = 1 - 1e-9
#: Σβ counts as lost once it is off by this fraction of ‖β‖₁. Ordinary fits stay far below it.
_LOST_SUM = 1e-10
#: Under a linear kernel or in SVDD, an error in Σβ may move a score by this fraction of `tol`.
_HARMLESS_FRACTION = 1e-3


def starting_near(
    problem: DualProblem, guess: Floats, problems: Segments | None = None
) -> DualProblem:
    """Return the problem with a feasible start that differs from `guess` in few places.

    `problems` are the segments of a batch, each of which keeps its own sums.
    """
    parts = np.where(problem.groups(), problem.start, 0.0)
    sums = parts.sum(axis=1, keepdims=True) if problems is None else problems.sum(parts)
    return replace(problem, start=with_sums(guess, problem.lower, problem.upper, sums, problems))


def with_sums(
    guess: Floats, lower: Floats, upper: Floats, sums: Any, problems: Segments | None = None
) -> Floats:
    """Return a β in the box that has these sums, and differs from `guess` in few places.

    `sums` has a row for each group of variables, and a column for each of the `problems`. From a
    guess of zero, all of a group's variables but one end on a bound or at zero.
    """
    beta = np.array(guess, dtype=np.float64)
    edges = np.array([0, len(beta)]) if problems is None else problems.edges
    engine.make_feasible(edges, lower, upper, beta, np.asarray(sums, dtype=np.float64))
    return beta


def has_lost_its_sum(beta: Floats) -> bool:
    """Return whether Σβ, which should be zero, exceeds `_LOST_SUM` × ‖β‖₁."""
    return bool(is_sum_lost(beta.sum(dtype=np.longdouble), np.abs(beta).sum(), np.inf))


def is_sum_lost(drift: Any, l1: Any, harmless: float) -> Any:
    """Return whether the drift of Σβ exceeds `_LOST_SUM` × ‖β‖₁ or `harmless`, for one or many."""
    return (abs(drift) > _LOST_SUM * l1) | (abs(drift) > harmless)


def harmless_sum(largest_diagonal: float, tol: float, *, moves_scores: bool) -> float:
    """Return how far Σβ may drift without moving a score.

    The drift `moves_scores` in two cases. SVDD's center is β over its sum. A linear kernel's w is
    summed from an origin among the rows, and the solver, the model and `certify` each choose their
    own. Their w differ by Σβ times the difference of the origins.
    """
    is_limited = moves_scores and largest_diagonal
    return _HARMLESS_FRACTION * tol / largest_diagonal if is_limited else np.inf


def harmless_to_gap(harmless: float, l1: Any, total_bound: Any) -> Any:
    """Return a `harmless_sum` that also spares the duality gap, for one problem or several.

    Moving the scores costs up to the sum of the bounds for each unit, and the objective is of the
    order of ‖β‖₁. So less is harmless where β stays far below its bounds. C = ∞ has no such cost.
    """
    return harmless * np.where(total_bound < np.inf, l1 / total_bound, 1.0)


def with_sum_restored(
    problem: DualProblem, beta: Floats, total: float, harmless: float
) -> Floats | None:
    """Return a point near β whose sum is `total`, or None if β will do or cannot be repaired.

    Each SMO iteration rounds the sum, at the size that β then has, which may be far above its final
    size.
    """
    if problem.kind == "novelty" and not problem.is_sphere:  # there the drift only changes ν
        return None
    if harmless < np.inf and beta.any():
        harmless = harmless_to_gap(harmless, np.abs(beta).sum(), bounds_of(problem).sum())
    if not is_sum_lost(beta.sum(dtype=np.longdouble) - total, np.abs(beta).sum(), harmless):
        return None
    room = np.minimum(np.abs(beta), np.minimum(problem.upper - beta, beta - problem.lower))
    restored, last = beta.copy(), np.inf
    # The smallest variable with room takes the excess, since its last digit is the finest. A still
    # smaller one then takes what that digit could not hold.
    while 0 < abs(excess := math.fsum([*restored.tolist(), -total])) < last / 2:
        if not len(free := np.flatnonzero(room > 2 * abs(excess))):
            break
        smallest, last = free[np.abs(beta[free]).argmin()], abs(excess)
        restored[smallest] -= excess
        room[smallest] -= last
    if last < np.inf:
        return restored
    if problem.split or problem.is_sphere or not has_lost_its_sum(beta):
        return None
    return starting_near(replace(problem, start=np.zeros(problem.size)), beta).start


def fill(bound: Floats, total: float) -> Floats:
    """Return values in [0, bound] that sum to `total`, with all but one at an end of their range.

    They are filled in a scattered order, so that sorted data starts as well as shuffled data.
    """
    zero = np.zeros(len(bound))
    return with_sums(zero, zero, bound, [[total]])


def bounds_of(problem: DualProblem) -> Floats:
    """Return the largest |β| that each variable may take."""
    return np.maximum(problem.upper, -problem.lower)


def mostly_bounded(beta: Floats, bound: Floats, problems: Segments | None = None) -> Any:
    """Return whether most support vectors are at their bounds, so that β grows in step with C.

    With `problems`, the segments of a batch, return that for each problem.
    """
    count = np.count_nonzero if problems is None else problems.sum
    return 2 * count(np.abs(beta) > ON_BOUND * bound) > count(beta != 0)


def carried(
    beta: Floats, old_bound: Floats, new_bound: Floats, problems: Segments | None = None
) -> Floats:
    """Guess β for new bounds, as after a change of C.

    Variables on a bound move with it. The free ones are scaled too if β is `mostly_bounded`.
    """
    grows = mostly_bounded(beta, old_bound, problems)
    grows = (grows if problems is None else problems.spread(grows)) & (beta != 0)
    guess = np.where(
        grows, np.divide(beta, old_bound, out=beta.copy(), where=grows) * new_bound, beta
    )
    return np.where(np.abs(beta) > ON_BOUND * old_bound, np.sign(beta) * new_bound, guess)
