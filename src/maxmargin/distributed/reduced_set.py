"""A fit on a reduced set of centers, over a cluster.

Small subsamples are fetched and solved on the client. For larger ones, each step of the solver is
an ordinary Dask task on each partition. A step is a pure function, so Dask may move, spill or
repeat it as it sees fit.
"""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np

from maxmargin._deadline import TimeIsUp
from maxmargin._types import Floats, Indices
from maxmargin.distributed.rows import SpreadRows, WeightedPartition
from maxmargin.distributed.task_runner import Abandonment, TaskRunner
from maxmargin.model.fitted import FittedModel
from maxmargin.optim.control import Control
from maxmargin.runtime.progress import Progress
from maxmargin.runtime.settings import CenterSettings
from maxmargin.solvers.reduced_set.centers import refuse_unsuited
from maxmargin.solvers.reduced_set.newton import Estimate
from maxmargin.solvers.reduced_set.problems import EVERY_ROW, Outcome, Problems, Subset
from maxmargin.solvers.reduced_set.shard import Report, Shard, Shards, added, shard_slices
from maxmargin.tiles.basis import Basis, Centers
from maxmargin.training.reduced_set_fit import Source, fit_source

#: Up to this many rows, a pass on the client is quicker than a round of tasks.
MOST_FETCHED_ROWS = 1 << 15
#: The same limit in numbers, which matters for wide rows.
_MOST_FETCHED_CELLS = 1 << 24
#: The most reports that one task adds up.
_FAN_IN = 8
#: The most bytes that a shard holds for each row, by which Dask accounts for its memory.
_BYTES_PER_ROW = 56
#: Serializes calls of a user's kernel function, which may not be thread-safe.
_USER_KERNEL_LOCK = threading.Lock()


def fit_on_centers(
    rows: SpreadRows,
    settings: CenterSettings,
    control: Control,
    progress: Progress,
    previous: FittedModel[Any] | None,
) -> FittedModel[Any]:
    """Fit a model on centers. It keeps no state, since Dask recomputes what a lost worker held."""
    # LocalCluster sets OMP_NUM_THREADS=1 in this process too, and means it for its workers.
    settings, threads = replace(settings, n_jobs=settings.n_jobs or -1), rows.runner.n_threads()
    refuse_unsuited(rows.formulation, rows, settings)

    def problems(basis: Basis) -> Problems:
        centers = rows.runner.submit(copy.copy, basis)
        return _SpreadProblems(rows, rows, basis, control, settings.threads, centers)

    known = rows.schema, rows.kernel, rows.gamma, lambda: rows.fingerprint
    source = Source(rows, rows, *known, problems, cluster_threads=threads)
    return fit_source(source, settings, control, progress, previous)


@dataclass(frozen=True)
class _SpreadProblems(Problems):
    """The outputs' problems on a basis, with their rows on the cluster."""

    task: SpreadRows
    #: A future of the `Centers`.
    centers: Any

    def _is_worth_fetching(self, size: float) -> bool:
        """Tell whether so many rows are better fetched and solved on the client."""
        return size <= min(MOST_FETCHED_ROWS, _MOST_FETCHED_CELLS / self.task.cells)

    def _on(self, rows: Indices) -> Problems:
        """Fetch these rows, and return the problems on them alone."""
        task, X = self.task.on(rows), self.X[rows]
        return Problems(task, X, self.basis, self.control, self.threads, plan=self.plan)

    def in_this_process(self) -> Problems:
        return self._on(self.task.sample(np.inf))

    def approach(self, output: int, subset: Subset, start: Estimate, goal: float = 0.0) -> Estimate:
        if not self._is_worth_fetching(self.size(output, subset)):
            return super().approach(output, subset, start, goal)
        return self._on(self.rows(output, subset)).approach(output, EVERY_ROW, start, goal)

    def solve(self, output: int, start: Estimate) -> Outcome:
        size = int(self.task.sizes[output])
        if self.control.out_of_time() or not (self._is_worth_fetching(size) or self.is_small(size)):
            return super().solve(output, start)
        return self._on(self.rows(output)).solve(output, start)

    def scores(self, rows: Indices, point: Floats) -> Floats:
        return self._on(rows).scores(np.arange(len(rows)), point)

    def shards(self, output: int, subset: Subset) -> Shards:
        rows, runner, cells, cap = self.task, self.task.runner, self.task.cells, self.cap(output)

        def begin(part: WeightedPartition, quotas: Indices, centers: Centers) -> PartitionState:
            """Draw a partition's part of the subset, and split it into shards."""
            numbers, shards = np.setdiff1d(part.draw(quotas), subset.without, True), []
            for some in shard_slices(len(numbers), cells, centers):
                problem = part.task.on(numbers[some] - part.first_row).problem(output)
                problem = replace(problem, rows=numbers[some][problem.rows])
                shards.append(_without_X(Shard.of(part, problem, centers, cap)))
            return PartitionState(shards)

        parts, quotas = rows.quotas(subset.size, subset.least, output)
        states = runner.map(begin, parts, list(quotas), centers=self.centers)
        size = quotas.sum() * min(self.threads / min(runner.n_threads(), len(parts)), 1)
        return SpreadShards(runner, parts, states, self.centers, self.control, size, cells)


@dataclass(frozen=True)
class PartitionState:
    """A partition's shards after a step, and their report. They lack X, which Dask has already."""

    shards: list[Shard]
    report: Any = None

    def __sizeof__(self) -> int:
        wholes = [shard.within[0] if shard.within else shard for shard in self.shards]
        return sum(_BYTES_PER_ROW * whole.problem.size + whole.k_beta.nbytes for whole in wholes)


def _without_X(shard: Shard) -> Shard:
    within = shard.within and (_without_X(shard.within[0]), shard.within[1])
    return replace(shard, X=None, within=within)


@dataclass
class SpreadShards:
    """Implements `solvers.reduced_set.shard.Shards`. Raises `TimeIsUp` at the deadline."""

    runner: TaskRunner
    #: Futures: of each partition's X, of its `PartitionState`, and of the `Centers`.
    parts: Sequence[Any]
    states: Sequence[Any]
    centers: Any
    control: Control
    size: float
    cells: float

    def each(self, step: Callable[..., tuple[Shard, Report]], *arguments: Any) -> Report:
        """Apply a step to every shard, and return the sum of their reports."""
        if self.control.out_of_time():
            raise TimeIsUp
        runner, take = self.runner, functools.partial(_run_step, step, arguments)
        states = runner.map(take, self.parts, self.states, centers=self.centers, key=step.__name__)
        reports = runner.map(attrgetter("report"), states, key="report")
        while len(reports) > _FAN_IN:
            groups = [reports[start : start + _FAN_IN] for start in range(0, len(reports), _FAN_IN)]
            reports = runner.map(_sum, groups)
        report: Report = _sum(runner.gather(reports, self.control.deadline))
        self.states = states
        return report


@np.errstate(all="ignore")  # an overflow is reported once it reaches a score
def _run_step(step: Any, arguments: Any, X: Any, state: Any, centers: Centers) -> PartitionState:
    """Apply a step to the shards of one partition. Runs on a worker."""
    control, taken = Control(0.0, cancelled=Abandonment()), []
    for shard in state.shards:
        control.out_of_time()
        with nullcontext() if centers.program.is_native else _USER_KERNEL_LOCK:
            taken.append(step(replace(shard, X=X), centers, *arguments))
    return PartitionState([_without_X(shard) for shard, _ in taken], _sum([r for _, r in taken]))


def _sum(reports: Sequence[Any]) -> Any:
    """Add up reports, skipping the None of a partition that has no row in the problem."""
    present = [report for report in reports if report is not None]
    return functools.reduce(added, present) if present else None
