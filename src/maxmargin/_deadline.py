"""Lets a long step, deep in a fit, ask how much time the fit has left.

A kernel outlives its fit and knows nothing of the solver, so the question goes by the context.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_clock: ContextVar[Callable[[], float]] = ContextVar("seconds_left", default=lambda: math.inf)


class TimeIsUp(Exception):
    """Abandons a step that has no partial result."""


def seconds_left() -> float:
    """Infinite outside `limited_by`."""
    return _clock.get()()


def stop_if_late() -> None:
    if seconds_left() <= 0:
        raise TimeIsUp


@contextmanager
def limited_by(clock: Callable[[], float]) -> Iterator[None]:
    """Makes `clock` answer `seconds_left` in this thread. Be ready for `TimeIsUp`."""
    token = _clock.set(clock)
    try:
        yield
    finally:
        _clock.reset(token)
