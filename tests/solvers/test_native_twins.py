"""Each piece of logic that is written in C++ as well is pinned to its Python twin."""

import itertools
import math
from dataclasses import fields, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from maxmargin._native import engine
from maxmargin.backends.choice import factory_for
from maxmargin.backends.policy import Policy
from maxmargin.formulations.classification import CClassification, NuClassification
from maxmargin.formulations.data import Dataset
from maxmargin.formulations.linear import LinearClassification, LinearRegression
from maxmargin.formulations.novelty import EnclosingSphere, OneClass
from maxmargin.formulations.regression import EpsilonRegression, NuRegression, Regression
from maxmargin.kernels import RBF
from maxmargin.optim.certificate import relative_gap
from maxmargin.optim.control import Control
from maxmargin.optim.design import Design
from maxmargin.optim.duality import KKTReport, assess, intercept_costs
from maxmargin.solvers.linear.batched import BatchedLinearSolver, Budget
from maxmargin.solvers.linear.bounds import certify_l1, certify_l2
from maxmargin.solvers.smo.batched import BatchedSolver
from tests import problems

TOL = 1e-3
FORMULATIONS = [
    CClassification(),
    CClassification(C=1e-3),
    CClassification(C=math.inf),
    NuClassification(),
    EpsilonRegression(C=5),
    NuRegression(),
    OneClass(),
    EnclosingSphere(),
]


def dataset(is_regression):
    X, y = problems.task("SVR" if is_regression else "SVC")
    weight = np.random.default_rng(0).uniform(0.5, 2, len(y))
    return Dataset(X, y[:, None], weight) if is_regression else Dataset(X, y, weight, np.arange(2))


def batch_of_one(formulation):
    data = dataset(isinstance(formulation, Regression))
    data = replace(data, y=None, labels=None) if isinstance(formulation, OneClass) else data
    task, factory = formulation.task(data), factory_for(RBF(0.5), data.X, "cpu", Policy(2**20), 1)
    solver = BatchedSolver(factory.rows, factory.policy, 1)
    return solver, task.batch(np.arange(1), factory.rows.diagonal), factory


def test_the_relative_gap():
    values = [0.0, 1e-300, -1.0, 0.99, 1.0, math.inf, -math.inf, math.nan]
    for primal, dual in itertools.product(values, repeat=2):
        assert engine.relative_gap(primal=primal, dual=dual) == relative_gap(primal, dual)


@pytest.mark.parametrize("formulation", FORMULATIONS, ids=repr)
@pytest.mark.parametrize("max_iter", [0, 5, math.inf])
def test_a_batch_and_a_backend_give_the_same_kkt_report(formulation, max_iter):
    (solver, batch, factory), control = batch_of_one(formulation), Control(TOL, max_iter)
    solution, solved, *_ = solver.solve(batch, control, valid_kernel=True, shifted=True)
    backend = factory.load(solved.joined, control, 1)
    backend.verify()
    expected = assess(backend, TOL)
    for name in (each.name for each in fields(KKTReport)):
        (found,), wanted = getattr(solution.report, name), getattr(expected, name)
        if name in ("noise", "norm_error"):  # bounds on rounding, so far below any atol
            assert_allclose(found, wanted, rtol=1e-3, err_msg=name)
        else:
            assert_allclose(found, wanted, rtol=1e-9, atol=1e-11, err_msg=name)
    if expected.violation <= TOL:  # otherwise the general solver takes over
        costs = intercept_costs(backend, expected, TOL)
        assert_allclose(solution.intercept_costs[0], costs, rtol=1e-6, atol=1e-11)


@pytest.mark.parametrize(
    "formulation",
    [
        LinearClassification(),
        LinearClassification(loss="hinge"),
        LinearClassification(penalty="l1"),
        LinearClassification(multi_class="crammer_singer"),
        LinearRegression(epsilon=0.1),
        LinearRegression(epsilon=0.1, loss="squared_epsilon_insensitive"),
    ],
)
@pytest.mark.parametrize(("passes", "is_wide"), [(10**5, False), (2, False), (2, True)])
def test_the_linear_certificate_field_by_field(formulation, passes, is_wide):
    data = dataset(isinstance(formulation, LinearRegression))
    if getattr(formulation, "multi_class", "ovr") != "ovr":
        data = replace(data, y=data.y + (data.X[:, 0] > 0), labels=np.arange(3))
    task = formulation.task(data)
    design = Design.with_constant(task.X, 1.0, 1)
    budget = Budget(0, 0, passes, passes, newton_steps=200, is_wide=is_wide)
    solver = BatchedLinearSolver(design, budget, Control(TOL), 0, is_l1=task.is_l1)
    (w,), (beta,), ((_, violation, primal, dual),) = solver.solve(task.loss(np.zeros((1, 1), int)))
    certifier = certify_l1 if task.is_l1 else certify_l2
    expected = certifier(design, task.loss(0), w, beta, False).certificate
    assert_allclose(violation, expected.kkt_violation, atol=1e-11)
    assert_allclose(primal, expected.primal_objective, rtol=1e-11)
    assert_allclose(dual, expected.dual_objective, rtol=1e-11)
