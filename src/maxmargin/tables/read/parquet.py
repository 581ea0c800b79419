"""The reader of a Parquet file or a folder of them, which keeps the columns' declared types."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import unquote

import numpy as np

from maxmargin._idioms import import_extra
from maxmargin.tables import limits
from maxmargin.tables.cells import Cell, as_cell, quote
from maxmargin.tables.read.chunks import LEAST_ROWS, RowBlock
from maxmargin.tables.read.streams import Input
from maxmargin.tables.table import (
    NAMELESS_INDEX,
    NUMERIC_TYPES,
    Coded,
    Column,
    DataType,
    Numbers,
    Piece,
)

#: About this many cells are read at a time, which bounds the memory.
_BATCH_CELLS = 1 << 18
#: A column of strings that takes fewer bytes a row than this is stored as codes of few values.
_CODE_BYTES = 2
#: The spelling of a missing value in the name of a Hive partition folder.
_PARTITION_MISSING = "__HIVE_DEFAULT_PARTITION__"
#: The patterns that give a type to the value in a folder's name. They match only the spellings that
#: writers produce, so that 007 stays a string.
_PARTITION_TYPES: dict[DataType, re.Pattern[str]] = {
    "integer": re.compile("0|-?[1-9][0-9]*"),
    "real": re.compile(r"-?(0|[1-9][0-9]*)(\.([0-9]*[1-9]|0))?([eE][+-]?[0-9]+)?"),
    "boolean": re.compile("[Tt]rue|[Ff]alse"),
    "date": re.compile("[0-9]{4}-[0-9]{2}-[0-9]{2}([ T][0-9:.]+Z?)?"),
}
#: What Arrow raises for values that Python cannot hold, or that need pandas.
_UNREADABLE = (ValueError, OverflowError, NotImplementedError, LookupError, ImportError)


class _Part(NamedTuple):
    """One file, and the values that its folders' names give to all of its rows."""

    name: str
    open: Callable[[], AbstractContextManager[Any]]
    partition: dict[str, str]


def parquet_file(source: Input) -> "Parquet":
    """Open a single Parquet file."""
    return Parquet([_Part(source.name, lambda: nullcontext(source.stream), {})])


def parquet_folder(name: str) -> "Parquet":
    """Open a folder as Spark, Dask and pandas write one, with any COLUMN=VALUE subfolders."""
    if os.path.isdir(os.path.join(name, "_delta_log")):
        raise ValueError(
            f"{name} is a Delta table, whose files also hold deleted rows; export it as Parquet"
        )
    parts = []
    for folder, subfolders, files in os.walk(name, followlinks=True):
        subfolders[:] = [each for each in subfolders if each[0] not in "._" or "=" in each]
        levels = (level.partition("=") for level in os.path.relpath(folder, name).split(os.sep))
        partition = {
            unquote(key): "" if value == _PARTITION_MISSING else unquote(value)
            for key, equals, value in levels
            if equals
        }
        paths = (os.path.join(folder, file) for file in files if file[0] not in "._")
        parts += [_Part(path, partial(open, path, "rb"), partition) for path in paths]
    if not parts:
        raise ValueError(f"{name} is a folder with no Parquet files; name the table's file")
    parts.sort(key=lambda part: _in_natural_order(part.name))
    common = os.path.join(name, "_common_metadata")
    return Parquet(parts, common if os.path.isfile(common) else None)


def _in_natural_order(path: str) -> list[Any]:
    """Return a sort key that compares runs of digits as numbers, so part-2 precedes part-10."""
    runs = re.split("([0-9]+)", path)
    return [(int(run), run) if at % 2 else run for at, run in enumerate(runs)]


class Parquet:
    """A table in one or more Parquet files.

    Each file is read in its own types, so that no value is cast to another file's.
    """

    def __init__(self, parts: list[_Part], common_metadata: str | None = None) -> None:
        """Read and reconcile the files' schemas.

        `common_metadata` is the file in which Dask describes the partition columns.
        """
        self._library = import_extra("pyarrow.parquet", extra="tables", purpose="Reading Parquet")
        self._parts = parts
        #: By position, the columns that cannot be read, and why. It grows as rows are read.
        self.faults: dict[int, str] = {}
        self._keys: list[str] = []
        types: dict[str, set[DataType | None]] = {}
        shared = {}
        if common_metadata is not None:
            with limits.library_errors(common_metadata, "parquet"):
                shared = _pandas_columns(self._library.read_schema(common_metadata))
        for part in parts:
            with part.open() as stream, limits.library_errors(part.name, "parquet"):
                file = self._library.ParquetFile(stream)
                fields, size = _declared_types(file), stream.seek(0, os.SEEK_END)
                pandas = file.schema_arrow.pandas_metadata or {}
                described = shared | _pandas_columns(file.schema_arrow)
                nominal = {field.name for field in file.schema_arrow if _is_dictionary(field.type)}
            _check_size(part.name, file.metadata, size)
            keys = [*fields, *(key for key in part.partition if key not in fields)]
            # pandas stores an index only in the files where it is not a simple range.
            keys = [key for key in keys if not NAMELESS_INDEX.fullmatch(key) or len(parts) == 1]
            if self._keys and set(keys) != set(self._keys):
                raise ValueError(
                    f"{part.name} has other columns than {parts[0].name}; "
                    "keep one table in a folder"
                )
            self._keys = self._keys or keys
            for key in keys:
                found = fields[key] if key in fields else _partition_types(part, key, described)
                types.setdefault(key, set()).update(found)
        if described.keys() >= set(self._keys):  # pandas notes where the partition columns stood
            self._keys = [key for key in described if key in types]
        nominal |= {key for key in described if described[key].get("pandas_type") == "categorical"}
        #: Parquet holds the periods of pandas as counts, which only pandas can turn into dates.
        self._periods = {
            key for key in described if str(described[key].get("numpy_type")).startswith("period[")
        }
        types |= {key: {"date"} for key in self._periods}
        self.names = [key.strip() for key in self._keys]
        #: An empty column of each type.
        self.schema = [Column([], _common_type(types[key]), key in nominal) for key in self._keys]
        #: The columns that hold a data frame's index.
        self.index_names = frozenset(
            each for each in pandas.get("index_columns", ()) if isinstance(each, str)
        )
        for at, key in enumerate(self._keys):
            if None in types[key]:
                self._record_fault(
                    at, parts[0], "holds lists, records or several columns of one name"
                )

    def _record_fault(self, at: int, part: _Part, problem: str) -> None:
        """Record that column `at` cannot be read, which is an error only if the column is used."""
        place = f"{part.name}, column {quote(self.names[at])}"
        self.faults.setdefault(
            at, f"{place}: {problem}; give it to --ignore, or store plain values"
        )

    def blocks(self) -> Iterator[RowBlock]:
        """Yield the rows of all the files, in blocks."""
        first = 1
        for part in self._parts:
            with part.open() as stream:
                for batch in limits.guarded(self._batches(stream), part.name, "parquet"):
                    if batch.num_rows and self._keys:
                        yield RowBlock(first, self._pieces(part, batch))
                    first += batch.num_rows

    def _batches(self, stream: BinaryIO) -> Iterator[Any]:
        """Yield one file's Arrow record batches, without the columns that cannot be read."""
        metadata = self._library.read_metadata(stream)
        file = self._library.ParquetFile(
            stream, metadata=metadata, read_dictionary=_repetitive(metadata), pre_buffer=False
        )
        faulty = {self._keys[at] for at in self.faults}
        wanted = [key for key in file.schema_arrow.names if key not in faulty] if faulty else None
        rows = max(_BATCH_CELLS // max(len(self._keys), 1), LEAST_ROWS)
        yield from file.iter_batches(rows, columns=wanted, use_threads=False)

    def _pieces(self, part: _Part, batch: Any) -> list[Piece]:
        """Convert a record batch to a piece for each column, including the partition columns."""
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        pieces = []
        for at, key in enumerate(self._keys):
            cell: Cell = part.partition.get(key, "")
            if cell and self.schema[at].dtype == "real":
                cell = float(cell)
            piece: Piece = Coded(np.zeros(batch.num_rows, np.int8), [cell])
            if key in arrays:
                try:
                    if key in self._periods:
                        piece = Coded.of(map(as_cell, batch.select([key]).to_pandas()[key]))
                    else:
                        piece = _piece(arrays[key])
                except _UNREADABLE as error:
                    self._record_fault(at, part, f"cannot be read ({error})")
            pieces.append(piece)
        return pieces


def _declared_types(file: Any) -> dict[str, set[DataType | None]]:
    """Return each column's type as a set: {None} if unreadable, and empty if it is all null."""
    metadata, schema = file.metadata, file.schema_arrow
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    leaves = {file.schema.column(at).path: at for at in range(metadata.num_columns)}

    def is_empty(name: str) -> bool:
        found = ((group.column(leaves[name]).statistics, group.num_rows) for group in groups)
        return all(getattr(counts, "null_count", 0) == rows for counts, rows in found)

    types: dict[str, set[DataType | None]] = {}
    for field in schema:
        dtype = None if field.name in types else _data_type(field.type)
        types[field.name] = set() if dtype and is_empty(field.name) else {dtype}
    return types


def _repetitive(metadata: Any) -> list[str]:
    """Return the columns of few distinct strings, which are read as codes and never spelled out.

    Any other's dictionary would be copied into every batch.
    """
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    return [
        column.path
        for at, column in enumerate(metadata.schema)
        if column.logical_type.type == "STRING"
        and all(
            group.column(at).total_uncompressed_size < _CODE_BYTES * group.num_rows
            for group in groups
        )
    ]


def _pandas_columns(schema: Any) -> dict[str, Any]:
    """Return the metadata that pandas stored for each column, by name."""
    return {each["field_name"]: each for each in (schema.pandas_metadata or {}).get("columns", ())}


def _is_dictionary(kind: Any) -> bool:
    """Return whether the Arrow type `kind` is dictionary-encoded."""
    return hasattr(kind, "index_type")


def _data_type(kind: Any) -> DataType | None:
    """Return the data type for the Arrow type `kind`, or None for a nested type."""
    from pyarrow import types

    kind = kind.value_type if _is_dictionary(kind) else kind
    if getattr(kind, "storage_type", kind).num_fields:
        return None
    tests: list[tuple[Any, DataType]] = [
        (types.is_integer, "integer"),
        (types.is_floating, "real"),
        (types.is_decimal, "number"),
        (types.is_duration, "number"),
        (types.is_boolean, "boolean"),
        (types.is_timestamp, "date"),
        (types.is_date, "date"),
        (types.is_time, "time"),
    ]
    return next((dtype for holds, dtype in tests if holds(kind)), "string")


def _partition_types(part: _Part, key: str, described: dict[str, Any]) -> set[DataType | None]:
    """Return the type of a file's value in the partition column `key`, as a set.

    Empty if missing.
    """
    if not (value := part.partition[key]):
        return set()
    if (declared := str(described.get(key, {}).get("pandas_type"))) in ("unicode", "object"):
        return {"string"}
    if declared.startswith("float") and _PARTITION_TYPES["real"].fullmatch(value):
        return {"real"}
    fitting = (dtype for dtype, pattern in _PARTITION_TYPES.items() if pattern.fullmatch(value))
    return {next(fitting, "string")}


def _common_type(types: Iterable[DataType | None]) -> DataType:
    """Return the data type that can hold the values of all these types."""
    known = {dtype for dtype in types if dtype}
    if len(known) == 1:
        return known.pop()
    return "real" if known and known.issubset(NUMERIC_TYPES) else "string"


def _check_size(name: str, metadata: Any, packed: int) -> None:
    """Raise if a file expands like a decompression bomb, or has a row group that is too large."""
    with limits.library_errors(name, "parquet"):
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        largest = max((group.total_byte_size for group in groups), default=0)
    # Runs of equal values take next to no space, so cells are counted as a byte each.
    limits.check_expansion(name, packed, max(metadata.num_rows * metadata.num_columns, largest))
    if largest > limits.MAX_UNPACKED_BYTES:
        raise ValueError(
            f"{name} has a row group of {largest:,} bytes, over the limit of "
            f"{limits.MAX_UNPACKED_BYTES:,}; write it with smaller row groups"
        )


def _piece(array: Any) -> Piece:
    """Convert an Arrow array to floats where that is exact, and otherwise dictionary-encode it."""
    from pyarrow import types

    def is_text(kind: Any) -> bool:
        return bool(types.is_string(kind) or types.is_large_string(kind))

    def coded(codes: Any, texts: Any) -> Coded:
        return Coded(codes.to_numpy(), list(map(as_cell, texts.to_pylist())))

    array.validate(full=True)
    if _is_dictionary(array.type) and is_text(array.type.value_type):
        used = array.indices.dictionary_encode(null_encoding="encode")
        return coded(used.indices, array.dictionary.take(used.dictionary))
    array = array.dictionary_decode() if _is_dictionary(array.type) else array
    if types.is_floating(array.type) or types.is_integer(array.type):
        values = array.to_numpy(zero_copy_only=False)
        if numbers := Numbers.exact(values, are_whole=types.is_integer(array.type)):
            return numbers
    if is_text(array.type):
        used = array.dictionary_encode(null_encoding="encode")
        return coded(used.indices, used.dictionary)
    return Coded.of(map(as_cell, array.to_pylist()))
