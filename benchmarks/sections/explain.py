"""Exact Shapley values against shap's sampling."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import sklearn.svm

from benchmarks.bench import Bench
from benchmarks.contenders import OURS
from benchmarks.report import Report, duration, number, times
from benchmarks.workloads import Data

_BACKGROUND, _OUR_ROWS = 50, 32
#: The training rows of the classifiers, few enough for `KernelExplainer` to end in half a minute.
_ADULT_ROWS, _LETTER_ROWS = 10_000, 2000


def run(bench: Bench, report: Report) -> None:
    if not bench.chosen(["california"]):
        return
    job, letter = bench.job(OURS, "california"), bench.job(OURS, "letter", rows=_LETTER_ROWS)
    adult = partial(_adult, bench.data, bench.rows or _ADULT_ROWS)
    for label, problem in {
        "california": (job.data, "SVR", job.params),
        "adult, one-hot": (adult, "SVC", {}),
        "letter, by class": (letter.data, "SVC", letter.params),
    }.items():
        found = bench.run(f"{label}, Shapley values", partial(_explain, *problem))
        lead = found["shap_seconds"] / found["row_seconds"]
        cells = {
            "data": label,
            "features": number(found["features"]),
            "support vectors": number(found["support"], "{:,}"),
            "`shapley_values`, ms": duration(found, "row_seconds", 1e3),
            "`KernelExplainer`, ms": duration(found, "shap_seconds", 1e3),
            "faster by": times(lead),
            "its largest error": number(found["error"], "{:.1e}"),
        }
        report.row(f"One row against {_BACKGROUND} background rows", cells)
        report.target("at least 200× as fast as KernelExplainer", label, lead >= 200)
    report.notes.append(
        f"Ours is the mean over {_OUR_ROWS} rows. `KernelExplainer` explains one row of "
        "scikit-learn's model, with its default number of coalitions and no feature selection. "
        f"Adult has {_ADULT_ROWS:,} training rows, and letter {_LETTER_ROWS:,} in 26 classes."
    )


def _adult(folder: Path, rows: int | None) -> Data:
    import pandas as pd

    table = pd.read_csv(folder / "text" / "adult_train.csv", nrows=rows)
    y, numbers = table.pop("income").to_numpy(), table.select_dtypes("number")
    table[numbers.columns] = (numbers - numbers.mean()) / numbers.std()
    X = pd.get_dummies(table).to_numpy(float)
    return Data(X, y, X[::-1], y[::-1])


def _class_scores(model: sklearn.svm.SVC) -> Callable[[Any], Any]:
    """Return the function that sums each class's pair scores, signed in its favor."""
    classes = np.eye(len(model.classes_))
    first, second = np.triu_indices(len(classes), 1)
    model.set_params(decision_function_shape="ovo")
    return lambda X: model.decision_function(X) @ (classes[first] - classes[second])


def _explain(load: Callable[[], Data], estimator: str, params: dict[str, Any]) -> dict[str, Any]:
    import shap

    import maxmargin

    X, y, new, _ = load()
    theirs, background = getattr(sklearn.svm, estimator)(**params).fit(X, y), X[:_BACKGROUND]
    ours = maxmargin.from_sklearn(theirs)
    by_class = len(getattr(theirs, "classes_", ())) > 2
    score = getattr(theirs, "decision_function", theirs.predict)
    explainer = shap.KernelExplainer(_class_scores(theirs) if by_class else score, background)
    started = time.perf_counter()
    exact = maxmargin.shapley_values(ours, new[:_OUR_ROWS], background, by_class=by_class)
    between = time.perf_counter()
    sampled = explainer.shap_values(new[:1], l1_reg=False, silent=True)
    return {
        "row_seconds": (between - started) / len(exact),
        "shap_seconds": time.perf_counter() - between,
        "error": float(np.abs(sampled - exact[:1]).max()),
        "features": X.shape[1],
        "support": len(theirs.support_),
    }
