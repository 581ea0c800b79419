import itertools

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.exceptions import ConvergenceWarning

from maxmargin import SVC, SVDD, SVR, NuSVC, NuSVR, OneClassSVM, certify, regularization_path
from maxmargin.optim.control import Control

ESTIMATORS = [SVC(), NuSVC(nu=0.4), SVR(), NuSVR(), OneClassSVM(nu=0.3), SVDD(nu=0.3)]


def name(estimator):
    return type(estimator).__name__


def data(seed=0, rows=150):
    return make_classification(rows, 5, n_informative=3, n_classes=3, flip_y=0.1, random_state=seed)


def assert_same_optimum(one, other):
    for a, b in zip(one.certificate_.parts, other.certificate_.parts, strict=True):
        assert a.status == b.status == "optimal"
        rounding = 1e-11 * abs(a.dual_objective)
        assert abs(a.dual_objective - b.dual_objective) <= a.duality_gap + b.duality_gap + rounding


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=name)
def test_any_sequence_of_changes_ends_at_the_cold_optimum(estimator, seed):
    random, (X, y) = np.random.default_rng(seed), data(seed)
    warm = clone(estimator).set_params(warm_start=True, tol=1e-6, coef0=1)
    for _ in range(10):
        choices = {
            "C": 10 ** random.uniform(-1, 2),
            "nu": random.uniform(0.3, 0.5),
            "epsilon": random.uniform(0, 0.5),
            "gamma": 10 ** random.uniform(-1, 0),
            "kernel": str(random.choice(["rbf", "poly"])),
        }
        known = warm.get_params()
        warm.set_params(
            **{k: v for k, v in choices.items() if k in known and random.random() < 0.5}
        )
        rows = random.integers(100, 151)
        weight = random.integers(0, 4, rows) if random.random() < 0.5 else None
        labels = np.minimum(y[:rows], random.integers(1, 3))
        warm.fit(X[:rows], labels, weight)
        assert_same_optimum(warm, clone(warm).fit(X[:rows], labels, weight))


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=name)
def test_an_unchanged_fit_has_next_to_nothing_to_do(estimator):
    X, y = data()
    weight = np.random.default_rng(0).uniform(0.5, 2, len(y))
    model = clone(estimator).set_params(warm_start=True).fit(X, y, weight)
    cold = np.sum(model.n_iter_)
    assert np.sum(model.fit(X, y, weight).n_iter_) <= cold / 10


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=name)
def test_appended_rows_cost_less_than_a_cold_fit(estimator):
    X, y = data(rows=500)
    warm = clone(estimator).set_params(warm_start=True, gamma=0.05).fit(X[:495], y[:495])
    assert np.sum(warm.fit(X, y).n_iter_) < np.sum(clone(warm).fit(X, y).n_iter_)


def test_a_stiff_linear_problem_with_new_rows_takes_no_more_steps_than_a_cold_fit():
    X, y = make_classification(6000, 10, flip_y=0.2, random_state=0)
    warm = SVC(kernel="linear", C=100, warm_start=True).fit(X[:4000], y[:4000]).fit(X, y)
    cold = clone(warm).fit(X, y)
    assert_same_optimum(warm, cold)
    assert warm.n_iter_ <= cold.n_iter_


@pytest.mark.parametrize("dropped", range(3))
def test_a_pair_is_found_again_when_the_classes_change(dropped):
    X, y = data()
    model = SVC(warm_start=True, gamma=0.2).fit(X, y)
    assert model.fit(X, y, y != dropped).n_iter_[0] <= 2
    assert model.fit(X, y).n_iter_[2 - dropped] <= 2


def test_to_and_from_the_hard_margin():
    X, y = data(rows=60)
    warm = SVC(warm_start=True, gamma=1.0, tol=1e-6)
    for C in (1.0, np.inf, np.inf, 0.5):
        assert_same_optimum(warm.set_params(C=C).fit(X, y), clone(warm).fit(X, y))


@pytest.mark.parametrize(
    "estimator",
    [SVC(), SVC(kernel="linear", class_weight="balanced"), SVC(cache_size=1e-3), SVR(), NuSVR()],
    ids=repr,
)
def test_a_path_holds_the_cold_models(estimator):
    X, y = data()
    estimator, weight = clone(estimator).set_params(tol=1e-8), np.arange(len(y)) % 3
    path = regularization_path(estimator, X, y, [3, 0.1, 30, 0.7, 3], sample_weight=weight)
    for C, model, objective, count in zip(*vars(path).values(), strict=True):
        cold = clone(estimator).set_params(C=C).fit(X, y, weight)
        assert model.get_params() == cold.get_params()
        assert_same_optimum(model, cold)
        assert objective == pytest.approx(cold.certificate_.primal_objective, rel=1e-6)
        assert count == len(cold.support_)
        np.testing.assert_allclose(model.predict(X), cold.predict(X), atol=1e-5)
    assert not hasattr(estimator, "support_")


def test_a_path_takes_fewer_steps_than_cold_fits():
    models, cold = [], []
    for seed in range(5):  # one data set's counts move by several percent with the last bits
        X, y = data(seed, rows=600)
        path = regularization_path(SVC(gamma=0.01), X, y, np.logspace(-1, 1, 5)).models
        models += path
        cold += [clone(model).fit(X, y) for model in path]
    assert sum(m.n_iter_.sum() for m in models) < sum(m.n_iter_.sum() for m in cold) / 1.5


def test_a_path_of_many_blocks_is_certified_by_an_independent_check():
    X, y = make_classification(2600, 5, flip_y=0.1, random_state=0)
    for model in regularization_path(SVC(), X, y, [0.1, 0.3, 30, 3000]).models:
        found = certify(model, X, y)
        assert found.status == model.certificate_.status == "optimal"
        assert found.dual_objective == pytest.approx(model.certificate_.dual_objective, rel=1e-9)


def test_a_path_that_runs_out_of_time_keeps_its_progress(monkeypatch):
    calls = itertools.count()
    monkeypatch.setattr(Control, "out_of_time", lambda self: next(calls) > 20)
    X, y = make_classification(2600, 5, flip_y=0.1, random_state=0)
    with pytest.warns(ConvergenceWarning, match="max_time"):
        short = regularization_path(SVC(), X, y, [10]).models[0].certificate_
    monkeypatch.undo()
    best = SVC(C=10).fit(X, y).certificate_
    assert 0 < short.dual_objective < best.dual_objective < short.primal_objective


def test_a_path_refuses_bad_arguments():
    with pytest.raises(TypeError, match="SVC, SVR or NuSVR"):
        regularization_path(NuSVC(), *data(), [1])
    with pytest.raises(ValueError, match="above 0"):
        regularization_path(SVC(), *data(), [1, 0])
