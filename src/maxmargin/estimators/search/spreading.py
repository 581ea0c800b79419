"""Runs a search's cells on this machine's threads, or on an active Dask cluster."""

from __future__ import annotations

import sys
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from maxmargin.estimators.collections.gathering import in_memory
from maxmargin.estimators.search.folds import CrossValidation
from maxmargin.estimators.search.grids import Cell, CellResult, by_kernel
from maxmargin.estimators.validation import is_collection
from maxmargin.solver.control import Control
from maxmargin.training.running import side_by_side

#: Data of up to this many bytes is copied to every worker.
COPYABLE_BYTES = 2**30

Record = Callable[[Cell, CellResult], None]


def gathered(**inputs: Any) -> tuple[Any, ...]:
    """`in_memory`, for data that will be copied again and so must be small."""
    for values in filter(is_collection, inputs.values()):
        _refuse_if_large(values)
    # What is still a collection has no rows to pair by, as a bag of strings has not.
    return tuple(each.compute() if is_collection(each) else each for each in in_memory(**inputs))


def _refuse_if_large(values: Any) -> None:
    import dask

    is_array = hasattr(values, "to_delayed") and hasattr(values, "chunks")
    parts = values.to_delayed().ravel() if is_array else values.to_delayed()
    size = sum(dask.compute(*map(dask.delayed(_size), parts)))
    if size > COPYABLE_BYTES:
        raise ValueError(
            f"This Dask collection takes {size / 2**20:,.0f} MB, and tuning copies its data, up "
            f"to {COPYABLE_BYTES / 2**20:,.0f} MB. Tune on a sample, then fit SVC or SVR with "
            "best_params_ on all rows."
        )


def _size(values: Any) -> int:
    from dask.sizeof import sizeof

    return int(sizeof(values))


def run_cells(
    validation: CrossValidation, cells: Sequence[Cell], control: Control, record: Record
) -> None:
    """Calls `record` for each cell that is finished in time, from any thread."""
    groups = by_kernel(cells)
    # A large γ is the slowest. Taking it first keeps every lane busy to the end, and taking it
    # last finishes the most cells by a deadline.
    if control.deadline == float("inf"):
        groups.reverse()
    client = _active_client()
    if client is not None and _size(validation.data.X) <= COPYABLE_BYTES:
        _run_on_cluster(client, validation, groups, control, record)
        return
    lanes = validation.lanes(len(groups))
    threads = max(validation.trainer.threads // lanes, 1)

    def work(group: list[Cell]) -> None:
        for cell, result in validation.evaluate(group, control, threads):
            record(cell, result)

    side_by_side(work, groups, lanes, control)


def _active_client() -> Any:
    distributed = sys.modules.get("distributed")
    if distributed is None:
        return None
    try:
        distributed.get_worker()
        return None  # a task that waits for other tasks can starve its cluster
    except ValueError:
        pass
    try:
        client = distributed.default_client()
    except ValueError:
        return None
    return client if client.nthreads() else None


def _run_on_cluster(
    client: Any,
    validation: CrossValidation,
    groups: list[list[Cell]],
    control: Control,
    record: Record,
) -> None:
    import distributed

    # Workers stop at their next cell unless this is set. Clearing it also frees it.
    wanted = distributed.Event(f"maxmargin-tuning-{uuid.uuid4().hex}", client)
    wanted.set()
    deadline = time.time() + (control.deadline - time.monotonic())
    futures = []
    try:
        futures.append(client.scatter(validation, broadcast=True, hash=False))
        for rank, group in enumerate(groups):
            arguments = (futures[0], [tuple(cell) for cell in group], deadline, wanted)
            futures.append(client.submit(_on_worker, *arguments, pure=False, priority=-rank))
        for future in distributed.as_completed(futures[1:], loop=client.loop):
            for cell, result in future.result():
                record(cell, result)
    finally:
        wanted.clear()
        client.cancel(futures)


def _on_worker(
    validation: CrossValidation, cells: list[Any], deadline: float, wanted: Any
) -> list[tuple[Cell, CellResult]]:
    """A task has one of its worker's threads."""
    control, results = validation.control(deadline - time.time()), []
    for result in validation.evaluate([Cell(*cell) for cell in cells], control, threads=1):
        results.append(result)
        if not wanted.is_set():
            break
    return results
