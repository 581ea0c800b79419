"""The thread pool, and the number of threads that `n_jobs` asks for."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from operator import length_hint
from typing import Any, TypeVar

import numpy as np

Item = TypeVar("Item")
Result = TypeVar("Result")

#: A waiting thread wakes this often, in seconds: a signal that reaches another does not wake it.
_POLL = 0.1


class Cancelled(Exception):
    """Another thread has abandoned the fit."""


class Flag:
    """A `threading.Event` that cannot be waited for, and so needs no locks."""

    _is_set = False

    def set(self) -> None:
        self._is_set = True

    def is_set(self) -> bool:
        return self._is_set


#: What one thread sets to make the others abandon a fit.
Cancellation = Flag | threading.Event


@functools.cache
def _usable_cores(process: int) -> int:
    """Count the cores that affinity and the CPU quota allow.

    That is slow, so it is cached. The process id is the key, so that a forked child counts again.
    """
    from joblib import cpu_count

    return int(cpu_count())


def thread_count(n_jobs: int | None) -> int:
    """Convert `n_jobs` to a number of threads.

    None means every usable core, capped by OMP_NUM_THREADS. -1 means all, and -2 all but one. A
    positive number is capped at eight threads for each core.
    """
    if n_jobs == 1:
        return 1
    cores = _usable_cores(os.getpid())
    if n_jobs is None:
        cap = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        return min(cores, int(cap)) if cap.isdecimal() and int(cap) > 0 else cores
    return int(min(n_jobs, 8 * cores) if n_jobs > 0 else max(cores + 1 + n_jobs, 1))


def parallel_imap(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    threads: int,
    cancelled: Cancellation | None = None,
) -> Iterator[Result]:
    """Map `work` over `items` on several threads, and yield the results in order.

    At most `threads` + 1 results are pending at a time. An error in any of them, or Ctrl-C, sets
    `cancelled`, and is raised once the others have ended.
    """
    if threads <= 1 or length_hint(items, 2) <= 1:
        yield from map(work, items)
        return
    errors = np.geterr()  # which a new thread does not inherit

    def run(item: Item) -> Result:
        with np.errstate(**errors):
            return work(item)

    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        try:
            for item in items:
                pending.append(pool.submit(run, item))
                if len(pending) > threads:
                    yield _pop_result(pending)
            while pending:
                yield _pop_result(pending)
        except BaseException:
            if cancelled is not None:
                cancelled.set()
            raise


def _pop_result(pending: deque[Future[Result]]) -> Result:
    """Wait for the oldest future and return its result, or raise the error of any that fails."""
    while not pending[0].done() and wait([pending[0]], _POLL).not_done:
        for future in filter(Future.done, pending):
            future.result()
    return pending.popleft().result()


def parallel_map(
    work: Callable[[Item], Result], items: Sequence[Item], threads: int, cancelled: Cancellation
) -> list[Result]:
    """Return `work` of each item, where some may take far longer than others.

    Each thread takes the next item as soon as it is free, until `cancelled` is set.
    """
    if (threads := min(threads, len(items))) <= 1:
        return [work(item) for item in items]
    results: list[Any] = [None] * len(items)
    positions = iter(range(len(items)))

    def worker(_: int) -> None:
        for position in positions:
            if cancelled.is_set():
                raise Cancelled
            results[position] = work(items[position])

    list(parallel_imap(worker, range(threads), threads, cancelled))
    return results
