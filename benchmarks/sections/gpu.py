"""The suite, covtype and fashion on a GPU: beside cuML if it is installed, else our CPU path."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from benchmarks import probes
from benchmarks.bench import Bench, geometric_mean, speed_up
from benchmarks.contenders import OURS
from benchmarks.job import Job, median_seconds, seconds
from benchmarks.report import Report, duration, number, times
from benchmarks.workloads import SUITE

_TABLE = "On a GPU, in seconds"
_CACHE_MEGABYTES = 2000
_WARM_UP_ROWS = 1000
_COVTYPE_SECONDS = 8


def run(bench: Bench, report: Report, device: str = "cuda") -> None:
    card = bench.run("the device", partial(_card, device))
    if card.error:
        report.notes.append(f"Nothing was measured: {card.error.splitlines()[-1]}")
        return
    has_cuml = find_spec("cuml") is not None
    rival = "cuML" if has_cuml else "CPU path"
    leads = []
    for name in bench.workloads or [*SUITE, "covtype", "fashion"]:
        job = bench.job(OURS, name, cache_size=_CACHE_MEGABYTES)
        on_device = partial(_measure, job, "maxmargin", "float64", bench.verify_all, device=device)
        library = ("cuml.svm", "float32") if has_cuml else ("maxmargin", "float64")
        ours = bench.run(f"{name}, {device}", on_device)
        other = bench.run(f"{name}, {rival}", partial(_measure, job, *library, False))
        lead = speed_up(ours, other)
        cells = {
            "workload": name,
            "fit": duration(ours),
            f"fit, {rival}": duration(other),
            "speed-up": times(lead),
            "predict": duration(ours, "predict_seconds"),
            f"predict, {rival}": duration(other, "predict_seconds"),
            "status": number(ours["status"]),
            **({"KKT violation": number(ours["violation"], "{:.5f}")} if bench.verify_all else {}),
            "test score": number(ours["score"], "{:.4f}"),
            f"test score, {rival}": number(other["score"], "{:.4f}"),
        }
        report.row(_TABLE, cells)
        report.target("the status is optimal", name, ours["status"] == "optimal")
        report.target(f"the fit is ahead ({rival})", name, lead > 1)
        if name == "covtype":
            claim = f"all of covtype takes under {_COVTYPE_SECONDS} s (meant for an H100)"
            report.target(claim, name, ours["fit_seconds"] < _COVTYPE_SECONDS)
        if name in SUITE:
            leads.append(lead)
    report.row(_TABLE, {"workload": "suite's mean", "speed-up": times(geometric_mean(leads))})
    report.notes.append(
        f"The device is {card['card']}. Times include moving the data to it, but not starting "
        f"CUDA. Every fit has `cache_size={_CACHE_MEGABYTES}`, and the mean is geometric."
    )


def _card(device: str) -> dict[str, Any]:
    place = import_module("maxmargin.backends.device").Device(device).place
    torch = import_module("torch")
    name = torch.cuda.get_device_name(place) if place.type == "cuda" else "PyTorch's CPU device"
    return {"card": f"{name}, with torch {torch.__version__}"}


def _measure(job: Job, module: str, dtype: str, verify: bool, **params: Any) -> dict[str, Any]:
    data = job.data()
    data = data._replace(X_train=data.X_train.astype(dtype), X_test=data.X_test.astype(dtype))
    model = getattr(import_module(module), job.estimator)(**job.params, **params)
    # Starting CUDA and loading its libraries happens once in a process, and takes seconds.
    few = slice(None, None, max(len(data.y_train) // _WARM_UP_ROWS, 1))
    model.fit(data.X_train[few], data.y_train[few])
    fit = partial(seconds, model.fit, data.X_train, data.y_train)
    values = {"fit_seconds": median_seconds(fit, fit()), **probes.prediction(model, data)}
    if module == "maxmargin":
        values["status"] = model.certificate_.status
    return values | (probes.violation(model, data) if verify else {})
