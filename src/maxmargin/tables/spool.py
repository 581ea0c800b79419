"""Holds a table that is larger than memory on disk, and a sample of it that shows its columns."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import IO

import numpy as np

from maxmargin._types import Floats
from maxmargin.tables.cells import Cell
from maxmargin.tables.table import Table

#: The sample has about this many cells, but at least the second number of rows.
_SAMPLE_CELLS, _LEAST_ROWS = 1 << 21, 2000
#: A row with a value that is new to its column joins the sample, up to so many for each column.
#: So no label is missed, and no column passes for constant. The target has the larger number.
_NEW_VALUES, MOST_LABELS = 256, 2000
#: Once such rows hold this many cells, only the target brings more.
_NOVEL_CELLS = 1 << 21
#: The lot of a row that stays in the sample for its new value.
_NOVEL = -1.0


class Spool:
    def __init__(self, chunks: Iterable[Table], file: IO[bytes], target: str | None) -> None:
        """`file` is temporary and this process's own, so its pickles can be trusted."""
        self._file, self._count, self.n_rows = file, 0, 0
        first = next(chunks := iter(chunks))
        self._room = [_NEW_VALUES] * len(first.names)
        if target is not None:
            self._room[first.position(target)] = MOST_LABELS
        self._seen: list[set[Cell]] = [set() for _ in first.names]
        self._drawn: list[tuple[Table, Floats]] = []
        self._share, self._random = 1.0, np.random.default_rng(0)
        self._n_drawn = self._n_novel = 0
        for chunk in chain([first], chunks):
            pickle.dump(chunk, file, pickle.HIGHEST_PROTOCOL)
            self._count, self.n_rows = self._count + 1, self.n_rows + len(chunk)
            self.origin = chunk.origin
            self._draw_from(chunk)

    def __iter__(self) -> Iterator[Table]:
        self._file.seek(0)
        for _ in range(self._count):
            yield replace(pickle.load(self._file), origin=self.origin)

    def sample(self) -> Table:
        """The whole table, if that is small."""
        table = Table.joined([part for part, _ in self._drawn])
        return replace(table, origin=self.origin, is_sample=len(table) < self.n_rows)

    def _draw_from(self, chunk: Table) -> None:
        lots = self._random.random(len(chunk))
        lots[novel := self._rows_with_new_values(chunk)] = _NOVEL
        self._n_novel += len(novel)
        self._keep([(chunk, lots)])
        while self._n_drawn - self._n_novel > max(_SAMPLE_CELLS // len(chunk.names), _LEAST_ROWS):
            drawn, self._drawn, self._n_drawn = self._drawn, [], 0
            self._share /= 2
            self._keep(drawn)

    def _keep(self, parts: list[tuple[Table, Floats]]) -> None:
        for table, lots in parts:
            if len(rows := np.flatnonzero(lots < self._share)):
                self._drawn.append((table.take(rows), lots[rows]))
                self._n_drawn += len(rows)

    def _rows_with_new_values(self, chunk: Table) -> list[int]:
        rows: set[int] = set()
        for column, seen, room in zip(chunk.columns, self._seen, self._room, strict=True):
            is_full = room < MOST_LABELS and self._n_novel * len(self._seen) > _NOVEL_CELLS
            start = 0
            for piece in () if is_full or len(seen) >= room else column.pieces:
                coded = piece.coded()
                for row in np.sort(np.unique(coded.codes, return_index=True)[1]).tolist():
                    if (cell := coded.cells[coded.codes[row]]) not in seen and len(seen) < room:
                        seen.add(cell)
                        rows.add(start + row)
                start += len(piece)
        return sorted(rows)
