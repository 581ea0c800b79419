"""Kernel values that the class pairs of one fit share.

A pair's matrix is [[A, B], [Bᵀ, D]]. A and D lie within one class, and serve every pair of that
class. A value has the same bits however it is reached, so it does not matter which pair came first.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from maxmargin._types import Floats, Indices
from maxmargin.optim.control import Profile
from maxmargin.tiles.interface import PackedTargets, Tiles, native_types, padded_rows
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
