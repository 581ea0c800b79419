"""`compress` keeps to a budget in bytes, and gives many classes centers of their own."""

import json
import pickle
import re

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import maxmargin as mm
from maxmargin.cli.main import main
from maxmargin.estimators.base import model_of
from maxmargin.solvers.reduced_set.least_squares import ReducedSetFit, Rows, Systems

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(1400, 2))
#: Seven sectors around the origin.
SECTORS = ((np.arctan2(*X.T) + np.pi) * 7 / (2 * np.pi)).astype(int)
TABLE = pd.DataFrame({"a": X[:, 0], "b": np.exp(X[:, 1]), "c": np.where(SECTORS % 2, "u", "v")})
WAVE = np.sin(2 * X[:, 0]) + X[:, 1] + 0.1 * RANDOM.normal(size=len(X))


@pytest.fixture(scope="module")
def many():
    model = mm.SVC(C=10, probability=True, random_state=0, decision_function_shape="ovo")
    return model.fit(X[:700], SECTORS[:700]), mm.compress(model, X[:700], 21)


@pytest.mark.parametrize(("max_bytes", "n_centers"), [(20, 1), (127, 9), (128, 10)])
def test_the_budget_is_filled(max_bytes, n_centers):
    # A center is two features and a coefficient. The rest is the intercept and gamma.
    model = mm.SVR().fit(X[:200], WAVE[:200])
    assert len(mm.compress(model, X[:200], max_bytes=max_bytes).support_vectors_) == n_centers


def test_scalers_count_and_the_lower_limit_holds():
    model = make_pipeline(StandardScaler(), mm.SVR()).fit(X[:200], WAVE[:200])
    for n_centers, expected in [(None, 8), (9, 8), (3, 3)]:
        small = mm.compress(model, X[:200], n_centers, max_bytes=128)
        assert len(small[-1].support_vectors_) == expected


def test_sparse_centers_count_by_their_entries():
    rows = sp.random_array((200, 500), density=0.02, format="csr", rng=0)
    small = mm.compress(mm.SVR().fit(rows, WAVE[:200]), rows, max_bytes=2000)
    centers = small.support_vectors_
    assert 1700 < 4 * (2 * centers.nnz + 2 * centers.shape[0] + 3) <= 2000


def test_a_model_that_fits_is_kept_whole(many):
    small = mm.compress(many[0], X[:100], max_bytes=10**6)
    assert_array_equal(small.dual_coef_, many[0].dual_coef_)


@pytest.mark.parametrize("kind", [mm.AutoSVC, mm.AutoSVR, mm.AutoOneClassSVM])
def test_an_automatic_model_fits_the_least_budget_that_is_named(kind):
    y = {mm.AutoSVC: WAVE[:300] > 0, mm.AutoSVR: WAVE[:300]}.get(kind)
    model, rows = kind().fit(TABLE[:300], y), TABLE[:300]
    with pytest.raises(ValueError, match="No model fits in 8 bytes") as error:
        mm.compress(model, rows, max_bytes=8)
    least = int(re.search(r"take ([\d,]+)\.", str(error.value))[1].replace(",", ""))
    with pytest.raises(ValueError, match="No model fits"):
        mm.compress(model, rows, max_bytes=least - 1)
    assert mm.compress(model, rows, max_bytes=least).compression_.n_centers == 1

    small, new = mm.compress(model, rows, max_bytes=least + 400), TABLE[300:]
    assert (type(small), small.certificate_.status) == (kind, "approximate")
    if kind is mm.AutoSVR:
        assert small.score(new, model.predict(new)) > 0.98
        with pytest.raises(ValueError, match="no held-out errors"):
            small.predict_interval(new)
    else:
        assert np.mean(small.predict(new) == model.predict(new)) > 0.95
    if kind is mm.AutoSVC:
        assert np.abs(small.predict_proba(new) - model.predict_proba(new)).mean() < 0.03


@pytest.mark.parametrize("max_bytes", [0, 1.5, "32 KB"])
def test_a_budget_must_be_a_positive_integer(many, max_bytes):
    with pytest.raises(ValueError, match="'max_bytes' parameter of compress"):
        mm.compress(many[0], X, max_bytes=max_bytes)


def test_the_command_keeps_to_a_budget(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TABLE.assign(y=WAVE)[:200].to_csv("train.csv", index=False)
    assert main(["fit", "train.csv", "--target", "y", "-o", "m.mm"]) == 0
    command = ["compress", "m.mm", "train.csv", "-o", "small.mm", "--json", "--max-bytes"]
    assert main([*command, "10"]) != 0
    assert "No model fits in 10 bytes" in capsys.readouterr().err
    assert main([*command, "800"]) == 0
    # One more center would take four features and a coefficient.
    assert 800 - 20 < json.loads(capsys.readouterr().out)["compression"]["float32_bytes"] <= 800


def test_many_classes_get_centers_of_their_own(many):
    model, small = many
    assert small.dual_coef_.shape == (6, 21)
    assert (len(small.n_support_), small.n_support_.sum()) == (7, 21)
    assert np.mean(small.predict(X[700:]) == model.predict(X[700:])) > 0.97
    assert np.abs(small.predict_proba(X[700:]) - model.predict_proba(X[700:])).mean() < 0.01
    assert mm.compress(model, X[:100], 3).dual_coef_.shape == (21, 3)


def test_such_a_model_is_saved_exported_and_certified(many, tmp_path):
    model, small = many
    mm.save(small, tmp_path / "small.mm")
    for copy in (mm.load(tmp_path / "small.mm"), pickle.loads(pickle.dumps(small))):
        assert_array_equal(copy.decision_function(X), small.decision_function(X))
    assert_allclose(mm.to_sklearn(small).decision_function(X), small.decision_function(X), 0, 1e-9)
    bounds = mm.certify(small, X[:700], SECTORS[:700])
    assert bounds.dual_objective <= model.certificate_.primal_objective <= bounds.primal_objective


def test_each_pair_solves_its_own_least_squares_and_the_gradient_is_that_of_differences():
    teacher = model_of(mm.SVC().fit(X[:90], classes := SECTORS[:90] % 3)).expansion
    kernel, counts, centers = teacher.kernel, np.array([2, 0, 3]), X[100:105]
    scores, weight = teacher.scores(X[:90], 1) - teacher.intercepts, RANDOM.uniform(1, 2, (90, 3))
    rows = [
        Rows(X[:90][own], np.array(pairs), weight[own].T[pairs], scores[own].T[pairs, :, None])
        for at, pairs in enumerate([[0, 1], [0, 2], [1, 2]])
        for own in [classes == at]
    ]
    fit = ReducedSetFit(teacher, 30.0, Systems.by_pair(counts), rows, True, 1)
    found, at_centers = fit._solved(centers), teacher.scores(centers, 1) - teacher.intercepts
    coefficients = fit.systems.coefficients(found.coefficients).toarray()
    for pair, (absent, used) in enumerate([(2, [0, 1]), (1, [0, 1, 2, 3, 4]), (0, [2, 3, 4])]):
        own, c = classes != absent, coefficients[:, pair]
        values = kernel(X[:90][own], centers)
        errors = weight[own, pair] * (values @ c + found.shifts[pair] - scores[own, pair])
        slopes = errors @ values + fit._ridge * (kernel(centers) @ c - at_centers[:, pair])
        assert_array_equal(np.flatnonzero(c), used)
        assert_allclose([*slopes[used], errors.sum()], 0, atol=1e-9)
    way = 1e-5 * X[200:205]
    rise = fit._solved(centers + way).objective - fit._solved(centers - way).objective
    assert (fit._objective(centers)[1] * way).sum() == pytest.approx(rise / 2, rel=1e-5)
