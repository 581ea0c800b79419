"""Measure maxmargin beside its peers."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from benchmarks import machine, manual
from benchmarks.bench import Bench
from benchmarks.contenders import CONTENDERS
from benchmarks.isolation import ROOT
from benchmarks.report import Report
from benchmarks.sections import HEADLINES, SECTIONS
from benchmarks.workloads import WORKLOADS

#: Inherited settings that would handicap a contender.
_HANDICAPS = (
    "OPENBLAS_CORETYPE",
    "OPENBLAS_L2_SIZE",
    "OPENBLAS_NUM_THREADS",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
)


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text).resolve()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="sections:\n" + "\n".join(f"  {name:14}{job}" for name, job in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "sections",
        nargs="+",
        choices=["all", *SECTIONS],
        metavar="SECTION",
        help="listed below, or all, which is every one but gpu",
    )
    add("--data", type=_folder, required=True, metavar="FOLDER", help="holds the .npz data sets")
    for option, names in (("--workloads", WORKLOADS), ("--contenders", CONTENDERS)):
        add(option, nargs="+", choices=names, metavar="NAME", help=f"only: {', '.join(names)}")
    add("--patience", type=_positive, default=60, metavar="SECONDS", help="limits a peer's fit")
    add("--verify-all", action="store_true", help="recompute the violation of peers and at scale")
    add("--rows", type=_positive, help="limit the training rows, for a rehearsal")
    add("--seed", type=_positive, default=1, help="from which the sweep and the survey draw")
    add("--problems", type=_positive, default=300, help="how many the sweep draws")
    add("--features", default="", metavar="REGEX", help="only these rows of the survey")
    add("--timeout", type=_positive, metavar="SECONDS", help="fail a task after this long")
    add("--device", default="cuda", help="for the section gpu; torch-cpu rehearses it")
    add("--results", type=Path, default=ROOT / "build/benchmarks", help="the folder for JSON")
    add(
        "--write",
        nargs="?",
        type=_folder,
        const=ROOT / "docs",
        metavar="FOLDER",
        help="rewrite the manual, by default the one in docs/, and the README beside it",
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the sections. The exit code is 1 if anything failed, whatever the targets say."""
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    sections, docs = options.pop("sections"), options.pop("write")
    if "all" in sections:
        sections = [section for section in SECTIONS if section != "gpu"]
    if docs is not None:
        headlines = [manual.headline_of(section) for section in sections if section in HEADLINES]
        try:  # before measuring, which can take an hour
            for name in (*sections, *headlines):
                manual.page_of(docs, name)
        except LookupError as error:
            parser.error(str(error))
    print(f"Measuring {machine.commit()}, on {machine.description()}", flush=True)
    bench, failed, began = Bench(**options), [], time.monotonic()
    for place, section in enumerate(sections, 1):
        print(f"\n## {section} ({place} of {len(sections)})\n", flush=True)
        start = time.monotonic()
        if not _run_section(section, bench, docs):
            failed.append(section)
        now, outcome = time.monotonic(), "FAILED after" if section in failed else "took"
        minutes = (now - began) / 60
        print(f"{section} {outcome} {now - start:.0f} s ({minutes:.1f} min so far)", flush=True)
    if failed:
        print(f"\nFailed: {' '.join(failed)}")
    return int(bool(failed))


def _run_section(section: str, bench: Bench, docs: Path | None) -> bool:
    """Run, print and write one section, and return whether nothing failed."""
    report = Report(section, bench)
    try:
        import_module(f"benchmarks.sections.{section}").run(bench, report)
        report.save()
        print("", report.markdown(), *report.verdicts(), sep="\n", flush=True)
        if docs is not None:
            report.write(docs)
    except Exception:  # the other sections are still worth having
        traceback.print_exc()
        return False
    return not report.has_failures


if __name__ == "__main__":
    for _name in _HANDICAPS:
        os.environ.pop(_name, None)
    # Unwind as for Ctrl-C, so that the running contender ends too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
