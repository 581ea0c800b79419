"""Spectral measures and explicit features, against the kernels that they stand for."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.integrate import quad
from sklearn import kernel_approximation
from sklearn.datasets import make_circles
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from maxmargin import LinearSVC, Nystroem, RandomFourierFeatures
from maxmargin import kernels as mk
from maxmargin.kernels import RBF, FromDifference, Laplacian, Matern, RationalQuadratic

X = np.random.default_rng(0).normal(size=(20, 2))
TRIANGLE = FromDifference(lambda t: (2 - abs(t)).clip(0))


@pytest.mark.parametrize(
    "kernel",
    [
        RBF(0.3),
        RBF(0),
        Laplacian(0.4),
        Matern(1.5, 0.5),
        Matern(0.8, 2),
        Matern(2, np.inf),
        RationalQuadratic(0.7, 0.6),
        mk.Periodic(1.3, 2.5),
        3 * RBF(2) + Laplacian(0.1) + 0.5,
        Matern(2) * mk.Periodic(2) * 2,
        (RBF(0.1) * RBF(0.2)) ** 2,
        (2 * Matern(3)) ** 5,
        mk.Normalized(mk.Exp(2 * RBF(0.2))),
        mk.Exp(Laplacian(0.3)),
        mk.OnColumns(RBF(0.3), [1, 1]) + mk.OnColumns(Matern(), [0]),
        TRIANGLE,
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_random_features_are_within_their_standard_error(kernel):
    size, gram = 40_000, kernel(X)
    Z = RandomFourierFeatures(kernel, n_components=size, random_state=0).fit_transform(X)
    assert_allclose(Z @ Z.T, gram, atol=4 * gram[0, 0] / np.sqrt(size / 2))


@pytest.mark.parametrize("kernel", [RBF(), Laplacian() + Matern() * mk.Periodic()], ids=repr)
def test_random_features_converge_as_one_over_the_root_of_their_number(kernel):
    def error(size):
        draws = (RandomFourierFeatures(kernel, n_components=size, random_state=s) for s in range(8))
        features = [draw.fit_transform(X) for draw in draws]
        return np.sqrt(np.mean([(Z @ Z.T - gram) ** 2 for Z in features]))

    sizes, gram = [15, 64, 256, 1024, 4096], kernel(X)
    slope = np.polyfit(np.log(sizes), np.log([error(size) for size in sizes]), 1)[0]
    assert slope == pytest.approx(-0.5, abs=0.05)


@pytest.mark.parametrize(
    "kernel",
    [
        RBF(0.3),
        Laplacian(2),
        Matern(0.7, 2.5),
        RationalQuadratic(0.8, 2),
        2 * RBF() + Matern(),
        RBF() * (3 * RBF(2)),
        Laplacian() ** 3,
    ],
    ids=repr,
)
@pytest.mark.parametrize("omega", [0.0, 1.7])
def test_the_density_is_the_fourier_transform(kernel, omega):
    t = np.linspace(0, 400, 400_001)
    transform = np.trapezoid(kernel([[0.0]], t[:, None])[0] * np.cos(omega * t), t) / np.pi
    assert kernel.spectral_density([omega]) == pytest.approx(transform, rel=1e-5)


@pytest.mark.parametrize("kernel", [RBF(), Matern(2), RationalQuadratic(2, 1.2)], ids=repr)
def test_a_density_in_three_dimensions_has_mass_one(kernel):
    def shell(radius):
        return 4 * np.pi * radius**2 * kernel.spectral_density([[0, radius, 0]])[0]

    assert quad(shell, 0, np.inf)[0] == pytest.approx(1)


def test_a_users_function_is_transformed_numerically():
    omega = np.linspace(0, 9, 30)
    expected = 2 / np.pi * np.sinc(omega / np.pi) ** 2
    assert_allclose(TRIANGLE.spectral_density(omega), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (RBF() + mk.Linear(), "no spectral measure"),
        (FromDifference(lambda t: abs(t) < 1), "negative in places"),
        (FromDifference(np.cos), "die away"),
        (FromDifference(lambda t: np.exp(-abs(t - 1))), "not symmetric"),
        (FromDifference(lambda D: np.exp(-(D**2).sum(axis=1))), "one variable"),
        (RBF(-1), "'gamma'"),
        ("rbf", "'kernel'"),
    ],
)
def test_random_features_need_a_spectral_measure(kernel, message):
    with pytest.raises(ValueError, match=message):
        RandomFourierFeatures(kernel).fit(X)


def test_a_measure_of_atoms_has_no_density():
    with pytest.raises(ValueError, match="no density"):
        (RBF() + mk.Periodic()).spectral_density([0.0])


def test_nystroem_agrees_with_scikit_learn():
    ours = Nystroem(RBF(0.4), n_components=9, random_state=0).fit(X)
    theirs = kernel_approximation.Nystroem(gamma=0.4, n_components=9).fit(ours.components_)
    Z, expected = ours.transform(X), theirs.transform(X)
    assert_allclose(Z @ Z.T, expected @ expected.T, atol=1e-10)


def test_nystroem_is_exact_once_the_components_span_the_feature_space():
    words = ["".join(word) for word in np.random.default_rng(0).choice(list("ab"), (40, 9))]
    for kernel, data in [(mk.Polynomial(2), X), (mk.Spectrum(2), words)]:
        Z = Nystroem(kernel, n_components=12, random_state=0).fit_transform(data)
        assert_allclose(Z @ Z.T, kernel(data), atol=1e-8)


def test_nystroem_refuses_an_indefinite_kernel():
    with pytest.raises(ValueError, match="eigenvalue"):
        Nystroem(mk.Sigmoid()).fit(X)


@pytest.mark.parametrize("transformer", [Nystroem, RandomFourierFeatures])
def test_a_linear_model_learns_a_curved_boundary(transformer):
    X, y = make_circles(400, noise=0.08, factor=0.4, random_state=0)
    pipeline = make_pipeline(transformer(Matern(), n_components=60, random_state=0), LinearSVC())
    assert pipeline.fit(X[:200], y[:200]).score(X[200:], y[200:]) > 0.98


@parametrize_with_checks([Nystroem(n_components=8), RandomFourierFeatures(Matern())])
def test_scikit_learns_contract(estimator, check):
    check(estimator)


def test_a_fit_on_strings_forgets_an_earlier_table():
    features = Nystroem().fit(X).set_params(kernel=mk.Spectrum(1)).fit(["ab", "bc"])
    assert not hasattr(features, "n_features_in_")


def test_a_kernel_s_name_is_told_the_kernel_to_use():
    with pytest.raises(ValueError, match=r"such as RBF\(gamma"):
        Nystroem("rbf").fit(X)


@pytest.mark.parametrize("form", [np.array, sp.csr_array])
def test_fourier_features_are_the_cosines_of_angles_of_any_size(form):
    random = np.random.default_rng(0)
    X = random.normal(size=(3000, 1)) * 10.0 ** random.integers(-3, 12, (3000, 1))
    fourier = RandomFourierFeatures(RBF(gamma=1.0), n_components=101, random_state=0).fit(X)
    expected = np.cos(X * fourier.frequencies_.T + fourier.phases_)
    assert_allclose(fourier.transform(form(X)) / fourier.amplitude_, expected, rtol=0, atol=1e-15)
