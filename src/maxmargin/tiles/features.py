"""How the native tiles store one pairwise term's features. `forms` chooses their arithmetic.

Frequent columns are stored dense, and the rare columns of wide sparse data in CSR form. If the
values are small multiples of one step, the quantum, they are also stored as integers, the levels,
whose products are exact. If they are 0 and the quantum alone, the levels are packed bits.

A layout is guessed from a sample, since a poor one costs only speed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import canonical_csr, column_medians, located, sample_of
from maxmargin._idioms import lazy
from maxmargin._native import engine
from maxmargin._types import Data, Floats, Indices, record
from maxmargin.tiles import bits

#: The dense columns may take this many cells per non-zero of the data, or 3 times its memory.
_CELLS_PER_NONZERO = 4.5
#: Below this many cells all columns are dense, so that small sparse and dense fits are identical.
_ALL_DENSE_CELLS = 1 << 17
#: A column is dense only if this fraction of it is non-zero. In a rarer one, visiting the pairs of
#: non-zeros costs less than a vector pass.
_FREQUENT_FRACTION = 0.1
#: Below this fraction of non-zeros, it pays to skip the zeros of the dense columns.
_SPARSE_FRACTION = 0.65
#: Above this width, that fraction is halved: skipping zeros reads a panel of targets out of order,
#: which is slow once the panel outgrows the L1 cache.
_WIDEST_SKIPPING = 256
#: Integer products repay the conversion from this many columns on.
_LEAST_INTEGER_WIDTH = 32
#: Integer products are used only above this fraction of non-zeros.
_LEAST_INTEGER_FILL = 0.4
#: From this width on, columns are searched for a common value to center on.
_LEAST_SPARSE_WIDTH = 12
#: The rows whose median gives a column's typical value. Sorting more would slow down small fits.
MEDIAN_ROWS = 15
#: The values in a quick first test for a grid.
_GRID_TEST_VALUES = 6
#: Among multiples of a step that fit 16 bits, rounding keeps Euclid's last remainder under this
#: fraction of their sum.
_EUCLID_NOISE = 1e-8
#: The layout is guessed from one row in this many. A poor guess costs only speed.
_SAMPLE_STRIDE = 8
#: The fewest rows in that sample, if the data have as many.
_LEAST_SAMPLE = 32
#: The most rows in that sample.
_SAMPLE_ROWS = 256
#: The primitives to which a zero in one row adds nothing, if need be after expanding a distance.
_SKIPPING = ("dot", "squared_distance", "manhattan", "minimum")
#: The primitives that follow from products of the features.
_PRODUCTS = ("dot", "squared_distance")

#: The columns that are not dense, as CSR starts, columns and values.
Rare = tuple[Indices, Indices, Floats]


@record()
class Layout:
    """How features are stored. The sources and targets of a tile must have the same layout."""

    #: The columns kept dense, or None for all.
    frequent: Indices | None
    #: Subtracted from the dense columns, but only in the forms whose bounds count that rounding.
    center: Floats
    #: Whether a source's dense columns are skipped where they equal the center.
    skip_zeros: bool
    #: If not 0, the data are expected to be small whole multiples of this.
    quantum: float
    #: Whether the multiples of the quantum are expected to lie from 0 to 255.
    in_bytes: bool = False
    #: The number of columns if the data are expected to be 0 or the quantum, and otherwise 0.
    bit_width: int = 0
    #: About what fraction of the dense columns' values differ from the center.
    fill: float = 1.0


@dataclass
class Features:
    """One term's features of a set of rows, stored in a layout."""

    layout: Layout
    #: The dense and the rare columns. Binary data are kept as given, and split only if needed.
    columns: tuple[Floats, Rare | None] | Data
    #: Squared distances from the center.
    norms: Floats
    #: The data in units of the quantum, as 16-bit numbers or packed bits. None unless they are
    #: whole and their products fit 32 bits.
    levels: np.ndarray | None
    #: If finite, it may replace `longest_row` in bounding the effect of a feature map's rounding.
    effective_length: float = math.inf

    def _split_columns(self) -> tuple[Floats, Rare | None]:
        if not isinstance(columns := self.columns, tuple):
            columns = self.columns = _split(columns, self.layout.frequent)
        return columns

    @property
    def dense(self) -> Floats:
        return self._split_columns()[0]

    @property
    def rare(self) -> Rare | None:
        return self._split_columns()[1]

    @property
    def has_bits(self) -> bool:
        return self.layout.bit_width > 0 and self.levels is not None

    @lazy
    def largest_norm(self) -> float:
        """The largest squared distance of a row from the center."""
        return float(self.norms[self.norms.argmax()]) if len(self.norms) else 0.0

    @lazy
    def mean_norm(self) -> float:
        return float(self.norms.sum()) / max(len(self.norms), 1)

    @lazy
    def longest_row(self) -> float:
        """An upper bound on the distance of any row from the origin."""
        return math.sqrt(self.largest_norm) + float(np.abs(self.layout.center).sum())

    @lazy
    def signed(self) -> bool:
        """Whether any value is negative."""
        if self.has_bits:
            return False
        stored = [self.dense] if self.rare is None else [self.dense, self.rare[2]]
        return any(values.size and values.item(values.argmin()) < 0 for values in stored)

    @lazy
    def longest_rare_row(self) -> int:
        """The most non-zeros that any row has in the rare columns."""
        return 0 if self.rare is None else int(np.diff(self.rare[0]).max(initial=0))

    @lazy
    def filled(self) -> int:
        """An upper bound on the non-zeros of a row, found without reading the dense columns."""
        if self.has_bits:
            return round(self.largest_norm / self.layout.quantum**2)
        return int(self.dense.shape[1]) + self.longest_rare_row

    @lazy
    def most_departures(self) -> int:
        """The most dense columns in which any row differs from the center."""
        return int(engine.most_departures(self.dense, self.layout.center))

    @property
    def cost(self) -> float:
        """About how many multiply-adds a value of the term takes."""
        if self.has_bits:
            return min(self.mean_norm / self.layout.quantum**2, self.layout.bit_width / 4) / 3
        width: float = self.dense.shape[1]
        overlaps = 0 if self.rare is None else len(self.rare[1]) / max(len(self.norms), 1)
        if self.levels is not None:
            return width / 2
        if self.layout.skip_zeros:  # a wider panel is read from a slower cache
            return overlaps + width * min(2 * self.layout.fill + 1 / 16, 0.5)
        return overlaps + width


def arrange(X: Data, primitive: str, threads: int, may_skip: bool = True) -> Features:
    """Choose a layout from a sample of X, and return the features of X in that layout.

    `may_skip` is False for a distance that cannot be expanded, and so must read every column.
    """
    frequent = None if isinstance(X, np.ndarray) else _frequent_columns(X)
    if (one := bits.likely_one(X)) and (packed := bits.packed(X, one, threads)):
        (words, norms), width = packed, X.shape[1] if frequent is None else len(frequent)
        # The other fields serve rows that are not binary. No center keeps their sums whole, too.
        fill = min(float(norms.sum()) / (one**2 * len(norms) * max(width, 1)), 1.0)
        skip_zeros = fill < _sparse_threshold(width)
        layout = Layout(frequent, np.zeros(width), skip_zeros, one, False, X.shape[1], fill)
        return Features(layout, X, norms, words)
    dense, rare = _split(X, frequent)
    count, width = dense.shape
    sample = sample_of(dense, min(max(count // _SAMPLE_STRIDE, _LEAST_SAMPLE), _SAMPLE_ROWS))
    is_wide = width >= _LEAST_SPARSE_WIDTH
    may_skip = may_skip and primitive in _SKIPPING and (is_wide or primitive in _PRODUCTS)
    is_centered = primitive == "squared_distance" or (primitive == "manhattan" and may_skip)
    center = _center_of(sample) if is_centered else np.zeros(width)
    fill = np.count_nonzero(sample != center) / max(sample.size, 1)
    skip_zeros = may_skip and bool(fill < _sparse_threshold(width))
    if primitive == "manhattan" and not skip_zeros:
        center = np.zeros(width)
    may_be_whole = primitive in _PRODUCTS and rare is None and width >= _LEAST_INTEGER_WIDTH
    if may_be_whole and fill > _LEAST_INTEGER_FILL and (quantum := _quantum(sample)):
        whole = Layout(frequent, np.zeros(width), False, quantum)
        if (exact := _build_features(whole, dense, rare, threads)).levels is not None:
            return replace(exact, layout=replace(whole, in_bytes=_are_bytes(exact.levels)))
    return _build_features(
        Layout(frequent, center, skip_zeros, 0.0, fill=fill), dense, rare, threads
    )


def _sparse_threshold(width: int) -> float:
    """Return the fraction of non-zeros below which it pays to skip zeros, at this width."""
    return _SPARSE_FRACTION if width <= _WIDEST_SKIPPING else _SPARSE_FRACTION / 2


def _center_of(sample: Floats) -> Floats:
    """Return the point to subtract from the rows, which keeps distances and saves digits.

    It is the mean of a column that is mostly non-zero, and zero otherwise. If that makes the data
    sparse, a column that mostly holds one value is centered on that value. This restores the zeros
    of one-hot columns that a scaler has moved.
    """
    count, center = len(sample), engine.means_of_filled(sample)
    if count > _LEAST_SAMPLE and sample.shape[1] >= _LEAST_SPARSE_WIDTH:
        median = column_medians(sample_of(sample, MEDIAN_ROWS))
        is_common = 2 * (matches := (sample == median).sum(axis=0)) >= count
        # Off the mean, rows are longer and round worse, so only a sparse layout is worth that.
        if 1 - matches[is_common].sum() / sample.size < _sparse_threshold(sample.shape[1]):
            center = np.where(is_common, median, center)
    return center


def arrange_like(X: Data, layout: Layout, threads: int, *, exact: bool) -> Features:
    """Return the features of X in a given layout. Integer levels are tried only with `exact`."""
    if exact and layout.bit_width and (packed := bits.packed(X, layout.quantum, threads)):
        return Features(layout, X, packed[1], packed[0])
    dense, rare = _split(X, layout.frequent)
    return _build_features(layout, dense, rare, threads, exact=exact and not layout.bit_width)


def _frequent_columns(X: Data) -> Indices | None:
    """Return the columns of a sparse X to store dense, or None for all of them."""
    rows, width = X.shape
    cells = _CELLS_PER_NONZERO * X.nnz
    if rows * width <= max(cells, _ALL_DENSE_CELLS):
        return None
    if width <= X.nnz:
        columns, counts = np.arange(width), np.bincount(X.indices, minlength=width)
    else:
        columns, counts = np.unique(X.indices, return_counts=True)
    most = min(int(cells / rows), np.count_nonzero(counts >= _FREQUENT_FRACTION * rows))
    return np.sort(columns[np.argsort(-counts, kind="stable")[:most]])


def _split(X: Data, frequent: Indices | None) -> tuple[Floats, Rare | None]:
    """Return the frequent columns as a dense array, and the rest as CSR arrays or None."""
    if frequent is None:
        return np.ascontiguousarray(X.toarray() if sp.issparse(X) else X, dtype=np.float64), None
    X = canonical_csr(X)
    if X.shape[1] <= X.nnz:
        places = np.full(X.shape[1], -1, X.indices.dtype)
        places[frequent] = np.arange(len(frequent))
        is_dense = (place := places.take(X.indices)) >= 0
    else:  # hashed features can number 2⁶² columns
        place, is_dense = located(frequent, X.indices)
    in_dense, in_rare = is_dense.nonzero()[0], (~is_dense).nonzero()[0]
    starts = in_rare.searchsorted(X.indptr)
    dense, dense_starts = np.zeros((X.shape[0], len(frequent))), X.indptr - starts
    rows = np.arange(X.shape[0]).repeat(dense_starts[1:] - dense_starts[:-1])
    dense[rows, place.take(in_dense)] = X.data.take(in_dense)
    return dense, (starts, X.indices.take(in_rare).astype(np.int64), X.data.take(in_rare))


def _quantum(sample: Floats) -> float:
    """Return the step of the grid on which the values seem to lie (1/255 for pixels), or 0."""
    if not len(sample):
        return 0.0
    first = sample[0][sample[0].nonzero()]
    # A few values are enough to rule out a grid for real-valued data.
    few = first[:: len(first) // _GRID_TEST_VALUES + 1].tolist()
    return _grid_step(sample_of(sample, 16).ravel()) if all(map(_share_step, few, few[1:])) else 0.0


def _share_step(a: float, b: float) -> bool:
    """Return whether two numbers may be 16-bit multiples of one step, by Euclid's algorithm."""
    if not (size := abs(a) + abs(b)) < math.inf:
        return False
    while 2**16 * abs(b) >= size:
        a, b = b, math.remainder(a, b)
    return abs(b) <= _EUCLID_NOISE * size


def _grid_step(values: Floats) -> float:
    """Return the least gap among the magnitudes and zero, or 0 if it is too fine for 16 bits.

    The gap is adjusted so that the largest magnitude is a whole multiple of it.
    """
    (values := np.abs(np.concatenate([[0.0], values]))).sort()
    step = values[1:] - values[:-1]
    step = step[step > 0].min(initial=np.inf)
    return (
        float(values[-1] / round(values[-1] / step)) if step <= values[-1] < 2**15 * step else 0.0
    )


def _rare_norms(rare: Rare) -> Floats:
    """Return each row's squared norm in the rare columns."""
    starts, _, values = rare
    row = np.arange(len(starts) - 1).repeat(starts[1:] - starts[:-1])
    with np.errstate(over="ignore"):
        return np.bincount(row, values * values, len(starts) - 1).astype(np.float64)


def _build_features(
    layout: Layout, dense: Floats, rare: Rare | None, threads: int, *, exact: bool = True
) -> Features:
    """Build the features with their squared norms, and with `exact` any 16-bit levels."""
    norms = engine.squared_distances(dense, layout.center, threads)
    if rare is not None:
        norms += _rare_norms(rare)
    features = Features(layout, (dense, rare), norms, None)
    if not features.largest_norm < 1e300:
        raise ValueError(
            "The features are so large that the kernel overflows float64, or are not finite. "
            "Scale them, for example with sklearn.preprocessing.MaxAbsScaler."
        )
    if exact and 4 * features.largest_norm < 2**31 * layout.quantum**2 and layout.quantum > 1e-15:
        levels = np.empty((len(dense), dense.shape[1] + dense.shape[1] % 2), dtype=np.int16)
        if engine.quantize(dense, layout.quantum, levels, threads):
            features.levels = levels if not layout.in_bytes or _are_bytes(levels) else None
    return features


def _are_bytes(levels: Any) -> bool:
    return bool(levels.view(np.uint16).max(initial=0) <= 255)
