"""The chart of the suite's speed-ups."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.bench import Race
from benchmarks.report import duration, lead

_AHEAD, _BEHIND, _INK, _MUTED = "#2563a8", "#d1603d", "#1f2933", "#6b7480"


def draw_speed(panels: Mapping[str, Mapping[str, Race]], caption: str, path: Path) -> None:
    """A panel of bars for each title, with the workloads in the order of the first's lead."""
    first = next(iter(panels.values()))
    names = sorted(first, key=lambda name: first[name].lead)
    figure = Figure(figsize=(11, 1.5 + 0.36 * len(names)), dpi=150, layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for ax, (title, races) in zip(axes, panels.items(), strict=True):
        _draw_panel(ax, title, names, races)
    figure.supxlabel(caption, fontsize=7.5, color=_MUTED)
    figure.savefig(path, bbox_inches="tight", pad_inches=0.2)


def _draw_panel(ax: Axes, title: str, names: list[str], races: Mapping[str, Race]) -> None:
    lengths = [races[name].lead if name in races else 0 for name in names]
    colors = [_AHEAD if length >= 1 else _BEHIND for length in lengths]
    ax.barh(names, lengths, height=0.66, color=colors)
    for name, race in races.items():
        label = ax.annotate(
            lead(race),
            (max(race.lead, 1), names.index(name)),
            (5, 0),
            textcoords="offset points",
            va="center",
            color=_INK,
            fontweight="bold",
        )
        ax.annotate(
            f"{duration(race.rival, race.quantity)} s → {duration(race.ours, race.quantity)} s",
            (1, 0.5),
            (7, 0),
            xycoords=label,
            textcoords="offset points",
            va="center",
            color=_MUTED,
            fontsize=8.5,
        )
    ax.axvline(1, color=_INK, linewidth=0.9, linestyle=(0, (3, 2)))
    ax.set_xticks([1], ["fastest peer"], color=_MUTED, fontsize=8.5)
    ax.set(xlim=(0, 1.65 * max(1, *lengths)), ylim=(-0.6, len(names) - 0.4))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    heading = f"{title}: {lead(*races.values())} the fastest peer's speed"
    ax.set_title(heading, loc="left", color=_INK, fontweight="bold", fontsize=12.5, pad=10)
