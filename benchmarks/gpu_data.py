"""Copies the data that `make gpu` needs into a folder that is small enough to send anywhere.

usage: python -m benchmarks.gpu_data SOURCE TARGET
"""

from __future__ import annotations

import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.isolation import ROOT
from benchmarks.sections.gpu import SMALLER, TARGETS
from benchmarks.workloads import FASHION_FOLDER, WORKLOADS

#: The most bytes of the project's files and the data together.
_MOST_BYTES = 55e6


def main(source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for name in {WORKLOADS[each].source for each in (*TARGETS, *SMALLER) if each != "events"}:
        if name == "fashion":
            folder = own if (own := source / FASHION_FOLDER.name).is_dir() else FASHION_FOLDER
            shutil.copytree(folder, target / FASHION_FOLDER.name, dirs_exist_ok=True)
        else:
            shutil.copyfile(source / f"{name}.npz", target / f"{name}.npz")
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    data, project = (
        sum(path.stat().st_size for path in paths if path.is_file())
        for paths in (target.rglob("*"), map(ROOT.joinpath, tracked))
    )
    print(f"{target} has {data / 1e6:.1f} MB, and {(data + project) / 1e6:.1f} MB with the project")
    if data + project > _MOST_BYTES:
        sys.exit(f"That is over {_MOST_BYTES / 1e6:.0f} MB.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
