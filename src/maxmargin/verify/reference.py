"""Reference kernels: each by its plain formula, with an estimate of its rounding error.

A kernel is computed from its parameters, as its documentation defines it. The lowered expression
that the solvers use is avoided, so that a mistake in it would show. Sums over the features are
taken term by term: in float64, or in extended precision if the rows are in it. Only the Gaussian
kernel's distances may come from dot products, whose larger rounding is then counted.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
import scipy
import scipy.sparse as sp

from maxmargin import kernels as k
from maxmargin._arrays import canonical_csr, dense
from maxmargin._types import Data, Floats, Indices
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.kernels.samples import Given, unwrapped

#: The unit roundoff of float64, which is the unit of every error in `Rounded`.
ROUNDOFF = 2.0**-53

#: The relative error of SciPy's Bessel function, in units of the roundoff.
_BESSEL_ROUNDINGS = 100
#: An error below this does not change the slope of tanh by enough to matter.
_FIRST_ORDER = 1e-9
#: A diagonal is read from square blocks of this size, since a formula gives only whole blocks.
_DIAGONAL_BLOCK = 32

#: Sparse rows are made dense in batches of about this many stored values, and only in the columns
#: that those occupy.
_VALUES_AT_ONCE = 512
#: A dot product is computed exactly once cancellation multiplies its rounding by more than this.
_MOST_LOSS = 1e4
#: A Gaussian kernel's distances come from dot products only if the rows have this many features.
_LEAST_PRODUCT_WIDTH = 12
#: A Gaussian kernel's distances come from dot products only if the mean of γ‖x‖² is at most this,
#: so that little cancels. A usual γ makes it 1.
_MOST_MEAN_NORM = 4.0
#: The rounding of such a distance, in units of the roundoff times γ (‖x‖² + ‖x′‖²): four for the
#: sums, and the rest for centering and scaling the rows.
_PRODUCT_ROUNDINGS = 12


def one_rounding(value: Any) -> Any:
    """Return the error of rounding a value to its own type, in units of float64's roundoff."""
    if getattr(value, "dtype", None) == np.longdouble:
        return np.abs(value) * (np.finfo(np.longdouble).eps / np.finfo(np.float64).eps)
    return np.abs(value)


@dataclass(frozen=True)
class Rounded:
    """An array of values, with an estimate of each one's absolute rounding error."""

    value: Any
    #: The error to first order, in units of float64's roundoff.
    error: Any = 0.0

    @classmethod
    def once(cls, value: Any, inherited: Any = 0.0) -> Rounded:
        """Wrap the result of one operation, adding its rounding to the error `inherited`."""
        return cls(value, one_rounding(value) + inherited)

    def __add__(self, other: Rounded | float) -> Rounded:
        other = other if isinstance(other, Rounded) else Rounded(other)
        return Rounded.once(self.value + other.value, self.error + other.error)

    def __mul__(self, other: Rounded | float) -> Rounded:
        if not isinstance(other, Rounded):
            return Rounded.once(self.value * other, self.error * abs(other))
        inherited = self.error * np.abs(other.value) + other.error * np.abs(self.value)
        return Rounded.once(self.value * other.value, inherited)

    def __pow__(self, exponent: float) -> Rounded:
        if exponent == 3:  # the usual degree, at which a call of `pow` would take most of the time
            return Rounded.once(self.value**2, 2 * np.abs(self.value) * self.error) * self
        slope = abs(exponent) * np.abs(self.value) ** (exponent - 1) if exponent else 0.0
        return Rounded.once(self.value**exponent, slope * self.error)

    def exp(self) -> Rounded:
        value = np.exp(self.value)
        return Rounded.once(value, value * self.error)

    def tanh(self) -> Rounded:
        value, shift = np.tanh(self.value), ROUNDOFF * self.error
        is_slight = np.max(shift, initial=0.0) <= _FIRST_ORDER
        least = value if is_slight else np.tanh(np.maximum(np.abs(self.value) - shift, 0))
        return Rounded.once(value, np.minimum((1 - least**2) * self.error, 2 / ROUNDOFF))

    def inverse(self, power: float) -> Rounded:
        """Return 1 / value ** power for non-negative values, and zero where they are zero."""
        base = np.where(self.value > 0, self.value, np.inf)
        value = base**-power
        return Rounded.once(value, value * power * self.error / base)

    def __getitem__(self, index: Any) -> Rounded:
        return Rounded(self.value[index], self.error[index])


#: A function that gives the block of a matrix between two arrays of row indices.
Formula = Callable[[Indices, Indices], Rounded]
#: A function that gives one feature's term, which is never negative, and is zero for two zeros.
Summand = Callable[[Floats, Floats], Floats]


def formula(kernel: k.Kernel, X: Data) -> Formula:
    """Return a function that computes blocks of the kernel's matrix on the rows of X."""
    match kernel:
        case k.Linear():
            return _dots(X)
        case k.Polynomial(gamma=rate, coef0=shift, degree=degree):
            return _then(lambda dot: (dot * rate + shift) ** degree, _dots(X))
        case k.Sigmoid(gamma=rate, coef0=shift):
            return _then(lambda dot: (dot * rate + shift).tanh(), _accurate_dots(X, rate))
        case k.Tanimoto():
            return _then(_tanimoto, _dots(X), _squared_distances(X))
        case k.Intersection():
            return _sums(X, np.minimum)
        case k.ChiSquared(gamma=rate):
            return _decaying(rate, _sums(X, _chi_squared))
        case k.RBF(gamma=rate):
            return _gaussian_by_products(X, rate) or _decaying(1, _squared_distances(X, rate))
        case k.Laplacian(gamma=rate):
            return _decaying(1, _manhattan_distances(X, rate))
        case k.Matern(length_scale=length, nu=nu):
            return _then(partial(_matern, nu), _squared_distances(X, _over_square(1, length)))
        case k.RationalQuadratic(length_scale=length, alpha=alpha):
            scaled = _squared_distances(X, _over_square(0.5 / alpha, length))
            return _then(lambda d2: (d2 + 1).inverse(alpha), scaled)
        case k.Periodic(length_scale=length, periodicity=period):
            rate = _over_square(2, length)
            return _decaying(1, _sums(X, lambda x, y: _sine(x, y, period) ** 2, rate))
        case k.Spectrum(k=length):
            return _match_counts(X, lambda text: _substrings(text, length))
        case k.WeightedDegree(degree=degree):
            return _weighted_degree(X, degree)
        case k.FromFeatures(function=features):
            return _dots(features(unwrapped(X)))
        case Precomputed():
            return lambda a, b: Rounded(np.add(X[np.ix_(a, b)], X[np.ix_(b, a)].T, dtype=float) / 2)
    return _composed(kernel, X)


def _composed(kernel: k.Kernel, X: Data) -> Formula:
    """Return the formula of a composite kernel, or one that simply calls any other kernel."""
    match kernel:
        case k.Sum(k1=first, k2=second):
            return _then(Rounded.__add__, formula(first, X), formula(second, X))
        case k.Product(k1=first, k2=second):
            return _then(Rounded.__mul__, formula(first, X), formula(second, X))
        case k.Scaled(kernel=inner, factor=factor):
            return _then(lambda value: value * factor, formula(inner, X))
        case k.Shifted(kernel=inner, constant=constant):
            return _then(lambda value: value + constant, formula(inner, X))
        case k.Power(kernel=inner, exponent=exponent):
            return _then(lambda value: value**exponent, formula(inner, X))
        case k.Exp(kernel=inner):
            return _then(Rounded.exp, formula(inner, X))
        case k.OnColumns(kernel=inner, columns=columns) if isinstance(X, Given):
            return formula(inner, X.columns(list(columns)))
        case k.OnColumns(kernel=inner, columns=columns):
            return formula(inner, X[:, np.asarray(columns) % X.shape[1]])
        case k.Normalized(kernel=inner):
            plain = formula(inner, X)
            inverse_norms = diagonal(plain, X.shape[0]).inverse(0.5)
            return lambda a, b: plain(a, b) * inverse_norms[a, None] * inverse_norms[b]
    # A user's function, or the recurrence of `Subsequence`: calling it is its definition.
    return lambda a, b: Rounded(kernel(X[a], X[b]))


def diagonal(between: Formula, count: int) -> Rounded:
    """Return K(x, x) for each of `count` rows."""
    values, errors = [], []
    for start in range(0, count, _DIAGONAL_BLOCK):
        rows = np.arange(start, min(start + _DIAGONAL_BLOCK, count))
        block = between(rows, rows)
        values.append(block.value.diagonal().copy())
        errors.append(np.broadcast_to(block.error, block.value.shape).diagonal().copy())
    return Rounded(np.concatenate(values), np.concatenate(errors))


def _then(function: Callable[..., Rounded], *operands: Formula) -> Formula:
    """Return the formula that applies `function` to the values of the operands."""
    return lambda a, b: function(*(operand(a, b) for operand in operands))


def _decaying(rate: float, distance: Formula) -> Formula:
    """Return the formula exp(−rate × distance)."""
    return _then(lambda each: (each * -rate).exp(), distance)


def _over_square(numerator: float, length: Any) -> Any:
    """Return numerator / length², for one length or one for each feature."""
    return numerator / np.asarray(length, dtype=np.float64) ** 2


def _tanimoto(dot: Rounded, squared_distance: Rounded) -> Rounded:
    union = dot + squared_distance
    return dot * union.inverse(1) + Rounded(union.value == 0)


def _chi_squared(x: Floats, y: Floats) -> Floats:
    return (x - y) ** 2 / np.where(x + y > 0, x + y, 1.0)


def _sine(x: Floats, y: Floats, period: float) -> Floats:
    """Return sin(π (x − y) / period), up to its sign. Remainders are exact where x − y is not."""
    pi = np.arccos(x.dtype.type(-1))
    return np.sin(pi * (np.fmod(x, period) - np.fmod(y, period)) / period)


def _matern(nu: float, scaled_square: Rounded) -> Rounded:
    """Return the Matérn kernel's values, from ‖x − x′‖² / length_scale²."""
    if nu == math.inf:
        return (scaled_square * -0.5).exp()
    z = Rounded.once(np.sqrt(2 * nu * scaled_square.value))
    if nu in (0.5, 1.5, 2.5):
        return (z * z * ((nu > 2) / 3) + z * float(nu > 1) + 1) * (z * -1).exp()
    z = Rounded(z.value.astype(np.float64))
    bessel, factor = scipy.special.kv(nu, z.value), 2 ** (1 - nu) / scipy.special.gamma(nu)
    value = np.where(bessel > 0, factor * z.value**nu * bessel, 0.0)
    value = np.where(np.isinf(bessel), 1.0, value)  # only so near zero that the kernel rounds to 1
    return Rounded(value, _BESSEL_ROUNDINGS * value)


def _substrings(text: str, length: int) -> list[str]:
    return [text[at : at + length] for at in range(len(text) - length + 1)]


def _match_counts(X: Data, substrings_of: Callable[[Any], Iterable[Hashable]]) -> Formula:
    """Return the formula that counts the pairs of equal substrings, one from each sample."""
    columns: dict[Hashable, int] = {}
    rows = [
        [columns.setdefault(substring, len(columns)) for substring in substrings_of(x)] for x in X
    ]
    starts = np.cumsum([0, *map(len, rows)])
    indices = np.array([column for row in rows for column in row], dtype=np.int64)
    shape = len(rows), max(len(columns), 1)
    return _dots(sp.csr_array((np.ones(len(indices)), indices, starts), shape))


def _weighted_degree(X: Data, degree: int) -> Formula:
    def of_length(length: int) -> Formula:
        weight = 2 * (degree - length + 1) / (degree * (degree + 1))
        matches = _match_counts(X, lambda text: enumerate(_substrings(text, length)))
        return _then(lambda count: count * weight, matches)

    longest = min(degree, max(1, *map(len, X)))
    first, *others = map(of_length, range(1, longest + 1))

    def between(a: Indices, b: Indices) -> Rounded:
        return sum((each(a, b) for each in others), start=first(a, b))

    return between


def _dots(X: Data) -> Formula:
    """Return the formula for dot products between rows of X."""
    X = _in_used_columns(X)
    sizes = abs(X)

    def between(a: Indices, b: Indices) -> Rounded:
        return Rounded(dense(X[a] @ X[b].T), one_rounding(dense(sizes[a] @ sizes[b].T)))

    return between


def _accurate_dots(X: Data, rate: float) -> Formula:
    """Return the formula for dot products, recomputed in exact fractions where the terms cancel.

    That is where the rounding of rate × dot is large beside 1 + |rate × dot|.
    """
    plain, X = _dots(X), _in_used_columns(X)

    def between(a: Indices, b: Indices) -> Rounded:
        found = plain(a, b)
        for i, j in np.argwhere(
            abs(rate) * found.error > _MOST_LOSS * one_rounding(1 + abs(rate * found.value))
        ):
            x, y = dense(X[[a[i], b[j]]]).astype(np.float64)
            shared = np.flatnonzero((x != 0) & (y != 0))
            found.value[i, j] = float(sum(Fraction(x[at]) * Fraction(y[at]) for at in shared))
            found.error[i, j] = abs(found.value[i, j])
        return found

    return between


def _gaussian_by_products(X: Data, rates: Any) -> Formula | None:
    """Return the formula exp(2⟨z, z′⟩ − ‖z‖² − ‖z′‖²), or None if it does not suit these rows.

    z is a row times √γ, and if dense it is measured from the mean.
    """
    if getattr(X, "dtype", None) == np.longdouble or X.shape[1] < _LEAST_PRODUCT_WIDTH:
        return None
    if sp.issparse(X):
        X = canonical_csr(X)
        scales = np.sqrt(rates if np.ndim(rates) == 0 else np.asarray(rates, float)[X.indices])
        Z = _in_used_columns(sp.csr_array((X.data * scales, X.indices, X.indptr), X.shape))
    else:
        Z = _in_used_columns(X)
        Z = (Z - Z.mean(axis=0)) * np.sqrt(rates)
    norms = (Z * Z).sum(axis=1)
    if not norms.mean() <= _MOST_MEAN_NORM:
        return None
    roundings = _PRODUCT_ROUNDINGS * norms + 0.5  # each row bears half of the exponential's

    def between(a: Indices, b: Indices) -> Rounded:
        value = dense((2 * Z[a]) @ Z[b].T)
        value -= norms[a, None]
        value -= norms[b]
        error = roundings[a, None] + roundings[b]
        error *= np.exp(value, out=value)
        return Rounded(value, error)

    return between


def _squared_distances(X: Data, rates: Any = 1.0) -> Formula:
    return _sums(X, lambda x, y: (x - y) ** 2, rates, "sqeuclidean")


def _manhattan_distances(X: Data, rates: Any = 1.0) -> Formula:
    return _sums(X, lambda x, y: np.abs(x - y), rates, "cityblock")


def _sums(X: Data, summand: Summand, rates: Any = 1.0, metric: str | None = None) -> Formula:
    """Return the formula Σₖ rateₖ summand(xₖ, yₖ), with one rate or one for each column.

    `metric` is the name of the same sum in SciPy's `cdist`, if it has one.
    """
    shared, own = (float(rates), None) if np.ndim(rates) == 0 else (1.0, np.asarray(rates, float))
    if own is not None and sp.issparse(X):
        own = own[np.unique(X.indices) if X.nnz else [0]]
    X = _in_used_columns(X)
    if X.dtype == np.longdouble:
        metric = None  # SciPy's are in float64
    # Added column by column, small terms are each rounded at the size of a large one before them.
    terms = np.diff(X.indptr).max(initial=1) if sp.issparse(X) else X.shape[1]
    roundings = (1.0 if metric else terms**0.5) + (shared != 1 or own is not None)

    def of_tables(A: Floats, B: Floats, columns: Any) -> Floats:
        weights = None if own is None else own[columns]
        if metric is None:
            return _by_columns(summand, A, B, weights)
        return scipy.spatial.distance.cdist(A, B, metric, w=weights)

    def rounded(values: Floats) -> Rounded:
        values *= shared
        return Rounded(values, roundings * one_rounding(values))

    if not sp.issparse(X):
        return lambda a, b: rounded(of_tables(X[a], X[b], slice(None)))
    alone = sp.csr_array((summand(X.data, np.zeros(X.nnz)), X.indices, X.indptr), X.shape)
    height = max(_VALUES_AT_ONCE * X.shape[0] // max(X.nnz, 1), 1)

    def between(a: Indices, b: Indices) -> Rounded:
        values, right, right_alone = np.empty((len(a), len(b)), X.dtype), X[b].tocsc(), alone[b]
        for top in range(0, len(a), height):
            left = X[a[top : top + height]]
            columns = np.unique(left.indices)
            elsewhere = np.ones(X.shape[1]) if own is None else own.copy()
            elsewhere[columns] = 0
            A, B = (each[:, columns].toarray(order="C") for each in (left, right))
            values[top : top + height] = of_tables(A, B, columns) + right_alone @ elsewhere
        return rounded(values)

    return between


def _by_columns(summand: Summand, A: Floats, B: Floats, weights: Floats | None) -> Floats:
    """Return the matrix of Σₖ weightₖ summand(aₖ, bₖ), adding one column at a time."""
    total = np.zeros((len(A), len(B)), A.dtype)
    for at, (x, y) in enumerate(zip(A.T, np.ascontiguousarray(B.T), strict=True)):
        total += summand(x[:, None], y) * (1.0 if weights is None else weights[at])
    return total


def _in_used_columns(X: Data) -> Data:
    """Return X in float64 or extended precision, and if sparse without its empty columns.

    Hashed features can have far more columns than values.
    """
    dtype = np.longdouble if getattr(X, "dtype", None) == np.longdouble else np.float64
    if not sp.issparse(X):
        return np.asarray(X, dtype=dtype)
    X = canonical_csr(X)
    used, columns = np.unique(X.indices, return_inverse=True)
    return sp.csr_array((X.data, columns, X.indptr), (X.shape[0], max(len(used), 1)), dtype)
