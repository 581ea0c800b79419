"""The columns of a Parquet file, or of a folder of them."""

import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from maxmargin._extras import import_extra
from maxmargin.tables import limits
from maxmargin.tables.cells import EXACT_INTEGERS, as_cell, quote
from maxmargin.tables.column import Coded, Numbers, Piece
from maxmargin.tables.read.foreign import guarded, library_errors
from maxmargin.tables.read.rows import Block
from maxmargin.tables.read.streams import Input

_BATCH_CELLS = 1 << 18


class Parquet(NamedTuple):
    names: list[str]
    #: The columns that hold a data frame's index.
    index_names: frozenset[str]
    blocks: Iterator[Block]


def parquet_file(source: Input) -> Parquet:
    parquet = import_extra("pyarrow.parquet", extra="tables", purpose="Reading Parquet")
    with library_errors(source.name, "parquet"):
        file = parquet.ParquetFile(source.stream, pre_buffer=False)
        schema = file.schema_arrow
        batches = file.iter_batches(_batch_size(schema), use_threads=False)
    _check_size(source.name, file.metadata, source.stream.seek(0, os.SEEK_END))
    return _parquet(source.name, schema, batches)


def parquet_folder(name: str) -> Parquet:
    """As Spark, Dask and pandas write one, with any folders called COLUMN=VALUE."""
    datasets = import_extra("pyarrow.dataset", extra="tables", purpose="Reading a Parquet folder")
    with library_errors(f"{name} is a folder, and something in it", "Parquet"):
        dataset = datasets.dataset(name, format="parquet", partitioning="hive")
        parts = sorted(dataset.get_fragments(), key=lambda part: _in_natural_order(part.path))
        found = [(part.path, part.metadata, set(part.physical_schema.names)) for part in parts]
    if not found:
        raise ValueError(f"{name} is a folder with no Parquet files; name the table's file")
    for path, metadata, columns in found:
        _check_size(path, metadata, os.path.getsize(path))
        if columns != found[0][2]:
            raise ValueError(
                f"{path} has other columns than {found[0][0]}; keep one table in a folder"
            )
    options = {"schema": dataset.schema, "batch_size": _batch_size(dataset.schema)}
    batches = (batch for part in parts for batch in part.to_batches(**options, use_threads=False))
    return _parquet(name, dataset.schema, batches)


def _in_natural_order(path: str) -> list[Any]:
    return [int(run) if at % 2 else run for at, run in enumerate(re.split("([0-9]+)", path))]


def _batch_size(schema: Any) -> int:
    return 1 + _BATCH_CELLS // max(len(schema), 1)


def _check_size(name: str, metadata: Any, packed: int) -> None:
    with library_errors(name, "parquet"):
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        largest = max((group.total_byte_size for group in groups), default=0)
    # Runs of equal values take next to no space, so cells are counted as a byte each.
    limits.check_expansion(name, packed, max(metadata.num_rows * metadata.num_columns, largest))
    if largest > limits.MAX_UNPACKED_BYTES:
        raise ValueError(
            f"{name} has a row group of {largest:,} bytes, over the limit of "
            f"{limits.MAX_UNPACKED_BYTES:,}; write it with smaller row groups"
        )


def _parquet(name: str, schema: Any, batches: Iterator[Any]) -> Parquet:
    with library_errors(name, "parquet"):
        names = [each.strip() for each in schema.names]
        nested = [field.name for field in schema if field.type.num_fields]
        index = (schema.pandas_metadata or {}).get("index_columns", ())
    if nested:
        raise ValueError(
            f"{name}, column {quote(nested[0])}: holds lists or records; "
            "give each value a column of its own"
        )

    def blocks() -> Iterator[Block]:
        first = 1
        for batch in guarded(batches, name, "parquet"):
            with library_errors(name, "parquet"):
                batch.validate(full=True)
                pieces = list(map(_piece, batch.columns))
            if batch.num_rows and pieces:
                yield Block(first, pieces)
            first += batch.num_rows

    return Parquet(names, frozenset(each for each in index if isinstance(each, str)), blocks())


def _piece(array: Any) -> Piece:
    from pyarrow import types

    if types.is_floating(array.type) or types.is_integer(array.type):
        values = array.to_numpy(zero_copy_only=False).astype(np.float64)
        if types.is_floating(array.type) or not (np.abs(values) >= EXACT_INTEGERS).any():
            return Numbers(values)
    if types.is_string(array.type) or types.is_large_string(array.type):
        coded = array.dictionary_encode(null_encoding="encode")
        return Coded(coded.indices.to_numpy(), list(map(as_cell, coded.dictionary.to_pylist())))
    return Coded.of(map(as_cell, array.to_pylist()))
