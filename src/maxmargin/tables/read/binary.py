"""The rows of xlsx workbooks and Parquet files."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from maxmargin._extras import import_extra
from maxmargin.tables import limits
from maxmargin.tables.cells import Cell, as_cell, fold, quote, quote_some
from maxmargin.tables.read.streams import Input
from maxmargin.tables.table import Row

#: Excel's limit.
MAX_SHEET_ROWS = 1 << 20
#: Parquet cells turned into Python objects at a time, which bounds their memory.
_BATCH_CELLS = 1 << 16


@contextmanager
def _library_errors(source: Input) -> Iterator[None]:
    """On a damaged file, openpyxl and pyarrow raise nearly every kind of exception."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # About styles, which are not read.
            yield
    except Exception as error:
        raise ValueError(f"{source.name} is not a readable {source.kind} file: {error}") from error


def _guarded(items: Iterator[Any], source: Input) -> Iterator[Any]:
    while True:
        with _library_errors(source):
            item = next(items, None)
        if item is None:
            return
        yield item


def workbook_rows(source: Input, sheet: str | None, notes: list[str]) -> Iterator[Row]:
    """Yield the rows of the sheet named, or else of the only one that holds a table."""
    openpyxl = import_extra("openpyxl", extra="tables", purpose="Reading xlsx")

    def load(data_only: bool) -> dict[str, Any]:
        with _library_errors(source):
            book = openpyxl.load_workbook(source.stream, read_only=True, data_only=data_only)
            for page in book.worksheets:
                page.reset_dimensions()  # Some programs store wrong ones.
            return {page.title: page for page in book.worksheets}

    pages = load(data_only=True)
    title = _choose_sheet(source, pages, sheet)
    if sheet is None and len(pages) > 1:
        notes.append(f"Read the sheet {quote(title)}; --sheet names another.")
    formulas = None
    for number, row in enumerate(_guarded(iter(pages[title].rows), source), 1):
        if number > MAX_SHEET_ROWS:
            raise ValueError(f"{source.name} has more rows than a sheet can hold")
        # A formula that was never calculated looks like an empty cell, until read as a formula.
        blanks = [
            cell.column
            for cell in row
            if cell.value is None and cell.data_type == "n" and hasattr(cell, "column")
        ]
        if blanks:
            formulas = formulas or enumerate(_guarded(load(False)[title].values, source), 1)
            written = next(values for position, values in formulas if position == number)
            for column in blanks:
                if written[column - 1] is not None:
                    raise ValueError(
                        f"{source.name}, row {number}, column {column}: the formula has no "
                        "stored result; open the workbook in a spreadsheet and save it again"
                    )
        yield number, [as_cell(cell.value) for cell in row]


def _choose_sheet(source: Input, pages: dict[str, Any], sheet: str | None) -> str:
    def width(page: Any) -> int:
        """0 for an empty or hidden sheet, 1 for a column of notes, 2 for anything wider."""
        rows = islice(_guarded(page.values, source), 100 if page.sheet_state == "visible" else 0)
        return min(2, max((len(row) - row.count(None) for row in rows), default=0))

    if sheet is None:
        widths = {title: width(page) for title, page in pages.items()}
        if not any(widths.values()):
            raise ValueError(f"{source.name} looks empty; if it is not, give --sheet")
        titles = [title for title in pages if widths[title] == max(widths.values())]
    else:
        titles = [title for title in pages if fold(title) == fold(sheet)]
    if len(titles) == 1:
        return titles[0]
    problem = "several sheets" if sheet is None else f"no sheet {quote(sheet)}"
    raise ValueError(
        f"{source.name} has {problem}; choose among {quote_some(list(pages), 20)} with --sheet"
    )


def parquet_rows(source: Input) -> tuple[list[str], Iterator[Row]]:
    """Return the columns' names and the rows."""
    parquet = import_extra("pyarrow.parquet", extra="tables", purpose="Reading Parquet")
    with _library_errors(source):
        file = parquet.ParquetFile(source.stream, pre_buffer=False)
        names = [name.strip() for name in file.schema_arrow.names]
        nested = [field.name for field in file.schema_arrow if field.type.num_fields]
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        largest = max((group.total_byte_size for group in groups), default=0)
        n_cells = file.metadata.num_rows * len(names)
    # Runs of equal values take next to no space, so cells are counted as a byte each.
    limits.check_expansion(source.name, source.stream.seek(0, os.SEEK_END), max(n_cells, largest))
    if nested:
        raise ValueError(
            f"{source.name}, column {quote(nested[0])}: holds lists or records; "
            "give each value a column of its own"
        )
    if largest > limits.MAX_UNPACKED_BYTES:
        raise ValueError(
            f"{source.name} has a row group of {largest:,} bytes, over the limit of "
            f"{limits.MAX_UNPACKED_BYTES:,}; write it with smaller row groups"
        )

    def rows() -> Iterator[tuple[Cell, ...]]:
        with _library_errors(source):
            batch_size = 1 + _BATCH_CELLS // max(len(names), 1)
            batches = file.iter_batches(batch_size, use_threads=False)
        for batch in _guarded(batches, source):
            with _library_errors(source):
                batch.validate(full=True)
                columns = [map(as_cell, column.to_pylist()) for column in batch.columns]
            yield from zip(*columns, strict=True)

    return names, enumerate(rows(), 1)
