"""Binary features as packed bits, from an array of any type or from a sparse matrix."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import canonical_csr, entry_rows, largest
from maxmargin._native import engine
from maxmargin._types import Data, Floats

#: Rows are packed from this many columns on. Narrower ones are multiplied as quickly.
_LEAST_WIDTH = 32
#: A sparse matrix is packed only up to this many cells per non-zero. In a sparser one, visiting the
#: pairs of non-zeros takes less time and memory.
_MOST_CELLS_PER_NONZERO = 64
#: The values that are searched for a one. If they are all zero, a one is taken to be 1.
_SEARCHED_VALUES = 4096
#: The least value of a one, whose square stays clear of float32's subnormal numbers.
_LEAST_ONE = 1e-15
#: The largest value of a one, whose square stays clear of overflow.
_LARGEST_ONE = 1e15


def is_bytes(X: object) -> bool:
    """Return whether X is a table of bool or uint8, which is packed without a copy in float64."""
    return type(X) is np.ndarray and X.ndim == 2 and X.dtype.char in "?B"


def likely_one(X: Data) -> float:
    """Return the value of a one if X is binary, or 0 if X is not worth trying to pack."""
    count, width = X.shape
    if not (count and _LEAST_WIDTH <= width < engine.MOST_BITS):
        return 0.0
    if isinstance(X, np.ndarray):
        values = X[: _SEARCHED_VALUES // width + 1]
    elif count * width <= _MOST_CELLS_PER_NONZERO * X.nnz:
        values = X.data[:_SEARCHED_VALUES]
    else:
        return 0.0
    one = float(largest(values)) or 1.0
    return one if _LEAST_ONE < one < _LARGEST_ONE and values.item(0) in (0, one) else 0.0


def packed(X: Data, one: float, threads: int) -> tuple[np.ndarray, Floats] | None:
    """Return each row's bits in 64-bit words, and its squared norm.

    Return None unless every value is 0 or `one`.
    """
    unit: float = one
    if sp.issparse(X):
        if not ((is_one := X.data == one) | (X.data == 0)).all():
            return None
        if not X.has_canonical_format:
            return packed(canonical_csr(X), one, threads)
        cells, unit = np.zeros(X.shape, np.uint8), 1
        cells[entry_rows(X), X.indices] = is_one
    elif one == 1 and is_bytes(X):
        cells, unit = np.ascontiguousarray(X).view(np.uint8), 1
    else:
        cells = np.ascontiguousarray(X, dtype=np.float64)
    bits, ones = np.empty((len(cells), -(-cells.shape[1] // 64)), np.uint64), np.empty(len(cells))
    if not engine.pack_bits(cells, unit, bits, ones, threads):
        return None
    return bits, ones if one == 1 else ones * one**2
