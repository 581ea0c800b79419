"""Data frames, dicts and records as tables."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils import check_array

from maxmargin._arrays import canonical_csr, check_structure
from maxmargin._require import require
from maxmargin._types import Data
from maxmargin.tables.cells import as_cell
from maxmargin.tables.column import Column, Numbers
from maxmargin.tables.encode.columns import Findings
from maxmargin.tables.encode.encoding import TableEncoding
from maxmargin.tables.table import Origin, Table


def features_for(encoding: TableEncoding, X: Any) -> Data:
    """Warns of gaps and unseen categories."""
    features = encoding.features(table_for(encoding, X), findings := Findings())
    for sentence in findings.describe():
        warnings.warn(sentence, UserWarning, stacklevel=4)
    return features


def table_for(encoding: TableEncoding, X: Any) -> Table:
    indexed = encoding.indexed
    return _frame_table(X) if indexed is None else _matrix_table(X, indexed.indices[0] == 0)


def column_of(values: Any) -> Column:
    if getattr(values, "dtype", None) == np.float64:
        return Column([Numbers(np.asarray(values))])
    return Column.of(map(as_cell, np.asarray(values, dtype=object)))


def _frame_table(X: Any) -> Table:
    X = _by_columns(X)
    names = list(X if isinstance(X, Mapping) else getattr(X, "column_names", X.columns))
    require(len(set(names)) == len(names), "X names a column twice. Rename one.")
    for name in names:
        require(np.ndim(X[name]) == 1, f"X[{name!r}] must be a column, as the others are.")
    columns = [column_of(X[name]) for name in names]
    require(len(set(map(len, columns))) == 1, "X needs columns, all of one length.")
    require(len(columns[0]) > 0, "X has no rows. Give at least one.")
    origin = Origin("X", unit="row", decimal=".")
    return Table(origin, [str(name).strip() for name in names], columns, np.arange(len(columns[0])))


def _by_columns(X: Any) -> Any:
    """A name that only some records have is a gap in the others."""
    if hasattr(X, "columns"):
        return X
    if isinstance(X, Mapping) and any(map(np.ndim, X.values())):
        return X
    records = [X] if hasattr(X, "keys") else X
    if not (isinstance(records, list | tuple) and all(hasattr(each, "keys") for each in records)):
        raise TypeError(
            "This model matches columns by name. Pass a data frame, a dict of columns, a dict for "
            f"one row or a list of those, not {type(X).__name__}."
        )
    rows = list(map(dict, records))
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _matrix_table(X: Any, zero_based: bool) -> Table:
    if sp.issparse(X):
        check_structure(X)
    X = canonical_csr(check_array(X, accept_sparse="csr"))
    if not zero_based:
        X = sp.hstack([sp.csr_array((X.shape[0], 1)), X], format="csr")
    return Table(Origin("X", unit="row"), [], [], np.arange(X.shape[0]), X)
