"""A model's answers on rows that it was not fitted on, and the scores that they earn."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from maxmargin._streamed import Streamed, in_parts
from maxmargin._types import Data, Indices
from maxmargin.cli.models import Predictor, fitted
from maxmargin.cli.table.examples import Examples, Target
from maxmargin.formats.bundle import Bundle
from maxmargin.tables.encode.columns import ClassTarget, NumericTarget

#: With more rows than this, one fold is a large enough sample.
_MOST_ROWS_FOR_ALL_FOLDS = 5000


@dataclass(frozen=True)
class Evaluation:
    """Targets and predictions are as the estimator has them: class numbers, or scaled values."""

    #: Which rows these are.
    source: str
    target: Target
    #: A label that training never saw is -1.
    truth: np.ndarray
    predicted: np.ndarray
    #: For a report: the decision function and the probabilities, with a column for each label, or
    #: one in novelty detection. Otherwise they have no columns.
    decisions: np.ndarray
    probabilities: np.ndarray

    @classmethod
    def join(cls, source: str, target: Target, parts: list[tuple[np.ndarray, ...]]) -> "Evaluation":
        """From any number of `answers`."""
        return cls(source, target, *map(np.concatenate, zip(*parts, strict=True)))

    def scores(self) -> dict[str, float]:
        if self.target is None:
            return {"outlier_share": float(np.mean(self.predicted < 0))}
        if isinstance(self.target, NumericTarget):
            errors, spread = self.predicted - self.truth, self.truth.var()
            return {
                "r2": float(1 - np.mean(errors**2) / spread) if np.ptp(self.truth) else np.nan,
                "root_mean_squared_error": float(np.sqrt(np.mean(errors**2)) * self.target.scale),
                "mean_absolute_error": float(np.abs(errors).mean() * self.target.scale),
            }
        right = self.truth == self.predicted
        _, classes, sizes = np.unique(self.truth, return_inverse=True, return_counts=True)
        return {
            "accuracy": float(right.mean()),
            "balanced_accuracy": float(np.mean(np.bincount(classes, right) / sizes)),
            "commonest_class_share": float(sizes.max() / len(right)),
        }

    def confusion(self) -> Indices:
        """Counts by true class and predicted class. A last row holds any unseen labels."""
        assert isinstance(self.target, ClassTarget)
        n_classes = len(self.target.labels)
        counts = np.zeros((n_classes + (self.truth < 0).any(), n_classes), dtype=np.intp)
        np.add.at(counts, (self.truth, self.predicted), 1)
        return counts

    def facts(self) -> dict[str, Any]:
        facts = {"source": self.source, "rows": len(self.predicted), "scores": self.scores()}
        if isinstance(self.target, ClassTarget):
            facts |= {"labels": list(self.target.labels), "confusion": self.confusion().tolist()}
        return facts


def answers(
    predictor: Predictor, target: Target, X: Data, y: np.ndarray, *, in_detail: bool
) -> tuple[np.ndarray, ...]:
    def by_label(values: np.ndarray, absent: float) -> np.ndarray:
        """A fold's model may lack a rare class."""
        if not isinstance(target, ClassTarget):
            return values[:, None]
        spread = np.full((len(y), len(target.labels)), absent)
        spread[:, predictor.model.classes] = values if values.ndim == 2 else np.c_[-values, values]
        return spread

    decisions = probabilities = np.empty((len(y), 0))
    if in_detail and predictor.has_scores:
        decisions = by_label(predictor.decision(X), -np.inf)
    if in_detail and predictor.has_probabilities:
        probabilities = by_label(predictor.probabilities(X), 0.0)
    return y, predictor.predict(X), decisions, probabilities


def validate(
    bundle: Bundle, examples: Examples, seed: int, unscored: Indices | None, *, in_detail: bool
) -> Evaluation:
    """Fit without some of the rows, and predict those. `unscored` rows are only ever fitted."""
    assert bundle.encoding is not None
    recipe, target = bundle.recipe.but(checkpoint=None), bundle.encoding.target
    recipe = recipe if in_detail else recipe.but(probability=False)
    (X, y, _, weight, groups), folds = examples, examples.folds(target, seed)
    n_folds, running = int(folds.max()) + 1, recipe.parameters
    if unscored is not None:
        folds[unscored if groups is None else np.isin(groups, groups[unscored])] = -1
    is_small, parts = len(y) <= _MOST_ROWS_FOR_ALL_FOLDS, []
    for fold in np.unique(folds[folds >= 0])[: n_folds if is_small else 1]:
        held = folds == fold
        if isinstance(X, Streamed) or recipe.is_linear:  # weights of zero save a copy of the rows
            model = fitted(recipe, X, y, ~held * (1.0 if weight is None else weight))
        else:
            model = fitted(recipe, X[~held], y[~held], None if weight is None else weight[~held])
        predictor = Predictor.on(model, running["n_jobs"], running.get("device", "cpu"))
        truth, rows = y[held], np.flatnonzero(held)
        for at, batch in in_parts(X, rows) if X.ndim == 2 else [(slice(None), X[rows])]:
            parts.append(answers(predictor, target, batch, truth[at], in_detail=in_detail))
    kind = "rows" if groups is None else "groups"
    source = f"{n_folds}-fold cross-validation" if is_small else f"a held-out fifth of the {kind}"
    return Evaluation.join(source + " by groups" * (is_small and kind == "groups"), target, parts)
