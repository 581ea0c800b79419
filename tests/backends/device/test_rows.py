"""Kernel values on a device, against the native tiles."""

import numpy as np
import pytest
import scipy.sparse as sp

from maxmargin import kernels as k
from maxmargin.tiles.expression import Program
from tests.backends.device.devices import on_each_device

# isort: split
from maxmargin.backends.device import Device, DeviceRows
from maxmargin.backends.device.cache import RowCache

KERNELS = [
    k.Linear(),
    k.RBF(0.3),
    k.RBF(1e4),
    k.Polynomial(3, 0.2, 1),
    k.Sigmoid(0.1, -0.5),
    k.Laplacian(0.2),
    k.Matern(1.5, 0.5),
    k.Matern(1.5, 2.5),
    k.RationalQuadratic(1.2, 0.7),
    k.Periodic(2.0, 3.0),
    k.ChiSquared(),
    k.Intersection(),
    k.Tanimoto(),
    k.Normalized(k.Polynomial(2)),
    2 * k.RBF(0.1) * k.OnColumns(k.Linear(), [0, 3]) + k.Exp(0.1 * k.Linear()) ** 2,
]


def bound(kernel, X, device):
    return DeviceRows(Program(kernel._lower()), X, Device(device))


def samples(count, seed):
    random = np.random.default_rng(seed)
    X = random.random((count, 9)) * (random.random((count, 9)) < 0.6)
    X[0], X[1] = 0, X[2]
    return X


@on_each_device
@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
@pytest.mark.parametrize("own", [np.asarray, sp.csr_array], ids=["dense", "sparse"])
def test_values_match_the_native_ones(kernel, own, device):
    X, others = samples(40, 0), samples(30, 1)
    X[:, [3, 7]] = 0  # columns that only the new samples use
    rows = bound(kernel, own(X), device)
    rows.cells = 500  # several tiles, the last one short
    link, everyone = rows.device, rows.device.arange(40)
    amounts = np.random.default_rng(2).normal(size=40)
    values, noise = map(link.get, rows.product(everyone, link.put(amounts), everyone))
    np.testing.assert_allclose(values, kernel(X) @ amounts, rtol=1e-11, atol=1e-12)
    assert (noise >= 0).all()
    assert 0 < noise.max() < 1e-9
    for form in (np.asarray, sp.csr_array):
        matrix = link.get(rows.sums_at(form(others), link.put(np.eye(40))))
        np.testing.assert_allclose(matrix, kernel(others, X), rtol=1e-11, atol=1e-13)


@on_each_device
def test_distant_clusters_and_an_outlier_lose_no_digits(device):
    X = np.random.default_rng(0).normal(size=(30, 3))
    X[20:] += 1e6
    X[0] = 1e14
    rows = bound(k.RBF(0.5), X, device)
    gram = rows.device.zeros(30, 30)
    rows.store(rows.device.arange(30), gram)
    truth = np.exp(-0.5 * ((X[:, None] - X) ** 2).sum(axis=2))
    np.testing.assert_allclose(rows.device.get(gram), truth, atol=1e-9)


@on_each_device
def test_the_cache_gives_true_rows_and_drops_the_least_recent(device):
    X = samples(700, 0)
    kernel = k.Laplacian(0.3)
    rows, truth = bound(kernel, X, device), kernel(X)
    cache = RowCache(rows, rows.device.arange(700), budget=8 * 700 * 512)
    for first, last, new in [(0, 400, 400), (300, 600, 200), (100, 200, 0), (0, 350, 88)]:
        tiles, computed = cache.fetch(np.arange(first, last))
        values = np.hstack([rows.device.get(tile) for _, _, tile in tiles])
        np.testing.assert_allclose(values, truth[first:last], rtol=1e-12)
        assert computed == new


@on_each_device
def test_tiles_shrink_with_the_free_memory(device, monkeypatch):
    X = samples(100, 0)
    roomy = bound(k.RBF(), X, device).cells
    monkeypatch.setattr(Device, "free_bytes", lambda self: 25e6)
    tight = bound(k.RBF(), X, device).cells
    assert tight < roomy
    assert 8 * 8 * tight < 25e6 / 2
