"""Large fits of the ν, one-class and linear models, against scikit-learn."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.datasets import load_breast_cancer

from benchmarks.bench import Bench, Race
from benchmarks.contenders import OURS, SKLEARN
from benchmarks.job import Job
from benchmarks.report import Report, duration, lead, number
from benchmarks.workloads import Data

#: scikit-learn takes up to minutes on these. It is stopped at this many times our time, or after
#: this many seconds if that is later.
_PEER_FACTOR, _PEER_SECONDS = 25, 10
_CASES = (
    ("a9a", "NuSVC", {"nu": 0.35, "gamma": 0.05}),
    ("california", "NuSVR", {"nu": 0.5, "C": 10}),
    ("ijcnn1", "OneClassSVM", {"nu": 0.1, "gamma": 2}),
    ("a9a", "SVC", {"kernel": "linear"}),
    ("news20", "LinearSVC", {}),
    ("covtype", "LinearSVC", {}),
)


def run(bench: Bench, report: Report) -> None:
    for name, estimator, params in _CASES:
        if bench.chosen([name]):
            _race(bench, report, name, Job(OURS, bench.job(OURS, name).data, estimator, params))
    unscaled = Job(OURS, _breast_cancer, "SVC", {"kernel": "linear"})
    _race(bench, report, "unscaled breast cancer", unscaled)
    report.notes.append(
        "`>` marks a fit that was stopped, and a speed-up that is therefore a lower bound."
    )


def _race(bench: Bench, report: Report, name: str, job: Job) -> None:
    arguments = ", ".join(f"{key}={value!r}" for key, value in job.params.items())
    label = f"`{job.estimator}({arguments})` on {name}"
    checks = [linear_objective] if job.estimator in ("SVC", "LinearSVC") else []
    ours = bench.measure(label, job, *checks)
    limit = min(max(_PEER_SECONDS, _PEER_FACTOR * ours["fit_seconds"]), bench.patience)
    peer = bench.measure(label, replace(job, contender=SKLEARN, limit=limit), *checks)
    cells = {
        "model": label,
        SKLEARN: duration(peer),
        OURS: duration(ours),
        "speed-up": lead(Race(ours, peer)),
        "status": number(ours["status"]),
        f"objective, {SKLEARN}": number(peer["objective"], "{:,.4f}"),
        f"objective, {OURS}": number(ours["objective"], "{:,.4f}"),
    }
    report.row("Fit, in seconds", cells)
    report.target("the status is optimal", label, ours["status"] == "optimal")
    report.target("at least 1.5× as fast", label, Race(ours, peer).lead >= 1.5)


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


def _breast_cancer() -> Data:
    return Data.without_test_rows(*load_breast_cancer(return_X_y=True))
