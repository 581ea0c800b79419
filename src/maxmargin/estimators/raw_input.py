"""Converts the X of an automatic estimator, a frame or an array of any type, to a `Table`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn.utils import check_array

from maxmargin._arrays import canonical_csr, check_structure, is_numeric_frame
from maxmargin._types import Data
from maxmargin.estimators.validation import on_host
from maxmargin.model.fitted import Schema
from maxmargin.tables.encode.encoding import TableEncoding
from maxmargin.tables.frames import by_columns, keys_of, table_of, table_of_array
from maxmargin.tables.table import Table


class Columns(NamedTuple):
    """The columns of the X that a model was fitted on."""

    schema: Schema
    #: What the encoding calls them, in order. None if X was a matrix of numbers.
    names: list[str] | None

    def table(self, X: Any, encoding: TableEncoding, owner: str) -> Table:
        """Convert X, by name if both it and the training data have names, and else by position."""
        X = by_columns(X) if (is_table := _is_table(X)) else X
        keys, is_named = keys_of(X) if is_table else None, self.schema.names is not None
        has_names = any(isinstance(key, str) for key in keys or ())
        if (
            keys
            and self.names is not None
            and (
                (is_named and has_names)
                or {str(key).strip() for key in keys} >= set(encoding.column_names)
            )
        ):
            return table_of(X, encoding.column_names, keys)
        if has_names != is_named:
            problem = "has" if has_names else "does not have valid"
            fitted = f"{owner} was fitted {'with' if is_named else 'without'} feature names"
            warnings.warn(f"X {problem} feature names, but {fitted}", UserWarning, stacklevel=4)
        array = _array(X) if keys is None or is_numeric_frame(X) else None
        if (width := len(keys or ()) if array is None else array.shape[1]) != self.schema.width:
            raise ValueError(
                f"X has {width} features, but {owner} is expecting {self.schema.width} features as "
                "input."
            )
        if array is None:
            return replace(table_of(X), names=self.names or _numbered(width))
        is_matrix = self.names is None and _is_numeric(array)
        return table_of_array(array, None if is_matrix else self.names or _numbered(width))


def training_table(X: Any) -> tuple[Table, Columns]:
    """Convert the X of a fit. Numbers without column names stay one matrix."""
    keys = keys_of(X) if _is_table(X) else None
    has_names = any(isinstance(key, str) for key in keys or ())
    if keys is not None and (has_names or not is_numeric_frame(X)):
        table = table_of(X)
        names = np.array(list(map(str, keys)), dtype=object) if has_names else None
        return table, Columns(Schema(len(keys), names), list(table.names))
    width = (array := _array(X)).shape[1]
    numbers = None if _is_numeric(array) else _numbered(width)
    return table_of_array(array, numbers), Columns(Schema(width), numbers)


def _is_table(X: Any) -> bool:
    """Return whether X is a frame, a dict of columns or records, whose columns have labels."""
    first = X[0] if isinstance(X, list | tuple) and X else X
    is_table = hasattr(X, "columns") or (isinstance(first, Mapping) and not sp.issparse(first))
    return is_table or (isinstance(X, np.ndarray) and bool(X.dtype.names))


def _is_numeric(array: Data) -> bool:
    return array.dtype.kind in "biuf"


def _numbered(width: int) -> list[str]:
    return list(map(str, range(width)))


def _array(X: Any) -> Data:
    """Return X as a CSR matrix or a 2D array, of numbers if all its values are numbers.

    A sequence of strings, such as documents, is one column.
    """
    if sp.issparse(X := on_host(X)):
        check_structure(X)
        return canonical_csr(check_array(X, accept_sparse="csr", ensure_all_finite=False))
    if isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(float if _is_numeric(X) else object), np.nan)
    array = np.asarray(X)
    if array.dtype.kind in "US" and not isinstance(X, np.ndarray):
        array = np.asarray(X, dtype=object)  # NumPy would turn the numbers beside text into text.
    if array.ndim == 1 and array.dtype.kind in "OUT" and any(isinstance(x, str) for x in array):
        array = array[:, None]
    if array.dtype == object and not any(isinstance(value, str) for value in array.flat):
        with suppress(TypeError, ValueError, OverflowError):
            array = array.astype(float)
    if _is_numeric(array) and array.ndim == 2 and array.size:
        return array
    return check_array(array, dtype=None, ensure_all_finite=False, input_name="X")
