"""The HTML report on a model: one self-contained page without scripts, its charts as SVG images.

Importing this module needs matplotlib.
"""

import base64
import io
import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jinja2
import numpy as np
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from maxmargin._atomic import atomic_write
from maxmargin._charts import BLUE, GRAY, ORANGE, draw_bars, draw_grid, shortened
from maxmargin._idioms import printable
from maxmargin._types import Floats
from maxmargin.formats.bundle import Search
from maxmargin.reports.summary import SHOWN, Ranking, Summary, rankings, title_of
from maxmargin.tables.cells import quote, quote_some
from maxmargin.tables.encode.columns import ClassTarget, NumericTarget
from maxmargin.validation.estimates import by_class, estimates, proportion_of
from maxmargin.validation.scores import Evaluation

#: A larger confusion matrix could not be read, so its largest errors are listed instead.
_MAX_CLASSES = 30
#: About the most points in a scatter plot or a curve, which keeps the page small.
_MAX_POINTS = 2000
#: The most ROC curves that one chart can show legibly.
_MAX_CURVES = 6
#: The most bins in a calibration curve.
_MAX_BINS = 10
#: The fewest rows for each such bin on average, since smaller bins show mostly noise.
_MIN_ROWS_PER_BIN = 20
#: The most intervals between x ticks. With more, labels such as −300000 overlap.
_TICKS = 5
#: The marker area for a row of average weight, in square points.
_POINT_AREA = 9
#: A heavy row's marker has at most this many times that area, so that it hides no others.
_LARGEST_POINT = 30
#: The matplotlib settings. A fixed hash salt makes the page reproducible.
_STYLE = {
    "text.parse_math": False,  # A label such as $5 to $9 is not a formula.
    "svg.fonttype": "none",  # The browser has fonts for every script.
    "svg.hashsalt": "maxmargin",
    "font.sans-serif": ["DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def write_report(
    path: str, model_name: str, summary: Summary, *, shows_encoding: bool = True
) -> None:
    """Render `summary` with the template page.html, and write it to `path`."""
    sections, evaluation = summary.sections(), summary.evaluation
    certificate = sections.pop() if sections[-1].title in ("Certificate", "Compression") else None
    sections = [each for each in sections if shows_encoding or each.title != "Data"]
    charts = [chart for each in rankings(summary.bundle) for chart in _ranking_charts(each)]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(
        amount=_amount,
        name=os.path.basename(model_name),
        purpose=_purpose(summary),
        scores=evaluation and _scores(evaluation),
        shuffled=summary.shuffled and _cards(summary.shuffled),
        score_charts=_evaluation_charts(evaluation) if evaluation else [],
        column_charts=charts,
        search=summary.search and _search_chart(summary.search),
        sections=sections,
        certificate=certificate,
    )
    with atomic_write(path) as file:
        file.write(page.encode())


def _purpose(summary: Summary) -> str:
    """Return the report's opening sentences: what the model predicts, and from what."""
    encoding = summary.bundle.encoding
    assert encoding is not None
    count, target = len(encoding.column_names), encoding.target
    source = f"{count:,} columns" if count > 1 else quote(encoding.column_names[0])
    if isinstance(target, ClassTarget):
        labels = quote_some(list(target.labels), 5)
        task = f"Predicts {quote(target.name)}, which is one of {labels}, from {source}."
    elif isinstance(target, NumericTarget):
        task = f"Predicts the number {quote(target.name)} from {source}."
    else:
        task = f"Detects outliers from {source}."
    rows = summary.model().get("training_rows")
    return f"{task} It was fitted on {rows:,} rows." if rows else task


def _cards(evaluation: Evaluation) -> dict[str, Any]:
    """Return the template's data for the headline metrics and their confidence intervals."""
    constants = evaluation.constant_scores()
    return {
        "source": evaluation.source,
        "weight": None,
        **evaluation.sizes(),
        "cards": [
            (title_of(name), each, each.formatted(constants[name]) if name in constants else "")
            for name, each in estimates(evaluation).items()
        ],
    }


def _amount(total: float) -> str:
    """Format a number of rows or a total weight."""
    return f"{total:,.0f}" if total >= 1000 or total == int(total) else f"{total:.4g}"


def _scores(evaluation: Evaluation) -> dict[str, Any]:
    """Return the template's data for all metrics, with those by class and the confusion matrix."""
    found: dict[str, Any] = _cards(evaluation) | {"classes": []}
    if not isinstance(evaluation.target, ClassTarget):
        return found
    counts, labels, classes = evaluation.confusion(), evaluation.target.labels, by_class(evaluation)
    found |= {"labels": labels, "classes": classes, "matrix": counts.tolist(), "confusions": []}
    if len(labels) > _MAX_CLASSES:
        errors = [(counts[i, j], i, j) for i, j in zip(*counts.nonzero(), strict=True) if i != j]
        found |= {"matrix": None, "confusions": sorted(errors, reverse=True)[:_MAX_CLASSES]}
    return found


class Chart(NamedTuple):
    """A chart with its title and caption. `image` is a data URI."""

    title: str
    caption: str
    image: str


def _chart(title: str, caption: str, draw: Callable[[Any], None], height: float = 3.4) -> Chart:
    """Call `draw` on new axes, and return the result as an SVG chart."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure, file = Figure((5, height), layout="constrained"), io.BytesIO()
        draw(figure.subplots())
        figure.savefig(file, format="svg", metadata={"Date": None})
    image = f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
    return Chart(title, caption, image)


def _evaluation_charts(evaluation: Evaluation) -> list[Chart]:
    """Return the charts of the held-out predictions that suit the task."""
    charts: list[tuple[str, str, Callable[[Any, Any], None]]]
    if isinstance(evaluation.target, NumericTarget):
        charts = [
            (
                "Predicted against true values",
                "A perfect model would be on the line.",
                _predicted_against_true,
            ),
            ("Residuals", "The true value minus the predicted value.", _residuals),
        ]
    elif evaluation.target is None:
        charts = [("Decision function", "Rows left of the line are outliers.", _decisions)]
        if evaluation.positives():
            charts.append(("ROC curve", "As the threshold varies. An AUC of 0.5 is chance.", _roc))
    else:
        roc_caption = (
            "Each class against the rest, as the threshold varies. An AUC of 0.5 is chance."
        )
        reliability = (
            "Calibrated probabilities lie on the diagonal. Bars are 95% confidence intervals."
        )
        if evaluation.probabilities is None:
            reliability = "The observed frequency at each score. The model gives no probabilities."
        charts = [("ROC curve", roc_caption, _roc), ("Calibration", reliability, _calibration)]
        if len(evaluation.target.labels) == 2:
            title = "Decision function" if evaluation.probabilities is None else "Probabilities"
            charts.append((title, "Their distribution in each class.", _decisions))
    return [_chart(title, caption, partial(draw, evaluation)) for title, caption, draw in charts]


def _ranking_charts(ranking: Ranking) -> list[Chart]:
    """Return a bar chart of `ranking` for each output that it shows."""
    names = list(map(printable, ranking.names))
    height = 0.7 + 0.22 * min(len(names), SHOWN)
    cut = f" These are the largest {SHOWN} of {len(names):,}." if len(names) > SHOWN else ""

    def draw(values: Floats, ax: Any) -> None:
        draw_bars(ax, names, values, SHOWN, rest=False)
        if ranking.is_logarithmic:
            ax.set_xscale("log")
            ax.xaxis.set(
                major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter()
            )

    return [
        _chart(
            f"{ranking.title} for {output}" if output else ranking.title,
            ranking.meaning + cut,
            partial(draw, values),
            height,
        )
        for output, values in ranking.shown()
    ]


def _search_chart(search: Search) -> Chart:
    """Return the heat map of a grid search's scores."""
    caption = (
        "Each square is a parameter setting that was tried. The star marks the chosen one, and a "
        "dot one that was dropped after a trial on part of the data."
    )
    draw = partial(draw_grid, results=search.results, best=search.best_index)
    return _chart("Grid search", caption, draw)


def _label(evaluation: Evaluation, number: int) -> str:
    """Return the label of class `number`, shortened and escaped for display."""
    if evaluation.target is None:
        return "outlier" if number < 0 else "normal"
    assert isinstance(evaluation.target, ClassTarget)
    return printable(shortened(evaluation.target.labels[number]))


def _count_label(evaluation: Evaluation) -> str:
    """Return the y label of a histogram: "rows", or "weight" if the rows have weights."""
    return "rows" if evaluation.weight is None else "weight"


def _in_units(evaluation: Evaluation) -> tuple[np.ndarray, np.ndarray]:
    """Return the true and predicted values in the target's original units."""
    assert evaluation.target is not None
    decode = evaluation.target.decode
    return decode(evaluation.truth), decode(evaluation.predicted)


def _predicted_against_true(evaluation: Evaluation, ax: Any) -> None:
    """Draw predicted against true values, for a weighted sample of the rows if there are many."""
    truth, predicted = _in_units(evaluation)
    random, weights = np.random.default_rng(0), evaluation.weights
    shown = (random.exponential(size=len(truth)) / weights).argsort()[:_MAX_POINTS]
    # A sample favors the heavy rows already. Otherwise a point's area shows its weight.
    areas = weights[shown] / weights.mean() if len(shown) == len(truth) else np.ones(len(shown))
    sizes = _POINT_AREA * areas.clip(max=_LARGEST_POINT)
    ax.scatter(truth[shown], predicted[shown], sizes, BLUE, alpha=0.4, linewidths=0)
    ax.axline((truth[0], truth[0]), slope=1, color=GRAY, linewidth=1)
    sample = f" ({len(shown):,} random rows)" if len(shown) < len(truth) else ""
    ax.locator_params("x", nbins=_TICKS)
    ax.set(xlabel=f"true value{sample}", ylabel="predicted value")


def _residuals(evaluation: Evaluation, ax: Any) -> None:
    """Draw a histogram of the residuals."""
    truth, predicted = _in_units(evaluation)
    ax.hist(truth - predicted, bins=40, weights=evaluation.weight, color=BLUE)
    ax.axvline(0, color=GRAY, linewidth=1)
    ax.locator_params("x", nbins=_TICKS)
    ax.set(xlabel="residual (true minus predicted)", ylabel=_count_label(evaluation))


def _decisions(evaluation: Evaluation, ax: Any) -> None:
    """Draw a histogram of the scores or probabilities, for each of two classes or for all rows."""
    assert evaluation.confidences is not None
    scores = evaluation.confidences[:, -1]
    edges = np.histogram_bin_edges(scores, 40)
    if evaluation.target is None and not evaluation.truth.any():
        ax.hist(scores, edges, weights=evaluation.weight, color=BLUE)
    else:
        numbers = (1, -1) if evaluation.target is None else (0, 1)
        for number, color in zip(numbers, (BLUE, ORANGE), strict=True):
            label = f"true: {_label(evaluation, number)}"
            weights = evaluation.weights * (evaluation.truth == number)
            ax.hist(scores, edges, weights=weights, color=color, alpha=0.6, label=label)
        ax.legend()
    if evaluation.probabilities is None:
        ax.axvline(0, color=GRAY, linewidth=1)
        ax.set_xlabel("decision function (the threshold is 0)")
    else:
        ax.set_xlabel(f"probability of {_label(evaluation, 1)}")
    ax.set_ylabel(_count_label(evaluation))


def _roc(evaluation: Evaluation, ax: Any) -> None:
    """Draw one-vs-rest ROC curves. With many classes, draw those with the smallest AUC."""
    numbered = zip(evaluation.positives(), evaluation.curves(), strict=True)
    curves = [(each.roc_auc, number, *each.roc()) for number, each in numbered]
    for area, number, fpr, tpr in sorted(curves)[:_MAX_CURVES]:
        step = -(-len(fpr) // _MAX_POINTS)
        label = f"AUC {area:.3f}: {_label(evaluation, number)}"
        ax.plot([*fpr[::step], 1], [*tpr[::step], 1], label=label)
    ax.plot([0, 1], [0, 1], color=GRAY, linewidth=1, linestyle=":")
    if curves:
        hardest = f"the {_MAX_CURVES} classes of lowest AUC" if len(curves) > _MAX_CURVES else None
        ax.legend(loc="lower right", title=hardest)
    ax.set(xlabel="false positive rate", ylabel="true positive rate")


def _calibration(evaluation: Evaluation, ax: Any) -> None:
    """Draw a reliability diagram: observed frequency against predicted probability or score.

    With two classes it is for the positive class, and with more for each row's predicted class.
    """
    has_probabilities, values = evaluation.probabilities is not None, evaluation.confidences
    assert values is not None
    if values.shape[1] == 2:
        confidences, hits = values[:, 1], evaluation.truth == 1
        subject, outcome = _label(evaluation, 1), f"fraction of positives ({_label(evaluation, 1)})"
    else:
        confidences = values[np.arange(len(values)), evaluation.predicted]
        hits = evaluation.truth == evaluation.predicted
        subject, outcome = "the predicted class", "fraction correct"
    _draw_bins(ax, evaluation, confidences, hits)
    if has_probabilities:
        ax.plot([0, 1], [0, 1], color=GRAY, linewidth=1, linestyle=":")
    kind = "probability" if has_probabilities else "score"
    ax.set(xlabel=f"{kind} of {subject}", ylabel=outcome, ylim=(-0.03, 1.03))


def _draw_bins(ax: Any, evaluation: Evaluation, confidences: Floats, hits: np.ndarray) -> None:
    """Draw the fraction of `hits`, with a 95% interval, in quantile bins of `confidences`."""
    count, weights = (
        int(np.clip(len(confidences) // _MIN_ROWS_PER_BIN, 1, _MAX_BINS)),
        evaluation.weights,
    )
    edges = np.quantile(
        confidences, np.arange(1, count) / count, weights=weights, method="inverted_cdf"
    )
    # Equal values stay in one bin, or the curve would depend on the order of the rows.
    bins = edges.searchsorted(confidences)
    members = [bins == each for each in np.unique(bins)]
    fractions, low, high = np.transpose([proportion_of(evaluation, hits, own) for own in members])
    middles = [np.average(confidences[own], weights=weights[own]) for own in members]
    ax.errorbar(
        middles, fractions, np.abs([fractions - low, high - fractions]), marker="o", color=BLUE
    )
