"""Tells rounding from real differences between kernel values that should be equal."""

from __future__ import annotations

import numpy as np

from maxmargin._types import Floats

#: Values that should be equal may always differ by this fraction of the largest value, since they
#: may have been computed in float32.
TOLERANCE = 1e-5
#: Values that visibly come from float32 may differ by this fraction, or half of its digits.
_FLOAT32_TOLERANCE = 2.0**-11.5
#: Cancellation, as in centering a matrix, leaves every value on the coarse floating-point grid of
#: the large terms. Their long sums may be off by this many steps of that grid.
_GRID_STEPS = 256
#: No rounding explains a difference of more than this fraction of the largest value.
_MOST_TOLERANCE = 1e-2
#: The side of the blocks in which a matrix is compared, so that it is never copied whole.
_BLOCK_SIDE = 256


def largest_of(values: Floats) -> float:
    """Return the largest absolute value, without making a copy."""
    return float(max(values.max(), -values.min()))


def agree(a: Floats, b: Floats, largest: float) -> bool:
    """Return whether a and b differ only by rounding, in a matrix with values up to `largest`."""
    gap = largest_of(a - b)
    if gap <= TOLERANCE * largest:
        return True
    if gap > _MOST_TOLERANCE * largest or not _comes_from_float32(a):
        return False
    step = 2.0 ** np.ceil(np.log2(gap / _GRID_STEPS))
    return gap <= _FLOAT32_TOLERANCE * largest or not np.fmod(a, step).any()


def _comes_from_float32(values: Floats) -> bool:
    """Return whether the values seem to have been computed in float32.

    Whole numbers in another type do not count: they fit float32 too, but have no rounding.
    """
    with np.errstate(over="ignore"):
        fits = np.array_equal(values, values.astype(np.float32))
    return values.dtype == np.float32 or bool(fits and np.fmod(values, 1).any())


def check_symmetric(gram: Floats, largest: float) -> bool:
    """Raise if the matrix is not symmetric up to rounding. Return whether it is exactly so."""
    exact = True
    for top in range(0, len(gram), _BLOCK_SIDE):
        for left in range(top, len(gram), _BLOCK_SIDE):
            down, across = slice(top, top + _BLOCK_SIDE), slice(left, left + _BLOCK_SIDE)
            above, below = gram[down, across], gram[across, down].T
            if np.array_equal(above, below):
                continue
            exact = False
            if not agree(above, below, largest):
                raise ValueError(
                    "The kernel is not symmetric on the training samples: K(a, b) and K(b, a) "
                    f"differ by {largest_of(above - below):.3g}, where values reach {largest:.3g}. "
                    "Use their mean, (K + K.T) / 2."
                )
    return exact
