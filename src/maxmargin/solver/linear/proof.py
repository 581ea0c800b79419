"""The certificate of a linear model, with the rounding of X w and Xᵀβ taken on the safe side.

On ordinary data float64 leaves errors too small to matter. Where they could, as with timestamps
or fill values, both products are taken again in extended precision.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from maxmargin._types import Floats
from maxmargin.solver.certificate import GAP_FACTOR, Certificate
from maxmargin.solver.linear.design import Design, inner, largest
from maxmargin.solver.linear.losses import Loss
from maxmargin.solver.linear.sparse_newton import subgradient_violations

#: A violation under this may be cured by stretching w.
_HAIR = 1e-6
#: A violation of more than this many times its rounding error is real.
_REAL = 10


class Proof(NamedTuple):
    """A model, its certificate, and the most that rounding has added to the violation."""

    w: Floats
    certificate: Certificate
    error: float


#: (design, loss, w, β, whether in extended precision) → proof
Prover: TypeAlias = Callable[[Design, Loss, Floats, Floats, bool], Proof]


def shortfall(certificate: Certificate) -> float:
    """The least `tol` at which this is optimal. NaN is at none."""
    least = np.maximum(certificate.kkt_violation, certificate.relative_gap / GAP_FACTOR)
    return np.inf if np.isnan(least) else float(least)


def certify(
    prove: Prover, design: Design, loss: Loss, w: Floats, beta: Floats, tol: float
) -> tuple[Floats, Certificate]:
    proof = prove(design, loss, w, beta, False)
    in_doubt = proof.certificate.kkt_violation <= max(tol, _REAL * proof.error)
    if in_doubt and shortfall(proof.certificate) > tol:
        proof = prove(design, loss, w, beta, True)
    return proof.w, proof.certificate


def prove_l2(design: Design, loss: Loss, w: Floats, beta: Floats, extended: bool) -> Proof:
    """The conditions are that β suits the scores, and that w = Xᵀβ as far as float64 can tell."""
    scores, error = bounded_scores(design, w, extended)
    combination, slack, float64_slack = _bounded_combination(design, beta, extended)
    violation = max(loss.violation(scores, beta, error), 0.0)
    excess = _beyond(combination - w, float64_slack).astype(float)
    drift = largest(design.times(excess)) if excess.any() else 0.0
    primal = inner(w, w) / 2 + loss.value(scores, error)
    sizes = np.abs(combination) + slack
    dual = loss.gain(beta) - inner(sizes, sizes) / 2

    # At a large C, margins a hair under 1 make up most of the gap. Stretching w removes them.
    if not loss.smooth and violation < _HAIR:
        stretched = w * (1 + 2 * violation)
        moved, error = bounded_scores(design, stretched, extended)
        lower = inner(stretched, stretched) / 2 + loss.value(moved, error)
        if lower - dual < (primal - dual) / 2:
            drift += largest(moved - scores)
            w, primal, violation = stretched, lower, max(loss.violation(moved, beta, error), 0.0)
    return Proof(w, Certificate("optimal", violation + drift, primal, dual), largest(error))


def prove_l1(design: Design, loss: Loss, w: Floats, beta: Floats, extended: bool) -> Proof:
    """The dual is to maximise gain(β) subject to ‖Xᵀβ‖∞ ≤ 1, so β is scaled to meet that."""
    scores, error = bounded_scores(design, w, extended)
    pull, slack, _ = _bounded_combination(design, beta, extended)
    violations = [subgradient_violations(w, pull + side) for side in (slack, -slack)]
    violation = max(largest(np.maximum(*violations)), loss.violation(scores, beta, error))
    primal = float(np.abs(w).sum()) + loss.value(scores, error)
    dual = loss.gain(beta / max(largest(np.abs(pull) + slack), 1.0))
    certificate = Certificate("optimal", violation, primal, dual)
    return Proof(w, certificate, max(largest(error), largest(slack)))


def bounded_scores(design: Design, w: Floats, extended: bool) -> tuple[Floats, Floats]:
    """X w, and its rounding error: for each row, or in float64 one that holds for all."""
    if not extended:
        terms = np.einsum("j,j...", design.column_norms, np.abs(w))
        return design.times(w), _unit(np.float64, design.n_features) * terms
    scores: Any = np.empty((design.n_rows, *w.shape[1:]), np.longdouble)
    terms, wide = np.empty(scores.shape), w.astype(np.longdouble)
    for rows in design.slices():
        block = design.matrix[rows]
        scores[rows], terms[rows] = block @ wide, Design(abs(block)).times(np.abs(w))
    return scores, _unit(np.longdouble, design.n_features) * terms


def _bounded_combination(
    design: Design, beta: Floats, extended: bool
) -> tuple[Floats, Floats, Floats]:
    """Xᵀβ, its rounding error, and the error that float64 would leave."""
    # By Cauchy and Schwarz, this is at least Σᵢ |βᵢ xᵢ|. A huge row whose β is zero adds nothing.
    squares = np.square(beta).reshape(design.n_rows, -1).max(axis=1)
    terms = np.sqrt(design.n_rows * design.gram_diagonal(squares))
    terms = terms if beta.ndim == 1 else terms[:, None]
    float64_slack = _unit(np.float64, design.n_rows) * terms
    if not extended:
        return design.transposed_times(beta), float64_slack, float64_slack
    wide = beta.astype(np.longdouble)
    combination: Any = sum(design.matrix[rows].T @ wide[rows] for rows in design.slices())
    return combination, _unit(np.longdouble, design.n_rows) * terms, float64_slack


def _unit(dtype: Any, count: int) -> float:
    """The error of a sum of `count` terms, as a share of their sizes. Roundings add as a walk."""
    return float(np.finfo(dtype).eps) * (4 + count**0.5)


def _beyond(values: Floats, allowance: Floats) -> Floats:
    return np.maximum(values - allowance, 0) + np.minimum(values + allowance, 0)
