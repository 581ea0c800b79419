"""Fits and passes on a GPU: in float32 and float64, fused and plain, and beside the CPU path."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks import large_data, probes
from benchmarks.bench import Bench, speed_up
from benchmarks.isolation import Measurement
from benchmarks.job import median_seconds, seconds
from benchmarks.report import Report, duration, number, rounded, times
from benchmarks.workloads import WORKLOADS, Data, load

#: The workloads that have a target on an H100: its seconds, or its speed-up over the CPU path.
TARGETS = {"covtype": 8, "events": 10, "fashion": 5}
#: The workloads that are fitted in every form. They lie on both sides of the host's limits.
SMALLER = ["covtype-100k", "shirts", "ijcnn1", "fashion-20k", "a9a", "california", "magic-hard"]

_CACHE_MEGABYTES = 2000
_WARM_UP_ROWS = 20_000
_EVENTS_ROWS = 10_000_000
#: The kernel, rows, moved variables and features of each pass that is timed alone.
_PASSES = [
    ("RBF", 400_000, 1024, 54),
    ("RBF", 2100, 512, 54),
    ("RBF", 60_000, 1024, 784),
    ("RBF", 1_000_000, 1024, 18),
    ("Laplacian", 100_000, 1024, 54),
]
#: What is replaced to get each form of the device's code.
_FORMS: dict[str, dict[str, Any]] = {
    "float32": {},
    "float64": {"maxmargin.backends.torch.rows.DeviceRows.float32": None},
    "plain": {"maxmargin.backends.torch.rows.fused_tiles": lambda *_: None},
}
_ALWAYS_USED = "maxmargin.backends.placement.ALWAYS_USED"


class _Case(NamedTuple):
    source: Callable[[], Data]
    estimator: str
    params: dict[str, Any]
    #: The most test rows, in a rehearsal.
    rows: int | None

    def data(self) -> Data:
        data = self.source()
        return data._replace(X_test=data.X_test[: self.rows], y_test=data.y_test[: self.rows])


def run(bench: Bench, report: Report) -> None:
    """Measure what is worth most first, and print each row at once, in case time runs out."""
    passes = bench.run("passes", partial(_time_passes, bench.device, bench.rows))
    if passes.error:
        report.notes.append(f"No pass was measured: {passes.error.splitlines()[-1]}")
    else:
        report.notes.append(f"The device is {passes['card']}.")
        for cells in passes["rows"]:
            _row(report, "One pass, in milliseconds", cells)
    try:
        for name in bench.chosen(TARGETS):
            _with_target(bench, report, name)
        for name in bench.workloads or SMALLER:
            if name not in TARGETS:
                _in_every_form(bench, report, name)
    except KeyboardInterrupt:
        report.notes.append("The run was stopped before its end.")
    report.notes.append(
        "Times include moving the data to the device, but not starting CUDA or compiling. Exact "
        f"fits have `cache_size={_CACHE_MEGABYTES}`, and events is `ApproximateSVC`. The time of "
        "SMO on the host is summed over the class pairs. The smaller workloads are forced onto the "
        'device, and "left to choose" is where they would run otherwise. The plain form is all '
        "float64."
    )


def _row(report: Report, title: str, cells: dict[str, str]) -> None:
    print("  ".join(f"{name}: {cell}" for name, cell in cells.items()), flush=True)
    report.row(title, cells)


def _case(bench: Bench, name: str) -> _Case:
    if name == "events":
        rows = min(_EVENTS_ROWS, bench.rows or _EVENTS_ROWS)
        source = partial(large_data.events, rows, bench.results / "large")
        return _Case(source, "ApproximateSVC", {**large_data.EVENTS, "random_state": 0}, bench.rows)
    workload, source = WORKLOADS[name], partial(load, name, bench.data, bench.rows)
    params = {**workload.params, "cache_size": _CACHE_MEGABYTES}
    return _Case(source, workload.estimator, params, bench.rows)


def _with_target(bench: Bench, report: Report, name: str) -> None:
    case, verify, target = _case(bench, name), bench.verify_all and name != "events", TARGETS[name]
    ours = bench.run(f"{name}, {bench.device}", partial(_measure, case, bench.device, verify))
    host = cuml = Measurement()
    if name == "fashion":
        host = bench.run(f"{name}, cpu", partial(_measure, case, "cpu", False))
        report.target(
            f"{target} times the CPU path, on an H100", name, speed_up(ours, host) >= target
        )
    else:
        report.target(f"under {target} s, on an H100", name, ours["fit_seconds"] < target)
    if name != "events" and find_spec("cuml"):
        cuml = bench.run(f"{name}, cuML", partial(_measure_cuml, case))
    proved = "approximate" if name == "events" else "optimal"
    report.target("the certificate is met", name, ours["status"] == proved)
    cells = {
        "workload": name,
        "ran on": number(ours["device"]),
        "fit": duration(ours),
        "SMO on the host": duration(ours, "SMO iterations"),
        "rounds": number(ours["rounds"], "{:,}"),
        "fit, CPU path": duration(host),
        "fit, cuML": duration(cuml),
        "predict": duration(ours, "predict_seconds"),
        "status": number(ours["status"]),
        **({"KKT violation": number(ours["violation"], "{:.5f}")} if bench.verify_all else {}),
        "test score": number(ours["score"], "{:.4f}"),
    }
    _row(report, "Large fits, in seconds", cells)


def _in_every_form(bench: Bench, report: Report, name: str) -> None:
    found = bench.run(f"{name}, every form", partial(_time_forms, _case(bench, name), bench.device))
    cells = {form: duration(found, form) for form in (*_FORMS, "CPU path")}
    lead = times(found["CPU path"] / found["float32"])
    cells |= {"speed-up": lead, "left to choose": number(found["chosen"])}
    _row(report, "Smaller fits in every form, in seconds", {"workload": name, **cells})
    report.target("every form is optimal", name, found["statuses"] == ["optimal"])


# What follows runs in a task's own process


def _refuse_fallback() -> None:
    """The plain form's time must not pass for the fused one's."""
    warnings.filterwarnings("error", ".*fused kernels cannot be used")


def _fit_seconds(model: Any, data: Data) -> float:
    fit = partial(seconds, model.fit, data.X_train, data.y_train)
    return median_seconds(fit, fit())


def _warm_up(model: Any, data: Data) -> None:
    """Start CUDA and compile, which happens once and takes seconds. Few rows use no float32."""
    few = slice(None, None, max(len(data.y_train) // _WARM_UP_ROWS, 1))
    model.fit(data.X_train[few], data.y_train[few]).predict(data.X_test)


def _model(case: _Case, device: str) -> Any:
    return getattr(import_module("maxmargin"), case.estimator)(**case.params, device=device)


def _measure(case: _Case, device: str, verify: bool) -> dict[str, Any]:
    _refuse_fallback()
    data, model = case.data(), _model(case, device)
    with patch(_ALWAYS_USED, {device}):
        _warm_up(model, data)
    values = {"fit_seconds": _fit_seconds(model, data), **probes.prediction(model, data)}
    values |= {"status": model.certificate_.status, "device": model.plan_.device}
    if (profile := probes.diagnostics(model).profile).rounds:
        values |= {"rounds": profile.rounds, **profile.seconds}
    return values | (probes.violation(model, data) if verify else {})


def _measure_cuml(case: _Case) -> dict[str, Any]:
    data, model = case.data(), getattr(import_module("cuml.svm"), case.estimator)(**case.params)
    data = data._replace(X_train=data.X_train.astype("f4"), X_test=data.X_test.astype("f4"))
    _warm_up(model, data)
    return {"fit_seconds": _fit_seconds(model, data)}


def _time_forms(case: _Case, device: str) -> dict[str, Any]:
    _refuse_fallback()
    data, model, statuses = case.data(), _model(case, device), set()
    values: dict[str, Any] = {"CPU path": _fit_seconds(_model(case, "cpu"), data)}
    for form, replacements in _FORMS.items():
        with ExitStack() as stack:
            for name, value in {_ALWAYS_USED: {device}, **replacements}.items():
                stack.enter_context(patch(name, value))
            _warm_up(model, data)
            values[form] = _fit_seconds(model, data)
        statuses.add(model.certificate_.status)
    with patch(_ALWAYS_USED, set()):
        values["chosen"] = model.fit(data.X_train, data.y_train).plan_.device
    return values | {"statuses": sorted(statuses)}


def _time_passes(name: str, most_rows: int | None) -> dict[str, Any]:
    """Time the update of a round alone, which is K(rows, moved) times their changes."""
    import torch

    from maxmargin import kernels
    from maxmargin.backends.torch import Device, DeviceRows
    from maxmargin.kernels.base import lowered
    from maxmargin.tiles.expression import Program

    _refuse_fallback()
    device, found = Device(name), []

    def finish(work: Callable[[], Any]) -> None:
        work()
        device.wait()

    for kernel, count, moved, width in _PASSES:
        count, moved = (min(each, most_rows or each) for each in (count, moved))
        X = np.random.default_rng(0).normal(size=(count, width))
        rows = DeviceRows(Program(lowered(getattr(kernels, kernel)(0.5 / width))), X, device)
        forms = rows.float32, rows.float64, rows.float64._replace(tiles=rows.plain)
        operands = device.arange(count), device.arange(moved), device.put(np.ones(moved))
        cells = {"pass": f"{kernel}, {count:,} × {moved:,} × {width} features"}
        for form, precision in zip(_FORMS, forms, strict=True):
            if precision is not None:
                once = partial(seconds, finish, partial(rows.product, precision, *operands))
                once()
                cells[form] = rounded(1e3 * (taken := median_seconds(once, once())))
                cells[f"{form}, Tflop/s"] = rounded(2e-12 * count * moved * width / taken)
        found.append(cells)
    card = torch.cuda.get_device_name(device.place) if device.is_gpu else "PyTorch's CPU device"
    return {"card": f"{card}, with torch {torch.__version__}", "rows": found}
