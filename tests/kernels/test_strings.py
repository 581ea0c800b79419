"""The string kernels against their definitions, and on real sequences."""

import pickle
from collections import Counter
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from maxmargin import SVC
from maxmargin._deadline import TimeIsUp, limited_by
from maxmargin.kernels import (
    RBF,
    Normalized,
    Spectrum,
    Subsequence,
    WeightedDegree,
    strings,
)
from maxmargin.tiles import evaluation

DATA = Path(__file__).parents[3] / "shared" / "data"
RANDOM = np.random.default_rng(0)
WORDS = ["", "a", "\0\0\0a", "a\0", "\ud800é😀é😀", "é😀"] + [
    "".join(RANDOM.choice(list("abc"), RANDOM.integers(2, 10))) for _ in range(17)
]


def substrings(word, k):
    return Counter(word[at : at + k] for at in range(len(word) - k + 1))


def placed_substrings(word, degree):
    return {
        (at, word[at : at + k]): np.sqrt(2 * (degree - k + 1) / (degree * (degree + 1)))
        for k in range(1, degree + 1)
        for at in range(len(word) - k + 1)
    }


def subsequences(word, k, decay=0.6):
    features = Counter()
    for places in combinations(range(len(word)), k):
        features["".join(word[at] for at in places)] += decay ** (places[-1] - places[0] + 1)
    return features


@pytest.mark.parametrize("k", [1, 2, 4, 50])
@pytest.mark.parametrize(
    ("build", "features"),
    [
        (Spectrum, substrings),
        (WeightedDegree, placed_substrings),
        (lambda k: Subsequence(k, 0.6), subsequences),
    ],
)
def test_a_kernel_is_the_dot_product_of_its_features(build, features, k):
    rows = [features(word, k) for word in WORDS]
    gram = np.array([[sum(a[u] * b.get(u, 0) for u in a) for b in rows] for a in rows], float)
    assert_allclose(build(k)(WORDS), gram, rtol=1e-13)
    assert_allclose(build(k)(WORDS[3:9], WORDS), gram[3:9], rtol=1e-13)
    norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    assert_allclose(Normalized(build(k))(WORDS), gram / np.outer(norms, norms), rtol=1e-13)


def test_subsequences_do_not_depend_on_the_threads():
    words, expression = np.array(WORDS * 3, dtype=object), Subsequence()._lower()
    assert_array_equal(*(evaluation.matrix(expression, words, words, n) for n in (1, 3)))


def test_a_score_does_not_depend_on_the_batch():
    model = SVC(kernel=Normalized(Spectrum(2) + WeightedDegree())).fit(WORDS, np.arange(23) % 2)
    alone = [model.decision_function([word])[0] for word in WORDS]
    assert_array_equal(model.decision_function(WORDS), alone)


@pytest.mark.parametrize("form", [list, pd.Series, np.array, lambda X: np.array(X, dtype=object)])
def test_a_model_finds_a_motif_in_any_kind_of_sequence(form):
    random = np.random.default_rng(0)
    X = ["".join(random.choice(list("acgt"), 12)) for _ in range(90)]
    X[::2] = [word[:4] + "gatta" + word[9:] for word in X[::2]]
    y = np.arange(90) % 2
    kernel = Normalized(Spectrum(4)) + 0.1 * WeightedDegree() + Normalized(Subsequence())
    model = pickle.loads(pickle.dumps(SVC(kernel=kernel).fit(form(X[:60]), y[:60])))
    assert model.certificate_.status == "optimal"
    assert model.score(form(X[60:]), y[60:]) > 0.95


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ("acgt", "one str"),
        (iter(["a", "b"]), "Pass a list"),
        ([1.0, 2.0], "sample 0 is of type float"),
        (["a", None], "sample 1 is of type NoneType"),
        ([b"a", b"b"], "of type bytes"),
        (np.ones((2, 3)), "table of shape"),
        (pd.DataFrame({"text": ["a", "b"]}), "one column"),
        ([], "0 samples"),
    ],
)
def test_what_is_not_a_sequence_of_strings_is_refused(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SVC(kernel=Normalized(Spectrum())).fit(X, [0, 1])


def test_kernels_on_strings_and_on_numbers_do_not_mix():
    with pytest.raises(TypeError, match=r"RBF\(\) takes a table of numbers"):
        (Spectrum() + RBF())(["ab"])


@pytest.mark.parametrize("kernel", [Spectrum(0), WeightedDegree(1.5), Subsequence(decay=2)])
def test_bad_parameters_are_refused(kernel):
    with pytest.raises(ValueError, match="parameter of"):
        kernel(["ab"])


@pytest.mark.parametrize(
    ("name", "kernel", "accuracy"),
    # The degree was chosen by cross-validation on the training rows.
    [("splice", WeightedDegree(5), 0.95), ("sms_spam", Normalized(Spectrum(3)), 0.98)],
)
def test_real_sequences_are_classified_from_raw_strings(name, kernel, accuracy):
    if not DATA.is_dir():
        pytest.skip("the shared data sets are absent")
    data = np.load(DATA / f"{name}.npz")
    model = SVC(kernel=kernel).fit(data["X_train"], data["y_train"])
    assert model.certificate_.status == "optimal"
    assert model.score(data["X_test"], data["y_test"]) >= accuracy


@pytest.mark.parametrize("kernel", [Subsequence(), Spectrum(2), WeightedDegree()])
def test_values_do_not_depend_on_how_the_work_is_cut(kernel, monkeypatch):
    whole = Normalized(kernel)(WORDS)
    monkeypatch.setattr(strings, "_CELLS_AT_ONCE", 7)
    monkeypatch.setattr(strings, "_CHARACTERS_AT_ONCE", 7)
    assert_array_equal(Normalized(kernel)(WORDS), whole)


@pytest.mark.parametrize("diagonal", [False, True])
def test_one_long_pair_can_be_left_half_way(diagonal):
    """To the end, it would take many minutes."""
    words, expression = np.array(["acgt" * 200_000], dtype=object), Subsequence()._lower()
    seconds = iter([2.0, 1.0, 0.0])
    evaluate = evaluation.diagonal if diagonal else partial(evaluation.matrix, B=words, threads=2)
    with limited_by(lambda: next(seconds)), pytest.raises(TimeIsUp):
        evaluate(expression, words)
