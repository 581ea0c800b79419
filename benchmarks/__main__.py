"""Measure maxmargin beside its peers."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from benchmarks import manual
from benchmarks.bench import Bench
from benchmarks.contenders import CONTENDERS
from benchmarks.isolation import ROOT
from benchmarks.report import Report
from benchmarks.sections import SECTIONS
from benchmarks.workloads import WORKLOADS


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
    add("sections", nargs="+", choices=SECTIONS, metavar="SECTION", help="listed below")
    add("--data", type=_folder, required=True, metavar="FOLDER", help="holds the .npz data sets")
    for option, names in (("--workloads", WORKLOADS), ("--contenders", CONTENDERS)):
        add(option, nargs="+", choices=names, metavar="NAME", help=f"only: {', '.join(names)}")
    add("--all-peers", action="store_true", help="also the peers known to be far behind")
    add("--verify-all", action="store_true", help="recompute the violation of peers and at scale")
    add("--reuse-peers", action="store_true", help="take the peers' results from earlier runs")
    add("--rows", type=_positive, help="limit the training rows, for a rehearsal")
    add("--seed", type=_positive, default=1, help="from which the sweep and the survey draw")
    add("--problems", type=_positive, default=300, help="how many the sweep draws")
    add("--features", default="", metavar="REGEX", help="only these rows of the survey")
    add("--timeout", type=_positive, metavar="SECONDS", help="stop a contender after this long")
    add("--results", type=Path, default=ROOT / "build/benchmarks", help="the folder for JSON")
    add(
        "--write",
        nargs="?",
        type=_folder,
        const=ROOT / "docs",
        metavar="FOLDER",
        help="rewrite the tables and charts in the manual, by default the one in docs/",
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the sections. The exit code is 1 if a contender failed, whatever the targets say."""
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    sections, docs = options.pop("sections"), options.pop("write")
    if docs is not None:
        try:  # before measuring, which can take an hour
            for section in sections:
                manual.page_of(docs, section)
        except LookupError as error:
            parser.error(str(error))
    bench = Bench(**options)
    for section in sections:
        report = Report(section, bench)
        import_module(f"benchmarks.sections.{section}").run(bench, report)
        report.save()
        print(f"\n## {section}\n", report.markdown(), *report.verdicts(), sep="\n", flush=True)
        if docs is not None:
            report.write(docs)
    return int(any(measurement.error for _, measurement in bench.log))


if __name__ == "__main__":
    # Unwind as for Ctrl-C, so that the running contender ends too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
