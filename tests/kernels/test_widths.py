"""A width of "scale" comes from the training rows, in the kernel's own distance."""

import io
import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn import svm
from sklearn.base import clone
from sklearn.metrics.pairwise import laplacian_kernel
from sklearn.model_selection import cross_val_score

import maxmargin as mm
from maxmargin import _arrays
from maxmargin import kernels as k
from maxmargin.kernels.widths import weighted_variance
from tests.problems import KERNEL_ESTIMATORS, scores

_random = np.random.default_rng(0)
X = _random.gamma(2, [1, 5, 20, 3], size=(90, 4)) * (_random.random((90, 4)) < [1, 0.4, 0.7, 1])
Y = (X[:, 2] + 10 * X[:, 0] + 10 * _random.normal(size=90) > 45).astype(int)
WEIGHT = np.arange(90) % 4


def mean_distance(X, term):
    return term(X, X.mean(axis=0)).sum(axis=1).mean()


def l1_gamma(X):
    return 1 / mean_distance(X, lambda x, mean: abs(x - mean))


def length(X):
    return np.sqrt(X.var(axis=0).sum() / 2)


def gamma(X):
    return 1 / (X.shape[1] * X.var())


def on_circle(X, period):
    return np.c_[np.sin(2 * np.pi * X / period), np.cos(2 * np.pi * X / period)]


#: A kernel with widths from the data, and the same with those widths by their formulas.
KERNELS = {
    "rbf": (k.RBF("scale"), lambda X: k.RBF(gamma(X))),
    "laplacian": (k.Laplacian("scale"), lambda X: k.Laplacian(l1_gamma(X))),
    "chi squared": (
        k.ChiSquared("scale"),
        lambda X: k.ChiSquared(1 / mean_distance(X, lambda x, mean: (x - mean) ** 2 / (x + mean))),
    ),
    "matern": (k.Matern("scale", 2.5), lambda X: k.Matern(length(X), 2.5)),
    "rational": (k.RationalQuadratic("scale"), lambda X: k.RationalQuadratic(length(X))),
    "periodic": (k.Periodic("scale", 7), lambda X: k.Periodic(length(on_circle(X, 7)), 7)),
    "polynomial": (k.Polynomial(2, "scale"), lambda X: k.Polynomial(2, gamma(X))),
    "composite": (
        k.Normalized(k.OnColumns(k.Laplacian("scale"), [1, 2]) + 1) * k.RBF(1e-4)
        + 2 * k.OnColumns(k.Exp(k.OnColumns(k.RBF("scale"), [-1])), [0, 3]) ** 2,
        lambda X: (
            k.Normalized(k.OnColumns(k.Laplacian(l1_gamma(X[:, 1:3])), [1, 2]) + 1) * k.RBF(1e-4)
            + 2 * k.Exp(k.OnColumns(k.RBF(gamma(X[:, 3:])), [3])) ** 2
        ),
    ),
}
every_kernel = pytest.mark.parametrize(("kernel", "by_formula"), KERNELS.values(), ids=KERNELS)


@every_kernel
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("cells", [1 << 20, 40])
def test_the_width_is_that_of_the_repeated_rows(kernel, by_formula, form, cells, monkeypatch):
    monkeypatch.setattr(_arrays, "CELLS_AT_ONCE", cells)
    wild, before = np.where(WEIGHT[:, None] > 0, X, 1e200), clone(kernel)
    model = mm.SVC(kernel=kernel).fit(form(wild), Y, WEIGHT)
    assert_allclose(model.kernel_(X), by_formula(X.repeat(WEIGHT, axis=0))(X), rtol=1e-10)
    assert model.kernel == before


@every_kernel
@pytest.mark.parametrize("name", [*KERNEL_ESTIMATORS, "ApproximateSVC", "ApproximateSVR"])
def test_every_estimator_keeps_the_width_of_its_fit(kernel, by_formula, name):
    model, fixed = (getattr(mm, name)(kernel=each, tol=1e-8) for each in (kernel, by_formula(X)))
    expected = scores(fixed.fit(X, Y), 2 * X[:9])
    mm.save(model.fit(X, Y), file := io.BytesIO())
    for each in (model, mm.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(model))):
        assert_allclose(scores(each, 2 * X[:9]), expected, atol=1e-4)
        assert each.kernel == kernel
    assert mm.certify(model, X, Y, tol=1e-5).status in ("optimal", "approximate")


@pytest.mark.parametrize("name", ["laplacian", "chi squared", "matern", "rational", "composite"])
def test_the_units_do_not_matter(name):
    kernel = KERNELS[name][0]
    kernel = kernel.k2 if name == "composite" else kernel
    plain, tiny = (mm.SVC(kernel=kernel).fit(unit * X, Y).kernel_(unit * X) for unit in (1, 1e-30))
    assert_allclose(tiny, plain, rtol=1e-9)


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("name", ["laplacian", "matern"])
def test_a_huge_constant_column_changes_no_width(name, form):
    wider = form(np.c_[X, np.full(90, 1e17 / 3)])
    with_it, plain = (mm.SVR(kernel=KERNELS[name][0]).fit(Z, Y, WEIGHT) for Z in (wider, X))
    assert with_it.kernel_.get_params() == pytest.approx(plain.kernel_.get_params())


@every_kernel
@pytest.mark.parametrize("rows", [np.full((9, 4), 0.1), sp.csr_array((9, 4))])
def test_equal_rows_get_a_width_of_one(kernel, by_formula, rows):
    found = mm.Nystroem(kernel).fit(rows).kernel_.get_params()
    assert {found[name] for name, value in kernel.get_params().items() if value == "scale"} == {1}


def test_sparse_rows_too_wide_to_list_their_columns():
    narrow = sp.csr_array(X)
    wide = sp.csr_array((narrow.data, narrow.indices.astype(int) << 38, narrow.indptr), (90, 2**40))
    assert mm.SVC(kernel="laplacian").fit(wide, Y).kernel_.gamma == pytest.approx(l1_gamma(X))


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("rbf", k.RBF("scale")),
        ("poly", k.Polynomial(3, "scale", 0)),
        ("sigmoid", k.Sigmoid("scale")),
    ],
)
def test_scikit_learns_kernels_get_its_gamma_and_export_with_it(name, kernel):
    model, theirs = mm.SVC(kernel=kernel).fit(X, Y), svm.SVC(kernel=name).fit(X, Y)
    assert model.kernel_.gamma == pytest.approx(theirs._gamma, rel=1e-14)
    assert_allclose(mm.to_sklearn(model).decision_function(X), model.decision_function(X))


def test_beside_a_function_of_a_frame():
    frame = pd.DataFrame({"kind": np.where(Y, "a", "b"), "count": X[:, 2].astype(int)})
    same = k.FromFunction(
        lambda A, B: np.equal.outer(*(each["kind"].to_numpy() for each in (A, B)))
    )
    model = mm.SVC(kernel=same + k.OnColumns(k.Laplacian("scale"), [1])).fit(frame, Y)
    assert model.kernel_.k2.kernel.gamma == pytest.approx(l1_gamma(X[:, 2:3].astype(int)))


@pytest.mark.parametrize("features", [mm.Nystroem, mm.RandomFourierFeatures])
def test_feature_maps_and_the_check_of_validity(features):
    kernel, by_formula = KERNELS["laplacian"]
    found, expected = (features(each, random_state=0).fit(X) for each in (kernel, by_formula(X)))
    assert_allclose(found.transform(X[:5]), expected.transform(X[:5]), atol=1e-8)
    assert_allclose(*(k.check_kernel(each, X).eigenvalues for each in (kernel, by_formula(X))))


@pytest.mark.parametrize(
    "use",
    [
        lambda kernel: kernel(X),
        lambda kernel: kernel.sample_frequencies(3, 4),
        lambda kernel: kernel.spectral_density(X),
        lambda kernel: mm.RKHSFunction(kernel, X[:1], [1.0])(X),
    ],
)
def test_before_a_fit_it_has_no_values(use):
    with pytest.raises(ValueError, match="kernel_ of a fitted estimator"):
        use(2 * k.Laplacian("scale"))


@pytest.mark.parametrize(
    ("kernel", "rows", "message"),
    [
        (k.Laplacian("auto"), X, "or 'scale'"),
        (k.Matern("wide"), X, "or 'scale'"),
        (k.ChiSquared("scale"), -X, "Negative"),
        (k.Matern("scale"), 1e200 * X, "outside the range"),
        (k.Periodic("scale", 0), X, "periodicity"),
    ],
)
def test_what_has_no_width_is_refused(kernel, rows, message):
    with pytest.raises(ValueError, match=message):
        mm.SVC(kernel=kernel).fit(rows, Y)


@pytest.mark.parametrize(("setting", "value"), [("scale", l1_gamma(X)), ("auto", 0.25), (0.1, 0.1)])
def test_laplacian_by_name(setting, value):
    K = laplacian_kernel(X, gamma=value)
    expected = svm.SVC(kernel="precomputed", tol=1e-8).fit(K, Y).decision_function(K)
    model = mm.SVC(kernel="laplacian", gamma=setting, tol=1e-8)
    for each in (model.fit(X, Y), mm.regularization_path(model, X, Y, [0.1, 1]).models[1]):
        assert_allclose(each.decision_function(X), expected, atol=1e-5)
    with pytest.raises(ValueError, match="no kernel Laplacian"):
        mm.to_sklearn(model)
    with pytest.raises(ValueError, match="no kernel Laplacian"):
        mm.to_libsvm(model, io.BytesIO())


@pytest.mark.parametrize("kernel", ["laplacian", KERNELS["matern"][0], KERNELS["composite"][0]])
def test_each_fold_of_a_search_has_its_own_width(kernel):
    gammas = ["scale"] if kernel == "laplacian" else None
    search = mm.SVRCV(kernel=kernel, Cs=[3], gammas=gammas, epsilons=[0.1], cv=3, tol=1e-8)
    cold = cross_val_score(mm.SVR(kernel=kernel, C=3, tol=1e-8), X, Y, cv=3)
    assert search.fit(X, Y).best_score_ == pytest.approx(cold.mean(), abs=1e-6)


def test_a_search_centers_the_laplacians_grid_on_the_data():
    plain, large = (mm.SVCCV(kernel="laplacian", Cs=[1], cv=2).fit(unit * X, Y) for unit in (1, 64))
    assert np.isclose(plain.cv_results_["param_gamma"], l1_gamma(X)).any()
    assert_allclose(64 * large.cv_results_["param_gamma"], plain.cv_results_["param_gamma"])


@pytest.mark.parametrize("make", [mm.SVC, mm.ApproximateSVC])
def test_a_checkpoint_resumes_and_a_warm_start_takes_a_new_width(make, tmp_path):
    model = make(kernel=k.Laplacian("scale"), checkpoint=tmp_path / "fit", warm_start=True)
    first = model.fit(X, Y).decision_function(X)
    assert_allclose(clone(model).fit(X, Y).decision_function(X), first, atol=1e-2)
    model.set_params(checkpoint=None).fit(10 * X, Y)
    assert model.kernel_.gamma == pytest.approx(l1_gamma(10 * X))


@pytest.mark.parametrize("kernel", ["laplacian", KERNELS["composite"][0]])
def test_onnx_has_the_widths_of_the_fit(kernel):
    pytest.importorskip("onnxruntime")
    from tests.formats.test_onnx_model import assert_runtime_agrees

    assert_runtime_agrees(mm.SVC(kernel=kernel).fit(X, Y), 2 * X)


@pytest.mark.parametrize("make", [mm.SVC, mm.ApproximateSVC])
@pytest.mark.parametrize("kernel", ["laplacian", KERNELS["matern"][0]])
def test_a_device_gets_the_same_widths(make, kernel):
    pytest.importorskip("torch")
    fits = (make(kernel=kernel, tol=1e-6, device=each).fit(X, Y) for each in ("cpu", "torch-cpu"))
    assert_allclose(*(each.decision_function(X) for each in fits), atol=1e-3)


@pytest.mark.parametrize("offset", [0, 1e8])
@pytest.mark.parametrize("shape", [(1, 5), (30, 1), (20, 13)])
def test_the_weighted_variance_is_that_of_exact_arithmetic(shape, offset):
    random = np.random.default_rng(0)
    X, weight = random.normal(size=shape) + offset, 10 ** random.uniform(-3, 3, shape[0])
    exact = np.vectorize(Fraction, otypes=[object])
    fractions = exact(weight)[:, None] / exact(weight).sum() / shape[1]
    variance = (fractions * (exact(X) - (fractions * exact(X)).sum()) ** 2).sum()
    assert weighted_variance(X, weight, 2) == pytest.approx(float(variance), rel=1e-14, abs=0)
    assert weighted_variance(np.full(shape, offset + 0.1), weight, 2) == 0
