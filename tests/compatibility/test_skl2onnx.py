"""Our estimators through skl2onnx: alone, inside scikit-learn's wrappers, and under the patch."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import RFE
from sklearn.linear_model import LogisticRegression, RANSACRegressor, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import maxmargin as mm

skl2onnx, runtime = pytest.importorskip("skl2onnx"), pytest.importorskip("onnxruntime")

X = np.random.default_rng(0).normal(size=(90, 3)).astype(np.float32)
TARGET = X[:, 0] + X[:, 1] ** 2
LABELS = {2: (X[:, 0] > 0).astype(int), 3: X.argmax(axis=1)}


def run(model, rows=X, **options):
    graph = skl2onnx.to_onnx(model, rows[:1], target_opset=17, options=options or None)
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = 1
    return runtime.InferenceSession(graph.SerializeToString(), settings).run(None, {"X": rows})


@pytest.fixture(params=["plain", "patched"])
def either_way(request):
    if request.param == "patched":
        mm.patch_sklearn()
    yield
    mm.unpatch_sklearn()


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8, bool, np.float64])
@pytest.mark.parametrize(
    "model",
    [mm.SVR(), mm.LinearSVR(), mm.SVC(probability=True), mm.LinearSVC(), mm.OneClassSVM()],
    ids=repr,
)
def test_answers_keep_their_fractions_whatever_the_type_of_the_input(model, dtype):
    rows = np.abs(2 * X).round().astype(dtype)
    model = clone(model).fit(rows, LABELS[3])
    method = next(m for m in ("predict_proba", "decision_function", "predict") if hasattr(model, m))
    assert_allclose(run(model, rows)[-1].squeeze(), getattr(model, method)(rows), atol=1e-5)


def test_many_classes_with_narrow_features():
    rows = np.hstack([X, np.random.default_rng(1).random((90, 20)) < 0.3])
    model = mm.SVC().fit(rows, np.arange(90) % 35)
    labels, scores = run(model, rows)
    assert_array_equal(labels, model.predict(rows))
    assert_allclose(scores, model.decision_function(rows), atol=1e-10)


def scaled(model):
    return make_pipeline(StandardScaler(), model)


def search(model):
    return GridSearchCV(model, {"tol": [1e-3, 1e-4]}, cv=2)


CLASSIFIERS = {
    "search": search,
    "search in a pipeline": lambda model: scaled(search(model)),
    "search of a pipeline": lambda model: GridSearchCV(scaled(model), {}, cv=2),
    "columns": lambda model: make_pipeline(
        make_column_transformer((StandardScaler(), [0, 1]), remainder="passthrough"), model
    ),
    "after a selection": lambda model: make_pipeline(
        RFE(mm.LinearSVC(), n_features_to_select=2), model
    ),
    "sigmoid": lambda model: CalibratedClassifierCV(model, cv=2),
    "calibrated pipeline": lambda model: CalibratedClassifierCV(scaled(model), cv=2),
    "one against rest": OneVsRestClassifier,
    "pipelines against rest": lambda model: OneVsRestClassifier(scaled(model)),
    "one against one": OneVsOneClassifier,
    "bagging": lambda model: ensemble.BaggingClassifier(model, 3, max_features=2, random_state=0),
    "boosting": lambda model: ensemble.AdaBoostClassifier(model, n_estimators=2, random_state=0),
    "voting": lambda model: ensemble.VotingClassifier(
        [("a", model), ("b", LogisticRegression()), ("c", scaled(model))],
        voting="soft" if hasattr(model, "predict_proba") else "hard",
        flatten_transform=False,
    ),
    "stacking": lambda model: ensemble.StackingClassifier(
        [("a", model), ("b", scaled(model))], cv=2
    ),
    "on top of a stack": lambda model: ensemble.StackingClassifier(
        [("a", LogisticRegression())], model, cv=2
    ),
}


INNER = {
    "scores": mm.SVC(C=100),
    "probabilities": mm.SVC(C=100, probability=True, random_state=0),
    "linear": mm.LinearSVC(),
}
#: With other members than these, skl2onnx's graph of the wrapper is wrong for any estimator:
#: it miscounts a bag's votes, and takes the likeliest class for a member's prediction.
ONLY = {"bagging": ["probabilities"], "boosting": ["linear"], "pipelines against rest": ["scores"]}


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    ("wrapper", "inner"), [(each, inner) for each in CLASSIFIERS for inner in ONLY.get(each, INNER)]
)
def test_a_classifier_in_a_wrapper(wrapper, inner, n_classes):
    model = CLASSIFIERS[wrapper](clone(INNER[inner])).fit(X, LABELS[n_classes])
    labels, scores = run(model, zipmap=False)
    if hasattr(model, "predict_proba"):
        assert_allclose(scores, model.predict_proba(X), atol=1e-4)
    if wrapper == "one against rest":  # it predicts by scores, which skl2onnx has to be told
        labels, scores = run(model, zipmap=False, raw_scores=True)
        assert_allclose(
            scores[:, 1] if n_classes == 2 else scores, model.decision_function(X), atol=1e-4
        )
    assert_array_equal(labels.ravel(), model.predict(X))


REGRESSORS = {
    "search": search,
    "bagging": lambda model: ensemble.BaggingRegressor(model, 3, random_state=0),
    "boosting": lambda model: ensemble.AdaBoostRegressor(model, n_estimators=3, random_state=0),
    "voting": lambda model: ensemble.VotingRegressor([("a", model), ("b", Ridge())]),
    "stacking": lambda model: ensemble.StackingRegressor([("a", scaled(model))], model, cv=2),
    "consensus": lambda model: RANSACRegressor(model, min_samples=30, max_trials=3, random_state=0),
    "targets": MultiOutputRegressor,
}


@pytest.mark.parametrize(
    "inner", [mm.NuSVR(), mm.LinearSVR(), mm.ApproximateSVR(n_centers=9)], ids=repr
)
@pytest.mark.parametrize("wrapper", REGRESSORS)
def test_a_regressor_in_a_wrapper(wrapper, inner):
    y = np.c_[TARGET, -TARGET] if wrapper == "targets" else TARGET
    model = REGRESSORS[wrapper](clone(inner)).fit(X, y)
    assert_allclose(run(model)[0].squeeze(), model.predict(X), atol=1e-4)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("inner", [mm.SVC(probability=True), mm.LinearSVC()], ids=repr)
def test_several_labels(inner):
    model = MultiOutputClassifier(inner).fit(X, np.c_[LABELS[2], LABELS[3]])
    assert_array_equal(run(model, zipmap=False)[0], model.predict(X))


#: Converts models of `sklearn.svm`, after the steps that its arguments name.
PROGRAM = """
import pickle, sys
import numpy as np
for step in sys.argv[1:]:
    exec(step)
import onnxruntime, skl2onnx
from sklearn import svm
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
X, found = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32), []
kinds = svm.SVC, svm.NuSVC, svm.LinearSVC, svm.SVR, svm.NuSVR, svm.LinearSVR, svm.OneClassSVM
for kind in kinds:
    for y in ((X[:, 0] > 0) * 1, X.argmax(axis=1)):
        model = kind(tol=1e-6, max_iter=10**6)
        search = GridSearchCV(model, {}, cv=2, scoring=lambda *_: 0)
        # skl2onnx takes no pipeline of scikit-learn's LinearSVC, and no search of a detector.
        pipelines = [] if kind is svm.LinearSVC else [make_pipeline(model)]
        for each in [model, *pipelines] + [search] * (kind is not svm.OneClassSVM):
            graph = skl2onnx.to_onnx(each.fit(X, y), X[:1], target_opset=17)
            session = onnxruntime.InferenceSession(graph.SerializeToString())
            names = [output.name for output in session.get_outputs()]
            found.append((repr(each), names, session.run(None, {"X": X})))
pickle.dump(found, sys.stdout.buffer)
"""


def converted_after(*steps):
    done = subprocess.run([sys.executable, "-c", PROGRAM, *steps], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def test_under_the_patch_the_outputs_are_scikit_learns_whichever_is_imported_first():
    patch, theirs = "import maxmargin; maxmargin.patch_sklearn()", converted_after()
    for steps in ([patch], ["import skl2onnx", patch]):
        for (title, *expected), (_, *found) in zip(theirs, converted_after(*steps), strict=True):
            assert found[0] == expected[0], title
            ours, own = found[1][-1], expected[1][-1]
            assert type(ours) is type(own), title
            if isinstance(own, list):  # a ZipMap
                assert ours[0].keys() == own[0].keys()
                ours, own = ([list(row.values()) for row in each] for each in (ours, own))
            assert np.shape(ours) == np.shape(own), title
            assert_allclose(ours, own, atol=2e-3, err_msg=title)


def test_our_estimators_do_not_import_it():
    program = "import sys, maxmargin; maxmargin.SVC(); assert 'skl2onnx' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
