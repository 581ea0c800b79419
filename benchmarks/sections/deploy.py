"""One automatic model of magic, whole and compressed, in Python, ONNX and C."""

from __future__ import annotations

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.bench import Bench
from benchmarks.job import median_seconds, seconds
from benchmarks.report import MISSING, Report, duration, number, rounded
from benchmarks.workloads import raw_table

#: The budget for the model's numbers, which leaves room for the code.
_MAX_BYTES = 27_000
_FLASH_BYTES = 32 * 1024
_ACCURACY_LOSS = 0.01
#: How many rows are timed, one call each.
_TIMED_ROWS = 200
_MODELS = ("whole", "compressed")
_FORMS = ("Python", "ONNX Runtime", "C, double", "C, float")
_CORTEX_M4 = "-Os -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16"
#: With no start-up code, the image holds the model and what it takes from the libraries.
_MODEL_ALONE = "--specs=nano.specs -nostartfiles -Wl,--entry=magic_label"
#: Calls from C, since one through ctypes would add microseconds.
_LOOP = """#include "magic.h"
void label_all(const REAL *rows, int count, int *labels) {
  for (int i = 0; i < count; i++) labels[i] = magic_label(rows + i * MAGIC_N_FEATURES);
}
"""

#: Labels the first so many test rows, with one call for each.
Labeler = Callable[[int], Any]


def run(bench: Bench, report: Report) -> None:
    path = bench.data / "tables" / "magic.parquet"
    if not (bench.chosen(["magic"]) and path.exists()):
        return
    found = bench.run("magic", partial(_measure, path, bench.rows))
    for model in _MODELS:
        for form in _FORMS:
            key = f"{model}, {form}"
            flash = found[f"{key} flash"] / 1024
            cells = {
                "model": model,
                "centers": number(found[f"{model} centers"], "{:,}"),
                "form": form,
                "file, KiB": rounded(found[f"{key} bytes"] / 1024),
                "flash, KiB": rounded(flash) if form.startswith("C") else MISSING,
                "accuracy": number(found[f"{key} accuracy"], "{:.4f}"),
                "one row, µs": duration(found, f"{key} seconds", 1e6),
            }
            report.row("`AutoSVC` of magic", cells)
    small, whole = "compressed, C, float", "whole, Python"
    report.target("it fits in 32 KiB of flash", "magic", found[f"{small} flash"] <= _FLASH_BYTES)
    loss = found[f"{whole} accuracy"] - found[f"{small} accuracy"]
    report.target("its accuracy is within 0.01", "magic", loss <= _ACCURACY_LOSS)
    report.notes.append(
        f"The last quarter of the rows are the test set, and `max_bytes` is {_MAX_BYTES:,}. Times "
        "are for one thread of this machine, with `gcc -O2` for C. Flash is the code and constants "
        f"of the model and of the library functions that it calls, with `{_CORTEX_M4}`."
    )


def _measure(path: Path, rows: int | None) -> dict[str, Any]:
    from maxmargin import AutoSVC, compress

    X, y, X_test, y_test = raw_table(path, rows)
    whole = AutoSVC(random_state=0).fit(X, y)
    models = whole, compress(whole, X, max_bytes=_MAX_BYTES)
    found: dict[str, Any] = {}
    for name, model in zip(_MODELS, models, strict=True):
        found[f"{name} centers"] = int(model.best_estimator_.n_support_.sum())
        for form, figures in _in_every_form(model, X_test, y_test).items():
            found |= {f"{name}, {form} {what}": value for what, value in figures.items()}
    return found


def _in_every_form(model: Any, X: pd.DataFrame, y: np.ndarray) -> dict[str, dict[str, float]]:
    found = {}
    exports = _python, _onnx, partial(_c, "float64", "double"), partial(_c, "float32", "float")
    for form, export in zip(_FORMS, exports, strict=True):
        with tempfile.TemporaryDirectory() as folder:
            label, sizes = export(model, X, Path(folder))
            accuracy = float(np.mean(np.ravel(label(len(X))) == y))
            timing = partial(seconds, label, _TIMED_ROWS)
            each = median_seconds(timing, timing()) / _TIMED_ROWS
            found[form] = {**sizes, "accuracy": accuracy, "seconds": each}
    return found


def _python(model: Any, X: pd.DataFrame, folder: Path) -> tuple[Labeler, dict[str, int]]:
    from maxmargin import load, save

    save(model, file := folder / "magic.mm")
    predict, rows = load(file).predict, [X[at : at + 1] for at in range(len(X))]
    return lambda count: list(map(predict, rows[:count])), {"bytes": file.stat().st_size}


def _onnx(model: Any, X: pd.DataFrame, folder: Path) -> tuple[Labeler, dict[str, int]]:
    import onnxruntime

    from maxmargin import to_onnx

    to_onnx(model, file := folder / "magic.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    predict = partial(onnxruntime.InferenceSession(file, options).run, ["prediction"])
    rows = [dict(zip(X.columns, row[:, None], strict=True)) for row in X.to_numpy(float)]
    return lambda count: list(map(predict, rows[:count])), {"bytes": file.stat().st_size}


def _c(
    dtype: str, real: str, model: Any, X: pd.DataFrame, folder: Path
) -> tuple[Labeler, dict[str, int]]:
    from maxmargin import to_c

    def output_of(command: str) -> str:
        return subprocess.check_output(command.split(), cwd=folder, text=True)

    to_c(model, file := folder / "magic.c", dtype=dtype)
    (folder / "loop.c").write_text(_LOOP)
    output_of(f"gcc -std=c99 -O2 -DREAL={real} -shared -fPIC magic.c loop.c -lm -o magic.so")
    output_of(f"arm-none-eabi-gcc -std=c99 {_CORTEX_M4} {_MODEL_ALONE} magic.c -lm -o magic.elf")
    text, data = map(int, output_of("arm-none-eabi-size magic.elf").splitlines()[1].split()[:2])
    compiled, rows = ctypes.CDLL(str(folder / "magic.so")), np.ascontiguousarray(X, dtype)

    def label(count: int) -> np.ndarray:
        labels = np.empty(count, np.intc)
        compiled.label_all(rows.ctypes, count, labels.ctypes)
        return model.classes_[labels]

    return label, {"bytes": file.stat().st_size, "flash": text + data}
