"""The features of one pairwise term as a dense table on the device, and its tiles."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from maxmargin._arrays import canonical_csr, dense, sample_of
from maxmargin._lazy import lazy
from maxmargin._types import Data, Floats
from maxmargin.backends.device.link import Device

#: Cells sent at a time, so that the table never has a second copy on the device.
_CELLS_PER_UPLOAD = 1 << 22
#: A rough centre will do. The count is odd, so that each median is a value of the data.
_CENTRE_ROWS = 63
#: What a feature adds to each primitive where the other sample has a zero.
_AGAINST_ZERO: dict[str, Callable[[Floats], Floats]] = {
    "dot": np.zeros_like,
    "squared_distance": np.square,
    "manhattan": np.abs,
    "chi_squared": np.positive,
    "minimum": lambda values: np.minimum(values, 0.0),
}


class DeviceLayout:
    """How a term's features are stored. Samples that are to meet in a tile must share it.

    Of sparse data only the columns in use are kept, and one more that stands for all the rest.
    A squared distance's rows end in 1 and their squared distance from a centre.
    """

    def __init__(self, primitive: str, X: Data) -> None:
        self.primitive = primitive
        self._columns = np.unique(canonical_csr(X).indices) if sp.issparse(X) else None
        self._features = X.shape[1] if self._columns is None else len(self._columns) + 1
        self.width = self._features + 2 * (primitive == "squared_distance")
        self._sample = sample_of(X, _CENTRE_ROWS)

    @lazy
    def _centre(self) -> Floats:
        """The median, since one outlier could carry a mean far from every other row."""
        return np.median(dense(self._narrowed(self._sample)), axis=0)

    def upload(self, X: Data, device: Device) -> Tensor:
        X = self._narrowed(X)
        table = device.zeros(X.shape[0], self.width)
        features = table[:, : self._features]
        step = max(_CELLS_PER_UPLOAD // self.width, 1)
        for start in range(0, X.shape[0], step):
            part, into = X[start : start + step], features[start : start + step]
            if sp.issparse(part):
                entries = part.tocoo()
                row, column = device.put(entries.coords, np.int64)
                into[row, column] = device.put(entries.data)
            else:
                into.copy_(device.put(part))
        if self.primitive == "squared_distance":
            centre = device.put(self._centre)
            for rows in table.split(step):
                rows[:, -2].fill_(1.0)
                rows[:, -1] = torch.linalg.vector_norm(rows[:, :-2] - centre, dim=1).square_()
        return table

    def move_to_centre(self, table: Tensor, device: Device) -> None:
        """Only for the expanded distance, whose noise counts the rounding of the subtraction."""
        table[:, :-2] -= device.put(self._centre)

    def _narrowed(self, X: Data) -> Data:
        if self._columns is None:
            return canonical_csr(X) if sp.issparse(X) else X
        X = canonical_csr(X)
        count, last = X.shape[0], len(self._columns)
        row = np.repeat(np.arange(count), np.diff(X.indptr))
        place = np.searchsorted(self._columns, X.indices)
        known = np.append(self._columns, -1)[place] == X.indices
        with np.errstate(over="ignore"):
            rest = np.bincount(row[~known], _AGAINST_ZERO[self.primitive](X.data[~known]), count)
        rest = np.sqrt(rest) if self.primitive == "squared_distance" else rest
        rows, columns = np.r_[row[known], np.arange(count)], np.r_[place[known], [last] * count]
        return sp.csr_array((np.r_[X.data[known], rest], (rows, columns)), (count, last + 1))


def expanded_sources(rows: Tensor, factor: float) -> Tensor:
    """Rows of a squared distance's table, such that a dot product with its other rows gives
    factor × (‖x‖² + ‖y‖² − 2⟨x, y⟩)."""
    return factor * torch.cat([-2 * rows[:, :-2], rows[:, -2:].flip(1)], dim=1)


def pairwise(primitive: str, sources: Tensor, targets: Tensor, cells: int) -> Tensor:
    """The primitive between rows of two tables. No temporary exceeds the result or `cells`."""
    match primitive:
        case "dot":
            return sources @ targets.T
        case "expanded_distance":
            return (expanded_sources(sources, 1.0) @ targets.T).clamp_(min=0.0)
        case "squared_distance":
            by_differences = "donot_use_mm_for_euclid_dist"
            return torch.cdist(sources[:, :-2], targets[:, :-2], 2.0, by_differences).square_()
        case "manhattan":
            return torch.cdist(sources, targets, 1.0)
    summand = _SUMMANDS[primitive]
    total = sources.new_zeros((len(sources), len(targets)))
    step = max(cells // total.numel(), 1)
    for x, y in zip(sources.T.split(step), targets.T.contiguous().split(step), strict=True):
        total += summand(x[:, :, None], y[:, None, :]).sum(dim=0)
    return total


def _chi_squared(x: Tensor, y: Tensor) -> Tensor:
    total = x + y
    return (x - y).square_().div_(total).masked_fill_(total <= 0, 0.0)


_SUMMANDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "chi_squared": _chi_squared,
    "minimum": torch.minimum,
}
