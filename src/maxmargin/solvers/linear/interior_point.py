"""A primal-dual interior-point method for a linear kernel, with predictor-corrector steps.

`InteriorPoint` states the problem. A step costs O(n d²), and the number of steps hardly depends on
C or on the scale of the features. See Mehrotra (1992), "On the implementation of a primal-dual
interior point method", and Ferris and Munson (2002), "Interior-point methods for massive support
vector machines".
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from maxmargin import _blas
from maxmargin._types import Floats
from maxmargin.optim.control import Control
from maxmargin.optim.design import Design, inner
from maxmargin.optim.feasible_points import starting_near
from maxmargin.optim.newton_step import LinearMap, inverse_of, normal_root
from maxmargin.optim.problem import DualProblem
from maxmargin.solvers.linear.zero_optimum import with_group_columns, zero_optimum

#: The method stops at this relative gap, which is about the least that float64 allows.
_RELATIVE_GAP = 1e-12
#: The most steps, only as a safeguard.
_MAX_STEPS = 200
#: A step goes at most this fraction of the way to the boundary, to stay in the interior.
_FRACTION_TO_BOUNDARY = 0.995


class _Point(NamedTuple):
    """An iterate, or a direction in which to move one.

    `slacks` (the distances to the bounds) and `multipliers` have a column per part of β. Row 0 is
    for the lower bound, and row 1 for the upper.
    """

    w: Floats
    slacks: Floats
    multipliers: Floats


class InteriorPoint:
    """The interior-point iteration on one dual problem with a finite box.

        maximize  targetᵀβ − ε‖β‖₁ − ½ Σ ridgeⱼ wⱼ²  over the box,  where  ridge ⊙ w = Xᵀβ − shift

    A ridge of 0, rather than 1, makes a column of X an equality constraint, with its entry of w as
    the multiplier. Each β is split into nonnegative parts, one for each sign that it can take. Part
    j belongs to row `owner[j]`, has the sign `sign[j]`, and lies between 0 and `cap[j]`. A smoothed
    loss subtracts ½ curvatureⱼ partⱼ² for each part too.
    """

    def __init__(
        self, design: Design, problem: DualProblem, ridge: Floats, shift: Floats, control: Control
    ) -> None:
        self.design, self.ridge, self.shift, self.control = design, ridge, shift, control
        above, below = np.flatnonzero(problem.upper > 0), np.flatnonzero(problem.lower < 0)
        self.owner = np.r_[above, below]
        self.sign = np.repeat([1.0, -1.0], [len(above), len(below)])
        self.cap = np.r_[problem.upper[above], -problem.lower[below]]
        self.gain = self.sign * problem.target[self.owner] - problem.epsilon
        self.curvature = problem.ridge[self.owner]
        # Steps stay short until the multipliers are as large as the scores can be.
        origin = np.zeros(design.n_features)
        scores = self._margins(ridge * self._residual(origin, self.cap / 2))
        scale = np.abs(self.gain).mean() + np.abs(scores).mean() or 1.0
        self.point = self.previous = _Point(
            origin,
            np.array([self.cap, self.cap]) / 2,
            np.maximum([-self.gain, self.gain], 0) + scale,
        )
        #: The diagonal D of the last normal equations, diag(ridge) + Xᵀ D X, with an entry per
        #: part.
        self.scaling = np.zeros_like(self.cap)

    def steps(self) -> Iterator[float]:
        """Improve `point` while float64 allows, yielding the relative gap after each step."""
        infeasibility, first_gap = 1.0, inner(*self.point[1:])
        for _ in range(_MAX_STEPS):
            direction = self._predict_and_correct()
            length = min(1.0, _FRACTION_TO_BOUNDARY * self._longest_step(direction))
            if not (length > 1e-10 and np.isfinite(direction.w).all()):
                return
            self.previous, self.point = self.point, self._moved(direction, length)
            infeasibility *= 1 - length
            w, slacks, multipliers = self.point
            size = abs(inner(self.gain, slacks[0])) + inner(self.ridge * w, w)
            # The floor is for an optimum of zero.
            gap = inner(slacks, multipliers) / max(size, 1e-30 * first_gap)
            yield gap
            if max(gap, infeasibility) <= _RELATIVE_GAP:
                return

    def snapped(self) -> Floats:
        """Return β with each part moved onto the bound that it is converging to, if any."""
        w, slacks, multipliers = self.point
        # Of a slack and its multiplier, the one that tends to zero falls faster.
        ratio = slacks / self.previous.slacks
        heading = (ratio < multipliers / self.previous.multipliers) & (ratio < ratio[::-1])
        parts = np.select(list(heading), [0.0, self.cap], slacks[0])
        # Large features magnify the small move onto the bounds. The free parts make up for it.
        scaling = np.where(heading.any(axis=0), 0.0, self.scaling)
        solve = self._factorize(scaling)
        for _ in range(2):
            change = solve(self._residual(w, parts))
            w = w + change
            parts = np.clip(parts - scaling * self._margins(change), 0, self.cap)
        return self.beta(parts)

    def beta(self, parts: Floats) -> Floats:
        """Return the signed β that has these nonnegative parts."""
        return self._by_row(self.sign * parts)

    def _by_row(self, values: Floats) -> Floats:
        """Sum values over the parts of each row."""
        return np.asarray(np.bincount(self.owner, values, self.design.n_rows), dtype=float)

    def _margins(self, w: Floats) -> Floats:
        """Return each part's sign times the score of its row."""
        return self.sign * self.design.times(w)[self.owner]

    def _residual(self, w: Floats, parts: Floats) -> Floats:
        """Return the residual of the constraint  ridge ⊙ w = Xᵀβ − shift."""
        return self.design.transposed_times(self.beta(parts)) - self.shift - self.ridge * w

    def _factorize(self, scaling: Floats) -> LinearMap:
        """Factorize diag(ridge) + Xᵀ D X for this diagonal D, and return a solver for it."""
        weights = self._by_row(scaling)
        return inverse_of(normal_root(self.design, weights, self.ridge, self.control))

    def _predict_and_correct(self) -> _Point:
        """Return Mehrotra's predictor-corrector direction from the current point."""
        w, slacks, multipliers = self.point
        stiffness = multipliers / slacks
        self.scaling = 1 / (stiffness[0] + stiffness[1] + self.curvature)
        solve = self._factorize(self.scaling)
        slope = self.gain - self._margins(w) - self.curvature * slacks[0]

        def towards(products: Floats) -> _Point:
            """Return the Newton step that aims at these products of slack and multiplier."""
            push = products / slacks
            move = self.scaling * (slope + push[0] - push[1])
            change = solve(self._residual(w, slacks[0] + move))
            move -= self.scaling * self._margins(change)
            moves = np.array([move, -move])
            return _Point(change, moves, push - multipliers - stiffness * moves)

        predictor = towards(np.zeros(()))
        gap = inner(slacks, multipliers)
        reach = min(1.0, self._longest_step(predictor))
        center = (inner(*self._moved(predictor, reach)[1:]) / gap) ** 3 * gap / slacks.size
        # After a short predictor, its whole second-order term would overshoot.
        return towards(center - reach * predictor.slacks * predictor.multipliers)

    def _longest_step(self, direction: _Point) -> float:
        """Return the longest step that keeps the slacks and the multipliers positive."""
        rates = [(d / x).min() for d, x in zip(direction[1:], self.point[1:], strict=True)]
        return -1 / min(*rates, -1e-300)

    def _moved(self, direction: _Point, length: float) -> _Point:
        return _Point(*(x + length * d for x, d in zip(self.point, direction, strict=True)))


def interior_point_start(
    X: Floats, problem: DualProblem, control: Control, threads: int = 1
) -> Floats:
    """Return a feasible β near the optimum of `problem`, for K = X[rows] X[rows]ᵀ and a finite box.

    It heeds the deadline of `control`, but not its tolerance or its limit on iterations. If time
    runs out or the method fails, it returns the problem's own start.
    """
    design, ridge, shift = with_group_columns(X, problem, threads)
    with _blas.one_thread(max(design.matrix.shape) * design.n_features):
        is_homogeneous = not (problem.target.any() or problem.epsilon)
        if is_homogeneous and (beta := zero_optimum(design, problem, shift, control)) is not None:
            return starting_near(problem, beta).start
        method = InteriorPoint(design, problem, ridge, shift, control)
        for _ in method.steps():
            if control.out_of_time():
                return problem.start.copy()
        beta = method.snapped()
    if not np.isfinite(beta).all():
        return problem.start.copy()
    return starting_near(problem, beta).start
