"""Builds a `FittedModel` from solved problems, however and wherever they were solved.

If `max_time` cut short a step outside the solver, the model is marked "time_limit" here.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import compressed, rows_of
from maxmargin._types import Data, Floats, Indices
from maxmargin.formulations.base import Task
from maxmargin.kernels import Kernel
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.model.expansion import Expansion
from maxmargin.model.fitted import Diagnostics, FittedModel, Schema
from maxmargin.optim.certificate import combine, converged
from maxmargin.optim.control import Control
from maxmargin.optim.paths import Plan
from maxmargin.optim.solution import Solution
from maxmargin.runtime.progress import scale_advice


class Space(NamedTuple):
    """The rows of a fit, and the kernel that they were fitted with."""

    kernel: Kernel
    gamma: float
    X: Data
    schema: Schema
    #: What was subtracted from the solver's rows, under a linear kernel.
    origin: Floats | None


def assemble(
    task: Task, space: Space, solution: Solution, plan: Plan, tol: float
) -> FittedModel[Any]:
    """Build the model from `fits`, which has the solver's function for each output."""
    formulation, summary = task.formulation, task.summary
    solution = formulation.read(solution, summary, tol)
    support, counts, coefficients = _gathered(task, solution, plan.method == "batched SMO")
    is_precomputed = isinstance(space.kernel, Precomputed)
    centers = support if is_precomputed else rows_of(space.X, support)
    expansion = Expansion(space.kernel, centers, coefficients, solution.intercept)
    decision_rule = formulation.decision_rule_of(solution, summary, counts)
    if space.origin is not None:
        solution = formulation.with_origin_restored(solution, expansion, space.origin, tol)
        expansion = replace(expansion, intercepts=solution.intercept)

    certificate, advice = solution.certificate(), ""
    if certificate.status == "stalled":
        of_features = "" if is_precomputed else scale_advice(space.X, space.schema)
        advice = formulation.stall_advice(solution, tol, of_features)
    return FittedModel(
        expansion=expansion,
        decision_rule=decision_rule,
        schema=space.schema,
        gamma=space.gamma,
        shape=space.X.shape,
        support=support,
        weights=task.weight[support],
        effective_Cs=formulation.effective_C / solution.margin,
        epsilons=solution.report.epsilon.copy(),
        smoothing=formulation.loss_smoothing,
        iterations=solution.iterations,
        certificate=certificate,
        diagnostics=Diagnostics(solution.profile, plan=plan, stall_advice=advice),
    )


def _gathered(
    task: Task, solution: Solution, is_in_order: bool
) -> tuple[Indices, Indices, sp.csc_array]:
    """Merge the outputs' support vectors into one list, ordered by the task's groups (classes).

    Return their rows, the count in each group, and the coefficients with a column for each output.
    `is_in_order` says that each output's rows are in that order already.
    """
    if is_in_order and len(solution.n_support) == 1:
        support = solution.rows
        places, starts = np.arange(len(support)), np.array([0, len(support)])
    else:
        is_support, place = np.zeros(len(task.weight), bool), np.empty(len(task.weight), np.intp)
        is_support[solution.rows] = True
        support = task.grouped_rows[is_support[task.grouped_rows]]
        place[support] = np.arange(len(support))
        places, starts = place[solution.rows], np.zeros(len(solution.n_support) + 1, np.intp)
        solution.n_support.cumsum(out=starts[1:])
    arrays = solution.coefficients.copy(), places, starts
    coefficients = compressed(sp.csc_array, *arrays, (len(support), len(starts) - 1))
    if not is_in_order:
        coefficients.sort_indices()
    return support, task.counts_by_group(support), coefficients


def cut_short(model: FittedModel[Any], step: str) -> FittedModel[Any]:
    """Return the model with a converged status changed to "time_limit".

    The bounds of the certificate still hold. `step` names the interrupted step for the warning.
    """
    if (certificate := model.certificate) is None or not converged(certificate.status):
        return model
    parts = [replace(part, status="time_limit") for part in certificate.parts or (certificate,)]
    diagnostics = replace(model.diagnostics, cut_step=step)
    return replace(model, certificate=combine(parts), diagnostics=diagnostics)


def with_late_calibration_reported(model: FittedModel[Any], control: Control) -> FittedModel[Any]:
    """Mark a calibrated model as cut short if the deadline has passed.

    Past the deadline, calibration skips its folds, so its sigmoids cannot be trusted.
    """
    if len(getattr(model.decision_rule, "slopes", ())) and control.out_of_time():
        return cut_short(model, "the calibration of the probabilities")
    return model
