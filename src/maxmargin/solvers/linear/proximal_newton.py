"""Proximal Newton for the L1 penalty, on a working set of features.

    minimize  ‖w‖₁ + loss(X w),  for a squared loss

Each step minimizes ‖w‖₁ plus a quadratic model of the loss, whose Hessian is H. That subproblem has
the form of an SVM dual whose rows are the features, so dual coordinate descent solves it. See Lee,
Sun and Saunders (2014), "Proximal Newton-type methods for minimizing composite functions".
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import TypeAlias

import numpy as np
import scipy.sparse as sp

from maxmargin._types import Floats, Indices
from maxmargin.optim.control import Control
from maxmargin.optim.design import Design, inner, largest
from maxmargin.optim.losses import Box, Iterate, l1_penalty
from maxmargin.optim.newton_step import (
    Growth,
    LinearMap,
    cholesky,
    conjugate_gradients,
    direct_passes,
    inverse_of,
    line_search,
    loss_growth,
)
from maxmargin.solvers.linear.coordinate_descent import coordinate_descent

#: After a full step the working set may double, or take in this many features if that is more.
_LEAST_NEWCOMERS = 100
#: The most passes in an iterative solve of the quadratic model, which need only be rough.
_MAX_PASSES = 100
#: H is factorized if that costs at most this many passes.
_CHEAP_PASSES = 20
#: This fraction of H's diagonal is added to it at first. That keeps rounding from moving w where
#: columns are dependent.
_FIRST_DAMPING = 1e-6
#: The damping falls whenever it holds a step back, but not below this.
_LEAST_DAMPING = 1e-14
#: The fixed damping in conjugate gradients.
_CG_DAMPING = 1e-10
#: The method gives up after this many steps in a row that achieve nothing.
_PATIENCE = 10
#: A direct solve alternates at most this often between finding the signs and finding the sizes.
_ROUNDS = 3

#: Maps (support, b) to the solution x of H[support, support] x = b.
_SupportSolver: TypeAlias = Callable[[Indices, Floats], Floats]


def subgradient_violations(w: Floats, correlation: Floats) -> Floats:
    """Return the distance of each entry of `correlation` = Xᵀβ from the subdifferential of |w|."""
    return np.where(
        w == 0, np.maximum(np.abs(correlation) - 1, 0), np.abs(correlation - np.sign(w))
    )


def proximal_newton(
    design: Design, loss: Box, w: Floats, control: Control, random: np.random.Generator
) -> Iterator[Iterate]:
    """Yield the start and then each proximal Newton iterate, until progress stops."""
    rate, length, damping = 2 * loss.cost, 1.0, _FIRST_DAMPING
    respond, predicted = partial(loss.respond, center=0.0, rate=rate), np.zeros_like(rate)
    lowest, best, idle, descent_failed = np.inf, np.inf, 0, False
    while idle < _PATIENCE:
        scores = design.times(w)
        beta = respond(scores)
        correlation = design.transposed_times(beta)
        violations = subgradient_violations(w, correlation)
        violation, objective = largest(violations), l1_penalty(w) + loss.value(scores)
        iterate = Iterate(w, beta, violation, length)
        if idle:
            # Large features magnify the scores' rounding in Xᵀβ, but not in its linear prediction.
            remainder = largest(subgradient_violations(w, design.transposed_times(predicted)))
            alternative = Iterate(w, predicted, max(remainder, loss.violation(scores, predicted)))
            iterate = alternative if alternative.violation < violation else iterate
        yield iterate
        if not violation > 0:
            return
        idle = 0 if violation < 0.9 * best or objective < lowest * (1 - 1e-13) else idle + 1
        lowest, best = min(lowest, objective), min(best, violation)

        support, outside = np.flatnonzero(w), np.flatnonzero((w == 0) & (violations > 0))
        ranked = outside[np.argsort(-violations[outside], kind="stable")]
        # After a short step, most new features would only have to leave again.
        newcomers = max(_LEAST_NEWCOMERS, len(support)) // (1 if length > 0.9 else 8)
        chosen = np.union1d(support, ranked[:newcomers])
        weights = loss.curvature(beta, rate).weights
        # Only the rows with curvature enter the model. Near a hard margin they are few.
        rows = np.flatnonzero(weights)
        part = design.block(rows, chosen)
        model = _QuadraticModel(w[chosen], correlation[chosen], 0.1 * violation, control, random)
        passes = direct_passes(part)
        # Each step takes a few passes over all of X anyway.
        cheap = max(_CHEAP_PASSES, design.product_work / (part.product_work + 1))
        if passes <= cheap or (descent_failed and np.isfinite(passes)):
            hessian = part.gram(weights[rows], control)
            added_diagonal = damping * hessian.diagonal()
            model.solve_directly(hessian + np.diag(added_diagonal))
            if largest(added_diagonal * (model.v - model.start)) > model.goal:
                damping = max(damping / 1e4, _LEAST_DAMPING)
        else:
            scaled = Design(sp.diags_array(np.sqrt(weights[rows])) @ part.matrix)
            descent_failed |= not model.solve_iteratively(scaled.transposed(), descent_failed)

        step = np.zeros_like(w)
        step[chosen] = model.v - model.start
        change = design.times(step)
        length = _step_length(w, step, correlation, loss_growth(respond, scores, beta, change))
        w = w + length * step
        change[rows] += part.times(model.lost)
        predicted = loss.repair(beta - weights * change)


class _QuadraticModel:
    """The subproblem of one proximal Newton step, solved to a violation of `goal`.

    minimize  ‖v‖₁ − correlationᵀ(v − start) + ½ (v − start)ᵀ H (v − start)
    """

    def __init__(
        self,
        start: Floats,
        correlation: Floats,
        goal: float,
        control: Control,
        random: np.random.Generator,
    ) -> None:
        self.start, self.v, self.correlation = start, start.copy(), correlation
        #: The part of the last Newton step that was lost to rounding when it was added to v.
        self.lost = np.zeros_like(start)
        self.goal, self.control, self.random = goal, control, random

    def _run_coordinate_descent(self, factor: Design, passes: int) -> bool:
        """Improve v in place, for H = F Fᵀ. Return True at the goal or the deadline."""
        unbounded = np.full(len(self.v), np.inf)
        dual = Box.tube(self.correlation, unbounded, 1.0, squared=False)
        image = factor.transposed_times(self.v - self.start)
        steps = coordinate_descent(factor, dual, image, self.v, self.goal, self.random)
        return any(
            step.violation <= self.goal or self.control.out_of_time()
            for step in islice(steps, passes)
        )

    def solve_directly(self, hessian: Floats) -> None:
        """Solve with H given: coordinate descent finds the signs, and Newton steps the sizes."""
        factor = Design(cholesky(hessian).T)

        def solve(support: Indices, b: Floats) -> Floats:
            return inverse_of(cholesky(hessian[np.ix_(support, support)]))(b)

        for _ in range(_ROUNDS):
            self._run_coordinate_descent(factor, 5)
            self._minimize_on_support(hessian.dot, solve, len(self.v))
            correlation = self.correlation - hessian @ (self.v - self.start)
            if largest(subgradient_violations(self.v, correlation)) <= self.goal:
                return

    def solve_iteratively(self, factor: Design, with_newton: bool) -> bool:
        """Solve with H = F Fᵀ given by its factor. Return whether coordinate descent was enough.

        If it was not and `with_newton` is set, Newton steps by conjugate gradients follow.
        """
        if self._run_coordinate_descent(factor, _MAX_PASSES):
            return True

        def solve(support: Indices, b: Floats) -> Floats:
            part = Design(factor.matrix[support], factor.threads)
            diagonal = np.maximum(part.squared_row_norms, 1e-300)
            return conjugate_gradients(
                lambda x: part.times(part.transposed_times(x)) + _CG_DAMPING * diagonal * x,
                lambda x: x / diagonal,
                b,
                0.01,
                _MAX_PASSES,
                self.control,
            )[0]

        if with_newton:
            self._minimize_on_support(
                lambda x: factor.times(factor.transposed_times(x)), solve, _PATIENCE
            )
        return False

    def _minimize_on_support(
        self, hessian: LinearMap, solve: _SupportSolver, max_steps: int
    ) -> None:
        """Take Newton steps on the support of v until one changes no sign."""
        for _ in range(max_steps):
            if self.control.out_of_time() or self._step_on_support(hessian, solve):
                return

    def _step_on_support(self, hessian: LinearMap, solve: _SupportSolver) -> bool:
        """Take a Newton step with the signs of v fixed. Return whether it reached their minimum.

        If the full step would change a sign, a shorter one sets some entries to zero instead.
        """
        v, support = self.v, np.flatnonzero(self.v)
        self.lost[:] = 0
        if not len(support):
            return True
        downhill, step = self.correlation - hessian(v - self.start) - np.sign(v), np.zeros_like(v)
        step[support] = solve(support, downhill[support])
        crossing = np.flatnonzero(np.sign(v) * (v + step) < 0)
        if not len(crossing):
            self.v = v + step
            self.lost = step - (self.v - v)
            return True
        # Stopping at the first zero is always downhill. Passing several saves factorizations.
        zero_at = np.full(len(v), np.inf)
        zero_at[crossing] = -v[crossing] / step[crossing]
        lengths = np.sort(zero_at[crossing])[np.unique((len(crossing) - 1) >> np.arange(12))]
        moves = [np.where(zero_at <= length, -v, length * step) for length in lengths]
        self.v = v + min(moves, key=lambda move: inner(move, hessian(move) / 2 - downhill))
        return False


def _step_length(
    w: Floats, step: Floats, correlation: Floats, of_loss: Callable[[float], float]
) -> float:
    """Search along `step` for a length of at most 1.

    A full step is preferred, since it puts entries of w at exactly zero.
    """
    moving = np.flatnonzero(step)
    w, step, correlation = w[moving], step[moving], correlation[moving]
    first_signs = np.sign(np.where(w == 0, step, w))
    first_slope = inner(first_signs - correlation, step)

    def growth(length: float) -> Growth:
        crossed = first_signs * (w + length * step) < 0
        return Growth(2 * np.abs(step[crossed]).sum() + of_loss(length))

    return 1.0 if first_slope + growth(1.0).slope <= 0 else line_search(first_slope, growth)
