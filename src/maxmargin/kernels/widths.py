"""Resolving a kernel width of "scale" to a number, from the training rows and their weights.

`RBF`, `Polynomial` and `Sigmoid` take scikit-learn's γ, from the variance of all entries. Every
other kernel takes the mean distance of the rows from their mean, in its own distance. Both are sums
over the rows, so they can be computed in parts, and a row of weight k counts as k rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import Streamed, in_parts
from maxmargin._native import engine
from maxmargin._types import Data, Floats, Indices, record
from maxmargin.kernels.algebra import OnColumns, selection_of
from maxmargin.kernels.base import (
    Composite,
    Kernel,
    check_kernel_parameters,
    lacks_width,
    width_name,
    with_parts,
)
from maxmargin.kernels.samples import table_for
from maxmargin.kernels.standard import ChiSquared, refuse_negative
from maxmargin.kernels.stationary import Laplacian, Matern, OnCircle, Periodic, RationalQuadratic

#: A function that computes a statistic from rows and their weights, which are all positive.
Summary = Callable[[Data, Floats], Any]
Map = Callable[[Data], Data]
#: A function that gives one feature's term of a distance, entry by entry.
Summand = Callable[[Any, Floats], Floats]


@record()
class WeightedRows:
    """Training rows and their weights, in this process or on a cluster."""

    #: Calls a function on the X and the weights of each partition, and joins the lists it returns.
    gather: Callable[[Callable[[Data, Floats], list[Any]]], list[Any]]
    #: The feature maps to apply, in order, before the rows are summarized.
    maps: tuple[Map, ...] = ()

    @classmethod
    def of(cls, X: Data, weight: Floats | None = None) -> WeightedRows:
        return cls(lambda work: work(X, np.ones(X.shape[0]) if weight is None else weight))

    def after(self, change: Map) -> WeightedRows:
        """Return these rows with one more feature map to be applied."""
        return replace(self, maps=(*self.maps, change))

    def summaries(self, summary: Summary) -> list[Any]:
        """Apply `summary` to each batch of the rows that have weight, and list the results."""
        return self.gather(partial(_summaries, summary, self.maps))


def _summaries(summary: Summary, maps: Sequence[Map], X: Data, weight: Floats) -> list[Any]:
    """Summarize one partition batch by batch, after `maps` and without its rows of zero weight."""
    found = []
    for part, rows in in_parts(X):
        if (counted := weight[part] > 0).any():
            rows = rows if counted.all() else rows[counted]
            for change in maps:
                rows = change(rows)
            with np.errstate(over="ignore", invalid="ignore"):
                found.append(summary(rows, weight[part][counted]))
    return found


def with_widths(kernel: Kernel, rows: WeightedRows) -> Kernel:
    """Return the kernel with a number in place of each "scale". The original is not changed."""
    if not lacks_width(kernel):
        return kernel
    if isinstance(kernel, Composite):
        own = rows.after(selection_of(kernel)) if isinstance(kernel, OnColumns) else rows
        return with_parts(kernel, partial(with_widths, rows=own))
    check_kernel_parameters(kernel)
    width = _width(kernel, rows.after(partial(table_for, kernel)))
    return copy(kernel).set_params(**{str(width_name(type(kernel))): width})


def _width(kernel: Kernel, rows: WeightedRows) -> float:
    """Return the `gamma` or `length_scale` that "scale" means for a kernel without parts."""
    match kernel:
        case Laplacian():
            return laplacian_gamma(rows)
        case ChiSquared():
            return _inverse(_mean_distance(rows.after(refuse_negative), _chi_squared))
        case Matern() | RationalQuadratic():
            return _length_scale(rows)
        case Periodic():
            return _length_scale(rows.after(OnCircle(kernel.periodicity)))
    parts = rows.summaries(moments_of)
    return scaled_gamma(pooled_variance(parts), parts[0].n_features)


def laplacian_gamma(rows: WeightedRows) -> float:
    """Return 1 / the rows' mean L1 distance from their mean."""
    return _inverse(_mean_distance(rows, _absolute))


def _length_scale(rows: WeightedRows) -> float:
    """Return the ℓ at which exp(−‖x − x′‖² / 2ℓ²) has γ = 1 / the sum of feature variances."""
    distance = _mean_distance(rows, _squared)
    return math.sqrt(0.5 / _inverse(distance)) if distance else 1.0


def scaled_gamma(variance: float, n_features: int) -> float:
    """Return scikit-learn's ``gamma="scale"``: 1 / (n_features × variance)."""
    return _inverse(n_features * variance)


def _inverse(spread: float) -> float:
    """Return 1 / spread, or 1 if all rows are equal, since any width then serves."""
    gamma = 1 / spread if spread else 1.0
    if not 0 < gamma < math.inf:
        raise ValueError(
            "The features' variance is outside the range of float64, so the width 'scale' has no "
            "value. Scale the features, for example with sklearn.preprocessing.MaxAbsScaler."
        )
    return gamma


# The mean distance from the mean row


def _absolute(x: Any, mean: Floats) -> Floats:
    return np.abs(x - mean)


def _squared(x: Any, mean: Floats) -> Floats:
    return np.square(x - mean)


def _chi_squared(x: Any, mean: Floats) -> Floats:
    return (x - mean) * ((x - mean) / np.where(x + mean > 0, x + mean, 1.0))


class _Mean(NamedTuple):
    """The weighted mean of some rows. A sparse table may be too wide to list every column."""

    weight: float
    columns: Indices
    values: Floats


@np.errstate(over="ignore", invalid="ignore")
def _mean_distance(rows: WeightedRows, term: Summand) -> float:
    """Return the weighted mean over the rows of Σₖ term(xₖ, meanₖ), in two passes."""
    weights, columns, values = zip(*rows.summaries(_mean_of), strict=True)
    starts = np.cumsum([0, *map(len, columns)])
    means = sp.csr_array(
        (np.concatenate(values), listed := np.concatenate(columns), starts),
        shape=(len(weights), listed.max(initial=0) + 1),
    )
    mean = _mean_of(means, np.array(weights))
    return float(sum(rows.summaries(partial(_distance_from, mean, term))))


def _mean_of(X: Data, weight: Floats) -> _Mean:
    """Return the weighted mean of the rows.

    Each column is averaged relative to one of its own values, so that a constant's mean is exact.
    """
    fraction = weight / weight.sum()
    if not sp.issparse(X):
        values = X[0] + np.einsum("i,ik->k", fraction, X - X[0])
        return _Mean(weight.sum(), np.arange(X.shape[1]), values)
    columns, firsts, places, counts = np.unique(X.indices, True, True, True)
    origin = X.data[firsts] * (counts == X.shape[0])
    terms = fraction.repeat(np.diff(X.indptr)) * (X.data - origin[places])
    return _Mean(weight.sum(), columns, origin + np.bincount(places, terms, len(columns)))


def _distance_from(mean: _Mean, term: Summand, X: Data, weight: Floats) -> float:
    """Return these rows' contribution to the mean distance.

    `mean` lists every column they store.
    """
    fraction = weight / mean.weight
    if not sp.issparse(X):
        return float(np.einsum("i,ik->", fraction, term(X, mean.values)))
    places, each = mean.columns.searchsorted(X.indices), fraction.repeat(np.diff(X.indptr))
    has_zeros = np.bincount(places, minlength=len(mean.columns)) < X.shape[0]
    of_zeros = (fraction.sum() - np.bincount(places, each, len(mean.columns))).clip(0)
    stored = (each * term(X.data, mean.values[places])).sum()
    return float(stored + (of_zeros * term(0.0, mean.values))[has_zeros].sum())


# The variance of all entries


class Moments(NamedTuple):
    """The total weight of some rows, and the mean and the variance of all their entries."""

    weight: float
    mean: float
    variance: float
    n_features: int


def weighted_variance(X: Data, weight: Floats, threads: int) -> float:
    """Return the variance of all entries of X, where a row of weight k counts k times."""
    if isinstance(X, Streamed):
        summary = partial(moments_of, threads=threads)
        return pooled_variance(WeightedRows.of(X, weight).summaries(summary))
    mean, variance = (
        _sparse_moments(X, weight)
        if sp.issparse(X)
        else engine.weighted_moments(X, weight, threads)
    )
    # Constant data must not turn the rounding of its mean into a variance.
    return 0.0 if math.sqrt(variance) <= 2e-15 * abs(mean) < math.inf else float(variance)


@np.errstate(over="ignore", invalid="ignore")
def _sparse_moments(X: Data, weight: Floats) -> tuple[float, float]:
    """Return the weighted mean and variance of all entries of a CSR matrix."""
    width, stored = X.shape[1], X.indptr[1:] - X.indptr[:-1]
    fraction = weight / weight.sum() / width
    each = fraction.repeat(stored)
    mean = (each * X.data).sum()
    of_zeros = (fraction * (width - stored)).sum() * mean**2
    return mean, (each * (X.data - mean) ** 2).sum() + of_zeros


def moments_of(X: Data, weight: Floats, threads: int = 1) -> Moments:
    sums = X.sum(axis=1) if sp.issparse(X) else np.einsum("ij->i", X)
    mean = np.average(sums, weights=weight) / X.shape[1]
    return Moments(weight.sum(), mean, weighted_variance(X, weight, threads), X.shape[1])


@np.errstate(over="ignore", invalid="ignore")
def pooled_variance(parts: Sequence[Moments]) -> float:
    """Return the variance over all parts: the mean of their variances plus that of their means."""
    totals, means, variances, _ = np.array(parts).T
    between = weighted_variance(np.array(means[:, None]), totals, 1)
    return float(np.average(variances, weights=totals / totals.sum()) + between)
