"""What other kernels cost beside RBF, on one-hot tables and on fingerprints."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.bench import Bench
from benchmarks.job import median_seconds, seconds
from benchmarks.random_problems import fingerprints
from benchmarks.report import Report, duration, number, times

#: Built from a gamma for each feature. The first is the yardstick.
_PER_FEATURE = {
    "RBF": lambda k, gammas: k.RBF(gammas),
    "Laplacian": lambda k, gammas: k.Laplacian(gammas),
    "Matern": lambda k, gammas: k.Matern(gammas**-0.5),
    "Laplacian + RBF": lambda k, gammas: k.Laplacian(gammas) + k.RBF(gammas),
}
_TABLES = ("adult", "hotels")
_TABLE_ROWS = 15_000
#: The median gamma, at which a typical kernel value is about a half.
_MEDIAN_GAMMA = 0.04
_FINGERPRINTS = 4000


def run(bench: Bench, report: Report) -> None:
    _tables(bench, report)
    _fingerprints(bench, report)


def _tables(bench: Bench, report: Report) -> None:
    rows = min(bench.rows or _TABLE_ROWS, _TABLE_ROWS)
    for table in bench.chosen(_TABLES):
        path, fits = bench.data / "tables" / f"{table}.parquet", {}
        for name in _PER_FEATURE:
            fit = fits[name] = bench.run(
                f"{table} with {name}", partial(fit_table, path, name, rows)
            )
            cells = {
                "table": table,
                "features": number(fit["features"]),
                "kernel": f"`{name}`",
                "fit, s": duration(fit),
                "status": number(fit["status"]),
                "against RBF": times(fit["fit_seconds"] / fits["RBF"]["fit_seconds"]),
            }
            report.row(
                "A scale for each feature, on numbers and one-hot columns, on one core", cells
            )


def _fingerprints(bench: Bench, report: Report) -> None:
    if not bench.chosen(["fingerprints"]):
        return
    rows = min(bench.rows or _FINGERPRINTS, _FINGERPRINTS)
    found = bench.run("Tanimoto", partial(predict_fingerprints, rows))
    lead = found["product_seconds"] / found["predict_seconds"]
    cells = {
        "rows": f"{rows:,}",
        "support vectors": number(found["support_vectors"], "{:,}"),
        "`predict`, ms": duration(found, "predict_seconds", 1e3),
        "NumPy's float32 product, ms": duration(found, "product_seconds", 1e3),
        "lead": times(lead),
    }
    report.row("`Tanimoto` on 2,048-bit fingerprints in `uint8`, on one core", cells)
    report.target("5 times the speed of NumPy's product", "Tanimoto", lead >= 5)


def fit_table(path: Path, name: str = "Laplacian", rows: int = _TABLE_ROWS) -> dict[str, Any]:
    """Time a fit on a table's scaled numbers and one-hot categories, with random gammas."""
    table, ours = pd.read_parquet(path)[:rows], import_module("maxmargin")
    y, numbers = table.pop("target").to_numpy(), table.select_dtypes("number")
    scaled = (numbers - numbers.mean()) / numbers.std().replace(0, 1)
    X = np.hstack([scaled, pd.get_dummies(table.drop(columns=numbers.columns), dtype=float)])
    gammas = _MEDIAN_GAMMA * np.random.default_rng(0).lognormal(size=X.shape[1])
    kernel = _PER_FEATURE[name](import_module("maxmargin.kernels"), gammas)
    if y.dtype.kind == "f":
        model, y = ours.SVR(kernel=kernel, n_jobs=1), (y - y.mean()) / y.std()
    else:
        model = ours.SVC(kernel=kernel, n_jobs=1)
    fit_seconds = _median(model.fit, np.ascontiguousarray(X), y)
    return {"fit_seconds": fit_seconds, "features": X.shape[1], "status": model.certificate_.status}


def predict_fingerprints(rows: int = _FINGERPRINTS) -> dict[str, Any]:
    """Time `predict`, and the bare product of the same rows with the support vectors."""
    X, y, new, _ = fingerprints(np.random.default_rng(0), rows, rows)
    kernel = import_module("maxmargin.kernels").Tanimoto()
    model = import_module("maxmargin").SVC(kernel=kernel, n_jobs=1).fit(X, y)
    singles = new.astype(np.float32), model.support_vectors_.astype(np.float32).T
    with threadpool_limits(1):
        product_seconds = _median(np.matmul, *singles)
    return {
        "predict_seconds": _median(model.predict, new),
        "product_seconds": product_seconds,
        "support_vectors": len(model.support_),
    }


def _median(function: Any, *arguments: Any) -> float:
    again = partial(seconds, function, *arguments)
    return median_seconds(again, again())
