"""Runs a task in a process of its own, so that its memory, threads and crashes are its own."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]

#: Inherited settings that would handicap a contender.
_HANDICAPS = (
    "OPENBLAS_CORETYPE",
    "OPENBLAS_L2_SIZE",
    "OPENBLAS_NUM_THREADS",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
)

Task = Callable[[], dict[str, Any]]


@dataclass(frozen=True)
class Measurement:
    """What a task found. A missing value reads as NaN, and so does every ratio made from it."""

    values: dict[str, Any] = field(default_factory=dict)
    error: str | None = None

    def __getitem__(self, name: str) -> Any:
        return self.values.get(name, math.nan)


def run_isolated(
    task: Task, environment: Mapping[str, str], timeout: float | None = None
) -> Measurement:
    """Call a picklable task in a fresh interpreter. Any failure comes back as `error`."""
    inherited = {name: value for name, value in os.environ.items() if name not in _HANDICAPS}
    with tempfile.TemporaryDirectory() as folder:
        request, reply, log = (Path(folder, name) for name in ("request", "reply", "log"))
        request.write_bytes(pickle.dumps(task))
        with log.open("wb") as output:
            child = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.isolation", request, reply],
                cwd=ROOT,
                env={**inherited, **environment},
                stdout=output,
                stderr=output,
                process_group=0,
            )
        try:
            code = child.wait(timeout)
        except subprocess.TimeoutExpired:
            return Measurement(error=f"stopped after {timeout:g} s")
        finally:
            # The whole group, since a grid search's workers would slow the next contender.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        if code == 0 and reply.exists():
            return Measurement(pickle.loads(reply.read_bytes()))
        ending = log.read_text(errors="replace").strip().splitlines()[-8:]
        return Measurement(error="\n".join([f"exit code {code}", *ending]))


if __name__ == "__main__":
    _request, _reply = map(Path, sys.argv[1:])
    _reply.write_bytes(pickle.dumps(pickle.loads(_request.read_bytes())()))
