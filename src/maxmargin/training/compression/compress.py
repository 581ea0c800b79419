"""The course of a compression: the rows that it fits to and is judged on, and how many centres."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from maxmargin._arrays import sample_of
from maxmargin._streamed import in_parts
from maxmargin._types import Data, Floats
from maxmargin.kernels import Linear
from maxmargin.kernels.base import lowered
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.machines.parameters import RULES, check_argument, number
from maxmargin.model import voting
from maxmargin.model.expansion import Expansion
from maxmargin.model.fitted import FittedModel
from maxmargin.model.readouts import Region, Vote
from maxmargin.solver.certificate import Certificate, combine
from maxmargin.training.centres.limits import centre_count, refuse_indefinite
from maxmargin.training.centres.selection import Choice
from maxmargin.training.compression.imitation import Imitation
from maxmargin.training.compression.trial import Trial
from maxmargin.training.recipe import Recipe

#: At most this many rows are looked at, and there must be the second number.
MOST_ROWS, _LEAST_ROWS = 100_000, 10
#: This share of them is held out, up to so many.
_HELD_SHARE, _MOST_HELD = 0.2, 8000
#: About this many of the others are fitted to, or so many for each centre.
_FITTED_ROWS, _ROWS_PER_CENTRE = 16_000, 16
#: The search doubles from the first count up to the second, and bisects to within this ratio.
_FIRST_COUNT, _LAST_COUNT, _FINE_ENOUGH = 4, 4096, 1.15
_SHARE = number(lambda value: 0 < value <= 1, "a number above 0 and at most 1")


def refuse_incompressible(model: object) -> FittedModel[Any]:
    if not isinstance(model, FittedModel) or isinstance(model.kernel, Linear):
        raise TypeError(
            "compress takes an SVM whose kernel is not linear. A linear one predicts by one dot "
            "product already, whatever its support vectors."
        )
    if isinstance(model.kernel, Precomputed):
        raise ValueError(
            "compress cannot evaluate a precomputed kernel at new centres. Fit with the kernel "
            "as a function, or from maxmargin.kernels."
        )
    if model.expansion.centres.ndim != 2:
        raise ValueError(
            "compress needs centres that are rows of numbers, and this model's are strings or "
            "other objects. For a small model of those, use maxmargin.Nystroem and LinearSVC."
        )
    if not len(model.support):
        raise ValueError("This model has no support vectors, so there is nothing to compress.")
    refuse_indefinite(model.kernel, sample_of(model.expansion.centres, 128))
    return model


def compressed(
    recipe: Recipe,
    model: FittedModel[Any],
    X: Data,
    *,
    n_centers: int | None,
    agreement: float,
    seed: int,
    threads: int,
) -> tuple[Recipe, FittedModel[Any]]:
    check_argument("compress", "n_centers", n_centers, RULES["n_centers"])
    check_argument("compress", "agreement", agreement, _SHARE)
    if X.shape[0] < _LEAST_ROWS:
        raise ValueError(
            f"compress needs at least {_LEAST_ROWS} rows like those to be predicted, and got "
            f"{X.shape[0]}. Thousands are better; the training rows will do."
        )
    students = _Students(model, X, seed, threads)
    if n_centers is None:
        student = _smallest(students, agreement)
    else:
        student = students.with_centres(n_centers)
    readout = model.readout
    unproven = Certificate("approximate", math.inf, math.inf, -math.inf)
    result = FittedModel.spanned(
        student,
        replace(readout, conventions=None) if isinstance(readout, Vote) else readout,
        **{name: getattr(model, name) for name in ("schema", "gamma", "shape", "prices", "tubes")},
        iterations=np.zeros_like(model.iterations),
        certificate=combine([unproven] * len(student.offsets)),
        compression=students.trial.report(student),
    )
    return _recipe_of(result, recipe), result


class _Students:
    def __init__(self, model: FittedModel[Any], X: Data, seed: int, threads: int) -> None:
        self._model, self._X, self._seed, self._threads = model, X, seed, threads
        random = np.random.default_rng(seed)
        rows = random.choice(X.shape[0], min(X.shape[0], MOST_ROWS), replace=False)
        held = min(int(_HELD_SHARE * len(rows)), _MOST_HELD)
        self.trial, self._rows = (
            Trial(model, X[np.sort(rows[:held])], threads),
            np.sort(rows[held:]),
        )
        self.teacher, self.most = model.expansion, len(model.support)
        parts = in_parts(X, self._rows)
        self._weight = np.concatenate([_importance(model, part, threads) for _, part in parts])
        self._lots = random.random(len(self._rows))

    def with_centres(self, count: int) -> Expansion:
        teacher = self.teacher
        if count >= self.most:
            return teacher
        count = centre_count(count, self.most, len(teacher.offsets))
        choice = Choice(lowered(teacher.kernel), teacher.centres, count, self._threads)
        choice.add_from(np.random.default_rng(self._seed).permutation(self.most))
        start = teacher.centres[choice.rows if len(choice.rows) else [0]]
        return self._imitation(max(_FITTED_ROWS, _ROWS_PER_CENTRE * count)).from_centres(start)

    def _imitation(self, size: int) -> Imitation:
        """On rows drawn by their weights, each standing for those left out (Duffield, 2007)."""
        priorities, level = self._weight / (1 - self._lots), 0.0
        if size < len(priorities):
            level = np.partition(priorities, -size - 1)[-size - 1]
        X, teacher = self._X[self._rows[drawn := priorities > level]], self.teacher
        return Imitation(
            teacher,
            float(self.trial.squared_norms.sum()),
            X,
            teacher.scores(X, self._threads) - teacher.offsets,
            np.maximum(self._weight[drawn], level),
            moves_offsets=not isinstance(self._model.readout, Region),
            threads=self._threads,
        )


def _importance(model: FittedModel[Any], X: Data, threads: int) -> Floats:
    """A label is most easily changed near the boundary."""
    if not isinstance(vote := model.readout, Vote):
        return np.ones(X.shape[0])
    weights, k = np.empty(X.shape[0]), len(vote.classes)
    for part, batch in model.expansion.batches(X):
        scores = model.expansion.scores(batch, threads)
        pairs, _ = voting.contests(voting.winners(scores, k, break_ties=False), k)
        weights[part] = 1 / (1 + np.abs(np.take_along_axis(scores, pairs, axis=1)).min(axis=1)) ** 2
    return weights


def _smallest(students: _Students, agreement: float) -> Expansion:
    too_few, enough, best = 0, students.most, None
    while enough > max(_FINE_ENOUGH * too_few, too_few + 1):
        middle = (too_few + enough) // 2
        count = middle if best else min(2 * too_few or _FIRST_COUNT, middle)
        if count > _LAST_COUNT:
            break
        student = students.with_centres(count)
        if students.trial.is_passed(student, agreement):
            enough, best = count, student
        else:
            too_few = count
    if best is None:
        warnings.warn(
            f"No model of up to {too_few:,} centres reaches an agreement of {agreement:g}, so all "
            f"{students.most:,} support vectors are kept. Lower it, or give a number of centres.",
            stacklevel=4,
        )
    return best or students.teacher


def _recipe_of(model: FittedModel[Any], old: Recipe) -> Recipe:
    """Of the estimator that would fit such a model. ν gives way to the C and ε that it implied."""
    if isinstance(model.readout, Region):
        return old.but(checkpoint=None)
    name = "ApproximateSVC" if isinstance(model.readout, Vote) else "ApproximateSVR"
    recipe = Recipe.of(name).but(**old.parameters)
    if "nu" in old.parameters and np.isfinite(price := model.prices.mean()) and price > 0:
        recipe = recipe.but(C=float(price), epsilon=max(float(model.tubes.mean()), 0.0))
    return recipe.but(n_centers=len(model.support), checkpoint=None, max_iter=-1)
