"""Scores with their uncertainty, which comes from having tested on only so many rows."""

import math
from typing import NamedTuple

import numpy as np

from maxmargin._types import Floats
from maxmargin.cli.table.evaluation import Evaluation
from maxmargin.tables.encode.columns import NumericTarget

#: Standard errors on either side of a 95% interval.
_Z = 1.96


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def shown(self) -> str:
        return self._spelled(self.value)

    @property
    def interval(self) -> str:
        is_known = self.high > self.low
        return f"{self._spelled(self.low)} to {self._spelled(self.high)}" if is_known else ""

    def _spelled(self, number: float) -> str:
        """With no digit far below the uncertainty."""
        if not math.isfinite(number):
            return "undefined"
        spread = (self.high - self.low) / 2
        if not 1e-9 < spread < 1e15:
            return f"{number:.3g}"
        digits = -math.floor(math.log10(spread / 3))
        return f"{round(number, digits) + 0.0:,.{max(digits, 0)}f}"


def proportion(hits: float, trials: float) -> Estimate:
    """Wilson's interval, which holds near 0 and 1 too."""
    if not trials:
        return Estimate(math.nan, math.nan, math.nan)
    middle = (hits + _Z**2 / 2) / (trials + _Z**2)
    spread = _Z * math.sqrt(hits * (trials - hits) / trials + _Z**2 / 4) / (trials + _Z**2)
    return Estimate(hits / trials, max(middle - spread, 0.0), min(middle + spread, 1.0))


def _around(value: float, error: float, least: float, most: float) -> Estimate:
    return Estimate(value, max(value - _Z * error, least), min(value + _Z * error, most))


def _error_of_mean(influences: Floats) -> float:
    return float(influences.std() / math.sqrt(max(len(influences) - 1, 1)))


def estimates(evaluation: Evaluation) -> dict[str, Estimate]:
    """For each of `Evaluation.scores`."""
    scores, count = evaluation.scores(), len(evaluation.predicted)
    if isinstance(evaluation.target, NumericTarget):
        return _of_regression(evaluation, scores, evaluation.target.scale)
    found = {name: proportion(value * count, count) for name, value in scores.items()}
    if (balanced := scores.get("balanced_accuracy")) is not None:
        _, classes, sizes = np.unique(evaluation.truth, return_inverse=True, return_counts=True)
        # A class with no errors is not certain either.
        recalls = (np.bincount(classes, evaluation.truth == evaluation.predicted) + 1) / (sizes + 2)
        error = math.sqrt((recalls * (1 - recalls) / sizes).sum()) / len(sizes)
        found["balanced_accuracy"] = _around(balanced, error, 0, 1)
    return found


@np.errstate(all="ignore")
def _of_regression(
    evaluation: Evaluation, scores: dict[str, float], unit: float
) -> dict[str, Estimate]:
    """By the delta method."""
    errors = unit * (evaluation.predicted - evaluation.truth)
    spreads = (unit * (evaluation.truth - evaluation.truth.mean())) ** 2
    r2, root, _ = scores.values()
    limits = (-math.inf, 1.0), (0.0, math.inf), (0.0, math.inf)
    influences = (
        (errors**2 - (1 - r2) * spreads) / spreads.mean(),
        errors**2 / (2 * root),
        abs(errors),
    )
    return {
        name: _around(value, _error_of_mean(influence), *limit)
        for (name, value), influence, limit in zip(scores.items(), influences, limits, strict=True)
    }


class ClassScores(NamedTuple):
    number: int
    rows: int
    precision: Estimate
    recall: Estimate


def by_class(evaluation: Evaluation) -> list[ClassScores]:
    counts = evaluation.confusion()
    rows, called = counts.sum(axis=1).tolist(), counts.sum(axis=0).tolist()
    return [
        ClassScores(at, rows[at], proportion(hits, called[at]), proportion(hits, rows[at]))
        for at, hits in enumerate(counts.diagonal().tolist())
    ]


def roc(scores: Floats, is_positive: np.ndarray) -> tuple[Floats, Floats]:
    """The shares of negatives and of positives that score at least each threshold, from the top."""
    levels = np.unique(-scores, return_inverse=True)[1]
    false, true = (
        np.append(0, np.bincount(levels, each).cumsum()) for each in (~is_positive, is_positive)
    )
    return false / false[-1], true / true[-1]
