"""A section's results: as text for the terminal, JSON for programs and Markdown for the docs."""

from __future__ import annotations

import json
import math
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import machine, manual
from benchmarks.bench import Bench, Race, mean_lead, write_whole
from benchmarks.isolation import Measurement

MISSING = "–"
#: The width of the README's lines.
_COLUMNS = 100


def number(value: Any, pattern: str = "{}") -> str:
    return MISSING if isinstance(value, float) and math.isnan(value) else pattern.format(value)


def rounded(value: float, unit: str = "") -> str:
    """Three significant digits, never with an exponent."""
    if not math.isfinite(value) or value == 0:
        return number(value, "{:g}" + unit)
    value = float(f"{value:.3g}")
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}{unit}"


def times(ratio: float) -> str:
    return rounded(ratio, "×")


def duration(measurement: Measurement, quantity: str = "fit_seconds", scale: float = 1) -> str:
    if measurement.error:
        return "failed"
    is_bound = measurement.is_stopped and quantity in measurement.values
    return "> " * is_bound + rounded(measurement[quantity] * scale)


def lead(*races: Race) -> str:
    """Return the mean speed-up, marked as a lower bound if a rival was stopped."""
    mean = mean_lead(*races)
    return "> " * (_is_bound(races) and not math.isnan(mean)) + times(mean)


def lead_in_words(*races: Race) -> str:
    """Return the same for a sentence. A lower bound is rounded down."""
    mean = mean_lead(*races)
    return f"at least {10 * mean // 1 / 10:.1f} times" if _is_bound(races) else f"{mean:.1f} times"


def _is_bound(races: Iterable[Race]) -> bool:
    return any(race.rival.is_stopped for race in races)


@dataclass
class Table:
    title: str
    rows: list[dict[str, str]] = field(default_factory=list)

    def markdown(self) -> str:
        """Padded, so that it reads as well in a terminal."""
        columns = dict.fromkeys(column for row in self.rows for column in row)
        cells = [[column, *(row.get(column, "") for row in self.rows)] for column in columns]
        padded = []
        for index, column in enumerate(cells):
            width = max(3, *map(len, column))
            pad, rule = (str.rjust, ":") if index else (str.ljust, "-")
            header, *body = (pad(cell, width) for cell in column)
            padded.append([header, "-" * (width - 1) + rule, *body])
        lines = (f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))
        return "\n".join([f"**{self.title}**", "", *lines])


class Report:
    """Collects a section's rows, and saves them as they come."""

    def __init__(self, section: str, bench: Bench) -> None:
        self.section = section
        self.notes: list[str] = []
        #: The sentences for the README, in a section that has a place there.
        self.headline = ""
        #: File names, and the functions that draw them.
        self.figures: dict[str, Callable[[Path], None]] = {}
        self._bench = bench
        self._log_start = len(bench.log)
        self._tables: dict[str, Table] = {}
        self._targets: dict[str, list[str]] = {}

    @property
    def has_failures(self) -> bool:
        return any(found.error for _, found in self._bench.log[self._log_start :])

    def row(self, title: str, cells: dict[str, str]) -> None:
        """Add a row, by column name, to the table with this title."""
        self._tables.setdefault(title, Table(title)).rows.append(cells)
        self.save()

    def target(self, claim: str, case: str, met: bool) -> None:
        """Record whether one case meets a target. A comparison with NaN does not."""
        self._targets.setdefault(claim, []).extend([] if met else [case])

    def save(self) -> None:
        content = {
            "commit": machine.commit(),
            "machine": machine.description(),
            "tables": [asdict(table) for table in self._tables.values()],
            "cases_short_of_target": self._targets,
            "measurements": [
                {"label": label, "error": found.error, "is_stopped": found.is_stopped}
                | _finite(found.values)
                for label, found in self._bench.log[self._log_start :]
            ],
        }
        path = self._bench.results / f"{self.section}.json"
        write_whole(path, json.dumps(content, indent=1, ensure_ascii=False))

    def markdown(self) -> str:
        command = f"`python -m benchmarks {self.section}`"
        origin = f"From {command} at {machine.commit()}, on {machine.description()}."
        if self._bench.rows:
            origin += f" Training rows were limited to {self._bench.rows:,}."
        tables = (table.markdown() for table in self._tables.values())
        return "\n\n".join([*tables, *self.notes, origin]) + "\n"

    def verdicts(self) -> Iterable[str]:
        for claim, short in self._targets.items():
            yield f"NOT MET  {claim}: {', '.join(short)}" if short else f"met      {claim}"

    def write(self, docs: Path) -> None:
        """Put the tables into the manual, and if nothing failed, the headline and the charts."""
        if self._tables:
            manual.replace_text(docs, self.section, self.markdown())
        if self.has_failures:
            return
        if self.headline:
            text = textwrap.fill(self.headline, _COLUMNS, break_on_hyphens=False)
            manual.replace_text(docs, manual.headline_of(self.section), f"{text}\n")
        for name, draw in self.figures.items():
            (docs / "images").mkdir(exist_ok=True)
            draw(docs / "images" / name)


def _finite(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {
        name: str(value) if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }
