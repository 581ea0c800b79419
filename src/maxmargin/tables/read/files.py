"""Reading a table in any format, whole or in chunks."""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain

import numpy as np

from maxmargin._atomic import File
from maxmargin.tables import cells
from maxmargin.tables.column import Column
from maxmargin.tables.options import TableOptions
from maxmargin.tables.read import arff
from maxmargin.tables.read.chunks import Chunker
from maxmargin.tables.read.columnar import ColumnParser
from maxmargin.tables.read.delimited import DelimitedText
from maxmargin.tables.read.dialect import BLANKS
from maxmargin.tables.read.grid import split_header
from maxmargin.tables.read.libsvm_data import is_libsvm, join_chunks, parse_libsvm
from maxmargin.tables.read.parquet import Parquet, parquet_file, parquet_folder
from maxmargin.tables.read.streams import Input, lines_of, open_input, text_blocks
from maxmargin.tables.read.workbook import workbook_rows
from maxmargin.tables.table import Origin, Table

LIBSVM_TARGET = "label"
#: The format and the delimiter are guessed from this much of a file's start, held in memory.
_HEAD_LINES, _HEAD_CHARACTERS = 100, 1 << 22
_TEXT = ("format", "encoding", "delimiter")
_GRID = ("header_line", "footer_rows", "pad_short_rows")
#: The options that mean nothing for each kind of file.
_IGNORED = {
    "delimited text": ("sheet",),
    "LIBSVM text": ("sheet", "delimiter", "decimal", *_GRID),
    "ARFF": ("sheet", "decimal", *_GRID),
    "a workbook": _TEXT,
    "Parquet": ("sheet", *_TEXT, *_GRID),
}


def read_table(
    source: File, options: TableOptions | None = None, spelled: Collection[str] = ()
) -> Table:
    """Read a whole table from a path, an open binary file, or "-" for standard input."""
    (table,) = stream_table(source, options, chunk_cells=None, spelled=spelled)
    return table


def stream_table(
    source: File,
    options: TableOptions | None = None,
    chunk_cells: int | None = 1 << 17,
    *,
    splits_libsvm: bool = True,
    spelled: Collection[str] = (),
) -> Iterator[Table]:
    """Read a table in chunks of about `chunk_cells` cells.

    A measurement such as 1.50 may lose its spelling, except in the columns named in `spelled`.
    """
    options = options or TableOptions()
    if source != "-" and isinstance(source, str | os.PathLike) and os.path.isdir(source):
        origin = _origin(os.fspath(source), "row", options, "Parquet")
        yield from _parquet_tables(parquet_folder(origin.name), origin, chunk_cells)
        return
    with open_input(source) as opened:
        if opened.kind == "parquet":
            origin = _origin(opened.name, "row", options, "Parquet")
            yield from _parquet_tables(parquet_file(opened), origin, chunk_cells)
        elif opened.kind == "xlsx":
            notes: list[str] = []
            origin = _origin(opened.name, "row", options, "a workbook")
            grid = split_header(workbook_rows(opened, options.sheet, notes), origin, options, notes)
            chunker = Chunker(replace(origin, index=grid.index), notes)
            yield from chunker.tables(grid.names, grid.body, chunk_cells, options.footer_rows)
        else:
            yield from _text_tables(opened, options, chunk_cells, splits_libsvm, spelled)


def _origin(name: str, unit: str, options: TableOptions, kind: str) -> Origin:
    """Refuses the options that this kind of file would ignore."""
    for option in _IGNORED[kind]:
        if getattr(options, option) != getattr(TableOptions, option):
            is_no_header = option == "header_line" and options.header_line == 0
            flag = "no-header" if is_no_header else option.replace("_", "-")
            raise ValueError(f"{name} is {kind}, so --{flag} does not apply; leave it out")
    return Origin(name, unit, cells.MISSING.union(map(str.strip, options.missing)), options.decimal)


def _parquet_tables(parquet: Parquet, origin: Origin, chunk_cells: int | None) -> Iterator[Table]:
    chunker = Chunker(replace(origin, index=parquet.index_names), [])
    return chunker.tables(parquet.names, parquet.blocks, chunk_cells, footer=0)


def _text_tables(
    opened: Input,
    options: TableOptions,
    chunk_cells: int | None,
    splits_libsvm: bool,
    spelled: Collection[str],
) -> Iterator[Table]:
    notes: list[str] = []
    blocks = text_blocks(opened, options.encoding, notes)
    start = _first_lines(blocks)
    head, lines = start[:_HEAD_LINES], chain(start, chain.from_iterable(map(lines_of, blocks)))
    is_open = options.format is None and options.delimiter is None
    if options.format == "libsvm" or (is_open and is_libsvm(head)):
        origin = replace(_origin(opened.name, "line", options, "LIBSVM text"), decimal=".")
        return _libsvm_tables(lines, origin, notes, chunk_cells is None or not splits_libsvm)
    if is_open and arff.is_arff(start):
        origin = replace(_origin(opened.name, "line", options, "ARFF"), decimal=".")
        found = arff.parse_arff(lines, origin)
        chunker = Chunker(replace(origin, nominal=found.nominal), notes)
        return chunker.tables(found.names, found.rows, chunk_cells, footer=0)

    origin = _origin(opened.name, "line", options, "delimited text")
    text = DelimitedText(head, start, blocks, origin, options.delimiter)
    origin = replace(origin, is_aligned=text.delimiter == BLANKS)
    grid = split_header(text, origin, options, notes, may_omit_name=text.may_name_rows)
    chunker = Chunker(replace(origin, index=grid.index), notes, doubts_point=text.delimiter == ";")
    if grid.sample and find_spec("pyarrow") and text.delimiter.isascii():
        tail = options.footer_rows or 1
        text.shortcut = ColumnParser(grid, text.delimiter, lambda: chunker.origin, spelled, tail)
    return chunker.tables(grid.names, grid.body, chunk_cells, options.footer_rows)


def _first_lines(blocks: Iterator[str]) -> list[str]:
    """Whole blocks of them. ARFF may begin with pages of comments."""
    lines: list[str] = []
    size = 0
    for block in blocks:
        lines += lines_of(block)
        size += len(block)
        if size > _HEAD_CHARACTERS or (
            len(lines) >= _HEAD_LINES and not all(map(arff.is_comment, lines))
        ):
            break
    return lines


def _libsvm_tables(
    lines: Iterable[str], origin: Origin, notes: list[str], whole: bool
) -> Iterator[Table]:
    chunks = parse_libsvm(lines, origin.name)
    for data in [join_chunks(list(chunks))] if whole else chunks:
        labels, noted = Column.of(data.spellings), replace(origin, notes=tuple(notes))
        yield Table(noted, [LIBSVM_TARGET], [labels], np.array(data.lines), data.features)
