"""Reading a large CSV beside pandas, and the memory of `maxmargin fit`."""

from __future__ import annotations

import contextlib
import io
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bench import Bench
from benchmarks.job import memory, seconds
from benchmarks.report import Report, duration, number, times

_NUMBER_ROWS, _CATEGORY_ROWS = 3_000_000, 100_000
#: For each file, the most megabytes that a linear fit may take.
_GOALS = {"numbers, 17 digits": 1300, "numbers, 4 decimals": 1300, "200 categories": 500}


def run(bench: Bench, report: Report) -> None:
    for name, goal in _GOALS.items():
        rows = _NUMBER_ROWS if name.startswith("numbers") else _CATEGORY_ROWS
        rows = min(rows, bench.rows or rows)
        path = bench.results / "large" / f"{name.split()[1]}-{rows}.csv"
        bench.run(f"{name}, writing", partial(_write, name, rows, path))
        read = bench.run(f"{name}, reading", partial(_read, path, name.startswith("numbers")))
        fit = bench.run(f"{name}, fit", partial(_fit, path))
        ratio = read["ours"] / read["pandas"]
        cells = {
            "ten columns and a target": name,
            "rows": number(rows, "{:,}"),
            "file, MB": number(read["megabytes"], "{:,.0f}"),
            "reading, s": duration(read, "ours"),
            "`pandas.read_csv`, s": duration(read, "pandas"),
            "ratio": times(ratio),
            "`fit`, s": duration(fit),
            "its peak, MB": number(fit["megabytes"], "{:,.0f}"),
        }
        report.row("Reading a CSV file, and `fit --estimator LinearSVC`", cells)
        if name.startswith("numbers"):
            report.target("at most three times pandas' time", name, ratio <= 3)
        report.target("the peak is within its goal", name, fit["megabytes"] < goal)
    report.notes.append(
        "Reading ends with each column as numbers or codes, and is the best of two. `fit` includes "
        "reading and validation. Its peak is the whole process's."
    )


def _write(name: str, rows: int, path: Path) -> dict[str, Any]:
    import pyarrow.csv

    if not path.exists():
        X = np.random.default_rng(0).normal(size=(10, rows))
        columns = {f"x{at}": own.round(4) if "4" in name else own for at, own in enumerate(X)}
        if not name.startswith("numbers"):
            codes = np.random.default_rng(1).integers(200, size=X.shape).astype(str)
            columns = dict(zip(columns, np.char.add("c", codes), strict=True))
        path.parent.mkdir(parents=True, exist_ok=True)
        table = pyarrow.table(columns | {"y": (X[0] + X[1] * X[2] > 0) * 1})
        pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(quoting_style="none"))
    return {}


def _read(path: Path, is_numeric: bool) -> dict[str, Any]:
    import pandas as pd

    from maxmargin.tables.read.files import read_table

    def ours() -> None:
        table = read_table(path)
        for name in table.names:
            (table.numbers if is_numeric else table.categories)(name)

    laps = np.min([[seconds(ours), seconds(pd.read_csv, path)] for _ in range(2)], axis=0)
    return {"ours": laps[0], "pandas": laps[1], "megabytes": path.stat().st_size / 2**20}


def _fit(path: Path) -> dict[str, Any]:
    from maxmargin.cli.main import main

    words = [
        "fit",
        path,
        "--target",
        "y",
        "--estimator",
        "LinearSVC",
        "-o",
        path.with_suffix(".mm"),
    ]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        taken = seconds(main, list(map(str, words)))
    assert "accuracy" in printed.getvalue()
    return {"fit_seconds": taken, "megabytes": memory("VmHWM")}
