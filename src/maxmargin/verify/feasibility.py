"""Puts a model's coefficients back into its dual problems as β, and checks that β is feasible."""

from __future__ import annotations

from typing import NoReturn

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import located
from maxmargin._types import Floats, Indices
from maxmargin.optim.feasible_points import bounds_of
from maxmargin.optim.problem import DualProblem, ProblemBatch

#: The advice that ends each error about data that does not match the model.
ADVICE = "Pass the X, y and sample_weight of the fit, in the same order, and keep its parameters."
#: A coefficient may exceed its bound by this fraction, which is put down to rounding.
_BOUND_ROUNDING = 1e-11
#: Σβ may miss its equality constraint by this fraction of ‖β‖₁, after the rounding of many steps.
_SUM_ROUNDING = 1e-9
#: A coefficient that is inside its bound by at most this fraction is on it. Any other is free.
_ON_BOUND = 1e-14


def coefficients_in(
    batch: ProblemBatch, first: int, columns: sp.csc_array, support: Indices
) -> Floats:
    """Return the coefficient of each variable's row, for the outputs from `first` on.

    Center j of `columns` is row ``support[j]``. Raise ValueError if one is not in its problem.
    """
    (problem, segments), count = batch, len(batch.segments)
    starts = columns.indptr[first : first + count + 1]
    entries, outputs = slice(starts[0], starts[-1]), np.arange(count)
    keys = count * support[columns.indices[entries]] + outputs.repeat(starts[1:] - starts[:-1])
    order = keys.argsort()
    keys, values = keys[order], columns.data[entries][order]
    places, is_found = located(keys, count * problem.rows + segments.spread(outputs))
    is_stray = values != 0
    is_stray[places[is_found]] = False
    if is_stray.any():
        _refuse(keys[is_stray][0] // count)
    return np.where(is_found, np.append(values, 0.0)[places], 0.0)


def within_bounds(batch: ProblemBatch, beta: Floats, errors: Floats) -> Floats:
    """Return the problems' β, from the scaled coefficient and the error of each variable's row.

    Values within rounding of a bound are put on it. Raise ValueError for any that is further
    outside.
    """
    problem, edges = batch.joined, batch.segments.edges[1:-1]
    if problem.kind == "nu-tube":
        parts = map(
            _split_by_sign, batch.problems(), np.split(beta, edges), np.split(errors, edges)
        )
        beta = np.concatenate(list(parts))
    for bound in (problem.lower, problem.upper):
        rounding = np.where(np.abs(beta) > np.abs(bound), _BOUND_ROUNDING, _ON_BOUND)
        is_on = (np.abs(beta - bound) <= rounding * np.abs(bound)) & np.isfinite(bound)
        beta = np.where(is_on, bound, beta)
    if len(outside := problem.rows[(beta < problem.lower) | (beta > problem.upper)]):
        _refuse(outside.min())
    return beta


def meets_equality_constraints(
    batch: ProblemBatch, beta: Floats, stopped_short: bool
) -> np.ndarray:
    """Return whether each problem's β meets the dual's equality constraints.

    One fails only if rounding in a fit that stopped short explains the miss. For any other miss,
    raise ValueError.
    """
    problem, segments = batch
    excess = np.abs(segments.sum((beta - problem.start) * problem.groups())).max(axis=0)
    is_met = is_explained = excess <= _SUM_ROUNDING * segments.sum(np.abs(beta))
    # Past float64's limit, β can swing out to its bounds and fall back to little but rounding.
    if stopped_short:
        is_explained = is_met | (excess <= _SUM_ROUNDING * segments.sum(bounds_of(problem)))
    if not is_explained.all():
        raise ValueError(
            "The model is not feasible for this data: the sum of its coefficients misses the "
            f"dual's equality constraint by {excess[~is_explained][0]:.3g}. {ADVICE}"
        )
    return is_met


def _refuse(row: int) -> NoReturn:
    raise ValueError(
        f"The model is not feasible for this data: the coefficient of row {row} is outside the "
        f"bounds that its label, its weight and C allow. {ADVICE}"
    )


def _split_by_sign(problem: DualProblem, coefficients: Floats, errors: Floats) -> Floats:
    """Split ν-regression's coefficients α − α* into its 2n variables, α and −α*.

    Where ε is zero, both may be non-zero in one row.
    """
    half = slice(problem.size // 2)
    net = coefficients[half]
    alpha, minus_alpha_star = np.maximum(net, 0), np.minimum(net, 0)
    budget, room = problem.start[half].sum(), problem.upper[half] - np.abs(net)
    unspent, both = budget - alpha.sum(), np.zeros_like(net)
    if unspent > _SUM_ROUNDING * budget:
        order = np.abs(errors[half]).argsort()  # only a row that is fitted exactly should hold both
        room = np.maximum(room, 0)[order]
        both[order] = np.clip(unspent - (np.cumsum(room) - room), 0, room)
    return np.r_[alpha + both, minus_alpha_star - both]
