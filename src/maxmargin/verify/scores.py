"""A model's scores on its training rows by the reference kernels, with their rounding errors."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin import _blas
from maxmargin._arrays import dense
from maxmargin._types import Data, Floats, Indices
from maxmargin.formulations.base import Task
from maxmargin.kernels import FromFeatures, Kernel, Linear
from maxmargin.kernels.base import lowered
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.model.fitted import FittedModel
from maxmargin.tiles.expression import Program
from maxmargin.verify.reference import ROUNDOFF, Rounded, diagonal, formula, one_rounding

#: The shape (rows, support vectors) of a block of kernel values: small enough for the CPU's cache.
_BLOCK_SHAPE = 128, 256
#: Up to this many outputs, a dense product with the coefficients is faster than a sparse one.
_MOST_DENSE_OUTPUTS = 32
#: Up to this many coefficients are kept dense, since SciPy is slow to select a few columns.
_MOST_DENSE_COEFFICIENTS = 1 << 18


class KernelScores:
    """The scores Σⱼ coefficients[j] K(X[support[j]], ·), with a column for each output.

    The kernel is computed in the precision of X, and summed in that of the coefficients.
    """

    def __init__(
        self, kernel: Kernel, X: Data, support: Indices, coefficients: sp.csc_array, threads: int
    ) -> None:
        self._formula, self._count = formula(kernel, X), X.shape[0]
        is_small = len(support) * coefficients.shape[1] <= _MOST_DENSE_COEFFICIENTS
        self._support, self._coefficients = (
            support,
            coefficients.toarray("F") if is_small else coefficients,
        )
        # A user's function may not be thread-safe, and BLAS is left unrestricted for it.
        self._is_native = Program(lowered(kernel)).is_native
        self._threads = threads if self._is_native else 1

    def diagonal(self) -> Rounded:
        return _in_float64(diagonal(self._formula, self._count))

    def at(self, rows: Indices, outputs: Indices) -> Rounded:
        """Return the scores of these rows and outputs, of shape (len(rows), len(outputs))."""
        chosen, (height, width) = self._coefficients[:, outputs], _BLOCK_SHAPE
        is_dense = len(outputs) <= _MOST_DENSE_OUTPUTS
        chosen = np.ascontiguousarray(dense(chosen)) if is_dense else sp.csr_array(chosen)
        parts = [slice(left, left + width) for left in range(0, len(self._support), width)]
        blocks = [(self._support[part], chosen[part], abs(chosen[part])) for part in parts]

        def score_rows(top: int) -> Floats:
            own = rows[top : top + height]
            total, error = np.zeros((2, len(own), len(outputs)), np.longdouble)
            for vectors, coefficients, sizes in blocks:
                K = self._formula(own, vectors)
                total += K.value @ coefficients
                error += (K.error + one_rounding(K.value)) @ sizes
            return np.array([total, error], dtype=np.float64)

        with _blas.one_thread() if self._is_native else nullcontext():
            batches = list(_blas.in_order(score_rows, range(0, len(rows), height), self._threads))
        return Rounded(*np.concatenate(batches, axis=1))


class LinearScores:
    """The scores Σⱼ coefficients[j] ⟨X[support[j]], ·⟩, through w, on the rows minus `origin`.

    For features far from zero, the sums as stated cancel beyond any precision (for a timestamp,
    1e18 against 1). So if the problem does not depend on the origin (`movable`), the rows are
    measured from each column's median.
    """

    def __init__(
        self, X: Data, support: Indices, coefficients: sp.csc_array, *, movable: bool
    ) -> None:
        self.origin = _medians(X) if movable else np.zeros(X.shape[1])
        self._X = X - _repeated(self.origin, X)
        vectors = X[support].astype(np.longdouble) - _repeated(self.origin, X[support])
        #: One column for each output.
        self.w = dense(vectors.T @ coefficients).astype(np.float64)
        terms = dense(abs(vectors).T @ abs(coefficients)).astype(np.float64)
        self._w_error = 2 * np.abs(self.w) + float(np.finfo(np.longdouble).eps / ROUNDOFF) * terms

    def diagonal(self) -> Rounded:
        return Rounded.once((self._X * self._X).sum(axis=1))

    def at(self, rows: Indices, outputs: Indices) -> Rounded:
        X = self._X[rows]
        with _blas.one_thread():
            return Rounded(X @ self.w[:, outputs], abs(X) @ self._w_error[:, outputs])


Scores = KernelScores | LinearScores


def scores_of(
    model: FittedModel[Any], X: Data, centers: Indices, threads: int, *, movable: bool
) -> Scores:
    """Return the scores of a model whose centers are X[centers]. `LinearScores` takes `movable`."""
    if isinstance(model.kernel, Linear):
        return LinearScores(X, centers, model.expansion.coefficients, movable=movable)
    return KernelScores(model.kernel, X, centers, model.expansion.coefficients, threads)


class OutputSums:
    """Each output's Kβ on the rows of its problem. A group is scored only in its own outputs."""

    def __init__(self, task: Task, scores: Scores) -> None:
        # Every group is in the same number of outputs, and each of those has a column of the table.
        uses = task.outputs.ravel().argsort(kind="stable").reshape(len(task.groups), -1)
        self._columns, self._first_groups = np.empty(task.outputs.shape, int), task.outputs[:, 0]
        self._columns.flat[uses.ravel()] = np.arange(uses.size) % uses.shape[1]
        self._groups = np.zeros(len(task.weight), int)
        self._table = np.zeros((2, len(task.weight), uses.shape[1]))
        for group, rows in enumerate(task.groups):
            found = scores.at(rows, uses[group] // task.outputs.shape[1])
            self._groups[rows], self._table[:, rows] = group, (found.value, found.error)

    def at(self, rows: Indices, outputs: Indices | int) -> Rounded:
        """Return the sum of each row in its output."""
        sides = (self._groups[rows] != self._first_groups[outputs]).astype(int)
        return Rounded(*self._table[:, rows, self._columns[outputs, sides]])


def in_extended_precision(
    model: FittedModel[Any], X: Data, centers: Indices, threads: int
) -> KernelScores:
    """Return scores that are summed in extended precision, with the kernel in it too if it can be.

    In float64 the roundings of repeated rows add up to more than the sums' error allows for.
    """
    kernel, coefficients = model.kernel, model.expansion.coefficients.astype(np.longdouble)
    is_table = getattr(X, "dtype", None) == np.float64 and X.ndim == 2
    parts = [kernel, *kernel.get_params().values()]
    calls_user = any(isinstance(each, FromFeatures | Precomputed) for each in parts)
    if is_table and not calls_user and Program(lowered(kernel)).is_native:
        X = X.astype(np.longdouble)
    return KernelScores(kernel, X, centers, coefficients, threads)


def _in_float64(found: Rounded) -> Rounded:
    """Round the values to float64, and add that rounding to their errors."""
    value = found.value.astype(np.float64)
    return Rounded(value, (found.error + abs(value - found.value) / ROUNDOFF).astype(np.float64))


def _medians(X: Data) -> Floats:
    """Return each column's lower median, or zero for a sparse column that is half empty or more."""
    if not sp.issparse(X):
        return np.quantile(X, 0.5, axis=0, method="lower")
    medians = np.zeros(X.shape[1])
    filled = np.flatnonzero(2 * np.bincount(X.indices) > X.shape[0])
    medians[filled] = _medians(X[:, filled].toarray())
    return medians


def _repeated(row: Floats, like: Data) -> Data:
    """Return `row` in a form that can be subtracted from every row of `like`."""
    if not sp.issparse(like):
        return row
    return sp.csr_array(np.ones((like.shape[0], 1))) @ sp.csr_array(row[None])
