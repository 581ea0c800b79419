"""Finding the table in a grid of cells: title, header and body."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, dropwhile, islice

from maxmargin.tables import cells
from maxmargin.tables.cells import Cell, quote
from maxmargin.tables.options import TableOptions
from maxmargin.tables.read.totals import without_footer
from maxmargin.tables.table import Origin, Row

#: The rows in which the header is sought: a title may take up to half of them.
_SAMPLE_ROWS = 50


def split_header(
    rows: Iterable[Row], origin: Origin, options: TableOptions
) -> tuple[list[str], Iterator[Row]]:
    """Return the columns' names, and the rows of data with one cell for each name."""
    filled = (row for row in rows if row[1].count("") < len(row[1]))
    start = options.header_line or 0
    remaining: Iterator[Row] = dropwhile(lambda row: row[0] < start, filled)
    sample = list(islice(remaining, _SAMPLE_ROWS))
    if not sample or (start and sample[0][0] != start):
        raise ValueError(f"{origin.at(start) if start else origin.name} is empty")
    if options.header_line is None:
        sample = _without_title(sample, origin)
        _check_is_header(sample, origin)
    if options.header_line == 0:
        header = None
        names = [str(position + 1) for position in range(max(len(row) for _, row in sample))]
    else:
        header = sample.pop(0)[1]
        names = [" ".join(cells.as_text(cell).split()) for cell in header]
        # Nameless columns at the right are padding, unless they hold something.
        extent = max((_extent(row) for _, row in sample), default=0)
        names = names[: max(_extent(header), extent)]
        names = [name or f"(column {position + 1})" for position, name in enumerate(names)]
    body = without_footer(chain(sample, remaining), origin, options.footer_rows)
    # A workbook does not store the empty cells at the end of a row.
    may_pad = options.pad_short_rows or origin.unit == "row"
    return names, _rectangular(body, header, len(names), origin, may_pad)


def _extent(row: Sequence[Cell]) -> int:
    return next((end for end in range(len(row), 0, -1) if row[end - 1] != ""), 0)


def _without_title(sample: list[Row], origin: Origin) -> list[Row]:
    counts = [len(row) - row.count("") for _, row in sample]
    lower_half = slice(len(sample) // 2, None)
    usual_count = sorted(counts[lower_half])[len(counts[lower_half]) // 2]
    usual_extent = min(_extent(row) for _, row in sample[lower_half])

    def is_title(position: int) -> bool:
        row, count = sample[position][1], counts[position]
        is_comment = str(row[0]).startswith("#") and len(row) != len(sample[-1][1])
        is_short = count <= 2 and count < usual_count and _extent(row) < max(usual_extent, 2)
        return is_comment or is_short or 2 * count < usual_count

    first = next((position for position in range(len(sample)) if not is_title(position)), 0)
    if first:
        origin.notes.append(
            f"Took {origin.unit} {sample[first][0]} as the header, and skipped what is above it."
        )
    return sample[first:]


def _check_is_header(sample: list[Row], origin: Origin) -> None:
    """Refuse a first row that is numeric in most of the columns where the next row is."""
    (line, header), below = sample[0], sample[min(1, len(sample) - 1)][1]
    above_numbers = [
        (position, name)
        for position, (name, cell) in enumerate(zip(header, below, strict=False), 1)
        if cells.looks_numeric(cell) and name not in origin.missing
    ]
    numeric = [(position, name) for position, name in above_numbers if cells.looks_numeric(name)]
    if 2 * len(numeric) > len(above_numbers):
        position, name = numeric[0]
        raise ValueError(
            f"{origin.at(line)}, column {position}: {quote(name)} looks like data, not a name; "
            f"give --no-header, or --header-line {line} if this is the header"
        )


def _rectangular(
    rows: Iterable[Row], header: Sequence[Cell] | None, width: int, origin: Origin, may_pad: bool
) -> Iterator[Row]:
    repeat_note = "Skipped repeats of the header."
    for line, row in rows:
        if row == header and width > 1:
            if repeat_note not in origin.notes:
                origin.notes.append(repeat_note)
            continue
        if len(row) > width:
            if (extent := _extent(row)) > width:
                raise ValueError(
                    f"{origin.at(line)}, column {extent}: {quote(row[extent - 1])} lies beyond "
                    f"the header's {width} columns; quote cells that contain the delimiter, "
                    "or give --delimiter or --header-line"
                )
            row = row[:width]
        elif len(row) < width:
            if not may_pad:
                raise ValueError(
                    f"{origin.at(line)}, column {len(row) + 1}: the row ends before the header's "
                    f"{width} columns do; give --pad-short-rows if the rest is missing, or "
                    "--footer-rows if the table has ended"
                )
            row = [*row, *[""] * (width - len(row))]
        yield line, row
