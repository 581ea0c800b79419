"""One invocation's options, and the measurements that its sections share."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import joblib

from benchmarks.contenders import CONTENDERS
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
    #: The device of the section gpu.
    device: str = "cuda"
    #: The most seconds that a peer's fit is given.
    patience: int = 60
    verify_all: bool = False
    #: Every measurement that was asked for, in order, with its label.
    log: list[tuple[str, Measurement]] = field(default_factory=list)
    _done: dict[str, tuple[set[Probe], Measurement]] = field(default_factory=dict)

    def chosen(self, workloads: Iterable[str]) -> list[str]:
        return [name for name in workloads if self.workloads is None or name in self.workloads]

    def job(self, contender: str, workload: str, rows: int | None = None, **params: Any) -> Job:
        """A workload's own model, with `params` changed, on at most `rows` training rows."""
        spec = WORKLOADS[workload]
        limit = min(filter(None, (rows, self.rows, spec.rows)), default=None)
        data = partial(load, workload, self.data, limit)
        return Job(contender, data, spec.estimator, spec.params | params)

    def measure(self, label: str, job: Job, *probes: Probe) -> Measurement:
        """Measure a job, unless this invocation already has, or its contender is left out."""
        if self.contenders is not None and job.contender not in self.contenders:
            return Measurement()
        label, key = f"{label}, {job.contender}", joblib.hash(job)
        if key in self._done and self._done[key][0] >= set(probes):
            self.log.append((label, self._done[key][1]))
            return self._done[key][1]
        found = self.run(label, partial(job.measure, probes), CONTENDERS[job.contender].environment)
        if found.is_stopped:
            found = replace(found, values={"fit_seconds": job.limit})
            self.log[-1] = label, found
        self._done[key] = set(probes), found
        return found

    def run(
        self, label: str, task: Task, environment: Mapping[str, str] | None = None
    ) -> Measurement:
        """Run any picklable task in its own process, with progress on standard error."""
        print(f"{label} ... ", end="", file=sys.stderr, flush=True)
        start = time.monotonic()
        measurement = run_isolated(task, environment or {}, self.timeout)
        outcome = f"failed: {measurement.error}" if measurement.error else "done"
        if measurement.is_stopped:
            outcome = "stopped"
        elif not math.isnan(measurement["fit_seconds"]):
            outcome = f"fit in {measurement['fit_seconds']:.3g} s"
        print(f"{outcome} ({time.monotonic() - start:.0f} s in all)", file=sys.stderr)
        self.log.append((label, measurement))
        return measurement


class Race(NamedTuple):
    """Our time beside a rival's."""

    ours: Measurement
    rival: Measurement
    quantity: str = "fit_seconds"

    @property
    def lead(self) -> float:
        """Our speed-up, which is a lower bound if the rival was stopped."""
        return speed_up(self.ours, self.rival, self.quantity)

    @property
    def has_rival(self) -> bool:
        """False for what comes after a fit that was stopped. A failure is not excused."""
        return self.quantity == "fit_seconds" or not self.rival.is_stopped


def fastest(peers: list[Measurement], quantity: str) -> Measurement:
    """Return the peer with the least of a quantity, or the first if none has it."""
    known = [peer for peer in peers if not math.isnan(peer[quantity])]
    return min(known, key=lambda peer: peer[quantity], default=peers[0])


def mean_lead(*races: Race) -> float:
    return geometric_mean([race.lead for race in races])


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
