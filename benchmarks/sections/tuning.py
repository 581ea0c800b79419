"""SVCCV and SVRCV against a grid search of cold fits."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.model_selection import GridSearchCV

import maxmargin
from benchmarks.bench import Bench, geometric_mean, speed_up
from benchmarks.contenders import OURS, SKLEARN
from benchmarks.duel import best_seconds, noisy_classes
from benchmarks.isolation import Measurement
from benchmarks.report import Report, duration, number, times
from benchmarks.workloads import Data

_ROWS = 5000
_GRID = {"C": np.logspace(-1, 2, 7).tolist(), "gamma": np.logspace(-3, 0, 7).tolist()}
_DATA_SETS = {"magic-hard": "magic", "a9a": "a9a", "california": "california"}
#: The least mean speed-up over `GridSearchCV` on each contender's estimator.
_GOALS = {SKLEARN: 25, OURS: 2.5}
_TITLE = f"A 7 × 7 grid with five folds on {_ROWS:,} rows, in seconds"
#: The least speed-up with many small classes.
_CLASSES_GOAL = 3


def run(bench: Bench, report: Report) -> None:
    _large_problems(bench, report)
    _many_classes(bench, report)


def _many_classes(bench: Bench, report: Report) -> None:
    label = "20 classes of 25 rows"
    found = bench.run(label, _duel_on_many_classes)
    lead = found["theirs"] / found["ours"]
    cells = {"data": label, "SVCCV": duration(found, "ours")}
    cells |= {f"`GridSearchCV`, {OURS}": duration(found, "theirs"), "speed-up": times(lead)}
    report.row("The same grid on many small classes, with default `n_jobs`, in seconds", cells)
    report.target(
        f"at least {_CLASSES_GOAL}× as fast with many classes", label, lead >= _CLASSES_GOAL
    )


def _duel_on_many_classes() -> dict[str, Any]:
    X, y = noisy_classes(np.random.default_rng(0), 500, 20, 20)[:2]
    searches = (
        maxmargin.SVCCV(Cs=_GRID["C"], gammas=_GRID["gamma"]),
        GridSearchCV(maxmargin.SVC(), _GRID),
    )
    ours, theirs = best_seconds(*(partial(search.fit, X, y) for search in searches))
    return {"ours": ours, "theirs": theirs}


def _large_problems(bench: Bench, report: Report) -> None:
    leads: dict[str, list[float]] = {contender: [] for contender in _GOALS}
    for name in bench.chosen(_DATA_SETS):
        label, job = _DATA_SETS[name], bench.job(OURS, name, _ROWS)
        params = {"Cs": _GRID["C"], "gammas": _GRID["gamma"], "cv": 5}
        params |= {"epsilons": [0.1]} if job.estimator == "SVR" else {}
        tuner = replace(job, estimator=f"{job.estimator}CV", params=params)
        ours = bench.measure(f"{label}, {tuner.estimator}", tuner, _cell_scores)
        cells, searches = {"data": label, "SVCCV or SVRCV": duration(ours)}, {}
        for contender in _GOALS:
            search = replace(job, contender=contender, params={}, grid=_GRID)
            searches[contender] = bench.measure(f"{label}, GridSearchCV", search, _cell_scores)
            leads[contender].append(speed_up(ours, searches[contender]))
            cells[f"search, {contender}"] = duration(searches[contender])
            cells[f"over {contender}"] = times(leads[contender][-1])
        difference = _largest_difference(ours, searches[OURS])
        report.row(_TITLE, cells | {"score difference": number(difference, "{:.4f}")})
        report.target("every cell is within 0.002 of cold fits", label, difference <= 0.002)
    if not leads[OURS]:
        return
    means = {contender: geometric_mean(ratios) for contender, ratios in leads.items()}
    cells = {f"over {contender}": times(mean) for contender, mean in means.items()}
    report.row(_TITLE, {"data": "geometric mean", **cells})
    for contender, goal in _GOALS.items():
        claim = f"at least {goal}× as fast as a search over {contender}"
        report.target(claim, times(means[contender]), means[contender] >= goal)
    report.notes.append(
        "A search is `GridSearchCV(n_jobs=2)` over that library's `SVC` or `SVR`. The score "
        "difference is the largest between a cell's mean score and that of maxmargin's cold fits."
    )


def _cell_scores(search: Any, data: Data) -> dict[str, Any]:
    return {"cell_scores": [float(score) for score in search.cv_results_["mean_test_score"]]}


def _largest_difference(one: Measurement, other: Measurement) -> float:
    if not (one.values and other.values):
        return math.nan
    return float(np.abs(np.subtract(one["cell_scores"], other["cell_scores"])).max())
