"""Kernels that users define."""

from __future__ import annotations

from typing import Any

import numpy as np

from maxmargin.kernels.base import Kernel
from maxmargin.kernels.expression import BatchFunction, Expression, Term


class FromFunction(Kernel):
    """A kernel given by a function of two batches of samples.

    Parameters
    ----------
    function : callable
        ``function(A, B)`` returns the matrix of shape (len(A), len(B)). It is called on tiles,
        never on all the data at once.
    valid : bool, default=False
        Your word that the kernel is positive semidefinite, which lets a fit be "optimal".
    """

    def __init__(self, function: BatchFunction, valid: bool = False) -> None:
        self.function = function
        self.valid = valid

    @property
    def is_valid(self) -> bool:
        return bool(self.valid)

    def _takes_objects(self, X: Any) -> bool:
        return not _is_numeric_table(X)

    def _lower(self) -> Expression:
        return Term(self.function)


def _is_numeric_table(X: Any) -> bool:
    if len(getattr(X, "shape", ())) == 2:
        return True
    try:
        array = np.asarray(X)
    except ValueError:  # ragged
        return False
    return array.ndim == 0 or array.size == 0 or (array.ndim == 2 and array.dtype.kind in "biuf")
