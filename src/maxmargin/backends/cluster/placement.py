"""Deals the partitions of Dask collections to workers, each with its targets and weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any

import dask
import dask.array as da
import distributed
import numpy as np

from maxmargin.backends.cluster.crew import Crew, WorkerLost
from maxmargin.backends.cluster.shard import Partition

#: How long to wait for a cluster that has no worker to get one, in seconds.
_PATIENCE = 60


def active_client() -> Any:
    try:
        client = distributed.get_client()
    except ValueError:
        raise ValueError(
            "Training on a Dask collection needs a cluster. Create a dask.distributed.Client "
            "first, or pass X.compute() to train in this process."
        ) from None
    if client.asynchronous:
        raise ValueError("Training needs a blocking Client. Create it with asynchronous=False.")
    return client


def row_partitions(collection: Any) -> list[Any]:
    """One delayed value for each run of whole rows."""
    if not isinstance(collection, da.Array):
        return list(collection.to_delayed())
    whole_rows = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
    return list(whole_rows.to_delayed().ravel())


@contextmanager
def spread(client: Any, X: Any, columns: Mapping[str, Any]) -> Iterator[Crew]:
    """A crew whose shards hold X. Each column has a value for every row of X, or is None."""
    crew = Crew(client)
    try:
        _deal(client, crew, X, columns)
        yield crew
    finally:
        crew.close()


def _deal(client: Any, crew: Crew, X: Any, columns: Mapping[str, Any]) -> None:
    futures: list[Any] = []
    try:
        _workers(client)
        parts, edges = _computed(client, X, futures)
        if edges[-1] == 0:
            raise ValueError("X has no rows. Give at least one sample.")
        cuts = {name: _cut(client, name, each, edges, futures) for name, each in columns.items()}
        bundles = {}
        for worker, own in _assign(client, parts, np.diff(edges)).items():
            pieces = [
                [int(edges[at]), parts[at], {name: cut[at] for name, cut in cuts.items()}]
                for at in own
            ]
            bundles[worker] = client.submit(_bundle, pieces, workers=[worker], pure=False)
            futures.append(bundles[worker])
        _wait_for(client, bundles)
        crew.enlist({worker: bundle.key for worker, bundle in bundles.items()})
    except CancelledError as error:
        raise RuntimeError(
            "Part of the training data is gone from the cluster, and Dask cannot compute it "
            "again. Data placed with Client.scatter dies with its worker: read it from files, or "
            "scatter it with broadcast=True."
        ) from error
    finally:
        for future in futures:  # a traceback would keep them alive
            future.release()


def _workers(client: Any) -> dict[str, int]:
    """The threads of each worker."""
    try:
        client.wait_for_workers(1, timeout=_PATIENCE)
    except TimeoutError:
        raise RuntimeError(
            f"The cluster has had no worker for {_PATIENCE} s. Start one with `dask worker`."
        ) from None
    if not (threads := client.nthreads()):
        raise WorkerLost("the last worker has left")
    return dict(threads)


def _computed(client: Any, collection: Any, futures: list[Any]) -> tuple[list[Any], np.ndarray]:
    """The partitions as futures, and the row numbers between them."""
    parts = client.compute(row_partitions(collection))
    lengths = client.map(_length, parts, pure=False)
    futures += parts + lengths
    return parts, np.cumsum([0, *client.gather(lengths)])


def _length(part: Any) -> int:
    return int(part.shape[0])


def _cut(client: Any, name: str, column: Any, edges: np.ndarray, futures: list[Any]) -> list[Any]:
    """For each partition of X, the pieces of the column that go with it."""
    if column is None:
        return [None] * (len(edges) - 1)
    if not dask.is_dask_collection(column):
        column = _as_array(column)
        column = np.broadcast_to(column, edges[-1]) if column.ndim == 0 else column
        rows = max(len(column) // len(edges), 1)
        column = da.from_array(column, chunks=(rows, *column.shape[1:]), name=False)
    parts, own = _computed(client, column, futures)
    if own[-1] != edges[-1]:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: X has {edges[-1]} rows "
            f"and {name} has {own[-1]}. Give one value for each row."
        )
    return [
        [
            [parts[at], int(max(start - own[at], 0)), int(stop - own[at])]
            for at in np.flatnonzero(np.maximum(own[:-1], start) < np.minimum(own[1:], stop))
        ]
        for start, stop in pairwise(edges)
    ]


def _assign(client: Any, parts: Sequence[Any], lengths: np.ndarray) -> dict[str, list[int]]:
    """Evens out the rows for each thread, and leaves a partition in place where that is fair."""
    threads, holders = _workers(client), client.who_has(parts)
    fair = lengths.sum() / sum(threads.values())
    load = dict.fromkeys(threads, 0.0)
    assigned: dict[str, list[int]] = {}
    for at in np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]:
        after = {worker: load[worker] + lengths[at] / threads[worker] for worker in threads}
        near = [w for w in holders.get(parts[at].key, ()) if after.get(w, np.inf) <= 1.02 * fair]
        worker = min(near or after, key=after.__getitem__)
        load[worker] = after[worker]
        assigned.setdefault(worker, []).append(int(at))
    return {worker: sorted(own) for worker, own in sorted(assigned.items(), key=lambda x: x[1])}


def _wait_for(client: Any, bundles: Mapping[str, Any]) -> None:
    # A task that is tied to a dead worker would wait for ever.
    for bundle in bundles.values():
        while not bundle.done():
            with suppress(TimeoutError):
                distributed.wait(bundle, timeout=0.5)
            if not bundles.keys() <= client.nthreads().keys():
                raise WorkerLost("a worker left while it was being given its rows")
        if bundle.status in ("error", "cancelled"):
            bundle.result()


def _bundle(pieces: Sequence[Any]) -> list[Partition]:
    def joined(cut: Any) -> np.ndarray | None:
        return cut and np.concatenate([_as_array(part)[start:stop] for part, start, stop in cut])

    return [
        Partition(first_row, X, {name: joined(cut) for name, cut in cuts.items()})
        for first_row, X, cuts in pieces
    ]


def _as_array(values: Any) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype == object and hasattr(values, "isna"):  # pandas's NA cannot be compared
        return np.where(values.isna(), np.array(None), array)
    return array
