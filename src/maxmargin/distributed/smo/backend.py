"""One worker's part of a dual problem, which all the workers of a group solve in step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from maxmargin._arrays import concatenated, sample_of
from maxmargin._types import Data, Floats, Indices
from maxmargin.backends.cpu.backend import CpuBackend
from maxmargin.backends.cpu.products import CpuContext, Updater
from maxmargin.backends.cpu.verification import Verifier
from maxmargin.backends.policy import ONE_WORKING_SET, Policy
from maxmargin.distributed.rows import Rows
from maxmargin.distributed.smo.communicator import Communicator
from maxmargin.kernels.base import bind
from maxmargin.optim.backend import Extremes, Totals, WorkingSet
from maxmargin.optim.feasible_points import starting_near, with_sum_restored
from maxmargin.optim.paths import Thresholds
from maxmargin.optim.problem import DualProblem, SparseBeta, net_by_row, variable_names
from maxmargin.runtime.settings import Settings
from maxmargin.tiles.interface import KernelRows
from maxmargin.tiles.rounding import FLOAT64

#: No kernel cache, since it would hold only the values among one worker's own rows.
_POLICY = Policy(0.0, Thresholds(one_working_set=0))
#: The support vectors on each worker from which the residuals' drift is judged.
_DRIFT_SAMPLE = 64
_NONE: Indices = np.empty(0, dtype=np.int64)


class Shard(NamedTuple):
    """One worker's rows, with the kernel bound to them."""

    communicator: Communicator
    rows: Rows
    #: Their kernel is an object, with every width resolved.
    settings: Settings
    bound: KernelRows


class Sources(NamedTuple):
    """Rows from any worker, and a coefficient or its change for each."""

    X: Data
    amounts: Floats


class ClusterBackend(CpuBackend):
    """Implements `optim.backend.Certifiable` for a problem whose variables are spread over workers.

    Its arrays and its `size` cover this worker's variables, which may be none. Every worker must
    call the same methods in the same order. Sums and extremes are then those of the whole problem,
    so all take the same decisions.
    """

    shard: Shard
    #: The number of variables on all workers.
    total_size: int
    #: How far each variable has moved lately, as a sum that halves every round.
    _movement: Floats

    @classmethod
    def on(cls, shard: Shard, problem: DualProblem, guess: Floats) -> Self:
        """Load this worker's part of a problem, and start near `guess`, unless all are zero.

        Together, the parts' starts must be feasible.
        """
        control = replace(shard.communicator.control, deadline=np.inf)
        at_zero = replace(problem, start=np.zeros(problem.size))
        self = cls.load(at_zero, shard.bound, _POLICY, control, shard.communicator.own_threads)
        self.shard, self._movement = shard, np.zeros(self.size)
        facts = self.size, self.largest_diagonal, self.largest_target, self.precise
        sizes, diagonals, targets, precise = zip(*self._gather(facts), strict=True)
        self.total_size = sum(sizes)
        self.largest_diagonal, self.largest_target = max(diagonals), max(targets)
        if self.total_size <= ONE_WORKING_SET or any(precise):
            self._use(shard.bound.float64())

        # The variables of the cold start are among the seeds, so the seeds can be feasible.
        own = np.flatnonzero((problem.start != 0) | (guess != 0))
        seeds, guess = self._gathered(problem.take(own)), np.concatenate(self._gather(guess[own]))
        self._assign(starting_near(seeds, guess) if guess.any() else seeds)
        self.subtract(self.residual, self._all_changes())
        return self

    def _gather(self, value: Any) -> list[Any]:
        return self.shard.communicator.gather(value)

    def _gathered(self, part: DualProblem) -> DualProblem:
        """Join all workers' variables, with their rows numbered as in the whole data set."""
        return joined(self._gather(replace(part, rows=self.shard.rows.numbers[part.rows])))

    def _assign(self, whole: DualProblem) -> None:
        """Take β from the start of a gathered problem, and leave the residuals as they were."""
        names = variable_names(self.problem, self.shard.rows.numbers)
        self.beta[:] = SparseBeta(variable_names(whole), whole.start).at(names)

    def _all_changes(self) -> list[Sources]:
        """Return all workers' changes of β since this problem was shrunk, or else all of β."""
        rows, amounts = net_by_row(self.problem, self.beta - self.problem.start)
        return self._gather(Sources(self.shard.rows.X[rows], amounts))

    def at_rows(self, values: Floats, numbers: Indices) -> Floats:
        """Collect a value of each of these rows of the data set, which have one variable each."""
        own = SparseBeta(self.shard.rows.numbers[self.problem.rows], values).at(numbers)
        return np.asarray(np.sum(self._gather(own), axis=0))

    # Rounds

    def select_working_set(self, size: int = 1, kept: Indices = _NONE) -> WorkingSet:
        """Return the extreme up and low gradients alone."""
        own = super().select_working_set(1, _NONE)
        max_up, min_low = zip(*self._gather((own.max_up, own.min_low)), strict=True)
        return WorkingSet(_NONE, np.max(max_up, axis=0).tolist(), np.min(min_low, axis=0).tolist())

    def worst_violators(self, count: int) -> Indices:
        """Return this worker's worst violators, but for a quarter that are free and move most."""
        inside = (self.problem.lower < self.beta) & (self.beta < self.problem.upper)
        free = np.flatnonzero(inside & (self.beta != 0))
        kept = free[np.argsort(-self._movement[free])[: count // 4]]
        return super().select_working_set(count, kept).variables

    def subtract(
        self, values: Floats, changes: Sequence[Sources], at: Any = ..., precise: bool = False
    ) -> None:
        """Subtract the sources' kernel sums from the residuals `at`, or from an update to them.

        The kernel is bound to both sets of rows together, so its rounding bounds cover both.
        """
        if not (len(own := self.problem.rows[at]) and any(len(each.amounts) for each in changes)):
            return
        amounts = np.concatenate([each.amounts for each in changes])
        X = concatenated([self.shard.rows.X[own], *(each.X for each in changes)])
        rows = bind(self.shard.settings.kernel, X, self._context.threads)
        context = CpuContext(rows, self._context.control, self._context.threads)
        context.skip, context.profile = rows.is_narrow(), self.profile
        context.largest_diagonal = self.largest_diagonal
        tiles = (None if precise or self.precise else rows.float32()) or rows.float64()
        updater = Updater(context, tiles, np.arange(len(own)))
        values[at] += updater.negated_product(np.arange(len(own), rows.size), amounts)
        self._error[at] += updater.take_error()

    def advance(self, beta: Floats, effect: Floats, length: float, mass: float) -> None:
        """Go `length` times the way to `beta`, at which the residuals are larger by `effect`.

        `mass` bounds ‖β‖₁ of the variables that move on all workers.
        """
        change = beta - self.beta
        if length < 1:
            beta = np.clip(self.beta + length * change, self.problem.lower, self.problem.upper)
            self._error += 2 * FLOAT64 * mass * self.largest_diagonal
        self.beta[:] = beta
        self.residual += length * effect
        self.profile.rounds += 1
        self._movement[:] = self._movement / 2 + np.abs(change)

    def shrunk(self, active: Indices, total_size: int) -> Self:
        """Return the problem in these variables, of which all workers have `total_size`."""
        part = self._part(active, self._updater.tiles)
        part.shard, part.total_size = self.shard, total_size
        part._movement = self._movement[active]
        return part

    def unshrink(self, part: Self) -> None:
        self.subtract(self.residual, part._all_changes(), self._copy_back(part))

    # The certificate

    def has_drifted(self, limit: float) -> bool:
        """Tell whether a sample of a whole problem's residuals has an error over `limit`."""
        sample, exact = sample_of(self.beta.nonzero()[0], _DRIFT_SAMPLE), self.problem.target.copy()
        self.subtract(exact, self._all_changes(), sample, precise=True)
        errors = np.abs(exact - self.residual)[sample]
        return self._parent is None and any(self._gather((errors > limit).any()))

    def verify(self, *, everything: bool = False) -> None:
        # If time is up, the bounds on the errors still make the certificate a true one.
        if not self.shard.communicator.is_late:
            self._check(np.arange(self.size) if everything else np.flatnonzero(self.beta))

    def _check(self, first: Indices) -> None:
        """Recompute these variables' residuals, and then those that could reach the extremes."""
        model, verifier = self._all_changes(), Verifier(self._context, self.problem)
        del model[self.shard.communicator.rank]  # the verifier takes this worker's own
        verifier.begin(self.beta, from_scratch=True)

        def recompute(variables: Indices) -> None:
            verifier.check(variables, self.residual, self._error)
            self.subtract(self.residual, model, variables, precise=True)

        recompute(first)
        _, max_up, min_low = self.select_working_set()
        recompute(np.setdiff1d(self._doubtful(max_up, min_low), first))

    def restore_sum(self, total: float, harmless: float) -> bool:
        """Undo the drift that rounding has caused in Σβ. Return whether β changed."""
        own = replace(self.problem, start=self.beta).take(np.flatnonzero(self.beta))
        support = self._gathered(own)
        restored = with_sum_restored(support, support.start, total, harmless)
        if restored is None or self.shard.communicator.is_late:
            return False
        self._assign(replace(support, start=restored))
        self._check(np.arange(self.size))
        return True

    def can_inflate(self, factor: float) -> bool:
        return all(self._gather(super().can_inflate(factor)))

    def extremes(self) -> list[Extremes]:
        combine: list[Any] = [max, min, max, min, sum, sum, max]
        return [
            Extremes(*(f(each) for f, each in zip(combine, zip(*group, strict=True), strict=True)))
            for group in zip(*self._gather(super().extremes()), strict=True)
        ]

    def totals(self, intercepts: Sequence[float]) -> Totals:
        return Totals(*map(sum, zip(*self._gather(super().totals(intercepts)), strict=True)))


def joined(problems: Sequence[DualProblem]) -> DualProblem:
    """Concatenate the variables of the workers' problems."""
    names = "rows", "target", "lower", "upper", "start"
    arrays: Any = {name: np.concatenate([getattr(p, name) for p in problems]) for name in names}
    return replace(problems[0], **arrays)
