"""Regression: one problem for each target."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from maxmargin._types import Floats, Indices
from maxmargin.machines.base import Diagonal, Machine, Task
from maxmargin.machines.data import Census, Tally
from maxmargin.model.readouts import Targets
from maxmargin.solver import formulations
from maxmargin.solver.fit import Fit
from maxmargin.solver.problem import DualProblem

#: The objective holds squares of the targets, summed over the rows.
_LARGEST_TARGET = 1e140


@dataclass(frozen=True, kw_only=True)
class Regression(Machine):
    """Solves for the targets less their median: the offset absorbs it, and it would cost digits."""

    reads = Targets
    shifts_offset = True

    C: float = 1.0

    @abstractmethod
    def _target(self, rows: Indices, y: Floats, weight: Floats) -> DualProblem: ...

    def census(self, tally: Tally) -> Census:
        assert tally.targets is not None
        ordered = np.sort(tally.targets, axis=0)
        if np.abs(ordered[[0, -1]]).max() > _LARGEST_TARGET:
            raise ValueError("The targets are so large that the objective overflows. Scale y.")
        return Census(tally.totals, middles=ordered[len(ordered) // 2].copy())

    def outputs(self, census: Census) -> Sequence[tuple[int, ...]]:
        return [(0,)] * len(census.middles)

    def problem(self, task: Task, output: int, diagonal: Diagonal) -> DualProblem:
        rows = task.groups[0]
        targets = task.y[rows, output] - task.census.middles[output]
        return self._target(rows, targets, task.weight[rows])

    def read(self, fit: Fit, census: Census, output: int, tol: float) -> Fit:
        return fit.shifted(census.middles[output], tol)

    def readout(self, census: Census, counts: Indices, fits: Sequence[Fit]) -> Targets:
        return Targets()

    def stall_advice(self, fits: Sequence[Fit], tol: float, of_features: str) -> str:
        size = max(abs(fit.offset) for fit in fits)
        if of_features or np.spacing(size) <= tol:
            return of_features
        return f"The targets lie near {size:.3g}. Subtract a constant from them, or raise tol."

    def multiplier(self, offset: Any, census: Census, output: int) -> Any:
        return offset - census.middles[output]


@dataclass(frozen=True, kw_only=True)
class EpsilonRegression(Regression):
    epsilon: float = 0.1

    def _target(self, rows: Indices, y: Floats, weight: Floats) -> DualProblem:
        return formulations.regression(rows, y, weight, self.price, float(self.epsilon))


@dataclass(frozen=True, kw_only=True)
class NuRegression(Regression):
    nu: float = 0.5

    def _target(self, rows: Indices, y: Floats, weight: Floats) -> DualProblem:
        if math.isinf(self.C):
            raise ValueError(
                "NuSVR needs a finite C, since C prices the width of its tube. For a hard "
                "margin, use SVR(C=float('inf')) with the epsilon that you want."
            )
        return formulations.nu_regression(rows, y, weight, self.price, float(self.nu))
