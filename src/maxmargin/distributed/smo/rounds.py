"""Solves the dual problem on a cluster, by parallel block minimization with SMO.

The problem is that of `optim.duals`:

    maximize  targetᵀβ − ε‖β‖₁ − ½ βᵀKβ  over a box, with Σβ fixed.

In a parallel round, the active set is partitioned into subproblems, each worker solves one by SMO,
and a line search combines their steps. This follows the scheme of Hsieh, Si and Dhillon (2017),
"Communication-efficient distributed block minimization for nonlinear kernel machines".

Under a wide kernel the subproblems undo some of each other's work. So in a joint round, one worker
solves for the worst violators, wherever they lie. Either way every worker updates its own
residuals. The kind of round that last gained more objective for its counted work goes next.

Every worker runs this code, on the same numbers, so no one has to tell them what to do.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from maxmargin._arrays import concatenated
from maxmargin._types import Indices
from maxmargin.backends.cpu.backend import CpuBackend, Residuals
from maxmargin.backends.policy import ONE_WORKING_SET, Policy
from maxmargin.distributed.smo.backend import ClusterBackend, Shard, Sources
from maxmargin.distributed.smo.communicator import Communicator
from maxmargin.distributed.smo.partition import regions
from maxmargin.kernels.base import bind
from maxmargin.optim.certificate import Status
from maxmargin.optim.control import Control, Round
from maxmargin.optim.problem import HARD_KINDS, DualProblem
from maxmargin.solvers.smo import block_smo
from maxmargin.solvers.smo.block_smo import BlockSMO, StallWatch, largest_beta_of, scale_along_ray

#: A subproblem's tolerance stays between these fractions of the current violation.
_TOLERANCE_FRACTIONS = (0.01, 0.1)
#: A subproblem's tolerance is never below this fraction of the final goal.
_GOAL_FRACTION = 0.5
#: The factor by which each parallel round tightens the subproblems' tolerance. The violation is
#: that of a few rows along the last partition's borders, and without this only those would move.
_TIGHTENING = 0.2
#: A shrunken problem is solved to this fraction of its violation, and then unshrunk.
_SHRUNKEN_FRACTION = 0.03
#: A joint round's working set grows to this many times the variables that moved.
_JOINT_GROWTH = 1.5
#: The usual limit on the size of a joint round's working set.
_LARGEST_JOINT = 32_768
#: The factor by which that limit is raised once the violation has stopped falling.
_SLOW_JOINT_FACTOR = 3
#: A joint round's working set is at least the support vectors over max(this, the workers).
_LEAST_JOINT_DIVISOR = 8
#: A worker may send this many variables to a joint round, however few it has.
_FEWEST_CANDIDATES = 8
#: The factor by which the idle kind of round has its rate of gain raised each round, so that one
#: poor round does not bar it for good.
_IDLE_RATE_GROWTH = 1.3
#: The idle kind's rate counts as at least this fraction of the other's.
_LEAST_RATE_FRACTION = 1e-3
#: The rounds without progress after which the solver gives up.
_PATIENCE = 30
#: The SMO iterations allowed for each variable of a subproblem, before it reports back.
_ITERATIONS_PER_VARIABLE = 100
#: From this best length on, the full step is taken instead, to leave variables on their bounds.
_FULL_STEP_LENGTH = 0.7
#: What an SMO iteration costs, in the multiply-adds of a kernel.
_WORK_PER_ITERATION = 1e5
#: What a round's messages cost, in the same unit.
_WORK_PER_ROUND = 1e9
#: The work after which workers first vote on ending a round, and its growth from vote to vote.
_FIRST_VOTE, _VOTE_GROWTH = 4 * _WORK_PER_ROUND, 1.1
#: When the violation is this many times the goal, the float32 residuals are checked for drift.
_DRIFT_CHECK_FACTOR = 50


class ClusterSMO:
    """Implements `solvers.smo.block_smo.Optimizer` by parallel and joint rounds on a cluster."""

    def __init__(self, control: Control, iterations: int) -> None:
        self.control, self.iterations = control, iterations
        self.limit: Status | None = None
        self._gain, self._joint_size = 0.0, float(ONE_WORKING_SET)
        self._random = np.random.default_rng(0)

    def run(self, backend: ClusterBackend, goal: float) -> bool:
        """Lower the violation to `goal`, and return whether that was reached."""
        self._floor = _GOAL_FRACTION * goal
        # Early steps leave float32 errors in the residuals, which would mislead the last rounds.
        if self._gain == 0 and not backend.precise:
            if not self._run(backend, _DRIFT_CHECK_FACTOR * goal):
                return False
            if backend.has_drifted(goal):
                backend.verify()
        return self._run(backend, goal)

    def _run(self, backend: ClusterBackend, goal: float) -> bool:
        """Take rounds, shrinking by recursion, until the violation is at most `goal`.

        Return False on a limit or a stall.
        """
        # The subproblems' tolerance, and the last gain for its work of each kind of round.
        self._tolerance, self._rates = math.inf, [math.inf, math.inf]
        watch, largest_beta = StallWatch(_PATIENCE, backend.precise), largest_beta_of(backend)
        shard, communicator = backend.shard, backend.shard.communicator
        while True:
            working_set = backend.select_working_set()
            self.control.report(self.iterations, violation := working_set.violation, backend)
            if violation <= goal:
                return True
            active = backend.active_set(working_set)
            counts = communicator.gather((len(active), np.count_nonzero(backend.coefficients())))
            n_active, n_support = map(sum, zip(*counts, strict=True))
            if communicator.is_late or self.iterations >= self.control.max_iter:
                self.limit = "time_limit" if communicator.is_late else "iteration_limit"
            if self.limit or watch.has_stalled(violation, self._gain):
                return False
            if shard.settings.shrinking and backend.total_size > max(2 * n_active, ONE_WORKING_SET):
                part = backend.shrunk(active, n_active)
                reached = self._run(part, max(goal, _SHRUNKEN_FRACTION * violation))
                backend.unshrink(part)
                self._tolerance, self._rates = math.inf, [math.inf, math.inf]
                if not reached:
                    return False
                continue
            is_small = min(n_active, self.control.max_iter - self.iterations) <= ONE_WORKING_SET
            if is_small or communicator.size == 1 or self._rates[1] > self._rates[0]:
                chosen = self._joint_set(backend, active, n_active, n_support)
                if not (moved := self._round(backend, violation, chosen, None)):
                    return False
                wanted = _JOINT_GROWTH * (self._joint_size if watch.is_slow else moved)
                largest = _LARGEST_JOINT * (_SLOW_JOINT_FACTOR if watch.is_slow else 1)
                self._joint_size = max(self._joint_size, min(wanted, largest))
            else:
                self._tolerance *= _TIGHTENING
                X = shard.rows.X[backend.problem.rows[active]]
                solvers = regions(X, n_active, shard.settings.kernel, communicator, self._random)
                self._round(backend, violation, active, solvers)
            if largest_beta < math.inf and not scale_along_ray(backend, largest_beta):
                return False

    def _joint_set(self, backend: ClusterBackend, active: Indices, count: int, support: int) -> Any:
        """Return this worker's part of a joint round: the worst of `count` active variables."""
        workers = backend.shard.communicator.size
        least_size = min(count, support) / max(workers, _LEAST_JOINT_DIVISOR)
        size = max(self._joint_size, min(least_size, _LARGEST_JOINT))
        own = max(math.ceil(size / count * len(active)), _FEWEST_CANDIDATES)
        takes_all = count <= 2 * size or workers == 1 or own >= len(active)
        return active if takes_all else backend.worst_violators(own)

    def _round(self, backend: ClusterBackend, violation: float, chosen: Any, solvers: Any) -> int:
        """Send each `chosen` variable to its solver, take the step, and return how many moved.

        In a joint round `solvers` is None, and the worker with the most threads gets them all.
        """
        shard, problem, counted = backend.shard, backend.problem, backend.profile.kernel_values
        communicator, is_joint = shard.communicator, solvers is None
        solvers = np.full(len(chosen), np.argmax(communicator.threads)) if is_joint else solvers
        groups = [chosen[solvers == rank] for rank in range(communicator.size)]
        columns = np.array([backend.residual, problem.lower, problem.upper, backend.beta])
        leaving = [(shard.rows.X[problem.rows[group]], columns[:, group]) for group in groups]
        least, most = (fraction * violation for fraction in _TOLERANCE_FRACTIONS)
        self._tolerance = tolerance = min(max(self._tolerance, least), most)
        left = np.ceil((self.control.max_iter - self.iterations) / (1 if is_joint else len(groups)))
        limits, votes = Control(max(tolerance, self._floor), left), _Votes(communicator, is_joint)
        own = _solve(backend, communicator.exchange(leaving), limits, votes)
        votes.cast(math.inf)
        changes, betas, iterations = zip(*communicator.gather(own), strict=True)
        beta, effect = backend.beta.copy(), np.zeros(backend.size)
        beta[np.concatenate(groups)] = np.concatenate([each[communicator.rank] for each in betas])
        backend.subtract(effect, changes)

        # A step of length t gains at least t × slope − t² × curvature / 2, as |β| is convex.
        old, new = backend.beta[moved := np.flatnonzero(beta != backend.beta)], beta[moved]
        rises = backend.residual[moved] * (new - old) - backend.epsilon * (abs(new) - abs(old))
        sums = rises.sum(), (effect[moved] * (old - new)).sum(), np.abs([new, old]).max(0).sum()
        work = _work(shard, backend.profile.kernel_values - counted, own[2]) + _WORK_PER_ROUND
        *terms, works = zip(*communicator.gather((*sums, len(moved), work)), strict=True)
        slope, curvature, mass, count = map(sum, terms)
        length = _best_length(slope, curvature, sum(each > 0 for each in iterations))
        backend.advance(beta, effect, length, mass)

        gain = max(length * (slope - length * curvature / 2), 0.0)
        self.iterations, self._gain = self.iterations + sum(iterations), self._gain + gain
        rate, idle = gain / max(works), _IDLE_RATE_GROWTH * self._rates[not is_joint]
        self._rates[is_joint] = rate
        self._rates[not is_joint] = max(idle, _LEAST_RATE_FRACTION * rate, 1e-300)
        return int(count)


def _best_length(slope: float, curvature: float, n_steps: int) -> float:
    """Return the length for the sum of the subproblems' steps, by an exact line search.

    Each step gains by itself, so by concavity their mean does. Only rounding could ask for a length
    below 1 / `n_steps`.
    """
    if not 0 < slope < _FULL_STEP_LENGTH * curvature:
        return 1.0
    return max(slope / curvature, 1 / max(n_steps, 1))


def _work(shard: Shard, kernel_values: int, iterations: int) -> float:
    """Return a measure of a worker's time that, unlike a clock, is the same in every run."""
    per_value = shard.bound.cost / shard.communicator.own_threads
    return per_value * kernel_values + _WORK_PER_ITERATION * iterations


class _Votes:
    """Ends a parallel round once half of its subproblems are solved, so that few workers idle."""

    def __init__(self, communicator: Communicator, is_joint: bool) -> None:
        self._communicator, self._next = communicator, math.inf if is_joint else _FIRST_VOTE

    def cast(self, work: float) -> bool:
        """Cast the votes due after this `work`, which is ∞ once solved. Return whether to stop."""
        while self._next < work:
            self._next *= _VOTE_GROWTH
            if np.mean(self._communicator.gather(work == math.inf)) >= 0.5:
                self._next = math.inf
                return True
        return False


def _solve(whole: ClusterBackend, candidates: Any, limits: Control, votes: _Votes) -> Any:
    """Run SMO on all workers' candidates, with the other variables fixed and Σβ kept as it was.

    Return the changes as `Sources`, the new β of each worker's candidates, and the iterations.
    """
    (rows, columns), shard = zip(*candidates, strict=True), whole.shard
    X, (residual, lower, upper, start) = concatenated(rows), np.hstack(columns)
    if not (size := len(start)):
        return Sources(X, start), [start] * len(candidates), 0
    # A hard margin's β may be scaled only as a whole, so a subproblem is an ordinary box.
    kind = "soft" if whole.kind in HARD_KINDS else whole.kind
    problem = DualProblem(np.arange(size), residual, lower, upper, start, whole.epsilon, kind)
    known = Residuals(residual, np.zeros(size))  # it only proposes, so errors are harmless
    enough = max(block_smo.SMO_WORK_PER_CALL // (size + 64), _ITERATIONS_PER_VARIABLE * size)
    control = replace(shard.communicator.control, tol=0.0, max_iter=min(limits.max_iter, enough))
    bound = bind(shard.settings.kernel, X, threads := shard.communicator.own_threads)
    policy = Policy(shard.settings.cache_bytes, shard.settings.thresholds, not whole.precise)
    backend = CpuBackend.load(problem, bound, policy, control, threads, known)

    def after_round(state: Round) -> None:
        if votes.cast(_work(shard, backend.profile.kernel_values, state.iterations)):
            smo.control = replace(control, max_iter=0)

    watched = replace(control, callback=after_round)
    smo = BlockSMO(watched, shard.settings.shrinking, largest_beta_of(whole))
    smo.run(backend, limits.tol)
    whole.profile.kernel_values += backend.profile.kernel_values

    beta = backend.coefficients()
    # Neighbors stay together, so that tiles of them can be skipped.
    order = problem.rows if backend.positions is None else backend.positions
    moved = order[beta[order] != start[order]]
    edges = np.cumsum([each.shape[0] for each in rows[:-1]], dtype=np.intp)
    return Sources(X[moved], beta[moved] - start[moved]), np.split(beta, edges), smo.iterations
