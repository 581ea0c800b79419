"""Models that another library trained, which go on predicting by that library's rules."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import scipy.sparse as sp
from scipy.special import expit

from maxmargin._types import Data, Floats, Indices
from maxmargin.estimators.base import KernelMachine, lazy_on_collections
from maxmargin.estimators.classification import SVC, KernelClassifier, NuSVC
from maxmargin.estimators.novelty import OneClassSVM
from maxmargin.machines.parameters import check_parameters
from maxmargin.model import voting
from maxmargin.model.probability import disagreement
from maxmargin.training.kernel_choice import resolve_kernel
from maxmargin.training.running import thread_count

Machine = TypeVar("Machine", bound=KernelMachine)

#: LIBSVM keeps each pair's probability this far from 0 and 1.
LEAST_PROBABILITY = 1e-7


@dataclass(frozen=True)
class Conventions:
    """What a classifier's first library decided beyond its functions."""

    #: Positions in `classes_`. Of classes with equal votes the earliest here wins.
    order: tuple[int, ...]
    #: scikit-learn runs the coupling iteration even on two classes, and LIBSVM does not.
    couples_two_classes: bool


def reordered_pairs(order: Any) -> tuple[Indices, Floats]:
    """For each pair of the classes taken in `order`: its old place, and −1 if it is turned."""
    order = np.asarray(order)
    first, second = (order[side] for side in voting.pairs(len(order)))
    low, high = np.minimum(first, second), np.maximum(first, second)
    return low * (2 * len(order) - low - 1) // 2 + high - low - 1, np.where(first < second, 1, -1.0)


class ImportedClassifier(KernelClassifier):
    """Follows `_conventions` until it is fitted again."""

    _conventions: Conventions | None = None

    def _follow(self, conventions: Conventions) -> None:
        places, signs = reordered_pairs(conventions.order)
        self._conventions = conventions
        self._ballot = replace(
            self._model,
            coefficients=sp.csc_array(self._model.coefficients[:, places] * signs),
            offsets=self._model.offsets[places] * signs,
        )

    def _adopt(self, *parts: Any, **named: Any) -> None:
        super()._adopt(*parts, **named)
        if self._conventions is not None:
            del self._conventions, self._ballot

    @lazy_on_collections
    def predict(self, X: Any) -> np.ndarray:
        """The class of each row of X, of shape (n_samples,)."""
        if self._conventions is None or self.break_ties:
            return super().predict(X)
        X, threads = self._check_X(X, reset=False), thread_count(self.n_jobs)
        chosen = voting.classify(self._ballot, X, len(self.classes_), threads, break_ties=False)
        return self.classes_[np.array(self._conventions.order)[chosen]]

    def _probabilities(self, scores: Floats) -> Floats:
        if self._conventions is None:
            return super()._probabilities(scores)
        order, n_classes = self._conventions.order, len(self.classes_)
        places, signs = reordered_pairs(order)
        with np.errstate(over="ignore"):
            exponent = self.probA_ * (-scores if n_classes == 2 else scores) + self.probB_
        first = expit(-signs * exponent[:, places]).clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
        if n_classes == 2 and not self._conventions.couples_two_classes:
            return np.hstack([first, 1 - first])[:, np.argsort(order)]
        return _couple_by_sweeps(first, n_classes)[:, np.argsort(order)]


class ImportedSVC(ImportedClassifier, SVC):
    """An `SVC` that keeps the voting and the probabilities of the library that trained it."""


class ImportedNuSVC(ImportedClassifier, NuSVC):
    """A `NuSVC` that keeps the voting and the probabilities of the library that trained it."""


class ImportedOneClassSVM(OneClassSVM):
    """A `OneClassSVM` for which, until it is fitted again, the boundary itself is outside."""

    @lazy_on_collections
    def predict(self, X: Any) -> np.ndarray:
        """1 for each row inside the region and −1 for each outside, of shape (n_samples,)."""
        if not is_imported(self):
            return super().predict(X)
        return np.where(self.decision_function(X) > 0, 1, -1)


def is_imported(model: Any) -> bool:
    return getattr(model, "certificate_", ...) is None


def adopt_foreign(
    model: Machine,
    *,
    gamma: float,
    shape: tuple[int, int],
    support: Indices,
    vectors: Data,
    dual_coef: Floats,
    n_support: Indices,
    offsets: Floats,
) -> Machine:
    """Makes `model` a fitted one, of whose training only the result is known."""
    check_parameters(model)
    if model.kernel == "precomputed":
        vectors = support
    model._adopt(resolve_kernel(model, gamma), support, vectors, dual_coef, n_support, offsets)
    model._support_weight = np.full(len(support), np.nan)
    model._prices, model._tubes = np.full((2, len(offsets)), np.nan)
    n_iter = np.zeros(len(offsets), dtype=int) if isinstance(model, KernelClassifier) else 0
    model.__dict__.update(
        _gamma=gamma,
        n_features_in_=shape[1],
        shape_fit_=shape,
        certificate_=None,
        fit_status_=0,
        n_iter_=n_iter,
    )
    if isinstance(model, OneClassSVM):
        model.offset_ = -offsets
    return model


def _couple_by_sweeps(first: Floats, k: int) -> Floats:
    """Algorithm 2 of Wu, Lin and Weng (2004), stopped where LIBSVM stops it.

    That is up to a few thousandths short of the minimum, so an exact solve would not reproduce
    the probabilities that the model gave before.
    """
    quadratic = disagreement(first, 1 - first, k)
    result, rows = np.full((len(first), k), 1 / k), np.arange(len(first))
    for _ in range(max(100, k)):
        p = result[rows]
        slope = np.einsum("nij,nj->ni", quadratic, p)
        unsettled = np.abs(slope - (p * slope).sum(axis=1, keepdims=True)).max(axis=1) >= 0.005 / k
        if not unsettled.any():
            break
        rows, quadratic, p, slope = (each[unsettled] for each in (rows, quadratic, p, slope))
        for c in range(k):
            step = ((p * slope).sum(axis=1) - slope[:, c]) / quadratic[:, c, c]
            p[:, c] += step
            slope += step[:, None] * quadratic[:, c]
            p, slope = p / (1 + step[:, None]), slope / (1 + step[:, None])
        result[rows] = p
    return result
