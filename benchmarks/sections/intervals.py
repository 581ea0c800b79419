"""The coverage of `AutoSVR.predict_interval`, overall and in each fifth of the predictions.

The tables and their split are those of the section `automatic`.
"""

from __future__ import annotations

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.bench import Bench
from benchmarks.report import Report, number
from benchmarks.workloads import raw_table

_LEVEL = 0.9
#: A table with fewer test rows measures its coverage too roughly to be held to the targets.
_LEAST_TEST_ROWS = 1000


def run(bench: Bench, report: Report) -> None:
    for path in sorted((bench.data / "tables").glob("*.parquet")):
        if pd.read_parquet(path, columns=["target"])["target"].dtype.kind not in "iuf":
            continue
        found = bench.run(f"{path.stem}, intervals", partial(_measure, path, bench.rows))
        cells = {
            "table": path.stem,
            "test rows": number(found["rows"], "{:,}"),
            "covered": number(found["covered"], "{:.1%}"),
            "in the worst fifth": number(found["worst"], "{:.1%}"),
            "the same with one width": number(found["worst_of_one_width"], "{:.1%}"),
            "mean width / one width": number(found["width"], "{:.2f}"),
            "no interval": number(found["empty"], "{:.1%}"),
        }
        report.row(f"Intervals at the level {_LEVEL}", cells)
        if not found["rows"] < _LEAST_TEST_ROWS:
            report.target("covers 87% to 93%", path.stem, 0.87 <= found["covered"] <= 0.93)
            report.target("covers at least 82% of each fifth", path.stem, found["worst"] >= 0.82)
    report.notes.append(
        "The fifths are those of the predictions. A row with no interval counts as not covered. "
        f"The one width is the least that covers {_LEVEL:.0%} of the test rows themselves."
    )


def _measure(path: Path, rows: int | None) -> dict[str, Any]:
    from maxmargin import AutoSVR

    X, y, X_test, truth = raw_table(path, rows)
    model = AutoSVR().fit(X, y)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        predicted, (lower, upper) = model.predict(X_test), model.predict_interval(X_test, _LEVEL).T
    one_width = np.quantile(errors := np.abs(truth - predicted), _LEVEL)

    def worst_fifth(covered: np.ndarray) -> float:
        return float(min(map(np.mean, np.array_split(covered[predicted.argsort()], 5))))

    return {
        "rows": len(truth),
        "covered": float(np.mean(covered := (lower <= truth) & (truth <= upper))),
        "worst": worst_fifth(covered),
        "worst_of_one_width": worst_fifth(errors <= one_width),
        "width": float(np.nanmean(upper - lower) / (2 * one_width)),
        "empty": float(np.isnan(lower).mean()),
    }
