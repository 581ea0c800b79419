"""The command's start, and svm-train against LIBSVM's, each timed as a whole process."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import dump_svmlight_file, make_classification

from benchmarks.bench import Bench, speed_up
from benchmarks.contenders import OURS
from benchmarks.isolation import Measurement
from benchmarks.job import median_seconds, seconds
from benchmarks.report import Report, duration, number, times
from benchmarks.workloads import Data

_COMMAND = [sys.executable, "-m", "maxmargin"]
_START_GOAL, _TRAINING_GOAL = 3, 15
_TINY_JOBS = ("svm-train rows model", "svm-predict rows model out", "predict model.mm rows.csv")


def run(bench: Bench, report: Report) -> None:
    ours = bench.run("maxmargin --help", partial(_timed, [*_COMMAND, "--help"]))
    peer = bench.run("sklearn.svm", partial(_timed, [sys.executable, "-c", "import sklearn.svm"]))
    _compare(report, "`--help` against `import sklearn.svm`", ours, peer, _START_GOAL)
    _starts(bench, report)
    if bench.chosen(["a9a"]):
        _training(bench, report)


def _starts(bench: Bench, report: Report) -> None:
    found = bench.run("commands on tiny files", _tiny_jobs)
    for name in _TINY_JOBS:
        ratio = found[name] / found["imports"]
        cells = {"command": f"`{name}`", "seconds": duration(found, name), "ratio": times(ratio)}
        report.row("On 270 rows, over the time to import NumPy and `scipy.sparse`", cells)
        report.target("at most twice the time of the imports", name, ratio <= 2)


def _tiny_jobs() -> dict[str, Any]:
    """Takes turns, so that a change in the machine's speed falls on all alike."""
    X, y = make_classification(270, 13, random_state=0)
    commands = {name: [*_COMMAND, *name.split()] for name in _TINY_JOBS}
    commands["imports"] = [sys.executable, "-c", "import numpy, scipy.sparse"]
    with tempfile.TemporaryDirectory() as folder:
        call = partial(subprocess.run, cwd=folder, capture_output=True, check=True)
        dump_svmlight_file(X, y, str(Path(folder, "rows")), zero_based=False)
        header = ",".join("abcdefghijklmy")
        np.savetxt(Path(folder, "rows.csv"), np.c_[X, y], "%g", ",", header=header, comments="")
        call([*_COMMAND, "fit", "rows.csv", "--target", "y", "-o", "model.mm"])
        rounds = [[seconds(call, command) for command in commands.values()] for _ in range(9)]
    return dict(zip(commands, np.median(rounds, axis=0).tolist(), strict=True))


def _training(bench: Bench, report: Report) -> None:
    data = bench.job(OURS, "a9a").data
    ours = bench.run("svm-train on a9a, maxmargin", partial(_trained, _COMMAND, data))
    peer = Measurement(error="LIBSVM's svm-train is not installed")
    if shutil.which("svm-train"):
        peer = bench.run("svm-train on a9a, LIBSVM", partial(_trained, [], data))
    _compare(report, "`svm-train` on a9a against LIBSVM's", ours, peer, _TRAINING_GOAL)
    objectives = (number(each["objective"], "{:.2f}") for each in (ours, peer))
    report.notes.append(
        "Both `svm-train`s run with their defaults, and their times include starting, reading the "
        f"text and writing the model. Their objectives are {' and '.join(objectives)}."
    )


def _compare(report: Report, name: str, ours: Measurement, peer: Measurement, goal: int) -> None:
    lead = speed_up(ours, peer, "seconds")
    cells = {
        "command": name,
        OURS: duration(ours, "seconds"),
        "rival": duration(peer, "seconds"),
        "speed-up": times(lead),
    }
    report.row("Whole commands, in seconds", cells)
    report.target(f"at least {goal}× as fast", name, lead >= goal)


def _timed(command: list[str]) -> dict[str, Any]:
    outputs = []

    def call() -> None:
        outputs.append(subprocess.run(command, capture_output=True, text=True, check=True).stdout)

    again = partial(seconds, call)
    return {"seconds": median_seconds(again, again()), "output": outputs[0]}


def _trained(prefix: list[str], load: Callable[[], Data]) -> dict[str, Any]:
    data = load()
    with tempfile.TemporaryDirectory() as folder:
        text, model = (str(Path(folder, name)) for name in ("data", "model"))
        dump_svmlight_file(data.X_train, data.y_train, text, zero_based=False)
        found = _timed([*prefix, "svm-train", text, model])
    return found | {"objective": float(found["output"].partition("obj = ")[2].partition(",")[0])}
