"""Scales LIBSVM data to an interval, and reads and writes the range files of `svm-scale`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy import sparse

from maxmargin._atomic import File
from maxmargin._native import engine
from maxmargin._types import Data, Floats, Indices
from maxmargin.tables import limits
from maxmargin.tables.cells import quote
from maxmargin.tables.read.libsvm_data import LibsvmData, select_features, used_indices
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
    indices = used_indices(data.features)
    if not len(indices):
        return RangeScaling(interval, indices, np.empty(0), np.empty(0))
    columns = select_features(data.features, indices).tocsc()
    lows, highs = columns.min(axis=0).toarray().ravel(), columns.max(axis=0).toarray().ravel()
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


def scale_samples(data: LibsvmData, scaling: RangeScaling) -> Iterator[tuple[Floats, Data]]:
    """Yield chunks of scaled labels and CSR features. Column j is feature `scaling.indices[j]`.

    Scaling can fill every zero, so the result may be far larger than the input.
    """
    labels = data.labels
    if scaling.labels is not None:
        labels = _rescale(labels, *scaling.labels[1], scaling.labels[0])
    features = select_features(data.features, scaling.indices)
    lows, highs = scaling.lows, scaling.highs
    zeros = _rescale(np.zeros(len(lows)), lows, highs, scaling.limits)
    features.data = _rescale(
        features.data, lows[features.indices], highs[features.indices], scaling.limits
    )
    moved_zeros = sparse.csr_array(zeros[None, :])
    step = max(1, _CHUNK_VALUES // (1 + moved_zeros.nnz + features.nnz // len(labels)))
    for start in range(0, len(labels), step):
        written = features[start : start + step]
        everywhere = moved_zeros[np.zeros(written.shape[0], dtype=int)]
        covered = written.copy()
        covered.data = zeros[written.indices]
        # The difference is exactly zero where a value is written, so the sum does not round.
        scaled = (everywhere - covered) + written
        scaled.sort_indices()
        yield labels[start : start + step], scaled


def format_samples(labels: Floats, features: Data, indices: Indices) -> bytes:
    """Return lines of LIBSVM text, with the digits and trailing space that `svm-scale` prints."""
    heads, numbers = [f"{label:.17g}" for label in labels.tolist()], indices[features.indices]
    return engine.format_libsvm(heads, features.indptr, numbers, features.data, exact=False)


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
