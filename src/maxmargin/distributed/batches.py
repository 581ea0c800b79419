"""Solves small class pairs and targets in parallel, a batch of them to each Dask task."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from maxmargin._types import Floats, Indices
from maxmargin.calibration.platt_scaling import Calibrator
from maxmargin.distributed.rows import Rows, SpreadRows
from maxmargin.distributed.task_runner import for_tasks
from maxmargin.formulations.base import Formulation
from maxmargin.formulations.data import DataSummary
from maxmargin.optim.control import Control
from maxmargin.optim.paths import Plan
from maxmargin.optim.problem import SparseBeta
from maxmargin.optim.solution import Solution
from maxmargin.runtime.checkpoint import BetaRecorder
from maxmargin.runtime.settings import Settings
from maxmargin.solvers.smo.starts import SavedStart
from maxmargin.solvers.smo.trainer import Trainer
from maxmargin.training.plan import choose_plan, workload_of

#: A bin gathers whole classes on one worker: about this many bytes, and under twice as many. A
#: batch needs at most two bins.
BIN_BYTES = 2**27
#: Batches of equal size may differ in cost. With several for each thread, Dask can balance them.
_BATCHES_PER_THREAD = 2


class SolvedOutputs(NamedTuple):
    """The results for some of a model's outputs."""

    outputs: Indices
    #: Their rows are numbered as in the whole data set.
    solution: Solution
    #: A column of `Calibration.sigmoids` for each output.
    sigmoids: Floats | None
    #: Each output's β, for a checkpoint.
    betas: dict[int, SparseBeta]


@dataclass(frozen=True)
class Assignment:
    """Some outputs, and all that a worker needs to solve them besides their rows."""

    formulation: Formulation
    summary: DataSummary
    #: Their kernel is an object, with every width resolved.
    settings: Settings
    #: The point that is subtracted from the rows under a linear kernel.
    origin: Floats | None
    outputs: Indices
    guesses: Mapping[int, SparseBeta]

    def only(self, outputs: Indices) -> Assignment:
        guesses = {at: self.guesses[at] for at in outputs.tolist() if at in self.guesses}
        return replace(self, outputs=outputs, guesses=guesses)


def are_small(rows: SpreadRows, plan: Plan) -> np.ndarray:
    """Return a mask of the outputs that are small by the plan, and whose classes each fit a bin."""
    fits_a_bin = (rows.group_bytes[rows.outputs] <= BIN_BYTES).all(axis=1)
    return np.asarray((rows.sizes <= plan.largest_small) & fits_a_bin)


def solve_batches(rows: SpreadRows, job: Assignment, control: Control) -> Iterator[SolvedOutputs]:
    """Solve the job's outputs in batches of about equal work, and yield each batch as it ends."""
    if not len(job.outputs):
        return
    runner, bin_of = rows.runner, rows.group_bytes.cumsum() // BIN_BYTES
    needs, bins, futures = bin_of[rows.outputs[job.outputs]], {}, []
    for at in np.unique(needs):
        bins[at] = runner.submit(Rows.joined, list(rows.of_groups(np.flatnonzero(bin_of == at))))
    work = rows.sizes[job.outputs].astype(float) ** 2
    work /= work.sum() / _BATCHES_PER_THREAD / runner.n_threads()
    for needed in np.unique(needs, axis=0):
        own = np.flatnonzero((needs == needed).all(axis=1))
        batch_of = np.floor(work[own].cumsum() - work[own] / 2)
        for due in np.split(job.outputs[own], np.flatnonzero(np.diff(batch_of)) + 1):
            solve = partial(_solve, job.only(due), for_tasks(control))
            futures.append(runner.submit(solve, [bins[at] for at in np.unique(needed)]))
    del bins
    for future in runner.as_finished(futures):
        yield future.result()


def _solve(job: Assignment, limits: Callable[[], Control], bins: Sequence[Rows]) -> SolvedOutputs:
    """Solve and calibrate the job's outputs on the rows of these bins. Runs on a worker."""
    rows, control = Rows.joined(bins), limits()
    if job.summary.classes is not None:
        needed = job.formulation.outputs(job.summary)[job.outputs]
        rows = rows.take(np.flatnonzero(np.isin(rows.y, needed)))
    task = rows.task(job.formulation, job.summary)
    trainer = Trainer.on_rows(task, rows.X, job.settings, control, job.origin)
    calibrator, recorder = Calibrator.for_task(task, control), BetaRecorder(rows.numbers)
    solution = trainer.solve_all(
        task,
        choose_plan(job.formulation, workload_of(task, trainer, job.outputs), job.settings),
        calibrator,
        outputs=job.outputs,
        starts=[SavedStart(job.guesses, task, rows.numbers)] if job.guesses else [],
        observers=[] if job.settings.checkpoint is None else [recorder],
    )
    solution = replace(solution, rows=rows.numbers[solution.rows])
    sigmoids = calibrator.sigmoids[:, job.outputs] if calibrator else None
    return SolvedOutputs(job.outputs, solution, sigmoids, recorder.saved)
