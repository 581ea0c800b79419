"""Compares a compressed model with its original, on held-out rows and in the Hilbert space.

Rows are sampled and compared by the class that the original predicts for them. A novelty detector
has two classes, outliers and inliers. A regression has one.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import concatenated, dense, in_parts
from maxmargin._types import Data, Floats, Indices
from maxmargin.kernels import Kernel
from maxmargin.model import voting
from maxmargin.model.decision_rules import DecisionRule, Region, Targets, Vote
from maxmargin.model.expansion import Expansion
from maxmargin.model.fitted import Compression, FittedModel
from maxmargin.model.rkhs import inner_products

#: Fewer held-out rows of a class than this are too few to count a loss of one in a hundred.
_ENOUGH_HELD_OUT = 300
#: The change of the scores at a class's boundary is measured on this many held-out rows.
_BOUNDARY_ROWS = 20
#: A class with fewer rows than this may lie in places where it has none, so probes are made for it.
_ENOUGH_ROWS = 100
#: This many probes are tried, divided equally among such classes.
_PROBES = 8000
#: A probe is a row plus noise, whose standard deviation is this fraction of the data's.
_PROBE_NOISE = 0.5
#: A bound on the error of a kernel value in float64, as a fraction of √(K(x, x) K(y, y)).
_KERNEL_ERROR = 2.0**-40


def class_count(decision_rule: DecisionRule) -> int:
    return (
        len(decision_rule.classes)
        if isinstance(decision_rule, Vote)
        else 1 + isinstance(decision_rule, Region)
    )


def predicted_classes(
    decision_rule: DecisionRule, expansion: Expansion, X: Data, threads: int
) -> Indices:
    """Return the number of each row's predicted class."""
    if class_count(decision_rule) == 1:
        return np.zeros(X.shape[0], dtype=np.intp)
    labels = decision_rule.classes if isinstance(decision_rule, Vote) else np.array([-1, 1])
    return np.searchsorted(labels, decision_rule.predict(expansion, X, threads))


def class_margins(
    decision_rule: DecisionRule, expansion: Expansion, X: Data, threads: int
) -> Floats:
    """Return each class's lowest score against any other, per row. Positive if it beats all."""
    if not isinstance(decision_rule, Vote):
        return np.outer(decision_rule.decision(expansion, X, threads), [-1.0, 1.0])
    k = len(decision_rule.classes)
    margins, (pairs, signs) = np.empty((X.shape[0], k)), voting.pairs_of_labels(np.arange(k), k)
    for part, batch in expansion.batches(X, outputs=2 * k * k):
        scores = expansion.scores(batch, threads) - decision_rule.thresholds
        margins[part] = (scores[:, pairs] * signs).min(axis=2)
    return margins


def own_margins(
    model: FittedModel[Any], X: Data, rows: Indices, classes: Indices, threads: int
) -> Floats:
    """Return each row's margin for its own class. It is zero in a tied vote or a regression."""
    margins = np.zeros(len(rows))
    if class_count(model.decision_rule) > 1:
        for at, part in in_parts(X, rows):
            of_all = class_margins(model.decision_rule, model.expansion, part, threads)
            margins[at] = np.take_along_axis(of_all, classes[at, None], axis=1)[:, 0]
    return np.maximum(margins, 0.0)


def sample_by_class(
    model: FittedModel[Any],
    parts: Iterable[tuple[Data, Any]],
    size: int,
    random: np.random.Generator,
    threads: int,
) -> tuple[Any, Indices]:
    """Draw a random sample of up to `size` / n_classes rows of each predicted class, in one pass.

    Each part is some rows, and an array of what to keep for them, such as their numbers. Returns
    what was kept and its classes, in a random order. Each row gets a random key and the lowest keys
    win, so a row whose key is too high for every class is not even predicted.
    """
    k = class_count(model.decision_rule)
    most, limits = max(size // k, 1), np.ones(k)
    kept: list[tuple[Any, Indices, Floats]] = []

    def pruned() -> tuple[Any, Indices, Floats]:
        """Return each class's rows with the lowest keys, and lower `limits` to match."""
        items, classes, keys = (concatenated(each) for each in zip(*kept, strict=True))
        order = np.lexsort((keys, classes))
        ranks = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
        limits[classes[order[ranks == most]]] = keys[order[ranks == most]]
        chosen = order[ranks < most]
        chosen = chosen[np.argsort(keys[chosen])]
        return items[chosen], classes[chosen], keys[chosen]

    n_kept = 0
    for X, items in parts:
        keys = random.random(X.shape[0])
        if len(rows := np.flatnonzero(keys < limits.max())):
            classes = predicted_classes(model.decision_rule, model.expansion, X[rows], threads)
            enters = keys[rows] < limits[classes]
            kept.append((items[rows[enters]], classes[enters], keys[rows[enters]]))
            n_kept += len(kept[-1][1])
        if n_kept > 2 * most * k:
            kept = [pruned()]
            n_kept = len(kept[0][1])
    return pruned()[:2]


class LabeledSample(NamedTuple):
    """The numbers of some rows, and the class and margin that the original model gives each."""

    rows: Indices
    classes: Indices
    margins: Floats
    #: Whether each row is held out from fitting the compressed model.
    is_held: np.ndarray


class Comparison:
    """Measures how well compressed models agree with one original model.

    The original is called the teacher and a compressed model a student, as in distillation. `tol`
    is the tolerance of the original fit.
    """

    def __init__(
        self,
        model: FittedModel[Any],
        X: Data,
        sample: LabeledSample,
        tol: float,
        random: np.random.Generator,
        threads: int,
    ) -> None:
        self._decision_rule, self._teacher, self._threads = (
            model.decision_rule,
            model.expansion,
            threads,
        )
        self._X, self._classes = X[sample.rows[sample.is_held]], sample.classes[sample.is_held]
        self.squared_norms = inner_products(self._teacher, self._teacher, threads)
        if isinstance(self._decision_rule, Targets):
            self._targets = model.predict(self._X, threads)
            return
        counts = np.bincount(sample.classes, sample.is_held)
        is_rare = (counts < _ENOUGH_HELD_OUT)[sample.classes]
        is_free = _is_free(model, sample.margins, tol)
        # A detector's free support vectors lie on its boundary, so either label is right for them.
        has_label = ~is_free | isinstance(self._decision_rule, Vote)
        #: Sets of rows with their classes: the held-out rows, the rare classes, and the probes.
        self._counted = [
            (X[sample.rows[chosen]], sample.classes[chosen])
            for chosen in (sample.is_held & has_label, is_rare & has_label)
            if chosen.any()
        ]
        self._rare_margins = {
            number: _margins_of_new_rows(sample.margins[own], is_free[own])
            for number in np.unique(sample.classes[is_rare])
            for own in [sample.classes == number]
        }
        self._held_margins = class_margins(self._decision_rule, self._teacher, self._X, threads)
        scarce = [number for number, own in self._rare_margins.items() if len(own) <= _ENOUGH_ROWS]
        # A Python function may be defined only on real rows, as when it looks them up.
        for number in () if _has_function(model.kernel) else scarce:
            rows = X[sample.rows[sample.classes == number]]
            self._counted += self._probes(rows, number, _PROBES // len(scarce), random)

    def _near_boundary(self, number: int) -> Indices:
        """Return the held-out rows nearest to the boundary of class `number`, on either side."""
        return np.argsort(np.abs(self._held_margins[:, number]))[:_BOUNDARY_ROWS]

    def _probes(
        self, rows: Data, number: int, count: int, random: np.random.Generator
    ) -> list[tuple[Data, Indices]]:
        """Return noisy copies of rows in or near a class, which the original gives that class.

        The result is a list of one (probes, classes) pair, or is empty if no probe has the class.
        """

        def drawn(X: Data) -> Data:
            return X[random.integers(X.shape[0], size=count)]

        # The difference of two random rows has twice the covariance of the data.
        noise = (drawn(self._X) - drawn(self._X)) * (_PROBE_NOISE / np.sqrt(2))
        probes = drawn(concatenated([rows, self._X[self._near_boundary(number)]])) + noise
        probes = _with_signs_of(self._X, probes)
        classes = predicted_classes(self._decision_rule, self._teacher, probes, self._threads)
        chosen = np.flatnonzero(classes == number)
        return [(probes[chosen], classes[chosen])] if len(chosen) else []

    def agreement(self, student: Expansion) -> float:
        """Return the fraction of labels kept in the worst class, or the R² of the worst target."""
        if isinstance(self._decision_rule, Targets):
            return self._r_squared(self._decision_rule.predict(student, self._X, self._threads))
        counted = [self._counted_loss(student, *each) for each in self._counted]
        return 1 - max([*counted, self._expected_loss(student)])

    def _r_squared(self, found: Floats) -> float:
        """Return the lowest R² of the predictions `found` against those of the original."""
        errors, spread = np.mean((found - self._targets) ** 2, axis=0), self._targets.var(axis=0)
        # Where f is constant, its rounding is the spread.
        least = (1e-9 * np.abs(self._targets).max(axis=0)) ** 2 + 1e-200
        return float(1 - np.max(errors / np.maximum(spread, least)))

    def _counted_loss(self, student: Expansion, X: Data, classes: Indices) -> float:
        """Return the largest fraction of a class's rows whose label changes."""
        changed = predicted_classes(self._decision_rule, student, X, self._threads) != classes
        return float(np.max(np.bincount(classes, changed) / np.maximum(np.bincount(classes), 1)))

    def _expected_loss(self, student: Expansion) -> float:
        """Estimate the largest chance that a new row of a rare class changes its label.

        It does so if its margin is less than the drop of the score there. The class's own rows give
        the distribution of the margin, and held-out rows on either side of its boundary give that
        of the drop. This sees a boundary that has moved, even if no known row has crossed it.
        The estimate is capped by what the class's own held-out rows make plausible.
        """
        if not self._rare_margins:
            return 0.0
        found = class_margins(self._decision_rule, student, self._X, self._threads)
        drops = self._held_margins - found
        losses = []
        for number, margins in self._rare_margins.items():
            near = drops[self._near_boundary(number), number]
            chances = np.interp(near, margins, np.arange(len(margins)) / len(margins))
            is_lost = found[self._classes == number, number] <= 0
            losses.append(min(np.mean(chances * (near > 0)), _largest_rate(is_lost)))
        return float(max(losses))

    def report(self, student: Expansion) -> Compression:
        """Return the figures that a compressed model keeps of its comparison with the original."""
        teacher, X, threads = self._teacher, self._X, self._threads
        squares = sum(
            ((student.scores(batch, threads) - teacher.scores(batch, threads)) ** 2).sum()
            for _, batch in teacher.batches(X)
        )
        error = float(np.sqrt(squares / X.shape[0] / len(teacher.intercepts)))
        return Compression(
            n_support=teacher.centers.shape[0],
            n_centers=student.centers.shape[0],
            n_held_out=X.shape[0],
            agreement=self.agreement(student),
            error=self._decision_rule.factor * error,
            distance=self._distances(student),
            intercept_change=student.intercepts - teacher.intercepts,
        )

    def _distances(self, student: Expansion) -> Floats:
        """Return each output's Hilbert-space distance from the original, with rounding added."""
        teacher, threads = self._teacher, self._threads
        squared = self.squared_norms + inner_products(student, student, threads)
        squared -= 2 * inner_products(teacher, student, threads)
        sizes = sum(
            abs(each.coefficients).T @ np.sqrt(np.abs(each.diagonal(each.centers, threads)))
            for each in (teacher, student)
        )
        return np.sqrt(np.maximum(squared, 0) + _KERNEL_ERROR * sizes**2)


def _largest_rate(events: np.ndarray) -> float:
    """Return about the upper 95% confidence limit of a rate: with no event, the rule of three."""
    count = np.count_nonzero(events)
    return float(count + 2 * np.sqrt(count) + 3) / max(len(events), 1)


def _has_function(kernel: Kernel) -> bool:
    """Return whether any part of the kernel is a Python function."""
    parameters = kernel.get_params(deep=True).values()
    return any(callable(each) and not isinstance(each, Kernel) for each in parameters)


def _with_signs_of(X: Data, probes: Data) -> Data:
    """Make the probes nonnegative in the features where X is, as some kernels require."""
    if not sp.issparse(probes):
        return np.where(dense(X.min(axis=0)) < 0, probes, np.abs(probes))
    probes = sp.csr_array(probes)
    is_signed = np.isin(probes.indices, X.indices[X.data < 0])
    probes.data = np.where(is_signed, probes.data, np.abs(probes.data))
    return probes


def _is_free(model: FittedModel[Any], margins: Floats, tol: float) -> np.ndarray:
    """Mark rows with the margin of a free support vector: 1 in a classifier, 0 in a detector."""
    distances = np.abs(margins - isinstance(model.decision_rule, Vote))
    return distances <= model.decision_tolerance(tol)


def _margins_of_new_rows(margins: Floats, is_free: np.ndarray) -> Floats:
    """Estimate the margins that a class's new rows would have, in rising order from zero.

    The fit set the margins of free support vectors, and a new row in the place of one would lie
    nearer the boundary. So they are spread evenly from zero to the class's median margin.
    """
    spread = np.linspace(0, np.median(margins), np.count_nonzero(is_free) + 1)
    return np.sort(np.append(margins[~is_free], spread))
