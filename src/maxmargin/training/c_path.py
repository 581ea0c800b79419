"""The C path of one class pair or target: its solutions for every fold and rising values of C.

A held-out row stays in the problem as a variable pinned to zero. So the folds share their rows and
kernel values, and the row's score can be read from its residual.

The three kinds of path differ in how the folds share work. Each has `solve(stage, fold)`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from maxmargin._threads import parallel_map
from maxmargin._types import Floats, Indices
from maxmargin.backends.cpu.backend import CpuBackend, Residuals
from maxmargin.calibration.platt_scaling import Calibrator
from maxmargin.optim.backend import LocalBackend
from maxmargin.optim.feasible_points import bounds_of, carried, mostly_bounded, starting_near
from maxmargin.optim.paths import ColdStart
from maxmargin.optim.problem import DualProblem, joint_problem
from maxmargin.optim.solution import Solution
from maxmargin.solvers.smo.joint_folds import Checked, JointFoldsBackend
from maxmargin.solvers.smo.trainer import SolvedProblem, Trainer
from maxmargin.tiles.rounding import FLOAT64


class Stage(NamedTuple):
    """One value of C on the path, with a function per fold that builds its problem."""

    C: float
    problems: Mapping[int, Callable[[], DualProblem]]
    threads: int
    cold_start: ColdStart
    calibrator: Calibrator | None


class FoldResult(NamedTuple):
    """One fold's solution at one value of C."""

    solution: Solution
    #: Σ β K(row, ·) for each row of any fold, or None unless it is known in float64.
    sums: Floats | None


class JointFoldsPath:
    """A C path whose folds run SMO jointly, so that each kernel value serves them all.

    It suits problems whose kernel values are computed afresh, and not cached.
    """

    def __init__(self, trainer: Trainer, rows: Indices) -> None:
        self._trainer, self._rows, self._C = trainer, rows, 0.0
        self._problems: dict[int, DualProblem] = {}
        self._checked: dict[int, Checked] = {}
        self._solutions: dict[int, Floats] = {}
        self._steps: dict[int, int] = {}

    def solve(self, stage: Stage, fold: int) -> FoldResult:
        """Finish and certify one fold, after running all folds jointly if this C is new."""
        if stage.C != self._C:
            self._run_jointly(stage)
        trainer, checked = self._trainer, self._checked[fold]
        problem = replace(self._problems[fold], start=self._solutions[fold])
        backend: LocalBackend
        if np.array_equal(problem.start, checked.beta):
            # Usually no work is left, and in float64 the known residuals need no further check.
            policy = trainer.factory.in_float64().policy
            backend = CpuBackend.load(
                problem,
                trainer.factory.rows,
                policy,
                trainer.control,
                stage.threads,
                checked.residuals,
            )
        else:  # time ran out
            backend = trainer.factory.load(problem, trainer.control, stage.threads)
        control = replace(trainer.control, max_iter=trainer.control.max_iter - self._steps[fold])
        solution = trainer.solve(backend, control).after(self._steps[fold])
        self._solutions[fold] = backend.coefficients()
        return FoldResult(solution, _sums(backend, solution))

    def _run_jointly(self, stage: Stage) -> None:
        """Run SMO on all the folds jointly at the stage's C, starting from those at the last C."""
        trainer = self._trainer
        problems = {
            fold: _extended_to(build(), self._rows) for fold, build in stage.problems.items()
        }
        starts, bases = zip(
            *(self._carried(stage.C, *each) for each in problems.items()), strict=True
        )
        joint = joint_problem(
            [replace(p, start=base.beta) for p, base in zip(problems.values(), bases, strict=True)]
        )
        known = Residuals(*np.swapaxes([base.residuals for base in bases], 0, 1))
        backend = JointFoldsBackend.load(
            joint,
            trainer.factory.rows,
            trainer.factory.policy,
            trainer.control,
            stage.threads,
            known,
        )
        (beta, (values, error)), steps = backend.run_jointly(np.array(starts))
        self._C, self._problems = stage.C, problems
        self._solutions = dict(zip(problems, backend.coefficients(), strict=True))
        for at, fold in enumerate(problems):
            self._checked[fold] = Checked(beta[at], Residuals(values[at], error[at]))
            self._steps[fold] = int(steps[at])

    def _carried(self, C: float, fold: int, problem: DualProblem) -> tuple[Floats, Checked]:
        """Return a fold's start at a new C, and a nearby feasible β whose residuals are known."""
        if fold not in self._checked:
            zero = np.zeros(problem.size)
            return problem.start, Checked(zero, Residuals(problem.target, zero))
        checked, old, new = self._checked[fold], bounds_of(self._problems[fold]), bounds_of(problem)
        start = starting_near(problem, carried(self._solutions[fold], old, new))
        if mostly_bounded(checked.beta, old):
            beta, ratio = carried(checked.beta, old, new), C / self._C
            values, error = checked.residuals
            # β is put exactly on the new bounds, which is not quite a multiplication.
            drift = np.abs(beta - ratio * checked.beta).sum() + FLOAT64 * np.abs(beta).sum()
            error = ratio * error + drift * np.abs(self._trainer.factory.rows.diagonal()).max()
            values = problem.target - ratio * (problem.target - values)
            checked = Checked(beta, Residuals(values, error))
        return start.start, checked


@dataclass
class _LastSolution:
    """A fold's last solution, in the fold's own variables."""

    C: float
    beta: Floats
    bound: Floats
    #: The backend, on the rows of all folds. None if it is not kept, as for lack of memory.
    backend: LocalBackend | None


class ChainedFoldsPath:
    """A C path that solves one fold at a time, each C starting from the fold's last solution.

    If the backends are kept, a fold's first C starts from the fold before.
    """

    def __init__(self, trainer: Trainer, rows: Indices, *, keep: bool, precise: bool) -> None:
        """Set up the path on `rows`, the sorted rows of all folds.

        With `keep`, the backends stay alive and share one kernel cache. With `precise` that cache
        is in float64, where a certificate needs no pass over the support vectors.
        """
        self._trainer, self._rows, self._keep = trainer, rows, keep
        self._shared_factory = trainer.factory.in_float64() if precise else trainer.factory
        self._solved: dict[int, _LastSolution] = {}
        self._neighbor: LocalBackend | None = None

    def solve(self, stage: Stage, fold: int) -> FoldResult:
        with self._trainer.factory.worker():
            return self._solve(stage, fold)

    def _solve(self, stage: Stage, fold: int) -> FoldResult:
        problem = stage.problems[fold]()
        if not problem.split:
            problem = problem.take(np.argsort(problem.rows, kind="stable"))
        # Calibration takes every variable for a training row, and holds out rows of its own.
        self._keep &= stage.calibrator is None
        backend = self._start(problem, self._solved.get(fold), stage)
        solution = self._trainer.solve(backend, self._trainer.control, stage.cold_start)
        if stage.calibrator is not None:
            stage.calibrator.calibrate(SolvedProblem(backend, solution, self._trainer.control))
        solution = _on_bounds(solution, problem)

        beta, sums = backend.coefficients(), None
        if backend.size > problem.size:
            beta, sums = beta[np.searchsorted(self._rows, problem.rows)], _sums(backend, solution)
        kept = backend if self._keep else None
        self._solved[fold] = _LastSolution(stage.C, beta, bounds_of(problem), kept)
        return FoldResult(solution, sums)

    def _start(
        self, problem: DualProblem, last: _LastSolution | None, stage: Stage
    ) -> LocalBackend:
        """Return a backend for `problem` at the best start available."""
        better = self._trainer.linear_starts.of(problem, stage.cold_start, self._trainer.control)
        if better is not problem:
            self._keep = False
            return self._trainer.factory.load(better, self._trainer.control, stage.threads)
        if last is None and self._keep:
            return self._shared_backend(problem, stage)
        if last is None:
            return self._trainer.factory.load(problem, self._trainer.control, stage.threads)
        if last.backend is not None:
            return _scaled(last.backend, stage.C / last.C)
        guess = carried(last.beta, last.bound, bounds_of(problem))
        return self._trainer.factory.load(
            starting_near(problem, guess), self._trainer.control, stage.threads
        )

    def _shared_backend(self, problem: DualProblem, stage: Stage) -> LocalBackend:
        """Return a backend on the rows of all folds, with the cache and β of the fold before."""
        if problem.size < len(self._rows):
            problem = _extended_to(problem, self._rows)
        before = self._neighbor
        if before is None:
            self._neighbor = self._shared_factory.load(
                problem, self._trainer.control, stage.threads
            )
        else:
            self._neighbor = before.variant(starting_near(problem, before.coefficients()))
        return self._neighbor


class ParallelFoldsPath:
    """A C path whose folds run in parallel, for backends that then share their passes.

    Each fold has a `ChainedFoldsPath` of its own.
    """

    def __init__(self, trainer: Trainer, rows: Indices, n_workers: int, *, keep: bool) -> None:
        self._control, self._n_workers, self._C = trainer.control, n_workers, 0.0
        chain = partial(ChainedFoldsPath, trainer, rows, keep=keep, precise=False)
        self._chains: dict[int, ChainedFoldsPath] = defaultdict(chain)
        self._results: dict[int, FoldResult] = {}

    def solve(self, stage: Stage, fold: int) -> FoldResult:
        if stage.C != self._C:
            folds = list(stage.problems)
            own = stage._replace(threads=max(stage.threads // self._n_workers, 1))

            def work(each: int) -> FoldResult:
                return self._chains[each].solve(own, each)

            results = parallel_map(work, folds, self._n_workers, self._control.cancelled)
            self._C, self._results = stage.C, dict(zip(folds, results, strict=True))
        return self._results[fold]


def _sums(backend: LocalBackend, solution: Solution) -> Floats | None:
    """Return Σ β K(row, ·) for the backend's rows, or None unless it is in float64 and unscaled."""
    is_known = backend.precise and solution.margin == 1
    return backend.given_problem.target - backend.residuals() if is_known else None


def _on_bounds(solution: Solution, problem: DualProblem) -> Solution:
    """Put the coefficients exactly on their bounds, which drift when rescaled at each C."""
    by_row = np.zeros(problem.rows.max() + 1)
    by_row[problem.rows] = bounds_of(problem)
    bound = by_row[solution.rows]
    full = np.abs(solution.coefficients) > (1 - 1e-14) * bound
    exact = np.where(full, np.sign(solution.coefficients) * bound, solution.coefficients)
    return replace(solution, coefficients=exact)


def _extended_to(problem: DualProblem, rows: Indices) -> DualProblem:
    """Extend the problem to all of `rows`. The new variables are pinned to zero, with no target."""
    target, lower, upper, start = columns = np.zeros((4, len(rows)))
    places = np.searchsorted(rows, problem.rows)
    columns[:, places] = problem.target, problem.lower, problem.upper, problem.start
    return replace(problem, rows=rows, target=target, lower=lower, upper=upper, start=start)


def _scaled(backend: LocalBackend, ratio: float) -> LocalBackend:
    """Return a backend for the same problem with C multiplied by `ratio`, which is at least 1."""
    old, beta = backend.given_problem, backend.coefficients()
    # Scaled just as `inflate` scales β, so that what is on a bound stays exactly on it.
    new = replace(old, lower=ratio * old.lower, upper=ratio * old.upper, start=ratio * beta)
    if not mostly_bounded(beta, bounds_of(old)):
        return backend.variant(starting_near(new, carried(beta, bounds_of(old), bounds_of(new))))
    following = backend.variant(replace(new, start=beta))
    following.inflate(ratio)
    return following.variant(new)
