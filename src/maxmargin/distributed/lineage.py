"""The steps behind a Dask collection, and which of them put its rows in another order.

The names of Dask's steps are its own affair. So they are learned from the installed version, by
building small collections, and if that fails the collection is refused.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple

import dask.array as da
from dask.utils import key_split

#: Steps that give the same rows however Dask optimizes them. A missing name costs only time.
_HARMLESS = re.compile(
    "read_parquet|getitem|drop_by_shallow_copy|dropna|fillna|astype|assign|isin"
    "|lt|le|eq|ne|ge|gt|inv|and_|or_|add|sub|mul|truediv"
)


def row_partitions(collection: Any, *, optimize: bool = True) -> list[Any]:
    """Return a collection's partitions as delayed values, each of them a run of whole rows."""
    if not hasattr(collection, "to_delayed"):
        raise TypeError(
            "This Dask array cannot be split into partitions. Turn off Dask's experimental setting "
            "array.query-planning, or pass the result of compute()."
        )
    if not isinstance(collection, da.Array):
        return list(collection.to_delayed(optimize_graph=optimize))
    whole_rows = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
    return list(whole_rows.to_delayed(optimize_graph=optimize).ravel())


def joint_partitions(collections: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return each collection's partitions, to compute in one call with ``optimize_graph=False``.

    A step that they share then runs once. Dask's optimizer would repeat it: it moves a choice of
    columns ahead of a shuffle, which makes two, and copies a function into each task that needs it.
    """
    steps, partitions = {n: _steps(each.__dask_graph__()) for n, each in collections.items()}, {}
    for name, each in collections.items():
        is_alone = all(steps[name].isdisjoint(steps[other]) for other in steps if other != name)
        is_harmless = all(_HARMLESS.fullmatch(key_split(step)) for step in steps[name])
        optimize = not isinstance(each, da.Array) and (is_alone or is_harmless)
        partitions[name] = row_partitions(each, optimize=optimize)
    return partitions


class Lineage(NamedTuple):
    """The steps behind a collection. Data in memory has none."""

    #: The steps that are still to run.
    pending: frozenset[str] = frozenset()
    #: The steps that made the persisted data from which the collection starts.
    past: frozenset[str] = frozenset()

    @classmethod
    def of(cls, collection: Any, client: Any) -> Lineage:
        """Trace a collection, whose persisted data must be ready."""
        held = client and [each.key for each in sys.modules["distributed"].futures_of(collection)]
        past = client.run_on_scheduler(_history, held) if held else frozenset()
        return cls(_steps(collection.__dask_graph__()) - past, past)

    def is_related_to(self, other: Lineage) -> bool:
        return bool((self.pending | self.past) & (other.pending | other.past))

    def without(self, other: Lineage) -> Lineage:
        """Return the steps that `other` lacks. One that has run is not one that is still to run."""
        return Lineage(self.pending - other.pending, self.past - other.past)

    def includes(self, *operations: str) -> bool:
        """Tell whether any step is part of a data frame's "shuffle", "sample" or "values"."""
        if "dask.dataframe" not in sys.modules:
            return False
        names = [name for operation in operations for name in _step_names()[operation]]
        return any(_is_among(name, self.pending | self.past) for name in names)


def _is_among(name: str, steps: Iterable[str]) -> bool:
    """Tell whether any step has this name, or was fused from one that has."""
    return any(f"-{name}-" in f"-{step}-" for step in steps)


@functools.cache
def _step_names() -> dict[str, set[str]]:
    """Return the names of the steps that each operation has, and orderly operations lack."""
    import dask.dataframe as dd

    table = dd.from_dict({"a": range(4), "b": range(4)}, npartitions=4)
    lookup = table.repartition(npartitions=2)
    methods = ["tasks", "disk", "p2p"] if find_spec("distributed") else ["tasks", "disk"]
    orderly = [
        table.assign(c=table.a)[["c"]].optimize(),
        table.merge(lookup.repartition(npartitions=1)),
        table.set_index("a", sorted=True, divisions=table.divisions),
    ]
    if "p2p" in methods:
        orderly.append(da.ones((2, 2), chunks=(1, 2)).rechunk((2, 1), method="p2p"))
    usual = _steps(key for each in [table.a + 1, *orderly] for key in each.__dask_graph__())

    def names_in(*cases: Any) -> set[str]:
        # A step that is named afresh in each graph cannot show whether two inputs share it.
        steady = [_steps(each.__dask_graph__()) & _steps(each.__dask_graph__()) for each in cases]
        found = [{n for n in map(key_split, steps) if not _is_among(n, usual)} for steps in steady]
        if not all(found):
            raise RuntimeError(
                "maxmargin cannot tell whether this version of Dask keeps rows with their labels. "
                "Upgrade maxmargin, or pass the results of dask.compute()."
            )
        return set().union(*found)

    shuffles = [table.shuffle("a", shuffle_method=method) for method in methods]
    merges = [table.merge(lookup, shuffle_method=method, broadcast=False) for method in methods]
    return {
        "shuffle": names_in(*shuffles, *merges, table.merge(lookup, broadcast=True)),
        "sample": names_in(table.sample(frac=0.5)),
        "values": names_in(lookup.values),
    }


def _steps(keys: Iterable[Any]) -> frozenset[str]:
    """Return the steps of these tasks. All partitions of a step have keys that begin alike."""
    return frozenset(str(key[0] if isinstance(key, tuple) else key) for key in keys)


def _history(keys: Iterable[Any], dask_scheduler: Any) -> frozenset[str]:
    """Return the steps behind persisted data. Runs on the scheduler."""
    reached, latest = set(), {dask_scheduler.tasks[key] for key in keys}
    while latest:
        reached |= latest
        latest = {source for task in latest for source in task.dependencies} - reached
    return _steps(task.key for task in reached)
