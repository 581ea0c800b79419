"""The losses and penalties of linear SVMs, each with its side of the dual.

    primal   minimize  penalty(w) + loss(X w)
    dual     maximize  gain(β) − ½‖Xᵀβ‖²   for the penalty ½‖w‖², and then w = Xᵀβ

A loss tells the methods all they need to know of a formulation.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from maxmargin._native import linear as native
from maxmargin._types import Floats, Indices
from maxmargin.optim.control import Control
from maxmargin.optim.design import Design, inner
from maxmargin.optim.problem import DualProblem

#: A pass of dual coordinate descent: (β, w, the native `Sweeps`) → violation.
Sweep: TypeAlias = Callable[[Floats, Floats, Any], float]
#: Maps w to its penalty: `l1_penalty` or `l2_penalty`.
Penalty: TypeAlias = Callable[[Floats], float]


def l1_penalty(w: Floats) -> float:
    return float(np.abs(w).sum())


def l2_penalty(w: Floats) -> float:
    return inner(w, w) / 2


class Iterate(NamedTuple):
    """A model, a feasible β, and the method's own estimate of their KKT violation."""

    w: Floats
    beta: Floats
    violation: float
    #: The fraction of a Newton step that was taken to get here.
    length: float = 1.0


@dataclass(frozen=True)
class Box:
    """The hinge and ε-insensitive losses, whose dual variables each lie in an interval.

    The loss is Σ costᵢ ξᵢ, or Σ costᵢ ξᵢ² if `smooth`, where ξᵢ is how far the score misses targetᵢ
    beyond ε. A score that is too low counts where upperᵢ > 0, and one that is too high where lowerᵢ
    < 0.
    """

    target: Floats
    cost: Floats
    lower: Floats
    upper: Floats
    epsilon: float
    smooth: bool

    @classmethod
    def hinge(cls, signs: Floats, cost: Floats, *, squared: bool) -> Box:
        cap = signs * (np.where(cost > 0, np.inf, 0.0) if squared else cost)
        return cls(signs, cost, np.minimum(cap, 0), np.maximum(cap, 0), 0.0, squared)

    @classmethod
    def tube(cls, target: Floats, cost: Floats, epsilon: float, *, squared: bool) -> Box:
        """Return the ε-insensitive loss of regression, or its square."""
        cap = np.where(cost > 0, np.inf, 0.0) if squared else cost
        return cls(target, cost, -cap, cap, epsilon, squared)

    @cached_property
    def ridge(self) -> Floats:
        """The diagonal that a squared loss adds to K: its dual subtracts ½ Σ ridgeᵢ βᵢ²."""
        where = (self.cost > 0) & self.smooth
        return np.divide(0.5, self.cost, out=np.zeros_like(self.cost), where=where)

    def value(self, scores: Floats, error: Floats | float = 0.0) -> float:
        """Return the loss, at its worst for any scores within `error` of `scores`."""
        residual = self.target - scores
        miss = np.maximum(
            (error + residual) * (self.upper > 0), (error - residual) * (self.lower < 0)
        )
        miss = np.maximum(miss - self.epsilon, 0)
        return inner(self.cost, miss * miss if self.smooth else miss)

    def gain(self, beta: Floats) -> float:
        """Return the dual objective without its term −½‖w‖²."""
        return inner(self.target - self.epsilon * np.sign(beta) - self.ridge * beta / 2, beta)

    def violation(self, scores: Floats, beta: Floats, error: Floats | float = 0.0) -> float:
        """Return the KKT violation, at its worst for any scores within `error` of `scores`."""
        return kkt_violation(self, self.target - scores - self.ridge * beta, beta, error)

    def respond(self, scores: Floats, center: Floats | float, rate: Floats) -> Floats:
        """Return the `smoothed_beta` for these scores."""
        return smoothed_beta(self, self.target - scores, center, rate)

    def repair(self, beta: Floats) -> Floats:
        """Make a nearly feasible β feasible, in place."""
        return _clip(self, beta)

    def curvature(self, beta: Floats, rate: Floats) -> BoxCurvature:
        """Return the negated derivative of `respond` in the scores, where it gave this β."""
        return BoxCurvature(rate * is_free(self, beta))

    def sweeper(self, design: Design) -> Sweep:
        """Return the function that takes one pass of dual coordinate descent on this data."""
        data = design.squared_row_norms, self.target, self.lower, self.upper, self.ridge
        return lambda *state: design.rows.sweep_box(*data, self.epsilon, *state)


def smoothed_beta(
    box: Box | DualProblem, residual: Floats, center: Floats | float, rate: Floats
) -> Floats:
    """Return the β in the box that maximizes residualᵀβ − ε‖β‖₁ − Σ (β − center)² / 2 rate.

    That is a proximal step from `center`. The maximum is the smoothed loss, and β its gradient in
    the residuals, which are the targets less the scores.
    """
    point = residual * rate
    point += center
    return _clip(box, soft_threshold(point, box.epsilon * rate) if box.epsilon else point)


def best_beta(problem: DualProblem, residual: Floats) -> Floats:
    """Return the β that these residuals imply under a smoothed loss, which is that loss's slope."""
    beyond = residual - residual.clip(-problem.epsilon, problem.epsilon)
    fraction = beyond.clip(-problem.smoothing, problem.smoothing) / problem.smoothing
    return fraction * np.where(beyond > 0, problem.upper, -problem.lower)


def soft_threshold(values: Floats, amount: Floats) -> Floats:
    """Move each value toward zero by `amount`, in place, stopping at zero."""
    values -= np.clip(values, -amount, amount)
    return values


def _clip(box: Box | DualProblem, beta: Floats) -> Floats:
    """Move β into the box, in place."""
    return np.minimum(np.maximum(beta, box.lower, out=beta), box.upper, out=beta)


def is_free(box: Box | DualProblem, beta: Floats) -> np.ndarray:
    """Mark the variables off their bounds and off the kink at zero: those in the smoothed zone."""
    inside = (box.lower < beta) & (beta < box.upper)
    return inside & (beta != 0) if box.epsilon else inside


def kkt_violation(
    box: Box | DualProblem, gradient: Floats, beta: Floats, error: Floats | float = 0.0
) -> float:
    """Return the largest of the `kkt_gains`, or zero."""
    return float(kkt_gains(box, gradient, beta, error).max(initial=0.0))


def kkt_gains(
    box: Box | DualProblem, gradient: Floats, beta: Floats, error: Floats | float = 0.0
) -> Floats:
    """Return the steepest gain of the dual objective from moving each variable within the box.

    `gradient` is that of the objective without −ε‖β‖₁, and is taken at its worst within `error`.
    """

    def worst(gain: Floats, is_outward: np.ndarray, has_room: np.ndarray) -> Floats:
        if box.epsilon:
            gain -= np.where(is_outward, box.epsilon, -box.epsilon)
        return np.multiply(gain, has_room, out=gain)

    up = worst(error + gradient, beta >= 0, beta < box.upper)
    return np.maximum(up, worst(error - gradient, beta <= 0, beta > box.lower), out=up)


@dataclass(frozen=True)
class BoxCurvature:
    """The diagonal matrix J, the negated derivative of `Box.respond` in the scores.

    Newton's method needs `times`, which is J × change, and `gram_diagonal`, the diagonal of XᵀJX.
    """

    weights: Floats

    def times(self, change: Floats) -> Floats:
        return self.weights * change

    def gram_diagonal(self, design: Design) -> Floats:
        return design.gram_diagonal(self.weights)


@dataclass(frozen=True)
class CrammerSinger:
    """The multiclass hinge Σ costᵢ ξᵢ, where row i's class should lead by 1 and misses by ξᵢ.

    w and β have a column for each class. Each row of β adds up to zero, and is at most `upper`. The
    methods are as in `Box`.

    Crammer and Singer (2001), "On the algorithmic implementation of multiclass kernel-based vector
    machines".
    """

    labels: Indices
    cost: Floats
    n_classes: int
    smooth = False

    @cached_property
    def target(self) -> Floats:
        return (self.labels[:, None] == np.arange(self.n_classes)).astype(float)

    @cached_property
    def upper(self) -> Floats:
        return self.target * self.cost[:, None]

    @cached_property
    def _own(self) -> tuple[Indices, Indices]:
        """The index that picks each row's entry for its own class."""
        return np.arange(len(self.labels)), self.labels

    def value(self, scores: Floats, error: Floats | float = 0.0) -> float:
        residual = self.target - scores + (2 * self.target - 1) * error
        return inner(self.cost, residual[self._own] - residual.min(axis=1))

    def gain(self, beta: Floats) -> float:
        return float(beta[self._own].sum())

    def violation(self, scores: Floats, beta: Floats, error: Floats | float = 0.0) -> float:
        gradient = self.target - scores
        low = gradient - error
        lowest, second = np.partition(low, 1, axis=1)[:, :2].T[:, :, None]
        lead = gradient + error - np.where(low == lowest, second, lowest)
        return float((lead * (beta < self.upper)).max(initial=0.0))

    def respond(self, scores: Floats, center: Floats | float, rate: Floats) -> Floats:
        """Return the feasible β that maximizes (target − scores)ᵀβ − Σ (β − center)² / 2 rate."""
        gradient = self.target - scores
        point = (gradient - gradient.min(axis=1, keepdims=True)) * rate[:, None] + center
        native.project(point, self.labels, self.cost)
        return point

    def repair(self, beta: Floats) -> Floats:
        """Make a nearly feasible β feasible, in place. An entry at its bound stays there."""
        capped = beta[self._own] >= self.cost
        beta[self._own] = 0
        others = -np.minimum(beta, 0, out=beta).sum(axis=1)
        capped = (capped | (others > self.cost)) & (others > 0)
        beta[capped] *= (self.cost[capped] / others[capped])[:, None]
        beta[self._own] = np.where(capped, self.cost, others)
        return beta

    def curvature(self, beta: Floats, rate: Floats) -> SimplexCurvature:
        free = beta < self.upper
        counts = free.sum(axis=1)
        rows = np.flatnonzero(counts > 1)
        return SimplexCurvature(rows, free[rows], counts[rows], rate[rows])

    def sweeper(self, design: Design) -> Sweep:
        data = design.squared_row_norms, self.cost, self.labels, self.n_classes
        return lambda beta, w, *rest: design.rows.sweep_simplex(
            *data, beta.ravel(), w.ravel(), *rest
        )


@dataclass(frozen=True)
class SimplexCurvature:
    """The negated derivative J of `CrammerSinger.respond` in the scores.

    In each of `rows` it is rate × (I − mean) over the free classes, and elsewhere zero.
    """

    rows: Indices
    free: np.ndarray
    counts: Indices
    rate: Floats

    def times(self, change: Floats) -> Floats:
        moved = change[self.rows] * self.free
        moved -= (moved.sum(axis=1) / self.counts)[:, None]
        result = np.zeros_like(change)
        result[self.rows] = moved * self.free * self.rate[:, None]
        return result

    def gram(self, design: Design, control: Control) -> Floats:
        d, k = design.n_features, self.free.shape[1]
        part, weight = Design(design.matrix[self.rows]), self.rate / self.counts
        total = np.zeros((d, k, d, k))
        for a, b in zip(*np.nonzero(np.triu(self.free.T @ self.free, 1)), strict=True):
            block = part.gram(weight * (self.free[:, a] & self.free[:, b]), control)
            total[:, a, :, b] = total[:, b, :, a] = -block
            total[:, a, :, a] += block
            total[:, b, :, b] += block
        return total.reshape(d * k, d * k)

    def gram_diagonal(self, design: Design) -> Floats:
        part, weight = Design(design.matrix[self.rows]), self.rate * (1 - 1 / self.counts)
        return np.column_stack([part.gram_diagonal(weight * free) for free in self.free.T])


Loss: TypeAlias = Box | CrammerSinger
Curvature: TypeAlias = BoxCurvature | SimplexCurvature
