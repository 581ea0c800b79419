"""Small problems with many classes or features, against scikit-learn."""

from __future__ import annotations

import resource
import warnings
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import svm
from sklearn.datasets import load_iris
from sklearn.model_selection import LeaveOneGroupOut, permutation_test_score
from sklearn.preprocessing import scale

import maxmargin
from benchmarks.bench import Bench
from benchmarks.duel import best_seconds, noisy_classes
from benchmarks.report import Report, duration, times

#: From a library's module to the call that is timed.
Work = Callable[[ModuleType], Callable[[], object]]

_GOAL, _MOST_MEGABYTES = 1.5, 1024


def _classes(rows: int, features: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    return noisy_classes(np.random.default_rng(0), rows, features, classes)[:2]


def _fit(kernel: str, shape: tuple[int, int, int], library: ModuleType) -> Callable[[], object]:
    return partial(library.SVC(kernel=kernel).fit, *_classes(*shape))


def _iris(library: ModuleType) -> Callable[[], object]:
    X, y = load_iris(return_X_y=True)
    return partial(library.SVC().fit, scale(X), y)


def _permutations(library: ModuleType) -> Callable[[], object]:
    model, (X, y) = library.SVC(kernel="linear"), _classes(160, 500, 8)
    options = {"groups": np.arange(160) // 16, "cv": LeaveOneGroupOut(), "n_permutations": 10}
    return partial(permutation_test_score, model, X, y, **options)


def _coupling(library: ModuleType) -> Callable[[], object]:
    X, y = _classes(1000, 20, 100)
    return partial(library.SVC(probability=True).fit(X, y).predict_proba, X[:200])


def _sparse_row(library: ModuleType) -> Callable[[], object]:
    X = sparse.random(1800, 8000, density=0.002, format="csr", random_state=0)
    return partial(library.SVC(kernel="linear").fit(X, np.arange(1800) % 60).predict, X[:1])


CASES: dict[str, Work] = {
    "iris": _iris,
    "linear, 160 × 500, 8 classes": partial(_fit, "linear", (160, 500, 8)),
    "linear, 100 × 2,000, 2 classes": partial(_fit, "linear", (100, 2000, 2)),
    "linear, 1,800 × 384, 50 classes": partial(_fit, "linear", (1800, 384, 50)),
    "1,000 classes of 5 rows": partial(_fit, "rbf", (5000, 8, 1000)),
    "`permutation_test_score`, 160 × 500": _permutations,
    "`predict_proba`, 100 classes, 200 rows": _coupling,
    "`predict`, one sparse row, 60 classes": _sparse_row,
}


def run(bench: Bench, report: Report) -> None:
    for name, work in CASES.items():
        found = bench.run(name, partial(_duel, work))
        lead = found["theirs"] / found["ours"]
        cells = {
            "work": name,
            "scikit-learn": duration(found, "theirs", scale=1e3),
            "maxmargin": duration(found, "ours", scale=1e3),
            "speed-up": times(lead),
            "process, MB": f"{found['megabytes']:,.0f}",
        }
        report.row("Many classes or features, in milliseconds", cells)
        report.target(f"at least {_GOAL}× as fast", name, lead >= _GOAL)
        report.target("under 1 GB", name, found["megabytes"] < _MOST_MEGABYTES)
    report.notes.append(
        "Each is `SVC`, and a fit unless named. Apart from iris and the sparse rows, the data are "
        "noise around class means. The memory is the peak before scikit-learn's turn."
    )


def _duel(work: Work) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):
        (call := work(maxmargin))()
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        ours, theirs = best_seconds(call, work(svm))
    return {"ours": ours, "theirs": theirs, "megabytes": megabytes}
