"""Shapley values by class, base values and weighted backgrounds, against all coalitions."""

from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import maxmargin as mm
from maxmargin import shapley_values
from maxmargin.estimators.table_model import features_of
from tests.model.test_shapley import brute_force, data

WEIGHTS = np.array([2.0, 5.0, 0.5, 1.0])


def class_scores(pair_scores, n_classes):
    if n_classes == 2:
        return np.c_[-pair_scores, pair_scores]
    scores = np.zeros((len(pair_scores), n_classes))
    for own, (first, second) in zip(pair_scores.T, combinations(range(n_classes), 2), strict=True):
        scores[:, first] += own
        scores[:, second] -= own
    return scores


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("n_classes", [2, 3, 5])
@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly", mm.kernels.Tanimoto(), None], ids=str)
def test_a_class_has_the_values_of_its_summed_pairs(kernel, n_classes, form):
    X, y = data(4, n_classes)
    model = mm.SVC(kernel=kernel, decision_function_shape="ovo") if kernel else mm.LinearSVC()
    model.fit(form(X), y)

    def score(rows):
        scores = model.decision_function(form(rows))
        return class_scores(scores, n_classes) if kernel or n_classes == 2 else scores

    values, base = shapley_values(
        model, form(X[:2]), form(X[2:6]), weights=WEIGHTS, by_class=True, return_base_values=True
    )
    assert_allclose(values, brute_force(score, X[:2], X[2:6], WEIGHTS), rtol=0, atol=1e-8)
    assert_allclose(base + values.sum(axis=1), score(X[:2]), rtol=0, atol=1e-8)


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_an_automatic_model_is_explained_in_its_own_units(n_classes):
    X, y = data(3, n_classes, count=120)
    model = mm.AutoSVC().fit(X, y) if n_classes else mm.AutoSVR().fit(X, 50 + 9 * y)

    def score(rows):
        if n_classes < 3:
            return (
                class_scores(model.decision_function(rows), 2) if n_classes else model.predict(rows)
            )
        svm = model.best_estimator_.set_params(decision_function_shape="ovo")
        pairs = svm.decision_function(features_of(model, rows))
        return class_scores(-(svm.probA_ * pairs + svm.probB_), 3)

    values, base = shapley_values(
        model, X[:2], X[2:6], weights=WEIGHTS, by_class=n_classes > 0, return_base_values=True
    )
    assert_allclose(values, brute_force(score, X[:2], X[2:6], WEIGHTS), rtol=0, atol=1e-8)
    assert_allclose(base + values.sum(axis=1), score(X[:2]), rtol=0, atol=1e-8)


def test_weights_are_repeated_rows_across_blocks_of_the_background():
    X, y = data(3, count=150)
    model, counts = mm.SVR().fit(X, y), np.arange(150) % 4
    expected = shapley_values(model, X[:2], X.repeat(counts, axis=0))
    assert_allclose(shapley_values(model, X[:2], X, weights=counts), expected, atol=1e-12)


@pytest.mark.parametrize("names", [["0", "1", "2"], ["a", "b", "c"]])
def test_a_summary_like_that_of_shap_kmeans_is_a_weighted_background(names):
    X, y = data(3)
    summary = SimpleNamespace(data=X[2:6], weights=WEIGHTS, group_names=names)
    for rows in (X, pd.DataFrame(X, columns=list("abc"))):
        model = mm.SVR().fit(rows, y)
        expected = shapley_values(model, rows[:2], rows[2:6], weights=WEIGHTS)
        assert_array_equal(shapley_values(model, rows[:2], summary), expected)
    summary.group_names = list("bac")
    with pytest.raises(ValueError, match="same order"):
        shapley_values(model, rows[:2], summary)


def test_bad_options_are_refused():
    X, y = data(3)
    model = mm.SVR().fit(X, y)
    for options, message in [
        ({"by_class": True}, "has no classes"),
        ({"by_class": "yes"}, "'by_class' parameter"),
        ({"weights": [1, 2]}, "one weight for each"),
        ({"weights": [1, -1, 1]}, "not negative"),
        ({"weights": [1, np.nan, 1]}, "finite"),
        ({"weights": [0, 0, 0]}, "at least one positive"),
    ]:
        with pytest.raises(ValueError, match=message):
            shapley_values(model, X[:2], X[:3], **options)
    with pytest.raises(TypeError, match="Pass a background with them"):
        shapley_values(model, X[:2], weights=[1])
