"""Solves an estimator's dual problems on one packed data set."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from maxmargin._arrays import dense
from maxmargin._deadline import TimeIsUp, limited_by
from maxmargin._types import Data, Floats, Indices
from maxmargin.backends.cpu.backend import CpuBackend
from maxmargin.backends.cpu.class_blocks import ClassBlocks
from maxmargin.backends.low_rank import LowRankRescue
from maxmargin.backends.policy import Policy
from maxmargin.kernels import Kernel, Linear
from maxmargin.kernels.base import bind
from maxmargin.solver.backend import LocalBackend
from maxmargin.solver.certificate import converged
from maxmargin.solver.control import Control, Round
from maxmargin.solver.decomposition import Solution, solve
from maxmargin.solver.duality import assess
from maxmargin.solver.formulations import without_tube
from maxmargin.solver.linear.interior_point import interior_point_start
from maxmargin.solver.problem import HARD_KINDS, DualProblem, net_by_row
from maxmargin.solver.profile import Profile, total
from maxmargin.solver.starts import starting_near
from maxmargin.tiles.batch import BatchRows
from maxmargin.tiles.interface import KernelRows
from maxmargin.tiles.linear import LinearRows, centred
from maxmargin.tiles.native import NativeRows
from maxmargin.tiles.remembered import remembered
from maxmargin.training.running import side_by_side
from maxmargin.training.separability import refuse_if_inseparable

#: Under this many multiply-adds in all, starting threads costs more than it saves.
_WORTH_LANES = 2e7
#: A kernel still at work this long after `max_time` is abandoned: seconds, or a share of it.
_GRACE, _GRACE_SHARE = 0.25, 0.1
_NO_ROWS, _NO_COEFFICIENTS = np.empty(0, dtype=np.intp), np.empty(0)


@dataclass
class Fit:
    """The function Σ coefficients[j] K(x[rows[j]], ·) + offset, and how it was found."""

    rows: Indices
    coefficients: Floats
    offset: float
    #: What β was divided by: 1, except in ν-classification and SVDD.
    margin: float
    solution: Solution
    profile: Profile

    @classmethod
    def of(cls, solution: Solution, rows: Indices, beta: Floats, profile: Profile) -> Fit:
        margin = solution.primal.margin if solution.primal.violation < math.inf else 1.0
        return cls(rows, beta / margin, solution.primal.offset / margin, margin, solution, profile)

    @classmethod
    def of_zero(cls, solution: Solution) -> Fit:
        return cls(_NO_ROWS, _NO_COEFFICIENTS, 0.0, 1.0, solution, Profile())

    def shifted(self, amount: Any, tol: float, error: float = 0.0) -> Fit:
        """With an amount, known to `error`, in its offset. The certificate counts what is lost."""
        offset = float(self.offset + amount)
        lost = float(abs(offset - amount - self.offset) + error)
        return replace(self, offset=offset, solution=self.solution.with_offset_off_by(lost, tol))


#: Called with each problem, its solved back end and its fit, while the kernel rows are at hand.
Afterwards = Callable[[DualProblem, LocalBackend, Fit], None]


class Observer:
    """Follows an estimator's problems, which it knows by their numbers, from any thread."""

    #: At most this many solver steps pass between two calls of `after_round`.
    steps_per_round: float = math.inf

    def start(self, number: int, problem: DualProblem) -> Floats | None:
        """A guess at β, which need not be feasible. A later observer's guess prevails."""
        return None

    def has_guess(self, number: int) -> bool:
        """Whether `start` holds earlier work, which is kept even when no time is left."""
        return False

    def knows_every_row(self, problem: DualProblem) -> bool:
        """If not, an interior point is a better start than its guess, where one can be had."""
        return True

    def after_round(self, number: int, state: Round) -> None:
        """Also called once the problem is solved."""


class _Progress(Observer):
    """Remembers a problem's last round, in case a slow kernel is abandoned in the next."""

    _last: Round | None = None

    def after_round(self, number: int, state: Round) -> None:
        self._last = state

    def salvaged(self, problem: DualProblem) -> Fit:
        """β is feasible, but the residuals may be half updated: they only suggest the offset."""
        if self._last is None:
            solution = Solution.unproven(tube=problem.epsilon)
            return Fit.of(solution, *net_by_row(problem, problem.start), Profile())
        backend = self._last.backend
        guess = assess(backend, 0.0)
        solution = Solution.unproven(guess.offset, guess.tube, self._last.iterations)
        return Fit.of(solution, *net_by_row(problem, backend.coefficients()), backend.profile)


class Trainer:
    def __init__(
        self,
        estimator: Any,
        kernel: Kernel,
        X: Data,
        control: Control,
        threads: int,
        *,
        balanced: bool,
    ) -> None:
        """`balanced` says that Σβ = 0, so that a linear kernel may move its origin."""
        self.kernel, self.control, self.threads = kernel, control, threads
        self.shrinking = bool(estimator.shrinking)
        self.observers: list[Observer] = []
        left = control.deadline - time.monotonic()
        self._cutoff = control.deadline + max(_GRACE, _GRACE_SHARE * left)
        #: Subtracted from the rows. The offsets of fits are for the data so moved.
        self.origin: Floats | None = None
        self.rows: KernelRows
        if isinstance(kernel, Linear):
            if balanced:
                X, self.origin = centred(X)
            self.rows = LinearRows(X, threads)
        else:
            self.rows = bind(kernel, X, threads)
        self.rows, cache_bytes = remembered(self.rows, estimator.cache_size * 2**20)
        self.policy = Policy(cache_bytes)

    def solve_all(
        self,
        problems: Sequence[Callable[[], DualProblem]],
        sizes: Sequence[int],
        afterwards: Afterwards | None = None,
        classes: Sequence[Indices] = (),
    ) -> list[Fit]:
        """Solves problems side by side, the largest first. Each is built only when it is due.

        If the problems are pairs of `classes`, each has the rows of one and then of the other.
        Once time is up, the rest are left as the zero function, with no call of `afterwards`.
        """
        lanes, blocks = self.lanes(sizes), self._class_blocks(classes, max(sizes))
        order = sorted(range(len(sizes)), key=lambda at: -sizes[at])
        first = problems[order[0]]()
        unproven = Solution.unproven(tube=first.epsilon)

        def work(at: int) -> Fit:
            if at != order[0] and self.control.out_of_time() and not self._has_guess(at):
                return Fit.of_zero(unproven)
            given = first if at == order[0] else problems[at]()
            problem, progress, fit = self._started(at, given), _Progress(), None
            with limited_by(lambda: self._cutoff - time.monotonic()), suppress(TimeIsUp):
                backend = self.load(problem, max(self.threads // lanes, 1))
                if blocks and blocks.pays and isinstance(backend, CpuBackend):
                    backend.take_gram(blocks.gram(problem.rows, backend.profile))
                fit = self.solve(backend, self._observed(at, progress))
                if blocks:
                    blocks.note(problem.size, len(fit.rows))
                if afterwards is not None:
                    afterwards(given, backend, fit)
            return fit or progress.salvaged(problem)

        fits = dict(zip(order, side_by_side(work, order, lanes, self.control), strict=True))
        return [fits[at] for at in range(len(sizes))]

    def _has_guess(self, number: int) -> bool:
        return any(observer.has_guess(number) for observer in self.observers)

    def _class_blocks(self, classes: Sequence[Indices], largest: int) -> ClassBlocks | None:
        """Only where a kernel value costs more than copying it."""
        if len(classes) < 4 or not isinstance(self.rows, NativeRows) or self.rows.cost < 100:
            return None
        fits = ClassBlocks.bytes_needed(self.rows, classes) <= self.policy.cache_bytes
        return (
            ClassBlocks(self.rows, classes)
            if fits and self.policy.is_one_block(largest, self.rows)
            else None
        )

    def _started(self, number: int, problem: DualProblem) -> DualProblem:
        for observer in reversed(self.observers):
            if (guess := observer.start(number, problem)) is not None:
                cold = problem if observer.knows_every_row(problem) else self.cold_start(problem)
                return starting_near(problem, guess) if cold is problem else cold
        return self.cold_start(problem)

    def _observed(self, number: int, progress: _Progress) -> Control:
        cautious = isinstance(self.rows, BatchRows) and self._cutoff < math.inf
        observers = [*self.observers, progress] if cautious else self.observers
        if not observers:
            return self.control

        def callback(state: Round) -> None:
            self.control.report(*state)
            for observer in observers:
                observer.after_round(number, state)

        steps = min(observer.steps_per_round for observer in observers)
        return replace(self.control, callback=callback, steps_per_round=steps, cautious=cautious)

    def lanes(self, sizes: Sequence[int]) -> int:
        """How many problems to solve at once. Their caches must share `cache_size`."""
        small = sum(size * size for size in sizes) * self.rows.cost < _WORTH_LANES
        # A user's function may not be safe to call from several threads.
        if len(sizes) == 1 or small or isinstance(self.rows, BatchRows):
            return 1
        need = self.policy.cache_need(max(sizes), self.rows)
        return min(
            self.threads, len(sizes), int(self.policy.cache_bytes // need) if need else self.threads
        )

    def load(self, problem: DualProblem, threads: int) -> LocalBackend:
        return CpuBackend.load(problem, self.rows, self.policy, self.control, threads)

    def cold_start(self, problem: DualProblem) -> DualProblem:
        if isinstance(self.rows, LinearRows) and self._suits_interior_point(problem, self.rows):
            guess = interior_point_start(dense(self.rows.X), problem, self.control)
            return starting_near(problem, guess)
        return problem

    def _suits_interior_point(self, problem: DualProblem, rows: LinearRows) -> bool:
        """Few features, and so ill-conditioned that blocks would take many rounds."""
        if problem.kind in HARD_KINDS or self.policy.is_one_block(problem.size, rows):
            return False
        count, width = rows.X.shape
        few_features = width <= 512 and count * width <= max(8 * rows.X.size, 1 << 24)
        stiffness = np.mean((problem.upper - problem.lower) * rows.diagonal()[problem.rows])
        # Its steps are not pair updates, so they could not be counted against max_iter.
        return few_features and stiffness > width and self.control.max_iter > 10 * problem.size

    def solve(self, backend: LocalBackend, control: Control) -> Fit:
        valid = self.kernel.is_valid
        run = partial(solve, backend, valid_kernel=valid, shrinking=self.shrinking)
        if valid and isinstance(backend, CpuBackend) and backend.block_sizes[0] < backend.size:
            rescue = LowRankRescue(backend, self.rows, self.policy.cache_bytes, self.threads)
            solution = rescue.around(run, control)
        else:
            solution = run(control)
        problem, beta = backend.given_problem, backend.coefficients()
        if problem.kind in HARD_KINDS:
            linear = self.rows.X if isinstance(self.rows, LinearRows) else None
            refuse_if_inseparable(solution.certificate, problem, beta, linear)
        fit = Fit.of(solution, *net_by_row(problem, beta), backend.profile)
        return self._without_overlap(fit, problem, beta) if problem.kind == "nu-tube" else fit

    def _without_overlap(self, fit: Fit, problem: DualProblem, beta: Floats) -> Fit:
        """Where the tube has no width, rows hold both α and α*, and their difference loses digits.
        If that matters, the fit is finished in the difference itself."""
        status, spent = fit.solution.certificate.status, fit.solution.iterations
        budget = np.abs(problem.start).sum()
        share = np.abs(fit.coefficients).sum() / budget
        if not (share < 0.999 if status == "stalled" else converged(status) and share < 1e-4):
            return fit
        control = replace(self.control, max_iter=self.control.max_iter - spent)
        net = self.solve(self.load(without_tube(problem, beta), self.threads), control)
        if (
            not converged(net.solution.certificate.status)
            or np.abs(net.coefficients).sum() > budget
        ):
            return fit
        solution = replace(net.solution, iterations=spent + net.solution.iterations)
        return replace(net, solution=solution, profile=total([fit.profile, net.profile]))
