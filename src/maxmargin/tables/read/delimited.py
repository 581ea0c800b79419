"""The reader of CSV and its relatives.

The csv module defines how text splits into cells. `ColumnParser` is a fast path that hands Arrow
the blocks of lines on which it is sure to agree.
"""

import csv
import re
import statistics
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from maxmargin._idioms import lazy
from maxmargin.tables import limits
from maxmargin.tables.cells import EXACT_INTEGERS, MISSING, fold, looks_numeric
from maxmargin.tables.read.chunks import LEAST_ROWS, Item, RowBlock
from maxmargin.tables.read.grid import Grid
from maxmargin.tables.read.streams import lines_of
from maxmargin.tables.table import Coded, Numbers, Origin, Piece

#: A first line such as `sep=;`, which tells Excel the delimiter.
_EXCEL_HINT = re.compile(r'"?sep=([^"\n])"?\s*', re.IGNORECASE)
_SPACE_AFTER_QUOTE = re.compile(r'" +')
#: One cell of tab-separated text, either properly quoted or not quoted.
_TAB_CELL = r' *+(?:"(?:[^"\n]|"")*+" *+|(?!")[^\t\n]*+)'
#: Lines in which each cell that opens with a quotation mark ends with one.
_WELL_QUOTED_TABS = re.compile(rf"{_TAB_CELL}(?:[\t\n]{_TAB_CELL})*+")
#: The delimiter that stands for any run of blanks and tabs.
BLANKS = " "
#: The candidates, in order of preference. Commas are last, since they also occur within the numbers
#: and words of the other kinds of file.
_DELIMITERS = "\t;|,"
#: A longer line is too costly to split by every candidate, and counting shows its delimiter.
_LONG_LINE = 1 << 20
#: A quoted string, or a tab outside one.
_QUOTED_OR_TAB = re.compile(r'("[^"\n]*+")|\t')
#: The start of a line of quoted cells that are separated by blanks.
_QUOTED_BLANK_QUOTED = re.compile(r' *+"[^"]*+" ++"')
#: A file has to be about this long to repay importing Arrow.
_LEAST_CHARACTERS = 1 << 19
#: If over half of a column's first this many cells are distinct, it holds measurements, not labels.
_PROBE_CELLS = 200
#: In text separated by blanks, the runs of white space to replace by one blank.
_BLANK_RUNS = re.compile(r"[ \t]{2,}|\t")
#: In such text, the blanks at the ends of lines.
_LINE_END_BLANKS = re.compile(r" ?\n ?")


class DelimitedText:
    """An iterable over the rows of delimited text, as (first line number, cells), or blocks."""

    def __init__(
        self,
        head: list[str],
        start: list[str],
        blocks: Iterator[str],
        origin: Origin,
        delimiter: str | None,
    ) -> None:
        """Set up to read the lines `start` and then `blocks`.

        Unless `delimiter` is given, it is inferred from `head`, the first lines of `start`.
        """
        self._lines, self._blocks, self._origin = deque(start), blocks, origin
        if head and (hint := _EXCEL_HINT.fullmatch(head[0])):
            delimiter, head, self._lines[0] = delimiter or hint[1], head[1:], "\n"
        self.delimiter = delimiter or _find_delimiter(head)
        #: Whether an extra first cell in each row is likely to be a row name, as R writes them.
        self.may_name_rows = self.delimiter == "\t" or all(line[0] == '"' for line in head)
        #: An optional fast parser of (block of text, first line number). None from it declines.
        self.shortcut: Callable[[str, int], tuple[list[Item], int] | None] | None = None
        self._tabs = statistics.mode([line.count("\t") for line in head if "\t" in line] or [0])
        self._record: list[str] = []
        self._number = 1

    def __iter__(self) -> Iterator[Item]:
        dialect = csv.reader((), delimiter=self.delimiter, skipinitialspace=True).dialect
        reader = csv.reader(self._recorded_lines(), dialect)
        had_shortcut = False
        try:
            while self._lines or (block := next(self._blocks, "")):
                if self.shortcut and self._lines and not had_shortcut:
                    # Seeking the header may have split a long block into lines.
                    block = "".join(self._lines)
                    self._lines.clear()
                had_shortcut = self.shortcut is not None
                if not self._lines:
                    if self.shortcut and (found := self.shortcut(block, self._number)):
                        yield from found[0]
                        self._number += found[1]
                    else:
                        self._lines.extend(lines_of(block))
                    continue
                if self.delimiter == "\t" and self._has_literal_quotes():
                    row, self._record = self._lines.popleft().split("\t"), [""]
                elif self.delimiter == BLANKS and self._lines[0].isspace():
                    # pandas writes a row of missing values as its delimiters alone.
                    row, self._record = self._lines.popleft().split(" "), [""]
                else:
                    row = next(reader)
                if len(self._record) > 1:
                    # Strict parsing tells a cell with line breaks from a stray quote that ate rows.
                    tidy = (_SPACE_AFTER_QUOTE.sub('"', line) for line in self._record)
                    list(csv.reader(tidy, dialect, strict=True))
                yield self._number, [cell.strip() for cell in row]
                self._number += len(self._record)
                self._record.clear()
        except csv.Error as error:
            raise ValueError(
                f"{self._origin.at(self._number)}: a quotation mark is not closed or a cell is too "
                f"long ({error})"
            ) from None

    def _buffer_lines(self, count: int) -> bool:
        """Buffer `count` lines, and return whether the file had that many left."""
        while len(self._lines) < count and (block := next(self._blocks, None)) is not None:
            self._lines.extend(lines_of(block))
        return len(self._lines) >= count

    def _recorded_lines(self) -> Iterator[str]:
        """Yield lines to the csv reader, and keep those of the current row in `_record`."""
        while self._lines or self._buffer_lines(1):
            line = self._lines.popleft()
            line = _with_blanks(line) if self.delimiter == BLANKS else line
            if len(line) > limits.MAX_COLUMNS:
                limits.check_width(self._origin.at(self._number), line.count(self.delimiter) + 1)
            self._record.append(line)
            yield line
        self._record.append("")  # A quote that is open on the last line then spans two.

    def _has_literal_quotes(self) -> bool:
        """Return whether the quotes in the next tab-separated line are ordinary characters.

        Most such text is not quoted. So an open quote continues on the following line only if that
        line does not have the usual number of tabs.
        """
        line = self._lines[0]
        if '"' not in line or line.count("\t") != self._tabs or _WELL_QUOTED_TABS.fullmatch(line):
            return False
        for at in range(1, limits.MAX_COLUMNS):
            if not self._buffer_lines(at + 1) or self._lines[at].strip():
                break
        is_open = bool(_WELL_QUOTED_TABS.fullmatch(line.rstrip("\n") + '"'))
        return not (
            is_open and self._buffer_lines(at + 1) and self._lines[at].count("\t") != self._tabs
        )


def _with_blanks(line: str) -> str:
    """Prepare a line of `BLANKS`-delimited text for the csv module: trim it, and replace tabs."""
    if "\t" in line:
        line = _QUOTED_OR_TAB.sub(lambda found: found[1] or " ", line)
    return line.strip(" \n") + "\n" * line.endswith("\n")


def _find_delimiter(lines: list[str]) -> str:
    """Return the delimiter that splits the most lines into the same number of cells."""
    lines = [line for line in lines if line.strip()]
    if any(len(line) > _LONG_LINE for line in lines):
        header = next(line for line in lines if len(line) > 1000)
        return next((mark for mark in _DELIMITERS if header.count(mark) > 100), BLANKS)
    lines = [line for line in lines if not line.startswith("# ")] or lines
    scores = {delimiter: _regularity(lines, delimiter) for delimiter in _DELIMITERS}
    scores["\t"] = max(scores["\t"], _regularity(lines, "\t", csv.QUOTE_NONE))
    best = max(scores, key=scores.__getitem__)
    if 2 * scores[best] > 1 and best != "\t":
        return best
    # Words have spaces too, so blanks only separate the columns of a table with numbers in it.
    last = lines[-1] if lines else ""
    if any(map(looks_numeric, last.split()[:100])) or _QUOTED_BLANK_QUOTED.match(last):
        by_blanks = _regularity(list(map(_with_blanks, lines)), BLANKS)
        is_mixed = by_blanks == scores[best] and any(map(_is_several, lines[-1].split("\t")))
        if by_blanks > 0.5 and (by_blanks > scores[best] or is_mixed):
            return BLANKS
    return best if scores[best] else ","


def _is_several(cell: str) -> bool:
    """Return whether the text between two tabs holds several values, separated by blanks."""
    words = cell.split()
    if len(words) < 2 or looks_numeric(cell.strip()) or cell.lstrip().startswith('"'):
        return False
    return all(map(looks_numeric, words)) or (
        "  " in cell.strip() and any(map(looks_numeric, words))
    )


def _regularity(lines: list[str], delimiter: str, quoting: Any = csv.QUOTE_MINIMAL) -> float:
    """Return the fraction of rows that have the most common number of cells, other than one."""
    widths: Counter[int] = Counter()
    with suppress(csv.Error):
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, quoting=quoting):
            widths[len(row)] += 1
    alike = max((count for width, count in widths.items() if width > 1), default=0)
    return alike / max(widths.total(), 1)


def _has_extra_blanks(text: str) -> bool:
    """Return whether `text` has tabs, runs of blanks, or blanks at the ends of its lines."""
    return any(run in text for run in ("  ", "\t", " \n", "\n "))


class ColumnParser:
    """Parses blocks of text straight into columns, and declines any that need the general path."""

    def __init__(
        self,
        grid: Grid,
        delimiter: str,
        origin: Callable[[], Origin],
        spelled: Collection[str],
        tail: int,
    ) -> None:
        """Set up for the table that `grid` describes. The `spelled` columns keep their text.

        The last `tail` rows of each block are returned as single rows, since they may be a footer.
        """
        self._grid, self._delimiter, self._origin, self._tail = grid, delimiter, origin, tail
        self._width, self._spelled = len(grid.sample[-1][1]), set(map(fold, spelled))
        self._least_characters = _LEAST_CHARACTERS

    @lazy
    def _may_be_numbers(self) -> list[bool]:
        return [
            fold(name) not in self._spelled
            and any(looks_numeric(row[at]) for _, row in self._grid.sample if at < len(row))
            for at, name in enumerate(self._grid.names)
        ]

    def __call__(self, text: str, first: int) -> tuple[list[Item], int] | None:
        """Parse `text`, which starts at line `first`, into (items, number of lines), or None."""
        if len(text) < max(self._least_characters, LEAST_ROWS * text.find("\n")):
            return None
        self._least_characters = 0  # Arrow is imported from here on
        if (columns := self._split(text)) is None:
            return None
        count, width = len(columns[0]), len(self._grid.names)
        if (end := count - self._tail) < 1 or not self._is_regular(columns):
            return None
        pieces = (self._piece(columns[at][:end], at) for at in range(width))
        last = zip(*(column[end:].to_pylist() for column in columns), strict=True)
        rows = [
            (line, [cell.strip() for cell in row]) for line, row in enumerate(last, first + end)
        ]
        return [RowBlock(first, pieces), *rows], count

    def _split(self, text: str) -> list[Any] | None:
        """Split `text` into Arrow columns of strings, or return None.

        It succeeds only if each line is one row and Arrow is sure to agree with the csv module.
        """
        import pyarrow as pa
        import pyarrow.csv

        if '"' in text and not self._has_plain_quotes(text):
            return None
        if self._delimiter == BLANKS and _has_extra_blanks(text):
            text = _LINE_END_BLANKS.sub("\n", _BLANK_RUNS.sub(" ", text)).strip(" ")
        names, data = list(map(str, range(self._width))), text.encode()
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=names
                ),
                pyarrow.csv.ParseOptions(delimiter=self._delimiter),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(names, pa.string())
                ),
            )
        except ValueError:
            return None
        lines = np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")) + (text[-1] != "\n")
        return (
            [column.combine_chunks() for column in table.columns] if len(table) == lines else None
        )

    def _has_plain_quotes(self, text: str) -> bool:
        """Return whether all quotes are closed, and Arrow reads them as the csv module does."""
        if self._delimiter == BLANKS:
            is_plain = not _has_extra_blanks(text)
        else:
            is_plain = not re.search(rf'(?:{re.escape(self._delimiter)}|^|\n) ++"', text)
        is_closed = _WELL_QUOTED_TABS.fullmatch(text) if self._delimiter == "\t" else True
        last = text[text.rfind("\n", 0, -1) + 1 :]
        is_ended = "\n" not in next(csv.reader([last], delimiter=self._delimiter), [""])[-1]
        return bool(is_plain and is_closed and is_ended and last.endswith("\n"))

    def _is_regular(self, columns: list[Any]) -> bool:
        """Return whether the block needs none of the general path's special cases.

        No row may be empty or repeat the header, and no cell may be too long or lack a column name.
        """
        import pyarrow.compute as pc

        def holds(column: Any, text: str) -> Any:
            return pc.equal(pc.utf8_trim_whitespace(column), text).to_numpy(zero_copy_only=False)

        def has_row(cells: Any) -> bool:
            matches = np.ones(len(columns[0]), bool)
            for column, cell in zip(columns, cells, strict=False):
                matches = matches & holds(column, cell) if matches.any() else matches
            return bool(matches.any())

        width, header = len(self._grid.names), self._grid.header
        longest = max(pc.max(pc.binary_length(column)).as_py() for column in columns)
        if len(columns) < width or longest > csv.field_size_limit():
            return False
        is_padding_empty = all(holds(column, "").all() for column in columns[width:])
        return is_padding_empty and not has_row([""] * width) and not (header and has_row(header))

    def _piece(self, column: Any, at: int) -> Piece:
        """Convert an Arrow column of measurements to floats, and dictionary-encode any other."""
        is_varied = 2 * len(column[:_PROBE_CELLS].unique()) > min(len(column), _PROBE_CELLS)
        if self._may_be_numbers[at] and is_varied:
            with suppress(ValueError):
                return Numbers(self._numbers(column))
        coded = column.dictionary_encode()
        cells = [cell.strip() for cell in coded.dictionary.to_pylist()]
        return Coded(coded.indices.to_numpy(), cells)

    def _numbers(self, column: Any) -> np.ndarray:
        """Convert an Arrow column of plain numbers to float64, or raise ValueError.

        It also raises if the spelling may matter, as when a code would lose a digit or a leading
        zero.
        """
        import pyarrow as pa
        import pyarrow.compute as pc

        def has(mark: str) -> bool:
            stored = column.buffers()[2]
            return stored is not None and mark.encode() in stored.to_pybytes()

        def is_finite(values: Any) -> bool:
            return bool(pc.all(pc.is_finite(values), min_count=0).as_py())

        origin = self._origin()
        has_fractions = has(origin.decimal or ".")
        if has(".") and origin.decimal != ".":
            raise ValueError("a point may separate thousands")
        column = pc.replace_substring(column, ",", ".") if origin.decimal == "," else column
        try:
            values = column.cast(pa.float64())
        except ValueError:
            values = None
        if values is None or not is_finite(values):
            column = pc.ascii_trim_whitespace(column)
            is_missing = pc.is_in(column, pa.array(sorted(MISSING | origin.missing)))
            values = (column := pc.if_else(is_missing, None, column)).cast(pa.float64())
            if not is_finite(values):
                raise ValueError("Arrow takes more spellings for NaN and infinity than we do")
        numbers: np.ndarray = values.to_numpy(zero_copy_only=False)
        if not has_fractions:
            is_spelled_so = column.cast(pa.int64()).cast(pa.string()).equals(column)
            if not is_spelled_so or (np.abs(numbers) >= EXACT_INTEGERS).any():
                raise ValueError("the spelling may matter")
        return numbers
