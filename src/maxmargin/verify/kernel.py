"""Verification of an exact kernel model against its dual problems.

The model's coefficients are put back into each problem as β, and checked to be feasible. The
reference kernels then give Kβ with its rounding error, from which the KKT violation and the duality
gap follow.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import dense
from maxmargin._types import Data, Floats, Indices
from maxmargin.formulations.base import Formulation, Task
from maxmargin.formulations.data import Dataset
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.kernels.samples import unwrapped
from maxmargin.model.decision_rules import Sphere
from maxmargin.model.fitted import FittedModel
from maxmargin.optim.backend import Snapshot
from maxmargin.optim.certificate import Certificate, converged
from maxmargin.optim.duality import ZERO_FRACTION, KKTReport, assess, assess_model
from maxmargin.optim.fallback import least_of_kinks
from maxmargin.optim.feasible_points import bounds_of
from maxmargin.optim.problem import DualProblem
from maxmargin.tiles.interface import overflow
from maxmargin.verify.reference import ROUNDOFF, Rounded
from maxmargin.verify.scores import (
    LinearScores,
    Scores,
    in_extended_precision,
    scores_of,
    sums_by_output,
)

#: A coefficient may exceed its bound by this fraction, which is put down to rounding.
_BOUND_ROUNDING = 1e-11
#: Σβ may miss its equality constraint by this fraction of ‖β‖₁, after the rounding of many steps.
_SUM_ROUNDING = 1e-9
#: A coefficient that is inside its bound by at most this fraction is on it. Any other is free.
_ON_BOUND = 1e-14
#: An objective counts as zero within this multiple of the solver's allowance, so that what the
#: solver took for zero is zero here too.
_ZERO_ALLOWANCE = 4
#: Scores whose rounding exceeds this fraction of `tol` are computed again in extended precision.
_MOST_NOISE = 0.01
#: The fraction of `tol` that a choice of ε may use up, so that rounding cannot take it past `tol`.
_EPSILON_ALLOWANCE = 0.999
#: The problems that stay the same when their targets and their intercept move alike.
_SHIFTABLE = ("soft", "hard-tube", "nu-tube")
#: The advice that ends each error about data that does not match the model.
_ADVICE = "Pass the X, y and sample_weight of the fit, in the same order, and keep its parameters."
#: The certificate of an output for which nothing can be shown.
_UNPROVEN = Certificate("suboptimal", np.inf, np.inf, -np.inf)


# An overflow is reported once it reaches the residuals.
@np.errstate(all="ignore")
def verify_kernel_model(
    formulation: Formulation,
    data: Dataset,
    model: FittedModel[Any],
    tol: float,
    threads: int,
    w: Any = None,
) -> list[Certificate]:
    """Return a certificate for each output of an exact kernel model, from its training data.

    `w` is what a linear model of another library predicts with, in place of the expansion's.
    """
    task, expansion = formulation.task(data), model.expansion
    check_outputs(task, model)
    support, columns = _support_rows(model, data), expansion.coefficients
    if not (np.isfinite(expansion.intercepts).all() and np.isfinite(columns.data).all()):
        raise ValueError("The model's coefficients are not finite. Fit it again.")
    X = data.X if isinstance(model.kernel, Precomputed) else data.only(task.weight > 0).X

    def verify_on(rows: Data) -> tuple[list[Certificate], bool]:
        scores = scores_of(model, rows, support, threads, movable=formulation.ignores_origin)
        return _verify_outputs(task, model, support, scores, w, tol)

    certificates, rounding_matters = verify_on(X)
    if rounding_matters and (extended := in_extended_precision(model.kernel, X)) is not None:
        return verify_on(extended)[0]
    return certificates


def _verify_outputs(
    task: Task, model: FittedModel[Any], support: Indices, scores: Scores, w: Any, tol: float
) -> tuple[list[Certificate], bool]:
    """Return each output's certificate, and whether rounding may have affected any of them."""
    intercepts, canceled = _intercepts(model, scores, w)
    formulation, columns, rounding_matters = task.formulation, model.expansion.coefficients, False
    certificates, diagonal = [], _Diagonal(scores)
    claims = model.certificate.parts if model.certificate else ()
    is_unproven = bool(claims) and all(
        part.status == "time_limit" and part.dual_objective == -np.inf for part in claims
    )
    stopped_short = model.certificate is not None and not converged(model.certificate.status)
    for output, sums in enumerate(sums_by_output(task, scores)):
        problem, coefficients = task.problem(output, diagonal), np.zeros(len(task.weight))
        entries = slice(*columns.indptr[output : output + 2])
        coefficients[support[columns.indices[entries]]] = columns.data[entries]
        scale = formulation.scale(problem, coefficients)
        # `max_time` skipped this output, or left a subsample fit, whose Σβ is not this problem's.
        if np.isnan(scale) or (is_unproven and problem.start.any()):
            certificates.append(_UNPROVEN)
            continue
        sums = (sums + Rounded(0.0, diagonal.error / 2 + canceled))[problem.rows]
        intercept = float(scale * formulation.multiplier(intercepts[output], task.summary, output))
        if problem.kind in _SHIFTABLE and np.spacing(abs(intercept)) > _MOST_NOISE * tol:
            # Residuals near a huge intercept would each be rounded at its size.
            problem, intercept = replace(problem, target=problem.target - intercept), 0.0
        errors = problem.target - scale * sums.value - intercept
        beta = _within_bounds(problem, scale * coefficients, errors)
        if not _meets_equality_constraints(problem, beta, stopped_short):
            certificates.append(_UNPROVEN)
            continue
        snapshot = _snapshot(replace(problem, start=beta), sums, scale)
        report = _kkt_report(snapshot, intercept, scale, tol)
        if problem.kind == "novelty":
            report = replace(report, zero_rounding=_zero_rounding(snapshot, report, scores))
        certificates.append(_certificate(report, tol, model.kernel.is_valid))
        rounding_matters |= report.noise > _MOST_NOISE * tol
        if not (rounding_matters or report.meets(tol)):
            unrounded = _kkt_report(
                replace(snapshot, error=0 * snapshot.error), intercept, scale, tol
            )
            rounding_matters = replace(unrounded, zero_rounding=report.zero_rounding).meets(tol)
    return certificates, rounding_matters


def _zero_rounding(snapshot: Snapshot, report: KKTReport, scores: Scores) -> float:
    """Return the size below which a novelty detector's objective counts as zero.

    It is larger than the solver's, so that what the solver took for zero is zero here too.
    """
    problem = snapshot.problem
    longest_w = problem.start @ np.sqrt(np.abs(scores.diagonal().value[problem.rows]))
    zero = float(_ZERO_ALLOWANCE * ZERO_FRACTION * longest_w**2)
    # With no targets, w = 0 is feasible, so the dual objective alone shows an optimum of zero.
    return np.inf if not snapshot.largest_target and abs(report.dual) <= zero else zero


class _Diagonal:
    """A callable that gives K(x, x) to a formulation that needs it, and records its error.

    That error then counts in the residuals.
    """

    def __init__(self, scores: Scores) -> None:
        self._scores, self.error = scores, 0.0

    def __call__(self) -> Floats:
        diagonal = self._scores.diagonal()
        self.error = diagonal.error
        return diagonal.value


def _intercepts(model: FittedModel[Any], scores: Scores, w: Any) -> tuple[Floats, float]:
    """Return the intercepts that go with `scores`, whose rows may be measured from another origin.

    Also return the size of the terms that canceled in them, which adds to each residual's error.
    """
    if not isinstance(scores, LinearScores):
        return model.expansion.intercepts, 0.0
    if isinstance(model.decision_rule, Sphere):  # it predicts from its radius, whatever the origin
        squared_norm = float(np.sum(scores.w**2))
        return np.array([model.decision_rule.squared_radius - squared_norm]), squared_norm
    columns = np.flatnonzero(scores.origin)
    # Use the w that the model predicts with, whose last digits a distant origin magnifies.
    w = dense((model.expansion.w if w is None else w)[columns]).astype(np.longdouble)
    return model.expansion.intercepts + scores.origin[columns] @ w, 0.0


def check_classes(given: Any, fitted: Any) -> None:
    """Raise ValueError unless the data's classes are the model's. A regression has None."""
    if not np.array_equal(np.asarray(given, object), np.asarray(fitted, object)):
        raise ValueError(
            f"y has the classes {given}, and the model has {fitted}. {_ADVICE} "
            "If a class has no weight, fit without its rows."
        )


def check_outputs(task: Task, model: FittedModel[Any]) -> None:
    """Raise ValueError unless the data has the model's classes, or its number of targets."""
    if task.summary.classes is not None:
        check_classes(task.summary.classes, model.classes)
    if len(task.outputs) != (outputs := len(model.expansion.intercepts)):
        raise ValueError(
            f"y has {len(task.outputs)} targets, and the model has {outputs}. {_ADVICE}"
        )


def _support_rows(model: FittedModel[Any], data: Dataset) -> Indices:
    """Return the indices of the rows of X that are the model's centers. Refuse other data."""
    X, shape = data.X, tuple(model.shape)
    if any(fitted != given for fitted, given in zip(shape, X.shape, strict=False)):
        if shape[0] == len(model.support) and model.certificate is None:
            raise ValueError(
                "This model was imported with its support vectors alone, as from a LIBSVM file, "
                "and does not record its training problem. Fit it on its data."
            )
        raise ValueError(f"X has shape {X.shape}, and the training data had {shape}. {_ADVICE}")
    # scikit-learn numbers the rows after dropping those without weight.
    numberings = [np.arange(X.shape[0]), np.flatnonzero(data.weight)]
    centers = model.expansion.centers
    for rows in numberings[:: -1 if model.certificate is None else 1]:
        if model.support.max(initial=-1) < len(rows):
            support = rows[model.support]
            if (
                isinstance(model.kernel, Precomputed)
                or not centers.shape[0]
                or _equal(X[support], centers)
            ):
                return support
    raise ValueError(f"X is not the training data: it lacks the support vectors. {_ADVICE}")


def _equal(A: Any, B: Any) -> bool:
    """Return whether two sets of samples, or two samples, are equal. NaN equals itself."""
    A, B = (
        np.asarray(each) if hasattr(each, "columns") else each for each in map(unwrapped, (A, B))
    )
    if sp.issparse(A) or sp.issparse(B):
        A, B = sp.csr_array(A), sp.csr_array(B)
        return (A != B).nnz == np.isnan(A.data).sum() == np.isnan(B.data).sum()
    if isinstance(A, list | tuple) or getattr(A, "dtype", np.dtype(float)).kind == "O":
        return len(A) == len(B) and all(map(_equal, A, B))
    return np.array_equal(A, B, equal_nan=np.asarray(A).dtype.kind == "f")


def _within_bounds(problem: DualProblem, coefficients: Floats, errors: Floats) -> Floats:
    """Return the problem's β, from a coefficient for each row of the data.

    Values within rounding of a bound are put on it. Raise ValueError for any that is further
    outside.
    """
    beta, lower, upper = coefficients[problem.rows], problem.lower, problem.upper
    if problem.kind == "nu-tube":
        beta = _split_by_sign(problem, beta[: problem.size // 2], errors[: problem.size // 2])
    for bound in (lower, upper):
        rounding = np.where(np.abs(beta) > np.abs(bound), _BOUND_ROUNDING, _ON_BOUND)
        is_on = (np.abs(beta - bound) <= rounding * np.abs(bound)) & np.isfinite(bound)
        beta = np.where(is_on, bound, beta)

    is_outside = coefficients != 0
    is_outside[problem.rows] = False
    is_outside[problem.rows[(beta < lower) | (beta > upper)]] = True
    if len(outside := is_outside.nonzero()[0]):
        raise ValueError(
            f"The model is not feasible for this data: the coefficient of row {outside[0]} is "
            f"outside the bounds that its label, its weight and C allow. {_ADVICE}"
        )
    return beta


def _meets_equality_constraints(problem: DualProblem, beta: Floats, stopped_short: bool) -> bool:
    """Return whether β meets the dual's equality constraints.

    Return False only if rounding in a fit that stopped short explains the miss. For any other miss,
    raise ValueError.
    """
    change = beta - problem.start
    excess = max((change.sum(where=group) for group in problem.groups()), key=abs)
    if abs(excess) <= _SUM_ROUNDING * np.abs(beta).sum():
        return True
    # Past float64's limit, β can swing out to its bounds and fall back to little but rounding.
    if stopped_short and abs(excess) <= _SUM_ROUNDING * bounds_of(problem).sum():
        return False
    raise ValueError(
        "The model is not feasible for this data: the sum of its coefficients misses the "
        f"dual's equality constraint by {excess:.3g}. {_ADVICE}"
    )


def _split_by_sign(problem: DualProblem, net: Floats, errors: Floats) -> Floats:
    """Split ν-regression's coefficients α − α* into its 2n variables, α and −α*.

    Where ε is zero, both may be non-zero in one row.
    """
    alpha, minus_alpha_star = np.maximum(net, 0), np.minimum(net, 0)
    budget, room = problem.start[: len(net)].sum(), problem.upper[: len(net)] - np.abs(net)
    unspent, both = budget - alpha.sum(), np.zeros_like(net)
    if unspent > _SUM_ROUNDING * budget:
        order = np.argsort(np.abs(errors))  # only a row that is fitted exactly should hold both
        room = np.maximum(room, 0)[order]
        both[order] = np.clip(unspent - (np.cumsum(room) - room), 0, room)
    return np.r_[alpha + both, minus_alpha_star - both]


def _snapshot(problem: DualProblem, sums: Rounded, scale: float) -> Snapshot:
    """Return the residuals and their errors at β = `problem.start`, where Kβ = scale × sums."""
    residual = problem.target - scale * sums.value
    error = ROUNDOFF * (scale * sums.error + np.abs(residual))
    if not np.isfinite(error).all():
        raise overflow()
    return Snapshot(problem, residual, error)


def _kkt_report(snapshot: Snapshot, intercept: float, margin: float, tol: float) -> KKTReport:
    """Return the KKT report of the model with this intercept.

    Only ν-classification uses `margin`.
    """
    if snapshot.kind == "nu-margin":
        return assess_model(snapshot, tol, [intercept - margin, intercept + margin])
    if snapshot.kind != "nu-tube":
        return assess_model(snapshot, tol, [intercept])
    reports = [
        assess_model(snapshot, tol, [intercept + epsilon, intercept - epsilon])
        for epsilon in _candidate_epsilons(snapshot, intercept, tol)
    ]
    return min(reports, key=lambda report: (not report.meets(tol), report.violation > tol))


def _candidate_epsilons(snapshot: Snapshot, intercept: float, tol: float) -> list[float]:
    """Return the values of ε to try for a ν-regression model.

    Its ε does not affect its predictions, so any that meets the conditions will do. The candidates
    are the one that β implies, the one with the least gap among those that keep the violation
    within `tol`, and the one with the least violation.
    """
    problem, (above, below) = snapshot.problem, snapshot.extremes()
    least = max(above.max_up - intercept, intercept - below.min_low)
    most = min(above.min_low - intercept, intercept - below.max_up)
    misses = np.where(problem.upper > 0, 1, -1) * (snapshot.residual - intercept)
    slope = np.abs(problem.start).sum() - bounds_of(problem).sum()
    cheapest = least_of_kinks(misses, bounds_of(problem), slope)
    allowed = min(max(cheapest, least - _EPSILON_ALLOWANCE * tol), most + _EPSILON_ALLOWANCE * tol)
    epsilons = assess(snapshot, tol).epsilon, allowed, (least + most) / 2
    return [epsilons[0], *filter(np.isfinite, epsilons[1:])]


def _certificate(report: KKTReport, tol: float, valid_kernel: bool) -> Certificate:
    """Turn a KKT report into a certificate. An indefinite kernel can at best be "stationary"."""
    if not valid_kernel:  # the gap proves nothing
        return report.certificate("stationary" if report.violation <= tol else "suboptimal")
    return report.certificate("optimal" if report.meets(tol) else "suboptimal")
