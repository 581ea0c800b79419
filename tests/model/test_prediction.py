import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from maxmargin import SVC, SVR
from maxmargin.estimators.base import model_of
from maxmargin.kernels import Laplacian
from maxmargin.model import expansion, voting
from maxmargin.model.linear_weights import weights_of
from tests import oracle
from tests.problems import blobs, task


@pytest.mark.parametrize("kernel", ["rbf", "poly", Laplacian(gamma=0.1)], ids=str)
@pytest.mark.parametrize("density", [0.002, 0.03, 0.3])
def test_scores_of_sparse_rows_do_not_depend_on_the_batch(kernel, density):
    X = sp.random_array((700, 200 if density > 0.1 else 2000), density=density, rng=0).tocsr()
    model = SVR(kernel=kernel).fit(X, np.arange(700) % 3)
    apart = [model.predict(X[start:stop]) for start, stop in pairwise([0, 1, 3, 6, 7, 40])]
    assert_array_equal(np.concatenate(apart), model.predict(X)[:40])


@pytest.mark.parametrize("kernel", ["rbf", "poly", "linear"])
@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
def test_scores_do_not_depend_on_the_batch(kernel, layout):
    X, y = blobs(200, classes=3, features=40)
    X = (4 * X).round()
    model = SVC(kernel=kernel, decision_function_shape="ovo").fit(layout(X), y)
    together = model.decision_function(layout(np.r_[X, np.full((1, 40), 1e9 + 0.3)]))
    alone = np.vstack([model.decision_function(layout(X[[row]])) for row in range(0, 200, 9)])
    assert_array_equal(alone, together[0:200:9])


def test_scores_are_accurate_to_float64():
    X, y = task("SVR", n=400)
    model = SVR(C=100, gamma=0.5).fit(X, y)
    K = oracle.gram({"gamma": 0.5}, X, model.support_vectors_)
    assert_allclose(
        model.predict(X), K @ model.dual_coef_[0] + model.intercept_, rtol=0, atol=1e-11
    )


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("kernel", ["rbf", "poly"])
def test_rows_that_float32_cannot_place_are_rechecked(classes, kernel):
    X, y = blobs(1600, classes)
    model = SVC(kernel=kernel, C=3, decision_function_shape="ovo").fit(X, y)

    def exact(rows):
        scores = model.decision_function(rows).reshape(len(rows), -1)
        return voting.winners(scores, classes, break_ties=False)

    # Bisect between rows of different classes until both ends lie on a boundary.
    left, right = X[:-1].copy(), X[1:].copy()
    for _ in range(35):
        middle = (left + right) / 2
        same = exact(middle) == exact(left)
        left[same], right[~same] = middle[same], middle[~same]
    probe = np.r_[left, right]
    assert model_of(model).expansion.float32_scores(probe, 1) is not None
    assert_array_equal(model.predict(probe), exact(probe))


def test_memory_does_not_grow_with_the_pairs_of_all_rows(monkeypatch):
    monkeypatch.setattr(expansion, "_CELLS_PER_BATCH", 1 << 16)
    model = SVC().fit(*blobs(60, classes=12))
    probe = blobs(100_000)[0]
    tracemalloc.start()
    model.predict(probe)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 66 * 8 * len(probe) / 10


@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
def test_very_sparse_rows_are_never_all_made_dense(layout, monkeypatch):
    monkeypatch.setattr(expansion, "_CELLS_PER_BATCH", 1 << 16)
    X, y = blobs(20, features=1000)
    model, probe = SVC().fit(layout(X), y), sp.eye_array(4000, 1000, format="csr")
    tracemalloc.start()
    scores = model.decision_function(probe)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 4000 * 1000 / 10
    assert_allclose(scores[::97], model.decision_function(probe[::97].toarray()), atol=1e-12)


def test_float32_is_not_tried_where_its_error_spans_the_margin():
    rng = np.random.default_rng(0)
    X, y, new = rng.normal(size=(1500, 6)), rng.integers(2, size=1500), rng.normal(size=(4000, 6))
    mild, stiff = (SVC(C=C, gamma=0.05).fit(X, y) for C in (1, 1e4))
    assert model_of(mild).expansion.float32_scores(new, 1) is not None
    assert model_of(stiff).expansion.float32_scores(new, 1) is None
    assert_array_equal(stiff.predict(new), stiff.decision_function(new) >= 0)


def test_w_keeps_the_ordinary_centers_among_many_fill_values():
    centers = np.array([[1e21]] * 7 + [[0.75], [0.25]])
    coefficients = sp.csc_array(np.array([[1e-30, -1e-30] * 3 + [0, 2, -2]]).T)
    assert weights_of(centers, coefficients).item() == pytest.approx(1.0)


@pytest.mark.parametrize("classes", [4, 7])
def test_a_linear_kernel_scores_many_pairs_alike_in_any_batch(classes):
    X, y = blobs(90, classes, features=11)
    model = SVC(kernel="linear", decision_function_shape="ovo").fit(X, y)
    together = model.decision_function(X)
    assert_allclose(together, X @ model.coef_.T + model.intercept_, rtol=0, atol=1e-12)
    apart = [model.decision_function(X[start:stop]) for start, stop in pairwise([0, 1, 3, 12, 90])]
    assert_array_equal(np.concatenate(apart), together)


@pytest.mark.parametrize("rows", [1, 37])
def test_votes_and_summed_scores_are_those_of_a_plain_count(rows):
    scores = np.random.default_rng(0).normal(size=(rows, 21))
    table = np.zeros((rows, 7, 7))
    table[:, *np.triu_indices(7, 1)] = scores
    table -= table.transpose(0, 2, 1)
    votes, sums = (table > 0).sum(axis=2), table.sum(axis=2)
    assert_array_equal(voting.winners(scores, 7, break_ties=False), votes.argmax(axis=1))
    assert_allclose(voting.one_against_rest(scores, 7), votes + sums / (3 * (abs(sums) + 1)))
