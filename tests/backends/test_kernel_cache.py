"""What the kernel cache and the class pairs reuse must equal what would have been computed."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.metrics.pairwise import rbf_kernel

from maxmargin import SVC, SVR, NuSVC, NuSVR
from maxmargin.backends.choice import factory_for
from maxmargin.backends.cpu.products import CpuContext, Updater
from maxmargin.backends.policy import Policy
from maxmargin.kernels import RBF
from maxmargin.optim.control import Control
from maxmargin.tiles.native import ClassCache
from tests.problems import force_blocks

X = np.random.default_rng(0).normal(size=(210, 150))
GAMMA = 1 / 150
KERNEL = rbf_kernel(X, gamma=GAMMA)


@pytest.fixture(scope="module")
def kernel():
    return factory_for(RBF(GAMMA), X, "cpu", Policy(1e9), 1).rows


def updater_of(kernel, tiles, rows, class_cache=None):
    context = CpuContext(kernel, Control(1e-3), 2)
    context.class_cache = class_cache
    return Updater(context, tiles, rows, cached_rows=len(rows))


@pytest.mark.parametrize("cached", [0, 1, 77, 209, 210])
def test_a_working_set_computes_only_the_values_in_no_cached_row(kernel, cached):
    random, rows, tiles = np.random.default_rng(cached), np.arange(len(X)), kernel.float64()
    updater, held = updater_of(kernel, tiles, rows), random.permutation(rows)[:cached]
    updater.subtract_own(np.zeros(len(X)), held, np.ones(cached))
    positions = np.sort(random.permutation(rows)[:130])
    before = updater.context.profile.kernel_values
    gram = updater.gram(positions, tiles)
    np.testing.assert_allclose(gram[:, :130], KERNEL[np.ix_(positions, positions)], rtol=1e-13)
    np.testing.assert_array_equal(gram, tiles.gram(positions, 1))
    assert updater.context.profile.kernel_values - before == len(np.setdiff1d(positions, held)) ** 2


@pytest.mark.parametrize(("budget", "is_reused"), [(1e9, True), (0, False)])
def test_a_second_pair_reuses_the_rows_of_a_class_if_there_is_room(kernel, budget, is_reused):
    classes, tiles = np.split(np.arange(len(X)), [70, 120]), kernel.float64()
    class_cache, sources = ClassCache(tiles, classes, budget), np.array([3, 9, 60, 75])
    for other in classes[1:]:
        rows = np.concatenate([classes[0], other])
        updater, residual = updater_of(kernel, tiles, rows, class_cache), np.zeros(len(rows))
        updater.subtract_own(residual, sources, np.ones(4))
        np.testing.assert_allclose(-residual, KERNEL[np.ix_(rows, rows[sources])].sum(axis=1))
    assert updater.context.profile.kernel_values == 4 * len(rows) - is_reused * 3 * 70


def test_the_class_cache_gives_way_to_the_memory_that_pairs_pass_on(kernel):
    classes, tiles = np.split(np.arange(len(X)), [70, 120]), kernel.float64()
    class_cache = ClassCache(tiles, classes, 8 * (70**2 + 50**2 + 90**2 + 20 * 128))

    def values_computed(sources):
        updater = updater_of(kernel, tiles, np.arange(120), class_cache)
        residual = np.zeros(120)
        updater.subtract_own(residual, np.arange(sources), np.ones(sources))
        np.testing.assert_allclose(-residual, KERNEL[:120, :sources].sum(axis=1))
        return updater.context.profile.kernel_values

    # There is room for 20 of a pair's rows, however many pairs use it in turn.
    assert [values_computed(count) for count in (10, 10, 10, 10)] == [1200, 500, 500, 500]
    assert [values_computed(count) for count in (30, 10)] == [3600, 1200]


@pytest.mark.parametrize(
    "model", [SVC(C=3), SVC(C=1e4), NuSVC(nu=0.2), SVR(epsilon=0.4), NuSVR(nu=0.1)], ids=repr
)
def test_shrinking_to_a_matrix_from_the_cache_reaches_the_same_optimum(model, monkeypatch):
    force_blocks(monkeypatch, cache=True)
    rows = np.random.default_rng(1).normal(size=(400, 3))
    y, sizes, gathered = rows[:, 0] + rows[:, 1] ** 2 > 0.5, [], Updater.gathered
    monkeypatch.setattr(Updater, "gathered", lambda *a: sizes.append(len(a[1])) or gathered(*a))
    shrunken = clone(model).set_params(tol=1e-6).fit(rows, y).certificate_
    assert sizes
    whole = clone(model).set_params(tol=1e-6, shrinking=False).fit(rows, y).certificate_
    assert shrunken.status == whole.status == "optimal"
    np.testing.assert_allclose(shrunken.dual_objective, whole.dual_objective, rtol=1e-7)


def test_only_two_whole_classes_are_a_pair(kernel):
    classes, tiles = np.split(np.arange(9), [3, 5]), kernel.float64()
    class_cache = ClassCache(tiles, classes, 0)
    assert class_cache.serves(tiles, np.array([0, 1, 2, 5, 6, 7, 8]))
    for rows in ([0, 1, 2], [0, 1, 2, 5, 6, 7], [0, 2, 1, 3, 4], [1, 2, 3, 4], range(9)):
        assert not class_cache.serves(tiles, np.array(rows))


def test_sharing_the_class_cache_changes_no_bit(monkeypatch):
    force_blocks(monkeypatch, cache=True)
    y = np.arange(len(X)) % 5
    shared = SVC(C=3, n_jobs=2).fit(X, y)
    monkeypatch.setattr(ClassCache, "serves", lambda *_: False)
    alone = SVC(C=3, n_jobs=1).fit(X, y)
    assert shared.certificate_.status == "optimal"
    np.testing.assert_array_equal(shared.dual_coef_, alone.dual_coef_)
    np.testing.assert_array_equal(shared.intercept_, alone.intercept_)
