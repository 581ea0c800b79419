"""What every kernel is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_array

from maxmargin._arrays import canonical_csr, check_structure
from maxmargin._types import Data, Floats
from maxmargin.kernels import evaluation
from maxmargin.kernels.expression import Expression
from maxmargin.kernels.tiles import KernelRows


class Kernel(BaseEstimator, ABC):
    """A similarity K(x, x′) between samples, as a value with parameters."""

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
        if X.shape[1:] != Y.shape[1:]:
            raise ValueError(
                f"X has {X.shape[1]} features and Y has {Y.shape[1]}. Give both the same columns."
            )
        return evaluation.matrix(self._lower(), X, Y)

    def _takes_objects(self, X: Any) -> bool:
        """Whether X is to be read as a sequence of strings or other objects, and not as numbers."""
        return False

    def _samples(self, X: Any) -> Data:
        if self._takes_objects(X):
            return np.fromiter(X, dtype=object)
        if hasattr(X, "nnz"):
            check_structure(X)
            X = canonical_csr(X)
        return check_array(X, accept_sparse="csr", dtype=float, order="C")

    def _bind(self, X: Data, threads: int, *, exact: bool = True) -> KernelRows:
        return evaluation.bind(self._lower(), X, threads, exact=exact)
