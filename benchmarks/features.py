"""The features of the survey, each with its rival and its generated input.

A feature's function prepares an input of some size in the current folder, and returns two calls
that do the same job: ours, and the rival's.
"""

from __future__ import annotations

import compileall
import copy
import pickle
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
import pandas as pd
from numpy.random import Generator
from sklearn import kernel_approximation, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import dump_svmlight_file, load_svmlight_file
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.inspection import permutation_importance
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer

import maxmargin as mm
from maxmargin.kernels import RBF, Normalized, Spectrum, WeightedDegree
from maxmargin.tables.read.files import read_table
from maxmargin.tables.read.libsvm_data import read_libsvm

Calls = tuple[Callable[[], object], Callable[[], object]]

_COLUMNS = 16
_GAMMA = 1 / _COLUMNS
_CS, _GAMMAS = [0.3, 3, 30], [_GAMMA / 4, _GAMMA, _GAMMA * 4]
_MAXMARGIN = [sys.executable, "-m", "maxmargin"]
_FIT = """
import joblib, pandas
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
X = pandas.read_csv("rows.csv")
numbers = StandardScaler(), make_column_selector(dtype_include="number")
model = make_pipeline(make_column_transformer(numbers, remainder=OneHotEncoder()), SVC())
joblib.dump(model.fit(X.drop(columns="y"), X.y), "model.joblib")
"""
_LOAD = "import joblib, pandas; X, model = pandas.read_csv('new.csv'), joblib.load('model.joblib');"
_APPLY = {
    "predict": "pandas.Series(model.predict(X)).to_csv('predictions.csv')",
    "evaluate": "import sklearn.metrics as m; m.classification_report(X.y, model.predict(X))",
}


class Feature(NamedTuple):
    rival: str
    calls: Callable[[Generator, int], Calls]
    sizes: tuple[int, int]
    unit: str = "{:,} and {:,} rows"


def _rows(random: Generator, rows: int, classes: int = 2) -> tuple[Any, Any]:
    """Normal features, and a noisy random network's likeliest class, or its value for one class."""
    X = random.normal(size=(rows, _COLUMNS))
    hidden = np.tanh(X @ random.normal(size=(_COLUMNS, 12)) / 2)
    scores = hidden @ random.normal(size=(12, classes)) / 3 + random.normal(0, 0.1, (rows, classes))
    return X, scores.argmax(axis=1) if classes > 1 else scores[:, 0]


def _texts(random: Generator, rows: int, letters: str, length: int) -> tuple[list[str], Any]:
    """Random strings, of which half have a motif in the middle, with mutations."""
    y, codes = np.arange(rows) % 2, random.integers(len(letters), size=(rows, length))
    motif = codes[:, length // 2 :][:, :12]
    np.copyto(motif, motif[0].copy(), where=random.random(motif.shape) < 0.7 * y[:, None])
    return list(map("".join, np.array(list(letters))[codes])), y


def _write_table(random: Generator, rows: int, name: str = "rows.csv") -> pd.DataFrame:
    X, y = _rows(random, rows, 3)
    table = pd.DataFrame(X[:, :12].round(4)).add_prefix("x")
    for column in range(12, _COLUMNS):
        levels = np.digitize(X[:, column], np.linspace(-1.5, 1.5, 5))
        table[f"x{column}"] = np.array(["lowest", "low", "under", "over", "high", "top"])[levels]
    table["y"] = np.array(["red", "green", "blue"])[y]
    table.to_csv(name, index=False)
    return table


def _write_libsvm(random: Generator, rows: int) -> None:
    X, y = _rows(random, rows)
    dump_svmlight_file(X.round(5), y, "rows", zero_based=False)


def _command(*words: str) -> Callable[[], object]:
    compileall.compile_dir(Path(mm.__file__).parent, quiet=1)  # as installing does
    return partial(subprocess.run, words, check=True, capture_output=True)


def _both(action: Callable[[Any], object], ours: Any, theirs: Any) -> Calls:
    return partial(action, ours), partial(action, theirs)


def _fitted(X: Any, y: Any) -> tuple[Any, Any]:
    """One model, as ours and as scikit-learn's."""
    return (ours := mm.SVC().fit(X, y)), mm.to_sklearn(ours)


def _search(name: str, classes: int, random: Generator, rows: int) -> Calls:
    X, y = _rows(random, rows, classes)
    ours = getattr(mm, f"{name}CV")(Cs=_CS, gammas=_GAMMAS)
    theirs = GridSearchCV(getattr(svm, name)(), {"C": _CS, "gamma": _GAMMAS})
    return _both(lambda search: search.fit(X, y), ours, theirs)


def _path(random: Generator, rows: int) -> Calls:
    (X, y), Cs = _rows(random, rows), np.geomspace(0.1, 100, 10)
    ours = partial(mm.regularization_path, mm.SVC(), X, y, Cs)
    return ours, lambda: [svm.SVC(C=C).fit(X, y) for C in Cs]


def _probabilities(random: Generator, rows: int) -> Calls:
    X, y = _rows(random, rows, 4)
    theirs = CalibratedClassifierCV(svm.SVC(), ensemble=False)
    return _both(lambda model: model.fit(X, y).predict_proba(X), mm.SVC(probability=True), theirs)


def _warm_start(random: Generator, rows: int) -> Calls:
    X, y = _rows(random, rows)
    earlier = mm.SVC(C=10, warm_start=True).fit(X[: -rows // 20], y[: -rows // 20])
    return _both(lambda model: copy.copy(model).fit(X, y), earlier, mm.SVC(C=10))


def _compress(random: Generator, rows: int) -> Calls:
    X, y = _rows(random, rows)
    model, centers = mm.SVC().fit(X, y), round(rows**0.5)
    features = kernel_approximation.Nystroem(gamma=_GAMMA, n_components=centers, random_state=0)
    student = make_pipeline(features, Ridge(1e-3))
    teacher = mm.to_sklearn(model).decision_function
    return partial(mm.compress, model, X, centers), lambda: student.fit(X, teacher(X))


def _certify(classes: int, random: Generator, rows: int) -> Calls:
    X, y = _rows(random, rows, classes)
    ours, theirs = _fitted(X, y)
    return partial(mm.certify, ours, X, y), partial(theirs.decision_function, X)


def _shapley(random: Generator, rows: int) -> Calls:
    import shap

    X, y = _rows(random, rows)
    ours, theirs = _fitted(X, y)
    explain = shap.KernelExplainer(theirs.decision_function, X[:10]).shap_values
    return partial(mm.shapley_values, ours, X[-1:], X[:10]), partial(explain, X[-1:], silent=True)


def _importance(random: Generator, rows: int) -> Calls:
    X, y = _rows(random, rows)
    permute = partial(permutation_importance, X=X[:200], y=y[:200], random_state=0)
    return _both(permute, *_fitted(X, y))


def _spectrum(random: Generator, rows: int) -> Calls:
    texts, y = _texts(random, rows, "ACDEFGHIKLMNPQRSTVWY", 100)
    counts = CountVectorizer(analyzer="char", ngram_range=(3, 3), lowercase=False)
    theirs = make_pipeline(counts, Normalizer(), svm.SVC(kernel="linear"))
    ours = mm.SVC(kernel=Normalized(Spectrum(3)))
    return _both(lambda model: model.fit(texts, y).predict(texts), ours, theirs)


def _weighted_degree(random: Generator, rows: int) -> Calls:
    texts, y = _texts(random, rows, "ACGT", 60)

    def placed(text: str) -> list[tuple[int, str]]:
        return [(at, text[at : at + k]) for k in (1, 2, 3) for at in range(len(text) - k + 1)]

    def precomputed() -> object:
        counts = (vectorizer := CountVectorizer(analyzer=placed)).fit_transform(texts)
        weights = np.empty(counts.shape[1])
        for (_, substring), column in vectorizer.vocabulary_.items():
            weights[column] = (4 - len(substring)) / 6
        gram = (counts.multiply(weights) @ counts.T).toarray()
        return svm.SVC(kernel="precomputed").fit(gram, y).predict(gram)

    return lambda: mm.SVC(kernel=WeightedDegree(3)).fit(texts, y).predict(texts), precomputed


def _feature_map(ours: Any, theirs: Any, random: Generator, rows: int) -> Calls:
    X, shared = _rows(random, rows)[0], {"n_components": 4 * round(rows**0.5), "random_state": 0}
    maps = ours(RBF(gamma=_GAMMA), **shared), theirs(gamma=_GAMMA, **shared)
    return _both(lambda each: each.fit_transform(X), *maps)


def _approximate(random: Generator, rows: int) -> Calls:
    (X, y), centers = _rows(random, rows, 20), 2 * round(rows**0.5)
    features = kernel_approximation.Nystroem(gamma=_GAMMA, n_components=centers, random_state=0)
    ours = mm.ApproximateSVC(n_centers=centers, random_state=0)
    return _both(lambda model: model.fit(X, y), ours, make_pipeline(features, svm.LinearSVC()))


def _save_and_load(random: Generator, rows: int) -> Calls:
    ours, theirs = _fitted(*_rows(random, rows, 5))
    return (
        lambda: (mm.save(ours, "model.mm"), mm.load("model.mm")),
        lambda: (joblib.dump(theirs, "model.joblib"), joblib.load("model.joblib")),
    )


def _pickle(random: Generator, rows: int) -> Calls:
    return _both(lambda model: pickle.loads(pickle.dumps(model)), *_fitted(*_rows(random, rows, 5)))


def _onnx(random: Generator, rows: int) -> Calls:
    import skl2onnx

    X, y = _rows(random, rows, 5)
    ours, theirs = _fitted(X, y)
    return partial(mm.to_onnx, ours), partial(skl2onnx.to_onnx, theirs, X[:1].astype(np.float32))


def _read_columns(name: str) -> list[object]:
    table = read_table(name)
    return [table.numbers(each) for each in table.names[:12]] + [
        table.categories(each) for each in table.names[12:]
    ]


def _read_csv(random: Generator, rows: int) -> Calls:
    _write_table(random, rows)
    return partial(_read_columns, "rows.csv"), partial(pd.read_csv, "rows.csv")


def _read_parquet(random: Generator, rows: int) -> Calls:
    _write_table(random, rows).to_parquet("rows.parquet")
    return partial(_read_columns, "rows.parquet"), partial(pd.read_parquet, "rows.parquet")


def _read_libsvm(random: Generator, rows: int) -> Calls:
    _write_libsvm(random, rows)
    return partial(read_libsvm, "rows"), partial(load_svmlight_file, "rows")


def _fit_command(random: Generator, rows: int) -> Calls:
    _write_table(random, rows)
    flags = "fit rows.csv --target y --kernel rbf --no-validation -o model.mm"
    return _command(*_MAXMARGIN, *flags.split()), _command(sys.executable, "-c", _FIT)


def _apply_command(name: str, random: Generator, rows: int) -> Calls:
    for fit in _fit_command(random, min(rows, 2000)):
        fit()
    _write_table(random, rows, "new.csv")
    theirs = _command(sys.executable, "-c", _LOAD + _APPLY[name])
    return _command(*_MAXMARGIN, name, "model.mm", "new.csv"), theirs


def _libsvm_command(line: str, random: Generator, rows: int) -> Calls:
    _write_libsvm(random, rows)
    if line.startswith("svm-predict"):
        Path("first").write_text("".join(Path("rows").read_text().splitlines(True)[:4000]))
        _command("svm-train", "first", "model")()
    return _command(*_MAXMARGIN, *line.split()), _command(*line.split())


_SCRIPT = "a pandas and scikit-learn script"

FEATURES = {
    "`SVCCV`, 9 cells": Feature("`GridSearchCV`", partial(_search, "SVC", 3), (150, 1500)),
    "`SVRCV`, 9 cells": Feature("`GridSearchCV`", partial(_search, "SVR", 1), (150, 1200)),
    "a path of 10 Cs": Feature("10 fits", _path, (150, 3000)),
    "probabilities": Feature("`CalibratedClassifierCV`", _probabilities, (150, 3000)),
    "a warm start, 5% more rows": Feature("our cold fit", _warm_start, (200, 12_000)),
    "`compress`": Feature("`Nystroem` and `Ridge` on the scores", _compress, (300, 8000)),
    "`certify`": Feature("`decision_function`", partial(_certify, 2), (200, 8000)),
    "`certify`, 10 classes": Feature("`decision_function`", partial(_certify, 10), (300, 4000)),
    "`shapley_values`": Feature("`KernelExplainer`", _shapley, (100, 2000)),
    "`permutation_importance`": Feature("the same of its `SVC`", _importance, (200, 3000)),
    "`Spectrum`": Feature("`CountVectorizer` and `SVC`", _spectrum, (100, 1500)),
    "`WeightedDegree`": Feature("a precomputed matrix", _weighted_degree, (100, 3000)),
    "`Nystroem`": Feature(
        "scikit-learn's",
        partial(_feature_map, mm.Nystroem, kernel_approximation.Nystroem),
        (200, 25_000),
    ),
    "`RandomFourierFeatures`": Feature(
        "`RBFSampler`",
        partial(_feature_map, mm.RandomFourierFeatures, kernel_approximation.RBFSampler),
        (200, 25_000),
    ),
    "`ApproximateSVC`, 20 classes": Feature("`Nystroem`, `LinearSVC`", _approximate, (600, 12_000)),
    "`save` and `load`": Feature("joblib", _save_and_load, (100, 10_000)),
    "pickling and unpickling": Feature("the same of its `SVC`", _pickle, (100, 10_000)),
    "`to_onnx`": Feature("skl2onnx", _onnx, (100, 10_000)),
    "reading CSV": Feature("pandas", _read_csv, (200, 100_000)),
    "reading Parquet": Feature("pandas", _read_parquet, (200, 100_000)),
    "reading LIBSVM text": Feature("`load_svmlight_file`", _read_libsvm, (200, 50_000)),
    "`maxmargin fit --kernel rbf`": Feature(_SCRIPT, _fit_command, (200, 10_000)),
    "`maxmargin predict`": Feature(_SCRIPT, partial(_apply_command, "predict"), (200, 20_000)),
    "`maxmargin evaluate`": Feature(_SCRIPT, partial(_apply_command, "evaluate"), (200, 20_000)),
    **{
        f"`maxmargin {line.split()[0]}`": Feature(
            "LIBSVM's", partial(_libsvm_command, line), (200, rows)
        )
        for line, rows in [
            ("svm-train rows model", 15_000),
            ("svm-predict rows model predictions", 30_000),
            ("svm-scale rows", 100_000),
        ]
    },
}
