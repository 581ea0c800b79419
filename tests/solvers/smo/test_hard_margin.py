import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from sklearn.datasets import load_breast_cancer

import maxmargin
from maxmargin import SVC, SVR, NotSeparableError
from maxmargin.solvers import separability
from tests import oracle
from tests.problems import blobs, force_blocks, task

INF = float("inf")


def test_two_points_closed_form():
    model = SVC(C=INF, kernel="linear").fit([[1.0, 1.0], [4.0, 5.0]], [0, 1])
    assert_allclose(model.coef_, [[6 / 25, 8 / 25]])
    assert_allclose(model.intercept_, [-39 / 25])
    assert_allclose(model.certificate_.primal_objective, 2 / 25)


@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("SVC", {"gamma": 1.0}),
        ("SVR", {"gamma": 1.0}),
        ("SVR", {"kernel": "linear", "epsilon": 1.2}),
    ],
)
def test_agrees_with_clarabel(name, params, blocks, monkeypatch):
    if blocks:
        force_blocks(monkeypatch)
    X, y = task(name, n=70)
    params = {**params, "C": INF}
    model = getattr(maxmargin, name)(**params, tol=1e-7).fit(X, y)
    K = oracle.gram(params, X, X)
    best = oracle.solve(oracle.dual_of(name, params, K, y, np.ones(len(y))), K)
    assert best.solved
    assert model.certificate_.status == "optimal"
    assert_allclose(model.certificate_.dual_objective, best.objective, rtol=1e-6)
    assert_allclose(model.certificate_.primal_objective, best.objective, rtol=1e-5)
    if name == "SVC":
        assert ((2 * y - 1) * model.decision_function(X)).min() >= 1 - 1e-7
    else:
        assert np.abs(model.predict(X) - y).max() <= model.epsilon + 1e-7


@pytest.mark.parametrize("n", [60, 3000])
@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
def test_linear_witnesses_conflict_by_themselves(n, layout):
    X, y = blobs(n)
    with pytest.raises(NotSeparableError, match="finite C") as caught:
        SVC(C=INF, kernel="linear").fit(layout(X), y)
    rows = caught.value.rows
    assert 2 <= len(rows) <= X.shape[1] + 2
    signed = (1 - 2 * y[rows, None]) * np.c_[X[rows], np.ones(len(rows))]
    separation = linprog(np.zeros(5), signed, -np.ones(len(rows)), bounds=(None, None))
    assert separation.status == 2


@pytest.mark.parametrize("limit", ["_MOST_WORK", "_MOST_SECONDS"])
def test_a_linear_program_that_is_too_long_leaves_the_verdict_to_the_solver(limit, monkeypatch):
    monkeypatch.setattr(separability, limit, 0.0)
    with pytest.raises(NotSeparableError, match="to within float64"):
        SVC(C=INF, kernel="linear").fit(*blobs(300))


@pytest.mark.parametrize("n", [40, 2500])
def test_one_contradiction_is_found(n):
    X, y = blobs(n, classes=3, features=8, spread=8)
    X[31] = X[9]
    with pytest.raises(NotSeparableError) as caught:
        SVC(C=INF).fit(X, y)
    assert sorted(caught.value.rows[:2]) == [9, 31]
    assert sorted(pickle.loads(pickle.dumps(caught.value)).rows[:2]) == [9, 31]


@pytest.mark.parametrize("params", [{"kernel": "poly", "degree": 2}, {"gamma": 0.1}])
def test_overlapping_classes_in_a_kernel_space(params):
    with pytest.raises(NotSeparableError):
        SVC(C=INF, **params).fit(*blobs(3000, features=2))


def test_tube_too_narrow():
    X, y = [[0.0], [1.0], [2.0], [5.0]], [0.0, 1.0, 0.0, 0.4]
    with pytest.raises(NotSeparableError, match="epsilon") as caught:
        SVR(C=INF, kernel="linear", epsilon=0.49).fit(X, y)
    assert sorted(caught.value.rows) == [0, 1, 2]
    assert_allclose(SVR(C=INF, kernel="linear", epsilon=0.5).fit(X, y).predict(X), 0.5, atol=1e-3)


def test_thin_margin_is_separable():
    X, _ = blobs(300, features=3)
    y = X[:, 0] > 0
    X[:, 0] += np.where(y, 1e-5, -1e-5)
    assert SVC(C=INF, kernel="linear").fit(X, y).score(X, y) == 1


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("params", [{"kernel": "linear"}, {"kernel": "poly", "degree": 1}])
@pytest.mark.parametrize("copies", [1, 4])
def test_separable_at_the_edge_of_float64(params, copies):
    X, y = load_breast_cancer(return_X_y=True)
    X = np.tile(X, copies)
    assert SVC(C=INF, **params).fit(X, y).score(X, y) == 1
