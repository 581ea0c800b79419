"""Class probabilities from the scores of class pairs, by pairwise coupling.

Platt scaling turns the score f of the pair (i, j) into rᵢⱼ = 1 / (1 + exp(A f + B)), the
probability of class i given i or j. The class probabilities p then solve

    minimize Σ (rⱼᵢ pᵢ − rᵢⱼ pⱼ)² over the pairs, subject to Σ pᵢ = 1.

This is the second method of Wu, Lin and Weng (2004), "Probability Estimates for Multi-class
Classification by Pairwise Coupling". Here A and B are called `slopes` and `shifts`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy

from maxmargin._native import engine
from maxmargin._types import Floats, Indices
from maxmargin.model.voting import Conventions, pairs, reordered_pairs

#: A pair's probability stays this far from 0 and 1, which keeps the coupling well posed and every
#: logarithm finite.
LEAST_PROBABILITY = 1e-7
#: LIBSVM keeps a novelty detector's probabilities this far from 0 and 1.
LEAST_INLIER_PROBABILITY = 0.001
#: LIBSVM's coupling stops at this violation, divided by the number of classes.
SWEEP_TOLERANCE = 0.005
#: LIBSVM's coupling may take as many sweeps as there are classes, or this many if that is more.
LEAST_SWEEPS = 100


def platt_exponents(scores: Any, slopes: Floats, shifts: Floats, n_classes: int) -> Any:
    """Return each pair's A f + B, from an array of scores or a tensor of an ONNX graph.

    The sigmoids follow LIBSVM, where f favors the pair's first class. With two classes our score
    favors the second, and so is negated.
    """
    exponents = scores * (-slopes if n_classes == 2 else slopes)
    exponents += shifts
    return exponents


def _sigmoid(exponents: Floats) -> Floats:
    """Return the probabilities 1 / (1 + exp(exponents)), kept away from 0 and 1."""
    probabilities = np.maximum(scipy.special.expit(-exponents), LEAST_PROBABILITY)
    return np.minimum(probabilities, 1 - LEAST_PROBABILITY)


def class_probabilities(
    scores: Floats, slopes: Floats, shifts: Floats, n_classes: int, threads: int = 1
) -> Floats:
    """Return class probabilities from the pairs' scores, solving the coupling exactly."""
    exponents = platt_exponents(scores, slopes, shifts, n_classes)
    if n_classes == 2:
        return _sigmoid(np.concatenate([exponents, -exponents], axis=1))
    p = np.empty((len(scores), n_classes))
    engine.couple(np.ascontiguousarray(exponents), LEAST_PROBABILITY, p, threads)
    p = np.maximum(p, LEAST_PROBABILITY**2)
    return p / p.sum(axis=1, keepdims=True)


def make_likeliest(probabilities: Floats, chosen: Indices) -> Floats:
    """Adjust each row's probabilities so that its chosen class is the likeliest.

    The result is the nearest such vector in Euclidean distance.
    """
    rows = np.flatnonzero(probabilities.argmax(axis=1) != chosen)
    p, at = probabilities[rows], (np.arange(len(rows)), chosen[rows])
    own = p[at]
    p[at] = np.inf
    rivals = -np.sort(-p, axis=1)
    rivals[:, 0] = own
    # The chosen class shares one level with the rivals above it: the highest such average.
    level = (np.cumsum(rivals, axis=1) / np.arange(1, p.shape[1] + 1)).max(axis=1)
    p = np.minimum(p, level[:, None])
    p[at] += 1e-12
    result = probabilities.copy()
    result[rows] = p / p.sum(axis=1, keepdims=True)
    return result


def inlier_probability(scores: Floats, marks: Floats) -> Floats:
    """Return the fraction of the density marks that each score reaches, as LIBSVM does."""
    fraction = marks.searchsorted(scores, "right") / len(marks)
    return fraction.clip(LEAST_INLIER_PROBABILITY, 1 - LEAST_INLIER_PROBABILITY)


def libsvm_probabilities(
    scores: Floats, slopes: Floats, shifts: Floats, conventions: Conventions
) -> Floats:
    """Return an imported model's class probabilities as the library that trained it gave them."""
    order, n_classes = conventions.order, len(conventions.order)
    places, signs = reordered_pairs(order)
    with np.errstate(over="ignore"):
        exponents = platt_exponents(scores, slopes, shifts, n_classes)
    first = _sigmoid(signs * exponents[:, places])
    if n_classes == 2 and not conventions.couples_two_classes:
        return np.hstack([first, 1 - first])[:, np.argsort(order)]
    return _couple_by_sweeps(first, n_classes)[:, np.argsort(order)]


def _couple_by_sweeps(first: Floats, k: int) -> Floats:
    """Couple the pairs' probabilities by Algorithm 2 of Wu, Lin and Weng, stopping as LIBSVM does.

    That is up to a few thousandths short of the minimum, so an exact solve would not reproduce an
    imported model's probabilities.
    """
    i, j = pairs(k)
    beats = np.zeros((len(first), k, k))
    beats[:, i, j], beats[:, j, i] = first, 1 - first
    # Each row's matrix Q, with pᵀQp = Σ (rⱼᵢ pᵢ − rᵢⱼ pⱼ)² over the pairs.
    quadratic = -beats * beats.transpose(0, 2, 1)
    quadratic[:, np.arange(k), np.arange(k)] = (beats**2).sum(axis=1)
    result, rows = np.full((len(first), k), 1 / k), np.arange(len(first))
    for _ in range(max(LEAST_SWEEPS, k)):
        p = result[rows]
        gradient = np.einsum("nij,nj->ni", quadratic, p)
        violation = np.abs(gradient - (p * gradient).sum(axis=1, keepdims=True)).max(axis=1)
        unsettled = violation >= SWEEP_TOLERANCE / k
        if not unsettled.any():
            break
        rows, quadratic, p, gradient = (each[unsettled] for each in (rows, quadratic, p, gradient))
        for c in range(k):
            step = ((p * gradient).sum(axis=1) - gradient[:, c]) / quadratic[:, c, c]
            p[:, c] += step
            gradient += step[:, None] * quadratic[:, c]
            p, gradient = p / (1 + step[:, None]), gradient / (1 + step[:, None])
        result[rows] = p
    return result
