import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import maxmargin
from maxmargin import SVC, SVR, ApproximateSVC, ApproximateSVR, certify, compress, kernels
from maxmargin.kernels.base import lowered
from maxmargin.solvers.reduced_set.gradients import KernelMatrix, has_gradients
from tests.problems import KERNEL_ESTIMATORS, blobs, scores, task

SMOOTH = [
    kernels.RBF(0.3),
    kernels.Polynomial(3, 0.3, 1.0),
    kernels.Matern(2.0, nu=2.5),
    kernels.RationalQuadratic(),
    2 * kernels.RBF(0.3) * kernels.Polynomial(2, 0.3, 1.0) + kernels.Linear() + 1,
]


AUTOMATIC = (
    0.4 * kernels.OnColumns(kernels.Laplacian([0.5, 2.0]), [2, 0])
    + 0.6 * kernels.OnColumns(kernels.RBF([0.1, 0.4, 0.2]), [0, -1, 0])
    + 0.1 * kernels.OnColumns(kernels.Linear(), [1])
)
OTHERS = [
    kernels.Laplacian(0.3),
    AUTOMATIC,
    kernels.Tanimoto(),
    kernels.Exp(0.1 * kernels.Linear()),
]


@pytest.mark.parametrize("kernel", [*SMOOTH, *OTHERS], ids=repr)
def test_the_gradient_by_the_centers_is_that_of_differences(kernel):
    random = np.random.default_rng(0)
    X, centers, way, amounts = (random.normal(size=s) for s in [(9, 3), (4, 3), (4, 3), (9, 4)])
    X[0] = centers[0]
    assert has_gradients(lowered(kernel))
    rise = (amounts * (kernel(X, centers + 1e-5 * way) - kernel(X, centers - 1e-5 * way))).sum()
    matrix = KernelMatrix(lowered(kernel), centers, X)
    assert_allclose(matrix.scores(way), way.T @ kernel(centers, X), atol=1e-10)
    found = (matrix.gradient(amounts.T) * way).sum()
    assert found == pytest.approx(rise / 2e-5, rel=1e-6)


@pytest.mark.parametrize("name", KERNEL_ESTIMATORS)
def test_the_default_agreement_holds_on_new_rows(name):
    X, y = task(name, 6000, features=2)
    model = getattr(maxmargin, name)().fit(X[:1000], y[:1000])
    small = compress(model, X[:3000])
    found, expected = small.predict(X[3000:]), model.predict(X[3000:])
    agreement = r2_score(expected, found) if "SVR" in name else np.mean(found == expected)
    assert small.compression_.agreement >= 0.99
    assert agreement == pytest.approx(small.compression_.agreement, abs=0.012)
    assert small.compression_.n_centers == len(small.support_vectors_) < len(model.support_) / 5
    kind = {"SVC": ApproximateSVC, "SVR": ApproximateSVR}.get(name[-3:], type(model))
    assert (type(small), small.certificate_.status) == (kind, "approximate")


@pytest.mark.parametrize("kernel", [*SMOOTH[:3], kernels.Laplacian(0.3)], ids=repr)
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_no_score_moves_by_more_than_the_distance_allows(kernel, form):
    X, y = task("SVR", 300)
    model = SVR(kernel=kernel).fit(form(X), y)
    small, anywhere = (
        compress(model, form(X), 8),
        3 * np.random.default_rng(1).normal(size=(500, 4)),
    )
    found = small.compression_
    assert_allclose(found.distance, (model.rkhs_function() - small.rkhs_function()).norm(), 1e-4)
    moves = small.predict(anywhere) - model.predict(anywhere) - found.intercept_change
    assert (np.abs(moves) <= found.distance * np.sqrt(kernel(anywhere).diagonal())).all()


@pytest.mark.parametrize("moving", [kernels.RBF(0.25), kernels.Laplacian(0.1)], ids=repr)
def test_moved_centers_beat_as_many_that_stay(moving):
    X, y = task("SVR", 800)
    staying = kernels.FromFunction(moving.__call__, valid=True)
    errors = [
        compress(SVR(kernel=k).fit(X, y), X, 12).compression_.error for k in (moving, staying)
    ]
    assert errors[0] < errors[1] / 2


def test_a_rare_class_is_not_given_up_for_the_agreement():
    random = np.random.default_rng(0)
    X, y = random.uniform(-3, 3, (30_000, 2)), np.zeros(30_000, int)
    for spot in random.uniform(-3, 3, (12, 2)):
        y[np.linalg.norm(X - spot, axis=1) < 0.085] = 1
    model = SVC(gamma=20, C=100).fit(X, y)
    rare = X[model.predict(X) == 1]
    assert len(rare) < 0.01 * len(X)
    assert compress(model, X).predict(rare).mean() > 0.8


def test_classes_probabilities_and_names_carry_over():
    pandas = pytest.importorskip("pandas")
    X, y = blobs(900, 3, spread=2)
    X, y = pandas.DataFrame(X, columns=list("abcd")), np.array(["x", "y", "z"])[y]
    model = SVC(probability=True, random_state=0).fit(X, y)
    small = compress(model, X, 40)
    assert np.abs(small.predict_proba(X) - model.predict_proba(X)).mean() < 0.01
    assert_array_equal(small.feature_names_in_, list("abcd"))
    bounds = certify(small, X, y)
    assert bounds.dual_objective <= model.certificate_.primal_objective <= bounds.primal_objective
    assert not hasattr(small.fit(X, y), "compression_")


def test_a_pipeline_that_ends_in_scikit_learns_svm():
    X, y = blobs(600)
    pipeline = make_pipeline(StandardScaler(), svm.SVC()).fit(100 * X, y)
    small = compress(pipeline, 100 * X, 30)
    assert isinstance(pipeline[-1], svm.SVC)
    assert np.mean(small.predict(100 * X) == pipeline.predict(100 * X)) > 0.98


def test_as_many_centers_as_support_vectors_give_the_same_function():
    X, y = blobs(100, 3)
    model = SVC().fit(X, y)
    assert_allclose(scores(compress(model, X, 1000), X), scores(model, X), atol=1e-12)


def test_an_agreement_out_of_reach_keeps_the_model_and_says_so():
    X, y = task("SVR", 40)
    with pytest.warns(UserWarning, match="support vectors are kept"):
        assert compress(SVR().fit(X, y), X, agreement=1.0).compression_.error < 1e-12


def test_a_detector_keeps_its_score_far_from_the_data():
    X, _ = blobs(500)
    model = maxmargin.OneClassSVM(nu=0.1).fit(X)
    small = compress(model, X, 5)
    assert scores(small, X + 1e3) == pytest.approx(scores(model, X + 1e3))
    with pytest.raises(ValueError, match="compressed from"):
        certify(small, X)


def test_what_it_cannot_do_is_refused():
    X, y = blobs()
    for model, rows, message in [
        (SVC(kernel="precomputed").fit(X @ X.T, y), X @ X.T, "precomputed"),
        (SVC(kernel=kernels.Spectrum(1)).fit(["ab", "bc"], [0, 1]), ["ab"] * 20, "strings"),
        (SVC(kernel="linear").fit(X, y), X, "one dot product"),
        (maxmargin.LinearSVC().fit(X, y), X, "one dot product"),
        (SVC(kernel="sigmoid", gamma=1.0).fit(X, y), X, "not positive semidefinite"),
        (SVC().fit(X, y), X[:5], "at least 10 rows"),
        (SVC().fit(X, y), X[:, :2], "2 features"),
        (SVC(), X, "not fitted"),
        (StandardScaler(), X, "fitted kernel SVM"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            compress(model, rows)
    for options in ({"n_centers": 0}, {"agreement": 99}):
        with pytest.raises(ValueError, match=next(iter(options))):
            compress(SVC().fit(X, y), X, **options)
