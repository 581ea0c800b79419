"""What a measurement was taken on."""

from __future__ import annotations

import contextlib
import platform
import re
import subprocess
from functools import cache
from importlib import import_module, metadata
from pathlib import Path

import joblib

from benchmarks.isolation import ROOT

#: What the product is built from.
_SOURCE = ("src", "native", "CMakeLists.txt")
_PACKAGES = ("scikit-learn", "scikit-learn-intelex", "numpy", "maxmargin")
_INSTRUCTION_SETS = {"avx2": "AVX2 ", "avx512": "AVX-512 "}


def instruction_set() -> str:
    try:
        return import_module("maxmargin._native").INSTRUCTION_SET
    except ImportError:
        return "not built"


@cache
def commit(root: Path = ROOT) -> str:
    """Name the commit that was checked out when this was first asked."""

    def git(*words: str) -> str:
        return subprocess.check_output(["git", *words], cwd=root, stderr=subprocess.PIPE, text=True)

    try:
        name = git("rev-parse", "--short", "HEAD").strip()
        changes = git("status", "--porcelain", "--", *_SOURCE)
    except (OSError, subprocess.CalledProcessError):
        return "an unknown commit"
    return f"commit {name}" + " with changes to its source" * bool(changes)


def cores() -> str:
    return f"{joblib.cpu_count()} {_INSTRUCTION_SETS.get(instruction_set(), '')}cores"


@cache
def description() -> str:
    versions = f"Python {platform.python_version()}, {_versions(*_PACKAGES)}"
    return f"{cores()} of {_processor()}, {platform.system()}; {versions}"


def _processor() -> str:
    """A virtual machine may hide the model's name, so its numbers are given too."""
    with contextlib.suppress(OSError, KeyError):
        facts = dict(re.findall(r"(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
        return "{model name} (family {cpu family}, model {model})".format_map(facts)
    return platform.machine()


def _versions(*packages: str) -> str:
    found = []
    for package in packages:
        try:
            found.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            found.append(f"{package} not installed")
    return ", ".join(found)
