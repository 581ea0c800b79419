import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn import svm
from sklearn.base import clone
from sklearn.dummy import DummyClassifier
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

import maxmargin as mm
from maxmargin import kernels
from tests.formats.models import FORMS, data, estimators, loaded, outputs, saved

pytestmark = pytest.mark.filterwarnings("ignore:The `probability` parameter:FutureWarning")
THEIRS = [
    svm.SVC(probability=True, random_state=0),
    svm.SVC(kernel="linear", break_ties=True, class_weight="balanced"),
    svm.SVC(kernel="precomputed", decision_function_shape="ovo"),
    svm.NuSVC(kernel="poly", nu=0.9, probability=True, random_state=0),
    svm.SVR(kernel="sigmoid", gamma="auto", coef0=0.1),
    svm.NuSVR(),
    svm.OneClassSVM(nu=0.2),
    svm.LinearSVC(fit_intercept=False),
    svm.LinearSVR(loss="squared_epsilon_insensitive"),
]


def assert_agree(first, second, X, but=()):
    expected, found = outputs(first, X), outputs(second, X)
    assert expected.keys() == found.keys()
    for name in expected.keys() - set(but):
        np.testing.assert_allclose(found[name], expected[name], atol=1e-10, err_msg=name)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("theirs", THEIRS, ids=repr)
def test_an_import_predicts_what_it_did(theirs, n_classes, form):
    X, y, new = data(theirs, n_classes, form)
    theirs = clone(theirs).fit(X, y)
    ours = loaded(saved(mm.from_sklearn(theirs)))
    assert isinstance(ours, getattr(mm, type(theirs).__name__))
    assert ours.certificate_ is None
    assert_agree(theirs, ours, new)
    assert_agree(theirs, mm.to_sklearn(ours), new)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize(
    "ours",
    [*(m for m in estimators() if type(m) is not mm.SVDD), mm.SVC(kernel=kernels.Polynomial(2, 3))],
    ids=repr,
)
def test_an_export_scores_alike_and_needs_no_maxmargin(ours, n_classes, form):
    X, y, new = data(ours, n_classes, form)
    ours = clone(ours).fit(X, y)
    content = pickle.dumps(mm.to_sklearn(ours))
    assert b"maxmargin" not in content
    assert_agree(ours, pickle.loads(content), new, but=["predict_proba"])


@pytest.mark.parametrize(
    ("setting", "n_classes"), [(True, 2), ("calibrated", 2), ("calibrated", 4)]
)
def test_exported_probabilities_differ_only_by_the_coupling_tolerance(setting, n_classes):
    X, y, new = data(mm.SVC(), n_classes)
    ours = mm.SVC(probability=setting, class_weight={0: 2}, random_state=0).fit(X, y)
    theirs = mm.to_sklearn(ours)
    for other in (theirs, mm.from_sklearn(theirs)):
        np.testing.assert_allclose(other.predict_proba(new), ours.predict_proba(new), atol=0.01)


def altered(model, method, change):
    """The model as one of a subclass that changes what a method gives."""
    base = type(model)
    members = {method: lambda self, X: change(getattr(base, method)(self, X))}
    return type("Altered", (base,), members)(**model.get_params())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("theirs", THEIRS, ids=repr)
def test_a_subclass_that_predicts_otherwise_is_refused(theirs, n_classes, form):
    X, y, _ = data(theirs, n_classes, form)
    scores = "decision_function" if hasattr(theirs, "decision_function") else "predict"
    with pytest.raises(ValueError, match="Altered gives other scores"):
        mm.from_sklearn(altered(theirs, scores, lambda values: 1.05 * values).fit(X, y))
    if scores != "predict":
        with pytest.raises(ValueError, match="Altered gives other labels"):
            mm.from_sklearn(altered(theirs, "predict", lambda labels: 0 * labels + 1).fit(X, y))


@pytest.mark.parametrize("n_classes", [2, 4])
def test_probabilities_from_elsewhere_are_withheld(n_classes):
    X, y, new = data(mm.SVC(), n_classes)
    theirs = altered(THEIRS[0], "predict_proba", lambda p: p**2 / (p**2).sum(1)[:, None]).fit(X, y)
    with pytest.warns(UserWarning, match="no probabilities"):
        ours = loaded(saved(mm.from_sklearn(theirs)))
    assert not hasattr(ours, "predict_proba")
    assert not hasattr(mm.to_sklearn(ours), "predict_proba")
    np.testing.assert_array_equal(ours.predict(new), theirs.predict(new))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("theirs", "change"),
    [
        (altered(svm.SVC(), "predict", lambda labels: labels), np.asarray),
        (altered(svm.SVR(), "predict", np.float32), np.asarray),
        (svm.SVR(epsilon=100), np.asarray),
        (svm.SVC(), lambda X: X + 1e6),
        (svm.SVC(kernel="linear", max_iter=10**5), lambda X: X + 1e7),
        (svm.SVC(kernel="poly", max_iter=10**5), lambda X: X + 1e3),
        (svm.SVC(gamma=1e6), np.asarray),
        (svm.OneClassSVM(), np.zeros_like),
        (svm.LinearSVC(penalty="l1", C=1e-6), np.asarray),
        (svm.LinearSVC(max_iter=5), lambda X: sp.hstack([X, sp.csr_matrix((60, 10**5))], "csr")),
    ],
)
def test_a_faithful_import_is_not_refused_for_rounding_or_ties(theirs, change):
    X, y, _ = data(theirs)
    with warnings.catch_warnings(action="ignore"):
        theirs = clone(theirs).fit(change(X), y)
    np.testing.assert_array_equal(mm.from_sklearn(theirs).intercept_, theirs.intercept_)


def test_names_and_labels_travel_and_nothing_is_shared():
    X, y, _ = data(mm.SVC())
    frame, labels = pd.DataFrame(X, columns=list("abcd")), np.array(["x", "y", "z"])[y]
    theirs = svm.SVC().fit(frame, labels)
    expected, ours = theirs.predict(frame), mm.from_sklearn(theirs)
    theirs.support_vectors_[:] = 0
    np.testing.assert_array_equal(mm.to_sklearn(ours).predict(frame), expected)
    with pytest.raises(ValueError, match="feature names"):
        ours.predict(frame[list("dcba")])


def test_fitting_an_import_again_makes_it_ours():
    X, y, new = data(mm.SVC())
    theirs = svm.SVC(probability=True, random_state=0).fit(X, y)
    again = loaded(saved(mm.from_sklearn(theirs).fit(X, y)))
    assert again.certificate_.status == "optimal"
    assert_agree(mm.SVC(probability=True, random_state=0).fit(X, y), again, new)


def test_refusals_give_the_reason():
    X, y, _ = data(mm.SVC())
    for convert, model, error, message in [
        (mm.from_sklearn, svm.SVC(), NotFittedError, "not fitted"),
        (mm.from_sklearn, make_pipeline(DummyClassifier()).fit(X, y), TypeError, "DummyClassifier"),
        (mm.from_sklearn, svm.SVC(kernel=kernels.RBF()).fit(X, y), ValueError, "callable"),
        (mm.to_sklearn, mm.SVC(), NotFittedError, "not fitted"),
        (mm.to_sklearn, mm.SVDD().fit(X), TypeError, "no counterpart"),
        (mm.to_sklearn, mm.SVC(kernel=kernels.Matern()).fit(X, y), ValueError, "no kernel Matern"),
        (mm.to_sklearn, mm.SVR().fit(X, X), ValueError, "one target"),
    ]:
        with pytest.raises(error, match=message):
            convert(model)
