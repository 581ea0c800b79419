"""SMO for a batch of small problems, solved and assessed in native calls, one to a thread.

Each problem is one working set, in float64. This avoids the general solver's Python overhead, which
would dominate with thousands of class pairs. The code is in native/engine/smo/batched.hpp.
"""

from __future__ import annotations

import math
import time
from contextlib import nullcontext
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from maxmargin._arrays import largest
from maxmargin._native import engine
from maxmargin._types import Floats, Indices
from maxmargin.backends.policy import Policy
from maxmargin.calibration.held_out import SolvedPairs, without_rows
from maxmargin.formulations.base import Task
from maxmargin.optim.certificate import GAP_FACTOR
from maxmargin.optim.control import Control, Profile
from maxmargin.optim.duality import KKTReport
from maxmargin.optim.duals import as_soft_margin
from maxmargin.optim.feasible_points import harmless_sum, harmless_to_gap, is_sum_lost, with_sums
from maxmargin.optim.problem import HARD_KINDS, ProblemBatch
from maxmargin.optim.solution import UNKNOWN_COSTS, Solution
from maxmargin.solvers.smo.block_smo import WHOLE_PROBLEM_GOAL
from maxmargin.solvers.smo.solve import FIRST_GOAL
from maxmargin.tiles.interface import WORK_PER_CALL, KernelRows

#: A problem of up to this size asks for most of its kernel rows.
_MOSTLY_SUPPORT = 256
#: Up to this size, packing a problem's rows costs more than gathering their kernel values.
_TINY = 64
#: From this cost, gathering a kernel value from a shared matrix is faster than computing it.
_WORTH_SHARING = 64
#: A batch gets a class cache from this many classes on. Of two, each is in only one pair.
_LEAST_CLASSES = 3
#: Pairs of up to this size use no cache: `kLargestWholeGram` in native/engine/smo/batch_kernel.hpp.
_LARGEST_WHOLE = 192
#: A converged ν-SVR whose ‖α − α*‖₁ is under this fraction of Σ(α + α*) has lost digits.
LEAST_NET_IF_CONVERGED = 1e-4
#: A hard margin that takes more iterations for each row may have no solution, and the general
#: solver is quicker to tell.
_HARD_STEPS_PER_ROW = 100
#: By whether the kernel is valid, the status of a problem that is unfinished, of one that met the
#: tolerance, and of one with no margin, which may or may not have met it.
_STATUSES = {
    True: np.array(["suboptimal", "optimal", "stalled", "stalled"]),
    False: np.array(["suboptimal", "stationary", "stalled", "stalled"]),
}


class _Totals(NamedTuple):
    """The last fields of a result, for one problem or as arrays for several."""

    iterations: Any
    sum: Any
    l1: Any
    net_l1: Any
    total_bound: Any
    has_no_margin: Any


#: Where a result has its KKT report. It is a `ProblemResult` of native/engine/smo/batched.hpp.
_REPORT = slice(len(fields(KKTReport)))
#: Where it has the intercept costs.
_COSTS = slice(_REPORT.stop, _REPORT.stop + len(UNKNOWN_COSTS))
#: Where it has its `_Totals`.
_TOTALS = slice(_COSTS.stop, _COSTS.stop + len(_Totals._fields))


class BatchedSolver:
    """Solves batches of problems of any kind, on the rows of one kernel."""

    def __init__(
        self, kernel: KernelRows, policy: Policy, threads: int, shared: Indices | None = None
    ) -> None:
        """Compute the kernel matrix of any `shared` rows, which must include every problem's."""
        started, tiles, known = time.perf_counter(), kernel.native_tiles(), None
        self._threads, self._thresholds, self._profile = threads, policy.thresholds, Profile()
        self._kernel = kernel
        if kernel.stored is not None:
            known = kernel.stored, np.arange(kernel.size)
        elif shared is not None:
            places, count = np.zeros(kernel.size, dtype=np.int64), len(shared)
            places[shared] = np.arange(count)
            known = engine.StoredMatrix(tiles.gram(shared, threads)[:, :count]), places
            self._profile.kernel_values = count**2
        rounding = (tiles or kernel.float64()).rounding
        self._native = engine.BatchedSolver(
            kernel=tiles and tiles.native,
            known=known,
            diagonal=kernel.diagonal(),
            scale=rounding.scale,
            floor=rounding.floor,
            spread=rounding.spread,
            asymmetry=kernel.asymmetry,
        )
        #: What class pairs share, from `class_cache`. It serves one task at a time.
        self.classes: Any = None
        self._profile.charge("kernel", started)

    def solve(
        self, batch: ProblemBatch, control: Control, *, valid_kernel: bool, shifted: bool
    ) -> tuple[Solution, ProblemBatch, Floats, list[int]]:
        """Return the solutions, the problems started at their β, the residuals and the unfinished.

        Problems are begun in order, and only those begun in time are returned. One that misses the
        tolerance is unfinished: it has the status "suboptimal", and is only a start for the general
        solver. One whose ν leaves no margin is "stalled", and has its fallback model.
        """
        started, tol, beta = time.perf_counter(), control.tol, batch.joined.start[None].copy()
        goals, kind = np.empty((1, len(batch.segments))), batch.joined.kind
        goals.fill(FIRST_GOAL * tol)
        steps = _HARD_STEPS_PER_ROW if kind in HARD_KINDS else math.inf
        residual, results = self.run(
            batch, beta, goals, control, steps, gap=GAP_FACTOR * tol / 2, shifted=shifted
        )
        results, profile, self._profile = results[0], self._profile, Profile()
        profile.charge("SMO iterations", started)
        profile.rounds += len(results)

        solved, columns = batch.starting_at(beta[0]).first(len(results)), results.T
        report = KKTReport(*columns[_REPORT])
        rows, coefficients, n_support = solved.net_by_row()
        status, unfinished = self._statuses(batch, results, tol, valid_kernel)
        solution = Solution(
            report,
            status,
            columns[_TOTALS.start].astype(int),
            results[:, _COSTS],
            rows,
            coefficients,
            n_support,
            report.intercept.copy(),
            report.margin,
            profile,
        )
        solution = _divided_by_margins(solution) if kind == "nu-margin" else solution
        return solution, solved, residual[0, : solved.joined.size], unfinished

    def _statuses(
        self, batch: ProblemBatch, results: Floats, tol: float, valid_kernel: bool
    ) -> tuple[np.ndarray, list[int]]:
        """Return each problem's status, from its result, and the positions of the unfinished."""
        is_single = len(results) == 1  # then numbers stand for arrays, and are far quicker
        values = results.tolist()[0] if is_single else results.T
        report, own = KKTReport(*values[_REPORT]), _Totals(*values[_TOTALS])
        # An overflow fails to certify, and the general solver reports it.
        with nullcontext() if is_single else np.errstate(all="ignore"):
            is_met = report.meets(tol)
            is_lost = self._has_lost_digits(batch, own, tol)
        codes = (is_met + 2 * (own.has_no_margin > 0)) * (1 - is_lost)
        codes = [codes] if is_single else codes
        unfinished = [] if 0 not in codes else np.flatnonzero(np.equal(codes, 0)).tolist()
        return _STATUSES[bool(valid_kernel)].take(codes), unfinished

    def _has_lost_digits(self, batch: ProblemBatch, own: _Totals, tol: float) -> Any:
        """Return whether rounding has spoiled Σβ, or ν-regression's α − α*."""
        problem, harmless = batch.joined, math.inf
        if problem.kind == "novelty" and not problem.is_sphere:
            return False
        if self._kernel.keeps_w or problem.is_sphere:
            harmless = harmless_sum(largest(self._kernel.diagonal()), tol, moves_scores=True)
        if harmless < math.inf:
            harmless = harmless_to_gap(harmless, own.l1, own.total_bound)
        # A novelty detector's batch has only one problem.
        is_lost = is_sum_lost(own.sum - problem.total, own.l1, harmless)
        if problem.kind == "nu-tube":
            is_lost |= own.net_l1 < LEAST_NET_IF_CONVERGED * own.l1
        return is_lost

    def run(
        self,
        batch: ProblemBatch,
        beta: Floats,
        goals: Floats,
        control: Control,
        steps_per_row: float,
        *,
        gap: float = math.inf,
        shifted: bool = False,
    ) -> tuple[Floats, Floats]:
        """Improve `beta` in place, to the KKT violations `goals` and the relative duality `gap`.

        `beta` and `goals` have a row for each fold, as may the batch's bounds. `beta` must be
        feasible, and an infinite goal skips its problem. `shifted` asks for the intercept costs.
        Return the residuals, and a result for each fold of each problem begun in time.
        """
        problem, count = batch.joined, goals.shape[1]
        residual, done = np.zeros(beta.shape), 0
        results = np.zeros((*goals.shape, _TOTALS.stop))
        while done < count and not (done and control.out_of_time()):
            done, computed = self._native.solve(
                kind=problem.kind,
                edges=batch.segments.edges,
                rows=problem.rows,
                target=problem.target,
                epsilon=problem.epsilon,
                smoothing=problem.smoothing,
                lower=problem.lower.reshape(beta.shape),
                upper=problem.upper.reshape(beta.shape),
                beta=beta,
                residual=residual,
                violations=goals,
                results=results,
                most_work=self._thresholds.batch_work,
                steps_per_variable=steps_per_row,
                max_steps=control.max_iter,
                violation_fraction=WHOLE_PROBLEM_GOAL,
                tol=control.tol,
                relative_gap=gap,
                is_shifted=shifted,
                classes=self.classes,
                begin=done,
                seconds=self._thresholds.batch_seconds,
                threads=self._threads,
            )
            self._profile.kernel_values += computed
        return residual, results[:, :done]


@np.errstate(all="ignore")
def _divided_by_margins(solution: Solution) -> Solution:
    """Return ν-classifiers on their models' scale. One that stalled with no model is a constant."""
    rows, n_support, margin = solution.rows, solution.n_support, solution.margin
    has_model = solution.report.violation < np.inf
    margin = np.where(has_model, margin, 1.0)
    coefficients = solution.coefficients / margin.repeat(n_support)
    if np.count_nonzero(has_model) < len(has_model):
        is_kept = has_model | (solution.status != "stalled")
        entries = is_kept.repeat(n_support)
        rows, coefficients, n_support = rows[entries], coefficients[entries], n_support * is_kept
    return replace(
        solution,
        rows=rows,
        coefficients=coefficients,
        n_support=n_support,
        intercept=solution.intercept / margin,
        margin=margin,
    )


def rows_to_share(task: Task, kernel: KernelRows, policy: Policy) -> Indices | None:
    """Return the task's rows if its problems gain by one kernel matrix of them all, or None."""
    sizes, rows = task.sizes, task.grouped_rows
    if len(sizes) == 1 or not has_room_for_matrix(len(rows), kernel, policy.cache_bytes):
        return None
    # Targets all have the same rows, and between them need most of the matrix.
    is_needed = len(task.lengths) == 1 or largest(sizes) <= _MOSTLY_SUPPORT
    is_costly = kernel.cost >= _WORTH_SHARING or sizes.sum() <= _TINY * len(sizes)
    return rows if is_needed and is_costly else None


def class_cache(task: Task, kernel: KernelRows, policy: Policy) -> Any:
    """Return a native cache for what the task's class pairs share, or None if they gain nothing."""
    are_shared = len(task.lengths) >= _LEAST_CLASSES and kernel.cost >= _WORTH_SHARING
    if not are_shared or largest(task.sizes) <= _LARGEST_WHOLE:
        return None
    rows, tiles = task.grouped_rows, kernel.native_tiles()
    room = policy.cache_bytes - 8 * len(rows) * kernel.cost  # beside the packed rows
    if tiles is None or room < 0:
        return None
    return engine.float64.ClassCache(tiles.native, np.append(0, task.lengths.cumsum()), rows, room)


def has_room_for_matrix(size: int, kernel: KernelRows, memory: float) -> bool:
    """Return whether a kernel matrix of this size fits in `memory` bytes and in one native call."""
    return 8 * size * size <= memory and size * size * kernel.cost <= WORK_PER_CALL


class SolvedBatch(SolvedPairs):
    """Class pairs from `BatchedSolver.solve`, all of whose folds are solved in one run."""

    def __init__(
        self, solver: BatchedSolver, solution: Solution, batch: ProblemBatch, residual: Floats
    ) -> None:
        (problem, pairs), margin = batch, batch.segments.spread(solution.margin)
        # An unfinished pair is calibrated again and a constant is final, so neither needs folds.
        is_due = pairs.spread((solution.status != "suboptimal") & (solution.n_support > 0))
        scores = is_due * (problem.target - residual) / margin + pairs.spread(solution.intercept)
        if problem.kind == "nu-margin":  # the same model as a soft margin, which any box can meet
            problem = replace(as_soft_margin(problem, margin), start=problem.start / margin)
        super().__init__(problem, pairs, scores, is_due & (problem.start != 0))
        self._solver, self._problem = solver, problem
        self._beta: Floats | None = None

    def solve_folds(
        self, held: np.ndarray, goals: Floats, steps_per_row: float, control: Control
    ) -> tuple[Floats, np.ndarray]:
        folds = without_rows(self._problem, held)
        if self._beta is None:
            box, sums = (folds.lower, folds.upper), np.zeros((1, len(self.pairs)))
            self._beta = np.array(
                [with_sums(folds.start, *own, sums, self.pairs) for own in zip(*box, strict=True)]
            )
        residual, results = self._solver.run(
            ProblemBatch(folds, self.pairs), self._beta, goals, control, steps_per_row
        )
        intercepts, is_solved, done = np.zeros(goals.shape), np.isfinite(goals), results.shape[1]
        intercepts[:, :done] = KKTReport(*results.T[_REPORT]).intercept.T
        is_solved[:, done:] = False
        return self._problem.target - residual + self.pairs.spread(intercepts), is_solved
