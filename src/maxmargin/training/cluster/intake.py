"""Checks and measures training data that is spread over a cluster.

The functions that take a shard run on the workers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import joblib
import numpy as np
import scipy.sparse as sp
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.utils import check_array, column_or_1d

from maxmargin._arrays import concatenated, sample_of
from maxmargin._types import Data, Floats, Indices
from maxmargin.backends.cluster.crew import Crew
from maxmargin.backends.cluster.shard import Partition, Shard
from maxmargin.backends.cluster.shared_kernel import SharedKernel
from maxmargin.estimators.validation import (
    check_bounds,
    check_features,
    check_labels,
    check_weights,
)
from maxmargin.training.checkpoint import fingerprint
from maxmargin.training.kernel_choice import (
    resolve_gamma,
    resolve_kernel,
    scaled_gamma,
    weighted_variance,
)

#: Rows, in all, from which the features' layout and the targets' middle are chosen.
_SAMPLE = 1024


class _Contents(NamedTuple):
    """What one partition holds."""

    first_row: int
    shape: tuple[int, int]
    feature_names: Any
    sparse: bool
    fingerprint: str
    checksum: int
    #: Of a classifier: the distinct labels. `weights` is the total of each, or of all rows.
    labels: np.ndarray
    weights: Floats


class _Moments(NamedTuple):
    """Of a shard's rows of positive weight. The mean and variance are of all entries of X."""

    sample_weight: float
    mean: float
    variance: float
    #: The weight in the loss, for each class or in all.
    totals: Floats
    X: Data
    y: np.ndarray


@dataclass(frozen=True)
class Census:
    """What a fit knows of its data. A rebuilt cluster is given the same, if its rows are."""

    shape: tuple[int, int]
    fingerprint: str
    #: Of X alone, and the same for any order of its rows.
    checksum: int
    kernel: SharedKernel
    #: The weight in the loss, for each class or in all.
    totals: Floats
    #: A typical value of each target.
    middles: Floats


def prepare(crew: Crew, estimator: Any, earlier: Census | None) -> Census:
    """Readies the shards for training, and sets what the estimator records of its input."""
    replies = crew.ask(_validate, clone(estimator))
    parts = sorted((part for reply in replies for part in reply), key=lambda p: p.first_row)
    identity = str(joblib.hash([part.fingerprint for part in parts], "sha1"))
    checksum = sum(part.checksum for part in parts) % 2**64
    if earlier is not None and earlier.checksum != checksum:
        raise RuntimeError(
            "A worker was lost, and computing the training data again gave other values. Make "
            "the collection reproducible: seed what is random, and leave its files unchanged."
        )
    if earlier is not None and earlier.fingerprint != identity:
        earlier = None  # a shuffle has run again, and left the rows in another order
    shape = _record_features(estimator, parts)
    if not any(part.weights.any() for part in parts):
        raise ValueError("Every sample weight is zero. Give some rows a positive weight.")
    classes = _settle_classes(estimator, parts) if is_classifier(estimator) else None
    sparse, C = any(part.sparse for part in parts), getattr(estimator, "C", 1.0)
    replies = crew.ask(_weigh, classes, C, sparse, _SAMPLE / shape[0])
    crew.members = [member for member, reply in zip(crew.members, replies, strict=True) if reply]
    shards: list[_Moments] = [reply for reply in replies if reply]
    census = earlier or Census(
        shape,
        identity,
        checksum,
        _shared_kernel(crew, estimator, shards),
        totals=np.sum([shard.totals for shard in shards], axis=0),
        middles=np.median(np.concatenate([shard.y for shard in shards]), axis=0),
    )
    crew.ask(Shard.bind, census.kernel)
    return census


def _record_features(estimator: Any, parts: Sequence[_Contents]) -> tuple[int, int]:
    width, names = parts[0].shape[1], parts[0].feature_names
    for part in parts:
        if part.shape[1] != width or not np.array_equal(part.feature_names, names):
            raise ValueError(
                f"The partition of X from row {part.first_row} has other columns than the first. "
                "Give every partition the same columns, in the same order."
            )
    estimator.n_features_in_ = width
    vars(estimator).pop("feature_names_in_", None)
    if names is not None:
        estimator.feature_names_in_ = names
    return sum(part.shape[0] for part in parts), width


def _settle_classes(estimator: Any, parts: Sequence[_Contents]) -> tuple[Any, Indices, Floats]:
    """The labels, with the number and the factor of each one's class."""
    seen = np.concatenate([part.labels for part in parts])
    # Twice over, or scikit-learn would take labels that are all distinct for a regression's.
    labels, found = check_labels(np.tile(seen, 2), 2 * len(seen))
    totals = np.bincount(found[: len(seen)], np.concatenate([part.weights for part in parts]))
    numbers, factors = estimator._weigh_classes(labels, totals)
    return labels, numbers, factors


def _shared_kernel(crew: Crew, estimator: Any, shards: Sequence[_Moments]) -> SharedKernel:
    sample = concatenated([shard.X for shard in shards])
    gamma = resolve_gamma(estimator, sample, np.ones(sample.shape[0]), 1)
    if gamma and estimator.gamma == "scale":  # the kernel has a gamma, which needs all rows
        weights, means, variances = np.array([shard[:3] for shard in shards]).T.copy()
        between = weighted_variance(means[:, None], weights, 1)
        gamma = scaled_gamma(np.average(variances, weights=weights) + between, sample.shape[1])
    estimator._gamma = float(gamma)
    kernel = resolve_kernel(estimator, estimator._gamma)
    shared = SharedKernel.suited_to(kernel, sample, balanced=estimator._balanced)
    extremes, exact = zip(*crew.ask(Shard.extreme_rows, shared), strict=True)
    return shared.covering(concatenated([sample_of(sample, 64), *extremes]), exact=all(exact))


def _validate(shard: Shard, estimator: Any) -> list[_Contents]:
    checked, contents = [], []
    for part in shard.partitions:
        X = check_features(estimator, part.X, reset=True)
        y, weight = part.columns["y"], _checked_weights(part, X.shape[0])
        labels, totals = np.empty(0), weight.sum(keepdims=True)
        if is_classifier(estimator):
            y = column_or_1d(y)
            labels, found = _distinct(y)
            totals = np.bincount(found, weight)
        elif is_regressor(estimator):
            y, _ = estimator._check_y(y, weight if weight.any() else weight + 1)
        else:
            y = np.zeros(X.shape[0])
        names = getattr(estimator, "feature_names_in_", None)
        identity = fingerprint(X, y.tolist() if y.dtype == object else y, weight)
        checksum = int((X.data if sp.issparse(X) else X).view(np.uint64).sum())
        contents.append(
            _Contents(
                part.first_row, X.shape, names, sp.issparse(X), identity, checksum, labels, totals
            )
        )
        checked.append(Partition(part.first_row, X, {"y": y, "sample_weight": weight}))
    shard.partitions = checked
    return contents


def _checked_weights(part: Partition, count: int) -> Floats:
    if (weight := part.columns["sample_weight"]) is None:
        return np.ones(count)
    weight = check_array(weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weight.ndim == 1 and weight.min() < 0:
        raise ValueError(
            f"sample_weight is negative in row {part.first_row + int(weight.argmin())}. "
            "Use a weight of 0 to leave a row out."
        )
    return check_weights(weight, count) if weight.any() else np.zeros(count)


def _distinct(y: np.ndarray) -> tuple[np.ndarray, Indices]:
    if y.dtype != object:
        return np.unique(y, return_inverse=True)
    # Without sorting, which a missing label would break before it could be reported.
    places: dict[Any, int] = {}
    found = np.array([places.setdefault(label, len(places)) for label in y])
    return np.fromiter(places, dtype=object), found


def _weigh(shard: Shard, classes: Any, C: float, sparse: bool, sampled: float) -> _Moments | None:
    """Joins the partitions, less the rows without weight. None if no row is left."""
    parts, shard.partitions = shard.partitions, ()
    y, given = (np.concatenate([p.columns[name] for p in parts]) for name in ("y", "sample_weight"))
    numbers = np.concatenate([part.first_row + np.arange(part.X.shape[0]) for part in parts])
    X = concatenated([sp.csr_array(part.X) if sparse else part.X for part in parts])
    weight, totals = given, given.sum(keepdims=True)
    if classes is not None:
        labels, class_numbers, factors = classes
        found = np.searchsorted(labels, y)
        y, weight = class_numbers[found], given * factors[found]
        totals = np.bincount(y.clip(0), weight, minlength=class_numbers.max() + 1)
    if not weight.any():
        return None
    check_bounds(C, weight)
    if not weight.all():
        rows = np.flatnonzero(weight)
        X, y, given, weight, numbers = X[rows], y[rows], given[rows], weight[rows], numbers[rows]
    shard.X, shard.y, shard.weight, shard.numbers = X, y, weight, numbers
    mean = np.average(X.sum(axis=1), weights=given) / X.shape[1]
    variance = weighted_variance(X, given, shard.threads)
    some = sample_of(np.arange(len(y)), int(sampled * len(y)) + 1)
    return _Moments(given.sum(), mean, variance, totals, X[some], y[some])
