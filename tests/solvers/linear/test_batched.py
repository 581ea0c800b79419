"""The native solver finishes small problems of every shape alone, from any form of input."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from maxmargin import LinearSVC, LinearSVR
from maxmargin.optim.design import Design
from maxmargin.training import linear_fit
from tests.formulations.test_linear_optimum import each_formulation, make, objective, sample


@each_formulation
@pytest.mark.parametrize(
    ("n", "d", "density"),
    [(300, 5, 1), (150, 50, 1), (40, 300, 1), (200, 150, 0.1), (60, 900, 0.02)],
)
def test_no_problem_is_left_to_the_general_solver(name, n, d, density, monkeypatch):
    monkeypatch.delattr(linear_fit, "solve_problem")
    rng = np.random.default_rng(0)
    X, y = sample(name, rng, n, d)
    X *= rng.random(X.shape) < density
    model = make(name).fit(X, y)
    reached = objective(model, X, y, np.ones(n))
    assert model.certificate_.primal_objective == pytest.approx(reached, rel=1e-6)
    assert model.certificate_.dual_objective == pytest.approx(reached, rel=1e-3)


def test_nearly_equal_rows_do_not_hold_up_coordinate_descent(monkeypatch):
    monkeypatch.delattr(linear_fit, "solve_problem")
    rng = np.random.default_rng(0)
    X = sp.random_array((2000, 50_000), density=4e-4, format="lil", rng=rng)
    X[1] = X[0]
    X[1, 0] = 0.3
    # Without sweeps of their own, the two rows would take hundreds of passes.
    model = LinearSVR(C=100, fit_intercept=False).fit(X.tocsr(), rng.normal(size=2000))
    assert model.certificate_.status == "optimal"
    assert model.n_iter_ < 40


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.float32, ">f8"])
@pytest.mark.parametrize("density", [0.05, 0.5])
def test_any_type_and_order_gives_the_bits_of_float64(dtype, density):
    rng = np.random.default_rng(0)
    X = (rng.random((270, 91)) < density) * rng.integers(1, 256, (270, 91))
    X, y = np.asfortranarray(X.astype(dtype)), np.arange(270) % 3
    plain = np.ascontiguousarray(X, np.float64)
    model, expected = LinearSVC().fit(X, y), LinearSVC().fit(plain, y)
    assert_array_equal(model.coef_, expected.coef_)
    assert_array_equal(model.decision_function(X), expected.decision_function(plain))
    assert_allclose(
        model.decision_function(X), plain @ model.coef_.T + model.intercept_, atol=1e-12
    )


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("constant", [0.0, 2.0])
@pytest.mark.parametrize("density", [0, 0.01, 0.6])
def test_packing_keeps_every_value(storage, constant, density):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(70, 333)) * (rng.random((70, 333)) < density)
    design, columns = Design.with_constant(storage(X), constant, 2).without_empty_columns()
    expected = np.c_[X, np.full(70, constant)] if constant else X
    assert design.sparse == (density < 0.5)
    assert_array_equal(sp.csr_array(design.matrix).toarray(), expected[:, columns])
    if expected.any():
        assert_array_equal(columns, np.flatnonzero(expected.any(axis=0)))
