"""The false alarms and the AUC of `AutoOneClassSVM`, beside a default `OneClassSVM`.

One class of a data set is normal, and the test rows of the others are novel.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bench import Bench
from benchmarks.job import seconds
from benchmarks.report import Report, duration, number
from benchmarks.workloads import Data, raw_table, read

_RATE = 0.01
#: Each data set, with the number of its classes that are normal in turn, the commonest first.
_NORMAL_CLASSES = {"shuttle": 1, "usps": 10, "letter": 26, "magic": 1, "pages": 1, "cells": 1}
#: The data sets that are tables, split as in the section `automatic`.
_TABLES = ("pages", "cells")
#: The data sets that are held to the targets.
_TARGETS = ("shuttle", "usps")


def run(bench: Bench, report: Report) -> None:
    for name, n_classes in _NORMAL_CLASSES.items():
        found = bench.run(f"{name}, detectors", partial(_measure, name, bench.data, bench.rows))
        cells = {
            "data": name if n_classes == 1 else f"{name}, mean of {n_classes}",
            "normal rows": number(found["rows"], "{:,.0f}"),
            "false alarms": number(found["false_alarms"], "{:.2%}"),
            "novel rows flagged": number(found["recall"], "{:.1%}"),
            "AUC": number(found["auc"], "{:.3f}"),
            "AUC of `OneClassSVM()`": number(found["plain_auc"], "{:.3f}"),
            "fit, s": duration(found),
        }
        report.row(f"`AutoOneClassSVM({_RATE})`", cells)
        if name in _TARGETS:
            report.target("flags 0.3% to 2.5%", name, 0.003 <= found["false_alarms"] <= 0.025)
            report.target("AUC is at least OneClassSVM's", name, found["auc"] >= found["plain_auc"])
    report.notes.append(
        "The normal rows are the commonest class's, or each class's in turn. Both detectors get "
        "the columns unscaled, and every figure but the time is from the test rows."
    )


def _data(name: str, folder: Path) -> Data:
    if name not in _TABLES:
        return read(name, folder)
    X, y, X_test, y_test = raw_table(folder / "tables" / f"{name}.parquet")
    X, X_test = (each.select_dtypes("number").to_numpy() for each in (X, X_test))
    return Data(X, y, X_test, y_test)


def _measure(name: str, folder: Path, rows: int | None) -> dict[str, Any]:
    """Return the means of the figures over the normal classes."""
    from sklearn.metrics import roc_auc_score

    from maxmargin import AutoOneClassSVM, OneClassSVM

    X, y, X_test, y_test = _data(name, folder)
    (labels, counts), X_test, figures = np.unique(y, return_counts=True), X_test.astype(float), []
    for label in labels[np.argsort(-counts, kind="stable")[: _NORMAL_CLASSES[name]]]:
        normal, is_normal = X[y == label][:rows].astype(float), y_test == label
        fit_seconds = seconds((model := AutoOneClassSVM(_RATE)).fit, normal)
        scores = model.decision_function(X_test)
        plain = OneClassSVM().fit(normal).decision_function(X_test)
        figures.append(
            {
                "rows": len(normal),
                "false_alarms": np.mean(scores[is_normal] < 0),
                "recall": np.mean(scores[~is_normal] < 0),
                "auc": roc_auc_score(is_normal, scores),
                "plain_auc": roc_auc_score(is_normal, plain),
                "fit_seconds": fit_seconds,
            }
        )
    return {key: float(np.mean([each[key] for each in figures])) for key in figures[0]}
