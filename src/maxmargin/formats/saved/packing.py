"""Packs an array of numbers into the narrowest form that keeps its bits, and unpacks it.

The array's memory is taken as a matrix, and native/engine/packing.hpp finds the form of each
column. Every number takes at least one bit, which bounds the memory that a file can ask for.
"""

from typing import NamedTuple

import numpy as np

from maxmargin._idioms import require
from maxmargin._native import engine

#: The kinds of NumPy types that are packed: booleans, integers and floats.
_KINDS = "biuf"
#: A smaller array is stored as it is, since the manifest alone takes as much.
_LEAST_BYTES = 2048
#: An array is packed if it shrinks to this fraction. Then the checksum that loading saves takes
#: longer than unpacking.
_WORTHWHILE = 0.75
#: Columns get forms of their own from this many rows. Fewer would not pay for their dictionaries.
_LEAST_ROWS = 16


class Packed(NamedTuple):
    """An array's packed bytes, and the number of columns that its memory was divided into."""

    columns: int
    data: np.ndarray


def pack(flat: np.ndarray, row_length: int) -> Packed | None:
    """Pack the memory of an array with rows of this length. Return None if it would gain little.

    Pixels or bits share their few values, and are best taken as one column. The columns of a table
    each have their own.
    """
    if flat.dtype.kind not in _KINDS or flat.nbytes < _LEAST_BYTES:
        return None
    words, is_float64 = _words(np.require(flat, None, ["C", "A"])), flat.dtype == np.float64
    columns, best = 1, engine.packer(words.reshape(-1, 1), is_float64)
    # Separate columns take at least a bit for each number, and four bytes each.
    if 1 < row_length <= flat.size // _LEAST_ROWS and best.nbytes > flat.size / 8 + 4 * row_length:
        separate = engine.packer(words.reshape(-1, row_length), is_float64)
        if separate.nbytes < best.nbytes:
            columns, best = row_length, separate
    return Packed(columns, best.packed()) if best.nbytes <= _WORTHWHILE * flat.nbytes else None


def unpack(packed: Packed, dtype: np.dtype, count: int) -> np.ndarray:
    """Return the `count` numbers that `pack` packed, from untrusted data."""
    columns, data = packed
    require(count <= 8 * len(data), "the arrays are larger than the file")
    is_allowed = dtype.kind in _KINDS and type(columns) is int and 0 < columns <= count
    require(is_allowed and count % columns == 0, "an array is packed as the format does not allow")
    flat = np.empty(count, dtype)
    engine.unpack(data, dtype == np.float64, _words(flat).reshape(-1, columns))
    return flat


def _words(flat: np.ndarray) -> np.ndarray:
    """View numbers as the unsigned integers that have their bits."""
    return flat.view(f"u{flat.itemsize}")
