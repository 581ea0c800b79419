"""The weights w = Σⱼ βⱼ xⱼ of a model with the linear kernel, and its scores X w."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import dense, row_squares
from maxmargin._idioms import lazy
from maxmargin._native import engine
from maxmargin._types import Data, Floats
from maxmargin.tiles.linear import distant_origin, moved
from maxmargin.tiles.rounding import FLOAT64

#: From this many outputs, they fill the SIMD lanes of the native product.
_MANY_OUTPUTS = 4
#: A sparse w of at most this many entries is made dense for sparse rows, which is far quicker.
_MOST_DENSE_ENTRIES = 1 << 18
#: A larger one is converted to CSR if that takes at most this many row pointers, or at most one for
#: each stored value. Hashed features could otherwise need far too many.
_MOST_POINTERS = 1 << 22
#: Centers are summed into w without a change of origin if that rounds a score by less than this.
_HARMLESS_NOISE = 1e-10
#: The centers at these quantiles of the cumulative |coefficient| are used to choose an origin.
_QUANTILES = (np.arange(15) + 0.5) / 15
#: w is summed in extended precision if its terms' norms add up to more than this times ‖w‖.
_MOST_CANCELLATION = 1e4


class LinearScorer:
    """Computes X w, so that a row's scores do not depend on its batch, as with BLAS they would."""

    def __init__(self, w: Any) -> None:
        self._w = w

    def __call__(self, X: Data, threads: int) -> Floats:
        if sp.issparse(X):
            return dense(X @ self._for_sparse_rows)
        if sp.issparse(self._w):
            return dense(X @ self._by_feature)
        if self._w.shape[1] < _MANY_OUTPUTS:
            return np.einsum("ik,ck->ic", X, self._by_output)
        self._packed.times(X, scores := np.empty((len(X), self._w.shape[1])), threads)
        return scores

    @lazy
    def _for_sparse_rows(self) -> Any:
        if sp.issparse(self._w) and math.prod(self._w.shape) > _MOST_DENSE_ENTRIES:
            return self._by_feature
        return np.ascontiguousarray(dense(self._w))

    @lazy
    def _by_feature(self) -> Any:
        w = self._w
        return w.tocsr() if w.shape[0] <= max(_MOST_POINTERS, w.nnz) else w

    @lazy
    def _by_output(self) -> Floats:
        return np.ascontiguousarray(self._w.T)

    @lazy
    def _packed(self) -> Any:
        return engine.Weights(self._w)


def weights_of(centers: Data, coefficients: sp.csc_array) -> Any:
    """Return w = Σⱼ coefficients[j] xⱼ, accurately even if the features are far from zero."""
    if centers.shape[0] == 0:
        return np.zeros((centers.shape[1], coefficients.shape[1]))
    outputs, values = coefficients.shape[1], coefficients.data
    magnitudes, starts = np.abs(values), coefficients.indptr
    column = np.arange(outputs).repeat(starts[1:] - starts[:-1])
    sizes, squares = np.bincount(column, magnitudes, outputs), row_squares(centers)
    size, origin, vectors = float(sizes.max()), None, centers
    if FLOAT64 * size * float(squares.max()) > _HARMLESS_NOISE:
        # The origin must suit the centers that carry the weight, however many hold a fill value.
        cumulative = np.bincount(coefficients.indices, magnitudes, centers.shape[0]).cumsum()
        typical = centers[cumulative.searchsorted(_QUANTILES * cumulative[-1])]
        if (origin := distant_origin(typical, size, _HARMLESS_NOISE)) is not None:
            squares = row_squares(vectors := moved(centers, origin))
    w = (coefficients.T @ vectors).T
    with np.errstate(all="ignore"):
        lengths = magnitudes * np.sqrt(squares)[coefficients.indices]
        terms = np.bincount(column, lengths, outputs)
        cancels = not (terms <= _MOST_CANCELLATION * np.sqrt(row_squares(w.T))).all()
    if cancels:
        w = (coefficients.T @ moved(centers.astype(np.longdouble), origin)).T.astype(np.float64)
    if origin is None:
        return w
    # A sum that should be zero is only rounding, which a distant origin would magnify.
    sums = np.bincount(column, values, outputs)
    sums = np.where(np.abs(sums) > 1e-9 * sizes, sums, 0)
    return dense(w) + np.outer(origin, sums) if sums.any() else w
