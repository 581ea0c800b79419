"""One-thread workers beside two local threads, the cost of a round, and a projection."""

from __future__ import annotations

import math
import pickle
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from scipy.optimize import nnls

from benchmarks import large_data
from benchmarks.bench import Bench
from benchmarks.contenders import OURS
from benchmarks.isolation import Measurement
from benchmarks.job import MEGABYTE
from benchmarks.probes import diagnostics
from benchmarks.report import Report, duration, number, rounded, times
from benchmarks.workloads import Data

_WORKLOAD, _WORKER_COUNTS = "covtype-100k", (2, 4, 8)
#: Rows of covtype, and the more of them from which the growth is measured.
_SUITE_ROWS, _MORE_ROWS = 100_000, 400_000
_EVENTS_ROWS = 2_000_000
#: Sizes of a problem whose support vectors are few however many rows it has.
_EASY_ROWS, _EASY_WIDTH = (50_000, 400_000), 20
#: A fit is timed five times, unless it takes longer than this.
_LONG_SECONDS = 10

# What the projection assumes.
_ROWS, _MACHINES, _CORES = 10_000_000, (8, 16, 32, 64), 16
_ROUND_TRIP_SECONDS, _BYTES_PER_SECOND = 2e-4, 10e9 / 8

Fits = Mapping[str, Measurement]


def run(bench: Bench, report: Report) -> None:
    if not bench.chosen([_WORKLOAD]):
        return
    suite, more = (bench.job(OURS, "covtype", rows) for rows in (_SUITE_ROWS, _MORE_ROWS))
    events = partial(large_data.events, min(_EVENTS_ROWS, bench.rows or _EVENTS_ROWS))
    loaders = {
        "suite": suite.data,
        "more": more.data,
        "events": partial(events, bench.results / "large"),
    }
    measured = bench.run("fits on a cluster", partial(_measure, loaders, suite.params))
    if measured.error is not None:
        return
    fits = {name: Measurement(values) for name, values in measured.values.items()}
    _speed(report, fits["local"], fits["2"])
    _rounds(report, fits)
    _centers(report, fits["events, local"], fits["events"])
    _memory(report, fits["few"], fits["many"])
    if fits["2"]["rows"] < fits["more"]["rows"]:
        _projection(report, fits)


def _beside(report: Report, title: str, local: Measurement, spread: Measurement) -> None:
    for where, fit in (("one process, two threads", local), ("two one-thread workers", spread)):
        cells = {
            "where": where,
            "fit, s": duration(fit),
            "over local": times(fit["fit_seconds"] / local["fit_seconds"]),
            "this process's CPU, s": rounded(fit["client_cpu"]),
            "workers' CPU, s": rounded(fit["workers_cpu"]),
            "status": number(fit["status"]),
            "objective": number(fit["primal"], "{:,.1f}"),
        }
        report.row(title, cells)
    is_quick = spread["fit_seconds"] <= 1.3 * local["fit_seconds"]
    report.target("two workers take at most 1.3× the local time", title, is_quick)


def _speed(report: Report, local: Measurement, spread: Measurement) -> None:
    _beside(report, f"`SVC` on {_WORKLOAD}", local, spread)
    agree = spread["dual"] <= local["primal"] and local["dual"] <= spread["primal"]
    report.target(
        "the optimum is the local one", _WORKLOAD, agree and spread["status"] == "optimal"
    )
    is_light = spread["client_cpu"] <= 0.1 * spread["workers_cpu"]
    report.target("the client's CPU time is at most 10% of the workers'", _WORKLOAD, is_light)


def _centers(report: Report, local: Measurement, spread: Measurement) -> None:
    _beside(report, f"`ApproximateSVC` on {local['rows']:,} rows of events", local, spread)
    is_near = abs(spread["primal"] / local["primal"] - 1) <= 1e-3
    report.target("the objective is within 0.1% of the local one", "events", is_near)


def _rounds(report: Report, fits: Fits) -> None:
    for fit in (*(fits[str(workers)] for workers in _WORKER_COUNTS), fits["more"]):
        rounds = fit["rounds"]
        cells = {
            "rows": number(fit["rows"], "{:,}"),
            "workers": number(fit["workers"]),
            "workers' CPU in the fit, s": rounded(fit["workers_cpu"]),
            "rounds": number(rounds, "{:,}"),
            "all workers, ms": rounded(1e3 * fit["workers_cpu"] / rounds),
            "the busiest, ms": rounded(1e3 * fit["busiest cpu"] / rounds),
            "client, ms": rounded(1e3 * fit["client_cpu"] / rounds),
            "kB between workers": rounded(fit["peer bytes"] / rounds / 1e3),
            "kB at the client": rounded(fit["client bytes"] / rounds / 1e3),
        }
        report.row("The cost of a round on covtype, in CPU time and bytes", cells)
    is_steady = fits["8"]["workers_cpu"] <= 1.6 * fits["2"]["workers_cpu"]
    report.target("from 2 to 8 workers their CPU time grows at most 1.6×", _WORKLOAD, is_steady)


def _memory(report: Report, few: Measurement, many: Measurement) -> None:
    for fit in (few, many):
        cells = {
            "rows": number(fit["rows"], "{:,}"),
            "data, MB": rounded(8 * _EASY_WIDTH * fit["rows"] / MEGABYTE),
            "support vectors": number(fit["support_vectors"], "{:,}"),
            "client's peak, MB": rounded(fit["peak_megabytes"]),
        }
        report.row("The client's memory, on two well-separated classes", cells)
    # Less than one number for each further row.
    allowed = few["peak_megabytes"] + 8 * (many["rows"] - few["rows"]) / MEGABYTE
    report.target("the client's memory ignores the rows", "blobs", many["peak_megabytes"] < allowed)
    report.notes.append(
        "CPU times are whole processes', and the client's includes the scheduler. A round's cost "
        "is the fit's, divided by its rounds. The client's bytes are the rounds' reports. "
        "The peak counts what Python and NumPy allocate."
    )


def _projection(report: Report, fits: Fits) -> None:
    two, eight, more = fits["2"], fits["8"], fits["more"]
    runs = [two, fits["4"], eight, more]
    names = "values", "peer bytes", "messages"
    rates = [[run[name] / run["workers_cpu"] for name in names] for run in runs]
    costs = nnls(np.array(rates), np.ones(len(runs)))[0]
    misfit = np.abs(np.array(rates) @ costs - 1).max()

    def power(name: str, other: Measurement, of: str) -> float:
        return math.log(other[name] / two[name], other[of] / two[of])

    def projected(name: str, least: float, machines: int) -> float:
        """Two small sizes can flatter, so its power of the rows is at least `least`."""
        by_rows = (_ROWS / more["rows"]) ** max(power(name, more, "rows"), least)
        return more[name] * by_rows * (machines / 2) ** max(power(name, eight, "workers"), 0)

    totals = []
    for machines in _MACHINES:
        received = projected("peer bytes", 1, machines) / machines
        solving = costs[0] * projected("values", 2, machines) / (machines * _CORES)
        seconds = {
            "solving, s": solving * projected("imbalance", 0, machines),
            "messages, s": received * (costs[1] + 1 / _BYTES_PER_SECOND)
            + projected("messages", 0, machines) / machines * (_ROUND_TRIP_SECONDS + costs[2]),
            "client, s": projected("client_cpu", 1, 2)
            + projected("client bytes", 1, machines) / _BYTES_PER_SECOND,
        }
        totals.append(sum(seconds.values()))
        cells = {name: rounded(each) for name, each in seconds.items()}
        cells = {"machines": str(machines), **cells, "in all, s": rounded(totals[-1])}
        report.row(f"A projection, not a measurement: {_ROWS:,} rows like covtype's", cells)
    report.target("the projection falls from 8 machines to 64", "covtype", totals[-1] < totals[0])
    report.notes.append(
        f"The projection puts the workers' CPU time at {1e9 * costs[0]:.2f} ns for a kernel "
        f"value, {1e9 * costs[1]:.1f} ns for a byte between them and {1e3 * costs[2]:.2f} ms for a "
        f"message, which gives the four fits above within {misfit:.0%}. The client's time grows "
        "with the rows. The values, bytes, messages and the busiest worker's lead are extended by "
        "two powers: of the workers, as from 2 to 8, and of the rows, as between the two sizes. "
        "The values grow as "
        f"rows^{power('values', more, 'rows'):.2f} here, but are taken to grow at least as the "
        f"square, and the bytes at least in proportion. It assumes {_CORES} such cores in each "
        f"machine, of which one handles messages, links of {8e-9 * _BYTES_PER_SECOND:g} Gbit/s, "
        f"and a round trip of {1e3 * _ROUND_TRIP_SECONDS:g} ms for each message."
    )


def _measure(loaders: Mapping[str, Callable[[], Data]], params: dict[str, Any]) -> dict[str, Any]:
    import dask.array as da

    from maxmargin import SVC, ApproximateSVC

    (X, y, _, _), (events, kinds, _, _) = loaders["suite"](), loaders["events"]()
    on_centers = ApproximateSVC(**large_data.EVENTS, random_state=0, n_jobs=2)
    found: dict[str, Any] = {}
    for workers in _WORKER_COUNTS:
        with _local_cluster(workers) as client:
            SVC().fit(_spread(client, X[:400]), y[:400])  # the workers import the library
            spread = partial(_fit, SVC(**params), _spread(client, X), y, client)
            if workers > 2:
                (found[str(workers)],) = _in_turns(spread)
                continue
            local = partial(_fit, SVC(**params, n_jobs=2), X, y)
            found["local"], found["2"] = _in_turns(local, spread)
            found["events, local"], found["events"] = _in_turns(
                partial(_fit, on_centers, events, kinds),
                partial(_fit, on_centers, _spread(client, events), kinds, client),
            )
            more, labels, _, _ = loaders["more"]()
            found["more"] = _fit(SVC(**params), _spread(client, more), labels, client)
            for name, rows in zip(("few", "many"), _EASY_ROWS, strict=True):
                shape, chunks = (rows, _EASY_WIDTH), (rows // 4, -1)
                labels = da.arange(rows, chunks=rows // 4) % 2
                noise = da.random.default_rng(0).random(shape, chunks=chunks)
                found[name] = _traced(SVC(), noise + 2 * labels[:, None], labels)
    return found


@contextmanager
def _local_cluster(workers: int) -> Iterator[Any]:
    from distributed import Client, LocalCluster

    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
    )
    with cluster, Client(cluster) as client:
        client.run(_count_messages)
        yield client


def _spread(client: Any, rows: np.ndarray) -> Any:
    import dask.array as da

    parts = np.array_split(np.asarray(rows), 2 * len(client.nthreads()))
    futures = zip(client.scatter(parts, hash=False), parts, strict=True)
    return da.concatenate([da.from_delayed(each, part.shape, part.dtype) for each, part in futures])


def _in_turns(*fits: Callable[[], dict[str, Any]]) -> list[dict[str, Any]]:
    """Of each, the run whose time is the median."""
    turns = [[fit() for fit in fits]]
    if turns[0][0]["fit_seconds"] < _LONG_SECONDS:
        turns += [[fit() for fit in fits] for _ in range(4)]
    by_time = (sorted(runs, key=itemgetter("fit_seconds")) for runs in zip(*turns, strict=True))
    return [runs[len(runs) // 2] for runs in by_time]


def _count_messages(dask_worker: Any) -> None:
    """Have a worker count what its fits send, in a `Counter` that is its attribute `sent`."""
    from maxmargin.distributed.smo.communicator import Communicator

    sent, shift, report = Counter[str](), Communicator.shift, Communicator.report

    def size(value: Any) -> int:
        arrays: list[pickle.PickleBuffer] = []
        rest = pickle.dumps(value, 5, buffer_callback=arrays.append)
        return len(rest) + sum(each.raw().nbytes for each in arrays)

    def counted_shift(self: Any, count: int, value: Any) -> Any:
        sent.update({"messages": 1, "peer bytes": size(value)})
        return shift(self, count, value)

    def counted_report(self: Any, value: Any) -> None:
        sent["client bytes"] += size(value) * (self.rank == 0)
        report(self, value)

    Communicator.shift, Communicator.report = counted_shift, counted_report  # type: ignore[method-assign]
    dask_worker.sent = sent


def _fit(model: Any, X: Any, y: Any, client: Any = None) -> dict[str, Any]:
    def counts(dask_worker: Any) -> dict[str, float]:
        return {**dask_worker.sent, "workers_cpu": time.process_time()}

    before = client.run(counts) if client else {}
    wall, cpu = time.perf_counter(), time.process_time()
    model.fit(X, y)
    found = {"fit_seconds": time.perf_counter() - wall, "client_cpu": time.process_time() - cpu}
    after = client.run(counts) if client else {}
    spent = [Counter(after[worker]) - Counter(before[worker]) for worker in before]
    for name in ("workers_cpu", "messages", "peer bytes", "client bytes"):
        found[name] = sum(each[name] for each in spent)
    busiest = max((each["workers_cpu"] for each in spent), default=0.0)
    return found | {
        "rows": len(y),
        "workers": len(spent),
        "busiest cpu": busiest,
        "imbalance": len(spent) * busiest / (found["workers_cpu"] or 1),
        "values": diagnostics(model).profile.kernel_values,
        "rounds": diagnostics(model).profile.rounds,
        "status": model.certificate_.status,
        "primal": model.certificate_.primal_objective,
        "dual": model.certificate_.dual_objective,
    }


def _traced(model: Any, X: Any, y: Any) -> dict[str, Any]:
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1] / MEGABYTE
    tracemalloc.stop()
    return {"rows": len(y), "support_vectors": len(model.support_), "peak_megabytes": peak}
