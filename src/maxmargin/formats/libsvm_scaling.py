"""Scales LIBSVM data to an interval, and reads and writes the range files of `svm-scale`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from maxmargin._atomic import File
from maxmargin._native import engine
from maxmargin._types import Data, Floats, Indices
from maxmargin.tables import limits
from maxmargin.tables.cells import quote
from maxmargin.tables.read.libsvm_data import LibsvmData
from maxmargin.tables.read.streams import open_input, text_lines

Interval: TypeAlias = tuple[float, float]

#: About how many scaled values are held at once, since scaling can make sparse data dense.
_CHUNK_VALUES = 1 << 17


@dataclass(frozen=True)
class RangeScaling:
    """The linear maps of a range file.

    Feature `indices[j]` goes from [lows[j], highs[j]] to `limits`. Other features are dropped.
    """

    limits: Interval
    indices: Indices
    lows: Floats
    highs: Floats
    #: The labels' limits and their range, if they are scaled.
    labels: tuple[Interval, Interval] | None = None


def measure_scaling(data: LibsvmData, interval: Interval) -> RangeScaling:
    """Return the scaling of each feature that varies. Implicit zeros count in its range."""
    indices, counts = np.unique(data.indices, return_counts=True)
    has_zero, columns = counts < len(data.labels), indices.searchsorted(data.indices)
    lows, highs = np.where(has_zero, 0.0, np.inf), np.where(has_zero, 0.0, -np.inf)
    np.minimum.at(lows, columns, data.values)
    np.maximum.at(highs, columns, data.values)
    varies = lows < highs
    return RangeScaling(interval, indices[varies], lows[varies], highs[varies])


def _rescale(values: Floats, low: Data, high: Data, interval: Interval) -> Floats:
    """Map `values` linearly from [low, high] to `interval`, with the ends mapped exactly."""
    lower, upper = interval
    with np.errstate(all="ignore"):
        inner = lower + (upper - lower) * (values - low) / (high - low)
    scaled = np.where(values == low, lower, np.where(values == high, upper, inner))
    if not np.isfinite(scaled).all():
        raise ValueError("a value is too large for its range to be scaled in float64")
    return scaled


def scaled_text(data: LibsvmData, scaling: RangeScaling) -> Iterator[tuple[bytes, int]]:
    """Yield chunks of scaled lines as `svm-scale` prints them, each with its number of values.

    Scaling can fill every zero, so the result may be far larger than the input.
    """
    labels, width = data.labels, max(len(scaling.indices), 1)
    if scaling.labels is not None:
        labels = _rescale(labels, *scaling.labels[1], scaling.labels[0])
    zeros = _rescale(np.zeros(len(scaling.lows)), scaling.lows, scaling.highs, scaling.limits)
    moved = np.flatnonzero(zeros)
    written, values = _scaled_values(data, scaling)
    step = max(1, _CHUNK_VALUES // (1 + len(moved) + len(values) // len(labels)))
    for start in range(0, len(labels), step):
        heads = [f"{label:.17g}" for label in labels[start : start + step].tolist()]
        edges = width * np.arange(start, start + len(heads) + 1)
        part = slice(*written.searchsorted(edges[[0, -1]]))
        # Where a value is written it comes first, and so takes the place of the scaled zero.
        cells = np.append(written[part], edges[:-1, None] + moved)
        cells, firsts = np.unique(cells, return_index=True)
        scaled = np.append(values[part], np.tile(zeros[moved], len(heads)))[firsts]
        cells, scaled = cells[scaled != 0], scaled[scaled != 0]
        starts, indices = cells.searchsorted(edges), scaling.indices[cells % width].astype(np.int64)
        yield engine.format_libsvm(heads, starts, indices, scaled, exact=False), len(scaled)


def _scaled_values(data: LibsvmData, scaling: RangeScaling) -> tuple[Indices, Floats]:
    """Scale the written values that have a range, and return them after their flat positions.

    The positions are in a matrix with a row for each sample and a column for each range.
    """
    kept = np.isin(data.indices, scaling.indices)
    rows = np.arange(len(data.labels)).repeat(np.diff(data.starts))[kept]
    columns = scaling.indices.searchsorted(data.indices[kept])
    lows, highs = scaling.lows[columns], scaling.highs[columns]
    scaled = _rescale(data.values[kept], lows, highs, scaling.limits)
    return rows * len(scaling.indices) + columns, scaled


def format_scaling(scaling: RangeScaling) -> str:
    """Return the text of a range file."""

    def pair(low: float, high: float) -> str:
        return f"{low:.17g} {high:.17g}\n"

    lines = [] if scaling.labels is None else ["y\n", *(pair(*bounds) for bounds in scaling.labels)]
    lines += ["x\n", pair(*scaling.limits)]
    ranges = zip(scaling.indices, scaling.lows, scaling.highs, strict=True)
    return "".join(lines + [f"{index} {pair(low, high)}" for index, low, high in ranges])


def read_scaling(source: File) -> RangeScaling:
    """Read a range file."""
    with open_input(source) as opened:
        numbered = enumerate(map(str.strip, text_lines(opened)), 1)
        lines = [(f"{opened.name}, line {number}", line) for number, line in numbered if line]
    x_at = 3 if lines and lines[0][1] == "y" else 0
    if len(lines) < x_at + 2 or lines[x_at][1] != "x":
        raise ValueError(f"{opened.name} is not a range file: it lacks the line 'x' or its limits")
    labels = (_interval(*lines[1]), _interval(*lines[2])) if x_at else None
    ranges = {}
    for place, line in lines[x_at + 2 :]:
        index, *rest = line.split()
        if not (index.isdecimal() and float(index) <= limits.MAX_FEATURE_INDEX):
            raise ValueError(f"{place}: {quote(index)} is not a feature index")
        if int(index) in ranges:
            raise ValueError(f"{place}: feature {index} has a range already")
        ranges[int(index)] = _interval(place, " ".join(rest))
    indices = sorted(index for index, (low, high) in ranges.items() if low < high)
    lows, highs = np.reshape([ranges[index] for index in indices], (-1, 2)).T
    return RangeScaling(
        _interval(*lines[x_at + 1]), np.array(indices, dtype=int), lows, highs, labels
    )


def _interval(place: str, text: str) -> Interval:
    """Parse a lower and an upper bound. `place` names the file and line in an error."""
    try:
        low, high = map(float, text.split())
    except ValueError:
        low = high = math.nan
    if not -math.inf < low <= high < math.inf:
        raise ValueError(f"{place}: {quote(text)} is not a lower and an upper bound")
    return low, high
