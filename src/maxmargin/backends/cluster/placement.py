"""Deals the partitions of Dask collections to workers, each with its targets and weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from itertools import chain, islice, pairwise
from typing import Any

import dask.array as da
import distributed
import numpy as np

from maxmargin.backends.cluster.crew import Crew, WorkerLost
from maxmargin.backends.cluster.graphs import row_partitions
from maxmargin.backends.cluster.pairing import Pairing
from maxmargin.backends.cluster.shard import Partition

#: How long to wait for a cluster that has no worker to get one, in seconds.
_PATIENCE = 60
#: A worker may exceed its fair share of rows by this factor, if that saves moving a partition.
_UNFAIRNESS = 1.02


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
        pairing = Pairing({"X": X, **columns}, client)
        computed = _computed(client, pairing, futures)
        parts = computed["X"]
        edges = _edges(client, parts, futures)
        if edges[-1] == 0:
            raise ValueError("X has no rows. Give at least one sample.")
        for name, column in columns.items():
            if column is not None and name not in computed:
                computed[name] = _uploaded(client, column, edges, futures)
        cuts = {name: _cut(client, name, computed.get(name), edges, futures) for name in columns}
        bundles = {}
        for worker, own in _assign(client, parts, np.diff(edges)).items():
            pieces = [
                [int(edges[at]), parts[at], {name: cut[at] for name, cut in cuts.items()}]
                for at in own
            ]
            bundles[worker] = client.submit(_bundle, pieces, workers=[worker], pure=False)
            futures.append(bundles[worker])
        _wait_for(client, bundles)
        _require_one_execution(pairing)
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


def _computed(client: Any, pairing: Pairing, futures: list[Any]) -> dict[str, list[Any]]:
    """The partitions of each collection, as futures."""
    wanted = [*chain.from_iterable(pairing.partitions.values()), *pairing.probes]
    submitted = client.compute(wanted, optimize_graph=False)
    futures += submitted
    rest = iter(submitted)
    computed = {name: list(islice(rest, len(each))) for name, each in pairing.partitions.items()}
    probed = client.gather(list(rest))
    _require_one_execution(pairing)
    pairing.check(probed)
    return computed


def _require_one_execution(pairing: Pairing) -> None:
    if pairing.is_spoiled():
        raise WorkerLost("a worker left while the rows were being computed")


def _uploaded(client: Any, column: Any, edges: np.ndarray, futures: list[Any]) -> list[Any]:
    """A column that is in this process's memory, as futures."""
    column = _as_array(column)
    column = np.broadcast_to(column, edges[-1]) if column.ndim == 0 else column
    rows = max(len(column) // len(edges), 1)
    column = da.from_array(column, chunks=(rows, *column.shape[1:]), name=False)
    parts: list[Any] = client.compute(row_partitions(column))
    futures += parts
    return parts


def _edges(client: Any, parts: Sequence[Any], futures: list[Any]) -> np.ndarray:
    """The row numbers between the partitions."""
    lengths = client.map(_length, parts, pure=False)
    futures += lengths
    return np.cumsum([0, *client.gather(lengths)])


def _length(part: Any) -> int:
    return int(part.shape[0])


def _cut(client: Any, name: str, parts: Any, edges: np.ndarray, futures: list[Any]) -> list[Any]:
    """For each partition of X, the pieces of a column's partitions that go with it."""
    if parts is None:
        return [None] * (len(edges) - 1)
    own = _edges(client, parts, futures)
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
    most = _UNFAIRNESS * (lengths.sum() / sum(threads.values()))
    load = dict.fromkeys(threads, 0.0)
    assigned: dict[str, list[int]] = {}
    for at in np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]:
        after = {worker: load[worker] + lengths[at] / threads[worker] for worker in threads}
        near = [w for w in holders.get(parts[at].key, ()) if after.get(w, np.inf) <= most]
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
