"""The result of SMO, on one problem or on many."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np

from maxmargin._arrays import runs
from maxmargin._types import Floats, Indices, record
from maxmargin.optim.certificate import STATUSES, Certificate, combine_table
from maxmargin.optim.control import Profile, total
from maxmargin.optim.duality import KKTReport

#: The `intercept_costs` of a solution whose intercept is not going to be rounded.
UNKNOWN_COSTS = (0.0, 0.0, 0.0, 0.0)
#: The fields of a `Solution`, besides its report, that have an entry for each problem.
_BY_PROBLEM = ("status", "iterations", "intercept_costs", "n_support", "intercept", "margin")
#: Each status's position in `STATUSES`.
_POSITIONS = {status: float(position) for position, status in enumerate(STATUSES)}


@record()
class Solution:
    """The function Σ coefficients[j] K(x[rows[j]], ·) + intercept, and how near optimal it is.

    A model may have half a million problems, so one `Solution` can hold many, as a `KKTReport` can.
    Their `rows` and `coefficients` then lie end to end, and the other fields are arrays with an
    entry for each problem. By default the function is zero.
    """

    report: KKTReport
    #: A `Status`.
    status: Any
    iterations: Any
    #: From `duality.intercept_costs`, if the model may round the intercept.
    intercept_costs: Any = UNKNOWN_COSTS
    rows: Indices = field(default_factory=lambda: np.empty(0, dtype=np.intp))
    coefficients: Floats = field(default_factory=lambda: np.empty(0))
    #: How many of `rows` each problem has. None if there is only one problem.
    n_support: Any = None
    intercept: Any = 0.0
    #: What β was divided by: 1, except in ν-classification, in SVDD, and in a fit that stopped
    #: short and was scaled to beat a constant.
    margin: Any = 1.0
    profile: Profile = field(default_factory=Profile)

    # One problem

    @classmethod
    def unproven(
        cls, intercept: float = 0.0, epsilon: float = 0.0, iterations: int = 0
    ) -> Solution:
        """Return a solution that claims nothing, for a β that time did not allow to assess."""
        report = KKTReport(
            intercept=intercept,
            margin=1.0,
            epsilon=epsilon,
            violation=math.inf,
            misplacement=math.inf,
            noise=math.inf,
            is_rounding=False,
            primal=math.inf,
            dual=-math.inf,
            zero_rounding=0.0,
            squared_norm=0.0,
            norm_error=0.0,
        )
        return cls(report, "time_limit", iterations)

    def with_beta(self, rows: Indices, beta: Floats, profile: Profile) -> Solution:
        """Return the solution with its function: β and the intercept, divided by the margin."""
        margin = self.report.margin if self.report.violation < math.inf else 1.0
        return replace(
            self,
            rows=rows,
            coefficients=beta / margin,
            intercept=self.report.intercept / margin,
            margin=margin,
            profile=profile,
        )

    def after(self, iterations: int) -> Solution:
        """Return the solution with the iterations added that were taken before this solve began."""
        return replace(self, iterations=iterations + self.iterations) if iterations else self

    # Many problems

    @classmethod
    def of(cls, singles: Sequence[Solution]) -> Solution:
        """Collect solutions of one problem each."""
        reports = np.array([tuple(vars(each.report).values()) for each in singles])
        arrays = {name: np.array([getattr(each, name) for each in singles]) for name in _BY_PROBLEM}
        arrays["n_support"] = np.array([len(each.rows) for each in singles])
        return cls._end_to_end(singles, KKTReport(*reports.T), arrays)

    @classmethod
    def joined(cls, parts: Sequence[Solution]) -> Solution:
        """Concatenate solutions that each hold many problems."""
        if len(parts) == 1:
            return parts[0]
        columns = zip(*(vars(each.report).values() for each in parts), strict=True)
        arrays = {
            name: np.concatenate([getattr(each, name) for each in parts]) for name in _BY_PROBLEM
        }
        return cls._end_to_end(parts, KKTReport(*map(np.concatenate, columns)), arrays)

    @classmethod
    def _end_to_end(
        cls, parts: Sequence[Solution], report: KKTReport, arrays: dict[str, Any]
    ) -> Solution:
        return cls(
            report,
            rows=np.concatenate([each.rows for each in parts]),
            coefficients=np.concatenate([each.coefficients for each in parts]),
            profile=total(each.profile for each in parts),
            **arrays,
        )

    def take(self, problems: Indices) -> Solution:
        """Return the solutions of these problems, in this order."""
        starts = self.n_support.cumsum() - self.n_support
        entries = runs(starts[problems], self.n_support[problems])
        return replace(
            self,
            report=KKTReport(*(column[problems] for column in vars(self.report).values())),
            rows=self.rows[entries],
            coefficients=self.coefficients[entries],
            **{name: getattr(self, name)[problems] for name in _BY_PROBLEM},
        )

    def certificate(self) -> Certificate:
        """Return the certificate of all the problems, with a part for each."""
        report, positions = self.report, list(map(_POSITIONS.get, self.status.tolist()))
        return combine_table(np.array([positions, report.violation, report.primal, report.dual]).T)

    def shifted(self, amounts: Any, tol: float, errors: Any = 0.0) -> Solution:
        """Add `amounts` to the intercepts, and count the rounding of that in the certificates.

        `errors` bounds the error of the amounts themselves.
        """
        intercept = np.asarray(self.intercept + amounts, dtype=np.float64)
        lost = np.asarray(np.abs(intercept - amounts - self.intercept) + errors, dtype=np.float64)
        return replace(self.with_intercepts_off_by(lost, tol), intercept=intercept)

    @np.errstate(all="ignore")
    def with_intercepts_off_by(self, errors: Floats, tol: float) -> Solution:
        """Return the solutions with certificates that allow for these errors in the intercepts.

        One that then misses `tol` becomes "stalled".
        """
        if not np.count_nonzero(errors):
            return self
        old, is_off, error = self.report, errors > 0, errors[:, None]
        moves, costs = self.intercept_costs[:, ::2], self.intercept_costs[:, 1::2]
        added = np.where(error <= moves, costs * error / moves, np.inf).min(axis=1)
        violation = np.maximum(old.violation, old.misplacement + errors)
        report = replace(
            old,
            primal=np.where(is_off, old.primal + added, old.primal),
            violation=np.where(is_off, violation, old.violation),
        )
        is_spoiled = (self.status == "optimal") & ~report.meets(tol)
        is_spoiled |= (self.status == "stationary") & ~(report.violation <= tol)
        return replace(self, report=report, status=np.where(is_spoiled, "stalled", self.status))
