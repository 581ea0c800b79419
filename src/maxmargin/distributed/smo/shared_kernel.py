"""Kernel values between the rows of different workers: one layout for all, and the source cache.

A source is a row whose change of β updates the residuals. The same rows change again and again, so
all workers keep the same copy of them, and a message names those by position alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from maxmargin._arrays import concatenated, located
from maxmargin._types import Data, Floats, Indices
from maxmargin.kernels.base import Kernel, bind
from maxmargin.kernels.standard import Linear
from maxmargin.tiles.expression import Program, mapped
from maxmargin.tiles.features import Features, arrange_like
from maxmargin.tiles.interface import KernelRows, Tiles
from maxmargin.tiles.linear import LinearRows, centered, moved
from maxmargin.tiles.native import NativeRows, NativeTiles, rank_by_locality

#: New rows are cached once they are more than this fraction of the cached ones, since all must then
#: be laid out again.
_LEAST_NEW_FRACTION = 1 / 8
#: The cache holds at most this many times the most rows that have changed at once.
_CAPACITY_FACTOR = 2


@dataclass(frozen=True)
class SharedKernel:
    """A kernel with a fixed layout: rows bound on one worker take sources from any other."""

    kernel: Kernel
    #: The point that is subtracted from the rows of a linear kernel.
    origin: Floats | None = None
    #: The lowered form of a native kernel, and otherwise None.
    program: Program | None = None
    #: The features that fix each term's layout and rounding bounds.
    reference: Sequence[Features] = ()
    #: Whether exact integer products may be used.
    exact: bool = False
    #: Whether most kernel values are negligible, though perhaps not among one worker's rows.
    is_narrow: bool = False

    @classmethod
    def suited_to(cls, kernel: Kernel, sample: Data, *, balanced: bool) -> SharedKernel:
        """Choose the layout from a sample, and center a linear kernel if `balanced` allows it.

        The rounding bounds hold for other rows only after `covering` their `extremes`.
        """
        if isinstance(kernel, Linear):
            return cls(kernel, origin=centered(sample)[1] if balanced else None)
        rows = bind(kernel, sample, 1)
        if not isinstance(rows, NativeRows):
            return cls(kernel)
        is_narrow = rows.locality() is not None
        return cls(kernel, None, rows.program, rows.features, exact=True, is_narrow=is_narrow)

    def extremes(self, X: Data, threads: int) -> tuple[Data, bool]:
        """Return the rows of X that round worst, and whether X allows exact integer products."""
        rows, exact = [0], True
        for own, model in zip(self._arranged(X, threads), self.reference, strict=True):
            rows.append(int(own.norms.argmax()))
            rows.append(int(own.dense.min(axis=1, initial=0.0).argmin()))  # negative values cancel
            if own.layout.skip_zeros:
                rows.append(int(own.departures.argmax()))
            if own.rare is not None and len(own.rare[2]):
                rows.append(int(np.searchsorted(own.rare[0], own.rare[2].argmin(), "right")) - 1)
                rows.append(int(np.diff(own.rare[0]).argmax()))
            exact &= own.levels is not None or model.levels is None
        return X[np.unique(rows)], exact

    def covering(self, rows: Data, *, exact: bool) -> SharedKernel:
        """Return this kernel with its rounding bounds taken from these rows."""
        shared = replace(self, exact=exact)
        return replace(shared, reference=shared._arranged(rows, 1))

    def bind(self, X: Data, threads: int) -> KernelRows:
        """Bind the kernel to X, in the shared layout."""
        if self.program is not None:
            return _AlignedRows(self, X, threads)
        if isinstance(self.kernel, Linear):
            return LinearRows(moved(X, self.origin), threads)
        return bind(self.kernel, X, threads)

    def tiles(self, X: Data, dtype: Any) -> Tiles:
        """Return tiles for a few rows, in a precision that all the workers allow."""
        if self.program is None:
            return self.bind(X, 1).float64()
        return self._native(self._arranged(X, 1), dtype)

    def _native(self, features: list[Features], dtype: Any) -> NativeTiles:
        assert self.program is not None
        return NativeTiles(self.program, features, list(self.reference), dtype, self.exact)

    def _arranged(self, X: Data, threads: int) -> list[Features]:
        """Return each term's features of X, in the layout of the reference."""
        terms = [] if self.program is None else self.program.terms
        return [
            arrange_like(mapped(X, term.maps), model.layout, threads, exact=self.exact)
            for term, model in zip(terms, self.reference, strict=True)
        ]


class _AlignedRows(NativeRows):
    """Native rows in the shared layout, and not in the one that would suit them best."""

    def __init__(self, shared: SharedKernel, X: Data, threads: int) -> None:
        assert shared.program is not None
        super().__init__(shared.program, X[:256], threads)  # a few rows give the cost
        self.features, self.size = shared._arranged(X, threads), X.shape[0]
        self._shared = shared

    def locality(self) -> Indices | None:
        return rank_by_locality(self.features[0].dense) if self._shared.is_narrow else None

    def _tiles(self, dtype: Any) -> NativeTiles:
        return self._shared._native(self.features, dtype)


class RowPool:
    """Rows from any worker, with their numbers in the whole data set and their kernel tiles."""

    def __init__(self, kernel: SharedKernel, numbers: Indices, X: Data) -> None:
        self.numbers, self.X = numbers, X
        self.tiles: Callable[[Any], Tiles] = functools.cache(functools.partial(kernel.tiles, X))


class Sources(NamedTuple):
    """Some of a pool's rows, and a coefficient or its change for each."""

    pool: RowPool
    places: Indices
    amounts: Floats


class ChangeMessage(NamedTuple):
    """One worker's changes of β, as they are sent to the others."""

    #: The positions of the rows that are in the cache.
    places: Indices
    #: The numbers of the other rows, whose features are in `X`.
    numbers: Indices
    X: Data
    #: The changes: first of the cached rows, and then of the others.
    amounts: Floats


class SourceCache:
    """The rows that every worker holds. All must store the same messages, to stay identical."""

    def __init__(self, kernel: SharedKernel, like: Data) -> None:
        self._kernel, self._known = kernel, RowPool(kernel, np.empty(0, np.int64), like[:0])
        self._most_moved = 0

    def encode(self, numbers: Indices, X: Data, rows: Indices, amounts: Floats) -> ChangeMessage:
        """Encode changes of `amounts` in these `rows` of X. `numbers` are those of all of X."""
        changed = numbers[rows]
        places, is_old = located(self._known.numbers, changed)
        ordered = np.concatenate([amounts[is_old], amounts[~is_old]])
        return ChangeMessage(places[is_old], changed[~is_old], X[rows[~is_old]], ordered)

    def decode(self, message: ChangeMessage) -> list[Sources]:
        """Decode a message into its cached sources and its new ones."""
        old, new = np.split(message.amounts, [len(message.places)])
        fresh = RowPool(self._kernel, message.numbers, message.X)
        both = Sources(self._known, message.places, old), Sources(fresh, np.arange(len(new)), new)
        return [sources for sources in both if len(sources.amounts)]

    def store(self, messages: Sequence[ChangeMessage]) -> None:
        """Update the cache from all the messages of one exchange, in any order."""
        known, new = self._known, sum(len(each.numbers) for each in messages)
        self._most_moved = max(self._most_moved, sum(len(each.amounts) for each in messages))
        if new <= _LEAST_NEW_FRACTION * len(known.numbers):
            return
        kept = np.arange(len(known.numbers))
        if len(kept) + new > _CAPACITY_FACTOR * self._most_moved:
            kept = np.concatenate([each.places for each in messages])
        numbers = np.concatenate([known.numbers[kept], *(each.numbers for each in messages)])
        numbers, firsts = np.unique(numbers, return_index=True)
        X = concatenated([known.X[kept], *(each.X for each in messages)])
        self._known = RowPool(self._kernel, numbers, X[firsts])
