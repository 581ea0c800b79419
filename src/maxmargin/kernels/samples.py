"""The forms in which kernels take samples: a table of numbers, objects, or just as given."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set, Sized
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, cast

import numpy as np
import scipy.sparse as sp
from sklearn.utils import _safe_indexing, check_array

from maxmargin._arrays import canonical_csr, check_structure
from maxmargin._types import Data


class Intake(Flag):
    """What a kernel asks of its samples. A composite has the flags of all its parts."""

    #: Finite numbers, or strings.
    STRICT = auto()
    #: Anything, since a user's function reads them. A table of numbers becomes float64.
    LENIENT = auto()
    #: Anything, and unconverted.
    RAW = auto()


@dataclass(eq=False)
class Given:
    """A caller's data frame, list or other container, which takes `[rows]` as an array does."""

    value: Any
    ndim = 1

    @property
    def size(self) -> int:
        return len(self.value)

    @property
    def shape(self) -> tuple[int]:
        return (self.size,)

    def __getitem__(self, rows: Any) -> Given:
        if isinstance(rows, slice):  # not every container takes one
            rows = np.arange(*rows.indices(self.size))
        return Given(_safe_indexing(self.value, rows))

    @property
    def given_shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.value, "shape", self.shape))

    def columns(self, positions: list[int]) -> Given:
        return Given(_safe_indexing(self.value, positions, axis=1))

    def copy(self) -> Given:
        return self[:]


def as_given(X: Any) -> Data:
    """X with its types and names, in a form from which rows can be taken."""
    if isinstance(X, Given):
        return X
    if sp.issparse(X):
        check_structure(X)
        return X if X.format in ("csr", "csc") else X.tocsr()
    _check_sequence(X)
    return X if isinstance(X, np.ndarray) else Given(X)


def unwrapped(X: Data) -> Any:
    """Samples in the caller's own container."""
    return X.value if isinstance(X, Given) else X


def as_table(X: Any, *, finite: bool = True) -> Data:
    """A float64 C array or canonical CSR array."""
    if sp.issparse(X):
        check_structure(X)
        X = canonical_csr(X)
    return check_array(X, accept_sparse="csr", dtype=float, order="C", ensure_all_finite=finite)


def as_objects(X: Any) -> Data:
    """A sequence of samples of any type as a one-dimensional array."""
    if len(shape := getattr(X, "shape", (0,))) > 1:
        raise ValueError(
            f"Expected a sequence of samples, and got a table of shape {shape}. "
            "Pass the one column that holds them."
        )
    _check_sequence(X)
    return np.fromiter(cast(Iterable[Any], X), dtype=object)


def _check_sequence(X: Any) -> None:
    # An iterator would be used up by a first look, and a set has no order to match the labels.
    is_one = isinstance(X, str | bytes | Set | Mapping) or getattr(X, "shape", None) == ()
    if is_one or not isinstance(X, Sized):
        raise TypeError(
            f"Expected a sequence of samples, and got one {type(X).__name__}. "
            "Pass a list, even for a single sample."
        )
    if not len(X):
        raise ValueError("Found 0 samples. At least one is required.")


def is_numeric_table(X: Any) -> bool:
    """Also true of what holds no samples, whose fault `as_table` explains best."""
    shape = getattr(X, "shape", ())
    if sp.issparse(X) or len(shape) not in (0, 2):
        return sp.issparse(X)
    try:
        cells = np.asarray(X)
        if shape and cells.dtype.kind not in "biuf":
            cells = as_table(X, finite=False)
    except (TypeError, ValueError):  # ragged, or not numbers
        return False
    return cells.ndim == 0 or cells.size == 0 or (cells.ndim == 2 and cells.dtype.kind in "biuf")


def is_padded(X: Any) -> bool:
    """Whether a table holds NaN. Its width may then be only that of its longest sample."""
    return isinstance(X, np.ndarray) and X.dtype.kind == "f" and bool(np.isnan(X).any())


def holds_text(X: Any) -> bool:
    """Strings of digits count too: NumPy would read them as numbers without a word."""
    if sp.issparse(X):
        return False
    cells = np.asarray(X)
    if cells.dtype == object:
        return any(isinstance(cell, str | bytes) for cell in cells.flat)
    return cells.dtype.kind in "SUT"
