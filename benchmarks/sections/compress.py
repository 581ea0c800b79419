"""What `compress` costs in accuracy, and gains in the speed of prediction."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

import numpy as np

from benchmarks.bench import Bench
from benchmarks.contenders import OURS, build
from benchmarks.job import Job, median_seconds, seconds
from benchmarks.report import Report, duration, number, times

#: How many times fewer centers; and the targets, the score that may be lost and the speed-up.
_CASES = {
    "california": (50, 0.002, 25),
    "ijcnn1": (10, 0.004, 4),
    "casp": (40, None, None),
    "letter": (20, 0.01, 2),
}
_PREDICTED_ROWS = 50_000


def run(bench: Bench, report: Report) -> None:
    for name in bench.chosen(_CASES):
        factor, loss, goal = _CASES[name]
        found = bench.run(name, partial(_measure, bench.job(OURS, name), factor))
        gain = found["seconds before"] / found["seconds after"]
        cells = {
            "workload": name,
            "support vectors": number(found["before"], "{:,}"),
            "centers": number(found["after"], "{:,}"),
            "compress, s": duration(found),
            "change in test score": number(found["change"], "{:+.4f}"),
            "predicts faster by": times(gain),
        }
        report.row("`compress`", cells)
        if loss and goal:
            report.target("the test score is kept", name, found["change"] >= -loss)
            report.target("prediction is as much faster as planned", name, gain >= goal)
    report.notes.append(
        "The workloads are those of [Performance](performance.md). Prediction is timed on "
        f"{_PREDICTED_ROWS:,} rows, the test rows repeated."
    )


def _measure(job: Job, factor: int) -> dict[str, Any]:
    from maxmargin import compress

    X, y, X_test, y_test = job.data()
    model, start = build(OURS, job.estimator, job.params).fit(X, y), time.perf_counter()
    small = compress(model, X, n_centers=max(len(model.support_) // factor, 1))
    found = {
        "fit_seconds": time.perf_counter() - start,
        "before": small.compression_.n_support,
        "after": small.compression_.n_centers,
        "change": small.score(X_test, y_test) - model.score(X_test, y_test),
    }
    rows = X_test[np.arange(_PREDICTED_ROWS) % X_test.shape[0]]
    for when, each in (("before", model), ("after", small)):
        timing = partial(seconds, each.predict, rows)
        found[f"seconds {when}"] = median_seconds(timing, timing())
    return found
