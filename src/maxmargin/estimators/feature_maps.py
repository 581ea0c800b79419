"""Explicit features z with ⟨z(x), z(x′)⟩ ≈ K(x, x′), for linear models on large data.

Fourier features are zⱼ(x) = a cos(⟨ωⱼ, x⟩ + φⱼ), with ωⱼ from the kernel's spectral measure: Rahimi
and Recht (2007), "Random Features for Large-Scale Kernel Machines".

Nyström features are z(x) = K(Z, Z)^(−1/2) K(Z, x), for a sample Z of the rows: Williams and Seeger
(2001), "Using the Nyström Method to Speed Up Kernel Machines".
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from numpy.random import RandomState
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from maxmargin import _blas
from maxmargin._idioms import public
from maxmargin._native import engine
from maxmargin._threads import thread_count
from maxmargin._types import Data, Floats
from maxmargin.estimators.base import all_or_nothing
from maxmargin.estimators.pickling import Picklable
from maxmargin.estimators.validation import check_samples
from maxmargin.formulations.parameters import NONE, RULES, Rule, check_parameters, integer
from maxmargin.kernels import RBF, Kernel
from maxmargin.kernels.base import lowered
from maxmargin.kernels.widths import WeightedRows, with_widths
from maxmargin.tiles import evaluation
from maxmargin.tiles.interface import overflow

#: The rule that checks the `kernel` parameter of a loaded transformer.
KERNEL_OR_NONE = {"kernel": RULES["kernel"] | NONE}
#: The rules that check parameters in `fit`.
_RULES = {
    "kernel": Rule(
        lambda value: value is None or isinstance(value, Kernel),
        "None or a kernel from maxmargin.kernels, such as RBF(gamma=1.0) or FromFunction(f)",
    ),
    "n_components": integer(lambda value: value > 0, "an integer above 0"),
}
#: The most kernel values that `transform` holds at once, which bounds its temporary memory.
_VALUES_PER_BATCH = 1 << 22
#: The Fourier features in a block, which stays in the cache between its product and its cosines.
_VALUES_PER_BLOCK = 1 << 17
#: A block of Fourier features has at least this many rows, to repay reading the frequencies.
_LEAST_BLOCK_ROWS = 128
#: Eigenvalues below this fraction of the largest are rounding, which their inverse would magnify.
_EIGENVALUE_CUTOFF = 1e-12


class _KernelApproximation(
    Picklable, ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator, ABC
):
    """Base of the transformers whose features approximate a kernel."""

    kernel: Kernel | None
    n_components: int
    random_state: Any

    @abstractmethod
    def _draw(self, X: Data, random: RandomState) -> None:
        """Draw the random feature map, and store it in the fitted attributes."""

    @abstractmethod
    def _features(self, X: Data) -> Floats: ...

    def fit(self, X: Any, y: Any = None) -> Self:
        """Draw the features.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features), or sequence of strings
        y : ignored

        Returns
        -------
        self
        """
        check_parameters(self, _RULES)
        with all_or_nothing(self):
            self.kernel_ = RBF() if self.kernel is None else clone(self.kernel)
            X = self._check_X(X, reset=True)
            self.kernel_ = with_widths(self.kernel_, WeightedRows.of(X))
            self._draw(X, check_random_state(self.random_state))
        return self

    def transform(self, X: Any) -> Floats:
        """Return features z with ⟨z(x), z(x′)⟩ ≈ K(x, x′).

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features), or sequence of strings

        Returns
        -------
        ndarray of shape (n_samples, n_components)
        """
        check_is_fitted(self)
        with np.errstate(over="ignore", invalid="ignore"):
            features = self._features(self._check_X(X, reset=False))
        if not np.isfinite(features).all():
            raise overflow()
        return features

    def _check_X(self, X: Any, *, reset: bool) -> Data:
        return check_samples(self, self.kernel_, X, reset=reset)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


@public
class RandomFourierFeatures(_KernelApproximation):
    """Cosine features with frequencies from a translation-invariant kernel's spectral measure.

    The error of each kernel value falls as 1 / √n_components, whatever the data.

    Parameters
    ----------
    kernel : Kernel, default=None
        A valid kernel of x − x′, which may be a composite. None means ``RBF()``.
    n_components : int, default=100
    random_state : int, RandomState or None, default=None

    Attributes
    ----------
    kernel_ : Kernel
    frequencies_ : ndarray of shape (n_components, n_features)
    phases_ : ndarray of shape (n_components,)
    amplitude_ : float
        Feature j is ``amplitude_ * cos(frequencies_[j] @ x + phases_[j])``.
    """

    def __init__(
        self, kernel: Kernel | None = None, *, n_components: int = 100, random_state: Any = None
    ) -> None:
        self.kernel = kernel
        self.n_components = n_components
        self.random_state = random_state

    def _draw(self, X: Data, random: RandomState) -> None:
        # Each frequency gives two features π/2 apart, whose random phase cancels in a dot product.
        size = self.n_components
        pairs = (size + 1) // 2
        frequencies = self.kernel_.sample_frequencies(pairs, X.shape[-1], random_state=random)
        phases = random.uniform(0, 2 * math.pi, (pairs, 1)) + np.array([0, math.pi / 2])
        self.frequencies_ = np.repeat(frequencies, 2, axis=0)[:size]
        self.phases_ = phases.ravel()[:size]
        self.amplitude_ = math.sqrt(2 * self.kernel_(X[:1]).item() / size)

    @property
    def _n_features_out(self) -> int:
        return len(self.phases_)

    def _features(self, X: Data) -> Floats:
        features, frequencies = np.empty((X.shape[0], len(self.phases_))), self.frequencies_.T
        step = max(_VALUES_PER_BLOCK // len(self.phases_), _LEAST_BLOCK_ROWS)
        if sp.issparse(X):  # whose product would copy all the frequencies, for each block
            used, columns = np.unique(X.indices, return_inverse=True)
            X = sp.csr_array((X.data, columns, X.indptr), (X.shape[0], len(used)))
            frequencies = np.ascontiguousarray(frequencies[used])

        @np.errstate(over="ignore", invalid="ignore")
        def fill(top: int) -> None:
            rows, block = X[top : top + step], features[top : top + step]
            if sp.issparse(rows):
                block[:] = rows @ frequencies
            else:
                np.matmul(rows, frequencies, out=block)
            engine.cosines(block, self.phases_, self.amplitude_)

        with _blas.one_thread(max(features.size, frequencies.size, X.size)):
            list(_blas.in_order(fill, range(0, X.shape[0], step), thread_count(None)))
        return features


@public
class Nystroem(_KernelApproximation):
    """The projection, in a kernel's feature space, onto the span of some training samples.

    Works for any valid kernel, those on strings too, and is exact on the samples chosen.

    Parameters
    ----------
    kernel : Kernel, default=None
        None means ``RBF()``.
    n_components : int, default=100
        How many samples to choose at random. If there are fewer, all are taken.
    random_state : int, RandomState or None, default=None
    n_jobs : int, default=None
        Threads for the kernel's values, as for `SVC`.

    Attributes
    ----------
    kernel_ : Kernel
    components_ : ndarray or sparse matrix of shape (n_components, n_features), or of strings
    component_indices_ : ndarray of shape (n_components,)
    normalization_ : ndarray of shape (n_components, n_components)
        The inverse square root of the components' Gram matrix.
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        n_components: int = 100,
        random_state: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.kernel = kernel
        self.n_components = n_components
        self.random_state = random_state
        self.n_jobs = n_jobs

    def _draw(self, X: Data, random: RandomState) -> None:
        self.component_indices_ = random.permutation(X.shape[0])[: self.n_components]
        self.components_ = X[self.component_indices_]
        gram = self._against_components(self.components_)
        with _blas.one_thread(gram.size):
            values, vectors = np.linalg.eigh(gram)
        if values[0] < -1e-6 * values[-1]:
            raise ValueError(
                f"The Gram matrix of {self.kernel_!r} has the eigenvalue {values[0]:.3g} on this "
                "data, so no features have it as their dot product. Use a valid kernel."
            )
        kept = values > _EIGENVALUE_CUTOFF * values[-1]
        scaled = vectors[:, kept] / np.sqrt(values[kept])
        self.normalization_ = _blas.product(scaled, vectors[:, kept].T, thread_count(self.n_jobs))

    @property
    def _n_features_out(self) -> int:
        return len(self.component_indices_)

    def _features(self, X: Data) -> Floats:
        features = np.empty((X.shape[0], self._n_features_out))
        step = max(_VALUES_PER_BATCH // self._n_features_out, 1)
        for start in range(0, X.shape[0], step):
            part = slice(start, start + step)
            values = self._against_components(X[part])
            features[part] = _blas.product(values, self.normalization_, thread_count(self.n_jobs))
        return features

    def _against_components(self, X: Data) -> Floats:
        """Return K(X, components_), of shape (n_samples, n_components)."""
        threads = thread_count(self.n_jobs)
        return evaluation.matrix(lowered(self.kernel_), self.components_, X, threads).T
