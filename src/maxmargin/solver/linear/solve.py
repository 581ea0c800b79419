"""Runs the methods on a linear problem, and stops when their answer is certified."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from maxmargin import _blas
from maxmargin._types import Floats
from maxmargin.solver.certificate import GAP_FACTOR, Certificate
from maxmargin.solver.control import Control
from maxmargin.solver.linear.design import Design, inner, largest
from maxmargin.solver.linear.losses import Box, Iterate, Loss
from maxmargin.solver.linear.sparse_newton import subgradient_violations
from maxmargin.solver.linear.strategy import l1_steps, l2_objective, l2_steps, origin

#: Under this violation every iterate is certified: rounding may make the later ones worse.
_NEAR = 1e-6


class Solution(NamedTuple):
    w: Floats
    certificate: Certificate
    iterations: int


def solve_l2(design: Design, loss: Loss, control: Control, seed: int) -> Solution:
    """minimise  ½‖w‖² + loss(X w)."""
    steps = l2_steps(design, loss, control, np.random.default_rng(seed))
    with _blas.one_thread(_largest_matrix(design, loss)):
        return _run(origin(design, loss), steps, partial(_certify_l2, design, loss), control)


def solve_l1(design: Design, loss: Box, control: Control, seed: int) -> Solution:
    """minimise  ‖w‖₁ + loss(X w), for a squared loss."""
    steps = l1_steps(design, loss, control, np.random.default_rng(seed))
    with _blas.one_thread(_largest_matrix(design, loss)):
        return _run(next(steps), steps, partial(_certify_l1, design, loss), control)


def _largest_matrix(design: Design, loss: Loss) -> int:
    """The entries of X or of the Hessian, whichever has more."""
    return max(design.n_rows * design.n_features, origin(design, loss).w.size ** 2)


# Overflow ends the run, and shows in the certificate.
@np.errstate(all="ignore")
def _run(
    iterate: Iterate,
    steps: Iterator[Iterate],
    certify: Callable[[Floats, Floats], tuple[Floats, Certificate]],
    control: Control,
) -> Solution:
    iterations, ended, closest = 0, False, None
    while True:
        limit = "stalled" if ended else control.limit_reached(iterations)
        if limit or iterate.violation <= max(control.tol, _NEAR):
            w, proof = certify(iterate.w, iterate.beta)
            if _shortfall(proof) <= control.tol:
                return Solution(w, proof, iterations)
            if closest is None or _shortfall(proof) < _shortfall(closest.certificate):
                closest = Solution(w.copy(), proof, iterations)
            if limit:
                return Solution(closest.w, replace(closest.certificate, status=limit), iterations)
        following = next(steps, None)
        if following is None or np.isnan(following.violation):
            ended = True
        else:
            iterate, iterations = following, iterations + 1
            control.report(iterations, iterate.violation)


def _shortfall(proof: Certificate) -> float:
    """The least `tol` at which this is optimal. NaN is at none."""
    return float(np.maximum(proof.kkt_violation, proof.relative_gap / GAP_FACTOR))


def _certify_l2(design: Design, loss: Loss, w: Floats, beta: Floats) -> tuple[Floats, Certificate]:
    """The conditions are that β suits the scores, and that w = Xᵀβ as far as float64 can tell."""
    scores, combination = design.times(w), design.transposed_times(beta)
    violation = max(loss.violation(scores, beta), 0.0)
    excess = _beyond(combination - w, design.rounding(beta))
    drift = largest(design.times(excess)) if excess.any() else 0.0
    primal = l2_objective(loss, w, scores)
    dual = loss.gain(beta) - inner(combination, combination) / 2

    # At a large C, margins a hair under 1 make up most of the gap. Stretching w removes them.
    if not loss.smooth and violation < _NEAR:
        stretched = w * (1 + 2 * violation)
        moved = design.times(stretched)
        if (lower := l2_objective(loss, stretched, moved)) - dual < (primal - dual) / 2:
            drift += largest(moved - scores)
            w, primal, violation = stretched, lower, max(loss.violation(moved, beta), 0.0)
    return w, Certificate("optimal", violation + drift, primal, dual)


def _certify_l1(design: Design, loss: Box, w: Floats, beta: Floats) -> tuple[Floats, Certificate]:
    """The dual is to maximise gain(β) subject to ‖Xᵀβ‖∞ ≤ 1, so β is scaled to meet that."""
    scores, pull = design.times(w), design.transposed_times(beta)
    violation = max(largest(subgradient_violations(w, pull)), loss.violation(scores, beta))
    primal = float(np.abs(w).sum()) + loss.value(scores)
    return w, Certificate("optimal", violation, primal, loss.gain(beta / max(largest(pull), 1.0)))


def _beyond(values: Floats, allowance: Floats) -> Floats:
    return np.maximum(values - allowance, 0) + np.minimum(values + allowance, 0)
