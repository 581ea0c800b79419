"""Platt scaling: fits the sigmoids that turn scores into probabilities, many pairs at a time.

For each class pair, with scores f, weights w and p = σ(slope × f + shift), Newton's method with
backtracking solves

    minimize  −Σ wᵢ (tᵢ log pᵢ + (1 − tᵢ) log(1 − pᵢ)) + ½ (resolution × slope)²

The target t is (N₊ + 1) / (N₊ + 2) for a positive row and 1 / (N₋ + 2) for a negative one. The
weights, the penalty and a floor under the slope are additions to:

- Platt (1999), "Probabilistic outputs for support vector machines and comparisons to regularized
  likelihood methods".
- Lin, Lin and Weng (2007), "A note on Platt's probabilistic outputs for support vector machines".

A `Calibrator` does this as each pair is solved, with the scores that `held_out` finds. At
prediction, `model.pairwise_coupling` combines the pairs' probabilities.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from maxmargin._arrays import Segments, random_state_of
from maxmargin._native import engine
from maxmargin._types import Floats
from maxmargin.calibration.held_out import HeldOutScores, SolvedPairs, assign_folds
from maxmargin.formulations.base import RowSource, Task
from maxmargin.formulations.classification import Classification, wants_probabilities
from maxmargin.model import voting
from maxmargin.model.decision_rules import Vote
from maxmargin.model.fitted import FittedModel
from maxmargin.optim.control import Control

#: The folds' roughly solved scores are uncertain by this fraction of the margin, or of the scores'
#: spread if that is smaller.
_RESOLUTION = 0.1


class Outcomes(NamedTuple):
    """Which rows are of their pair's positive class, and their weights."""

    positive: np.ndarray
    weight: Floats
    pairs: Segments

    def as_counts(self) -> Outcomes:
        """Scale each pair's weights up to a mean of at least 1, lest the smoothing swamp them."""
        factors = np.maximum(1.0, self.pairs.lengths / self.pairs.sum(self.weight))
        return Outcomes(self.positive, self.weight * self.pairs.spread(factors), self.pairs)

    def label_smoothing(self) -> Floats:
        """Return how far Platt's smoothing moves each label: 1 / (its class's weight + 2)."""
        totals = self.pairs.sum(self.weight * np.array([self.positive, ~self.positive]))
        return 1 / (np.where(self.positive, *self.pairs.spread(totals)) + 2)

    def platt_targets(self) -> Floats:
        """Return Platt's targets: each row's smoothed probability of the positive class."""
        return np.abs(self.positive - self.label_smoothing())


#: A row of slopes and one of shifts. The positive class has σ(slope × score + shift).
Sigmoids = Floats


def log_loss(sigmoids: Sigmoids, scores: Floats, outcomes: Outcomes) -> Floats:
    """Return each pair's weighted cross-entropy against the true labels."""
    slope, shift = outcomes.pairs.spread(sigmoids)
    z = slope * scores + shift
    losses = np.maximum(z, 0) - outcomes.positive * z + np.log1p(np.exp(-np.abs(z)))
    return outcomes.pairs.sum(outcomes.weight * losses)


def platt_sigmoids(scores: Floats, outcomes: Outcomes, resolution: Floats) -> Sigmoids:
    """Fit each pair's increasing sigmoid to Platt's targets, in native/engine/bind_platt.cpp.

    A difference in score under `resolution` may be the solver's error, so the slope has a normal
    prior of deviation 1 / `resolution`.
    """
    _, weight, pairs = outcomes = outcomes.as_counts()
    targets, sigmoids = outcomes.platt_targets(), np.empty((2, len(pairs)))
    engine.fit_sigmoids(pairs.edges, scores, targets, weight, resolution**2, sigmoids)
    return sigmoids


class Calibration:
    """The fitted sigmoids of a classifier's class pairs."""

    def __init__(self, sigmoids: Sigmoids) -> None:
        #: A column for each pair: its sigmoid's slope and shift.
        self.sigmoids = sigmoids

    def applied_to(self, model: FittedModel[Vote]) -> FittedModel[Vote]:
        """Return the model with these sigmoids in its decision rule."""
        prob_a, prob_b = libsvm_parameters(self.sigmoids)
        rule = replace(model.decision_rule, slopes=prob_a, shifts=prob_b)
        return replace(model, decision_rule=rule)


def libsvm_parameters(sigmoids: Sigmoids) -> tuple[Floats, Floats]:
    """Return LIBSVM's A and B, for which a pair's first class has 1 / (1 + exp(A f + B))."""
    slopes, shifts = sigmoids.copy()
    # A pair's first class is the positive one, unless there are only two classes.
    return -slopes, shifts if len(shifts) == 1 else 0.0 - shifts


class Calibrator(Calibration):
    """Fits a sigmoid to each class pair as it is solved, from any thread.

    Sample weights count and class weights do not, so that the probabilities match how often each
    class occurs.
    """

    def __init__(self, task: Task, formulation: Classification, control: Control) -> None:
        class_weights = task.summary.class_weights
        self._y, self._n_classes, self._control = task.y, len(class_weights), control
        self._sample_weight = task.weight / class_weights[task.y]
        self._folds = assign_folds(task, random_state_of(formulation.random_state))
        # A pair that `max_time` cuts off keeps the slope 1 and the shift 0.
        super().__init__(np.zeros((2, len(task.sizes))))
        self.sigmoids[0] = 1.0

    @staticmethod
    def serves(task: RowSource) -> bool:
        """Return whether the task's formulation asks for probabilities."""
        return wants_probabilities(getattr(task.formulation, "probability", False))

    @classmethod
    def for_task(cls, task: Task, control: Control) -> Calibrator | None:
        """Return a calibrator, or None if the task needs no probabilities."""
        return (
            cls(task, cast(Classification, task.formulation), control) if cls.serves(task) else None
        )

    @np.errstate(all="ignore")  # a pair that overflowed in a batch is solved and calibrated again
    def calibrate(self, solved: SolvedPairs) -> None:
        """Fit and store the sigmoids of these solved pairs."""
        rows, labels, pairs = solved.rows, self._y[solved.rows], solved.pairs
        numbers = voting.pair_numbers(-pairs.max(-labels), pairs.max(labels), self._n_classes)
        outcomes = Outcomes(solved.is_positive, self._sample_weight[rows], pairs)
        held_out = HeldOutScores(solved, self._folds[rows], self._control)
        self.sigmoids[:, numbers] = _fitted_sigmoids(held_out, outcomes)


def _fitted_sigmoids(held_out: HeldOutScores, outcomes: Outcomes) -> Sigmoids:
    """Fit each pair's sigmoid to its held-out scores.

    A model that is nearly constant may vary by little but the solver's error, while its folds have
    found a signal. Such a model cannot score new rows better than its training rows. So where the
    spread is that small, the training scores are fitted too, and the sigmoid with the worse log
    loss is taken.
    """
    resolution, scores = _RESOLUTION * np.minimum(held_out.spread, 1.0), held_out.refined()
    sigmoids = platt_sigmoids(scores, outcomes, resolution)
    if not np.count_nonzero(held_out.are_too_rough):
        return sigmoids
    on_seen = platt_sigmoids(held_out.full, outcomes, resolution)
    is_worse = log_loss(on_seen, held_out.full, outcomes) > log_loss(sigmoids, scores, outcomes)
    return np.where(is_worse & held_out.are_too_rough, on_seen, sigmoids)
