"""Fits the sigmoid that turns a class pair's score into a probability."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy

from maxmargin._types import Floats

#: Newton's method ends with the step that promises less than this log-likelihood for each row.
_LAST_GAIN = 1e-6
#: In log-odds over the scores. Nearly flat, yet the probabilities still rank rows as scores do.
_LEAST_RISE = 1e-3


class Logistic(NamedTuple):
    """The positive class has the probability σ(slope × score + shift)."""

    slope: float
    shift: float = 0.0

    def log_loss(self, scores: Floats, targets: np.ndarray, weight: Floats) -> float:
        """Summed over the rows. A target is the positive class's share of its row."""
        z = self.slope * scores + self.shift
        losses = np.maximum(z, 0) - targets * z + np.log1p(np.exp(-np.abs(z)))
        return float((weight * losses).sum())


def sigmoid_slope(scores: Floats, positive: np.ndarray, weight: Floats) -> float:
    """The a > 0 for which σ(a × score) is the likeliest probability of the positive class.

    With no offset, the probability crosses ½ where the prediction changes. As in Platt (1999),
    the labels are softened by one imaginary row of each class, so that a stays finite.
    """
    weight = _as_counts(weight)
    totals = np.where(positive, weight[positive].sum(), weight[~positive].sum())
    margins, doubt = np.where(positive, scores, -scores), 1 / (totals + 2)
    # The loss's derivative is concave enough in a for Newton's method to rise to its root.
    slope = 0.0
    for _ in range(100):
        wrong = scipy.special.expit(-slope * margins)
        curvature = (weight * margins**2 * wrong * (1 - wrong)).sum()
        step = (weight * margins * (wrong - doubt)).sum() / curvature if curvature > 0 else 0.0
        slope += step
        if step <= 1e-4 * slope:
            break
    return float(max(slope, _LEAST_RISE / max(np.abs(scores).max(), 1e-300)))


def platt_sigmoid(
    scores: Floats, positive: np.ndarray, weight: Floats, resolution: float
) -> Logistic:
    """The likeliest rising sigmoid for the softened labels of Platt (1999), by Newton's method.

    A difference in score under `resolution` may be the solver's doing, so the slope has a normal
    prior of deviation 1 / `resolution`.
    """
    weight = _as_counts(weight)
    targets, ridge, total = _softened(positive, weight), resolution**2, weight.sum()

    def loss(sigmoid: Logistic) -> float:
        return sigmoid.log_loss(scores, targets, weight) + ridge * sigmoid.slope**2 / 2

    flat = Logistic(0.0, float(scipy.special.logit((weight * targets).sum() / total)))
    sigmoid, least = flat, loss(flat)
    for _ in range(100):
        step, gain = _newton_step(sigmoid, scores, targets, weight, ridge)
        while gain > _LAST_GAIN * total and (value := loss(_moved(sigmoid, step))) > least:
            step, gain = step / 2, gain / 2
        sigmoid = _moved(sigmoid, step)
        if not gain > _LAST_GAIN * total:
            break
        least = value
    floor = _LEAST_RISE / max(float(np.abs(scores).max()), 1.0)
    return sigmoid if sigmoid.slope > floor else flat._replace(slope=floor)


def promised_gain(scores: Floats, positive: np.ndarray, weight: Floats, start: Logistic) -> float:
    """About how far `platt_sigmoid` would lower the loss. It is accurate where that is little."""
    return _newton_step(start, scores, _softened(positive, _as_counts(weight)), weight, 0.0)[1]


def _softened(positive: np.ndarray, weight: Floats) -> Floats:
    n_positive, n_negative = weight[positive].sum(), weight[~positive].sum()
    return np.where(positive, (n_positive + 1) / (n_positive + 2), 1 / (n_negative + 2))


def _newton_step(
    sigmoid: Logistic, scores: Floats, targets: Floats, weight: Floats, ridge: float
) -> tuple[Floats, float]:
    """The change in slope and shift, and the fall in the loss that it promises."""
    p = scipy.special.expit(sigmoid.slope * scores + sigmoid.shift)
    pull, curvature = weight * (targets - p), weight * (p * (1 - p) + 1e-12)
    # About this centre the Hessian is diagonal, however far from zero the scores huddle.
    mass = curvature.sum()
    centre = (curvature * scores).sum() / mass
    centred = scores - centre
    lift, twist = pull.sum(), (pull * centred).sum() - ridge * sigmoid.slope
    stiffness = (curvature * centred**2).sum() + ridge
    turn = twist / stiffness if stiffness > 0 else 0.0
    return np.array([turn, lift / mass - turn * centre]), (turn * twist + lift**2 / mass) / 2


def _moved(sigmoid: Logistic, step: Floats) -> Logistic:
    return Logistic(sigmoid.slope + float(step[0]), sigmoid.shift + float(step[1]))


def _as_counts(weight: Floats) -> Floats:
    """Weights that average under 1 are shares, and would be swamped by the imaginary rows."""
    return weight * max(1.0, len(weight) / weight.sum())
