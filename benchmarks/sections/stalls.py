"""What BLAS's threads cost on an idle and a busy machine, and linear fits that are hard to end."""

from __future__ import annotations

import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from sklearn import datasets
from sklearn.preprocessing import minmax_scale

from benchmarks.bench import Bench, speed_up
from benchmarks.contenders import OURS, SKLEARN, build
from benchmarks.job import Job, seconds
from benchmarks.report import Report, duration, number, times
from benchmarks.workloads import Data, read

_BUSY_PROCESSES = 3
#: A call is repeated for this long, since on a busy machine its time depends on its turns.
_SECONDS = 2.0
_LEAST_CALLS = 5
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

Call = Callable[[], Any]


def run(bench: Bench, report: Report) -> None:
    if bench.contenders is None or OURS in bench.contenders:
        _blas_threads(bench, report)
    _hard_linear_fits(bench, report)
    report.notes.append(
        f"A busy machine runs {_BUSY_PROCESSES} other processes that never wait. `n_jobs` is the "
        "default throughout. scikit-learn stops at its default of 1,000 iterations."
    )


def _blas_threads(bench: Bench, report: Report) -> None:
    calls = {
        "`predict_proba`, 100 classes": _probabilities(),
        "`LinearSVC`, 200,000 × 20": _linear_fit(bench.rows or 200_000, 20),
        "L1 `LinearSVC`, 100 × 300": _linear_fit(100, 300, penalty="l1"),
    }
    for machine, others in (("idle", 0), ("busy", _BUSY_PROCESSES)):
        for name, call in calls.items():
            label, task = f"{name}, {machine}", partial(_time, call, others)
            free = bench.run(label, task)
            held = bench.run(f"{label}, one BLAS thread", task, _ONE_THREAD)
            ratio = free["seconds"] / held["seconds"]
            cells = {
                "call": name,
                "machine": machine,
                "BLAS as installed": duration(free, "seconds", 1e3),
                "BLAS on one thread": duration(held, "seconds", 1e3),
                "ratio": times(ratio),
            }
            report.row("The cost of BLAS's threads, in milliseconds", cells)
            report.target("at most 1.5× the time with one BLAS thread", label, ratio <= 1.5)


def _probabilities() -> Call:
    X, y = datasets.make_blobs(1500, 10, centers=100, cluster_std=3, random_state=0)
    model = build(OURS, "SVC", {"probability": True}).fit(X[:1000], y[:1000])
    return partial(model.predict_proba, X[1000:])


def _linear_fit(rows: int, features: int, **params: Any) -> Call:
    X, y = datasets.make_classification(rows, features, n_informative=10, random_state=0)
    return partial(build(OURS, "LinearSVC", params).fit, X, y)


def _time(call: Call, others: int) -> dict[str, Any]:
    call()
    spent: list[float] = []
    with _busy(others):
        while len(spent) < _LEAST_CALLS or sum(spent) < _SECONDS:
            spent.append(seconds(call))
    # A median would hide the few calls that wait for a thread that has lost its core.
    return {"seconds": statistics.fmean(spent)}


@contextmanager
def _busy(processes: int) -> Iterator[None]:
    command = [sys.executable, "-uc", "print()\nwhile True: pass"]
    with ExitStack() as stack:
        for _ in range(processes):
            child = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(child.kill)
            assert child.stdout is not None
            child.stdout.readline()
        yield


def _hard_linear_fits(bench: Bench, report: Report) -> None:
    cases = {
        "news20": ("news20, raw counts, two classes", _raw_counts, {}),
        "usps-poly": ("usps in [−1, 1], hinge, ten classes", _scaled_digits, {"loss": "hinge"}),
    }
    for workload in bench.chosen(cases):
        name, prepare, params = cases[workload]
        data = partial(prepare, bench.data, bench.rows)
        ours, peer = (
            bench.measure(name, Job(who, data, "LinearSVC", params), _iterations)
            for who in (OURS, SKLEARN)
        )
        cells = {
            "data": name,
            SKLEARN: duration(peer),
            "its iterations": number(peer["iterations"], "{:,}"),
            OURS: duration(ours),
            "status": number(ours["status"]),
            "speed-up": times(speed_up(ours, peer)),
        }
        report.row("`LinearSVC` where coordinate descent is slow, in seconds", cells)
        met = ours["status"] == "optimal" and speed_up(ours, peer) > 1 / 3
        report.target("optimal in under 3× scikit-learn's unconverged time", name, met)


def _iterations(model: Any, data: Data) -> dict[str, Any]:
    return {"iterations": int(model.n_iter_)}


def _raw_counts(folder: Path, rows: int | None) -> Data:
    X, y, *_ = read("news20", folder)
    return Data.without_test_rows(X[:rows], y[:rows] < 10)


def _scaled_digits(folder: Path, rows: int | None) -> Data:
    X, y, *_ = read("usps", folder)
    return Data.without_test_rows(minmax_scale(X[:rows].astype(float), (-1, 1)), y[:rows])
