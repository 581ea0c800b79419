"""Computes X with its targets and weights, and checks that their rows may be paired by position.

Inputs that went through the same reorderings are in step. Otherwise their indexes must prove it.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations, islice
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.base import tokenize

from maxmargin.distributed.lineage import Lineage, joint_partitions
from maxmargin.distributed.recovery import WorkerLost

#: The advice that follows each error.
_CURE = (
    "Select both from one data frame and pass them as they are, or call persist() on that frame "
    "before you select, convert or compute them."
)


class Pairing:
    """Checks that the rows of several inputs line up. Each is a Dask collection or in memory.

    Compute `partitions` and `probes` in one call, with ``optimize_graph=False``, and pass the
    probes' results to `check`.
    """

    def __init__(self, inputs: Mapping[str, Any], client: Any, compute: Callable[..., Any]) -> None:
        """`compute` returns the result of a delayed value."""
        self._inputs = {name: each for name, each in inputs.items() if _has_rows(each)}
        self._client, self._workers = client, set(client.nthreads() if client else ())
        collections = {n: each for n, each in self._inputs.items() if dask.is_dask_collection(each)}
        self.partitions = joint_partitions(collections)
        probe = dask.delayed(_Labels.of)
        self.probes = [probe(part) for parts in self.partitions.values() for part in parts]

        # An array made from a data frame has its own copy of the frame's steps.
        lineages = {name: Lineage.of(each, None) for name, each in collections.items()}
        for first, second in combinations(lineages, 2):
            if not Lineage(lineages[first].pending ^ lineages[second].pending).includes("values"):
                continue
            part = self.partitions[second][0]
            if len({compute(dask.delayed(tokenize)(part)) for _ in range(2)}) > 1:
                raise ValueError(
                    f"{first} and {second} come from separate shuffles or random steps, as one is "
                    f"an array, and {second} comes out differently each time. {_CURE}"
                )

    def require_one_execution(self) -> None:
        """Raise `WorkerLost` if Dask may have run a shared step again, for only some inputs."""
        is_shared = len(self.partitions) > 1 and self._workers
        if is_shared and self._workers - self._client.nthreads().keys():
            raise WorkerLost("a worker left while the rows were being computed")

    def check(self, probed: Sequence[_Labels]) -> dict[str, list[int]]:
        """Return the partitions' lengths. Raise ValueError if rows would get other rows' values."""
        self.require_one_execution()
        found, inputs = iter(probed), []
        for name, values in self._inputs.items():
            parts = list(islice(found, len(self.partitions.get(name, ()))))
            lineage = Lineage.of(values, self._client) if parts else Lineage()
            parts = parts or [_Labels.of(values)]
            labels = functools.reduce(_Labels.followed_by, parts)
            inputs.append(_Input(name, lineage, [part.rows for part in parts], labels))
        for first, second in combinations(inputs, 2):
            if {first.name, second.name} & self.partitions.keys():
                _check_reorderings(first, second)
                _check_indexes(first, second)
        return {each.name: each.lengths for each in inputs}


def _has_rows(values: Any) -> bool:
    """Tell whether an input has a value for each row, and is not a scalar or None."""
    return bool(values.ndim) if hasattr(values, "ndim") else isinstance(values, list | tuple)


class _Labels(NamedTuple):
    """A summary of the index of some partitions. An array has none, and is only counted."""

    rows: int
    #: The index's names and types. Only indexes of one kind can be compared.
    kind: str | None = None
    #: The sum of the labels' hashes weighted by position, and their plain sum.
    order: int = 0
    content: int = 0
    #: Whether each partition's labels have no ties, count up by one, and count up from zero.
    distinct: bool = False
    consecutive: bool = False
    from_zero: bool = False

    @classmethod
    def of(cls, part: Any) -> _Labels:
        rows = int(part.shape[0]) if hasattr(part, "shape") else len(part)
        if not (hasattr(part, "iloc") and rows):
            return cls(rows)
        index, labels = part.index, np.asarray(part.index)
        hashes = sys.modules["pandas"].util.hash_pandas_object(index).to_numpy()
        types = [index.get_level_values(level).dtype for level in range(index.nlevels)]
        kind = repr([*index.names, *("text" if each.kind in "OU" else str(each) for each in types)])
        counts = labels.dtype.kind in "iu" and bool((np.diff(labels) == 1).all())
        sums = int(hashes @ np.arange(rows, dtype=np.uint64)), int(hashes.sum())
        return cls(rows, kind, *sums, index.is_unique, counts, counts and labels[0] == 0)

    def followed_by(self, other: _Labels) -> _Labels:
        """Join two summaries. The sums do not depend on where the partitions' borders are."""
        if not (self.rows and other.rows):
            return self if self.rows else other
        order = (self.order + other.order + self.rows * other.content) % 2**64
        kind, content = self.kind if self.kind == other.kind else None, self.content + other.content
        flags = map(operator.and_, self[4:], other[4:])
        return _Labels(self.rows + other.rows, kind, order, content % 2**64, *flags)

    def matches(self, other: _Labels) -> bool:
        return self.kind is not None and self[:3] == other[:3]


class _Input(NamedTuple):
    """What is known of the order of one input's rows, once it has been computed."""

    name: str
    lineage: Lineage
    #: The rows in each partition.
    lengths: list[int]
    labels: _Labels


def _check_reorderings(first: _Input, second: _Input) -> None:
    """Raise if one input was shuffled or sampled without the other, unless the data clears them."""
    own = first.lineage.without(second.lineage), second.lineage.without(first.lineage)
    if not any(moved := [each.includes("shuffle", "sample") for each in own]):
        return
    name, same_index = (first if moved[0] else second).name, first.labels.matches(second.labels)
    # A merge numbers the rows of each partition from zero, in whatever order they came.
    is_safe = same_index and first.labels.distinct and not first.labels.from_zero
    if all(moved):
        # A sample depends only on its seed and on the partitions.
        is_safe |= first.lengths == second.lengths and not any(o.includes("shuffle") for o in own)
        cause = f"{first.name} and {second.name} come from separate shuffles or samples"
    elif first.lineage.is_related_to(second.lineage):
        is_safe = same_index  # the shuffle served something else, such as counting the classes
        cause = f"{name} has been through a shuffle or a sample, and the other has not"
    else:
        is_safe |= not Lineage(own[0].pending | own[1].pending).includes("shuffle")
        cause = f"{name} has a shuffle still to run, which leaves its order open"
    if not is_safe:
        raise ValueError(
            f"{cause}. So the rows of {first.name} and {second.name} may be in different orders. "
            "Dask repeats a set_index, sort_values, merge, shuffle or sample for each selection "
            f"that is computed, persisted or made an array. {_CURE}"
        )


def _check_indexes(first: _Input, second: _Input) -> None:
    """Raise if the indexes show that two inputs hold other rows, or have them in another order."""
    ours, theirs = first.labels, second.labels
    if ours.kind is None or ours[:2] != theirs[:2] or ours.matches(theirs):
        return
    # An index that only counts says nothing of its rows, unless the other was made by mixing it.
    mixed = ours.content == theirs.content and first.lineage.is_related_to(second.lineage)
    if mixed or not (ours.consecutive or theirs.consecutive):
        raise ValueError(
            f"{first.name} and {second.name} have different indexes, so they hold other rows, or "
            f"the same rows in another order. {_CURE} If they do match by position, pass "
            f"{second.name} as an array."
        )
