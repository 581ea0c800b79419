"""The folds of a search, and the work of fitting and scoring its cells on them."""

from __future__ import annotations

import inspect
import time
import warnings
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring, r2_score
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing

from maxmargin._types import Floats, Indices
from maxmargin.estimators.classification import SVC
from maxmargin.estimators.regression import SVR
from maxmargin.estimators.search.grids import Cell, Outcome
from maxmargin.estimators.validation import check_weights
from maxmargin.model import voting
from maxmargin.solver.certificate import combine
from maxmargin.solver.control import Control
from maxmargin.training.kernel_choice import resolve_gamma, resolve_kernel
from maxmargin.training.search.continuation import Continuation, bytes_kept, members_of
from maxmargin.training.trainer import Trainer


class _Known(NamedTuple):
    """Samples whose scores the solver has already found."""

    X: Any
    scores: Floats


class _FoldSVC(SVC):
    _known: _Known | None = None

    def decision_function(self, X: Any) -> Floats:
        if self._known is None or X is not self._known.X:
            return super().decision_function(X)
        return self._known.scores[:, 0].copy()

    def predict(self, X: Any) -> np.ndarray:
        if self._known is None or X is not self._known.X:
            return super().predict(X)
        return self.classes_[voting.winners(self._known.scores, 2, break_ties=False)]


class _FoldSVR(SVR):
    _known: _Known | None = None

    def predict(self, X: Any) -> Floats:
        if self._known is None or X is not self._known.X:
            return super().predict(X)
        scores = self._known.scores.copy()
        return scores[:, 0] if scores.shape[1] == 1 else scores


@dataclass
class _Fold:
    #: Has settled its classes and their weights from the fold's training rows.
    model: Any
    #: Both are zero outside the training rows. `weight` includes the classes' factors.
    sample_weight: Floats
    weight: Floats
    test: Indices


class CrossValidation:
    """Everything that a search's cells share. It can be pickled, to be sent to a cluster."""

    def __init__(
        self, estimator: Any, X: Any, y: Any, sample_weight: Any, control: Control
    ) -> None:
        """Checks the data. `estimator` has every parameter that the grid does not set."""
        self.model = (_FoldSVC if is_classifier(estimator) else _FoldSVR)(
            **estimator.get_params(deep=False)
        )
        self.X, self.y, self.weight, trainer = self.model._prepare(X, y, sample_weight, control)
        self.members = members_of(self.model, self.y, self.weight)
        self.trainer: Trainer = trainer
        self.sample_weight = check_weights(sample_weight, len(self.weight))
        self._weighted = sample_weight is not None
        self._given_X = X.tocsr() if hasattr(X, "tocsr") else _indexable(X)
        self._given_y = _indexable(y)
        self._limits = control.tol, control.max_iter
        self.folds: list[_Fold] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "trainer": None}

    def control(self, seconds: float) -> Control:
        return Control(*self._limits, deadline=time.monotonic() + seconds)

    def use_scoring(self, scoring: Any) -> None:
        self._scorer = check_scoring(self.model, scoring)
        needs = getattr(self._scorer, "_response_method", None if scoring else "predict")
        if needs == "predict_proba" and not hasattr(self.model, needs):
            raise ValueError(
                f"scoring={scoring!r} needs probabilities. Use SVCCV(probability='calibrated'), "
                "or probability=True for those that agree with predict."
            )
        if needs not in (None, "predict_proba") and is_classifier(self.model):
            self.model.probability = False  # calibrating every fold would change no score
        if is_classifier(self.model) and scoring in (None, "accuracy"):
            self._scorer = _accuracy
        elif not is_classifier(self.model) and scoring in (None, "r2"):
            self._scorer = _r2
        if self._weighted and not _accepts_weights(self._scorer):
            self._weighted = False
            warnings.warn(
                f"scoring={scoring!r} takes no sample_weight, so the weights count in training "
                "but not in the scores.",
                stacklevel=4,
            )

    def split(self, cv: Any, groups: Any) -> None:
        classifier = is_classifier(self.model)
        if classifier and isinstance(cv, Integral):
            counts = np.bincount(self.y[self.weight > 0])
            if counts.min() < cv:
                rarest = self.model.classes_[counts.argmin()]
                raise _too_rare(rarest, f"has fewer rows ({counts.min()}) than folds ({cv})")
        splitter = check_cv(cv, self._given_y, classifier=classifier)
        splits = splitter.split(self._given_X, self._given_y, groups)
        self.folds = [self._fold(number, *rows) for number, rows in enumerate(splits)]
        if not self.folds:
            raise ValueError("cv gave no folds. If it is a generator, it may have been used up.")

    def _fold(self, number: int, train: Any, test: Any) -> _Fold:
        everyone = np.arange(len(self.weight))
        if not len(train) or not len(test):
            raise ValueError(f"Fold {number} has no training rows or no test rows. Change cv.")
        counts = np.bincount(everyone[train], minlength=len(everyone))
        sample_weight = counts * self.sample_weight
        if self._weighted and not self.sample_weight[test].any():
            raise ValueError(f"Every test row of fold {number} has weight 0. Change cv.")
        used = (sample_weight > 0) & (self.weight > 0)
        if not used.any():
            raise ValueError(f"Every training row of fold {number} has weight 0. Change cv.")
        if is_classifier(self.model):
            counts = np.bincount(self.y[used], minlength=len(self.model.classes_))
            if not counts.all():
                missing = self.model.classes_[counts.argmin()]
                raise _too_rare(missing, f"has no training row in fold {number}")
        model = copy(self.model)
        with warnings.catch_warnings(action="ignore"):  # any was given for the whole data
            weight = model._check_y(self._given_y, sample_weight)[1]
        return _Fold(model, np.where(used, sample_weight, 0.0), weight, everyone[test])

    def lanes(self, tasks: int) -> int:
        """How many calls of `evaluate` may run at once, sharing `cache_size`."""
        sizes = [len(rows) for rows in self.members]
        kept = sum(bytes_kept(self.trainer, size, len(self.folds)) for size in sizes)
        room = int(self.trainer.policy.cache_bytes // kept)
        lanes = self.trainer.lanes([max(sizes)] * tasks)
        # With no room for one lane's problem, nothing is kept.
        return lanes if room == 0 and len(sizes) == 1 else min(lanes, max(room, 1))

    def evaluate(
        self, cells: Sequence[Cell], control: Control, threads: int
    ) -> Iterator[tuple[Cell, Outcome]]:
        """Cells that differ only in C, from the least C up, until the time runs out."""
        models = [copy(fold.model) for fold in self.folds]
        for model, fold in zip(models, self.folds, strict=True):
            model.set_params(**cells[0].params, n_jobs=threads)
            model._gamma = resolve_gamma(model, self.X, fold.sample_weight, threads)
        # gamma="scale" gives each fold a kernel of its own.
        by_gamma = {model._gamma: model for model in models}
        continuations = {
            gamma: Continuation(
                model._trainer(resolve_kernel(model, gamma), self.X, control, threads),
                self.X,
                self.y,
                {at: self.folds[at].weight for at, m in enumerate(models) if m._gamma == gamma},
                self.members,
                model.cache_size * 2**20 / len(by_gamma),
            )
            for gamma, model in by_gamma.items()
        }
        for cell in sorted(cells, key=lambda cell: cell.C):
            columns, certificates = [], []
            for number, (prepared, fold) in enumerate(zip(models, self.folds, strict=True)):
                if control.out_of_time():
                    return
                started, model = time.perf_counter(), copy(prepared)
                model.C, continuation = cell.C, continuations[model._gamma]
                continuation.fit(model, number)
                if any(part.status == "time_limit" for part in model.certificate_.parts):
                    return
                fitted = time.perf_counter()
                score = self._score(model, fold.test, continuation.scores(fold.test))
                columns.append((score, fitted - started, time.perf_counter() - fitted))
                certificates.append(model.certificate_)
            scores, fit_times, score_times = np.transpose(columns)
            yield cell, Outcome(scores, fit_times, score_times, combine(certificates).status)

    def _score(self, model: Any, test: Indices, scores: Floats | None) -> float:
        X, y = _rows_of(self._given_X, test), _rows_of(self._given_y, test)
        if scores is not None and len(getattr(model, "classes_", ())) <= 2:
            model._known = _Known(X, scores)
        weights = {"sample_weight": self.sample_weight[test]} if self._weighted else {}
        score = self._scorer(model, X, y, **weights)
        if np.ndim(score) or np.asarray(score).dtype.kind not in "biuf":
            raise ValueError(f"scoring must return one number, and returned {score!r}.")
        return float(score)


def _indexable(values: Any) -> Any:
    return values if hasattr(values, "iloc") or isinstance(values, list) else np.asarray(values)


def _rows_of(values: Any, rows: Indices) -> Any:
    return values[rows] if isinstance(values, np.ndarray) else _safe_indexing(values, rows)


def _accuracy(model: Any, X: Any, y: Any, sample_weight: Floats | None = None) -> float:
    """scikit-learn's would check the labels again, which can take as long as the fit."""
    return float(np.average(model.predict(X) == np.ravel(y), weights=sample_weight))


def _r2(model: Any, X: Any, y: Any, sample_weight: Floats | None = None) -> float:
    """As quick, where the targets vary. scikit-learn settles the other cases."""
    predicted, average = model.predict(X), partial(np.average, axis=0, weights=sample_weight)
    y = np.asarray(y, dtype=np.float64).reshape(predicted.shape)
    spread = average((y - average(y)) ** 2)
    if len(y) < 2 or not spread.all():
        return float(r2_score(y, predicted, sample_weight=sample_weight))
    return float(np.mean(1 - average((y - predicted) ** 2) / spread))


def _accepts_weights(scorer: Any) -> bool:
    if hasattr(scorer, "_accept_sample_weight"):
        return bool(scorer._accept_sample_weight())
    return "sample_weight" in inspect.signature(scorer).parameters


def _too_rare(label: Any, problem: str) -> ValueError:
    return ValueError(
        f"Class {label} is too rare for the folds: it {problem}. Use fewer or stratified folds, "
        "or drop that class or merge it with another."
    )
