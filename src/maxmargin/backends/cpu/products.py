"""The update of the residuals, r −= K Δβ, with the kernel cache and a bound on its rounding.

Sources are the rows whose β changed, and targets the rows whose residuals are updated. The kernel
cache keeps the most recently used kernel rows (native/engine/smo/kernel_cache.hpp).
`Policy.cached_rows` sizes it, and gives a large problem none if its kernel is cheap to recompute.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from maxmargin._idioms import lazy
from maxmargin._types import Floats, Indices
from maxmargin.backends import compensation
from maxmargin.optim.control import Control, Profile
from maxmargin.tiles.interface import (
    WORK_PER_CALL,
    KernelRows,
    PackedTargets,
    Tiles,
    native_coefficients,
    native_types,
    padded_rows,
)
from maxmargin.tiles.native import ClassCache

#: The least sources in one native call: enough to fill its tiles.
_LEAST_SOURCES = 24
#: The most sources in one native call: few enough to pack in little memory.
_MOST_SOURCES = 4096
#: The linear kernel's product goes through w and packs nothing, so it takes far more at once.
_SOURCES_THROUGH_W = 1 << 16


class CpuContext:
    """What a backend shares with its shrunken parts and variants."""

    def __init__(
        self, kernel: KernelRows, control: Control, threads: int, stack: tuple[int, ...] = ()
    ) -> None:
        """Take `stack` as the arrays' leading shape: (number of joint folds,), or else ()."""
        self.kernel, self.control, self.threads, self.stack = kernel, control, threads, stack
        self.profile = Profile()
        #: Whether the rows are ordered by locality, so that negligible tiles can be left out.
        self.skip = False
        #: Kernel values that the class pairs of one fit share, if they do.
        self.class_cache: ClassCache | None = None
        #: Whether small working sets are solved in float64, whatever the precision of the updates.
        self.stiff = False
        #: The largest |K(x, x)| of the problem.
        self.largest_diagonal = 0.0

    def needs_compensation(self, amounts: Floats) -> bool:
        """Return whether Σ amounts × K must be compensated. A linear kernel's w always is."""
        chain = len(amounts) // _LEAST_SOURCES + _LEAST_SOURCES
        mass = self.largest_diagonal * float(np.abs(amounts).sum())
        return not self.kernel.keeps_w and compensation.is_needed(chain, mass, self.control.tol)

    def sources_per_call(self, targets: int) -> int:
        """Return how many sources one native call may take, and still see Ctrl-C promptly."""
        if self.kernel.keeps_w:
            return _SOURCES_THROUGH_W
        affordable = WORK_PER_CALL / (self.kernel.cost * max(targets, 1))
        return int(min(max(affordable, _LEAST_SOURCES), _MOST_SOURCES))


class Updater:
    """Subtracts K(rows, sources) × change from residuals, and keeps track of the error."""

    def __init__(
        self, context: CpuContext, tiles: Tiles, rows: Indices, cached_rows: int = 0
    ) -> None:
        self.context, self.tiles, self.rows, self.cached_rows = context, tiles, rows, cached_rows
        #: The sums from which `Rounding` gives the error, and the error of skipped values.
        self._mass, self._weights = np.zeros((*context.stack, len(rows))), np.zeros(2)
        self._skipped = 0.0
        self._counted = 0

    @lazy
    def _targets(self) -> PackedTargets:
        """The rows, packed for the kernel tiles."""
        skip = self.context.skip and not self.cached_rows
        return self.tiles.targets(self.rows, self.context.threads, skip=skip)

    @lazy
    def cache(self) -> Any:
        """The kernel cache: up to `cached_rows` rows of K among `rows`, computed on demand."""
        shared, diagonal = self.context.class_cache, self.context.kernel.diagonal()[self.rows]
        if shared is not None and shared.serves(self.tiles, self.rows):
            return shared.pair_cache(self.rows, self.cached_rows, diagonal, self.context.threads)
        return self._targets.cache(self.cached_rows, diagonal)

    def subtract(self, residual: Floats, sources: Indices, change: Floats) -> None:
        """Subtract K(rows, sources) × change in place, for any sources, without the cache."""
        tiles, context = self.tiles, self.context
        for part in self._calls(len(sources), context.sources_per_call(len(self.rows))):
            packed = tiles.sources(sources[part], context.threads)
            negated = tiles.coefficients(sources[part], -change[..., part])
            computed = self._targets.accumulate(packed, negated, residual, self._mass)
            context.profile.kernel_values += computed
            self._weights += (weights := tiles.rounding.weigh(sources[part], change[..., part]))
            self._skipped += weights[0] * self._targets.skipped

    def negated_product(self, sources: Indices, change: Floats) -> Floats:
        """Return −K(rows, sources) × change, as a compensated sum if that is needed.

        Added to large residuals it rounds them once, where `subtract` does for each batch.
        """

        def of_part(part: slice) -> Floats:
            self.subtract(product := np.zeros(len(self.rows)), sources[part], change[part])
            return product

        if not self.context.needs_compensation(change):
            return of_part(slice(None))
        parts = self._calls(len(sources), compensation.PART_SIZE)
        return compensation.kahan_sum(map(of_part, parts))

    def subtract_own(self, residual: Floats, positions: Indices, change: Floats) -> None:
        """Do as `subtract` for the sources ``rows[positions]``, through the kernel cache if any."""
        if not self.cached_rows or self.context.kernel.keeps_w:
            return self.subtract(residual, self.rows[positions], change)
        most = min(self.cached_rows, self.context.sources_per_call(len(self.rows)))
        for part in self._calls(len(positions), most):
            negated = native_coefficients(
                self.tiles, self.rows[positions[part]], -change[..., part]
            )
            self.cache.accumulate(
                positions[part], negated, residual, self._mass, self.context.threads
            )
        self._weights += self.tiles.rounding.weigh(self.rows[positions], change)
        computed = self.cache.values_computed
        self.context.profile.kernel_values += computed - self._counted
        self._counted = computed

    def gram(self, positions: Indices, tiles: Tiles) -> Floats:
        """Return K among ``rows[positions]``, in the precision of `tiles`.

        Only the values that lie in no cached row or column are computed.
        """
        is_cached = self.cached_rows and tiles is self.tiles
        missing = positions[self.cache.missing(positions)] if is_cached else positions
        context = self.context
        context.profile.kernel_values += len(missing) ** 2
        if len(missing):
            computed = tiles.gram(self.rows[missing], context.threads, skip=context.skip)
        else:
            computed = padded_rows(0, 0, tiles.dtype)
        if len(missing) == len(positions):
            return computed
        whole = padded_rows(len(positions), len(positions), tiles.dtype)
        self.cache.gather(positions, computed, whole, context.threads)
        return whole

    def uncached(self, positions: Indices) -> int:
        """Return how many of these rows the kernel cache lacks."""
        return len(self.cache.missing(positions) if self.cached_rows else positions)

    def gathered(self, positions: Indices, tiles: Tiles) -> Updater:
        """Return an updater for ``rows[positions]`` alone, whose cache holds their whole matrix."""
        part = Updater(self.context, tiles, self.rows[positions], len(positions))
        matrix, diagonal = self.gram(positions, tiles), self.context.kernel.diagonal()
        part.cache = native_types(tiles.dtype).RowCache(matrix, diagonal[part.rows])
        return part

    @property
    def has_error(self) -> bool:
        """Whether anything was subtracted since `take_error` was last called."""
        return bool(self._weights[0] != 0)

    def take_error(self) -> Floats:
        """Return a bound on the error that each residual has gained since the last call."""
        error = self.tiles.rounding.error(self.rows, self._mass, self._weights) + self._skipped
        self._mass[:], self._weights[:], self._skipped = 0.0, 0.0, 0.0
        return error

    def _calls(self, count: int, step: int) -> Iterator[slice]:
        """Yield a slice for each native call, and between them raise if the fit is cancelled."""
        for start in range(0, count, step):
            self.context.control.out_of_time()
            yield slice(start, start + step)


class SharedRowsUpdater:
    """Does as `Updater` for variables that share rows, as α and α* do in ν-regression.

    Each kernel value is computed and cached once for both.
    """

    def __init__(self, by_row: Updater, rows: Indices) -> None:
        """`by_row` has each of the variables' `rows` once."""
        self._by_row, self.tiles, self.cached_rows = by_row, by_row.tiles, by_row.cached_rows
        order = by_row.rows.argsort()
        #: Each variable's position in `by_row`.
        self._places = order[by_row.rows.searchsorted(rows, sorter=order)]

    def subtract(self, residual: Floats, sources: Indices, change: Floats) -> None:
        self._by_row.subtract(product := np.zeros(len(self._by_row.rows)), sources, change)
        residual += product[self._places]

    def subtract_own(self, residual: Floats, positions: Indices, change: Floats) -> None:
        places, place_of = np.unique(self._places[positions], return_inverse=True)
        net, product = np.bincount(place_of, change).astype(float), np.zeros(len(self._by_row.rows))
        self._by_row.subtract_own(product, places, net)
        residual += product[self._places]

    def gram(self, positions: Indices, tiles: Tiles) -> Floats:
        return self._by_row.gram(self._places[positions], tiles)

    def uncached(self, positions: Indices) -> int:
        return self._by_row.uncached(self._places[positions])

    def gathered(self, positions: Indices, tiles: Tiles) -> Updater:
        return self._by_row.gathered(self._places[positions], tiles)

    @property
    def has_error(self) -> bool:
        return self._by_row.has_error

    def take_error(self) -> Floats:
        return self._by_row.take_error()[self._places]
