"""Holds a table that is larger than memory on disk, and a sample of it that shows its columns."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO

import numpy as np

from maxmargin.tables.cells import Cell
from maxmargin.tables.table import Table

#: The sample has about this many cells, but at least the second number of rows.
_SAMPLE_CELLS, _LEAST_ROWS = 1 << 21, 2000
#: A row with a value that is new to its column joins the sample, up to so many for each column.
#: So no label is missed, and no column passes for constant. The target has the larger number.
_NEW_VALUES, MOST_LABELS = 256, 2000
#: Once such rows hold this many cells, only the target brings more.
_NOVEL_CELLS = 1 << 21

_Row = tuple[int, tuple[Cell, ...]]


class Spool:
    def __init__(self, chunks: Iterable[Table], file: IO[bytes], target: str | None) -> None:
        """`file` is temporary and this process's own, so its pickles can be trusted."""
        self._file, self._count, self.n_rows = file, 0, 0
        self._first = first = next(chunks := iter(chunks))
        self._room = [_NEW_VALUES] * len(first.names)
        if target is not None:
            self._room[first.position(target)] = MOST_LABELS
        self._seen: list[set[Cell]] = [set() for _ in first.names]
        self._novel: dict[int, tuple[Cell, ...]] = {}
        self._drawn: list[tuple[float, _Row]] = []
        self._share, self._random = 1.0, np.random.default_rng(0)
        for chunk in chain([first], chunks):
            pickle.dump((chunk.columns, chunk.lines), file, pickle.HIGHEST_PROTOCOL)
            self._count, self.n_rows = self._count + 1, self.n_rows + len(chunk)
            self._draw_from(chunk)
            self._note_new_values(chunk)

    def __iter__(self) -> Iterator[Table]:
        self._file.seek(0)
        for _ in range(self._count):
            yield Table(self._first.origin, self._first.names, *pickle.load(self._file))

    def sample(self) -> Table:
        """The whole table, if that is small."""
        rows = dict(row for _, row in self._drawn) | self._novel
        lines = sorted(rows)
        columns = list(zip(*map(rows.__getitem__, lines), strict=True))
        is_sample = len(lines) < self.n_rows
        return Table(self._first.origin, self._first.names, columns, lines, is_sample=is_sample)

    def _draw_from(self, chunk: Table) -> None:
        lots = self._random.random(len(chunk))
        drawn = np.flatnonzero(lots < self._share).tolist()
        self._drawn += [(lots[at], _row(chunk, at)) for at in drawn]
        while len(self._drawn) > max(_SAMPLE_CELLS // len(chunk.names), _LEAST_ROWS):
            self._share /= 2
            self._drawn = [each for each in self._drawn if each[0] < self._share]

    def _note_new_values(self, chunk: Table) -> None:
        for column, seen, room in zip(chunk.columns, self._seen, self._room, strict=True):
            is_full = room < MOST_LABELS and len(self._novel) * len(self._seen) > _NOVEL_CELLS
            if is_full or len(seen) >= room or seen.issuperset(column):
                continue
            for at, cell in enumerate(column):
                if cell not in seen and len(seen) < room:
                    seen.add(cell)
                    self._novel.update([_row(chunk, at)])


def _row(table: Table, at: int) -> _Row:
    return table.lines[at], tuple(column[at] for column in table.columns)
