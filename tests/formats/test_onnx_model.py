"""ONNX Runtime is the oracle."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest
import scipy.sparse as sp
from sklearn.base import clone

import maxmargin as mm
from maxmargin import kernels
from maxmargin.estimators.exchange.bundling import bundle_of
from maxmargin.formats.libsvm import libsvm_record
from maxmargin.formats.libsvm_text import write_libsvm_model
from tests.formats import models
from tests.formats.models import FORMS, NUMERIC_KERNELS, data, estimators, outputs

NAMES = {"predict": "prediction", "decision_function": "scores", "predict_proba": "probabilities"}


def run(model, inputs):
    file = io.BytesIO()
    onnx.checker.check_model(mm.to_onnx(model, file), full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_runtime_agrees(model, X):
    found = run(model, {"X": X.toarray() if sp.issparse(X) else X})
    expected = {NAMES[name]: value for name, value in outputs(model, X).items() if name in NAMES}
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name].shape == value.shape
        if value.dtype.kind == "f":
            np.testing.assert_allclose(found[name], value, rtol=1e-10, atol=1e-10, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], value)


@pytest.mark.parametrize(("n_classes", "form"), list(zip([2, 5], FORMS, strict=True)))
@pytest.mark.parametrize("model", [*estimators(), mm.SVCCV(Cs=[1, 2], gammas=[1], cv=2)], ids=repr)
def test_every_estimator(model, n_classes, form):
    X, y, new = data(model, n_classes, form)
    assert_runtime_agrees(clone(model).fit(X, y), new)


@pytest.mark.parametrize("kind", [mm.SVR, mm.SVDD])
@pytest.mark.parametrize("kernel", NUMERIC_KERNELS, ids=repr)
def test_every_kernel(kernel, kind):
    X, y, new = data(kind())
    assert_runtime_agrees(kind(kernel=kernel).fit(X, y), np.vstack([new, np.zeros(4)]))


def many_classes(k, width=4):
    """Classes of 1 to 9 rows, and one of 40."""
    rng = np.random.default_rng(0)
    y = np.arange(k).repeat([40, *rng.integers(1, 10, k - 1)])
    return rng.normal(size=(k, width))[y] + rng.normal(size=(len(y), width)), y


@pytest.mark.parametrize(
    ("model", "k"),
    [
        (mm.SVC(probability=True, random_state=0), 11),
        (mm.SVC(probability=True, random_state=0), 33),
        (mm.SVC(kernel="laplacian", break_ties=True), 33),
        (mm.SVC(kernel="precomputed", decision_function_shape="ovo"), 11),
        (mm.ApproximateSVC(n_centers=5, random_state=0), 11),
    ],
    ids=repr,
)
def test_many_classes_of_unequal_sizes(model, k):
    X, y = many_classes(k)
    X = X @ X.T if model.kernel == "precomputed" else X
    model = clone(model).fit(X, y)
    assert_runtime_agrees(model, X[::4] + 0.1)
    assert run(model, {"X": X[:0]})["prediction"].shape == (0,)


def test_a_class_without_support_vectors():
    X, y = many_classes(12)
    theirs = mm.to_sklearn(mm.SVC(decision_function_shape="ovo").fit(X, y))
    kept = y[theirs.support_] != 5
    theirs._n_support[5] = 0
    theirs.support_, theirs.support_vectors_ = theirs.support_[kept], theirs.support_vectors_[kept]
    theirs.dual_coef_ = theirs._dual_coef_ = np.ascontiguousarray(theirs.dual_coef_[:, kept])
    found = run(mm.from_sklearn(theirs), {"X": X})["scores"]
    np.testing.assert_allclose(found, theirs.decision_function(X), atol=1e-12)


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_a_graph_grows_with_the_model_and_not_with_the_pairs(kernel):
    X, y = many_classes(50, width=100)
    model = mm.SVC(kernel=kernel).fit(X, y)
    own = model.support_vectors_.nbytes + model.dual_coef_.nbytes + model.intercept_.nbytes
    assert mm.to_onnx(model).ByteSize() < 1.5 * own
    assert_runtime_agrees(model, X[::9] + 0.1)


def test_many_linear_classes_far_from_the_origin_keep_their_digits():
    X, y = many_classes(50, width=100)
    model = mm.SVC(kernel="linear", decision_function_shape="ovo").fit(X + 1e5, y)
    found = run(model, {"X": X[::9] + 1e5})["scores"]
    np.testing.assert_allclose(found, model.decision_function(X[::9] + 1e5), rtol=0, atol=1e-9)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", kernels.Tanimoto()], ids=str)
def test_each_feature_of_the_support_vectors_is_as_narrow_as_it_can_be(kernel):
    rng = np.random.default_rng(0)
    real = rng.random((200, 3))
    late = np.append(np.zeros(199), 0.1)
    others = [real[:, 0], real[:, 1].astype("f4"), (300 * real[:, 2]).round(), late]
    X = np.column_stack([*others, rng.random((200, 96)) < 0.2])[:, rng.permutation(100)]
    model = mm.SVR(kernel=kernel, gamma=0.01, epsilon=0).fit(X, rng.normal(size=200))
    assert mm.to_onnx(model).ByteSize() < 2 * X.size
    assert_runtime_agrees(model, X[-20:])


@pytest.mark.parametrize("spread", [0, 1e6])
def test_features_far_from_the_origin_keep_their_digits(spread):
    X, y, _ = data(mm.SVR())
    X = X + 1e7 + spread * (np.arange(60)[:, None] % 2)
    assert_runtime_agrees(mm.SVR(gamma=1.0).fit(X, np.c_[y, -y]), X + 0.1)


@pytest.mark.parametrize("labels", [["nö", "yes"], [False, True], [1.0, 4.0], np.int8([3, 5])])
def test_labels_keep_their_type(labels):
    X, y, new = data(mm.SVC(), 2)
    assert_runtime_agrees(mm.SVC().fit(X, np.array(labels)[y]), new)


@pytest.mark.parametrize("order", [[1, 0], [3, 1, 0, 2]])
def test_an_import_keeps_its_votes(order):
    X, y, new = data(mm.SVC(), len(order))
    model, file = mm.SVC(gamma=3, probability=len(order) == 2).fit(X, y), io.BytesIO()
    write_libsvm_model(libsvm_record(bundle_of(model), label_order=order), file)
    assert_runtime_agrees(mm.from_libsvm(io.BytesIO(file.getvalue())), new)


@pytest.mark.parametrize(("estimator", "target"), [(mm.SVC(), "kind"), (mm.SVR(), "price")])
@pytest.mark.filterwarnings("ignore:Filled missing values", "ignore:Unseen")
def test_a_table_model_takes_its_raw_columns(estimator, target):
    columns = models.table_columns()
    inputs = {name: columns[name] for name in ("scores", "color")}
    text = models.as_csv(inputs | {target: columns[target]})
    model = models.loaded(models.fitted_on_table(estimator, text, target=target)[0])
    inputs["color"][:2] = "unseen", "NA"
    found = run(model, inputs)["prediction"]
    if target == "kind":
        np.testing.assert_array_equal(found, model.predict(inputs))
    else:
        np.testing.assert_allclose(found, model.predict(inputs), rtol=1e-12)


def test_a_model_of_libsvm_text_takes_its_raw_matrix():
    text = "1.5 1:10 3:2\n-2 1:-30\n0.5 3:5 4:1\n"
    model = models.loaded(models.fitted_on_table(mm.SVR(), text, target="label")[0])
    X = np.array([[10.0, 0, 2, 0], [5, 0, 0, 3]])
    np.testing.assert_allclose(run(model, {"X": X})["prediction"], model.predict(X), rtol=1e-12)


def test_refusals_give_the_reason(tmp_path):
    X, y, _ = data(mm.SVC())
    wide = sp.hstack([sp.csr_array(X), sp.csr_array((60, 10**8))], format="csr")
    for model, message in [
        (mm.SVC(kernel=kernels.Matern(nu=0.8)).fit(X, y), "Bessel"),
        (mm.SVC(kernel=lambda a, b: a @ b.T).fit(X, y), "Python"),
        (mm.SVC(kernel=kernels.Spectrum(1)).fit(["ab", "cd"], [0, 1]), "substrings"),
        (mm.SVC(gamma=1).fit(wide, y), "2 GiB"),
        (mm.SVC(), "not fitted"),
    ]:
        with pytest.raises(ValueError, match=message):
            mm.to_onnx(model, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("gamma", [1e-42, 1 + 1e-8])
def test_constants_that_float32_takes_for_zero_or_one_are_kept(gamma):
    X = 1 + np.random.default_rng(0).random((30, 3))
    model = mm.OneClassSVM(kernel="poly", degree=2, gamma=gamma).fit(X)
    session = onnxruntime.InferenceSession(mm.to_onnx(model).SerializeToString())
    (found,) = session.run(["scores"], {"X": X})
    allowed = 1e-12 * abs(model.intercept_[0])
    assert np.abs(found - model.decision_function(X)).max() <= allowed
