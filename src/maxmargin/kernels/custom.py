"""Kernels that users define: by a feature map, a function of x − x′, or a function of batches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import (
    canonical_csr,
    check_structure,
    dense,
    stored_values,
)
from maxmargin._idioms import public
from maxmargin._types import Data, Floats
from maxmargin.kernels import measures
from maxmargin.kernels.base import Composite, Kernel, with_parts
from maxmargin.kernels.measures import Measure
from maxmargin.kernels.parameters import checked
from maxmargin.kernels.samples import (
    SampleForm,
    as_given,
    as_objects,
    as_table,
    holds_text,
    is_numeric_table,
    unwrapped,
)
from maxmargin.tiles.expression import BatchFunction, Expression, FeatureMap, Term
from maxmargin.tiles.interface import KernelRows
from maxmargin.tiles.python_kernel import CallableRows, Probe

#: The most numbers passed to a `FromDifference` function in one call, which bounds its memory.
_DIFFERENCES_PER_CALL = 1 << 18


class _OnAnySamples(Kernel):
    """Base of kernels that accept any samples, since only a user's function reads them."""

    def _sample_form(self) -> SampleForm:
        return SampleForm.LENIENT

    def _takes_objects(self, X: Any) -> bool:
        return not is_numeric_table(X)

    def _samples(self, X: Any) -> Data:
        if not (self._takes_objects(X) or holds_text(X)):
            return as_table(X, finite=False)
        is_array = isinstance(X, np.ndarray) or len(getattr(unwrapped(X), "shape", ())) > 1
        return as_given(X) if is_array else as_objects(X)


@public
class FromFeatures(_OnAnySamples):
    """⟨φ(x), φ(x′)⟩ for your feature map φ. Always valid, and run in the native tiles.

    Parameters
    ----------
    function : callable
        ``function(X)`` returns a dense or sparse matrix with a row for each sample. A row must
        depend on its own sample alone. The samples may be rows of numbers, or any objects.
    """

    is_valid = True

    def __init__(self, function: FeatureMap) -> None:
        self.function = function

    def _lower(self) -> Expression:
        return Term("dot", (_CheckedMap(_function_of(self)),))


class _UserFunction(Kernel):
    """Base of kernels that wrap a user's function, and are valid only if the user says so."""

    def __init__(self, function: Callable[..., Any], *, valid: bool = False) -> None:
        self.function = function
        self.valid = valid

    @property
    def is_valid(self) -> bool:
        return bool(
            checked(self, "valid", lambda x: isinstance(x, bool | np.bool_), "True or False")
        )


@public
class FromDifference(_UserFunction):
    """h(x − x′) for your even function h.

    Parameters
    ----------
    function : callable
        ``function(D)`` takes differences of shape (n, n_features), and returns shape (n,). A
        function of one variable may instead return the shape of D, and is then multiplied over
        the features. ``check_kernel(kernel)`` tests such a function without any data.
    valid : bool, default=False
        Your word that the kernel is positive semidefinite, which lets a fit be "optimal".
    """

    def _lower(self) -> Expression:
        return Term(_OfDifferences(_function_of(self)))

    def _measure(self, n_features: int) -> Measure:
        if n_features > 1 and np.ndim(self.function(np.zeros((2, n_features)))) != 2:
            raise ValueError(
                "Only a function of one variable has its Fourier transform taken. Write h "
                "elementwise, or use Nystroem, which approximates any valid kernel."
            )
        return measures.tabulated(difference_function_of(self), n_features)


@public
class FromFunction(_UserFunction):
    """A kernel given by a function of two batches of samples.

    Parameters
    ----------
    function : callable
        ``function(A, B)`` returns the matrix of shape (len(A), len(B)). It may be called on parts
        of the data. A and B are rows of the input as it was given, such as a data frame with its
        column names and types, an array of integers, or a list.
    valid : bool, default=False
        Your word that the kernel is positive semidefinite, which lets a fit be "optimal".
    """

    function: BatchFunction

    def _sample_form(self) -> SampleForm:
        return SampleForm.RAW

    def _takes_objects(self, X: Any) -> bool:
        return True

    def _samples(self, X: Any) -> Data:
        return as_given(X)

    def _lower(self) -> Expression:
        return Term(self._checked_function())

    def _bind(self, X: Data, threads: int, *, exact: bool = True) -> KernelRows:
        return CallableRows(self._checked_function(), X)

    def _checked_function(self) -> BatchFunction:
        """Return the function, which must first pass any probe that a fit has left."""
        function = _OnUnwrapped(_function_of(self))
        if (probe := self._probe) is not None:
            Probe(as_given(probe[0]), *probe[1:]).check(function)
            vars(self).pop("_probe", None)
        return function

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "raw": self._sample_form() is SampleForm.RAW}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle.

        One of release 0.1.0 converts its samples, unless it has ``raw=True``.
        """
        vars(self).update(state)
        if not vars(self).pop("raw", False) and type(self) is FromFunction:
            self.__class__ = FromNumericFunction


class FromNumericFunction(_OnAnySamples, FromFunction):
    """A `FromFunction` that gets a table of numbers in float64, as `FromFeatures` does.

    It is the kernel of a model that was fitted on a cluster, or by release 0.1.0.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the public `FromFunction`. The state's ``raw`` tells the two classes apart."""
        return FromFunction, (self.function,), self.__getstate__()


def with_probe(kernel: Kernel, probe: Probe | None) -> Kernel:
    """Return the kernel for a fitted model, which checks its function when it is first used.

    On a cluster the check is made at once, since the model's kernel is not the worker's.
    """
    if probe is None or not isinstance(kernel, FromFunction):
        return kernel
    probed = type(kernel)(kernel.function, valid=kernel.valid)
    probed._probe = unwrapped(probe.samples), probe.values, probe.largest
    if isinstance(probed, FromNumericFunction):
        probed._checked_function()
    return probed


def with_numeric_functions(kernel: Kernel) -> Kernel:
    """Return the kernel with each `FromFunction` in it replaced by a `FromNumericFunction`."""
    if isinstance(kernel, FromFunction):
        return FromNumericFunction(kernel.function, valid=kernel.valid)
    return with_parts(kernel, with_numeric_functions) if isinstance(kernel, Composite) else kernel


def difference_function_of(kernel: FromDifference) -> measures.DifferenceFunction:
    """Return the kernel's h as a function of a vector of differences in one feature."""
    return lambda t: kernel(t[:, None], np.zeros((1, 1)))[:, 0]


@dataclass(frozen=True)
class _OnUnwrapped:
    """A wrapper that passes two batches to a user's function in the user's own containers."""

    function: BatchFunction

    def __call__(self, A: Data, B: Data) -> Floats:
        return self.function(unwrapped(A), unwrapped(B))


@dataclass(frozen=True)
class _CheckedMap:
    """A wrapper that checks what a user's feature map returns."""

    function: FeatureMap

    def __call__(self, X: Data) -> Data:
        features = self._features(X)
        # A map that fits itself to each batch would silently give a model that predicts nonsense.
        if X.shape[0] > 1 and not _roughly_equal(self._features(X[-1:]), features[-1:]):
            raise ValueError(
                "The feature map gives a sample other features alone than in a batch. Fit any "
                "scaler or vocabulary beforehand, and let the map only transform."
            )
        return features

    def _features(self, X: Data) -> Data:
        """Call the map, and return its result as a finite float64 matrix with a row per sample."""
        features = self.function(unwrapped(X))
        if sp.issparse(features):
            check_structure(features)
        else:
            features = np.asarray(features)
        if features.ndim != 2 or features.shape[0] != X.shape[0] or not _is_real(features):
            raise ValueError(
                f"The feature map returned {features.dtype} values of shape {features.shape} for "
                f"{X.shape[0]} samples. It must return a real matrix with a row for each sample."
            )
        features = canonical_csr(features) if sp.issparse(features) else features.astype(float)
        if not np.isfinite(stored_values(features)).all():
            raise ValueError("The feature map returned NaN or infinity. Keep its values finite.")
        return features


@dataclass(frozen=True)
class _OfDifferences:
    """The matrix h(aᵢ − bⱼ) between two batches, computed in tiles of bounded size."""

    function: Callable[[Floats], Any]

    def __call__(self, A: Data, B: Data) -> Floats:
        values = np.empty((A.shape[0], B.shape[0]))
        pairs = max(_DIFFERENCES_PER_CALL // A.shape[1], 1)
        for left in range(0, B.shape[0], pairs):
            across = dense(B[left : left + pairs])
            height = pairs // len(across)
            for top in range(0, A.shape[0], height):
                differences = dense(A[top : top + height])[:, None] - across
                tile = self._values(differences.reshape(-1, A.shape[1]))
                values[top : top + height, left : left + pairs] = tile.reshape(-1, len(across))
        return values

    def _values(self, differences: Floats) -> Floats:
        """Return h of each row of differences. An elementwise h is multiplied over the features."""
        values = np.asarray(self.function(differences))
        if values.shape not in (differences.shape, differences.shape[:1]) or not _is_real(values):
            raise ValueError(
                f"h returned {values.dtype} values of shape {values.shape} for differences of "
                f"shape {differences.shape}. It must return a real number for each row, or for "
                "each entry."
            )
        return values.reshape(len(differences), -1).prod(axis=1, dtype=float)


def _function_of(kernel: Kernel) -> Any:
    return checked(kernel, "function", callable, "callable")


def _is_real(values: Data) -> bool:
    return values.dtype.kind in "biuf"


def _roughly_equal(a: Data, b: Data) -> bool:
    """Return whether a and b agree to 1% of b's largest entry, which allows for low precision."""
    if a.shape != b.shape:
        return False
    gap, size = (np.abs(stored_values(each)).max(initial=0.0) for each in (a - b, b))
    return bool(gap <= 1e-2 * size + 1e-12)
