"""Saving, loading and ONNX, beside joblib and skl2onnx on the same model in scikit-learn."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from benchmarks.bench import Bench
from benchmarks.job import seconds
from benchmarks.report import Report, duration
from benchmarks.workloads import load

#: The workloads whose first rows are taken, and how many.
_ROWS = {"a9a": 5000, "shirts": 2000, "shirts-scaled": 2000, "magic-hard": 5000}
#: skl2onnx is left out beyond this many classes, since it takes minutes for 100.
_MOST_SKL2ONNX_CLASSES = 20
#: Each time is the best of this many.
_REPEATS = 3
#: The rows of the batch that ONNX Runtime predicts.
_BATCH = 100


def _fingerprints() -> tuple[np.ndarray, np.ndarray]:
    X = np.random.default_rng(0).random((1500, 2048)) < 0.03
    return X.astype(np.uint8), (X[:, :200].sum(axis=1) > 6).astype(int)


def _many_classes(k: int) -> tuple[np.ndarray, np.ndarray]:
    rng, y = np.random.default_rng(0), np.arange(10 * k) % k
    return 2 * rng.normal(size=(k, 8))[y] + rng.normal(size=(len(y), 8)), y


def _first_rows(name: str, folder: Path, rows: int) -> tuple[np.ndarray, np.ndarray]:
    from maxmargin._arrays import dense

    X, y, _, _ = load(name, folder, rows)
    return dense(X), y.astype(int)


def run(bench: Bench, report: Report) -> None:
    cases: dict[str, Any] = {"fingerprints": _fingerprints}
    cases |= {f"{k} classes": partial(_many_classes, k) for k in (20, 100)}
    for name, rows in _ROWS.items():
        cases[name] = partial(_first_rows, name, bench.data, min(rows, bench.rows or rows))
    for name in bench.chosen(cases):
        found = bench.run(name, partial(_measure, cases[name]))
        for title, libraries, steps in [
            ("Saved models", ("ours", "joblib"), ("save", "load")),
            ("ONNX graphs", ("to_onnx", "skl2onnx"), ("export", "one row", f"{_BATCH} rows")),
        ]:
            cells = {"model": name}
            for quantity in ("kB", *(f"{step}, ms" for step in steps)):
                ours, theirs = (duration(found, f"{each} {quantity}") for each in libraries)
                cells[quantity] = f"{ours} ({theirs})"
            report.row(title, cells)
        if name == "fingerprints":
            ratio = found["joblib kB"] / found["ours kB"]
            report.target("20 times smaller than in float64", name, ratio >= 20)
    report.notes.append(
        "Each model is an RBF `SVC` of at most 5,000 dense rows. In parentheses is the same model "
        "in scikit-learn, through `joblib` or skl2onnx, whose graph is in float32, and which "
        "takes minutes to export 100 classes. `save` waits for the disk, and `joblib` does not. "
        "ONNX Runtime has one thread."
    )


def _measure(data: Callable[[], tuple[np.ndarray, np.ndarray]]) -> dict[str, Any]:
    import onnxruntime
    import skl2onnx

    import maxmargin

    X, y = data()
    ours, found = maxmargin.SVC().fit(X, y), {}
    theirs = maxmargin.to_sklearn(ours)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model"
        for name, model, write, read in [
            ("ours", ours, maxmargin.save, maxmargin.load),
            ("joblib", theirs, joblib.dump, joblib.load),
        ]:
            found[f"{name} save, ms"] = _milliseconds(write, model, path)
            found[f"{name} load, ms"] = _milliseconds(read, path)
            found[f"{name} kB"] = path.stat().st_size / 1000
    options, batch = onnxruntime.SessionOptions(), X[:_BATCH].astype(np.float32)
    options.intra_op_num_threads = 1
    exports = {"to_onnx": partial(maxmargin.to_onnx, ours, input_dtype="float32")}
    if len(ours.classes_) <= _MOST_SKL2ONNX_CLASSES:
        exports["skl2onnx"] = partial(skl2onnx.to_onnx, theirs, batch, options={"zipmap": False})
    for name, export in exports.items():
        start = time.perf_counter()
        graph = export()  # once, since skl2onnx takes seconds
        found[f"{name} export, ms"] = 1000 * (time.perf_counter() - start)
        found[f"{name} kB"] = graph.ByteSize() / 1000
        session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
        found[f"{name} one row, ms"] = _milliseconds(session.run, None, {"X": batch[:1]})
        found[f"{name} {_BATCH} rows, ms"] = _milliseconds(session.run, None, {"X": batch})
    return found


def _milliseconds(function: Callable[..., Any], *arguments: Any) -> float:
    return 1000 * min(seconds(function, *arguments) for _ in range(_REPEATS))
