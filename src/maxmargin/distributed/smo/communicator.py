"""Runs a function on several workers at once, as Dask tasks that exchange values through actors.

Messages between actors bypass the scheduler, and cost a fraction of what a task does.
"""

from __future__ import annotations

import asyncio
import queue
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import call
from typing import Any, TypeVar

import distributed

from maxmargin.distributed.recovery import WorkerLost
from maxmargin.distributed.task_runner import POLL_SECONDS, TaskRunner, for_tasks
from maxmargin.optim.control import Control

Value = TypeVar("Value")

#: The mailboxes in this process, by name. A task reads its own directly.
_MAILBOXES: weakref.WeakValueDictionary[str, Mailbox] = weakref.WeakValueDictionary()


class Mailbox:
    """A Dask actor that holds the messages for one task, and that task's report to the client."""

    def __init__(self, name: str) -> None:
        #: One for each step whose message is awaited or unread.
        self.inboxes: dict[int, queue.SimpleQueue[Any]] = {}
        self.reports: queue.Queue[Any] = queue.Queue(maxsize=1)
        _MAILBOXES[name] = self

    async def deliver(self, message: deque[Any]) -> None:
        """Take a step and its value. Dask pickles a deque whole, but a tuple slowly, by parts."""
        self.inboxes.setdefault(message[0], queue.SimpleQueue()).put(message[1])

    async def next_report(self) -> Any:
        """Return the next report, or raise `queue.Empty` if none comes soon."""
        return await asyncio.to_thread(self.reports.get, timeout=POLL_SECONDS)


class Communicator:
    """One task's end of the exchanges in its group, as in MPI. A task is known by its rank.

    All tasks must make the same exchanges in the same order, and never change a value once sent.
    """

    def __init__(
        self, name: str, rank: int, peers: Sequence[Any], threads: Sequence[int], control: Control
    ) -> None:
        self.rank, self.size, self.threads, self.control = rank, len(peers), threads, control
        self.own_threads = threads[rank]
        #: Whether any task was out of time at the last `gather`. Unlike their clocks, all agree.
        self.is_late = False
        self._mailbox, self._peers, self._step = _MAILBOXES[name], peers, 0
        self._deliveries: deque[Any] = deque(maxlen=2 * self.size)

    def gather(self, value: Value) -> list[Value]:
        """Send a value to all tasks, and return theirs by rank, in log₂(size) steps (Bruck's)."""
        known = [(value, self.control.out_of_time())]
        while (count := len(known)) < self.size:
            known = [*known, *self.shift(count, known[: self.size - count])]
        self.is_late = any(is_late for _, is_late in known)
        return [known[rank - self.rank][0] for rank in range(self.size)]

    def exchange(self, values: Sequence[Value]) -> list[Value]:
        """Send each task its value, and return the values received, by rank."""
        others = (self.shift(count, values[self.rank - count]) for count in range(1, self.size))
        received = [values[self.rank], *others]
        return [received[rank - self.rank] for rank in range(self.size)]

    def shift(self, count: int, value: Value) -> Value:
        """Send a value `count` ranks down the ring of tasks, and return the one from as far up."""
        self._step += 1
        self._deliveries.append(self._peers[self.rank - count].deliver(deque([self._step, value])))
        value = self._wait(self._mailbox.inboxes.setdefault(self._step, queue.SimpleQueue()).get)
        del self._mailbox.inboxes[self._step]
        return value

    def report(self, value: Any) -> None:
        """Pass the first task's value to the client, once that has taken the last one."""
        if self.rank == 0:
            self._wait(partial(self._mailbox.reports.put, value))

    def _wait(self, operation: Callable[..., Value]) -> Value:
        """Call a blocking method of a queue. Raise if the fit is abandoned or a delivery fails."""
        while True:
            with suppress(queue.Empty, queue.Full):
                return operation(timeout=POLL_SECONDS)
            self.control.out_of_time()
            try:
                for delivery in self._deliveries:
                    if delivery.done():
                        delivery.result()
            except OSError as error:
                raise WorkerLost(f"one worker cannot reach another: {error}") from error


def run_together(
    runner: TaskRunner,
    function: Callable[[Communicator, Any], Value],
    inputs: Mapping[str, Any],
    threads: Sequence[int],
    control: Control,
    record: Callable[[Any], None],
) -> list[Value]:
    """Call ``function(communicator, inputs[worker])`` on each of these workers. Return the results.

    `record` gets each report. Raise `WorkerLost` if a worker leaves, or pauses before it starts.
    """
    names, limits, has_begun = [uuid.uuid4().hex for _ in inputs], for_tasks(control), False

    def run(rank: int, peers: Sequence[Any], argument: Any) -> Value:
        communicator = Communicator(names[rank], rank, peers, threads, limits())
        # Groups that held threads could block each other. Nor will Dask now retire this worker.
        distributed.secede()
        result = function(communicator, argument)
        communicator.report(None)
        return result

    peers = [
        runner.submit(Mailbox, name, actor=True, workers=[worker])
        for name, worker in zip(names, inputs, strict=True)
    ]
    shared = runner.submit(partial, run)  # sent once, however many workers there are
    tasks = {
        worker: runner.submit(call, shared, rank, peers, inputs[worker], workers=[worker])
        for rank, worker in enumerate(inputs)
    }

    def wait(start: Callable[[], Any]) -> Any:
        """Return the result of the future from `start`, unless a task fails or cannot go on."""
        future = start()
        while True:
            try:
                return future.result(timeout=2 * POLL_SECONDS)
            except queue.Empty:
                future = start()
            except TimeoutError:
                pass
            except OSError as error:
                raise WorkerLost(str(error)) from error
            roster = runner.roster()
            for worker, task in tasks.items():
                if task.status in ("error", "cancelled"):
                    task.result()
                elif worker not in roster.running and not (has_begun and worker in roster.paused):
                    raise WorkerLost(f"{worker} has left or been paused")

    try:
        mailbox = wait(lambda: peers[0])
        while (report := wait(mailbox.next_report)) is not None:
            has_begun = True  # and a task that is running goes on in a paused worker
            record(report)
        return [wait(partial(tasks.get, worker)) for worker in tasks]
    except Exception as error:
        if gone := tasks.keys() - runner.client.nthreads().keys():
            raise WorkerLost(f"{', '.join(gone)} has left") from error
        raise
    finally:
        runner.client.cancel([*tasks.values(), *peers])
