"""Kernels made of other kernels. Each is valid if its parts are."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass, replace
from functools import reduce
from inspect import signature
from numbers import Integral
from operator import or_
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._public import public
from maxmargin._types import Data, Floats
from maxmargin.kernels import measures
from maxmargin.kernels.base import Kernel
from maxmargin.kernels.measures import Measure
from maxmargin.kernels.parameters import checked, non_negative, whole
from maxmargin.kernels.samples import Given, Intake, as_given
from maxmargin.tiles import evaluation
from maxmargin.tiles.expression import Expression, Step, Term, add, affine, after_map, multiply
from maxmargin.tiles.interface import overflow

_SUM, _PRODUCT, _POWER, _CALL = range(4)


class _Composite(Kernel):
    #: The parameters that are kernels.
    _part_names: tuple[str, ...] = ("kernel",)
    #: How tightly its printed form binds.
    _precedence = _CALL

    def _parts(self) -> list[Kernel]:
        wanted = "a kernel from maxmargin.kernels (wrap a function in FromFunction)"
        return [
            checked(self, name, lambda part: isinstance(part, Kernel), wanted)
            for name in self._part_names
        ]

    def _operands(self) -> list[Expression]:
        raw = Intake.RAW in self._intake()
        return [(_on_raw(part) if raw else part)._lower() for part in self._parts()]

    def _intake(self) -> Intake:
        return reduce(or_, (part._intake() for part in self._parts()))

    @property
    def is_valid(self) -> bool:
        self._lower()  # a negative factor, say, is an error and not a kernel
        return all(part.is_valid for part in self._parts())

    def _takes_objects(self, X: Any) -> bool:
        return any(part._takes_objects(X) for part in self._parts())

    def _samples(self, X: Any) -> Data:
        if Intake.RAW in self._intake():
            return as_given(X)
        for part in self._parts():
            X = part._samples(X)
        return X

    def __repr__(self) -> str:
        arguments = (repr(getattr(self, name)) for name in signature(type(self)).parameters)
        return f"{type(self).__name__}({', '.join(arguments)})"


class _Pair(_Composite):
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
        return f"{_shown(self.k1, _SUM)} + {_shown(self.k2, _PRODUCT)}"


@public
class Product(_Pair):
    """``k1 * k2``."""

    _precedence = _PRODUCT

    def _lower(self) -> Expression:
        return multiply(*self._operands())

    def _measure(self, n_features: int) -> Measure:
        return measures.convolution(self.k1._measure(n_features), self.k2._measure(n_features))

    def __repr__(self) -> str:
        return f"{_shown(self.k1, _PRODUCT)} * {_shown(self.k2, _POWER)}"


@public
class Scaled(_Composite):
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
        return f"{self.factor} * {_shown(self.kernel, _POWER)}"


@public
class Shifted(_Composite):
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
        return f"{_shown(self.kernel, _SUM)} + {self.constant}"


@public
class Power(_Composite):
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
        return f"{_shown(self.kernel, _CALL)} ** {self.exponent}"


@public
class Exp(_Composite):
    """exp(K(x, x′)), the limit of the sums Σ Kⁿ / n!.

    Parameters
    ----------
    kernel : Kernel
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def _lower(self) -> Expression:
        return Step("exp", tuple(self._operands()))

    def _measure(self, n_features: int) -> Measure:
        return measures.exponential(self.kernel._measure(n_features), n_features)


@public
class Normalized(_Composite):
    """K(x, x′) / √(K(x, x) K(x′, x′)), the cosine of the angle in feature space.

    A sample with K(x, x) = 0 has the value 0 with every sample, itself included.

    Parameters
    ----------
    kernel : Kernel
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def _lower(self) -> Expression:
        (inner,) = self._operands()
        if isinstance(inner, Term) and inner.primitive == "dot":
            # One term in place of two, with a far sharper bound on its rounding.
            return Term("dot", (*inner.maps, _unit_rows))
        return multiply(inner, Term("dot", (_InverseNorm(inner),)))

    def _measure(self, n_features: int) -> Measure:
        measure = self.kernel._measure(n_features)
        return replace(measure, mass=float(measure.mass > 0))


@public
class OnColumns(_Composite):
    """A kernel that sees only some columns of the data.

    Parameters
    ----------
    kernel : Kernel
    columns : sequence of int
        Positions, counted from 0, or from the end if negative.
    """

    def __init__(self, kernel: Kernel, columns: Any) -> None:
        self.kernel = kernel
        self.columns = columns

    def _selection(self) -> _Selection:
        wanted = "a list of column positions, such as [0, df.columns.get_loc(name)]"
        return _Selection(tuple(map(int, checked(self, "columns", _are_positions, wanted))))

    def _lower(self) -> Expression:
        return after_map(self._operands()[0], self._selection())

    def _measure(self, n_features: int) -> Measure:
        columns = self._selection().within(n_features)
        return measures.embedded(self.kernel._measure(len(columns)), columns, n_features)

    def _intake(self) -> Intake:
        return super()._intake() | Intake.STRICT

    def _takes_objects(self, X: Any) -> bool:
        if Intake.RAW in self._intake():
            return True
        if super()._takes_objects(np.zeros((1, 1))):
            raise TypeError("OnColumns takes kernels on numbers. Pass the column of strings alone.")
        return False

    def _samples(self, X: Any) -> Data:
        return as_given(X) if Intake.RAW in self._intake() else Kernel._samples(self, X)


class _Converting(_Composite):
    """A kernel beside a raw function, which converts each batch for itself."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def _intake(self) -> Intake:
        return Intake.RAW

    def _lower(self) -> Expression:
        return after_map(self.kernel._lower(), self.kernel._samples)


def _on_raw(kernel: Kernel) -> Kernel:
    """The same kernel, for samples as they were given. It converts no column that it leaves out."""
    if Intake.RAW in kernel._intake():
        return kernel
    if not isinstance(kernel, _Composite):
        return _Converting(kernel)
    parts = zip(kernel._part_names, map(_on_raw, kernel._parts()), strict=True)
    return copy(kernel).set_params(**dict(parts))


def _shown(part: Any, precedence: int) -> str:
    return f"({part!r})" if getattr(part, "_precedence", _CALL) < precedence else repr(part)


def _are_positions(columns: Any) -> bool:
    if np.asarray(columns, dtype=object).ndim != 1 or len(columns) == 0:
        return False
    return all(isinstance(at, Integral) and not isinstance(at, bool) for at in columns)


@dataclass(frozen=True)
class _Selection:
    columns: tuple[int, ...]

    def within(self, width: int) -> list[int]:
        for column in self.columns:
            if not -width <= column < width:
                raise ValueError(
                    f"OnColumns asks for column {column} of data with {width} columns. "
                    f"Use positions from 0 to {width - 1}."
                )
        return [column % width for column in self.columns]

    def __call__(self, X: Data) -> Data:
        if len(shape := X.given_shape if isinstance(X, Given) else X.shape) < 2:
            raise TypeError("OnColumns needs samples with columns. Pass an array or a data frame.")
        if isinstance(X, Given):
            return X.columns(self.within(shape[1]))
        chosen = X[:, self.within(X.shape[1])]
        return chosen.sorted_indices() if sp.issparse(chosen) else np.ascontiguousarray(chosen)


@dataclass(frozen=True)
class _InverseNorm:
    """The one feature 1 / √K(x, x)."""

    expression: Expression

    def __call__(self, X: Data) -> Floats:
        return _inverse_root(evaluation.diagonal(self.expression, X))[:, None]


def _unit_rows(X: Data) -> Data:
    factor = _InverseNorm(Term("dot"))(X)
    if not sp.issparse(X):
        return X * factor
    values = X.data * np.repeat(factor, np.diff(X.indptr))
    return sp.csr_array((values, X.indices, X.indptr), shape=X.shape)


def _inverse_root(squares: Floats) -> Floats:
    if not np.isfinite(squares).all():
        raise overflow()
    if squares.min(initial=0.0) < 0:
        raise ValueError(
            f"K(x, x) is {squares.min():g} for a sample, so the kernel is not valid and cannot be "
            "normalised. Use a valid kernel."
        )
    return 1 / np.sqrt(np.where(squares > 0, squares, np.inf))
