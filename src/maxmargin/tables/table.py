"""Rows read from a file, before anything has been decided about the columns' types.

A column is stored as consecutive pieces, each numeric or dictionary-encoded.
"""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Literal, TypeAlias

import numpy as np

from maxmargin._arrays import concatenated
from maxmargin._idioms import lazy
from maxmargin._types import Data, Floats, Indices
from maxmargin.tables import cells
from maxmargin.tables.cells import EXACT_INTEGERS, Cell, quote

#: The types that a file can declare. "number" leaves open whether the values are whole.
DataType: TypeAlias = Literal["integer", "real", "number", "boolean", "string", "date", "time"]
NUMERIC_TYPES = ("integer", "real", "number")
#: The column name under which pandas stores an unnamed index in Parquet.
NAMELESS_INDEX = re.compile(r"__index_level_\d+__")
#: A character that cannot occur in a number as programs write it.
_NOT_PLAIN = re.compile(r"[^0-9eE+.-]")


@dataclass(frozen=True)
class Numbers:
    """A piece of a column that holds floats, in their stored precision. NaN is an empty cell."""

    values: Floats

    @classmethod
    def exact(cls, values: np.ndarray, *, are_whole: bool) -> Numbers | None:
        """Wrap `values`, or return None if they are integers that would lose digits as floats."""
        floats = values if values.dtype.kind == "f" else values.astype(np.float64)
        return None if are_whole and (np.abs(floats) >= EXACT_INTEGERS).any() else cls(floats)

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Indices) -> Numbers:
        return Numbers(self.values[rows])

    def coded(self) -> Coded:
        """Return the same cells, dictionary-encoded."""
        distinct, codes = np.unique(self.values, return_inverse=True)
        return Coded(codes, Numbers(distinct).listed(slice(None)))

    def listed(self, rows: slice) -> list[Cell]:
        """Return the cells of `rows` as a list, with "" for NaN."""
        return [value if value == value else "" for value in self.values[rows].tolist()]


@dataclass(frozen=True)
class Coded:
    """A dictionary-encoded piece of a column: row i holds `cells[codes[i]]`."""

    codes: Indices
    #: The dictionary. Every entry occurs in some row, but two entries may be equal.
    cells: Sequence[Cell]

    @classmethod
    def of(cls, cells: Iterable[Cell]) -> Coded:
        """Dictionary-encode `cells`, in order of first appearance."""
        places: dict[Cell, int] = {}
        codes = [places.setdefault(cell, len(places)) for cell in cells]
        return cls(np.array(codes, dtype=np.int32), list(places))

    def __len__(self) -> int:
        return len(self.codes)

    def take(self, rows: Indices) -> Coded:
        """Return the given rows, dropping the dictionary entries that they do not use."""
        kept, codes = np.unique(self.codes[rows], return_inverse=True)
        return Coded(codes, [self.cells[at] for at in kept.tolist()])

    def coded(self) -> Coded:
        return self

    def listed(self, rows: slice) -> list[Cell]:
        """Return the cells of `rows` as a list."""
        return [self.cells[code] for code in self.codes[rows].tolist()]


#: A run of consecutive rows of one column.
Piece = Numbers | Coded


@dataclass(frozen=True)
class Column:
    """The cells of one column, with whatever the file declares about them."""

    pieces: Sequence[Piece]
    #: The type that the file declares. None if the type and missing values must be inferred.
    dtype: DataType | None = None
    #: Whether the file declares the values to be categories.
    is_nominal: bool = False
    #: Why the cells cannot be read, if they cannot. This is raised only if the column is used.
    fault: str | None = None

    @classmethod
    def of(cls, cells: Iterable[Cell]) -> Column:
        return cls([Coded.of(cells)])

    @cached_property
    def _edges(self) -> list[int]:
        """The first row of each piece, followed by the total number of rows."""
        return [0, *accumulate(map(len, self.pieces))]

    def __len__(self) -> int:
        return self._edges[-1]

    def __iter__(self) -> Iterator[Cell]:
        return self.between(0, len(self))

    def __getitem__(self, row: int) -> Cell:
        return next(self.between(row, row + 1))

    def between(self, start: int, stop: int) -> Iterator[Cell]:
        """Yield the cells from `start` to `stop` lazily, for a loop that may end early."""
        step = 8
        while start < stop:
            at = bisect_right(self._edges, start) - 1
            first, end = self._edges[at], min(start + step, stop, self._edges[at + 1])
            yield from self.pieces[at].listed(slice(start - first, end - first))
            start, step = end, min(4 * step, 1 << 16)

    def take(self, rows: Indices) -> Column:
        """Return the given rows, which must be in increasing order."""
        rows_by_piece = np.split(rows, rows.searchsorted(self._edges[1:-1]))
        parts = zip(self.pieces, rows_by_piece, self._edges, strict=False)
        pieces = [piece.take(own - first) for piece, own, first in parts if len(own)]
        return replace(self, pieces=pieces)


@dataclass(frozen=True)
class Origin:
    """The file that a table came from, with what the reader had learned by the end of the chunk."""

    name: str
    #: What a position is called in messages: "line" or "row".
    unit: str = "line"
    #: The spellings of a missing value that the user gave with --missing.
    missing: frozenset[str] = frozenset()
    #: The decimal mark; None until a cell has shown it. Later chunks keep it.
    decimal: str | None = None
    #: Whether blanks separate the cells, so that an empty one leaves no trace.
    is_aligned: bool = False
    #: The columns that hold the names of the rows, such as a data frame's index.
    index: frozenset[str] = frozenset()
    #: The columns that the file declares not to be inputs.
    unused: frozenset[str] = frozenset()
    #: Whether the file gives its rows weights.
    is_weighted: bool = False
    #: Sentences on what the reader skipped or assumed.
    notes: tuple[str, ...] = ()
    #: Whether the rows came from Python, where no flag can be given.
    is_in_memory: bool = False

    def at(self, position: int) -> str:
        """Describe a position in the file for a message, such as "train.csv, line 7"."""
        return f"{self.name}, {self.unit} {position}"

    def is_missing_number(self, cell: Cell) -> bool:
        """Return whether `cell` means a missing value in a numeric column."""
        text = cells.as_text(cell)
        return text in cells.MISSING or text in self.missing or text.lower() in cells.MISSING_NUMBER

    @cached_property
    def missing_numbers(self) -> list[float]:
        """The numeric values among the spellings in `missing`, so that -999 also matches -999.0."""
        numbers = (cells.parse_number(text, self.decimal or ".") for text in self.missing)
        return [number for number in numbers if number is not None]


@dataclass(frozen=True)
class Table:
    """A table, or one chunk of it.

    LIBSVM text has the one column "label", and its features in the CSR matrix `sparse`.
    """

    origin: Origin
    names: Sequence[str]
    columns: Sequence[Column]
    #: Each row's line in the file.
    lines: Indices
    sparse: Data = None
    #: Whether these are only some of the file's rows, drawn from all over it.
    is_sample: bool = False
    #: Each row's weight, in a format that can hold one.
    row_weights: Floats | None = None
    #: The features, if they were given as an array of numbers or a CSR matrix. They have no names.
    matrix: Data = None

    @classmethod
    def joined(cls, parts: Sequence[Table]) -> Table:
        """Concatenate the rows of `parts`, which have the same named columns."""
        merged = [
            replace(own[-1], pieces=[piece for column in own for piece in column.pieces])
            for own in zip(*(part.columns for part in parts), strict=True)
        ]
        lines = np.concatenate([part.lines for part in parts])
        weights = [part.row_weights for part in parts if part.row_weights is not None]
        row_weights = np.concatenate(weights) if weights else None
        return replace(parts[-1], columns=merged, lines=lines, row_weights=row_weights)

    def take(self, rows: Indices) -> Table:
        """Return the given rows, which must be in increasing order."""
        return replace(
            self,
            columns=[column.take(rows) for column in self.columns],
            lines=self.lines[rows],
            sparse=None if self.sparse is None else self.sparse[rows],
            row_weights=None if self.row_weights is None else self.row_weights[rows],
            matrix=None if self.matrix is None else self.matrix[rows],
        )

    def where(self, is_kept: np.ndarray) -> Table:
        """Return the rows that the mask `is_kept` selects."""
        return self if is_kept.all() else self.take(np.flatnonzero(is_kept))

    def in_batches(self, size: int) -> Iterable[Table]:
        """Return the rows in batches of about equal length, and of at most `size`."""
        if len(self) <= size:
            return [self]
        return map(self.take, np.array_split(np.arange(len(self)), -(-len(self) // size)))

    def with_missing(self, spellings: Iterable[str]) -> Table:
        """Return the table with further spellings that count as missing values."""
        if (missing := self.origin.missing.union(spellings)) == self.origin.missing:
            return self
        return replace(self, origin=replace(self.origin, missing=missing))

    def only(self, position: int) -> Table:
        """Return the table of the one column at this position."""
        return Table(self.origin, [self.names[position]], [self.columns[position]], self.lines)

    def with_column(self, name: str, column: Column) -> Table:
        """Return the table with `column` last, in place of any that has this name."""
        kept = np.delete(np.arange(len(self.names)), self.positions(name)).tolist()
        names, columns = [self.names[at] for at in kept], [self.columns[at] for at in kept]
        return replace(self, names=[*names, name], columns=[*columns, column])

    def with_weights(self, weights: Floats) -> Table:
        """Return the table with these sample weights as its own."""
        return replace(self, origin=replace(self.origin, is_weighted=True), row_weights=weights)

    def __len__(self) -> int:
        return len(self.lines)

    @lazy
    def _by_name(self) -> dict[str, list[int]]:
        return _positions_by(self.names)

    @lazy
    def _by_loose_name(self) -> dict[str, list[int]]:
        return _positions_by(map(_loose_name, self.names))

    def positions(self, name: str) -> list[int]:
        """Return the positions of the columns called `name`.

        Case and spacing are ignored, unless some name matches exactly.
        """
        return self._by_name.get(name) or self._by_loose_name.get(_loose_name(name), [])

    def __contains__(self, name: str) -> bool:
        return bool(self.positions(name))

    def position(self, name: str) -> int:
        """Return the position of the column called `name`, or raise unless there is exactly one."""
        matches = self.positions(name)
        if not matches:
            raise ValueError(
                f"{self.origin.name} has no column {quote(name)}, only "
                f"{cells.quote_some(list(self.names), 20)}; if these are not its columns, "
                "give --header-line or --delimiter"
            )
        if len(matches) > 1:
            raise ValueError(
                f"{self.origin.name}: columns {matches[0] + 1} and {matches[1] + 1} are both "
                f"named {quote(name)}; rename one, or give both to --ignore"
            )
        return matches[0]

    def column(self, name: str) -> Column:
        """Return the column called `name`, or raise if it cannot be read."""
        if (column := self.columns[self.position(name)]).fault:
            raise ValueError(column.fault)
        return column

    def decimal_mark(self, name: str) -> str:
        """Return the decimal mark of a column's text. With a declared type it is always a point."""
        return "." if self.column(name).dtype else self.origin.decimal or "."

    def categories(self, name: str, known: Collection[str] = ()) -> tuple[Indices, list[str]]:
        """Return each row's code and the column's distinct texts, in which a missing value is "".

        A text such as NA is missing only if the column has no declared type, and it is not `known`.
        """
        column, missing = self.column(name), self.origin.missing
        missing = missing if column.dtype else missing | cells.MISSING.difference(known)
        places: dict[str, int] = {}
        codes = []
        for piece in column.pieces:
            piece = self._with_named_missing(piece).coded() if isinstance(piece, Numbers) else piece
            texts = ("" if text in missing else text for text in map(cells.as_text, piece.cells))
            own = np.array([places.setdefault(text, len(places)) for text in texts], dtype=np.intp)
            codes.append(own[piece.codes])
        return concatenated(codes), list(places)

    def _with_named_missing(self, piece: Numbers) -> Numbers:
        """Replace the numbers named by --missing with NaN, comparing in the piece's precision."""
        if not self.origin.missing_numbers:
            return piece
        with np.errstate(over="ignore"):
            missing = np.array(self.origin.missing_numbers).astype(piece.values.dtype)
        return Numbers(np.where(np.isin(piece.values, missing), np.nan, piece.values))

    def texts(self, name: str) -> list[str]:
        """Return a column as text, with "" where it is missing."""
        codes, texts = self.categories(name)
        return [texts[code] for code in codes.tolist()]

    def numbers(self, name: str, advice: str = "") -> Floats:
        """Return a column as float64, with NaN where it is missing.

        `advice` is appended to the error for a cell that is not a number.
        """
        values, start = np.empty(len(self)), 0
        for piece in self.column(name).pieces:
            if isinstance(piece, Coded):
                piece = Numbers(self._parse_piece(piece, name, start, advice))
            values[start : (start := start + len(piece))] = self._with_named_missing(piece).values
        if (infinite := np.isinf(values)).any():
            problem = "is not finite; correct it, or name it with --missing"
            raise self.error(int(infinite.argmax()), name, problem)
        return values

    def weights(self, name: str | None) -> Floats | None:
        """Return the sample weights: the column `name`, or else the file's own, or else None."""
        if name is None:
            return self.row_weights if self.origin.is_weighted else None
        if (is_bad := ~((weights := self.numbers(name)) >= 0)).any():
            raise self.error(int(is_bad.argmax()), name, "is no weight; write 0 to leave a row out")
        return weights

    def without_weightless_rows(self, name: str | None) -> Table:
        """Drop the rows of weight 0.

        A missing weight stays, since its row may lack a target too.
        """
        weights = self.weights(None) if name is None else self.numbers(name)
        return self if weights is None else self.where(weights != 0)

    def error(self, row: int, name: str, problem: str) -> ValueError:
        """Return an error that gives the position and the text of one cell, and then `problem`."""
        place = f"{self.origin.at(self.lines[row])}, column {quote(name)}"
        if self.origin.is_in_memory and " --" in problem:
            problem = f"{problem.partition(';')[0]}; correct it, or make it None if it is missing"
        return ValueError(f"{place}: {quote(self.column(name)[row])} {problem}")

    def _parse_piece(self, piece: Coded, name: str, start: int, advice: str) -> Floats:
        """Parse as floats a dictionary-encoded piece that begins at row `start` of the table."""
        if (plain := self._plain_numbers(piece.cells)) is not None:
            return plain[piece.codes]
        if self.column(name).dtype == "boolean":
            truths = [
                cell.lower() == "true" if cell else math.nan for cell in map(str, piece.cells)
            ]
            return np.array(truths, dtype=float)[piece.codes]
        values, problems = np.empty(len(piece.cells)), {}
        for code, cell in enumerate(piece.cells):
            try:
                values[code] = self._number(cell.strip() if isinstance(cell, str) else cell, advice)
            except ValueError as error:
                problems[code] = str(error)
        if problems:
            row = int(np.isin(piece.codes, list(problems)).argmax())
            raise self.error(start + row, name, problems[piece.codes[row]])
        return values[piece.codes]

    def _plain_numbers(self, distinct: Sequence[Cell]) -> Floats | None:
        """Convert cells quickly if all are missing or plain numbers, and otherwise return None."""
        missing = cells.MISSING | self.origin.missing
        known = [math.nan if cell in missing else cell for cell in distinct]
        text = "".join([cell for cell in known if isinstance(cell, str)])
        if _NOT_PLAIN.search(text) or ("." in text and self.origin.decimal != "."):
            return None
        try:
            return np.array(known, dtype=float)
        except ValueError:
            return None

    def _number(self, cell: Cell, advice: str) -> float:
        """Parse one cell with the file's decimal mark, or raise a ValueError with advice."""
        if self.origin.is_missing_number(cell):
            return math.nan
        mark = self.origin.decimal or "."
        value = cells.parse_number(cell, mark)
        if value is not None and self.origin.decimal:
            return value
        other = cells.parse_number(cell, "," if mark == "." else ".")
        if value is None and other is None:
            raise ValueError(
                f"is not a number; if it means missing, name it with --missing{advice}"
            )
        if value is None:
            raise ValueError(
                f"is not a number with {mark!r} as the decimal mark; use one mark throughout "
                f"the file, or name it with --decimal{advice}"
            )
        if other is not None and other != value:
            raise ValueError(
                f"is {value:g} with --decimal . and {other:g} with --decimal , so say which"
            )
        return value


def _positions_by(names: Iterable[str]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        positions.setdefault(name, []).append(position)
    return positions


def _loose_name(name: str) -> str:
    """Return a column name without case, spacing or the # that NumPy puts before the first name."""
    return cells.fold(name).removeprefix("#").lstrip()
