"""Validated rows that stay on a cluster. The client knows their counts, and fetches a few."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import concatenated
from maxmargin._types import Data, Floats, Indices
from maxmargin.distributed.task_runner import TaskRunner
from maxmargin.formulations.base import Formulation, RowSource, Task
from maxmargin.formulations.data import DataSummary
from maxmargin.kernels import Kernel
from maxmargin.model.fitted import Schema


class Rows(NamedTuple):
    """Some rows of the data set, all of which have a positive weight."""

    #: The rows' numbers in the whole data set.
    numbers: Indices
    X: Data
    y: Any
    weight: Floats

    def take(self, at: Indices) -> Rows:
        return Rows(self.numbers[at], self.X[at], self.y[at], self.weight[at])

    def task(self, formulation: Formulation, summary: DataSummary) -> Task:
        return Task(formulation, summary, self.y, self.weight)

    @classmethod
    def joined(cls, parts: Sequence[Rows]) -> Rows:
        return cls(*map(concatenated, zip(*parts, strict=True)))


@dataclass(frozen=True)
class WeightedPartition:
    """A validated and weighted partition, indexed by its rows' numbers in the whole data set."""

    first_row: int
    #: The shape of the whole data set.
    shape: tuple[int, int]
    X: Data
    task: Task

    def __getitem__(self, numbers: Indices) -> Data:
        return self.X[numbers - self.first_row]

    def __sizeof__(self) -> int:
        X = self.X.data.nbytes * 2 if sp.issparse(self.X) else self.X.nbytes
        return int(X + self.task.y.nbytes + 2 * self.task.weight.nbytes)

    def apply(self, work: Callable[[Data, Floats], list[Any]]) -> list[Any]:
        """Call `work` with X and the sample weights, without the class weights."""
        task, factors = self.task, self.task.summary.class_weights
        return work(self.X, task.weight / factors[task.y] if len(factors) else task.weight)

    def draw(self, quotas: Indices, seed: int = 0) -> Indices:
        """Draw `quotas[g]` random rows of each group g, and return their numbers in order."""
        random = np.random.default_rng([seed, self.first_row])
        return self.first_row + self.task.draw(dict(enumerate(quotas.tolist())), random)

    def take(self, numbers: Indices) -> Rows:
        own = numbers - self.first_row
        return Rows(numbers, self.X[own], self.task.y[own], self.task.weight[own])

    def of_groups(self, groups: Sequence[int]) -> Rows:
        own = np.sort(np.concatenate([self.task.groups[group] for group in groups]))
        return self.take(self.first_row + own)


@dataclass(eq=False)
class SpreadRows(RowSource):
    """A `RowSource` whose rows are partitions on a cluster.

    It also takes the place of X where only its shape and a few of its rows are needed.
    """

    runner: TaskRunner
    formulation: Formulation
    summary: DataSummary
    #: The futures of the `WeightedPartition`s, their first rows, and their rows in each group.
    parts: list[Any]
    firsts: Indices
    counts: Indices
    shape: tuple[int, int]
    schema: Schema
    #: About how many numbers a row has.
    cells: float
    fingerprint: str
    #: A checksum of X alone, which is the same for any order of its rows.
    checksum: int
    #: The kernel, with every width resolved to a number.
    kernel: Kernel
    gamma: float
    ndim = 2

    def __post_init__(self) -> None:
        self.lengths = self.counts.sum(axis=0)
        self.group_bytes = 8 * (self.cells + 3) * self.lengths
        # The same rows are often wanted twice: for their features, and for their task.
        self._fetch = functools.lru_cache(2)(self._fetch_afresh)

    def __getitem__(self, numbers: Indices) -> Data:
        return self.take(numbers).X

    def of_groups(self, groups: Indices) -> dict[Any, int]:
        """Return futures of the `Rows` of these groups, one from each partition, with its size."""
        counts = self.counts[:, groups].sum(axis=1)
        parts = list(compress(self.parts, counts))
        taken = self.runner.map(WeightedPartition.of_groups, parts, groups=groups.tolist())
        return dict(zip(taken, counts[counts > 0], strict=True))

    def quotas(self, count: float, least: int, output: int | None) -> tuple[list[Any], Indices]:
        """Return the partitions that give rows to `sample`, and how many of each group."""
        quotas = np.zeros_like(self.counts)
        for group, wanted in self.sample_counts(count, least, output).items():
            reached = self.counts[:, group].cumsum() / self.lengths[group]
            quotas[:, group] = np.diff(np.floor(wanted * reached + 0.5), prepend=0)
        return list(compress(self.parts, quotas.sum(axis=1))), quotas[quotas.any(axis=1)]

    def sample(
        self, count: float, *, least: int = 1, output: int | None = None, seed: int = 0
    ) -> Indices:
        parts, quotas = self.quotas(count, least, output)
        drawn = self.runner.map(WeightedPartition.draw, parts, list(quotas), seed=seed)
        return np.concatenate(self.runner.gather(drawn))

    def on(self, rows: Indices) -> Task:
        taken = self.take(rows)
        return self.task_of(taken.y, taken.weight)

    def take(self, numbers: Indices) -> Rows:
        """Fetch these rows to the client. There must be at least one, in any order."""
        distinct, places = np.unique(np.asarray(numbers, np.int64), return_inverse=True)
        return self._fetch(distinct.tobytes()).take(places)

    def _fetch_afresh(self, packed: bytes) -> Rows:
        """Fetch rows by their sorted numbers, which come as bytes so that they can be hashed."""
        numbers = np.frombuffer(packed, np.int64)
        own = np.split(numbers, numbers.searchsorted(self.firsts[1:]))
        wanted = [pair for pair in zip(self.parts, own, strict=True) if len(pair[1])]
        taken = self.runner.map(WeightedPartition.take, *zip(*wanted, strict=True))
        return Rows.joined(self.runner.gather(taken))
