"""Every rejection comes with a witness, which is verified here by a formula of its own."""

import numpy as np
import pytest
from sklearn.gaussian_process.kernels import ExpSineSquared

from maxmargin.kernels import RBF, FromDifference, Linear, Periodic, Sigmoid, Spectrum, check_kernel

X = np.random.default_rng(0).normal(size=(120, 3))


def box(t):
    return np.abs(t) < 1


@pytest.mark.parametrize("max_samples", [1000, 40])
def test_tanh_is_rejected_with_a_witness(max_samples):
    check = check_kernel(Sigmoid(0.5, 1), X, max_samples=max_samples)
    c = check.witness
    assert not check
    assert check.symmetric
    assert c @ np.tanh(0.5 * X @ X.T + 1) @ c == pytest.approx(check.smallest_eigenvalue)
    assert check.smallest_eigenvalue < -0.1
    assert np.count_nonzero(c) == len(check.rows) == min(max_samples, len(X))


def test_a_box_is_rejected_on_data():
    c = check_kernel(FromDifference(box), X[:, :1]).witness
    assert c @ box(X[:, :1] - X[:, 0]) @ c < -1


@pytest.mark.parametrize("width", [1e-3, 1, 1e4])
def test_a_box_is_rejected_where_its_transform_is_negative(width):
    check = check_kernel(FromDifference(lambda t: box(t / width)))
    assert not check.valid
    assert check.witness @ box((check.grid - check.grid.T) / width) @ check.witness < -0.5
    assert np.sin(check.frequency * width) < 0


@pytest.mark.parametrize(("power", "valid"), [(0.5, True), (1, True), (2, True), (2.05, False)])
def test_a_stretched_exponential_is_valid_up_to_the_power_two(power, valid):
    assert check_kernel(FromDifference(lambda t: np.exp(-(np.abs(t) ** power)))).valid == valid


@pytest.mark.parametrize("h", [np.cos, np.sinc, np.ones_like, lambda t: (1 - abs(t)).clip(0)])
def test_transforms_of_positive_measures_pass(h):
    assert check_kernel(FromDifference(h)).valid


@pytest.mark.parametrize(("kernel", "data"), [(RBF(), X), (Linear(), X), (Spectrum(), ["abcd"])])
def test_a_pass_is_called_evidence(kernel, data):
    check = check_kernel(kernel, data)
    assert check.valid
    assert check.witness is None
    assert "evidence and not proof" in str(check)


def test_a_periodic_kernel_must_be_a_product_over_the_features():
    assert check_kernel(Periodic(), X).valid
    assert not check_kernel(ExpSineSquared(), X).valid


def test_asymmetry_is_found():
    twist = np.eye(3) + np.triu(np.ones((3, 3)), 1) / 10
    check = check_kernel(lambda A, B: A @ twist @ B.T, X)
    assert not check.valid
    assert not check.symmetric
    assert not check_kernel(FromDifference(lambda t: np.exp(-((t - 1) ** 2)))).valid


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kernel": "rbf", "X": X}, "Expected a kernel"),
        ({"kernel": RBF, "X": X}, "Expected a kernel"),
        ({"kernel": RBF()}, "Pass X"),
        ({"kernel": RBF(), "X": X, "max_samples": 0}, "max_samples"),
        ({"kernel": RBF(), "X": X, "tol": np.nan}, "tol"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_kernel(**arguments)
