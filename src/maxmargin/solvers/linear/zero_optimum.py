"""Finds the β of a ν-SVC or one-class problem whose optimum is w = 0, under a linear kernel.

That is so if ν leaves no margin, or the origin lies well inside the data. The optimum is then any
feasible β with Xᵀβ = 0. An interior-point method approaches such a β very slowly, since all its
multipliers vanish, and projecting on that set takes a few Newton steps.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from maxmargin import _blas
from maxmargin._types import Floats
from maxmargin.optim.control import Control
from maxmargin.optim.design import Design, inner, largest
from maxmargin.optim.feasible_points import bounds_of, starting_near
from maxmargin.optim.losses import is_free, smoothed_beta
from maxmargin.optim.newton_step import Growth, cholesky, inverse_of, line_search, loss_growth
from maxmargin.optim.problem import DualProblem

#: The most Newton steps. A problem that needs more is on the verge of having a margin.
_MAX_STEPS = 30
#: This fraction of the diagonal of XᵀX is added to the Hessian, which dependent columns make
#: singular.
_DAMPING = 1e-11
#: A residual under this fraction of the size of its terms is rounding.
_ROUNDING = 2 * np.finfo(float).eps
#: Under this fraction it is summed again in extended precision, since the equal terms of a column
#: of flags all round the same way.
_NEAR = 1e-9


def with_group_columns(
    X: Floats, problem: DualProblem, threads: int = 1
) -> tuple[Design, Floats, Floats]:
    """Return the problem's rows, centered, with a column that marks each group of variables.

    Also return `InteriorPoint`'s ridge and shift. The shift is the Xᵀβ at which w is zero.
    """
    groups = [group for group in problem.groups() if group.any()]
    sums = np.array([problem.start[group].sum() for group in groups])
    # With Σβ fixed, centering changes Xᵀβ only by a constant. It keeps the columns of X from being
    # nearly parallel to those of the constraints.
    points = np.asarray(X[problem.rows], dtype=float)
    mean = points.mean(axis=0)
    design = Design(np.column_stack([points - mean, *groups]), threads)
    ridge = np.concatenate([np.ones_like(mean), np.zeros_like(sums)])
    return design, ridge, np.concatenate([-sums.sum() * mean, sums])


def projection_start(X: Floats, problem: DualProblem, control: Control) -> Floats | None:
    """Return a feasible β with w = 0, for K = X[rows] X[rows]ᵀ, or None if none was found."""
    design, _, shift = with_group_columns(X, problem)
    with _blas.one_thread(design.stored):
        beta = zero_optimum(design, problem, shift, control)
    return None if beta is None else starting_near(problem, beta).start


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
    # At least Σᵢ |βᵢ xᵢ| for an even β, by Cauchy–Schwarz.
    sizes = np.sqrt(diagonal / bounds.sum()) * np.abs(center).sum()
    multipliers, scores = np.zeros(design.n_features), np.zeros(problem.size)
    best, least_miss, solve = None, _NEAR, None
    for _ in range(_MAX_STEPS):
        beta = respond(scores)
        residual = design.transposed_times(beta) - sums
        if is_near := _ROUNDING < largest(residual / sizes) < _NEAR:
            exact = np.einsum("i,ij", beta, design.matrix, dtype=np.longdouble)
            residual = (exact - sums).astype(float)
        if (miss := largest(residual / sizes)) < least_miss:
            best, least_miss = beta, miss
        # The multipliers may show that no β in the box meets the equations.
        least = np.minimum(problem.lower * scores, problem.upper * scores).sum()
        is_over = least > inner(sums, multipliers) if best is None else best is not beta
        if is_over or miss <= _ROUNDING or control.out_of_time():
            break
        if solve is None or not is_near:
            hessian = design.gram(bounds * is_free(problem, beta), control)
            solve = inverse_of(cholesky(hessian + np.diag(_DAMPING * diagonal)))
        change, length = design.times(step := solve(residual)), 1.0
        if not is_near:  # where a line search would see only rounding
            length = _step_length(
                -inner(residual, step), loss_growth(respond, scores, beta, change)
            )
        multipliers, scores = multipliers + length * step, scores + length * change
    return best


def _step_length(first_slope: float, growth: Callable[[float], float]) -> float:
    return line_search(first_slope, lambda length: Growth(growth(length)))


def _respond(problem: DualProblem, center: Floats, bounds: Floats, scores: Floats) -> Floats:
    """Return the β that the multipliers imply, given their scores."""
    return smoothed_beta(problem, -scores, center, bounds)
