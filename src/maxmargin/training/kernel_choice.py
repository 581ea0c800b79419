"""From scikit-learn's `kernel`, `gamma`, `degree` and `coef0` to a kernel as a value."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy.sparse as sp

from maxmargin._native import engine
from maxmargin._streamed import Streamed, in_parts
from maxmargin._types import Data, Floats
from maxmargin.kernels import RBF, FromFunction, Kernel, Linear, Polynomial, Sigmoid
from maxmargin.kernels.base import copy_of
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.training.settings import Settings

_WITH_GAMMA = ("poly", "rbf", "sigmoid")


class KernelChoice(Protocol):
    """Settings have these, and so has an estimator."""

    @property
    def kernel(self) -> Any: ...
    @property
    def degree(self) -> int: ...
    @property
    def coef0(self) -> float: ...


def resolve_gamma(settings: Settings, X: Data, weight: Floats, threads: int) -> float:
    return gamma_for(settings, X.shape[-1], lambda: weighted_variance(X, weight, threads))


def gamma_for(settings: Settings, width: int, variance: Callable[[], float]) -> float:
    if not isinstance(settings.gamma, str):
        return float(settings.gamma)
    if settings.kernel not in _WITH_GAMMA:
        return 0.0
    return 1 / width if settings.gamma == "auto" else scaled_gamma(variance(), width)


def scaled_gamma(variance: float, n_features: int) -> float:
    gamma = 1 / (n_features * variance) if variance else 1.0
    if not 0 < gamma < math.inf:
        raise ValueError(
            "The features' variance is outside the range of float64, so gamma='scale' has no "
            "value. Scale the features, for example with sklearn.preprocessing.MaxAbsScaler."
        )
    return gamma


def weighted_variance(X: Data, weight: Floats, threads: int) -> float:
    """The variance of all entries of X, a row of weight k counting k times."""
    if isinstance(X, Streamed):
        return pooled_variance(moments_of(X, weight, threads))
    width = X.shape[1]
    share = weight / weight.sum() / width
    with np.errstate(over="ignore", invalid="ignore"):
        if sp.issparse(X):
            stored = np.diff(X.indptr)
            each = np.repeat(share, stored)
            mean = (each * X.data).sum()
            variance = (each * (X.data - mean) ** 2).sum() + (
                share * (width - stored)
            ).sum() * mean**2
        else:
            mean = (share * np.einsum("ij->i", X)).sum()
            variance = (share * engine.squared_distances(X, np.full(width, mean), threads)).sum()
        # Constant data must not turn the rounding of its mean into a variance.
        return 0.0 if math.sqrt(variance) <= 2e-15 * abs(mean) < math.inf else float(variance)


class Moments(NamedTuple):
    """Of all entries of some rows."""

    weight: float
    mean: float
    variance: float


@np.errstate(over="ignore", invalid="ignore")
def moments_of(X: Data, weight: Floats, threads: int) -> list[Moments]:
    """Of each part of X that has weight."""
    found = []
    for part, rows in in_parts(X):
        if (counted := weight[part] > 0).any():
            rows, own = rows if counted.all() else rows[counted], weight[part][counted]
            sums = rows.sum(axis=1) if sp.issparse(rows) else np.einsum("ij->i", rows)
            mean = np.average(sums, weights=own) / X.shape[1]
            found.append(Moments(own.sum(), mean, weighted_variance(rows, own, threads)))
    return found


@np.errstate(over="ignore", invalid="ignore")
def pooled_variance(parts: Sequence[Moments]) -> float:
    """The mean of the parts' variances, and the variance of their means."""
    totals, means, variances = np.array(parts).T
    between = weighted_variance(np.array(means[:, None]), totals, 1)
    return float(np.average(variances, weights=totals) + between)


def resolve_kernel(settings: KernelChoice, gamma: float) -> Kernel:
    match settings.kernel:
        case Kernel():
            return copy_of(settings.kernel)
        case "linear":
            return Linear()
        case "poly":
            return Polynomial(int(settings.degree), gamma, float(settings.coef0))
        case "rbf":
            return RBF(gamma)
        case "sigmoid":
            return Sigmoid(gamma, float(settings.coef0))
        case "precomputed":
            return Precomputed()
        case type() as kind if issubclass(kind, Kernel):
            raise TypeError(
                f"kernel is the class {kind.__name__}. Pass an instance: {kind.__name__}(...)."
            )
    return FromFunction(settings.kernel)
