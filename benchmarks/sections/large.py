"""Accuracy against time on millions of rows: exact fits, fits on few centers, and the rivals."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score, r2_score

from benchmarks import large_data, large_rivals
from benchmarks.bench import Bench
from benchmarks.contenders import OURS, build
from benchmarks.isolation import Measurement
from benchmarks.job import MEGABYTE, memory, reset_peak_memory, seconds
from benchmarks.large_data import EARTH, EVENTS
from benchmarks.report import Report, duration, number
from benchmarks.workloads import WORKLOADS, Data, load

_MILLION = 1_000_000


def run(bench: Bench, report: Report) -> None:
    _events(bench, report)
    _earth(bench, report)
    _covtype(bench, report)
    report.notes.append(
        "Each fit is timed once. Peak memory is the whole process's, less the training rows. "
        f"On events the Bayes rule scores {large_data.bayes_accuracy():.4f}."
    )


def _ours(estimator: str, params: dict[str, Any], **more: Any) -> Callable[[], Any]:
    return partial(build, OURS, estimator, {**params, **more})


def _rows_of(
    bench: Bench, report: Report, title: str, source: Callable[[int], Data]
) -> Callable[[str, Callable[[], Any], int], Measurement]:
    def measure(name: str, make: Callable[[], Any], rows: int) -> Measurement:
        rows = min(rows, bench.rows or rows)
        found = bench.run(f"{name}, {rows:,} rows", partial(_fit, make, partial(source, rows)))
        cells = {
            "model": name,
            "rows": number(found["rows"], "{:,}"),
            "fit, s": duration(found),
            "test score": number(found["score"], "{:.4f}"),
            "peak MB": number(found["megabytes"], "{:,.0f}"),
        }
        report.row(title, cells)
        return found

    return measure


def _fit(make: Callable[[], Any], source: Callable[[], Data]) -> dict[str, Any]:
    (X, y, X_test, y_test), model = source(), make()
    reset_peak_memory()
    with warnings.catch_warnings(action="ignore"):
        taken = seconds(model.fit, X, y)
    peak, metric = memory("VmHWM"), r2_score if y.dtype.kind == "f" else accuracy_score
    return {
        "fit_seconds": taken,
        "megabytes": peak - X.nbytes / MEGABYTE,
        "rows": len(y),
        "score": float(metric(y_test, np.asarray(model.predict(X_test)))),
    }


def _events(bench: Bench, report: Report) -> None:
    source = partial(large_data.events, folder=bench.results / "large")
    measure = _rows_of(bench, report, "events: accuracy", source)
    stopped = measure("`SVC(max_time=20)`", _ours("SVC", EVENTS, max_time=20), _MILLION)
    sgd = partial(large_rivals.NystroemSGD, 1000, EVENTS["gamma"])
    rivals = [
        measure("`Nystroem(1000)` and SGD", sgd, _MILLION),
        measure("LightGBM", large_rivals.lightgbm, _MILLION),
    ]
    centers = _ours("ApproximateSVC", EVENTS, random_state=0)
    one, ten = (measure("`ApproximateSVC`", centers, n * _MILLION) for n in (1, 10))
    for claim, is_met in {
        "within 0.004 of the Bayes rule": ten["score"] >= large_data.bayes_accuracy() - 0.004,
        "as accurate as any rival": all(one["score"] >= each["score"] for each in rivals),
        "under 1.5 GB beyond the file": ten["megabytes"] < 1.5e9 / MEGABYTE,
        "ten times the rows take at most 12×": ten["fit_seconds"] <= 12 * one["fit_seconds"],
        "max_time=20 returns within 25 s": stopped["fit_seconds"] <= 25,
    }.items():
        report.target(claim, "events", is_met)
    report.headline = (
        f"On few centers, it fits [{ten['rows']:,} noisy rows](docs/large.md) in "
        f"{ten['fit_seconds']:.0f} seconds."
    )


def _earth(bench: Bench, report: Report) -> None:
    source = partial(large_data.earth, folder=bench.results / "large")
    measure = _rows_of(bench, report, "earth: R²", source)
    make = _ours("ApproximateSVR", EARTH, random_state=0)
    measure("`ApproximateSVR(n_centers=4000)`", make, 10 * _MILLION)


def _covtype(bench: Bench, report: Report) -> None:
    params, title = WORKLOADS["covtype-100k"].params, "covtype, with its narrow kernel: accuracy"
    measure = _rows_of(bench, report, title, partial(load, "covtype-100k", bench.data))
    measure("`SVC`", _ours("SVC", params), 10_000)
    measure("`ApproximateSVC`", _ours("ApproximateSVC", params, random_state=0), 100_000)
