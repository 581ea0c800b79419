"""A model's answers on rows that it was not fitted on, and the scores that they earn."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from maxmargin._streamed import Streamed, in_parts
from maxmargin._types import Data, Indices
from maxmargin.cli.folds import deal_folds
from maxmargin.cli.models import Predictor, fitted
from maxmargin.tables.encode.columns import ClassTarget, Findings, NumericTarget
from maxmargin.tables.encode.encoding import TableEncoding
from maxmargin.tables.table import Table
from maxmargin.training.recipe import Recipe

FOLDS = 5
#: With more rows than this, one fold is a large enough sample.
_MOST_ROWS_FOR_ALL_FOLDS = 5000

Target = ClassTarget | NumericTarget | None


@dataclass(frozen=True)
class Evaluation:
    """Targets and predictions are as the estimator has them: class numbers, or scaled values."""

    #: Which rows these are.
    source: str
    target: Target
    #: A label that training never saw is -1.
    truth: np.ndarray
    predicted: np.ndarray
    #: The decision function, where it is one number for a row. Otherwise empty.
    decisions: np.ndarray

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


def examples(encoding: TableEncoding, table: Table, findings: Findings) -> tuple[Data, np.ndarray]:
    """Features and targets. Novelty detection has no targets, and ignores these zeros."""
    if encoding.target is None:
        return encoding.features(table, findings), np.zeros(len(table))
    return encoding.labelled(table, findings)


def answers(
    predictor: Predictor, X: Data, y: np.ndarray, *, decisions: bool
) -> tuple[np.ndarray, ...]:
    classes = predictor.model.classes
    has_one = predictor.has_scores and (classes is None or len(classes) == 2)
    return y, predictor.predict(X), predictor.decision(X) if decisions and has_one else np.empty(0)


def example_lines(encoding: TableEncoding, table: Table) -> Indices:
    """Where in the file each of the `examples` is."""
    lines = np.array(table.lines)
    return lines if encoding.target is None else lines[encoding.target.encode(table, Findings())[1]]


def strata(y: np.ndarray, target: Target) -> np.ndarray:
    return y if isinstance(target, ClassTarget) else np.zeros(len(y))


def validate(
    recipe: Recipe, X: Data, y: np.ndarray, target: Target, seed: int, *, decisions: bool
) -> Evaluation:
    """Fit without some of the rows, and predict those."""
    recipe, n_folds = recipe.but(checkpoint=None, probability=False), min(FOLDS, len(y))
    running = recipe.parameters
    folds = deal_folds(strata(y, target), n_folds, seed)
    is_small, parts = len(y) <= _MOST_ROWS_FOR_ALL_FOLDS, []
    for fold in range(n_folds if is_small else 1):
        held = folds == fold
        if isinstance(X, Streamed):
            model, batches = fitted(recipe, X, y, 1.0 * ~held), in_parts(X, np.flatnonzero(held))
        else:
            model, batches = fitted(recipe, X[~held], y[~held]), iter([(slice(None), X[held])])
        predictor = Predictor.on(model, running["n_jobs"], running.get("device", "cpu"))
        truth = y[held]
        parts += [answers(predictor, rows, truth[at], decisions=decisions) for at, rows in batches]
    source = f"{n_folds}-fold cross-validation" if is_small else "a held-out fifth of the rows"
    return Evaluation.join(source, target, parts)
