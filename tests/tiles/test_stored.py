"""A stored kernel matrix: its check, its blocks and products, and scores, against NumPy."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from maxmargin import SVC
from maxmargin._native import engine
from maxmargin.tiles import python_kernel
from maxmargin.tiles.rounding import summation_rounding
from maxmargin.tiles.stored import StoredRows, weighted_sums
from tests.problems import blobs

LAYOUTS = {
    "C": np.ascontiguousarray,
    "Fortran": np.asfortranarray,
    "corner": lambda K: np.pad(K, 3)[3:-3, 3:-3],
    "every other": lambda K: K.repeat(2, axis=0).repeat(2, axis=1)[::2, ::2],
    "reversed": lambda K: K[::-1, ::-1].copy()[::-1, ::-1],
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def symmetric(n):
    values = np.random.default_rng(n).uniform(-0.5, 0.5, (n, n))
    return (values + values.T) * (1 - np.eye(n)) + np.eye(n)


@each_layout
@each_dtype
@pytest.mark.parametrize("n", [1, 3, 64, 67, 149])
def test_the_survey_sees_every_entry(layout, dtype, n):
    K, random = layout(symmetric(n).astype(dtype)), np.random.default_rng(0)
    assert engine.survey(K, 1) == (1, 0)
    corners = [(0, 0), (0, n - 1), (n - 1, 0), (n - 1, n - 1)]
    for i, j in [*corners, *random.integers(n, size=(150, 2))]:
        kept, K[i, j] = K[i, j], 5
        assert engine.survey(K, 1)[1] == abs(K[i, j] - K[j, i])
        K[i, j] = random.choice([np.nan, np.inf, -np.inf])
        assert np.isnan(engine.survey(K, 1)[0])
        K[i, j] = kept


@each_layout
@each_dtype
@pytest.mark.parametrize("asymmetry", [0, 5e-15, 1e-6])
@pytest.mark.parametrize("n_targets", [20, 1100])
def test_products_are_within_their_bound_of_the_symmetric_part(layout, dtype, asymmetry, n_targets):
    random, n = np.random.default_rng(0), 200
    K = layout((symmetric(n) + asymmetry * np.tri(n)).astype(dtype))
    exact = K.astype(np.longdouble) / 2 + K.T.astype(np.longdouble) / 2
    rows = StoredRows(K, summation_rounding(n), threads=2)
    sources, targets = random.permutation(n)[:101], random.integers(n, size=n_targets)
    amounts, (values, mass) = random.random((2, len(sources))), np.zeros((2, 2, n_targets))
    rows.targets(targets, 2).accumulate(sources, rows.coefficients(sources, amounts), values, mass)
    for own, found, size in zip(amounts, values, mass, strict=True):
        error = rows.rounding.error(targets, size, rows.rounding.weigh(sources, own))
        assert (abs(found - own @ exact[np.ix_(sources, targets)]) <= error).all()
        assert error.max() < 1e-12
    gram = rows.gram(sources, 2)[:, : len(sources)]
    assert_array_equal(gram, gram.T)
    assert_allclose(gram, exact[np.ix_(sources, sources)].astype(float), rtol=0, atol=5e-15)


@each_layout
@each_dtype
def test_a_row_has_the_same_sums_in_any_batch(layout, dtype):
    random = np.random.default_rng(0)
    K, columns = layout(symmetric(50).astype(dtype))[:19], random.permutation(50)[:30]
    coefficients = random.normal(size=(30, 4)) * (random.random((30, 4)) < 0.6)
    sums = weighted_sums(columns, sp.csc_array(coefficients))
    assert_allclose(sums(K, 2), K[:, columns] @ coefficients, atol=1e-13)
    assert_array_equal(sums(K, 2), np.vstack([sums(K[at : at + 1], 1) for at in range(19)]))


def test_many_centers_and_samples_are_scored_in_parts(monkeypatch):
    monkeypatch.setattr(python_kernel, "_MOST_CENTERS", 7)
    monkeypatch.setattr(python_kernel, "_MOST_SCORED_VALUES", 7 * 11)
    X, y = blobs(60, spread=0.5)
    model = SVC(kernel=lambda A, B: A @ B.T).fit(X, y)
    assert len(model.support_) > 14
    expected = X @ X[model.support_].T @ model.dual_coef_[0] + model.intercept_
    assert_allclose(model.decision_function(X), expected, atol=1e-12)


def test_a_row_alone_takes_one_call_and_scores_as_in_a_batch(monkeypatch):
    monkeypatch.setattr(python_kernel, "_MOST_CENTERS", 7)
    monkeypatch.setattr(python_kernel, "_MOST_SCORED_VALUES", 7 * 11)
    (X, y), shapes = blobs(60, spread=0.5), []

    def kernel(A, B):
        shapes.append((len(A), len(B)))
        return np.outer(A[:, 0], B[:, 0])

    model = SVC(kernel=kernel).fit(X, y)
    together = model.decision_function(X)
    shapes.clear()
    assert_array_equal(model.decision_function(X[:1]), together[:1])
    assert shapes == [(1, len(model.support_))]


@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_precomputed_matrix_must_be_finite_even_in_a_row_without_weight(value, name):
    K, y = symmetric(20), np.arange(20) % 2
    model = SVC(kernel="precomputed").fit(K, y)
    K[0, 5] = K[5, 0] = value
    with pytest.raises(ValueError, match=f"contains {name}"):
        SVC(kernel="precomputed").fit(K, y, sample_weight=np.arange(20) > 0)
    with pytest.raises(ValueError, match=f"contains {name}"):
        model.predict(K[:1])
