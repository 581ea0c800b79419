"""Tiles that the C++ loops compute, for a kernel whose terms are all built-in primitives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from maxmargin._arrays import largest, sample_of
from maxmargin._deadline import seconds_left
from maxmargin._idioms import lazy
from maxmargin._native import engine
from maxmargin._types import Data, Floats, Indices
from maxmargin.tiles import interface as tiles
from maxmargin.tiles.expression import Program, mapped
from maxmargin.tiles.features import Features, arrange, arrange_like
from maxmargin.tiles.forms import (
    Form,
    effective_length,
    extent_of,
    form_of,
    maps_round_too_much,
    may_expand,
    noise_of,
    table_of,
)
from maxmargin.tiles.rounding import (
    Rounding,
    float32_rounding,
    float64_rounding,
    is_accurate_enough,
)

#: In each precision, a smaller Gaussian value may be skipped: it is below the rounding of a value
#: near 1.
NEGLIGIBLE = {np.float32: 2.0**-27, np.float64: 2.0**-53}
#: Among fewer rows, too few tiles could be skipped to repay putting the rows in order.
_LEAST_ORDERED = 4096
#: A part of a symmetric product has a multiple of this many rows, which fills batches and panels.
_SYMMETRIC_UNIT = 96
#: The packed rows of such a part hold about this many numbers, so that they stay in the L3 cache.
_SYMMETRIC_NUMBERS = 2**19
#: The kernel cache computes this many rows at a time, as many as a tile holds in registers.
_ROWS_PER_FILL = 6
#: Rows ordered in one native call: few enough that Ctrl-C and `max_time` are seen promptly.
_ROWS_PER_CALL = 1 << 15


class NativeRows(tiles.KernelRows):
    """A native kernel bound to the samples X, with each term's features in their own layout."""

    is_native = True

    def __init__(self, program: Program, X: Data, threads: int, *, exact: bool = True) -> None:
        """With `exact`, features on a grid are multiplied as integers, which changes last bits."""
        self.program = program
        self.features: list[Features] = []
        for term in program.terms:
            features = _shared_bits(program, self.features) or arrange(
                mapped(X, term.maps), str(term.primitive), threads, may_expand(program, term)
            )
            self.features.append(features)
            if term.rounded:
                longest = features.longest_row
                features.effective_length = effective_length(program, term, X, longest)
        self.size = len(self.features[0].norms)
        self.cost = sum(features.cost for features in self.features) + 8 + 8 * len(program.steps)
        self._exact = exact

    def _tiles(self, dtype: Any) -> NativeTiles:
        return NativeTiles(self.program, self.features, self.features, dtype, self._exact)

    @lazy
    def _float64(self) -> NativeTiles:
        return self._tiles(np.float64)

    @lazy
    def _float32(self) -> NativeTiles | None:
        single = self._tiles(np.float32)
        is_usable = is_accurate_enough(single.rounding, sample_of(self._diagonal, 256))
        return single if is_usable else None

    @lazy
    def _diagonal(self) -> Floats:
        values = self._float64.native.diagonal(np.arange(self.size))
        if self.size and not largest(np.abs(values)) < 1e290:
            raise tiles.overflow()
        return values

    def is_narrow(self) -> bool:
        features = self.features[0]
        if self.program.gaussian_rate is None or self.size < _LEAST_ORDERED:
            return False
        if features.levels is not None or features.rare is not None:
            return False
        rows = sample_of(np.arange(self.size), 128)
        return bool(np.median(self._float64.gram(rows, 1)) <= NEGLIGIBLE[np.float32])

    @lazy
    def _locality(self) -> Indices | None:
        """Each row's rank in k-d order, or None unless the kernel is a narrow Gaussian."""
        return rank_by_locality(self.features[0].dense) if self.is_narrow() else None

    def diagonal(self) -> Floats:
        return self._diagonal

    def float64(self) -> NativeTiles:
        return self._float64

    def native_tiles(self) -> NativeTiles:
        return self._float64

    def counting_tiles(self) -> NativeTiles | None:
        """Return float64 tiles that count bits, if the features are 0 and 1, and otherwise None.

        Their terms are whole numbers, so their values equal those of plain arithmetic to the bit.
        """
        if all(features.has_bits and features.layout.quantum == 1 for features in self.features):
            return NativeTiles(self.program, self.features, self.features, np.float64, True)
        return None

    def float32(self) -> NativeTiles | None:
        return self._float32

    def locality(self) -> Indices | None:
        return self._locality


class NativeTiles(tiles.Tiles):
    """The native tiles of some rows in one precision.

    `features` belongs to these rows, and `reference` to the sources that they will meet. The
    reference alone decides the arithmetic, so that both sides of a tile agree.
    """

    def __init__(
        self,
        program: Program,
        features: list[Features],
        reference: list[Features],
        dtype: Any,
        exact: bool,
        like: NativeTiles | None = None,
    ) -> None:
        """`like` is other tiles of this reference and precision, whose arithmetic is reused."""
        self.program, self.features, self.reference = program, features, reference
        self.dtype, self.exact = dtype, exact
        self._types = tiles.native_types(dtype)
        if like is None:
            self._forms: list[Form] = [
                form_of(program, term, model, dtype, exact=exact)
                for term, model in zip(program.terms, reference, strict=True)
            ]
            self._steps: list[Any] = [
                (engine.Operation[step.operation], *program.inputs(step), step.a, step.b)
                for step in program.steps
            ]
        else:
            self._forms, self._steps = like._forms, like._steps
        self.native = engine.Rows(list(map(table_of, features, self._forms)), self._steps)

    @lazy
    def rounding(self) -> Rounding:
        """The bound on the rounding of sums. Its floor is infinite if float32 has no bound."""
        program, size = self.program, len(self.features[0].norms)
        if self.dtype is np.float64:
            noise = partial(noise_of, program)
            terms = map(noise, program.terms, self._forms, self.features, self.reference)
            return float64_rounding(program, list(terms), size)
        unbounded = Rounding(np.zeros(size), math.inf)
        for term, sources in zip(program.terms, self.reference, strict=True):
            if term.rounded and maps_round_too_much(program, term, sources.longest_row):
                return unbounded
        own, reference = (
            list(map(extent_of, side, self._forms)) for side in (self.features, self.reference)
        )
        return float32_rounding(program, own, reference, engine.BATCH) or unbounded

    def targets(self, rows: Indices, threads: int, *, skip: bool = False) -> _NativeTargets:
        return _NativeTargets(self, rows, threads, skip)

    def sources(self, rows: Indices, threads: int = 1) -> Any:
        return self._types.Sources(self.native, rows, threads)

    def coefficients(self, rows: Indices, values: tiles.Coefficients) -> Any:
        return tiles.native_coefficients(self, rows, values)

    def few_at_a_time(self, coefficients: Any, threads: int) -> Any:
        """Pack the rows as centers with their CSC coefficients, to score a few samples at a time.

        It needs float64 tiles.
        """
        all_rows = _NativeTargets(
            self, np.arange(coefficients.shape[0]), threads, skip=False
        ).native
        return engine.FewAtATime(
            all_rows, coefficients.indptr, coefficients.indices, coefficients.data
        )

    def symmetric_product(
        self,
        rows: Indices,
        amounts: Floats,
        threads: int,
        *,
        skip: bool,
        proceed: Callable[[], bool],
    ) -> tuple[Floats, Floats, int] | None:
        if self.dtype is not np.float64 or not (size := len(rows)):
            return None
        cost = sum(features.cost for features in self.features) + 16
        step = min(math.sqrt(tiles.WORK_PER_CALL / cost), _SYMMETRIC_NUMBERS / cost, 4000)
        step = _SYMMETRIC_UNIT * math.ceil(step / _SYMMETRIC_UNIT)
        parts = [slice(start, start + step) for start in range(0, size, step)]
        sources = [self.sources(rows[part], threads) for part in parts]
        coefficients = [self.coefficients(rows[part], amounts[part]) for part in parts]
        values, mass, scale, computed = np.zeros(size), np.zeros(size), self.rounding.scale[rows], 0
        for at, here in enumerate(parts):
            targets = _NativeTargets(self, rows[here], threads, skip)
            for before, there in enumerate(parts[: at + 1]):
                if not proceed():
                    return None
                computed += engine.accumulate_both_ways(
                    targets.native,
                    sources[before],
                    coefficients[before],
                    *(values[here], mass[here], amounts[here], scale[here]),
                    *(values[there], mass[there]),
                    threads,
                )
        weights = self.rounding.weigh(rows, amounts)
        error = self.rounding.error(rows, mass, weights) + targets.skipped * weights[0]
        return values, error, computed

    def alongside(self, X: Data, threads: int) -> NativeTiles | None:
        features: list[Features] = []
        for term, own, form in zip(self.program.terms, self.features, self._forms, strict=True):
            features.append(
                _shared_bits(self.program, features)
                or arrange_like(mapped(X, term.maps), own.layout, threads, exact=form.exact)
            )
            if form.exact and features[-1].levels is None:
                return None
        other = NativeTiles(self.program, features, self.reference, self.dtype, self.exact, self)
        return other if self.dtype is np.float64 or other.rounding.floor < math.inf else None


class ClassCache:
    """The kernel values within each class, which its pairs share. See class_cache.hpp."""

    def __init__(self, owner: NativeTiles, classes: Sequence[Indices], memory: float) -> None:
        """Take the rows of each class, and the bytes for these values and the pairs' own caches."""
        edges = np.cumsum([0, *map(len, classes)])
        self._owner, self._types = owner, tiles.native_types(owner.dtype)
        self.native = self._types.ClassCache(owner.native, edges, np.concatenate(classes), memory)

    def serves(self, owner: tiles.Tiles, rows: Indices) -> bool:
        """Return whether these are our tiles, and the rows are one whole class and then another."""
        return owner is self._owner and bool(self.native.is_pair(rows))

    def pair_cache(self, rows: Indices, capacity: int, diagonal: Floats, threads: int) -> Any:
        """Return a native kernel cache for up to `capacity` rows of a pair's matrix."""
        return self._types.PairCache(capacity, diagonal, self.native, rows, threads)


def _shared_bits(program: Program, earlier: list[Features]) -> Features | None:
    """Return the packed bits of an earlier term that has the next term's maps, or None."""
    wanted = program.terms[len(earlier)]
    for term, features in zip(program.terms, earlier, strict=False):
        if features.has_bits and term.maps == wanted.maps and not term.rounded:
            return features
    return None


class _NativeTargets(tiles.PackedTargets):
    def __init__(self, owner: NativeTiles, rows: Indices, threads: int, skip: bool) -> None:
        self._dtype, self._rows, self._threads = owner.dtype, rows, threads
        self._types = tiles.native_types(owner.dtype)
        reach, rate = math.inf, owner.program.gaussian_rate
        if skip and rate:
            reach = -math.log(NEGLIGIBLE[owner.dtype]) / rate
            self.skipped = 2 * NEGLIGIBLE[owner.dtype]  # the distance to a box is rounded too
        self.native = self._types.Targets(owner.native, rows, reach, threads)

    def store(self, sources: Any, out: Floats) -> None:
        self.native.store(sources, out, self._threads)

    def store_gram(self, sources: Any, out: Floats) -> None:
        self.native.store_gram(sources, out, self._threads)

    def accumulate(
        self, sources: Any, coefficients: Any, values: Floats, mass: Floats | None = None
    ) -> int:
        return self.native.accumulate(sources, coefficients, values, mass, self._threads)

    def cache(self, capacity: int, diagonal: Floats) -> Any:
        storage = tiles.padded_rows(capacity, len(self._rows), self._dtype)
        filler = self.native, self._rows, self._threads
        return self._types.RowCache(storage, diagonal, _ROWS_PER_FILL, *filler)


def rank_by_locality(dense: Floats) -> Indices | None:
    """Return each row's position in the order of a k-d tree, or None if the deadline passed.

    Consecutive rows are then close to each other, so that a narrow kernel's tiles can be skipped.
    """
    order, rank = np.arange(len(dense)), np.empty(len(dense), dtype=np.int64)
    pending = [(0, len(order))]
    while pending:
        if seconds_left() <= 0:
            return None
        start, stop = pending.pop()
        rows = order[start:stop]
        if len(rows) <= _ROWS_PER_CALL:
            engine.order_by_locality(dense, rows)
            rank[rows] = np.arange(start, stop)
        else:
            cut = start + engine.cut_by_locality(dense, rows)
            pending += [(start, cut), (cut, stop)]
    return rank
