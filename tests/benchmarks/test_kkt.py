from itertools import combinations

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import make_classification, make_friedman1
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC, SVR

from benchmarks import kkt


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(kkt, "TILE", 37)


def classes(count):
    return make_classification(150, 6, n_informative=4, n_classes=count, random_state=0)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("kernel", ["rbf", "poly", "linear"])
@pytest.mark.parametrize("task", ["two classes", "four classes", "regression"])
def test_follows_the_tolerance_that_libsvm_was_given(task, kernel, container):
    if task == "regression":
        estimator, (X, y) = SVR, make_friedman1(150, random_state=0)
    else:
        estimator, (X, y) = SVC, classes(2 if task == "two classes" else 4)
    X = container(X)
    loose, tight = (estimator(kernel=kernel, coef0=1, tol=tol).fit(X, y) for tol in (0.5, 1e-4))
    assert 0.05 < kkt.kkt_violation(loose, X, y) <= 0.501
    assert kkt.kkt_violation(tight, X, y) < 2e-4


def test_equals_the_textbook_formula_on_the_worst_pair():
    X, y = classes(3)
    model = SVC(C=2, gamma=0.3, tol=0.3).fit(X, y)
    violations = []
    for a, b in combinations(range(3), 2):
        alpha = np.zeros(len(y))
        for label, row in ((a, b - 1), (b, a)):
            own = y[model.support_] == label
            alpha[model.support_[own]] = abs(model.dual_coef_[row, own])
        sign = (y == a) * 1.0 - (y == b)
        descent = sign - rbf_kernel(X, gamma=0.3) @ (alpha * sign)
        up = ((y == a) & (alpha < 2)) | ((y == b) & (alpha > 0))
        low = ((y == b) & (alpha < 2)) | ((y == a) & (alpha > 0))
        violations.append(descent[up].max() - descent[low].min())
    assert kkt.kkt_violation(model, X, y) == pytest.approx(max(violations), abs=1e-12)


@pytest.mark.parametrize("spoil", [np.negative, lambda c: 2 * c, lambda c: np.maximum(c, 0)])
def test_infeasible_coefficients_violate_without_limit(spoil):
    X, y = classes(2)
    model = SVC().fit(X, y)
    model.dual_coef_ = spoil(model.dual_coef_)
    assert kkt.kkt_violation(model, X, y) == np.inf
