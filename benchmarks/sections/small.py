"""Small fits, one row through a table's encoding, and the threads inside a parallel search."""

from __future__ import annotations

import contextlib
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn import datasets
from sklearn.preprocessing import scale

import maxmargin
from benchmarks.bench import Bench, speed_up
from benchmarks.contenders import OURS, SKLEARN
from benchmarks.job import Job, seconds
from benchmarks.report import Report, duration, number, times
from benchmarks.workloads import Data
from maxmargin.estimators.table_model import features_of

_SIZES = (100, 200, 500, 1000, 2000)
#: A synthetic table of numbers, as wide as an image of a digit.
_WIDE = "784 numbers"
_TABLES = {"adult": "AutoSVC", "hotels": "AutoSVR", "ames": "AutoSVR", _WIDE: "AutoSVC"}
#: The command whose saved model is timed beside the automatic one.
_COMMAND = "fit --kernel rbf"
#: The last rows of a table are not fitted, and are predicted one at a time.
_TIMED_ROWS = 50


def run(bench: Bench, report: Report) -> None:
    cases = [(name, "SVC", partial(_bundled, name)) for name in ("iris", "wine", "digits")]
    for estimator in ("SVC", "SVR"):
        cases += [(f"{n:,} rows", estimator, partial(_synthetic, estimator, n)) for n in _SIZES]
    for name, estimator, data in cases:
        label = f"{estimator} on {name}"
        ours, peer = (
            bench.measure(label, Job(who, data, estimator, {})) for who in (OURS, SKLEARN)
        )
        cells = {
            "model": label,
            SKLEARN: duration(peer, scale=1e3),
            OURS: duration(ours, scale=1e3),
            "speed-up": times(speed_up(ours, peer)),
        }
        report.row("Small fits, in milliseconds", cells)
        report.target("no slower than scikit-learn", label, speed_up(ours, peer) >= 1)
    _table_rows(bench, report)
    _grid_search(bench, report)
    report.notes.append(
        "Features are standardized and parameters are the defaults. Data named by its rows is "
        "synthetic, with 20 features. A table's row is the median over 50 rows, and the bare "
        "model is given the encoded row. Runnable threads are sampled in the search's two workers."
    )


def _table_rows(bench: Bench, report: Report) -> None:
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


def _grid_search(bench: Bench, report: Report) -> None:
    data = partial(_synthetic, "SVC", 8000)
    # Forcing two threads in each worker shows what oversubscription would look like.
    for name, params in (("default", {}), ("1", {"n_jobs": 1}), ("2", {"n_jobs": 2})):
        job = Job(OURS, data, "SVC", params, grid={"C": [1, 10]})
        search = bench.measure(f"grid search, n_jobs {name}", job, _runnable_threads)
        cells = {
            "the estimator's n_jobs": name,
            "seconds": duration(search),
            "runnable threads": number(search["runnable"], "{:.1f}"),
        }
        report.row("Inside GridSearchCV(n_jobs=2)", cells)
        if not params:
            # A worker's bookkeeping threads wake briefly.
            report.target("a grid search does not oversubscribe", name, search["runnable"] <= 2.25)


def _runnable_threads(search: Any, data: Data) -> dict[str, Any]:
    """Search again, and average the workers' threads that are on a core or waiting for one."""
    counts = []
    with ThreadPoolExecutor(1) as pool:
        fit = pool.submit(search.fit, data.X_train, data.y_train)
        while wait([fit], timeout=0.005).not_done:
            counts.append(sum(_runnable(child.pid) for child in multiprocessing.active_children()))
        fit.result()
    busy = [count for count in counts if count]
    return {"runnable": statistics.fmean(busy)} if busy else {}


def _runnable(process: int | None) -> int:
    count = 0
    # A thread may end while it is being read.
    with contextlib.suppress(OSError):
        for stat in Path(f"/proc/{process}/task").glob("*/stat"):
            count += stat.read_text().rpartition(")")[2].split()[0] == "R"
    return count


def _bundled(name: str) -> Data:
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return Data.without_test_rows(scale(X), y)


def _synthetic(estimator: str, rows: int) -> Data:
    if estimator == "SVR":
        X, y = datasets.make_friedman1(rows, 20, noise=1, random_state=0)
        return Data.without_test_rows(scale(X), scale(y))
    X, y = datasets.make_classification(rows, 20, n_informative=10, random_state=0)
    return Data.without_test_rows(scale(X), y)
