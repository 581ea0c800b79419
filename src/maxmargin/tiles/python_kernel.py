"""Tiles of a kernel that is a Python function of two batches.

The values are the user's, so they are checked: for their shape, for symmetry up to rounding, and
for not depending on the batch. The whole matrix is kept if it fits, so that no value is computed
twice.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from maxmargin import _blas
from maxmargin._arrays import concatenated, dense, rows_of, sample_of
from maxmargin._deadline import TimeIsUp, seconds_left, stop_if_late
from maxmargin._idioms import lazy
from maxmargin._native import engine
from maxmargin._types import Data, Floats, Indices
from maxmargin.tiles import interface as tiles
from maxmargin.tiles.expression import BatchFunction
from maxmargin.tiles.interface import KernelRows
from maxmargin.tiles.rounding import summation_rounding
from maxmargin.tiles.stored import StoredRows, readable, weighted_sums
from maxmargin.tiles.symmetry import agree, check_symmetric, largest_of

#: The most kernel values in one tile, which bounds its memory.
_MOST_VALUES = 1 << 19
#: The most sources in one call, in case the function's memory grows with their number.
_MOST_SOURCES = 512
#: The most targets in one call, for the same reason.
_MOST_TARGETS = 4096
#: The kernel cache asks for this many rows at a time, to spread the cost of a Python call.
_ROWS_PER_FILL = 64
#: The fraction of the samples in one batch of the diagonal, which so costs this fraction of all
#: pairs. The consistency check takes three times as many samples.
_BATCH_FRACTION = 1 / 16
#: The most samples in one batch of the diagonal, since a batch costs the square of its size.
_MOST_FOR_DIAGONAL = 64
#: The most samples in the consistency check, for the same reason.
_MOST_CHECKED = 256
#: How long a call may be expected to run past the deadline, in seconds.
_GRACE = 0.1
#: The kernel values per second that are assumed until the function has been timed.
_INITIAL_SPEED = 1e3
#: The rows of a memoized matrix that are computed at a time. Among them both K(a, b) and K(b, a)
#: are computed, which checks the symmetry.
_ROWS_AT_ONCE = 256
#: Problems of up to this many samples need most rows, so the whole matrix is computed at once.
_MOST_COMPLETED = 512
#: Under a time limit, the whole matrix is computed at once if it should take this fraction of it.
_MATRIX_FRACTION = 0.1
#: The most samples in a `Probe`.
_MOST_PROBED = 32
#: The most kernel values in one call when samples are scored, which bounds its memory.
_MOST_SCORED_VALUES = 1 << 21
#: If that takes several calls, each has at most this many centers, to leave room for many samples.
_MOST_CENTERS = 4096


def _call(function: BatchFunction, A: Data, B: Data) -> Floats:
    """Return `function(A, B)` as an array of floats, or raise unless it has the right shape."""
    values = dense(function(A, B))
    if values.shape != (A.shape[0], B.shape[0]) or values.dtype.kind not in "biuf":
        raise ValueError(
            f"The kernel returned {values.dtype} values of shape {values.shape} for batches of "
            f"{A.shape[0]} and {B.shape[0]} samples. It must return a real matrix with one row "
            "for each sample of its first argument and one column for each of its second."
        )
    return readable(values)


def call_checked(function: BatchFunction, A: Data, B: Data) -> Floats:
    """Return `function(A, B)` in float64, or raise unless it is finite and of the right shape."""
    return tiles.require_finite(_call(function, A, B)).astype(np.float64, copy=False)


class Probe(NamedTuple):
    """A block of a kernel matrix, and the samples from which to compute it again.

    No single call shows that values depend on the batch, which would spoil every prediction.
    """

    samples: Data
    #: K(samples, samples[::-2]).
    values: Floats
    #: The largest absolute value of the whole matrix.
    largest: float

    @classmethod
    def of(cls, X: Data, gram: Floats, largest: float) -> Probe:
        rows = sample_of(np.arange(len(gram)), min(len(gram) // 2 + 1, _MOST_PROBED))
        return cls(rows_of(X, rows), gram[rows[:, None], rows[::-2]], largest)

    def check(self, function: BatchFunction) -> None:
        """Raise unless the function gives the same values in these smaller batches."""
        columns = self.samples[np.arange(len(self.values))[::-2]]
        if not agree(call_checked(function, self.samples, columns), self.values, self.largest):
            raise ValueError(
                "The kernel's value for two samples changes from one call to another, so "
                "predictions would be wrong. It must depend on the two samples alone: compute any "
                "width or scaling beforehand, and not from the batches that it is given."
            )


class BatchRows(tiles.KernelRows, tiles.Tiles):
    """A Python kernel function bound to the samples X. It serves as its own float64 tiles."""

    dtype = np.float64
    #: The true cost is unknown. A high one makes the solver cache rows and keep its rounds short.
    cost = 2e4
    calls_python = True

    def __init__(self, function: BatchFunction, X: Data) -> None:
        self.function, self.X, self.size = function, X, X.shape[0]
        self.rounding = summation_rounding(self.size)
        #: The values per second of the last call.
        self._speed = _INITIAL_SPEED
        #: The values per second of a large call, once `_check_consistency` has passed.
        self._batch_speed: float | None = None

    def between(self, A: Data, B: Data) -> Floats:
        """Return K(A, B), in one call or in several shorter ones if the deadline is near."""
        parts, top = [], 0
        while top < A.shape[0]:
            stop_if_late()
            affordable = self._speed * (seconds_left() + _GRACE) / B.shape[0]
            height, started = int(min(max(affordable, 1), A.shape[0])), time.perf_counter()
            part = A if height == A.shape[0] and not top else A[top : top + height]
            parts.append(call_checked(self.function, part, B))
            self._speed = parts[-1].size / (time.perf_counter() - started)
            top += height
        return parts[0] if len(parts) == 1 else np.vstack(parts)

    @lazy
    def _diagonal(self) -> Floats:
        self._check_consistency()
        step = int(np.clip(_BATCH_FRACTION * self.size, 1, _MOST_FOR_DIAGONAL))
        batches = (self.X[start : start + step] for start in range(0, self.size, step))
        return np.concatenate([self.between(A, A).diagonal() for A in batches])

    def _check_consistency(self) -> float:
        """Raise if, on a sample, the kernel is asymmetric or its values depend on the batch.

        The check is made once. Return the values per second of its largest call.
        """
        if self._batch_speed is not None:
            return self._batch_speed
        sample = sample_of(self.X, int(np.clip(3 * _BATCH_FRACTION * self.size, 3, _MOST_CHECKED)))
        gram, speed = self.between(sample, sample), self._speed
        check_symmetric(gram, largest := largest_of(gram))
        Probe.of(sample, gram, largest).check(self.between)
        self._batch_speed = speed
        return speed

    def _has_time_for_matrix(self) -> bool:
        """Tell whether the whole matrix would take only a small part of the fit's time limit."""
        if seconds_left() == math.inf:
            return True
        try:
            return self.size**2 <= self._check_consistency() * _MATRIX_FRACTION * seconds_left()
        except TimeIsUp:
            return False

    def kept(self, threads: int, n_classes: int) -> KernelRows:
        """Return the same kernel with memory for its whole matrix, for problems on class pairs."""
        if 2 * self.size > _MOST_COMPLETED * n_classes or not self._has_time_for_matrix():
            return _MemoizedRows(self)
        self._check_consistency()
        matrix = np.empty((self.size, self.size))
        for top in range(0, self.size, _ROWS_PER_FILL):  # in strips, so that symmetry saves half
            strip = slice(top, top + _ROWS_PER_FILL)
            values = call_checked(self.function, self.X[strip], self.X[top:])
            matrix[top:, strip], matrix[strip, top:] = values.T, values
        return StoredRows(matrix, self.rounding, threads)

    def scorer(self, coefficients: Any) -> Callable[[Data, int], Floats]:
        """Return a function of samples and threads, which gives K(samples, X) × coefficients.

        The coefficients are a CSC matrix. A kernel value that is not finite gives such a sum.
        """
        width = min(self.size, _MOST_CENTERS)
        height = min(_MOST_SCORED_VALUES // width, _MOST_TARGETS)
        centers = _split(self.X, width)
        sums = [
            weighted_sums(np.arange(part.shape[0]), part) for part in _split(coefficients, width)
        ]

        def of_rows(A: Data, threads: int) -> Floats:
            if A.shape[0] * self.size <= _MOST_SCORED_VALUES:
                whole = _call(self.function, A, self.X)
                parts = (whole[:, left : left + width] for left in range(0, self.size, width))
            else:
                parts = (_call(self.function, A, B) for B in centers)
            # The order of the sums is the same either way, and so for any batch.
            return reduce(np.add, (add(K, threads) for add, K in zip(sums, parts, strict=True)))

        def scores(samples: Data, threads: int) -> Floats:
            return concatenated([of_rows(A, threads) for A in _split(samples, height)])

        return scores

    def diagonal(self) -> Floats:
        return self._diagonal

    def float64(self) -> tiles.Tiles:
        return self

    def targets(self, rows: Indices, threads: int, *, skip: bool = False) -> tiles.PackedTargets:
        return _BatchTargets(self, rows)

    def sources(self, rows: Indices, threads: int = 1) -> Any:
        return self.X[rows]

    def coefficients(self, rows: Indices, values: tiles.Coefficients) -> Any:
        columns = sp.csr_array(values[:, None] if values.ndim == 1 else values)
        return columns, sp.diags_array(self.rounding.scale[rows]) @ abs(columns)

    def alongside(self, X: Data, threads: int) -> tiles.Tiles:
        return BatchRows(self.function, X)


class CallableRows(BatchRows):
    """A user's function that is the whole kernel. A call may have a large fixed cost."""

    def kept(self, threads: int, n_classes: int) -> KernelRows:
        """Ask for the whole matrix in one call, unless a deadline may cut the fit short."""
        if not self._has_time_for_matrix():
            return _MemoizedRows(self)
        matrix = _call(self.function, self.X, self.X)
        if matrix.base is not None:  # the function may write there again
            matrix = matrix.copy(order="K")
        whole = StoredRows(matrix, self.rounding, threads)
        whole.probe = Probe.of(self.X, matrix, whole.largest)
        return whole


def _split(X: Data, step: int) -> list[Data]:
    """Return X in parts of up to `step` rows. A single part is X itself."""
    count = X.shape[0]
    return [X] if count <= step else [X[start : start + step] for start in range(0, count, step)]


class _BatchTargets(tiles.PackedTargets):
    def __init__(self, owner: BatchRows, rows: Indices) -> None:
        self._owner, self._rows = owner, rows

    def _tiles(self, sources: Data) -> Iterator[tuple[slice, slice, Floats]]:
        """Yield a slice of the sources, a slice of the targets, and the tile of K between them."""
        height = min(max(sources.shape[0], 1), _MOST_SOURCES)
        width = min(_MOST_VALUES // height, _MOST_TARGETS)
        for start in range(0, len(self._rows), width):
            across = slice(start, min(start + width, len(self._rows)))
            batch = self._owner.X[self._rows[across]]
            for top in range(0, sources.shape[0], height):
                down = slice(top, top + height)
                yield down, across, self._owner.between(batch, sources[down]).T

    def store(self, sources: Any, out: Floats) -> None:
        for down, across, tile in self._tiles(sources):
            out[down, across] = tile

    def accumulate(self, sources: Any, coefficients: Any, values: Floats, mass: Floats) -> int:
        columns, weights = coefficients
        for down, across, tile in self._tiles(sources):
            with _blas.one_thread(tile.size, numpy_only=True):
                np.atleast_2d(values)[:, across] += columns[down].T @ tile
                np.atleast_2d(mass)[:, across] += weights[down].T @ np.abs(tile)
        return sources.shape[0] * len(self._rows)

    def cache(self, capacity: int, diagonal: Floats) -> Any:
        storage = tiles.padded_rows(capacity, len(self._rows), np.float64)

        def fill(variables: Indices, slots: Indices) -> None:
            for down, across, tile in self._tiles(self._owner.sources(self._rows[variables])):
                storage[slots[down], across] = tile

        return engine.float64.RowCache(storage, diagonal, _ROWS_PER_FILL, fill)


def remembered(
    rows: KernelRows, memory: float, threads: int, n_classes: int
) -> tuple[KernelRows, float]:
    """Keep a Python kernel's values if its whole matrix fits in `memory` bytes.

    Return the kernel, unchanged if it is of another kind or too large, and the bytes left over.
    """
    left = memory - 8.0 * rows.size**2
    if left < 0 or not isinstance(rows, BatchRows):
        return rows, memory
    return rows.kept(threads, n_classes), left


class _MemoizedRows(BatchRows):
    """A symmetric kernel matrix whose rows are computed when they are first needed."""

    def __init__(self, rows: BatchRows) -> None:
        super().__init__(rows.function, np.arange(rows.size))
        self._rows, self.rounding = rows, rows.rounding
        self._values = np.empty((rows.size, rows.size))
        self._known = np.zeros(rows.size, dtype=bool)

    def diagonal(self) -> Floats:
        return self._rows.diagonal()

    def between(self, A: Indices, B: Indices) -> Floats:
        missing = np.unique(B[~self._known[B]])
        for start in range(0, len(missing), _ROWS_AT_ONCE):
            self._compute_rows(missing[start : start + _ROWS_AT_ONCE])
        return self._values[np.ix_(B, A)].T

    def _compute_rows(self, new: Indices) -> None:
        """Compute and store these rows, copying by symmetry the entries that known rows have."""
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
