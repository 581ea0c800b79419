"""Kernel values that the user has computed."""

from __future__ import annotations

import numpy as np

from maxmargin._types import Data, Floats, Indices
from maxmargin.kernels.base import Kernel
from maxmargin.kernels.batch_tiles import BatchRows, check_symmetric
from maxmargin.kernels.expression import Expression, Term
from maxmargin.kernels.tiles import KernelRows


def _columns(values: Floats, training_rows: Indices) -> Floats:
    return values[:, training_rows]


class Precomputed(Kernel):
    """A new sample is its row of kernel values, and a support vector is its column's number."""

    is_valid = False

    def _lower(self) -> Expression:
        return Term(_columns)

    def _bind(self, X: Data, threads: int, *, exact: bool = True) -> KernelRows:
        if X.ndim == 1:
            return super()._bind(X, threads)
        check_symmetric(X)
        # Looked up by number, since taking whole rows first would copy the matrix.
        return BatchRows(lambda a, b: X[np.ix_(b, a)].T, np.arange(len(X)), cost=1000)
