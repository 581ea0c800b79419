"""Makes CPU backends, and decides which problems run in parallel or share kernel values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from maxmargin._types import Indices
from maxmargin.backends.cpu.backend import CpuBackend
from maxmargin.backends.factory import BackendFactory, Sizes
from maxmargin.optim.control import Control
from maxmargin.optim.problem import DualProblem
from maxmargin.tiles.native import ClassCache, NativeTiles

#: Under this many multiply-adds in all, starting threads costs more than it saves.
_WORTH_WORKERS = 2e7
#: Large class pairs share kernel rows from this many classes on. Fewer would seldom reuse one.
_LEAST_CLASSES = 4


@dataclass(frozen=True)
class CpuBackendFactory(BackendFactory):
    holds_several = True

    class_cache: ClassCache | None = None
    #: How many kernel caches of the policy's size fit in `cache_size`.
    caches: int = 1

    def load(self, problem: DualProblem, control: Control, threads: int) -> CpuBackend:
        return CpuBackend.load(
            problem, self.rows, self.policy, control, threads, class_cache=self.class_cache
        )

    def n_workers(self, sizes: Sizes, threads: int) -> int:
        if len(sizes) == 1 or self.rows.calls_python:
            return 1
        if np.square(sizes, dtype=float).sum() * self.rows.cost < _WORTH_WORKERS:
            return 1
        # The workers' kernel caches share `cache_size`.
        need = self.policy.cache_need(int(np.max(sizes)), self.rows)
        room = self.policy.cache_bytes * self.caches
        return min(threads, len(sizes), int(room // need) if need else threads)

    def for_pairs_of(self, classes: Sequence[Indices], largest: int) -> CpuBackendFactory:
        rows, policy = self.rows, self.policy
        if len(classes) < _LEAST_CLASSES or not (rows.is_native and policy.is_costly(rows)):
            return self
        if policy.is_one_working_set(largest, rows):
            return self
        tiles = (policy.float32_allowed and rows.float32()) or rows.float64()
        assert isinstance(tiles, NativeTiles)
        sharing = replace(self, class_cache=ClassCache(tiles, classes, policy.cache_bytes))
        if policy.cache_bytes / 2 < policy.cache_need(largest, rows) < policy.cache_bytes:
            # A cache of half the size is plenty for most pairs, and lets two run in parallel.
            halved = replace(policy, cache_bytes=policy.cache_bytes / 2)
            return replace(sharing, policy=halved, caches=2)
        return sharing
