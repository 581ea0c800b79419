"""The report's plots, each as a title and an image that a page can hold."""

import base64
import io
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.figure import Figure

from maxmargin.cli.console import printable
from maxmargin.cli.table.evaluation import Evaluation
from maxmargin.tables.encode.columns import ClassTarget, NumericTarget

_BLUE, _ORANGE, _GREY = "#0072b2", "#d55e00", "#4d5867"
_MOST_POINTS, _MOST_BARS, _LONGEST_LABEL = 2000, 15, 24
#: With more, labels such as −300000 run into each other.
_TICKS = 5
_STYLE = {
    "text.parse_math": False,  # A label such as $5 to $9 is not a formula.
    "svg.fonttype": "none",  # The browser has fonts for every script.
    "svg.hashsalt": "maxmargin",
    "font.sans-serif": ["DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def figures(evaluation: Evaluation) -> list[tuple[str, str]]:
    plots: dict[str, Callable[[Any, Evaluation], None]]
    if isinstance(evaluation.target, NumericTarget):
        plots = {"Predicted against true values": _agreement, "Residuals": _residuals}
    elif len(evaluation.decisions) == len(evaluation.predicted):
        plots = {"Decision function": _decisions}
    else:
        plots = {"Classes that are missed most often": _misses}
    return [(title, _image(plot, evaluation)) for title, plot in plots.items()]


def _image(plot: Callable[[Any, Evaluation], None], evaluation: Evaluation) -> str:
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure, file = Figure((5, 3.4), layout="constrained"), io.BytesIO()
        plot(figure.subplots(), evaluation)
        figure.savefig(file, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"


def _short(label: str) -> str:
    return printable(label if len(label) <= _LONGEST_LABEL else f"{label[:_LONGEST_LABEL]}…")


def _in_units(evaluation: Evaluation) -> tuple[np.ndarray, np.ndarray]:
    assert evaluation.target is not None
    return evaluation.target.decode(evaluation.truth), evaluation.target.decode(
        evaluation.predicted
    )


def _agreement(ax: Any, evaluation: Evaluation) -> None:
    truth, predicted = _in_units(evaluation)
    shown = np.random.default_rng(0).permutation(len(truth))[:_MOST_POINTS]
    ax.plot(truth[shown], predicted[shown], ".", color=_BLUE, alpha=0.4, markeredgewidth=0)
    ax.axline((truth[0], truth[0]), slope=1, color=_GREY, linewidth=1)
    sample = f" ({len(shown):,} random rows)" if len(shown) < len(truth) else ""
    ax.locator_params("x", nbins=_TICKS)
    ax.set(xlabel=f"true{sample}", ylabel="predicted")


def _residuals(ax: Any, evaluation: Evaluation) -> None:
    truth, predicted = _in_units(evaluation)
    ax.hist(truth - predicted, bins=40, color=_BLUE)
    ax.axvline(0, color=_GREY, linewidth=1)
    ax.locator_params("x", nbins=_TICKS)
    ax.set(xlabel="true minus predicted", ylabel="rows")


def _decisions(ax: Any, evaluation: Evaluation) -> None:
    edges = np.histogram_bin_edges(evaluation.decisions, 40)
    if isinstance(evaluation.target, ClassTarget) and len(evaluation.target.labels) == 2:
        for number, colour in enumerate((_BLUE, _ORANGE)):
            label = f"true: {_short(evaluation.target.labels[number])}"
            values = evaluation.decisions[evaluation.truth == number]
            ax.hist(values, edges, color=colour, alpha=0.6, label=label)
        ax.legend(frameon=False)
    else:
        ax.hist(evaluation.decisions, edges, color=_BLUE)
    ax.axvline(0, color=_GREY, linewidth=1)
    ax.set(xlabel="score (the prediction changes at 0)", ylabel="rows")


def _misses(ax: Any, evaluation: Evaluation) -> None:
    assert isinstance(evaluation.target, ClassTarget)
    labels = evaluation.target.labels
    counts = evaluation.confusion()[: len(labels)]
    present = np.flatnonzero(counts.sum(axis=1))
    missed = 100 * (1 - counts.diagonal()[present] / counts.sum(axis=1)[present])
    worst = np.argsort(missed, kind="stable")[-_MOST_BARS:]
    ax.barh(range(len(worst)), missed[worst], color=_ORANGE)
    ax.set_yticks(range(len(worst)), [_short(labels[number]) for number in present[worst]])
    ax.set(xlabel="rows given another class, %", xlim=(0, None))
