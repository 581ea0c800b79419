"""95% confidence intervals for the scores of an `Evaluation`."""

import math
from typing import Any, NamedTuple

import numpy as np

from maxmargin._types import Indices
from maxmargin.tables.encode.columns import ClassTarget, NumericTarget
from maxmargin.validation.scores import AREAS, Evaluation

#: Standard errors on either side of a 95% interval.
_Z = 1.96


class ScoreEstimate(NamedTuple):
    """A metric and the ends of its 95% confidence interval."""

    value: float
    low: float
    high: float

    @property
    def shown(self) -> str:
        """The value as text."""
        return self.formatted(self.value)

    @property
    def interval(self) -> str:
        """The interval as text, or "" if it is undefined or has no width."""
        is_known = self.high > self.low
        return f"{self.formatted(self.low)} to {self.formatted(self.high)}" if is_known else ""

    def formatted(self, number: float) -> str:
        """Format `number`, leaving out the digits far below the interval's width."""
        if not math.isfinite(number):
            return "undefined"
        spread = (self.high - self.low) / 2
        if not 1e-9 < spread < 1e15:
            return f"{number:.3g}"
        digits = -math.floor(math.log10(spread / 3))
        return f"{round(number, digits) + 0.0:,.{max(digits, 0)}f}"


def proportion(hits: float, trials: float) -> ScoreEstimate:
    """Return hits / trials with Wilson's score interval, which is also valid near 0 and 1."""
    if not trials:
        return ScoreEstimate(math.nan, math.nan, math.nan)
    middle = (hits + _Z**2 / 2) / (trials + _Z**2)
    spread = _Z * math.sqrt(hits * (trials - hits) / trials + _Z**2 / 4) / (trials + _Z**2)
    return ScoreEstimate(hits / trials, max(middle - spread, 0.0), min(middle + spread, 1.0))


def proportion_of(
    evaluation: Evaluation, hits: np.ndarray, rows: Any = slice(None)
) -> ScoreEstimate:
    """Estimate the weighted proportion of `hits` among `rows`, from their effective sample size."""
    if not len(hits := hits[rows]):
        return proportion(0, 0)
    value = float(np.average(hits, weights=evaluation.weights[rows]))
    trials = evaluation.n_effective(hits, rows) / evaluation.inflation
    return proportion(value * trials, trials)._replace(value=value)


def _normal_interval(value: float, variance: float, least: float, most: float) -> ScoreEstimate:
    """Return `value` with its normal-approximation interval, clipped to [least, most]."""
    spread = _Z * math.sqrt(variance)
    return ScoreEstimate(value, max(value - spread, least), min(value + spread, most))


def estimates(evaluation: Evaluation) -> dict[str, ScoreEstimate]:
    """Return each metric of `Evaluation.scores` with its confidence interval."""
    scores, truth = evaluation.scores(), evaluation.truth
    if isinstance(evaluation.target, NumericTarget):
        return _regression_estimates(evaluation, scores, evaluation.target.scale)
    if evaluation.target is None:
        alarms = evaluation.alarms().items()
        rates = {name: proportion_of(evaluation, *masks) for name, masks in alarms}
        return rates | _ranking_estimates(evaluation, scores)
    right, members = truth == evaluation.predicted, _rows_by_value(truth)
    variance = 0.0
    for rows in members.values():
        count = evaluation.n_effective(right[rows], rows)
        # Add one success and one failure, so that a class with no errors has some variance.
        recall = (count * np.average(right[rows], weights=evaluation.weights[rows]) + 1) / (
            count + 2
        )
        variance += recall * (1 - recall) / count * evaluation.inflation / len(members) ** 2
    commonest = max(members, key=lambda label: evaluation.weights[members[label]].sum())
    return {
        "accuracy": proportion_of(evaluation, right),
        "balanced_accuracy": _normal_interval(scores["balanced_accuracy"], variance, 0, 1),
        "commonest_class_share": proportion_of(evaluation, truth == commonest),
    } | _ranking_estimates(evaluation, scores)


def _ranking_estimates(
    evaluation: Evaluation, scores: dict[str, float]
) -> dict[str, ScoreEstimate]:
    """Return log-loss and the areas under the curves, if `scores` has them, by the delta method."""
    influences = {"log_loss": evaluation.log_losses()} if "log_loss" in scores else {}
    if "roc_auc" in scores:
        totals = np.zeros((len(AREAS), len(evaluation.truth)))
        for each in evaluation.curves():
            totals += each.roc_auc_influence(), each.average_precision_influence()
        influences |= zip(AREAS, totals / max(len(evaluation.positives()), 1), strict=True)
    return {
        name: _normal_interval(
            scores[name],
            evaluation.inflation * evaluation.variance_of_mean(influence),
            0.0,
            1.0 if name in AREAS else math.inf,
        )
        for name, influence in influences.items()
    }


def _rows_by_value(values: np.ndarray) -> dict[int, Indices]:
    """Return the indices of the rows that have each distinct value."""
    distinct, counts = np.unique(values, return_counts=True)
    rows = np.split(values.argsort(kind="stable"), counts.cumsum()[:-1])
    return dict(zip(distinct.tolist(), rows, strict=True))


@np.errstate(all="ignore")
def _regression_estimates(
    evaluation: Evaluation, scores: dict[str, float], unit: float
) -> dict[str, ScoreEstimate]:
    """Return R², RMSE and MAE with confidence intervals from the delta method."""
    errors = unit * (evaluation.predicted - evaluation.truth)
    spreads = (unit * (evaluation.truth - evaluation.mean(evaluation.truth))) ** 2
    r2, root, _ = scores.values()
    limits = (-math.inf, 1.0), (0.0, math.inf), (0.0, math.inf)
    influences = (
        (errors**2 - (1 - r2) * spreads) / evaluation.mean(spreads),
        errors**2 / (2 * root),
        abs(errors),
    )
    return {
        name: _normal_interval(
            value, evaluation.inflation * evaluation.variance_of_mean(influence), *limit
        )
        for (name, value), influence, limit in zip(scores.items(), influences, limits, strict=True)
    }


class ClassScores(NamedTuple):
    """The precision and recall of the class with index `number`."""

    number: int
    #: The class's total weight: without weights, its number of rows.
    weight: float
    precision: ScoreEstimate
    recall: ScoreEstimate


def by_class(evaluation: Evaluation) -> list[ClassScores]:
    """Return the precision and recall of each class."""
    assert isinstance(evaluation.target, ClassTarget)
    right, none = evaluation.truth == evaluation.predicted, np.empty(0, np.intp)
    members, called = _rows_by_value(evaluation.truth), _rows_by_value(evaluation.predicted)
    return [
        ClassScores(
            number,
            float(evaluation.weights[members.get(number, none)].sum()),
            proportion_of(evaluation, right, called.get(number, none)),
            proportion_of(evaluation, right, members.get(number, none)),
        )
        for number in range(len(evaluation.target.labels))
    ]
