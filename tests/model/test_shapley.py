"""Shapley values against the sum over all coalitions of the model's own scores."""

import math

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import preprocessing
from sklearn.base import clone, is_classifier
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

import maxmargin as mm
from maxmargin import kernels as k
from maxmargin import shapley_values
from maxmargin._arrays import dense
from maxmargin.model import shapley


def brute_force(score, X, background, row_weights=None):
    width = X.shape[1]
    masks = (np.arange(2**width)[:, None] >> np.arange(width) & 1).astype(bool)
    weights = np.array([1 / (width * math.comb(width - 1, size)) for size in range(width)])
    found = []
    for row in X:
        mixed = np.where(masks[:, None], row, background).reshape(-1, width)
        scores = score(mixed)
        worth = np.average(
            scores.reshape(len(masks), len(background), *scores.shape[1:]), 1, row_weights
        )
        absent = [np.flatnonzero(~masks[:, at]) for at in range(width)]
        found.append(
            [
                weights[masks[own].sum(axis=1)] @ (worth[own + 2**at] - worth[own])
                for at, own in enumerate(absent)
            ]
        )
    return np.array(found)


def score_of(model):
    return getattr(model, "decision_function", model.predict)


def data(width, classes=0, count=70):
    """Not negative, and a third of it zero, so that rows often agree in a column."""
    X = np.random.default_rng(0).uniform(-1, 2, (count, width)).clip(0)
    y = np.sin(2 * X[:, 0]) + X[:, -1] * X[:, width // 2]
    return X, np.argsort(np.argsort(y)) * classes // count if classes else y


def assert_exact(model, X, form=np.asarray):
    values = shapley_values(model, form(X[:3]), form(X[3:8]))
    assert np.abs(values).max() > 1e-3
    assert_allclose(values, brute_force(score_of(model), X[:3], X[3:8]), rtol=0, atol=1e-9)
    weights = np.array([3, 0, 1, 0.25, 7])
    values, base = shapley_values(
        model, form(X[:1]), form(X[3:8]), weights=weights, return_base_values=True
    )
    assert_allclose(values, brute_force(score_of(model), X[:1], X[3:8], weights), 0, 1e-9)
    assert_allclose(base + values.sum(axis=1), score_of(model)(X[:1]), rtol=0, atol=1e-9)


KERNELS = [
    k.Linear(),
    k.Polynomial(3, 0.2, 1.0),
    k.Polynomial(6, 0.1, 0.0),
    k.Polynomial(2, 0.3, -1.0),
    k.RBF(0.2),
    k.RBF(np.linspace(0, 1, 10)),
    k.RBF(30.0),
    k.Laplacian(0.3),
    k.Laplacian(np.linspace(1, 0.01, 10)),
    k.Matern(2.0, np.inf),
    k.Periodic(np.linspace(1, 4, 10), 3.0),
    k.ChiSquared(0.3),
    k.Intersection(),
    k.Exp(0.1 * k.Linear() + 0.5),
    0.5 * k.RBF(0.1) + k.Laplacian(0.2) + 0.1 * k.Linear() + 2,
    k.RBF(0.1) * k.Polynomial(2, 0.2) * k.Laplacian(0.1),
    (k.RBF(0.1) + 0.1 * k.Linear() + 0.1 * k.Intersection()) ** 2,
    k.OnColumns(k.RBF(0.5), [9, 0, 0]) * k.OnColumns(k.Polynomial(2), [0, 5, -2]),
]


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: repr(kernel)[:40])
def test_every_kernel_on_ten_features(kernel, form):
    X, y = data(10)
    X[:8, 4] = 0  # a column that only the centers use
    assert_exact(mm.SVR(kernel=kernel).fit(form(X), y), X, form)


@pytest.mark.parametrize(
    ("model", "classes"),
    [
        (mm.SVC(), 2),
        (mm.SVC(decision_function_shape="ovo"), 4),
        (mm.NuSVC(kernel="linear", nu=0.9, decision_function_shape="ovo"), 3),
        (mm.NuSVR(kernel="poly"), 0),
        (mm.OneClassSVM(), 0),
        (mm.SVDD(), 0),
        (mm.SVDD(kernel="linear"), 0),
        (mm.SVDD(kernel=k.Polynomial(2) * k.RBF(0.1) + k.Intersection()), 0),
        (mm.LinearSVC(), 2),
        (mm.LinearSVC(), 3),
        (mm.LinearSVR(), 0),
        (mm.ApproximateSVC(n_centers=9, decision_function_shape="ovo"), 3),
        (mm.ApproximateSVR(n_centers=9), 0),
        (mm.SVCCV(Cs=[1, 10], gammas=[0.3], cv=2), 2),
    ],
    ids=repr,
)
@pytest.mark.parametrize("width", [1, 5])
def test_every_estimator(model, classes, width):
    X, y = data(width, classes)
    assert is_classifier(model) == bool(classes)
    assert_exact(clone(model).fit(X, y if classes else y + X[:, 0]), X)


def test_several_targets_and_more_rows_than_a_batch():
    X, y = data(3, count=150)
    model = mm.SVR().fit(X, np.c_[y, X[:, 1]])
    values = shapley_values(model, X[:40], X[40:])
    assert_allclose(values, brute_force(model.predict, X[:40], X[40:]), atol=1e-10)
    assert_array_equal(values, shapley_values(model.set_params(n_jobs=1), X[:40], X[40:]))


@pytest.mark.parametrize(
    "kernel",
    [k.RBF(1e-3), k.RBF(0.05), k.RBF(3.0), k.Laplacian(0.01), k.Polynomial(3, 1e-3)],
    ids=repr,
)
def test_784_features_add_up(kernel):
    X, y = data(784, 2, count=24)
    model = mm.SVC(kernel=kernel, C=10).fit(X, y)
    scores = model.decision_function(X)
    total = shapley_values(model, X[:2], X[2:6]).sum(axis=1)
    assert_allclose(total, scores[:2] - scores[2:6].mean(), rtol=0, atol=1e-10)


@pytest.mark.parametrize("gamma", [0.003, 0.03, 0.5])
def test_short_rules_give_what_the_exact_rule_does(gamma, monkeypatch):
    X, y = data(120, count=24)
    model = mm.SVR(gamma=gamma).fit(X, y)
    short, rules = shapley_values(model, X[:2], X[2:6]), shapley.quadrature_rules(60, False)
    monkeypatch.setattr(shapley, "quadrature_rules", lambda *_: (*rules[:2], np.full(60, -1.0)))
    assert_allclose(short, shapley_values(model, X[:2], X[2:6]), rtol=0, atol=1e-14)


def test_a_pipeline_of_steps_that_treat_each_column_alone():
    X, y = data(4)
    X[::7, 2] = np.nan
    steps = SimpleImputer(), "passthrough", make_pipeline(preprocessing.PowerTransformer())
    model = make_pipeline(*steps, preprocessing.MinMaxScaler(clip=True), mm.SVR())
    assert_exact(model.fit(X, y), X)
    frame = pd.DataFrame(X, columns=list("abcd"))
    named = shapley_values(clone(model).fit(frame, y), frame[:3], frame[3:8])
    assert_allclose(named, shapley_values(model, X[:3], X[3:8]), atol=1e-9)


def test_a_model_with_no_support_vector_gives_zeros():
    X, y = data(3)
    assert not shapley_values(mm.SVR(epsilon=99).fit(X, y), X, X).any()


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (mm.SVR(kernel="sigmoid"), "does not factor"),
        (mm.SVR(kernel=k.Matern() + k.RBF()), "does not factor"),
        (mm.SVR(kernel=k.Exp(k.RBF())), "does not factor"),
        (mm.SVR(kernel=k.Normalized(k.Linear())), "new features"),
        (mm.SVR(kernel=k.Polynomial(200, 1e-3)), "degree"),
        (mm.SVR(kernel=lambda A, B: A @ B.T), "not known to be made of"),
        (make_pipeline(PCA(), mm.SVR()), "'pca'"),
        (make_pipeline(preprocessing.Normalizer(), mm.SVR()), "'normalizer'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_has_no_exact_values_is_refused_with_the_reason(model, reason):
    X, y = data(3)
    with pytest.raises(ValueError, match=reason):
        shapley_values(model.fit(X, y), X, X)


def test_bad_arguments_are_named():
    X, y = data(3)
    model = mm.SVR().fit(X, y)
    for message, arguments in [
        ("needs a background", (model, X)),
        ("2 features", (model, X, X[:, :2])),
        ("0 sample", (model, X, X[:0])),
        ("NaN", (model, X * np.nan, X)),
        ("not fitted", (mm.SVR(), X, X)),
        ("from_sklearn", (PCA(), X, X)),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            shapley_values(*arguments)


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("kind", ["bits", "counts", "signed"])
def test_tanimoto(kind, form, monkeypatch):
    monkeypatch.setattr("maxmargin.model.tanimoto._MOST_PATTERNS", 100)
    X, y = data(9, classes=3)
    X = {"bits": 1.0 * (X > 0.8), "counts": np.round(X**6), "signed": X - 0.4}[kind]
    X[[1, 4, 20]] = 0  # Between two rows of zeros the kernel is 1.
    model = mm.SVC(kernel=k.Tanimoto(), C=100, decision_function_shape="ovo").fit(form(X), y)
    assert not dense(model.support_vectors_).any(axis=1).all()
    assert_exact(model, X, form)


def test_tanimoto_on_long_fingerprints_and_on_players_of_several_features():
    X = 1.0 * (np.random.default_rng(0).random((60, 1500)) < 0.06)
    model = mm.SVR(kernel=k.Tanimoto(), C=10).fit(X, X[:, :99].sum(axis=1))
    scores, values = model.predict(X[:4]), shapley_values(model, X[:1], X[1:4])
    assert_allclose(values.sum(), scores[0] - scores[1:].mean(), rtol=0, atol=1e-9)
    owners = np.arange(1500) // 300
    values = shapley.shapley(
        model._current(), X[:1], shapley.Background.uniform(X[1:2]), owners, 1
    )[:, :, 0]
    expected = brute_force(
        lambda chosen: model.predict(np.where(chosen[:, owners], X[0], X[1])),
        np.ones((1, 5)),
        np.zeros((1, 5)),
    )
    assert_allclose(values, expected, rtol=0, atol=1e-9)
