"""What `compress` costs in accuracy, and gains in the speed of prediction."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bench import Bench
from benchmarks.contenders import OURS, build
from benchmarks.isolation import Measurement
from benchmarks.job import Job, median_seconds, seconds
from benchmarks.report import Report, duration, number, times

#: How many times fewer centers; and the targets, the score that may be lost and the speed-up.
_CASES = {
    "a9a": (50, 0.002, 8),
    "california": (50, 0.002, 25),
    "magic-hard": (20, 0.002, 10),
    "ijcnn1": (10, 0.004, 4),
    "casp": (40, None, None),
    "letter": (20, 0.01, 2),
}
_PREDICTED_ROWS = 50_000
#: The tables whose automatic models are compressed to `_BUDGET`.
_TABLES = ("magic", "credit", "computers")
#: What 32 KB of flash leaves for a model's numbers, beside its code.
_BUDGET = 27_000


def run(bench: Bench, report: Report) -> None:
    for name in bench.chosen(_CASES):
        factor, loss, goal = _CASES[name]
        found = bench.run(name, partial(_compare, bench.job(OURS, name), factor))
        report.row("`compress`", {"workload": name} | _cells(found))
        if loss and goal:
            is_kept = found["score after"] >= found["score before"] - loss
            report.target("the test score is kept", name, is_kept)
            report.target("prediction is as much faster as planned", name, _gain(found) >= goal)
    report.notes.append(f"Prediction is timed on {_PREDICTED_ROWS:,} rows, the test rows repeated.")
    paths = {name: bench.data / "tables" / f"{name}.parquet" for name in bench.chosen(_TABLES)}
    for name, path in paths.items():
        if not path.exists():
            continue
        found = bench.run(f"{name}, automatic", partial(_to_budget, path, bench.rows))
        report.row(f"Automatic models in {_BUDGET:,} bytes", {"table": name} | _cells(found))
        is_kept = found["score after"] >= found["score before"] - 0.01
        report.target("the test score is kept to 0.01", name, is_kept)


def _cells(found: Measurement) -> dict[str, Any]:
    return {
        "support vectors": number(found["before"], "{:,}"),
        "centers": number(found["after"], "{:,}"),
        "compress, s": duration(found),
        "score before": number(found["score before"], "{:.4f}"),
        "score after": number(found["score after"], "{:.4f}"),
        "predicts faster by": times(_gain(found)),
    }


def _gain(found: Measurement) -> float:
    return found["seconds before"] / found["seconds after"]


def _compare(job: Job, factor: int) -> dict[str, Any]:
    X, y, X_test, y_test = job.data()
    model = build(OURS, job.estimator, job.params).fit(X, y)
    return _measure(model, X, X_test, y_test, n_centers=max(len(model.support_) // factor, 1))


def _to_budget(path: Path, rows: int | None) -> dict[str, Any]:
    """Compress the automatic model of a table's first three quarters, and test it on the rest."""
    import pandas as pd

    from maxmargin import AutoSVC, AutoSVR

    X = pd.read_parquet(path)
    y, cut = X.pop("target").to_numpy(), len(X) * 3 // 4
    train = slice(min(cut, rows or cut))
    model = (AutoSVR if y.dtype.kind in "iuf" else AutoSVC)().fit(X[train], y[train])
    return _measure(model, X[train], X[cut:], y[cut:], max_bytes=_BUDGET)


def _measure(model: Any, X: Any, X_test: Any, y_test: Any, **size: int) -> dict[str, Any]:
    from maxmargin import compress

    small = []
    found = {"fit_seconds": seconds(lambda: small.append(compress(model, X, **size)))}
    found |= {"before": small[0].compression_.n_support, "after": small[0].compression_.n_centers}
    rows = getattr(X_test, "iloc", X_test)[np.arange(_PREDICTED_ROWS) % X_test.shape[0]]
    for when, each in (("before", model), ("after", small[0])):
        timing = partial(seconds, each.predict, rows)
        found[f"score {when}"] = each.score(X_test, y_test)
        found[f"seconds {when}"] = median_seconds(timing, timing())
    return found
