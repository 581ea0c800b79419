"""Dual coordinate descent: the fastest method where the rows are far from parallel.

    maximize  gain(β) − ½‖Xᵀβ‖²  over feasible β,  keeping w = Xᵀβ up to date

See Hsieh, Chang, Lin, Keerthi and Sundararajan (2008), "A dual coordinate descent method for
large-scale linear SVM". The passes themselves are native code.

It soon finds the free variables, which lie strictly between their bounds, and then crawls if their
rows have much in common, as word counts do. `FreeRows` speeds that up with Newton steps.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from maxmargin._native import linear as native
from maxmargin._types import Floats, Indices
from maxmargin.optim.control import Control
from maxmargin.optim.design import Design, inner
from maxmargin.optim.feasible_points import starting_near
from maxmargin.optim.losses import Box, Iterate, Loss, is_free
from maxmargin.optim.newton_step import (
    MAX_DIRECT_SIZE,
    LinearMap,
    cholesky,
    conjugate_gradients,
    inverse_of,
)
from maxmargin.optim.problem import DualProblem

#: The passes spent on a start for SMO. Beyond these, SMO itself makes faster progress.
_START_PASSES = 10
#: After this many passes, a start shows about how many support vectors there will be.
_TRIAL_PASSES = 10
#: A start gets at least one pass for this many free variables, since SMO is slow among many.
_FREE_PER_PASS = 12
#: The most passes, however many variables are free.
_MOST_START_PASSES = 100
#: The square of the constant feature that carries the intercept, relative to the median squared
#: norm of a row.
_INTERCEPT_FEATURE = 0.1

#: A solve ends once its residual has fallen by this factor. A more accurate one is wasted, since
#: the next passes of coordinate descent change which variables are free.
_REDUCTION = 0.1
#: The most conjugate-gradient iterations in a solve, for the same reason.
_MAX_CG_STEPS = 500
#: The most solves in a step. Each fixes the variables that the one before pushed to a bound.
_MAX_SOLVES = 6
#: With more free rows per feature than this, most are still on their way to a bound.
_MAX_ROWS_PER_FEATURE = 2
#: Dependent rows make the system singular, so a fraction of its diagonal is added: this at first.
_FIRST_DAMPING = 1e-4
#: The damping grows by this factor after a step that fails, and falls by it after one that
#: succeeds.
_DAMPING_FACTOR = 5.0
#: The preconditioner's Gram matrix may cost as much as this many products with the free rows.
_SETUP_PRODUCTS = 30
#: The preconditioner's diagonal part is at least this fraction of the whole diagonal. The Woodbury
#: formula loses the digits by which it is smaller.
_LEAST_REST = 1e-8


def coordinate_descent(
    design: Design, loss: Loss, w: Floats, beta: Floats, goal: float, random: np.random.Generator
) -> Iterator[Iterate]:
    """Improve w and β in place, and yield after each pass's worth of rows.

    Shrinking sets aside the rows that are held firmly at a bound. Only a sweep of all the rows
    reports a violation under `goal`.
    """
    sweep, sweeps = loss.sweeper(design), native.Sweeps(design.n_rows, goal, random.integers(2**63))
    while True:
        yield Iterate(w, beta, sweep(beta, w, sweeps))


def descent_start(
    design: Design,
    norms: Floats,
    problem: DualProblem,
    control: Control,
    most_support: float = math.inf,
) -> DualProblem:
    """Return a linear kernel's problem, whose box is finite, with a start near its optimum.

    The start comes from a few passes of coordinate descent, with the method of multipliers for the
    constraints on the sums of β. `norms` are the squared norms of the rows. It returns the problem
    itself if the first passes leave more than `most_support` support vectors.
    """
    chosen, norms = np.ascontiguousarray(problem.rows, np.int64), norms[problem.rows]
    rows, sweeps = design.rows.among(chosen), native.Sweeps(problem.size, control.tol / 4, 0)
    given = norms, problem.target, problem.lower, problem.upper, problem.ridge, problem.epsilon
    sums = np.array([problem.start[group].sum() for group in problem.groups()])
    rate = _INTERCEPT_FEATURE * np.median(norms)
    beta, w, intercepts = np.zeros(problem.size), np.zeros(design.n_features), -rate * sums
    for passes in range(1, _MOST_START_PASSES + 1):
        violation = rows.sweep_box_with_sums(*given, sums, rate, beta, w, intercepts, sweeps)
        # A ν-SVC is judged in units of its margin, which is half the distance of its intercepts.
        unit = abs(intercepts[0] - intercepts[1]) / 2 if problem.kind == "nu-margin" else 1.0
        if not violation > unit * control.tol / 4 or control.out_of_time():
            break
        if passes == _TRIAL_PASSES and np.count_nonzero(beta) > most_support:
            return problem
        if passes >= _START_PASSES and passes * _FREE_PER_PASS >= is_free(problem, beta).sum():
            break
    return starting_near(problem, beta) if np.isfinite(w).all() else problem


class FreeRows:
    """Takes damped Newton steps on one problem's free variables, by conjugate gradients.

    With the other variables fixed, a step δ on the free rows F solves

        (X_F X_Fᵀ + diag(ridge) + damping) δ = the gradient of the dual objective on F

    The preconditioner is exact in the most common features, and scales the rest of each row to unit
    length. So long rows, which shorten Newton steps on the primal, do no harm here.
    """

    def __init__(self, design: Design, loss: Box, control: Control) -> None:
        self.design, self.loss, self.control = design, loss, control
        self.damping = _FIRST_DAMPING
        #: The work of all products with the free rows so far, in passes over X.
        self.passes = 0.0

    def improve(self, w: Floats, beta: Floats) -> None:
        """Raise the dual objective by moving β and w = Xᵀβ in place, or change nothing."""
        rows = np.flatnonzero(is_free(self.loss, beta))
        if not 0 < len(rows) <= _MAX_ROWS_PER_FEATURE * self.design.n_features:
            return
        part, columns = self.design.compact(rows)
        trials = islice(self._trials(part, rows, w[columns], beta[rows]), _MAX_SOLVES)
        gain, point = max(trials, key=lambda trial: trial[0])
        if gain > 0:
            w[columns] += part.transposed_times(point - beta[rows])
            beta[rows] = point
            self.damping /= _DAMPING_FACTOR
        else:
            self.damping = max(_DAMPING_FACTOR * self.damping, _FIRST_DAMPING)

    def _trials(
        self, part: Design, rows: Indices, w: Floats, start: Floats
    ) -> Iterator[tuple[float, Floats]]:
        """Yield feasible values of β[rows], each with its gain in the dual objective.

        Each is a Newton step clipped to the box. A variable that reaches a bound stays there in the
        later trials.
        """
        loss = self.loss
        ridge, lower, upper = loss.ridge[rows], loss.lower[rows], loss.upper[rows]
        if loss.epsilon:  # the kink at zero is one more bound
            lower, upper = np.where(start > 0, 0.0, lower), np.where(start < 0, 0.0, upper)
        first_gradient = (
            loss.target[rows] - part.times(w) - ridge * start - loss.epsilon * np.sign(start)
        )
        diagonal = np.maximum(part.squared_row_norms + ridge, 1e-300)
        added_diagonal = self.damping * diagonal

        def hessian(x: Floats) -> Floats:
            self.passes += part.product_work / self.design.product_work
            return part.times(part.transposed_times(x)) + (ridge + added_diagonal) * x

        common = _commonest_columns(part, 1 / diagonal)
        rest = np.maximum(
            diagonal + added_diagonal - common.squared_row_norms, _LEAST_REST * diagonal
        )
        point, gradient, goal = start, first_gradient, 0.0
        while True:
            scale = ((lower < point) & (point < upper)) / rest
            precondition = _woodbury(common, scale, self.control)
            size = inner(gradient, precondition(gradient))
            goal = goal or _REDUCTION**2 * max(size, 1e-300)
            reduction = (goal / max(size, goal)) ** 0.5
            step, _ = conjugate_gradients(
                hessian, precondition, gradient, reduction, _MAX_CG_STEPS, self.control
            )
            unclipped = point + step
            point = np.clip(unclipped, lower, upper)
            move = point - start
            gradient = first_gradient - hessian(move)
            yield inner(move, first_gradient + gradient + added_diagonal * move) / 2, point
            if np.array_equal(point, unclipped):
                return


def _commonest_columns(part: Design, weights: Floats) -> Design:
    """Return the columns with the largest weighted norms: as many as are cheap to factorize."""
    ranked = np.argsort(-part.gram_diagonal(weights), kind="stable")
    count = min(int(part.product_work**0.5), MAX_DIRECT_SIZE)
    while True:
        common = Design(part.matrix[:, np.sort(ranked[:count])], part.threads)
        if count == 1 or common.gram_work <= _SETUP_PRODUCTS * part.product_work:
            return common
        count //= 2


def _woodbury(common: Design, scale: Floats, control: Control) -> LinearMap:
    """Return multiplication by (diag(1 / scale) + U Uᵀ)⁻¹, where U is `common`.

    It uses the Woodbury formula. Rows whose scale is zero are left out, and map to zero.
    """
    solve = inverse_of(cholesky(common.gram(scale, control) + np.eye(common.n_features)))
    return lambda x: scale * (x - common.times(solve(common.transposed_times(scale * x))))
