"""Checked training data, the summary of its rows that a formulation needs, and its folds."""

from __future__ import annotations

from dataclasses import field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from maxmargin._arrays import filled
from maxmargin._types import Data, Floats, Indices, record
from maxmargin.model.fitted import Schema

#: C times a weight must lie between this and its inverse, so that no square of it overflows.
_LARGEST_BOUND = 1e150
Random = np.random.Generator | np.random.RandomState


class LabelCounts(NamedTuple):
    """Statistics of the labels that can be gathered on parts of the data, and then combined."""

    #: The distinct labels, sorted. None without classes.
    labels: np.ndarray | None
    #: The sample weight of each label, or else of all rows.
    totals: Floats
    #: For regression: rows of targets, enough to tell a typical value of each target.
    targets: Floats | None = None


@record()
class Dataset:
    """Training data that has passed the checks of input."""

    #: Finite, and in the form that the kernel takes.
    X: Data
    #: Each row's position in `labels`, or a column for each target, or None.
    y: Any
    #: Finite, not negative, and not all zero.
    weight: Floats
    labels: np.ndarray | None = None
    schema: Schema = field(default_factory=Schema)
    #: Rows with the same id stay in one fold of calibration.
    group_ids: Indices | None = None

    def label_counts(self) -> LabelCounts:
        if self.labels is not None:
            return LabelCounts(
                self.labels, np.bincount(self.y, self.weight).astype(float, copy=False)
            )
        targets = self.y
        if targets is not None and np.count_nonzero(self.weight) < len(targets):
            targets = targets.compress(self.weight > 0, axis=0)
        return LabelCounts(None, np.add.reduce(self.weight, keepdims=True), targets)

    def only(self, counted: np.ndarray) -> Dataset:
        """Return the data with only the rows marked `counted` taking part.

        The other rows keep their numbers, but get zero weight and the values of a counted row.
        """
        if np.count_nonzero(counted) == len(counted):
            return self
        sources = np.where(counted, np.arange(len(counted)), counted.argmax())
        return replace(self, X=self.X[sources], weight=np.where(counted, self.weight, 0.0))


@record()
class DataSummary:
    """What a formulation must know of all the rows, to pose its problems on any part of them."""

    #: The weight in the loss of each group of rows: of each class, or else of the one group.
    totals: Floats
    #: For regression: a typical value of each target, which is subtracted before solving.
    middles: Floats = field(default_factory=lambda: np.empty(0))
    #: For classification: the labels that have weight.
    classes: np.ndarray | None = None
    #: The factor on the sample weights of each of `classes`.
    class_weights: Floats = field(default_factory=lambda: np.empty(0))
    #: The same factor for every label. It is zero for a label that is not among `classes`.
    factors: Floats = field(default_factory=lambda: np.empty(0))

    def weigh(self, y: Any, weight: Floats) -> tuple[Any, Floats]:
        """Convert a data set's label numbers to class numbers, and apply the class weights."""
        if self.classes is None or set(self.factors.tolist()) == {1.0}:
            return y, weight
        return (np.cumsum(self.factors > 0) - 1)[y], weight * self.factors[y]


def numbered(labels: np.ndarray) -> tuple[np.ndarray, Indices]:
    """Return the sorted distinct labels, and each row's position among them."""
    are_integers = labels.dtype.kind in "iu" and len(labels) > 0
    if are_integers and 0 <= labels[labels.argmin()] <= labels[labels.argmax()] < len(labels):
        # Counting takes a quarter of the time of `np.unique`.
        distinct = np.bincount(labels.astype(np.intp, copy=False)).nonzero()[0].astype(labels.dtype)
    else:
        distinct = np.unique(labels)
    return distinct, distinct.searchsorted(labels)


def require_two(labels: np.ndarray) -> None:
    """Raise ValueError unless there are at least two distinct labels."""
    if len(labels) < 2:
        raise ValueError(
            f"y has only one class ({labels[0]}), and a classifier needs at least two. "
            "Add rows of another class, or use OneClassSVM to model a single one."
        )


def class_weights(
    class_weight: dict[Any, float] | str | None, classes: np.ndarray, totals: Floats
) -> Floats:
    """Return the factor on C for each class, given each class's total sample weight."""
    require_two(classes)
    factors = filled(len(classes), 1.0)
    if isinstance(class_weight, dict):
        labels = classes.tolist()
        unknown = [label for label in class_weight if label not in labels]
        # A fold may lack a class, so an unknown key is suspect only beside an unweighted class.
        if unknown and any(label not in class_weight for label in labels):
            raise ValueError(
                f"class_weight names {unknown}, which y does not hold. The classes are {labels}."
            )
        factors = np.array([class_weight.get(label, 1.0) for label in labels], dtype=np.float64)
        if not (np.isfinite(factors).all() and factors.min() >= 0):
            raise ValueError(f"class_weight must be finite and not negative; got {class_weight}.")
    elif class_weight == "balanced":
        present = totals > 0
        factors[present] = totals.sum() / (present.sum() * totals[present])
    if np.count_nonzero(factors * totals) < 2:
        raise ValueError(
            "The weights leave only one class, or none, and a classifier needs at least two. "
            "Give positive sample and class weights to rows of two classes."
        )
    return factors


def check_bounds(C: float, weight: Floats) -> None:
    """Raise ValueError if a finite C times some weight is too large or too small to square."""
    low, high = float(weight[weight.argmin()]), float(weight[weight.argmax()])
    low = low or float(weight.min(where=weight > 0, initial=np.inf))
    if np.inf > C and not (C * low > 1 / _LARGEST_BOUND and C * high < _LARGEST_BOUND):
        raise ValueError(
            f"C times the weights runs from {C * low:g} to {C * high:g}, and must lie between "
            "1e-150 and 1e150. Rescale them; for a hard margin use C=float('inf')."
        )


def deal_folds(
    strata: np.ndarray, n_folds: int, random: Random, groups: Indices | None = None
) -> Indices:
    """Return each row's fold. Every fold gets about the same number of rows of each stratum.

    Rows with the same value in `groups` go to one fold. No fold is empty unless there are fewer
    groups than folds.
    """
    if groups is not None:
        distinct, codes = np.unique(groups, return_inverse=True)
        if len(distinct) < len(groups):
            return _deal_groups(strata, n_folds, random, codes)[codes]
    rows = random.permutation(len(strata))
    folds = np.empty(len(strata), dtype=np.intp)
    folds[rows[np.argsort(strata[rows], kind="stable")]] = np.arange(len(rows)) % n_folds
    return folds


def _deal_groups(strata: np.ndarray, n_folds: int, random: Random, groups: Indices) -> Indices:
    """Return each group's fold, for groups that are numbered from zero.

    A group counts toward the rarest stratum that it holds, and rare strata go first. Within a
    stratum the largest group goes first, each to the fold that has the fewest rows of that stratum.
    """
    _, strata, counts = np.unique(strata, return_inverse=True, return_counts=True)
    ranks = counts.argsort(kind="stable").argsort()[strata]
    totals = np.bincount(groups)
    rarest = np.full(len(totals), len(counts))
    np.minimum.at(rarest, groups, ranks)
    sizes = np.bincount(groups[ranks == rarest[groups]])
    order = np.lexsort((random.permutation(len(totals)), -totals, -sizes, rarest))
    # The rows, group after group in the order of dealing.
    rows, starts = order.argsort()[groups].argsort(), np.append(0, totals[order].cumsum())
    # Groups of one stratum and one size are dealt in a single step.
    changes = np.flatnonzero((np.diff(rarest[order]) != 0) | (np.diff(sizes[order]) != 0)) + 1
    folds, loads = np.empty(len(totals), np.intp), np.zeros((len(counts), n_folds), np.intp)
    for first, last in pairwise([0, *changes.tolist(), len(order)]):
        run, dealt = order[first:last], rows[starts[first] : starts[last]]
        emptiest = loads.sum(axis=0).argsort(kind="stable")
        # Row j has each fold's load after j more groups. The lowest of these are filled in turn.
        levels = loads[rarest[run[0]], emptiest] + sizes[run[0]] * np.arange(len(run))[:, None]
        folds[run] = emptiest[levels.argsort(axis=None, kind="stable")[: len(run)] % n_folds]
        np.add.at(loads, (ranks[dealt], folds[groups[dealt]]), 1)
    return folds
