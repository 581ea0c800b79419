"""Every form of the same data gives the same model, and bad input a clear error."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

import maxmargin
from maxmargin import SVC, SVR, NuSVC, NuSVR
from maxmargin.estimators.validation import check_features, check_labels
from tests import oracle
from tests.problems import KERNEL_ESTIMATORS, blobs, force_blocks, scores, task


def frozen(array):
    array.flags.writeable = False
    return array


def unsorted_with_repeats(X):
    data, columns = np.c_[X[:, ::-1], X[:, 0]] * [1, 1, 1, 0.5, 0.5], [3, 2, 1, 0, 0]
    parts = data.ravel(), np.tile(columns, len(X)), 5 * np.arange(len(X) + 1)
    matrix = sp.csr_matrix(parts, shape=X.shape)
    for part in (matrix.data, matrix.indices, matrix.indptr):
        frozen(part)
    return matrix


def wide_indices(X):
    matrix = sp.csr_array(X)
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    return matrix


def unaligned(X):
    return np.frombuffer(b"\0" + X.tobytes(), offset=1).reshape(X.shape)


FORMS = {
    "list": np.ndarray.tolist,
    "int8": lambda X: X.astype(np.int8),
    "float16": lambda X: X.astype(np.float16),
    "big-endian": lambda X: X.astype(">f8"),
    "object": lambda X: X.astype(object),
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "read-only": lambda X: frozen(X.copy()),
    "unaligned": unaligned,
    "frame": lambda X: pd.DataFrame(X, columns=list("abcd")),
    "coo": sp.coo_matrix,
    "csc": sp.csc_array,
    "unsorted": unsorted_with_repeats,
    "int64 indices": wide_indices,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_forms_of_x(form, kernel):
    X, y = blobs(classes=3)
    X = (3 * X).round()
    data = FORMS[form](X)
    model = SVC(kernel=kernel, tol=1e-9)
    assert_allclose(scores(model.fit(data, y), data), scores(model.fit(X, y), X), atol=1e-7)


def test_memory_mapped(tmp_path):
    X, y = blobs()
    np.save(tmp_path / "X.npy", X)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    assert_array_equal(scores(SVC().fit(mapped, y), mapped), scores(SVC().fit(X, y), X))


@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
@pytest.mark.parametrize("blocks", [False, True])
def test_very_wide_sparse_data_stays_sparse(kernel, blocks, monkeypatch):
    if blocks:
        force_blocks(monkeypatch, cache=True)
    random = np.random.default_rng(0)
    X = random.random((150, 400)) * (random.random((150, 400)) < 1 / np.arange(1, 401))
    y = (X[:, 1::2].sum(axis=1) > X[:, 2::2].sum(axis=1)).astype(int)
    narrow = sp.csr_array(X)
    wide = sp.csr_array((narrow.data, narrow.indices * 2**13, narrow.indptr), (150, 2**22))
    model = SVC(kernel=kernel, gamma=0.5, tol=1e-8)
    assert_allclose(scores(model.fit(wide, y), wide), scores(model.fit(X, y), X), atol=1e-6)


@pytest.mark.parametrize("names", [["b", "a", "c"], [2.0, -1.0, 7.0], [10**12, 3, 10**13]])
def test_any_labels(names):
    X, y = blobs(classes=3, spread=8)
    labels = np.array(names)[y]
    assert_array_equal(SVC().fit(X, pd.Series(labels)).predict(X), labels)


@pytest.mark.parametrize("name", KERNEL_ESTIMATORS)
@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
def test_a_weight_repeats_its_row(name, layout):
    X, y = task(name)
    count = np.random.default_rng(0).integers(0, 4, len(y)) * (1 + (y > 0))
    X[count == 0] = 1e200
    params = {"tol": 1e-9} | ({"class_weight": "balanced"} if "SVC" in name else {})
    make, probe = getattr(maxmargin, name), X[count > 0]
    weighted = make(**params).fit(layout(X), y, count)
    repeated = make(**params).fit(X.repeat(count, axis=0), y.repeat(count))
    assert_allclose(scores(weighted, probe), scores(repeated, probe), atol=1e-6)
    assert_array_equal(oracle.dense(weighted.support_vectors_), X[weighted.support_])


def test_a_class_without_weight_is_absent():
    X, y = blobs(90, classes=3)
    model, kept = SVC().fit(X, y, sample_weight=y != 1), y != 1
    assert_array_equal(model.classes_, [0, 2])
    assert_allclose(scores(model, X), scores(SVC().fit(X[kept], y[kept]), X), atol=1e-3)


@pytest.mark.parametrize("name", KERNEL_ESTIMATORS[:-1])
@pytest.mark.parametrize("blocks", [False, True])
def test_precomputed_and_callable_kernels(name, blocks, monkeypatch):
    if blocks:
        force_blocks(monkeypatch, cache=True)
    (X, y), probe = task(name), blobs(30, seed=5)[0]
    weight = np.arange(len(y)) % 5

    def kernel(A, B):
        return oracle.gram({"gamma": 0.3}, A, B)

    make = getattr(maxmargin, name)
    expected = scores(make(gamma=0.3, tol=1e-8).fit(X, y, weight), probe)
    by_function = make(kernel=kernel, tol=1e-8).fit(X, y, weight)
    by_matrix = make(kernel="precomputed", tol=1e-8).fit(kernel(X, X), y, weight)
    assert_allclose(scores(by_function, probe), expected, atol=1e-6)
    assert_allclose(scores(by_matrix, kernel(probe, X)), expected, atol=1e-6)
    assert by_function.certificate_.status == by_matrix.certificate_.status == "stationary"


def test_callable_kernel_on_objects():
    def shared_letters(A, B):
        return np.array([[len(set(a) & set(b)) for b in B] for a in A])

    model = SVC(kernel=shared_letters).fit(["abc", "abd", "xyz", "wxy"], [0, 0, 1, 1])
    assert_array_equal(model.predict(["cab", "zyw"]), [0, 1])


def test_arrays_are_not_changed():
    X, y = task("SVR")
    weight = np.arange(len(y)) % 3.0
    SVR(kernel="linear").fit(frozen(X), frozen(y), frozen(weight))
    assert_array_equal(X, task("SVR")[0])


X, Y = blobs(30)


def corrupt_sparse():
    matrix = sp.csr_array(X)
    matrix.indices[3] = 10**6
    return matrix


BAD = {
    "NaN": lambda: SVC().fit(np.where(X > 2, np.nan, X), Y),
    "infinity": lambda: SVR().fit(X, np.where(Y, np.inf, 0)),
    "one class": lambda: SVC().fit(X, 0 * Y),
    "weights leave only one class": lambda: SVC().fit(X, Y, Y),
    "0 sample": lambda: SVC().fit(X[:0], Y[:0]),
    "one target for each row": lambda: SVC().fit(X, Y[1:]),
    "one weight for each row": lambda: SVC().fit(X, Y, Y[1:]),
    "negative in row 0": lambda: SVC().fit(X, Y, Y - 0.5),
    "no label": lambda: SVC().fit(X, ["a", None] * 15),
    "expecting 4 features": lambda: SVC().fit(X, Y).predict(X[:, 1:]),
    "feature names": lambda: (
        SVC().fit(FORMS["frame"](X), Y).predict(FORMS["frame"](X).iloc[:, ::-1])
    ),
    "'C' parameter": lambda: SVC(C=float("nan")).fit(X, Y),
    "'gamma' parameter": lambda: SVC(gamma=-1).fit(X, Y),
    "'n_jobs' parameter": lambda: SVC(n_jobs=0).fit(X, Y),
    "'kernel' parameter": lambda: SVC(kernel="gauss").fit(X, Y),
    "class_weight names": lambda: SVC(class_weight={"1": 2}).fit(X, Y),
    "C times the weights": lambda: SVC(C=1e308).fit(X, Y),
    "largest feasible nu is 0.2\\.": lambda: NuSVC().fit(X, np.arange(30) < 3),
    "finite C": lambda: NuSVR(C=np.inf).fit(X, Y),
    "lower gamma or the degree": lambda: SVC(kernel="poly", degree=400, gamma=9.0).fit(X, Y),
    "overflow": lambda: SVC(kernel="poly").fit(X, Y).predict(1e120 * X),
    "Scale the": lambda: SVC().fit(1e200 * X, Y),
    "one column for each": lambda: SVC(kernel=lambda A, B: A).fit(X, Y),
    "not finite": lambda: SVC(kernel=lambda A, B: np.nan * A @ B.T).fit(X, Y),
    "two samples alone": lambda: SVC(kernel=lambda A, B: A @ B.T / len(B)).fit(X, Y).predict(X),
    "square": lambda: SVC(kernel="precomputed").fit(X, Y),
    "not symmetric": lambda: SVC(kernel="precomputed").fit(np.tri(30), Y),
    "malformed": lambda: SVC().fit(corrupt_sparse(), Y),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()


@pytest.mark.parametrize("X", [["ab", "cd"], pd.DataFrame({"age": [1, 2], "town": ["a", "b"]})])
@pytest.mark.parametrize("model", [SVC(kernel=maxmargin.kernels.RBF()), maxmargin.LinearSVC()])
def test_text_in_place_of_numbers_names_the_cures(model, X):
    with pytest.raises(ValueError, match=r"OneHotEncoder.*Spectrum"):
        model.fit(X, [0, 1])


def test_a_kernel_class_in_place_of_a_kernel_names_the_cure():
    with pytest.raises(TypeError, match=r"Pass an instance: RBF\("):
        SVC(kernel=maxmargin.kernels.RBF).fit([[0.0], [1.0]], [0, 1])


@pytest.mark.parametrize(
    ("name", "value", "wanted"),
    [("decision_function_shape", "x", "'ovr' or 'ovo'"), ("probability", np.ones(2), "True or")],
)
def test_a_bad_option_is_told_its_choices(name, value, wanted):
    with pytest.raises(ValueError, match=f"'{name}' parameter of SVC must be {wanted}"):
        SVC(**{name: value}).fit([[0], [1]], [0, 1])


def test_a_fit_on_strings_forgets_an_earlier_table():
    model = maxmargin.SVC().fit(*blobs(20))
    model.set_params(kernel=maxmargin.kernels.Spectrum()).fit(["aaaa", "bbbb"], [0, 1])
    assert not hasattr(model, "n_features_in_")


def test_random_features_that_overflow_are_an_error():
    features = maxmargin.RandomFourierFeatures(maxmargin.kernels.RBF(1e6)).fit(np.eye(3))
    with pytest.raises(ValueError, match="overflow"):
        features.transform(np.full((1, 3), 1e306))


def _outcome(call, *arguments):
    """Return what a call gives or the error that it raises, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = call(*arguments)
        except (TypeError, ValueError) as error:
            result = repr(error)
    return result, [str(each.message) for each in caught]


def _common_tables():
    X = np.random.default_rng(0).integers(0, 9, (8, 3))
    frame = pd.DataFrame(X, columns=list("abc"))
    yield from (X.astype(kind) for kind in (bool, np.uint8, np.float16, np.float32, complex))
    yield from (np.asfortranarray(X, float), X[:, :2], X[:0], np.where(X == 8, np.inf, X))
    yield from (sp.csr_matrix(X), sp.csc_array(X * 0), np.full((8, 3), 1e308))
    yield from (frame, frame[["b", "a", "c"]], frame[["a", "b"]], frame.where(frame < 8))
    yield from (frame.set_axis(names, axis=1) for names in ([0, 1, 2], [0, "b", "c"], list("aab")))
    yield from (
        frame.astype({"a": kind}) for kind in (bool, "f4", "Int64", "Sparse[int]", "category")
    )


@pytest.mark.parametrize("names", [None, list("abc")])
@pytest.mark.parametrize("reset", [True, False])
def test_the_quick_check_of_features_agrees_with_scikit_learn(names, reset):
    def checked(check, X):
        model = SVC()
        model.n_features_in_ = 3
        if names:
            model.feature_names_in_ = np.array(names, dtype=object)
        X = check(model, X, reset=reset)
        values = (X.toarray() if sp.issparse(X) else X).tolist()
        return values, X.dtype, model.n_features_in_, list(getattr(model, "feature_names_in_", []))

    general = partial(validate_data, accept_sparse="csr", dtype=np.float64)
    for X in _common_tables():
        assert _outcome(checked, check_features, X) == _outcome(checked, general, X)


@pytest.mark.parametrize("form", [np.array, pd.Series])
def test_labels_that_are_floats_get_scikit_learns_verdict(form):
    for y in ([0.0, 1.0] * 15, [0.5, 1.0] * 15, [0.0, 1e300] * 15, np.arange(30.0)):
        verdict, warned = _outcome(check_classification_targets, np.array(y))
        found, ours = _outcome(check_labels, form(y), 30)
        assert ours == warned
        assert found == verdict if verdict else found[0][found[1]].tolist() == list(y)
