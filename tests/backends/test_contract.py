"""What every backend owes the solver, checked against the whole kernel matrix."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from maxmargin import SVC
from maxmargin.backends.choice import factory_for
from maxmargin.backends.policy import Policy
from maxmargin.estimators.base import parts_of
from maxmargin.kernels import RBF
from maxmargin.kernels.base import bind
from maxmargin.optim import duals
from maxmargin.optim.control import Control
from maxmargin.solvers.smo.block_smo import BlockSMO
from maxmargin.solvers.smo.solve import solve_by
from tests.backends.torch.places import device_for
from tests.clusters import client  # noqa: F401

ROWS, GAMMA = 2600, 0.4
NONE = np.empty(0, dtype=np.int64)
X = np.random.default_rng(0).normal(size=(ROWS, 3))
Y = np.sin(X[:, 0]) + X[:, 1] + np.random.default_rng(1).normal(size=ROWS) / 8


@cache
def gram():
    return np.exp(-GAMMA * cdist(X, X, "sqeuclidean"))


def formulate(name):
    rows, weight = np.arange(ROWS), 1.0 + np.arange(ROWS) % 3
    if name == "classification":
        return duals.classification(rows, np.sign(Y), weight, 1.0)
    if name == "regression":
        return duals.regression(rows, Y, weight, 1.0, 0.3)
    return duals.nu_classification(rows, np.sign(Y), weight, 0.2)


def on_worker(name, test, communicator, numbers):
    """Run a test on every worker in step, each with some of the rows."""
    from maxmargin.distributed.rows import Rows
    from maxmargin.distributed.smo.backend import ClusterBackend, Shard

    problem, rows = formulate(name), Rows(numbers, X[numbers], Y[numbers], Y[numbers])
    settings = parts_of(SVC(kernel=RBF(GAMMA)))[1]
    shard = Shard(communicator, rows, settings, bind(RBF(GAMMA), rows.X, 1))
    own = replace(problem.take(numbers), rows=np.arange(len(numbers)))
    test(SpreadCase(ClusterBackend.on(shard, own, np.zeros(own.size)), problem, gram()))


@dataclass
class Case:
    backend: Any
    problem: Any
    gram: np.ndarray

    def truth(self):
        """β and its residuals, in the order of the problem."""
        beta = self.backend.coefficients()
        return beta, self.problem.target - self.gram @ beta

    def extremes(self):
        """The highest up gradient and the lowest low gradient of each group."""
        (beta, residual), problem = self.truth(), self.problem
        up = residual - problem.epsilon * np.where(beta >= 0, 1, -1)
        low = residual - problem.epsilon * np.where(beta > 0, 1, -1)
        groups = [problem.upper > 0, problem.upper <= 0] if problem.split else [True]
        return [
            (up[g & (beta < problem.upper)].max(), low[g & (beta > problem.lower)].min())
            for g in groups
        ]

    def assert_consistent(self, tolerance):
        """The backend numbers the variables as it likes, so their residuals are sorted."""
        parts = np.array_split(np.arange(ROWS), 10)
        residuals = [self.backend.working_set_problem(part).residual for part in parts]
        expected = np.sort(self.truth()[1])
        np.testing.assert_allclose(np.sort(np.concatenate(residuals)), expected, atol=tolerance)

    def size(self):
        return self.backend.size

    def shrunk(self, working_set):
        return self.backend.shrink(working_set)

    def smo(self):
        return BlockSMO(Control(1e-3), True, np.inf)

    def run_smo(self, violation):
        self.smo().run(self.backend, violation)


class SpreadCase(Case):
    """One worker's view of a cluster's backend."""

    def truth(self):
        beta = self.backend.at_rows(self.backend.beta, np.arange(ROWS))
        return beta, self.problem.target - self.gram @ beta

    def assert_consistent(self, tolerance):
        residual = self.backend.at_rows(self.backend.residual, np.arange(ROWS))
        np.testing.assert_allclose(residual, self.truth()[1], atol=tolerance)

    def size(self):
        return self.backend.total_size

    def shrunk(self, working_set):
        active = self.backend.active_set(working_set)
        return self.backend.shrunk(active, sum(self.backend.shard.communicator.gather(len(active))))

    def smo(self):
        from maxmargin.distributed.smo.rounds import ClusterSMO

        return ClusterSMO(Control(1e-3), 0)


FORMULATIONS = ["classification", "regression", "nu"]


@pytest.fixture(params=["native", "plain", "interpreted", "cuda"])
def where(request):
    return request.param


@pytest.fixture(params=FORMULATIONS)
def case(request, where, monkeypatch):
    problem = formulate(request.param)
    factory = factory_for(RBF(GAMMA), X, device_for(where, monkeypatch), Policy(200 * 2**20), 1)
    backend = factory.load(problem, Control(1e-3), 1)
    assert backend.precise == (where == "plain")
    return Case(backend, problem, gram())


def test_it_starts_where_the_problem_does(case):
    backend, problem = case.backend, case.problem
    assert (case.size(), backend.kind, backend.epsilon) == (ROWS, problem.kind, problem.epsilon)
    assert backend.largest_diagonal == pytest.approx(1.0)
    assert backend.largest_target == np.abs(problem.target).max()
    np.testing.assert_array_equal(case.truth()[0], problem.start)
    case.assert_consistent(1e-3)


def test_verified_residuals_of_repeated_rows_are_within_their_errors(where, monkeypatch):
    size, device = 240 if where == "interpreted" else 3000, device_for(where, monkeypatch)
    two, coefficient = 0.3 * X[:2], 0.7
    policy, problem = Policy(2**27), duals.one_class(np.arange(size), np.ones(size), 0.5)
    factory = factory_for(RBF(1.0), two.repeat(size // 2, axis=0), device, policy, 1).in_float64()
    backend = factory.load(replace(problem, start=np.full(size, coefficient)), Control(1e-12), 1)
    backend.verify()
    between = np.exp(-np.square(np.diff(two.astype(np.longdouble), axis=0)).sum())
    found, exact = backend.snapshot(), -(1 + between) * coefficient * size / 2
    assert (np.abs(found.residual - exact) <= found.error).all()
    assert (found.error <= 1e-14 * abs(exact)).all()


def test_a_working_set_holds_the_kept_variables_and_the_worst_pair(case):
    case.run_smo(0.5)
    kept = np.array([2000, 5, 1300])
    working_set = case.backend.select_working_set(64, kept)
    assert set(kept) <= set(working_set.variables)
    assert 32 <= len(set(working_set.variables)) == len(working_set.variables) <= 128
    residuals = case.backend.working_set_problem(working_set.variables).residual
    for group, ends in enumerate(case.extremes()):
        found = working_set.max_up[group], working_set.min_low[group]
        assert found == pytest.approx(ends, abs=1e-3)
        for end in found:
            assert np.abs(np.abs(residuals - end) - case.problem.epsilon).min() < 1e-6


def test_an_update_moves_every_residual_by_the_kernel_of_its_block(case):
    backend = case.backend
    variables = backend.select_working_set(64, NONE).variables
    block = backend.working_set_problem(variables)
    residual, before = block.residual.copy(), block.beta.copy()
    block.beta[:] = 0.3 * block.lower + 0.6 * block.upper
    expected = residual - np.array(block.gram)[:, : len(variables)] @ (block.beta - before)
    np.testing.assert_array_equal(backend.working_set_problem(variables).beta, before)
    backend.update(variables, block.beta)
    after = backend.working_set_problem(variables)
    np.testing.assert_array_equal(after.beta, block.beta)
    np.testing.assert_allclose(after.residual, expected, atol=1e-3)
    case.assert_consistent(1e-3)


def test_the_error_bounds_are_safe_before_a_check_and_sharp_after_it(case):
    case.run_smo(0.05)
    backend, problem, (beta, residual) = case.backend, case.problem, case.truth()
    quadratic = beta @ (problem.target - residual)
    for allowance in (np.inf, 1e-8):
        for group, (up, low) in zip(backend.extremes(), case.extremes(), strict=True):
            assert -1e-10 <= group.max_up - up <= allowance
            assert -1e-10 <= low - group.min_low <= allowance
        totals = backend.totals((0.1, 0.1))
        assert abs(totals.quadratic - quadratic) <= totals.quadratic_error + 1e-8
        backend.verify()
    slope, l1 = residual - 0.1, np.abs(beta).sum()
    best = problem.upper * (slope - problem.epsilon), problem.lower * (slope + problem.epsilon)
    gap = np.maximum(*best).clip(0).sum() - beta @ slope + problem.epsilon * l1
    assert abs(totals.gap - gap) <= totals.gap_error + 1e-7
    assert totals.quadratic == pytest.approx(quadratic, rel=1e-8)
    assert totals.linear == pytest.approx(problem.target @ beta - problem.epsilon * l1)
    assert totals.l1 == pytest.approx(l1)


def test_float64_and_inflation_keep_the_residuals_exact(case):
    case.run_smo(0.5)
    backend, before = case.backend, case.truth()[0]
    backend.use_float64()
    assert backend.precise
    assert not backend.inflate(1e6)
    assert backend.inflate(0.5)
    np.testing.assert_array_equal(case.truth()[0], before / 2)
    case.assert_consistent(1e-9)


def test_shrinking_and_unshrinking_lose_nothing(case):
    case.run_smo(0.05)
    backend = case.backend
    backend.profile.rounds += 1000  # a backend may let some rounds pass between attempts
    working_set = backend.select_working_set(8, NONE)
    part = case.shrunk(working_set)
    if part is not None:  # it is free to decline
        assert part.size < ROWS
        assert part.select_working_set(8, NONE).violation == pytest.approx(working_set.violation)
        before = case.truth()[0]
        case.smo().run(part, working_set.violation / 10)
        backend.unshrink(part)
        assert (case.truth()[0] != before).any()
    case.assert_consistent(2e-3)


def test_the_solver_reaches_a_feasible_optimum(case):
    solution = solve_by(case.smo(), case.backend, valid_kernel=True, shifted=False)
    beta, problem = case.truth()[0], case.problem
    assert solution.status == "optimal"
    assert ((problem.lower <= beta) & (beta <= problem.upper)).all()
    assert beta.sum() == pytest.approx(problem.start.sum(), abs=1e-8)
    violation = max(up - low for up, low in case.extremes()) / solution.report.margin
    assert violation <= solution.report.violation + 1e-10


@pytest.mark.parametrize("name", FORMULATIONS)
@pytest.mark.parametrize(
    "test",
    [
        test_it_starts_where_the_problem_does,
        test_the_error_bounds_are_safe_before_a_check_and_sharp_after_it,
        test_float64_and_inflation_keep_the_residuals_exact,
        test_shrinking_and_unshrinking_lose_nothing,
        test_the_solver_reaches_a_feasible_optimum,
    ],
)
def test_a_cluster_owes_the_same_but_for_working_sets(client, name, test):
    from maxmargin.distributed.smo.communicator import run_together
    from maxmargin.distributed.task_runner import runner_on

    rows = dict(zip(client.nthreads(), np.split(np.arange(ROWS), [900]), strict=True))
    with runner_on(client) as runner:
        run_together(runner, partial(on_worker, name, test), rows, [1, 1], Control(1e-3), print)
