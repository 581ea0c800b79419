"""The dual quadratic program that every kernel SVM poses, in signed coefficients β.

`optim.duals` writes each formulation in this form. Small problems are joined in a `ProblemBatch`,
and a β is stored or sent as a `SparseBeta`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from maxmargin._arrays import Segments
from maxmargin._types import Floats, Indices, record

#: What the multipliers of the equality constraints mean, and so how the model is read from β.
#:
#: - "soft": the intercept b, as the free variables determine it.
#: - "hard": b, midway between the classes. The box is unbounded.
#: - "hard-tube": b, midway between the largest errors of each sign. The box is unbounded.
#: - "novelty": b, placed so that only rows at their upper bound score below zero.
#: - "nu-margin": b ∓ ρ for the two signs. The model is divided by the margin ρ.
#: - "nu-tube": b ± ε for the two signs.
Kind = Literal["soft", "hard", "hard-tube", "novelty", "nu-margin", "nu-tube"]
#: The ν formulations, which fix the sum of each sign of β, and so have two groups of variables.
SPLIT_KINDS = ("nu-margin", "nu-tube")
#: The formulations with C = ∞.
HARD_KINDS = ("hard", "hard-tube")


@record()
class DualProblem:
    """The dual of an SVM, with a feasible starting point.

        maximize  targetᵀβ − ε‖β‖₁ − ½ βᵀKβ − ½ Σ ridgeᵢ βᵢ²
        over  lower ≤ β ≤ upper,  with Σβ as in `start`

    Variable i belongs to row ``rows[i]`` of the data, and the model is Σ βᵢ K(xᵢ, ·) + b. In
    LIBSVM's terms β is yα for classes, and α − α* in regression. The box contains zero. The ridge
    is zero unless the loss is smoothed, and is no part of the residuals, which are target − Kβ.

    A group is a set of variables whose sum is fixed. A `split` problem has two: each variable has
    one sign, and each sign is a group.

    Joint folds are several problems on the same rows. Each array but `rows` then has a row for each
    problem.
    """

    rows: Indices
    target: Floats
    lower: Floats
    upper: Floats
    start: Floats
    epsilon: float = 0.0
    kind: Kind = "soft"
    #: The slack up to which the loss is quadratic. Only the kind "soft" has any.
    smoothing: float = 0.0

    @property
    def size(self) -> int:
        return len(self.rows)

    @property
    def split(self) -> bool:
        """Whether the sum of each sign of β is fixed, as in the ν formulations."""
        return self.kind in SPLIT_KINDS

    @property
    def is_sphere(self) -> bool:
        """Whether it is SVDD's problem, the novelty detector that has targets."""
        return self.kind == "novelty" and bool(np.count_nonzero(self.target))

    @property
    def total(self) -> float:
        """The value of Σβ. It is zero except in a novelty detector."""
        return float(self.start.sum(dtype=np.longdouble)) if self.kind == "novelty" else 0.0

    @property
    def ridge(self) -> Floats:
        """What the smoothing adds to K's diagonal: itself over each variable's bound, if any."""
        bound = np.maximum(self.upper, -self.lower, dtype=float)
        return np.divide(self.smoothing, bound, out=np.zeros_like(bound), where=bound > 0)

    def groups(self) -> list[np.ndarray]:
        """Return a mask for each set of variables whose sum is fixed."""
        positive = self.upper > 0
        return [positive, ~positive] if self.split else [np.ones_like(positive)]

    def take(self, variables: Indices) -> DualProblem:
        """Return the problem in these variables alone, in this order."""
        return replace(
            self,
            rows=self.rows[variables],
            target=self.target.take(variables, axis=-1),
            lower=self.lower.take(variables, axis=-1),
            upper=self.upper.take(variables, axis=-1),
            start=self.start.take(variables, axis=-1),
        )


def joint_problem(problems: Sequence[DualProblem]) -> DualProblem:
    """Join problems that differ only in targets, boxes and starts, as rows of 2-D arrays."""
    target, lower, upper, start = np.stack(
        [[each.target, each.lower, each.upper, each.start] for each in problems], axis=1
    )
    return replace(problems[0], target=target, lower=lower, upper=upper, start=start)


def huber(slack: Floats, smoothing: float) -> Floats:
    """Return each slack's cost: s² / (2 smoothing) up to `smoothing`, then s − smoothing / 2."""
    if not smoothing:
        return slack
    quadratic = np.minimum(slack, smoothing)
    return quadratic / smoothing * (slack - quadratic / 2)


def losses(problem: DualProblem, residual: Floats) -> Floats:
    """Return each variable's term of the primal loss. `residual` is its target less its score."""
    above, below = (
        huber(np.maximum(miss - problem.epsilon, 0), problem.smoothing)
        for miss in (residual, -residual)
    )
    return problem.upper * above - problem.lower * below


def worst_losses(problem: DualProblem, residual: Floats, error: Floats) -> Floats:
    """Return the largest `losses` for any residuals within `error` of these."""
    return np.maximum(losses(problem, residual + error), losses(problem, residual - error))


def nonzero_columns(values: np.ndarray) -> Indices:
    """Return the indices of the variables that are non-zero, in any row if `values` is 2-D."""
    # NumPy searches booleans many times faster than floats.
    is_set = values.astype(bool, copy=False) if values.ndim == 1 else values.any(axis=0)
    return np.asarray(is_set).nonzero()[0]


def net_by_row(problem: DualProblem, amounts: Floats) -> tuple[Indices, Floats]:
    """Sum the variables' amounts by data row. Return the rows whose sum is not zero, and the sums.

    Only ν-regression has two variables on a row.
    """
    rows = problem.rows
    if problem.kind == "nu-tube":
        rows, row_of = np.unique(rows, return_inverse=True)
        amounts = np.bincount(row_of, amounts).astype(np.float64)
    nonzero = nonzero_columns(amounts)
    return rows[nonzero], amounts.take(nonzero, axis=-1)


class ProblemBatch(NamedTuple):
    """Problems of one kind, ε and smoothing, end to end. `segments` marks each one's variables."""

    joined: DualProblem
    segments: Segments

    @classmethod
    def single(cls, problem: DualProblem) -> ProblemBatch:
        return cls(problem, Segments.single(problem.size))

    @classmethod
    def repeated(cls, problem: DualProblem, targets: Floats) -> ProblemBatch:
        """Return the batch that has the problem once for each row of `targets`."""
        count, names = len(targets), ("rows", "lower", "upper", "start")
        arrays: dict[str, Any] = {name: np.tile(getattr(problem, name), count) for name in names}
        joined = replace(problem, target=targets.ravel(), **arrays)
        return cls(joined, Segments(problem.size * np.arange(count + 1)))

    def net_by_row(self) -> tuple[Indices, Floats, Indices]:
        """Do as the function `net_by_row` for each problem's start, and count each one's rows."""
        rows, beta, edges = self.joined.rows, self.joined.start, self.segments.edges
        if self.joined.kind == "nu-tube":  # whose problems all have α, then α*, on the same rows
            shape = len(self.segments), 2, -1
            rows, halves = rows.reshape(shape)[:, 0].ravel(), beta.reshape(shape)
            beta = (halves[:, 0] + halves[:, 1]).ravel()
            edges = edges // 2
        support = beta.nonzero()[0]
        if len(edges) == 2:
            return rows[support], beta[support], np.array([len(support)])
        ends = support.searchsorted(edges)
        return rows[support], beta[support], ends[1:] - ends[:-1]

    def problems(self) -> Iterator[DualProblem]:
        return map(self.problem, range(len(self.segments)))

    def problem(self, at: int) -> DualProblem:
        return self.joined.take(np.arange(*self.segments.edges[at : at + 2]))

    def starting_at(self, beta: Floats) -> ProblemBatch:
        fields: dict[str, Any] = {**vars(self.joined), "start": beta}  # quicker than `replace`
        return ProblemBatch(DualProblem(**fields), self.segments)

    def first(self, count: int) -> ProblemBatch:
        """Return the batch of the first `count` problems."""
        if count == len(self.segments):
            return self
        edges = self.segments.edges[: count + 1]
        return ProblemBatch(self.joined.take(np.arange(edges[-1])), Segments(edges))


def variable_names(problem: DualProblem, numbers: Indices | None = None) -> Indices:
    """Return an id for each variable: twice its row, plus one if it cannot be positive.

    If the problem is on a part of the data, `numbers` has the number of each row in the whole.
    """
    rows = problem.rows if numbers is None else numbers[problem.rows]
    return 2 * rows.astype(np.int64) + (problem.upper <= 0)


class SparseBeta(NamedTuple):
    """The non-zeros of β, keyed by `variable_names`."""

    names: Indices
    values: Floats

    @classmethod
    def of(cls, names: Indices, beta: Floats) -> SparseBeta:
        nonzero = np.flatnonzero(beta)
        return cls(names[nonzero], beta[nonzero])

    @classmethod
    def by_sign(cls, rows: Indices, coefficients: Floats) -> SparseBeta:
        """Give each row's coefficient to both of its ids, and leave the bounds to pick one."""
        names = 2 * rows.astype(np.int64)
        return cls(np.r_[names, names + 1], np.tile(coefficients, 2))

    def at(self, names: Indices) -> Floats:
        """Return the values of these variables, with zero for those that are absent."""
        beta = np.zeros(len(names))
        _, wanted, held = np.intersect1d(names, self.names, return_indices=True)
        beta[wanted] = self.values[held]
        return beta
