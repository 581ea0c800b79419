"""Draws a problem from all that `sklearn.svm` offers: data, its form, an estimator and a call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import StandardScaler

from benchmarks.duel import noisy_classes
from benchmarks.workloads import Data, read

_CLASSIFICATION = ("a9a", "covtype", "ijcnn1", "letter", "magic", "news20", "shuttle", "usps")
_REGRESSION = ("california", "casp")
_SOURCES = (*_CLASSIFICATION, *_REGRESSION, *["many classes", "many features", "fingerprints"] * 2)
_ESTIMATORS = (*["SVC"] * 3, "NuSVC", "LinearSVC", "SVR", "NuSVR", "LinearSVR", "OneClassSVM")
_KERNELS = ("rbf", "rbf", "linear", "poly", "sigmoid", "precomputed", "callable")
_LINEAR_OPTIONS = ({}, {"loss": "hinge"}, {"penalty": "l1"}, {"multi_class": "crammer_singer"})
_LEAST_ROWS, _MOST_ROWS, _TEST_ROWS = 40, 5000, 500


def _dense(X: Any) -> np.ndarray:
    return X.toarray() if sparse.issparse(X) else X


_FORMS: dict[str, Callable[[Any], Any]] = {
    "float64": lambda X: np.ascontiguousarray(_dense(X), dtype=np.float64),
    "float32": lambda X: np.ascontiguousarray(_dense(X), dtype=np.float32),
    "Fortran order": lambda X: np.asfortranarray(_dense(X), dtype=np.float64),
    "data frame": lambda X: pd.DataFrame(_dense(X)).add_prefix("x"),
    "CSR": lambda X: sparse.csr_matrix(X, dtype=np.float64),
    "uint8": lambda X: X.astype(np.uint8),
}


class Problem(NamedTuple):
    label: str
    estimator: str
    #: The kernel's name, or None for a linear model.
    kernel: str | None
    params: dict[str, Any]
    data: Data
    weight: np.ndarray | None
    #: The method that predicts.
    call: str

    def model(self, library: ModuleType) -> Any:
        return getattr(library, self.estimator)(**self.params)

    def fit(self, model: Any) -> Any:
        return model.fit(self.data.X_train, self.data.y_train, sample_weight=self.weight)

    def predict(self, model: Any) -> Any:
        return getattr(model, self.call)(self.data.X_test)


def draw(random: np.random.Generator, folder: Path, most_rows: int | None = None) -> Problem:
    """Draw one problem, of at most `most_rows` training rows."""

    def choice(options: Any) -> Any:
        return options[random.integers(len(options))]

    source, estimator = choice(_SOURCES), choice(_ESTIMATORS)
    rows = round(_LEAST_ROWS * (_MOST_ROWS / _LEAST_ROWS) ** random.random())
    X, y, test, _ = _rows(random, source, min(rows, most_rows or rows), folder)
    test, y = test[: choice([1, _TEST_ROWS])], _target(random, X, y, source, estimator)
    form = choice([name for name in _FORMS if name != "uint8"])
    form = {"fingerprints": "uint8", "news20": "CSR"}.get(source, form)

    kernel = None if estimator.startswith("Linear") else choice(_KERNELS)
    params = {"nu": choice([0.05, 0.2])} if estimator.startswith(("Nu", "One")) else {}
    params |= {} if estimator in ("NuSVC", "OneClassSVM") else {"C": choice([0.1, 1.0, 10.0])}
    params |= choice(_LINEAR_OPTIONS) if estimator == "LinearSVC" else {}
    calls = ["predict"] if estimator.endswith("R") else ["predict", "decision_function"]
    if estimator in ("SVC", "NuSVC") and random.random() < 1 / 4:
        params["probability"], calls = True, [*calls, "predict_proba"]
    weight = random.uniform(0.5, 2, len(y)) if random.random() < 1 / 5 else None
    call, shape = choice(calls), f"{X.shape[0]:,} × {X.shape[1]:,}"

    shown = [kernel] * bool(kernel) + [f"{name}={value}" for name, value in params.items()]
    if kernel == "precomputed":  # scikit-learn takes no sparse matrix of kernel values
        X, test = rbf_kernel(X), rbf_kernel(test, X)
        form = "float64" if form in ("CSR", "uint8") else form
    params |= {"kernel": rbf_kernel if kernel == "callable" else kernel} if kernel else {}
    details = [shape, form, *[f"{len(np.unique(y))} classes"] * estimator.endswith("C")]
    details += ["weighted"] * (weight is not None)
    label = (
        f"{estimator}({', '.join(shown)}) on {source}, {', '.join(details)}; "
        f"{call} of {test.shape[0]}"
    )
    data = Data(_FORMS[form](X), y, _FORMS[form](test), y[:0])
    return Problem(label, estimator, kernel, params, data, weight, call)


def _rows(random: np.random.Generator, source: str, rows: int, folder: Path) -> Data:
    if source == "fingerprints":
        return fingerprints(random, rows)
    if source == "many classes":
        classes = min(round(3 * 40 ** random.random()), rows // 3)
        return noisy_classes(random, rows, int(random.integers(5, 100)), classes)
    if source == "many features":
        features = round(100 * 20 ** random.random())
        return noisy_classes(random, rows, features, int(random.integers(2, 6)))
    X, y, test, _ = _stored(source, folder)
    chosen = random.choice(len(y), rows, replace=False)
    X, test = X[chosen].astype(float), test[:_TEST_ROWS].astype(float)
    scaler = StandardScaler(with_mean=not sparse.issparse(X)).fit(X)
    return Data(scaler.transform(X), y[chosen], scaler.transform(test), y[:0])


def fingerprints(random: np.random.Generator, rows: int, test_rows: int = _TEST_ROWS) -> Data:
    """2,048 bits with 3% of them set, in two classes that a noisy linear function divides."""
    X = (random.random((rows + test_rows, 2048), dtype=np.float32) < 0.03).astype(np.uint8)
    y = (_noisy_linear(random, X) > 0).astype(int)
    return Data(X[:rows], y[:rows], X[rows:], y[rows:])


def _noisy_linear(random: np.random.Generator, X: Any) -> np.ndarray:
    signal = _standardized(X @ random.normal(size=X.shape[1]))
    return _standardized(signal + random.normal(scale=0.5, size=len(signal)))


def _standardized(y: np.ndarray) -> np.ndarray:
    return (y - y.mean()) / y.std()


def _target(
    random: np.random.Generator, X: Any, y: np.ndarray, source: str, estimator: str
) -> np.ndarray:
    """Return the data set's own target if it suits the estimator, and otherwise make one."""
    if estimator.endswith("R"):
        return _standardized(y.astype(float)) if source in _REGRESSION else _noisy_linear(random, X)
    return (y > np.median(y)).astype(int) if source in _REGRESSION else y


@functools.cache
def _stored(source: str, folder: Path) -> Data:
    return read(source, folder)
