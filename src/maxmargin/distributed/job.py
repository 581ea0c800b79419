"""The course of a fit on a cluster. Its state is on the client, so it outlives the workers.

In an exact fit, one task solves a small output, and all workers share a large one.
"""

from __future__ import annotations

import logging
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from maxmargin._arrays import random_state_of
from maxmargin._types import Floats
from maxmargin.backends.policy import ONE_WORKING_SET
from maxmargin.calibration.platt_scaling import Calibration, Calibrator
from maxmargin.distributed.batches import Assignment, SolvedOutputs, are_small, solve_batches
from maxmargin.distributed.collections import current_client
from maxmargin.distributed.intake import Check, Inputs, load_rows
from maxmargin.distributed.recovery import retried
from maxmargin.distributed.reduced_set import fit_on_centers
from maxmargin.distributed.rows import SpreadRows
from maxmargin.distributed.smo.spread import solve_together
from maxmargin.distributed.task_runner import runner_on
from maxmargin.formulations.base import Formulation
from maxmargin.formulations.classification import Classification
from maxmargin.kernels import Linear
from maxmargin.model.fitted import FittedModel
from maxmargin.optim.control import Control, Round
from maxmargin.optim.paths import EarlierWork, Plan
from maxmargin.optim.problem import SparseBeta
from maxmargin.optim.solution import Solution
from maxmargin.runtime.checkpoint import Checkpoint, kept_in_file
from maxmargin.runtime.progress import Progress, controlled
from maxmargin.runtime.settings import CenterSettings, Settings
from maxmargin.solvers.assembly import Space, assemble, with_late_calibration_reported
from maxmargin.solvers.smo.starts import resumed
from maxmargin.tiles.linear import origin_of
from maxmargin.training.plan import Workload, choose_plan

#: The rows sampled to choose a linear kernel's origin.
_SAMPLE_ROWS = 256


def fit_on_cluster(
    formulation: Formulation,
    inputs: Inputs,
    check: Check,
    settings: Settings,
    previous: FittedModel[Any] | None = None,
) -> FittedModel[Any]:
    """Fit a model to the Dask collection "X" of the `inputs`, with "y" and "sample_weight"."""
    if (client := current_client()) is None:
        raise ValueError(
            "Training on a Dask collection needs a cluster. Create a dask.distributed.Client "
            "first, or pass X.compute() to train in this process."
        )
    if client.asynchronous:
        raise ValueError("Training needs a blocking Client. Create it with asynchronous=False.")
    previous = previous if settings.warm_start else None
    on_centers = isinstance(settings, CenterSettings)
    progress = Progress(settings, "relative gap") if on_centers else Progress(settings)
    with controlled(settings, progress) as control, ExitStack() as stack:
        job = Job(settings, control, stack)
        if previous is not None and not (on_centers or previous.on_centers):
            job.start_from(resumed(previous, formulation.effective_C))

        def attempt() -> FittedModel[Any]:
            with runner_on(client, control.deadline) as runner:
                job.require_same(rows := load_rows(runner, inputs, check, formulation, settings))
                if isinstance(settings, CenterSettings):
                    return fit_on_centers(rows, settings, control, progress, previous)
                return job.fit_exactly(rows)

        return with_late_calibration_reported(retried(attempt, job.steps), control)


@dataclass
class Job:
    """What a fit has achieved, over all its attempts."""

    settings: Settings
    control: Control
    stack: ExitStack
    #: The rows of the last attempt.
    rows: SpreadRows | None = None
    checkpoint: Checkpoint | None = None
    solved: list[SolvedOutputs] = field(default_factory=list)
    #: Each output's latest β, and its SMO iterations.
    betas: dict[int, SparseBeta] = field(default_factory=dict)
    iterations: dict[int, int] = field(default_factory=dict)

    def steps(self) -> int:
        return int(sum(self.iterations.values()))

    def start_from(self, model: FittedModel[Any]) -> None:
        """Take each output's β from a fitted model."""
        columns = model.expansion.coefficients
        for output, (start, stop) in enumerate(pairwise(columns.indptr)):
            rows = model.support[columns.indices[start:stop]]
            self.betas[output] = SparseBeta.by_sign(rows, columns.data[start:stop])

    def require_same(self, rows: SpreadRows) -> None:
        """Raise if the rows differ from the last attempt's. Start over if only their order does."""
        earlier, self.rows = self.rows or rows, rows
        if rows.checksum != earlier.checksum:
            raise RuntimeError(
                "A worker was lost, and computing the training data again gave other values. Make "
                "the collection reproducible: seed what is random, and leave its files unchanged."
            )
        if rows.fingerprint != earlier.fingerprint:  # as a shuffle that has run again may leave it
            logging.getLogger("maxmargin").warning("The rows are in another order. Starting over.")
            self.solved, self.betas = [], {}

    def fit_exactly(self, rows: SpreadRows) -> FittedModel[Any]:
        """Solve the outputs that earlier attempts left unsolved, and return the model."""
        formulation, settings, origin = rows.formulation, self.settings, None
        earlier: tuple[EarlierWork, ...] = ("warm start",) if self.betas else ()
        if settings.checkpoint is not None and self.checkpoint is None:
            opened = kept_in_file(formulation, settings, rows.fingerprint)
            self.checkpoint = self.stack.enter_context(opened)
            self.betas |= self.checkpoint.saved
            earlier = ("checkpoint",) if self.checkpoint.saved else earlier
        if isinstance(formulation, Classification) and Calibrator.serves(rows):
            seed = random_state_of(formulation.random_state).randint(2**31 - 1)
            rows.formulation = formulation = replace(formulation, random_state=seed)
        if isinstance(rows.kernel, Linear) and formulation.ignores_origin:
            origin = origin_of(rows[rows.sample(_SAMPLE_ROWS)])
        workload = Workload(
            rows.sizes,
            rows=int(rows.lengths.sum()),
            earlier=earlier,
            one_working_set=ONE_WORKING_SET,
            cluster_threads=rows.runner.n_threads(),
        )
        plan = choose_plan(formulation, workload, settings)

        due = np.delete(np.arange(len(rows.sizes)), [at for s in self.solved for at in s.outputs])
        settings = replace(settings, kernel=rows.kernel, gamma=rows.gamma, n_jobs=1)
        whole = Assignment(formulation, rows.summary, settings, origin, due, self.betas)
        is_small = are_small(rows, plan)[due]
        for solved in solve_batches(rows, whole.only(due[is_small]), self.control):
            self.solved.append(solved)
            self.iterations |= zip(solved.outputs, solved.solution.iterations, strict=True)
            self._keep(solved.betas, float(solved.solution.report.violation.max()))
        for output in due[~is_small].tolist():
            part, steps = whole.only(np.array([output])), self.iterations.get(output, 0)
            record = partial(self.record_round, output)
            self.solved.append(solve_together(rows, part, steps, self.control, record))
        return self._model(rows, origin, plan)

    def record_round(self, output: int, state: Round) -> None:
        self.iterations[output] = state.iterations
        self._keep({output: state.backend}, state.violation)

    def _keep(self, betas: dict[int, SparseBeta], violation: float) -> None:
        """Keep these outputs' β, from which the fit goes on if a worker or the client is lost."""
        self.betas |= betas
        if self.checkpoint is not None:
            self.checkpoint.keep(betas)
        self.control.report(self.steps(), violation)

    def _model(self, rows: SpreadRows, origin: Floats | None, plan: Plan) -> FittedModel[Any]:
        """Assemble the model as if the support vectors were all the data, and renumber its rows."""
        outputs, solutions, sigmoids, _ = zip(*self.solved, strict=True)
        solution = Solution.joined(solutions).take(order := np.argsort(np.concatenate(outputs)))
        # A model with no support vector still needs one row, for the width and type of X.
        taken = rows.take(np.unique(solution.rows) if len(solution.rows) else rows.sample(1))
        solution = replace(solution, rows=taken.numbers.searchsorted(solution.rows))
        space = Space(rows.kernel, rows.gamma, taken.X, rows.schema, origin)
        task = taken.task(rows.formulation, rows.summary)
        model = assemble(task, space, solution, plan, self.control.tol)
        if Calibrator.serves(rows):
            model = Calibration(np.hstack(sigmoids)[:, order]).applied_to(model)
        return replace(model, support=taken.numbers[model.support], shape=rows.shape)
