"""The kernel behind ``kernel="precomputed"``, which looks its values up in the user's matrix."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from maxmargin._types import Data, Floats, Indices
from maxmargin.kernels.base import Kernel
from maxmargin.tiles.expression import Expression, Term
from maxmargin.tiles.interface import KernelRows
from maxmargin.tiles.python_kernel import BatchRows
from maxmargin.tiles.rounding import summation_rounding
from maxmargin.tiles.stored import StoredRows, readable, weighted_sums


def _columns(values: Floats, training_rows: Indices) -> Floats:
    return values[:, training_rows]


class Precomputed(Kernel):
    """A kernel whose values the user has computed.

    A new sample is its row of values against the training samples, and a support vector is the
    index of its column.
    """

    is_valid = False

    def _lower(self) -> Expression:
        return Term(_columns)

    def _bind(self, X: Data, threads: int, *, exact: bool = True) -> KernelRows:
        if X.ndim == 1:
            return _TrainingColumns(_columns, X)
        return StoredRows(X, summation_rounding(len(X)), threads, lambda: _not_finite(X))


class _TrainingColumns(BatchRows):
    """Support vectors as the indices of their columns, which scoring reads in place."""

    def scorer(self, coefficients: Any) -> Callable[[Data, int], Floats]:
        sums = weighted_sums(self.X, coefficients)
        return lambda values, threads: sums(readable(values), threads)


def _not_finite(gram: Floats) -> ValueError:
    found = "NaN" if np.isnan(gram.max()) else "infinity"
    return ValueError(f"Input X contains {found}. A precomputed kernel's values must be finite.")
