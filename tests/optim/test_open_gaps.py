"""A fit is optimal only if its gap is closed, as rational arithmetic finds it."""

from fractions import Fraction

import numpy as np
import pytest

import maxmargin
from maxmargin import SVC, SVR, certify
from maxmargin.kernels import Linear, Normalized
from tests.problems import force_blocks

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def in_mixed_units(seed, rows=30, largest=9):
    random = np.random.default_rng(seed)
    Z = random.normal(size=(rows, 8))
    return Z * 10 ** random.uniform(3, largest, 8), Z[:, 2] - Z[:, 5]


def exact_relative_gap(model, X, y):
    """Of `SVC` or `SVR` with a linear kernel."""
    exact = np.vectorize(Fraction, otypes=[object])
    beta, target = exact(model.dual_coef_[0]), exact(y)
    w = beta @ exact(model.support_vectors_)
    scores = exact(X) @ w + Fraction(model.intercept_[0])
    epsilon = Fraction(getattr(model, "epsilon", 0))
    misses = abs(target - scores) - epsilon if isinstance(model, SVR) else 1 - target * scores
    primal = w @ w / 2 + Fraction(model.C) * np.maximum(misses, 0).sum()
    dual = target[model.support_] @ beta - epsilon * abs(beta).sum() - w @ w / 2
    return float((primal - dual) / primal)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("make", [SVC, SVR])
def test_features_in_mixed_units_reach_the_optimum(make, in_blocks, seed, monkeypatch):
    if in_blocks:
        force_blocks(monkeypatch)
    X, y = in_mixed_units(seed, largest=7)
    y = y if make is SVR else np.sign(y)
    model = make(kernel="linear").fit(X, y)
    assert model.certificate_.status == certify(model, X, y).status == "optimal"
    assert exact_relative_gap(model, X, y) <= 0.01


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("make", [SVC, SVR])
def test_units_that_float64_may_not_resolve_give_no_false_optimum(make, seed):
    X, y = in_mixed_units(seed, largest=13)
    y = y if make is SVR else np.sign(y)
    model = make(kernel="linear", max_iter=20_000).fit(X, y)
    for found in (model.certificate_, certify(model, X, y)):
        assert found.status != "optimal" or exact_relative_gap(model, X, y) <= 0.01


@pytest.mark.parametrize("name", ["SVR", "NuSVR", "LinearSVR", "ApproximateSVR"])
@pytest.mark.parametrize("rows", [40, 2500])
def test_targets_that_a_constant_fits_have_an_optimum_of_zero(name, rows):
    X = np.random.default_rng(0).normal(size=(rows, 3))
    y = np.full(rows, 0.0 if name == "LinearSVR" else 0.3)
    if name in ("SVR", "ApproximateSVR"):
        y += 0.05 * np.sin(X[:, 0])
    found = getattr(maxmargin, name)().fit(X, y).certificate_
    assert found.status in ("optimal", "approximate")
    assert abs(found.primal_objective) < 1e-9


@pytest.mark.parametrize("rows", [40, 2500])
def test_rows_around_the_origin_give_one_class_an_optimum_of_zero(rows):
    X = np.random.default_rng(0).normal(size=(rows, 3))
    model = maxmargin.OneClassSVM(kernel="linear").fit(X)
    assert model.certificate_.status == certify(model, X).status == "optimal"
    assert abs(model.coef_).max() < 1e-9


@pytest.mark.parametrize("seed", range(3))
def test_enough_rows_at_the_origin_give_one_class_an_optimum_of_zero(seed, monkeypatch):
    force_blocks(monkeypatch)
    random = np.random.default_rng(seed)
    X = random.poisson(0.3, size=(70, 33)) * (random.random((70, 1)) < 0.4)
    model = maxmargin.OneClassSVM(kernel=Normalized(Linear()), nu=0.301).fit(X)
    assert model.certificate_.status == certify(model, X).status == "optimal"


def test_a_sphere_far_smaller_than_its_kernels_width_closes_its_gap():
    X = 1e-5 * np.random.default_rng(0).normal(size=(50, 2))
    found = maxmargin.SVDD(gamma=0.1).fit(X).certificate_
    assert found.status == "optimal"
    assert found.relative_gap <= 0.01


def test_centers_are_not_approximate_with_an_open_gap():
    X, y = in_mixed_units(0, largest=6)
    found = maxmargin.ApproximateSVR(kernel="linear", C=1e3).fit(X, y).certificate_
    assert found.status != "approximate" or found.relative_gap <= 0.01
