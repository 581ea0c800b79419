"""A solved problem as a function of new samples."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from maxmargin._types import Floats, Indices
from maxmargin.solver.decomposition import Solution
from maxmargin.solver.profile import Profile

_NO_ROWS, _NO_COEFFICIENTS = np.empty(0, dtype=np.intp), np.empty(0)


@dataclass(frozen=True)
class Fit:
    """The function Σ coefficients[j] K(x[rows[j]], ·) + offset, and how it was found."""

    rows: Indices
    coefficients: Floats
    offset: float
    #: What β was divided by: 1, except in ν-classification and SVDD.
    margin: float
    solution: Solution
    profile: Profile

    @classmethod
    def of(cls, solution: Solution, rows: Indices, beta: Floats, profile: Profile) -> Fit:
        margin = solution.primal.margin if solution.primal.violation < math.inf else 1.0
        return cls(rows, beta / margin, solution.primal.offset / margin, margin, solution, profile)

    @classmethod
    def of_zero(cls, solution: Solution) -> Fit:
        return cls(_NO_ROWS, _NO_COEFFICIENTS, 0.0, 1.0, solution, Profile())

    def shifted(self, amount: Any, tol: float, error: float = 0.0) -> Fit:
        """With an amount, known to `error`, in its offset. The certificate counts what is lost."""
        offset = float(self.offset + amount)
        lost = float(abs(offset - amount - self.offset) + error)
        return replace(self, offset=offset, solution=self.solution.with_offset_off_by(lost, tol))

    def after(self, steps: int) -> Fit:
        """With the solver's steps that were taken before this solve began."""
        solution = replace(self.solution, iterations=steps + self.solution.iterations)
        return replace(self, solution=solution)
