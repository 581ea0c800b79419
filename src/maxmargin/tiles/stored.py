"""Tiles of a kernel whose whole matrix is in memory, from which the C++ loops read in place."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from maxmargin._native import engine
from maxmargin._types import Data, Floats, Indices
from maxmargin.tiles import interface as tiles
from maxmargin.tiles.rounding import FLOAT64, Rounding
from maxmargin.tiles.symmetry import TOLERANCE, check_symmetric

#: An asymmetry of up to this fraction of the smallest K(x, x) is added to the error bound. Beyond
#: it the bound would suffer, so each value is averaged with its mirror image as it is read.
_COUNTED_ASYMMETRY = 64 * FLOAT64
#: The cost of reading a value, in multiply-adds: too little for a kernel cache to pay.
_COST = 8
#: The cost of an averaged value, whose mirror image misses the processor's cache.
_AVERAGED_COST = 100


class StoredRows(tiles.KernelRows, tiles.Tiles):
    """The symmetric part (K + Kᵀ) / 2 of a stored matrix K. It serves as its own float64 tiles."""

    dtype = np.float64

    def __init__(
        self,
        matrix: Floats,
        rounding: Rounding,
        threads: int,
        not_finite: Callable[[], Exception] = tiles.overflow,
    ) -> None:
        """Check in one pass that the matrix is finite, and is symmetric up to rounding."""
        matrix = readable(matrix)
        if abs(matrix.strides[0]) < abs(matrix.strides[1]):
            matrix = matrix.T  # rows are read, so keep them contiguous
        largest, asymmetry = engine.survey(matrix, threads)
        if math.isnan(largest):
            raise not_finite()
        if asymmetry > TOLERANCE * largest:
            check_symmetric(matrix, largest)
        #: The largest absolute value.
        self.largest = largest
        self.asymmetry = asymmetry / 2
        self.size, self._diagonal = len(matrix), matrix.diagonal().astype(np.float64)
        is_averaged = bool(asymmetry > _COUNTED_ASYMMETRY * np.abs(self._diagonal).min())
        self.stored = engine.StoredMatrix(matrix, is_averaged)
        self.cost, self.rounding = _AVERAGED_COST if is_averaged else _COST, rounding
        if asymmetry and not is_averaged:
            self.rounding = replace(rounding, floor=rounding.floor + self.asymmetry)

    def diagonal(self) -> Floats:
        return self._diagonal

    def float64(self) -> tiles.Tiles:
        return self

    def targets(self, rows: Indices, threads: int, *, skip: bool = False) -> tiles.PackedTargets:
        return _StoredTargets(self.stored, rows, threads)

    def sources(self, rows: Indices, threads: int = 1) -> Indices:
        return rows

    def coefficients(self, rows: Indices, values: tiles.Coefficients) -> Any:
        return tiles.native_coefficients(self, rows, values)

    def alongside(self, X: Data, threads: int) -> None:
        return None


class _StoredTargets(tiles.PackedTargets):
    def __init__(self, matrix: Any, rows: Indices, threads: int) -> None:
        self._matrix, self._rows, self._threads = matrix, rows, threads

    def store(self, sources: Indices, out: Floats) -> None:
        self._matrix.store(sources, self._rows, out, self._threads)

    def store_gram(self, sources: Indices, out: Floats) -> None:
        self._matrix.store_gram(self._rows, out, self._threads)

    def accumulate(self, sources: Indices, coefficients: Any, values: Floats, mass: Floats) -> int:
        self._matrix.accumulate(sources, self._rows, coefficients, values, mass, self._threads)
        return len(sources) * len(self._rows)

    def cache(self, capacity: int, diagonal: Floats) -> Any:
        storage = tiles.padded_rows(capacity, len(self._rows), np.float64)
        return self._matrix.cache(self._rows, storage, diagonal)


def readable(values: np.ndarray) -> Floats:
    """Return real values as the C++ loops read them. Most arrays of floats need no copy."""
    if values.dtype in (np.float64, np.float32) and values.flags.aligned:
        return values
    return values.astype(np.float64)


def weighted_sums(columns: Indices, coefficients: Any) -> Callable[[Floats, int], Floats]:
    """Return a function of a `readable` K and threads, which gives K[:, columns] × coefficients.

    The coefficients are a CSC matrix. A row's sums do not depend on the other rows.
    """
    parts = coefficients.indptr, coefficients.indices, coefficients.data
    sums: Callable[[Floats, int], Floats] = engine.ColumnWeights(columns, *parts).sums
    return sums
