"""What a table's model keeps of its training rows, to explain predictions and to bound errors."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from maxmargin._types import Data, Floats

BACKGROUND_ROWS = 50
_MOST_RESIDUALS = 10_000


class Reference(NamedTuple):
    #: Encoded rows in a random order. None for strings.
    background: Data | None
    #: Of a regression that was validated: the sizes of the held-out errors, in rising order.
    residuals: Floats | None = None

    @classmethod
    def drawn_from(cls, X: Data, weight: Floats | None, seed: int) -> Reference:
        if X.ndim != 2:
            return cls(None)
        count = min(BACKGROUND_ROWS, X.shape[0] if weight is None else np.count_nonzero(weight))
        chances = None if weight is None else weight / weight.sum()
        return cls(X[np.random.default_rng(seed).choice(X.shape[0], count, False, chances)])

    def with_errors(self, errors: Floats) -> Reference:
        kept = np.random.default_rng(0).permutation(errors)[:_MOST_RESIDUALS]
        return self._replace(residuals=np.sort(np.abs(kept)))


def half_width(residuals: Floats, level: float) -> float:
    """Split conformal: a new error is no larger with a probability of at least `level`."""
    exact = Fraction(str(level))
    if (rank := math.ceil((len(residuals) + 1) * exact)) > len(residuals):
        raise ValueError(
            f"an interval of {level} needs {math.ceil(exact / (1 - exact)):,} held-out errors, and "
            f"the model has {len(residuals):,}; ask for a lower level, or fit on more rows"
        )
    return float(residuals[rank - 1])
