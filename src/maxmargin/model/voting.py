"""One-vs-one voting, and LIBSVM's layout of the class pairs' coefficients.

Pairs are in the order (0, 1), (0, 2), …, (1, 2), …, and a positive score favors the first of
the pair. With two classes it favors the second, as scikit-learn has it.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import runs
from maxmargin._native import engine
from maxmargin._types import Data, Floats, Indices
from maxmargin.model.expansion import Expansion


@dataclass(frozen=True)
class Conventions:
    """How the library that trained an imported classifier breaks ties and couples probabilities."""

    #: That library's order of the classes, as positions in `classes_`. The earliest wins a tie.
    order: tuple[int, ...]
    #: scikit-learn runs the coupling iteration even on two classes, and LIBSVM does not.
    couples_two_classes: bool


@functools.lru_cache(maxsize=16)
def pairs(n_classes: int) -> tuple[Indices, Indices]:
    """Return the first and the second class of every pair."""
    first, second = np.triu_indices(n_classes, 1)
    return first, second


def pair_numbers(first: Any, second: Any, n_classes: int) -> Indices:
    """Return the index of each pair (first, second), where first < second. This inverts `pairs`."""
    return first * (2 * n_classes - first - 1) // 2 + second - first - 1


def reordered_pairs(order: Any) -> tuple[Indices, Floats]:
    """Map the pairs of the classes taken in `order` to the original pairs.

    Return each pair's original index, and a sign that is −1 if its two classes are swapped.
    """
    order = np.asarray(order)
    first, second = (order[side] for side in pairs(len(order)))
    low, high = np.minimum(first, second), np.maximum(first, second)
    return pair_numbers(low, high, len(order)), np.where(first < second, 1, -1.0)


def reordered(expansion: Expansion, order: Any) -> Expansion:
    """Return the expansion with its class pairs rearranged for the classes taken in `order`."""
    places, signs = reordered_pairs(order)
    coefficients = sp.csc_array(expansion.coefficients[:, places] * signs)
    return replace(
        expansion, coefficients=coefficients, intercepts=expansion.intercepts[places] * signs
    )


def pairs_of_labels(labels: Indices, n_classes: int) -> tuple[Indices, Floats]:
    """Return each label's pair with every other class, and the sign of a score in its favor."""
    sign = np.where(np.arange(n_classes - 1) < labels[:, None], -1.0, 1.0)
    return _pairs_by_class(n_classes)[labels], -sign if n_classes == 2 else sign


def _sum_by_class(for_first: np.ndarray, for_second: np.ndarray, n_classes: int) -> np.ndarray:
    """Sum for each class what the pairs give to their first class and to their second.

    Pairs are along the first axis of the arguments, and classes along that of the result.
    """
    counts = for_first.dtype == bool
    sums = np.empty((n_classes, for_first.shape[1]), np.int32 if counts else float)
    add = engine.count_by_class if counts else engine.sum_by_class
    add(np.ascontiguousarray(for_first), np.ascontiguousarray(for_second), sums)
    return sums


def winners(scores: Floats, n_classes: int, *, break_ties: bool) -> Indices:
    """Return the class with the most votes. Ties go to the first, or with `break_ties` by score."""
    if n_classes == 2:
        return (scores[:, 0] >= 0).astype(np.intp)
    if break_ties:
        return one_against_rest(scores, n_classes).argmax(axis=1)
    won = np.ascontiguousarray(scores.T > 0)
    return _sum_by_class(won, ~won, n_classes).argmax(axis=0)


def one_against_rest(scores: Floats, n_classes: int) -> Floats:
    """Return each class's votes, plus its summed scores squashed into (−⅓, ⅓) to break ties."""
    by_pair = np.ascontiguousarray(scores.T, float)
    won, confidence = by_pair >= 0, _sum_by_class(by_pair, -by_pair, n_classes)
    return (_sum_by_class(won, ~won, n_classes) + confidence / (3 * (np.abs(confidence) + 1))).T


def classify(
    model: Expansion, X: Data, n_classes: int, threads: int, *, break_ties: bool
) -> Indices:
    """Return the `winners` of the float64 scores, computed only where float32 leaves doubt."""
    result = np.empty(X.shape[0], dtype=np.intp)
    for part, batch in model.batches(X):
        rough = model.float32_scores(batch, threads)
        if rough is None:
            exact = model.batch_scores(batch, threads)
            result[part] = winners(exact, n_classes, break_ties=break_ties)
            continue
        result[part], certain = _certain_winners(*rough, n_classes)
        if len(doubtful := np.flatnonzero(~certain)):
            exact = model.batch_scores(batch[doubtful], threads)
            result[part][doubtful] = winners(exact, n_classes, break_ties=break_ties)
    return result


def _certain_winners(scores: Floats, error: Floats, n_classes: int) -> tuple[Indices, np.ndarray]:
    """Return each row's winner, and whether it wins however the scores vary within `error`."""
    won, lost = scores > error, scores < -error
    if n_classes == 2:
        return won[0].astype(np.intp), (won | lost)[0]
    least = _sum_by_class(won, lost, n_classes)
    most = n_classes - 1 - _sum_by_class(lost, won, n_classes)
    best = least.argmax(axis=0)
    return best, (most >= least.max(axis=0)).sum(axis=0) == 1


def by_pair(dual_coef: Floats, n_support: Indices) -> sp.csc_array:
    """Convert LIBSVM's `dual_coef`, with a row for each *other* class, to a column per pair."""
    (rows, own), size = _runs_of_pairs(len(n_support)), dual_coef.shape[1]
    places = (dual_coef != 0).ravel().nonzero()[0]
    edges = places.searchsorted(size * np.arange(len(dual_coef))[:, None] + _edges(n_support))
    counts = edges[rows, own + 1] - (starts := edges[rows, own])
    places = places[runs(starts, counts)]
    vectors, columns = places - (size * rows).repeat(counts), _edges(counts)[::2].copy()
    return sp.csc_array((dual_coef.take(places), vectors, columns), (size, len(own) // 2))


@functools.lru_cache(maxsize=16)
def _runs_of_pairs(n_classes: int) -> tuple[Indices, Indices]:
    """Return the row and the class of each pair's two runs in `dual_coef`, pair after pair.

    A run is one class's vectors, in the row for the other class.
    """
    first, second = pairs(n_classes)
    return np.stack([second - 1, first], 1).ravel(), np.stack([first, second], 1).ravel()


def _edges(counts: Indices) -> Indices:
    """Return where each run of these lengths starts, and where the last ends."""
    return np.concatenate([[0], counts.cumsum()])


def by_other_class(coefficients: sp.csc_array, n_support: Indices) -> Floats:
    """Convert a column per pair to LIBSVM's `dual_coef`. This inverts `by_pair`."""
    k, vector, starts = len(n_support), coefficients.indices, coefficients.indptr
    own = np.arange(k).repeat(n_support)[vector]
    other = np.add(*pairs(k)).repeat(starts[1:] - starts[:-1]) - own
    dual_coef = np.zeros((k - 1, coefficients.shape[0]))
    dual_coef[other - (other > own), vector] = coefficients.data
    return dual_coef


@functools.lru_cache(maxsize=16)
def _pairs_by_class(n_classes: int) -> Indices:
    """Return for each class the index of its pair with each other class."""
    first, second = pairs(n_classes)
    numbers = np.empty((n_classes, n_classes - 1), dtype=np.intp)
    numbers[first, second - 1] = numbers[second, first] = np.arange(len(first))
    return numbers
