"""The protocol between SMO and a backend, which holds every array of length n.

The residual is r = target − Kβ, and the gradient of the dual's smooth part is g = r − ridge β. With
the term −ε‖β‖₁ each variable has two one-sided gradients, gᵢ ∓ ε:

- The up set has the variables below their upper bounds. Raising one gains its up gradient per unit.
- The low set has the variables above their lower bounds. Lowering one loses its low gradient per
  unit.

β is optimal when no up gradient exceeds a low gradient of the same group. The KKT violation is
max_up − min_low, which is m(α) − M(α) in Fan, Chen and Lin (2005), "Working set selection using
second order information for training support vector machines". There is one group, or two in a
split problem.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from maxmargin._native import engine
from maxmargin._types import Floats, Indices
from maxmargin.optim.control import Profile
from maxmargin.optim.problem import DualProblem, Kind


class WorkingSet(NamedTuple):
    """The variables selected for a round, and each group's extreme gradients over all variables."""

    variables: Indices
    max_up: Sequence[float]
    min_low: Sequence[float]

    @property
    def violation(self) -> float:
        """The KKT violation, in the worse group."""
        return max(*map(operator.sub, self.max_up, self.min_low), 0.0)


class WorkingSetProblem(NamedTuple):
    """The problem in a working set's variables, with all others fixed.

    The solver overwrites `beta`, so that is a copy. For joint folds, the four arrays have a row for
    each fold.
    """

    #: K among the variables: a matrix with padded rows, or a kernel cache that computes them.
    gram: Any
    residual: Floats
    beta: Floats
    lower: Floats
    upper: Floats
    #: The threads that the native solver may use.
    threads: int = 1
    smoothing: float = 0.0


class Extremes(NamedTuple):
    """One group's extreme up and low gradients, each widened by the residuals' errors."""

    max_up: float
    min_low: float
    #: The extremes among the variables that have no bound in that direction.
    max_up_unbounded: float
    min_low_unbounded: float
    #: The sum of the gradients of the free variables (those off their bounds), and their number.
    free_sum: float
    free_count: float
    #: The largest error of a free variable's residual.
    free_error: float


class Totals(NamedTuple):
    """The sums over all variables that give the objectives, at given intercepts."""

    #: targetᵀβ − ε‖β‖₁ − ½ Σ ridgeᵢ βᵢ²
    linear: float
    #: βᵀKβ, which is ‖w‖², and a bound on its error.
    quadratic: float
    quadratic_error: float
    #: Primal less dual, and how much larger the residuals' errors could make it.
    gap: float
    gap_error: float
    #: ‖β‖₁
    l1: float


class GapTerms(Protocol):
    """A β with its residuals, reduced to what the KKT violation and the duality gap need."""

    kind: Kind
    epsilon: float
    #: The largest |target|.
    largest_target: float
    #: The largest |K(x, x)|.
    largest_diagonal: float
    #: Whether the residuals are kept in float64.
    precise: bool

    def extremes(self) -> list[Extremes]:
        """Return the extreme gradients of each group."""

    def totals(self, intercepts: Sequence[float]) -> Totals:
        """Return the objectives' sums, with `intercepts` as the two groups' multipliers."""


@dataclass
class Snapshot:
    """`GapTerms` on plain arrays in this process. Its β is ``problem.start``."""

    problem: DualProblem
    residual: Floats
    #: A bound on the error of each residual.
    error: Floats
    largest_diagonal: float = math.inf
    precise = True

    def __post_init__(self) -> None:
        self.kind, self.epsilon = self.problem.kind, self.problem.epsilon
        self.largest_target = float(np.abs(self.problem.target).max(initial=0.0))

    def snapshot(self) -> Snapshot:
        return self

    def extremes(self) -> list[Extremes]:
        groups = range(1 + self.problem.split)
        return [Extremes(**self._variables().extremes(self.error, group)) for group in groups]

    def totals(self, intercepts: Sequence[float]) -> Totals:
        return Totals(**self._variables().totals(self.problem.target, self.error, intercepts))

    def _variables(self) -> Any:
        """Wrap the arrays as native `Variables`."""
        problem = self.problem
        arrays = self.residual, problem.start, problem.lower, problem.upper
        return engine.Variables(*arrays, problem.epsilon, problem.split, problem.smoothing)


class Certifiable(GapTerms, Protocol):
    """What certifying a solution needs of a backend, whichever method moves its β."""

    #: The number of variables.
    size: int
    profile: Profile

    def coefficients(self) -> Any:
        """Return β in the backend's own form. A shrunken backend returns the whole problem's."""

    def snapshot(self) -> Snapshot:
        """Return all variables, in any order. A cluster must gather them, so few fits ask."""

    def select_working_set(self, size: int, kept: Indices) -> WorkingSet:
        """Select about `size` variables: `kept`, and the worst violators of the up and low sets."""

    def verify(self) -> None:
        """Recompute in float64 the residuals on which the certificate could depend."""

    def use_float64(self) -> None:
        """Recompute every residual in float64, and keep to float64 from here on."""

    def inflate(self, factor: float) -> bool:
        """Multiply β by `factor`, unless that would leave the box. Return whether it did."""


class Backend(Certifiable, Protocol):
    """A backend whose working sets are solved in this process, by `BlockSMO`."""

    @property
    def working_set_sizes(self) -> tuple[int, int]:
        """The least and largest sizes of a working set. If the least is `size`, one holds all."""

    def working_set_problem(self, variables: Indices) -> WorkingSetProblem:
        """Return the problem in these variables, with their kernel matrix."""

    def update(self, variables: Indices, beta: Floats) -> None:
        """Set these variables to `beta`, and bring every residual up to date."""

    def shrink(self, working_set: WorkingSet) -> Self | None:
        """Return a backend for the active set alone, or None if shrinking would not pay.

        The active set has the variables that can still form a violating pair.
        """

    def unshrink(self, part: Self) -> None:
        """Take back the β of a backend from `shrink`, and bring the other residuals up to date."""


class LocalBackend(Backend, Protocol):
    """A backend whose whole problem is in this process. Arrays follow `given_problem`'s order."""

    given_problem: DualProblem

    def coefficients(self) -> Floats: ...

    def move_to(self, beta: Floats) -> None:
        """Replace β by another feasible one, and bring the residuals up to date."""

    def residuals(self) -> Floats:
        """Return the residuals: in float64 where verified, and elsewhere as SMO has kept them."""

    def variant(self, problem: DualProblem) -> Self:
        """Return a backend for another problem on the same rows, with the same kernel cache.

        The packed data is shared too. Only the difference of its start from the present β costs
        kernel values. The two backends must not work at the same time.
        """
