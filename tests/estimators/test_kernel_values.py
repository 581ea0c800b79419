"""How often a function is asked for a value, and which asymmetry counts as rounding."""

import copy
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import KernelCenterer

import maxmargin
from maxmargin import SVC, SVCCV, regularization_path
from maxmargin.kernels import RBF, FromFunction
from tests import oracle
from tests.problems import KERNEL_ESTIMATORS, blobs, force_blocks, scores, task


class Counting:
    """A Gaussian kernel that counts the values it is asked for, also once it has been cloned."""

    values = calls = 0

    def __call__(self, A, B):
        self.values += len(A) * len(B)
        self.calls += 1
        return oracle.gram({"gamma": 0.3}, A, B)

    def __deepcopy__(self, memo):
        return self


@pytest.mark.parametrize("name", KERNEL_ESTIMATORS)
@pytest.mark.parametrize(("n", "blocks"), [(12, False), (200, False), (200, True)])
def test_each_pair_is_asked_for_about_once(name, n, blocks, monkeypatch):
    if blocks:
        force_blocks(monkeypatch, cache=True)
    (X, y), kernel, make = task(name, n), Counting(), getattr(maxmargin, name)
    model = make(kernel=kernel, tol=1e-8).fit(X, y)
    assert kernel.values <= 1.25 * n**2
    assert_allclose(scores(model, X), scores(make(gamma=0.3, tol=1e-8).fit(X, y), X), atol=1e-6)


@pytest.mark.parametrize(("n", "classes"), [(2200, 2), (300, 12)])
def test_folds_and_class_pairs_share_the_values(n, classes):
    kernel = Counting()
    SVC(kernel=FromFunction(kernel) + RBF(), probability=True).fit(*blobs(n, classes))
    assert kernel.values <= 0.8 * n**2  # by symmetry, half of them serve twice


def test_a_function_is_asked_once_for_the_matrix_and_once_for_a_prediction():
    (X, y), kernel = blobs(300, 5), Counting()
    model = SVC(kernel=kernel, probability=True).fit(X, y)
    assert kernel.calls == 1
    model.predict(X)
    assert kernel.calls == 3  # the first use also asks for the block that checks the matrix
    for method, rows in [(model.predict, X[:1]), (model.predict_proba, X)]:
        kernel.calls = kernel.values = 0
        method(rows)
        assert (kernel.calls, kernel.values) == (1, len(rows) * len(model.support_))


@pytest.mark.parametrize(
    "kernel",
    [
        lambda A, B: rbf_kernel(A, B, 1 / B.var()),
        lambda A, B: rbf_kernel(A, B, 1 / A.var()),
        lambda A, B: rbf_kernel(A, B) + 0.1 * np.eye(len(A), len(B)),
    ],
)
def test_a_function_that_depends_on_the_batch_is_refused(kernel):
    X, y = blobs(60)
    model = SVC(kernel=kernel).fit(X, y)
    for _ in range(2):  # a refusal does not use the check up
        with pytest.raises(ValueError, match="two samples alone"):
            model.predict(X)
    with pytest.raises(ValueError, match="two samples alone"):
        SVC(kernel=kernel, cache_size=0.01).fit(X, y)


def by_variance(A, B):
    A, B = (each.toarray() if sp.issparse(each) else np.asarray(each) for each in (A, B))
    return rbf_kernel(A, B, 1 / A.var())


@pytest.mark.parametrize(
    "use",
    [
        lambda model, X, y: model.predict_proba(X),
        lambda model, X, y: model.margin_,
        lambda model, X, y: model.kernel_,
        lambda model, X, y: model.explain(X),
        lambda model, X, y: model.slack_report(X, y),
        lambda model, X, y: model.rkhs_function()(X),
        lambda model, X, y: maxmargin.certify(model, X, y),
        lambda model, X, y: maxmargin.compress(model, X),
        lambda model, X, y: pickle.loads(pickle.dumps(model)).predict(X),
        lambda model, X, y: copy.deepcopy(model).predict(X),
        lambda model, X, y: SVCCV(kernel=model.kernel, Cs=[1, 10], cv=2).fit(X, y).predict(X),
    ],
)
def test_no_use_of_a_model_escapes_the_check_of_its_function(use):
    X, y = blobs(40)
    model = SVC(kernel=FromFunction(by_variance, valid=True), probability=True).fit(X, y)
    with pytest.raises(ValueError, match="two samples alone"):
        use(model, X, y)


@pytest.mark.parametrize("form", [pd.DataFrame, sp.csr_matrix, np.ndarray.tolist])
def test_a_pickle_keeps_the_check_as_plain_data(form):
    X, y = blobs(40)
    stored = pickle.dumps(SVC(kernel=by_variance).fit(form(X), y))
    assert b"maxmargin.tiles" not in stored
    assert b"Given" not in stored
    with pytest.raises(ValueError, match="two samples alone"):
        pickle.loads(stored).predict(form(X))


def test_a_function_may_return_the_same_buffer_every_time():
    (X, y), buffer = blobs(60), np.empty(3600)

    def kernel(A, B):
        return np.matmul(A, B.T, out=buffer[: len(A) * len(B)].reshape(len(A), len(B)))

    found, expected = (SVC(kernel=each, tol=1e-9).fit(X, y) for each in (kernel, "linear"))
    assert_allclose(found.decision_function(X), expected.decision_function(X), atol=1e-6)


def test_a_path_shares_the_values():
    kernel = Counting()
    regularization_path(SVC(kernel=kernel), *blobs(300, 3), Cs=[0.1, 1, 10, 100])
    assert kernel.values == 300**2


def test_a_search_asks_for_the_matrix_once_and_so_does_its_refit():
    kernel = Counting()
    SVCCV(kernel=kernel, Cs=[0.1, 1, 10], cv=3).fit(*blobs(300))
    assert kernel.values == 2 * 300**2


def test_no_matrix_is_kept_beyond_cache_size():
    X, y = blobs(3000, spread=4)
    tracemalloc.start()
    SVC(kernel=Counting(), cache_size=5).fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 3000**2 / 2


def centered(offset, n=300):
    X = (np.random.default_rng(0).normal(size=(n, 2000)) + offset).astype(np.float32)
    return KernelCenterer().fit_transform(X @ X.T)


@pytest.mark.parametrize(
    "make",
    [
        lambda: centered(10),
        lambda: centered(10).astype(float),
        lambda: np.asfortranarray(centered(10)),
        lambda: centered(10) / np.float32(2000),
        lambda: centered(30),
    ],
    ids=["centered", "widened", "by columns", "scaled", "far from zero"],
)
def test_the_certificate_is_of_the_symmetric_part_of_a_float32_matrix(make):
    K, y = make(), np.arange(300) % 2
    assert np.abs(K - K.T).max() > 1e-5 * K.max()
    model = SVC(kernel="precomputed", tol=1e-9).fit(K, y)
    assert model.certificate_.status == "stationary"
    beta, K = oracle.signed_coefficients(model, 300), K.astype(float)
    assert oracle.kkt_violation("SVC", {}, (K + K.T) / 2, y, np.ones(300), beta) <= 1e-9


def test_a_function_may_round_in_float32():
    K, rows = centered(10), np.arange(300)
    model = SVC(kernel=lambda a, b: K[np.ix_(a, b)]).fit(rows, rows % 2)
    assert model.score(rows, rows % 2) == 1


@pytest.mark.parametrize(
    ("dtype", "scale", "change"),
    [(np.float32, 1, 2e-3), (np.float32, 1, 0.5), (float, 1, 1e-4), (int, 5000, 1)],
)
def test_real_asymmetry_is_refused(dtype, scale, change):
    X, y = blobs(300)
    K = (scale * rbf_kernel(X)).astype(dtype)
    K[7, 280] += change
    with pytest.raises(ValueError, match="not symmetric"):
        SVC(kernel="precomputed").fit(K, y)


def test_a_function_that_is_asymmetric_in_one_row_is_refused():
    X, y = blobs(300, spread=0)

    def kernel(A, B):
        return rbf_kernel(A, B) + 0.1 * (A[:, :1] == X[1, 0])

    with pytest.raises(ValueError, match="not symmetric"):
        SVC(kernel=kernel).fit(X, y)


def test_a_float32_matrix_is_not_copied():
    X, y = blobs(3000, spread=4)
    K = rbf_kernel(X.astype(np.float32))
    K[0, 1] *= np.float32(1 + 1e-6)
    tracemalloc.start()
    SVC(kernel="precomputed", cache_size=1).fit(K, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.7 * K.nbytes
