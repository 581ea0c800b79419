"""Solves one output's problem on all workers together: places its rows, and collects the result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from maxmargin._types import Floats, Indices
from maxmargin.calibration.held_out import FOLDS, SolvedPair, without_rows
from maxmargin.calibration.platt_scaling import Calibrator
from maxmargin.distributed.batches import Assignment, SolvedOutputs
from maxmargin.distributed.recovery import WorkerLost
from maxmargin.distributed.rows import Rows, SpreadRows
from maxmargin.distributed.smo.backend import ClusterBackend, Shard, joined
from maxmargin.distributed.smo.communicator import Communicator, run_together
from maxmargin.distributed.smo.partition import regrouped
from maxmargin.distributed.smo.rounds import ClusterSMO
from maxmargin.formulations.base import Task
from maxmargin.kernels import Linear
from maxmargin.kernels.base import bind
from maxmargin.optim.backend import Snapshot
from maxmargin.optim.certificate import converged
from maxmargin.optim.control import Control, Round, total
from maxmargin.optim.duality import assess
from maxmargin.optim.duals import as_soft_margin
from maxmargin.optim.fallback import no_worse_than_constant
from maxmargin.optim.feasible_points import harmless_sum
from maxmargin.optim.problem import HARD_KINDS, DualProblem, SparseBeta, net_by_row, variable_names
from maxmargin.optim.solution import Solution
from maxmargin.solvers.separability import refuse_if_inseparable
from maxmargin.solvers.smo.solve import solve_by
from maxmargin.tiles.linear import moved


def solve_together(
    rows: SpreadRows, job: Assignment, iterations: int, control: Control, record: Callable[..., Any]
) -> SolvedOutputs:
    """Solve and calibrate the job's one output on the workers that the cluster has now.

    Earlier attempts took `iterations`. `record` gets each `Round`, with β as its backend.
    """
    runner, output, sample = rows.runner, int(job.outputs[0]), None
    if Calibrator.serves(rows):
        sizes = job.settings.thresholds
        numbers = rows.sample(
            2 * sizes.calibration_rows, least=sizes.least_calibration_rows, output=output
        )
        sample = numbers, rows.reweighted_task_on(numbers)
    if not (threads := runner.roster().running):
        runner.wait([runner.submit(int)])  # asks an adaptive cluster for a worker
        raise WorkerLost("the last worker has left or was paused")
    # The largest partitions go first, each to the worker whose threads then have the fewest rows.
    load, dealt = dict.fromkeys(threads, 0), dict[str, list[Any]]()
    for part, length in Counter(rows.of_groups(rows.outputs[output])).most_common():
        worker = min(load, key=lambda each: (load[each] + length) / threads[each])
        load[worker] += length
        dealt.setdefault(worker, []).append(part)
    solve = partial(_solve_part, job, iterations, sample)
    parts = run_together(runner, solve, dealt, [threads[each] for each in dealt], control, record)

    solutions, problems, columns, sigmoids = zip(*parts, strict=True)
    solution, problem = solutions[0], joined(problems)
    residual, error, diagonal = np.hstack(columns)
    if problem.kind in HARD_KINDS:
        refuse_if_inseparable(solution, problem, problem.start, residual, None)
    squares = None
    if isinstance(rows.kernel, Linear) and not converged(solution.status):
        squares = np.zeros(rows.shape[0])
        squares[problem.rows] = diagonal
    profile = replace(total(each.profile for each in solutions), rounds=solution.profile.rounds)
    fit = no_worse_than_constant(
        solution.with_beta(*net_by_row(problem, problem.start), profile),
        Snapshot(problem, residual, error),
        control.tol,
        valid_kernel=rows.kernel.is_valid,
        linear_diagonal=squares,
    )
    return SolvedOutputs(job.outputs, Solution.of([fit]), sigmoids[0], {})


def _solve_part(
    job: Assignment,
    iterations: int,
    sample: tuple[Indices, Task] | None,
    communicator: Communicator,
    parts: Sequence[Rows],
) -> tuple[Solution, DualProblem, Floats, Floats | None]:
    """Solve the problem in step with the other workers, and calibrate it on the `sample`.

    Return the solution, the support vectors (or all variables, if the fit stopped short), their
    residuals, errors and K(x, x), and the sigmoid.
    """
    rows, control, kernel = Rows.joined(parts), communicator.control, job.settings.kernel
    rows = regrouped(rows._replace(X=moved(rows.X, job.origin)), kernel, communicator)
    bound, output = bind(kernel, rows.X, communicator.own_threads), int(job.outputs[0])
    problem = rows.task(job.formulation, job.summary).problem(output, bound.diagonal)
    names = variable_names(problem, rows.numbers)
    guess = job.guesses[output].at(names) if job.guesses else np.zeros(problem.size)
    backend = ClusterBackend.on(Shard(communicator, rows, job.settings, bound), problem, guess)

    def report(state: Round) -> None:
        betas = communicator.gather(SparseBeta.of(names, state.backend.coefficients()))
        beta = SparseBeta(*map(np.concatenate, zip(*betas, strict=True)))
        communicator.report(Round(state.iterations, state.violation, beta))

    totals, spheres = zip(*communicator.gather((problem.total, problem.is_sphere)), strict=True)
    moves_scores = isinstance(kernel, Linear) or any(spheres)
    harmless = harmless_sum(backend.largest_diagonal, control.tol, moves_scores=moves_scores)
    solution = solve_by(
        ClusterSMO(replace(control, callback=report), iterations),
        backend,
        valid_kernel=kernel.is_valid,
        shifted=job.formulation.shifts_intercept or job.origin is not None,
        tidy=partial(backend.restore_sum, sum(totals), harmless),
    )
    sigmoids, whole = None, backend.snapshot()
    solution = solution.with_beta(*net_by_row(problem, backend.coefficients()), backend.profile)
    if sample and (calibrator := Calibrator.for_task(sample[1], Control(control.tol))):
        pair = sample[1].problem(output)
        calibrator.calibrate(_SpreadPair(backend, solution, pair, sample[0][pair.rows]))
        sigmoids = calibrator.sigmoids[:, job.outputs]
    wanted = np.flatnonzero((backend.beta != 0) | (not converged(solution.status)))
    part = whole.problem.take(wanted)
    columns = np.array([whole.residual[wanted], whole.error[wanted], bound.diagonal()[part.rows]])
    return solution, replace(part, rows=rows.numbers[part.rows]), columns, sigmoids


class _SpreadPair(SolvedPair):
    """One worker's part of a solved class pair, with the scores of a `sample` of all its rows."""

    def __init__(
        self, backend: ClusterBackend, solution: Solution, sample: DualProblem, numbers: Indices
    ) -> None:
        self._shard, self._numbers, margin = backend.shard, numbers, solution.margin
        self._problem, self._size = as_soft_margin(backend.problem, margin), backend.total_size
        self._betas = [backend.coefficients() / margin] * FOLDS
        scores = backend.at_rows(backend.problem.target - backend.residual, numbers)
        is_support = backend.at_rows(backend.beta, numbers) != 0
        super().__init__(sample, scores / margin + solution.intercept, is_support)

    def solve_fold(self, fold: int, held: np.ndarray, goal: float, steps_per_row: float) -> Floats:
        shard, control = self._shard, self._shard.communicator.control
        if shard.communicator.is_late:
            return self.scores
        is_held = np.isin(shard.rows.numbers[self._problem.rows], self._numbers[held])
        part = ClusterBackend.on(shard, without_rows(self._problem, is_held), self._betas[fold])
        steps = min(control.max_iter, steps_per_row * self._size)
        ClusterSMO(replace(control, max_iter=steps), 0).run(part, goal)
        self._betas[fold] = part.coefficients()
        scores = part.at_rows(part.problem.target - part.residual, self._numbers)
        return scores + assess(part, control.tol).intercept
