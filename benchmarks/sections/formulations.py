"""The ν, one-class, linear and probability models, against scikit-learn."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import log_loss

from benchmarks import probes
from benchmarks.bench import Bench, speed_up
from benchmarks.contenders import OURS, SKLEARN
from benchmarks.isolation import Measurement
from benchmarks.job import Job
from benchmarks.report import Report, duration, number, times
from benchmarks.workloads import Data

_BREAST_CANCER_OPTIMUM = 48.8757


class _Case(NamedTuple):
    workload: str
    estimator: str
    params: dict[str, Any]
    goal: float


_CASES = (
    _Case("a9a", "NuSVC", {"nu": 0.35, "gamma": 0.05}, 10),
    _Case("california", "NuSVR", {"nu": 0.5, "C": 10}, 10),
    _Case("ijcnn1", "OneClassSVM", {"nu": 0.1, "gamma": 2}, 10),
    _Case("a9a", "SVC", {"kernel": "linear"}, 30),
    _Case("news20", "LinearSVC", {}, 1.5),
    _Case("covtype", "LinearSVC", {}, 1.5),
)


def run(bench: Bench, report: Report) -> None:
    for case in _CASES:
        if bench.chosen([case.workload]):
            _race(bench, report, case)
    _unscaled(bench, report)
    for name in bench.chosen(["a9a", "letter"]):
        _probabilities(bench, report, name)


def _race(bench: Bench, report: Report, case: _Case) -> None:
    arguments = ", ".join(f"{name}={value!r}" for name, value in case.params.items())
    label = f"`{case.estimator}({arguments})` on {case.workload}"
    checks = [linear_objective] if case.estimator == "LinearSVC" else []
    job = replace(bench.job(OURS, case.workload), estimator=case.estimator, params=case.params)
    ours, peer = _compare(bench, report, label, job, checks)
    report.target(f"at least {case.goal}× as fast", label, speed_up(ours, peer) >= case.goal)
    if checks:
        report.target("the objective is no worse", label, ours["objective"] <= peer["objective"])


def _unscaled(bench: Bench, report: Report) -> None:
    label = "`SVC(kernel='linear')` on unscaled breast cancer"
    job = Job(OURS, _breast_cancer, "SVC", {"kernel": "linear"})
    ours, _ = _compare(bench, report, label, job, [linear_objective, probes.violation])
    reached = abs(ours["objective"] - _BREAST_CANCER_OPTIMUM) <= 1e-4
    claim = f"reaches {_BREAST_CANCER_OPTIMUM} in under a second"
    report.target(claim, label, reached and ours["fit_seconds"] < 1)


def _compare(
    bench: Bench, report: Report, label: str, job: Job, checks: list[Any]
) -> tuple[Measurement, Measurement]:
    ours = bench.measure(label, job, *checks)
    peer = bench.measure(label, replace(job, contender=SKLEARN), *checks)
    cells = {
        "model": label,
        SKLEARN: duration(peer),
        OURS: duration(ours),
        "speed-up": times(speed_up(ours, peer)),
        "status": number(ours["status"]),
    }
    if checks:
        cells[f"objective, {SKLEARN}"] = number(peer["objective"], "{:,.4f}")
        cells[f"objective, {OURS}"] = number(ours["objective"], "{:,.4f}")
    report.row("Fit, in seconds", cells)
    report.target("the status is optimal", label, ours["status"] == "optimal")
    return ours, peer


def _probabilities(bench: Bench, report: Report, name: str) -> None:
    label = f"{name} with probabilities"
    job = bench.job(OURS, name, probability=True, random_state=0)
    plain = bench.measure(name, bench.job(OURS, name))
    ours = bench.measure(label, job, held_out_loss)
    reference = replace(job, contender=SKLEARN, timed=False)
    peer = bench.measure(label, reference, held_out_loss, reusable=True)
    cost = speed_up(plain, ours)
    cells = {
        "workload": name,
        "plain fit, s": duration(plain),
        "with probabilities, s": duration(ours),
        "cost": times(cost),
        f"log-loss, {SKLEARN}": "failed" if peer.error else number(peer["log_loss"], "{:.4f}"),
        f"log-loss, {OURS}": number(ours["log_loss"], "{:.4f}"),
    }
    report.row("Probabilities", cells)
    report.target("probabilities cost at most 3.5 plain fits", name, cost <= 3.5)
    close = ours["log_loss"] <= 1.03 * peer["log_loss"]
    report.target("the log-loss is at most 3% above scikit-learn's", name, close)


def linear_objective(model: Any, data: Data) -> dict[str, Any]:
    """The primal objective of a two-class linear SVC, or of a LinearSVC with its defaults."""
    scores = data.X_train @ model.coef_.T + model.intercept_
    positive = model.classes_[-scores.shape[1] :]
    hinge = np.maximum(0, 1 - np.where(data.y_train[:, None] == positive, scores, -scores))
    penalty = np.sum(model.coef_**2) / 2
    if hasattr(model, "support_"):
        return {"objective": float(penalty + model.C * hinge.sum())}
    penalty += np.sum(model.intercept_**2) / 2
    return {"objective": float(penalty + model.C * np.sum(hinge**2))}


def held_out_loss(model: Any, data: Data) -> dict[str, Any]:
    probabilities = model.predict_proba(data.X_test)
    return {"log_loss": float(log_loss(data.y_test, probabilities, labels=model.classes_))}


def _breast_cancer() -> Data:
    return Data.without_test_rows(*load_breast_cancer(return_X_y=True))
