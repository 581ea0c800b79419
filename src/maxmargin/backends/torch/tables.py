"""Rows as dense tables on a device: in float64, and in float32 where its errors can be bounded.

The bounds use the formulas of the CPU's tiles. The `reference` rows are those that the kernel was
bound to, and they alone decide the arithmetic. The `own` rows are those whose errors are bounded.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from maxmargin._arrays import (
    canonical_csr,
    column_medians,
    entry_rows,
    located,
    sample_of,
)
from maxmargin._idioms import lazy
from maxmargin._types import Data, Floats
from maxmargin.backends.torch.device import Device
from maxmargin.backends.torch.tiles import (
    FLOAT32_BATCH,
    DeviceTable,
    Formula,
    columns_of,
    edges_of,
    slices,
)
from maxmargin.tiles.expression import Program, Term
from maxmargin.tiles.forms import CANCELLATION, maps_round_too_much
from maxmargin.tiles.rounding import (
    HUGE,
    Extent,
    Noise,
    Rounding,
    displacement_of,
    dot_noise,
    expanded_noise,
    float32_rounding,
    float64_rounding,
    minimum_noise,
    summed_over,
)

#: The cells handled at a time, so that the table never has a second copy on the device.
_CELLS_AT_ONCE = 1 << 22
#: The rows sampled for the center, which may be rough.
_CENTER_ROWS = 63
#: What a feature adds to each primitive where the other sample has a zero.
_AGAINST_ZERO: dict[str, Callable[[Floats], Floats]] = {
    "dot": np.zeros_like,
    "squared_distance": np.square,
    "manhattan": np.abs,
    "chi_squared": np.positive,
    "minimum": lambda values: np.minimum(values, 0.0),
}
#: The factor that widens a float32 bound, which is itself rounded and summed in float32.
_HEADROOM = 1.001
#: The roundings besides the sum over the features: those of the features, the norms and the
#: constants. A GPU's exponential also rounds its argument. Its own error of two ulps is within the
#: formulas.
_OTHER_ROUNDINGS = 12


class RowStatistics(NamedTuple):
    """What the error bounds need to know of one term's rows.

    For a squared distance, `norms` and `filled` are measured from the center.
    """

    #: Each row's squared length.
    norms: Floats
    #: The most features of a row that are not zero.
    filled: int
    longest_row: float
    #: Whether any feature is negative.
    signed: bool
    #: If known, it replaces `longest_row` where only the rounding of a map is at stake.
    effective_length: float = math.inf


class TermLayout:
    """How a term's features are stored. Rows that are to meet in a tile must have the same one.

    Of sparse data only the columns in use are kept, and one more that stands for all the rest.
    """

    def __init__(self, primitive: str, X: Data, device: Device) -> None:
        self.primitive, self._device = primitive, device
        self._columns = np.unique(canonical_csr(X).indices) if sp.issparse(X) else None
        self.width = X.shape[1] if self._columns is None else len(self._columns) + 1
        self._sample = sample_of(X, _CENTER_ROWS)
        self._step = max(_CELLS_AT_ONCE // self.width, 1)

    @lazy
    def center(self) -> Tensor:
        """The point from which squared distances are expanded, and zero for other terms.

        It is the median, since one outlier could carry a mean far from every other row.
        """
        if self.primitive != "squared_distance":
            return self._device.zeros(self.width)
        return self._device.put(column_medians(self._in_kept_columns(self._sample)))

    def upload(self, X: Data, zeros: Tensor) -> None:
        """Write the rows of X into `zeros`, a zeroed view of the device's table."""
        X, put = self._in_kept_columns(X), self._device.put
        for start in range(0, X.shape[0], self._step):
            part, into = X[start : start + self._step], zeros[start : start + self._step]
            if sp.issparse(part):
                entries = part.tocoo()
                row, column = put(entries.coords, np.int64)
                into[row, column] = put(entries.data)
            else:
                into.copy_(put(part))

    def measure(self, features: Tensor) -> RowStatistics:
        """Return the statistics of rows that have been uploaded."""
        norms, extremes = [], []
        for rows in features.split(self._step):
            centered = rows - self.center
            filled, squares = centered.count_nonzero(dim=1).double(), rows.square().sum(dim=1)
            extremes.append(torch.stack([filled.max(), squares.max(), -rows.min()]))
            norms.append(centered.square_().sum(dim=1))
        found = self._device.get(torch.cat([torch.stack(extremes).amax(dim=0), *norms]))
        return RowStatistics(found[3:], int(found[0]), float(np.sqrt(found[1])), bool(found[2] > 0))

    def _in_kept_columns(self, X: Data) -> Data:
        """Return X in the kept columns, with the effect of all others folded into the last."""
        if self._columns is None:
            return canonical_csr(X) if sp.issparse(X) else X
        X = canonical_csr(X)
        count, last = X.shape[0], len(self._columns)
        row, (place, known) = entry_rows(X), located(self._columns, X.indices)
        with np.errstate(over="ignore"):
            rest = np.bincount(row[~known], _AGAINST_ZERO[self.primitive](X.data[~known]), count)
        rest = np.sqrt(rest) if self.primitive == "squared_distance" else rest
        rows, columns = np.r_[row[known], np.arange(count)], np.r_[place[known], [last] * count]
        return sp.csr_array((np.r_[X.data[known], rest], (rows, columns)), (count, last + 1))


class Upload(NamedTuple):
    """The features of all terms in one table on the device, and each term's statistics."""

    features: Tensor
    measures: list[RowStatistics]


def upload(
    parts: Iterable[tuple[slice, Sequence[Data]]],
    count: int,
    layouts: Sequence[TermLayout],
    device: Device,
) -> Upload:
    """Copy `count` rows to the device. Each part is a slice of them, with each term's features."""
    widths = [layout.width for layout in layouts]
    table = device.zeros(count, edges_of(widths)[-1])
    views = [table[:, columns] for columns in columns_of(widths)]
    for rows, features in parts:
        for layout, own, view in zip(layouts, features, views, strict=True):
            layout.upload(own, view[rows])
    return Upload(table, list(map(TermLayout.measure, layouts, views)))


class TableScheme(NamedTuple):
    """The layouts and formulas that two sets of rows must share to meet in a tile."""

    device: Device
    layouts: Sequence[TermLayout]
    #: Each term's statistics of the rows that the kernel was bound to.
    reference: Sequence[RowStatistics]
    double: Formula
    single: Formula


class DeviceSamples:
    """A set of uploaded rows: its float64 table, and a float32 one that is made on demand."""

    @np.errstate(all="ignore")  # an overflow is reported once it reaches a sum
    def __init__(self, scheme: TableScheme, sent: Upload) -> None:
        self._scheme, self._measures = scheme, sent.measures
        self.size, formula = len(sent.features), scheme.double
        for layout, form, columns in zip(
            scheme.layouts, formula.forms, formula.columns, strict=True
        ):
            # A plain difference needs no center, and would gain the rounding of this subtraction.
            if form == "expanded_distance":
                sent.features[:, columns] -= layout.center
        rounding = _float64_rounding(formula, sent.measures, scheme.reference)
        self.float64 = DeviceTable(sent.features, self._notes(rounding, np.float64, 1.0))

    @lazy
    @np.errstate(all="ignore")
    def float32_rounding(self) -> Rounding | None:
        return _float32_rounding(self._scheme.single, self._measures, self._scheme.reference)

    @lazy
    @np.errstate(all="ignore")
    def float32(self) -> DeviceTable | None:
        """The table in float32, or None if there is no error bound or no room."""
        scheme, exact, rounding = self._scheme, self.float64.features, self.float32_rounding
        if rounding is None or exact.nbytes > scheme.device.free_bytes():
            return None
        shift, formula = scheme.device.zeros(exact.shape[1]), scheme.double
        for layout, form, columns in zip(
            scheme.layouts, formula.forms, formula.columns, strict=True
        ):
            if form == "squared_distance":
                shift[columns] = layout.center
        features = scheme.device.empty(*exact.shape, dtype=torch.float32)
        for rows in slices(self.size, max(_CELLS_AT_ONCE // len(shift), 1)):
            features[rows] = exact[rows] - shift
        return DeviceTable(features, self._notes(rounding, np.float32, _HEADROOM))

    def _notes(self, rounding: Rounding, dtype: type, headroom: float) -> Tensor:
        """Return `DeviceTable.notes`, with the error bounds widened by `headroom`."""
        spread = 0.0 if rounding.spread is None else rounding.spread
        errors = (headroom * each for each in (rounding.scale, spread, rounding.floor))
        columns = np.broadcast_arrays(*(each.norms for each in self._measures), *errors)
        return self._scheme.device.put(columns, dtype).T.contiguous()


# The arithmetic, and its rounding


def float64_form(program: Program, term: Term, reference: RowStatistics) -> str:
    """Return how a term is computed in float64: as "expanded_distance", or as its primitive.

    The expanded form ‖x‖² + ‖y‖² − 2⟨x, y⟩ cancels, which is known to be harmless only under
    exp(−rate × distance), and for moderate norms.
    """
    rate = _rate(program, term)
    is_harmless = rate is not None and rate * reference.norms.max() <= CANCELLATION
    return "expanded_distance" if is_harmless else str(term.primitive)


def _rate(program: Program, term: Term) -> float | None:
    """Return the highest rate of a squared distance d used only as exp(−rate d), or else None."""
    readers = [step for step in program.steps if term in step.operands]
    only_decays = readers and all(step.operation == "decay" for step in readers)
    if term.primitive != "squared_distance" or not only_decays:
        return None
    return max(-step.a for step in readers)


def _float64_rounding(
    formula: Formula, own: Sequence[RowStatistics], reference: Sequence[RowStatistics]
) -> Rounding:
    """Return the level of the float64 noise in kernel sums over the `own` rows."""
    program, terms = formula.program, []
    for at, (term, form) in enumerate(zip(program.terms, formula.forms, strict=True)):
        length = min(reference[at].longest_row, reference[at].effective_length)
        norms, displacement = own[at].norms, displacement_of(length) if term.rounded else 0.0
        if form == "dot":
            terms.append(dot_noise(norms, reference[at].filled, signed=reference[at].signed))
        elif form == "minimum":
            terms.append(minimum_noise(norms, reference[at].filled, formula.widths[at]))
        else:
            noise = Noise(0.0, 2.0)  # the plain form's `cdist` takes a root, which is squared again
            if form == "expanded_distance":
                typical = float(reference[at].norms.mean())
                noise = expanded_noise(norms, typical, _rate(program, term))
            noise = summed_over(own[at].filled + reference[at].filled, noise)
            terms.append(noise._replace(displacement=displacement))
    return float64_rounding(program, terms, len(own[0].norms))


def _float32_rounding(
    formula: Formula, own: Sequence[RowStatistics], reference: Sequence[RowStatistics]
) -> Rounding | None:
    """Return a worst-case bound on float32 kernel sums, or None if there is none."""
    program = formula.program
    for term, sources in zip(program.terms, reference, strict=True):
        if term.rounded and maps_round_too_much(program, term, sources.longest_row):
            return None
    ours, theirs = (list(map(_extent, side, formula.widths)) for side in (own, reference))
    if not all(extent.largest_norm < HUGE for extent in ours):
        return None
    return float32_rounding(program, ours, theirs, FLOAT32_BATCH)


def _extent(measures: RowStatistics, width: int) -> Extent:
    """Return what the float32 bound needs to know of one term's rows."""
    # A feature that is zero in both rows adds an exact zero.
    norms, chain = measures.norms, min(2 * measures.filled, width) + _OTHER_ROUNDINGS
    return Extent(norms, float(norms.max()), float(norms.mean()), chain, measures.filled)
