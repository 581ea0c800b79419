"""The fallback model, which replaces a fit that stopped short and is worse than a constant.

The primal objective of t f + b is convex in t and b, and at t = 0 it is a constant's. So the best t
and b are never worse than the best constant, and they keep whatever f has learned.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from maxmargin._idioms import lazy
from maxmargin._native import engine
from maxmargin._types import Floats, Indices
from maxmargin.optim.backend import Certifiable, Snapshot
from maxmargin.optim.certificate import GAP_FACTOR, converged, gap_is_closed
from maxmargin.optim.design import Design, largest
from maxmargin.optim.duality import KKTReport, assess_model, intercept_costs
from maxmargin.optim.duals import as_soft_margin
from maxmargin.optim.feasible_points import bounds_of, has_lost_its_sum
from maxmargin.optim.losses import CrammerSinger, Loss, Penalty, best_beta
from maxmargin.optim.newton_step import Growth, line_search
from maxmargin.optim.problem import HARD_KINDS, DualProblem, worst_losses
from maxmargin.optim.solution import Solution
from maxmargin.tiles.rounding import FLOAT64

#: A function is scaled down by at most 2 to this power, so that no coefficient underflows.
_MOST_HALVINGS = 400
#: The smallest factor t.
_LEAST_FACTOR = 2.0**-_MOST_HALVINGS
#: A relative change of the objective under this may be the rounding of its sum.
_NO_GAIN = 1e-12
#: Scores under this fraction of the targets vanish when they are added to an intercept.
_NEGLIGIBLE = 2.0**-60

#: A linear model's best intercept is found to within this fraction of the largest target.
_INTERCEPT_ACCURACY = 1e-12
#: A smoothed loss's best intercept is found to this fraction of the slope, whose square is no gain.
_SLOPE_REDUCTION = 1e-7


class Scaling(NamedTuple):
    """The factor t and the intercept b of a function t f + b."""

    #: A power of two, so that scaling rounds no coefficient.
    factor: float
    #: One for each group of variables: b, or b ± ε in ν-regression.
    intercepts: list[float]
    #: Whether the factor is so small that only the intercept is left of the function.
    is_constant: bool = False


@dataclass(frozen=True)
class TrainingScores:
    """The values of f, without its intercept, at the variables of a problem with a finite box."""

    #: The problem that defines the loss. Its start matters only through each group's sum.
    problem: DualProblem
    values: Floats
    #: A bound on the error of each value. The objective and the mistakes take the worst case.
    error: Floats
    squared_norm: float

    @lazy
    def is_classifier(self) -> bool:
        """Whether each row's β has one sign."""
        problem = self.problem
        return not problem.split and not ((problem.lower < 0) & (problem.upper > 0)).any()

    def objective(self, scaling: Scaling) -> float:
        """Return the primal objective of the scaled function."""
        problem, factor = self.problem, scaling.factor
        intercepts, cost_of_tube = scaling.intercepts[0], 0.0
        if problem.split:
            above, below = scaling.intercepts
            intercepts = np.where(problem.upper > 0, above, below)  # type: ignore[assignment]
            cost_of_tube = (above - below) * np.maximum(problem.start, 0).sum()
        residual = problem.target - intercepts - _times(factor, self.values)
        loss = worst_losses(problem, residual, _times(factor, self.error)).sum()
        return float(_times(factor, factor * self.squared_norm) / 2 + cost_of_tube + loss)

    def mistakes(self, scaling: Scaling) -> float:
        """Return the weight of the rows that the scaled function may put in the wrong class."""
        if not self.is_classifier:
            return 0.0
        values, error = _times(scaling.factor, self.values), _times(scaling.factor, self.error)
        scores = values + scaling.intercepts[0]
        # A score of exactly zero, such as the best constant's for equal classes, is negative.
        is_right = np.where(self.problem.target > 0, scores > error, scores <= -error)
        return float(bounds_of(self.problem)[~is_right].sum())

    @lazy
    def _kinks(self) -> list[tuple[Indices, Floats, Floats, float]]:
        """Each group's loss as a function of its intercept, with a kink for each non-zero bound.

        It has each kink's variable, offset from that residual and step of the slope, and then the
        slope before the first kink.
        """
        problem, found = self.problem, []
        steps = np.array([problem.upper, -problem.lower])
        for group in problem.groups():
            side, variables = (group & (steps > 0)).nonzero()
            total = problem.start[group].sum() if problem.split else 0.0
            offsets, first_slope = (2 * side - 1) * problem.epsilon, total - steps[0, group].sum()
            found.append((variables, offsets, steps[side, variables], first_slope))
        return found

    def scaled(self, factor: float) -> Scaling:
        """Return the scaling with this factor and the intercepts that minimize the objective."""
        problem, residual = self.problem, self.problem.target - _times(factor, self.values)
        intercepts = [
            least_of_kinks(residual[variables] + offsets, steps, first_slope)
            for variables, offsets, steps, first_slope in self._kinks
        ]
        if problem.smoothing:
            intercepts = [_smoothed_intercept(problem, residual, intercepts[0])]
        return Scaling(factor, intercepts)


def _smoothed_intercept(problem: DualProblem, residual: Floats, sharp: float) -> float:
    """Return the intercept with the least smoothed loss, given the best for the loss with kinks."""
    descent = best_beta(problem, residual - sharp).sum()
    # The two are no further apart than the smoothing, or than the residuals are.
    step = float(np.sign(descent) * min(problem.smoothing, np.ptp(residual)))

    def growth(length: float) -> Growth:
        return Growth(step * (descent - best_beta(problem, residual - sharp - length * step).sum()))

    return sharp + step * line_search(-step * descent, growth, _SLOPE_REDUCTION)


def _times(factor: float, values: Any) -> Any:
    """Return factor × values, which is zero for a factor of zero even if the values overflowed."""
    return factor * values if factor else np.zeros_like(values)


def least_of_kinks(kinks: Floats, steps: Floats, first_slope: float) -> float:
    """Minimize a convex piecewise linear function, whose slope grows by a step at each kink."""
    kinks, steps = kinks[steps > 0], steps[steps > 0]
    order = np.argsort(kinks)
    at = int(np.searchsorted(np.cumsum(steps[order]), -first_slope))
    return float(kinks[order[min(at, len(order) - 1)]])


def _best_factor(objective: Callable[[float], float]) -> float:
    """Return the power of two that minimizes a convex function, by bisection of the exponent."""
    low, high = 0, _MOST_HALVINGS
    while low < high:
        middle = (low + high) // 2
        here, beyond = objective(2.0**-middle), objective(2.0 ** -(middle + 1))
        if beyond < here * (1 - _NO_GAIN) or not math.isfinite(here):
            low = middle + 1
        else:
            high = middle
    return 2.0**-low


def _nearest_factors(scores: TrainingScores) -> list[float]:
    """Return the powers of two on either side of the best factor for a ν-classifier's scores."""
    problem = scores.problem
    margin = engine.best_margin(problem.lower, problem.upper, -scores.values, scores.error)
    if margin is None or not _LEAST_FACTOR < margin < 1 / _LEAST_FACTOR:
        return [_LEAST_FACTOR]
    return [2.0 ** (shift - math.frexp(margin)[1]) for shift in (0, 1)]


@np.errstate(all="ignore")  # scores that overflow are worse than any constant
def better_scaling(
    scores: TrainingScores, intercepts: list[float], *, has_stalled: bool, has_scale: bool = True
) -> Scaling | None:
    """Return the scaling to apply, or None if f with these intercepts is no worse than a constant.

    A classifier that a limit has stopped is judged by its mistakes alone. Its margins are still far
    from 1, so its objective says little about its worth. A ν-classifier has no scale of its own.
    """
    given, constant = Scaling(1.0, intercepts), scores.scaled(0.0)
    most_objective, most_mistakes = scores.objective(constant), scores.mistakes(constant)
    is_excused = scores.is_classifier and not has_stalled
    if scores.mistakes(given) <= most_mistakes and (
        is_excused or scores.objective(given) <= most_objective
    ):
        return None

    def objective(factor: float) -> float:
        return scores.objective(scores.scaled(factor))

    factor = _best_factor(objective) if has_scale else min(_nearest_factors(scores), key=objective)
    best = scores.scaled(factor)
    gains = scores.objective(best) < most_objective * (1 - _NO_GAIN)
    if gains and scores.mistakes(best) <= most_mistakes:
        return best
    room = _NEGLIGIBLE * np.abs(scores.problem.target).mean()
    halvings = np.log2((np.abs(scores.values) + scores.error).max() / room)
    factor = 2.0 ** -int(np.clip(np.nan_to_num(np.ceil(halvings), nan=np.inf), 0, _MOST_HALVINGS))
    intercepts = constant.intercepts
    if scores.is_classifier and abs(intercepts[0]) <= room:  # what is left of f must not decide
        intercepts = [2 * room if intercepts[0] > 0 else -2 * room]
    return Scaling(factor, intercepts, is_constant=True)


def no_worse_than_constant(
    fit: Solution,
    backend: Certifiable | Snapshot,
    tol: float,
    *,
    valid_kernel: bool,
    linear_diagonal: Floats | None = None,
    asymmetry: float = 0.0,
) -> Solution:
    """Return the fit, or if a constant beats it, the fit rescaled or else the best constant.

    A rescaled fit gets a new intercept too. The backend keeps the solver's β. If a limit stopped
    the fit, a constant keeps it as well, scaled to almost nothing. So checkpoints and warm starts
    go on from where the solver stood.

    `linear_diagonal` is each row's ‖x‖², under a linear kernel. `KernelRows` has `asymmetry`.
    """
    status, state = fit.status, fit.report
    if converged(status) or backend.kind == "novelty":  # which has no labels for a constant to fit
        return fit
    snapshot = backend.snapshot()
    if linear_diagonal is not None and len(fit.rows):
        drift = _origin_error(fit, np.sqrt(linear_diagonal))[snapshot.problem.rows]
        snapshot = replace(snapshot, error=snapshot.error + drift)
    if asymmetry:
        moved = asymmetry * np.abs(snapshot.problem.start).sum()
        snapshot = replace(snapshot, error=snapshot.error + moved)
    # Once time is up nothing is verified, and the bounds on the errors are far too wide.
    scores = _training_scores(snapshot, fit, counts_errors=status != "time_limit")
    # The optimum itself may make more mistakes than a constant. In a regression a closed gap is no
    # excuse, since a few huge targets can make every model's objective nearly the same.
    is_near = valid_kernel and gap_is_closed(state.primal, state.dual, GAP_FACTOR * tol)
    if is_near and scores.is_classifier:
        return fit
    is_tube, is_margin = backend.kind == "nu-tube", backend.kind == "nu-margin"
    scaling = better_scaling(
        scores,
        [fit.intercept + state.epsilon, fit.intercept - state.epsilon]
        if is_tube
        else [fit.intercept],
        has_stalled=status == "stalled",
        has_scale=not is_margin,
    )
    if scaling is None:
        return fit

    # No more iterations would take a stalled fit further, so its constant needs no β.
    is_dropped = scaling.is_constant and (status == "stalled" or scaling.factor <= _LEAST_FACTOR)
    factor = 0.0 if is_dropped else scaling.factor
    state, costs = _assess_scaled(snapshot, fit, scaling._replace(factor=factor), tol)
    coefficients = factor * fit.coefficients
    return replace(
        fit,
        report=state,
        intercept_costs=costs,
        rows=fit.rows[coefficients != 0],
        coefficients=coefficients[coefficients != 0],
        intercept=(scaling.intercepts[0] + scaling.intercepts[-1]) / 2,
        margin=fit.margin / scaling.factor,
    )


def _origin_error(fit: Solution, lengths: Floats) -> Floats:
    """Bound how far each row's Kβ is from the model's score, under a linear kernel.

    The model sums w from another origin than the solver, which lies among the rows. The two
    differ by Σβ times the move. `lengths` is each row's ‖x‖.
    """
    if has_lost_its_sum(fit.coefficients):  # the model then takes it for a part of w
        return np.full(len(lengths), np.inf)
    return abs(math.fsum(fit.coefficients)) * fit.margin * lengths.max() * lengths


def _training_scores(snapshot: Snapshot, fit: Solution, *, counts_errors: bool) -> TrainingScores:
    """Return the fit's scores on its training rows, with the problem by which to judge them.

    A ν-classifier is judged as the C-SVC that it equals, and a hard margin with C = 1.
    """
    problem, is_hard = snapshot.problem, snapshot.kind in HARD_KINDS
    values = (problem.target - snapshot.residual) / fit.margin
    error = snapshot.error / fit.margin if counts_errors else np.zeros(problem.size)
    if snapshot.kind == "nu-margin":
        problem = as_soft_margin(problem, fit.margin)
    if is_hard:
        problem = replace(problem, lower=np.sign(problem.lower), upper=np.sign(problem.upper))
    has_C = snapshot.kind != "nu-margin" and not is_hard
    squared_norm = fit.report.squared_norm if has_C else 0.0
    return TrainingScores(problem, values, error, squared_norm)


@np.errstate(all="ignore")
def _assess_scaled(
    snapshot: Snapshot, fit: Solution, scaling: Scaling, tol: float
) -> tuple[KKTReport, tuple[float, ...]]:
    """Return the scaled model's KKT report and intercept costs. The old dual bound still holds."""
    problem, old, (factor, intercepts, _) = snapshot.problem, fit.report, scaling
    if snapshot.kind == "nu-margin" and factor == 0:  # w = 0 and ρ = 0 have an objective of zero
        return replace(old, violation=math.inf, primal=0.0), (tol, 0.0, tol, 0.0)
    if snapshot.kind == "nu-margin":  # the same β, with another margin
        margin = fit.margin / factor
        intercepts = [(intercepts[0] - 1) * margin, (intercepts[0] + 1) * margin]
    else:
        residual = problem.target - _times(factor, problem.target - snapshot.residual)
        error = _times(factor, snapshot.error) + FLOAT64 * np.abs(residual)
        snapshot = Snapshot(replace(problem, start=factor * problem.start), residual, error)
    state = assess_model(snapshot, tol, intercepts)
    if snapshot.kind == "nu-tube":  # ε keeps its full cost, though ‖β‖₁ has been scaled down
        unspent = (1 - factor) * np.abs(problem.start).sum()
        state = replace(state, primal=state.primal + unspent * state.epsilon)
    # Outside ν-classification β = 0 is feasible, and bounds the optimum by zero.
    dual = old.dual if snapshot.kind == "nu-margin" else float(np.fmax(old.dual, 0.0))
    return replace(state, dual=dual), intercept_costs(snapshot, state, tol)


def better_weights(
    design: Design, loss: Loss, penalty: Penalty, last_column: float, w: Floats, error: Floats
) -> Floats | None:
    """Return a linear model no worse than w or the best constant, or None if w is no worse itself.

    The result lies on the segment between the two. `last_column` is the value of the constant
    feature whose weight is the intercept, or 0 if there is none. `error` bounds that of X w.
    """
    zero = np.zeros_like(w)
    constant = _best_constant(design, loss, penalty, last_column, zero) if last_column else zero
    scores, constant_scores = design.times(w), design.times(constant)

    def objective(fraction: float) -> float:
        between = fraction * scores + (1 - fraction) * constant_scores
        return penalty(fraction * w + (1 - fraction) * constant) + loss.value(
            between, fraction * error
        )

    least = penalty(constant) + loss.value(constant_scores)
    if objective(1.0) <= least:
        return None
    fraction = _best_factor(objective)
    return fraction * w + (1 - fraction) * constant if objective(fraction) < least else constant


def _best_constant(
    design: Design, loss: Loss, penalty: Penalty, last_column: float, zero: Floats
) -> Floats:
    """Return the best w in which only the intercept may differ from zero.

    A linear model's intercept is penalized and its loss may be squared, so no kink need be best.
    """
    from scipy.optimize import minimize_scalar  # slow to import, and seldom needed

    direction = zero.copy()
    direction[-1] = 1 / last_column
    if isinstance(loss, CrammerSinger):  # the heaviest class leads the others
        is_heaviest = np.arange(loss.n_classes) == np.bincount(loss.labels, loss.cost).argmax()
        direction[-1] *= is_heaviest - 1 / loss.n_classes
    scores, reach = design.times(direction), largest(loss.target)

    def objective(length: float) -> float:
        return penalty(length * direction) + loss.value(length * scores)

    options = {"xatol": _INTERCEPT_ACCURACY * reach}
    length = minimize_scalar(objective, bounds=(-reach, reach), options=options).x
    return min([0.0, -reach, reach, length], key=objective) * direction
