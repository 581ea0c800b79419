"""Newton's method on the primal, for problems on which coordinate descent is slow.

A squared loss is piecewise quadratic, so a few steps solve it exactly. Any other loss is smoothed
by a proximal term on β (an augmented Lagrangian), whose centre moves until it is the optimum.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from maxmargin._types import Floats
from maxmargin.solver.control import Control
from maxmargin.solver.linear.design import Design, inner, largest
from maxmargin.solver.linear.losses import BoxCurvature, Curvature, Iterate, Loss
from maxmargin.solver.linear.systems import (
    cholesky,
    conjugate_gradients,
    direct_passes,
    inverse_of,
    normal_root,
)

#: A factorisation that costs at most this many passes is used without trying conjugate gradients.
_CHEAP_PASSES = 40
_MAX_CG_STEPS = 1000
#: A line search ends when the slope has fallen by this factor.
_FLAT = 0.02
#: How many steps, or moves of the centre, may achieve nothing before the method gives up.
_PATIENCE = 8
_MAX_SHARPNESS = 1e10


class Newton:
    """Minimises ½‖w‖² + loss(X w), from the given w."""

    def __init__(self, design: Design, loss: Loss, w: Floats, control: Control) -> None:
        self.design, self.loss, self.w, self.control = design, loss, w, control
        self.factor_passes = direct_passes(design, w[0].size)
        self.direct = self.factor_passes <= _CHEAP_PASSES

    def smooth_steps(self) -> Iterator[Iterate]:
        for iterate, error in self._steps(0.0, 2 * self.loss.cost):
            yield iterate._replace(violation=error)

    def proximal_steps(self, centre: Floats, sharpness: float) -> Iterator[Iterate]:
        """The loss's corners are rounded over 1 / `sharpness` of the targets' size, at first."""
        unit = self.loss.cost / (largest(self.loss.target) or 1.0)
        best, idle = np.inf, 0
        while idle < _PATIENCE:
            for iterate, error in self._steps(centre, sharpness * unit):
                yield iterate._replace(violation=max(iterate.violation, error))
                if error <= 0.1 * iterate.violation:
                    break
            centre = iterate.beta
            progress = iterate.violation < 0.9 * best or iterate.violation > 1e3 * self._noise()
            idle = 0 if progress else idle + 1
            if iterate.violation > 0.1 * best:
                sharpness = min(4 * sharpness, _MAX_SHARPNESS)
            best = min(best, iterate.violation)

    def _noise(self) -> float:
        """The rounding error of a typical residual."""
        terms = largest(np.einsum("j,j...", self.design.column_norms, np.abs(self.w)))
        return np.finfo(float).eps * (terms / self.design.n_rows**0.5 + largest(self.loss.target))

    def _steps(self, centre: Floats | float, rate: Floats) -> Iterator[tuple[Iterate, float]]:
        """Steps on one smooth problem, each with an estimate of the error left in its scores."""
        design, loss = self.design, self.loss
        scores = design.times(self.w)
        beta = loss.respond(scores, centre, rate)
        first_size, idle = 0.0, 0
        while idle < _PATIENCE:
            downhill = design.transposed_times(beta) - self.w
            size = largest(downhill)
            first_size = max(first_size, size, 1e-300)
            curvature = loss.curvature(beta, rate)
            step = self._solve(curvature, downhill, np.clip((size / first_size) ** 0.5, 1e-3, 0.1))
            change = design.times(step)
            slope = self._slope(step, scores, change, beta, centre, rate)
            length = _line_search(slope, -inner(downhill, step))
            self.w = self.w + length * step
            scores = design.times(self.w)
            before, beta = beta, loss.respond(scores, centre, rate)

            error = max(length, 1) * largest(change)
            idle += error <= 100 * self._noise() or length == 0
            # The response to the scores carries their rounding, which large features magnify in
            # Xᵀβ. Its linear prediction does not, and is the better β once the step is whole.
            dual = loss.repair(before - curvature.times(change)) if length == 1 else beta
            if length == 1 and self.direct:
                error = min(error, largest((beta - dual).T / np.maximum(rate, 1e-300)))
            yield Iterate(self.w, dual, loss.violation(scores, dual)), error

    def _slope(
        self,
        step: Floats,
        scores: Floats,
        change: Floats,
        beta: Floats,
        centre: Floats | float,
        rate: Floats,
    ) -> Callable[[float], float]:
        """How much the objective's slope along `step` has grown at a given length."""
        square = inner(step, step)
        return lambda length: (
            length * square
            - inner(self.loss.respond(scores + length * change, centre, rate) - beta, change)
        )

    def _solve(self, curvature: Curvature, b: Floats, reduction: float) -> Floats:
        """(I + XᵀJX)⁻¹ b: iteratively, until that proves dearer than a factorisation."""
        design, control = self.design, self.control
        if not self.direct:
            # The whole diagonal would spread the many eigenvalues that are exactly 1.
            diagonal = 1 + 0.01 * curvature.gram_diagonal(design)
            step, solved = conjugate_gradients(
                lambda v: v + design.transposed_times(curvature.times(design.times(v))),
                lambda v: v / diagonal,
                b,
                reduction,
                int(min(self.factor_passes, _MAX_CG_STEPS)),
                control,
            )
            if solved or np.isinf(self.factor_passes) or control.out_of_time():
                return step
            self.direct = True
        if isinstance(curvature, BoxCurvature):
            return inverse_of(normal_root(design, curvature.weights, np.ones(b.size), control))(b)
        return inverse_of(cholesky(curvature.gram(design, control) + np.eye(b.size)))(b)


def _line_search(growth: Callable[[float], float], first_slope: float) -> float:
    """Where the slope of a convex function, `first_slope` + growth(length), is about zero."""
    if not first_slope < 0:
        return 1.0
    short, short_slope, long, long_slope = 0.0, first_slope, np.inf, np.inf
    length, was_short = 1.0, None
    for _ in range(60):
        slope = first_slope + growth(length)
        if abs(slope) <= -_FLAT * first_slope:
            return length
        # False position. An end that has stayed twice counts for half (the Illinois rule).
        share = 0.5 if (slope < 0) == was_short else 1.0
        was_short = slope < 0
        if was_short:
            short, short_slope, long_slope = length, slope, share * long_slope
        else:
            long, long_slope, short_slope = length, slope, share * short_slope
        if np.isinf(long):
            length *= 2
        else:
            length = short + (long - short) * max(short_slope / (short_slope - long_slope), 0.05)
    return short
