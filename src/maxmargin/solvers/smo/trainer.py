"""Solves a task's dual problems by SMO: the small ones in batches, the others one by one."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from maxmargin._arrays import largest
from maxmargin._deadline import TimeIsUp, limited_by
from maxmargin._idioms import lazy
from maxmargin._threads import parallel_map
from maxmargin._types import Data, Floats, Indices
from maxmargin.backends.choice import factory_for
from maxmargin.backends.factory import BackendFactory
from maxmargin.backends.policy import Policy
from maxmargin.calibration.held_out import SolvedPair, without_rows
from maxmargin.calibration.platt_scaling import Calibrator
from maxmargin.formulations.base import Formulation, Task
from maxmargin.formulations.data import Dataset
from maxmargin.kernels import Linear
from maxmargin.kernels.custom import with_probe
from maxmargin.optim.backend import LocalBackend
from maxmargin.optim.certificate import converged
from maxmargin.optim.control import Control, Observer, Profile, Round, total
from maxmargin.optim.duality import assess
from maxmargin.optim.duals import as_soft_margin, without_tube
from maxmargin.optim.fallback import no_worse_than_constant
from maxmargin.optim.feasible_points import harmless_sum, starting_near
from maxmargin.optim.paths import ColdStart, Plan
from maxmargin.optim.problem import HARD_KINDS, DualProblem, ProblemBatch, net_by_row
from maxmargin.optim.solution import Solution
from maxmargin.runtime.kernel_choice import fitted_kernel
from maxmargin.runtime.settings import Settings
from maxmargin.solvers.assembly import Space
from maxmargin.solvers.separability import refuse_if_inseparable
from maxmargin.solvers.smo.batched import (
    LEAST_NET_IF_CONVERGED,
    BatchedSolver,
    SolvedBatch,
    class_cache,
    rows_to_share,
)
from maxmargin.solvers.smo.block_smo import approximate
from maxmargin.solvers.smo.greedy_start import load_greedily
from maxmargin.solvers.smo.interior_point_start import Restart
from maxmargin.solvers.smo.solve import solve
from maxmargin.solvers.smo.starts import LinearStarts, Start
from maxmargin.tiles.linear import distant_origin, moved

#: A kernel still at work this many seconds after `max_time` is abandoned.
_GRACE = 0.25
#: If this fraction of the time allowed is longer, it gets that instead.
_GRACE_FRACTION = 0.1
#: A linear kernel's rows are not centered if the residuals' rounding stays under this times tol.
_HARMLESS_NOISE = 1e-5
#: A stalled ν-SVR is solved again if ‖α − α*‖₁ is under this fraction of Σ(α + α*).
_LEAST_NET_IF_STALLED = 0.999


class _LastRound(Observer):
    """Remembers a problem's last round, in case a slow kernel is abandoned in the next."""

    _last: Round | None = None

    def after_round(self, output: int, problem: DualProblem, state: Round) -> None:
        self._last = state

    def salvaged(self, problem: DualProblem) -> Solution:
        """Return an uncertified fit from the last round, or from the start if there was none.

        β is feasible, but the residuals may be half updated, so they only suggest the intercept.
        """
        if self._last is None:
            solution = Solution.unproven(epsilon=problem.epsilon)
            return solution.with_beta(*net_by_row(problem, problem.start), Profile())
        backend = self._last.backend
        guess = assess(backend, 0.0)
        solution = Solution.unproven(guess.intercept, guess.epsilon, self._last.iterations)
        return solution.with_beta(*net_by_row(problem, backend.coefficients()), backend.profile)


class _Job(NamedTuple):
    """The arguments of one call of `Trainer.solve_all`."""

    task: Task
    plan: Plan
    calibrator: Calibrator | None
    starts: Sequence[Start]
    observers: Sequence[Observer]


class _Unfinished(NamedTuple):
    """Where the batched solver left a problem."""

    beta: Floats
    iterations: int


class Trainer:
    """Holds one data set's kernel and backend factory, and solves dual problems on its rows."""

    def __init__(
        self,
        formulation: Formulation,
        data: Dataset,
        settings: Settings,
        control: Control,
        origin: Floats | None = None,
        like: Trainer | None = None,
    ) -> None:
        """Fit the kernel to the data, and pack the rows.

        `origin` is subtracted from a linear kernel's rows. By default it is chosen here. `like`
        is a trainer on the same rows, whose stored kernel matrix is used if the kernels are equal.
        """
        self.settings, self.control, self.threads = settings, control, settings.threads
        left = control.deadline - time.monotonic()
        self._cutoff = control.deadline + max(_GRACE, _GRACE_FRACTION * left)
        kernel, gamma = fitted_kernel(settings, data.X, data.weight, self.threads)
        formulation.check_kernel(kernel)
        if origin is None and isinstance(kernel, Linear) and formulation.ignores_origin:
            # Without a C, the model's coefficients are rescaled and have no bound.
            beta_size = getattr(formulation, "C", math.inf) * float(data.weight.sum())
            origin = distant_origin(data.X, beta_size, _HARMLESS_NOISE * control.tol)
        X = moved(data.X, origin)
        policy = Policy(
            settings.cache_bytes, settings.thresholds, is_smoothed=formulation.loss_smoothing > 0
        )
        if like and like.factory.rows.stored is not None and like.space.kernel == kernel:
            policy = replace(policy, cache_bytes=like.factory.policy.cache_bytes)
            self.factory: BackendFactory = replace(like.factory, policy=policy)
        else:
            n_classes = 2 if data.labels is None else len(data.labels)
            with limited_by(lambda: self._cutoff - time.monotonic()):
                self.factory = factory_for(
                    kernel, X, str(settings.device), policy, self.threads, n_classes
                )
        kernel = with_probe(kernel, self.factory.rows.probe)
        self.space: Space = Space(kernel, gamma, data.X, data.schema, origin)
        self._options: dict[str, Any] = {
            "valid_kernel": kernel.is_valid,
            "shifted": formulation.shifts_intercept or origin is not None,
        }

    @classmethod
    def on_rows(
        cls, task: Task, X: Data, settings: Settings, control: Control, origin: Floats | None = None
    ) -> Trainer:
        """Return a trainer for a task on some of the rows, which are X: a sample, or a worker's.

        The settings should have the kernel that was fitted to all rows.
        """
        return cls(task.formulation, Dataset(X, task.y, task.weight), settings, control, origin)

    @lazy
    def linear_starts(self) -> LinearStarts:
        return LinearStarts(self.factory)

    def diagonal(self) -> Floats:
        """Return K(x, x) for each row."""
        return self.factory.rows.diagonal()

    def solve_all(
        self,
        task: Task,
        plan: Plan,
        calibrator: Calibrator | None = None,
        *,
        outputs: Indices | None = None,
        starts: Sequence[Start] = (),
        observers: Sequence[Observer] = (),
        batched: BatchedSolver | None = None,
    ) -> Solution:
        """Solve and calibrate the problems of `outputs`, by default all, as the plan says.

        A problem takes the first of `starts` that has a guess for it. Once time is up, the problems
        without one are left as the zero function, and are not calibrated. `batched` is a solver
        that other calls share.
        """
        sizes = task.sizes if outputs is None else task.sizes[outputs]
        outputs = np.arange(len(sizes)) if outputs is None else outputs
        job = _Job(task, plan, calibrator, starts, observers)
        are_all_small = largest(sizes) <= plan.largest_small
        small = outputs if are_all_small else outputs[sizes <= plan.largest_small]
        if not len(small) or self.control.out_of_time():
            return self._one_by_one(job, outputs.tolist(), {})
        unfinished: dict[int, _Unfinished] = {}
        kernel, policy = self.factory.rows, self.factory.policy
        batched = batched or BatchedSolver(
            kernel, policy, self.threads, rows_to_share(task, kernel, policy)
        )
        batched.classes = class_cache(task, kernel, policy)
        solution = self._in_batches(batched, job, small, unfinished)
        batched.classes = None  # the general solver may need the memory
        if self.control.callback is not None:
            violation = float(solution.report.violation.max())
            self.control.report(int(solution.iterations.max()), violation)
        if len(solution.status) == len(outputs) and not unfinished:
            return solution
        begun, is_finished = small[: len(solution.status)], solution.status != "suboptimal"
        rest = np.setdiff1d(outputs, begun[is_finished])
        both = [
            solution.take(np.flatnonzero(is_finished)),
            self._one_by_one(job, rest.tolist(), unfinished),
        ]
        return Solution.joined(both).take(np.argsort(np.concatenate([begun[is_finished], rest])))

    def _in_batches(
        self, solver: BatchedSolver, job: _Job, outputs: Indices, unfinished: dict[int, _Unfinished]
    ) -> Solution:
        """Solve the problems of `outputs` in order, a batch at a time, until time is up.

        Those that the general solver must finish are also put in `unfinished`.
        """
        task, step, done, solutions = job.task, 1, 0, []
        if len(outputs) > 1:
            step = max(self.settings.thresholds.batch_variables // largest(task.sizes[outputs]), 1)
        while done < len(outputs) and not (done and self.control.out_of_time()):
            due = outputs[done : done + step]
            batch = _started_batch(task.batch(due, self.diagonal), due, job.starts)
            solution, solved, residual, short = solver.solve(batch, self.control, **self._options)
            for at in short:
                steps = int(solution.iterations[at])
                unfinished[int(due[at])] = _Unfinished(solved.problem(at).start, steps)
            for observer in job.observers:
                observer.after_batch(due[: len(solved.segments)], solved)
            if job.calibrator is not None and len(short) < len(solved.segments):
                job.calibrator.calibrate(SolvedBatch(solver, solution, solved, residual))
            done += len(solution.status)
            solutions.append(solution)
        return Solution.joined(solutions)

    def _one_by_one(
        self, job: _Job, outputs: Sequence[int], unfinished: Mapping[int, _Unfinished]
    ) -> Solution:
        """Solve each problem with the general solver, in parallel and the largest first.

        Each problem is built only when it is due. `unfinished` has what the batched solver left.
        """
        task, sizes = job.task, job.task.sizes.tolist()
        order = sorted(outputs, key=lambda at: -sizes[at])
        factory = self.factory.in_float64() if job.plan.precision == "float64" else self.factory
        factory = factory.for_pairs_of(task.groups, sizes[order[0]])
        n_workers = min(job.plan.workers, len(outputs))
        threads = max(self.threads // n_workers, 1)
        first = task.problem(order[0], self.diagonal)
        unproven = Solution.unproven(epsilon=first.epsilon)

        def load(problem: DualProblem) -> LocalBackend:
            return factory.load(problem, self.control, threads)

        def work(at: int) -> Solution:
            has_work = at in unfinished or any(start.covers[at] for start in job.starts)
            if at != order[0] and not has_work and self.control.out_of_time():
                return unproven
            posed, steps = first if at == order[0] else task.problem(at, self.diagonal), 0
            if at in unfinished:
                beta, steps = unfinished[at]
                problem = _resumed(posed, beta)
            else:
                problem = self._started(job, at, posed, threads)
            last_round, solution = _LastRound(), None
            control = self._observed(job.observers, at, problem, last_round)
            with limited_by(lambda: self._cutoff - time.monotonic()), suppress(TimeIsUp):
                if problem is posed and job.plan.cold_start == "greedy":
                    backend = load_greedily(problem, load, factory.rows.cost, self.control)
                else:
                    backend = load(problem)
                limited = replace(control, max_iter=control.max_iter - steps)
                solution = self.solve(backend, limited, job.plan.cold_start).after(steps)
                if job.calibrator is not None:
                    job.calibrator.calibrate(SolvedProblem(backend, solution, self.control))
            return solution or last_round.salvaged(problem)

        def in_worker(at: int) -> Solution:
            with factory.worker():
                return work(at)

        found = parallel_map(in_worker, order, n_workers, self.control.cancelled)
        by_output = dict(zip(order, found, strict=True))
        return Solution.of([by_output[at] for at in outputs])

    def _started(self, job: _Job, output: int, problem: DualProblem, threads: int) -> DualProblem:
        """Return the problem at the first guess that a start has, or else at the cold start."""
        for start in job.starts:
            if start.covers[output] and (guess := start.guess(output, problem)) is not None:
                return starting_near(problem, guess)
        return self.linear_starts.of(problem, job.plan.cold_start, self.control, threads)

    def _observed(
        self, observers: Sequence[Observer], output: int, problem: DualProblem, last: _LastRound
    ) -> Control:
        """Return one problem's control, whose callback also reports each round to the observers.

        `last` joins them if a Python kernel may have to be abandoned at `max_time`.
        """
        cautious = self.factory.rows.calls_python and self._cutoff < math.inf
        if not (observers := [*observers, last] if cautious else observers):
            return self.control

        def callback(state: Round) -> None:
            self.control.report(*state)
            for observer in observers:
                observer.after_round(output, problem, state)

        steps = min(observer.steps_per_round for observer in observers)
        return replace(self.control, callback=callback, steps_per_round=steps, cautious=cautious)

    def solve(
        self, backend: LocalBackend, control: Control, cold_start: ColdStart = "zero"
    ) -> Solution:
        """Solve a loaded problem by SMO, and return its fit, or the fallback if that is better.

        If the plan's `cold_start` is an interior point, slow SMO restarts from one. Raise
        `NotSeparableError` if a hard margin has no solution.
        """
        rows, problem = self.factory.rows, backend.given_problem
        may_factor = self.factory.holds_several and self.space.kernel.is_valid
        memory = self.factory.policy.cache_bytes if may_factor else 0.0
        on_features = cold_start == "interior point"
        restart = Restart(backend, rows, memory, self.threads, on_features=on_features)
        moves_scores = rows.keeps_w or problem.is_sphere
        harmless = harmless_sum(backend.largest_diagonal, control.tol, moves_scores=moves_scores)
        solution = solve(
            backend,
            control,
            shrinking=bool(self.settings.shrinking),
            restart=restart,
            harmless_sum=harmless,
            **self._options,
        )
        beta = backend.coefficients()
        if problem.kind in HARD_KINDS:
            refuse_if_inseparable(solution, problem, beta, backend.residuals(), rows.explicit)
        fit = solution.with_beta(*net_by_row(problem, beta), backend.profile)
        if problem.kind == "nu-tube" and (net := self._without_overlap(fit, problem, beta)):
            return net
        return no_worse_than_constant(
            fit,
            backend,
            control.tol,
            valid_kernel=self.space.kernel.is_valid,
            linear_diagonal=rows.diagonal() if rows.keeps_w else None,
            asymmetry=rows.asymmetry,
        )

    def _without_overlap(
        self, fit: Solution, problem: DualProblem, beta: Floats
    ) -> Solution | None:
        """Solve a ν-SVR again in α − α*, if its rows hold both α and α*.

        That happens where the tube has no width, and the difference then loses digits. Return None
        if the loss does not matter, or the new fit is no better.
        """
        status, spent = fit.status, fit.iterations
        budget = np.abs(problem.start).sum()
        harmless = _LEAST_NET_IF_STALLED if status == "stalled" else LEAST_NET_IF_CONVERGED
        has_ended = status == "stalled" or converged(status)
        if not (has_ended and np.abs(fit.coefficients).sum() / budget < harmless):
            return None
        control = replace(self.control, max_iter=self.control.max_iter - spent)
        net = self.solve(
            self.factory.load(without_tube(problem, beta), self.control, self.threads), control
        )
        # Its gap may stay open, as where C is huge, while its model is all but exact.
        is_nearer = status == "stalled" and net.report.violation <= control.tol
        if not (converged(net.status) or is_nearer) or np.abs(net.coefficients).sum() > budget:
            return None
        return replace(net.after(spent), profile=total([fit.profile, net.profile]))


def _resumed(problem: DualProblem, beta: Floats) -> DualProblem:
    """Return the problem at the β where a batch left it. SVDD's start must keep the right sum."""
    if not np.isfinite(beta).all():
        return problem
    return starting_near(problem, beta) if problem.is_sphere else replace(problem, start=beta)


def _started_batch(batch: ProblemBatch, outputs: Indices, starts: Sequence[Start]) -> ProblemBatch:
    """Return the batch with each problem at the first guess that a start has for it."""
    if not starts:
        return batch
    (problem, segments), guess = batch, batch.joined.start
    for start in reversed(starts):
        own, is_covered = start.guess_batch(outputs, batch), start.covers[outputs]
        guess = own if is_covered.all() else np.where(segments.spread(is_covered), own, guess)
    return ProblemBatch(starting_near(problem, guess, segments), segments)


class SolvedProblem(SolvedPair):
    """A class pair from the general solver, whose folds reuse its backend's kernel cache."""

    def __init__(self, backend: LocalBackend, solution: Solution, control: Control) -> None:
        problem, margin = backend.given_problem, solution.margin
        scores = (problem.target - backend.residuals()) / margin + solution.intercept
        # The same model as a soft margin, which any box can meet.
        self._is_rescaled = problem.kind == "nu-margin" or margin != 1
        problem = as_soft_margin(problem, margin) if self._is_rescaled else problem
        self._problem = replace(problem, start=backend.coefficients() / margin)
        self._solved, self._control = backend, control
        self._betas: dict[int, Floats] = {}
        # A fit that was replaced by a constant has no support vector, and needs no folds.
        is_support = (self._problem.start != 0) & (len(solution.rows) > 0)
        super().__init__(self._problem, scores, is_support)

    @lazy
    def _backend(self) -> LocalBackend:
        """The backend with β on the model's scale."""
        return self._solved.variant(self._problem) if self._is_rescaled else self._solved

    def solve_fold(self, fold: int, held: np.ndarray, goal: float, steps_per_row: float) -> Floats:
        problem, control = self._problem, self._control
        guess = self._betas.get(fold, problem.start)
        part = self._backend.variant(starting_near(without_rows(problem, held), guess))
        steps = min(control.max_iter, steps_per_row * problem.size)
        approximate(part, replace(control, max_iter=steps), goal)
        self._betas[fold] = part.coefficients()
        return problem.target - part.residuals() + assess(part, control.tol).intercept
