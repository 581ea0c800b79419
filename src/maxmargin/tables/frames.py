"""Converts data in memory, such as a data frame, to a `Table`."""

import datetime
import math
import re
import sys
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np

from maxmargin._arrays import dense, is_numeric_frame, is_pandas
from maxmargin._idioms import lazy, require
from maxmargin._types import Data, Floats, Indices
from maxmargin.tables.cells import EXACT_INTEGERS, as_cell, as_text
from maxmargin.tables.table import Coded, Column, DataType, Numbers, Origin, Table

_IN_MEMORY = Origin("X", unit="row", decimal=".", is_in_memory=True)
#: The classes by which pandas, Polars and Arrow declare a column to hold categories.
_NOMINAL_TYPES = ("CategoricalDtype", "Categorical", "Enum", "DictionaryType")
#: The data type for each kind of NumPy array that does not hold numbers.
_ARRAY_TYPES: dict[str, DataType] = {"b": "boolean", "M": "date", "m": "number", "U": "string"}
#: The classes of the values of each data type.
_VALUE_TYPES: dict[DataType, Any] = {
    "string": str,
    "boolean": bool | np.bool_,
    "date": datetime.date | np.datetime64,
    "time": datetime.time,
}
#: The classes of the values that are plain numbers, or missing.
_NUMBERS = frozenset({type(None), int, float, *(np.dtype(code).type for code in "bBhHiIlLqQefd")})
#: Likewise for truth values, which are numbers only in a column of their own.
_TRUTHS = frozenset({type(None), bool, np.bool_})
#: The classes of both that `float` converts.
_PLAIN = (_NUMBERS | _TRUTHS) - {type(None)}
_LISTS = frozenset({list, tuple})
_SCALARS = _NUMBERS | _TRUTHS | {str}
#: Up to this many rows, it is quicker to go through Python's objects than to convert each column.
_FEW_ROWS = 128
#: The relative and absolute rounding of the narrowest floats that a column may have.
_HALF_PRECISION = 2.0**-10, 2.0**-24
#: How many lists of column names are remembered, for a program that predicts row after row.
_KEPT_HEADERS = 8


class ColumnsInMemory(Sequence[Column]):
    """The columns of a frame, a dict or an array, each converted when it is first read.

    Converting a column costs as much as a hundred of its values, so `numbers` and `few_values` read
    many columns at once where they can.
    """

    def __init__(
        self,
        X: Any,
        keys: Sequence[Any],
        length: int,
        used: Callable[[], Container[int]] | None = None,
    ) -> None:
        """`used` gives the positions of the columns to convert. The others read as empty."""
        self._X, self._keys, self._length, self._find_used = X, keys, length, used
        self._converted: dict[int, Column] = {}

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, position: Any) -> Any:
        key = self._keys[position]
        if position not in self._converted:
            if position in self._used:
                self._converted[position] = column_of(self._values_of(position, key))
            else:
                self._converted[position] = Column([Coded(np.zeros(self._length, np.int8), [""])])
        return self._converted[position]

    def numbers(self, positions: Indices, missing: Sequence[float]) -> Floats | None:
        """Return a new array with a row for each of these columns, and NaN for a missing value.

        It is infinite where a value is no plain number, or may be one of `missing`: that column
        must be read by itself. Return None if they all must.
        """
        if (values := self.few_values(positions)) is None:
            values = self._many_numbers(positions)
        if values is None or values.dtype.kind not in "biufO":
            return None
        if values.dtype == object and not _NUMBERS.issuperset(map(type, values.flat)):
            for row in values:
                kinds = set(map(type, row))
                row[:] = row if kinds <= _NUMBERS or kinds <= _TRUTHS else np.inf
        try:
            numbers = values.astype(float)
        except OverflowError:  # of an integer
            return None
        for number in missing:
            numbers[np.isclose(numbers, number, *_HALF_PRECISION)] = np.inf
        return numbers

    def few_values(self, positions: Indices) -> np.ndarray | None:
        """Return a new array with a row for each of these columns, or None if they are long."""
        if self._length > _FEW_ROWS:
            return None
        if isinstance(self._X, np.ndarray | _Record) or is_pandas(self._X, "DataFrame"):
            return None if (whole := self._whole) is None else whole.take(positions, axis=0)
        columns = [self._X[self._keys[at]] for at in positions.tolist()]
        if not _LISTS.issuperset(map(type, columns)):
            columns = list(map(_listed, columns))
        shape = len(positions), self._length
        return np.fromiter(chain.from_iterable(columns), object, math.prod(shape)).reshape(shape)

    @lazy
    def only_row(self) -> list[Any] | None:
        """The values of a record or of a pandas frame with one row, and otherwise None."""
        if isinstance(X := self._X, _Record):
            return list(X.record.values())
        if self._length == 1 and is_pandas(X, "DataFrame"):
            with suppress(AttributeError):  # pandas has changed
                return _values_in_blocks(X)
        return None

    def _values_of(self, position: int, key: Any) -> Any:
        """Return a column. Strings that were gathered already are not taken from a frame again."""
        row, whole = vars(self).get("only_row"), vars(self).get("_whole")
        gathered = [row[position]] if row else [] if whole is None else whole[position].tolist()
        return gathered if set(map(type, gathered)) == {str} else self._X[key]

    @lazy
    def _used(self) -> Container[int]:
        return range(len(self)) if self._find_used is None else self._find_used()

    @lazy
    def _whole(self) -> np.ndarray | None:
        """All the values, with a row for each column. Integers may have become floats."""
        X = self._X
        if isinstance(X, _Record):
            return np.fromiter(X.record.values(), object, len(X))[:, None]
        if not isinstance(X, np.ndarray):
            try:
                X = _array_of(X)
            except AttributeError:  # pandas has changed, and each column is read by itself
                return None
        return X if X.dtype.kind in "biufOU" and X.dtype != np.longdouble else None

    def _many_numbers(self, positions: Indices) -> np.ndarray | None:
        """Return long columns as the rows of an array, if they all hold NumPy's numbers."""
        if isinstance(X := self._X, np.ndarray):
            return X[positions] if X.dtype.kind in "biuf" else None
        if is_pandas(X, "DataFrame") and is_numeric_frame(part := X.iloc[:, positions]):
            return part.to_numpy(float).T
        return None


def _array_of(frame: Any) -> np.ndarray:
    """Return a pandas frame's values with a row for each column."""
    arrays = (block.values for block in frame._mgr.blocks)
    if all(isinstance(own, np.ndarray) and own.dtype.kind in "iuf" for own in arrays):
        return frame.to_numpy().T
    return np.fromiter(_values_in_blocks(frame), object, frame.size).reshape(frame.shape[::-1])


def _values_in_blocks(frame: Any) -> list[Any]:
    """Return a pandas frame's values, column after column. Dates are left as placeholders.

    It reads the frame's private blocks. For one row with strings, `iloc[0]` takes three times as
    long, and `to_numpy` ten times.
    """
    manager, in_arrow = frame._mgr, sys.modules["pandas"].arrays.ArrowExtensionArray
    blocks, length = [], len(frame)
    for block in manager.blocks:
        if isinstance(own := block.values, in_arrow):
            blocks.append([_arrow_values(own)])
        elif own.dtype.kind in "Mm" or (own.ndim == 2 and not isinstance(own, np.ndarray)):
            blocks.append([[...] * length] * (own.size // length))
        else:
            blocks.append(own.tolist() if own.ndim == 2 else [own.tolist()])
    places = zip(manager.blknos.tolist(), manager.blklocs.tolist(), strict=True)
    return [value for block, column in places for value in blocks[block][column]]


def _arrow_values(array: Any) -> list[Any]:
    """Return the values of a pandas array that Arrow holds. A single chunk lists itself faster."""
    chunks = array.__arrow_array__()
    return (chunks.chunk(0) if chunks.num_chunks == 1 else chunks).to_pylist()


class _Record(Mapping[Any, list[Any]]):
    """One record, as a mapping to columns of one value each."""

    def __init__(self, record: dict[Any, Any]) -> None:
        self.record = record

    def __getitem__(self, key: Any) -> list[Any]:
        return [self.record[key]]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.record)

    def __len__(self) -> int:
        return len(self.record)


def plain_number(value: Any, missing: Sequence[float]) -> float:
    """Return what `ColumnsInMemory.numbers` does for one value."""
    try:
        number = float(value) if type(value) in _PLAIN else math.nan if value is None else math.inf
    except OverflowError:  # of an integer
        return math.inf
    return math.inf if missing and np.isclose(number, missing, *_HALF_PRECISION).any() else number


def plain_text(value: Any) -> str | None:
    """Return the text of a number, truth value or missing value from `few_values`, or else None.

    A large float gives None, since it may be a rounded integer.
    """
    if type(value) not in _NUMBERS and type(value) not in _TRUTHS:
        return "" if type(value).__name__ == "NAType" else None
    if value is None or value != value:
        return ""
    if not isinstance(value, float | np.floating):
        return str(value)
    return as_text(number) if abs(number := float(value)) < EXACT_INTEGERS else None


def table_of(X: Any, used: Collection[str] | None = None, keys: list[Any] | None = None) -> Table:
    """Convert a pandas, Polars or Arrow frame, a dict of columns, or records to a `Table`.

    If `used` is given, the other columns become empty placeholders, which cost nothing to convert.
    `keys` saves finding X's `keys_of` again.
    """
    X = by_columns(X)
    keys = keys_of(X) if keys is None else keys
    names, are_distinct = _names_of(tuple(map(str, keys)))
    require(are_distinct or len(set(keys)) == len(keys), "X names a column twice. Rename one.")
    lengths = {1 if isinstance(X, _Record) else len(X)}
    if isinstance(X, Mapping) and not isinstance(X, _Record):
        for key in () if _LISTS.issuperset(map(type, X.values())) else keys:
            require(_is_column(X[key]), f"X[{key!r}] must be a column, as the others are.")
        lengths = set(map(len, X.values()))
    require(len(keys) > 0 and len(lengths) == 1, "X needs columns, all of one length.")
    require((length := lengths.pop()) > 0, "X has no rows. Give at least one.")
    positions = None if used is None else partial(_positions_of, names, tuple(used))
    return Table(_IN_MEMORY, names, ColumnsInMemory(X, keys, length, positions), np.arange(length))


@lru_cache(maxsize=_KEPT_HEADERS)
def _names_of(labels: tuple[str, ...]) -> tuple[tuple[str, ...], bool]:
    """Return the labels without surrounding spaces, and whether they were distinct."""
    return tuple(map(str.strip, labels)), len(set(labels)) == len(labels)


@lru_cache(maxsize=_KEPT_HEADERS)
def _positions_of(names: tuple[str, ...], used: tuple[str, ...]) -> frozenset[int]:
    header = Table(_IN_MEMORY, names, [], np.arange(0))
    return frozenset(at for name in used for at in header.positions(name))


def keys_of(X: Any) -> list[Any]:
    """Return the labels of the columns of a frame, a dict of columns, or records."""
    X = by_columns(X)
    if is_pandas(X, "DataFrame"):
        return _labels_of(X.columns)
    if isinstance(X, Mapping):
        return list(X)
    return list(X.column_names if hasattr(type(X), "column_names") else X.columns)


def _labels_of(index: Any) -> list[Any]:
    """Return the labels in a pandas index. If Arrow holds them, it lists them faster."""
    in_arrow = sys.modules["pandas"].arrays.ArrowExtensionArray
    is_in_arrow = index.nlevels == 1 and isinstance(own := index.array, in_arrow)
    if is_in_arrow and None not in (labels := _arrow_values(own)):
        return labels
    return np.asarray(index, object).tolist()


def table_of_array(X: Data, names: Sequence[str] | None = None) -> Table:
    """Convert an array or a CSR matrix to a `Table`, whose columns have no names unless given."""
    lines = np.arange(X.shape[0])
    if names is None:
        return Table(_IN_MEMORY, [], [], lines, matrix=X)
    return Table(
        _IN_MEMORY, names, ColumnsInMemory(dense(X).T, range(X.shape[1]), len(lines)), lines
    )


def column_of(values: Any) -> Column:
    """Convert a pandas, Polars, Arrow, NumPy or Python column, keeping type and missing values."""
    declared = getattr(values, "dtype", getattr(values, "type", None))
    is_nominal = type(declared).__name__ in _NOMINAL_TYPES
    if not isinstance(values, list | tuple | np.ma.MaskedArray):
        array = np.asarray(values)
        if array.ndim == 1 and array.dtype.kind in "iuf":
            # Integers with missing values arrive as floats.
            are_whole = not re.search("float|double", str(declared).lower())
            if numbers := Numbers.exact(array, are_whole=are_whole):
                dtype: DataType = "real" if array.dtype.kind == "f" else "integer"
                return Column([numbers], dtype, is_nominal)
        # Other libraries' dates may have a time zone, which NumPy drops.
        if array.ndim == 1 and array.dtype.kind in ("bMmU" if declared is array.dtype else "b"):
            distinct, codes = np.unique(array, return_inverse=True)
            # Python's dates convert faster than NumPy's, and have microseconds at most.
            unit = f"{array.dtype.kind}8[us]" if array.dtype.kind in "Mm" else array.dtype
            cells = list(map(as_cell, distinct.astype(unit).tolist()))
            return Column([Coded(codes, cells)], _ARRAY_TYPES[array.dtype.kind], is_nominal)
    listed = _listed(values)
    if set(map(type, listed)) == {str}:
        return Column([Coded.of(listed)], "string", is_nominal)
    cells = list(map(as_cell, listed))
    kinds = {type(value) for value, cell in zip(listed, cells, strict=True) if cell != ""}
    return Column([Coded.of(cells)], _type_of(kinds), is_nominal)


def _listed(values: Any) -> Sequence[Any]:
    """Return a column's values as Python's objects."""
    # NumPy's own lists would turn dates in nanoseconds into integers.
    if isinstance(values, np.ndarray) and values.dtype.kind in "Mm":
        return list(values)
    lists = (getattr(values, name, None) for name in ("to_pylist", "to_list", "tolist"))
    return next(filter(None, lists), lambda: values)()


def _type_of(kinds: set[type]) -> DataType | None:
    """Return the data type of a column whose values have these classes, or None if it is mixed."""
    if kinds and all(kind.__name__ == "Period" for kind in kinds):
        return "date"
    fitting = (
        dtype for dtype, own in _VALUE_TYPES.items() if all(issubclass(kind, own) for kind in kinds)
    )
    return next(fitting, None)


def _is_column(values: Any) -> bool:
    return isinstance(values, list | tuple) or (
        type(values) not in _SCALARS and np.ndim(values) == 1
    )


def by_columns(X: Any) -> Any:
    """Return X as a data frame or a dict of columns, transposing it if it is records.

    A record that lacks a name gets a missing value there.
    """
    if hasattr(X, "columns") or isinstance(X, _Record):
        return X
    if isinstance(X, np.ndarray) and X.dtype.names:
        return {name: X[name] for name in X.dtype.names}
    is_mixed = isinstance(X, Mapping) and not _SCALARS.issuperset(map(type, X.values()))
    if is_mixed and any(map(_is_column, X.values())):
        return X
    records = [X] if hasattr(X, "keys") else X
    if not (isinstance(records, list | tuple) and all(hasattr(each, "keys") for each in records)):
        raise TypeError(
            "This model matches columns by name. Pass a data frame, a dict of columns, a dict for "
            f"one row or a list of those, not {type(X).__name__}."
        )
    if len(rows := list(map(dict, records))) == 1:
        return _Record(rows[0])
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}
