"""What the kernel cache and the class pairs reuse must equal what would have been computed."""

import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

from maxmargin import SVC
from maxmargin.backends.choice import factory_for
from maxmargin.backends.cpu.class_pairs import ClassRows
from maxmargin.backends.cpu.products import CpuContext, Updater
from maxmargin.backends.policy import Policy
from maxmargin.kernels import RBF
from maxmargin.optim.control import Control
from tests.problems import force_blocks

X = np.random.default_rng(0).normal(size=(210, 150))
GAMMA = 1 / 150
KERNEL = rbf_kernel(X, gamma=GAMMA)


@pytest.fixture(scope="module")
def kernel():
    return factory_for(RBF(GAMMA), X, "cpu", Policy(1e9), 1).rows


def updater_of(kernel, tiles, rows, class_rows=None):
    context = CpuContext(kernel, Control(1e-3), 2)
    context.class_rows = class_rows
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
    class_rows, sources = ClassRows(classes, budget), np.array([3, 9, 60, 75])
    for other in classes[1:]:
        rows = np.concatenate([classes[0], other])
        updater, residual = updater_of(kernel, tiles, rows, class_rows), np.zeros(len(rows))
        updater.subtract_own(residual, sources, np.ones(4))
        np.testing.assert_allclose(-residual, KERNEL[np.ix_(rows, rows[sources])].sum(axis=1))
    assert updater.context.profile.kernel_values == 4 * len(rows) - is_reused * 3 * 70


def test_only_two_whole_classes_are_a_pair():
    classes = np.split(np.arange(9), [3, 5])
    class_rows = ClassRows(classes, 0)
    assert class_rows.is_pair(np.array([0, 1, 2, 5, 6, 7, 8]))
    for rows in ([0, 1, 2], [0, 1, 2, 5, 6, 7], [0, 2, 1, 3, 4], [1, 2, 3, 4], range(9)):
        assert not class_rows.is_pair(np.array(rows))


def test_sharing_class_rows_changes_no_bit(monkeypatch):
    force_blocks(monkeypatch, cache=True)
    y = np.arange(len(X)) % 5
    shared = SVC(C=3, n_jobs=2).fit(X, y)
    monkeypatch.setattr(ClassRows, "is_pair", lambda *_: False)
    alone = SVC(C=3, n_jobs=1).fit(X, y)
    assert shared.certificate_.status == "optimal"
    np.testing.assert_array_equal(shared.dual_coef_, alone.dual_coef_)
    np.testing.assert_array_equal(shared.intercept_, alone.intercept_)
