"""The fitted attributes and methods mean what scikit-learn's do."""

import inspect
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.utils.estimator_checks import parametrize_with_checks

import maxmargin
from tests.oracle import dense
from tests.problems import blobs, scores, task

TIGHT = {"tol": 1e-10}


# Some checks give random labels, which leave ν no margin, or data beyond so tight a tolerance.
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks(
    [
        maxmargin.SVC(**TIGHT),
        maxmargin.SVC(kernel="precomputed", **TIGHT),
        maxmargin.NuSVC(nu=0.2, **TIGHT),
        maxmargin.SVR(**TIGHT),
        maxmargin.NuSVR(**TIGHT),
        maxmargin.OneClassSVM(**TIGHT),
        maxmargin.SVDD(**TIGHT),
    ],
    expected_failed_checks=lambda estimator: (
        {"check_class_weight_classifiers": "no ν is feasible for classes weighted 10⁷ to 1"}
        if isinstance(estimator, maxmargin.NuSVC)
        else {}
    ),
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", svm.__all__)
def test_takes_every_argument_with_its_default(name):
    ours, theirs = (inspect.signature(getattr(home, name)).parameters for home in (maxmargin, svm))
    for argument, parameter in theirs.items():
        assert ours[argument].kind == parameter.kind
        assert parameter.default in (ours[argument].default, "deprecated")


@pytest.mark.parametrize("layout", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf"])
@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("SVC", 2),
        ("SVC", 4),
        ("NuSVC", 2),
        ("NuSVC", 3),
        ("SVR", 0),
        ("NuSVR", 0),
        ("OneClassSVM", 0),
    ],
)
def test_same_attributes_and_scores(name, classes, kernel, layout):
    X, y = blobs(90, classes, spread=1.6) if classes else task(name, 90)
    X = layout(X + (name == "OneClassSVM"))
    params = {"kernel": kernel, "tol": 1e-8} | (
        {"decision_function_shape": "ovo"} if classes else {}
    )
    ours, theirs = (getattr(home, name)(**params).fit(X, y) for home in (maxmargin, svm))
    for attribute in ("support_", "n_support_", "shape_fit_", "fit_status_", "n_features_in_"):
        assert_array_equal(getattr(ours, attribute), getattr(theirs, attribute), strict=True)
    assert np.shape(ours.n_iter_) == np.shape(theirs.n_iter_)
    for attribute in ("dual_coef_", "intercept_", "support_vectors_", "coef_", "offset_"):
        assert hasattr(ours, attribute) == hasattr(theirs, attribute)
        if hasattr(theirs, attribute):
            mine, expected = getattr(ours, attribute), getattr(theirs, attribute)
            assert sp.issparse(mine) == sp.issparse(expected)
            # Their kernel values are rounded to float32.
            assert_allclose(
                dense(mine), dense(expected), atol=1e-3 * abs(dense(expected)).max(), strict=True
            )
    assert_allclose(scores(ours, X), scores(theirs, X), atol=1e-3, strict=True)


@pytest.mark.parametrize("break_ties", [False, True])
def test_same_votes(break_ties):
    X, y = blobs(150, classes=6, spread=0.7)
    probe = 2 * np.random.default_rng(0).normal(size=(400, 4))
    ours, theirs = (
        home.SVC(tol=1e-8, break_ties=break_ties).fit(X, y) for home in (maxmargin, svm)
    )
    assert_array_equal(ours.predict(probe), theirs.predict(probe))
    assert_allclose(ours.decision_function(probe), theirs.decision_function(probe), atol=1e-5)


def test_pickle_after_predicting():
    X, y = blobs(classes=3)
    model = maxmargin.SVC().fit(X, y)
    expected = scores(model, X)
    copy = pickle.loads(pickle.dumps(model))
    assert_array_equal(scores(copy, X), expected)
    assert copy.certificate_ == model.certificate_
