"""Submits and awaits a fit's Dask tasks, and keeps the cluster up while the fit lasts."""

from __future__ import annotations

import math
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from operator import call
from typing import Any, NamedTuple

import distributed

from maxmargin._deadline import TimeIsUp
from maxmargin._threads import Flag
from maxmargin.distributed.recovery import WorkerLost, retried
from maxmargin.optim.control import Control

#: The seconds for which anything waits before it checks that waiting still makes sense.
POLL_SECONDS = 0.5
#: The seconds to wait while no worker can run a task.
_PATIENCE = 60
#: The same while the cluster has requested more workers, as from a job queue.
_QUEUE_PATIENCE = 900
#: The same once `max_time` has run out.
_LATE_PATIENCE = 1


@contextmanager
def runner_on(client: Any, deadline: float = math.inf) -> Iterator[TaskRunner]:
    """Yield a task runner. However the body ends, the cluster drops all that it was given."""
    runner, ended = TaskRunner(client, deadline), f"maxmargin-{uuid.uuid4().hex}"
    placeholder = runner.submit(_placeholder, ended)
    try:
        yield runner
    except Exception as error:
        if client.status != "running":
            raise RuntimeError("The Dask client was closed in the middle of the fit.") from error
        if isinstance(error, CancelledError):
            raise RuntimeError(
                "Part of the training data is gone from the cluster, and Dask cannot compute it "
                "again. Data placed with Client.scatter dies with its worker: read it from files, "
                "or make the collection with dask.array.from_array or dask.dataframe.from_pandas."
            ) from error
        raise
    finally:
        for future in list(runner.futures):  # a traceback would keep them alive
            future.release()
        del placeholder
        if client.status == "running":
            (event := distributed.Event(ended, client)).set()
            event.clear()  # or the scheduler would keep it for good


def _placeholder(ended: str) -> None:
    """Wait for the event of this name, so that the scheduler does not count as idle."""
    abandonment = Abandonment()
    distributed.secede()
    while not (distributed.Event(ended).wait(POLL_SECONDS) or abandonment.is_set()):
        pass


class TaskRunner:
    """Runs Dask tasks for one fit, and owns their futures.

    Any thread may use it. Its waits end whatever becomes of the workers.
    """

    def __init__(self, client: Any, deadline: float) -> None:
        self.client, self._deadline = client, deadline
        self.futures: weakref.WeakSet[Any] = weakref.WeakSet()

    def submit(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return self._own([self.client.submit(function, *arguments, pure=False, **options)])[0]

    def map(self, function: Callable[..., Any], *sequences: Any, **common: Any) -> list[Any]:
        return self._own(self.client.map(function, *sequences, pure=False, **common))

    def compute(self, delayed: Sequence[Any]) -> list[Any]:
        """Start computing delayed values, with their graphs as they are."""
        return self._own(self.client.compute(delayed, optimize_graph=False))

    def _own(self, futures: list[Any]) -> list[Any]:
        self.futures.update(futures)
        return futures

    def map_broadcast(self, work: Callable[..., Any], items: Sequence[Any], record: Any) -> None:
        """Call ``record(work(item))`` for each item, with a copy of `work` on every worker.

        Earlier items run first. The copies bypass the scheduler, so Dask cannot recompute them: if
        they die with their workers, they are sent again, with the unfinished items.
        """
        due = dict(enumerate(items))

        def attempt() -> None:
            try:
                self.wait([self.submit(int)], until=self._deadline)  # until a worker runs
                (copies,) = self._own([self.client.scatter(work, broadcast=True, hash=False)])
                running = {self.submit(call, copies, due[at], priority=-at): at for at in due}
                for future in self.as_finished(running):
                    record(future.result())
                    del due[running[future]]
            except TimeoutError as error:
                raise RuntimeError(f"The cluster could not finish the search ({error}).") from error
            except (CancelledError, OSError) as error:
                raise WorkerLost(str(error)) from error

        retried(attempt, due.__len__)

    def roster(self) -> Roster:
        roster: Roster = self.client.run_on_scheduler(_roster)
        return roster

    def n_threads(self) -> int:
        """Return how many tasks the cluster can run at once, and at least 1."""
        return max(sum(self.roster().running.values()), 1)

    def gather(self, futures: Sequence[Any], until: float = math.inf) -> list[Any]:
        self.wait(futures, until)
        return list(self.client.gather(list(futures)))

    def as_finished(self, futures: Iterable[Any]) -> Iterator[Any]:
        pending = set(futures)
        while pending:
            finished = self.wait(pending, return_when="FIRST_COMPLETED").done
            pending -= finished
            yield from finished

    def wait(self, futures: Iterable[Any], until: float = math.inf, **options: Any) -> Any:
        """Wait for futures as `distributed.wait` does, but never forever.

        Raise `TimeIsUp` at `until`, and `TimeoutError` if no task can run for too long.
        """
        futures, last_free = list(futures), time.monotonic()
        while True:
            with suppress(TimeoutError):
                return distributed.wait(futures, timeout=POLL_SECONDS, **options)
            if (now := time.monotonic()) >= until:
                raise TimeIsUp
            roster, requested = self.roster(), getattr(self.client.cluster, "requested", ())
            are_due = len(requested) > len(roster.running) + len(roster.paused)
            if (obstacle := roster.obstacle) is None:
                last_free = now
            elif now >= self._deadline and now - last_free >= _LATE_PATIENCE:
                raise TimeoutError(f"max_time ran out before there was a model. {obstacle}")
            elif now - last_free >= (_QUEUE_PATIENCE if are_due else _PATIENCE):
                raise TimeoutError(f"No task has run for {now - last_free:.0f} s. {obstacle}")


class Roster(NamedTuple):
    """The state of a cluster's workers, which are known by their addresses."""

    #: The number of threads of each worker that takes tasks.
    running: dict[str, int]
    paused: list[str]
    #: The workers with tasks that need a thread.
    busy: set[str]

    @property
    def obstacle(self) -> str | None:
        """The reason why no task can run, or None if one can."""
        if self.running and (not self.busy or self.busy & self.running.keys()):
            return None
        if not self.paused:
            return "The cluster has no worker. Start one with `dask worker`."
        return (
            f"Dask has paused {', '.join(self.paused)}, as it does when a worker's memory is "
            "nearly full. Give the workers more memory, or add some."
        )


def _roster(dask_scheduler: Any) -> Roster:
    workers = list(dask_scheduler.workers.values())
    running = {each.address: each.nthreads for each in workers if each.status.name == "running"}
    return Roster(
        running,
        paused=[each.address for each in workers if each.address not in running],
        busy={each.address for each in workers if each.processing - each.long_running},
    )


class Abandonment(Flag):
    """A flag, made inside a task, that is set once the scheduler no longer expects its result."""

    def __init__(self) -> None:
        worker, self._client = distributed.get_worker(), distributed.get_client()
        self._address, self._key = worker.address, worker.get_current_task()
        self._checked = time.monotonic()

    def is_set(self) -> bool:
        if time.monotonic() > self._checked + POLL_SECONDS:
            self._checked = time.monotonic()
            try:
                expected = self._client.processing([self._address])[self._address]
            except Exception as error:  # this worker is closing, or has been cut off
                raise distributed.Reschedule from error
            if self._key not in expected:
                self.set()
        return super().is_set()


def for_tasks(control: Control) -> Callable[[], Control]:
    """Return a function that a task calls to get a control with the same limits."""
    limits, end = (control.tol, control.max_iter), control.deadline - time.monotonic() + time.time()
    return lambda: Control(*limits, end - time.time() + time.monotonic(), cancelled=Abandonment())
