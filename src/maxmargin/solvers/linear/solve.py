"""Solves one linear problem: chooses the method for each stage, and stops once it is certified.

Each method is tried where it is cheap, and abandoned when it proves slow.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import scipy
from numpy.random import Generator

from maxmargin import _blas
from maxmargin._types import Floats
from maxmargin.optim.certificate import Certificate
from maxmargin.optim.control import Control
from maxmargin.optim.design import Design, inner, largest
from maxmargin.optim.fallback import better_weights
from maxmargin.optim.losses import Box, Iterate, Loss, is_free, l1_penalty, l2_penalty
from maxmargin.optim.newton_step import MAX_DIRECT_SIZE, cholesky, direct_passes
from maxmargin.optim.problem import DualProblem
from maxmargin.solvers.linear.bounds import (
    bounded_scores,
    certify,
    certify_l1,
    certify_l2,
    meets,
    shortfall,
)
from maxmargin.solvers.linear.coordinate_descent import FreeRows, coordinate_descent
from maxmargin.solvers.linear.interior_point import InteriorPoint
from maxmargin.solvers.linear.newton import CHEAP_PASSES, PrimalNewton
from maxmargin.solvers.linear.proximal_newton import proximal_newton

#: Under this violation every iterate is checked, since rounding may make the later ones worse.
_NEAR = 1e-6

#: Coordinate descent aims at this fraction of `tol`, since its last passes are its cheapest.
_DESCENT_MARGIN = 0.25
#: Coordinate descent gives way after this many passes, however steady its progress.
_MAX_PASSES = 700
#: The passes between two Newton steps on the free rows. The first comes after two periods, within
#: which easy data is solved.
_FREE_ROWS_PERIOD = 12
#: Those steps give way once they have cost as much as this many factorizations.
_FREE_ROWS_FACTORIZATIONS = 8
#: The augmented Lagrangian seldom needs more steps than this. They cost about as much as one
#: interior-point solve.
_MAX_PROXIMAL_STEPS = 150
#: With this fraction of the rows at a kink, its steps cost nearly as much as an interior point's,
#: and it takes several times as many.
_MANY_AT_KINK = 0.15
#: After this many short Newton steps, the solve starts over with continuation in C.
_MAX_SHORT_STEPS = 4
#: A step is short if the line search takes less than this fraction of it.
_SHORT_STEP = 0.2
#: The most stages of continuation. C rises tenfold from each to the next.
_MAX_STAGES = 25
#: The most steps in a stage. It only gives the next stage its start, so a rough solve will do.
_STEPS_PER_STAGE = 6
#: A stage ends early under this violation.
_STAGE_TOL = 0.05


class LinearSolution(NamedTuple):
    w: Floats
    certificate: Certificate
    iterations: int


class Progress(NamedTuple):
    """Where the batched solver left a problem, for the general solver to carry on from."""

    w: Floats
    beta: Floats
    iterations: int


def solve_problem(
    design: Design,
    loss: Loss,
    control: Control,
    seed: int,
    constant: float,
    progress: Progress | None = None,
    *,
    is_l1: bool,
) -> LinearSolution:
    """Minimize ½‖w‖² + loss(X w), or with `is_l1`, ‖w‖₁ + loss(X w) for a squared loss.

    `constant` is the value of the last column if that carries the intercept, and otherwise 0.
    """
    random, origin, spent = np.random.default_rng(seed), _origin(design, loss), 0
    if progress and np.isfinite(progress.w).all():
        origin, spent = Iterate(progress.w, progress.beta, np.inf), progress.iterations
    penalty, certifier = (l1_penalty, certify_l1) if is_l1 else (l2_penalty, certify_l2)

    def improve(w: Floats) -> Floats | None:
        error = bounded_scores(design, w, extended=False)[1]
        return better_weights(design, loss, penalty, constant, w, error)

    # The largest matrix is X or the Hessian.
    with _blas.one_thread(max(design.n_rows * design.n_features, origin.w.size**2)):
        if is_l1:
            origin = next(steps := _l1_steps(design, loss, origin.w, control, random))
        else:
            steps = _l2_steps(design, loss, origin, spent, control, random)
        return _run(
            origin, spent, steps, partial(certify, certifier, design, loss), improve, control
        )


# Overflow ends the run, and shows in the certificate.
@np.errstate(all="ignore")
def _run(
    iterate: Iterate,
    iterations: int,
    steps: Iterator[Iterate],
    check: Callable[[Floats, Floats, float], tuple[Floats, Certificate]],
    improve: Callable[[Floats], Floats | None],
    control: Control,
) -> LinearSolution:
    """Take `steps` from `iterate` until `check` certifies one, they end, or a limit is reached.

    A run that stops short returns the checked iterate that came closest to optimal, or the better
    weights that `improve` finds from it.
    """
    ended, closest = False, None
    while True:
        limit = "stalled" if ended else control.limit_reached(iterations)
        if limit or iterate.violation <= max(control.tol, _NEAR):
            w, certificate = check(iterate.w, iterate.beta, control.tol)
            if meets(certificate, control.tol):
                return LinearSolution(w, certificate, iterations)
            if closest is None or shortfall(certificate) < shortfall(closest[-1]):
                closest = w.copy(), iterate.beta.copy(), certificate
            if limit:
                w, beta, certificate = closest
                if (better := improve(w)) is not None:
                    w, certificate = check(better, beta, control.tol)
                return LinearSolution(w, replace(certificate, status=limit), iterations)
        following = next(steps, None)
        if following is None or np.isnan(following.violation):
            ended = True
        else:
            iterate, iterations = following, iterations + 1
            control.report(iterations, iterate.violation)


def _origin(design: Design, loss: Loss) -> Iterate:
    """Return the iterate w = 0, β = 0."""
    w = np.zeros((design.n_features, *loss.target.shape[1:]))
    return Iterate(w, np.zeros_like(loss.target), np.inf)


def _l2_objective(design: Design, loss: Loss, w: Floats) -> float:
    return l2_penalty(w) + loss.value(design.times(w))


def _l1_steps(
    design: Design, loss: Loss, w: Floats, control: Control, random: Generator
) -> Iterator[Iterate]:
    """Yield the iterates for the L1 penalty, starting with this w."""
    assert isinstance(loss, Box)
    first_gradient = largest(design.transposed_times(2 * loss.cost * loss.target))
    return _with_continuation(
        lambda loss, w: proximal_newton(design, loss, w, control, random),
        loss,
        w,
        stiffness=first_gradient / 10,
        control=control,
    )


def _l2_steps(
    design: Design, loss: Loss, start: Iterate, spent: int, control: Control, random: Generator
) -> Iterator[Iterate]:
    """Yield the iterates for the L2 penalty, from a start that has had `spent` passes.

    Coordinate descent runs for about as long as a second-order method would take, and then a
    second-order method follows.
    """
    w, beta = start.w.copy(), start.beta.copy()
    # A batch takes no Newton steps on the free rows, so a `Box` may still gain from descent.
    if (not spent or isinstance(loss, Box)) and (passes := _descent_budget(design, loss)):
        yield from _first_order(design, loss, w, beta, passes, control, random)
    if _l2_objective(design, loss, w) > loss.value(np.zeros_like(beta)):
        w = np.zeros_like(w)
    if design.n_rows <= min(design.n_features / 2, MAX_DIRECT_SIZE):
        for step in _in_row_space(design, loss, beta, control):
            yield step
            w, beta = step.w, step.beta
        # Only the error from rounding X Xᵀ is left. Newton steps on X itself remove it.
        newton = PrimalNewton(design, loss, w, control)
        yield from newton.smooth_steps() if loss.smooth else newton.proximal_steps(beta)
    else:
        yield from _second_order(design, loss, w, beta, control)


def _descent_budget(design: Design, loss: Loss) -> float:
    """Return the passes that coordinate descent may take: about the cost of a Newton solve."""
    step_passes = direct_passes(design, loss.target[0].size)
    if loss.smooth:
        return 0 if step_passes <= 10 else min(4 * step_passes, 100)
    if isinstance(loss, Box) and step_passes <= CHEAP_PASSES:
        return 3 * (step_passes + 3)
    return min(30 * (step_passes + 1), 300)


def _first_order(
    design: Design,
    loss: Loss,
    w: Floats,
    beta: Floats,
    budget: float,
    control: Control,
    random: Generator,
) -> Iterator[Iterate]:
    """Yield iterates of coordinate descent, which changes w and β in place.

    It stops after `budget` passes, unless Newton steps are expensive and progress is steady. It
    also stops if the steps on the free rows prove slow, as they do if those are nearly dependent.
    """
    step_passes = direct_passes(design, w[0].size)
    is_expensive = step_passes > CHEAP_PASSES
    free_rows = FreeRows(design, loss, control) if is_expensive and isinstance(loss, Box) else None
    goal = _DESCENT_MARGIN * control.tol
    steps, worst = coordinate_descent(design, loss, w, beta, goal, random), 0.0
    for passes, step in enumerate(islice(steps, _MAX_PASSES), start=1):
        yield step._replace(violation=step.violation / _DESCENT_MARGIN)
        worst = max(worst, step.violation)
        steady = is_expensive and goal < step.violation < worst / 5 ** (passes / budget)
        if passes >= budget and not steady:
            return
        if free_rows and passes > _FREE_ROWS_PERIOD and passes % _FREE_ROWS_PERIOD == 0:
            if free_rows.passes > _FREE_ROWS_FACTORIZATIONS * step_passes:
                return
            free_rows.improve(w, beta)


def _second_order(
    design: Design, loss: Loss, w: Floats, beta: Floats, control: Control
) -> Iterator[Iterate]:
    """Return the iterates of the second-order method that suits the loss and the size of X."""
    if isinstance(loss, Box) and loss.smooth:
        return _with_continuation(
            lambda loss, w: PrimalNewton(design, loss, w, control).smooth_steps(),
            loss,
            w,
            stiffness=inner(loss.cost, design.squared_row_norms) / design.n_rows,
            control=control,
        )
    if isinstance(loss, Box) and np.isfinite(direct_passes(design)):
        return _nonsmooth_steps(design, loss, w, beta, control)
    return PrimalNewton(design, loss, w, control).proximal_steps(beta)


def _in_row_space(design: Design, loss: Loss, beta: Floats, control: Control) -> Iterator[Iterate]:
    """Yield second-order iterates for wide data, from an equivalent square problem.

    With X Xᵀ = RᵀR, the matrix Rᵀ has the same dual as X, and only as many features as rows.
    """
    root = cholesky(design.transposed().gram(np.ones(design.n_features), control))
    square = Design(root.T, design.threads)
    for step in _second_order(square, loss, _origin(square, loss).w, beta, control):
        combination = scipy.linalg.solve_triangular(root, step.w, check_finite=False)
        yield step._replace(w=design.transposed_times(combination))


def _nonsmooth_steps(
    design: Design, loss: Box, w: Floats, beta: Floats, control: Control
) -> Iterator[Iterate]:
    """Yield iterates for a nonsmooth loss: augmented Lagrangian first, then interior point.

    The augmented Lagrangian's Hessian involves only the rows near a kink. If those are many, or it
    is slow or stalls, the interior-point method starts afresh, and is indifferent to the scale of
    the data. The augmented Lagrangian then polishes its result.
    """
    at_kink = min(int(np.count_nonzero(is_free(loss, beta))), design.n_features)
    steps = 1 if at_kink > _MANY_AT_KINK * design.n_rows else _MAX_PROXIMAL_STEPS
    for best in islice(PrimalNewton(design, loss, w, control).proximal_steps(beta), steps):
        yield best
    lowest = _l2_objective(design, loss, best.w)

    w, beta, *_ = _origin(design, loss)
    rows = np.arange(design.n_rows)
    problem = DualProblem(rows, loss.target, loss.lower, loss.upper, beta, loss.epsilon)
    method = InteriorPoint(design, problem, np.ones_like(w), w, control)
    for gap in method.steps():
        # Its early points are far worse than the last model, and a limit may end the fit there.
        w = method.point.w
        if (objective := _l2_objective(design, loss, w)) < lowest:
            beta = loss.repair(method.beta(method.point.slacks[0]))
            best, lowest = Iterate(w, beta, gap), objective
        yield _unfinished(best, control)
    yield from PrimalNewton(design, loss, method.point.w, control).proximal_steps(method.snapped())


def _with_continuation(
    steps_for: Callable[[Box, Floats], Iterator[Iterate]],
    loss: Box,
    w: Floats,
    stiffness: float,
    control: Control,
) -> Iterator[Iterate]:
    """Yield Newton iterates, and turn to continuation in C if the steps are too short.

    Near the hard margin, each step runs into a few new rows and stops. The optimum for a smaller C
    already has most of the right rows, so the costs rise tenfold at a time from about cost /
    `stiffness`.
    """
    short_steps = 0
    for step in steps_for(loss, w):
        yield step
        short_steps += step.length < _SHORT_STEP
        if short_steps == _MAX_SHORT_STEPS and step.violation > 100 * control.tol and stiffness > 1:
            break
    else:
        return
    w = np.zeros_like(w)
    for stage in range(int(min(np.log10(stiffness), _MAX_STAGES)), 0, -1):
        steps = steps_for(replace(loss, cost=loss.cost / 10.0**stage), w)
        for step in islice(steps, _STEPS_PER_STAGE):
            yield _unfinished(step, control)
            if step.violation < _STAGE_TOL:
                break
        w = step.w
    yield from steps_for(loss, w)


def _unfinished(step: Iterate, control: Control) -> Iterate:
    """Return `step` with its violation raised above `tol`, so that it is not taken as converged."""
    return step._replace(violation=max(step.violation, 2 * control.tol))
