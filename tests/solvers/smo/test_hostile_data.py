"""Legal data that strains the arithmetic, judged in extended precision."""

from contextlib import ExitStack

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

from maxmargin import SVC, SVR, certify
from maxmargin.kernels import Sigmoid
from tests import extended
from tests.stress import false_certificates as hunt
from tests.stress import hostile_data
from tests.stress.hostile_problems import FUSED, NEEDS, NEW_ROWS, Case, draw, fit

ROWS = 92


def case(kind, family, path="one block", name="SVC", sparse=False):
    random = np.random.default_rng(3)
    X = random.normal(size=(ROWS + NEW_ROWS, 3))
    y = 1.0 * (X[:ROWS, 0] * X[:ROWS, 1] > 0)
    X, truth = kind(random, X), extended.families(rate=0.5)[family]
    params = {"kernel": truth.kernel, **({"nu": 0.3} if name == "SVDD" else {"C": 10})}
    arrays = X[:ROWS], y, np.ones(ROWS), X[ROWS:]
    return Case(name, params, family, kind.__name__, path, sparse, truth, *arrays)


def assert_optimal(case):
    if case.path in NEEDS:
        pytest.importorskip(NEEDS[case.path])
    with ExitStack() as stack:
        model = fit(case, stack)
        assert hunt.faults_of(case, model) == []
    assert model.certificate_.status == "optimal"


def one_fill(random, X):
    X[0, 0] = 9.96921e36
    return X


def distant_origin(random, X):
    return X + 1.7e9


@pytest.mark.parametrize("path", ["one block", "blocks", "cached", "device", "cluster", *FUSED])
@pytest.mark.parametrize("kind", [one_fill, hostile_data.many_fills, hostile_data.far_clusters])
def test_huge_cells_leave_the_other_rows_alone(kind, path):
    assert_optimal(case(kind, "rbf", path))


@pytest.mark.parametrize("path", ["one block", "blocks", "device", *FUSED])
@pytest.mark.parametrize("family", ["rbf", "scaled", "shifted", "matern 0.5", "rational"])
def test_large_values_in_rare_columns(family, path):
    assert_optimal(case(hostile_data.rare_large_values, family, path, sparse=True))


@pytest.mark.parametrize("path", ["blocks", "device", *FUSED])
def test_a_huge_cell_does_not_blur_features_that_are_scaled(path):
    assert_optimal(case(one_fill, "Laplacian per feature", path))


@pytest.mark.parametrize("name", ["SVC", "SVR", "SVDD"])
def test_a_linear_kernel_far_from_the_origin(name):
    assert_optimal(case(distant_origin, "linear", name=name))


def test_terms_that_cancel_under_tanh():
    X = np.array([[1e20, 0.25, 1e20], [1e20, 1.0, -1e20]])
    assert_allclose(Sigmoid(1.0, 0.0)(X)[0, 1], np.tanh(0.25), rtol=1e-14)


def test_an_intercept_that_float64_cannot_hold_is_not_optimal():
    X = np.random.default_rng(0).normal(size=(60, 2))
    y = 1.7e15 + X[:, 0]
    with pytest.warns(ConvergenceWarning, match="targets lie near 1.7e"):
        model = SVR().fit(X, y)
    assert model.certificate_.status == "stalled"
    assert certify(model, X, y).kkt_violation == pytest.approx(
        model.certificate_.kkt_violation, 0.1
    )

    with pytest.warns(ConvergenceWarning, match="scale of feature 0"):
        model = SVC(kernel="linear").fit(X + np.array([1.7e15, 0]), X[:, 0] > X[:, 1])
    assert model.certificate_.status == "stalled"


@pytest.mark.parametrize("seed", [1138, 1556, 1643, 1753])
def test_offsets_near_the_limit_of_precision(seed):
    assert hunt.judge(seed, smoothed=0)[1] is None


def test_a_newton_step_keeps_the_sum_on_a_kernel_of_1e223():
    assert hunt.judge(933792, smoothed=0)[1] is None


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(3000905, id="a coefficient near its bound is free"),
        pytest.param(3000067, id="a detector's clearance leaves its gap closed"),
        pytest.param(3002299, id="certify's own rounding refuses no optimal fit"),
        pytest.param(3003843, id="an optimum of zero beside a fill value"),
        pytest.param(3002165, id="a sum that was lost while the coefficients were large"),
        pytest.param(3009653, id="a sum that the origin of a linear kernel magnifies"),
        pytest.param(3007764, id="the same in a fit that stopped short"),
        pytest.param(3009132, id="a tiny objective is not zero"),
        pytest.param(3009484, id="the constant of nu-regression has a tube"),
        pytest.param(3005267, id="error bounds that overflow"),
        pytest.param(5015188, id="huge targets hide a model that is worse than a constant"),
        pytest.param(6002151, id="the last digit of a sum beside fill values"),
        pytest.param(6016752, id="certify at an offset of 1e12"),
        pytest.param(10400111, id="certify with a tube of 1e12"),
    ],
)
def test_a_problem_that_once_showed_a_fault(seed):
    assert hunt.judge(seed, smoothed=0)[1] is None


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(3162, id="a rounded sum opens the gap"),
        pytest.param(3113, id="the best constant is zero"),
        pytest.param(11000976, id="a matrix's asymmetry makes a model worse than a constant"),
        pytest.param(15003338, id="the roundings of equal summands add up"),
        pytest.param(19009144, id="certify counts what a huge median takes from small targets"),
    ],
)
def test_a_smoothed_or_precomputed_problem_that_once_showed_a_fault(seed):
    assert hunt.judge(seed)[1] is None


@pytest.mark.parametrize("path", ["one block", "blocks", "cached"])
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(17003346, id="the drift of a sphere's sum moves its center"),
        pytest.param(17004842, id="huge targets round each term of a residual"),
    ],
)
def test_a_fault_of_one_path_is_absent_from_all(seed, path):
    assert hunt.judge_case(draw(seed)._replace(path=path))[1] is None


def test_a_device_leaves_terms_that_cancel_under_tanh_to_the_cpu():
    pytest.importorskip("torch")
    X, y = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40) % 2
    X[:10, 0], X[:10, 2] = 1e20, 1e20 * (-1) ** y[:10]
    on_cpu, on_device = (
        SVC(kernel=Sigmoid(0.1, 0.0), device=device).fit(X, y) for device in ("cpu", "torch-cpu")
    )
    assert on_device.certificate_.status == "stationary"
    assert_allclose(on_device.decision_function(X), on_cpu.decision_function(X), atol=1e-9)


@pytest.mark.parametrize("first", range(0, 200, 25))
def test_a_slice_of_the_hunt(first):
    for seed in range(first, first + 25):
        status, fault = hunt.judge(seed)
        assert fault is None, f"seed {seed}: {draw(seed)} is {status}"


@pytest.mark.parametrize("fused", FUSED)
@pytest.mark.parametrize("first", range(0, 60, 10))
def test_a_slice_of_the_hunt_on_the_fused_kernels(first, fused):
    for seed in range(first, first + 10):
        status, fault = hunt.judge(seed, fused)
        assert fault is None, f"seed {seed}: {draw(seed, fused)} is {status}"
