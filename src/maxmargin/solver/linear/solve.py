"""Chooses the methods for a linear problem, and stops when their answer is certified."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from maxmargin._types import Floats
from maxmargin.solver.certificate import GAP_FACTOR, Certificate
from maxmargin.solver.control import Control
from maxmargin.solver.linear.descent import coordinate_descent
from maxmargin.solver.linear.design import Design, inner, largest
from maxmargin.solver.linear.interior_point import InteriorPoint
from maxmargin.solver.linear.losses import Box, Iterate, Loss
from maxmargin.solver.linear.newton import Newton
from maxmargin.solver.linear.sparse_newton import proximal_newton, subgradient_violations
from maxmargin.solver.linear.systems import direct_passes
from maxmargin.solver.problem import DualProblem

#: Coordinate descent stops at this share of `tol`. Its last passes are its cheapest.
_DESCENT_MARGIN = 0.25
#: The sharpness of the proximal method that finishes an interior point.
_FINISHING_SHARPNESS = 1e3


class Solution(NamedTuple):
    w: Floats
    certificate: Certificate
    iterations: int


def solve_l2(design: Design, loss: Loss, control: Control, seed: int) -> Solution:
    """minimise  ½‖w‖² + loss(X w)."""
    steps = _l2_steps(design, loss, control, np.random.default_rng(seed))
    return _run(_origin(design, loss), steps, partial(_certify_l2, design, loss), control)


def solve_l1(design: Design, loss: Box, control: Control, seed: int) -> Solution:
    """minimise  ‖w‖₁ + loss(X w), for a squared loss."""
    steps = proximal_newton(design, loss, control, np.random.default_rng(seed))
    return _run(next(steps), steps, partial(_certify_l1, design, loss), control)


def _origin(design: Design, loss: Loss) -> Iterate:
    w = np.zeros((design.n_features, *loss.target.shape[1:]))
    return Iterate(w, np.zeros_like(loss.target), np.inf)


# Overflow ends the run, and shows in the certificate.
@np.errstate(all="ignore")
def _run(
    iterate: Iterate,
    steps: Iterator[Iterate],
    certify: Callable[[Floats, Floats], Certificate],
    control: Control,
) -> Solution:
    iterations, ended = 0, False
    while True:
        limit = "stalled" if ended else control.limit_reached(iterations)
        if limit or iterate.violation <= control.tol:
            proof = certify(iterate.w, iterate.beta)
            if (
                proof.kkt_violation <= control.tol
                and proof.relative_gap <= GAP_FACTOR * control.tol
            ):
                return Solution(iterate.w, proof, iterations)
            if limit:
                return Solution(iterate.w, replace(proof, status=limit), iterations)
        following = next(steps, None)
        if following is None or np.isnan(following.violation):
            ended = True
        else:
            iterate, iterations = following, iterations + 1
            control.report(iterations, iterate.violation)


def _l2_steps(
    design: Design, loss: Loss, control: Control, random: np.random.Generator
) -> Iterator[Iterate]:
    """Coordinate descent, for about as long as a second-order method would take; then that."""
    w, beta, _ = _origin(design, loss)
    step_passes = direct_passes(design, w[0].size)
    if loss.smooth:
        budget = 0 if step_passes <= 10 else min(4 * step_passes, 100)
    else:
        budget = min(30 * (step_passes + 1), 300)
    goal = _DESCENT_MARGIN * control.tol
    for step in islice(coordinate_descent(design, loss, w, beta, goal, random), int(budget)):
        yield step._replace(violation=step.violation / _DESCENT_MARGIN)

    if budget and _primal(loss, w, design.times(w)) > loss.value(np.zeros_like(beta)):
        w = np.zeros_like(w)
    if loss.smooth:
        yield from Newton(design, loss, w, control).smooth_steps()
    elif isinstance(loss, Box) and np.isfinite(step_passes):
        yield from _interior_steps(design, loss, control)
    else:
        yield from Newton(design, loss, w, control).proximal_steps(beta, 1.0)


def _interior_steps(design: Design, loss: Box, control: Control) -> Iterator[Iterate]:
    w, beta, _ = _origin(design, loss)
    rows = np.arange(design.n_rows)
    problem = DualProblem(rows, loss.target, loss.lower, loss.upper, beta, loss.epsilon)
    method = InteriorPoint(design, problem, np.ones_like(w), w, control)
    for gap in method.steps():
        beta = loss.repair(method.beta(method.point.distances[0]))
        # No β is on its bound yet, so there is no use in certifying it.
        yield Iterate(method.point.w, beta, max(gap, 2 * control.tol))
    newton = Newton(design, loss, method.point.w, control)
    yield from newton.proximal_steps(method.snapped(), _FINISHING_SHARPNESS)


def _primal(loss: Loss, w: Floats, scores: Floats) -> float:
    return inner(w, w) / 2 + loss.value(scores)


def _certify_l2(design: Design, loss: Loss, w: Floats, beta: Floats) -> Certificate:
    """The conditions are that β suits the scores, and that w = Xᵀβ as far as float64 can tell."""
    scores, combination = design.times(w), design.transposed_times(beta)
    violation = max(loss.violation(scores, beta), 0.0)
    rounding = design.rounding(beta)
    excess = combination - w - np.clip(combination - w, -rounding, rounding)
    if excess.any():
        violation += largest(design.times(excess))
    dual = loss.gain(beta) - inner(combination, combination) / 2
    return Certificate("optimal", violation, _primal(loss, w, scores), dual)


def _certify_l1(design: Design, loss: Box, w: Floats, beta: Floats) -> Certificate:
    """The dual is to maximise gain(β) subject to ‖Xᵀβ‖∞ ≤ 1, so β is scaled to meet that."""
    pull = design.transposed_times(beta)
    return Certificate(
        "optimal",
        largest(subgradient_violations(w, pull)),
        float(np.abs(w).sum()) + loss.value(design.times(w)),
        loss.gain(beta / max(largest(pull), 1.0)),
    )
