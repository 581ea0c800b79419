"""Checks and measures training data that is spread over a cluster.

The functions that take a shard run on the workers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import joblib
import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import concatenated, sample_of
from maxmargin._types import Data, Floats
from maxmargin.backends.cluster.crew import Crew
from maxmargin.backends.cluster.shard import Partition, Shard
from maxmargin.backends.cluster.shared_kernel import SharedKernel
from maxmargin.machines.base import Machine
from maxmargin.machines.data import Census, Dataset, Tally, check_bounds, numbered
from maxmargin.model.fitted import Schema
from maxmargin.training.checkpoint import fingerprint
from maxmargin.training.kernel_choice import (
    resolve_gamma,
    resolve_kernel,
    scaled_gamma,
    weighted_variance,
)
from maxmargin.training.settings import Settings

#: Runs on a worker. It checks one partition, whose weights may all be zero and labels all one.
Check = Callable[[Partition], Dataset]

#: Rows, in all, from which the features' layout is chosen.
_SAMPLE = 1024
#: Of that sample, the rows that stay beside the extreme ones, to tell the typical rounding.
_TYPICAL_ROWS = 64


class _Contents(NamedTuple):
    """What one partition holds."""

    first_row: int
    rows: int
    schema: Schema
    sparse: bool
    fingerprint: str
    checksum: int
    tally: Tally


class _Moments(NamedTuple):
    """Of a shard's rows of positive weight. The mean and variance are of all entries of X."""

    sample_weight: float
    mean: float
    variance: float
    sample: Data


@dataclass(frozen=True)
class Overview:
    """What a fit knows of its data. A rebuilt cluster is given the same, if its rows are."""

    shape: tuple[int, ...]
    schema: Schema
    fingerprint: str
    #: Of X alone, and the same for any order of its rows.
    checksum: int
    census: Census
    kernel: SharedKernel
    gamma: float


def take_in(
    crew: Crew, check: Check, machine: Machine, settings: Settings, earlier: Overview | None
) -> Overview:
    """Readies the shards for training. Gives `earlier` itself if the rows are as they were."""
    replies = crew.ask(_checked, check)
    parts = sorted((part for reply in replies for part in reply), key=lambda p: p.first_row)
    identity = str(joblib.hash([part.fingerprint for part in parts], "sha1"))
    checksum = sum(part.checksum for part in parts) % 2**64
    if earlier is not None and earlier.checksum != checksum:
        raise RuntimeError(
            "A worker was lost, and computing the training data again gave other values. Make "
            "the collection reproducible: seed what is random, and leave its files unchanged."
        )
    schema, tally = _common_schema(parts), _sum([part.tally for part in parts])
    census, count = machine.census(tally), sum(part.rows for part in parts)
    sparse = any(part.sparse for part in parts)
    replies = crew.ask(_weigh, tally.labels, census, machine.price, sparse, _SAMPLE / count)
    crew.members = [member for member, reply in zip(crew.members, replies, strict=True) if reply]
    # A shuffle that has run again may leave the rows in another order.
    if earlier is None or earlier.fingerprint != identity:
        kernel, gamma = _shared_kernel(crew, machine, settings, list(filter(None, replies)))
        shape = count, schema.width or 0
        earlier = Overview(shape, schema, identity, checksum, census, kernel, gamma)
    crew.ask(Shard.bind, earlier.kernel)
    return earlier


def _common_schema(parts: Sequence[_Contents]) -> Schema:
    width, names = schema = parts[0].schema
    for part in parts:
        if part.schema.width != width or not np.array_equal(part.schema.names, names):  # type: ignore[arg-type]
            raise ValueError(
                f"The partition of X from row {part.first_row} has other columns than the first. "
                "Give every partition the same columns, in the same order."
            )
    return schema


def _sum(tallies: Sequence[Tally]) -> Tally:
    totals = np.concatenate([each.totals for each in tallies])
    if not totals.any():
        raise ValueError("Every sample weight is zero. Give some rows a positive weight.")
    if seen := [each.labels for each in tallies if each.labels is not None]:
        labels, found = numbered(np.concatenate(seen))
        return Tally(labels, np.bincount(found, totals).astype(float))
    targets = [each.targets for each in tallies if each.targets is not None]
    return Tally(None, totals.sum(keepdims=True), np.concatenate(targets) if targets else None)


def _shared_kernel(
    crew: Crew, machine: Machine, settings: Settings, shards: Sequence[_Moments]
) -> tuple[SharedKernel, float]:
    sample = concatenated([shard.sample for shard in shards])
    gamma = resolve_gamma(settings, sample, np.ones(sample.shape[0]), 1)
    if gamma and settings.gamma == "scale":  # the kernel has a gamma, which needs all rows
        weights, means, variances = np.array([shard[:3] for shard in shards]).T.copy()
        between = weighted_variance(means[:, None], weights, 1)
        gamma = float(
            scaled_gamma(np.average(variances, weights=weights) + between, sample.shape[1])
        )
    kernel = resolve_kernel(settings, gamma)
    shared = SharedKernel.suited_to(kernel, sample, balanced=machine.ignores_origin)
    extremes, exact = zip(*crew.ask(Shard.extreme_rows, shared), strict=True)
    rows = concatenated([sample_of(sample, _TYPICAL_ROWS), *extremes])
    return shared.covering(rows, exact=all(exact)), gamma


def _checked(shard: Shard, check: Check) -> list[_Contents]:
    checked, contents = [], []
    for part in shard.partitions:
        data = check(part)
        X, tally = data.X, data.tally()
        y = np.zeros(X.shape[0]) if data.y is None else data.y
        y = y if data.labels is None else data.labels[y]
        if tally.targets is not None and len(tally.targets):
            # The extremes tell an overflow, and lie either side of the median.
            tally = tally._replace(
                targets=np.quantile(tally.targets, [0, 0.5, 1], 0, method="lower")
            )
        identity = fingerprint(X, y.tolist() if y.dtype == object else y, data.weight)
        checksum = int((X.data if sp.issparse(X) else X).view(np.uint64).sum())
        contents.append(
            _Contents(
                part.first_row, len(y), data.schema, sp.issparse(X), identity, checksum, tally
            )
        )
        checked.append(Partition(part.first_row, X, {"y": y, "sample_weight": data.weight}))
    shard.partitions = checked
    return contents


def _weigh(
    shard: Shard, labels: np.ndarray | None, census: Census, C: float, sparse: bool, sampled: float
) -> _Moments | None:
    """Joins the partitions, less the rows without weight. None if no row is left."""
    parts, shard.partitions = shard.partitions, ()
    y, given = (np.concatenate([p.columns[name] for p in parts]) for name in ("y", "sample_weight"))
    numbers = np.concatenate([part.first_row + np.arange(part.X.shape[0]) for part in parts])
    X = concatenated([sp.csr_array(part.X) if sparse else part.X for part in parts])
    weight: Floats
    y, weight = census.weigh(y if labels is None else np.searchsorted(labels, y), given)
    if not weight.any():
        return None
    check_bounds(C, weight)
    if not weight.all():
        rows = np.flatnonzero(weight)
        X, y, given, weight, numbers = X[rows], y[rows], given[rows], weight[rows], numbers[rows]
    shard.X, shard.y, shard.weight, shard.numbers = X, y, weight, numbers
    mean = np.average(X.sum(axis=1), weights=given) / X.shape[1]
    variance = weighted_variance(X, given, shard.threads)
    return _Moments(given.sum(), mean, variance, sample_of(X, int(sampled * len(y)) + 1))
