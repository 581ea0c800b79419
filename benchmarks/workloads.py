"""The benchmark's data sets, how each is prepared, and the model that is fitted to it."""

from __future__ import annotations

import gzip
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import MinMaxScaler, StandardScaler, normalize

#: Where Debian's package dataset-fashion-mnist puts its files.
FASHION_FOLDER = Path("/usr/share/datasets/fashion-mnist")


class Data(NamedTuple):
    X_train: Any
    y_train: np.ndarray
    X_test: Any
    y_test: np.ndarray

    @classmethod
    def without_test_rows(cls, X: np.ndarray, y: np.ndarray) -> Data:
        return cls(X, y, X[:0], y[:0])


def _as_stored(data: Data) -> Data:
    return data


def _transformed(data: Data, transformer: Any) -> Data:
    X_train = transformer.fit_transform(data.X_train)
    return data._replace(X_train=X_train, X_test=transformer.transform(data.X_test))


def _standardized(data: Data) -> Data:
    return _transformed(data, StandardScaler())


def _standardized_with_target(data: Data) -> Data:
    mean, deviation = data.y_train.mean(), data.y_train.std()
    return _standardized(data)._replace(
        y_train=(data.y_train - mean) / deviation, y_test=(data.y_test - mean) / deviation
    )


def _first_standardized(data: Data) -> Data:
    """The first 5,000 rows, standardized with all the others."""
    data = _standardized_with_target(data)
    return data._replace(X_train=data.X_train[:5000], y_train=data.y_train[:5000])


def _tfidf(data: Data) -> Data:
    return _transformed(data, TfidfTransformer())


def _pixels(data: Data) -> Data:
    return data._replace(X_train=data.X_train / 255, X_test=data.X_test / 255)


def _shirts(data: Data) -> Data:
    train, test = np.isin(data.y_train, (0, 6)), np.isin(data.y_test, (0, 6))
    return _pixels(
        Data(data.X_train[train], data.y_train[train], data.X_test[test], data.y_test[test])
    )


def _scaled_shirts(data: Data) -> Data:
    return _standardized(_shirts(data))


def _embedded(data: Data) -> Data:
    """A random layer of 384 units, with rows of unit length."""
    X_train, _, X_test, _ = _pixels(data)
    mean, W = X_train.mean(axis=0), np.random.default_rng(0).normal(size=(784, 384)) / 28
    X_train, X_test = (normalize(np.tanh(3 * (X - mean) @ W)) for X in (X_train, X_test))
    return data._replace(X_train=X_train, X_test=X_test)


def _lodgepole_pine(data: Data) -> Data:
    return _transformed(data, MinMaxScaler())._replace(
        y_train=(data.y_train == 2).astype(int), y_test=(data.y_test == 2).astype(int)
    )


@dataclass(frozen=True)
class Workload:
    """A data set and a model.

    `score` is the test accuracy or R² of the exact solution, where known. `rows` keeps the first
    training rows, before `prepare` sees them.
    """

    source: str
    prepare: Callable[[Data], Data]
    estimator: str
    params: dict[str, Any]
    score: float | None
    rows: int | None = None


_CUBIC = {"kernel": "poly", "degree": 3, "coef0": 1, "C": 10}

WORKLOADS = {
    "a9a": Workload("a9a", _as_stored, "SVC", {"C": 1, "gamma": 0.05}, 0.8509),
    "a9a-hard": Workload("a9a", _as_stored, "SVC", {"C": 100, "gamma": 0.5}, 0.8270),
    "ijcnn1": Workload("ijcnn1", _as_stored, "SVC", {"C": 32, "gamma": 2}, 0.9870),
    "magic-hard": Workload("magic", _standardized, "SVC", {"C": 1000, "gamma": 0.1}, 0.8801),
    "shirts": Workload("fashion", _shirts, "SVC", {"C": 10}, 0.8710),
    "fashion-20k": Workload("fashion", _pixels, "SVC", {"C": 10}, 0.8797, rows=20_000),
    "letter": Workload("letter", _standardized, "SVC", {"C": 10}, 0.9698),
    "shuttle": Workload("shuttle", _standardized, "SVC", {"C": 100}, 0.9988),
    "usps-poly": Workload("usps", _as_stored, "SVC", _CUBIC, 0.9497),
    "news20": Workload("news20", _tfidf, "SVC", {"C": 10, "gamma": 0.5}, 0.8350),
    "california": Workload("california", _standardized_with_target, "SVR", {"C": 10}, 0.7651),
    "casp": Workload("casp", _standardized_with_target, "SVR", {"C": 1, "gamma": 1}, 0.5748),
    "covtype-100k": Workload(
        "covtype", _lodgepole_pine, "SVC", {"C": 32, "gamma": 32}, 0.9257, rows=100_000
    ),
    # The published score of covtype is for another split.
    "covtype": Workload("covtype", _lodgepole_pine, "SVC", {"C": 32, "gamma": 32}, 0.9615),
    "fashion": Workload("fashion", _pixels, "SVC", {"C": 10}, None),
}

#: The thirteen workloads over which ratios are averaged. The other two show scale.
SUITE = [name for name in WORKLOADS if name not in ("covtype", "fashion")]

#: Large, dense and real-valued, as scalers and neural networks leave data.
EVERYDAY = {
    "shirts-scaled": Workload("fashion", _scaled_shirts, "SVC", {"C": 10}, 0.8660),
    "fashion-scaled": Workload("fashion", _standardized, "SVC", {"C": 10}, 0.8786, rows=20_000),
    "embeddings": Workload("fashion", _embedded, "SVC", {"C": 10}, 0.8855, rows=30_000),
    "embeddings-linear": Workload(
        "fashion", _embedded, "SVC", {"kernel": "linear", "C": 1}, 0.8483, rows=30_000
    ),
    "a9a-scaled": Workload("a9a", _standardized, "SVC", {"C": 1}, 0.8487),
    "california-stiff": Workload("california", _first_standardized, "SVR", {"C": 10_000}, 0.3686),
}
WORKLOADS |= EVERYDAY


def load(name: str, data_folder: str | Path, rows: int | None = None) -> Data:
    """A workload's `X_train, y_train, X_test, y_test`, prepared, with the features in float64.

    `rows` keeps at most that many of the first training rows, before they are prepared.
    """
    if name not in WORKLOADS:
        raise ValueError(f"Unknown workload {name!r}. Choose from: {', '.join(WORKLOADS)}.")
    workload = WORKLOADS[name]
    X_train, y_train, X_test, y_test = read(workload.source, Path(data_folder))
    first = slice(min(filter(None, (rows, workload.rows)), default=None))
    return workload.prepare(
        Data(X_train[first].astype(np.float64), y_train[first], X_test.astype(np.float64), y_test)
    )


def read(source: str, folder: Path) -> Data:
    if source == "fashion":
        folder = own if (own := folder / FASHION_FOLDER.name).is_dir() else FASHION_FOLDER
        return Data(*_read_fashion(folder, "train"), *_read_fashion(folder, "t10k"))
    with np.load(folder / f"{source}.npz") as stored:
        return Data(*(_array(stored, name) for name in Data._fields))


def raw_table(path: Path, rows: int | None = None) -> Data:
    """Read a table with the column `target`. Of its first three quarters, at most `rows` train."""
    X = pd.read_parquet(path)
    y, cut = X.pop("target").to_numpy(), len(X) * 3 // 4
    train = slice(min(cut, rows or cut))
    return Data(X[train], y[train], X[cut:], y[cut:])


def _array(stored: Any, name: str) -> Any:
    if name in stored:
        return stored[name]
    parts = tuple(stored[f"{name}_{part}"] for part in ("data", "indices", "indptr"))
    return sparse.csr_matrix(parts, shape=tuple(stored[f"{name}_shape"]))


def _read_fashion(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    if not folder.is_dir():
        raise FileNotFoundError(f"No {folder}. Install Debian's dataset-fashion-mnist.")

    def content(name: str, header_bytes: int) -> np.ndarray:
        raw = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(raw, np.uint8, offset=header_bytes)

    return content("images-idx3", 16).reshape(-1, 28 * 28), content("labels-idx1", 8).copy()
