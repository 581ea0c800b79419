"""What runs through a solve: its tolerance and limits, its reports of rounds, and its profile."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from maxmargin._threads import Cancellation, Cancelled, Flag
from maxmargin._types import Indices
from maxmargin.optim.certificate import Status
from maxmargin.optim.problem import DualProblem, ProblemBatch

#: The seconds for which a verification may go on, from its start, even if time is up.
_VERIFICATION_GRACE = 0.1


class Round(NamedTuple):
    """What a solver reports after each round (in SMO, after each working set)."""

    iterations: int
    violation: float
    #: The backend at work, which holds only the active set while the problem is shrunken.
    backend: Any = None


@dataclass(frozen=True)
class Control:
    """The tolerance and limits of a fit. Its problems share them, from any thread."""

    tol: float
    #: The limit on each problem's iterations.
    max_iter: float = math.inf
    #: When to stop, on the clock of `time.monotonic`.
    deadline: float = math.inf
    callback: Callable[[Round], None] | None = None
    #: The most iterations between two calls of `callback`.
    steps_per_round: float = math.inf
    #: Whether a round may at most double the iterations so far, so that abandoning it loses little.
    cautious: bool = False
    #: Only the main thread sees Ctrl-C, and sets this flag to stop the others.
    cancelled: Cancellation = field(default_factory=Flag)

    def out_of_time(self) -> bool:
        """Return whether the deadline has passed, or raise `Cancelled` if the fit is abandoned.

        Call it at least a few times a second.
        """
        if self.cancelled.is_set():
            raise Cancelled
        return time.monotonic() >= self.deadline

    def has_time_to_verify(self, started: float) -> bool:
        """Return whether a verification that began at this `time.monotonic` may go on."""
        return not self.out_of_time() or time.monotonic() < started + _VERIFICATION_GRACE

    def limit_reached(self, iterations: int) -> Status | None:
        """Return the status of the limit that has been reached, or None."""
        if self.out_of_time():
            return "time_limit"
        return "iteration_limit" if iterations >= self.max_iter else None

    def report(self, iterations: int, violation: float, backend: Any = None) -> None:
        if self.callback is not None:
            self.callback(Round(iterations, violation, backend))


class Observer:
    """Watches a task's problems being solved, from any thread. It has no say in their path."""

    #: At most this many SMO iterations pass between two calls of `after_round`.
    steps_per_round: float = math.inf

    def after_round(self, output: int, problem: DualProblem, state: Round) -> None:
        """Receive the general solver's state after each round, and once more at its end."""

    def after_batch(self, outputs: Indices, batch: ProblemBatch) -> None:
        """Receive problems from the batched solver, each with the β that it reached as `start`."""


@dataclass
class Profile:
    """A solve's counts of kernel values and rounds, and its seconds in each phase."""

    kernel_values: int = 0
    rounds: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def charge(self, phase: str, since: float) -> None:
        """Add the time from `since`, a reading of `time.perf_counter`, to a phase."""
        self.seconds[phase] += time.perf_counter() - since


def total(profiles: Iterable[Profile]) -> Profile:
    whole = Profile()
    for profile in profiles:
        whole.kernel_values += profile.kernel_values
        whole.rounds += profile.rounds
        for phase, seconds in profile.seconds.items():
            whole.seconds[phase] += seconds
    return whole
