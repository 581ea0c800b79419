"""The encoder of a matrix of numbers, whose columns are known by position and handled together."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import CELLS_AT_ONCE, canonical_csr, dense, entry_rows, sample_of
from maxmargin._idioms import lazy, require
from maxmargin._types import Data, Floats, Indices
from maxmargin.tables import limits
from maxmargin.tables.cells import quote
from maxmargin.tables.encode.columns import LARGEST_VALUE, Findings, automatic_center, median
from maxmargin.tables.read.libsvm_data import select_features, used_indices
from maxmargin.tables.table import Table

#: A detector keeps the empty columns of a sparse matrix up to this width, since a model lists them.
_MOST_EMPTY_COLUMNS = 1 << 18
#: However wide the matrix, the median of a column with no missing value comes from this many rows.
_LEAST_SAMPLE_ROWS = 1000


@dataclass(frozen=True)
class MatrixFeatures:
    """A matrix's columns, unscaled, less the constant ones, with missing values filled.

    A column that had missing values in training is followed by an indicator of them.
    """

    kind: ClassVar[str] = "matrix"
    #: The number of the matrix's columns.
    width: int
    #: The columns in use, counted from 0.
    indices: tuple[int, ...]
    #: The value for a missing one, in each column in use. Empty if the matrix was sparse: it is 0.
    fills: tuple[float, ...] = ()
    #: The positions in `indices` of the columns that have an indicator.
    indicated: tuple[int, ...] = ()
    #: What is subtracted from each column in use, after filling. Empty if that is nothing.
    centers: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        require(self.indices and self.width <= limits.MAX_FEATURE_INDEX, "has no valid width")
        for listed, end in ((self.indices, self.width), (self.indicated, len(self.indices))):
            require((np.diff([-1, *listed, end]) > 0).all(), "indices must rise, within range")
        require(len(self.fills) in (0, len(self.indices)), "needs one fill for each index")
        require(len(self.centers) in (0, len(self.fills)), "needs one center for each fill")

    @classmethod
    def learned(
        cls, table: Table, weights: Floats | None, *, detects: bool = False
    ) -> "MatrixFeatures":
        """Learn the encoder from a training table's matrix.

        `detects` keeps the constant columns, and centers none.
        """
        X = table.matrix
        if sp.issparse(X):
            _check_range(table, X, LARGEST_VALUE)
            used = used_indices(X if X.data.all() else X != 0)
            used = used if len(used) else np.arange(1)
            used = np.arange(X.shape[1]) if detects and X.shape[1] <= _MOST_EMPTY_COLUMNS else used
            indicated = used.searchsorted(np.unique(X.indices[np.isnan(X.data)]))
            return cls(X.shape[1], tuple(used.tolist()), (), tuple(indicated.tolist()))
        low, high = np.fmin.reduce(X).astype(float), np.fmax.reduce(X).astype(float)
        if (np.fmax(-low, high) > LARGEST_VALUE).any():
            _check_range(table, X, LARGEST_VALUE)
        has_missing = np.isnan(X.min(axis=0)) & ~np.isnan(low)
        varies = (low <= high if detects else low < high) | has_missing
        used = np.flatnonzero(varies) if varies.any() else np.arange(1)
        # In a column that training found complete, the median is seldom needed.
        rows = sample_of(np.arange(len(X)), max(CELLS_AT_ONCE // len(used), _LEAST_SAMPLE_ROWS))
        sample = np.nan_to_num(X[rows][:, used].astype(float))
        fills = median(sample, None if weights is None else weights[rows])
        for at in (indicated := np.flatnonzero(has_missing[used])):
            is_known = ~np.isnan(values := X[:, used[at]].astype(float))
            fills[at] = median(values[is_known], None if weights is None else weights[is_known])
        parts = (tuple(each.tolist()) for each in (used, fills, indicated))
        centers = tuple(
            automatic_center(X[:, at], weights, len(used)) for at in used if not detects
        )
        return replace(cls(X.shape[1], *parts), centers=centers if any(centers) else ())

    @property
    def is_sparse(self) -> bool:
        return not self.fills

    @lazy
    def columns(self) -> Indices:
        """`indices` as an array."""
        return np.array(self.indices)

    @lazy
    def _fills(self) -> Floats:
        return np.array(self.fills)

    @lazy
    def _centers(self) -> Floats:
        return np.array(self.centers)

    @lazy
    def owners(self) -> Indices:
        """For each feature, the position in `indices` of the column that it comes from."""
        return np.sort(np.append(np.arange(len(self.indices)), self.indicated).astype(np.intp))

    @lazy
    def is_indicator(self) -> np.ndarray:
        """A mask of the features that indicate missing values."""
        return np.diff(self.owners, prepend=-1) == 0

    @property
    def feature_names(self) -> list[str]:
        features = zip(self.columns[self.owners].tolist(), self.is_indicator.tolist(), strict=True)
        return [f"{index}{' (missing)' * is_indicator}" for index, is_indicator in features]

    def encode(self, table: Table, findings: Findings, target: str | None) -> Data:
        """Return the features, which are sparse if the training matrix was.

        A table with named columns is taken by position, less its column `target`.
        """
        X = self._matrix_of(table, target)
        if sp.issparse(X) or self.is_sparse:
            X = X if len(self.indices) == X.shape[1] == self.width else self._selected(X)
            X = canonical_csr(X) if self.is_sparse else dense(X)
        else:
            X = X if len(self.indices) == self.width else X.take(self.columns, axis=1)
            X = np.require(X, np.float64, ["C", "A"])
        with np.errstate(over="ignore", invalid="ignore"):
            is_complete = np.isfinite((X.data if self.is_sparse else X).sum())
        if is_complete and not self.indicated:
            return X - self._centers if self.centers else X
        _check_range(table, X, np.finfo(float).max, self.columns)
        X, is_missing = self._filled(X)
        counts = np.asarray(is_missing.sum(axis=0))
        finding = f"Filled missing values in {{}} with {'0' if self.is_sparse else 'the median'}"
        for at in np.flatnonzero(counts):
            findings.add(finding, int(counts[at]), column=str(self.indices[at]))
        parts = [X - self._centers if self.centers else X, is_missing[:, list(self.indicated)]]
        order = np.append(np.arange(X.shape[1]), self.indicated).argsort(kind="stable")
        if self.is_sparse:
            return canonical_csr(sp.hstack(parts, format="csr")[:, order])
        return np.hstack(parts).take(order, axis=1)

    def missing_masks(self, table: Table, target: str | None) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each column in use that has missing values, with a mask of those rows."""
        X = self._matrix_of(table, target)
        with np.errstate(over="ignore", invalid="ignore"):
            suspects = np.flatnonzero(np.isnan(np.asarray(X.sum(axis=0)).ravel()))
        for index in np.intersect1d(suspects, self.columns):
            yield str(index), np.isnan(dense(X[:, [index]])[:, 0])

    def _selected(self, X: Data) -> Data:
        return select_features(canonical_csr(X), self.columns)

    def _filled(self, X: Data) -> tuple[Data, Data]:
        """Return X with its missing values filled, and a mask of those, both in the form of X."""
        if not self.is_sparse:
            return np.where(is_missing := np.isnan(X), self._fills, X), is_missing
        filled, mask = X.copy(), X.copy()
        filled.data, mask.data = np.nan_to_num(X.data), 1.0 * np.isnan(X.data)
        mask.eliminate_zeros()
        return filled, mask

    def _matrix_of(self, table: Table, target: str | None) -> Data:
        """Return the table's numbers as a matrix. In LIBSVM text, column j has the index j + 1."""
        if table.matrix is not None:
            width = table.matrix.shape[1]
            require(width == self.width, f"X has {width} columns, and the model takes {self.width}")
            return table.matrix
        if (X := table.sparse) is not None:
            require(
                X.indices.all(),
                f"{table.origin.name} has the feature index 0, and the model takes column j of its "
                "matrix from the index j + 1; write the file with indices from 1",
            )
            return sp.csr_array((X.data, X.indices - 1, X.indptr), X.shape)
        names = [name for name in table.names if name != target and name not in table.origin.index]
        if len(names) != self.width:
            raise ValueError(
                f"the model was fitted on a matrix of {self.width:,} columns, and "
                f"{table.origin.name} has {len(names):,}; give just those, in the same order"
                + (f", and name any target {quote(target)}" if target else "")
            )
        X = np.zeros((len(table), self.width))
        for index in self.indices:
            X[:, index] = table.numbers(names[index])
        return X


def _check_range(table: Table, X: Data, largest: float, columns: Indices | None = None) -> None:
    """Raise if a value is beyond ±`largest`. `columns` has the table's column for each of X's."""
    is_beyond = np.abs(X.data if sp.issparse(X) else X) > np.float64(largest)
    if not is_beyond.any():
        return
    at = int(is_beyond.argmax())
    row, column = (entry_rows(X)[at], X.indices[at]) if sp.issparse(X) else divmod(at, X.shape[1])
    raise ValueError(
        f"{table.origin.at(table.lines[row])}, column "
        f"{column if columns is None else columns[column]}: {X[row, column]:g} is infinite or too "
        "large; correct it, or make it NaN if it is missing"
    )
