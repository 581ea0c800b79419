"""What a composite and a Matérn kernel cost beside RBF."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from benchmarks import probes
from benchmarks.bench import Bench
from benchmarks.contenders import OURS
from benchmarks.job import Job
from benchmarks.report import Report, duration, number, rounded, times
from benchmarks.sections.scale import BOUND, memory_cells

#: Built from `maxmargin.kernels` in the contender's process. The first is the yardstick.
_KERNELS = {
    "RBF": lambda k: k.RBF(gamma=2),
    "RBF + Polynomial": lambda k: k.RBF(gamma=2) + k.Polynomial(degree=2, gamma=1, coef0=1),
    "Matern": lambda k: k.Matern(length_scale=0.5, nu=1.5),
}


def run(bench: Bench, report: Report) -> None:
    if not bench.chosen(["ijcnn1"]):
        return
    job = bench.job(OURS, "ijcnn1", n_jobs=1, gamma="scale")
    costs = {}
    for name in _KERNELS:
        fit = bench.run(f"ijcnn1 with {name}", partial(_measure, job, name))
        costs[name] = fit["kernel"] / fit["kernel_values"] or math.nan
        cells = {
            "kernel": f"`{name}`",
            "fit, s": duration(fit),
            "status": number(fit["status"]),
            "test score": number(fit["score"], "{:.4f}"),
            "10⁶ values": rounded(fit["kernel_values"] / 1e6),
            "ns per value": rounded(costs[name] * 1e9),
            "against RBF": times(costs[name] / costs["RBF"]),
            **memory_cells(report, name, fit),
        }
        report.row("Kernels on ijcnn1, on one core", cells)
        report.target("a value costs at most 3× RBF's", name, costs[name] <= 3 * costs["RBF"])
    report.notes.append(f"A value's cost is the time in kernel tiles over their count. {BOUND}")


def _measure(job: Job, name: str) -> dict[str, Any]:
    kernel = _KERNELS[name](import_module("maxmargin.kernels"))
    job = replace(job, params=job.params | {"kernel": kernel})
    return job.measure([probes.solver_profile, probes.prediction])
