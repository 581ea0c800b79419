"""The interface through which backends and models evaluate a kernel, without holding its matrix.

A tile is a block K(sources, targets) of the matrix. The targets are many rows, packed once, and the
sources are few and change. `KernelRows` binds a kernel to data, its `Tiles` fix the precision, and
their `PackedTargets` compute values and products.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from maxmargin._native import engine
from maxmargin._types import Data, Floats, Indices
from maxmargin.tiles.rounding import Rounding

#: One coefficient for each source, or a CSC matrix with a column for each output. Native tiles
#: also take an array with a row for each output.
Coefficients = Any

#: Multiply-adds in one native call: few enough that Ctrl-C and `max_time` are seen promptly.
WORK_PER_CALL = 6e9
#: The native loops need each row of kernel values padded to a multiple of this.
_ROW_PADDING = engine.float64.padded_rows(0, 1).shape[1]


class KernelRows(ABC):
    """A kernel bound to samples, which are then named by their row numbers."""

    size: int
    #: About how many multiply-adds one kernel value takes.
    cost: float
    #: Whether products go through the weight vector w, and so cost less than the kernel values
    #: would.
    keeps_w = False
    #: The samples' features if the kernel is their plain dot product, and otherwise None.
    explicit: Data | None = None
    #: Whether the native tiles compute its values.
    is_native = False
    #: Whether Python computes its values, which may be slow and not thread-safe.
    calls_python = False
    #: The whole kernel matrix as an `engine.StoredMatrix` if it is in memory, and otherwise None.
    stored: Any = None
    #: How far a value as given, which predictions use, may be from the symmetric one of a fit.
    asymmetry = 0.0
    #: A `Probe` if a function gave all the values in one call, and is yet to be checked.
    probe: Any = None

    @abstractmethod
    def diagonal(self) -> Floats:
        """Return K(x, x) for every row."""

    @abstractmethod
    def float64(self) -> Tiles:
        """Return the tiles in float64."""

    def float32(self) -> Tiles | None:
        """Return the tiles in float32, or None unless their error is bounded and small."""
        return None

    def native_tiles(self) -> Any:
        """Return the `NativeTiles` that compute each kernel value in float64, or None."""
        return None

    def is_narrow(self) -> bool:
        """Return whether most kernel values are negligible, and tiles of them can be skipped."""
        return False

    def locality(self) -> Indices | None:
        """Return each row's rank in an order that lets many tiles be skipped, or None."""
        return None


class Tiles(ABC):
    """A kernel on its rows in one precision, with a bound on its rounding."""

    dtype: type[np.floating[Any]]
    rounding: Rounding

    @abstractmethod
    def targets(self, rows: Indices, threads: int, *, skip: bool = False) -> PackedTargets:
        """Pack these rows as targets. With `skip`, negligible kernel values may be left out."""

    @abstractmethod
    def sources(self, rows: Indices, threads: int = 1) -> Any:
        """Pack these rows as sources, for the methods of `PackedTargets`."""

    @abstractmethod
    def coefficients(self, rows: Indices, values: Coefficients) -> Any:
        """Pack the coefficients of the source rows `rows`, for `PackedTargets.accumulate`."""

    @abstractmethod
    def alongside(self, X: Data, threads: int) -> Tiles | None:
        """Return tiles of other samples in the same layout, whose targets accept our sources.

        Return None if the samples do not fit our integer levels, or have no error bound in float32.
        """

    def symmetric_product(
        self,
        rows: Indices,
        amounts: Floats,
        threads: int,
        *,
        skip: bool,
        proceed: Callable[[], bool],
    ) -> tuple[Floats, Floats, int] | None:
        """Compute K(rows, rows) × amounts from about half the kernel values, by symmetry.

        Return the product, its error bound and the number of values computed. Return None if these
        tiles cannot use the symmetry, or if `proceed` returned False.
        """
        return None

    def gram(self, rows: Indices, threads: int, *, skip: bool = False) -> Floats:
        """Return K(rows, rows), with each row padded with zeros as the native SMO needs."""
        out = padded_rows(len(rows), len(rows), self.dtype)
        out[:, len(rows) :] = 0
        self.targets(rows, threads, skip=skip).store_gram(self.sources(rows, threads), out)
        return out


class PackedTargets(ABC):
    """Packed rows, against which the kernel is evaluated for any sources."""

    #: An upper bound on each kernel value that `accumulate` skips.
    skipped = 0.0

    @abstractmethod
    def store(self, sources: Any, out: Floats) -> None:
        """Write K(sources, targets) to the first columns of `out`."""

    def store_gram(self, sources: Any, out: Floats) -> None:
        """Do as `store` where the sources are the targets themselves, so that K is symmetric."""
        self.store(sources, out)

    @abstractmethod
    def accumulate(self, sources: Any, coefficients: Any, values: Floats, mass: Floats) -> int:
        """Add Σⱼ cⱼ K(·, xⱼ) to `values`, and Σⱼ scaleⱼ |cⱼ K(·, xⱼ)| to `mass`.

        Both have a row for each column of coefficients, and `Rounding.error` turns `mass` into an
        error bound. Return the number of kernel values computed.
        """

    @abstractmethod
    def cache(self, capacity: int, diagonal: Floats) -> Any:
        """Return a native kernel cache for up to `capacity` rows of K(targets, targets)."""


def padded_rows(count: int, length: int, dtype: Any) -> Floats:
    """Return an uninitialized array of `count` rows, each padded from `length`.

    The engine allocates it, since its memory is aligned and is reused without page faults.
    """
    rows: Floats = native_types(dtype).padded_rows(count, length)
    return rows


def padded_length(length: int) -> int:
    """Return the length to which `padded_rows` pads a row, in either precision."""
    return length + -length % _ROW_PADDING


def native_types(dtype: Any) -> Any:
    """Return the engine's submodule for this precision."""
    return engine.float32 if dtype is np.float32 else engine.float64


def native_coefficients(tiles: Tiles, rows: Indices, values: Coefficients) -> Any:
    """Pack dense or CSC coefficients of these source rows for the native loops."""
    parts = (
        [values] if isinstance(values, np.ndarray) else [values.indptr, values.indices, values.data]
    )
    return native_types(tiles.dtype).Coefficients(*parts, tiles.rounding.scale[rows])


def overflow() -> ValueError:
    """Return the error to raise when kernel values are not finite."""
    return ValueError(
        "The kernel's values overflow float64 or are not finite. "
        "Scale the features, or lower gamma or the degree."
    )


def require_finite(values: Floats) -> Floats:
    """Return these kernel values or sums, or raise `overflow` unless they are all finite."""
    if np.count_nonzero(np.isfinite(values)) < values.size:
        raise overflow()
    return values
