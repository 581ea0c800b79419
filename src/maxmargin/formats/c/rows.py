"""Stores a model's centers or weights in C, once, in a compact and exact layout."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import canonical_csr, dense
from maxmargin._types import Data
from maxmargin.formats.c.source import Array, Code, Source, narrowest

#: Rows that are at least this full stay dense, since a sparse loop is slower and would save little.
_DENSE_FRACTION = 0.5
#: The most distinct values that a code of one byte tells apart.
_MOST_LEVELS = 256


class DenseRows(NamedTuple):
    """A matrix with every value stored."""

    #: The function from a row and a column to the value.
    value: Callable[..., Code]


class SparseRows(NamedTuple):
    """A matrix in compressed sparse rows."""

    starts: Array
    columns: Array
    #: The function from a position in `columns` to the value.
    value: Callable[..., Code]


def stored_rows(source: Source, name: str, X: Data) -> DenseRows | SparseRows:
    """Return the matrix X as constants of the source, whose names start with `name`."""
    rows = canonical_csr(X)
    values = source.rounded(rows.data, may_vanish=True)
    n_cells, levels = math.prod(rows.shape), np.unique(values)
    with_zero = np.union1d(levels, np.zeros(int(rows.nnz < n_cells), source.dtype))
    is_binary = bool(np.isin(levels, (0, 1)).all())
    # Bits count double, since they are read far more slowly than a few positions of ones.
    dense_bytes = 2 * n_cells / 8 if is_binary else _bytes(with_zero, n_cells)
    sparse_bytes = narrowest(rows.indices).nbytes + narrowest(rows.indptr).nbytes
    sparse_bytes += _bytes(levels, rows.nnz) if len(levels) > 1 else 0
    if rows.nnz < _DENSE_FRACTION * n_cells and sparse_bytes < dense_bytes:
        about = f"The {name}s are sparse. Where each one's entries start, and where the last ends."
        return SparseRows(
            source.array(f"{name}_starts", rows.indptr, about),
            source.array(f"{name}_columns", rows.indices, "Each entry's feature."),
            _reader(source, f"{name}_values", values, levels)
            if len(levels) > 1
            else source.vector(f"{name}_values", values, may_vanish=True),
        )
    matrix = dense(sp.csr_array((values, rows.indices, rows.indptr), rows.shape))
    if not is_binary:
        return DenseRows(_reader(source, f"{name}s", matrix, with_zero))
    packed = np.packbits(matrix != 0, axis=1, bitorder="little")
    bits = source.array(f"{name}s", packed, "Eight features to a byte, from its lowest bit.")
    return DenseRows(lambda i, j: source.code(f"bit({bits.element(i)}, {j})"))


def _is_coded(levels: np.ndarray, count: int) -> bool:
    """Return whether `count` values with these distinct `levels` are stored as codes of one byte.

    A code costs a second read, so codes must save at least half.
    """
    size = narrowest(levels).itemsize
    return len(levels) <= _MOST_LEVELS and 2 * (count + size * len(levels)) <= size * count


def _bytes(levels: np.ndarray, count: int) -> int:
    """Return the size in which `_reader` stores `count` values with these distinct `levels`."""
    size = narrowest(levels).itemsize
    return count + size * len(levels) if _is_coded(levels, count) else size * count


def _reader(
    source: Source, name: str, values: np.ndarray, levels: np.ndarray
) -> Callable[..., Code]:
    """Store the values as they are or as codes. Return the function from indices to a value."""
    if not _is_coded(levels, values.size):
        return source.array(name, values)
    table = source.array("levels", levels, "The distinct values.")
    codes = source.array(name, levels.searchsorted(values), "Positions in levels.")
    return lambda *indices: table(codes.element(*indices))
