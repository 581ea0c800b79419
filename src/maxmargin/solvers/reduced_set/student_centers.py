"""Chooses a compressed model's first centers: how many fit a budget, which, and for which classes.

The original model is called the teacher and a compressed one a student, as in distillation.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import cells_per_row, dense
from maxmargin._types import Indices
from maxmargin.kernels.base import lowered
from maxmargin.model.decision_rules import Vote
from maxmargin.model.expansion import Expansion
from maxmargin.model.fitted import FittedModel
from maxmargin.solvers.reduced_set.agreement import class_count, predicted_classes
from maxmargin.solvers.reduced_set.centers import CenterSelector, center_count
from maxmargin.solvers.reduced_set.least_squares import can_move

#: No more centers than this are fitted unless their number is given, since time grows with its
#: square.
LAST_COUNT = 4096
#: Centers that belong to a class must be about this many times as many as shared ones to be as
#: accurate. So they are used only where each is smaller by more than this.
_COST_OF_CLASSES = 2

#: Returns a model's size in bytes.
SizeOf = Callable[[FittedModel[Any]], int]


class StudentCenters:
    """Chooses some of a teacher's support vectors, as a student whose coefficients are still zero.

    With many classes each center belongs to one class, as a support vector does, and has only a
    coefficient against each other class. That needs `n_centers` to allow one for each class.
    """

    def __init__(
        self, model: FittedModel[Any], n_centers: int | None, seed: int, threads: int
    ) -> None:
        self._model, self._teacher, self._threads = model, model.expansion, threads
        self.most, self._n_classes = len(model.support), class_count(model.decision_rule)
        self._order = np.random.default_rng(seed).permutation(self.most)
        #: Each support vector's class, or None if all outputs are to share the centers.
        self._classes: Indices | None = None
        if self._has_many_classes() and (n_centers is None or n_centers >= self._n_classes):
            counts = counts_of(model)
            self._classes = (
                predicted_classes(
                    model.decision_rule, self._teacher, self._teacher.centers, threads
                )
                if counts is None
                else np.arange(self._n_classes).repeat(counts)
            )

    @property
    def least(self) -> int:
        """The fewest centers with which every output can have some."""
        return 1 if self._classes is None else self._n_classes

    def chosen(self, count: int) -> FittedModel[Any]:
        """Choose at most `count` centers. If the teacher has no more, it stays as it is."""
        if count >= self.most:
            return self._student(self._teacher, counts_of(self._model))
        if self._classes is None:
            count = center_count(count, self.most, len(self._teacher.intercepts))
            return self._on_rows(self._best(self._order, count), None)
        count = center_count(count, self.most, self._n_classes - 1)
        quotas = _apportioned(count, np.bincount(self._classes, minlength=self._n_classes))
        classes = self._classes[self._order]
        rows = [self._best(self._order[classes == at], quota) for at, quota in enumerate(quotas)]
        return self._on_rows(np.concatenate(rows), np.array(list(map(len, rows))))

    def within(self, max_bytes: int, size_of: SizeOf, n_centers: int | None) -> FittedModel[Any]:
        """Choose as many centers as both limits allow, or raise ValueError if not even one fits."""
        is_allowed = n_centers is None or n_centers >= self.most
        if is_allowed and size_of(whole := self.chosen(self.most)) <= max_bytes:
            return whole
        require_room(max_bytes, size := size_of(best := self.chosen(1)))
        empty = size_of(self._on_rows(self._order[:0], counts_of(best)))
        count, fits, too_many = 1, 1, min((n_centers or LAST_COUNT) + 1, self.most)
        # Extrapolate from the last size. That is exact at once unless the centers are sparse.
        while (count := min(count * (max_bytes - empty) // (size - empty), too_many - 1)) > fits:
            if (size := size_of(student := self.chosen(count))) > max_bytes:
                too_many = count
            elif len(student.support) < count:  # They span all the support vectors.
                return student
            else:
                fits, best = count, student
        return best

    def _has_many_classes(self) -> bool:
        """Return whether centers that belong to a class make a smaller model than shared ones."""
        k, vectors = self._n_classes, self._teacher.centers
        width = vectors.shape[1] if can_move(self._teacher) else cells_per_row(vectors)
        return width + k * (k - 1) / 2 > _COST_OF_CLASSES * (width + k - 1)

    def _best(self, candidates: Indices, count: int) -> Indices:
        """Return up to `count` of these support vectors, those that best explain the others."""
        teacher = self._teacher
        selector = CenterSelector(lowered(teacher.kernel), teacher.centers, count, self._threads)
        selector.add_from(candidates)
        return selector.rows if len(selector.rows) else candidates[: min(count, 1)]

    def _on_rows(self, rows: Indices, counts: Indices | None) -> FittedModel[Any]:
        teacher = self._teacher
        centers = dense(teacher.centers[rows]) if can_move(teacher) else teacher.centers[rows]
        zeros = sp.csc_array((len(rows), len(teacher.intercepts)))
        return self._student(Expansion(teacher.kernel, centers, zeros, teacher.intercepts), counts)

    def _student(self, expansion: Expansion, counts: Indices | None) -> FittedModel[Any]:
        model, rule = self._model, self._model.decision_rule
        kept = ("schema", "gamma", "shape", "effective_Cs", "epsilons", "smoothing", "libsvm")
        return FittedModel.on_basis(
            expansion,
            replace(rule, counts=counts) if isinstance(rule, Vote) else rule,
            iterations=np.zeros_like(model.iterations),
            certificate=None,
            **{name: getattr(model, name) for name in kept},
        )


def counts_of(model: FittedModel[Any]) -> Indices | None:
    """Return the number of centers in each class, or None if all outputs share the centers."""
    return model.decision_rule.counts if isinstance(model.decision_rule, Vote) else None


def require_room(max_bytes: int, least: int) -> None:
    """Raise ValueError if the budget is under `least`, the size of the smallest model."""
    if max_bytes < least:
        raise ValueError(
            f"No model fits in {max_bytes:,} bytes, since the numbers of the smallest take "
            f"{least:,}. Allow at least that many, or fit a model of fewer columns or classes."
        )


def _apportioned(count: int, sizes: Indices) -> Indices:
    """Divide `count` centers among classes, by the square roots of their numbers of candidates.

    This is Adams's method of apportionment, in which every class gets one before any gets two.
    """
    classes = np.arange(len(sizes)).repeat(sizes)
    ranks = np.arange(len(classes)) - classes.searchsorted(classes)
    order = np.lexsort((-sizes[classes], ranks / np.sqrt(sizes[classes])))
    return np.bincount(classes[order[:count]], minlength=len(sizes))
