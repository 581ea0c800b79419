"""The KKT violation and the duality gap of a feasible β, and the intercept that goes with it.

The formulas are in native/engine/smo/kkt_report.hpp, since the batched solver stops by them too.
Here they are applied to any backend.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from maxmargin._native import engine
from maxmargin._types import record
from maxmargin.optim.backend import GapTerms
from maxmargin.optim.certificate import GAP_FACTOR, Certificate, Status, is_optimal, relative_gap

#: However noisy its kernel, a novelty detector's objective counts as zero only under this fraction
#: of the largest that ‖w‖² could be.
ZERO_FRACTION: float = engine.ZERO_FRACTION


@record()
class KKTReport:
    """How near a β is to the optimum, and the model (Σ βᵢ K(xᵢ, ·) + intercept) / margin.

    Fields are numbers, or arrays with an entry for each problem. The native code fills them in this
    order.
    """

    intercept: Any
    #: ρ for ν-classification, otherwise 1.
    margin: Any
    #: The half-width of the tube: ε, which ν-regression finds for itself.
    epsilon: Any
    #: The KKT violation in the units of the model, so after the division by `margin`.
    violation: Any
    #: How far the intercept is outside the range that the KKT conditions allow. Negative inside.
    misplacement: Any
    #: How much of the violation is the residuals' own error, in the units of the model.
    noise: Any
    #: Whether the violation is too near `noise` to be lowered. Known even with no margin.
    is_rounding: Any
    primal: Any
    dual: Any
    #: The gap that rounding can leave around an optimum of zero, or 0 if that is ruled out.
    zero_rounding: Any
    #: ‖w‖², and a bound on its error.
    squared_norm: Any
    norm_error: Any

    def gap_excess(self, tol: float) -> float:
        """Return the duality gap as a multiple of the largest that counts as closed."""
        return relative_gap(self.primal, self.dual) / (GAP_FACTOR * tol)

    def meets(self, tol: float) -> Any:
        """Return whether the solution is optimal to `tol`, as an array if the fields are arrays."""
        return is_optimal(self.violation, self.primal, self.dual, tol, self.zero_rounding)

    def certificate(self, status: Status) -> Certificate:
        return Certificate(status, self.violation, self.primal, self.dual)


def assess(backend: GapTerms, tol: float, intercepts: list[float] | None = None) -> KKTReport:
    """Compute the KKT violation, both objectives and the intercept of the backend's β.

    `intercepts` are the multipliers of the groups' sums. By default they are those that β implies.
    """
    return KKTReport(*engine.assess(backend, tol, intercepts and (intercepts[0], intercepts[-1])))


def assess_model(terms: GapTerms, tol: float, intercepts: list[float]) -> KKTReport:
    """Do as `assess` with given intercepts, whose misplacement counts as a violation."""
    state = assess(terms, tol, intercepts)
    return (
        replace(state, violation=state.misplacement)
        if state.misplacement > state.violation
        else state
    )


def intercept_costs(backend: GapTerms, state: KKTReport, tol: float) -> tuple[float, ...]:
    """Bound how much the primal objective grows if the intercept is later rounded.

    Return (short move, its cost, long move, its cost), where a cost holds for either direction. The
    primal is convex in the intercept, so a shorter move costs at most in proportion.
    """
    return tuple(engine.intercept_costs(backend, tuple(vars(state).values()), tol))
