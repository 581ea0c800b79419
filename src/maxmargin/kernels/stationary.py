"""Stationary kernels, which depend on x − x′ alone.

With a `gamma` or `length_scale` for each feature, as in automatic relevance determination (ARD), a
kernel is computed as the one with a single scale, on features that were first multiplied by ARD
scales sₖ. For the RBF kernel, with γ = max γₖ and sₖ = √(γₖ / γ),

    exp(−Σₖ γₖ (xₖ − x′ₖ)²) = exp(−γ Σₖ (sₖ xₖ − sₖ x′ₖ)²).

See Rasmussen and Williams (2006), "Gaussian Processes for Machine Learning": section 4.2 for the
Matérn, rational quadratic and periodic kernels, and section 5.1 for ARD.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import scipy
import scipy.sparse as sp

from maxmargin._arrays import stored_values
from maxmargin._idioms import public
from maxmargin._types import Data, Floats
from maxmargin.kernels import measures
from maxmargin.kernels.base import Kernel
from maxmargin.kernels.measures import Measure
from maxmargin.kernels.parameters import (
    Parametrized,
    checked,
    gamma_of,
    length,
    length_scale_of,
    number,
)
from maxmargin.tiles import evaluation
from maxmargin.tiles.expression import (
    ColumnwiseMap,
    Expression,
    Step,
    Term,
    ThreadedFunction,
    add,
    affine,
    after_map,
    decay,
    multiply,
    root,
)

_SQUARED_DISTANCE = Term("squared_distance")
_DISTANCE = root(_SQUARED_DISTANCE)


class _Radial(Kernel):
    """Base of kernels that are a function of one distance, with a single scale or ARD scales."""

    is_valid = True

    def _scale(self) -> tuple[float, ARDScales | None]:
        """Return the scalar `length_scale` or `gamma`, and the ARD scales if there are any."""
        return _split_length_scale(self)

    @abstractmethod
    def _lower_with(self, scale: float) -> Expression:
        """Return the kernel's expression for one scale on all features."""

    @abstractmethod
    def _measure_with(self, scale: float, n_features: int) -> Measure:
        """Return the kernel's spectral measure for one scale on all features."""

    def _lower(self) -> Expression:
        scale, ard_scales = self._scale()
        expression = self._lower_with(scale)
        return expression if ard_scales is None else after_map(expression, ard_scales, rounded=True)

    def _measure(self, n_features: int) -> Measure:
        scale, ard_scales = self._scale()
        measure = self._measure_with(scale, n_features)
        if ard_scales is None:
            return measure
        return measures.with_ard_scales(measure, ard_scales.factors(n_features))


@public
class RBF(_Radial):
    """exp(−gamma ‖x − x′‖²), the Gaussian kernel.

    Parameters
    ----------
    gamma : float, 'scale' or array-like of shape (n_features,), default=1.0
        With an array, each feature's summand has its own factor.
        'scale' is 1 / (n_features × the variance of the training data).
    """

    _width_name = "gamma"

    def __init__(self, gamma: Any = 1.0) -> None:
        self.gamma = gamma

    def _scale(self) -> tuple[float, ARDScales | None]:
        return _split_gamma(self, power=2)

    def _lower_with(self, scale: float) -> Expression:
        return decay(_SQUARED_DISTANCE, scale)

    def _measure_with(self, scale: float, n_features: int) -> Measure:
        return measures.stable(2, scale, n_features)


@public
class Laplacian(_Radial):
    """exp(−gamma Σₖ |xₖ − x′ₖ|).

    Parameters
    ----------
    gamma : float, 'scale' or array-like of shape (n_features,), default=1.0
        With an array, each feature's summand has its own factor.
        'scale' is 1 / the training rows' mean L1 distance from their mean.
    """

    _width_name = "gamma"

    def __init__(self, gamma: Any = 1.0) -> None:
        self.gamma = gamma

    def _scale(self) -> tuple[float, ARDScales | None]:
        return _split_gamma(self, power=1)

    def _lower_with(self, scale: float) -> Expression:
        return decay(Term("manhattan"), scale)

    def _measure_with(self, scale: float, n_features: int) -> Measure:
        return measures.stable(1, scale, n_features)


@public
class Matern(_Radial):
    """2^(1 − ν) / Γ(ν) × z^ν K_ν(z), with z = √(2ν) ‖x − x′‖ / length_scale.

    Parameters
    ----------
    length_scale : float, 'scale' or array-like of shape (n_features,), default=1.0
        With an array, each feature's difference is divided by its own.
        'scale' is the root of half the sum of the training features' variances.
    nu : float, default=1.5
        The smoothness ν: up to 30, or infinity for the Gaussian kernel. 0.5, 1.5, 2.5 and
        infinity run in the native tiles. Others need the Bessel function K_ν and are far slower.
    """

    _width_name = "length_scale"

    def __init__(self, length_scale: Any = 1.0, nu: float = 1.5) -> None:
        self.length_scale = length_scale
        self.nu = nu

    def _lower_with(self, scale: float) -> Expression:
        nu = number(self, "nu", lambda x: 0 < x <= 30 or x == math.inf, "in (0, 30] or infinite")
        if nu == math.inf:
            return decay(_SQUARED_DISTANCE, 0.5 / scale**2)
        rate = math.sqrt(2 * nu) / scale
        # From ν = 3/2 on, log K changes by at most rate² / 2 for each unit of the squared distance.
        distance = root(_SQUARED_DISTANCE, rate / 2) if nu > 1 else _DISTANCE
        exponential, linear = decay(distance, rate), affine(distance, rate, 1)
        closed_forms: dict[float, Expression] = {
            0.5: exponential,
            1.5: multiply(linear, exponential),
            2.5: multiply(add(linear, affine(_SQUARED_DISTANCE, rate**2 / 3)), exponential),
        }
        return closed_forms.get(nu, Term(_Bessel(nu, rate)))

    def _measure_with(self, scale: float, n_features: int) -> Measure:
        if self.nu == math.inf:
            return measures.stable(2, 0.5 / scale**2, n_features)
        return measures.student(self.nu, scale, n_features)


@public
class RationalQuadratic(_Radial):
    """(1 + ‖x − x′‖² / (2 alpha length_scale²)) ** −alpha: Gaussian kernels of many widths.

    Parameters
    ----------
    length_scale : float, 'scale' or array-like of shape (n_features,), default=1.0
        With an array, each feature's difference is divided by its own.
        'scale' is the root of half the sum of the training features' variances.
    alpha : float, default=1.0
        The larger it is, the closer the widths are to `length_scale`.
    """

    _width_name = "length_scale"

    def __init__(self, length_scale: Any = 1.0, alpha: float = 1.0) -> None:
        self.length_scale = length_scale
        self.alpha = alpha

    def _lower_with(self, scale: float) -> Expression:
        # The power multiplies the rounding of its base by alpha.
        alpha = number(self, "alpha", lambda x: 1e-100 <= x <= 1e6, "above 0 and at most 1e6")
        rate = 0.5 / (alpha * scale**2)
        return Step("real_power", (affine(_SQUARED_DISTANCE, rate, 1),), -alpha)

    def _measure_with(self, scale: float, n_features: int) -> Measure:
        return measures.variance_gamma(self.alpha, scale, n_features)


@public
class Periodic(Kernel):
    """exp(−2 Σₖ sin²(π (xₖ − x′ₖ) / periodicity) / length_scale²).

    A product over the features. The same formula on the Euclidean distance would not be valid.

    Parameters
    ----------
    length_scale : float, 'scale' or array-like of shape (n_features,), default=1.0
        With an array, each feature's summand is divided by the square of its own.
        'scale' is as in `Matern`, for the training features wrapped around a unit circle.
    periodicity : float, default=1.0
    """

    is_valid = True
    _width_name = "length_scale"

    def __init__(self, length_scale: Any = 1.0, periodicity: float = 1.0) -> None:
        self.length_scale = length_scale
        self.periodicity = periodicity

    def _lower(self) -> Expression:
        scale, ard_scales = _split_length_scale(self)
        circle = OnCircle(length(self, "periodicity"))
        maps = (circle, replace(ard_scales, copies=2)) if ard_scales else (circle,)
        return decay(Term("squared_distance", maps, rounded=True), 0.5 / scale**2)

    def _measure(self, n_features: int) -> Measure:
        scale, ard_scales = _split_length_scale(self)
        lengths = scale / ard_scales.factors(n_features) if ard_scales else scale
        return measures.harmonics(lengths, self.periodicity, n_features)


@dataclass(frozen=True)
class OnCircle:
    """A feature map that wraps each feature around a unit circle, as (sin θ, 1 − cos θ).

    The circle passes through the origin, so zeros stay zeros and sparse data stays sparse.
    """

    period: float

    def __call__(self, X: Data) -> Data:
        # Both steps are exact, and leave the angle's rounding in proportion to the features.
        phase = np.fmod(stored_values(X), self.period)
        phase -= self.period * np.rint(phase / self.period)
        angle = phase * (2 * math.pi / self.period)
        parts = [np.sin(angle), 2 * np.sin(angle / 2) ** 2]
        if not sp.issparse(X):
            return np.hstack(parts)
        blocks = [sp.csr_array((part, X.indices, X.indptr), shape=X.shape) for part in parts]
        return sp.hstack(blocks, format="csr")


@dataclass(frozen=True)
class _Bessel(ThreadedFunction):
    """The Matérn kernel for a general ν, computed with SciPy's Bessel function K_ν."""

    nu: float
    rate: float

    @property
    def roundings(self) -> float:
        # SciPy's K_ν is good to about 1e-14, and the exponent reaches 20 ν near zero.
        return 100 + 20 * self.nu

    @property
    def steepness(self) -> float:
        return self.rate

    def __call__(self, A: Data, B: Data, threads: int = 1) -> Floats:
        # The kernel is zero long before 1e4, and the Bessel function gives up at large arguments.
        z = np.minimum(self.rate * evaluation.matrix(_DISTANCE, A, B, threads), 1e4)
        with np.errstate(all="ignore"):
            values = (
                2
                * np.exp(self.nu * np.log(z / 2) - z - scipy.special.gammaln(self.nu))
                * scipy.special.kve(self.nu, z)
            )
        # K_ν overflows only so near to zero that the kernel rounds to 1.
        return np.where(np.isfinite(values), values, 1.0)

    def diagonal(self, X: Data) -> Floats:
        return np.ones(X.shape[0])


# A scale for each feature


@dataclass(frozen=True)
class ARDScales(ColumnwiseMap):
    """A feature map that multiplies each column by its own factor, of at most 1."""

    #: The float64 factors, held as bytes so that equal maps compare equal.
    packed: bytes
    #: How many columns an earlier map has made of each feature.
    copies: int = 1

    def factors(self, width: int) -> Floats:
        """Return a factor for each of `width` columns. Refuse data of another width."""
        factors = np.frombuffer(self.packed)
        if self.copies * len(factors) != width:
            raise ValueError(
                f"The kernel has {len(factors)} scales, and the data has {width // self.copies} "
                "features. Give one scale for each feature, or one number for all."
            )
        return factors if self.copies == 1 else np.tile(factors, self.copies)

    def __call__(self, X: Data) -> Data:
        factors = self.factors(X.shape[1])
        if not sp.issparse(X):
            return X * factors
        return sp.csr_array((X.data * factors[X.indices], X.indices, X.indptr), shape=X.shape)

    def effective_length(self, X: Data, steepness: float) -> float:
        """Return the row length to use in bounding how far scaling's rounding moves the kernel.

        A value counts in full if the next distinct value in its column is within 1 / `steepness`,
        and for less the further away that is. So one isolated huge value does not loosen the bound
        for all rows.
        """
        if self.copies > 1:  # the earlier map has rounded too
            return np.inf
        cells, factors = sp.coo_array(X), self.factors(X.shape[1])
        order = np.lexsort((cells.data, cells.col))
        columns, values = cells.col[order], cells.data[order]
        gaps = np.diff(values) * factors[columns[1:]]
        sizes = np.maximum(np.abs(values[1:]), np.abs(values[:-1])) * factors[columns[1:]]
        pairs = (np.diff(columns) == 0) & (gaps > 0)
        longest = np.zeros(len(factors))
        np.maximum.at(longest, columns[1:][pairs], (sizes / np.maximum(gaps * steepness, 1))[pairs])
        # The second term covers distant values, whose rounding is small beside their distance.
        return float(np.linalg.norm(longest)) + 2 / steepness


def _split_gamma(owner: Parametrized, power: float) -> tuple[float, ARDScales | None]:
    """Split a kernel's `gamma` into its largest value and the ARD scales, or None for a scalar.

    In the kernel's formula, `gamma` multiplies each feature's difference raised to `power`.
    """
    if not _is_sequence(owner.gamma):  # type: ignore[attr-defined]
        return gamma_of(owner), None
    rates = _checked_vector(
        owner, "gamma", 0.0, np.finfo(float).max, "finite numbers of at least 0"
    )
    largest = float(rates.max())
    return largest, ARDScales(((rates / (largest or 1.0)) ** (1 / power)).tobytes())


def _split_length_scale(owner: Parametrized) -> tuple[float, ARDScales | None]:
    """Split `length_scale` into its least value and the ARD scales, or None for a scalar."""
    if not _is_sequence(owner.length_scale):  # type: ignore[attr-defined]
        return length_scale_of(owner), None
    lengths = _checked_vector(owner, "length_scale", 1e-100, 1e100, "numbers from 1e-100 to 1e100")
    return float(lengths.min()), ARDScales((lengths.min() / lengths).tobytes())


def _is_sequence(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, Real | str | dict)


def _checked_vector(
    owner: Parametrized, name: str, least: float, most: float, numbers: str
) -> Floats:
    """Return the parameter `name` as a vector, checked to lie from `least` to `most`.

    `numbers` describes that range in the error message.
    """

    def accepts(value: Any) -> bool:
        try:
            values = np.asarray(value)
        except ValueError:  # ragged
            return False
        is_vector = values.ndim == 1 and values.size > 0 and values.dtype.kind in "biuf"
        return is_vector and bool(((least <= values) & (values <= np.float64(most))).all())

    wanted = f"a number, or one for each feature: {numbers}"
    return np.asarray(checked(owner, name, accepts, wanted), dtype=np.float64)
