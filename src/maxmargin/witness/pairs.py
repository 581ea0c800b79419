"""Sums over the features of pairs of rows, dense or sparse, one summand at a time."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import partial

import numpy as np
import scipy
import scipy.sparse as sp

from maxmargin._arrays import canonical_csr, dense
from maxmargin._types import Data, Floats, Indices
from maxmargin.witness.rounded import Rounded

#: The matrix between two sets of rows, which are named by their numbers.
Formula = Callable[[Indices, Indices], Rounded]
#: What a feature adds, which is never negative, and is zero between two zeros.
Summand = Callable[[Floats, Floats], Floats]

#: Sparse rows are made dense in the columns that about this many of their values occupy.
_VALUES_AT_ONCE = 512
#: A dot product is taken exactly once cancellation would multiply its rounding by more than this.
_MOST_LOSS = 1e4


def dots(X: Data) -> Formula:
    X = _in_used_columns(X)
    sizes = abs(X)

    def between(a: Indices, b: Indices) -> Rounded:
        return Rounded(dense(X[a] @ X[b].T), dense(sizes[a] @ sizes[b].T))

    return between


def sharp_dots(X: Data, rate: float) -> Formula:
    """`dots`, in exact fractions where rate × dot is large only in its terms, which cancel."""
    plain, X = dots(X), _in_used_columns(X)

    def between(a: Indices, b: Indices) -> Rounded:
        found = plain(a, b)
        for i, j in np.argwhere(
            abs(rate) * found.error > _MOST_LOSS * (1 + abs(rate * found.value))
        ):
            x, y = dense(X[[a[i], b[j]]])
            shared = np.flatnonzero((x != 0) & (y != 0))
            found.value[i, j] = sum(Fraction(x[k]) * Fraction(y[k]) for k in shared)
            found.error[i, j] = abs(found.value[i, j])
        return found

    return between


def squared_distances(X: Data) -> Formula:
    return sums(X, lambda x, y: (x - y) ** 2, _scipy_distance("sqeuclidean"))


def manhattan_distances(X: Data) -> Formula:
    return sums(X, lambda x, y: np.abs(x - y), _scipy_distance("cityblock"))


def _scipy_distance(metric: str) -> Summand:
    return partial(scipy.spatial.distance.cdist, metric=metric)


def sums(X: Data, summand: Summand, between_tables: Summand | None = None) -> Formula:
    """Σₖ summand(xₖ, yₖ). `between_tables` may give these sums faster for two dense tables."""
    X, of_tables = _in_used_columns(X), between_tables or partial(_by_columns, summand)
    # Added column by column, small terms are each rounded at the size of a large one before them.
    terms = np.diff(X.indptr).max(initial=1) if sp.issparse(X) else X.shape[1]
    roundings = 1.0 if between_tables else terms**0.5
    if not sp.issparse(X):
        return lambda a, b: Rounded(values := of_tables(X[a], X[b]), roundings * values)
    alone = sp.csr_array((summand(X.data, np.zeros(X.nnz)), X.indices, X.indptr), X.shape)
    height = max(_VALUES_AT_ONCE * X.shape[0] // max(X.nnz, 1), 1)

    def between(a: Indices, b: Indices) -> Rounded:
        values, right, right_alone = np.empty((len(a), len(b))), X[b].tocsc(), alone[b]
        for top in range(0, len(a), height):
            left = X[a[top : top + height]]
            columns, elsewhere = np.unique(left.indices), np.ones(X.shape[1])
            elsewhere[columns] = 0
            tables = (each[:, columns].toarray(order="C") for each in (left, right))
            values[top : top + height] = of_tables(*tables) + right_alone @ elsewhere
        return Rounded(values, roundings * values)

    return between


def _by_columns(summand: Summand, A: Floats, B: Floats) -> Floats:
    total = np.zeros((len(A), len(B)))
    for x, y in zip(A.T, np.ascontiguousarray(B.T), strict=True):
        total += summand(x[:, None], y)
    return total


def _in_used_columns(X: Data) -> Data:
    """Hashed features can have far more columns than values."""
    if not sp.issparse(X):
        return np.asarray(X, dtype=np.float64)
    X = canonical_csr(X)
    used, columns = np.unique(X.indices, return_inverse=True)
    return sp.csr_array((X.data, columns, X.indptr), (X.shape[0], max(len(used), 1)))
