"""Computes, validates, summarizes and weights training data, with a task for each partition."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import joblib
import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import Streamed, cells_per_row, in_parts, stored_values
from maxmargin._types import Data, Floats
from maxmargin.distributed.pairing import Pairing
from maxmargin.distributed.recovery import WorkerLost
from maxmargin.distributed.rows import SpreadRows, WeightedPartition
from maxmargin.distributed.task_runner import TaskRunner
from maxmargin.formulations.base import Formulation, Task
from maxmargin.formulations.data import Dataset, LabelCounts, check_bounds, numbered
from maxmargin.kernels.widths import WeightedRows
from maxmargin.model.fitted import Schema
from maxmargin.runtime.checkpoint import fingerprint
from maxmargin.runtime.kernel_choice import fitted_kernel_on
from maxmargin.runtime.settings import Settings


class Partition(NamedTuple):
    """A run of rows as the user gave it, with the targets and weights that go with it."""

    first_row: int
    X: Any
    columns: dict[str, Any]


#: Validates one partition on a worker. It must accept one whose weights are all zero, or whose
#: labels are all the same.
Check = Callable[[Partition], Dataset]
#: "X" and other columns. Each has a value for every row of X, or is a scalar or None.
Inputs = Mapping[str, Any]


@dataclass(frozen=True)
class _Checked:
    """A validated partition, with its summary."""

    #: A `Dataset` whose y holds the labels, since class numbers need all partitions. It stays on
    #: the worker, and the client's copy has None.
    data: Any
    first_row: int
    rows: int
    schema: Schema
    sparse: bool
    cells: float
    fingerprint: str
    checksum: int
    label_counts: LabelCounts

    def __sizeof__(self) -> int:
        return 0 if self.data is None else int(8 * self.rows * (self.cells + 2))


def load_rows(
    runner: TaskRunner, inputs: Inputs, check: Check, formulation: Formulation, settings: Settings
) -> SpreadRows:
    """Compute, validate and weight each partition, and fix the kernel's widths from the data."""
    checked = map_partitions(runner, partial(_checked, check), inputs)
    found: list[_Checked] = runner.gather(runner.map(replace, checked, data=None))
    width, names = schema = found[0].schema
    for each in found:
        if each.schema.width != width or not np.array_equal(each.schema.names, names):  # type: ignore[arg-type]
            raise ValueError(
                f"The partition of X from row {each.first_row} has other columns than the first. "
                "Give every partition the same columns, in the same order."
            )
    label_counts = _total_label_counts([each.label_counts for each in found])
    summary = formulation.summary(label_counts)
    shape = sum(each.rows for each in found), width or 0
    sparse, identities = any(each.sparse for each in found), [each.fingerprint for each in found]
    labels = label_counts.labels

    def weigh(part: _Checked, identity: str) -> WeightedPartition:
        """Number a partition's labels and apply the class weights, from the summary of all data."""
        if part.fingerprint != identity:
            raise WorkerLost("Dask computed a lost partition again, and it came out otherwise")
        X, y = part.data.X, part.data.y if labels is None else labels.searchsorted(part.data.y)
        task = Task(formulation, summary, *summary.weigh(y, part.data.weight))
        if task.weight.any():
            check_bounds(formulation.effective_C, task.weight)
        X = sp.csr_array(X[:]) if sparse and not part.sparse else X
        return WeightedPartition(part.first_row, shape, X, task)

    parts = runner.map(weigh, checked, identities)
    counts = runner.map(attrgetter("task.lengths"), parts)

    def gather(work: Callable[[Data, Floats], list[Any]]) -> list[Any]:
        return list(chain(*runner.gather(runner.map(WeightedPartition.apply, parts, work=work))))

    del checked
    kernel, gamma = fitted_kernel_on(settings, WeightedRows(gather), shape[1])
    return SpreadRows(
        runner,
        formulation,
        summary,
        parts,
        firsts=np.array([each.first_row for each in found]),
        counts=np.array(runner.gather(counts)),
        shape=shape,
        schema=schema,
        cells=sum(each.cells * each.rows for each in found) / shape[0],
        fingerprint=str(joblib.hash(identities, "sha1")),
        checksum=sum(each.checksum for each in found) % 2**64,
        kernel=kernel,
        gamma=gamma,
    )


def _total_label_counts(all_label_counts: Sequence[LabelCounts]) -> LabelCounts:
    """Combine the partitions' label counts, or raise if every weight is zero."""
    totals = np.concatenate([each.totals for each in all_label_counts])
    if not totals.any():
        raise ValueError("Every sample weight is zero. Give some rows a positive weight.")
    if seen := [each.labels for each in all_label_counts if each.labels is not None]:
        labels, found = numbered(np.concatenate(seen))
        return LabelCounts(labels, np.bincount(found, totals).astype(float))
    targets = [each.targets for each in all_label_counts if each.targets is not None]
    joined = np.concatenate(targets) if targets else None
    return LabelCounts(None, totals.sum(keepdims=True), joined)


# On the workers


def _checked(check: Check, part: Partition) -> _Checked:
    """Validate a partition, and compute its label counts and fingerprints."""
    data = check(part)
    X, label_counts = data.X, data.label_counts()
    y = np.zeros(X.shape[0]) if data.y is None else data.y
    y = y if data.labels is None else data.labels[y]
    if label_counts.targets is not None and len(label_counts.targets):
        # Three values suffice: the extremes show an overflow, and bracket the overall median.
        targets = np.quantile(label_counts.targets, [0, 0.5, 1], 0, method="lower")
        label_counts = label_counts._replace(targets=targets)
    if isinstance(X, Streamed):
        hashed: Any = [fingerprint(rows) for _, rows in in_parts(X)]
        checksum = sum(_checksum(rows) for _, rows in in_parts(X))
    else:
        hashed, checksum = X, _checksum(stored_values(X))
    identity = fingerprint(hashed, y.tolist() if y.dtype == object else y, data.weight)
    form = data.schema, sp.issparse(X), cells_per_row(X)
    data = replace(data, y=y)
    return _Checked(data, part.first_row, len(y), *form, identity, checksum, label_counts)


def _checksum(values: np.ndarray) -> int:
    """Sum the values' bits modulo 2⁶⁴, which gives the same in any order."""
    return int(values.view(np.uint64).sum())


# Each partition of X, with its targets and weights


def map_partitions(runner: TaskRunner, function: Callable[..., Any], inputs: Inputs) -> list[Any]:
    """Apply a function to each `Partition` that has rows, and return the finished futures."""
    pairing = Pairing(inputs, runner.client, lambda one: runner.gather(runner.compute([one]))[0])
    columns = {name: each for name, each in inputs.items() if name != "X"}
    rest = iter(runner.compute([*chain(*pairing.partitions.values()), *pairing.probes]))
    parts = {name: list(islice(rest, len(each))) for name, each in pairing.partitions.items()}
    lengths = pairing.check(runner.gather(list(rest)))
    if not (n_rows := sum(lengths["X"])):
        raise ValueError("X has no rows. Give at least one sample.")
    for name in lengths:
        if sum(lengths[name]) != n_rows:
            raise ValueError(
                f"Found input variables with inconsistent numbers of samples: X has {n_rows} rows "
                f"and {name} has {sum(lengths[name])}. Give one value for each row."
            )
    edges = {name: np.cumsum([0, *lengths[name]]) for name in parts}
    arrays = {
        name: _as_array(column) if name in lengths else np.broadcast_to(np.asarray(column), n_rows)
        for name, column in columns.items()
        if column is not None and name not in parts
    }

    def slices(name: str, start: int, stop: int) -> list[Any]:
        """Return a column's rows from `start` to `stop`, as slices of its partitions."""
        if name not in parts:
            return [[arrays[name][start:stop], 0, None]] if name in arrays else []
        own = edges[name].tolist()
        meeting = np.flatnonzero(np.maximum(own[:-1], start) < np.minimum(own[1:], stop))
        return [[parts[name][at], max(start - own[at], 0), stop - own[at]] for at in meeting]

    results = []
    for part, (start, stop) in zip(parts["X"], pairwise(edges["X"].tolist()), strict=True):
        if start < stop:
            own = {name: slices(name, start, stop) for name in columns}
            results.append(runner.submit(_on_partition, function, start, part, own))
    runner.wait(results)
    pairing.require_one_execution()
    return results


def _on_partition(work: Callable[[Partition], Any], first: int, X: Any, slices: Any) -> Any:
    """Join each column's slices, and call `work` on the `Partition`. Runs on a worker."""
    columns = {
        name: np.concatenate([_as_array(part)[start:stop] for part, start, stop in own])
        for name, own in slices.items()
        if own
    }
    return work(Partition(first, X, dict.fromkeys(slices) | columns))


def _as_array(values: Any) -> np.ndarray:
    """Convert a column to an array, with None for the missing values of an object column."""
    array = np.asarray(values)
    if array.dtype == object and hasattr(values, "isna"):  # pandas's NA cannot be compared
        return np.where(values.isna(), np.array(None), array)
    return array
