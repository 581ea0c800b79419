"""Rows of totals, which would pass for data and dwarf all the rest."""

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from maxmargin.tables.cells import Cell, parse_number
from maxmargin.tables.table import Origin, Row

_WORD = r"(grand |sub-?)?totals?|sum|(zwischen|gesamt)?summe|gesamt"
_TOTAL = re.compile(rf"({_WORD}|average):?", re.IGNORECASE)
_MENTION = re.compile(rf"\b({_WORD})\b", re.IGNORECASE)
#: The first subtotal is enough to refuse a table, and each row tried may match by chance.
_LABELLED_TRIES, _UNLABELLED_TRIES = 3, 100
#: The fewest numbers whose sum is telling. One column alone needs twice as many.
_LABELLED_TERMS, _UNLABELLED_TERMS = 2, 5
#: A spreadsheet adds the exact values, and exports them rounded.
_ROUNDING = 1e-3


def without_footer(rows: Iterable[Row], origin: Origin, count: int | None) -> Iterator[Row]:
    """Drop the last `count` rows. With None, refuse a last row that is called a total."""
    held: deque[Row] = deque()
    is_category = False
    for row in rows:
        held.append(row)
        if len(held) > (1 if count is None else count):
            is_category = is_category or bool(_TOTAL.fullmatch(_label(held[0][1])))
            yield held.popleft()
    if count is None and held:
        if _TOTAL.fullmatch(_label(held[0][1])) and not is_category:
            raise _last_row_error(origin, held[0][0], count)
        yield held[0]


def refuse_sums(rows: Sequence[Row], origin: Origin, footer: int | None, *, is_whole: bool) -> None:
    """Refuse a row that adds up the rows above it. `rows` are the table's start, or all of it."""
    if footer == 0:
        return
    last = len(rows) - 1 if is_whole else None
    labelled = (at for at, (_, row) in enumerate(rows) if _MENTION.search(_label(row)))
    unlabelled = (at for at, (_, row) in enumerate(rows) if row[0] == "")
    tries, start = [], 0
    for at in islice(labelled, _LABELLED_TRIES):
        tries.append((at, start, _LABELLED_TERMS))
        start = at + 1
    tries += [(at, 0, _UNLABELLED_TERMS) for at in islice(unlabelled, _UNLABELLED_TRIES)]
    tries += [] if last is None else [(last, 0, _UNLABELLED_TERMS)]
    for at, start, least in sorted(tries):
        if _adds_up(rows, start, at, least, origin.decimal or "."):
            if at == last:
                raise _last_row_error(origin, rows[at][0], footer)
            raise ValueError(
                f"{origin.at(rows[at][0])}: holds the sums of the rows above it; delete the "
                "table's rows of totals, or give --footer-rows 0 to keep every row"
            )


def _label(row: Sequence[Cell]) -> str:
    return str(next(cell for cell in row if cell != ""))


def _adds_up(rows: Sequence[Row], start: int, stop: int, least: int, mark: str) -> bool:
    """Whether half of the numbers in row `stop` are sums of `least` or more from `start` on."""

    def count_terms(column: int, value: float) -> int:
        """How many numbers add up to `value`, or 0 if they do not."""
        total, n_terms = 0.0, 0
        for at in range(start, stop):
            if term := parse_number(rows[at][1][column], mark):
                total, n_terms = total + term, n_terms + 1
                if abs(total) > 2 * abs(value):
                    return 0  # An ordinary row is cleared after a few terms.
        return n_terms if math.isclose(total, value, rel_tol=_ROUNDING) else 0

    numbers = enumerate(parse_number(cell, mark) for cell in rows[stop][1])
    counts = [count_terms(column, value) for column, value in numbers if value]
    sums = [count for count in counts if count >= least]
    return 2 * len(sums) >= len(counts) and sum(sums) >= 2 * least


def _last_row_error(origin: Origin, line: int, footer: int | None) -> ValueError:
    return ValueError(
        f"{origin.at(line)}: the last row looks like totals; give --footer-rows "
        f"{(footer or 0) + 1} to skip it, or --footer-rows 0 to keep every row"
    )
