"""This process's cores, as a place to solve problems."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from maxmargin._types import Indices
from maxmargin.backends.cpu.backend import CpuBackend
from maxmargin.backends.cpu.class_blocks import ClassBlocks
from maxmargin.backends.site import Site
from maxmargin.solver.control import Control
from maxmargin.solver.problem import DualProblem

#: Under this many multiply-adds in all, starting threads costs more than it saves.
_WORTH_LANES = 2e7
#: With fewer classes, a class's own block serves too few pairs to be worth keeping.
_LEAST_CLASSES = 4


@dataclass(frozen=True)
class CpuSite(Site):
    holds_several = True

    blocks: ClassBlocks | None = None

    def load(self, problem: DualProblem, control: Control, threads: int) -> CpuBackend:
        backend = CpuBackend.load(problem, self.rows, self.policy, control, threads)
        if self.blocks and self.blocks.pays:
            backend.take_gram(self.blocks.gram(problem.rows, backend.profile))
        return backend

    def lanes(self, sizes: Sequence[int], threads: int) -> int:
        small = sum(size * size for size in sizes) * self.rows.cost < _WORTH_LANES
        if len(sizes) == 1 or small or self.rows.calls_python:
            return 1
        # Their caches share `cache_size`.
        need = self.policy.cache_need(max(sizes), self.rows)
        return min(threads, len(sizes), int(self.policy.cache_bytes // need) if need else threads)

    def for_pairs_of(self, classes: Sequence[Indices], largest: int) -> CpuSite:
        rows, policy = self.rows, self.policy
        if len(classes) < _LEAST_CLASSES or not (rows.is_native and policy.is_costly(rows)):
            return self
        has_room = ClassBlocks.bytes_needed(rows, classes) <= policy.cache_bytes
        if not (has_room and policy.is_one_block(largest, rows)):
            return self
        return replace(self, blocks=ClassBlocks(rows, classes))

    def note(self, size: int, support: int) -> None:
        if self.blocks:
            self.blocks.note(size, support)
