"""One contender's fit of one model, as it is measured inside that contender's process."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scipy import sparse
from sklearn.base import clone

from benchmarks.contenders import CONTENDERS, build
from benchmarks.isolation import time_limit
from benchmarks.workloads import Data

MEGABYTE = 2**20

#: Whatever takes longer is timed once; anything else at least three times.
_LONG_SECONDS = 10.0
#: Three calls of a millisecond say little, so short calls repeat for at least this long.
_LEAST_SECONDS = 0.25

#: Measures something more of a fitted model, off the fit's clock.
Probe = Callable[[Any, Data], dict[str, Any]]


@dataclass(frozen=True)
class Job:
    contender: str
    data: Callable[[], Data]
    estimator: str
    params: dict[str, Any]
    #: The seconds after which the first fit is stopped.
    limit: float | None = None
    #: Where only the fitted model matters, it is fitted once.
    timed: bool = True

    def measure(self, probes: Sequence[Probe]) -> dict[str, Any]:
        data = _cast(self.data(), CONTENDERS[self.contender].dtype)
        template = build(self.contender, self.estimator, self.params)
        model, latest = template, math.nan

        def fit() -> float:
            nonlocal model, latest
            model = clone(template)
            latest = seconds(model.fit, data.X_train, data.y_train)
            return latest

        reset_peak_memory()
        with time_limit(self.limit):
            first = fit()
        peak = memory("VmHWM")
        values = {
            "fit_seconds": median_seconds(fit, first) if self.timed else math.nan,
            # Of the model that the probes see.
            "last_fit_seconds": latest,
            "peak_megabytes": peak - sum(map(_megabytes, data)),
            "data_megabytes": _megabytes(data.X_train),
            "rows": data.X_train.shape[0],
            **_attributes(model),
        }
        for probe in probes:
            values |= probe(model, data)
        return values


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def median_seconds(again: Callable[[], float], first: float) -> float:
    """The median of `first` and as many more timings as the method asks for."""
    times = [first]
    while first < _LONG_SECONDS and (len(times) < 3 or sum(times) < _LEAST_SECONDS):
        times.append(again())
    return statistics.median(times)


def _attributes(model: Any) -> dict[str, Any]:
    found = {}
    if hasattr(model, "certificate_"):
        found["status"] = model.certificate_.status
    if hasattr(model, "support_"):
        found["support_vectors"] = len(model.support_)
    if hasattr(model, "cache_size"):
        found["cache_megabytes"] = model.cache_size
    return found


def _cast(data: Data, dtype: str) -> Data:
    return data._replace(
        X_train=data.X_train.astype(dtype, copy=False), X_test=data.X_test.astype(dtype, copy=False)
    )


def _megabytes(array: Any) -> float:
    parts = (array.data, array.indices, array.indptr) if sparse.issparse(array) else (array,)
    return sum(part.nbytes for part in parts) / MEGABYTE


def reset_peak_memory() -> None:
    """Forget the peak that loading the data reached. Where that fails, peaks are overstated."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def memory(field: str) -> float:
    """One of Linux's figures for this process, in megabytes. NaN on other systems."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith(field):
                return int(line.split()[1]) * 1024 / MEGABYTE
    return math.nan
