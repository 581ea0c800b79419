"""What a round asks of a GPU, in the plain form and fused. It needs Triton, and no card."""

from __future__ import annotations

import warnings
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from benchmarks.bench import Bench
from benchmarks.isolation import Measurement
from benchmarks.job import MEGABYTE
from benchmarks.report import Report, number, rounded


class Case(NamedTuple):
    estimator: str
    kernel: str
    rows: int
    classes: int = 2


CASES = {
    "RBF, 20,000 rows": Case("SVC", "RBF", 20_000),
    "Laplacian, 3,000 rows": Case("SVC", "Laplacian", 3000),
    "RBF, 10 pairs of 2,200 rows": Case("SVC", "RBF", 5500, classes=5),
    "RBF, 5 folds of 2,600 rows and their refit": Case("SVCCV", "RBF", 2600),
}
#: As covtype has.
_FEATURES = 54
_STEPS = 800


def run(bench: Bench, report: Report) -> None:
    forms = {
        form: bench.run(
            form, partial(_count_all, bench.rows, flag), {"TRITON_INTERPRET": f"{flag:d}"}
        )
        for form, flag in (("plain", False), ("fused", True))
    }
    for name in CASES:
        found = {form: Measurement(each.values.get(name, {})) for form, each in forms.items()}
        for form, each in found.items():
            cells = {key: number(each[key], "{:.1f}") for key in ("launches", "copies", "waits")}
            traffic = rounded(each["bytes"] / MEGABYTE)
            report.row("One problem's round", {"fit": name, "form": form, **cells, "MB": traffic})
        for key in ("launches", "bytes"):
            report.target(f"fused has fewer {key}", name, found["fused"][key] < found["plain"][key])
    report.notes.append(
        f"Means over the rounds of each problem's first {_STEPS:,} steps, on {_FEATURES} random "
        "features. They are counted on the CPU, by watching PyTorch's "
        "operations and Triton's interpreter. An operation of PyTorch counts as one launch, though "
        "a sort takes several. Copies go to or from the host. MB is device memory read and "
        "written, with each byte once for a launch, as if the caches held what it reads again. "
        "How many problems share a launch varies a little from run to run."
    )


def _count_all(rows: int | None, fused: bool) -> dict[str, Any]:
    return {
        name: _count(case._replace(rows=min(case.rows, rows or case.rows)), fused=fused)
        for name, case in CASES.items()
    }


def _count(case: Case, *, fused: bool) -> dict[str, Any]:
    maxmargin, ledger = (
        import_module("maxmargin"),
        import_module("benchmarks.device_ledger").Ledger(),
    )
    X = np.random.default_rng(0).normal(size=(case.rows, _FEATURES))
    kernel = "rbf" if case.kernel == "RBF" else getattr(maxmargin.kernels, case.kernel)(0.02)
    grid = {"Cs": [1.0], "gammas": [0.02]} if case.estimator == "SVCCV" else {}
    model = getattr(maxmargin, case.estimator)(
        kernel=kernel, device="torch-cpu", max_iter=_STEPS, **grid
    )
    with ledger.watching(fused=fused), warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", ".*fused kernels cannot be used")
        model.fit(X, np.arange(case.rows) % case.classes)
    return {key: total / ledger.totals["rounds"] for key, total in ledger.totals.items()}
