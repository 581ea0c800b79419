"""Compresses a model: samples the rows to fit to and to judge on, and searches for a size.

The original model is called the teacher and a compressed one a student, as in distillation.
"""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from maxmargin._arrays import dense, in_parts, sample_of
from maxmargin._types import Data, Floats, Indices
from maxmargin.formulations.parameters import NONE, RULES, check_argument, integer, number
from maxmargin.kernels import Linear
from maxmargin.kernels.base import takes_as_given
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.kernels.samples import joined
from maxmargin.model import voting
from maxmargin.model.decision_rules import Region, Vote
from maxmargin.model.fitted import FittedModel
from maxmargin.optim.certificate import Certificate, combine
from maxmargin.runtime.settings import EstimatorSpec
from maxmargin.solvers.reduced_set.agreement import (
    Comparison,
    LabeledSample,
    class_count,
    own_margins,
    predicted_classes,
    sample_by_class,
)
from maxmargin.solvers.reduced_set.centers import refuse_indefinite
from maxmargin.solvers.reduced_set.least_squares import ReducedSetFit, Rows, Systems, can_move
from maxmargin.solvers.reduced_set.student_centers import (
    LAST_COUNT,
    SizeOf,
    StudentCenters,
    counts_of,
)

#: At most this many rows are used, divided equally among the classes.
MOST_ROWS = 100_000
#: With fewer rows than this, too few could be held out.
_LEAST_ROWS = 10
#: This fraction of each class's rows is held out.
_HELD_FRACTION = 0.2
#: At most this many rows are held out, divided equally among the classes.
_MOST_HELD = 8000
#: A class's total weight is at least this fraction of the mean. Equal totals would trade many rows
#: of a common class for a few of a rare one.
_LEAST_CLASS_WEIGHT = 0.25
#: A student is fitted to about this many of the rows that are not held out.
_FITTED_ROWS = 16_000
#: A student with many centers is fitted to this many rows per center, if that is more.
_ROWS_PER_CENTER = 16
#: The search for the fewest centers starts with this many, and doubles until they suffice.
_FIRST_COUNT = 4
#: The search bisects until the counts that fail and suffice are within this ratio.
_FINE_ENOUGH = 1.15
#: The values that `max_bytes` may take.
_BYTES_RULE = integer(lambda value: value > 0, "a positive integer, such as 32_000") | NONE
#: The values that `agreement` may take.
_AGREEMENT_RULE = number(lambda value: 0 < value <= 1, "a number above 0 and at most 1")


def check_limits(n_centers: Any, max_bytes: Any, agreement: Any) -> None:
    """Raise an error unless these are valid arguments of `compress`."""
    check_argument("compress", "n_centers", n_centers, RULES["n_centers"])
    check_argument("compress", "max_bytes", max_bytes, _BYTES_RULE)
    check_argument("compress", "agreement", agreement, _AGREEMENT_RULE)


def refuse_incompressible(model: object) -> FittedModel[Any]:
    """Return `model` if it can be compressed, and otherwise raise an error that says why not."""
    if not isinstance(model, FittedModel) or isinstance(model.kernel, Linear):
        raise TypeError(
            "compress takes an SVM whose kernel is not linear. A linear one predicts by one dot "
            "product already, whatever its support vectors."
        )
    if isinstance(model.kernel, Precomputed):
        raise ValueError(
            "compress cannot evaluate a precomputed kernel at new centers. Fit with the kernel "
            "as a function, or from maxmargin.kernels."
        )
    if model.expansion.centers.ndim != 2 and not takes_as_given(model.kernel):
        raise ValueError(
            "compress needs centers that are rows of numbers, and this model's are strings or "
            "other objects. For a small model of those, use maxmargin.Nystroem and LinearSVC."
        )
    if not len(model.support):
        raise ValueError("This model has no support vectors, so there is nothing to compress.")
    refuse_indefinite(model.kernel, sample_of(model.expansion.centers, 128))
    return model


def compressed(
    spec: EstimatorSpec,
    model: FittedModel[Any],
    X: Data,
    *,
    n_centers: int | None,
    max_bytes: int | None,
    size_of: SizeOf,
    agreement: float,
    seed: int,
    threads: int,
) -> tuple[EstimatorSpec, FittedModel[Any]]:
    """Compress `model` on rows like X, and return the result's estimator spec and model.

    It gets as many centers as `n_centers` and `max_bytes` allow. With neither, it gets about the
    fewest that reach `agreement`.
    """
    if X.shape[0] < _LEAST_ROWS:
        raise ValueError(
            f"compress needs at least {_LEAST_ROWS} rows like those to be predicted, and got "
            f"{X.shape[0]}. Thousands are better; the training rows will do."
        )
    if isinstance(decision_rule := model.decision_rule, Vote):
        decision_rule = replace(decision_rule, conventions=None)
    model = replace(model, decision_rule=decision_rule)
    centers, start = StudentCenters(model, n_centers, seed, threads), None
    if max_bytes is not None:
        start = centers.within(max_bytes, size_of, n_centers)
    elif n_centers is not None:
        start = centers.chosen(n_centers)
    students = _Students(model, X, spec.parameters["tol"], seed, threads)
    student = students.fitted(start) if start else _smallest(centers, students, agreement)
    unproven = Certificate("approximate", math.inf, math.inf, -math.inf)
    result = replace(
        student,
        certificate=combine([unproven] * len(model.expansion.intercepts)),
        compression=students.comparison.report(student.expansion),
    )
    return _spec_of(result, spec), result


class _Students:
    """Fits compressed models of any size to one teacher, all from the same sample of X."""

    def __init__(
        self, model: FittedModel[Any], X: Data, tol: float, seed: int, threads: int
    ) -> None:
        self._model, self._threads, self._teacher = model, threads, model.expansion
        random = np.random.default_rng(seed)
        self._X, rows, classes = _sampled(model, X, random, threads)
        is_held = _held_out(classes, class_count(model.decision_rule))
        margins = own_margins(model, self._X, rows, classes, threads)
        sample = LabeledSample(rows, classes, margins, is_held)
        self.comparison = Comparison(model, self._X, sample, tol, random, threads)
        self._rows, self._classes = rows[~is_held], classes[~is_held]
        self._weight = _importance(model, classes[~is_held], margins[~is_held])
        self._uniforms = random.random(len(self._rows))
        #: The last rows drawn, by the number asked for. Most students use the same.
        self._drawn: dict[int, list[Rows]] = {}

    def fitted(self, start: FittedModel[Any]) -> FittedModel[Any]:
        """Return the student that is fitted from a choice of `StudentCenters`, or the teacher."""
        teacher, count = self._teacher, len(start.support)
        if start.expansion is teacher:
            return start
        counts = counts_of(start)
        size = max(_FITTED_ROWS, _ROWS_PER_CENTER * count)
        if size not in self._drawn:
            self._drawn = {size: self._draw(size, by_class=counts is not None)}
        fit = ReducedSetFit(
            teacher,
            float(self.comparison.squared_norms.sum()),
            Systems.shared(count, len(teacher.intercepts))
            if counts is None
            else Systems.by_pair(counts),
            self._drawn[size],
            moves_intercepts=not isinstance(self._model.decision_rule, Region),
            threads=self._threads,
        )
        return replace(start, expansion=fit.from_centers(start.expansion.centers))

    def _draw(self, size: int, *, by_class: bool) -> list[Rows]:
        """Return at most `size` rows to fit to, drawn by priority sampling.

        A drawn row's weight is raised so that it stands for those left out (Duffield, Lund and
        Thorup, 2007, "Priority sampling for estimation of arbitrary subset sums").
        """
        priorities, threshold = self._weight / (1 - self._uniforms), 0.0
        if size < len(priorities):
            threshold = np.partition(priorities, -size - 1)[-size - 1]
        X, teacher = self._X[self._rows[drawn := priorities > threshold]], self._teacher
        X, weight = dense(X) if can_move(teacher) else X, np.maximum(self._weight[drawn], threshold)
        if not by_class:
            scores = teacher.scores(X, self._threads) - teacher.intercepts
            return [Rows(X, np.zeros(1, np.intp), weight[None], scores[None])]
        classes = self._classes[drawn]
        members = {at: np.flatnonzero(classes == at) for at in np.unique(classes)}
        return [self._of_class(at, X[rows], weight[rows]) for at, rows in members.items()]

    def _of_class(self, number: int, X: Data, weight: Floats) -> Rows:
        """Return one class's rows for its own pairs. A row weighs most in its closest contest."""
        teacher, rule = self._teacher, self._model.decision_rule
        assert isinstance(rule, Vote)
        (pairs,), (signs,) = voting.pairs_of_labels(np.array([number]), class_count(rule))
        parts = (teacher.scores(batch, self._threads)[:, pairs] for _, batch in teacher.batches(X))
        scores = np.vstack(list(parts))
        thresholds = np.broadcast_to(rule.thresholds, len(teacher.intercepts))[pairs]
        nearness = _nearness(np.maximum((scores - thresholds) * signs, 0.0)).T
        scores -= teacher.intercepts[pairs]
        return Rows(X, pairs, weight * nearness / nearness.max(axis=0), scores.T[:, :, None])


def _sampled(
    model: FittedModel[Any], X: Data, random: np.random.Generator, threads: int
) -> tuple[Data, Indices, Indices]:
    """Sample X by class, and return an array, the rows of it to use, and their classes.

    The array is X, unless X has almost no rows of some class. Then it is the sample followed by the
    support vectors of that class.
    """
    numbered = ((part, np.arange(*at.indices(X.shape[0]))) for at, part in in_parts(X))
    rows, classes = sample_by_class(model, numbered, MOST_ROWS, random, threads)
    is_lacking = np.bincount(classes, minlength=class_count(model.decision_rule)) < _LEAST_ROWS
    if not is_lacking.any():
        return X, rows, classes
    vectors = model.expansion.centers
    of_vectors = predicted_classes(model.decision_rule, model.expansion, vectors, threads)
    added = random.permutation(np.flatnonzero(is_lacking[of_vectors]))
    classes = np.append(classes, of_vectors[added])
    return joined(X[rows], vectors[added]), np.arange(len(classes)), classes


def _held_out(classes: Indices, n_classes: int) -> np.ndarray:
    """Mark the first rows of each class as held out. The rows are in a random order."""
    is_held = np.arange(len(classes)) == 0
    for each in range(n_classes):
        own = np.flatnonzero(classes == each)
        is_held[own[: min(round(_HELD_FRACTION * len(own)), _MOST_HELD // n_classes or 1)]] = True
    return is_held


def _importance(model: FittedModel[Any], classes: Indices, margins: Floats) -> Floats:
    """Return each row's weight in the fit: more near the boundary, and more in a rare class.

    The boundary is where a label is most easily changed.
    """
    weights = _nearness(margins) if isinstance(model.decision_rule, Vote) else np.ones(len(margins))
    totals = np.bincount(classes, weights)
    return weights * np.maximum(_LEAST_CLASS_WEIGHT * totals.mean() / totals[classes], 1.0)


def _nearness(margins: Floats) -> Floats:
    """Return a weight that falls from 1 with the distance from the boundary."""
    return 1 / (1 + margins) ** 2


def _smallest(centers: StudentCenters, students: _Students, agreement: float) -> FittedModel[Any]:
    """Return about the smallest student that meets `agreement`, or warn and return the teacher."""
    too_few, enough, best = 0, centers.most, None
    while enough > max(_FINE_ENOUGH * too_few, too_few + 1):
        middle = (too_few + enough) // 2
        count = middle if best else min(2 * too_few or max(_FIRST_COUNT, centers.least), middle)
        if count > LAST_COUNT:
            break
        student = students.fitted(centers.chosen(count))
        if students.comparison.agreement(student.expansion) >= agreement:
            enough, best = count, student
        else:
            too_few = count
    if best is None:
        warnings.warn(
            f"No model of up to {too_few:,} centers reaches an agreement of {agreement:g}, so all "
            f"{centers.most:,} support vectors are kept. Lower it, or give a number of centers.",
            stacklevel=4,
        )
    return best or centers.chosen(centers.most)


def _spec_of(model: FittedModel[Any], old: EstimatorSpec) -> EstimatorSpec:
    """Return the spec of an estimator that would fit such a model.

    ν is replaced by the C and ε that it implied.
    """
    if isinstance(model.decision_rule, Region):
        return old.but(checkpoint=None)
    name = "ApproximateSVC" if isinstance(model.decision_rule, Vote) else "ApproximateSVR"
    spec = EstimatorSpec.of(name).but(**old.parameters)
    if (
        "nu" in old.parameters
        and np.isfinite(effective_C := model.effective_Cs.mean())
        and effective_C > 0
    ):
        spec = spec.but(C=float(effective_C), epsilon=max(float(model.epsilons.mean()), 0.0))
    return spec.but(n_centers=len(model.support), checkpoint=None, max_iter=-1)
