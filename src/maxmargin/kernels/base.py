"""The `Kernel` base class, and the kernels that ``+``, ``*`` and ``**`` build.

A kernel object holds only parameters. To be computed it is lowered to an `Expression`, which is
plain data that every backend can evaluate.

`Kernel`'s operators construct its own subclasses, so those are defined here too. The combinations
that have no operator are in `algebra`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import reduce
from inspect import signature
from numbers import Real
from operator import or_
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import random_state_of
from maxmargin._idioms import public
from maxmargin._types import Data, Floats
from maxmargin.kernels import measures
from maxmargin.kernels.measures import Measure
from maxmargin.kernels.parameters import (
    Parametrized,
    check_count,
    checked,
    is_scale,
    non_negative,
    rebuilt,
    whole,
)
from maxmargin.kernels.samples import (
    SampleForm,
    as_given,
    as_objects,
    as_table,
    check_alike,
    table_for,
    unwrapped,
)
from maxmargin.tiles import evaluation
from maxmargin.tiles.expression import Expression, Step, add, affine, after_map, multiply
from maxmargin.tiles.interface import KernelRows

#: Operator precedence, lowest first. It decides where a kernel's repr needs parentheses.
_SUM = 0
_PRODUCT = 1
_POWER = 2
_CALL = 3


@public
class Kernel(Parametrized, ABC):
    """A similarity K(x, x′) between samples, as a value with parameters.

    Kernels combine as ``k1 + k2``, ``k1 * k2``, ``k ** n``, and ``c * k`` or ``k + c`` for a
    number c ≥ 0. Each of these is valid if its parts are.

    To define a kernel, use `FromFeatures`, `FromDifference` or `FromFunction`. The methods that a
    subclass would need are private.
    """

    #: The name of the parameter that may be "scale", which a fit resolves from the training rows.
    _width_name: str | None = None
    #: The fields of a `Probe` that a fit has left, as plain data. Lowering the kernel checks it.
    _probe: tuple[Any, Floats, float] | None = None

    @abstractmethod
    def _lower(self) -> Expression:
        """Check the parameters and return the kernel's expression.

        A width of "scale" counts as 1.
        """

    @property
    @abstractmethod
    def is_valid(self) -> bool:
        """Whether every Gram matrix is positive semidefinite by construction."""

    def __call__(self, X: Any, Y: Any = None) -> Floats:
        """Return the Gram matrix K(X, Y), of shape (len(X), len(Y)). Y defaults to X."""
        X = self._samples(X)
        Y = X if Y is None else self._samples(Y)
        if SampleForm.RAW not in self._sample_form():
            check_alike(X, Y)
        return evaluation.matrix(lowered(self), X, Y)

    def sample_frequencies(
        self, n_draws: int, n_features: int, *, random_state: Any = None
    ) -> Floats:
        """Draw from the spectral measure of a translation-invariant kernel.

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
        check_count(n_draws, "n_draws", 0)
        check_count(n_features, "n_features", 1)
        lowered(self)
        return self._measure(n_features).draw(n_draws, random_state_of(random_state))

    def spectral_density(self, frequencies: Any) -> Floats:
        """Return the density p with K(x, x′) = ∫ p(ω) cos⟨ω, x − x′⟩ dω, where it is known.

        Parameters
        ----------
        frequencies : array-like of shape (n, n_features), or (n,) for one feature

        Returns
        -------
        ndarray of shape (n,)
        """
        if sp.issparse(frequencies):
            raise TypeError("frequencies must be dense. Convert them with .toarray().")
        one_feature = np.ndim(frequencies) == 1
        omega = as_table(np.asarray(frequencies)[:, None] if one_feature else frequencies)
        lowered(self)
        measure = self._measure(omega.shape[1])
        if measure.density is None:
            raise ValueError(
                f"The spectral measure of {self!r} has no density in closed form. "
                "Draw from it with sample_frequencies."
            )
        return measure.mass * measure.density(omega)

    def __add__(self, other: Kernel | float) -> Kernel:
        return _combine(Sum if isinstance(other, Kernel) else Shifted, self, other)

    def __mul__(self, other: Kernel | float) -> Kernel:
        return _combine(Product if isinstance(other, Kernel) else Scaled, self, other)

    def __radd__(self, other: float) -> Kernel:
        # The built-in sum starts from 0.
        return self if isinstance(other, int) and other == 0 else self + other

    def __rmul__(self, other: float) -> Kernel:
        return self * other

    def __pow__(self, exponent: int) -> Kernel:
        return _combine(Power, self, exponent)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Kernel):
            return NotImplemented
        return type(self) is type(other) and self._comparable_params() == other._comparable_params()

    def __hash__(self) -> int:
        # Parameters can be set later, and a hash must never change.
        return hash(type(self))

    def _comparable_params(self) -> list[Any]:
        """Return the parameters in a form that ``==`` can compare, with each sequence as a list."""
        return [
            value if callable(value) or np.isscalar(value) else np.asarray(value, object).tolist()
            for value in self.get_params(deep=False).values()
        ]

    def _measure(self, n_features: int) -> Measure:
        """Return the spectral measure. The caller has checked the parameters with `_lower`."""
        raise ValueError(
            f"{self!r} is not known to depend on x − x′ alone, so it has no spectral measure and "
            "no random Fourier features. Nystroem approximates any valid kernel."
        )

    def _lacks_width(self) -> bool:
        """Return whether the width of this kernel, or of a part, is still "scale"."""
        return self._width_name is not None and is_scale(getattr(self, self._width_name))

    def _sample_form(self) -> SampleForm:
        """Return the form in which this kernel needs its samples."""
        return SampleForm.STRICT

    def _takes_objects(self, X: Any) -> bool:
        """Return whether X is to be read as something other than a table of numbers."""
        return False

    def _samples(self, X: Any) -> Data:
        """Check X, and convert it to the form that this kernel takes."""
        X = unwrapped(X)
        return as_objects(X) if self._takes_objects(X) else table_for(self, X)

    def _bind(self, X: Data, threads: int, *, exact: bool = True) -> KernelRows:
        """Prepare the rows of X for computing this kernel's values. See `bind`."""
        return evaluation.bind(lowered(self), X, threads, exact=exact)


# A kernel's methods are private so that users do not see them. The rest of the package calls them
# through these functions.


def lowered(kernel: Kernel) -> Expression:
    """Check the kernel's parameters and return its expression. Refuse a width of "scale"."""
    if kernel._lacks_width():
        raise ValueError(
            f"{kernel!r} gets its width from the rows of a fit, and has no values before that. "
            "Use the kernel_ of a fitted estimator, or give a number in place of 'scale'."
        )
    return kernel._lower()


def check_kernel_parameters(kernel: Kernel) -> None:
    """Raise ValueError for a parameter that is out of range. A width may be "scale"."""
    kernel._lower()


def lacks_width(kernel: Kernel) -> bool:
    """Return whether the width of the kernel, or of any part of it, is still "scale"."""
    return kernel._lacks_width()


def width_name(kind: type[Kernel]) -> str | None:
    """Return the name of this class's parameter that may be "scale", or None."""
    return kind._width_name


def bind(kernel: Kernel, X: Data, threads: int, *, exact: bool = True) -> KernelRows:
    """Prepare the rows of X for computing the kernel's values.

    `exact` allows layouts that suit only data like X, such as small integers. Without it, the rows
    can be paired with any other samples.
    """
    return kernel._bind(X, threads, exact=exact)


def sample_form_of(kernel: Kernel) -> SampleForm:
    """Return the form in which the kernel needs its samples."""
    return kernel._sample_form()


def takes_as_given(kernel: Kernel) -> bool:
    """Return whether the kernel holds a user's function that must get its samples unconverted."""
    return SampleForm.RAW in kernel._sample_form()


def takes_objects(kernel: Kernel, X: Any) -> bool:
    """Return whether the kernel reads X as something other than a table of numbers."""
    return kernel._takes_objects(X)


def samples_for(kernel: Kernel, X: Any) -> Data:
    """Check X, and convert it to the form that the kernel takes."""
    return kernel._samples(X)


def measure_of(kernel: Kernel, n_features: int) -> Measure:
    """Return the kernel's spectral measure. Call `lowered` first, which checks the parameters."""
    return kernel._measure(n_features)


def copy_of(kernel: Kernel) -> Kernel:
    """Return an equal kernel that a later `set_params` on the original cannot change."""
    if kernel._probe is not None:  # the copy would not make the check
        kernel._lower()
    return rebuilt(kernel)


def _combine(kind: Callable[[Kernel, Any], Kernel], kernel: Kernel, other: Any) -> Kernel:
    """Build ``kind(kernel, other)`` for an operator, and check its parameters at once."""
    if not isinstance(other, Kernel | Real):
        return NotImplemented
    combined = kind(kernel, other)
    combined._lower()
    return combined


# The kernels that operators build


class Composite(Kernel):
    """A kernel made of other kernels, its parts. It is valid if they all are."""

    #: The names of the parameters that are kernels.
    _part_names: tuple[str, ...] = ("kernel",)
    _precedence = _CALL

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def _parts(self) -> list[Kernel]:
        wanted = "a kernel from maxmargin.kernels (wrap a function in FromFunction)"
        return [
            checked(self, name, lambda part: isinstance(part, Kernel), wanted)
            for name in self._part_names
        ]

    def _operands(self) -> list[Expression]:
        """Lower each part. If any part takes unconverted samples, adapt the others to take them."""
        raw = SampleForm.RAW in self._sample_form()
        return [(_for_raw_samples(part) if raw else part)._lower() for part in self._parts()]

    def _lacks_width(self) -> bool:
        return any(part._lacks_width() for part in self._parts())

    def _sample_form(self) -> SampleForm:
        return reduce(or_, (part._sample_form() for part in self._parts()))

    @property
    def is_valid(self) -> bool:
        self._lower()  # a negative factor, say, is an error and not a kernel
        return all(part.is_valid for part in self._parts())

    def _takes_objects(self, X: Any) -> bool:
        return any(part._takes_objects(X) for part in self._parts())

    def _samples(self, X: Any) -> Data:
        if SampleForm.RAW in self._sample_form():
            return as_given(X)
        for part in self._parts():
            X = part._samples(X)
        return X

    def __repr__(self) -> str:
        arguments = (repr(getattr(self, name)) for name in signature(type(self)).parameters)
        return f"{type(self).__name__}({', '.join(arguments)})"


class _Pair(Composite):
    """A composite of two kernels."""

    _part_names = ("k1", "k2")

    def __init__(self, k1: Kernel, k2: Kernel) -> None:
        self.k1 = k1
        self.k2 = k2


@public
class Sum(_Pair):
    """``k1 + k2``."""

    _precedence = _SUM

    def _lower(self) -> Expression:
        return add(*self._operands())

    def _measure(self, n_features: int) -> Measure:
        return measures.mixture(self.k1._measure(n_features), self.k2._measure(n_features))

    def __repr__(self) -> str:
        return f"{_parenthesized(self.k1, _SUM)} + {_parenthesized(self.k2, _PRODUCT)}"


@public
class Product(_Pair):
    """``k1 * k2``."""

    _precedence = _PRODUCT

    def _lower(self) -> Expression:
        return multiply(*self._operands())

    def _measure(self, n_features: int) -> Measure:
        return measures.convolution(self.k1._measure(n_features), self.k2._measure(n_features))

    def __repr__(self) -> str:
        return f"{_parenthesized(self.k1, _PRODUCT)} * {_parenthesized(self.k2, _POWER)}"


@public
class Scaled(Composite):
    """``factor * kernel``, for a factor of at least 0."""

    _precedence = _PRODUCT

    def __init__(self, kernel: Kernel, factor: float) -> None:
        self.kernel = kernel
        self.factor = factor

    def _lower(self) -> Expression:
        return affine(self._operands()[0], non_negative(self, "factor"))

    def _measure(self, n_features: int) -> Measure:
        measure = self.kernel._measure(n_features)
        return replace(measure, mass=self.factor * measure.mass)

    def __repr__(self) -> str:
        return f"{self.factor} * {_parenthesized(self.kernel, _POWER)}"


@public
class Shifted(Composite):
    """``kernel + constant``, for a constant of at least 0."""

    _precedence = _SUM

    def __init__(self, kernel: Kernel, constant: float) -> None:
        self.kernel = kernel
        self.constant = constant

    def _lower(self) -> Expression:
        return affine(self._operands()[0], 1, non_negative(self, "constant"))

    def _measure(self, n_features: int) -> Measure:
        flat = measures.constant(self.constant, n_features)
        return measures.mixture(self.kernel._measure(n_features), flat)

    def __repr__(self) -> str:
        return f"{_parenthesized(self.kernel, _SUM)} + {self.constant}"


@public
class Power(Composite):
    """``kernel ** exponent``, for a whole exponent of at least 0."""

    _precedence = _POWER

    def __init__(self, kernel: Kernel, exponent: int) -> None:
        self.kernel = kernel
        self.exponent = exponent

    def _lower(self) -> Expression:
        return Step("power", tuple(self._operands()), float(whole(self, "exponent", 0)))

    def _measure(self, n_features: int) -> Measure:
        return measures.power(self.kernel._measure(n_features), self.exponent, n_features)

    def __repr__(self) -> str:
        return f"{_parenthesized(self.kernel, _CALL)} ** {self.exponent}"


class _Converting(Composite):
    """An adapter that takes unconverted samples, and converts each batch for the kernel inside.

    It lets a built-in kernel be combined with a `FromFunction`.
    """

    def _sample_form(self) -> SampleForm:
        return SampleForm.RAW

    def _lower(self) -> Expression:
        return after_map(self.kernel._lower(), self.kernel._samples)


def _for_raw_samples(kernel: Kernel) -> Kernel:
    """Return an equal kernel that takes unconverted samples.

    Conversion happens at the leaves, so that columns which `OnColumns` drops are never converted.
    """
    if SampleForm.RAW in kernel._sample_form():
        return kernel
    if isinstance(kernel, Composite):
        return with_parts(kernel, _for_raw_samples)
    return _Converting(kernel)


def with_parts(kernel: Composite, change: Callable[[Kernel], Kernel]) -> Kernel:
    """Return a copy of the composite with `change` applied to each part."""
    parts = zip(kernel._part_names, map(change, kernel._parts()), strict=True)
    return copy(kernel).set_params(**dict(parts))


def _parenthesized(part: Any, precedence: int) -> str:
    """Return a part's repr, in parentheses if it binds less tightly than `precedence`."""
    return f"({part!r})" if getattr(part, "_precedence", _CALL) < precedence else repr(part)
