"""The certificate of a fit, and the rule for the status "optimal".

A solution is optimal if its KKT violation is at most tol, and its duality gap at most 10 tol
relative to the objectives. `is_optimal` is that rule, and `optim.duality` computes the figures.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from maxmargin._idioms import public
from maxmargin._types import Floats

#: How a solve ended, from the best to the worst. `_MEANING` explains each.
Status = Literal[
    "optimal", "stationary", "approximate", "iteration_limit", "time_limit", "stalled", "suboptimal"
]
#: The statuses in that order. An array holds a status as its position here.
STATUSES: tuple[Status, ...] = get_args(Status)

#: The relative gap of an optimal solution is at most this many times ``tol``.
GAP_FACTOR = 10

_MEANING: dict[Status, str] = {
    "optimal": "the KKT conditions hold and the duality gap is closed, to the tolerance",
    "stationary": "the KKT conditions hold; the kernel is not known to be valid, so the gap "
    "proves nothing",
    "approximate": "a model on few centers, which is not the exact SVM",
    "iteration_limit": "stopped by max_iter before the tolerance was met",
    "time_limit": "stopped by max_time before the tolerance was met",
    "stalled": "progress ended before the tolerance was met",
    "suboptimal": "the model misses the optimum of this problem by more than the tolerance",
}


class _Parts:
    """The descriptor of `Certificate.parts`, which turns a table into a tuple when first read.

    A model may have half a million class pairs, and few callers look at each.
    """

    def __get__(self, certificate: Any, owner: type | None = None) -> tuple[Certificate, ...]:
        if certificate is None:
            return ()
        if isinstance(parts := vars(certificate)["parts"], np.ndarray):
            rows = parts.tolist()
            parts = tuple(Certificate(STATUSES[int(status)], *rest) for status, *rest in rows)
            vars(certificate)["parts"] = parts
        return parts

    def __set__(self, certificate: Any, parts: tuple[Certificate, ...] | Floats) -> None:
        vars(certificate)["parts"] = parts


@public
@dataclass(frozen=True, repr=False)
class Certificate:
    """How close a fitted model is to the optimum of its training problem.

    Each number is accurate to float64, or is a bound on the safe side.

    Attributes
    ----------
    status : str
        "optimal" means ``kkt_violation <= tol`` and ``relative_gap <= 10 * tol``. Only an optimum
        of zero, which has no relative gap, is excused the second.
        "stationary" is the same for a kernel that is not known to be positive semidefinite, where
        the gap proves nothing. "iteration_limit", "time_limit" and "stalled" say why the solver
        stopped short of that. Only `certify` gives "suboptimal", to a model that falls short for
        no recorded reason. "approximate" is a model on few centers. Its fit's objectives bound the
        best function that the centers span, to ``relative_gap <= tol``; those from `certify` bound
        the exact SVM's.
    kkt_violation : float
        The largest violation of the optimality conditions, in units of the decision function.
    primal_objective : float
        An upper bound on the optimum.
    dual_objective : float
        A lower bound on the optimum.
    parts : tuple of Certificate
        One for each problem solved: class pairs, in the order of ``intercept_``, or targets.
        The whole has their worst status and violation, and the sums of their objectives.
    """

    status: Status
    kkt_violation: float
    primal_objective: float
    dual_objective: float
    parts: _Parts = _Parts()

    @property
    def duality_gap(self) -> float:
        """How far the model's objective can be from the optimum: primal minus dual."""
        return max(self.primal_objective - self.dual_objective, 0.0)

    @property
    def relative_gap(self) -> float:
        """The gap over the larger of the two objectives' magnitudes."""
        return relative_gap(self.primal_objective, self.dual_objective)

    def __repr__(self) -> str:
        lines = [
            f"Certificate: {self.status} ({_MEANING[self.status]})",
            f"  KKT violation     {self.kkt_violation:.3g}",
            f"  primal objective  {self.primal_objective:.10g}",
            f"  dual objective    {self.dual_objective:.10g}",
            f"  duality gap       {self.duality_gap:.3g} (relative {self.relative_gap:.2g})",
        ]
        if len(self.parts) > 1:
            alike = sum(part.status == self.status for part in self.parts)
            lines.append(f"  problems          {len(self.parts)}, of which {alike} {self.status}")
        return "\n".join(lines)


def relative_gap(primal: float, dual: float) -> float:
    """Return the duality gap over the larger |objective|, or infinity if the gap is not finite.

    It tells how far off a solution is, and `gap_is_closed` whether that is near enough. The native
    loops stop by its twin in native/common/duality_gap.hpp.
    """
    gap = primal - dual
    if not 0 < gap < math.inf:
        return 0.0 if gap <= 0 else math.inf
    return gap / max(abs(primal), abs(dual))


def gap_is_closed(primal: Any, dual: Any, relative_gap: float, zero_rounding: Any = 0.0) -> Any:
    """Return whether the duality gap is at most `relative_gap` times the larger |objective|.

    The objectives may be numbers or arrays. Every solver and `certify` decide by this function.

    No rounding excuses a gap, except around an optimum of zero: both objectives are then rounding
    errors, and their ratio means nothing. `zero_rounding` is the gap that those errors can make, or
    0 if the optimum cannot be zero.
    """
    gap = primal - dual
    is_small = (gap <= relative_gap * abs(primal)) | (gap <= relative_gap * abs(dual))
    is_zero = (abs(dual) <= zero_rounding) & (gap <= zero_rounding)
    return (is_small | is_zero) & (gap < math.inf)


def is_optimal(violation: Any, primal: Any, dual: Any, tol: float, zero_rounding: Any = 0.0) -> Any:
    """Return whether these figures, numbers or arrays, earn the status "optimal"."""
    return (violation <= tol) & gap_is_closed(primal, dual, GAP_FACTOR * tol, zero_rounding)


def converged(status: Status) -> bool:
    """Return whether this status means that the solver met its tolerance."""
    return status in ("optimal", "stationary", "approximate")


def combine(parts: Sequence[Certificate]) -> Certificate:
    """Return the certificate of independent problems: the worst status and violation, and sums."""
    return Certificate(
        status=max((part.status for part in parts), key=STATUSES.index),
        kkt_violation=max(part.kkt_violation for part in parts),
        primal_objective=sum(part.primal_objective for part in parts),
        dual_objective=sum(part.dual_objective for part in parts),
        parts=tuple(parts),
    )


def combine_table(parts: Floats) -> Certificate:
    """Do as `combine`, for a table with the columns status position, violation, primal and dual."""
    if len(parts) == 1:
        status, violation, primal, dual = parts.tolist()[0]
    else:
        status, violation = parts[:, :2].max(axis=0).tolist()
        primal, dual = parts[:, 2:].sum(axis=0).tolist()
    return Certificate(STATUSES[int(status)], violation, primal, dual, parts)


def table_of_parts(certificate: Certificate) -> Floats:
    """Return the certificate's parts as the table that `combine_table` takes, in C order."""
    if isinstance(parts := vars(certificate)["parts"], np.ndarray):
        return np.ascontiguousarray(parts)
    rows = [
        (STATUSES.index(own.status), own.kkt_violation, own.primal_objective, own.dual_objective)
        for own in parts
    ]
    return np.array(rows, float).reshape(-1, 4)
