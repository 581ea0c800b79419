"""The certificate of a linear model, with the rounding of X w and Xᵀβ taken on the safe side.

On ordinary data, float64 errors are too small to matter. Where they could matter, as with
timestamps or fill values, both products are recomputed in extended precision.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import dense
from maxmargin._types import Floats
from maxmargin.optim.certificate import GAP_FACTOR, Certificate, is_optimal
from maxmargin.optim.design import Design, largest
from maxmargin.optim.losses import Loss, l1_penalty, l2_penalty, soft_threshold
from maxmargin.solvers.linear.proximal_newton import subgradient_violations

#: A violation under this may be removed by scaling w up slightly. A column of Xᵀβ whose rounding
#: error is under this needs no rebalancing.
_TINY_VIOLATION = 1e-6
#: A shortfall that exceeds `tol` by this many times its rounding error is real, so extended
#: precision would not remove it.
_ROUNDING_FACTOR = 10
#: The most columns that `_rebalanced` corrects. It makes a dense copy of them.
_MAX_REBALANCED = 16


class CertifiedWeights(NamedTuple):
    """A weight vector, its certificate, and about how much rounding adds to its `shortfall`."""

    w: Floats
    certificate: Certificate
    error: float


#: Maps (design, loss, w, β, whether to use extended precision) to the certified w.
Certifier: TypeAlias = Callable[[Design, Loss, Floats, Floats, bool], CertifiedWeights]


def meets(certificate: Certificate, tol: float) -> bool:
    """Return whether the certificate shows optimality within `tol`.

    An optimum of zero needs no allowance for rounding here: w is then zero and nothing is rounded.
    """
    objectives = certificate.primal_objective, certificate.dual_objective
    return bool(is_optimal(certificate.kkt_violation, *objectives, tol))


def shortfall(certificate: Certificate) -> float:
    """Return the smallest `tol` that the certificate would meet, or infinity if it holds NaN."""
    least = np.maximum(certificate.kkt_violation, certificate.relative_gap / GAP_FACTOR)
    return np.inf if np.isnan(least) else float(least)


def certify(
    certifier: Certifier, design: Design, loss: Loss, w: Floats, beta: Floats, tol: float
) -> tuple[Floats, Certificate]:
    """Return w, possibly rescaled, and its certificate.

    The certificate is computed in float64, and again in extended precision if rounding could
    explain why it misses `tol`.
    """
    certified = certifier(design, loss, w, beta, False)
    found = certified.certificate
    if not meets(found, tol) and shortfall(found) <= tol + _ROUNDING_FACTOR * certified.error:
        certified = certifier(design, loss, w, beta, True)
    return certified.w, certified.certificate


def certify_l2(
    design: Design, loss: Loss, w: Floats, beta: Floats, extended: bool
) -> CertifiedWeights:
    """Compute the certificate of w and β under the penalty ½‖w‖².

    The KKT conditions are that β agrees with the scores, and that w = Xᵀβ as far as float64 can
    tell.
    """
    scores, error = bounded_scores(design, w, extended)
    combination, slack, float64_slack = _bounded_combination(design, beta, extended)
    violation = max(loss.violation(scores, beta, error), 0.0)
    excess = soft_threshold(combination - w, float64_slack).astype(float)
    drift = largest(design.times(excess)) if excess.any() else 0.0
    primal = l2_penalty(w) + loss.value(scores, error)
    sizes = np.abs(combination) + slack
    dual = loss.gain(beta) - l2_penalty(sizes)
    rounding = _rounding_effect(loss, scores, error, primal) + float((sizes * slack).sum()) / max(
        primal, 1e-300
    )

    # At a large C, margins just under 1 make up most of the gap. Scaling w up removes them.
    if not loss.smooth and violation < _TINY_VIOLATION:
        scaled = w * (1 + 2 * violation)
        moved, error = bounded_scores(design, scaled, extended)
        lower = l2_penalty(scaled) + loss.value(moved, error)
        if lower - dual < (primal - dual) / 2:
            drift += largest(moved - scores)
            w, primal, violation = scaled, lower, max(loss.violation(moved, beta, error), 0.0)
    return CertifiedWeights(w, Certificate("optimal", violation + drift, primal, dual), rounding)


def certify_l1(
    design: Design, loss: Loss, w: Floats, beta: Floats, extended: bool
) -> CertifiedWeights:
    """Compute the certificate of w and β under the penalty ‖w‖₁.

    The dual maximizes gain(β) subject to ‖Xᵀβ‖∞ ≤ 1, so β is scaled to meet that constraint.
    """
    scores, error = bounded_scores(design, w, extended)
    correlation, slack, float64_slack = _bounded_combination(design, beta, extended)
    if extended:
        beta = _rebalanced(design, loss, w, beta, correlation, float64_slack)
        correlation, slack, _ = _bounded_combination(design, beta, extended)
    violations = [subgradient_violations(w, correlation + side) for side in (slack, -slack)]
    violation = max(largest(np.maximum(*violations)), loss.violation(scores, beta, error))
    primal = l1_penalty(w) + loss.value(scores, error)
    dual = loss.gain(beta / max(largest(np.abs(correlation) + slack), 1.0))
    certificate = Certificate("optimal", violation, primal, dual)
    return CertifiedWeights(
        w, certificate, max(_rounding_effect(loss, scores, error, primal), largest(slack))
    )


def _rebalanced(
    design: Design, loss: Loss, w: Floats, beta: Floats, correlation: Floats, noise: Floats
) -> Floats:
    """Refine β in extended precision, so that Xᵀβ is a subgradient of ‖w‖₁ in the largest columns.

    A large column magnifies the last digit of a float64 β. Changing β is safe, since any feasible β
    gives a valid bound. `correlation` is Xᵀβ, and `noise` its rounding error in float64.
    """
    miss = (np.where(w == 0, np.clip(correlation, -1, 1), np.sign(w)) - correlation).astype(float)
    columns = np.argsort(-noise, kind="stable")[:_MAX_REBALANCED]
    columns = columns[
        (noise[columns] > _TINY_VIOLATION) & (np.abs(miss[columns]) <= noise[columns])
    ]
    if not len(columns):
        return beta
    rows, norms = np.flatnonzero(beta), design.column_norms[columns]
    block = dense(design.matrix[:, columns][rows]) / norms
    wide: Any = beta.astype(np.longdouble)
    wide[rows] += np.linalg.lstsq(block.T, miss[columns] / norms, rcond=None)[0]
    return loss.repair(wide)


def _rounding_effect(loss: Loss, scores: Floats, error: Floats, primal: float) -> float:
    """Return how much the rounding of the scores can add to the violation or the relative gap."""
    added = loss.value(scores, error) - loss.value(scores)
    return max(largest(error), added / max(primal, 1e-300))


def bounded_scores(design: Design, w: Floats, extended: bool) -> tuple[Floats, Floats]:
    """Return X w and its rounding error: per row if `extended`, else one bound for all rows."""
    if not extended:
        terms = np.einsum("j,j...", design.column_norms, np.abs(w))
        return design.times(w), _summation_error(np.float64, design.n_features) * terms
    scores: Any = np.empty((design.n_rows, *w.shape[1:]), np.longdouble)
    terms, wide = np.empty(scores.shape), w.astype(np.longdouble)
    for rows in design.slices():
        block = design.matrix[rows]
        scores[rows], terms[rows] = block @ wide, Design(abs(block)).times(np.abs(w))
    return scores, _summation_error(np.longdouble, design.n_features) * terms


def _bounded_combination(
    design: Design, beta: Floats, extended: bool
) -> tuple[Floats, Floats, Floats]:
    """Return Xᵀβ, its rounding error, and the error that it would have in float64."""
    # By Cauchy–Schwarz, `terms` is at least Σᵢ |βᵢ xᵢ|. A huge row whose β is zero adds nothing.
    squares = np.square(beta, dtype=float).reshape(design.n_rows, -1).max(axis=1)
    terms = np.sqrt(design.n_rows * design.gram_diagonal(squares))
    terms = terms if beta.ndim == 1 else terms[:, None]
    chain = design.rows.chain_of_sum(design.n_features * beta[0].size)
    float64_slack = _summation_error(np.float64, design.n_rows, chain) * terms
    if not extended:
        return design.transposed_times(beta), float64_slack, float64_slack
    combination = _extended_combination(design, beta, terms)
    return combination, 2 * float(np.finfo(np.longdouble).eps) * terms, float64_slack


def _extended_combination(design: Design, beta: Floats, bound: Floats) -> Floats:
    """Return Xᵀβ in extended precision, with little more error than the rounding of its terms.

    `bound` must be at least Σᵢ |βᵢ xᵢ|. Each term is split at the last digit of a power of two
    above the bound, so that the leading parts add up exactly (Rump, Ogita and Oishi, 2008,
    "Accurate floating-point summation part I: faithful rounding").
    """
    grid = np.ldexp(np.longdouble(4), np.frexp(bound.ravel())[1])
    columns = beta.reshape(design.n_rows, -1).T.astype(np.longdouble)
    leading, trailing = np.zeros((2, len(columns), design.n_features), np.longdouble)
    for rows in design.slices():
        block = sp.coo_array(design.matrix[rows])
        power = grid[block.col]
        for k, column in enumerate(columns):
            terms = block.data * column[rows][block.row]
            heads = (terms + power) - power
            np.add.at(leading[k], block.col, heads)
            np.add.at(trailing[k], block.col, terms - heads)
    total: Any = (leading + trailing).T.reshape(design.n_features, *beta.shape[1:])
    return total


def _summation_error(dtype: Any, count: int, chain: int = 0) -> float:
    """Estimate the rounding error of a sum of `count` terms, relative to the sum of their sizes.

    The roundings of unequal terms accumulate as a random walk. Those of repeated rows add up, to
    about half of the worst case for the longest `chain` of additions.
    """
    return float(np.finfo(dtype).eps) * (4 + max(count**0.5, chain / 8))
