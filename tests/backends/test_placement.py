"""Work that a GPU could make much slower stays on the host, and `plan_` says why."""

import sys

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.base import clone

from maxmargin import SVC, SVCCV, ApproximateSVC, AutoOneClassSVM, AutoSVC, AutoSVR, kernels
from maxmargin.backends import placement
from maxmargin.backends.placement import RowCosts
from maxmargin.kernels.base import bind, lowered
from maxmargin.model.device import on_device
from maxmargin.tiles.expression import Program
from tests.backends.torch.devices import torch, two_classes

# isort: split
from maxmargin.backends.torch import Device

DEVICE = "torch-cpu"
RBF = kernels.RBF(0.1)


@pytest.fixture(autouse=True)
def _as_a_gpu(monkeypatch):
    monkeypatch.setattr(placement, "ALWAYS_USED", set())


def dense(count, width):
    return np.random.default_rng(0).random((count, width))


def words(count):
    return sp.random_array((count, 20_000), density=0.002, format="csr", rng=0)


def fingerprints(count):
    return np.tile(dense(1000, 1024) < 0.05, (count // 1000, 1))


@pytest.mark.parametrize(
    ("make", "classes", "reason"),
    [
        (lambda: dense(3000, 600), 2, None),
        (lambda: dense(60_000, 20), 2, None),
        (lambda: sp.csr_array(dense(3000, 600)), 2, None),
        (lambda: dense(2000, 1000), 2, "too small"),
        (lambda: dense(15_000, 10), 2, "too small"),
        (lambda: dense(60_000, 20), 26, "too small"),
        (lambda: words(40_000), 2, "zeros"),
        (lambda: fingerprints(60_000), 2, "zeros"),
    ],
    ids=["wide", "long", "dense as CSR", "one set", "narrow", "many pairs", "text", "fingerprints"],
)
def test_where_an_exact_fit_goes(make, classes, reason):
    X = make()
    found = placement.why_exact_fit_stays(
        "cuda", Program(lowered(RBF)), X, bind(RBF, X, 1), classes, is_smoothed=False
    )
    assert reason in found if reason else not found, found


@pytest.mark.parametrize(
    "model",
    [SVC(), SVCCV(Cs=[1, 4], gammas=[0.3], cv=2), ApproximateSVC(n_centers=20, random_state=0)],
    ids=["exact", "search", "on centers"],
)
def test_what_stays_is_the_cpu_s_own_fit_and_sends_nothing(model, monkeypatch):
    monkeypatch.delattr(Device, "put")
    X, y = two_classes(2500)
    named, plain = clone(model).set_params(device=DEVICE).fit(X, y), clone(model).fit(X, y)
    why = "the problem is too small to gain"
    assert str(named.plan_) == str(plain.plan_).replace("device: cpu", f"device: cpu ({why})")
    np.testing.assert_array_equal(named.decision_function(X), plain.decision_function(X))


@pytest.mark.parametrize(
    "model", [SVC(), ApproximateSVC(n_centers=20)], ids=["exact", "on centers"]
)
def test_enough_work_goes_to_the_device_unless_it_is_sparse(model, monkeypatch):
    for name in ("_LEAST_WORK", "_SENDING_COST"):
        monkeypatch.setattr(placement, name, 0)
    model, (X, y) = clone(model).set_params(device=DEVICE), two_classes(2100)
    assert (model.fit(X, y).plan_.device, model.plan_.why_on_host) == (DEVICE, "")
    monkeypatch.delattr(Device, "put")
    model.fit(text := words(2100), y).predict(text[:50])
    assert model.plan_.device == "cpu"
    assert "zeros" in model.plan_.why_on_host


def test_each_call_of_a_model_is_placed_by_its_rows(monkeypatch):
    monkeypatch.setattr(placement, "_SENDING_COST", 0)
    expansion = SVC().fit(*two_classes(300))._fitted.expansion
    assert on_device(expansion, DEVICE, 10**7) is not expansion
    assert on_device(expansion, DEVICE, 1000) is expansion


def test_a_small_call_needs_no_torch(monkeypatch, recwarn):
    model = SVC().fit(X := dense(50, 3), X[:, 0] > 0.5)
    expected = model.decision_function(X)
    monkeypatch.setitem(sys.modules, "torch", None)
    np.testing.assert_array_equal(model.set_params(device="cuda").decision_function(X), expected)
    assert not recwarn


@pytest.mark.parametrize(
    ("centers", "outputs", "reason"),
    [(5000, 1, None), (100, 1, "too small"), (5000, 4950, "zeros")],
)
def test_where_a_million_rows_are_scored(centers, outputs, reason):
    costs = RowCosts.of(Program(lowered(RBF)), dense(centers, 50), centers * 165, outputs)
    found = placement.why_prediction_stays("cuda", 10**6, costs)
    assert reason in found if reason else not found


@pytest.mark.parametrize("kind", [AutoSVC, AutoSVR, AutoOneClassSVM])
def test_an_automatic_fit_needs_its_device_and_tells_where_it_ran(kind, monkeypatch):
    X, y = two_classes(120)
    model = kind(device=DEVICE).fit(X, y)
    assert (model.plan_.device, model.best_estimator_.device) == ("cpu", DEVICE)
    assert model.plan_.why_on_host
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="needs a GPU"):
        kind(device="cuda").fit(X, y)
