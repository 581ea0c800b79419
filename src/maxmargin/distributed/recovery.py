"""Repeats work that was cut off by the loss of a worker."""

import logging
from collections.abc import Callable
from typing import TypeVar

#: How many workers may be lost with no progress in between, before a fit gives up.
_FRUITLESS_LOSSES = 4

Result = TypeVar("Result")


class WorkerLost(ConnectionError):
    """A worker has gone, and with it something that Dask cannot bring back as it was."""


def retried(attempt: Callable[[], Result], progress: Callable[[], int] = int) -> Result:
    """Call `attempt` until it ends without `WorkerLost`. Give up if `progress` stays the same."""
    losses, before = 0, progress()
    while True:
        try:
            return attempt()
        except WorkerLost as error:
            losses, before = 1 + losses * (progress() == before), progress()
            if losses == _FRUITLESS_LOSSES:
                raise RuntimeError(
                    f"The fit lost a worker {losses} times in a row without progress ({error}). "
                    "Check that the workers have memory for their rows, and can reach each other."
                ) from error
            logging.getLogger("maxmargin").warning("Lost a worker (%s). Going on.", error)
