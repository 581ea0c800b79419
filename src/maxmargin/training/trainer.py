"""Solves dual problems on one packed data set."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from maxmargin._arrays import dense
from maxmargin._deadline import TimeIsUp, limited_by
from maxmargin._types import Data, Floats
from maxmargin.backends.choice import site_for
from maxmargin.kernels import Linear
from maxmargin.machines.base import Machine, Task
from maxmargin.machines.data import Dataset
from maxmargin.solver.backend import LocalBackend
from maxmargin.solver.certificate import converged
from maxmargin.solver.control import Control, Round
from maxmargin.solver.decomposition import Solution, solve
from maxmargin.solver.duality import assess
from maxmargin.solver.fit import Fit
from maxmargin.solver.formulations import without_tube
from maxmargin.solver.linear.interior_point import interior_point_start
from maxmargin.solver.problem import HARD_KINDS, DualProblem, net_by_row
from maxmargin.solver.profile import Profile, total
from maxmargin.solver.restart import Restart
from maxmargin.solver.starts import starting_near
from maxmargin.tiles.linear import centred
from maxmargin.tiles.low_rank import low_rank_factor
from maxmargin.training.assembly import Space
from maxmargin.training.kernel_choice import resolve_gamma, resolve_kernel
from maxmargin.training.observer import Observer
from maxmargin.training.running import side_by_side
from maxmargin.training.separability import refuse_if_inseparable
from maxmargin.training.settings import Settings

#: A kernel still at work this long after `max_time` is abandoned: seconds, or a share of it.
_GRACE, _GRACE_SHARE = 0.25, 0.1
#: An interior-point step is cubic in the features, so it takes at most this many.
_MOST_FEATURES = 512
#: Dense rows for an interior point may take this many times their memory, or this many numbers.
_MOST_GROWTH, _SMALL_TABLE = 8, 1 << 24
#: Interior-point steps cannot count against max_iter, so they need this many left for a variable.
_AMPLE_STEPS = 10
#: ν-regression is solved again if α − α* keeps under this share of α + α*: in a fit that stalled,
#: and in one that converged.
_HARDLY_CANCELLED, _NOT_ALL_CANCELLED = 0.999, 1e-4

#: Called with each problem, its solved back end and its fit, while the kernel rows are at hand.
Afterwards = Callable[[DualProblem, LocalBackend, Fit], None]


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
        self, machine: Machine, data: Dataset, settings: Settings, control: Control
    ) -> None:
        self.control, self.threads = control, settings.threads
        self.observers: list[Observer] = []
        left = control.deadline - time.monotonic()
        self._cutoff = control.deadline + max(_GRACE, _GRACE_SHARE * left)
        gamma = resolve_gamma(settings, data.X, data.weight, self.threads)
        kernel, X, origin = resolve_kernel(settings, gamma), data.X, None
        machine.check_kernel(kernel)
        if isinstance(kernel, Linear) and machine.ignores_origin:
            X, origin = centred(X)
        self.space = Space(kernel, gamma, data.X, data.schema, origin)
        self.site = site_for(kernel, X, str(settings.device), settings.cache_bytes, self.threads)
        self._solve = partial(
            solve,
            valid_kernel=kernel.is_valid,
            shrinking=bool(settings.shrinking),
            shifted=machine.shifts_offset or origin is not None,
        )

    def diagonal(self) -> Floats:
        return self.site.rows.diagonal()

    def solve_all(self, task: Task, afterwards: Afterwards | None = None) -> list[Fit]:
        """Solves the problems side by side, the largest first. Each is built only when it is due.

        Once time is up, the rest are left as the zero function, with no call of `afterwards`.
        """
        sizes = task.sizes
        lanes = self.site.lanes(sizes, self.threads)
        site = self.site.for_pairs_of(task.groups, max(sizes))
        order = sorted(range(len(sizes)), key=lambda at: -sizes[at])
        first = task.problem(order[0], self.diagonal)

        def work(at: int) -> Fit:
            if at != order[0] and self.control.out_of_time() and not self._has_guess(at):
                return Fit.of_zero(Solution.unproven(tube=first.epsilon))
            given = first if at == order[0] else task.problem(at, self.diagonal)
            problem, progress, fit = self._started(at, given), _Progress(), None
            with limited_by(lambda: self._cutoff - time.monotonic()), suppress(TimeIsUp):
                backend = site.load(problem, self.control, max(self.threads // lanes, 1))
                fit = self.solve(backend, self._observed(at, progress))
                site.note(problem.size, len(fit.rows))
                if afterwards is not None:
                    afterwards(given, backend, fit)
            return fit or progress.salvaged(problem)

        fits = dict(zip(order, side_by_side(work, order, lanes, self.control), strict=True))
        return [fits[at] for at in range(len(sizes))]

    def _has_guess(self, number: int) -> bool:
        return any(observer.has_guess(number) for observer in self.observers)

    def _started(self, number: int, problem: DualProblem) -> DualProblem:
        for observer in reversed(self.observers):
            if (guess := observer.start(number, problem)) is not None:
                cold = problem if observer.knows_every_row(problem) else self.cold_start(problem)
                return starting_near(problem, guess) if cold is problem else cold
        return self.cold_start(problem)

    def _observed(self, number: int, progress: _Progress) -> Control:
        cautious = self.site.rows.calls_python and self._cutoff < math.inf
        observers = [*self.observers, progress] if cautious else self.observers
        if not observers:
            return self.control

        def callback(state: Round) -> None:
            self.control.report(*state)
            for observer in observers:
                observer.after_round(number, state)

        steps = min(observer.steps_per_round for observer in observers)
        return replace(self.control, callback=callback, steps_per_round=steps, cautious=cautious)

    def cold_start(self, problem: DualProblem) -> DualProblem:
        """The problem itself, unless an interior point is a better start than its own."""
        features = self.site.rows.explicit
        if features is None or not self._suits_interior_point(problem, features):
            return problem
        return starting_near(problem, interior_point_start(dense(features), problem, self.control))

    def _suits_interior_point(self, problem: DualProblem, features: Data) -> bool:
        """Few features, and so ill-conditioned that blocks would take many rounds."""
        if problem.kind in HARD_KINDS or self.site.policy.is_one_block(
            problem.size, self.site.rows
        ):
            return False
        count, width = features.shape
        has_room = count * width <= max(_MOST_GROWTH * features.size, _SMALL_TABLE)
        stiffness = np.mean((problem.upper - problem.lower) * self.diagonal()[problem.rows])
        unhurried = self.control.max_iter > _AMPLE_STEPS * problem.size
        return width <= _MOST_FEATURES and has_room and stiffness > width and unhurried

    def solve(self, backend: LocalBackend, control: Control) -> Fit:
        rows, problem = self.site.rows, backend.given_problem
        may_factor = self.site.holds_several and self.space.kernel.is_valid
        memory = self.site.policy.cache_bytes if may_factor else 0.0
        restart = Restart(
            backend, partial(low_rank_factor, rows, self.threads), memory, self.threads
        )
        solution = self._solve(backend, control, restart=restart)
        beta = backend.coefficients()
        if problem.kind in HARD_KINDS:
            refuse_if_inseparable(solution.certificate, problem, beta, rows.explicit)
        fit = Fit.of(solution, *net_by_row(problem, beta), backend.profile)
        return self._without_overlap(fit, problem, beta) if problem.kind == "nu-tube" else fit

    def _without_overlap(self, fit: Fit, problem: DualProblem, beta: Floats) -> Fit:
        """Where the tube has no width, rows hold both α and α*, and their difference loses digits.
        If that matters, the fit is finished in the difference itself."""
        status, spent = fit.solution.certificate.status, fit.solution.iterations
        budget = np.abs(problem.start).sum()
        harmless = _HARDLY_CANCELLED if status == "stalled" else _NOT_ALL_CANCELLED
        has_ended = status == "stalled" or converged(status)
        if not (has_ended and np.abs(fit.coefficients).sum() / budget < harmless):
            return fit
        control = replace(self.control, max_iter=self.control.max_iter - spent)
        net = self.solve(
            self.site.load(without_tube(problem, beta), self.control, self.threads), control
        )
        is_solved = converged(net.solution.certificate.status)
        if not is_solved or np.abs(net.coefficients).sum() > budget:
            return fit
        return replace(net.after(spent), profile=total([fit.profile, net.profile]))
