"""The reference kernels against other formulas, and their independence of the solver's."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from maxmargin import SVC, OneClassSVM, certify
from maxmargin import kernels as k
from maxmargin.estimators.base import model_of
from maxmargin.tiles import native as native_tiles
from maxmargin.verify.reference import ROUNDOFF, formula
from maxmargin.verify.scores import in_extended_precision
from tests import extended
from tests.problems import blobs

FAMILIES = extended.families(rate=0.3)


@pytest.mark.parametrize("form", [np.array, sp.csr_array])
@pytest.mark.parametrize("name", FAMILIES)
def test_values_are_within_their_stated_error(name, form):
    family, random = FAMILIES[name], np.random.default_rng(0)
    X = random.normal(size=(30, 4)) * (random.random((30, 4)) < 0.6) + [1e6, 0, 0, 0]
    X[0, 1], X[1] = 1e12, 0
    X = X if family.takes_negatives else abs(X)
    a, b = np.arange(30), np.arange(0, 30, 2)
    with np.errstate(all="ignore"):
        found = formula(family.kernel, form(X))(a, b)
    truth = family.formula(X[a], X[b])
    # The error is of first order and counts a sum as one rounding; a user's function has none.
    assert (abs(found.value - truth) <= 8 * ROUNDOFF * (found.error + abs(truth)) + 1e-15).all()
    assert np.median(ROUNDOFF * found.error / (1 + abs(truth))) < 1e-9


@pytest.mark.parametrize("form", [np.array, sp.csr_array])
@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize(("width", "shift", "scale"), [(16, 0, 1), (900, 0, 1), (40, 1e7, 1e-3)])
def test_a_wide_gaussian_is_within_its_stated_error(width, shift, scale, is_shared, form):
    random = np.random.default_rng(0)
    X = random.normal(size=(60, width)) * (random.random((60, width)) < 0.6)
    X[0] *= 8
    X[1], X[2], X[3] = X[0] * (1 + 1e-9), 0, X[4]
    X = X * scale + shift
    rates = (1 if is_shared else random.exponential(size=width)) / (width * scale**2)
    rows, exact = np.arange(60), X.astype(np.longdouble)
    found = formula(k.RBF(gamma=rates), form(X))(rows, rows)
    truth = np.exp(-(rates * (exact[:, None] - exact) ** 2).sum(axis=-1))
    assert (abs(found.value - truth) <= 4 * ROUNDOFF * found.error).all()
    assert ROUNDOFF * found.error.max() < 1e-12


@pytest.mark.parametrize(
    "kernel", [k.Spectrum(2), k.WeightedDegree(3), k.Normalized(k.Spectrum(3)) + 1], ids=repr
)
def test_string_kernels(kernel):
    words = np.array(["", "a", "abab", "bababa", "é😀é😀", "abcabc"], dtype=object)
    rows = np.arange(len(words))
    assert_allclose(formula(kernel, words)(rows, rows).value, kernel(words), rtol=1e-14)


def test_columns_of_a_raw_frame():
    X, y = blobs(40)
    frame = pd.DataFrame(X, columns=list("abcd"))
    by_name = k.FromFunction(lambda A, B: np.outer(A["d"], B["d"]), valid=True)
    model = SVC(kernel=k.OnColumns(by_name, [0, -1])).fit(frame, y)
    assert certify(model, frame, y).status == "optimal"


@pytest.mark.parametrize("form", [np.array, np.atleast_3d, np.ndarray.tolist, pd.DataFrame])
def test_samples_padded_with_nan(form):
    def dot(A, B):
        A, B = (np.nan_to_num(np.array(each, float)).reshape(len(each), -1) for each in (A, B))
        return A @ B.T

    X, y = blobs(40)
    X[::2, -1] = np.nan
    model = SVC(kernel=k.FromFunction(dot, valid=True)).fit(form(X), y)
    assert certify(model, form(X), y).status == "optimal"
    with pytest.raises(ValueError, match="not the training data"):
        certify(model, form(X + 1), y)


def test_a_fault_in_the_solvers_rows_does_not_fool_certify(monkeypatch):
    X, y = blobs(60)
    arrange = native_tiles.arrange
    monkeypatch.setattr(native_tiles, "arrange", lambda X, *rest: arrange(X.round(), *rest))
    model = SVC(gamma=0.5).fit(X, y)
    assert model.certificate_.status == "optimal"
    assert certify(model, X, y).status == "suboptimal"


@pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="there is no extended precision")
def test_the_extended_scores_of_repeated_rows_are_within_their_errors():
    size, matrix = 600, np.full((600, 600), 0.37)
    model = OneClassSVM(kernel="precomputed", nu=1.0).fit(matrix, sample_weight=np.full(size, 0.7))
    scores = in_extended_precision(model_of(model), matrix, model.support_, 1)
    found = scores.at(np.arange(size), np.arange(1))
    exact = size * np.longdouble(0.7) * 0.37
    assert (np.abs(found.value - exact) <= ROUNDOFF * found.error).all()
    assert (found.error <= 4 * exact).all()
