"""A scale for each feature, beside one γ and gradient boosting."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from benchmarks.bench import Bench
from benchmarks.contenders import OURS
from benchmarks.job import seconds
from benchmarks.report import Report, duration, number, times
from benchmarks.workloads import Data

_DATA_SETS = {"california": "california", "magic-hard": "magic", "a9a": "a9a"}
_TITLE = "Test R² or accuracy after the default search"


def run(bench: Bench, report: Report) -> None:
    for name in bench.chosen(_DATA_SETS):
        label, job = _DATA_SETS[name], bench.job(OURS, name)
        tuner = f"{job.estimator}CV"
        shared = bench.run(f"{label}, one γ", partial(_search, job.data, tuner, False))
        own = bench.run(f"{label}, scales", partial(_search, job.data, tuner, True))
        boosting = bench.run(f"{label}, boosting", partial(_boost, job.data, job.estimator))
        slowdown = own["fit_seconds"] / shared["fit_seconds"]
        cells = {
            "data": label,
            "one γ": number(shared["score"], "{:.4f}"),
            "`per_feature`": number(own["score"], "{:.4f}"),
            "boosting": number(boosting["score"], "{:.4f}"),
            "scales kept": number(own["kept"]),
            "one γ, s": duration(shared),
            "`per_feature`, s": duration(own),
            "ratio": times(slowdown),
            "boosting, s": duration(boosting),
        }
        report.row(_TITLE, cells)
        if job.estimator == "SVR":
            report.target("R² is at least 0.825", label, own["score"] >= 0.825)
        report.target("at most 0.004 below one γ", label, own["score"] >= shared["score"] - 0.004)
        report.target("at most three times the plain search", label, slowdown <= 3)
    report.notes.append("Boosting is scikit-learn's `HistGradientBoosting`, with its defaults.")


def _fit(model: Any, X: Any, y: Any, X_test: Any, y_test: Any) -> dict[str, Any]:
    return {"fit_seconds": seconds(model.fit, X, y), "score": model.score(X_test, y_test)}


def _search(load: Callable[[], Data], estimator: str, per_feature: bool) -> dict[str, Any]:
    import maxmargin

    search = getattr(maxmargin, estimator)(per_feature=per_feature)
    return _fit(search, *load()) | {"kept": "yes" if "kernel" in search.best_params_ else "no"}


def _boost(load: Callable[[], Data], estimator: str) -> dict[str, Any]:
    kind = HistGradientBoostingRegressor if estimator == "SVR" else HistGradientBoostingClassifier
    arrays = (each.toarray() if hasattr(each, "toarray") else each for each in load())
    return _fit(kind(random_state=0), *arrays)
