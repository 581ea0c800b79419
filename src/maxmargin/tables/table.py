"""Rows read from a file, before anything has been decided about the columns' types."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import numpy as np

from maxmargin._types import Data, Floats
from maxmargin.tables import cells
from maxmargin.tables.cells import Cell, quote

#: A position in the file, and the cells there.
Row: TypeAlias = tuple[int, Sequence[Cell]]

_NOT_PLAIN = re.compile(r"[^0-9eE+.-]")


@dataclass
class Origin:
    """What all chunks of one file share, so that they are read alike."""

    name: str
    #: What a position is called in messages: "line" or "row".
    unit: str = "line"
    missing: frozenset[str] = cells.MISSING
    #: The decimal mark; None until a cell has shown it. Once set it never changes.
    decimal: str | None = None
    #: Whether "1.234" needs evidence to be read as a fraction, as in files with semicolons.
    doubts_point: bool = False
    #: Sentences on what the reader skipped or assumed.
    notes: list[str] = field(default_factory=list)

    def at(self, position: int) -> str:
        return f"{self.name}, {self.unit} {position}"


@dataclass(frozen=True)
class Table:
    """A table, or one chunk of it.

    LIBSVM text has the one column "label", and its features in the CSR matrix `sparse`.
    """

    origin: Origin
    names: Sequence[str]
    columns: Sequence[Sequence[Cell]]
    #: Each row's line in the file.
    lines: Sequence[int]
    sparse: Data = None
    #: Whether these are only some of the file's rows, drawn from all over it.
    is_sample: bool = False

    def __len__(self) -> int:
        return len(self.lines)

    @cached_property
    def _positions(self) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
        exact: dict[str, list[int]] = {}
        folded: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            exact.setdefault(name, []).append(position)
            folded.setdefault(cells.fold(name), []).append(position)
        return exact, folded

    def _matches(self, name: str) -> list[int]:
        exact, folded = self._positions
        return exact.get(name) or folded.get(cells.fold(name), [])

    def __contains__(self, name: str) -> bool:
        return bool(self._matches(name))

    def position(self, name: str) -> int:
        """Where the column `name` is, ignoring case and spacing unless a name matches exactly."""
        matches = self._matches(name)
        if not matches:
            raise ValueError(
                f"{self.origin.name} has no column {quote(name)}, only "
                f"{cells.quote_some(list(self.names), 20)}; if these are not its columns, "
                "give --header-line or --delimiter"
            )
        if len(matches) > 1:
            raise ValueError(
                f"{self.origin.name}: columns {matches[0] + 1} and {matches[1] + 1} are both "
                f"named {quote(name)}; rename one"
            )
        return matches[0]

    def column(self, name: str) -> Sequence[Cell]:
        return self.columns[self.position(name)]

    def texts(self, name: str) -> list[str]:
        """A column as text, with "" where it is missing."""
        texts = map(cells.as_text, self.column(name))
        return ["" if text in self.origin.missing else text for text in texts]

    def numbers(self, name: str, cure: str = "") -> Floats:
        """A column as float64, with NaN where it is missing. `cure` extends the error's advice."""
        column = self.column(name)
        values = self._plain_numbers(column)
        if values is None:
            meanings = {}
            for cell in dict.fromkeys(column):
                try:
                    meanings[cell] = self._number(cell, cure)
                except ValueError as error:
                    raise self.error(column.index(cell), name, str(error)) from None
            values = np.array([meanings[cell] for cell in column], dtype=float)
        for spelling in self.origin.missing - cells.MISSING:
            if (code := cells.parse_number(spelling, self.origin.decimal or ".")) is not None:
                values[values == code] = math.nan  # --missing -999 also means -999.0.
        if (infinite := np.isinf(values)).any():
            problem = "is not finite; correct it, or name it with --missing"
            raise self.error(int(infinite.argmax()), name, problem)
        return values

    def error(self, row: int, name: str, problem: str) -> ValueError:
        """An error that points at one cell."""
        place = f"{self.origin.at(self.lines[row])}, column {quote(name)}"
        return ValueError(f"{place}: {quote(self.column(name)[row])} {problem}")

    def is_missing_number(self, cell: Cell) -> bool:
        text = cells.as_text(cell)
        return text in self.origin.missing or text.lower() in cells.MISSING_NUMBER

    def _plain_numbers(self, column: Sequence[Cell]) -> Floats | None:
        """The fast path, for a column of nothing but numbers as programs write them."""
        if not self.origin.missing.isdisjoint(column):
            return None
        text = "".join([cell for cell in column if isinstance(cell, str)])
        if _NOT_PLAIN.search(text) or ("." in text and self.origin.decimal != "."):
            return None
        try:
            return np.array(column, dtype=float)
        except ValueError:
            return None

    def _number(self, cell: Cell, cure: str) -> float:
        if self.is_missing_number(cell):
            return math.nan
        mark = self.origin.decimal or "."
        value = cells.parse_number(cell, mark)
        if value is not None and self.origin.decimal:
            return value
        other = cells.parse_number(cell, "," if mark == "." else ".")
        if value is None and other is None:
            raise ValueError(f"is not a number; if it marks a gap, name it with --missing{cure}")
        if value is None:
            raise ValueError(
                f"is not a number with {mark!r} as the decimal mark; use one mark throughout "
                f"the file, or name it with --decimal{cure}"
            )
        if other is not None and other != value:
            if self.origin.doubts_point or "," in str(cell):
                raise ValueError(
                    f"is {value:g} with --decimal . and {other:g} with --decimal , so say which"
                )
            self.origin.decimal = "."
        return value

    def settle_decimal_mark(self) -> None:
        """Take the file's decimal mark, if still open, from cells that only one mark can read."""
        if self.origin.decimal:
            return
        votes = [self._decimal_mark_of(column) for column in self.columns]
        if any(votes):
            self.origin.decimal = max(".,", key=votes.count)
            if self.origin.decimal == ",":
                self.origin.notes.append("Read commas in numbers as decimal marks.")

    def _decimal_mark_of(self, column: Sequence[Cell]) -> str | None:
        texts = [cell for cell in dict.fromkeys(column) if isinstance(cell, str)]
        for text in texts:
            if "." in text or "," in text:
                marks = [mark for mark in ".," if cells.parse_number(text, mark) is not None]
                if len(marks) == 1:
                    sample = [cell for cell in texts[:100] if not self.is_missing_number(cell)]
                    is_numeric = 2 * sum(map(cells.looks_numeric, sample)) > len(sample)
                    return marks[0] if is_numeric else None
        return None
