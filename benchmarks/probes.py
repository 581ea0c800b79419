"""Measurements of a fitted model that several sections take."""

from __future__ import annotations

import math
import time
from typing import Any

from sklearn.base import is_classifier
from sklearn.metrics import accuracy_score, r2_score

from benchmarks.job import median_seconds, seconds
from benchmarks.kkt import kkt_violation
from benchmarks.workloads import Data


def prediction(model: Any, data: Data) -> dict[str, Any]:
    start = time.perf_counter()
    predicted = model.predict(data.X_test)
    first = time.perf_counter() - start
    metric = accuracy_score if is_classifier(model) else r2_score
    return {
        "predict_seconds": median_seconds(lambda: seconds(model.predict, data.X_test), first),
        "score": float(metric(data.y_test, predicted)),
    }


def score(model: Any, data: Data) -> dict[str, Any]:
    return {"score": float(model.score(data.X_test, data.y_test))}


def violation(model: Any, data: Data) -> dict[str, Any]:
    return {"violation": kkt_violation(model, data.X_train, data.y_train)}


def diagnostics(model: Any) -> Any:
    # Imported here, so that a rival's process never loads maxmargin.
    from maxmargin.estimators.base import model_of

    return model_of(model).diagnostics


def solver_profile(model: Any, data: Data) -> dict[str, Any]:
    """maxmargin's own account of the fit, with the seconds of each phase under its name."""
    profile = diagnostics(model).profile
    # A count of zero means that none was kept, and must not become a divisor.
    return {"kernel_values": profile.kernel_values or math.nan, **profile.seconds}
