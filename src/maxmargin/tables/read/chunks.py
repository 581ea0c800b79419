"""Gathering what a reader yields into tables of bounded size.

On the way it infers the decimal mark, and refuses rows of totals, which would pass for data and
dwarf the other rows.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeAlias

import numpy as np

from maxmargin._types import Indices
from maxmargin.tables.cells import Cell, fold, looks_numeric, parse_number
from maxmargin.tables.table import Coded, Column, Origin, Piece, Table

#: The fewest rows that justify a block, since each of its columns has a fixed cost.
LEAST_ROWS = 256
#: A row's line or row number in the file, and its cells.
Row: TypeAlias = tuple[int, Sequence[Cell]]
#: About the most cells that are held as Python objects before being packed, and so the default size
#: of a chunk. It bounds the memory.
CHUNK_CELLS = 1 << 17
#: The fewest rows in a chunk of a wide table, since each column of a chunk has a fixed cost.
_LEAST_CHUNK_ROWS = 64
#: This many distinct texts show whether a column is numeric, and so has a say on the decimal mark.
_PROBE_TEXTS = 100
#: The words for a total, in English and German.
_TOTAL_WORDS = ("total", "totals", "sum", "summe", "gesamt", "zwischensumme", "gesamtsumme")
#: One of those words anywhere in a cell.
_MENTIONS_TOTAL = re.compile(rf"\b(sub)?({'|'.join(_TOTAL_WORDS)})\b", re.IGNORECASE)
#: What a last row of totals is called, in the usual spellings.
_TOTAL_LABELS = frozenset(
    spell(word) + colon
    for word in (*_TOTAL_WORDS, "grand total", "grand totals", "subtotal", "sub-total", "average")
    for spell in (str.lower, str.upper, str.title, str.capitalize)
    for colon in ("", ":")
)
#: The most rows that mention a total to test. One subtotal is enough to refuse a table, and each
#: row tested may match by chance.
_LABELED_TRIES = 3
#: The most rows with an empty first cell to test.
_UNLABELED_TRIES = 100
#: For a row that mentions a total, the fewest terms that make a matching sum significant. If only
#: one column matches, it needs twice as many.
_LABELED_TERMS = 2
#: The same for any other row, where the sums are the only sign.
_UNLABELED_TERMS = 5
#: The relative tolerance of a sum. A spreadsheet adds exact values, and exports them rounded.
_SUM_TOLERANCE = 1e-3


@dataclass(frozen=True)
class RowBlock:
    """Consecutive rows from position `first` on, with one piece for each column.

    No row is empty or repeats the header.
    """

    first: int
    #: Read once, after the rows before them have had their say on the decimal mark.
    pieces: Iterable[Piece]


Item: TypeAlias = Row | RowBlock


class Chunker:
    """Gathers rows into tables, while inferring the decimal mark and checking for rows of totals.

    It owns the file's `origin` while rows are read, and each table gets a snapshot of it.
    """

    def __init__(
        self,
        origin: Origin,
        notes: list[str],
        *,
        doubts_point: bool = False,
        known: Mapping[str, Collection[str] | None] | None = None,
    ) -> None:
        """Set up for one file. `known` is as for `_LastRowCheck`.

        With `doubts_point`, as in a file with semicolons, "1.234" is read as a fraction only if
        some other cell shows that the point is the decimal mark.
        """
        self.origin, self._notes, self._doubts_point = origin, notes, doubts_point
        self._last_row = _LastRowCheck(known or {})

    def tables(
        self, names: list[str], items: Iterable[Item], chunk_cells: int | None, footer: int | None
    ) -> Iterator[Table]:
        """Yield tables of about `chunk_cells` cells each, or a single table if that is None."""
        rows = -(-(chunk_cells or CHUNK_CELLS) // max(len(names), 1))
        rows = max(rows, _LEAST_CHUNK_ROWS if chunk_cells else LEAST_ROWS)
        held: list[Table] = []
        is_first = True

        def finished(*, is_last: bool) -> Table:
            """Join and check the parts held so far, and return them as one table."""
            table = Table.joined(held)
            if not (self.origin.decimal or self._doubts_point) and _has_points(table):
                self.origin = replace(self.origin, decimal=".")
            table = replace(table, origin=replace(self.origin, notes=tuple(self._notes)))
            if footer is None:
                self._last_row.count(table)
                if is_last:
                    self._last_row.finish(table)
            if is_first:
                _refuse_sums(table, footer, is_whole=is_last)
            held.clear()
            return table

        for part in self._parts(names, items, rows, splits=chunk_cells is not None):
            if chunk_cells is not None and sum(map(len, held)) >= rows:
                yield finished(is_last=False)
                is_first = False
            if not self.origin.decimal and (mark := _shown_mark(part)):
                self.origin = replace(self.origin, decimal=mark)
                self._notes += ["Read commas in numbers as decimal marks."] * (mark == ",")
            held.append(part)
        if not held:
            raise ValueError(f"{self.origin.name} has a header but no rows of data")
        yield finished(is_last=True)

    def _parts(
        self, names: list[str], items: Iterable[Item], size: int, *, splits: bool
    ) -> Iterator[Table]:
        """Yield tables of at most `size` rows. A block is divided only if `splits` is set."""

        def packed(rows: list[Row]) -> Table:
            lines, records = zip(*rows, strict=True)
            columns = list(map(Column.of, zip(*records, strict=True)))
            return Table(self.origin, names, columns, np.array(lines))

        rows: list[Row] = []
        for item in items:
            if rows and (isinstance(item, RowBlock) or len(rows) == size):
                yield packed(rows)
                rows = []
            if not isinstance(item, RowBlock):
                rows.append(item)
                continue
            columns = [Column([piece]) for piece in item.pieces]
            table = Table(self.origin, names, columns, item.first + np.arange(len(columns[0])))
            yield from table.in_batches(size) if splits else [table]
        if rows:
            yield packed(rows)


def _shown_mark(table: Table) -> str | None:
    """Return the decimal mark that most columns show, or None if no cell is decisive."""
    shown = [(_mark_of(column), column) for column in table.columns]

    def votes(mark: str) -> Iterator[bool]:
        return (True for own, column in shown if own == mark and _is_numeric(column, table.origin))

    # Points win a tie, so they are counted only as far as there are commas.
    commas = sum(votes(","))
    return "." if any(islice(votes("."), max(commas - 1, 0), None)) else "," if commas else None


def _has_points(table: Table) -> bool:
    """Return whether the table has text such as 1.234, which is a number with a decimal point."""
    return any(
        "." in text and "," not in text and parse_number(text, ".") is not None
        for column in table.columns
        for text in _texts(column)
    )


def _texts(column: Column) -> Iterator[str]:
    """Yield the distinct strings of each piece of `column`."""
    for piece in column.pieces:
        if isinstance(piece, Coded):
            yield from (cell for cell in piece.cells if isinstance(cell, str))


def _mark_of(column: Column) -> str | None:
    """Return the mark of the first cell that only one mark can parse."""
    for text in _texts(column):
        if "." in text or "," in text:
            marks = [mark for mark in ".," if parse_number(text, mark) is not None]
            if len(marks) == 1:
                return marks[0]
    return None


def _is_numeric(column: Column, origin: Origin) -> bool:
    """Return whether most of the column's first distinct texts are numbers, unless missing."""
    first = islice(_texts(column), _PROBE_TEXTS)
    sample = [cell for cell in first if not origin.is_missing_number(cell)]
    return 2 * sum(map(looks_numeric, sample)) > len(sample)


class _LastRowCheck:
    """Refuses a last row that is called a total, unless that word is a value of its column."""

    def __init__(self, known: Mapping[str, Collection[str] | None]) -> None:
        """Take the values that a model knows in each column, where None stands for any text."""
        self._known = {fold(name): values for name, values in known.items()}
        #: For each column's position and label, the number of rows so far.
        self._counts = Counter[tuple[int, Cell]]()

    def count(self, table: Table) -> None:
        """Count the labels such as "Total" in one more chunk."""
        for at, column in enumerate(table.columns):
            for piece in column.pieces:
                if isinstance(piece, Coded) and not _TOTAL_LABELS.isdisjoint(piece.cells):
                    for cell, count in zip(piece.cells, np.bincount(piece.codes), strict=True):
                        self._counts[at, cell] += int(count) * (cell in _TOTAL_LABELS)

    def finish(self, table: Table) -> None:
        """Raise if the last row starts with such a label, found nowhere else in its column.

        `table` is the file's last chunk, and must have been counted.
        """
        row = ((at, column[len(table) - 1]) for at, column in enumerate(table.columns))
        at, label = next(((at, cell) for at, cell in row if cell != ""), (0, ""))
        values = self._known.get(fold(table.names[at]), ())
        is_known = values is None or fold(str(label)) in map(fold, values)
        if self._counts[at, label] == 1 and not is_known:
            raise _last_row_error(table.origin, table.lines[-1], None)


def _refuse_sums(table: Table, footer: int | None, *, is_whole: bool) -> None:
    """Refuse a row that adds up the rows above it. `table` is the file's start, or all of it."""
    if footer == 0:
        return
    origin, last = table.origin, len(table) - 1 if is_whole else None
    labeled, unlabeled = _suspects(table)
    tries, start = [], 0
    for at in labeled[:_LABELED_TRIES].tolist():
        tries.append((at, start, _LABELED_TERMS))
        start = at + 1
    tries += [(at, 0, _UNLABELED_TERMS) for at in unlabeled[:_UNLABELED_TRIES].tolist()]
    tries += [] if last is None else [(last, 0, _UNLABELED_TERMS)]
    for at, start, least in sorted(tries):
        if _adds_up(table, start, at, least):
            if at == last:
                raise _last_row_error(origin, table.lines[at], footer)
            raise ValueError(
                f"{origin.at(table.lines[at])}: holds the sums of the rows above it; delete the "
                "table's rows of totals, or give --footer-rows 0 to keep every row"
            )


def _suspects(table: Table) -> tuple[Indices, Indices]:
    """Return the rows whose first filled cell mentions a total, and those that start empty."""
    is_empty, mentions = _empty_and_total_masks(table.columns[0])
    labeled, pending = [np.flatnonzero(mentions)], np.flatnonzero(is_empty)
    unlabeled = pending
    for column in table.columns[1:]:
        if len(pending):
            is_empty, mentions = _empty_and_total_masks(column.take(pending))
            labeled.append(pending[mentions])
            pending = pending[is_empty]
    return np.sort(np.concatenate(labeled)), unlabeled


def _empty_and_total_masks(column: Column) -> np.ndarray:
    """Return a mask of the column's empty cells, and one of the cells that mention a total."""
    found = []
    for piece in column.pieces:
        if isinstance(piece, Coded):
            flags = [(cell == "", bool(_MENTIONS_TOTAL.search(str(cell)))) for cell in piece.cells]
            found.append(np.array(flags)[piece.codes].T)
        else:
            found.append(np.array([np.isnan(piece.values), np.zeros(len(piece), bool)]))
    return np.hstack(found)


def _adds_up(table: Table, start: int, stop: int, least: int) -> bool:
    """Return whether at least half of the numbers in row `stop` are sums of rows `start` onward.

    A sum counts only if it has at least `least` nonzero terms.
    """
    mark = table.origin.decimal or "."

    def count_terms(column: Column, value: float) -> int:
        """Return the number of nonzero terms if they add up to `value`, and otherwise 0."""
        total, n_terms = 0.0, 0
        for cell in column.between(start, stop):
            if term := parse_number(cell, mark):
                total, n_terms = total + term, n_terms + 1
                if abs(total) > 2 * abs(value):
                    return 0  # An ordinary row is cleared after a few terms.
        return n_terms if math.isclose(total, value, rel_tol=_SUM_TOLERANCE) else 0

    numbers = ((column, parse_number(column[stop], mark)) for column in table.columns)
    counts = [count_terms(column, value) for column, value in numbers if value]
    sums = [count for count in counts if count >= least]
    return 2 * len(sums) >= len(counts) and sum(sums) >= 2 * least


def _last_row_error(origin: Origin, line: int, footer: int | None) -> ValueError:
    return ValueError(
        f"{origin.at(line)}: the last row looks like totals; give --footer-rows "
        f"{(footer or 0) + 1} to skip it, or --footer-rows 0 to keep every row"
    )
