"""Finds the β of a ν-SVC or one-class problem whose optimum is w = 0, under a linear kernel.

That is so if ν leaves no margin, or the origin lies well inside the data. The optimum is then any
feasible β with Xᵀβ = 0. An interior-point method approaches such a β very slowly, since all its
multipliers vanish, and projecting on that set takes a few Newton steps.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from maxmargin._types import Floats
from maxmargin.optim.control import Control
from maxmargin.optim.design import Design, inner, largest
from maxmargin.optim.feasible_points import bounds_of
from maxmargin.optim.losses import is_free, smoothed_beta
from maxmargin.optim.newton_step import Growth, cholesky, inverse_of, line_search, loss_growth
from maxmargin.optim.problem import DualProblem

#: The most Newton steps. A problem that needs more is on the verge of having a margin.
_MAX_STEPS = 30
#: This fraction of the diagonal of XᵀX is added to the Hessian, which dependent columns make
#: singular.
_DAMPING = 1e-11
#: A residual under this fraction of the size of its terms is rounding, in a sum of any length.
_ROUNDING = 4 * np.finfo(float).eps


def zero_optimum(
    design: Design, problem: DualProblem, sums: Floats, control: Control
) -> Floats | None:
    """Return a β in the box with Xᵀβ = `sums`, or None if there is none or none was found.

    It is the nearest to the β that spreads each group's sum in proportion to the bounds. Newton's
    method runs on the multipliers of the equations, whose dual function is piecewise quadratic.
    """
    bounds, center = bounds_of(problem), np.zeros(problem.size)
    for group in problem.groups():
        if room := bounds[group].sum():
            center[group] = bounds[group] * (problem.start[group].sum() / room)
    respond = partial(_respond, problem, center, bounds)
    diagonal = np.maximum(design.gram_diagonal(bounds), 1e-300)
    sizes = np.sqrt(diagonal * bounds.sum())  # at least Σᵢ |βᵢ xᵢ|, by Cauchy–Schwarz
    multipliers, scores = np.zeros(design.n_features), np.zeros(problem.size)
    # Equal terms, as in a column of flags, all round the same way, so the error grows with n.
    best, least_miss = None, problem.size * _ROUNDING / 4
    for _ in range(_MAX_STEPS):
        beta = respond(scores)
        residual = design.transposed_times(beta) - sums
        if (miss := largest(residual / sizes)) < least_miss:
            best, least_miss = beta, miss
        elif best is not None:
            break
        if miss <= _ROUNDING:
            return beta
        # The multipliers may show that no β in the box meets the equations.
        least = np.minimum(problem.lower * scores, problem.upper * scores).sum()
        if least > inner(sums, multipliers) or control.out_of_time():
            break
        hessian = design.gram(bounds * is_free(problem, beta), control)
        step = inverse_of(cholesky(hessian + np.diag(_DAMPING * diagonal)))(residual)
        change = design.times(step)
        length = _step_length(-inner(residual, step), loss_growth(respond, scores, beta, change))
        multipliers, scores = multipliers + length * step, scores + length * change
    return best


def _step_length(first_slope: float, growth: Callable[[float], float]) -> float:
    return line_search(first_slope, lambda length: Growth(growth(length)))


def _respond(problem: DualProblem, center: Floats, bounds: Floats, scores: Floats) -> Floats:
    """Return the β that the multipliers imply, given their scores."""
    return smoothed_beta(problem, -scores, center, bounds)
