"""Fits models that differ only in C and in their rows' weights, sharing the work.

`Folds` fits a grid's cells to every fold, and `Continuation` follows the C path of one kernel.
Neither needs an estimator.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from maxmargin._idioms import lazy
from maxmargin._threads import parallel_map
from maxmargin._types import Floats, Indices
from maxmargin.backends.factory import BackendFactory
from maxmargin.calibration.platt_scaling import Calibrator
from maxmargin.formulations.base import Formulation, Task
from maxmargin.formulations.data import Dataset, check_bounds
from maxmargin.kernels import RBF, Kernel
from maxmargin.kernels.base import lacks_width
from maxmargin.model.fitted import FittedModel
from maxmargin.optim.certificate import Status
from maxmargin.optim.control import Control, Profile
from maxmargin.optim.paths import Plan
from maxmargin.optim.solution import Solution
from maxmargin.runtime.kernel_choice import fitted_kernel
from maxmargin.runtime.settings import Settings
from maxmargin.solvers.smo.trainer import Trainer
from maxmargin.training.batched_path import BatchedPath
from maxmargin.training.c_path import (
    ChainedFoldsPath,
    FoldResult,
    JointFoldsPath,
    ParallelFoldsPath,
    Stage,
)
from maxmargin.training.fit import finished_model, prepare
from maxmargin.training.plan import CPathLoad, choose_plan, workload_of

#: The bytes that a backend holds for each variable, besides its packed row.
_VARIABLE_BYTES = 128
#: The training rows of a fold in the first subsample. Those of all five are then one working set.
_FIRST_SUBSAMPLE = 1500
#: Each subsample has this many times the rows of the one before.
_SUBSAMPLE_GROWTH = 8
#: A subsample saves too little unless it has at most this fraction of the rows.
_MOST_FRACTION = 0.4
#: A subsample has at least this many rows of each class, or all of them.
_LEAST_CLASS_ROWS = 100
#: Cells are compared on enough folds to have this many test rows.
_ENOUGH_TEST_ROWS = 3000
#: The same for a subsample, whose folds cost little.
_ENOUGH_TEST_ROWS_IF_CHEAP = 6000
#: In regression a test row counts this much, since a few large errors can decide a score.
_WORTH_OF_REGRESSION_ROW = 0.5
#: Of a fold's test rows, at most this many count for each one outside its commonest class.
_ROWS_PER_RARE_ROW = 10

CPath = ParallelFoldsPath | ChainedFoldsPath | JointFoldsPath


@dataclass
class Fold:
    """One split of the rows into training and test rows."""

    #: Covers all rows, with weight 0 outside training. Each fold has its own class weights.
    task: Task
    #: The training weights before class weights are applied.
    sample_weight: Floats
    test: Indices


class Rung(NamedTuple):
    """How much of the data a cell is scored on."""

    #: The numbers of the folds.
    folds: tuple[int, ...]
    #: The size of the subsample of each fold's training rows, or None for all of them.
    rows: int | None = None


class Folds:
    """The data and splits that all cells of a search share. It can be pickled for a cluster."""

    def __init__(
        self, formulation: Formulation, data: Dataset, settings: Settings, control: Control
    ) -> None:
        self.task, self.data = prepare(formulation, data, settings)
        self.sample_weight, self.threads = data.weight, settings.threads
        self._trainer = Trainer(formulation, self.data, settings, control)
        self._members = _members_of(self.task)
        self.splits: list[Fold] = []
        self._rung: Rung | None = None
        #: The ARD scales, if any. Feature k then has the cell's γ times `scales[k]`.
        self.scales: Floats | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_trainer": None}

    def diagonal(self) -> Floats:
        """Return K(x, x) for each row, under the kernel that the search was set up with."""
        return self._trainer.diagonal()

    def add(self, train: Any, test: Any) -> None:
        """Check and add one split. A row that `train` repeats gets that much more weight."""
        number, all_rows = len(self.splits), np.arange(len(self.sample_weight))
        if not len(train) or not len(test):
            raise ValueError(f"Fold {number} has no training rows or no test rows. Change cv.")
        sample_weight = np.bincount(all_rows[train], minlength=len(all_rows)) * self.sample_weight
        if not self.sample_weight[test].any():
            raise ValueError(f"Every test row of fold {number} has weight 0. Change cv.")
        used = (sample_weight > 0) & (self.task.weight > 0)
        if not used.any():
            raise ValueError(f"Every training row of fold {number} has weight 0. Change cv.")
        if (classes := self.task.summary.classes) is not None:
            counts = np.bincount(self.task.y[used], minlength=len(classes))
            if not counts.all():
                raise too_rare(classes[counts.argmin()], f"has no training row in fold {number}")
        self.splits.append(self._fold(np.where(used, sample_weight, 0.0), all_rows[test]))

    def _fold(self, sample_weight: Floats, test: Indices) -> Fold:
        task = self.task.formulation.task(replace(self.data, weight=sample_weight))
        return Fold(task, sample_weight, test)

    def stop_scoring(self, rows: Indices) -> bool:
        """Remove `rows` from every test set, and drop the folds left with nothing to score.

        If no fold would remain, change nothing and return False.
        """
        splits = [replace(fold, test=fold.test[~np.isin(fold.test, rows)]) for fold in self.splits]
        splits = [fold for fold in splits if self.sample_weight[fold.test].any()]
        self.splits = splits or self.splits
        return bool(splits)

    @property
    def numbers(self) -> Sequence[int]:
        """The number that each of `splits` has among all the folds."""
        return range(len(self.splits)) if self._rung is None else self._rung.folds

    def rungs(self) -> list[Rung]:
        """Return the rungs on which to compare cells, from the cheapest to one on all rows."""
        rungs, rows = [], _FIRST_SUBSAMPLE
        folds = self._enough_folds(_ENOUGH_TEST_ROWS_IF_CHEAP)
        while rows < len(self.sample_weight):
            if self.fraction(rung := Rung(folds, rows)) <= _MOST_FRACTION:
                rungs.append(rung)
            rows *= _SUBSAMPLE_GROWTH
        return [*rungs, Rung(self._enough_folds(_ENOUGH_TEST_ROWS))]

    def _enough_folds(self, test_rows: int) -> tuple[int, ...]:
        """Return the fewest folds with this many test rows, or else all.

        They are the last ones, which in a time series have the most training rows.
        """
        counts = []
        for fold in reversed(self.splits):
            count = len(tested := fold.test[self.task.weight[fold.test] > 0])
            if self.task.summary.classes is None:
                counts.append(_WORTH_OF_REGRESSION_ROW * count)
            else:
                commonest = np.bincount(self.task.y[tested], minlength=1).max()
                counts.append(min(count, _ROWS_PER_RARE_ROW * (count - commonest)))
        needed = int(np.cumsum(counts).searchsorted(test_rows)) + 1
        return tuple(range(len(self.splits))[-needed:])

    def fraction(self, rung: Rung) -> float:
        """Return the fraction of their training rows that a rung's folds are fitted to."""
        if rung.rows is None:
            return 1.0
        tasks = [self.splits[number].task for number in rung.folds]
        drawn = sum(sum(_class_counts(task, rung.rows).values()) for task in tasks)
        return drawn / sum(int(task.lengths.sum()) for task in tasks)

    def on(self, rung: Rung) -> Folds:
        """Return the folds of one rung. Their test rows stay as they are."""
        if rung == Rung(tuple(self.numbers)):
            return self
        part = copy(self)
        part._trainer, part._rung = self._trainer, rung
        part.splits = [self.splits[number] for number in rung.folds]
        if rung.rows is not None:
            part.splits = [self._subsampled(fold, rung.rows) for fold in part.splits]
        is_used = np.any([fold.sample_weight for fold in part.splits], axis=0)
        part._members = [rows[is_used[rows]] for rows in self._members]
        return part

    def _subsampled(self, fold: Fold, count: int) -> Fold:
        """Return a fold with about `count` training rows, weighted so that no class gains by it."""
        task, weight = fold.task, np.zeros(len(fold.sample_weight))
        counts = _class_counts(task, count)
        for rows, drawn in zip(task.groups, counts.values(), strict=True):
            chosen = rows[self._priorities[rows].argpartition(drawn - 1)[:drawn]]
            weight[chosen] = fold.sample_weight[chosen] * (len(rows) / drawn)
        return self._fold(weight * (sum(counts.values()) / task.lengths.sum()), fold.test)

    @lazy
    def _priorities(self) -> Indices:
        """The order in which subsamples take rows. The folds share it, and so most of the rows."""
        return np.random.default_rng(0).permutation(len(self.sample_weight))

    @property
    def shares_kernel_values(self) -> bool:
        """Whether the folds gain more from being fitted together than from a thread each."""
        factory = self._trainer.factory
        return factory.shares_passes or _holds_matrix(factory, max(map(len, self._members)))

    def scaled_kernel(self, gamma: float) -> Kernel:
        """Return the RBF kernel with the ARD scales, for this overall γ."""
        assert self.scales is not None
        return RBF(gamma * self.scales)

    def n_workers(self, tasks: int) -> int:
        """Return how many sets of `continuations` may run at once. They share `cache_size`."""
        factory, sizes = self._trainer.factory, [len(rows) for rows in self._members]
        if not factory.holds_several:
            return 1
        kept = sum(
            count * _bytes_kept(factory, size, len(self.splits))
            for size, count in Counter(sizes).items()
        )
        room = int(factory.policy.cache_bytes // kept)
        n_workers = min(factory.n_workers(sizes * tasks, self.threads), tasks)
        # A single problem that exceeds the cache is not kept, so the cache limits no workers.
        return n_workers if room == 0 and len(sizes) == 1 else min(n_workers, max(room, 1))

    def continuations(
        self, formulation: Formulation, settings: Settings, control: Control
    ) -> list[Continuation]:
        """Return each fold's `Continuation`, which fits it for any C and scores its test rows.

        Folds with the same kernel share one. A width of "scale" gives each fold its own kernel.
        """
        has_own_width = isinstance(settings.kernel, Kernel) and lacks_width(settings.kernel)
        keys, choices, tasks = [], {}, defaultdict[Any, dict[int, Task]](dict)
        for number, fold in enumerate(self.splits):
            kernel, gamma = fitted_kernel(
                settings, self.data.X, fold.sample_weight, settings.threads
            )
            keys.append(key := number if has_own_width else gamma)
            kernel = kernel if has_own_width else settings.kernel
            kernel = kernel if self.scales is None else self.scaled_kernel(gamma)
            choices[key] = replace(settings, gamma=gamma, kernel=kernel)
            tasks[key][number] = replace(fold.task, formulation=formulation)
        shared, room = {}, settings.cache_bytes / len(tasks)
        for key, own in tasks.items():
            trainer = Trainer(formulation, self.data, choices[key], control, like=self._trainer)
            shared[key] = Continuation(trainer, own, self._members, room)
        return [shared[key] for key in keys]


def _class_counts(task: Task, count: int) -> dict[int, int]:
    """Return how many rows of each class a subsample of about `count` rows takes."""
    return task.sample_counts(count, _LEAST_CLASS_ROWS, None)


def too_rare(label: Any, problem: str) -> ValueError:
    """Return the error for a class that the folds cannot all train on."""
    return ValueError(
        f"Class {label} is too rare for the folds: it {problem}. Use fewer or stratified folds, "
        "or drop that class or merge it with another."
    )


class Continuation:
    """Fits a model for each fold at rising values of C, with one C path per output."""

    def __init__(
        self, trainer: Trainer, tasks: Mapping[int, Task], members: Sequence[Indices], budget: float
    ) -> None:
        """Set up the paths for `tasks`, which maps each fold's number to its task.

        `members` has the sorted rows of each problem, over all folds. `budget` is the bytes that
        may be kept between values of C.
        """
        self._trainer, self._tasks, self._members = trainer, dict(tasks), members
        task, factory = next(iter(tasks.values())), trainer.factory
        self._unproven = Solution.unproven(epsilon=task.problem(0, trainer.diagonal).epsilon)
        sizes, calibrates = [len(rows) for rows in members], Calibrator.serves(task)
        fold_workers = 1
        if factory.shares_passes and not calibrates:
            fold_workers = factory.n_workers([max(sizes)] * len(tasks), trainer.threads)
        distinct, which = np.unique(sizes, return_inverse=True)
        self._load = CPathLoad(
            stores_kernel=np.array([_stores_kernel(factory, size) for size in distinct.tolist()])[
                which
            ],
            bytes_kept=np.array(
                [_bytes_kept(factory, size, len(tasks)) for size in distinct.tolist()]
            )[which],
            budget=budget,
            holds_several=factory.holds_several,
            calibrates=calibrates,
            fold_workers=fold_workers,
        )
        self._plan = self._plan_for(task)
        self._paths = [self._path(output) for output in range(len(self._plan.folds))]
        #: The one path of all outputs, if the plan gives them none of their own.
        self._batched = None
        if not self._paths:
            rows = np.unique(np.concatenate([each.grouped_rows for each in tasks.values()]))
            rows = (
                rows if task.summary.classes is None else rows[task.y[rows].argsort(kind="stable")]
            )
            self._batched = BatchedPath(trainer, self._plan, rows, budget)
        self._fold = 0
        self._results: list[FoldResult] = []

    @classmethod
    def on_all_rows(
        cls,
        formulation: Formulation,
        data: Dataset,
        settings: Settings,
        control: Control,
        largest_C: float,
    ) -> Continuation:
        """Return the continuation of a single fold that trains on every row."""
        task, data = prepare(formulation, data, settings)
        check_bounds(largest_C, task.weight)
        trainer = Trainer(formulation, data, settings, control)
        return cls(trainer, {0: task}, _members_of(task), trainer.factory.policy.cache_bytes)

    def _plan_for(self, task: Task) -> Plan:
        """Plan the fits at the task's C. Only the start and the precision depend on C."""
        trainer, n_folds = self._trainer, self._load.fold_workers
        at_once = trainer.factory.n_workers(task.sizes.tolist() * n_folds, trainer.threads)
        workload = workload_of(task, trainer)._replace(
            c_path=self._load, most_workers=max(at_once // n_folds, 1)
        )
        return choose_plan(task.formulation, workload, trainer.settings)

    def _path(self, output: int) -> CPath:
        """Set up the kind of C path that the plan gives this output."""
        trainer, rows, keep = self._trainer, self._members[output], output < self._plan.kept
        if self._plan.folds[output] == "joint":
            return JointFoldsPath(trainer, rows)
        if self._plan.folds[output] == "parallel":
            return ParallelFoldsPath(trainer, rows, self._load.fold_workers, keep=keep)
        return ChainedFoldsPath(trainer, rows, keep=keep, precise=self._load.stores_kernel[output])

    def solve(self, C: float, fold: int = 0) -> Status:
        """Solve one fold at C, and return the status. The values of C must come in rising order."""
        if self._tasks[fold].formulation.effective_C != C:
            for at, task in self._tasks.items():
                self._tasks[at] = replace(task, formulation=replace(task.formulation, **{"C": C}))
            self._plan = self._plan_for(self._tasks[fold])
        if fold != self._fold:
            self._fold, self._results = fold, []
        trainer, task, plan = self._trainer, self._tasks[fold], self._plan
        self._calibrator = Calibrator.for_task(task, trainer.control)
        if self._batched is not None:
            self._solution = self._batched.solve(fold, task, plan, self._calibrator)
        else:
            self._solution = self._solve_by_paths(C, fold)
        self._read = task.formulation.read(self._solution, task.summary, trainer.control.tol)
        return self._read.certificate().status

    def model(self) -> FittedModel[Any]:
        """Return the model of the last solve."""
        task = self._tasks[self._fold]
        return finished_model(task, self._trainer, self._plan, self._solution, self._calibrator)

    def _solve_by_paths(self, C: float, fold: int) -> Solution:
        """Take each output's own path to C."""
        trainer, plan = self._trainer, self._plan
        threads = max(trainer.threads // plan.workers, 1)

        def work(at: int) -> FoldResult:
            if at and trainer.control.out_of_time():
                return FoldResult(self._unsolved(at), None)
            builders = {
                number: partial(each.problem, at, trainer.diagonal)
                for number, each in self._tasks.items()
            }
            stage = Stage(C, builders, threads, plan.cold_start, self._calibrator)
            return self._paths[at].solve(stage, fold)

        outputs = range(len(self._paths))
        self._results = parallel_map(work, outputs, plan.workers, trainer.control.cancelled)
        return Solution.of([result.solution for result in self._results])

    def _unsolved(self, output: int) -> Solution:
        """Return an uncertified solution for an output that there is no time to solve.

        It is the one for the last C, which is feasible since C has not fallen, or else zero.
        """
        if not self._results or not len((last := self._results[output].solution).rows):
            return self._unproven
        solution = Solution.unproven(last.report.intercept, last.report.epsilon)
        return solution.with_beta(last.rows, last.coefficients, Profile())

    def scores(self, rows: Indices) -> Floats | None:
        """Return the last solve's scores on `rows`, or None if it takes the model to find them.

        The shape is (len(rows), outputs).
        """
        if self._batched is not None:
            sums = self._batched.sums(self._solution, rows)
            return None if sums is None else sums + self._read.intercept
        columns = []
        for (_, sums), members in zip(self._results, self._members, strict=True):
            places = np.minimum(np.searchsorted(members, rows), len(members) - 1)
            if sums is None or (members[places] != rows).any():
                return None
            columns.append(sums[places])
        return np.column_stack(columns) + self._read.intercept


def _members_of(task: Task) -> list[Indices]:
    """Return the sorted rows of each of the task's problems."""
    return [np.sort(task.rows(output)) for output in range(len(task.outputs))]


def _holds_matrix(factory: BackendFactory, size: int) -> bool:
    """Return whether the host would store a problem's kernel values, as a matrix or in a cache."""
    policy, kernel = factory.policy, factory.rows
    return policy.is_one_working_set(size, kernel) or policy.cache_need(size, kernel) > 0


def _stores_kernel(factory: BackendFactory, size: int) -> bool:
    """Do as `_holds_matrix` for the factory's backends. Those that share passes lack a cache."""
    if factory.shares_passes:
        return factory.policy.is_one_working_set(size, factory.rows)
    return _holds_matrix(factory, size)


def _bytes_kept(factory: BackendFactory, size: int, folds: int) -> float:
    """Estimate the bytes that a problem's backends hold between values of C.

    That is its kernel matrix if it is stored, and otherwise each fold's packed rows.
    """
    if _holds_matrix(factory, size):
        return 8.0 * size * size
    return size * folds * (4.0 * factory.rows.cost + _VARIABLE_BYTES)
