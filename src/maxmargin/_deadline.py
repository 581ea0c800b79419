"""The time that a fit has left, for long steps deep inside it to check.

A kernel outlives its fit and knows nothing of the solver, so the clock is a context variable.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar

_clock: ContextVar[Callable[[], float]] = ContextVar("seconds_left", default=lambda: math.inf)


class TimeIsUp(Exception):
    """Raised to abandon a step that has no partial result, once the fit is out of time."""


def seconds_left() -> float:
    """Return the seconds that the current fit has left, or infinity outside `limited_by`."""
    return _clock.get()()


def stop_if_late() -> None:
    """Raise `TimeIsUp` if the current fit is out of time."""
    if seconds_left() <= 0:
        raise TimeIsUp


class limited_by:
    """Makes `clock` answer `seconds_left` in this thread. The caller must handle `TimeIsUp`."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock

    def __enter__(self) -> None:
        self._token = _clock.set(self._clock)

    def __exit__(self, *error: object) -> None:
        _clock.reset(self._token)
