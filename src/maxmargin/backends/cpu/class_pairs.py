"""Kernel values that the class pairs of one fit share.

A pair's matrix is [[A, B], [Bᵀ, D]]. A and D lie within one class, and serve every pair of that
class. A value has the same bits however it is reached, so it does not matter which pair came first.
"""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from maxmargin._types import Floats, Indices
from maxmargin.optim.control import Profile
from maxmargin.tiles.interface import KernelRows, PackedTargets, Tiles, native_types, padded_rows
from maxmargin.tiles.native import ROWS_PER_FILL


class ClassRows:
    """Fills the kernel caches of large class pairs, and keeps each row's values within its class.

    A support vector of one pair tends to be one of others, which then compute only half of its row.
    The kept values take the memory that the pairs' own caches are not using, and the least recently
    used go first.
    """

    def __init__(self, members: Sequence[Indices], budget: float) -> None:
        """Take the rows of each class, and the bytes that all caches together may hold."""
        #: Each class is known by its first row.
        self._members = {int(rows[0]): rows for rows in members if len(rows)}
        self._packed: dict[tuple[Tiles, int], PackedTargets] = {}
        self._kept: OrderedDict[tuple[Tiles, int], Floats] = OrderedDict()
        self._room, self._lock = budget, threading.Lock()
        #: The bytes in the cache of the pair that each thread is solving.
        self._in_pairs: dict[int, int] = {}

    def is_pair(self, rows: Indices) -> bool:
        """Return whether these rows are one whole class and then another."""
        first = self._members.get(int(rows[0]), rows)
        second = self._members.get(int(rows[len(first)])) if len(first) < len(rows) else None
        return second is not None and np.array_equal(rows, np.concatenate([first, second]))

    def cache(
        self,
        tiles: Tiles,
        rows: Indices,
        capacity: int,
        diagonal: Floats,
        threads: int,
        profile: Profile,
    ) -> Any:
        """Return a native kernel cache for up to `capacity` rows of a pair's matrix."""
        storage, split = padded_rows(capacity, len(rows), tiles.dtype), len(self._members[rows[0]])
        halves = [(0, split), (split, len(rows))]
        packed = [self._targets_of(tiles, int(rows[start]), threads) for start, _ in halves]
        slots_used = 0

        def fill(variables: Indices, slots: Indices) -> None:
            nonlocal slots_used
            for (start, stop), targets in zip(halves, packed, strict=True):
                half, is_due = storage[:, start:stop], np.ones(len(variables), dtype=bool)
                within = np.flatnonzero((start <= variables) & (variables < stop))
                keys = {at: (tiles, int(rows[variables[at]])) for at in within.tolist()}
                for at, key in keys.items():
                    if (kept := self._kept.get(key)) is not None:
                        half[slots[at]], is_due[at] = kept, False
                        profile.kernel_values -= len(kept)  # the cache counts whole rows
                computed = np.empty((np.count_nonzero(is_due), stop - start), tiles.dtype)
                targets.store(tiles.sources(rows[variables[is_due]], threads), computed)
                half[slots[is_due]] = computed
                self._keep({key: half[slots[at]] for at, key in keys.items()})
            slots_used = max(slots_used, int(slots.max()) + 1)
            self._evict(storage[:slots_used].nbytes)

        return native_types(tiles.dtype).RowCache(storage, diagonal, ROWS_PER_FILL, fill)

    def _targets_of(self, tiles: Tiles, name: int, threads: int) -> PackedTargets:
        """Return the packed rows of the class whose first row is `name`."""
        if (tiles, name) not in self._packed:
            self._packed[tiles, name] = tiles.targets(self._members[name], threads)
        return self._packed[tiles, name]

    def _keep(self, used: dict[tuple[Tiles, int], Floats]) -> None:
        """Keep a copy of each of these rows, as the most recently used."""
        with self._lock:
            for key, values in used.items():
                if key not in self._kept:
                    self._kept[key] = values.copy()
                    self._room -= values.nbytes
                self._kept.move_to_end(key)

    def _evict(self, in_own_pair: int) -> None:
        """Drop kept rows until they fit beside the caches of the pairs that are being solved."""
        with self._lock:
            self._in_pairs[threading.get_ident()] = in_own_pair
            in_pairs = sum(self._in_pairs.values())
            while self._kept and self._room < in_pairs:
                self._room += self._kept.popitem(last=False)[1].nbytes


class ClassBlocks:
    """Builds each small class pair's whole kernel matrix from its classes' own blocks.

    Only B, a quarter of the matrix, is new. That beats computing rows on demand once a third are
    needed.
    """

    def __init__(self, kernel: KernelRows, members: Sequence[Indices]) -> None:
        self._tiles = kernel.float64()
        #: Each class is known by its first row.
        self._members = {int(rows[0]): rows for rows in members if len(rows)}
        self._own: dict[int, tuple[Any, PackedTargets, Floats]] = {}
        self._needed = self._possible = 0

    @staticmethod
    def bytes_needed(kernel: KernelRows, members: Sequence[Indices]) -> float:
        """Estimate the memory of all classes' blocks and packed rows."""
        return sum(8.0 * len(rows) * (len(rows) + 3 * kernel.cost) for rows in members)

    def note(self, size: int, support: int) -> None:
        """Record a solved pair's size and support vectors, to estimate how many rows pairs need."""
        self._needed += support
        self._possible += size

    @property
    def pays(self) -> bool:
        """Whether over a third of the rows of the pairs so far were support vectors."""
        return 3 * self._needed > self._possible

    def gram(self, rows: Indices, profile: Profile) -> Floats:
        """Return the kernel matrix, with padded rows, of `rows`: one class and then another."""
        started = time.perf_counter()
        split, size = len(self._members[int(rows[0])]), len(rows)
        sources, _, first = self._of_class(int(rows[0]), profile)
        _, targets, second = self._of_class(int(rows[split]), profile)
        across = np.empty((split, size - split))
        targets.store(sources, across)
        profile.kernel_values += across.size
        gram = padded_rows(size, size, np.float64)
        gram[:split, :split], gram[:split, split:size] = first, across
        gram[split:, :split], gram[split:, split:size] = across.T, second
        gram[:, size:] = 0
        profile.charge("kernel", started)
        return gram

    def _of_class(self, name: int, profile: Profile) -> tuple[Any, PackedTargets, Floats]:
        """Return a class's packed sources, packed targets and block. `name` is its first row."""
        if name not in self._own:
            rows = self._members[name]
            sources, targets = self._tiles.sources(rows), self._tiles.targets(rows, 1)
            within = np.empty((len(rows), len(rows)))
            targets.store(sources, within)
            profile.kernel_values += within.size
            self._own[name] = sources, targets, within
        return self._own[name]
