"""The CPU backend: β and its residuals, working-set selection, shrinking and unshrinking.

Kernel products and the kernel cache are in `products`, and the float64 check in `verification`.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from maxmargin._native import engine
from maxmargin._types import Floats, Indices
from maxmargin.backends.cpu.products import CpuContext, SharedRowsUpdater, Updater
from maxmargin.backends.cpu.verification import Verifier
from maxmargin.backends.policy import LARGEST_NEWTON_SET, Policy
from maxmargin.optim.backend import Extremes, Snapshot, Totals, WorkingSet, WorkingSetProblem
from maxmargin.optim.control import Control
from maxmargin.optim.problem import DualProblem, net_by_row, nonzero_columns
from maxmargin.tiles.interface import KernelRows, Tiles, overflow
from maxmargin.tiles.native import ClassCache

#: Finding the active set is a pass over all the variables, too costly for every round.
_ROUNDS_BETWEEN_SHRINKING = 2


class Residuals(NamedTuple):
    """Residuals target − Kβ, with their error bounds."""

    values: Floats
    #: A bound on the error of each.
    error: Floats


class CpuBackend:
    """Implements `optim.backend.LocalBackend`, which documents the methods. Make one by `load`.

    It may hold the variables in an order of its own, by locality. A shrunken problem is another
    `CpuBackend`, with this one as its parent.
    """

    def __init__(
        self,
        problem: DualProblem,
        residual: Floats,
        context: CpuContext,
        policy: Policy,
        tiles: Tiles,
    ) -> None:
        """Hold a problem at its start, whose residuals are `residual`."""
        self.problem, self.residual, self.beta = problem, residual, problem.start.copy()
        self.kind, self.epsilon, self.size = problem.kind, problem.epsilon, problem.size
        self.working_set_sizes = policy.working_set_sizes(self.size, context.kernel)
        self.largest_diagonal = math.nan
        self.largest_target = float(np.abs(problem.target).max(initial=0.0))
        self.profile = context.profile
        #: Each variable's index in the given problem, or in the parent's. None for the same order.
        self.positions: Indices | None = None
        self.given_problem = problem
        self._parent: CpuBackend | None = None
        #: Whether this is a shrunken problem whose matrix came from its parent's kernel cache.
        self._is_gathered = False
        self._context, self._policy = context, policy
        self._error = np.zeros(residual.shape)
        self._verifier: Verifier | None = None
        self._next_shrinking = 0
        self._variables = self._view(self.residual, self.beta, problem.lower, problem.upper)
        self._use(tiles)

    def _view(self, *arrays: Floats) -> Any:
        """Wrap the residuals, β and the bounds as native `Variables`, with no copy."""
        return engine.Variables(*arrays, self.epsilon, self.problem.split, self.problem.smoothing)

    @classmethod
    def load(
        cls,
        problem: DualProblem,
        kernel: KernelRows,
        policy: Policy,
        control: Control,
        threads: int,
        known: Residuals | None = None,
        class_cache: ClassCache | None = None,
    ) -> Self:
        """Choose the problem's precision and order, and compute the residuals of its start.

        `known` gives those residuals, and saves a pass over the start's support vectors.
        """
        context = CpuContext(kernel, control, threads, problem.start.shape[:-1])
        context.class_cache, order, given = class_cache, None, problem
        largest_diagonal = float(np.abs(kernel.diagonal()[problem.rows]).max(initial=0.0))
        context.largest_diagonal = largest_diagonal
        tiles = policy.tiles(problem, kernel, largest_diagonal)
        if not policy.is_one_working_set(problem.size, kernel):
            context.stiff = policy.is_stiff(problem, largest_diagonal)
            if (rank := kernel.locality()) is not None:
                order = np.argsort(rank[problem.rows], kind="stable")
                problem, context.skip = problem.take(order), True
        backend = cls(problem, problem.target.copy(), context, policy, tiles)
        backend.positions, backend.largest_diagonal = order, largest_diagonal
        backend.given_problem = given
        if known is not None:
            backend.residual[:], backend._error[:] = map(backend._in_own_order, known)
        elif problem.start.any():
            backend._apply_start()
        return backend

    def variant(self, problem: DualProblem) -> CpuBackend:
        given = problem
        if self.positions is not None:
            problem = problem.take(self.positions)
        residual = self.residual + (problem.target - self.problem.target)
        other = CpuBackend(problem, residual, self._context, self._policy, self._updater.tiles)
        other.positions, other.largest_diagonal = self.positions, self.largest_diagonal
        other.beta[:], other._error[:] = self.beta, self._settle_error()
        other.given_problem, other._updater = given, self._updater
        other._verifier = self._verifier and self._verifier.carried_to(problem)
        if not self.precise:
            self._context.stiff = self._policy.is_stiff(problem, self.largest_diagonal)
        other.move_to(given.start)
        return other

    def move_to(self, beta: Floats) -> None:
        """Replace β by a feasible one, in the order of the given problem."""
        beta = self._in_own_order(beta)
        changed = nonzero_columns(beta != self.beta)
        self.update(changed, beta.take(changed, axis=-1))

    def coefficients(self) -> Floats:
        return self._in_whole_problem(self.beta)

    def _in_whole_problem(self, beta: Floats) -> Floats:
        """Expand this backend's β to the given problem's, through every level of shrinking."""
        if self._parent is None:
            return self._in_given_order(beta)
        outer = self._parent.beta.copy()
        outer[..., self.positions] = beta
        return self._parent._in_whole_problem(outer)

    def residuals(self) -> Floats:
        return self._in_given_order(self.residual)

    def snapshot(self) -> Snapshot:
        return Snapshot(replace(self.problem, start=self.beta), self.residual, self._settle_error())

    def _in_given_order(self, values: Floats) -> Floats:
        """Return a copy of per-variable values, in the order of the given problem."""
        if self.positions is None:
            return values.copy()
        ordered = np.empty_like(values)
        ordered[..., self.positions] = values
        return ordered

    def _in_own_order(self, values: Floats) -> Floats:
        """Reorder per-variable values from the given problem's order to this backend's."""
        return values if self.positions is None else values.take(self.positions, axis=-1)

    def _use(self, tiles: Tiles) -> None:
        """Compute with these kernel tiles from here on, with an empty kernel cache."""
        self.precise = tiles.dtype is np.float64
        self._updater = self._updater_for(self.problem.rows, tiles, may_cache=True)

    def _updater_for(
        self, rows: Indices, tiles: Tiles, *, may_cache: bool
    ) -> Updater | SharedRowsUpdater:
        """Return an updater for the variables on these rows."""
        kernel, distinct = self._context.kernel, rows
        # One working set reads the kernel cache directly, and needs a row for each variable.
        if self.kind == "nu-tube" and not self._policy.is_one_working_set(len(rows), kernel):
            distinct = rows[np.sort(np.unique(rows, return_index=True)[1])]
        cached_rows = self._policy.cached_rows(len(distinct), kernel, tiles) if may_cache else 0
        updater = Updater(self._context, tiles, distinct, cached_rows)
        return updater if len(distinct) == len(rows) else SharedRowsUpdater(updater, rows)

    def _apply_start(self) -> None:
        """Subtract Kβ of the start from the residuals.

        The passes are interleaved, so that what is done when time runs out is a fair sample. The
        residuals are then extrapolated from it, and their error bounds widened.
        """
        started = time.perf_counter()
        sources, amounts = net_by_row(self.problem, self.beta)
        subtract: Callable[[Floats, Indices, Floats], None] = self._updater.subtract
        if self.size > self.working_set_sizes[0] and self.kind != "nu-tube":
            # Most of the start's support vectors will move again, so their rows go into the cache.
            sources, subtract = nonzero_columns(self.beta), self._updater.subtract_own
            amounts = self.beta.take(sources, axis=-1)
        passes = -(-len(sources) // self._context.sources_per_call(self.size))
        for done in range(1, passes + 1):
            subtract(self.residual, sources[done - 1 :: passes], amounts[..., done - 1 :: passes])
            if done < passes and self._context.control.out_of_time():
                self.residual += (passes / done - 1) * (self.residual - self.problem.target)
                self._error += (1 + passes / done) * self.largest_diagonal * np.abs(amounts).sum()
                break
        self.profile.charge("kernel", started)

    def select_working_set(self, size: int, kept: Indices) -> WorkingSet:
        started = time.perf_counter()
        whole = size >= self.size
        found, max_up, min_low = self._variables.select(
            1 if whole else size, kept, self._context.threads
        )
        self.profile.charge("selection", started)
        return WorkingSet(np.arange(self.size) if whole else found, max_up, min_low)

    def working_set_problem(self, variables: Indices) -> WorkingSetProblem:
        problem, updater, threads = self.problem, self._updater, self._context.threads
        if len(variables) == updater.cached_rows == self.size:
            assert isinstance(updater, Updater)
            arrays = self.residual, self.beta.copy(), problem.lower, problem.upper
            return WorkingSetProblem(updater.cache, *arrays, threads, problem.smoothing)
        started = time.perf_counter()
        small = len(variables) <= LARGEST_NEWTON_SET
        gram = updater.gram(variables, self._small_set_tiles() if small else updater.tiles)
        self.profile.charge("kernel", started)
        columns = (self.residual, self.beta, problem.lower, problem.upper)
        residual, beta, lower, upper = (column.take(variables, axis=-1) for column in columns)
        return WorkingSetProblem(gram, residual, beta, lower, upper, threads, problem.smoothing)

    def _small_set_tiles(self) -> Tiles:
        """Return the tiles for a small working set: float64 if stiff, for Newton steps' sake."""
        return self._context.kernel.float64() if self._context.stiff else self._updater.tiles

    def update(self, variables: Indices, beta: Floats) -> None:
        started = time.perf_counter()
        self._updater.subtract_own(
            self.residual, variables, beta - self.beta.take(variables, axis=-1)
        )
        self.beta[..., variables] = beta
        self.profile.charge("kernel", started)

    def shrink(self, working_set: WorkingSet) -> Self | None:
        if self.working_set_sizes[0] >= self.size or self.profile.rounds < self._next_shrinking:
            return None
        started = time.perf_counter()
        self._next_shrinking = self.profile.rounds + _ROUNDS_BETWEEN_SHRINKING
        active, updater, part = self.active_set(working_set), self._updater, None
        tiles = updater.tiles
        if self._policy.is_one_working_set(len(active), self._context.kernel):
            tiles = self._small_set_tiles()
        if self._policy.should_gather(self.size, len(active), updater.uncached(active)):
            part = self._part(active, tiles)
            part._updater, part._is_gathered = updater.gathered(active, tiles), True
        elif self._policy.should_shrink(self.size, len(active), updater.cached_rows):
            self._settle_error()
            if updater.cached_rows:
                self._use(updater.tiles)  # free the kernel cache, since the part needs its memory
            part = self._part(active, tiles)
        self.profile.charge("selection", started)
        return part

    def active_set(self, working_set: WorkingSet) -> Indices:
        """Return the variables that form a violating pair with max_up or min_low."""
        return self._variables.active_set(working_set.min_low, working_set.max_up)

    def _part(self, active: Indices, tiles: Tiles) -> Self:
        """Return the shrunken backend that holds only the `active` variables."""
        problem = replace(self.problem.take(active), start=self.beta.take(active, axis=-1))
        residual = self.residual.take(active, axis=-1)
        part = type(self)(problem, residual, self._context, self._policy, tiles)
        part.positions, part._parent, part.largest_diagonal = active, self, self.largest_diagonal
        return part

    def _copy_back(self, part: Self) -> Indices:
        """Copy a shrunken backend's values back. Return the other variables, which are stale."""
        active = part.positions
        assert active is not None
        self.beta[..., active], self.residual[..., active] = part.beta, part.residual
        self._error[..., active] += part._settle_error()
        return np.delete(np.arange(self.size), active)

    def unshrink(self, part: Self) -> None:
        self._next_shrinking = 0
        if part._is_gathered:  # the kernel cache still holds most of the rows that moved
            assert part.positions is not None
            moved = nonzero_columns(part.beta != part.problem.start)
            return self.update(part.positions[moved], part.beta.take(moved, axis=-1))
        started = time.perf_counter()
        rest = self._copy_back(part)
        updater = self._updater_for(self.problem.rows[rest], self._updater.tiles, may_cache=False)
        residual = self.residual.take(rest, axis=-1)
        updater.subtract(residual, *net_by_row(part.problem, part.beta - part.problem.start))
        self.residual[..., rest] = residual
        self._error[..., rest] += updater.take_error()
        self.profile.charge("kernel", started)

    def _settle_error(self) -> Floats:
        """Add the rounding of recent updates to the residuals' error bounds, and return those."""
        if self._updater.has_error:
            self._error += self._updater.take_error()
        return self._error

    def verify(self, *, everything: bool = False) -> None:
        """Recompute in float64 the residuals of the support vectors, then of doubtful variables.

        With `everything`, recompute all.
        """
        started = time.perf_counter()
        error = self._settle_error()
        verifier = self._verifier = self._verifier or Verifier(self._context, self.problem)
        verifier.begin(self.beta, from_scratch=self.precise)
        # The objective needs every support vector.
        support = np.arange(self.size) if everything else nonzero_columns(self.beta)
        verifier.check(support, self.residual, error)
        _, max_up, min_low = self._variables.select(1, support[:0], 1)
        verifier.check(self._doubtful(max_up, min_low), self.residual, error)
        self.profile.charge("check", started)

    def _doubtful(self, max_up: Sequence[float], min_low: Sequence[float]) -> Indices:
        """Return the variables whose gradients, given their errors, could reach these extremes."""
        low, high = np.minimum(max_up, min_low), np.maximum(max_up, min_low)
        return self._variables.active_set(low, high, self._error)

    def use_float64(self) -> None:
        self.verify(everything=True)  # while in float32, it builds on the last check
        self._use(self._context.kernel.float64())

    def can_inflate(self, factor: float) -> bool:
        """Return whether factor × β is within the bounds."""
        beta = factor * self.beta
        return bool(((self.problem.lower <= beta) & (beta <= self.problem.upper)).all())

    def inflate(self, factor: float) -> bool:
        if not self.can_inflate(factor):
            return False
        self.beta *= factor
        self.residual[:] = self.problem.target - factor * (self.problem.target - self.residual)
        self._settle_error()[:] *= factor
        if self._verifier is not None:
            self._verifier.scale(factor)
        return True

    def extremes(self) -> list[Extremes]:
        error = self._settle_error()
        if not math.isfinite(self.residual.sum()):
            raise overflow()
        groups = range(1 + self.problem.split)
        return [Extremes(**self._variables.extremes(error, group)) for group in groups]

    def totals(self, intercepts: Sequence[float]) -> Totals:
        return Totals(**self._variables.totals(self.problem.target, self._error, intercepts))
