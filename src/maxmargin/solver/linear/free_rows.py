"""Newton's step on the dual variables that are between their bounds, by conjugate gradients.

Coordinate descent soon finds which those are, and then crawls if their rows have much in common,
as counts of words do. The preconditioner scales each row to unit length. So long rows, which block
Newton's steps on the primal, do no harm here.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import islice
from operator import mul

import numpy as np

from maxmargin._types import Floats, Indices
from maxmargin.solver.control import Control
from maxmargin.solver.linear.design import Design, inner
from maxmargin.solver.linear.losses import Box
from maxmargin.solver.linear.systems import conjugate_gradients

#: A sharper or longer solve is wasted, since the next sweeps change which variables are free.
_REDUCTION = 0.1
_MAX_CG_STEPS = 200
_MAX_SOLVES = 6
#: With more free rows than this for each feature, most are still on their way to a bound.
_MAX_ROWS_PER_FEATURE = 2
#: Dependent rows make the system singular, so a share of its diagonal is added. That share grows
#: by the factor after a step that fails, and falls by it after one that succeeds.
_FIRST_DAMPING, _DAMPING_FACTOR = 1e-4, 5.0


class FreeRows:
    """Takes those steps for one problem."""

    def __init__(self, design: Design, loss: Box, control: Control) -> None:
        self.design, self.loss, self.control = design, loss, control
        self.damping = _FIRST_DAMPING

    def improve(self, w: Floats, beta: Floats) -> None:
        """Raise the dual objective by moving β and w = Xᵀβ in place, or change nothing."""
        rows = np.flatnonzero(self.loss.free(beta))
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
        """Gains, and feasible values for β[rows]. What crosses a bound stays on it from then on."""
        loss = self.loss
        ridge, lower, upper = loss.ridge[rows], loss.lower[rows], loss.upper[rows]
        if loss.epsilon:  # the kink at zero is one more bound
            lower, upper = np.where(start > 0, 0.0, lower), np.where(start < 0, 0.0, upper)
        slope = loss.target[rows] - part.times(w) - ridge * start - loss.epsilon * np.sign(start)
        diagonal = np.maximum(part.squared_row_norms + ridge, 1e-300)
        brake = self.damping * diagonal

        def hessian(x: Floats) -> Floats:
            return part.times(part.transposed_times(x)) + (ridge + brake) * x

        point, uphill, goal = start, slope, _REDUCTION**2 * inner(slope, slope / diagonal)
        while True:
            scale = ((lower < point) & (point < upper)) / diagonal
            reduction = (goal / max(inner(uphill, scale * uphill), goal, 1e-300)) ** 0.5
            step, _ = conjugate_gradients(
                hessian, partial(mul, scale), uphill, reduction, _MAX_CG_STEPS, self.control
            )
            aim = point + step
            point = np.clip(aim, lower, upper)
            move = point - start
            uphill = slope - hessian(move)
            yield inner(move, slope + uphill + brake * move) / 2, point
            if np.array_equal(point, aim):
                return
