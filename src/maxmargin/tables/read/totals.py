"""Rows of totals, which would pass for data and dwarf all the rest."""

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from maxmargin._types import Indices
from maxmargin.tables.cells import Cell, parse_number
from maxmargin.tables.column import Coded, Column
from maxmargin.tables.read.rows import Block, Item, Row
from maxmargin.tables.table import Origin, Table

_WORD = r"(grand |sub-?)?totals?|sum|(zwischen|gesamt)?summe|gesamt"
_TOTAL = re.compile(rf"({_WORD}|average):?", re.IGNORECASE)
_MENTION = re.compile(rf"\b({_WORD})\b", re.IGNORECASE)
#: The first subtotal is enough to refuse a table, and each row tried may match by chance.
_LABELLED_TRIES, _UNLABELLED_TRIES = 3, 100
#: The fewest numbers whose sum is telling. One column alone needs twice as many.
_LABELLED_TERMS, _UNLABELLED_TERMS = 2, 5
#: A spreadsheet adds the exact values, and exports them rounded.
_ROUNDING = 1e-3


def without_footer(items: Iterable[Item], origin: Origin, count: int | None) -> Iterator[Item]:
    """Drop the last `count` rows. With None, refuse a last row that is called a total.

    That many ordinary rows must follow each block.
    """
    held: deque[Row] = deque()
    is_category = False
    for item in items:
        if is_block := isinstance(item, Block):
            words = map(str, getattr(item.pieces[0], "cells", ()))
            is_category = is_category or any(map(_TOTAL.fullmatch, words))
        else:
            held.append(item)
        while len(held) > (0 if is_block else 1 if count is None else count):
            is_category = is_category or bool(_TOTAL.fullmatch(_label(held[0][1])))
            yield held.popleft()
        if is_block:
            yield item
    if count is None and held:
        if _TOTAL.fullmatch(_label(held[0][1])) and not is_category:
            raise _last_row_error(origin, held[0][0], count)
        yield held[0]


def refuse_sums(table: Table, footer: int | None, *, is_whole: bool) -> None:
    """Refuse a row that adds up the rows above it. `table` is the file's start, or all of it."""
    if footer == 0:
        return
    origin, last = table.origin, len(table) - 1 if is_whole else None
    labelled, unlabelled = _suspects(table)
    tries, start = [], 0
    for at in labelled[:_LABELLED_TRIES].tolist():
        tries.append((at, start, _LABELLED_TERMS))
        start = at + 1
    tries += [(at, 0, _UNLABELLED_TERMS) for at in unlabelled[:_UNLABELLED_TRIES].tolist()]
    tries += [] if last is None else [(last, 0, _UNLABELLED_TERMS)]
    for at, start, least in sorted(tries):
        if _adds_up(table, start, at, least):
            if at == last:
                raise _last_row_error(origin, table.lines[at], footer)
            raise ValueError(
                f"{origin.at(table.lines[at])}: holds the sums of the rows above it; delete the "
                "table's rows of totals, or give --footer-rows 0 to keep every row"
            )


def _suspects(table: Table) -> tuple[Indices, Indices]:
    """The rows whose first filled cell mentions a total, and those whose first cell is empty."""
    is_empty, mentions = _look_at(table.columns[0])
    labelled, pending = [np.flatnonzero(mentions)], np.flatnonzero(is_empty)
    unlabelled = pending
    for column in table.columns[1:]:
        if len(pending):
            is_empty, mentions = _look_at(column.take(pending))
            labelled.append(pending[mentions])
            pending = pending[is_empty]
    return np.sort(np.concatenate(labelled)), unlabelled


def _look_at(column: Column) -> np.ndarray:
    """Two rows of flags: which cells are empty, and which mention a total."""
    found = []
    for piece in column.pieces:
        if isinstance(piece, Coded):
            flags = [(cell == "", bool(_MENTION.search(str(cell)))) for cell in piece.cells]
            found.append(np.array(flags)[piece.codes].T)
        else:
            found.append(np.array([np.isnan(piece.values), np.zeros(len(piece), bool)]))
    return np.hstack(found)


def _label(row: Sequence[Cell]) -> str:
    return str(next(cell for cell in row if cell != ""))


def _adds_up(table: Table, start: int, stop: int, least: int) -> bool:
    """Whether half of the numbers in row `stop` are sums of `least` or more from `start` on."""
    mark = table.origin.decimal or "."

    def count_terms(column: Column, value: float) -> int:
        """How many numbers add up to `value`, or 0 if they do not."""
        total, n_terms = 0.0, 0
        for cell in column.between(start, stop):
            if term := parse_number(cell, mark):
                total, n_terms = total + term, n_terms + 1
                if abs(total) > 2 * abs(value):
                    return 0  # An ordinary row is cleared after a few terms.
        return n_terms if math.isclose(total, value, rel_tol=_ROUNDING) else 0

    numbers = ((column, parse_number(column[stop], mark)) for column in table.columns)
    counts = [count_terms(column, value) for column, value in numbers if value]
    sums = [count for count in counts if count >= least]
    return 2 * len(sums) >= len(counts) and sum(sums) >= 2 * least


def _last_row_error(origin: Origin, line: int, footer: int | None) -> ValueError:
    return ValueError(
        f"{origin.at(line)}: the last row looks like totals; give --footer-rows "
        f"{(footer or 0) + 1} to skip it, or --footer-rows 0 to keep every row"
    )
