"""The basis of a reduced-set model, f(x) = Σⱼ cⱼ K(zⱼ, x), and its products with batches of rows.

The zⱼ are the centers. With the Cholesky factorization K(Z, Z) = L Lᵀ, the vector L⁻¹ K(Z, x) is
the Nyström feature map of x: Williams and Seeger (2001), "Using the Nyström method to speed up
kernel machines".
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy
import scipy.sparse as sp

from maxmargin import _blas
from maxmargin._arrays import cells_per_row, concatenated, sample_of
from maxmargin._idioms import lazy
from maxmargin._native import engine
from maxmargin._types import Data, Floats, Indices
from maxmargin.tiles.evaluation import bind, matrix
from maxmargin.tiles.expression import Expression, Program
from maxmargin.tiles.interface import KernelRows, Tiles, require_finite
from maxmargin.tiles.native import NEGLIGIBLE, NativeTiles

#: The smallest pivot of the normalized kernel matrix. A center with less than this fraction of its
#: K(z, z) outside the span of the others would add only rounding error, and is dropped.
LEAST_PIVOT = 1e-11
#: A smaller normalized pivot makes the basis ill-conditioned: the coefficients then cancel too much
#: for float32, and a Hessian in them too much for float64.
_WELL_CONDITIONED_PIVOT = 1e-6
#: A Gaussian kernel is narrow, so that tiles are worth skipping, if under this fraction of its
#: values among the centers are more than negligible.
_NARROW_FRACTION = 0.25
#: The Hessian leaves out a narrow kernel's values below this, since it only sets a direction.
_HESSIAN_CUTOFF = 1e-4
#: The kernel values and features in one block of rows of the Hessian's sum, which bounds its
#: memory.
_BLOCK_CELLS = 1 << 21
#: The fewest rows in such a block, so that its matrix product stays efficient.
_LEAST_BLOCK_ROWS = 256
#: In a low-rank factor, a smaller pivot of the normalized kernel matrix is only rounding error.
_ROUNDING_PIVOT = 1e-13
#: If the rank is over this fraction of the number of landmarks, more would probably raise it.
_MOST_RANK_FRACTION = 0.9


class BoundedProduct(NamedTuple):
    """A product of a kernel matrix with a vector, and a bound on the rounding of each entry."""

    values: Floats
    error: Floats


#: Some rows' numbers, the centers' coefficients, and those rows' β.
Operands = tuple[Indices, Floats, Floats]
#: K(rows, centers) × coefficients, and K(centers, rows) × β.
BothProducts = tuple[BoundedProduct, BoundedProduct]


class Centers:
    """The centers of a basis without their Cholesky factor: all that products with rows need."""

    #: The rows in one batch, or None to choose it by the size of the processor's caches.
    rows_at_once: int | None = None

    def __init__(
        self, expression: Expression, centers: Data, is_ill_conditioned: bool, density: float
    ) -> None:
        self.expression, self.centers = expression, centers
        self.is_ill_conditioned = is_ill_conditioned
        self.size, self.program = centers.shape[0], Program(expression)
        #: About what fraction of the kernel values are computed, the others being skipped.
        self.density, self.is_narrow = density, density < 1
        self._packed: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a basis as its centers alone: its factor is large, and workers do not use it."""
        return Centers, (self.expression, self.centers, self.is_ill_conditioned, self.density)

    @property
    def cost(self) -> float:
        """About how many multiply-adds a row's score takes."""
        return self._rows.cost * self.size * self.density

    def safe_threads(self, threads: int) -> int:
        """Return `threads`, or 1 for a Python kernel, which may not be thread-safe."""
        return threads if self.program.is_native else 1

    def order_of(self, X: Data) -> Indices:
        """Return an order of the rows of X in which a narrow kernel's tiles can be skipped."""
        order = np.arange(X.shape[0])
        if self.is_narrow:
            engine.order_by_locality(X, order)
        return order

    @lazy
    def _order(self) -> Indices:
        return self.order_of(self.centers)

    @lazy
    def _rows(self) -> Any:
        return bind(self.expression, self.centers, 1, exact=False)

    def _tiles_with(self, X: Data, precise: bool) -> tuple[Tiles, Tiles]:
        """Return matching tiles of the centers and of X, in float32 if that is allowed and safe."""
        single = None if precise or self.is_ill_conditioned else self._rows.float32()
        if single is not None and (other := single.alongside(X, 1)) is not None:
            return single, other
        if not self.program.is_native:  # bound afresh, so that its rounding follows the program
            return self._rows.float64(), bind(self.expression, X, 1).float64()
        return self._rows.float64(), self._rows.float64().alongside(X, 1)

    def _packed_centers(self, own: Tiles) -> tuple[Any, Any]:
        """Return the centers packed as sources and as targets of these tiles, from a cache."""
        if own not in self._packed:
            targets = own.targets(self._order, 1, skip=self.is_narrow)
            self._packed[own] = own.sources(self._order), targets
        return self._packed[own]

    def scores(self, X: Data, coefficients: Floats, *, precise: bool) -> BoundedProduct:
        """Return K(X, centers) × coefficients. With `precise`, always in float64."""
        (own, other), rows = self._tiles_with(X, precise), np.arange(X.shape[0])
        targets = other.targets(rows, 1, skip=self.is_narrow)
        sources = self._packed_centers(own)[0]
        return _product(other, targets, rows, own, sources, self._order, coefficients[self._order])

    def k_beta(self, X: Data, beta: Floats, *, precise: bool) -> BoundedProduct:
        """Return K(centers, X) × β. With `precise`, always in float64."""
        (own, other), rows = self._tiles_with(X, precise), np.arange(X.shape[0])
        targets, both = self._packed_centers(own)[1], np.empty((2, self.size))
        both[:, self._order] = _product(
            own, targets, self._order, other, other.sources(rows), rows, beta
        )
        return BoundedProduct(*both)

    def both(self, X: Data, parts: Iterable[Operands]) -> Iterator[BothProducts]:
        """Yield K(rows, centers) × coefficients and K(centers, rows) × β of each part, in float64.

        Native tiles prepare X once for all parts, and compute each value once for both products.
        """
        own, other = self._tiles_with(X, precise=True)
        if not isinstance(other, NativeTiles):
            for rows, coefficients, beta in parts:
                scores = self.scores(part := X[rows], coefficients, precise=True)
                yield scores, self.k_beta(part, beta, precise=True)
            return
        order, sources = self._order, self._packed_centers(own)[0]
        if any(features.effective_length < np.inf for features in other.reference):
            # The bound discounts a huge value that is far from all others, and a row's may be near.
            joint: Any = bind(self.expression, concatenated([self.centers, X]), 1, exact=False)
            own, other = (joint.float64().alongside(each, 1) for each in (self.centers, X))
            sources = own.sources(order)
        for rows, coefficients, beta in parts:
            targets: Any = other.targets(rows, 1, skip=self.is_narrow)
            amounts, transposed = coefficients[order], np.empty((2, self.size))
            values, mass = np.zeros(len(rows)), np.zeros(len(rows))
            k_beta, k_beta_mass = np.zeros(self.size), np.zeros(self.size)
            engine.accumulate_both_ways(
                targets.native,
                sources,
                own.coefficients(order, amounts),
                *(values, mass, beta, other.rounding.scale[rows]),
                *(k_beta, k_beta_mass),
                1,
            )
            transposed[:, order] = _with_error_bound(
                own, order, k_beta, k_beta_mass, other.rounding.weigh(rows, beta), targets
            )
            weights = own.rounding.weigh(order, amounts)
            scores = _with_error_bound(other, rows, values, mass, weights, targets)
            yield scores, BoundedProduct(transposed[0], transposed[1])

    def values(self, X: Data) -> Floats:
        """Return the whole matrix K(centers, X) in float64, so X should have few rows."""
        own, other = self._tiles_with(X, precise=True)
        out, rows = np.empty((self.size, X.shape[0])), np.arange(X.shape[0])
        other.targets(rows, 1, skip=self.is_narrow).store(own.sources(np.arange(self.size)), out)
        return require_finite(out)


class Basis(Centers):
    """Linearly independent centers, with the lower Cholesky factor L of their kernel matrix."""

    def __init__(self, expression: Expression, centers: Data, factor: Floats) -> None:
        self.factor, self.diagonal = factor, np.einsum("ik,ik->i", factor, factor)
        small_pivots = factor.diagonal() ** 2 < _WELL_CONDITIONED_PIVOT * self.diagonal
        is_ill_conditioned, near = bool(small_pivots.any()), 1.0
        if Program(expression).gaussian_rate and not sp.issparse(centers):
            some = sample_of(factor, 256)
            with _blas.one_thread():
                near = float(np.mean(some @ some.T > NEGLIGIBLE[np.float32]))
        super().__init__(expression, centers, is_ill_conditioned, min(near / _NARROW_FRACTION, 1.0))

    @classmethod
    def of(cls, expression: Expression, points: Data, threads: int) -> tuple[Basis, Indices]:
        """Choose a basis among the points, by pivoted Cholesky factorization.

        Return the basis, and the index in `points` of each of its centers.
        """
        gram = matrix(expression, points, points, threads)
        factor, kept, sizes = _pivoted_cholesky(gram, LEAST_PIVOT)
        if not len(kept):  # the kernel is zero, and so is every function
            return cls(expression, points[:1], np.ones((1, 1))), np.zeros(1, np.int64)
        factor = np.asfortranarray(np.tril(factor) * sizes[:, None])
        return cls(expression, points[kept], factor), kept

    def whitened(self, values: Floats, *, back: bool = False) -> Floats:
        """Return L⁻¹ values, or L⁻ᵀ values with `back`.

        L⁻¹ turns the kernel values of rows into their coordinates in an orthonormal basis.
        """
        with _blas.one_thread(max(self.factor.size, values.size)):
            return scipy.linalg.solve_triangular(
                self.factor, values, trans=int(back), lower=True, check_finite=False
            )

    def times_gram(self, coefficients: Floats) -> Floats:
        """Return K(centers, centers) × coefficients, as L Lᵀ gives it."""
        with _blas.one_thread(self.factor.size):
            return self.factor @ (self.factor.T @ coefficients)

    @lazy
    def gram(self) -> Floats:
        return self.values(self.centers)

    @lazy
    def absolute_gram(self) -> Floats:
        return np.abs(self.gram) if self.gram.min() < 0 else self.gram

    @lazy
    def sensitivity(self) -> Floats:
        """The Euclidean norm of each column of L⁻¹."""
        with _blas.one_thread(self.factor.size):
            inverse, _ = scipy.linalg.lapack.dtrtri(self.factor, lower=True)
        return np.sqrt(np.einsum("ik,ik->k", inverse, inverse))

    def add_curvature(self, total: Floats, X: Data, weights: Floats, threads: int) -> None:
        """Add Σᵢ weightᵢ kᵢ kᵢᵀ to `total`: the loss's part of the Hessian.

        kᵢ is row i's kernel values with the centers, followed by a 1 for the intercept. If the
        basis is ill-conditioned, those kernel values are whitened first.
        """
        order, size = self.order_of(X), self.size
        step = max(_BLOCK_CELLS // (size + 2 * int(cells_per_row(X))), _LEAST_BLOCK_ROWS)
        blocks = [order[start : start + step] for start in range(0, len(order), step)]

        def square(block: Indices) -> tuple[Any, Floats]:
            values = self.values(X[block])
            where: Any = np.s_[:, :]
            if self.is_ill_conditioned:
                values = self.whitened(values)
            elif self.is_narrow:
                near = np.flatnonzero(values.max(axis=1) > _HESSIAN_CUTOFF)
                values, where = values[near], np.ix_(*[np.append(near, size)] * 2)
            scaled = np.vstack([values, np.ones(len(block))])
            scaled *= np.sqrt(weights[block])
            with _blas.one_thread(scaled.size):
                return where, scaled @ scaled.T

        for where, part in _blas.in_order(square, blocks, self.safe_threads(threads)):
            total[where] += part


def _product(
    at: Tiles, targets: Any, rows: Indices, of: Tiles, sources: Any, own: Indices, amounts: Floats
) -> BoundedProduct:
    """Return K(targets, sources) × amounts, with its error bound.

    `targets` are the packed `rows` of the tiles `at`, and `sources` are the packed rows `own` of
    the tiles `of`.
    """
    values, mass = np.zeros((2, len(rows)))
    targets.accumulate(sources, of.coefficients(own, amounts), values, mass)
    return _with_error_bound(at, rows, values, mass, of.rounding.weigh(own, amounts), targets)


def _with_error_bound(
    at: Tiles, rows: Indices, values: Floats, mass: Floats, weights: Any, targets: Any
) -> BoundedProduct:
    """Attach to a product's values the bound on their error, from rounding and skipped tiles."""
    require_finite(values)
    error = at.rounding.error(rows, mass, weights) + targets.skipped * weights[0]
    return BoundedProduct(values, error)


def low_rank_factor(
    kernel: KernelRows, threads: int, landmarks: Indices, rows: Indices
) -> Floats | None:
    """Return the Nyström factor G = K(rows, Z) L⁻ᵀ, with K ≈ GGᵀ. Z is chosen among the landmarks.

    Return None if the landmarks' matrix is zero, or so near full rank that they probably do not
    span the kernel's feature space.
    """
    tiles = kernel.float64()
    gram = tiles.gram(landmarks, threads)[:, : len(landmarks)]
    factor, kept, sizes = _pivoted_cholesky(gram, _ROUNDING_PIVOT)
    if not 0 < len(kept) <= _MOST_RANK_FRACTION * len(landmarks):
        return None
    values = np.empty((len(kept), len(rows)))
    tiles.targets(rows, threads).store(tiles.sources(landmarks[kept]), values)
    values /= sizes[:, None]
    with _blas.one_thread():
        return scipy.linalg.solve_triangular(factor, values, lower=True, check_finite=False).T


def _pivoted_cholesky(gram: Floats, least_pivot: float) -> tuple[Floats, Indices, Floats]:
    """Normalize a kernel matrix to a unit diagonal and factor it, overwriting it.

    Return the factor, of which only the lower triangle is set, the points that were kept, in the
    order of their pivots, and their √K(z, z).
    """
    sizes = np.sqrt(np.maximum(gram.diagonal(), 1e-300))
    gram /= sizes
    gram /= sizes[:, None]
    with _blas.one_thread(gram.size):
        factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(
            gram.T, tol=least_pivot, lower=True, overwrite_a=True
        )
    kept = pivots[:rank].astype(np.int64) - 1
    return factor[:rank, :rank], kept, sizes[kept]
