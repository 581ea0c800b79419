"""Large ν problems and novelty detectors: their start, their goal, and the work that they take."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import svm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from maxmargin import SVDD, SVR, NuSVC, NuSVR, OneClassSVM, certify
from maxmargin.backends.cpu.backend import CpuBackend
from maxmargin.estimators.base import model_of
from maxmargin.solvers.smo import greedy_start
from maxmargin.training import plan

ROWS = 3000


def noisy_classes(width=6):
    random = np.random.default_rng(0)
    X = random.normal(size=(ROWS, width))
    return X, X[:, 0] + X[:, 1] ** 2 + 0.3 * random.normal(size=ROWS) > 1


def kernel_values(model):
    return model_of(model).diagnostics.profile.kernel_values


@pytest.mark.parametrize(
    "model",
    [NuSVC(nu=0.4), OneClassSVM(nu=0.3, kernel="poly", coef0=1), SVDD(nu=0.3, kernel="poly")],
    ids=repr,
)
@pytest.mark.parametrize("spread", [0, 2])
def test_a_greedy_start_reaches_the_same_optimum_with_less_work(model, spread, monkeypatch):
    X, y = noisy_classes()
    weight = np.exp(spread * np.random.default_rng(1).uniform(-1, 1, ROWS))
    greedy = clone(model).fit(X, y, sample_weight=weight)
    monkeypatch.setattr(plan, "_suits_greedy_start", lambda *_: False)
    plain = clone(model).fit(X, y, sample_weight=weight)
    assert (greedy.plan_.start, plain.plan_.start) == ("greedy", "zero")
    assert certify(greedy, X, y, sample_weight=weight).status == "optimal"
    assert_allclose(greedy.certificate_.dual_objective, plain.certificate_.dual_objective, 1e-5)
    assert kernel_values(greedy) < 0.9 * kernel_values(plain)


@pytest.mark.parametrize("nu", [1e-4, 0.999, 1.0])
def test_a_greedy_start_fills_any_sum(nu):
    X, _ = noisy_classes()
    model = OneClassSVM(nu=nu, cache_size=50).fit(X)
    assert (model.plan_.start, model.certificate_.status) == ("greedy", "optimal")
    assert_allclose(model.dual_coef_.sum(), nu * ROWS, rtol=1e-12)


@pytest.mark.parametrize("work_per_call", [0, np.inf], ids=["cut short", "finished"])
def test_a_greedy_start_that_runs_out_of_time_is_feasible(work_per_call, monkeypatch):
    monkeypatch.setattr(greedy_start, "WORK_PER_CALL", work_per_call)
    X, _ = noisy_classes()
    with pytest.warns(ConvergenceWarning):
        model = OneClassSVM(nu=0.4, max_time=1e-9).fit(X)
    assert (model.plan_.start, model.certificate_.status) == ("greedy", "time_limit")
    assert_allclose(model.dual_coef_.sum(), 0.4 * ROWS, rtol=1e-12)
    assert model.dual_coef_.max() <= 1


def test_a_margin_that_the_start_overstates_costs_no_verification(monkeypatch):
    calls, verify = [], CpuBackend.verify
    monkeypatch.setattr(CpuBackend, "verify", lambda self: calls.append(1) or verify(self))
    monkeypatch.setattr(plan, "_suits_greedy_start", lambda *_: False)
    model = NuSVC(nu=0.3).fit(*noisy_classes(40))
    assert (model.certificate_.status, len(calls)) == ("optimal", 1)


@pytest.mark.parametrize(
    ("width", "params"),
    [(6, {}), (120, {}), (120, {"cache_size": 10})],
    ids=["no cache", "cached", "evicting"],
)
def test_nu_regression_computes_a_row_once_for_its_two_variables(width, params):
    X, _ = noisy_classes(width)
    y = np.sin(X[:, 0]) + X[:, 1]
    model = NuSVR(**params).fit(X, y)
    assert certify(model, X, y).status == "optimal"
    assert_allclose(model.predict(X[:99]), svm.NuSVR().fit(X, y).predict(X[:99]), atol=5e-3)
    same = SVR(epsilon=model.epsilon_, **params).fit(X, y)
    assert kernel_values(model) < 1.5 * kernel_values(same)
