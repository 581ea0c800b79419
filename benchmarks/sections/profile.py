"""Where a fit's time goes on one core, and what a second core gains."""

from __future__ import annotations

import math
from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier
from threadpoolctl import threadpool_limits

from benchmarks import probes
from benchmarks.bench import Bench, speed_up
from benchmarks.contenders import OURS
from benchmarks.isolation import Measurement
from benchmarks.job import seconds
from benchmarks.report import Report, duration, number, rounded, times
from benchmarks.workloads import Data

#: One workload of the suite for each thing that bounds a fit.
_WORKLOADS = ("shirts", "ijcnn1", "casp", "a9a-hard", "magic-hard", "letter")
#: The columns for a fit's phases, and the names under which its profile has their seconds.
_PHASES = {"kernel": "kernel", "SMO": "SMO iterations", "selection": "selection", "check": "check"}


def run(bench: Bench, report: Report) -> None:
    peak = bench.run("float32 matrix product", _peak)["flops"]
    for name in bench.chosen(_WORKLOADS):
        job = bench.job(OURS, name, n_jobs=1)
        one = bench.measure(f"{name}, one core", job, probes.solver_profile, workload_size)
        rate = one["kernel_values"] / one["fit_seconds"]
        gain = speed_up(bench.measure(name, bench.job(OURS, name)), one)
        cells = {
            "workload": name,
            "seconds": duration(one),
            "passes": rounded(one["kernel_values"] / one["pass_values"]),
            "10⁶ values/s": rounded(rate / 1e6),
            "of peak": number(rate * one["flops_per_value"] / peak, "{:.0%}"),
            **{phase: number(part, "{:.0%}") for phase, part in _fractions(one).items()},
            "all cores": times(gain),
        }
        report.row("A fit on one core, and the speed-up on all", cells)
        if not one["fit_seconds"] <= 1:
            report.target("two cores are at least 1.6× as fast as one", name, gain >= 1.6)
    report.notes.append(
        "A pass is n × support vectors kernel values, summed over the class pairs. Rates are over "
        "the whole fit. A value counts as two flops for each feature of dense data, and the peak "
        f"is a float32 BLAS product on one core: {rounded(peak / 1e9)} Gflop/s. Integer "
        "products and skipped zeros can pass that peak. A problem of one working set computes its "
        "kernel rows within SMO's time."
    )


def workload_size(model: Any, data: Data) -> dict[str, Any]:
    X, stored = data.X_train, model.dual_coef_
    used = (stored.toarray() if sparse.issparse(stored) else stored) != 0
    if is_classifier(model):
        _, labels, rows = np.unique(data.y_train, return_inverse=True, return_counts=True)
        owner = labels[model.support_]
        one_pass = sum(
            (rows[a] + rows[b]) * (used[b - 1, owner == a].sum() + used[a, owner == b].sum())
            for a, b in combinations(range(len(rows)), 2)
        )
    else:
        one_pass = X.shape[0] * used.sum()
    return {
        "pass_values": int(one_pass),
        "flops_per_value": math.nan if sparse.issparse(X) else 2 * X.shape[1],
    }


def _fractions(fit: Measurement) -> dict[str, float]:
    total = fit["last_fit_seconds"]
    fractions = {column: fit.values.get(phase, 0.0) / total for column, phase in _PHASES.items()}
    return fractions | {"Python": 1 - sum(fractions.values())}


def _peak() -> dict[str, Any]:
    size = 2048
    matrix = np.random.default_rng(0).random((size, size), dtype=np.float32)
    other, product = matrix.copy(), np.empty_like(matrix)
    with threadpool_limits(1):
        best = min(seconds(np.matmul, matrix, other, product) for _ in range(5))
    return {"flops": 2 * size**3 / best}
