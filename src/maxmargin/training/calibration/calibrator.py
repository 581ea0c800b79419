"""The two settings of `probability`: each class pair's sigmoids, and what the choice costs."""

from __future__ import annotations

from itertools import combinations
from typing import NamedTuple, cast

import numpy as np
import scipy

from maxmargin._random import random_state_of
from maxmargin._types import Floats
from maxmargin.machines.base import Task
from maxmargin.machines.classification import Classification, wants_probabilities
from maxmargin.solver.backend import LocalBackend
from maxmargin.solver.control import Control
from maxmargin.solver.fit import Fit
from maxmargin.solver.problem import DualProblem
from maxmargin.training.calibration.held_out import HeldOutScores, assign_folds
from maxmargin.training.calibration.sigmoids import (
    Logistic,
    platt_sigmoid,
    promised_gain,
    sigmoid_slope,
)

#: The folds hardly tell scores apart within this share of the margin, or of a smaller spread.
_RESOLUTION = 0.1
#: The share of fits that may warn by chance. Searches make hundreds of fits.
_FALSE_ALARMS = 1e-3
#: By chance, an offset gains less than this log-likelihood in 19 pairs of 20.
_SLIGHT_GAIN = 2.0


class _Comparison(NamedTuple):
    """A pair's log-loss under each setting, summed over its held-out rows by sample weight."""

    following: float
    calibrated: float
    #: The weight that counts as one independent row: Σw² / Σw (Kish, 1965).
    row_weight: float


class Calibrator:
    """Fits a sigmoid to each class pair as it is solved, from any thread.

    With "calibrated", it has an offset and leaves out the class weights. Otherwise it follows the
    pair's vote, and is compared with the calibrated one.
    """

    def __init__(self, task: Task, machine: Classification, control: Control) -> None:
        class_weights = task.census.class_weights
        self._y, self._weight = task.y, task.weight
        self._sample_weight, self._n_classes = (
            task.weight / class_weights[task.y],
            len(class_weights),
        )
        self._folds = assign_folds(task.y, task.weight, random_state_of(machine.random_state))
        self._control, self._calibrated = control, machine.probability == "calibrated"
        self._sigmoids: dict[tuple[int, int], Logistic] = {}
        self._comparisons: list[_Comparison] = []

    @staticmethod
    def serves(task: Task) -> bool:
        return wants_probabilities(getattr(task.machine, "probability", False))

    @classmethod
    def for_task(cls, task: Task, control: Control) -> Calibrator | None:
        return cls(task, cast(Classification, task.machine), control) if cls.serves(task) else None

    def calibrate(self, problem: DualProblem, backend: LocalBackend, fit: Fit) -> None:
        rows, positive = problem.rows, problem.upper > 0
        labels, weight = self._y[rows], self._sample_weight[rows]
        held_out = HeldOutScores(problem, backend, fit, self._folds[rows], self._control)
        if self._calibrated:
            sigmoid, _ = _calibrated(held_out, positive, weight)
        else:
            sigmoid = Logistic(sigmoid_slope(held_out.rough, positive, self._weight[rows]))
            self._comparisons.append(_compare(sigmoid, held_out, positive, weight))
        self._sigmoids[labels.min(), labels.max()] = sigmoid

    def parameters(self) -> tuple[Floats, Floats]:
        """`probA_` and `probB_`, in LIBSVM's convention."""
        # A pair that `max_time` cut off has no sigmoid of its own.
        pairs, plain = combinations(range(self._n_classes), 2), Logistic(1.0)
        slopes, shifts = np.array([self._sigmoids.get(pair, plain) for pair in pairs]).T.copy()
        # A shift there counts against a pair's first class, which is positive unless there are two.
        return -slopes, shifts if len(shifts) == 1 else 0.0 - shifts

    def excess_loss(self) -> float:
        """By what share following the votes raises the log-loss, or 0 if chance could explain it.

        Offsets fitted to noise would gain half a χ², with a degree of freedom for each.
        """
        if not self._comparisons:
            return 0.0
        # Threads finish in any order, and the sums must not depend on it.
        following, calibrated, row_weight = np.array(sorted(self._comparisons)).T
        gain = ((following - calibrated) / row_weight).sum()
        if not (gain > 0 and scipy.special.chdtrc(len(row_weight), 2 * gain) < _FALSE_ALARMS):
            return 0.0
        # On rows that it was not fitted to, each offset does worse by one row's weight (Akaike).
        return float(following.sum() / (calibrated + row_weight).sum() - 1)


def _calibrated(
    held_out: HeldOutScores, positive: np.ndarray, weight: Floats
) -> tuple[Logistic, Floats]:
    """The sigmoid with an offset, and the scores that it was fitted to.

    A model that is nearly constant may vary by little but the solver's error, while its folds have
    found a signal. It does no better on new rows than on its own, so the worse scores count.
    """
    candidates = [held_out.refined()] + ([held_out.full] if held_out.are_too_rough else [])
    resolution = _RESOLUTION * min(held_out.spread, 1.0)
    fitted = [
        (platt_sigmoid(scores, positive, weight, resolution), scores) for scores in candidates
    ]
    return max(fitted, key=lambda each: each[0].log_loss(each[1], positive, weight))


def _compare(
    following: Logistic, held_out: HeldOutScores, positive: np.ndarray, weight: Floats
) -> _Comparison:
    """Most pairs have little to gain, which one step of Newton's method shows."""
    row_weight = (weight / weight.sum() * weight).sum()
    gain = promised_gain(held_out.rough, positive, weight, following)
    if gain < _SLIGHT_GAIN * row_weight and not held_out.are_too_rough:
        loss = following.log_loss(held_out.rough, positive, weight)
        return _Comparison(loss, max(loss - gain, 0.0), row_weight)
    calibrated, scores = _calibrated(held_out, positive, weight)
    loss, least = (each.log_loss(scores, positive, weight) for each in (following, calibrated))
    return _Comparison(loss, least, row_weight)
