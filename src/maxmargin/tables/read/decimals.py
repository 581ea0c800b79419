"""Which decimal mark a file has."""

from collections.abc import Iterator

from maxmargin.tables import cells
from maxmargin.tables.column import Coded, Column
from maxmargin.tables.table import Origin, Table


def shown_mark(table: Table) -> str | None:
    """From cells that only one mark can read, by a vote of the columns."""
    votes = [_mark_of(column, table.origin) for column in table.columns]
    return max(".,", key=votes.count) if any(votes) else None


def has_points(table: Table) -> bool:
    """Whether it has numbers such as 1.234, which either mark can read."""
    return any(
        "." in text and "," not in text and cells.parse_number(text, ".") is not None
        for column in table.columns
        for text in _texts(column)
    )


def _texts(column: Column) -> Iterator[str]:
    for piece in column.pieces:
        if isinstance(piece, Coded):
            yield from (cell for cell in piece.cells if isinstance(cell, str))


def _mark_of(column: Column, origin: Origin) -> str | None:
    texts = list(_texts(column))
    for text in texts:
        if "." in text or "," in text:
            marks = [mark for mark in ".," if cells.parse_number(text, mark) is not None]
            if len(marks) == 1:
                sample = [cell for cell in texts[:100] if not origin.is_missing_number(cell)]
                is_numeric = 2 * sum(map(cells.looks_numeric, sample)) > len(sample)
                return marks[0] if is_numeric else None
    return None
