"""`compress` keeps each class, and what it reports is true of the worst one, on new rows."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import maxmargin as mm
from maxmargin.cli.main import main
from maxmargin.estimators.base import model_of
from maxmargin.solvers.reduced_set import compress as compression
from maxmargin.solvers.reduced_set.agreement import sample_by_class

RANDOM = np.random.default_rng(0)
X, NEW = RANDOM.normal(size=(3000, 2)), RANDOM.normal(size=(60_000, 2))
IS_RARE = X[:, 0] + 0.5 * X[:, 1] ** 2 + 0.3 * RANDOM.normal(size=len(X)) > 4.5
THREE = np.where(IS_RARE, "rare", np.where(X[:, 0] * X[:, 1] > 0, "even", "odd"))
MODELS = {
    "two classes": (lambda: mm.SVC(C=10), IS_RARE),
    "three classes": (lambda: mm.SVC(C=10), THREE),
    "fixed centers": (lambda: mm.SVC(C=10, kernel=mm.kernels.Periodic(20.0, 0.3)), IS_RARE),
    "kinks": (lambda: mm.SVC(C=10, kernel=mm.kernels.Laplacian(0.5)), IS_RARE),
    "one class": (lambda: mm.OneClassSVM(nu=0.02, gamma=0.1), None),
    "sphere": (lambda: mm.SVDD(nu=0.02, gamma=0.1), None),
}


def fitted(name):
    make, y = MODELS[name]
    return make().fit(X, y)


def worst_class(model, small, rows=NEW):
    before, after = model.predict(rows), small.predict(rows)
    return min(np.mean(after[before == label] == label) for label in np.unique(before))


@pytest.mark.filterwarnings("ignore:No model of up to")
@pytest.mark.parametrize("name", MODELS)
def test_every_class_keeps_its_rows(name):
    model = fitted(name)
    small = mm.compress(model, X)
    assert small.compression_.agreement >= 0.99
    assert worst_class(model, small) > 0.95
    assert (
        name in ("fixed centers", "kinks")
        or small.compression_.n_centers < len(model.support_) * 0.7
    )


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("n_centers", [1, 3])
def test_the_loss_of_a_rare_class_is_reported(name, n_centers):
    model = fitted(name)
    small = mm.compress(model, X, n_centers)
    assert small.compression_.agreement < worst_class(model, small) + 0.1


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_a_class_that_the_rows_lack_is_kept(form):
    model = fitted("three classes")
    common = X[model.predict(X) != "rare"][:500]
    assert worst_class(model, mm.compress(model, form(common))) > 0.9


def only_whole(X):
    assert (np.asarray(X) % 1 == 0).all()
    return np.asarray(X, dtype=float)


@pytest.mark.parametrize(
    ("kernel", "form"),
    [
        (lambda A, B: mm.kernels.RBF()(only_whole(A), only_whole(B)), pd.DataFrame),
        (lambda A, B: mm.kernels.RBF()(only_whole(A), only_whole(B)), np.ndarray.tolist),
        (mm.kernels.FromFeatures(only_whole) + mm.kernels.RBF(), np.asarray),
        (mm.kernels.OnColumns(mm.kernels.ChiSquared(), [0]) * mm.kernels.RBF(), np.asarray),
        (mm.kernels.OnColumns(mm.kernels.ChiSquared(), [0]) * mm.kernels.RBF(), sp.csr_array),
    ],
)
def test_a_kernel_sees_no_row_that_it_cannot_take(kernel, form):
    rows = np.c_[np.abs(2 * X[:200, 0]), 2 * X[:200, 1]].round()
    model = mm.SVC(kernel=kernel, C=10).fit(form(rows), rows[:, 1] > 3)
    small = mm.compress(model, form(rows), len(model.support_) - 1)
    assert worst_class(model, small, form(rows)) > 0.9


def test_a_sample_is_uniform_in_each_class_and_has_every_row_of_a_rare_one():
    model = fitted("two classes")
    rare = np.flatnonzero(model.predict(NEW))
    parts = ((NEW[rows], rows) for rows in np.split(np.arange(len(NEW)), 60))
    size = 2 * len(rare) + 2
    rows, classes = sample_by_class(model_of(model), parts, size, np.random.default_rng(0), 1)
    assert sorted(rows[classes == 1]) == rare.tolist()
    assert len(set(rows[classes == 0])) == size // 2
    assert np.mean(rows[classes == 0]) == pytest.approx(len(NEW) / 2, rel=0.1)


def test_the_command_finds_a_rare_class_in_a_table_larger_than_its_sample(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compression, "MOST_ROWS", 400)
    new = pd.DataFrame(NEW, columns=["a", "b"])
    pd.DataFrame(X, columns=["a", "b"]).assign(y=IS_RARE * 1).to_csv("train.csv", index=False)
    new[:20_000].to_csv("rows.csv", index=False)
    assert main(["fit", "train.csv", "--target", "y", "-C", "10", "-o", "m.mm"]) == 0
    capsys.readouterr()
    assert main(["compress", "m.mm", "rows.csv", "-o", "small.mm", "--json"]) == 0
    model, facts = mm.load("m.mm"), json.loads(capsys.readouterr().out)["compression"]
    n_rare = np.unique(model.predict(new[:20_000]), return_counts=True)[1].min()
    assert facts["held_out_rows"] == 200 / 5 + round(n_rare / 5)
    assert worst_class(model, mm.load("small.mm"), new[20_000:]) > 0.95


def test_a_table_model_is_explained_against_the_same_background(tmp_path):
    table = pd.DataFrame(X[:200], columns=["a", "b"]).assign(y=X[:200, 0] ** 2 + X[:200, 1])
    table.to_csv(tmp_path / "train.csv", index=False)
    path = str(tmp_path / "m.mm")
    assert main(["fit", str(tmp_path / "train.csv"), "--target", "y", "-o", path]) == 0
    model = mm.load(path)
    mm.save(mm.compress(model, table, 20), path)
    expected = mm.shapley_values(model, table[:5])
    assert_allclose(mm.shapley_values(mm.load(path), table[:5]), expected, atol=0.05)
