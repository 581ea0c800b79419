"""Runs a task in a process of its own, so that its memory, threads and crashes are its own."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]

#: What every task would spend a second or two on importing. No contender's solver has run in it.
_PRELOADED = ["pandas", "sklearn.model_selection", "sklearn.svm"]

Task = Callable[[], dict[str, Any]]


@dataclass(frozen=True)
class Measurement:
    """What a task found. A missing value reads as NaN, and so does every ratio made from it."""

    values: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    #: The fit met its time limit, so `fit_seconds` is a lower bound and nothing else is known.
    is_stopped: bool = False

    def __getitem__(self, name: str) -> Any:
        return self.values.get(name, math.nan)


def run_isolated(
    task: Task, environment: Mapping[str, str], timeout: float | None = None
) -> Measurement:
    """Call a picklable task in a new process. Any failure comes back as `error`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        reply, log = Path(folder, "reply"), Path(folder, "log")
        log.touch()
        child = context.Process(target=_serve, args=(pickle.dumps(task), environment, reply, log))
        child.start()
        try:
            child.join(timeout)
            code = child.exitcode
        finally:
            child.kill()
            # The whole group, since a task's own workers would slow the next contender.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.join()
        if code is None:
            return Measurement(error=f"no result after {timeout:g} s")
        if code == -signal.SIGALRM:
            return Measurement(is_stopped=True)
        if code == 0 and reply.exists():
            return Measurement(pickle.loads(reply.read_bytes()))
        ending = log.read_text(errors="replace").strip().splitlines()[-8:]
        return Measurement(error="\n".join([f"exit code {code}", *ending]))


@contextlib.contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """End the task's process if the block takes longer, even inside native code."""
    signal.setitimer(signal.ITIMER_REAL, seconds or 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _serve(task: bytes, environment: Mapping[str, str], reply: Path, log: Path) -> None:
    os.setpgid(0, 0)
    with log.open("wb") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    sys.dont_write_bytecode = False  # or a fit's first imports would compile on its clock
    os.environ.update(environment)  # before unpickling imports the task's modules
    reply.write_bytes(pickle.dumps(pickle.loads(task)()))
