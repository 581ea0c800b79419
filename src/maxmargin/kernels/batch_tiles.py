"""Tiles of a kernel that is a Python function of two batches of samples."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import dense, sample_of
from maxmargin._lazy import lazy
from maxmargin._native import engine
from maxmargin._types import Data, Floats, Indices
from maxmargin.kernels import tiles
from maxmargin.kernels.expression import BatchFunction
from maxmargin.kernels.rounding import float64_noise

#: The most kernel values asked of the function at once.
_TILE = 1 << 19
#: Values that should be equal may differ by this share of the largest: they may come from float32.
_NOISE = 1e-5


def call_checked(function: BatchFunction, A: Data, B: Data) -> Floats:
    """`function(A, B)` as a finite float64 matrix of the right shape."""
    values = dense(function(A, B))
    if values.shape != (A.shape[0], B.shape[0]) or values.dtype.kind not in "biuf":
        raise ValueError(
            f"The kernel returned {values.dtype} values of shape {values.shape} for batches of "
            f"{A.shape[0]} and {B.shape[0]} samples. It must return a real matrix with one row "
            "for each sample of its first argument and one column for each of its second."
        )
    if not np.isfinite(values).all():
        raise tiles.overflow()
    return values.astype(np.float64, copy=False)


def check_symmetric(gram: Floats) -> None:
    allowed = _NOISE * max(gram.max(), -gram.min())
    for top in range(0, len(gram), 256):
        for left in range(top, len(gram), 256):
            down, across = slice(top, top + 256), slice(left, left + 256)
            if np.abs(gram[down, across] - gram[across, down].T).max() > allowed:
                raise ValueError(
                    "The kernel is not symmetric on the training samples: K(a, b) differs from "
                    "K(b, a). Use their mean, (K + K.T) / 2."
                )


class BatchRows(tiles.KernelRows, tiles.Tiles):
    dtype = np.float64

    def __init__(self, function: BatchFunction, X: Data, cost: float = 2e4) -> None:
        """An unknown cost is taken to be high: rows are then cached, and rounds are short."""
        self.cost = cost
        self.function, self.X, self.size = function, X, X.shape[0]
        self.rounding = float64_noise(self.size)

    @lazy
    def _diagonal(self) -> Floats:
        self._check_consistency()
        batches = (self.X[start : start + 64] for start in range(0, self.size, 64))
        return np.concatenate([call_checked(self.function, A, A).diagonal() for A in batches])

    def _check_consistency(self) -> None:
        sample = sample_of(self.X, 256)
        gram = call_checked(self.function, sample, sample)
        check_symmetric(gram)
        some = np.arange(len(gram))[::-2]
        if (
            np.abs(call_checked(self.function, sample, sample[some]) - gram[:, some]).max()
            > _NOISE * np.abs(gram).max()
        ):
            raise ValueError(
                "The kernel's value for two samples changes with the batches that hold them. It "
                "is called on parts of the data, so it must depend on the two samples alone."
            )

    def diagonal(self) -> Floats:
        return self._diagonal

    def float64(self) -> tiles.Tiles:
        return self

    def targets(self, rows: Indices, threads: int, *, skip: bool = False) -> tiles.Targets:
        return _Targets(self, rows)

    def sources(self, rows: Indices, threads: int = 1) -> Any:
        return self.X[rows]

    def coefficients(self, rows: Indices, values: tiles.Coefficients) -> Any:
        columns = sp.csr_array(values[:, None] if values.ndim == 1 else values)
        return columns, sp.diags_array(self.rounding.scale[rows]) @ abs(columns)

    def alongside(self, X: Data, threads: int) -> tiles.Tiles:
        return BatchRows(self.function, X)


class _Targets(tiles.Targets):
    def __init__(self, owner: BatchRows, rows: Indices) -> None:
        self._owner, self._rows = owner, rows

    def _tiles(self, sources: Data) -> Any:
        """Yields slices of the sources and of the targets, and K between them."""
        height = min(max(sources.shape[0], 1), 512)
        width = min(_TILE // height, 4096)
        for start in range(0, len(self._rows), width):
            across = slice(start, min(start + width, len(self._rows)))
            batch = self._owner.X[self._rows[across]]
            for top in range(0, sources.shape[0], height):
                down = slice(top, top + height)
                yield down, across, call_checked(self._owner.function, batch, sources[down]).T

    def store(self, sources: Any, out: Floats) -> None:
        for down, across, tile in self._tiles(sources):
            out[down, across] = tile

    def accumulate(self, sources: Any, coefficients: Any, values: Floats, mass: Floats) -> int:
        columns, weights = coefficients
        for down, across, tile in self._tiles(sources):
            np.atleast_2d(values)[:, across] += columns[down].T @ tile
            np.atleast_2d(mass)[:, across] += weights[down].T @ np.abs(tile)
        return sources.shape[0] * len(self._rows)

    def cache(self, capacity: int, diagonal: Floats) -> Any:
        storage = tiles.padded_rows(capacity, len(self._rows), np.float64)

        def fill(variables: Indices, slots: Indices) -> None:
            for down, across, tile in self._tiles(self._owner.sources(self._rows[variables])):
                storage[slots[down], across] = tile

        return engine.float64.RowCache(storage, diagonal, 64, fill)
