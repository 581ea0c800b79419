"""Each feature on a small and a large input, beside what a user would otherwise run."""

from __future__ import annotations

import re
import tempfile
from contextlib import chdir
from functools import partial
from typing import Any

from benchmarks.bench import Bench
from benchmarks.duel import best_seconds
from benchmarks.report import Report, duration, times

_SIZES = ("small", "large")


def run(bench: Bench, report: Report) -> None:
    from benchmarks.features import FEATURES

    for name, feature in FEATURES.items():
        if not re.search(bench.features, name):
            continue
        counts = [min(count, bench.rows or count) for count in feature.sizes]
        found = bench.run(name, partial(_measure, name, counts, bench.seed))
        cells = {"feature": name, "rival": feature.rival}
        cells["input"] = feature.unit.format(*counts)
        for size in _SIZES:
            lead = found[f"{size}, rival"] / found[size]
            cells[f"{size}, ms"] = duration(found, size, 1000)
            cells[f"{size}, speed-up"] = times(lead)
            report.target("at most 1.2 times the rival's time", f"{name}, {size}", lead >= 1 / 1.2)
        report.row("Other features", cells)
    report.notes.append(
        "The data is generated, with 16 features unless it is text or a table. The times are ours, "
        "and each is the best of several. A command's includes its start."
    )


def _measure(name: str, counts: list[int], seed: int) -> dict[str, Any]:
    import numpy as np

    from benchmarks.features import FEATURES

    feature, found = FEATURES[name], {}
    for size, count in zip(_SIZES, counts, strict=True):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            calls = feature.calls(np.random.default_rng(seed), count)
            found[size], found[f"{size}, rival"] = best_seconds(*calls)
    return found
