"""Which method takes the next step. Each is tried where it is cheap, and left when it is slow."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
from numpy.random import Generator
from scipy.linalg import solve_triangular

from maxmargin._types import Floats
from maxmargin.solver.control import Control
from maxmargin.solver.linear.descent import coordinate_descent
from maxmargin.solver.linear.design import Design, inner, largest
from maxmargin.solver.linear.interior_point import InteriorPoint
from maxmargin.solver.linear.losses import Box, Iterate, Loss
from maxmargin.solver.linear.newton import Newton
from maxmargin.solver.linear.sparse_newton import proximal_newton
from maxmargin.solver.linear.systems import MAX_DIRECT_SIZE, cholesky, direct_passes
from maxmargin.solver.problem import DualProblem

#: Coordinate descent stops at this share of `tol`. Its last passes are its cheapest.
_DESCENT_MARGIN = 0.25
_MAX_PASSES = 700
#: After this many Newton steps of under `_SHORT` of their length, C is approached gradually.
_MAX_SHORT_STEPS = 4
_SHORT = 0.2
_MAX_RUNGS = 25
_STEPS_PER_RUNG = 6


def origin(design: Design, loss: Loss) -> Iterate:
    w = np.zeros((design.n_features, *loss.target.shape[1:]))
    return Iterate(w, np.zeros_like(loss.target), np.inf)


def l2_objective(loss: Loss, w: Floats, scores: Floats) -> float:
    return inner(w, w) / 2 + loss.value(scores)


def l1_steps(design: Design, loss: Box, control: Control, random: Generator) -> Iterator[Iterate]:
    """The start, w = 0, and then the steps."""
    first_pull = largest(design.transposed_times(2 * loss.cost * loss.target))
    return _with_continuation(
        lambda loss, w: proximal_newton(design, loss, w, control, random),
        loss,
        origin(design, loss).w,
        stiffness=first_pull / 10,
        control=control,
    )


def l2_steps(design: Design, loss: Loss, control: Control, random: Generator) -> Iterator[Iterate]:
    """Coordinate descent, for about as long as a second-order method would take; then that."""
    w, beta, *_ = origin(design, loss)
    step_passes = direct_passes(design, w[0].size)
    if loss.smooth:
        budget = 0 if step_passes <= 10 else min(4 * step_passes, 100)
    else:
        budget = min(30 * (step_passes + 1), 300)
    goal = _DESCENT_MARGIN * control.tol
    steps, worst = coordinate_descent(design, loss, w, beta, goal, random), 0.0
    for passes, step in enumerate(islice(steps, _MAX_PASSES if budget else 0), start=1):
        yield step._replace(violation=step.violation / _DESCENT_MARGIN)
        # Where only conjugate gradients could take over, steady progress earns more passes.
        worst = max(worst, step.violation)
        steady = np.isinf(step_passes) and goal < step.violation < worst / 5 ** (passes / budget)
        if passes >= budget and not steady:
            break

    if budget and l2_objective(loss, w, design.times(w)) > loss.value(np.zeros_like(beta)):
        w = np.zeros_like(w)
    if design.n_rows <= min(design.n_features / 2, MAX_DIRECT_SIZE):
        for step in _in_row_space(design, loss, beta, control):
            yield step
            w, beta = step.w, step.beta
        # What is left is the rounding of X Xᵀ.
        newton = Newton(design, loss, w, control)
        yield from newton.smooth_steps() if loss.smooth else newton.proximal_steps(beta)
    else:
        yield from _second_order(design, loss, w, beta, control)


def _second_order(
    design: Design, loss: Loss, w: Floats, beta: Floats, control: Control
) -> Iterator[Iterate]:
    if isinstance(loss, Box) and loss.smooth:
        return _with_continuation(
            lambda loss, w: Newton(design, loss, w, control).smooth_steps(),
            loss,
            w,
            stiffness=inner(loss.cost, design.squared_row_norms) / design.n_rows,
            control=control,
        )
    if isinstance(loss, Box) and np.isfinite(direct_passes(design)):
        return _interior_steps(design, loss, control)
    return Newton(design, loss, w, control).proximal_steps(beta)


def _in_row_space(design: Design, loss: Loss, beta: Floats, control: Control) -> Iterator[Iterate]:
    """With X Xᵀ = RᵀR, wide data is the same problem as Rᵀ, which has one feature a row."""
    root = cholesky(design.transposed().gram(np.ones(design.n_features), control))
    square = Design(root.T, design.threads)
    for step in _second_order(square, loss, origin(square, loss).w, beta, control):
        combination = solve_triangular(root, step.w, check_finite=False)
        yield step._replace(w=design.transposed_times(combination))


def _interior_steps(design: Design, loss: Box, control: Control) -> Iterator[Iterate]:
    w, beta, *_ = origin(design, loss)
    rows = np.arange(design.n_rows)
    problem = DualProblem(rows, loss.target, loss.lower, loss.upper, beta, loss.epsilon)
    method = InteriorPoint(design, problem, np.ones_like(w), w, control)
    for gap in method.steps():
        beta = loss.repair(method.beta(method.point.distances[0]))
        yield _unfinished(Iterate(method.point.w, beta, gap), control)
    yield from Newton(design, loss, method.point.w, control).proximal_steps(method.snapped())


def _with_continuation(
    steps_for: Callable[[Box, Floats], Iterator[Iterate]],
    loss: Box,
    w: Floats,
    stiffness: float,
    control: Control,
) -> Iterator[Iterate]:
    """Newton's steps; if they are blocked, by way of costs that rise from cost / `stiffness`.

    Near the hard margin each step runs into a few new rows, and stops. The optimum for a smaller
    C already has most of the right ones.
    """
    short_steps = 0
    for step in steps_for(loss, w):
        yield step
        short_steps += step.length < _SHORT
        if short_steps == _MAX_SHORT_STEPS and step.violation > 100 * control.tol and stiffness > 1:
            break
    else:
        return
    w = np.zeros_like(w)
    for rung in range(int(min(np.log10(stiffness), _MAX_RUNGS)), 0, -1):
        steps = steps_for(replace(loss, cost=loss.cost / 10.0**rung), w)
        for step in islice(steps, _STEPS_PER_RUNG):
            yield _unfinished(step, control)
            if step.violation < 0.05:
                break
        w = step.w
    yield from steps_for(loss, w)


def _unfinished(step: Iterate, control: Control) -> Iterate:
    """The same, marked as not worth certifying."""
    return step._replace(violation=max(step.violation, 2 * control.tol))
