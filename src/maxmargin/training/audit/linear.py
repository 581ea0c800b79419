"""Judges a model that keeps w and no multipliers, against a new solution of its problem.

That solution's dual objective bounds the optimum from below, whatever the model is.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from maxmargin._arrays import dense
from maxmargin._types import Data, Floats
from maxmargin.estimators.linear import LinearSVC
from maxmargin.estimators.linear_base import LinearMachine
from maxmargin.estimators.linear_regression import LinearSVR
from maxmargin.estimators.validation import check_features
from maxmargin.solver.certificate import GAP_FACTOR, Certificate
from maxmargin.solver.linear.design import Design, inner, largest
from maxmargin.solver.linear.losses import CrammerSinger
from maxmargin.solver.linear.proof import bounded_scores
from maxmargin.solver.linear.solve import solve_l1

#: The second reference is solved to this share of the tolerance.
_SHARPER = 1e-3


class _Reference(LinearMachine):
    """Keeps the problems that it solves, so that another model can be measured in them."""

    def _solve(self, X: Data, solve: Any, loss_of: Callable[[int], Any], problems: int = 1) -> str:
        self._X, self._loss_of, self._is_l1 = X, loss_of, solve is solve_l1
        return super()._solve(X, solve, loss_of, problems)

    def judge(self, model: Any, tol: float) -> list[Certificate]:
        design = Design.with_constant(self._X, self.intercept_scaling * self.fit_intercept)
        certificates = []
        for problem, proof in enumerate(self.certificate_.parts):
            loss = self._loss_of(problem)
            w, own = (self._weights(each, loss, problem) for each in (model, self))
            penalty = float(np.abs(w).sum()) if self._is_l1 else inner(w, w) / 2
            primal = penalty + loss.value(*bounded_scores(design, w, extended=True))
            apart, error = bounded_scores(design, w - own, extended=True)
            violation = proof.kkt_violation + largest(np.abs(apart) + error)
            found = Certificate("optimal", violation, primal, proof.dual_objective)
            meets = violation <= tol and found.relative_gap <= GAP_FACTOR * tol
            certificates.append(found if meets else replace(found, status="suboptimal"))
        return certificates

    def _weights(self, model: Any, loss: Any, problem: int) -> Floats:
        """w as the solver has it, where the intercept is the weight of a constant feature."""
        w = np.atleast_2d(dense(model.coef_)).astype(np.float64)
        if self.fit_intercept:
            intercept = np.broadcast_to(model.intercept_, len(w))
            w = np.column_stack([w, intercept / self.intercept_scaling])
        if not isinstance(loss, CrammerSinger):
            return w[problem]
        # Of two classes only the difference is kept, and the optimum's weights sum to zero.
        return np.ascontiguousarray((np.vstack([-w, w]) / 2 if len(w) == 1 else w).T)


class _ReferenceSVC(_Reference, LinearSVC):
    pass


class _ReferenceSVR(_Reference, LinearSVR):
    pass


def audit_linear_machine(
    model: Any, ours: Any, X: Any, y: Any, sample_weight: Any, tol: float
) -> list[Certificate]:
    """One certificate for each problem. `ours` is an unfitted estimator of the same problem."""
    X = check_features(model, X, reset=False)
    if not ours.fit_intercept and np.any(model.intercept_):
        raise ValueError("The model has an intercept, but fit_intercept=False. Fit it again.")
    kind = _ReferenceSVC if isinstance(ours, LinearSVC) else _ReferenceSVR
    reference = kind(**ours.get_params())
    reference.set_params(dual="auto", max_iter=-1, max_time=None, verbose=0)

    # At its own tolerance a model of ours is found again, with the multipliers that prove it.
    tolerances = [ours.tol] if isinstance(model, LinearMachine) else []
    best: list[Certificate] = []
    for accuracy in (*tolerances, _SHARPER * tol):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            reference.set_params(tol=accuracy).fit(X, y, sample_weight)
        if isinstance(reference, LinearSVC) and list(reference.classes_) != list(model.classes_):
            raise ValueError(
                f"y has the classes {reference.classes_}, and the model has {model.classes_}. "
                "Pass the X, y and sample_weight of the fit. If a class has no weight, fit "
                "without its rows."
            )
        found = reference.judge(model, tol)
        best = [
            old if old.status == "optimal" else new
            for old, new in zip(best or found, found, strict=True)
        ]
        if all(part.status == "optimal" for part in best):
            break
    return best
