"""What a fit does once `max_time` has passed, on a clock that only its work moves."""

import time

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

import maxmargin
from maxmargin import SVC, SVR, NuSVC, NuSVR, certify, regularization_path
from maxmargin.backends.cpu.factory import CpuBackendFactory
from maxmargin.solvers.smo.trainer import Trainer
from tests import oracle
from tests.problems import KERNEL_ESTIMATORS, blobs, force_blocks, force_general, scores, task


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(time, "monotonic", clock := Clock())
    return clock


@pytest.fixture
def timed_by_clock(clock, monkeypatch):
    """Durations are read from the same clock, which rises strictly, as a real one does."""
    monkeypatch.setattr(
        time, "perf_counter", lambda: setattr(clock, "now", clock() + 1e-9) or clock()
    )


@pytest.fixture
def second_per_problem(clock, monkeypatch):
    force_general(monkeypatch)
    load = CpuBackendFactory.load

    def slow_load(*arguments):
        clock.now += 1
        return load(*arguments)

    monkeypatch.setattr(CpuBackendFactory, "load", slow_load)
    return clock


def many_problems(model):
    X, y = blobs(160, 8)
    return X, (y if isinstance(model, SVC | NuSVC) else np.sin(X[:, :1] * np.arange(1, 29)) + 5)


@pytest.mark.parametrize("make", [SVC, NuSVC, SVR, NuSVR])
def test_no_problem_is_begun_once_time_is_up(make, second_per_problem, tmp_path):
    model = make(max_time=5.5, n_jobs=1)
    X, y = many_problems(model)
    with pytest.warns(ConvergenceWarning, match="Of its 28 problems, 23 took no step"):
        model.fit(X, y)
    assert second_per_problem.now == 6
    parts, best = model.certificate_.parts, make().fit(X, y).certificate_.parts
    assert [part.status for part in parts] == ["optimal"] * 5 + ["time_limit"] * 23
    assert parts[:5] == best[:5]
    for part, optimum in zip(parts[5:], best[5:], strict=True):
        assert part.dual_objective <= optimum.dual_objective <= part.primal_objective
    statuses = [part.status for part in certify(model, X, y).parts]
    assert statuses.count("optimal") == 5
    maxmargin.save(model, tmp_path / "model")
    loaded = maxmargin.load(tmp_path / "model")
    assert loaded.certificate_ == model.certificate_
    assert np.isfinite(scores(model, X)).all()
    assert_allclose(scores(loaded, X), scores(model, X))


@pytest.mark.parametrize("make", [SVC, NuSVC])
@pytest.mark.parametrize("probability", [True, "calibrated"])
def test_a_pair_that_was_not_begun_has_even_odds(make, probability, second_per_problem):
    model = make(max_time=5.5, n_jobs=1, probability=probability, random_state=0)
    X, y = many_problems(model)
    with pytest.warns(ConvergenceWarning):
        model.fit(X, y)
    assert model.probA_.shape == model.probB_.shape == (28,)
    assert not model.probB_[6:].any()
    assert not model.set_params(decision_function_shape="ovo").decision_function(X)[:, 6:].any()
    assert_allclose(model.predict_proba(X).sum(axis=1), 1)


@pytest.mark.parametrize("memory", ["warm_start", "checkpoint"])
def test_earlier_work_is_kept_when_no_time_is_left(memory, tmp_path):
    model = SVC(**{memory: True if memory == "warm_start" else tmp_path / "file"})
    X, y = many_problems(model)
    before = model.fit(X, y).decision_function(X)
    assert_allclose(model.set_params(max_time=1e-9).fit(X, y).decision_function(X), before)


@pytest.mark.parametrize("make", [SVC, SVR, NuSVR])
@pytest.mark.parametrize("limit", [5.5, 28.5])
def test_a_path_carries_its_last_fits_forward(make, limit, clock, monkeypatch):
    force_general(monkeypatch)
    solve = Trainer.solve

    def slow_solve(*arguments):
        fit = solve(*arguments)
        clock.now += 1
        return fit

    monkeypatch.setattr(Trainer, "solve", slow_solve)
    model = make(max_time=limit, n_jobs=1)
    X, y = many_problems(model)
    if make is SVC:
        model.set_params(decision_function_shape="ovo")
    with pytest.warns(ConvergenceWarning):
        first, _, last = regularization_path(model, X, y, [1, 2, 4]).models
    assert clock.now <= limit + 3
    assert_allclose(scores(last, X)[:, 1:], scores(first, X)[:, 1:])
    assert certify(last, X, y).kkt_violation <= last.certificate_.kkt_violation


def test_a_batched_path_starts_from_its_last_fits_once_time_is_up(clock, monkeypatch):
    solve_all = Trainer.solve_all

    def slow_solve_all(*arguments, **options):
        fits = solve_all(*arguments, **options)
        clock.now += 10
        return fits

    monkeypatch.setattr(Trainer, "solve_all", slow_solve_all)
    X, y = many_problems(model := SVC(max_time=5, n_jobs=1))
    with pytest.warns(ConvergenceWarning):
        first, last = regularization_path(model, X, y, [1, 4]).models
    assert (first.certificate_.status, last.certificate_.status) == ("optimal", "time_limit")
    assert last.score(X, y) > first.score(X, y) - 0.05
    assert certify(last, X, y).kkt_violation <= last.certificate_.kkt_violation * (1 + 1e-9)


def slow_gaussian(clock, n):
    """The whole matrix takes 100 seconds."""

    def kernel(A, B):
        clock.now += 100 * len(A) * len(B) / n**2
        return oracle.gram({"gamma": 0.5}, A, B)

    return kernel


@pytest.mark.parametrize("name", KERNEL_ESTIMATORS)
@pytest.mark.parametrize("limit", [8, 25, 40])
@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.usefixtures("timed_by_clock")
def test_a_slow_function_is_abandoned_with_a_feasible_model(
    name, limit, blocks, clock, monkeypatch
):
    if blocks:
        force_blocks(monkeypatch, cache=True)
    (X, y), make = task(name, n=600), getattr(maxmargin, name)
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = make(kernel=slow_gaussian(clock, 600), max_time=limit).fit(X, y)
    # SVDD must have the diagonal, whatever the time.
    assert clock.now <= max(1.1 * limit + 0.5, 12 * (name == "SVDD"))
    found, truth = model.certificate_, certify(model, X, y)
    assert truth.kkt_violation <= found.kkt_violation + 1e-9
    assert found.dual_objective <= truth.dual_objective + 1e-9


@pytest.mark.usefixtures("timed_by_clock")
@pytest.mark.parametrize("name", KERNEL_ESTIMATORS)
def test_a_limit_far_beyond_a_function_s_time_changes_nothing(name, clock):
    (X, y), make = task(name, n=600), getattr(maxmargin, name)
    free, limited = (make(kernel=slow_gaussian(clock, 600), max_time=t) for t in (None, 2000))
    np.testing.assert_array_equal(limited.fit(X, y).dual_coef_, free.fit(X, y).dual_coef_)


@pytest.mark.usefixtures("timed_by_clock")
def test_the_steps_before_a_slow_function_is_abandoned_are_kept(clock):
    X, y = blobs(1000, spread=1.5)
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = SVC(kernel=slow_gaussian(clock, 1000), max_time=35).fit(X, y)
    assert model.n_iter_[0] > 0
    assert model.score(X, y) > 0.8 * SVC(gamma=0.5).fit(X, y).score(X, y)
