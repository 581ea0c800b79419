"""Coordinate descent converges to the optimum, with one constraint on the sums of β or two."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn import svm

import maxmargin
from maxmargin.solvers.linear import coordinate_descent
from tests.problems import force_blocks


@pytest.mark.parametrize("name", ["SVC", "SVR", "NuSVC", "NuSVR", "OneClassSVM"])
@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_with_enough_passes_nothing_is_left_for_smo(name, storage, monkeypatch):
    force_blocks(monkeypatch)
    monkeypatch.setattr(coordinate_descent, "_START_PASSES", 100)
    rng = np.random.default_rng(0)
    X = (rng.random((150, 600)) < 0.05) * rng.uniform(0.5, 1, (150, 600))
    y = rng.normal(size=150)
    y = y > 0 if name.endswith("C") else y
    model = getattr(maxmargin, name)(kernel="linear").fit(storage(X), y)
    peer = getattr(svm, name)(kernel="linear", tol=1e-8).fit(X, y)
    assert (model.plan_.start, model.certificate_.status) == ("coordinate descent", "optimal")
    assert np.max(model.n_iter_) == 0
    assert_allclose(sp.csr_array(model.coef_).toarray(), peer.coef_, atol=2e-3)
