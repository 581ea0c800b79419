"""Every formulation reaches the optimum that Clarabel finds, and certifies it truthfully."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import maxmargin
from tests import oracle
from tests.problems import KERNEL_ESTIMATORS, blobs, force_blocks, scores, task

KERNELS = {
    "linear": {"kernel": "linear"},
    "rbf": {"kernel": "rbf", "gamma": 0.4},
    "poly": {"kernel": "poly", "gamma": 0.3, "coef0": 1.0, "degree": 3},
}
PATHS = ["one block", "one block, sparse", "blocks", "blocks, sparse, cached"]
CASES = list(enumerate(itertools.product(KERNEL_ESTIMATORS, KERNELS, PATHS)))


def random_case(seed, name, kernel):
    random = np.random.default_rng(seed)
    X, y = task(name, n=int(random.integers(70, 130)), features=6, seed=seed)
    X[:, 3:] *= random.random(X[:, 3:].shape) < 0.3
    X += [2, 0, 0, 0, 0, 0]  # away from the origin, where a linear one-class model is trivial
    X[:8] = X[8:16]
    weight = random.choice([0.0, 0.5, 1.0, 3.0], len(y), p=[0.1, 0.2, 0.5, 0.2])
    params = dict(KERNELS[kernel])
    if name in ("SVC", "SVR", "NuSVR"):
        params["C"] = 10 ** random.uniform(-1, 1.5)
    if name not in ("SVC", "SVR"):
        params["nu"] = random.uniform(0.55, 0.7) if name == "NuSVC" else random.uniform(0.1, 0.7)
    return X, y, weight, params


@pytest.mark.parametrize("tol", [1e-3, 1e-7])
@pytest.mark.parametrize(("seed", "case"), CASES, ids=[" ".join(case) for _, case in CASES])
def test_agrees_with_clarabel(seed, case, tol, monkeypatch):
    name, kernel, path = case
    X, y, weight, params = random_case(seed, name, kernel)
    if "blocks" in path:
        force_blocks(monkeypatch, cache="cached" in path)
    data = sp.csr_array(X) if "sparse" in path else X
    model = getattr(maxmargin, name)(**params, tol=tol, cache_size=0.015).fit(data, y, weight)
    found = model.certificate_
    assert found.status == "optimal"
    assert found.relative_gap <= 10 * tol

    K = oracle.gram(params, X, X)
    best = oracle.solve(oracle.dual_of(name, params, K, y, weight), K)
    assert best.solved
    slack = 1e-8 * abs(best.objective)
    assert found.dual_objective - slack <= best.objective <= found.primal_objective + slack

    beta = oracle.signed_coefficients(model, len(y))
    violation = oracle.kkt_violation(name, params, K, y, weight, beta)
    assert violation <= found.kkt_violation + 1e-10
    assert found.kkt_violation <= tol

    if tol < 1e-3:  # w is unique, so the scores are, up to the offset
        expected = K @ best.coefficients
        if name == "NuSVC":
            expected /= -best.multipliers[1]
        if name == "SVDD":
            expected = 2 * expected / best.coefficients.sum() - np.diag(K)
        assert np.ptp(scores(model, data) - expected) <= 1e-4 * max(np.ptp(expected), 1)


@pytest.mark.parametrize("name", ["SVC", "SVR"])
@pytest.mark.parametrize("blocks", [False, True])
def test_objectives_are_those_of_the_returned_model(name, blocks, monkeypatch):
    if blocks:
        force_blocks(monkeypatch)
    X, y = task(name, n=300)
    model = getattr(maxmargin, name)(C=3.0, gamma=0.5, tol=1e-2).fit(X, y)
    beta, f = oracle.signed_coefficients(model, len(y)), scores(model, X)
    half_norm = beta @ oracle.gram({"gamma": 0.5}, X, X) @ beta / 2
    if name == "SVC":
        loss, linear = 1 - (2 * y - 1) * f, np.abs(beta).sum()
    else:
        loss, linear = np.abs(y - f) - 0.1, y @ beta - 0.1 * np.abs(beta).sum()
    found = model.certificate_
    assert_allclose(found.primal_objective, half_norm + 3 * np.maximum(loss, 0).sum(), rtol=1e-11)
    assert_allclose(found.dual_objective, linear - half_norm, rtol=1e-11)


@pytest.mark.parametrize("features", [4, 120], ids=["rows on demand", "one shared matrix"])
def test_each_class_pair_has_its_own_weighted_optimum(features):
    X, y = blobs(120, classes=4, features=features)
    X *= 2 / np.sqrt(features)
    class_weight = {0: 5.0, 1: 1.0, 2: 0.2, 3: 2.0}
    model = maxmargin.SVC(gamma=0.3, tol=1e-8, class_weight=class_weight).fit(X, y)
    weight = np.array([class_weight[label] for label in y])
    pairs = itertools.combinations(range(4), 2)
    for pair, part in zip(pairs, model.certificate_.parts, strict=True):
        rows = np.isin(y, pair)
        K = oracle.gram({"gamma": 0.3}, X[rows], X[rows])
        best = oracle.solve(oracle.dual_of("SVC", {}, K, y[rows], weight[rows]), K)
        assert_allclose(part.dual_objective, best.objective, rtol=1e-7)


def test_nusvc_honors_class_weight():
    X, y = blobs(100)
    by_class = maxmargin.NuSVC(nu=0.3, gamma=0.3, tol=1e-8, class_weight={1: 3.0}).fit(X, y)
    by_row = maxmargin.NuSVC(nu=0.3, gamma=0.3, tol=1e-8).fit(X, y, 1 + 2.0 * y)
    plain = maxmargin.NuSVC(nu=0.3, gamma=0.3, tol=1e-8).fit(X, y)
    assert_allclose(scores(by_class, X), scores(by_row, X), atol=1e-6)
    assert np.abs(scores(by_class, X) - scores(plain, X)).max() > 0.1


@pytest.mark.parametrize("blocks", [False, True])
def test_invalid_kernel_ends_at_a_stationary_point(blocks, monkeypatch):
    if blocks:
        force_blocks(monkeypatch)
    X, y = blobs(150)
    params = {"kernel": "sigmoid", "gamma": 1.0, "coef0": -1.0, "C": 10.0}
    model = maxmargin.SVC(**params).fit(X, y)
    K, beta = oracle.gram(params, X, X), oracle.signed_coefficients(model, len(y))
    assert np.linalg.eigvalsh(K)[0] < -1
    assert model.certificate_.status == "stationary"
    assert oracle.kkt_violation("SVC", params, K, y, np.ones(len(y)), beta) <= 1e-3


@pytest.mark.parametrize("name", ["OneClassSVM", "SVDD"])
@pytest.mark.parametrize("nu", [0.02, 0.1, 0.5])
@pytest.mark.parametrize("blocks", [False, True])
def test_nu_bounds_the_share_of_outliers(name, nu, blocks, monkeypatch):
    if blocks:
        force_blocks(monkeypatch)
    X, _ = blobs(200)
    model = getattr(maxmargin, name)(nu=nu, gamma=1.0).fit(X)
    assert np.mean(model.predict(X) == -1) <= nu <= len(model.support_) / len(X)


def test_smallest_circle_around_a_right_triangle():
    X = np.array([[0.0, 0.0], [6.0, 0.0], [0.0, 8.0], [1.0, 1.0]])
    model = maxmargin.SVDD(kernel="linear", nu=0.01, tol=1e-9).fit(X)
    assert_allclose(model.radius_, 5.0)
    assert_allclose(model.dual_coef_ @ model.support_vectors_, [[3.0, 4.0]])
    assert_allclose(model.score_samples([[3.0, 6.0]]), [-4.0])


@pytest.mark.parametrize("name", ["SVR", "NuSVR"])
def test_several_targets_are_separate_fits(name):
    X, y = task(name)
    Y = np.c_[y, X[:, 2] ** 2, 1e6 - y]
    make = getattr(maxmargin, name)
    separate = np.column_stack([make().fit(X, column).predict(X) for column in Y.T])
    assert_allclose(make().fit(X, Y).predict(X), separate, rtol=0, atol=1e-9)
