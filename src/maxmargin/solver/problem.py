"""The one dual problem behind every kernel machine."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from maxmargin._types import Floats, Indices

#: What the multipliers of the equality constraints are, and so how the primal is read from β.
#:
#: - "soft": the offset b, where free variables put it.
#: - "hard": b, midway between the classes. The box is unbounded.
#: - "hard-tube": b, midway between the largest errors of each sign. The box is unbounded.
#: - "novelty": b, placed so that only rows at their upper bound score below zero.
#: - "nu-margin": b ∓ ρ for the two signs. The model is divided by the margin ρ.
#: - "nu-tube": b ± ε for the two signs.
Kind = Literal["soft", "hard", "hard-tube", "novelty", "nu-margin", "nu-tube"]
SPLIT_KINDS = ("nu-margin", "nu-tube")
HARD_KINDS = ("hard", "hard-tube")


@dataclass(frozen=True)
class DualProblem:
    """maximise  targetᵀβ − ε‖β‖₁ − ½ βᵀKβ  over  lower ≤ β ≤ upper,  with Σβ as in `start`.

    Variable i belongs to row ``rows[i]`` of the data, and the model is Σ βᵢ K(xᵢ, ·) + b.
    The box contains zero. Where the problem is `split`, each variable has one sign, and the
    sum of each sign is fixed.
    """

    rows: Indices
    target: Floats
    lower: Floats
    upper: Floats
    start: Floats
    epsilon: float = 0.0
    kind: Kind = "soft"

    @property
    def size(self) -> int:
        return len(self.rows)

    @property
    def split(self) -> bool:
        return self.kind in SPLIT_KINDS

    def take(self, variables: Indices) -> DualProblem:
        """The problem in these variables alone, in this order."""
        return replace(
            self,
            rows=self.rows[variables],
            target=self.target[variables],
            lower=self.lower[variables],
            upper=self.upper[variables],
            start=self.start[variables],
        )
