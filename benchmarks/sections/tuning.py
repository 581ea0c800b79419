"""SVCCV and SVRCV: a given grid, the default search, and a scale for each feature."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn import ensemble
from sklearn.model_selection import GridSearchCV

import maxmargin
from benchmarks.bench import Bench
from benchmarks.contenders import OURS
from benchmarks.duel import best_seconds, noisy_classes
from benchmarks.isolation import Measurement
from benchmarks.job import seconds
from benchmarks.report import MISSING, Report, duration, number, times
from benchmarks.workloads import Data

_GRID = {"C": np.logspace(-1, 2, 7).tolist(), "gamma": np.logspace(-3, 0, 7).tolist()}
_GRID_ROWS = 5000


def run(bench: Bench, report: Report) -> None:
    _given_grid(bench, report, "20 classes of 25 rows", _many_classes, goal=3)
    if bench.chosen(["magic-hard"]):
        first_rows = bench.job(OURS, "magic-hard", _GRID_ROWS).data
        _given_grid(bench, report, f"{_GRID_ROWS:,} rows of magic", first_rows, goal=2.5)
        search = partial(_search, bench, report, "magic", bench.job(OURS, "magic-hard").data)
        walk, grid = search(maxmargin.SVCCV()), search(maxmargin.SVCCV(Cs=6, gammas=6))
        search(maxmargin.SVCCV(per_feature=True))
        search(ensemble.HistGradientBoostingClassifier(random_state=0))
        report.target(
            "at most 0.003 below the grid", "magic", grid["score"] - walk["score"] <= 3e-3
        )
    if bench.chosen(["california"]):
        search = partial(_search, bench, report, "california", bench.job(OURS, "california").data)
        search(maxmargin.SVRCV())
        scaled = search(maxmargin.SVRCV(per_feature=True))
        search(ensemble.HistGradientBoostingRegressor(random_state=0))
        report.target("R² with scales is at least 0.825", "california", scaled["score"] >= 0.825)
    report.notes.append(
        "`GridSearchCV` is over maxmargin's own `SVC`, and the score difference is the largest in "
        "a cell's mean. It can be large where γ is so large that most decision values are within "
        "`tol` of zero. A test score is accuracy or R². Times include the refit."
    )


def _many_classes() -> Data:
    return noisy_classes(np.random.default_rng(0), 500, 20, 20)


def _given_grid(
    bench: Bench, report: Report, name: str, load: Callable[[], Data], goal: float
) -> None:
    found = bench.run(name, partial(_duel, load))
    lead = found["theirs"] / found["ours"]
    cells = {
        "data": name,
        "`SVCCV`": duration(found, "ours"),
        "`GridSearchCV`": duration(found, "theirs"),
        "speed-up": times(lead),
        "score difference": number(found["difference"], "{:.4f}"),
    }
    report.row("A 7 × 7 grid with five folds, in seconds", cells)
    report.target(f"at least {goal}× as fast", name, lead >= goal)


def _duel(load: Callable[[], Data]) -> dict[str, Any]:
    X, y, *_ = load()
    searches = (
        maxmargin.SVCCV(Cs=_GRID["C"], gammas=_GRID["gamma"], cv=5),
        GridSearchCV(maxmargin.SVC(), _GRID, cv=5),
    )
    fits = [partial(search.fit, X, y) for search in searches]
    # Twice, since a first fit also imports what it needs.
    ours, theirs = np.minimum(best_seconds(*fits), best_seconds(*fits))
    differences = np.subtract(*(search.cv_results_["mean_test_score"] for search in searches))
    return {"ours": ours, "theirs": theirs, "difference": np.abs(differences).max()}


def _search(
    bench: Bench, report: Report, name: str, load: Callable[[], Data], model: Any
) -> Measurement:
    found = bench.run(f"{name}, {model}", partial(_fit, model, load))
    cells = {
        "data": name,
        "model": f"`{model}`",
        "scales kept": found.values.get("kept", MISSING),
        "fit, s": duration(found),
        "test score": number(found["score"], "{:.4f}"),
    }
    report.row("The default search, its whole grid, and a scale for each feature", cells)
    return found


def _fit(model: Any, load: Callable[[], Data]) -> dict[str, Any]:
    X, y, X_test, y_test = load()
    found = {"fit_seconds": seconds(model.fit, X, y), "score": model.score(X_test, y_test)}
    if getattr(model, "per_feature", False):
        found["kept"] = "yes" if "kernel" in model.best_params_ else "no"
    return found
