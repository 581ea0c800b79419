"""Reads the primal solution from β, and measures how far both are from the optimum.

Any feasible β bounds the optimum from below by  D = targetᵀβ − ε‖β‖₁ − ½‖w‖²,  and the model
(w, b) that it defines bounds it from above. Their difference is a sum with one term for each
variable, none negative, and each is zero exactly when that variable meets its KKT condition.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from maxmargin.solver.backend import Evidence, Extremes, Totals
from maxmargin.solver.certificate import GAP_FACTOR, Certificate, Status
from maxmargin.solver.problem import HARD_KINDS

_ROUNDOFF = 2.0**-52
#: How far below its place the offset of a novelty detector is set: relatively, and at most.
_CLEARANCE, _MOST_CLEARANCE = 1e-12, 1e-6


@dataclass(frozen=True)
class Assessment:
    """The model is (Σ βᵢ K(xᵢ, ·) + offset) / margin. Fields are numbers, or arrays of them."""

    offset: Any
    #: ρ for ν-classification, otherwise 1.
    margin: Any
    #: The half-width of the tube: ε, which ν-regression finds for itself.
    tube: Any
    #: In the units of the model, so after the division by `margin`.
    violation: Any
    #: How far the offset is outside the range that the KKT conditions allow it. Negative inside.
    misplacement: Any
    #: How much of the violation is the residuals' own error, in the units of the model.
    noise: Any
    #: Whether the violation is too near `noise` to be lowered. Known even with no margin.
    is_rounding: Any
    primal: Any
    dual: Any
    #: How much of the gap is the rounding of its own sums.
    gap_noise: Any
    #: ‖w‖², and a bound on its error.
    squared_norm: Any
    norm_error: Any

    def gap_excess(self, tol: float) -> float:
        """The gap, over the largest that counts as closed."""
        gap = self.primal - self.dual
        if not 0 < gap < math.inf:
            return 0.0 if gap <= 0 else math.inf
        return gap / (GAP_FACTOR * tol * max(abs(self.primal), abs(self.dual)))

    def meets(self, tol: float) -> Any:
        """An array, if the fields are."""
        gap, size = self.primal - self.dual, np.maximum(abs(self.primal), abs(self.dual))
        is_closed = (gap <= self.gap_noise) | ((gap <= GAP_FACTOR * tol * size) & (gap < math.inf))
        return (self.violation <= tol) & is_closed

    def certificate(self, status: Status) -> Certificate:
        return Certificate(status, self.violation, self.primal, self.dual)


def assess(backend: Evidence, tol: float, offsets: list[float] | None = None) -> Assessment:
    """`offsets` are the multipliers of the groups' sums. By default, the ones that β implies."""
    groups = backend.extremes()
    if offsets is None:
        offsets = [_multiplier(group, backend) for group in groups]
    totals = backend.totals((offsets[0], offsets[-1]))
    middle, half_spread = (offsets[0] + offsets[-1]) / 2, (offsets[0] - offsets[-1]) / 2
    margin = -half_spread if backend.kind == "nu-margin" else 1.0
    # The residuals that matter are near the offsets, and each is rounded at that size.
    spacing = _ROUNDOFF * max((abs(each) for each in offsets if math.isfinite(each)), default=0.0)
    violation = max(max(group.highest_rise - group.lowest_fall for group in groups) + spacing, 0.0)
    misplacement = max(
        max(group.highest_rise - offset, offset - group.lowest_fall)
        for group, offset in zip(groups, offsets, strict=True)
    )
    noise = 2 * max(group.free_error for group in groups) + spacing
    if backend.kind == "novelty":  # whose offset is set clear of the residuals' errors
        violation, noise = max(violation, misplacement + spacing), 3 * noise

    dual = totals.linear - totals.quadratic / 2
    dual_error = totals.quadratic_error / 2
    if backend.kind in HARD_KINDS:
        # A tube that is wider by tol may have a lower optimum than the dual's.
        primal, gap_noise = max(_hard_primal(backend, groups[0], totals, middle, tol), dual), 0.0
    else:
        primal = dual + dual_error + totals.gap + totals.gap_error
        rounding = totals.quadratic_error + totals.gap_error + noise * totals.l1
        if backend.kind == "novelty":
            rounding += _CLEARANCE * abs(middle) * totals.l1
        gap_noise = 4 * rounding if backend.precise else 0.0
    return Assessment(
        offset=middle,
        margin=margin,
        tube=half_spread if backend.kind == "nu-tube" else backend.epsilon,
        violation=violation / margin if margin > noise else math.inf,
        misplacement=misplacement / margin if margin > noise else math.inf,
        noise=noise / margin if margin > noise else math.inf,
        is_rounding=violation <= 4 * noise,
        primal=primal,
        dual=dual - dual_error,
        gap_noise=gap_noise + 8 * _ROUNDOFF * totals.l1 * backend.largest_target,
        squared_norm=max(totals.quadratic, 0.0),
        norm_error=totals.quadratic_error + _ROUNDOFF * abs(totals.quadratic),
    )


def offset_costs(backend: Evidence, state: Assessment, tol: float) -> tuple[float, ...]:
    """A short and a long move of the model's offset, each with the most that it adds to the primal.

    The primal is convex in the offset, so a shorter move costs at most in proportion.
    """
    if backend.kind in HARD_KINDS or state.violation == math.inf:
        return tol, 0.0, tol, 0.0
    spread = {"nu-margin": -state.margin, "nu-tube": state.tube}.get(backend.kind, 0.0)

    def gap(move: float) -> float:
        offset = state.offset + move * state.margin
        totals = backend.totals((offset + spread, offset - spread))
        return totals.gap + totals.gap_error

    here, moves = gap(0.0), (state.violation / 4, max(tol, state.violation))
    return tuple(x for move in moves for x in (move, max(gap(move), gap(-move), here) - here))


def _multiplier(group: Extremes, backend: Evidence) -> float:
    """A value between the group's highest rise and lowest fall, as the KKT conditions ask."""
    rise, fall = group.highest_rise, group.lowest_fall
    if backend.kind in HARD_KINDS:
        return (group.highest_unbounded_rise + group.lowest_unbounded_fall) / 2
    if backend.kind == "novelty":
        # Clear of the rounding of a later prediction, so that no free row turns out an outlier.
        top = rise if math.isfinite(rise) else fall
        return top + 4 * group.free_error + min(_CLEARANCE * abs(top), _MOST_CLEARANCE)
    if group.free_count:
        return group.free_sum / group.free_count
    finite = [end for end in (rise, fall) if math.isfinite(end)]
    return sum(finite) / len(finite) if finite else 0.0


def _hard_primal(
    backend: Evidence, group: Extremes, totals: Totals, offset: float, tol: float
) -> float:
    """½‖w‖² of a point that meets every constraint, or infinity if β gives none."""
    half_norm = (totals.quadratic + totals.quadratic_error) / 2
    overshoot = max(group.highest_unbounded_rise - offset, offset - group.lowest_unbounded_fall)
    if backend.kind == "hard-tube":
        return half_norm if overshoot <= tol else math.inf
    # (w, b) over the least yf(x) separates with a margin of 1.
    return half_norm / (1 - overshoot) ** 2 if overshoot < 1 else math.inf
