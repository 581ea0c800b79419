"""Two one-thread workers beside two local threads, the cost of a round, and a projection."""

from __future__ import annotations

import math
import tracemalloc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from benchmarks.bench import Bench
from benchmarks.contenders import OURS
from benchmarks.isolation import Measurement
from benchmarks.job import MEGABYTE, median_seconds, seconds
from benchmarks.probes import diagnostics
from benchmarks.report import Report, duration, number, rounded, times
from benchmarks.workloads import Data

_WORKLOAD, _WORKERS = "covtype-100k", 2
#: Rows of covtype. In the last two, the free support vectors outnumber the largest block.
_SIZES = {"small": 25_000, "suite": 100_000, "large": 200_000, "largest": 400_000}
#: Sizes of a problem whose support vectors are few however many rows it has.
_EASY_ROWS, _EASY_WIDTH = (50_000, 400_000), 20

# What the projection assumes.
_ROWS, _MACHINES, _CORES = 10_000_000, (8, 16, 32, 64), 16
_ROUND_TRIP_SECONDS, _BYTES_PER_SECOND = 2e-4, 10e9 / 8


def run(bench: Bench, report: Report) -> None:
    if not bench.chosen([_WORKLOAD]):
        return
    jobs = {name: bench.job(OURS, "covtype", rows) for name, rows in _SIZES.items()}
    loaders = {name: job.data for name, job in jobs.items()}
    task = partial(_measure, loaders, jobs["suite"].params)
    measured = bench.run("covtype on a cluster", task)
    fits = {
        name: Measurement(measured.values.get(name, {}), measured.error)
        for name in ("local", *_SIZES, "few", "many")
    }
    _speed(report, fits["local"], fits["suite"])
    _rounds(report, [fits[name] for name in _SIZES])
    _memory(report, fits["few"], fits["many"])
    if measured.error is None and fits["large"]["rows"] < fits["largest"]["rows"]:
        _projection(report, fits["large"], fits["largest"])


def _speed(report: Report, local: Measurement, whole: Measurement) -> None:
    ratio = whole["fit_seconds"] / local["fit_seconds"]
    for where, fit in (("one process, two threads", local), ("two one-thread workers", whole)):
        cells = {
            "where": where,
            "fit, s": duration(fit),
            "over local": times(fit["fit_seconds"] / local["fit_seconds"]),
            "rounds": number(fit["rounds"], "{:,}"),
            "status": number(fit["status"]),
            "dual objective": number(fit["dual"], "{:,.1f}"),
        }
        report.row(_WORKLOAD, cells)
    report.target("two workers take at most 1.5× the local time", _WORKLOAD, ratio <= 1.5)
    agree = whole["dual"] <= local["primal"] and local["dual"] <= whole["primal"]
    report.target("the optimum is the local one", _WORKLOAD, agree and whole["status"] == "optimal")


def _rounds(report: Report, fits: Sequence[Measurement]) -> None:
    for fit in fits:
        cells = {
            "rows": number(fit["rows"], "{:,}"),
            "support vectors": number(fit["support_vectors"], "{:,}"),
            "fit, s": duration(fit),
            "rounds": number(fit["rounds"], "{:,}"),
            **{
                f"{part}, ms": rounded(1e3 * fit[f"{part}_seconds"] / fit["rounds"])
                for part in ("workers", "client", "messages")
            },
            "kB moved": rounded(fit["round_bytes"] / 1e3),
        }
        report.row("The cost of a round on covtype", cells)
    for fewer, more in pairwise(fits):
        steady = more["round_bytes"] <= 1.25 * fewer["round_bytes"]
        case = f"{fewer['rows']:,} to {more['rows']:,} rows"
        report.target("more rows add under 25% to a round's bytes", case, steady)


def _memory(report: Report, few: Measurement, many: Measurement) -> None:
    for fit in (few, many):
        cells = {
            "rows": number(fit["rows"], "{:,}"),
            "data, MB": rounded(8 * _EASY_WIDTH * fit["rows"] / MEGABYTE),
            "support vectors": number(fit["support_vectors"], "{:,}"),
            "kB moved in a round": rounded(fit["round_bytes"] / 1e3),
            "client's peak, MB": rounded(fit["peak_megabytes"]),
        }
        report.row("The client's memory, on two well-separated classes", cells)
    # Less than one number for each further row.
    allowed = few["peak_megabytes"] + 8 * (many["rows"] - few["rows"]) / MEGABYTE
    report.target("the client's memory ignores the rows", "blobs", many["peak_megabytes"] < allowed)
    report.notes.append(
        "The client solves its blocks on both cores, while the workers wait. Its peak counts what "
        "Python and NumPy allocate during the fit."
    )


def _projection(report: Report, half: Measurement, whole: Measurement) -> None:
    def power(name: str) -> float:
        return math.log(whole[name] / half[name], whole["rows"] / half["rows"])

    growth = _ROWS / whole["rows"]
    # Two small sizes can flatter: the work is at least n × support vectors in the long run.
    work_power, rounds_power = max(power("workers_seconds"), 2), max(power("rounds"), 1)
    rounds = whole["rounds"] * growth**rounds_power
    core_seconds = _WORKERS * whole["workers_seconds"] * growth**work_power
    client = whole["client_seconds"] / whole["rounds"]
    message = whole["messages_seconds"] / whole["rounds"] + whole["round_bytes"] / _BYTES_PER_SECOND
    for machines in _MACHINES:
        hours = {
            "workers, h": core_seconds / (machines * _CORES) / 3600,
            "client, h": rounds * client / 3600,
            "messages, h": rounds * (_ROUND_TRIP_SECONDS + message * machines / _WORKERS) / 3600,
        }
        hours["in all, h"] = sum(hours.values())
        cells = {"machines": str(machines)} | {name: rounded(h) for name, h in hours.items()}
        report.row(f"A projection, not a measurement: {_ROWS:,} rows like covtype's", cells)
    report.notes.append(
        f"The projection takes the workers' time to grow as n^{work_power:.2f} and the rounds as "
        f"n^{rounds_power:.2f}: the measured powers, or 2 and 1 if those are larger. It assumes "
        f"{_CORES} such cores in each machine, perfectly used, a round trip of "
        f"{1e3 * _ROUND_TRIP_SECONDS:g} ms, and {8e-9 * _BYTES_PER_SECOND:g} Gbit/s at the client, "
        "which sends to one worker after another."
    )


def _measure(loaders: Mapping[str, Callable[[], Data]], params: dict[str, Any]) -> dict[str, Any]:
    import dask.array as da

    from maxmargin import SVC

    X, y, _, _ = loaders["suite"]()
    found = {"local": _timed(SVC(**params, n_jobs=_WORKERS), X, y)}
    with _local_cluster() as client:

        def spread(rows: np.ndarray) -> Any:
            parts = np.array_split(rows, 2 * _WORKERS)
            futures = zip(client.scatter(parts), parts, strict=True)
            return da.concatenate([da.from_delayed(f, p.shape, p.dtype) for f, p in futures])

        SVC().fit(spread(X[:400]), y[:400])  # the workers import the library
        for name in sorted(loaders, key=lambda name: name != "suite"):
            X, y, _, _ = loaders[name]()
            found[name] = _timed(SVC(**params), spread(X), y)
        for name, rows in zip(("few", "many"), _EASY_ROWS, strict=True):
            noise = da.random.default_rng(0).random((rows, _EASY_WIDTH), chunks=(rows // 4, -1))
            labels = da.arange(rows, chunks=rows // 4) % 2
            found[name] = _traced(SVC(), noise + 2 * labels[:, None], labels)
    return found


@contextmanager
def _local_cluster() -> Iterator[Any]:
    from distributed import Client, LocalCluster

    cluster = LocalCluster(
        n_workers=_WORKERS,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
    )
    with cluster, Client(cluster) as client:
        yield client


def _timed(model: Any, X: Any, y: Any) -> dict[str, Any]:
    """The median of three fits, or one fit if it is long."""
    laps: list[float] = []

    def lap() -> float:
        laps.append(seconds(model.fit, X, y))
        return laps[-1]

    found = {
        "fit_seconds": median_seconds(lap, lap()),
        "rows": len(y),
        "support_vectors": len(model.support_),
        "rounds": diagnostics(model).profile.rounds,
        "status": model.certificate_.status,
        "primal": model.certificate_.primal_objective,
        "dual": model.certificate_.dual_objective,
    }
    if traffic := getattr(model, "_traffic", None):
        waited, computed = (sum(t[k] for t in traffic.values()) for k in ("seconds", "computing"))
        found["workers_seconds"], found["messages_seconds"] = computed, waited - computed
        found["client_seconds"] = laps[-1] - waited
        found["round_bytes"] = _round_bytes(model)
    return found


def _traced(model: Any, X: Any, y: Any) -> dict[str, Any]:
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1] / MEGABYTE
    tracemalloc.stop()
    return {
        "rows": len(y),
        "support_vectors": len(model.support_),
        "peak_megabytes": peak,
        "round_bytes": _round_bytes(model),
    }


def _round_bytes(model: Any) -> float:
    rounds = diagnostics(model).traffic["advance"]
    return rounds["bytes"] / rounds["calls"]
