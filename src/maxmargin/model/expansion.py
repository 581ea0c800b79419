"""The kernel expansion f(x) = Σⱼ βⱼ K(zⱼ, x) + b of a fitted model, and its evaluation on the CPU.

The points zⱼ are called centers. In an exact fit they are the support vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import Streamed
from maxmargin._idioms import lazy
from maxmargin._types import Data, Floats
from maxmargin.kernels import Kernel, Linear
from maxmargin.kernels.base import bind, lowered, sample_form_of
from maxmargin.kernels.samples import SampleForm
from maxmargin.model.linear_weights import LinearScorer, weights_of
from maxmargin.tiles.expression import Program
from maxmargin.tiles.interface import WORK_PER_CALL, KernelRows, require_finite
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

    @lazy
    def takes_tables(self) -> bool:
        """Whether new samples must be a table of finite numbers. A composite is slow to tell."""
        return self.centers.ndim == 2 and sample_form_of(self.kernel) is SampleForm.STRICT

    def batches(self, X: Data, outputs: int = 0) -> Iterable[tuple[slice, Data]]:
        """Return (slice, rows) for batches of X that are small enough to bound memory and time.

        `outputs` is how many numbers the caller holds for each row, if that is more than its
        scores.
        """
        count = X.shape[0]
        if count == 1:
            return [(slice(None), X)]
        width = 4 * X.nnz // count if sp.issparse(X) else math.prod(X.shape[1:])
        if sp.issparse(X) and count * X.shape[1] > _CELLS_PER_BATCH:
            width += self._dense_columns()
        step = _CELLS_PER_BATCH // (width + max(outputs, len(self.intercepts)) + 8)
        work = (width + 32) * max(self.centers.shape[0], 1)
        if not isinstance(self.kernel, Linear):
            step = min(step, max(int(3 * WORK_PER_CALL / work), 512))
        if step >= count > 0 and not isinstance(X, Streamed):
            return [(slice(0, count), X)]
        parts = (slice(start, start + max(step, 1)) for start in range(0, count, max(step, 1)))
        return ((part, X[part]) for part in parts)

    def scores(self, X: Data, threads: int) -> Floats:
        """Return float64 scores of shape (len(X), outputs). A row's do not depend on its batch."""
        scores = np.empty((X.shape[0], len(self.intercepts)))
        for part, batch in self.batches(X):
            scores[part] = self.batch_scores(batch, threads)
        return scores

    def batch_scores(self, batch: Data, threads: int) -> Floats:
        """Return the `scores` of one of the `batches`, in whichever order they lie in memory."""
        scorer = self._packed.get("scorer") or self.cached("scorer", partial(self._scorer, threads))
        scores = scorer(batch, threads)
        scores += self.intercepts
        return require_finite(scores)

    def _scorer(self, threads: int) -> Callable[[Data, int], Floats]:
        """Return the function of a batch and threads that gives the scores less the intercepts."""
        outputs = len(self.intercepts)
        if self.centers.shape[0] == 0:
            return lambda batch, _: np.zeros((batch.shape[0], outputs))
        if isinstance(self.kernel, Linear):
            return LinearScorer(self.w)
        if isinstance(rows := self._rows(threads, exact=False), BatchRows):
            return rows.scorer(self.coefficients)
        assert isinstance(rows, NativeRows)
        if (counting := rows.counting_tiles()) is not None:
            return _TileSums(counting, self.coefficients, rows)
        return _TileSums(rows.float64(), self.coefficients)

    def takes_bytes(self) -> bool:
        """Return whether bool and uint8 samples may be scored as they are, without conversion."""

        def decide() -> bool:
            if (
                isinstance(self.kernel, Linear)
                or sample_form_of(self.kernel) is not SampleForm.STRICT
            ):
                return False
            program = Program(lowered(self.kernel))
            return program.is_native and not any(term.maps for term in program.terms)

        return bool(self.cached("takes bytes", decide))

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
        if count < 32 or size == 0 or isinstance(self.kernel, Linear):
            return None
        for exact in (True, False):
            rows = self._rows(threads, exact=exact)
            if not isinstance(rows, NativeRows) or count * size * rows.cost < _WORTH_FLOAT32:
                return None
            if (own := rows.float32()) is None:
                return None
            if self.cached((own, "blurs"), partial(self._errors_exceed_margin, own, threads)):
                return None
            if (scores := self._bounded_scores(own, batch, threads)) is not None:
                return scores
        return None

    def _bounded_scores(
        self, own: NativeTiles, batch: Data, threads: int
    ) -> tuple[Floats, Floats] | None:
        """Return scores and error bounds from the centers' float32 tiles, `own`.

        Return None if the batch does not suit the layout of those tiles.
        """
        if (other := own.alongside(batch, threads)) is None:
            return None
        sums = self.cached((own, "sums"), lambda: _TileSums(own, self.coefficients))
        values, error = sums.with_mass(other, batch.shape[0], threads)
        values += self.intercepts[:, None]
        error *= other.rounding.scale
        error += other.rounding.floor * sums.sizes[:, None]
        error += UNDERFLOW * self.centers.shape[0]
        return values, error

    def _errors_exceed_margin(self, own: NativeTiles, threads: int) -> bool:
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
        return sum(each.layout.bit_width or len(each.layout.center) for each in rows.features)

    def _rows(self, threads: int, *, exact: bool) -> KernelRows:
        """Return the centers prepared for computing kernel values, which is done once."""
        return self.cached(exact, lambda: bind(self.kernel, self.centers, threads, exact=exact))

    def cached(self, key: Any, make: Callable[[], Any]) -> Any:
        """Return the value cached under `key`, calling `make` the first time. Pickles omit it."""
        if key not in self._packed:
            self._packed[key] = make()
        return self._packed[key]


class _TileSums:
    """The sums Σⱼ βⱼ K(zⱼ, x) over centers that have tiles. Each packing is made on first use."""

    def __init__(
        self, tiles: NativeTiles, coefficients: sp.csc_array, rows: NativeRows | None = None
    ) -> None:
        """If the tiles count bits, the centers' `rows` serve for batches that are not binary."""
        self._tiles, self._coefficients, self._rows = tiles, coefficients, rows
        self._everyone = np.arange(coefficients.shape[0])
        self._sources: Any = None
        self._few_at_a_time: Any = None

    def __call__(self, batch: Data, threads: int) -> Floats:
        """Return the sums for a batch from float64 tiles, with a column for each output."""
        own, count = self._tiles, batch.shape[0]
        if (other := own.alongside(batch, threads)) is None:
            return self._plain(batch, threads)
        values = np.zeros((self._coefficients.shape[1], count))
        if count > _FEW_SAMPLES:
            self._add(other, threads, values)
            return values.T
        if self._few_at_a_time is None:
            self._few_at_a_time = own.few_at_a_time(self._coefficients, threads)
        self._few_at_a_time.sums(other.sources(np.arange(count)), values, threads)
        return values.T

    def with_mass(self, other: NativeTiles, count: int, threads: int) -> tuple[Floats, Floats]:
        """Return the sums for `other`'s `count` rows, and the Σⱼ |βⱼ K| that bounds their error.

        Both have a row for each output.
        """
        values, mass = np.zeros((2, self._coefficients.shape[1], count))
        self._add(other, threads, values, mass)
        return values, mass

    def _add(
        self, other: NativeTiles, threads: int, values: Floats, mass: Floats | None = None
    ) -> None:
        if self._sources is None:
            self._sources = self._tiles.sources(self._everyone, threads)
        targets = other.targets(np.arange(values.shape[1]), threads)
        targets.accumulate(self._sources, self._packed_coefficients, values, mass)

    @lazy
    def sizes(self) -> Floats:
        """Each output's Σⱼ |βⱼ|."""
        return abs(self._coefficients).sum(axis=0)

    @lazy
    def _plain(self) -> _TileSums:
        assert self._rows is not None
        return _TileSums(self._rows.float64(), self._coefficients)

    @lazy
    def _packed_coefficients(self) -> Any:
        return self._tiles.coefficients(self._everyone, self._coefficients)
