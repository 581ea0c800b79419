"""Models on few centers whose passes run on a device, against those fitted on the CPU."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.base import clone

from maxmargin import ApproximateSVC, ApproximateSVR, certify, kernels
from tests.backends.torch.devices import on_each_device, two_classes, when_fused
from tests.oracle import dense
from tests.stress import false_bounds

# isort: split
from maxmargin.backends.torch import Device
from maxmargin.backends.torch.basis import DeviceBasis
from maxmargin.tiles.basis import Centers

MODELS = {
    "rbf": ApproximateSVC(n_centers=40, gamma=0.25),
    "laplacian": ApproximateSVR(n_centers=40, kernel=kernels.Laplacian(0.3)),
    "crowded": ApproximateSVR(n_centers=60, gamma=1e-3),
    "polynomial": ApproximateSVC(n_centers=20, kernel="poly", gamma=0.25, coef0=1),
}


def assert_same_bounds(ours, native):
    """They have the same centers, so each one's lower bound is under the other's upper bound."""
    first, second = ours.certificate_, native.certificate_
    np.testing.assert_array_equal(dense(ours.support_vectors_), dense(native.support_vectors_))
    assert first.status == second.status == "approximate"
    assert first.dual_objective <= second.primal_objective
    assert second.dual_objective <= first.primal_objective
    assert ours.shape_fit_ == native.shape_fit_


@on_each_device
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("form", [np.float32, sp.csr_array], ids=["streamed", "sparse"])
def test_reaches_the_native_optimum_with_no_pass_on_the_host(name, form, device, monkeypatch):
    (X, y), model = two_classes(2500), clone(MODELS[name]).set_params(random_state=0)
    X, native = form(X), clone(model)
    native.fit(X, y)
    with monkeypatch.context() as patch:
        patch.setattr(DeviceBasis, "rows_at_once", 2000)
        patch.setattr("maxmargin._arrays.CELLS_AT_ONCE", 10_000)
        for method in ("scores", "k_beta", "both"):
            patch.delattr(Centers, method)
        model.set_params(device=device).fit(X, y)
    assert_same_bounds(model, native)
    assert certify(model, X, y).primal_objective == pytest.approx(
        model.certificate_.primal_objective
    )
    there = getattr(model, "decision_function", model.predict)
    np.testing.assert_allclose(
        there(X[:50]), (model.set_params(device="cpu"), there(X[:50]))[1], atol=1e-6
    )


@on_each_device
@pytest.mark.parametrize("count", [300, 4000], ids=["batched", "by Newton"])
def test_probabilities_of_several_classes(count, device):
    X, y = two_classes(count)
    y = y + (X[:, 2] > 0)
    native = ApproximateSVC(n_centers=20, probability=True, random_state=0)
    ours = clone(native).set_params(device=device).fit(X, y)
    assert ("Newton" in ours.plan_.method) == (count > 300)
    assert_same_bounds(ours, native.fit(X, y))
    assert np.abs(ours.predict_proba(X[:200]) - native.predict_proba(X[:200])).mean() < 0.01


@when_fused
@pytest.mark.parametrize("first", range(0, 18, 6))
def test_no_bound_is_false_on_hostile_data(first, device):
    for seed in range(first, first + 6):
        assert false_bounds.judge(seed, "cuda" if device == "cuda" else "interpreted")[1] is None


def test_what_cannot_run_there_is_refused_before_centers_are_chosen(monkeypatch):
    monkeypatch.delattr("maxmargin.training.reduced_set_fit.centers_for")
    with pytest.raises(ValueError, match="only the host can call"):
        ApproximateSVC(kernel=lambda A, B: A @ B.T, device="torch-cpu").fit(*two_classes(50))


@on_each_device
def test_rows_that_do_not_fit_are_refused(device, monkeypatch):
    monkeypatch.setattr(Device, "free_bytes", lambda self: 2.0**23)
    with pytest.raises(ValueError, match=r"does not fit.*50,000 rows.*device='cpu'"):
        ApproximateSVC(n_centers=5, device=device).fit(*two_classes(50_000))
