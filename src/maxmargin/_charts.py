"""Charts that `plots` and the command's report share. Each draws on the axes that it is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from maxmargin._types import Floats

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#4d5867"
_SYMBOLS = {"gamma": "γ", "epsilon": "ε"}
_LONGEST_LABEL = 32


def shortened(label: Any) -> str:
    text = str(label)
    return text if len(text) <= _LONGEST_LABEL else f"{text[:_LONGEST_LABEL]}…"


def draw_bars(ax: Any, labels: Sequence[str], values: Floats, top: int, *, rest: bool) -> None:
    """The largest by magnitude, from the top down. With `rest`, a last bar sums the others."""
    order = np.argsort(-np.abs(values), kind="stable")
    names, shown = [shortened(labels[at]) for at in order[:top]], values[order[:top]]
    if rest and (others := len(order) - top) > 0:
        names.append(f"{others:,} other{'s' * (others > 1)}")
        shown = np.append(shown, values[order[top:]].sum())
    ax.barh(range(len(shown)), shown, color=np.where(shown < 0, ORANGE, BLUE))
    ax.set_yticks(range(len(shown)), names, parse_math=False)
    ax.set_ylim(len(shown) - 0.4, -0.6)
    ax.locator_params("x", nbins=5)
    if (shown < 0).any():
        ax.axvline(0, color=GREY, linewidth=1)


def draw_grid(ax: Any, results: Mapping[str, Any], best: int) -> None:
    """A search's mean scores over C and γ, or over C and ε."""
    names = [name for name in _SYMBOLS if f"param_{name}" in results]
    name = next((n for n in names if len(set(results[f"param_{n}"])) > 1), None)
    name = name or next(iter(names), None)
    Cs, columns = _axis(results["param_C"])
    others, rows = _axis(results[f"param_{name}"] if name else [""] * len(columns))
    scores = np.full((len(others), len(Cs)), np.nan)
    np.fmax.at(scores, (rows, columns), results["mean_test_score"])

    image = ax.imshow(scores, origin="lower", aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="mean test score")
    ax.plot(columns[best], rows[best], "*", color="white", markeredgecolor="black", markersize=14)
    short = ~np.isin(results["status"], ("optimal", "stationary"))
    ax.plot(columns[short], rows[short], "x", color="C3")
    ax.set_xticks(range(len(Cs)), Cs, rotation=45)
    ax.set_yticks(range(len(others)), others)
    ax.set(xlabel="C", ylabel=_SYMBOLS[name] if name else "")


def _axis(values: Any) -> tuple[list[str], np.ndarray]:
    """The labels of the distinct values, numbers first and in order, and each value's place."""
    distinct = sorted(set(values), key=lambda value: (isinstance(value, str), value))
    labels = [value if isinstance(value, str) else f"{value:.3g}" for value in distinct]
    return labels, np.array([distinct.index(value) for value in values])
