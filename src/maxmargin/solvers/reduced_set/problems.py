"""A task's problems over one basis. Each is solved roughly on growing samples, and then in full."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from maxmargin._arrays import in_parts, sample_of
from maxmargin._deadline import TimeIsUp
from maxmargin._threads import parallel_map
from maxmargin._types import Data, Floats, Indices
from maxmargin.backends.choice import factory_for
from maxmargin.backends.policy import Policy
from maxmargin.formulations.base import RowSource
from maxmargin.kernels import Linear
from maxmargin.optim.certificate import GAP_FACTOR, Certificate, Status
from maxmargin.optim.control import Control
from maxmargin.optim.fallback import TrainingScores, better_scaling
from maxmargin.optim.paths import Plan
from maxmargin.optim.problem import DualProblem, SparseBeta
from maxmargin.solvers.reduced_set.bounds import UNPROVEN, Bounds, compute_bounds
from maxmargin.solvers.reduced_set.newton import Estimate, SmoothedNewton
from maxmargin.solvers.reduced_set.shard import LocalShards, Shards
from maxmargin.solvers.reduced_set.working_set import NO_BETA, Exact
from maxmargin.solvers.smo.interior_point_start import Restart
from maxmargin.solvers.smo.solve import solve
from maxmargin.solvers.smo.starts import LinearStarts
from maxmargin.tiles.basis import Basis

#: Up to this many rows, solving to the last digits costs next to nothing.
_TINY = 128
#: The tolerance for such a tiny problem.
_LAST_DIGITS = 1e-11
#: Each sample has this many times the rows of the one before.
_GROWTH = 8
#: The smallest sample has at least this many rows per center.
_ROWS_PER_CENTER = 4
#: A sample's optimum is off by about centers / rows, so it is solved only to a relative gap of this
#: fraction of that.
_SAMPLE_GOAL = 0.3
#: The goal on a sample is never under this fraction of `tol`. That already leaves the smoothed zone
#: narrow enough for all rows.
_FINEST = 0.5
#: A sample has this many rows of even the rarest class, if the class has that many.
_LEAST_OF_CLASS = 32
#: An exact solve stops after this many SMO iterations per row, and the bounds judge its result.
_STEPS_PER_ROW = 2000
#: A residual of more than this many typical targets marks an outlier.
_FARTHEST = 30
#: A model that stopped short is compared with a constant on at most about this many rows.
_JUDGED_ROWS = 8192
#: The kernel cache of an exact solve, which has few rows.
_CACHE_BYTES = 2**26

Result = TypeVar("Result")


class Subset(NamedTuple):
    """Some of an output's rows: a sample of about `size`, less the rows `without`."""

    size: float = math.inf
    without: Indices = np.empty(0, np.int64)
    #: The fewest rows to sample from each class.
    least: int = _LEAST_OF_CLASS


EVERY_ROW = Subset()


@dataclass(frozen=True)
class Outcome:
    """The solution of one problem, with its bounds and status. By default, time ran out."""

    estimate: Estimate
    bounds: Bounds = UNPROVEN
    status: Status = "time_limit"

    def certificate(self, added_loss: float, tol: float) -> Certificate:
        """Return the certificate, with `added_loss` added to the primal objective.

        If that reopens the gap, the status becomes "stalled".
        """
        bounds = self.bounds._replace(primal=self.bounds.primal + added_loss)
        is_spoiled = self.status == "approximate" and not bounds.meets(tol)
        return bounds.certificate("stalled" if is_spoiled else self.status)


@dataclass(frozen=True)
class Problems:
    """The problems of a task over one basis, one per output.

    Once time is up, each method returns what it has so far.
    """

    task: RowSource
    X: Data
    basis: Basis
    control: Control
    threads: int
    #: Set once the basis is in place, since the plan depends on it.
    plan: Plan = field(default=Plan("smoothed Newton on centers"), kw_only=True)

    def each(self, work: Callable[[Problems, int], Result]) -> list[Result]:
        """Return `work(problems, output)` for each output. Many small ones run in parallel."""
        outputs = range(len(self.task.sizes))
        n_workers = self.plan.workers
        own = replace(self, threads=self.threads // n_workers)
        return parallel_map(
            lambda output: work(own, output), outputs, n_workers, self.control.cancelled
        )

    def levels(self, output: int) -> list[int]:
        """Return the sizes of the samples that precede the full solve, from the largest down."""
        size, sizes = int(self.task.sizes[output]), []
        least = max(_ROWS_PER_CENTER * self.basis.size, self.plan.largest_small)
        while (size := size // _GROWTH) >= least:
            sizes.append(size)
        return sizes

    def cold(self, output: int) -> Estimate:
        """Return a cold start: the zero function, with a smoothed zone that holds most rows."""
        return Estimate(np.zeros(self.basis.size + 1), 2 * self._scale(output))

    def _scale(self, output: int) -> float:
        """Return a typical size of the targets, which outliers do not affect."""
        if self.task.summary.classes is not None:
            return 1.0
        sizes = np.abs(self.posed(output, self.task.sample(1024)).target)
        return float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0

    def cap(self, output: int) -> float:
        """Return the largest residual that counts in the estimated loss. See `Shard.cap`."""
        return _FARTHEST * self._scale(output) if self.task.summary.classes is None else math.inf

    def size(self, output: int, subset: Subset) -> int:
        """Return the number of rows in `subset`."""
        return sum(self.task.sample_counts(subset.size, subset.least, output).values()) - len(
            subset.without
        )

    def rows(self, output: int, subset: Subset = EVERY_ROW) -> Indices:
        """Return the subset's row numbers, sorted so that a file is read from start to end."""
        rows = self.task.sample(subset.size, least=subset.least, output=output)
        return np.setdiff1d(rows, subset.without, True) if len(subset.without) else rows

    def in_this_process(self) -> Problems:
        """Return the same problems with their rows in this process, perhaps renumbered."""
        return self

    def scores(self, rows: Indices, point: Floats) -> Floats:
        """Return the scores of `point` on these rows, in float64."""
        batches = (batch for _, batch in in_parts(self.X, rows))
        found = [self.basis.scores(each, point[:-1], precise=True).values for each in batches]
        return np.concatenate(found) + point[-1]

    def posed(self, output: int, rows: Indices, beta: SparseBeta = NO_BETA) -> DualProblem:
        """Return the output's dual problem on these rows, started from `beta` if one is given."""
        problem = self.task.on(rows).problem(output)
        rows = rows[problem.rows]
        return replace(
            problem, rows=rows, start=beta.at(rows) if beta.names.size else problem.start
        )

    def on_sample(self, output: int, size: int, start: Estimate) -> Estimate:
        """Improve `start` on a sample of `size` rows, as accurately as the sample warrants."""
        return self.approach(output, Subset(size), start, _SAMPLE_GOAL * self.basis.size / size)

    def approach(self, output: int, subset: Subset, start: Estimate, goal: float = 0.0) -> Estimate:
        """Improve `start` on `subset` to about the relative gap `goal`, without bounds."""
        newton = self._newton(output, start)
        with suppress(TimeIsUp):
            if self.is_small(self.size(output, subset)):
                exact = self._solve_exactly(output, self.rows(output, subset), NO_BETA)
                return start._replace(point=exact.point)
            newton.approach(self.shards(output, subset), max(goal, _FINEST * self.control.tol))
        return newton.estimate

    def solve(self, output: int, start: Estimate) -> Outcome:
        """Solve the output's problem on all its rows, and compute its bounds."""
        return self.no_worse_than_constant(output, self._solve(output, start))

    def _solve(self, output: int, start: Estimate) -> Outcome:
        """Solve a small problem exactly, and a larger one by Newton's method."""
        if self.control.out_of_time():
            return Outcome(start)
        if self.is_small(self.task.sizes[output]):
            exact = self._solve_exactly(output, self.rows(output), NO_BETA)
            return self.proved(output, Estimate(exact.point, start.width, 1), exact.beta)
        newton = self._newton(output, start)
        try:
            bounds, status = newton.solve(self.shards(output, EVERY_ROW))
        except TimeIsUp:
            return Outcome(newton.estimate)
        return Outcome(newton.estimate, bounds, status)

    def no_worse_than_constant(self, output: int, outcome: Outcome) -> Outcome:
        """Return `outcome`, with its model rescaled if it stopped short and a constant is better.

        A large problem is judged on a sample, which costs little time.
        """
        point = outcome.estimate.point
        if outcome.status == "approximate" or not point.any():
            return outcome
        rows = self.rows(output, Subset(_JUDGED_ROWS, least=1))
        problem, scaling = self.posed(output, rows), None
        with suppress(TimeIsUp):
            values = self.scores(problem.rows, np.append(point[:-1], 0.0))
            squared_norm = float(point[:-1] @ self.basis.gram @ point[:-1])
            squared_norm *= len(rows) / self.task.sizes[output]
            scores = TrainingScores(problem, values, 0 * values, squared_norm)
            scaling = better_scaling(scores, [point[-1]], has_stalled=outcome.status == "stalled")
        if scaling is None:
            return outcome
        factor = 0.0 if scaling.is_constant else scaling.factor
        point, bounds = np.append(factor * point[:-1], scaling.intercepts), UNPROVEN
        with suppress(TimeIsUp):
            if not self.control.out_of_time():
                bounds = compute_bounds(self.shards(output, EVERY_ROW), self.basis, point)
        bounds = bounds._replace(dual=max(bounds.dual, outcome.bounds.dual))
        return Outcome(outcome.estimate._replace(point=point), bounds, outcome.status)

    def is_small(self, size: int) -> bool:
        """Return whether a problem of this size goes straight to the exact solver."""
        return size <= self.plan.largest_small

    def _newton(self, output: int, start: Estimate) -> SmoothedNewton:
        smoothing, exact = (
            self.task.formulation.loss_smoothing,
            partial(self._solve_exactly, output),
        )
        return SmoothedNewton(self.basis, start, smoothing, exact, self.control, self.threads)

    def shards(self, output: int, subset: Subset) -> Shards:
        """Split the rows of `subset` into shards."""
        return self._local_shards(output, self.rows(output, subset), NO_BETA)

    def _local_shards(self, output: int, rows: Indices, beta: SparseBeta) -> LocalShards:
        def pose(part: slice) -> DualProblem:
            return self.posed(output, rows[part], beta)

        cap = self.cap(output)
        return LocalShards(self.X, len(rows), pose, self.basis, cap, self.control, self.threads)

    def proved(self, output: int, estimate: Estimate, beta: SparseBeta) -> Outcome:
        """Return the outcome, with its bounds, of a solution that the exact solver found."""
        try:
            bounds = compute_bounds(
                self._local_shards(output, self.rows(output), beta), self.basis, estimate.point
            )
        except TimeIsUp:
            return Outcome(estimate)
        return self.judged(estimate, bounds)

    def judged(self, estimate: Estimate, bounds: Bounds) -> Outcome:
        """Return the outcome of a solution of the exact solver that has these bounds."""
        self.control.report(estimate.iterations, bounds.relative_gap)
        return Outcome(
            estimate, bounds, "approximate" if bounds.meets(self.control.tol) else "stalled"
        )

    def coordinates(self, rows: Indices) -> tuple[Floats, Floats]:
        """Return the rows' coordinates in an orthonormal basis, where the kernel is linear.

        A large common part would cost digits, so their median is subtracted and returned too.
        """
        features = self.basis.whitened(self.basis.values(self.X[rows])).T
        features -= (middle := np.median(sample_of(features, 31), axis=0))
        return np.ascontiguousarray(features), middle

    def exact_control(self, size: int) -> Control:
        """Return the control for an exact solve of `size` rows, tight enough to close the gap."""
        tol = min(self.control.tol / GAP_FACTOR / 2, _LAST_DIGITS if size <= _TINY else 1)
        steps = _STEPS_PER_ROW * max(size, _TINY)
        return replace(self.control, tol=tol, max_iter=steps, callback=None)

    def _solve_exactly(self, output: int, rows: Indices, start: SparseBeta) -> Exact:
        """Solve the problem on these rows by SMO, with a linear kernel on their coordinates."""
        problem = self.posed(output, rows, start)
        (features, middle), control = self.coordinates(problem.rows), self.exact_control(len(rows))
        factory = factory_for(Linear(), features, "cpu", Policy(_CACHE_BYTES), self.threads)
        # Only with thousands of centers is it more than one working set, and given this start.
        renumbered = replace(problem, rows=np.arange(problem.size))
        started = LinearStarts(factory).of(renumbered, "coordinate descent", control)
        backend = factory.load(started, control, self.threads)
        restart = Restart(backend, factory.rows, _CACHE_BYTES, self.threads)
        state = solve(backend, control, valid_kernel=True, shrinking=True, restart=restart).report
        beta = backend.coefficients()
        w = np.einsum("ik,i->k", features, beta)
        point = np.append(self.basis.whitened(w, back=True), state.intercept - (middle * w).sum())
        return Exact(point, SparseBeta.of(problem.rows, beta), (w * w).sum() / 2)
