"""The design matrix X of a linear model, and the products with it that the solvers need."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from maxmargin import _blas
from maxmargin._arrays import as_native, sample_of
from maxmargin._idioms import lazy
from maxmargin._native import linear as native
from maxmargin._types import Data, Floats, Indices
from maxmargin.optim.control import Control

#: Data is stored as sparse if at most this fraction of it is non-zero.
_SPARSE_DENSITY = 0.3
#: Data with fewer entries stays dense, since converting it would gain little.
_LEAST_SPARSE_SIZE = 20_000
#: The rows from which the fraction of non-zeros is estimated.
_SAMPLE_ROWS = 16
#: How many multiplications BLAS does in the time of one in a sparse loop.
BLAS_SPEED = 16
#: Multiplications in a sparse loop between two looks at the clock.
_SLICE_WORK = 1e8
#: A copy of this many entries, even in extended precision, takes only tens of megabytes.
_SLICE_ENTRIES = 1e6
#: A block for BLAS has at least this many rows, to repay the call.
_BLOCK_ROWS = 1024
#: With few features, a block has more rows, up to about this many entries.
_BLOCK_ENTRIES = 2**17


def inner(a: Floats, b: Floats) -> float:
    """Return Σ aᵢbᵢ. BLAS would add in an order that depends on its threads."""
    return float(np.einsum("i,i", a.ravel(), b.ravel()))


def largest(values: Floats) -> float:
    """Return the largest absolute value, or 0 if there is none."""
    return float(np.abs(values).max(initial=0.0))


def _is_mostly_zero(X: np.ndarray) -> bool:
    return bool(np.count_nonzero(X != 0) <= _SPARSE_DENSITY * X.size)


class CompressedRows(NamedTuple):
    """The arrays of a canonical CSR matrix. SciPy's checks of them take as long as a small fit."""

    shape: tuple[int, int]
    data: Floats
    indices: Any
    indptr: Any


class Design:
    """A float64 matrix X, dense or canonical CSR. No result depends on `threads`."""

    def __init__(self, matrix: Data | CompressedRows, threads: int = 1) -> None:
        self.threads = threads
        self.n_rows: int = matrix.shape[0]
        self.n_features: int = matrix.shape[1]
        self.sparse = not isinstance(matrix, np.ndarray)
        if isinstance(matrix, np.ndarray):
            self.matrix = np.ascontiguousarray(matrix)
            self.rows = native.Rows.dense(self.matrix)
            #: The number of values that are stored.
            self.stored = matrix.size
            #: An estimate of the multiplications in `times`.
            self.product_work = matrix.size / 2 + self.n_rows
        else:
            self._arrays = (
                np.ascontiguousarray(matrix.data),
                np.ascontiguousarray(matrix.indices, np.int32),
                np.ascontiguousarray(matrix.indptr, np.int64),
            )
            self.rows = native.Rows.sparse(*self._arrays, self.n_features)
            self.stored = int(matrix.indptr[-1])
            self.product_work = self.stored + self.n_rows + self.n_features

    @classmethod
    def with_constant(cls, X: Data, constant: float, threads: int = 1) -> Design:
        """Copy X in dense or sparse form, as suits it, with a last column of `constant` unless 0.

        A dense X may have any real dtype. It is not copied if it needs no change.
        """
        n, d = X.shape
        shape = n, d + (constant != 0)
        if shape[1] >= 2**31:
            raise ValueError(f"X has {d:,} features, which is over 2³¹. Drop its empty columns.")
        if not isinstance(X, np.ndarray):
            given = cls(X)  # it owns the arrays that its rows view
            if given.stored <= _SPARSE_DENSITY * n * d:
                return cls(
                    CompressedRows(shape, *given.rows.with_constant(constant, threads)), threads
                )
            given.rows.expand(matrix := np.zeros(shape))
        elif X.size >= _LEAST_SPARSE_SIZE and _is_mostly_zero(sample_of(X, _SAMPLE_ROWS)):
            return cls(
                CompressedRows(shape, *native.compress(as_native(X), constant, threads)), threads
            )
        elif constant:
            matrix = np.empty(shape)
            matrix[:, :d] = X
        else:
            matrix = np.ascontiguousarray(X, np.float64)
        if constant:
            matrix[:, d] = constant
        return cls(matrix, threads)

    @lazy
    def matrix(self) -> Data:
        values, columns, starts = self._arrays
        # SciPy would copy the column indices to a wider type if the row starts had one.
        starts = starts.astype(sp.get_index_dtype(maxval=self.stored), copy=False)
        return sp.csr_array((values, columns, starts), (self.n_rows, self.n_features))

    @lazy
    def gram_work(self) -> float:
        """An estimate of the multiplications in `gram`."""
        if not self.sparse:
            return self.stored * (2 + self.n_features / (2 * BLAS_SPEED))
        lengths = np.diff(self._arrays[2]).astype(float)
        return inner(lengths, lengths) / 2

    def transposed(self) -> Design:
        return Design(self.matrix.T.tocsr() if self.sparse else self.matrix.T, self.threads)

    def block(self, rows: Indices, columns: Indices) -> Design:
        """Return these rows and columns, both distinct and in order. If that is all, copy none."""
        matrix = self.matrix if len(rows) == self.n_rows else self.matrix[rows]
        if len(columns) < self.n_features:  # indexing an array's columns would give Fortran order
            matrix = matrix[:, columns] if self.sparse else matrix.take(columns, axis=1)
        return self if matrix is self.matrix else Design(matrix, self.threads)

    def compact(self, rows: Indices) -> tuple[Design, Indices]:
        """Return these rows without the sparse columns that they leave empty, and those kept."""
        return Design(self.matrix[rows], self.threads).without_empty_columns()

    def without_empty_columns(self) -> tuple[Design, Indices]:
        """Return the matrix without its empty sparse columns, and the columns that are kept.

        The result takes over this design's arrays, and overwrites them.
        """
        if not (self.sparse and self.stored):
            return self, np.arange(self.n_features)
        kept = native.drop_empty_columns(self._arrays[1], self.n_features)
        return Design(CompressedRows((self.n_rows, len(kept)), *self._arrays), self.threads), kept

    @lazy
    def squared_row_norms(self) -> Floats:
        norms = np.empty(self.n_rows)
        self.rows.squared_norms(norms)
        return norms

    @lazy
    def column_norms(self) -> Floats:
        return np.sqrt(self.gram_diagonal(np.ones(self.n_rows)))

    def times(self, w: Floats) -> Floats:
        """Return X w, where w has one column or several."""
        scores = np.empty((self.n_rows, *w.shape[1:]))
        self.rows.times(w.ravel(), w[0].size, scores.ravel(), self.threads)
        return scores

    def transposed_times(self, beta: Floats) -> Floats:
        """Return Xᵀβ, where β has one column or several. A row whose β is zero costs nothing."""
        w = np.empty((self.n_features, *beta.shape[1:]))
        self.rows.transposed_times(beta.ravel(), beta[0].size, w.ravel(), self.threads)
        return w

    def slices(self) -> list[slice]:
        """Split the rows into runs that are small enough to copy."""
        size = int(self.n_rows * _SLICE_ENTRIES / self.product_work) + 1
        return [slice(first, first + size) for first in range(0, self.n_rows, size)]

    def gram_diagonal(self, weights: Floats) -> Floats:
        """Return the diagonal of Xᵀ diag(weights) X."""
        diagonal = np.empty(self.n_features)
        self.rows.gram_diagonal(weights, diagonal, self.threads)
        return diagonal

    def gram(self, weights: Floats, control: Control) -> Floats:
        """Return Xᵀ diag(weights) X, for weights ≥ 0. If time runs out, later rows are left out."""
        total = np.zeros((self.n_features, self.n_features))
        if not self.sparse:

            def square(rows: Indices) -> Floats:
                block = self.weighted_rows(rows, weights)
                return block.T @ block

            for term in _blas.in_order(square, self.blocks_in_use(weights), self.threads):
                total += term
                if control.out_of_time():
                    break
            return total
        values, columns, starts = self._arrays
        term = np.empty_like(total)
        size = int(self.n_rows * _SLICE_WORK / (self.gram_work + 1)) + 1
        for first in range(0, self.n_rows, size):
            rows = native.Rows.sparse(values, columns, starts[first : first + size + 1], len(term))
            rows.lower_gram(weights[first : first + size], term.ravel(), self.threads)
            total += term
            if control.out_of_time():
                break
        return total + np.tril(total, -1).T

    def blocks_in_use(self, weights: Floats) -> list[Indices]:
        """Return the rows whose weight is not zero, in blocks that suit BLAS."""
        used, size = np.flatnonzero(weights), max(_BLOCK_ROWS, _BLOCK_ENTRIES // self.n_features)
        return [used[first : first + size] for first in range(0, len(used), size)]

    def weighted_rows(self, rows: Indices, weights: Floats) -> Floats:
        """Return √weightᵢ xᵢ for each of `rows`, as a dense matrix."""
        block = self.matrix[rows].toarray() if self.sparse else self.matrix[rows]
        block *= np.sqrt(weights[rows])[:, None]
        return block
