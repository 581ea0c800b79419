"""Operations on the rows of an array, whether it is dense, sparse or too large to convert."""

from __future__ import annotations

import copy
import functools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from numbers import Integral
from typing import Any, Literal

import numpy as np
import scipy.sparse as sp

from maxmargin._idioms import lazy
from maxmargin._types import Data, Floats, Indices

#: The numbers in one batch of rows: few enough to stay in a processor's last-level cache.
CELLS_AT_ONCE = 1 << 20
#: Above this many stored values, SciPy's loop gathers rows sooner than NumPy's indexing does.
_MOST_GATHERED = 1 << 14


def check_structure(X: Any) -> None:
    """Refuse a sparse matrix whose indices are out of range, which SciPy's loops would follow."""
    try:
        if X.format == "coo":
            sp.coo_array((X.data, X.coords), shape=X.shape)
        elif X.format in ("csr", "csc", "bsr") and not _is_sound_csr(X):
            type(X)((X.data, X.indices, X.indptr), shape=X.shape).check_format(full_check=True)
    except ValueError as error:
        raise ValueError(f"The sparse matrix is malformed ({error}). Build it again.") from error


def _is_sound_csr(X: Any) -> bool:
    """Return whether X is plainly a sound CSR matrix, far sooner than SciPy's check would."""
    starts, columns = X.indptr, X.indices
    return bool(
        X.format == "csr"
        and X.ndim == 2
        and starts.shape == (X.shape[0] + 1,)
        and starts.dtype.kind == columns.dtype.kind == "i"
        and starts[0] == 0
        and columns.shape == X.data.shape == (starts[-1],)
        and not np.count_nonzero(starts[1:] < starts[:-1])
        and (
            not len(columns)
            or 0 <= columns[columns.argmin()] <= columns[columns.argmax()] < X.shape[1]
        )
    )


def is_pandas(values: Any, kind: str) -> bool:
    """Return whether `values` is of the pandas class named `kind`, without importing pandas."""
    return isinstance(values, getattr(sys.modules.get("pandas"), kind, ()))


def is_numeric_frame(X: Any) -> bool:
    """Return whether X is a pandas frame whose columns all hold NumPy's real numbers."""
    return is_pandas(X, "DataFrame") and all(
        isinstance(each, np.dtype) and each.kind in "biuf" for each in set(X.dtypes.tolist())
    )


def as_native(X: np.ndarray, order: Literal["C", "F"] = "C") -> np.ndarray:
    """Return real numbers as native loops read them: contiguous, as bytes, float32 or float64."""
    if X.dtype.char in "?B":
        return np.asarray(X, np.uint8, order)
    return np.asarray(X, np.float32 if X.dtype.char == "f" else np.float64, order)


def canonical_csr(X: Any) -> sp.csr_array:
    """Return X as float64 CSR, with sorted and unique indices. Copy only what must change."""
    csr = sp.csr_array(X, dtype=np.float64)
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    return csr


def compressed(
    kind: type, values: np.ndarray, indices: Indices, starts: Indices, shape: tuple[int, int]
) -> Any:
    """Return a CSR or CSC matrix of SciPy's class `kind`, from arrays that are known to be sound.

    The constructor would check them, which takes a tenth of a small fit. So they replace the arrays
    of an empty matrix. The two arrays of indices must have one type.
    """
    matrix = copy.copy(_empty(kind))
    matrix.resize(shape)
    matrix.data, matrix.indices, matrix.indptr = values, indices, starts
    return matrix


@functools.cache
def _empty(kind: type) -> Any:
    return kind((1, 1))


def csr_of_entries(
    parts: Iterable[tuple[Indices, Indices, np.ndarray]], shape: tuple[int, int]
) -> sp.csr_array:
    """Return the canonical CSR array of distinct entries, in parts of (rows, columns, values).

    SciPy's way through the COO form takes longer than a row's prediction.
    """
    rows, columns, values = map(np.concatenate, zip(*parts, strict=True))
    index: Any = np.int32 if max(len(rows), *shape) < 2**31 else np.int64
    order = rows.argsort(kind="stable")
    starts = rows[order].searchsorted(np.arange(shape[0] + 1)).astype(index)
    arrays = values[order].astype(float, copy=False), columns[order].astype(index), starts
    (matrix := compressed(sp.csr_array, *arrays, shape)).sort_indices()
    return matrix


def random_state_of(seed: Any) -> np.random.RandomState:
    """Convert a `random_state` argument to a `RandomState`.

    None shares NumPy's global stream, so that `np.random.seed` makes a run repeatable.
    """
    if seed is None or seed is np.random:
        return np.random.RandomState(np.random.get_bit_generator())  # type: ignore[attr-defined]
    if isinstance(seed, np.random.RandomState):
        return seed
    if isinstance(seed, Integral):
        return np.random.RandomState(int(seed))
    raise ValueError(
        f"{seed!r} cannot be used to seed a numpy.random.RandomState instance. "
        "Give random_state an integer, a RandomState or None."
    )


def sample_of(X: Any, count: int) -> Any:
    """Return at most `count` rows spread over X, the same ones on every call."""
    if X.shape[0] <= count:
        return X
    return rows_of(X, _golden_ratio_rows(count, X.shape[0]))


@functools.lru_cache(maxsize=64)
def _golden_ratio_rows(count: int, total: int) -> Indices:
    """Return `count` sorted numbers below `total`, from the golden-ratio sequence.

    Its irrational stride cannot line up with a period in the rows.
    """
    return (np.sort(np.arange(count) * 0.6180339887498949 % 1) * total).astype(np.int64)


def rows_of(X: Data, rows: Indices) -> Data:
    """Return ``X[rows]``, without the overhead of indexing, which dominates if X is small."""
    if type(X) is np.ndarray and X.flags.carray:  # `take` would first copy any other array whole
        return X.take(rows, axis=0)
    if type(X) not in (sp.csr_array, sp.csr_matrix) or len(X.data) > _MOST_GATHERED:
        return X[rows]
    firsts, starts = X.indptr[rows], np.zeros(len(rows) + 1, X.indptr.dtype)
    lengths = X.indptr[1:][rows] - firsts
    lengths.cumsum(out=starts[1:])
    entries = runs(firsts, lengths)
    arrays = X.data[entries], X.indices[entries], starts
    return compressed(type(X), *arrays, (len(rows), X.shape[1]))


def filled(count: int, value: float) -> Floats:
    """Return ``np.full(count, value)``, in a third of its time if the count is small."""
    (values := np.empty(count)).fill(value)
    return values


def largest(values: np.ndarray) -> Any:
    """Return ``values.max()`` as a Python number, in a third of its time on a small array."""
    return values.item(values.argmax())


def dense(X: Any) -> np.ndarray:
    return X.toarray() if sp.issparse(X) else np.asarray(X)


def row_squares(X: Any) -> np.ndarray:
    """Return each row's squared Euclidean norm."""
    if not sp.issparse(X):
        return np.einsum("ik,ik->i", X, X)
    X = X.tocsr()
    with np.errstate(over="ignore"):
        return np.bincount(entry_rows(X), X.data**2, X.shape[0])


def entry_rows(X: Any) -> Indices:
    """Return the row of each stored entry of a CSR matrix."""
    return np.arange(X.shape[0]).repeat(X.indptr[1:] - X.indptr[:-1])


def stored_values(X: Any) -> np.ndarray:
    """Return the stored entries of a sparse matrix, or a dense one as it is."""
    return X.data if type(X) is not np.ndarray and sp.issparse(X) else X


def located(listed: Indices, wanted: Indices) -> tuple[Indices, np.ndarray]:
    """Return the place of each wanted index in a sorted list, and whether it is in that list."""
    places = np.searchsorted(listed, wanted)
    return places, np.concatenate([listed, [-1]])[places] == wanted


def column_medians(X: Any) -> np.ndarray:
    """Return each column's median, or the upper of the middle two: always one of its values."""
    return np.sort(dense(X), axis=0)[X.shape[0] // 2]


def concatenated(parts: Sequence[Any]) -> Any:
    """Stack the rows of all parts. The result is sparse if any part is."""
    if len(parts) == 1:
        return parts[0]
    if any(sp.issparse(part) for part in parts):
        return sp.vstack([sp.csr_array(part) for part in parts], format="csr")
    return np.concatenate(parts)


def row_hashes(X: Any) -> np.ndarray:
    """Hash each row of numbers, or each string, to 64 bits. Dense and sparse rows hash alike."""
    if X.ndim == 1:
        digests = (blake2b(text.encode(errors="surrogatepass"), digest_size=8) for text in X)
        return np.frombuffer(b"".join(digest.digest() for digest in digests), "<u8")
    factors = np.random.PCG64(0).random_raw(X.shape[1]) | np.uint64(1)
    if not sp.issparse(X):
        return _scrambled(X) @ factors
    sums = np.zeros(X.nnz + 1, np.uint64)
    np.cumsum(_scrambled(X.data) * factors[X.indices], out=sums[1:])
    return np.diff(sums[X.indptr])


def _scrambled(values: np.ndarray) -> np.ndarray:
    """Mix the bits of each float by one round of MurmurHash3's finalizer. ±0 gives 0."""
    bits = np.add(values, 0.0, dtype=np.float64).view(np.uint64)
    bits ^= bits >> np.uint64(33)
    bits *= np.uint64(0xFF51AFD7ED558CCD)
    bits ^= bits >> np.uint64(33)
    return bits


class Streamed:
    """An array of any type and layout, such as a mapped file, whose rows are read as float64."""

    ndim = 2

    def __init__(self, array: np.ndarray) -> None:
        self._array, self.shape, self.size = np.asarray(array), array.shape, array.size
        self.nbytes = array.nbytes
        # `take` is faster than an index, but would first copy any other array whole.
        self._is_in_order = array.flags.c_contiguous and array.flags.aligned

    @classmethod
    def of(cls, X: np.ndarray | Streamed) -> Streamed:
        return X if isinstance(X, Streamed) else cls(X)

    def __getitem__(self, rows: Any) -> Floats:
        is_numbered = isinstance(rows, np.ndarray) and rows.dtype != bool and self._is_in_order
        taken = self._array.take(rows, axis=0) if is_numbered else self._array[rows]
        return np.require(taken, np.float64, ["C", "A"])


def cells_per_row(X: Data) -> float:
    """Return the mean count of numbers that a row stores, sparse indices included, or 1 if less."""
    shape = getattr(X, "given_shape", X.shape)
    return max(2 * X.nnz / shape[0] if sp.issparse(X) else math.prod(shape[1:]), 1)


def in_parts(X: Data, rows: Indices | None = None) -> Iterator[tuple[slice, Data]]:
    """Yield X, or its listed `rows`, in cache-sized batches, each after its slice of those rows."""
    step = int(CELLS_AT_ONCE / cells_per_row(X)) + 1
    for start in range(0, X.shape[0] if rows is None else len(rows), step):
        part = slice(start, start + step)
        yield part, X[part if rows is None else rows[part]]


class Segments:
    """A division of an array's last axis into consecutive segments, none of them empty.

    Segment s runs from ``edges[s]`` up to ``edges[s + 1]``. `sum` and `max` reduce each segment.
    """

    def __init__(self, edges: Indices) -> None:
        self.edges = edges

    @lazy
    def lengths(self) -> Indices:
        return self.edges[1:] - self.edges[:-1]

    @classmethod
    def single(cls, length: int) -> Segments:
        return cls(np.array([0, length]))

    def __len__(self) -> int:
        return len(self.edges) - 1

    def sum(self, values: Any) -> Floats:
        return np.add.reduceat(values, self.edges[:-1], axis=-1, dtype=np.float64)

    def max(self, values: Floats) -> Floats:
        return np.maximum.reduceat(values, self.edges[:-1], axis=-1)

    def spread(self, by_segment: Any) -> Any:
        """Repeat each segment's value for each of its entries."""
        return by_segment.repeat(self.lengths, axis=-1)


def runs(starts: Indices, lengths: Indices) -> Indices:
    """Return the concatenation of ``arange(start, start + length)`` for each start and length."""
    ends = lengths.cumsum()
    return np.arange(ends[-1] if len(ends) else 0) + (starts - ends + lengths).repeat(lengths)
