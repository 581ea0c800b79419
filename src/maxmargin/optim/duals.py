"""Each SVM formulation as an instance of `DualProblem`.

`rows` are the samples' row numbers, `sign` is their class as ±1, and `weight` is positive.

- C-SVC: Cortes and Vapnik (1995), "Support-vector networks".
- ν-SVC and ν-SVR: Schölkopf, Smola, Williamson and Bartlett (2000), "New support vector
  algorithms".
- One-class SVM: Schölkopf, Platt, Shawe-Taylor, Smola and Williamson (2001), "Estimating the
  support of a high-dimensional distribution".
- SVDD: Tax and Duin (2004), "Support vector data description".
- The smoothed hinge: Zhang (2004), "Solving large scale linear prediction problems using stochastic
  gradient descent algorithms", and Chapelle (2007), "Training a support vector machine in the
  primal".
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from maxmargin._arrays import Segments
from maxmargin._types import Floats, Indices
from maxmargin.optim.feasible_points import fill, starting_near, with_sums
from maxmargin.optim.problem import DualProblem, Kind


def classification(
    rows: Indices, sign: Floats, weight: Floats, C: float, smoothing: float = 0.0
) -> DualProblem:
    """Pose C-SVC: β = yα, with 0 ≤ α ≤ C × weight and Σβ = 0."""
    bound = C * weight * sign
    lower, upper = np.minimum(bound, 0.0), np.maximum(bound, 0.0)
    kind: Kind = "hard" if math.inf == C else "soft"
    return DualProblem(rows, sign, lower, upper, np.zeros(len(rows)), 0.0, kind, smoothing)


def regression(
    rows: Indices, y: Floats, weight: Floats, C: float, epsilon: float, smoothing: float = 0.0
) -> DualProblem:
    """Pose ε-SVR: β = α − α*, of which at most one is non-zero, so a row needs one variable."""
    kind: Kind = "hard-tube" if math.inf == C else "soft"
    bound = C * weight
    return DualProblem(rows, y, -bound, bound, np.zeros(len(rows)), epsilon, kind, smoothing)


def largest_nu(positive_weight: float, negative_weight: float) -> float:
    """Return the largest feasible ν: each class must hold half of ν × the total weight."""
    return 2 * min(positive_weight, negative_weight) / (positive_weight + negative_weight)


def nu_classification(
    rows: Indices,
    sign: Floats,
    weight: Floats,
    nu: float,
    totals: Floats | None = None,
    pairs: Segments | None = None,
) -> DualProblem:
    """Pose ν-SVC: 0 ≤ α ≤ weight, and each class's α sums to half of ν × the total weight.

    `pairs` are the segments of a batch. If the rows are only part of the problems, `totals` has the
    whole weight of each one's positive and negative class, as two rows. The rows given then start
    with their fraction of the sums.
    """
    box, count = classification(rows, sign, weight, 1.0), 1 if pairs is None else len(pairs)
    pair = 0 if pairs is None else pairs.spread(np.arange(count))
    here = np.bincount(count * (sign < 0) + pair, weight, 2 * count).reshape(2, count)
    whole = here if totals is None else totals
    sums = nu * (whole[0] + whole[1]) / 2 * (here / whole)
    sums[1] *= -1
    start = with_sums(box.start, box.lower, box.upper, sums, pairs)
    return DualProblem(rows, box.start, box.lower, box.upper, start, kind="nu-margin")


def as_soft_margin(problem: DualProblem, margin: Any) -> DualProblem:
    """Return the C-SVC problem whose solution is this classifier's β divided by `margin`."""
    signs = np.where(problem.upper > 0, 1.0, -1.0)
    box = problem.lower / margin, problem.upper / margin
    kind: Kind = "soft" if problem.split else problem.kind
    return DualProblem(
        problem.rows, signs, *box, np.zeros(len(signs)), 0.0, kind, problem.smoothing
    )


def nu_regression(rows: Indices, y: Floats, weight: Floats, C: float, nu: float) -> DualProblem:
    """Pose ν-SVR: α and −α* are separate variables, each summing to ½ C ν × the total weight.

    α and α* start equal, so that the start is the zero function.
    """
    bound, zero = C * weight, np.zeros(len(rows))
    alpha = fill(bound, nu * bound.sum() / 2)
    lower, upper = np.concatenate([zero, -bound]), np.concatenate([bound, zero])
    start = np.concatenate([alpha, -alpha])
    return DualProblem(
        np.concatenate([rows, rows]), np.concatenate([y, y]), lower, upper, start, kind="nu-tube"
    )


def without_tube(problem: DualProblem, beta: Floats) -> DualProblem:
    """Pose a ν-SVR problem as ε-SVR with ε = 0, started from the α − α* of `beta`.

    If its solution's ‖β‖₁ is at most Σ(α + α*) of the ν problem, it solves both.
    """
    half = problem.size // 2
    rows, y, bound = problem.rows[:half], problem.target[:half], problem.upper[:half]
    return starting_near(regression(rows, y, bound, 1.0, 0.0), beta[:half] + beta[half:])


def one_class(rows: Indices, weight: Floats, nu: float) -> DualProblem:
    """Pose the one-class SVM: 0 ≤ β ≤ weight, summing to ν × the total weight."""
    zero = np.zeros(len(rows))
    return DualProblem(rows, zero, zero, weight, fill(weight, nu * weight.sum()), kind="novelty")


def enclosing_sphere(
    rows: Indices, weight: Floats, nu: float, diagonal: Floats, total: float | None = None
) -> DualProblem:
    """Pose SVDD, the smallest enclosing sphere, whose center is Σ βᵢ φ(xᵢ) / Σ β.

    If the rows are only part of the problem, `total` is the weight of all.
    """
    total = weight.sum() if total is None else total
    return replace(one_class(rows, weight, nu), target=nu * total * diagonal / 2)
