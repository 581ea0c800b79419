"""Piecewise linear warps of single features, which are the last step of an encoding."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import csr_of_entries, entry_rows, located
from maxmargin._idioms import require
from maxmargin._types import Data, Floats, Indices

#: Warps are padded to the same number of knots if they have under this many, or as many within 2×.
_SIMILAR_KNOTS = 16
#: The values that are interpolated at a time, so that the arrays between the steps stay in cache.
_CELLS_IN_CACHE = 1 << 14


@dataclass(frozen=True)
class Warp:
    """Replaces a feature by the interpolation of `levels` between `knots`. It is flat outside."""

    feature: int
    knots: tuple[float, ...]
    levels: tuple[float, ...]

    def __post_init__(self) -> None:
        require(0 < len(self.knots) == len(self.levels), "needs one level for each knot")
        require(all(low < high for low, high in pairwise(self.knots)), "the knots must rise")


class WarpSet:
    """Applies many warps at once, with the values that `np.interp` gives for each."""

    def __init__(self, warps: Sequence[Warp]) -> None:
        self._features = np.array([warp.feature for warp in warps], dtype=np.int32)
        by_size = defaultdict(list)
        for at, warp in enumerate(warps):
            by_size[(len(warp.knots) // _SIMILAR_KNOTS).bit_length()].append(at)
        self._groups = [
            (np.array(own), _Interpolation([warps[at] for at in own])) for own in by_size.values()
        ]

    def __call__(self, X: Data) -> Data:
        """Return a copy of a dense or CSR matrix, with each warp applied to its feature."""
        features = self._features
        if not sp.issparse(X):
            return self._on_columns(X, features)
        rows, (places, is_warped) = entry_rows(X), located(features, X.indices)
        block = np.zeros((X.shape[0], len(features)))
        np.add.at(block, (rows[is_warped], places[is_warped]), X.data[is_warped])
        block = self._on_columns(block, np.arange(len(features)))
        (own_rows, own), is_kept = block.nonzero(), ~is_warped & (X.data != 0)
        entries = (
            (rows[is_kept], X.indices[is_kept], X.data[is_kept]),
            (own_rows, features[own], block[own_rows, own]),
        )
        return csr_of_entries(entries, X.shape)

    def _on_columns(self, X: Data, columns: Indices) -> Floats:
        """Return a copy of a dense matrix, with warp i applied to the column `columns[i]`."""
        result, step = np.empty(X.shape), _CELLS_IN_CACHE // len(columns) + 1
        for start in range(0, X.shape[0], step):
            rows = result[start : start + step]
            rows[:] = X[start : start + step]
            for own, interpolation in self._groups:
                rows[:, columns[own]] = interpolation(rows.take(columns[own], axis=1))
        return result


class _Interpolation:
    """Warps whose knots are padded to one length, to interpolate a column for each."""

    def __init__(self, warps: Sequence[Warp]) -> None:
        shape = len(warps), max(len(warp.knots) for warp in warps)
        self._knots, self._levels = np.full(shape, np.inf), np.zeros(shape)
        for at, warp in enumerate(warps):
            self._knots[at, : len(warp.knots)] = warp.knots
            self._levels[at, : len(warp.knots)] = warp.levels
        with np.errstate(over="ignore", invalid="ignore"):
            slopes = np.diff(self._levels, append=0.0) / np.diff(self._knots, append=np.inf)
        #: The slope after each knot, which is 0 after the last.
        self._slopes = np.nan_to_num(slopes)
        self._by_rank = np.ascontiguousarray(self._knots.T)[:, None]
        self._firsts, self._counter = shape[1] * np.arange(shape[0]), np.min_scalar_type(shape[1])

    def __call__(self, values: Floats) -> Floats:
        values = np.maximum(values, self._by_rank[0])
        is_passed = (self._by_rank[1:] <= values).view(np.uint8)
        knot = self._firsts + np.add.reduce(is_passed, axis=0, dtype=self._counter)
        values -= self._knots.take(knot)
        values *= self._slopes.take(knot)
        values += self._levels.take(knot)
        return values
