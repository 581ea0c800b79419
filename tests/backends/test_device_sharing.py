"""Class pairs and folds that share a device's launches."""

import threading

import numpy as np
import pytest
from sklearn.base import clone

from maxmargin import SVC, SVCCV, SVRCV, NuSVC
from tests.backends.torch.devices import assert_same_optimum, two_classes, when_fused
from tests.backends.torch.places import force_device_blocks
from tests.problems import use_thresholds

# isort: split
from maxmargin.backends.torch import backend, launch_batcher

pytestmark = when_fused


@pytest.fixture
def batches(device, monkeypatch):
    """How many requests each call served. Small problems take the way of large ones."""
    force_device_blocks(monkeypatch)
    use_thresholds(monkeypatch, one_working_set=24)
    sizes, serve = [], launch_batcher.LaunchBatcher._serve
    monkeypatch.setattr(
        launch_batcher.LaunchBatcher,
        "_serve",
        lambda *own: (sizes.append(len(own[1])), serve(*own)),
    )
    return sizes


def five_classes(count=150):
    X, _ = two_classes(count)
    return X, np.argsort(np.argsort(X[:, 0] + X[:, 1] ** 2)) * 5 // count


@pytest.mark.parametrize("model", [SVC(C=3), NuSVC(nu=0.3)], ids=repr)
def test_pairs_share_their_launches_and_no_bit_changes(model, device, batches, monkeypatch):
    X, y = five_classes()
    together = clone(model).set_params(device=device, n_jobs=2).fit(X, y)
    assert np.mean(batches) > 2
    assert_same_optimum(together, clone(model).fit(X, y))
    monkeypatch.setattr(backend, "_MOST_WORKERS", 1)
    alone = clone(together).set_params(n_jobs=1).fit(X, y)
    np.testing.assert_array_equal(together.dual_coef_, alone.dual_coef_)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_checkpoint_of_pairs_in_parallel(threads, device, batches, tmp_path):
    X, y = five_classes(100)
    model = SVC(device=device, n_jobs=threads, checkpoint=tmp_path / "fit", checkpoint_interval=0)
    assert_same_optimum(model.fit(X, y), SVC().fit(X, y))


def test_a_failure_in_one_pair_ends_them_all(device, batches, monkeypatch):
    from maxmargin.backends.torch.backend import DeviceBackend

    calls, update, before = iter(range(10**6)), DeviceBackend.update, threading.active_count()

    def failing(*arguments):
        if next(calls) == 7:
            raise MemoryError
        update(*arguments)

    monkeypatch.setattr(DeviceBackend, "update", failing)
    with pytest.raises(MemoryError):
        SVC(device=device).fit(*five_classes())
    assert threading.active_count() <= before


@pytest.mark.parametrize(("search", "classes"), [(SVCCV, 2), (SVCCV, 3), (SVRCV, 5)])
def test_folds_share_their_launches(search, classes, device, batches):
    X, y = five_classes(90)
    model = search(Cs=[0.5, 4], gammas=[0.3], cv=3, tol=1e-4)
    native = clone(model).fit(X, y % classes).cv_results_
    ours = model.set_params(device=device).fit(X, y % classes).cv_results_
    assert max(batches) > 1
    for fold in range(3):
        name = f"split{fold}_test_score"
        np.testing.assert_allclose(ours[name], native[name], atol=1e-3)


def test_small_pairs_go_to_the_host_and_a_large_one_stays(device, monkeypatch):
    loaded, load = [], backend.TorchBackendFactory.load
    monkeypatch.setattr(
        backend.TorchBackendFactory,
        "load",
        lambda *own: (loaded.append(own[1].size), load(*own))[1],
    )
    X, y = two_classes(2240)
    y[:40] = 2 + np.arange(40) % 4
    model = SVC(device=device).fit(X, y)
    assert loaded == [2200]
    assert_same_optimum(model, SVC().fit(X, y))


@pytest.mark.parametrize("classes", [2, 5])
def test_predictions_in_float32_are_those_of_float64(classes, device, batches):
    from maxmargin.model.device import on_device

    X, y = five_classes()
    model = SVC(C=10).fit(X, y % classes)
    # Between two rows that are predicted differently, bisection finds one on the boundary.
    low, high = X[:60], X[60:120]
    for _ in range(30):
        is_low = (model.predict(middle := (low + high) / 2) == model.predict(low))[:, None]
        low, high = np.where(is_low, middle, low), np.where(is_low, high, middle)
    new, expansion = np.r_[low, high, X], model._fitted.expansion
    expected, exact = model.predict(new), expansion.scores(new, 1).T
    rough, error = on_device(expansion, device, len(new)).float32_scores(new, 1)
    assert abs(rough - exact).max() > 1e-9
    assert (abs(rough - exact) <= error).all()
    assert error.max() < 0.01
    np.testing.assert_array_equal(model.set_params(device=device).predict(new), expected)
