"""The entry to SMO: run it, verify the result in float64, and decide the status.

`BlockSMO` runs until the KKT violation looks small enough. The residuals are then recomputed in
float64, and judged by `certificate.is_optimal`. If they fall short, SMO goes on from the verified
residuals to a lower goal, and in float64 throughout if that stops helping.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from maxmargin._types import Floats
from maxmargin.optim.backend import Certifiable, LocalBackend
from maxmargin.optim.certificate import Status
from maxmargin.optim.control import Control
from maxmargin.optim.duality import KKTReport, assess, assess_model, intercept_costs
from maxmargin.optim.feasible_points import with_sum_restored
from maxmargin.optim.solution import UNKNOWN_COSTS, Solution
from maxmargin.solvers.smo.block_smo import BlockSMO, Optimizer, largest_beta_of
from maxmargin.solvers.smo.interior_point_start import BetterStart, Restart
from maxmargin.tiles.rounding import FLOAT64

#: Verifications in float64 that may show no progress before the solver gives up.
_MOST_SETBACKS = 8
#: How often SMO may go on after getting stuck, if Σβ has been repaired since.
_MOST_RETRIES = 3
#: The fraction of tol to aim at, so that the verified violation does not miss tol by a rounding.
FIRST_GOAL = 0.9
#: ν-SVC's margin is first estimated from a solution to this tolerance.
_ROUGH_TOL = 1e-3
#: With noise over this fraction of tol, even float64 residuals may have drifted enough to matter.
_NOISE_TO_VERIFY = 1e-4


def solve(
    backend: LocalBackend,
    control: Control,
    *,
    valid_kernel: bool,
    shrinking: bool,
    shifted: bool = False,
    restart: Restart | None = None,
    harmless_sum: float = math.inf,
) -> Solution:
    """Solve a problem in this process by `BlockSMO`, and certify the solution.

    `valid_kernel` and `shifted` are as in `solve_by`. `restart` may replace β once by an
    interior-point start. `harmless_sum` is from `feasible_points.harmless_sum`.
    """
    restore_sum = partial(_restore_sum, backend, harmless_sum)
    run = partial(
        solve_by, backend=backend, valid_kernel=valid_kernel, shifted=shifted, tidy=restore_sum
    )
    smo = BlockSMO(control, shrinking, largest_beta_of(backend), restart)
    try:
        solution = run(smo)
    except BetterStart as found:
        backend.move_to(*found.args)
        smo = BlockSMO(control, shrinking, smo.largest_beta, None, smo.iterations)
        solution = run(smo)
    if solution.status == "stalled" and valid_kernel:
        smo = BlockSMO(control, shrinking, smo.largest_beta, None, smo.iterations)
        if backend.kind == "novelty":
            state = _close_gap_by_pruning(backend, control.tol)
        else:
            state = _close_gap_by_narrowing(smo, backend, solution.report, restore_sum)
        if state is not None:
            costs = intercept_costs(backend, state, control.tol) if shifted else UNKNOWN_COSTS
            return Solution(state, "optimal", smo.iterations, costs)
    return solution


def _restore_sum(backend: LocalBackend, harmless: float) -> bool:
    """Restore Σβ if rounding has moved it too far. Return whether β changed."""
    problem = backend.given_problem
    restored = with_sum_restored(problem, backend.coefficients(), problem.total, harmless)
    if restored is not None:
        backend.move_to(restored)
    return restored is not None


def solve_by(
    smo: Optimizer,
    backend: Certifiable,
    *,
    valid_kernel: bool,
    shifted: bool,
    tidy: Callable[[], bool] = lambda: False,
) -> Solution:
    """Alternate runs of `smo` with verification, until β is optimal or can get no further.

    Without a `valid_kernel` (positive semidefinite) the best status is "stationary". `shifted` says
    that the model will add something to the intercept, and so round it. `tidy` may change β between
    a run and its verification, and returns whether it did.
    """
    control, tol = smo.control, smo.control.tol
    goal = FIRST_GOAL * tol * (_rough_margin(smo, backend) if backend.kind == "nu-margin" else 1)
    best, setbacks, retries = math.inf, 0, 0
    status: Status | None
    while True:
        stuck = not smo.run(backend, goal)
        if tidy() and retries < _MOST_RETRIES:  # SMO has not seen this β
            stuck, retries = False, retries + 1
        state = assess(backend, tol) if backend.precise else None
        if state is None or _needs_verification(state, tol):
            backend.verify()
            state = assess(backend, tol)
        if state.gap_excess(tol) > 1 and state.violation <= tol:
            state = _close_gap_by_scaling(backend, state, tol)
        shortfall = max(state.violation / tol, state.gap_excess(tol))
        if state.meets(tol):
            status = "optimal" if valid_kernel else "stationary"
        elif (status := smo.limit) is None and (stuck or not shortfall < 0.7 * best):
            setbacks += backend.precise and (shortfall < math.inf or state.violation == math.inf)
            status = _use_float64_or_stall(backend, state, stuck or setbacks > _MOST_SETBACKS)
        if status == "stalled" and not valid_kernel and state.violation <= tol:
            status = "stationary"  # the gap would have proved nothing
        if status is not None:
            control.report(smo.iterations, state.violation, backend)
            costs = intercept_costs(backend, state, tol) if shifted else UNKNOWN_COSTS
            return Solution(state, status, smo.iterations, costs)
        best = min(best, shortfall)
        goal = _next_goal(backend, state, goal, tol)


def _needs_verification(state: KKTReport, tol: float) -> bool:
    """Return whether residuals that were kept in float64 must still be recomputed.

    They must unless they show an optimum with little noise. An optimum of zero is verified too,
    since only fresh residuals show how much is rounding.
    """
    return not state.meets(tol) or state.noise > _NOISE_TO_VERIFY * tol or state.gap_excess(tol) > 1


def _rough_margin(smo: Optimizer, backend: Certifiable) -> float:
    """Run SMO until it shows the margin ρ, by which ν-SVC's violation will be divided. Return ρ.

    The start says little of ρ, and a goal that is too loose would waste a verification. If no
    margin shows, return the start's upper estimate.
    """
    # With a goal of zero, a start that has no margin would be followed into the rounding errors.
    least = 1e-12 * backend.largest_diagonal * backend.totals((0.0, 0.0)).l1
    at_most = max(assess(backend, 0.0).margin + _violation(backend), least)
    goal = max(smo.control.tol, _ROUGH_TOL) * at_most
    if smo.run(backend, goal) and (margin := assess(backend, 0.0).margin) > _violation(backend):
        return float(max(margin, least))
    return float(at_most)


def _violation(backend: Certifiable) -> float:
    """Return the KKT violation of the residuals as they stand."""
    return backend.select_working_set(1, np.empty(0, np.int64)).violation


def _next_goal(backend: Certifiable, state: KKTReport, goal: float, tol: float) -> float:
    """Return the violation for SMO to aim at next, after a verification that fell short."""
    reached = _violation(backend)
    if state.violation == math.inf:  # no margin yet
        return min(goal, reached) / 10
    if state.violation > tol:
        return min(goal, (FIRST_GOAL * tol - min(state.noise, 0.8 * tol)) * state.margin)
    # The gap shrinks about as the violation does.
    return min(goal, reached * max(0.5 / state.gap_excess(tol), 1e-3))


def _use_float64_or_stall(backend: Certifiable, state: KKTReport, stuck: bool) -> Status | None:
    """Respond to a lack of progress: switch to float64, or if already there, consider giving up.

    Return "stalled" if SMO is `stuck` or the violation is only rounding, and None to go on.
    """
    if not backend.precise:
        backend.use_float64()
        return None
    return "stalled" if stuck or state.is_rounding else None


def _close_gap_by_scaling(backend: Certifiable, state: KKTReport, tol: float) -> KKTReport:
    """Try to close the duality gap by scaling the model up slightly. Return the new report.

    With separable classes and a huge C, the gap is C times the rounding of the rows on the margin.
    Scaling by that rounding moves them all clear. It is undone unless the result is optimal.
    """
    growth = 4 * state.violation
    if backend.kind == "soft" and 0 < growth <= tol / 4 and backend.inflate(1 + growth):
        scaled = assess(backend, tol, intercepts=[state.intercept * (1 + growth)])
        if scaled.meets(tol):
            return scaled
        # Left in place, the scaling would undo as much as the next run of SMO gains.
        backend.inflate(1 / (1 + growth))
        return assess(backend, tol)
    return state


def _close_gap_by_pruning(backend: LocalBackend, tol: float) -> KKTReport | None:
    """Try to close a novelty detector's gap by dropping coefficients under the rounding of Σβ.

    If enough rows lie at the origin of feature space, the optimum is zero, and SMO shrinks the
    others' coefficients forever. Return the report if it is optimal. Otherwise restore β.
    """
    beta = backend.coefficients()
    pruned = np.where(beta > FLOAT64 * beta.sum(), beta, 0.0)
    if np.array_equal(pruned, beta):
        return None
    backend.move_to(pruned)
    backend.verify()
    return _kept_if_optimal(backend, assess(backend, tol), beta, tol)


def _kept_if_optimal(
    backend: LocalBackend, state: KKTReport, before: Floats, tol: float
) -> KKTReport | None:
    """Return the report if it meets `tol`. Otherwise move β back, and return None."""
    if state.meets(tol):
        return state
    backend.move_to(before)
    backend.verify()
    return None


def _close_gap_by_narrowing(
    smo: BlockSMO, backend: LocalBackend, state: KKTReport, tidy: Callable[[], bool]
) -> KKTReport | None:
    """Try to close a regression's duality gap by solving for a slightly smaller ε.

    Where every row is fitted and C is huge for the scale of the data, the gap is C times the
    rounding of the rows on the tube's edge. A narrower tube moves them all inside. Return the
    report for the true ε if it is optimal. Otherwise restore β, and return None.
    """
    tol, beta = smo.control.tol, backend.coefficients()
    if backend.kind != "soft" or state.violation > tol or not (state.dual > 0 and beta.any()):
        return None
    # Each row on the edge then adds |β| × narrowing to the gap.
    narrowing = min(tol / 4, backend.epsilon / 4, 2 * tol * state.dual / np.abs(beta).sum())
    if not narrowing > state.noise:
        return None
    problem = replace(backend.given_problem, start=beta, epsilon=backend.epsilon - narrowing)
    narrower = backend.variant(problem)
    smo.run(narrower, narrowing / 4)
    backend.move_to(narrower.coefficients())
    tidy()
    backend.verify()
    cleared = assess_model(backend, tol, [assess(narrower, tol).intercept])
    return _kept_if_optimal(backend, cleared, beta, tol)
