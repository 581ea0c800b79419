"""Splitting CSV and its relatives into rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

from maxmargin.tables import limits
from maxmargin.tables.cells import looks_numeric
from maxmargin.tables.table import Origin

# In order of preference: commas also turn up inside the numbers and words of the other kinds.
_DELIMITERS = "\t;|,"
#: A longer line is too costly to split in every way, and in it nothing rivals the delimiter.
_LONG_LINE = 1 << 20
_EXCEL_HINT = re.compile(r'"?sep=([^"\n])"?\s*', re.IGNORECASE)
_SPACE_AFTER_QUOTE = re.compile(r'" +')


def delimited_rows(
    head: list[str], rest: Iterable[str], origin: Origin, delimiter: str | None
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line number and cells. The lines in `head` show the delimiter."""
    if head and (hint := _EXCEL_HINT.fullmatch(head[0])):
        delimiter, head = delimiter or hint[1], ["\n", *head[1:]]
    delimiter = delimiter or _find_delimiter(head)
    origin.doubts_point = delimiter == ";"
    record: list[str] = []

    def recorded_lines() -> Iterator[str]:
        for line in chain(head, rest):
            if len(line) > limits.MAX_COLUMNS:
                limits.check_width(origin.at(number), line.count(delimiter) + 1)
            record.append(line.strip(" ") if delimiter == " " else line)
            yield record[-1]
        record.append("")  # A quote that is open on the last line then spans two.

    number = 1
    try:
        for row in csv.reader(recorded_lines(), delimiter=delimiter, skipinitialspace=True):
            if len(record) > 1:
                # Strict parsing tells a cell with line breaks from a stray quote that ate rows.
                tidy = (_SPACE_AFTER_QUOTE.sub('"', line) for line in record)
                list(csv.reader(tidy, delimiter=delimiter, skipinitialspace=True, strict=True))
            yield number, [cell.strip() for cell in row]
            number += len(record)
            record.clear()
    except csv.Error as error:
        raise ValueError(
            f"{origin.at(number)}: a quotation mark is not closed or a cell is too long ({error})"
        ) from None


def _find_delimiter(lines: list[str]) -> str:
    """The delimiter that splits the most lines into the same number of cells."""
    lines = [line for line in lines if line.strip()]
    if any(len(line) > _LONG_LINE for line in lines):
        header = next(line for line in lines if len(line) > 1000)
        return next((mark for mark in _DELIMITERS if header.count(mark) > 100), " ")
    scores = {delimiter: _regularity(lines, delimiter) for delimiter in _DELIMITERS}
    best = max(scores, key=scores.__getitem__)
    if 2 * scores[best] > 1:
        return best
    # Words have spaces too, so spaces only separate the columns of a table with numbers in it.
    if lines and any(map(looks_numeric, lines[-1].split()[:100])):
        stripped = [line.strip() for line in lines]
        if _regularity(stripped, " ") > max(scores[best], 0.5):
            return " "
    return best if scores[best] else ","


def _regularity(lines: list[str], delimiter: str) -> float:
    widths: Counter[int] = Counter()
    with suppress(csv.Error):
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
            widths[len(row)] += 1
    alike = max((count for width, count in widths.items() if width > 1), default=0)
    return alike / max(widths.total(), 1)
