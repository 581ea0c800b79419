"""Keeps the values of a kernel that is a Python function, so that no pair is asked for twice."""

from __future__ import annotations

import numpy as np

from maxmargin._types import Floats, Indices
from maxmargin.tiles.batch import BatchRows, NumberedRows
from maxmargin.tiles.interface import KernelRows
from maxmargin.tiles.symmetry import check_symmetric, largest_of

#: Rows computed at a time. Their values with each other are asked for both ways, and compared.
_ROWS_AT_ONCE = 256


def remembered(rows: KernelRows, memory: float) -> tuple[KernelRows, float]:
    """`rows`, keeping a function's values if they fit `memory`, and the bytes left over."""
    left = memory - 8.0 * rows.size**2
    if left < 0 or type(rows) is not BatchRows:
        return rows, memory
    kept = NumberedRows(_Matrix(rows), rows.size, rows.diagonal, rows.cost)
    kept.rounding = rows.rounding
    return kept, left


class _Matrix:
    """Is filled by whole rows as they are needed, which by symmetry are columns too."""

    def __init__(self, rows: BatchRows) -> None:
        self._rows = rows
        self._values = np.empty((rows.size, rows.size))
        self._known = np.zeros(rows.size, dtype=bool)

    def __call__(self, targets: Indices, sources: Indices) -> Floats:
        missing = np.unique(sources[~self._known[sources]])
        for start in range(0, len(missing), _ROWS_AT_ONCE):
            self._learn(missing[start : start + _ROWS_AT_ONCE])
        return self._values[np.ix_(sources, targets)].T

    def _learn(self, new: Indices) -> None:
        known, unknown = np.flatnonzero(self._known), np.flatnonzero(~self._known)
        fresh = np.empty((len(new), len(unknown)))
        self._rows.targets(unknown, threads=1).store(self._rows.sources(new), fresh)
        among = np.searchsorted(unknown, new)
        own = fresh[:, among]
        if not check_symmetric(own, max(largest_of(fresh), largest_of(self._rows.diagonal()))):
            fresh[:, among] = own / 2 + own.T / 2
        self._values[np.ix_(new, unknown)] = fresh
        self._values[np.ix_(new, known)] = self._values[np.ix_(known, new)].T
        self._known[new] = True
