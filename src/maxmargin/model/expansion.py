"""The kernel expansion f(x) = Σⱼ βⱼ K(zⱼ, x) + b of a fitted model, and its evaluation on the CPU.

The points zⱼ are called centers. In an exact fit they are the support vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import Streamed, dense, row_squares
from maxmargin._native import linear
from maxmargin._types import Data, Floats
from maxmargin.kernels import Kernel, Linear
from maxmargin.kernels.base import bind, lowered
from maxmargin.tiles.expression import Program
from maxmargin.tiles.interface import WORK_PER_CALL, KernelRows, Tiles, overflow
from maxmargin.tiles.linear import distant_origin, moved
from maxmargin.tiles.native import NativeRows, NativeTiles
from maxmargin.tiles.python_kernel import BatchRows

#: The most numbers held for a batch of new samples, features and scores, which bounds memory.
_CELLS_PER_BATCH = 1 << 22
#: Below this many multiply-adds, a first pass in float32 saves less than it costs.
_WORTH_FLOAT32 = 2e7
#: A batch of at most this many samples would leave most SIMD lanes idle, so the centers fill the
#: lanes instead.
_FEW_SAMPLES = 2
#: The width of the margin in units of the score, from −1 to 1.
_MARGIN_WIDTH = 2.0
#: From this many outputs, they fill the SIMD lanes of the native product with w.
_MANY_OUTPUTS = 32
#: A sparse w is converted to CSR if that takes at most this many row pointers, or at most one for
#: each stored value. Hashed features could otherwise need far too many.
_MOST_POINTERS = 1 << 22
#: Centers are summed into w without a change of origin if that rounds a score by less than this.
_HARMLESS_NOISE = 1e-10
#: The centers at these quantiles of the cumulative |coefficient| are used to choose an origin.
_QUANTILES = (np.arange(15) + 0.5) / 15
#: w is summed in extended precision if its terms' norms add up to more than this times ‖w‖.
_MOST_CANCELLATION = 1e4
#: The most that a term loses when its coefficient underflows float32. Kernels that run in float32
#: stay under 1e25.
UNDERFLOW = 1e25 * 2.0**-149


@dataclass
class Expansion:
    """A model's functions, as weighted sums of kernel values.

    Output c at x is Σⱼ coefficients[j, c] K(centers[j], x) + intercepts[c].
    """

    kernel: Kernel
    centers: Data
    coefficients: sp.csc_array
    intercepts: Floats
    #: The store of `cached`: w, and the centers as packed for the tiles.
    _packed: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_packed": {}}

    @property
    def w(self) -> Any:
        """The weights of the features under the linear kernel, with a column for each output."""
        return self.cached("w", lambda: weights_of(self.centers, self.coefficients))

    def batches(self, X: Data, outputs: int = 0) -> Iterator[tuple[slice, Data]]:
        """Yield (slice, rows) for batches of X that are small enough to bound memory and time.

        `outputs` is how many numbers the caller holds for each row, if that is more than its
        scores.
        """
        count = X.shape[0]
        if count == 1:
            yield slice(None), X
            return
        width = 4 * X.nnz // count if sp.issparse(X) else math.prod(X.shape[1:])
        if sp.issparse(X) and count * X.shape[1] > _CELLS_PER_BATCH:
            width += self._dense_columns()
        step = _CELLS_PER_BATCH // (width + max(outputs, len(self.intercepts)) + 8)
        work = (width + 32) * max(self.centers.shape[0], 1)
        if not isinstance(self.kernel, Linear):
            step = min(step, max(int(3 * WORK_PER_CALL / work), 512))
        step, is_whole = max(step, 1), step >= count and not isinstance(X, Streamed)
        for start in range(0, count, step):
            yield slice(start, start + step), X if is_whole else X[start : start + step]

    def scores(self, X: Data, threads: int) -> Floats:
        """Return float64 scores of shape (len(X), outputs). A row's do not depend on its batch."""
        scores = np.empty((X.shape[0], len(self.intercepts)))
        for part, batch in self.batches(X):
            if self.centers.shape[0] == 0:
                scores[part] = 0.0
            elif isinstance(self.kernel, Linear):
                scores[part] = self._through_w(batch, threads)
            elif isinstance(rows := self._rows(threads, exact=False), BatchRows):
                scorer = self.cached("scorer", partial(rows.scorer, self.coefficients))
                scores[part] = scorer(batch, threads)
            else:
                own = rows.float64()
                scores[part] = self._sums(own, own.alongside(batch, threads), batch, threads)[0].T
        scores += self.intercepts
        if not np.isfinite(scores).all():
            raise overflow()
        return scores

    def _through_w(self, X: Data, threads: int) -> Floats:
        """Return X w, a linear kernel's scores without the intercepts."""
        w = self.w
        if sp.issparse(w) and w.shape[0] <= max(_MOST_POINTERS, w.nnz):
            w = self.cached("w by feature", self.w.tocsr)
        elif not sp.issparse(w):
            order: Any = "C" if sp.issparse(X) or w.shape[1] >= _MANY_OUTPUTS else "F"
            w = self.cached(("w", order), lambda: np.asarray(self.w, order=order))
        if sp.issparse(X) or sp.issparse(w):
            return dense(X @ w)
        # BLAS would round a row differently according to its place in the batch.
        if w.shape[1] < _MANY_OUTPUTS:
            return np.einsum("ik,ck->ic", X, w.T)
        X, scores = np.ascontiguousarray(X, float), np.empty((X.shape[0], w.shape[1]))
        linear.Rows.dense(X).times(w.ravel(), w.shape[1], scores.ravel(), threads)
        return scores

    def diagonal(self, X: Data, threads: int) -> Floats:
        """Return K(x, x) for each row of X."""
        bound = (bind(self.kernel, batch, threads, exact=False) for _, batch in self.batches(X))
        return np.concatenate([rows.diagonal() for rows in bound])

    def float32_scores(self, batch: Data, threads: int) -> tuple[Floats, Floats] | None:
        """Return scores computed in float32, and bounds on their errors.

        Both have shape (outputs, len(batch)). Return None if float32 has no useful error bound
        here, or would save no time.
        """
        count, size = batch.shape[0], self.centers.shape[0]
        if isinstance(self.kernel, Linear) or count < 32 or size == 0:
            return None
        for exact in (True, False):
            rows = self._rows(threads, exact=exact)
            if count * size * rows.cost < _WORTH_FLOAT32 or (own := rows.float32()) is None:
                return None
            if self.cached((own, "blurs"), partial(self._errors_exceed_margin, own, threads)):
                return None
            if (scores := self._bounded_scores(own, batch, threads)) is not None:
                return scores
        return None

    def _bounded_scores(
        self, own: Tiles, batch: Data, threads: int
    ) -> tuple[Floats, Floats] | None:
        """Return scores and error bounds from the centers' float32 tiles, `own`.

        Return None if the batch does not suit the layout of those tiles.
        """
        if (other := own.alongside(batch, threads)) is None:
            return None
        values, error = self._sums(own, other, batch, threads)
        values += self.intercepts[:, None]
        error *= other.rounding.scale
        error += other.rounding.floor * abs(self.coefficients).sum(axis=0)[:, None]
        error += UNDERFLOW * self.centers.shape[0]
        return values, error

    def _errors_exceed_margin(self, own: Tiles, threads: int) -> bool:
        """Return whether the median float32 error bound, on a few centers, exceeds the margin.

        That happens with a large C, and would leave most rows to be scored again in float64.
        """
        sample = self.centers[:: math.ceil(self.centers.shape[0] / 16)]
        scores = self._bounded_scores(own, sample, threads)
        return scores is not None and float(np.median(scores[1])) > _MARGIN_WIDTH

    def _dense_columns(self) -> int:
        """Return how many dense columns even a sparse row takes, when packed like the centers."""
        if isinstance(self.kernel, Linear) or self.centers.shape[0] == 0:
            return 0
        if not Program(lowered(self.kernel)).is_native:
            return 0
        rows = cast(NativeRows, self._rows(threads=1, exact=False))
        return sum(features.dense.shape[1] for features in rows.features)

    def _rows(self, threads: int, *, exact: bool) -> KernelRows:
        """Return the centers prepared for computing kernel values, which is done once."""
        return self.cached(exact, lambda: bind(self.kernel, self.centers, threads, exact=exact))

    def _sums(self, own: Tiles, other: Any, batch: Data, threads: int) -> tuple[Floats, Floats]:
        """Return Σⱼ βⱼ K(zⱼ, x) for a batch, and in float32 the Σⱼ |βⱼ K| that bounds its error.

        `own` has the centers' tiles and `other` the batch's. The shapes are (outputs, len(batch)).
        """
        values, mass = np.zeros((2, len(self.intercepts), batch.shape[0]))
        new, everyone = np.arange(batch.shape[0]), partial(np.arange, self.centers.shape[0])
        if len(new) <= _FEW_SAMPLES and isinstance(own, NativeTiles) and own.dtype is np.float64:
            many = self.cached((own, "few"), lambda: own.few_at_a_time(self.coefficients, threads))
            many.sums(other.sources(new), values, threads)
        else:
            sources = self.cached((own, "sources"), lambda: own.sources(everyone(), threads))
            coefficients = self.cached(
                (own, "coefficients"), lambda: own.coefficients(everyone(), self.coefficients)
            )
            other.targets(new, threads).accumulate(sources, coefficients, values, mass)
        return values, mass

    def cached(self, key: Any, make: Callable[[], Any]) -> Any:
        """Return the value cached under `key`, calling `make` the first time. Pickles omit it."""
        if key not in self._packed:
            self._packed[key] = make()
        return self._packed[key]


def weights_of(centers: Data, coefficients: sp.csc_array) -> Any:
    """Return w = Σⱼ coefficients[j] xⱼ, accurately even if the features are far from zero."""
    if centers.shape[0] == 0:
        return np.zeros((centers.shape[1], coefficients.shape[1]))
    outputs, values = coefficients.shape[1], coefficients.data
    column = np.arange(outputs).repeat(np.diff(coefficients.indptr))
    sizes = np.bincount(column, np.abs(values), outputs)
    # The origin must suit the centers that carry the weight, however many others hold a fill value.
    cumulative = np.bincount(coefficients.indices, np.abs(values), centers.shape[0]).cumsum()
    typical = centers[cumulative.searchsorted(_QUANTILES * cumulative[-1])]
    origin = distant_origin(typical, float(sizes.max()), _HARMLESS_NOISE)
    vectors = moved(centers, origin)
    w = (coefficients.T @ vectors).T
    with np.errstate(all="ignore"):
        lengths = np.abs(values) * np.sqrt(row_squares(vectors))[coefficients.indices]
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
