"""The log-loss of `probability=True`, against scikit-learn's."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import log_loss

from benchmarks.bench import Bench
from benchmarks.contenders import OURS, SKLEARN
from benchmarks.job import Job
from benchmarks.report import Report, number
from benchmarks.workloads import Data, load

_RARE_FRACTION = 0.03
#: The first rows of a9a and letter, few enough for scikit-learn's six fits to take seconds.
_ROWS = 5000


def run(bench: Bench, report: Report) -> None:
    jobs = {
        f"{name}, {_ROWS:,} rows": bench.job(OURS, name, _ROWS)
        for name in bench.chosen(["a9a", "letter"])
    }
    if bench.chosen(["magic-hard"]):
        thinned = partial(_thinned_magic, bench.data, bench.rows)
        jobs[f"magic, {_RARE_FRACTION:.0%} positive"] = Job(OURS, thinned, "SVC", {})
    for name, job in jobs.items():
        for class_weight in (None, "balanced"):
            _compare(bench, report, name, job, class_weight)


def _compare(bench: Bench, report: Report, name: str, job: Job, class_weight: Any) -> None:
    label = f"{name}, class_weight={class_weight!r}"

    def loss(contender: str) -> float:
        changes = {"probability": True, "class_weight": class_weight, "random_state": 0}
        fit = replace(job, contender=contender, params=job.params | changes, timed=False)
        return bench.measure(label, fit, _held_out_loss)["log_loss"]

    peer, ours = loss(SKLEARN), loss(OURS)
    cells = {
        "workload": name,
        "`class_weight`": f"`{class_weight!r}`",
        SKLEARN: number(peer, "{:.4f}"),
        OURS: number(ours, "{:.4f}"),
        f"{OURS} / {SKLEARN}": number(ours / peer, "{:.3f}"),
    }
    report.row("Log-loss with `probability=True`", cells)
    report.target("the log-loss is at most 2% above scikit-learn's", label, ours <= 1.02 * peer)


def _held_out_loss(model: Any, data: Data) -> dict[str, Any]:
    probabilities = model.predict_proba(data.X_test)
    return {"log_loss": float(log_loss(data.y_test, probabilities, labels=model.classes_))}


def _thinned_magic(folder: Path, rows: int | None) -> Data:
    """Every row of the commoner class, and a random few of the other."""
    data, random = load("magic-hard", folder, rows), np.random.default_rng(0)
    labels, counts = np.unique(data.y_train, return_counts=True)

    def thinned(X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        kept = y == labels[counts.argmax()]
        few = round(kept.sum() * _RARE_FRACTION / (1 - _RARE_FRACTION))
        kept[random.choice(np.flatnonzero(~kept), few, replace=False)] = True
        return X[kept], y[kept]

    return Data(*thinned(data.X_train, data.y_train), *thinned(data.X_test, data.y_test))
