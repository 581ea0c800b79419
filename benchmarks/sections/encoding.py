"""One row through a table's encoding, beside the bare model."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn import datasets

import maxmargin
from benchmarks.bench import Bench
from benchmarks.job import seconds
from benchmarks.report import Report, duration, times
from maxmargin.estimators.table_model import features_of

#: A synthetic table of numbers, as wide as an image of a digit.
_WIDE = "784 numbers"
_TABLES = {"adult": "AutoSVC", "hotels": "AutoSVR", "ames": "AutoSVR", _WIDE: "AutoSVC"}
#: The command whose saved model is timed beside the automatic one.
_COMMAND = "fit --kernel rbf"
#: The last rows of a table are not fitted, and are predicted one at a time.
_TIMED_ROWS = 50


def run(bench: Bench, report: Report) -> None:
    for name, automatic in _TABLES.items():
        for model in (automatic, _COMMAND):
            label = f"one row of {name}, {model}"
            row = bench.run(label, partial(_time_rows, bench.data, name, model, bench.rows))
            cells = {"table": name, "model": model, "bare model": duration(row, "bare", 1e6)}
            for form in ("data frame", "dict"):
                ratio = row[form] / row["bare"]
                cells |= {form: duration(row, form, 1e6), f"{form} ÷ bare": times(ratio)}
                claim = "a row takes at most 3 times the bare model's time"
                report.target(claim, f"{label}, as a {form}", ratio <= 3)
            report.row("One row through a table's encoding, in microseconds", cells)
    report.notes.append(
        f"Each time is a median over {_TIMED_ROWS} rows. The bare model is given the encoded row."
    )


def _time_rows(folder: Path, name: str, model: str, most_rows: int | None) -> dict[str, Any]:
    """Return the median seconds to predict a row: encoded already, as a frame, and as a dict."""
    table = _wide_table() if name == _WIDE else pd.read_parquet(folder / f"tables/{name}.parquet")
    fitted, bare = _fitted_on(table[:-_TIMED_ROWS][:most_rows], model)
    found: dict[str, list[float]] = {"bare": [], "data frame": [], "dict": []}
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of unseen categories
        for at in range(-_TIMED_ROWS, 0):
            row = table.iloc[[at]].drop(columns="target")
            calls = (
                (bare, features_of(fitted, row)),
                (fitted, row),
                (fitted, *row.to_dict("records")),
            )
            for own, (predictor, X) in zip(found.values(), calls, strict=True):
                own.append(statistics.median(seconds(predictor.predict, X) for _ in range(5)))
    return {form: statistics.median(own) for form, own in found.items()}


def _fitted_on(table: pd.DataFrame, model: str) -> tuple[Any, Any]:
    """Return a model of the table's raw columns, and the estimator inside it."""
    if model != _COMMAND:
        fitted = getattr(maxmargin, model)().fit(table.drop(columns="target"), table["target"])
        return fitted, fitted.best_estimator_
    with tempfile.TemporaryDirectory() as folder:
        table.to_parquet(source := f"{folder}/table.parquet", index=False)
        saved, flags = f"{folder}/model", ["--target", "target", "--no-validation"]
        command = [sys.executable, "-m", "maxmargin", *model.split(), source, *flags, "-o", saved]
        subprocess.run(command, check=True)
        fitted = maxmargin.load(saved)
    return fitted, fitted.estimator


def _wide_table() -> pd.DataFrame:
    X, y = datasets.make_classification(2000, 784, n_informative=20, random_state=0)
    return pd.DataFrame(X).add_prefix("x").assign(target=y)
