"""What a measurement was taken on."""

from __future__ import annotations

import contextlib
import platform
from functools import cache
from importlib import import_module, metadata
from pathlib import Path

import joblib


def instruction_set() -> str:
    try:
        return import_module("maxmargin._native").INSTRUCTION_SET
    except ImportError:
        return "not built"


@cache
def peers() -> str:
    """All that a peer's result depends on."""
    versions = _versions("scikit-learn", "scikit-learn-intelex", "numpy")
    return f"{joblib.cpu_count()} cores of {_processor()}, {platform.system()}; {versions}"


def description() -> str:
    ours = f"{_versions('maxmargin')} ({instruction_set()})"
    return f"{peers()}, Python {platform.python_version()}, {ours}"


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _versions(*packages: str) -> str:
    found = []
    for package in packages:
        try:
            found.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            found.append(f"{package} not installed")
    return ", ".join(found)
