"""AutoSVC and AutoSVR on raw tables, beside gradient boosting.

Each Parquet file in the data's folder `tables` has the column `target`. Its first three quarters
train and the rest test. A target of text is a class.
"""

from __future__ import annotations

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.bench import Bench, geometric_mean
from benchmarks.isolation import Measurement
from benchmarks.job import median_seconds, seconds
from benchmarks.report import Report, duration, number, rounded
from benchmarks.workloads import raw_table

_CONTENDERS = ("boosting", "CatBoost", "maxmargin")
_TITLES = {
    "error": "Test error rate or RMSE, and its ratio to boosting's",
    "log_loss": "Test log-loss, and its ratio to boosting's",
}
#: A fit of more seconds than this is timed only once.
_LONG_SECONDS = 2.0


def run(bench: Bench, report: Report) -> None:
    found = {
        path.stem: {
            name: bench.run(f"{path.stem}, {name}", partial(_measure, name, path, bench.rows))
            for name in _CONTENDERS
        }
        for path in sorted((bench.data / "tables").glob("*.parquet"))
    }
    error, log_loss = (_compare(report, found, loss) for loss in _TITLES)
    report.target("error is at most 0.90 of boosting's", "mean", error["maxmargin"] <= 0.9)
    is_as_low = log_loss["maxmargin"] <= log_loss["CatBoost"]
    report.target("log-loss is no higher than CatBoost's", "mean", is_as_low)

    for table, own in found.items():
        report.row("Seconds to fit", {"table": table} | {name: duration(own[name]) for name in own})
        is_near = own["maxmargin"]["fit_seconds"] <= 30 * own["boosting"]["fit_seconds"]
        report.target("at most 30 times boosting's time", table, is_near)
    means = {
        name: geometric_mean([own[name]["fit_seconds"] for own in found.values()])
        for name in _CONTENDERS
    }
    report.row("Seconds to fit", {"table": "mean"} | {name: rounded(means[name]) for name in means})
    report.target("3 times CatBoost's speed", "mean", 3 * means["maxmargin"] <= means["CatBoost"])
    report.headline = (
        f"On {len(found)} real tables, [`AutoSVC` and `AutoSVR`](docs/automatic.md) have "
        f"**{error['maxmargin']:.2f} times the error** of scikit-learn's gradient boosting, where "
        f"CatBoost has {error['CatBoost']:.2f}, and fit "
        f"{means['CatBoost'] / means['maxmargin']:.1f} times as fast as CatBoost."
    )
    report.notes.append(
        "Boosting is scikit-learn's `HistGradientBoosting`. All have their defaults, and the "
        "rivals are told which columns are categories. Means are geometric, and ± is a standard "
        "error over the test rows."
    )


def _compare(
    report: Report, found: dict[str, dict[str, Measurement]], loss: str
) -> dict[str, float]:
    """Tabulate one loss, and return each contender's mean ratio to boosting's."""
    ratios: dict[str, list[float]] = {name: [] for name in _CONTENDERS[1:]}
    for table, own in found.items():
        if loss not in own["boosting"].values:
            continue
        # The rows' squared errors give an RMSE, and the other losses a plain mean.
        power = 1.0 if "log_loss" in own["boosting"].values else 0.5
        theirs = np.array(own["boosting"][loss])
        cells = {"table": table, "boosting": f"{theirs.mean() ** power:.4g}"}
        for name in ratios:
            ours = np.array(own[name][loss])
            ratio = ours.mean() / theirs.mean()
            error = (ours - ratio * theirs).std() / theirs.mean() / math.sqrt(len(theirs))
            ratio, error = ratio**power, power * ratio ** (power - 1) * error
            ratios[name].append(float(ratio))
            cells[name] = f"{ratio:.2f} ± {error:.2f}"
        report.row(_TITLES[loss], cells)
        report.target(
            f"{loss} is within two standard errors of 1.05", table, ratio <= 1.05 + 2 * error
        )
    means = {name: geometric_mean(own) for name, own in ratios.items()}
    report.row(
        _TITLES[loss], {"table": "mean"} | {k: number(v, "{:.3f}") for k, v in means.items()}
    )
    return means


def _measure(contender: str, path: Path, rows: int | None) -> dict[str, Any]:
    """Fit and time one contender, and return its loss on each test row."""
    X, y, X_test, y_test = raw_table(path, rows)
    is_classes = y.dtype.kind not in "iuf"
    model, both = _model_and_input(contender, pd.concat([X, X_test]), is_classes=is_classes)
    X, X_test = both[: len(y)], both[len(y) :]
    fit = partial(seconds, model.fit, X, y)
    first = fit()
    found = {"fit_seconds": first if first > _LONG_SECONDS else median_seconds(fit, first)}
    predicted = np.ravel(model.predict(X_test))
    if not is_classes:
        return found | {"error": ((predicted - y_test) ** 2).tolist()}
    of_truth = (model.predict_proba(X_test) * (y_test[:, None] == model.classes_)).sum(axis=1)
    log_loss = -np.log(of_truth.clip(1e-15))
    return found | {"error": (predicted != y_test).tolist(), "log_loss": log_loss.tolist()}


def _model_and_input(contender: str, X: Any, *, is_classes: bool) -> tuple[Any, Any]:
    """Return the contender's estimator, and the table in the form that it needs."""
    text = [name for name in X if not pd.api.types.is_numeric_dtype(X[name])]
    if contender == "boosting":
        from sklearn import ensemble

        kind = "Classifier" if is_classes else "Regressor"
        model = getattr(ensemble, f"HistGradientBoosting{kind}")(random_state=0)
        return model, X.astype(dict.fromkeys(text, "category"))
    if contender == "CatBoost":
        from catboost import CatBoostClassifier, CatBoostRegressor

        booster = CatBoostClassifier if is_classes else CatBoostRegressor
        filled = X.assign(**{name: X[name].astype(object).fillna("").astype(str) for name in text})
        return booster(cat_features=text, verbose=False, allow_writing_files=False), filled
    from maxmargin import AutoSVC, AutoSVR

    return AutoSVC() if is_classes else AutoSVR(), X
