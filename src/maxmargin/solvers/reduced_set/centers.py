"""Chooses how many centers a model gets and which rows they are, or refuses a fit on centers.

The candidates are the support vectors of a rough exact fit to a sample, since the exact optimum is
a sum over such rows. From each batch of candidates, a greedy pivoted Cholesky factorization takes
those that best explain the others, given the centers so far. That covers dense regions without
crowding them, and spends little on outliers.

The criterion follows Smola and Schölkopf (2000), "Sparse greedy matrix approximation for machine
learning".
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy

from maxmargin import _blas
from maxmargin._types import Data, Floats, Indices
from maxmargin.formulations.base import Formulation, RowSource, Task
from maxmargin.kernels import Kernel
from maxmargin.kernels.base import lowered, takes_as_given
from maxmargin.optim.control import Control
from maxmargin.optim.solution import Solution
from maxmargin.runtime.kernel_choice import resolve_kernel
from maxmargin.runtime.settings import Settings
from maxmargin.tiles.basis import LEAST_PIVOT
from maxmargin.tiles.evaluation import matrix
from maxmargin.tiles.expression import Expression

#: The default number of centers is this many times the square root of the number of rows.
_PER_ROOT = 4
#: The default is rounded up to a multiple of this, so that a warm start on a few more rows can keep
#: its centers.
_STEP = 250
#: The default never exceeds this.
_MOST_BY_DEFAULT = 2000
#: The most centers. A fit holds about five square matrices of this order, which take 2 GB each.
_MOST_CENTERS = 16_384
#: The most coefficients in a model. Every output uses every center, so they are dense.
_MOST_COEFFICIENTS = 1 << 26
#: An eigenvalue this far below zero, as a fraction of the largest, is not due to rounding.
_NEGATIVE = 1e-6

#: The sample for the rough fit has this many rows per center.
_SAMPLE_PER_CENTER = 16
#: The smallest size of that sample.
_LEAST_SAMPLE = 2048
#: Each class gets at least this fraction / n_classes of the sample, so that rare classes are
#: represented.
_EVEN_FRACTION = 0.25
#: The tolerance of the rough fit, which only has to find the support vectors.
_ROUGH_TOL = 0.1
#: It is at least this fraction of the smoothing, within which a row's β is still small.
_FRACTION_OF_SMOOTHING = 0.25
#: The most SMO iterations of the rough fit, per row.
_STEPS_PER_ROW = 12
#: This many candidates are compared at a time.
_BATCH = 512
#: The gains are updated until the residual's trace has fallen to this fraction. They would then
#: lose their digits, and are computed afresh.
_LEAST_REMAINDER = 1e-3
#: This many of a batch become centers, or more if too few candidates are left.
_TAKEN = 128
#: The weight of what a candidate explains of itself. It stands for many rows like it, but explains
#: only one of them perfectly.
_SELF_WEIGHT = 0.05
#: A near duplicate of a center explains as much as any row, but by coefficients that cancel. So
#: each candidate's pivot is raised by this fraction of the mean pivot when they are compared.
_DUPLICATE_PENALTY = 0.1


def center_count(wanted: int | None, rows: int, outputs: int) -> int:
    """Return the number of centers to use, or raise ValueError if the model would be too large."""
    default = min(_STEP * math.ceil(_PER_ROOT * math.sqrt(rows) / _STEP), _MOST_BY_DEFAULT)
    if (count := min(int(wanted or default), rows)) > _MOST_CENTERS:
        raise ValueError(
            f"n_centers is {wanted:,}, and the limit is {_MOST_CENTERS:,}, since memory grows with "
            "its square. Ask for fewer, or use the exact SVC or SVR."
        )
    if count * outputs > _MOST_COEFFICIENTS:
        raise ValueError(
            f"{count:,} centers in each of {outputs:,} class pairs or targets are more than the "
            f"limit of {_MOST_COEFFICIENTS:,} coefficients. Ask for fewer centers, or keep to the "
            "exact SVC or SVR."
        )
    return count


def refuse_unsuited(formulation: Formulation, X: Data, settings: Settings) -> None:
    """Raise ValueError for an infinite C, a precomputed kernel, or X that is not a table."""
    if math.isinf(formulation.effective_C):
        raise ValueError(
            f"{settings.title} needs a finite C, since few centers seldom meet a hard margin. "
            "Lower C, or use the exact SVC or SVR."
        )
    if settings.kernel == "precomputed":
        raise ValueError(
            f"{settings.title} computes the kernel as it goes, so it takes no precomputed one. "
            "Pass the kernel as a function, or use the exact SVC or SVR."
        )
    if X.ndim != 2 and not takes_as_given(resolve_kernel(settings, 1.0)):
        raise ValueError(
            f"{settings.title} takes a table of numbers, and not strings or other objects. "
            "Use the exact SVC or SVR, or maxmargin.Nystroem and a linear model."
        )


def refuse_indefinite(kernel: Kernel, sample: Data) -> None:
    """Raise ValueError if the kernel matrix of `sample` is not positive semidefinite."""
    gram = matrix(lowered(kernel), sample, sample)
    with _blas.one_thread(gram.size):
        lowest, *_, highest = np.repeat(np.linalg.eigvalsh(gram), 2)
    if lowest < -_NEGATIVE * abs(highest):
        raise ValueError(
            f"{kernel!r} is not positive semidefinite on these rows (an eigenvalue is "
            f"{lowest:.3g}), so its centers span no Hilbert space. Use a valid kernel, or keep "
            "to the exact estimator."
        )


def centers_for(
    task: RowSource,
    X: Data,
    kernel: Kernel,
    count: int,
    seed: int,
    solve: Callable[[Task, Data, Control], Solution],
    control: Control,
    threads: int,
) -> tuple[Indices, bool]:
    """Return up to `count` rows as centers, and whether the deadline forced a poorer choice.

    `solve` fits a task to its rows exactly, under the given control.
    """
    if count >= task.lengths.sum():
        return task.sample(np.inf), False
    size = max(_SAMPLE_PER_CENTER * count, _LEAST_SAMPLE)
    rows = task.sample(size, least=int(_EVEN_FRACTION * size / len(task.lengths)), seed=seed)
    part, sample, random = task.on(rows), X[rows], np.random.default_rng(seed)
    tol = max(_ROUGH_TOL, _FRACTION_OF_SMOOTHING * task.formulation.loss_smoothing)
    rough = replace(control, tol=tol, max_iter=_STEPS_PER_ROW * len(rows))
    support = np.unique(solve(part, sample, rough).rows)
    is_hurried = control.out_of_time()
    selector = CenterSelector(lowered(kernel), sample, count, threads)
    for candidates in (support, np.setdiff1d(np.arange(len(rows)), support)):
        is_hurried |= not selector.add_from(random.permutation(candidates), control)
    # Where the kernel is zero on every candidate, any one will do.
    return np.sort(rows[selector.rows]) if len(selector.rows) else rows[:1], is_hurried


class CenterSelector:
    """A growing set of up to `count` rows of X, with the Cholesky factor of their kernel matrix."""

    def __init__(self, expression: Expression, X: Data, count: int, threads: int) -> None:
        self._expression, self._X, self._threads = expression, X, threads
        self._factor, self.rows = np.zeros((count, count)), np.empty(0, dtype=np.int64)

    def add_from(self, candidates: Indices, control: Control | None = None) -> bool:
        """Add centers from `candidates`, given in random order. Return False if time ran out."""
        for start in range(0, len(candidates), _BATCH):
            batch, lacking = candidates[start : start + _BATCH], len(self._factor) - len(self.rows)
            if not lacking or (len(self.rows) and control and control.out_of_time()):
                return not lacking
            # With few candidates left, a larger fraction of them is needed.
            needed = math.ceil(lacking * len(batch) / (len(candidates) - start))
            self._take(np.sort(batch), min(max(_TAKEN, needed), lacking))
        return True

    def _take(self, batch: Indices, count: int) -> None:
        """Add the best `count` rows of `batch` as centers, and extend the factor."""
        points, size = self._X[batch], len(self.rows)
        known: Floats = np.zeros((0, len(batch)))
        residual = matrix(self._expression, points, points, self._threads)
        least = LEAST_PIVOT * np.abs(residual.diagonal())
        if size:
            known = matrix(self._expression, self._X[self.rows], points, self._threads)
        with _blas.one_thread():
            if size:
                known = scipy.linalg.solve_triangular(self._factor[:size, :size], known, lower=True)
                residual -= known.T @ known
            taken, columns = _greedy_pivots(residual, least, count)
        new = slice(size, size + len(taken))
        self._factor[new, :size], self._factor[new, new] = known.T[taken], np.tril(columns[taken])
        self.rows = np.append(self.rows, batch[taken])


def _greedy_pivots(residual: Floats, least: Floats, count: int) -> tuple[list[int], Floats]:
    """Choose up to `count` Cholesky pivots, each the one that most lowers the residual's trace.

    Returns the pivots and their columns of the factor. A pivot's diagonal entry must exceed its
    entry of `least`.
    """
    unit = max(float(np.abs(residual).max()), 1e-300)  # so that no square overflows
    residual, least = residual / unit, least / unit
    taken: list[int] = []
    # What is left is `residual` less the products of the columns from `applied` on.
    columns, own, applied, trace = np.zeros((count, len(least))), residual.diagonal().copy(), 0, 0.0
    for at in range(count):
        if not (usable := own > least).any():
            break
        remainder = own[usable].sum()
        if not at or remainder < _LEAST_REMAINDER * trace:
            if at:
                residual -= columns[applied:at].T @ columns[applied:at]
                residual[taken] = residual[:, taken] = 0
            squares, applied, trace = np.vecdot(residual, residual), at, remainder
        explained = squares - (1 - _SELF_WEIGHT) * own**2
        divisors = own + _DUPLICATE_PENALTY * remainder / np.count_nonzero(usable)
        gains = np.divide(explained, divisors, out=np.full(len(own), -np.inf), where=usable)
        pivot, pending = int(gains.argmax()), columns[applied:at]
        column = residual[pivot] - pending[:, pivot] @ pending
        column[taken], column[pivot] = 0, own[pivot]
        columns[at] = column = column / math.sqrt(own[pivot])
        overlaps = residual @ column - (pending @ column) @ pending
        squares += column * (column * (column @ column) - 2 * overlaps)
        own -= column**2
        own[pivot] = 0
        taken.append(pivot)
    return taken, columns[: len(taken)].T * math.sqrt(unit)
