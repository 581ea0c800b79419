"""The course of a fit on a cluster, which goes on when a worker is lost."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from maxmargin._arrays import concatenated
from maxmargin._threads import thread_count
from maxmargin.backends.cluster.backend import ClusterBackend
from maxmargin.backends.cluster.crew import Crew, WorkerLost
from maxmargin.backends.cluster.placement import active_client, spread
from maxmargin.backends.cluster.shard import Shard
from maxmargin.backends.policy import Policy
from maxmargin.machines.base import Machine, Task
from maxmargin.machines.data import Census
from maxmargin.model.fitted import FittedModel
from maxmargin.solver.control import Control, Round
from maxmargin.solver.decomposition import solve
from maxmargin.solver.fits import Fit, Fits
from maxmargin.solver.problem import HARD_KINDS, DualProblem, net_by_row
from maxmargin.solver.sparse_beta import SparseBeta
from maxmargin.training.assembly import Space, assemble
from maxmargin.training.checkpoint import Checkpoint, kept_in_file
from maxmargin.training.cluster.intake import Check, Overview, take_in
from maxmargin.training.running import controlled
from maxmargin.training.separability import refuse_if_inseparable
from maxmargin.training.settings import Settings

#: How many workers may be lost with no progress in between, before the fit gives up.
_FRUITLESS_LOSSES = 4

_log = logging.getLogger("maxmargin")


def fit_on_cluster(
    machine: Machine,
    X: Any,
    columns: Mapping[str, Any],
    check: Check,
    settings: Settings,
    previous: FittedModel[Any] | None = None,
) -> FittedModel[Any]:
    """X is a Dask collection, and `columns` has its "y" and its "sample_weight"."""
    client = active_client()
    with controlled(settings) as control, ExitStack() as stack:
        job, losses, progress = _Job(machine, check, settings, control, stack), 0, 0
        if settings.warm_start and previous is not None:
            job.guesses = _coefficients_of(previous)
        while True:
            try:
                with spread(client, X, columns) as crew:
                    return job.run(crew)
            except WorkerLost as error:
                losses, progress = 1 + losses * (job.steps == progress), job.steps
                if losses == _FRUITLESS_LOSSES:
                    raise RuntimeError(
                        f"The fit lost a worker {losses} times in a row without progress "
                        f"({error}). Check that the workers have memory for their rows, and "
                        "that this process can connect to them directly."
                    ) from error
                _log.warning("Lost a worker (%s). Dealing the rows again.", error)


class _Job:
    """The state of a fit, all of which outlives the workers."""

    def __init__(
        self, machine: Machine, check: Check, settings: Settings, control: Control, stack: ExitStack
    ) -> None:
        self._machine, self._check, self._settings = machine, check, settings
        self._control, self._stack = control, stack
        self._overview: Overview | None = None
        self._checkpoint: Checkpoint | None = None
        self._fits: list[Fit] = []
        self.guesses: dict[int, SparseBeta] = {}
        #: The solver's steps: in all, and in the attempts at this problem that were cut short.
        self.steps = self._earlier_steps = 0

    def run(self, crew: Crew) -> FittedModel[Any]:
        """Goes on from where the last crew left off."""
        machine, settings = self._machine, self._settings
        overview = take_in(crew, self._check, machine, settings, self._overview)
        if self._overview is not None and overview is not self._overview:
            _log.warning("The rows came back in another order. Starting from the beginning.")
            self._fits, self.guesses = [], {}
        self._overview = overview
        if settings.checkpoint is not None and self._checkpoint is None:
            opened = kept_in_file(machine, settings, overview.fingerprint)
            self._checkpoint = self._stack.enter_context(opened)
            self.guesses |= self._checkpoint.saved
        for output in range(len(self._fits), len(machine.outputs(overview.census))):
            self._fits.append(self._solve(crew, overview, output))
        return self._model(crew, overview)

    def _solve(self, crew: Crew, overview: Overview, output: int) -> Fit:
        settings, shared, earlier = self._settings, overview.kernel, self._earlier_steps
        build = partial(_share_of, self._machine, overview.census, output)
        # LocalCluster sets OMP_NUM_THREADS=1 in this process too, and means it for its workers.
        threads, policy = thread_count(settings.n_jobs or -1), Policy(settings.cache_bytes)
        guess = self.guesses.get(output)
        backend = ClusterBackend(crew, shared, build, guess, policy, self._control, threads)

        def after_round(state: Round) -> None:
            self.steps += state.iterations - self._earlier_steps
            self._earlier_steps = state.iterations
            self._control.report(*state)
            if self._checkpoint is not None:
                self._checkpoint.follow(output, backend.coefficients)

        try:
            solution = solve(
                backend,
                replace(self._control, callback=after_round),
                valid_kernel=shared.kernel.is_valid,
                shrinking=bool(settings.shrinking),
                shifted=self._machine.shifts_offset or shared.origin is not None,
                iterations=earlier,
            )
            support = backend.support()
        except WorkerLost:
            self.guesses[output] = backend.coefficients()
            raise
        if self._checkpoint is not None:
            self._checkpoint.let_go()
        if support.kind in HARD_KINDS:
            refuse_if_inseparable(solution.certificate, support, support.start, None)
        self._earlier_steps = 0
        return Fit.of(solution, *net_by_row(support, support.start), backend.profile)

    def _model(self, crew: Crew, overview: Overview) -> FittedModel[Any]:
        """Made as if the support vectors were all the data, and then renumbered."""
        support = np.unique(np.concatenate([fit.rows for fit in self._fits]))
        numbers, *taken = zip(*crew.ask(Shard.take, support), strict=True)
        order = np.argsort(np.concatenate(numbers))
        X, y, weight = (concatenated(parts)[order] for parts in taken)
        fits = [replace(fit, rows=np.searchsorted(support, fit.rows)) for fit in self._fits]
        shared = overview.kernel
        space = Space(shared.kernel, overview.gamma, X, overview.schema, shared.origin)
        task = Task(self._machine, overview.census, y, weight)
        model = assemble(task, space, Fits.of(fits), self._control.tol)
        traffic = {name: dict(costs) for name, costs in crew.traffic.items()}
        return replace(
            model,
            support=support[model.support],
            shape=overview.shape,
            diagnostics=replace(model.diagnostics, traffic=traffic),
        )


def _share_of(machine: Machine, census: Census, output: int, shard: Shard) -> DualProblem:
    """Runs on a worker."""
    return Task(machine, census, shard.y, shard.weight).problem(output, shard.rows.diagonal)


def _coefficients_of(model: FittedModel[Any]) -> dict[int, SparseBeta]:
    """Each coefficient is offered to both variables of its row. The bounds then pick one."""
    columns, guesses = model.expansion.coefficients, {}
    for output in range(columns.shape[1]):
        column = columns[:, [output]]
        names = 2 * model.support[column.indices].astype(np.int64)
        guesses[output] = SparseBeta(np.r_[names, names + 1], np.tile(column.data, 2))
    return guesses
