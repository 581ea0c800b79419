"""Dask collections as input: recognizes them, gathers them, and maps functions over their rows.

Dask is imported only once a collection is met, so any module may import this one.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from maxmargin._arrays import concatenated
from maxmargin.distributed.recovery import retried


def is_collection(values: Any) -> bool:
    """Return whether `values` is any Dask collection, such as an array, a data frame or a bag."""
    return hasattr(type(values), "__dask_graph__")


def is_partitioned(values: Any) -> bool:
    """Return whether `values` is a Dask collection with rows, which can be paired with others."""
    return is_collection(values) and getattr(values, "ndim", 0) > 0


def current_client() -> Any:
    """Return the active Dask client, or None."""
    distributed = sys.modules.get("distributed")
    try:
        return distributed and distributed.get_client()
    except ValueError:
        return None


def client_for_tasks() -> Any:
    """Return the active Dask client if it has workers and this is not one of them, or else None."""
    with suppress(KeyError, ValueError):
        sys.modules["distributed"].get_worker()
        return None  # a task that waits for other tasks can starve its cluster
    client = current_client()
    return client if client and client.nthreads() else None


def in_memory(**inputs: Any) -> tuple[Any, ...]:
    """Return the inputs in order, with Dask collections computed and anything else unchanged."""
    if not any(map(is_collection, inputs.values())):
        return tuple(inputs.values())
    has_rows = any(map(is_partitioned, inputs.values()))
    found = compute_aligned(inputs) if has_rows else inputs.values()
    return tuple(each.compute() if is_collection(each) else each for each in found)


def compute_aligned(
    inputs: dict[str, Any], function_of_X: Callable[[Any], Any] | None = None
) -> tuple[Any, ...]:
    """Compute the Dask inputs in one graph, check that their rows match, and return all inputs.

    If `function_of_X` is given, it is applied to each partition of X, and its results replace X.
    """
    import dask

    from maxmargin.distributed.pairing import Pairing

    def attempt() -> tuple[Any, ...]:
        pairing = Pairing(inputs, current_client(), lambda value: value.compute())
        wanted = dict(pairing.partitions)
        if function_of_X is not None:
            wanted["X"] = _applied(function_of_X, wanted["X"], np.empty(0))
        computed, probed = dask.compute(wanted, pairing.probes, optimize_graph=False)
        pairing.check(probed)
        return tuple((inputs | {name: _joined(parts) for name, parts in computed.items()}).values())

    return retried(attempt)


def _joined(parts: Sequence[Any]) -> Any:
    """Concatenate computed partitions, skipping the empty ones."""
    parts = [part for part in parts if part.shape[0]] or parts[:1]
    if not hasattr(parts[0], "iloc"):
        return concatenated(parts)
    joined = sys.modules["pandas"].concat(parts)
    # pandas drops the type of a column whose partitions have different categories.
    coded = list(parts[0].select_dtypes("category")) if joined.ndim == 2 else []
    return joined.astype(dict.fromkeys(coded, "category")) if coded else joined


def map_lazily(function: Callable[[Any], np.ndarray], X: Any, empty: np.ndarray) -> Any:
    """Return a Dask array of the function's results on the partitions of X, a row for each row.

    `empty` is the result for no rows, which gives Dask its dtype and trailing shape.
    """
    import dask.array as da

    from maxmargin.distributed.lineage import row_partitions

    results = _applied(function, row_partitions(X), empty)
    lengths = X.chunks[0] if isinstance(X, da.Array) else [math.nan] * len(results)
    shapes = [(length, *empty.shape[1:]) for length in lengths]
    return da.concatenate(list(map(partial(da.from_delayed, meta=empty), results, shapes)))


def _applied(function: Callable[[Any], Any], parts: Sequence[Any], empty: np.ndarray) -> list[Any]:
    """Apply a function lazily to each partition. One without rows gives `empty` instead."""
    import dask

    shipped = dask.delayed(lambda X: function(X) if X.shape[0] else empty)
    return [dask.delayed(operator.call)(shipped, part) for part in parts]


def size_in_bytes(values: Any) -> int:
    """Return the size of data in memory, or of a Dask collection, which is computed to find it."""
    import dask
    from dask.sizeof import sizeof

    from maxmargin.distributed.lineage import row_partitions

    if not is_partitioned(values):
        return int(sizeof(values))
    return sum(dask.compute(*map(dask.delayed(sizeof), row_partitions(values))))
