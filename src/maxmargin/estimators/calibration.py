"""Fits the sigmoid that turns a class pair's score into a probability."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.special import expit

from maxmargin._types import Floats, Indices
from maxmargin.estimators.training import Fit
from maxmargin.solver.backend import LocalBackend
from maxmargin.solver.control import Control
from maxmargin.solver.descent import approximate
from maxmargin.solver.duality import assess
from maxmargin.solver.problem import DualProblem
from maxmargin.solver.starts import starting_near

FOLDS = 3
#: The folds settle one number between them, which is not sensitive to their last digits.
_FOLD_VIOLATION = 0.1


def assign_folds(labels: Indices, weight: Floats, random: np.random.RandomState) -> Indices:
    """Deals the rows of each class, shuffled, into the folds."""
    rows = random.permutation(np.flatnonzero(weight))
    folds = np.zeros(len(labels), dtype=np.intp)
    folds[rows[np.argsort(labels[rows], kind="stable")]] = np.arange(len(rows)) % FOLDS
    return folds


def held_out_scores(
    problem: DualProblem, backend: LocalBackend, fit: Fit, folds: Indices, control: Control
) -> Floats:
    """Each row's score under the model of the other folds, started from the full solution.

    A held-out row stays in the problem with β pinned to zero, so its score is in its residual.
    """
    sign, margin = np.where(problem.upper > 0, 1.0, -1.0), fit.margin
    scores = (problem.target - backend.residuals()) / margin + fit.offset
    if control.out_of_time():
        return scores
    beta = backend.coefficients()
    if problem.kind == "nu-margin":  # the same model as a soft margin, which any fold can meet
        beta = beta / margin
        problem = DualProblem(
            problem.rows, sign, problem.lower / margin, problem.upper / margin, beta
        )
        backend = backend.variant(problem)
    for fold in range(FOLDS):
        held = folds == fold
        remaining = sign[~held]
        if not beta[held].any() or abs(remaining.sum()) == len(remaining) or control.out_of_time():
            continue  # the full model is the fold's too, or the fold lacks a class
        lower, upper = np.where(held, 0.0, problem.lower), np.where(held, 0.0, problem.upper)
        part = backend.variant(starting_near(replace(problem, lower=lower, upper=upper), beta))
        approximate(part, control, _FOLD_VIOLATION)
        offset = assess(part, control.tol).offset
        scores[held] = sign[held] - part.residuals()[held] + offset
    return scores


def sigmoid_slope(scores: Floats, positive: np.ndarray, weight: Floats) -> float:
    """The a > 0 for which σ(a × score) is the likeliest probability of the positive class.

    With no offset, the probability crosses ½ where the prediction changes. As in Platt (1999),
    the labels are softened by one imaginary row of each class, so that a stays finite.
    """
    weight = weight * max(1.0, len(weight) / weight.sum())
    totals = np.where(positive, weight[positive].sum(), weight[~positive].sum())
    margins, doubt = np.where(positive, scores, -scores), 1 / (totals + 2)
    # The loss's derivative is concave enough in a for Newton's method to rise to its root.
    slope = 0.0
    for _ in range(100):
        wrong = expit(-slope * margins)
        curvature = (weight * margins**2 * wrong * (1 - wrong)).sum()
        step = (weight * margins * (wrong - doubt)).sum() / curvature if curvature > 0 else 0.0
        slope += step
        if step <= 1e-4 * slope:
            break
    return float(max(slope, 1e-3 / max(np.abs(scores).max(), 1e-300)))
