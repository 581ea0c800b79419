"""Combinations of kernels that have no Python operator. Each is valid if its parts are."""

from __future__ import annotations

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._idioms import lazy, public
from maxmargin._types import Data, Floats
from maxmargin.kernels import measures
from maxmargin.kernels.base import Composite, Kernel, measure_of
from maxmargin.kernels.measures import Measure
from maxmargin.kernels.parameters import checked
from maxmargin.kernels.samples import Given, SampleForm, as_given, table_for
from maxmargin.tiles import evaluation
from maxmargin.tiles.expression import Expression, Program, Step, Term, after_map, multiply
from maxmargin.tiles.interface import require_finite

#: The smallest normal float64. A K(x, x) below it has lost digits to underflow.
_LEAST_SQUARE = np.finfo(np.float64).tiny


@public
class Exp(Composite):
    """exp(K(x, x′)), the limit of the sums Σ Kⁿ / n!.

    Parameters
    ----------
    kernel : Kernel
    """

    def _lower(self) -> Expression:
        return Step("exp", tuple(self._operands()))

    def _measure(self, n_features: int) -> Measure:
        return measures.exponential(measure_of(self.kernel, n_features), n_features)


@public
class Normalized(Composite):
    """K(x, x′) / √(K(x, x) K(x′, x′)), the cosine of the angle in feature space.

    A sample with K(x, x) = 0 has the value 0 with every sample, itself included.

    Parameters
    ----------
    kernel : Kernel
    """

    def _lower(self) -> Expression:
        (inner,) = self._operands()
        if isinstance(inner, Term) and inner.primitive == "dot":
            # One term in place of two, with a far sharper bound on its rounding.
            return Term("dot", (*inner.maps, unit_rows))
        return multiply(inner, Term("dot", (InverseNorm(inner),)))

    def _measure(self, n_features: int) -> Measure:
        measure = measure_of(self.kernel, n_features)
        return replace(measure, mass=float(measure.mass > 0))


@public
class OnColumns(Composite):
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

    def _selection(self) -> Selection:
        wanted = "a list of column positions, such as [0, df.columns.get_loc(name)]"
        return Selection(tuple(map(int, checked(self, "columns", _are_positions, wanted))))

    def _lower(self) -> Expression:
        return after_map(self._operands()[0], self._selection())

    def _measure(self, n_features: int) -> Measure:
        columns = self._selection().within(n_features)
        return measures.embedded(measure_of(self.kernel, len(columns)), columns, n_features)

    def _sample_form(self) -> SampleForm:
        return super()._sample_form() | SampleForm.STRICT

    def _takes_objects(self, X: Any) -> bool:
        if SampleForm.RAW in self._sample_form():
            return True
        if super()._takes_objects(np.zeros((1, 1))):
            raise TypeError("OnColumns takes kernels on numbers. Pass the column of strings alone.")
        return False

    def _samples(self, X: Any) -> Data:
        if SampleForm.RAW in self._sample_form():
            return as_given(X)
        self._takes_objects(X)  # refuses a kernel on strings
        return table_for(self, X)


def selection_of(kernel: OnColumns) -> Selection:
    """Return the map from samples to the columns that the inner kernel sees."""
    return kernel._selection()


def _are_positions(columns: Any) -> bool:
    if np.asarray(columns, dtype=object).ndim != 1 or len(columns) == 0:
        return False
    return all(isinstance(at, Integral) and not isinstance(at, bool) for at in columns)


@dataclass(frozen=True)
class Selection:
    """A feature map that keeps the listed columns. Negative positions count from the end."""

    columns: tuple[int, ...]

    @lazy
    def _positions(self) -> np.ndarray:
        return np.array(self.columns)

    @lazy
    def _least_width(self) -> int:
        return max(max(self.columns) + 1, -min(self.columns))

    def within(self, width: int) -> list[int]:
        """Return the positions counted from 0, in a table of `width` columns. Check their range."""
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
        if isinstance(X, np.ndarray) and X.flags.c_contiguous and shape[1] >= self._least_width:
            return X.take(self._positions, axis=1)
        chosen = X[:, self.within(X.shape[1])]
        return chosen.sorted_indices() if sp.issparse(chosen) else np.ascontiguousarray(chosen)


@dataclass(frozen=True)
class InverseNorm:
    """A feature map to the single feature 1 / √K(x, x), which is 0 where K(x, x) is."""

    expression: Expression

    def __call__(self, X: Data) -> Floats:
        squares = evaluation.diagonal(self.expression, X)
        if len(tiny := np.flatnonzero(np.abs(squares) < _LEAST_SQUARE)):
            _refuse_underflow(self.expression, X[tiny])
        return _inverse_root(squares)[:, None]


def _refuse_underflow(expression: Expression, X: Data) -> None:
    """Raise ValueError if a product or power in K(x, x) underflows though no factor is zero.

    Such a sample would otherwise be taken for the zero vector of the feature space.
    """
    for step in Program(expression).steps:
        if step.operation in ("power", "multiply"):
            own, *factors = (evaluation.diagonal(each, X) for each in (step, *step.operands))
            if ((np.abs(own) < _LEAST_SQUARE) & np.all(factors, axis=0)).any():
                raise ValueError(
                    "K(x, x) underflows float64 for a sample, so it cannot be normalized. "
                    "Scale the features, raise gamma, or lower the degree."
                )


def unit_rows(X: Data) -> Data:
    """Scale each row to unit Euclidean length. A row of zeros stays zero."""
    factor = InverseNorm(Term("dot"))(X)
    if not sp.issparse(X):
        return X * factor
    values = X.data * np.repeat(factor, np.diff(X.indptr))
    return sp.csr_array((values, X.indices, X.indptr), shape=X.shape)


def _inverse_root(squares: Floats) -> Floats:
    """Return 1 / √squares, with 0 for a zero. Refuse negative and non-finite values."""
    if require_finite(squares).min(initial=0.0) < 0:
        raise ValueError(
            f"K(x, x) is {squares.min():g} for a sample, so the kernel is not valid and cannot be "
            "normalized. Use a valid kernel."
        )
    return 1 / np.sqrt(np.where(squares > 0, squares, np.inf))
