"""Training and prediction for svm-train and svm-predict, with LIBSVM's defaults and label order.

The result lines are in LIBSVM's wording, because scripts parse them.
"""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._types import Data, Floats, Indices
from maxmargin.cli.console import UsageError, shows_progress, tell
from maxmargin.cli.flags import given_parameters
from maxmargin.cli.models import checked, fitted, flagged_predictor
from maxmargin.formats.bundle import Bundle
from maxmargin.formats.libsvm import STANDARD_FORMULATIONS, imported, libsvm_record
from maxmargin.formats.libsvm_text import KERNEL_TYPES, SVM_TYPES, LibsvmModel
from maxmargin.model.fitted import FittedModel, Model
from maxmargin.model.pairwise_coupling import inlier_probability
from maxmargin.model.predictor import Predictor
from maxmargin.model.voting import reordered_pairs
from maxmargin.runtime.settings import defaults
from maxmargin.tables.read.libsvm_data import (
    LibsvmData,
    precomputed_kernel,
    select_features,
    used_indices,
)

#: The estimators' names for the kernels, indexed by the flag -t.
_KERNELS = ("linear", "poly", "rbf", "sigmoid", "precomputed")
#: The folds whose residuals give the Laplace noise of a regression with -b 1, as in LIBSVM.
_NOISE_FOLDS = 5
#: A residual beyond this many standard deviations is left out of that estimate, as in LIBSVM.
_OUTLIER_DEVIATIONS = 5
#: The number of a one-class SVM's density marks on each side of zero, which LIBSVM's format fixes.
_MARKS_PER_SIDE = 5


class LibsvmTrainer:
    """Trains on a data file or on a subset of it, with parameters derived from the whole file."""

    def __init__(self, flags: Namespace, whole: LibsvmData) -> None:
        self._flags, self._classifies = flags, flags.s < 2
        self._parameters = {
            "kernel": _KERNELS[flags.t],
            "degree": flags.d,
            "gamma": flags.g or 1 / max(whole.features.shape[1] - 1, 1),
            "coef0": flags.r,
            "C": flags.c,
            "nu": flags.n,
            "epsilon": flags.p,
            "cache_size": flags.m,
            "tol": flags.e,
            "shrinking": bool(flags.h),
            "probability": bool(flags.b),
            "random_state": 0,
            "verbose": shows_progress() and not flags.q,
            **given_parameters(flags),
        }
        name = STANDARD_FORMULATIONS[flags.s]
        known = defaults(name)
        self._spec = checked(name, known, {k: v for k, v in self._parameters.items() if k in known})
        if self._classifies:
            _check_labels(whole)
        self._weights = self._class_weights(whole.labels)

    def _class_weights(self, labels: Floats) -> dict[int, float]:
        """Return the class weights from the -w flags, and warn of each flag that has no effect."""
        weights: dict[int, float] = {}
        for label, weight in self._flags.w:
            if not 0 <= weight < math.inf:
                raise UsageError(f"the weight of -w{label:g} must be a finite number of at least 0")
            if self._flags.s != 0:
                tell("warning", f"-w{label:g} is ignored, as it applies only to -s 0")
            elif label not in labels:
                tell("warning", f"-w{label:g} is ignored, as no sample has that label")
            else:
                weights[int(label)] = weights.get(int(label), 1.0) * weight
        return weights

    def train(self, data: LibsvmData) -> tuple[LibsvmModel, Model | None]:
        """Train, and return the LIBSVM model record and the fitted model.

        The fitted model is None if the data have only one class.
        """
        record, model = self._fit(data)
        if self._flags.b and record.svm_type == "one_class":
            if (marks := _density_marks(self._predictor(record).scores(data))) is None:
                tell(
                    "warning",
                    "probabilities need five inliers and five outliers, so there are none",
                )
            else:
                record = replace(record, density_marks=marks)
        elif self._flags.b and not self._classifies:
            residuals = data.labels - self.cross_validate(data, _NOISE_FOLDS, by_probability=False)
            record = replace(record, prob_a=np.array([_laplace_scale(residuals)]))
        return record, model

    def _predictor(self, record: LibsvmModel) -> LibsvmPredictor:
        return LibsvmPredictor(record, Namespace(n_jobs=self._flags.n_jobs))

    def _features(self, data: LibsvmData) -> tuple[Indices, Data]:
        """Return the feature indices in use (or a precomputed kernel's serial numbers), and X."""
        if self._parameters["kernel"] == "precomputed":
            return precomputed_kernel(data)
        indices = used_indices(data.features)
        indices = indices if len(indices) else np.ones(1, dtype=np.intp)
        return indices, select_features(data.features, indices)

    def _duplicate_groups(self, X: Data, labels: Floats) -> Indices | None:
        """Return group ids that keep duplicate samples in one fold, or None if none are needed."""
        from maxmargin.validation.duplicates import DuplicateFinder

        task = "classification" if self._classifies else "regression"
        finder = DuplicateFinder(task, range(X.shape[1] + 1))
        finder.add(X, labels)
        return finder.dependence(labels, None, None).groups

    def _fit(self, data: LibsvmData, **changes: Any) -> tuple[LibsvmModel, Model | None]:
        """Fit with the parameter `changes`, and return the LIBSVM record and the fitted model."""
        indices, X = self._features(data)
        y: np.ndarray = data.labels
        order = None
        if self._classifies:
            y = y.astype(np.int64)
            order = _label_order(y)
            # A class of weight 0 loses every vote, as if it were absent.
            order = order[[self._weights.get(label, 1.0) > 0 for label in order.tolist()]]
            if not len(order):
                raise UsageError("-w gives every class the weight 0")
            if len(order) == 1:
                return self._constant_model(order), None
            weights = {label: weight for label, weight in self._weights.items() if label in y}
            changes["class_weight"] = weights or None
        spec = self._spec.but(**changes)
        groups = (
            self._duplicate_groups(X, data.labels) if spec.parameters.get("probability") else None
        )
        model = fitted(spec, X, y, groups=groups)
        return libsvm_record(Bundle(spec, model), label_order=order, indices=indices), model

    def _constant_model(self, labels: Indices) -> LibsvmModel:
        """Warn, and return a record without support vectors that always predicts the one label."""
        tell(
            "warning",
            f"the training data have one class with weight, so the model always says {labels[0]}",
        )
        kernel = list(KERNEL_TYPES)[self._flags.t]
        return LibsvmModel(
            SVM_TYPES[self._flags.s],
            kernel,
            {name: self._parameters[name] for name in KERNEL_TYPES[kernel]},
            rho=np.empty(0),
            coefficients=np.empty((0, 0)),
            vectors=sp.csr_array((0, 1)),
            labels=labels,
            n_support=np.zeros(1, dtype=np.intp),
        )

    def cross_validate(self, data: LibsvmData, n_folds: int, *, by_probability: bool) -> Floats:
        """Return each sample's out-of-fold prediction."""
        from maxmargin.validation.duplicates import FOLDS
        from maxmargin.validation.splits import fold_splits, predict_held_out, random_folds

        def predict(train: np.ndarray, test: Indices) -> Iterator[np.ndarray]:
            record, _ = self._fit(data.take(np.flatnonzero(train)), checkpoint=None)
            predictor, part = self._predictor(record), data.take(test)
            if by_probability and self._classifies:
                yield record.labels[predictor.probabilities(part).argmax(axis=1)]
            else:
                yield predictor.predict(part)

        n_samples = len(data.labels)
        if n_samples < 2:
            raise ValueError(f"{data.name} has one sample, and cross-validation needs two or more")
        groups = self._duplicate_groups(self._features(data)[1], data.labels)
        if groups is not None and len(np.unique(groups)) < min(n_folds, FOLDS):
            groups = None
        n_folds = min(n_folds, n_samples)
        folds = random_folds(data.labels, groups, 0, stratified=self._classifies, n_folds=n_folds)
        rows, parts = predict_held_out(fold_splits(folds), predict)
        return np.concatenate(parts, dtype=float)[rows.argsort()]


def _laplace_scale(residuals: Floats) -> float:
    """Return the maximum-likelihood σ of the density exp(−|z| / σ) / 2σ, ignoring outliers."""
    sizes = np.abs(residuals)
    return float(sizes[sizes <= _OUTLIER_DEVIATIONS * np.sqrt(2) * sizes.mean()].mean())


def _check_labels(data: LibsvmData) -> None:
    """Raise unless every class label is a 32-bit integer, as LIBSVM's model format requires."""
    if (unfit := (data.labels % 1 != 0) | (np.abs(data.labels) >= 2**31)).any():
        row = unfit.argmax()
        raise ValueError(
            f"{data.name}, line {data.lines[row]}: the class {data.labels[row]:g} is not a 32-bit "
            "whole number; for regression, give -s 3 or -s 4"
        )


def _label_order(labels: Indices) -> Indices:
    """Return the distinct labels in LIBSVM's order, which is that of first appearance.

    The exception is that +1 precedes −1, so that a positive score means +1.
    """
    order = labels[np.sort(np.unique(labels, return_index=True)[1])]
    return order[::-1] if order.tolist() == [-1, 1] else order


def _density_marks(scores: Floats) -> Floats | None:
    """Return the midpoints of five equal-frequency bins of the scores on each side of zero.

    LIBSVM estimates a one-class SVM's inlier probability from them. Return None if either side
    has fewer than five scores.
    """
    outside, inside = np.sort(scores[scores < 0]), np.sort(scores[scores >= 0])
    if min(len(outside), len(inside)) < _MARKS_PER_SIDE:
        return None
    steps = np.arange(_MARKS_PER_SIDE)
    below, above = (
        steps * len(outside) // _MARKS_PER_SIDE,
        (steps + 1) * len(inside) // _MARKS_PER_SIDE - 1,
    )
    edges = np.concatenate([outside[below], [0.0], inside[above]])
    return (edges[:-1] + edges[1:]) / 2


class LibsvmPredictor:
    """Applies the model of a LIBSVM model file to chunks of LIBSVM data."""

    def __init__(self, record: LibsvmModel, running: Namespace | None = None) -> None:
        """Import the model. `running` holds the flags --n-jobs and --device."""
        self.record = record
        if record.kernel_type == "precomputed":
            self._width = int(record.vectors.data.max(initial=1))
        else:
            self._indices = used_indices(record.vectors)
            self._width = len(self._indices) + 1
            record = replace(record, vectors=self._compact_columns(record.vectors))
        #: None if the training data had a single class, which is then always predicted.
        self._predictor: Predictor | None = None
        if len(record.labels) != 1:
            self._predictor = flagged_predictor(
                *imported(record, self._width), running or Namespace()
            )

    def predict(self, data: LibsvmData) -> np.ndarray:
        """Return class labels by voting, regression values, or ±1 for a one-class SVM."""
        if self._predictor is None:
            return np.full(len(data.labels), self.record.labels[0])
        return self._predictor.predict(self._features(data))

    def scores(self, data: LibsvmData) -> Floats:
        """Return the decision function."""
        assert self._predictor is not None
        return self._predictor.decision(self._features(data))

    def probabilities(self, data: LibsvmData) -> Floats:
        """Return probabilities in the model file's label order, or as (inlier, outlier)."""
        if self.record.svm_type == "one_class":
            inside = inlier_probability(self.scores(data), self.record.density_marks)
            return np.column_stack([inside, 1 - inside])
        if self._predictor is None:
            return np.ones((len(data.labels), 1))
        columns = np.searchsorted(np.sort(self.record.labels), self.record.labels)
        return self._predictor.probabilities(self._features(data))[:, columns]

    def _features(self, data: LibsvmData) -> Data:
        """Return the model's input: precomputed kernel values, or the compacted features."""
        if self.record.kernel_type == "precomputed":
            return precomputed_kernel(data, self._width)[1]
        return self._compact_columns(data.features)

    def _compact_columns(self, X: Data) -> Data:
        """Keep the columns that the support vectors use, and append the norm of all the others.

        The other columns add nothing to a dot product with a support vector, and only their norm to
        a distance.
        """
        others = ~np.isin(X.indices, self._indices)
        rows = np.repeat(np.arange(X.shape[0]), np.diff(X.indptr))
        rest = np.zeros(X.shape[0])
        np.hypot.at(rest, rows[others], X.data[others])
        return sp.hstack([select_features(X, self._indices), sp.csr_array(rest[:, None])], "csr")


def agreement(truth: Floats, predicted: Floats) -> dict[str, float]:
    """Return LIBSVM's two regression metrics, keyed by the names that it prints."""
    with np.errstate(all="ignore"):
        x, y = truth - truth.mean(), predicted - predicted.mean()
        return {
            "Mean squared error": float(np.mean((predicted - truth) ** 2)),
            "Squared correlation coefficient": float((x @ y) ** 2 / ((x @ x) * (y @ y))),
        }


def noise_lines(record: LibsvmModel) -> list[str]:
    """Return LIBSVM's description of a regression model's Laplace noise."""
    return [
        "Prob. model for test data: target value = predicted value + z,",
        f"z: Laplace distribution e^(-|z|/sigma)/(2sigma),sigma={record.prob_a[0]:g}",
    ]


def training_lines(record: LibsvmModel, model: Model | None) -> Iterator[str]:
    """Yield svm-train's report on each dual problem, in the model file's order of class pairs."""
    places = [0]
    if record.is_classifier:
        ranks = np.searchsorted(np.sort(record.labels), record.labels)
        places = reordered_pairs(ranks)[0].tolist()
    elif len(record.prob_a):
        yield from noise_lines(record)
    for place, rho in zip(places, record.rho, strict=True):
        assert isinstance(model, FittedModel)
        yield from _problem_lines(record.svm_type, model, place, rho)
    if record.is_classifier:
        yield f"Total nSV = {record.vectors.shape[0]}"


def _problem_lines(svm_type: str, model: FittedModel[Any], place: int, rho: float) -> Iterator[str]:
    """Yield LIBSVM's lines for the dual problem with index `place`, and then its certificate."""
    coefficients, effective_C = model.expansion.coefficients, model.effective_Cs[place]
    column = slice(*coefficients.indptr[place : place + 2])
    bounds = effective_C * model.weights[coefficients.indices[column]]
    n_bounded = np.count_nonzero(np.abs(coefficients.data[column]) >= bounds * (1 - 1e-9))
    assert model.certificate is not None
    certificate = model.certificate.parts[place]
    objective = -certificate.dual_objective
    yield f"optimization finished, #iter = {model.iterations[place]}"
    if svm_type == "nu_svc":
        objective *= effective_C**2
        yield f"C = {effective_C:f}"
    elif svm_type == "nu_svr":
        yield f"epsilon = {model.epsilons[place]:f}"
    yield f"obj = {objective:f}, rho = {rho:f}"
    yield f"nSV = {len(bounds)}, nBSV = {n_bounded}"
    yield (
        f"certificate: {certificate.status}, KKT violation {certificate.kkt_violation:.3g}, "
        f"relative gap {certificate.relative_gap:.2g}"
    )
