"""Large, dense, real-valued data, against scikit-learn-intelex in float32."""

from __future__ import annotations

from benchmarks import probes
from benchmarks.bench import Bench, geometric_mean, speed_up
from benchmarks.contenders import INTELEX_32, OURS
from benchmarks.report import Report, duration, number, times
from benchmarks.workloads import EVERYDAY

_TITLE = "Dense, real-valued data, in seconds"
_GOAL = 3


def run(bench: Bench, report: Report) -> None:
    leads: dict[str, list[float]] = {"fit": [], "predict": []}
    for name in bench.chosen(EVERYDAY):
        ours = bench.measure(name, bench.job(OURS, name), probes.prediction, probes.violation)
        rival = bench.measure(name, bench.job(INTELEX_32, name), probes.prediction)
        cells = {"workload": name}
        for step, own in leads.items():
            own.append(speed_up(ours, rival, quantity := f"{step}_seconds"))
            cells[f"{step}, intelex"] = duration(rival, quantity)
            cells[f"{step}, {OURS}"] = duration(ours, quantity)
            cells[f"{step} speed-up"] = times(own[-1])
        report.row(_TITLE, cells | {"test score": number(ours["score"], "{:.4f}")})
        is_close = abs(ours["score"] - EVERYDAY[name].score) <= 0.002
        report.target("the score is within 0.002 of the exact solution's", name, is_close)
        report.target("the status is optimal", name, ours["status"] == "optimal")
        report.target("the violation is at most 1.05 × tol", name, ours["violation"] <= 1.05e-3)
        report.target(f"each fit is at least {_GOAL}× as fast", name, leads["fit"][-1] >= _GOAL)
        report.target("no prediction is slower", name, leads["predict"][-1] >= 1)
    means = {f"{step} speed-up": times(geometric_mean(own)) for step, own in leads.items()}
    report.row(_TITLE, {"workload": "geometric mean", **means})
    report.notes.append("intelex gets float32, and its answers are not checked.")
