"""The kernel values that the class pairs of a batch share."""

from __future__ import annotations

import itertools

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import maxmargin
from maxmargin.solvers.smo import trainer

#: Uneven, and with one pair that is too small to use the cache.
SIZES = [210, 163, 131, 97, 50]


def classes(spread, density=1.0, features=100):
    """Return shuffled classes, whose centers are about `spread` from the origin."""
    random = np.random.default_rng(0)
    y = random.permutation(np.repeat(np.arange(len(SIZES)), SIZES))
    centers = random.normal(size=(len(SIZES), features)) * spread / np.sqrt(features)
    X = random.normal(size=(len(y), features)) + centers[y]
    return (X if density == 1 else sp.csr_array(X * (random.random(X.shape) < density))), y


def values_computed(model):
    return model._fitted.diagnostics.profile.kernel_values


@pytest.mark.parametrize("spread", [1, 12], ids=["whole matrices", "rows on demand"])
def test_each_pair_reaches_the_optimum_of_its_own_fit(spread):
    X, y = classes(spread)
    params = {"gamma": 0.004, "tol": 1e-8}
    parts = maxmargin.SVC(**params).fit(X, y).certificate_.parts
    for pair, part in zip(itertools.combinations(range(len(SIZES)), 2), parts, strict=True):
        rows = np.isin(y, pair)
        alone = maxmargin.SVC(**params).fit(X[rows], y[rows]).certificate_
        assert_allclose(part.dual_objective, alone.dual_objective, rtol=1e-8)


@pytest.mark.parametrize("kernel", ["rbf", "poly", "laplacian"])
@pytest.mark.parametrize(
    "shape", [(1,), (12,), (1, 0.3, 400), (1, 0.02, 3000)], ids=["noise", "apart", "zeros", "rare"]
)
def test_the_cache_saves_values_and_changes_no_bit(kernel, shape, monkeypatch):
    X, y = classes(*shape)
    shared = [maxmargin.SVC(kernel=kernel, n_jobs=n).fit(X, y) for n in (1, 3)]
    monkeypatch.setattr(trainer, "class_cache", lambda *_: None)
    plain = maxmargin.SVC(kernel=kernel, n_jobs=1).fit(X, y)
    assert values_computed(shared[0]) < 0.85 * values_computed(plain)
    for model in shared:
        assert model.certificate_ == plain.certificate_
        assert_array_equal(model.intercept_, plain.intercept_)


def test_a_full_cache_computes_the_other_values_again():
    X, y = classes(1)
    ample, full = (maxmargin.SVC(cache_size=size, n_jobs=1).fit(X, y) for size in (200, 0.8))
    assert values_computed(ample) < values_computed(full)
    assert ample.certificate_ == full.certificate_
