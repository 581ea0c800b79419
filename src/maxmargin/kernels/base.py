"""What every kernel is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from importlib import import_module
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.utils import check_array, check_random_state, check_scalar

from maxmargin._public import public
from maxmargin._types import Data, Floats
from maxmargin.kernels.measures import Measure
from maxmargin.kernels.samples import Intake, as_objects, as_table, holds_text, is_padded, unwrapped
from maxmargin.tiles import evaluation
from maxmargin.tiles.expression import Expression
from maxmargin.tiles.interface import KernelRows


@public
class Kernel(BaseEstimator, ABC):
    """A similarity K(x, x′) between samples, as a value with parameters.

    Kernels combine as ``k1 + k2``, ``k1 * k2``, ``k ** n``, and ``c * k`` or ``k + c`` for a
    number c ≥ 0. Each of these is valid if its parts are.

    To define a kernel, use `FromFeatures`, `FromDifference` or `FromFunction`. The methods that a
    subclass would need are private.
    """

    @abstractmethod
    def _lower(self) -> Expression:
        """This kernel as plain data. Checks the parameters."""

    @property
    @abstractmethod
    def is_valid(self) -> bool:
        """Whether every Gram matrix is positive semidefinite by construction."""

    def __call__(self, X: Any, Y: Any = None) -> Floats:
        """The Gram matrix K(X, Y), of shape (len(X), len(Y)). Y defaults to X."""
        X = self._samples(X)
        Y = X if Y is None else self._samples(Y)
        if Intake.RAW not in self._intake():
            _check_alike(X, Y)
        return evaluation.matrix(self._lower(), X, Y)

    def sample_frequencies(
        self, n_draws: int, n_features: int, *, random_state: Any = None
    ) -> Floats:
        """Draws from the spectral measure of a translation-invariant kernel.

        By Bochner's theorem, K(x, x′) is K(x, x) times the mean of cos⟨ω, x − x′⟩ over such ω.

        Parameters
        ----------
        n_draws : int
        n_features : int
            The number of columns of the data that the kernel is to act on.
        random_state : int, RandomState or None, default=None

        Returns
        -------
        ndarray of shape (n_draws, n_features)
        """
        check_scalar(n_draws, "n_draws", Integral, min_val=0)
        check_scalar(n_features, "n_features", Integral, min_val=1)
        self._lower()
        return self._measure(n_features).draw(n_draws, check_random_state(random_state))

    def spectral_density(self, frequencies: Any) -> Floats:
        """The density p with K(x, x′) = ∫ p(ω) cos⟨ω, x − x′⟩ dω, where it is known.

        Parameters
        ----------
        frequencies : array-like of shape (n, n_features), or (n,) for one feature

        Returns
        -------
        ndarray of shape (n,)
        """
        omega = check_array(frequencies, ensure_2d=False, dtype=float, input_name="frequencies")
        omega = omega.reshape(len(omega), -1)
        self._lower()
        measure = self._measure(omega.shape[1])
        if measure.density is None:
            raise ValueError(
                f"The spectral measure of {self!r} has no density in closed form. "
                "Draw from it with sample_frequencies."
            )
        return measure.mass * measure.density(omega)

    def __add__(self, other: Kernel | float) -> Kernel:
        return _combine("Sum" if isinstance(other, Kernel) else "Shifted", self, other)

    def __mul__(self, other: Kernel | float) -> Kernel:
        return _combine("Product" if isinstance(other, Kernel) else "Scaled", self, other)

    def __radd__(self, other: float) -> Kernel:
        # The built-in sum starts from 0.
        return self if isinstance(other, int) and other == 0 else self + other

    def __rmul__(self, other: float) -> Kernel:
        return self * other

    def __pow__(self, exponent: int) -> Kernel:
        return _combine("Power", self, exponent)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Kernel):
            return NotImplemented
        return type(self) is type(other) and self._value() == other._value()

    def __hash__(self) -> int:
        # Parameters can be set later, and a hash must never change.
        return hash(type(self))

    def _value(self) -> list[Any]:
        """The parameters, with every kind of sequence as a list."""
        return [
            value if callable(value) or np.isscalar(value) else np.asarray(value, object).tolist()
            for value in self.get_params(deep=False).values()
        ]

    def _measure(self, n_features: int) -> Measure:
        """The spectral measure. `_lower` has checked the parameters."""
        raise ValueError(
            f"{self!r} is not known to depend on x − x′ alone, so it has no spectral measure and "
            "no random Fourier features. Nystroem approximates any valid kernel."
        )

    def _intake(self) -> Intake:
        return Intake.STRICT

    def _takes_objects(self, X: Any) -> bool:
        """Whether X is to be read as something other than a table of numbers."""
        return False

    def _samples(self, X: Any) -> Data:
        X = unwrapped(X)
        if self._takes_objects(X):
            return as_objects(X)
        if holds_text(X):
            raise TypeError(
                f"{self!r} takes a table of numbers, and was given strings. Encode them, or use "
                "a kernel on strings: Spectrum, WeightedDegree or Subsequence."
            )
        return as_table(X)

    def _bind(self, X: Data, threads: int, *, exact: bool = True) -> KernelRows:
        return evaluation.bind(self._lower(), X, threads, exact=exact)


# Users see none of a kernel's hooks. The rest of the package reaches them through these functions.


def lowered(kernel: Kernel) -> Expression:
    """The kernel as plain data. Checks its parameters."""
    return kernel._lower()


def bind(kernel: Kernel, X: Data, threads: int, *, exact: bool = True) -> KernelRows:
    """The kernel on the rows of X. Without `exact`, any other samples can go alongside."""
    return kernel._bind(X, threads, exact=exact)


def intake_of(kernel: Kernel) -> Intake:
    return kernel._intake()


def takes_objects(kernel: Kernel, X: Any) -> bool:
    return kernel._takes_objects(X)


def samples_for(kernel: Kernel, X: Any) -> Data:
    """X, checked, in the form that the kernel takes."""
    return kernel._samples(X)


def copy_of(kernel: Kernel) -> Kernel:
    """One that no later `set_params` of the original can reach."""
    return clone(kernel)


def _check_alike(X: Data, Y: Data) -> None:
    if (X.ndim == 2) != (Y.ndim == 2):
        raise ValueError("Only one of X and Y is a table of numbers. Give both in one form.")
    if X.ndim == 2 and X.shape[1] != Y.shape[1] and not (is_padded(X) or is_padded(Y)):
        raise ValueError(
            f"X has {X.shape[1]} features and Y has {Y.shape[1]}. Give both the same columns."
        )


def _combine(name: str, kernel: Kernel, other: Any) -> Any:
    if not isinstance(other, Kernel | Real):
        return NotImplemented
    # The algebra's classes derive from Kernel, so they cannot be imported before it.
    combined = getattr(import_module("maxmargin.kernels.algebra"), name)(kernel, other)
    combined._lower()
    return combined
