"""One invocation's options, and the measurements that its sections share."""

from __future__ import annotations

import json
import math
import sys
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import joblib

from benchmarks import machine
from benchmarks.contenders import CONTENDERS, PEERS, close_peers
from benchmarks.isolation import Measurement, Task, run_isolated
from benchmarks.job import Job, Probe
from benchmarks.workloads import WORKLOADS, load


@dataclass
class Bench:
    data: Path
    results: Path
    workloads: list[str] | None = None
    contenders: list[str] | None = None
    rows: int | None = None
    seed: int = 1
    problems: int = 300
    features: str = ""
    timeout: float | None = None
    all_peers: bool = False
    verify_all: bool = False
    reuse_peers: bool = False
    #: Every measurement that was asked for, in order, with its label.
    log: list[tuple[str, Measurement]] = field(default_factory=list)
    _done: dict[str, tuple[set[Probe], Measurement]] = field(default_factory=dict)

    def chosen(self, workloads: Iterable[str]) -> list[str]:
        return [name for name in workloads if self.workloads is None or name in self.workloads]

    def peers(self, workload: str) -> list[str]:
        """The peers to run on a workload. One that was asked for by name is never left out."""
        if self.contenders is not None:
            return [peer for peer in PEERS if peer in self.contenders]
        return list(PEERS) if self.all_peers else close_peers(workload)

    def job(self, contender: str, workload: str, rows: int | None = None, **params: Any) -> Job:
        """A workload's own model, with `params` changed, on at most `rows` training rows."""
        spec = WORKLOADS[workload]
        limit = min(filter(None, (rows, self.rows, spec.rows)), default=None)
        data = partial(load, workload, self.data, limit)
        return Job(contender, data, spec.estimator, spec.params | params)

    def measure(self, label: str, job: Job, *probes: Probe, reusable: bool = False) -> Measurement:
        """Measure a job, unless this invocation already has, or its contender is left out.

        `reusable` says that no time will be read, so a peer's earlier result is as good as new.
        """
        if self.contenders is not None and job.contender not in self.contenders:
            return Measurement()
        label, key = f"{label}, {job.contender}", joblib.hash(job)
        if key in self._done and self._done[key][0] >= set(probes):
            self.log.append((label, self._done[key][1]))
            return self._done[key][1]

        kept = self.results / "peers" / f"{joblib.hash((job, probes, machine.peers()))}.json"
        if kept.exists() and (self.reuse_peers or reusable):
            measurement = Measurement(json.loads(kept.read_text()))
            self.log.append((label, measurement))
        else:
            environment = CONTENDERS[job.contender].environment
            measurement = self.run(label, partial(job.measure, probes), environment)
            if job.contender in PEERS and measurement.error is None:
                write_whole(kept, json.dumps(measurement.values))
        self._done[key] = set(probes), measurement
        return measurement

    def run(
        self, label: str, task: Task, environment: Mapping[str, str] | None = None
    ) -> Measurement:
        """Run any picklable task in its own process, with progress on standard error."""
        print(f"{label} ... ", end="", file=sys.stderr, flush=True)
        start = time.monotonic()
        measurement = run_isolated(task, environment or {}, self.timeout)
        outcome = f"failed: {measurement.error}" if measurement.error else "done"
        if not math.isnan(measurement["fit_seconds"]):
            outcome = f"fit in {measurement['fit_seconds']:.3g} s"
        print(f"{outcome} ({time.monotonic() - start:.0f} s in all)", file=sys.stderr)
        self.log.append((label, measurement))
        return measurement


def fastest(peers: Mapping[str, Measurement], quantity: str) -> tuple[str, Measurement]:
    """The rival: the peer with the least of a quantity, among those that finished."""
    finished = [(name, m) for name, m in peers.items() if not math.isnan(m[quantity])]
    if finished:
        return min(finished, key=lambda entry: entry[1][quantity])
    return next(iter(peers.items()), ("–", Measurement()))


def speed_up(ours: Measurement, other: Measurement, quantity: str = "fit_seconds") -> float:
    return other[quantity] / ours[quantity]


def geometric_mean(ratios: list[float]) -> float:
    """NaN if any ratio is missing, so that a failure cannot flatter the mean."""
    return math.prod(ratios) ** (1 / len(ratios)) if ratios else math.nan


def write_whole(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
