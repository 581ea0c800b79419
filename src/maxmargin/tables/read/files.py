"""Reading a table in any format, whole or in chunks."""

from collections.abc import Iterable, Iterator
from itertools import chain

from maxmargin._atomic import File
from maxmargin.tables import cells
from maxmargin.tables.options import TableOptions
from maxmargin.tables.read.binary import parquet_rows, workbook_rows
from maxmargin.tables.read.delimited import delimited_rows
from maxmargin.tables.read.grid import split_header
from maxmargin.tables.read.libsvm_data import is_libsvm, join_chunks, parse_libsvm
from maxmargin.tables.read.streams import open_input, text_lines
from maxmargin.tables.read.totals import refuse_sums
from maxmargin.tables.table import Origin, Row, Table

LIBSVM_TARGET = "label"
#: The format and the delimiter are guessed from this much of a file's start, held in memory.
_HEAD_LINES, _HEAD_CHARACTERS = 100, 1 << 22
_TEXT = ("format", "encoding", "delimiter")
_GRID = ("header_line", "footer_rows", "pad_short_rows")
#: The options that mean nothing for each kind of file.
_IGNORED = {
    "delimited text": ("sheet",),
    "LIBSVM text": ("sheet", "delimiter", "decimal", *_GRID),
    "a workbook": _TEXT,
    "Parquet": ("sheet", *_TEXT, *_GRID),
}


def read_table(source: File, options: TableOptions | None = None) -> Table:
    """Read a whole table from a path, an open binary file, or "-" for standard input."""
    (table,) = stream_table(source, options, chunk_cells=None)
    return table


def stream_table(
    source: File,
    options: TableOptions | None = None,
    chunk_cells: int | None = 1 << 17,
    *,
    splits_libsvm: bool = True,
) -> Iterator[Table]:
    """Read a table in chunks of about `chunk_cells` cells, which share one `Origin`."""
    options = options or TableOptions()
    with open_input(source) as opened:
        is_text = opened.kind == "text"
        origin = Origin(
            opened.name,
            unit="line" if is_text else "row",
            missing=cells.MISSING.union(map(str.strip, options.missing)),
            decimal=options.decimal,
        )
        if opened.kind == "parquet":
            _refuse_ignored(options, origin, "Parquet")
            names, rows = parquet_rows(opened)
        elif opened.kind == "xlsx":
            _refuse_ignored(options, origin, "a workbook")
            sheet = workbook_rows(opened, options.sheet, origin.notes)
            names, rows = split_header(sheet, origin, options)
        else:
            lines = text_lines(opened, options.encoding, origin.notes)
            head = _head(lines)
            is_open = options.format is None and options.delimiter is None
            if options.format == "libsvm" or (is_open and is_libsvm(head)):
                _refuse_ignored(options, origin, "LIBSVM text")
                is_whole = chunk_cells is None or not splits_libsvm
                yield from _libsvm_tables(chain(head, lines), origin, is_whole)
                return
            _refuse_ignored(options, origin, "delimited text")
            grid = delimited_rows(head, lines, origin, options.delimiter)
            names, rows = split_header(grid, origin, options)
        footer = 0 if opened.kind == "parquet" else options.footer_rows
        yield from _chunks(names, rows, origin, chunk_cells, footer)


def _refuse_ignored(options: TableOptions, origin: Origin, kind: str) -> None:
    for name in _IGNORED[kind]:
        if getattr(options, name) != getattr(TableOptions, name):
            is_no_header = name == "header_line" and options.header_line == 0
            flag = "no-header" if is_no_header else name.replace("_", "-")
            raise ValueError(f"{origin.name} is {kind}, so --{flag} does not apply; leave it out")


def _head(lines: Iterator[str]) -> list[str]:
    head = []
    size = 0
    for line in lines:
        head.append(line)
        size += len(line)
        if len(head) == _HEAD_LINES or size > _HEAD_CHARACTERS:
            break
    return head


def _libsvm_tables(lines: Iterable[str], origin: Origin, whole: bool) -> Iterator[Table]:
    origin.decimal = "."
    chunks = parse_libsvm(lines, origin.name)
    for data in [join_chunks(list(chunks))] if whole else chunks:
        yield Table(origin, [LIBSVM_TARGET], [data.spellings], data.lines, data.features)


def _chunks(
    names: list[str],
    rows: Iterable[Row],
    origin: Origin,
    chunk_cells: int | None,
    footer: int | None,
) -> Iterator[Table]:
    def table(batch: list[Row], *, is_last: bool) -> Table:
        lines, records = zip(*batch, strict=True)
        chunk = Table(origin, names, list(zip(*records, strict=True)), lines)
        chunk.settle_decimal_mark()
        if is_first:
            refuse_sums(batch, origin, footer, is_whole=is_last)
        return chunk

    batch: list[Row] = []
    is_first = True
    for row in rows:
        if chunk_cells is not None and len(batch) * len(names) >= chunk_cells:
            yield table(batch, is_last=False)
            batch, is_first = [], False
        batch.append(row)
    if not batch:
        raise ValueError(f"{origin.name} has a header but no rows of data")
    yield table(batch, is_last=True)
