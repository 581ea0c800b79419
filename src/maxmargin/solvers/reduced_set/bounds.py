"""Bounds on the optimum over a basis, computed afresh in float64 from a model and multipliers.

Any model's objective is an upper bound. Any β in the box with Σβ = 0 gives the lower bound

    targetᵀβ − ε‖β‖₁ − ½ Σ ridgeᵢ βᵢ² − ½ ‖L⁻¹ K(centers, rows) β‖²

where L Lᵀ is the kernel matrix of the centers.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from maxmargin import _blas
from maxmargin._types import Data, Floats
from maxmargin.optim.certificate import Certificate, Status, gap_is_closed
from maxmargin.optim.feasible_points import bounds_of
from maxmargin.optim.losses import kkt_gains
from maxmargin.optim.problem import DualProblem, ProblemBatch, losses, worst_losses
from maxmargin.solvers.reduced_set.shard import Shard, Shards
from maxmargin.tiles.basis import Basis, BoundedProduct, Centers
from maxmargin.tiles.rounding import FLOAT64

#: A β that is inside its bound by at most this fraction counts as on it.
_ON_BOUND = 1e-12


class Bounds(NamedTuple):
    """An upper bound (`primal`) and a lower bound (`dual`) on the optimal objective."""

    primal: float
    dual: float
    #: The KKT violation: the furthest that a row's score is from the range that its β implies.
    violation: float
    #: The gap that rounding can leave around an optimum of zero, or 0 if that is ruled out.
    zero_rounding: float

    @property
    def gap(self) -> float:
        return self.primal - self.dual

    @property
    def relative_gap(self) -> float:
        return self.gap / self.primal if self.primal else 0.0

    def meets(self, tol: float) -> bool:
        return bool(gap_is_closed(self.primal, self.dual, tol, self.zero_rounding))

    def certificate(self, status: Status) -> Certificate:
        return Certificate(status, float(self.violation), float(self.primal), float(self.dual))


#: The bounds that hold when none were computed.
UNPROVEN = Bounds(np.inf, -np.inf, np.inf, 0.0)


class _BoundTerms(NamedTuple):
    """A shard's contributions to the bounds, which add up over the shards.

    For a batch, each field but the last has a first axis for the problems.
    """

    loss: Any
    loss_error: Any
    #: targetᵀβ − ε‖β‖₁ − ½ Σ ridgeᵢ βᵢ²
    linear: Any
    #: K(centers, rows) β
    k_beta: Floats
    k_beta_error: Floats
    #: Each shard's KKT violation. Adding the lists joins them.
    violations: list[Any]


def compute_bounds(shards: Shards, basis: Basis, point: Floats) -> Bounds:
    """Compute the bounds from `point` and the shards' β, with rounding on the safe side."""
    factors = _balancing_factors(*shards.each(_sum_by_sign))
    terms = shards.each(_bound_terms, point, factors)
    return Bounds(*_bounds_from(terms, basis, point[:-1]).tolist())


def compute_batch_bounds(
    batch: ProblemBatch, X: Data, basis: Basis, points: Floats
) -> list[Bounds]:
    """Do as `compute_bounds` for many small problems, whose starts are their β."""
    problem, segments = batch
    unscaled = problem.start
    sums = segments.sum([np.maximum(unscaled, 0), np.maximum(-unscaled, 0)])
    beta = unscaled * np.where(unscaled > 0, *segments.spread(_balancing_factors(*sums)))
    used, rows = np.unique(problem.rows, return_inverse=True)
    parts = map(slice, segments.edges[:-1].tolist(), segments.edges[1:].tolist())
    operands = ((rows[part], c, beta[part]) for part, c in zip(parts, points[:, :-1], strict=True))
    scores, k_beta = zip(*basis.both(X[used], operands), strict=True)
    joined, intercepts = BoundedProduct(*np.hstack(scores)), segments.spread(points[:, -1])
    *added, gains = _row_terms(problem, beta, joined, intercepts)
    (loss, loss_error, linear), (values, errors) = segments.sum(added), np.stack(k_beta, axis=1)
    terms = _BoundTerms(loss, loss_error, linear, values, errors, [segments.max(gains)])
    return list(map(Bounds, *_bounds_from(terms, basis, points[:, :-1]).tolist()))


def _balancing_factors(positive: Any, negative: Any) -> Floats:
    """Return a factor for each sign of β, which scales the larger of their sums to the other."""
    sums = np.array([positive, negative], dtype=float)
    return np.divide(sums.min(axis=0), sums, out=np.zeros_like(sums), where=sums > 0)


def _bounds_from(terms: _BoundTerms, basis: Basis, c: Floats) -> Floats:
    """Return the fields of `Bounds` for the centers' coefficients c, or for each row of c."""
    with _blas.one_thread(max(basis.factor.size, c.size)):
        values = (basis.gram @ c.T).T
        squared_norm = np.vecdot(c, values)
        size = np.vecdot(np.abs(c) @ basis.absolute_gram, np.abs(c))
    # With w = Lᵀc and v = L⁻¹ K(centers, rows) β, use ‖v‖² = ‖w‖² − 2⟨w, w − v⟩ + ‖w − v‖². Then
    # L⁻¹ magnifies the rounding of a small term only.
    mismatch = values - terms.k_beta
    mismatch_error = terms.k_beta_error + FLOAT64 * np.abs(terms.k_beta)
    distance = np.linalg.norm(basis.whitened(mismatch.T), axis=0)
    distance_bound = distance + (basis.sensitivity * mismatch_error).sum(axis=-1)
    rounding = 8 * FLOAT64 * size + (np.abs(c) * mismatch_error).sum(axis=-1)
    primal = squared_norm / 2 + terms.loss + terms.loss_error + rounding
    dual = terms.linear - squared_norm / 2 + (c * mismatch).sum(axis=-1) - distance_bound**2 / 2
    dual = np.maximum(dual - rounding, 0)  # β = 0 is feasible too
    # The optimum is zero only if a constant fits every row.
    zero_rounding = np.where(c.any(axis=-1), 0.0, 4 * terms.loss_error)
    return np.array([primal, dual, np.max(terms.violations, axis=0).clip(0), zero_rounding])


class _SumsBySign(NamedTuple):
    positive: float
    negative: float


def _sum_by_sign(shard: Shard, basis: Centers) -> tuple[Shard, _SumsBySign]:
    """Report the sum of the shard's positive β, and the size of the sum of its negative β."""
    beta = shard.problem.start
    return shard, _SumsBySign(np.maximum(beta, 0).sum(), -np.minimum(beta, 0).sum())


def _bound_terms(
    shard: Shard, basis: Centers, point: Floats, factors: Floats
) -> tuple[Shard, _BoundTerms]:
    """Report the shard's terms of the bounds. `factors` scale β's positive and negative entries."""
    problem = shard.problem
    beta = problem.start * np.where(problem.start > 0, *factors)
    operands = np.arange(len(beta)), point[:-1], beta
    ((scores, k_beta),) = basis.both(shard.X[problem.rows], [operands])
    loss, error, linear, gains = _row_terms(problem, beta, scores, point[-1])
    violation = gains.max(initial=0.0)
    return shard, _BoundTerms(loss.sum(), error.sum(), linear.sum(), *k_beta, [violation])


def _row_terms(
    problem: DualProblem, beta: Floats, scores: BoundedProduct, intercept: Any
) -> tuple[Floats, Floats, Floats, Floats]:
    """Return each row's loss, the error of that, its linear term, and its KKT violation.

    `beta` is the problem's start, scaled to a sum of zero. The violation is that of the start.
    """
    residual = problem.target - (scores.values + intercept)
    error = scores.error + 2 * FLOAT64 * np.add(np.abs(problem.target), abs(intercept), dtype=float)
    loss = losses(problem, residual)
    loss_error = worst_losses(problem, residual, error) - loss
    linear = problem.target * beta - problem.epsilon * np.abs(beta)

    snapped, near = problem.start, np.multiply(_ON_BOUND, bounds_of(problem), dtype=float)
    for bound in (problem.lower, problem.upper):
        snapped = np.where(np.abs(problem.start - bound) <= near, bound, snapped)
    if problem.smoothing:
        ridge = problem.ridge
        linear, residual = linear - ridge * beta * beta / 2, residual - ridge * snapped
    return loss, loss_error, linear, kkt_gains(problem, residual, snapped)
