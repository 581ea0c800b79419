"""The reduced-set fit: a few centers and their coefficients, fitted to a model by least squares.

    minimize  Σᵢ weightᵢ (g(xᵢ) − f(xᵢ))² + ridge × ‖g − f‖²  over  g = Σⱼ cⱼ K(zⱼ, ·)

Here f is the original model, and the second term keeps g near f between the rows. That term alone
is the objective of Burges (1996), "Simplified support vector decision rules". For given centers z
the best coefficients c solve linear systems, so only the centers have to be moved.

If all outputs share the centers, they have one system. If each center belongs to a class, as a
support vector does, each class pair has a small system of its own two classes' centers and rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple, TypeVar

import numpy as np
import scipy.sparse as sp

from maxmargin import _blas
from maxmargin._arrays import dense
from maxmargin._idioms import lazy
from maxmargin._types import Data, Floats, Indices
from maxmargin.kernels.base import lowered
from maxmargin.model import voting
from maxmargin.model.expansion import Expansion
from maxmargin.optim.newton_step import cholesky, inverse_of
from maxmargin.solvers.reduced_set.descent import lbfgs, rprop
from maxmargin.solvers.reduced_set.gradients import KernelMatrix, has_gradients, largest_scales
from maxmargin.tiles.evaluation import matrix
from maxmargin.tiles.expression import Expression, Program
from maxmargin.tiles.interface import overflow

#: Sets the ridge: the second term at g = 0 is at least this fraction of the first for the best
#: constant.
_RIDGE = 1e-3
#: The fraction is this times (centers / rows)² if that is more, since few rows per center would
#: let g stray between them.
_RIDGE_FOR_FEW_ROWS = 2.0
#: The most L-BFGS iterations on the centers.
_STEPS = 80
#: The most Rprop iterations.
_RPROP_STEPS = 50
#: There are fewer L-BFGS iterations if they would take more multiply-adds than about this.
_MOST_WORK = 1e12
#: The same for Rprop, whose first few iterations gain the most.
_RPROP_WORK = 1e11
#: This many iterations are allowed whatever they cost.
_LEAST_STEPS = 8
#: A moved center is dense. Sparse centers move only if that makes them at most this many times
#: larger.
_MOST_GROWTH = 16
#: A feature that the kernel scales by less than this moves as if it were scaled by this.
_LEAST_SCALE = 0.1
#: The kernel values in one block of rows: few enough to stay in the CPU cache.
_BLOCK_CELLS = 1 << 16
#: The fewest rows in a block, however many centers there are.
_LEAST_BLOCK = 256
#: This many kernel values are kept from an objective for its gradient, and the rest computed again.
_KEPT_CELLS = 1 << 22

_Item = TypeVar("_Item")


class Systems(NamedTuple):
    """Which centers and outputs each linear system has."""

    n_centers: int
    #: A row for each system with its centers' numbers, and −1 to pad a short row.
    centers: Indices
    #: A row for each system with its outputs' numbers.
    outputs: Indices

    @classmethod
    def shared(cls, n_centers: int, n_outputs: int) -> Systems:
        """Return the one system of outputs that all use every center."""
        return cls(n_centers, np.arange(n_centers)[None], np.arange(n_outputs)[None])

    @classmethod
    def by_pair(cls, counts: Indices) -> Systems:
        """Return a system for each class pair, for centers listed class by class."""
        first, second = (side[:, None] for side in voting.pairs(len(counts)))
        starts, sizes = counts.cumsum() - counts, counts[first] + counts[second]
        at = np.arange(sizes.max())
        centers = at + np.where(at < counts[first], starts[first], starts[second] - counts[first])
        outputs = np.arange(len(first))[:, None]
        return cls(int(counts.sum()), np.where(at < sizes, centers, -1), outputs)

    def coefficients(self, solutions: Floats) -> sp.csc_array:
        """Convert an array of shape (systems, centers, outputs) to a column for each output."""
        rows, columns = np.broadcast_arrays(self.centers[:, :, None], self.outputs[:, None])
        used, shape = rows >= 0, (self.n_centers, self.outputs.size)
        return sp.csc_array((solutions[used], (rows[used], columns[used])), shape)


class Rows(NamedTuple):
    """Rows that enter the same systems, and what is fitted to them there."""

    X: Data
    systems: Indices
    #: Each row's weight in each system, of shape (systems, rows).
    weight: Floats
    #: f without the intercepts, of shape (systems, rows, outputs of a system).
    scores: Floats


class _Solution(NamedTuple):
    """The best coefficients for some centers, the changes of the intercepts, and the objective."""

    #: Of shape (systems, centers, outputs).
    coefficients: Floats
    shifts: Floats
    objective: float


def can_move(teacher: Expansion) -> bool:
    """Return whether the kernel has gradients, and dense centers would not be too large."""
    vectors = teacher.centers
    is_narrow = not sp.issparse(vectors) or (
        vectors.shape[0] * vectors.shape[1] <= _MOST_GROWTH * vectors.nnz
    )
    return is_narrow and has_gradients(lowered(teacher.kernel))


@dataclass(frozen=True)
class ReducedSetFit:
    """The least-squares problem of approximating `teacher`, the function f, on some rows."""

    teacher: Expansion
    #: ‖f‖², summed over the outputs.
    squared_norm: float
    systems: Systems
    #: Dense if the centers can move.
    rows: list[Rows]
    #: Whether the intercepts may change. A detector's must not, since it is the score of whatever
    #: lies far from the data.
    moves_intercepts: bool
    threads: int

    def from_centers(self, centers: Data) -> Expansion:
        """Return the fitted expansion, with its centers optimized from these if they can move."""
        with _blas.one_thread():
            centers = self._moved(centers) if can_move(self.teacher) else centers
            coefficients, shifts, _ = self._solved(centers)
        kernel, intercepts = self.teacher.kernel, self.teacher.intercepts + shifts
        return Expansion(kernel, centers, self.systems.coefficients(coefficients), intercepts)

    @lazy
    def _expression(self) -> Expression:
        return lowered(self.teacher.kernel)

    @lazy
    def _squares(self) -> float:
        """The first term of the objective for g = 0."""
        return sum(float(np.einsum("sr,sro->", own.weight, own.scores**2)) for own in self.rows)

    @lazy
    def _spread(self) -> float:
        """The first term of the objective for the best constant g."""
        sums, totals = np.zeros((2, *self.systems.outputs.shape))
        for own in self.rows:
            sums[own.systems] += np.einsum("sr,sro->so", own.weight, own.scores)
            totals[own.systems] += own.weight.sum(axis=1)[:, None]
        means = np.divide(sums * self.moves_intercepts, totals, out=0 * sums, where=totals > 0)
        squares = (
            np.einsum("sr,sro->", own.weight, (own.scores - means[own.systems, None]) ** 2)
            for own in self.rows
        )
        return float(sum(squares)) or 1.0

    @lazy
    def _ridge(self) -> float:
        unknowns = np.count_nonzero(self.systems.centers >= 0)
        ratio = unknowns / sum(own.weight.size for own in self.rows)
        fraction = max(_RIDGE, _RIDGE_FOR_FEW_ROWS * ratio**2)
        return fraction * self._spread / (self.squared_norm or 1.0)

    def _parts(self, count: int) -> list[slice]:
        """Split `count` rows into parts whose kernel values with the centers fit the cache."""
        step = max(_BLOCK_CELLS // self.systems.n_centers, _LEAST_BLOCK)
        return [slice(start, start + step) for start in range(0, count, step)]

    @lazy
    def _blocks(self) -> list[Rows]:
        return [
            Rows(own.X[part], own.systems, own.weight[:, part], own.scores[:, part])
            for own in self.rows
            for part in self._parts(own.X.shape[0])
        ]

    @lazy
    def _teacher_blocks(self) -> list[tuple[Floats, Data]]:
        """The teacher's centers and coefficients, in blocks."""
        vectors, own = self.teacher.centers, self.teacher.coefficients.tocsr()
        own = dense(own) if own.shape[1] == 1 else own
        return [(dense(vectors[part]), own[part]) for part in self._parts(vectors.shape[0])]

    def _solved(self, centers: Data, values: Callable[[Data], Floats] | None = None) -> _Solution:
        """Solve the normal equations for fixed centers. `values` gives their K with some rows."""
        values_with = values or partial(matrix, self._expression, centers)
        # A system's unknowns are its centers' coefficients, and then its intercepts' change.
        unknowns = np.hstack([self.systems.centers, self.systems.centers[:, :1]])

        def sums(block: Rows) -> tuple[Indices, Floats, Floats]:
            design = values_with(block.X).take(unknowns[block.systems], axis=0)
            design[:, -1], roots = self.moves_intercepts, np.sqrt(block.weight)
            design *= roots[:, None]
            targets = block.scores * roots[:, :, None]
            return block.systems, design @ design.transpose(0, 2, 1), design @ targets

        left, right = self._ridge_terms(centers, values_with(centers))
        threads = self.threads if Program(self._expression).is_native else 1
        for systems, square, product in _blas.in_order(sums, self._blocks, threads):
            left[systems] += square
            right[systems] += product
        if not (np.isfinite(left.diagonal(0, 1, 2)).all() and np.isfinite(right).all()):
            raise overflow()
        # Padding stays zero, and so does the change of an intercept that no row bears on.
        is_free = np.hstack([self.systems.centers >= 0, left[:, -1, -1:] > 0])
        system, place = np.nonzero(~is_free)
        left[system, place] = left[system, :, place] = right[system, place] = 0.0
        left[system, place, place] = 1.0
        points = np.array([inverse_of(cholesky(A))(b) for A, b in zip(left, right, strict=True)])
        objective = self._squares + self._ridge * self.squared_norm - (points * right).sum()
        return _Solution(points[:, :-1], points[:, -1].ravel(), float(objective))

    def _ridge_terms(self, centers: Data, gram: Floats) -> tuple[Floats, Floats]:
        """Return what ridge × ‖g − f‖² gives to both sides of each system's normal equations."""
        teacher, (_, used, outputs) = self.teacher, self.systems
        size = used.shape[1] + 1
        left, right = (np.zeros((len(used), size, each)) for each in (size, outputs.shape[1]))
        left[:, :-1, :-1] = self._ridge * gram[used[:, :, None], used[:, None]]
        for part, batch in teacher.batches(centers):
            first, last, _ = part.indices(centers.shape[0])
            system, place = np.nonzero((first <= used) & (used < last))
            scores = teacher.scores(batch, self.threads) - teacher.intercepts
            right[system, place] = scores[used[system, place, None] - first, outputs[system]]
        return left, self._ridge * right

    def _objective(self, centers: Floats) -> tuple[float, Floats]:
        """Return the objective at these centers, and its gradient with respect to them.

        The coefficients are optimal for the centers, so the gradient can treat them as fixed.
        """
        ends = accumulate(len(block.X) * len(centers) for block in self._blocks)
        early = (own.X for own, end in zip(self._blocks, ends, strict=True) if end <= _KEPT_CELLS)
        kept = {id(X): KernelMatrix(self._expression, centers, X) for X in (centers, *early)}

        def kernel_with(X: Floats) -> KernelMatrix:
            return kept.get(id(X)) or KernelMatrix(self._expression, centers, X)

        solutions, shifts, objective = self._solved(centers, lambda X: kernel_with(X).values)
        c = solutions[0] if len(solutions) == 1 else self.systems.coefficients(solutions)

        def of_rows(block: Rows) -> Floats:
            outputs = self.systems.outputs[block.systems].ravel()
            kernel, own = kernel_with(block.X), dense(c[:, outputs])
            errors = kernel.scores(own) + shifts[outputs, None]
            errors -= block.scores.transpose(0, 2, 1).reshape(errors.shape)
            return kernel.gradient(np.dot(own, errors * block.weight))

        def of_inner_product(other: tuple[Floats, Data]) -> Floats:
            amounts = np.ascontiguousarray(dense(c @ other[1].T))
            return kernel_with(other[0]).gradient(amounts)

        def total(work: Callable[[_Item], Floats], items: Sequence[_Item]) -> Floats:
            return sum(_blas.in_order(work, items, self.threads), start=0 * centers)

        of_distance = of_inner_product((centers, c)) - total(of_inner_product, self._teacher_blocks)
        return objective, 2 * (total(of_rows, self._blocks) + self._ridge * of_distance)

    def _moved(self, start: Floats) -> Floats:
        """Optimize the centers. Return `start` if that does not improve them."""
        # Measure the features as the kernel does, and scale the first objective to 1.
        X, (count, width) = np.vstack([own.X for own in self.rows]), start.shape
        scales = np.maximum(largest_scales(self._expression, width), _LEAST_SCALE)
        lengths = np.linalg.norm((start - np.median(X, axis=0)) * scales, axis=1)
        units = (float(np.median(lengths)) or 1.0) / scales
        first = max(self._solved(start).objective, 1e-12 * self._spread)

        def objective(moves: Floats) -> tuple[float, Floats]:
            value, gradients = self._objective(start + units * moves)
            return value / first, gradients * (units / first)

        squares = len(self.rows[0].systems) * self.systems.centers.shape[1] ** 2
        work = len(X) * (squares + 6 * count * width)
        has_kinks = any(term.primitive == "manhattan" for term in Program(self._expression).terms)
        descend, most, most_work = (
            (rprop, _RPROP_STEPS, _RPROP_WORK) if has_kinks else (lbfgs, _STEPS, _MOST_WORK)
        )
        steps = int(np.clip(most_work / work, _LEAST_STEPS, most))
        value, moves = descend(objective, start.shape, steps)
        return start + units * moves if value < 1 else start
