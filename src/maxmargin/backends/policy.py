"""The backends' choices of working-set size, precision, kernel cache size and when to shrink.

They follow from the problem alone, never from the thread count, so that any `n_jobs` gives the same
bits.
"""

from __future__ import annotations

import math
from dataclasses import field

import numpy as np

from maxmargin._types import record
from maxmargin.optim.paths import Thresholds
from maxmargin.optim.problem import DualProblem
from maxmargin.tiles.interface import KernelRows, Tiles

#: The usual size up to which a problem is one working set. Distributed fits use this default.
ONE_WORKING_SET = Thresholds.one_working_set
#: The most multiply-adds for such a problem's matrix: one native call computes it, and Ctrl-C
#: waits.
_ONE_WORKING_SET_WORK = 1e10
#: Beyond this |β| × K, float32 cannot tell the variables near the margin apart.
_FLOAT32_REACH = 3e4
#: Beyond this |β| × K a problem is stiff: Newton steps need eigenvalues that float32 would blur.
_STIFF = 200
#: A stiff problem's working sets are in float64 up to this size. A larger one relies on SMO
#: iterations, which run twice as fast in float32.
LARGEST_NEWTON_SET = 700
#: A matrix that is read from the kernel cache is no larger than a working set's may be.
_LARGEST_GATHERED = 3072
#: The fraction of its rows that the cache may lack. The values among those are computed.
_MOST_UNCACHED = 0.5


@record()
class Policy:
    """The rules by which a backend is set up, given the memory for its kernel cache."""

    cache_bytes: float
    thresholds: Thresholds = field(default_factory=Thresholds)
    float32_allowed: bool = True
    #: Whether the loss is smoothed. Most variables then stay free, and SMO reads each kernel row
    #: about eight times.
    is_smoothed: bool = False

    def largest_single_set(self, kernel: KernelRows) -> int:
        """Return the size up to which a problem is solved as one working set."""
        quick = int(math.sqrt(_ONE_WORKING_SET_WORK / kernel.cost))
        return min(
            self.thresholds.one_working_set, max(quick, self.thresholds.working_set_sizes[0])
        )

    def is_one_working_set(self, size: int, kernel: KernelRows) -> bool:
        return size <= self.largest_single_set(kernel)

    def is_costly(self, kernel: KernelRows) -> bool:
        """Return whether a kernel value costs enough to be worth caching."""
        return kernel.cost >= self.thresholds.worth_caching

    def working_set_sizes(self, size: int, kernel: KernelRows) -> tuple[int, int]:
        """Return the least and largest working-set sizes for a problem of this size."""
        if self.is_one_working_set(size, kernel):
            return size, size
        least, largest = self.thresholds.working_set_sizes
        if kernel.keeps_w:  # a round costs a pass over the rows, however few variables it moves
            least = min(2 * least, largest)
        # With a kernel cache, the working set's own matrix is much of what a round computes.
        return least, max(largest // 2, least) if self.is_costly(kernel) else largest

    def tiles(self, problem: DualProblem, kernel: KernelRows, largest_diagonal: float) -> Tiles:
        """Return the kernel tiles to start with: float32 for a large problem that suits it."""
        is_large = not self.is_one_working_set(problem.size, kernel)
        single = is_large and self.suits_float32(problem, largest_diagonal) and kernel.float32()
        return single or kernel.float64()

    def suits_float32(self, problem: DualProblem, largest_diagonal: float) -> bool:
        """Return whether the problem's scale is within the range and precision of float32."""
        bound = _largest_bound(problem)
        target = np.abs(problem.target).max(initial=0.0) + problem.epsilon + problem.smoothing
        # Within nine powers of ten of 1, products and squares stay in float32's range.
        moderate = 1e-9 < bound * largest_diagonal < _FLOAT32_REACH and 1e-9 < bound < 1e9 > target
        return self.float32_allowed and bool(moderate)

    def is_stiff(self, problem: DualProblem, largest_diagonal: float) -> bool:
        return _largest_bound(problem) * largest_diagonal > _STIFF

    def _wants_cache(self, size: int, kernel: KernelRows) -> bool:
        """Return whether kernel values are costly, or are read often and all fit in float32."""
        are_reread = self.is_smoothed and 4 * size * size <= self.cache_bytes
        return not kernel.keeps_w and (self.is_costly(kernel) or are_reread)

    def cached_rows(self, size: int, kernel: KernelRows, tiles: Tiles) -> int:
        """Return how many rows this problem's kernel cache holds, or 0 for no cache."""
        if self.is_one_working_set(size, kernel):
            return size
        if not self._wants_cache(size, kernel):
            return 0
        rows = int(min(self.cache_bytes / (size * np.dtype(tiles.dtype).itemsize), size))
        return rows if rows >= self.thresholds.working_set_sizes[0] else 0

    def cache_need(self, size: int, kernel: KernelRows) -> float:
        """Return how much of `cache_bytes` a problem of this size may take."""
        if self.is_one_working_set(size, kernel) or not self._wants_cache(size, kernel):
            return 0.0
        return min(self.cache_bytes, size * size * (4.0 if kernel.float32() else 8.0))

    def should_gather(self, size: int, active: int, uncached: int) -> bool:
        """Return whether to shrink to the `active` variables, with their matrix from the cache.

        `uncached` of their rows are not there.
        """
        return (
            2 * active < size and active <= _LARGEST_GATHERED and uncached < _MOST_UNCACHED * active
        )

    def should_shrink(self, size: int, active: int, cached_rows: int) -> bool:
        """Return whether to shrink a problem of this size to its `active` variables otherwise."""
        # That empties the cache, so it is no gain while the active rows fit there.
        return 2 * active < size and (cached_rows == 0 or active > 4 * cached_rows)


def _largest_bound(problem: DualProblem) -> float:
    """Return the largest |β| that any variable may take."""
    return float(max(problem.upper.max(initial=0.0), -problem.lower.min(initial=0.0)))
