"""A model's scores on rows that it was not fitted on.

`evaluate` scores one model on new rows, and `validate` fits one for each split of a table.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy

from maxmargin._arrays import in_parts
from maxmargin._types import Data, Floats, Indices
from maxmargin.model.predictor import Predictor
from maxmargin.tables.encode.columns import ClassTarget, NumericTarget
from maxmargin.tables.encode.encoding import TableEncoding, Target
from maxmargin.tables.examples import Examples, join_labels
from maxmargin.validation.curves import Curves
from maxmargin.validation.duplicates import DuplicateFinder, are_whole, effective_sample_size
from maxmargin.validation.splits import Splitter, ValidationScheme, predict_held_out

#: Log-loss raises a smaller probability to this, as scikit-learn's does, to stay finite.
_LEAST_PROBABILITY = np.finfo(float).eps
#: The areas under the curves, by their JSON keys, which are also their names in `Curves`.
AREAS = ("roc_auc", "average_precision")


class Predictions(NamedTuple):
    """What a model says of some rows, as `Evaluation` holds it."""

    predicted: np.ndarray
    decisions: Floats | None = None
    probabilities: Floats | None = None


@dataclass(frozen=True)
class Evaluation:
    """The true and predicted values of held-out rows.

    Both are as the estimator sees them: class numbers, or scaled targets.
    """

    #: A description of the rows, for the user.
    source: str
    target: Target
    #: A label that training never saw is -1. In novelty detection a normal row is 1 and an outlier
    #: -1, or all are 0 if there are no labels.
    truth: np.ndarray
    predicted: np.ndarray
    #: The decision function, if the model has one and no probabilities. It has a column for each
    #: label, or one in novelty detection.
    decisions: Floats | None = None
    #: The probabilities, if the model has them, with a column for each label.
    probabilities: Floats | None = None
    #: The sample weights.
    weight: Floats | None = None
    #: Group ids. The rows of a group count as one independent observation.
    groups: Indices | None = None
    #: In a frequency table, where a row stands for many observations: the weight of one.
    count_weight: float | None = None
    #: The number of table rows, if those of a frequency table were split among the folds.
    n_table_rows: int | None = None

    @cached_property
    def weights(self) -> Floats:
        """The sample weights, or ones if there are none."""
        return np.ones(len(self.truth)) if self.weight is None else self.weight

    @cached_property
    def fractions(self) -> Floats:
        """Each row's fraction of the total weight."""
        return self.weights / self.weights.sum()

    def sizes(self) -> dict[str, float]:
        """Return the number of rows, and their total weight if they have weights."""
        rows: dict[str, float] = {"rows": self.n_table_rows or len(self.truth)}
        return (
            rows
            if self.weight is None
            else rows | {"weight": _integers_if_whole(self.weight.sum()).item()}
        )

    def mean(self, values: np.ndarray) -> float:
        """Return the weighted mean of `values`, which has one for each row."""
        return float(np.average(values, weights=self.weight))

    def scores(self) -> dict[str, float]:
        """Return the task's metrics, by their JSON keys."""
        if self.target is None:
            rates = {name: self._mean_among(*each) for name, each in self.alarms().items()}
            return rates | self._areas()
        if isinstance(self.target, NumericTarget):
            errors = self.predicted - self.truth
            square, spread = (
                self.mean(errors**2),
                self.mean((self.truth - self.mean(self.truth)) ** 2),
            )
            return {
                "r2": 1 - square / spread if np.ptp(self.truth) and spread else np.nan,
                "root_mean_squared_error": float(np.sqrt(square) * self.target.scale),
                "mean_absolute_error": self.mean(np.abs(errors)) * self.target.scale,
            }
        right = self.truth == self.predicted
        classes = np.unique(self.truth, return_inverse=True)[1]
        totals = np.bincount(classes, self.weights)
        scores = {
            "accuracy": self.mean(right),
            "balanced_accuracy": float(
                np.mean(np.bincount(classes, self.weights * right) / totals)
            ),
            "commonest_class_share": float(totals.max() / totals.sum()),
        }
        if self.probabilities is not None:
            scores["log_loss"] = self.mean(self.log_losses())
        return scores | self._areas()

    def constant_scores(self) -> dict[str, float]:
        """Return, for those metrics that compare models, the score of the best constant answer."""
        if isinstance(self.target, NumericTarget):
            median = np.quantile(self.truth, 0.5, weights=self.weights, method="inverted_cdf")
            spread = self.mean((self.truth - self.mean(self.truth)) ** 2)
            return {
                "r2": 0.0 if np.ptp(self.truth) and spread else np.nan,
                "root_mean_squared_error": math.sqrt(spread) * self.target.scale,
                "mean_absolute_error": self.mean(np.abs(self.truth - median)) * self.target.scale,
            }
        scores = {}
        labels, classes = np.unique(self.truth, return_inverse=True)
        shares = np.bincount(classes, self.fractions)
        if self.target is not None:
            scores = {"accuracy": float(shares.max()), "balanced_accuracy": 1 / len(labels)}
        if self.probabilities is not None:
            scores["log_loss"] = float(shares @ np.log(1 / shares))
        if positives := self.positives():
            prevalence = float(shares[np.isin(labels, positives)].mean())
            scores |= {"roc_auc": 0.5, "average_precision": prevalence}
        return scores

    def alarms(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return a detector's rates, each as masks of the rows that it counts and is taken over."""
        is_flagged, is_outlier = self.predicted < 0, self.truth < 0
        rates = {"outlier_share": (is_flagged, np.ones(len(is_flagged), bool))}
        if self.truth.any():
            rates["false_alarm_rate"] = is_flagged, ~is_outlier
            rates["recall"] = is_flagged, is_outlier
            rates["precision"] = is_outlier, is_flagged
        return rates

    def _mean_among(self, values: np.ndarray, rows: np.ndarray) -> float:
        return float(np.average(values[rows], weights=self.weights[rows])) if rows.any() else np.nan

    def log_losses(self) -> Floats:
        """Return minus the logarithm of the probability of each row's own label."""
        assert self.probabilities is not None
        own = self.probabilities[np.arange(len(self.truth)), self.truth] * (self.truth >= 0)
        return -np.log(own.clip(_LEAST_PROBABILITY, 1))

    @property
    def confidences(self) -> Floats | None:
        """What ranks the rows for each label: the probabilities, or else the decision function."""
        return self.decisions if self.probabilities is None else self.probabilities

    def positives(self) -> list[int]:
        """Return the values of `truth` that have curves: the outliers', or the classes that occur.

        Of two classes, only the second has them.
        """
        if self.confidences is None or not np.ptp(self.truth):
            return []
        if self.target is None:
            return [-1]
        count = self.confidences.shape[1]
        return np.intersect1d(self.truth, range(count == 2, count)).tolist()

    def curves(self) -> Iterator[Curves]:
        """Yield the curves of each of `positives` against all other rows."""
        for number in self.positives():
            assert self.confidences is not None
            scores = -self.confidences[:, 0] if self.target is None else self.confidences[:, number]
            yield Curves.of(scores, self.truth == number, self.weights)

    def _areas(self) -> dict[str, float]:
        """Return the areas under the curves, as means over the classes, if there is a ranking."""
        if self.confidences is None or (self.target is None and not self.truth.any()):
            return {}
        areas = [[getattr(each, name) for name in AREAS] for each in self.curves()]
        means = np.mean(areas or [[np.nan] * len(AREAS)], axis=0)
        return dict(zip(AREAS, means.tolist(), strict=True))

    def confusion(self) -> np.ndarray:
        """Return the weighted confusion matrix, true by predicted.

        A last row holds any labels that training never saw.
        """
        assert isinstance(self.target, ClassTarget)
        n_classes = len(self.target.labels)
        totals = np.zeros((n_classes + (self.truth < 0).any(), n_classes))
        np.add.at(totals, (self.truth, self.predicted), self.weights)
        return _integers_if_whole(totals)

    def variance_of_mean(self, values: np.ndarray, rows: Any = slice(None)) -> float:
        """Return the cluster-robust variance of the weighted mean of `values`, given for `rows`."""
        weights = self.weights[rows]
        fractions = weights / weights.sum()
        deviations = values - fractions @ values
        if self.count_weight is not None:
            return float(fractions @ deviations**2 * self.count_weight / weights.sum())
        terms = fractions * deviations
        terms = terms if self.groups is None else np.bincount(self.groups[rows], terms)
        return float(np.square(terms).sum())

    def n_observations(self, rows: Any = slice(None)) -> float:
        """Return Kish's effective sample size of `rows`, with each group as one observation."""
        groups = None if self.groups is None else self.groups[rows]
        return effective_sample_size(self.weights[rows], groups, self.count_weight)

    def n_effective(self, hits: np.ndarray, rows: Any = slice(None)) -> float:
        """Return the effective sample size for the proportion of `hits` among `rows`.

        That many independent rows would estimate the proportion with the same variance.
        """
        if self.groups is None or hits.all() or not hits.any():
            return self.n_observations(rows)
        fractions = self.weights[rows] / self.weights[rows].sum()
        proportion, variance = fractions @ hits, self.variance_of_mean(hits, rows)
        # A group's rows are worth at least one observation, and at most one each.
        most = 1 / (fractions @ fractions)
        found = proportion * (1 - proportion) / variance if variance else most
        return float(np.clip(found, self.n_observations(rows), most))

    @cached_property
    def inflation(self) -> float:
        """The factor that corrects a variance estimated from few groups, by Student's t at 95%."""
        if self.groups is None:
            return 1.0
        count = max(self.n_observations(), 2)
        ratio = scipy.special.stdtrit(count - 1, 0.975) / scipy.special.ndtri(0.975)
        return float(ratio**2 * count / (count - 1))

    def facts(self) -> dict[str, Any]:
        """Return the evaluation as JSON data."""
        facts = {"source": self.source, **self.sizes(), "scores": self.scores()}
        facts["constant_scores"] = self.constant_scores()
        if isinstance(self.target, ClassTarget):
            facts |= {"labels": list(self.target.labels), "confusion": self.confusion().tolist()}
        return facts


def _integers_if_whole(totals: Any) -> Any:
    """Return `totals` as integers if all are whole, and otherwise unchanged."""
    return totals.astype(np.int64) if are_whole(totals) else totals


def evaluate(
    predictor: Predictor,
    encoding: TableEncoding,
    source: str,
    batches: Iterable[Examples],
    *,
    in_detail: bool,
) -> Evaluation:
    """Predict the `batches`, which must hold some rows, and keep none of their features.

    `in_detail` also finds the duplicates, which widen the confidence intervals of a report.
    """
    finder, parts, labels = DuplicateFinder.for_table(encoding), [], []
    for examples in batches:
        parts.append(predictions_of(predictor, encoding.target, examples.X))
        labels.append(examples._replace(X=None))
        if in_detail:
            finder.add(examples.X, examples.y)
    _, y, weight, groups = join_labels(labels)
    groups, count_weight = finder.dependence(y, weight, groups) if in_detail else (groups, None)
    return Evaluation(source, encoding.target, y, *_joined(parts), weight, groups, count_weight)


def validate(
    splitter: Splitter,
    scheme: ValidationScheme,
    fit: Callable[[np.ndarray], Callable[[Data], Predictions]],
) -> tuple[Evaluation, Indices]:
    """Fit and predict each split. Return the evaluation, and its rows in `splitter.observations`.

    `fit` takes a mask of the observations to fit on, and returns a function that predicts rows.
    """

    def predict(train: np.ndarray, test: Indices) -> Iterator[Predictions]:
        batches = (batch for _, batch in in_parts(splitter.observations.examples.X, test))
        return map(fit(train), batches)

    rows, parts = predict_held_out(scheme.splits, predict)
    return held_out_evaluation(splitter, scheme.source, rows, _joined(parts)), rows


def held_out_evaluation(
    splitter: Splitter, source: str, rows: Indices, predictions: Predictions
) -> Evaluation:
    """Return the evaluation of the `predictions` for these rows of `splitter.observations`."""
    (_, y, weight, groups), _, table_rows, count_weight = splitter.observations
    return Evaluation(
        source,
        splitter.encoding.target,
        y[rows],
        *predictions,
        weight=None if weight is None else weight[rows],
        groups=None if groups is None or count_weight else groups[rows],
        count_weight=count_weight,
        n_table_rows=None if table_rows is None else len(np.unique(table_rows[rows])),
    )


def predictions_of(predictor: Predictor, target: Target, X: Data) -> Predictions:
    """Return the predictions for a batch of rows, and the probabilities or else any scores."""

    def by_label(values: np.ndarray, absent: float) -> np.ndarray:
        """Give each label a column, filled with `absent` for a class that a fold's model lacks."""
        if not isinstance(target, ClassTarget):
            return values[:, None]
        spread = np.full((X.shape[0], len(target.labels)), absent)
        spread[:, predictor.model.classes] = values if values.ndim == 2 else np.c_[-values, values]
        return spread

    if predictor.has_probabilities:
        probabilities = predictor.probabilities(X)
        predicted = predictor.predict(X, probabilities)
        return Predictions(predicted, probabilities=by_label(probabilities, 0.0))
    decisions = by_label(predictor.decision(X), -np.inf) if predictor.has_scores else None
    return Predictions(predictor.predict(X), decisions)


def _joined(parts: list[Predictions]) -> Predictions:
    fields = zip(*parts, strict=True)
    joined: Any = (None if own[0] is None else np.concatenate(own) for own in fields)
    return Predictions(*joined)
