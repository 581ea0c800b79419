"""Proximal Newton for  ‖w‖₁ + a squared loss, on a working set of features.

Each step minimises a quadratic model plus ‖w‖₁. That has the form of a dual problem whose rows
are the features, so the same coordinate descent solves it.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import numpy as np
import scipy.sparse as sp

from maxmargin._types import Floats
from maxmargin.solver.control import Control
from maxmargin.solver.linear.descent import coordinate_descent
from maxmargin.solver.linear.design import Design, inner, largest
from maxmargin.solver.linear.losses import Box, Iterate
from maxmargin.solver.linear.systems import cholesky, direct_passes, inverse_of

_LEAST_NEWCOMERS = 100
_MAX_PASSES = 100
_CHEAP_PASSES = 20
#: Keeps the model's minimum finite where columns are dependent.
_DAMPING = 1e-14
_PATIENCE = 10


def subgradient_violations(w: Floats, pull: Floats) -> Floats:
    """How far each entry of pull = Xᵀβ is from the subdifferential of |w|."""
    return np.where(w == 0, np.maximum(np.abs(pull) - 1, 0), np.abs(pull - np.sign(w)))


def proximal_newton(
    design: Design, loss: Box, control: Control, random: np.random.Generator
) -> Iterator[Iterate]:
    """Yield the start, w = 0, and then each step, until they make no progress."""
    w, rate = np.zeros(design.n_features), 2 * loss.cost
    lowest, best, idle, descent_failed = np.inf, np.inf, 0, False
    while idle < _PATIENCE:
        scores = design.times(w)
        beta = loss.respond(scores, 0.0, rate)
        pull = design.transposed_times(beta)
        violations = subgradient_violations(w, pull)
        violation, objective = largest(violations), np.abs(w).sum() + loss.value(scores)
        yield Iterate(w, beta, violation)
        if not violation > 0:
            return
        idle = 0 if violation < 0.9 * best or objective < lowest * (1 - 1e-13) else idle + 1
        lowest, best = min(lowest, objective), min(best, violation)

        support, outside = np.flatnonzero(w), np.flatnonzero((w == 0) & (violations > 0))
        ranked = outside[np.argsort(-violations[outside], kind="stable")]
        chosen = np.union1d(support, ranked[: max(_LEAST_NEWCOMERS, len(support))])
        part = design if len(chosen) == len(w) else Design(design.matrix[:, chosen], design.threads)
        weights = loss.curvature(beta, rate).weights
        model = _Model(w[chosen], pull[chosen], 0.1 * violation, control, random)
        passes = direct_passes(part)
        if passes <= _CHEAP_PASSES or (descent_failed and np.isfinite(passes)):
            model.solve_directly(part.gram(weights, control))
        else:
            rows = np.flatnonzero(weights)
            factor = (sp.diags_array(np.sqrt(weights[rows])) @ part.matrix[rows]).T
            factor = Design(factor.tocsr() if part.sparse else factor)
            descent_failed |= not model.descend(factor, np.zeros(len(rows)), _MAX_PASSES)

        step = np.zeros_like(w)
        step[chosen] = model.v - model.start
        w = w + _backtrack(loss, w, step, scores, design.times(step), pull) * step


class _Model:
    """minimise  ‖v‖₁ − pullᵀ(v − start) + ½ (v − start)ᵀ H (v − start),  to the violation `goal`."""

    def __init__(
        self,
        start: Floats,
        pull: Floats,
        goal: float,
        control: Control,
        random: np.random.Generator,
    ) -> None:
        self.start, self.v, self.pull = start, start.copy(), pull
        self.goal, self.control, self.random = goal, control, random

    def descend(self, factor: Design, image: Floats, passes: int) -> bool:
        """Coordinate descent, for H = F Fᵀ and image = Fᵀ(v − start). True at the goal."""
        unbounded = np.full(len(self.v), np.inf)
        dual = Box.tube(self.pull, unbounded, 1.0, squared=False)
        steps = coordinate_descent(factor, dual, image, self.v, self.goal, self.random)
        return any(
            step.violation <= self.goal or self.control.out_of_time()
            for step in islice(steps, passes)
        )

    def solve_directly(self, hessian: Floats) -> None:
        """Coordinate descent proposes the signs, and Newton's step finds the sizes."""
        hessian[np.diag_indices_from(hessian)] *= 1 + _DAMPING
        factor = Design(cholesky(hessian).T)
        for _ in range(_PATIENCE):
            self.descend(factor, factor.transposed_times(self.v - self.start), 5)
            while not (self._step_on_support(hessian) or self.control.out_of_time()):
                pass
            violation = largest(subgradient_violations(self.v, self._pull(hessian)))
            if violation <= self.goal or self.control.out_of_time():
                return

    def _pull(self, hessian: Floats) -> Floats:
        return self.pull - hessian @ (self.v - self.start)

    def _step_on_support(self, hessian: Floats) -> bool:
        """Go to the minimum for the present signs (True), or set some entries to zero."""
        support = np.flatnonzero(self.v)
        if not len(support):
            return True
        v, block = self.v[support], hessian[np.ix_(support, support)]
        downhill = self._pull(hessian)[support] - np.sign(v)
        step = inverse_of(cholesky(block))(downhill)
        crossing = np.flatnonzero(np.sign(v) * (v + step) < 0)
        if not len(crossing):
            self.v[support] = v + step
            return True
        # Stopping at the first zero is always downhill. Passing several saves factorisations.
        zero_at = np.full(len(v), np.inf)
        zero_at[crossing] = -v[crossing] / step[crossing]
        lengths = np.sort(zero_at[crossing])[np.unique((len(crossing) - 1) >> np.arange(12))]
        moves = [np.where(zero_at <= length, -v, length * step) for length in lengths]
        self.v[support] = v + min(moves, key=lambda move: move @ (block @ move / 2 - downhill))
        return False


def _backtrack(
    loss: Box, w: Floats, step: Floats, scores: Floats, change: Floats, pull: Floats
) -> float:
    """Armijo's rule, with an allowance for the rounding of the objective."""
    penalty = np.abs(w).sum()
    objective = (penalty + loss.value(scores)) * (1 + 1e-13)
    promised = np.abs(w + step).sum() - penalty - inner(pull, step)
    for length in 0.5 ** np.arange(50):
        reached = np.abs(w + length * step).sum() + loss.value(scores + length * change)
        if reached <= objective + 0.01 * length * promised:
            return float(length)
    return 0.0
