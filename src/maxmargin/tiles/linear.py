"""Tiles of the linear kernel, whose products go through w = Xᵀβ and cost only the non-zeros."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin import _blas
from maxmargin._arrays import (
    column_medians,
    dense,
    largest,
    located,
    row_squares,
    sample_of,
)
from maxmargin._idioms import lazy
from maxmargin._native import linear as native
from maxmargin._types import Data, Floats, Indices
from maxmargin.tiles import interface as tiles
from maxmargin.tiles.expression import Program, Term
from maxmargin.tiles.features import MEDIAN_ROWS
from maxmargin.tiles.native import NativeRows
from maxmargin.tiles.rounding import FLOAT64, Rounding, roundings_of

#: The rows from which the fraction of non-zeros is estimated.
_SAMPLE_ROWS = 256
#: Below this fraction of non-zeros, products are faster in CSR form.
_SPARSE_FRACTION = 0.25
#: A sparse sample of up to this many cells is quicker to search once it is dense.
_FEW_CELLS = 1 << 16


def origin_of(X: Data) -> Floats:
    """Return a typical value for each column that is mostly non-zero, and zero for the others.

    It is the median of a sample, which no outlier moves, and which cancels a constant column
    exactly.
    """
    sample = sample_of(X, _SAMPLE_ROWS)
    sample = dense(sample) if math.prod(sample.shape) <= _FEW_CELLS else sample
    filled = np.flatnonzero(2 * (sample != 0).sum(axis=0) > sample.shape[0])
    origin = np.zeros(X.shape[1])
    origin[filled] = column_medians(sample_of(sample, MEDIAN_ROWS)[:, filled])
    return origin


def distant_origin(X: Data, beta_size: float, harmless: float) -> Floats | None:
    """Return the origin to subtract from X, or None if centering is not needed.

    It is not needed if a sample suggests that Kβ is rounded by at most `harmless`, for any ‖β‖₁ up
    to `beta_size`, or that the origin is nearer to zero than most rows are.
    """
    squares = row_squares(sample_of(X, MEDIAN_ROWS))
    if FLOAT64 * beta_size * largest(squares) <= harmless:
        return None
    origin, short = origin_of(X), np.sort(squares)[len(squares) // 4]
    return origin if origin.any() and np.einsum("k,k", origin, origin) >= short / 2 else None


def centered(X: Data) -> tuple[Data, Floats]:
    """Return X minus its origin, and that origin. Each value is rounded only at its new size."""
    origin = origin_of(X)
    return moved(X, origin), origin


def moved(X: Data, origin: Floats | None) -> Data:
    """Return X minus `origin`. Sparse data stay sparse in the columns where that is zero."""
    if origin is None or not origin.any():
        return X
    if sp.issparse(X):
        return X - sp.csr_array(np.ones((X.shape[0], 1))) @ sp.csr_array(origin[None])
    return X - origin


class LinearRows(tiles.KernelRows, tiles.Tiles):
    """The linear kernel bound to the samples X. It serves as its own float64 tiles."""

    keeps_w = True
    dtype = np.float64

    def __init__(self, X: Data, threads: int) -> None:
        #: Computes individual kernel values, which SMO needs on a working set.
        self.pairwise = NativeRows(Program(Term("dot")), X, threads)
        self.size, self.cost = self.pairwise.size, self.pairwise.cost
        self._given = X

    @lazy
    def explicit(self) -> Data:
        """The features, in CSR or dense form according to which is faster."""
        X = self._given
        if sp.issparse(X):
            filled = X.nnz / max(math.prod(X.shape), 1)
        else:
            filled = np.mean(sample_of(X, _SAMPLE_ROWS) != 0)
        return (
            sp.csr_array(X) if filled < _SPARSE_FRACTION else np.ascontiguousarray(dense(X), float)
        )

    @lazy
    def rounding(self) -> Rounding:
        return Rounding(np.sqrt(self.diagonal()) * math.sqrt(FLOAT64))

    @lazy
    def dot_roundings(self) -> float:
        """How many roundings ⟨x, w⟩ counts as. A dense row has at least four partial sums."""
        X = self.explicit
        additions = np.diff(X.indptr).max(initial=0) if sp.issparse(X) else X.shape[1] // 4
        return 1 + roundings_of(int(additions))

    def diagonal(self) -> Floats:
        return self.pairwise.diagonal()

    def float64(self) -> tiles.Tiles:
        return self

    def native_tiles(self) -> Any:
        return self.pairwise.native_tiles()

    def gram(self, rows: Indices, threads: int, *, skip: bool = False) -> Floats:
        return self.pairwise.float64().gram(rows, threads)

    def targets(self, rows: Indices, threads: int, *, skip: bool = False) -> tiles.PackedTargets:
        return _LinearTargets(self, rows, threads)

    def sources(self, rows: Indices, threads: int = 1) -> Any:
        return self.explicit[rows]

    def coefficients(self, rows: Indices, values: tiles.Coefficients) -> Any:
        # The terms of w cancel, so it is summed in extended precision. What is left is the
        # rounding of each term, which adds up as a random walk.
        sizes = abs(values).T * self.rounding.scale[rows]
        extended = np.finfo(np.longdouble).eps / FLOAT64
        noise = 4 * np.sqrt((sizes * sizes).sum(axis=-1)) + extended * sizes.sum(axis=-1)
        return values, noise

    def alongside(self, X: Data, threads: int) -> tiles.Tiles:
        return LinearRows(X, threads)


class _LinearTargets(tiles.PackedTargets):
    def __init__(self, owner: LinearRows, rows: Indices, threads: int) -> None:
        self._owner, self._threads = owner, threads
        self._rows = np.ascontiguousarray(rows, np.int64)
        self._columns: Indices | None = None
        if sp.issparse(owner.explicit):
            X = owner.explicit[rows]
            # Hashed features can have far more columns than entries, and w has a number for each.
            self._columns = np.unique(X.indices) if X.shape[1] > X.size else None
            self._X = self._narrowed(X)

    @lazy
    def _X(self) -> Data:
        return self._owner.explicit[self._rows]

    def _narrowed(self, X: Data) -> Data:
        """Return X in only the columns that the targets use, if such a subset was chosen."""
        if self._columns is None:
            return X
        X = sp.csr_array(X)
        place, is_used = located(self._columns, X.indices)
        values = np.where(is_used, X.data, 0.0)
        return sp.csr_array((values, place, X.indptr), (X.shape[0], len(self._columns) + 1))

    def store(self, sources: Any, out: Floats) -> None:
        with _blas.one_thread(max(sources.size, self._X.size, out.size), numpy_only=True):
            product = self._narrowed(sources) @ self._X.T
        out[:, : len(self._rows)] = dense(product)

    def accumulate(self, sources: Any, coefficients: Any, values: Floats, mass: Floats) -> int:
        columns, size = coefficients
        X = self._owner.explicit
        if sp.issparse(X) or sp.issparse(sources) or columns.ndim > 1 or not values.size:
            w = dense(
                (self._narrowed(sources).T @ columns.astype(np.longdouble)).astype(np.float64)
            )
            with _blas.one_thread(self._X.size, numpy_only=True):
                values += (self._X @ w).T
        else:  # the targets are read in place, since a copy would take longer than the product
            w = np.empty(X.shape[1])
            native.Rows.dense(sources).compensated_transposed_times(columns, w)
            scores = np.empty(len(self._rows))
            native.Rows.dense(X).among(self._rows).times(w, 1, scores, self._threads)
            values += scores
        # ⟨x, w⟩ may cancel, so its error is bounded by ‖x‖ ‖w‖. The row's scale supplies ‖x‖.
        length = np.sqrt(FLOAT64 * (w * w).sum(axis=0))
        mass += np.asarray(size + self._owner.dot_roundings * length)[..., None]
        return len(self._rows)

    def cache(self, capacity: int, diagonal: Floats) -> Any:
        plain = self._owner.pairwise.float64()
        return plain.targets(self._rows, self._threads).cache(capacity, diagonal)
