"""Times maxmargin and scikit-learn in turns in one process, for work too short to isolate."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from benchmarks.job import seconds
from benchmarks.workloads import Data

#: Calls repeat, in turns, this many times or for this many seconds.
_MOST_TURNS, _ENOUGH_SECONDS = 15, 0.4


def best_seconds(
    *calls: Callable[[], object], earlier: Sequence[float | None] | None = None
) -> list[float]:
    """The least time of each. What has taken long enough is not called again.

    `earlier` has a time that was already taken for each call, or None.
    """
    times = [[] if first is None else [first] for first in earlier or [None] * len(calls)]
    for _ in range(_MOST_TURNS):
        for call, own in zip(calls, times, strict=True):
            if sum(own) < _ENOUGH_SECONDS / len(calls):
                own.append(seconds(call))
    return [min(own) for own in times]


def noisy_classes(
    random: np.random.Generator, rows: int, features: int, classes: int, test_rows: int = 500
) -> Data:
    """Unit normal noise around means that lie about 4 apart, in classes of equal size."""
    means = random.normal(size=(classes, features)) * (8 / features) ** 0.5
    y = np.arange(rows + test_rows) % classes
    X = means[y] + random.normal(size=(len(y), features))
    return Data(X[:rows], y[:rows], X[rows:], y[rows:])
