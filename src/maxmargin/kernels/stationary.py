"""Kernels that depend on x − x′ alone."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import scipy
import scipy.sparse as sp

from maxmargin._public import public
from maxmargin._types import Data, Floats
from maxmargin.kernels import measures
from maxmargin.kernels.base import Kernel
from maxmargin.kernels.measures import Measure
from maxmargin.kernels.parameters import length, non_negative, number
from maxmargin.tiles import evaluation
from maxmargin.tiles.expression import (
    Expression,
    Step,
    Term,
    ThreadedFunction,
    add,
    affine,
    decay,
    multiply,
)

_SQUARED_DISTANCE = Term("squared_distance")
_DISTANCE = Step("sqrt", (_SQUARED_DISTANCE,))


@public
class RBF(Kernel):
    """exp(−gamma ‖x − x′‖²), the Gaussian kernel.

    Parameters
    ----------
    gamma : float, default=1.0
    """

    is_valid = True

    def __init__(self, gamma: float = 1.0) -> None:
        self.gamma = gamma

    def _lower(self) -> Expression:
        return decay(_SQUARED_DISTANCE, non_negative(self, "gamma"))

    def _measure(self, n_features: int) -> Measure:
        return measures.stable(2, self.gamma, n_features)


@public
class Laplacian(Kernel):
    """exp(−gamma Σₖ |xₖ − x′ₖ|).

    Parameters
    ----------
    gamma : float, default=1.0
    """

    is_valid = True

    def __init__(self, gamma: float = 1.0) -> None:
        self.gamma = gamma

    def _lower(self) -> Expression:
        return decay(Term("manhattan"), non_negative(self, "gamma"))

    def _measure(self, n_features: int) -> Measure:
        return measures.stable(1, self.gamma, n_features)


@public
class Matern(Kernel):
    """2^(1 − ν) / Γ(ν) × z^ν K_ν(z), with z = √(2ν) ‖x − x′‖ / length_scale.

    Parameters
    ----------
    length_scale : float, default=1.0
    nu : float, default=1.5
        The smoothness ν: up to 30, or infinity for the Gaussian kernel. 0.5, 1.5, 2.5 and
        infinity run in the native tiles. Others need the Bessel function K_ν and are far slower.
    """

    is_valid = True

    def __init__(self, length_scale: float = 1.0, nu: float = 1.5) -> None:
        self.length_scale = length_scale
        self.nu = nu

    def _lower(self) -> Expression:
        scale = length(self, "length_scale")
        nu = number(self, "nu", lambda x: 0 < x <= 30 or x == math.inf, "in (0, 30] or infinite")
        if nu == math.inf:
            return decay(_SQUARED_DISTANCE, 0.5 / scale**2)
        rate = math.sqrt(2 * nu) / scale
        falling, rising = decay(_DISTANCE, rate), affine(_DISTANCE, rate, 1)
        closed_forms: dict[float, Expression] = {
            0.5: falling,
            1.5: multiply(rising, falling),
            2.5: multiply(add(rising, affine(_SQUARED_DISTANCE, rate**2 / 3)), falling),
        }
        return closed_forms.get(nu, Term(_Bessel(nu, rate)))

    def _measure(self, n_features: int) -> Measure:
        if self.nu == math.inf:
            return measures.stable(2, 0.5 / self.length_scale**2, n_features)
        return measures.student(self.nu, self.length_scale, n_features)


@public
class RationalQuadratic(Kernel):
    """(1 + ‖x − x′‖² / (2 alpha length_scale²)) ** −alpha: Gaussian kernels of many widths.

    Parameters
    ----------
    length_scale : float, default=1.0
    alpha : float, default=1.0
        The larger it is, the closer the widths are to `length_scale`.
    """

    is_valid = True

    def __init__(self, length_scale: float = 1.0, alpha: float = 1.0) -> None:
        self.length_scale = length_scale
        self.alpha = alpha

    def _lower(self) -> Expression:
        # The power multiplies the rounding of its base by alpha.
        alpha = number(self, "alpha", lambda x: 1e-100 <= x <= 1e6, "above 0 and at most 1e6")
        rate = 0.5 / (alpha * length(self, "length_scale") ** 2)
        return Step("real_power", (affine(_SQUARED_DISTANCE, rate, 1),), -alpha)

    def _measure(self, n_features: int) -> Measure:
        return measures.variance_gamma(self.alpha, self.length_scale, n_features)


@public
class Periodic(Kernel):
    """exp(−2 Σₖ sin²(π (xₖ − x′ₖ) / periodicity) / length_scale²).

    A product over the features. The same formula on the Euclidean distance would not be valid.

    Parameters
    ----------
    length_scale : float, default=1.0
    periodicity : float, default=1.0
    """

    is_valid = True

    def __init__(self, length_scale: float = 1.0, periodicity: float = 1.0) -> None:
        self.length_scale = length_scale
        self.periodicity = periodicity

    def _lower(self) -> Expression:
        chord = Term("squared_distance", (OnCircle(length(self, "periodicity")),), rounded=True)
        return decay(chord, 0.5 / length(self, "length_scale") ** 2)

    def _measure(self, n_features: int) -> Measure:
        return measures.harmonics(self.length_scale, self.periodicity, n_features)


@dataclass(frozen=True)
class OnCircle:
    """Winds each feature round a unit circle through the origin, so that zeros stay zeros."""

    period: float

    def __call__(self, X: Data) -> Data:
        values = X.data if sp.issparse(X) else X
        # Both steps are exact, and leave the angle's rounding in proportion to the features.
        phase = np.fmod(values, self.period)
        phase -= self.period * np.rint(phase / self.period)
        angle = phase * (2 * math.pi / self.period)
        parts = [np.sin(angle), 2 * np.sin(angle / 2) ** 2]
        if not sp.issparse(X):
            return np.hstack(parts)
        blocks = [sp.csr_array((part, X.indices, X.indptr), shape=X.shape) for part in parts]
        return sp.hstack(blocks, format="csr")


@dataclass(frozen=True)
class _Bessel(ThreadedFunction):
    nu: float
    rate: float

    @property
    def roundings(self) -> float:
        # SciPy's K_ν is good to about 1e-14, and the exponent reaches 20 ν near zero.
        return 100 + 20 * self.nu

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
