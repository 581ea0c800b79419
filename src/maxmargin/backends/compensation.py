"""Compensated sums over the support vectors, for a verification whose sums are huge.

The error bound counts such a sum as one rounding of each term. But repeated rows give equal terms,
whose roundings add up along a chain of additions. Where that could matter, the sum is taken a few
terms at a time, and those parts are added by Kahan's method.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from maxmargin.tiles.rounding import FLOAT64, roundings_of

#: The terms in one part of a compensated sum.
PART_SIZE = 12
#: The fraction of `tol` up to which the roundings of a plain sum do no harm.
_HARMLESS_FRACTION = 1e-3


def is_needed(chain: int, mass: float, tol: float) -> bool:
    """Return whether a plain sum will not do, given its longest chain and a bound on Σ|terms|."""
    return FLOAT64 * roundings_of(chain) * mass > _HARMLESS_FRACTION * tol


def kahan_sum(parts: Iterable[Any]) -> Any:
    """Add up arrays or tensors, carrying what each addition loses into the next."""
    total, before, added = 0.0, 0.0, 0.0
    for part in parts:
        added = part + (added - (total - before))
        total, before = total + added, total
    return total
