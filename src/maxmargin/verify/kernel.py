"""Verification of an exact kernel model against its dual problems.

The model's coefficients are put back into each problem as β, and checked to be feasible. The
reference kernels then give Kβ with its rounding error, from which the KKT violation and the duality
gap follow.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import dense, largest
from maxmargin._types import Floats, Indices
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
from maxmargin.optim.problem import DualProblem, ProblemBatch
from maxmargin.tiles.interface import overflow
from maxmargin.verify.feasibility import (
    ADVICE,
    coefficients_in,
    meets_equality_constraints,
    within_bounds,
)
from maxmargin.verify.reference import ROUNDOFF, Rounded, one_rounding
from maxmargin.verify.scores import (
    KernelScores,
    LinearScores,
    OutputSums,
    Scores,
    in_extended_precision,
    scores_of,
)

#: The variables of the problems that are checked together, which bounds memory.
_BATCH_VARIABLES = 1 << 16
#: An objective counts as zero within this multiple of the solver's allowance, so that what the
#: solver took for zero is zero here too.
_ZERO_ALLOWANCE = 4
#: Scores whose rounding exceeds this fraction of `tol` are computed again in extended precision.
_MOST_NOISE = 0.01
#: The fraction of `tol` that a choice of ε may use up, so that rounding cannot take it past `tol`.
_EPSILON_ALLOWANCE = 0.999
#: The problems that stay the same when their targets and their intercept move alike.
_SHIFTABLE = ("soft", "hard-tube", "nu-tube")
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

    scores = scores_of(model, X, support, threads, movable=formulation.ignores_origin)
    certificates, rounding_matters = _verify_outputs(task, model, support, scores, w, tol)
    if rounding_matters and isinstance(scores, KernelScores):  # a linear w is extended already
        scores = in_extended_precision(model, X, support, threads)
        return _verify_outputs(task, model, support, scores, w, tol)[0]
    return certificates


class _Claim(NamedTuple):
    """One output of a model, in the units of its dual problem, which starts at the model's β."""

    problem: DualProblem
    #: Kβ for each variable.
    sums: Rounded
    intercept: float
    #: The factor from the model's coefficients to β, which is ν-classification's margin.
    scale: float


def _verify_outputs(
    task: Task, model: FittedModel[Any], support: Indices, scores: Scores, w: Any, tol: float
) -> tuple[list[Certificate], bool]:
    """Return each output's certificate, and whether rounding may have affected any of them."""
    certificates, rounding_matters = [], False
    for claim in _claims(task, model, support, scores, w):
        if claim is None:
            certificates.append(_UNPROVEN)
            continue
        report = _kkt_report(claim, tol, ROUNDOFF)
        if claim.problem.kind == "novelty":
            report = replace(report, zero_rounding=_zero_rounding(claim.problem, report, scores))
        certificates.append(_certificate(report, tol, model.kernel.is_valid))
        rounding_matters |= report.noise > _MOST_NOISE * tol
        if not (rounding_matters or certificates[-1].status == "optimal" or report.meets(tol)):
            unrounded = replace(_kkt_report(claim, tol, 0.0), zero_rounding=report.zero_rounding)
            rounding_matters = unrounded.meets(tol)
    return certificates, rounding_matters


def _claims(
    task: Task, model: FittedModel[Any], support: Indices, scores: Scores, w: Any
) -> Iterator[_Claim | None]:
    """Yield each output's claim, or None where the fit stopped before it had a feasible β."""
    intercepts, canceled = _intercepts(model, scores, w)
    formulation, all_sums, diagonal = task.formulation, OutputSums(task, scores), _Diagonal(scores)
    stopped_short = model.certificate is not None and not converged(model.certificate.status)
    parts = model.certificate.parts if model.certificate and stopped_short else ()
    is_unproven = bool(parts) and all(
        part.status == "time_limit" and part.dual_objective == -np.inf for part in parts
    )
    step = max(_BATCH_VARIABLES // largest(task.sizes), 1)
    for first in range(0, len(intercepts), step):
        outputs = np.arange(first, min(first + step, len(intercepts)))
        joined, segments = batch = task.batch(outputs, diagonal)
        coefficients = coefficients_in(batch, first, model.expansion.coefficients, support)
        scales = np.array([formulation.scale(*each) for each in _parts(batch, coefficients)])
        multipliers = scales * formulation.multiplier(intercepts[outputs], task.summary, outputs)
        sums = all_sums.at(joined.rows, segments.spread(outputs))
        # A regression's targets and intercept were rounded if their median was taken from them.
        is_shifted = formulation.multiplier(np.zeros(len(outputs)), task.summary, outputs) != 0
        of_shift = np.abs(joined.target) + segments.spread(np.abs(multipliers).astype(float))
        of_shift = np.where(segments.spread(is_shifted), of_shift, 0.0)
        sums += Rounded(0.0, diagonal.errors(joined.rows) / 2 + canceled + of_shift)
        sums = Rounded(*segments.spread(scales) * np.array([sums.value, sums.error]))

        # `max_time` skipped an output, or left a subsample fit, whose Σβ is not this problem's.
        is_due = ~(np.isnan(scales) | (is_unproven & (segments.max(np.abs(joined.start)) > 0)))
        beta = np.where(segments.spread(is_due), segments.spread(scales) * coefficients, 0.0)
        beta = within_bounds(batch, beta, joined.target - sums.value - segments.spread(multipliers))
        beta = np.where(segments.spread(is_due), beta, joined.start)
        is_due &= meets_equality_constraints(batch, beta, stopped_short)
        for at, (problem, *own) in enumerate(
            _parts(batch.starting_at(beta), sums.value, sums.error)
        ):
            claim = _Claim(problem, Rounded(*own), float(multipliers[at]), float(scales[at]))
            yield claim if is_due[at] else None


def _parts(batch: ProblemBatch, *arrays: Floats) -> Iterator[tuple[Any, ...]]:
    """Yield each problem, as a view, with its part of each of the arrays."""
    whole = batch.joined
    for start, stop in pairwise(batch.segments.edges.tolist()):
        own = slice(start, stop)
        box = whole.target[own], whole.lower[own], whole.upper[own], whole.start[own]
        problem = DualProblem(whole.rows[own], *box, whole.epsilon, whole.kind, whole.smoothing)
        yield problem, *[each[own] for each in arrays]


def _zero_rounding(problem: DualProblem, report: KKTReport, scores: Scores) -> float:
    """Return the size below which a novelty detector's objective counts as zero.

    It is larger than the solver's, so that what the solver took for zero is zero here too.
    """
    longest_w = problem.start @ np.sqrt(np.abs(scores.diagonal().value[problem.rows]))
    zero = float(_ZERO_ALLOWANCE * ZERO_FRACTION * longest_w**2)
    # With no targets, w = 0 is feasible, so the dual objective alone shows an optimum of zero.
    return np.inf if not problem.target.any() and abs(report.dual) <= zero else zero


class _Diagonal:
    """A callable that gives K(x, x) to a formulation that needs it, and records its error.

    That error then counts in the residuals.
    """

    def __init__(self, scores: Scores) -> None:
        self._scores = scores
        self._errors: Floats | None = None

    def __call__(self) -> Floats:
        diagonal = self._scores.diagonal()
        self._errors = diagonal.error
        return diagonal.value

    def errors(self, rows: Indices) -> Floats | float:
        return 0.0 if self._errors is None else self._errors[rows]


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
            f"y has the classes {given}, and the model has {fitted}. {ADVICE} "
            "If a class has no weight, fit without its rows."
        )


def check_outputs(task: Task, model: FittedModel[Any]) -> None:
    """Raise ValueError unless the data has the model's classes, or its number of targets."""
    if task.summary.classes is not None:
        check_classes(task.summary.classes, model.classes)
    if len(task.outputs) != (outputs := len(model.expansion.intercepts)):
        raise ValueError(
            f"y has {len(task.outputs)} targets, and the model has {outputs}. {ADVICE}"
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
        raise ValueError(f"X has shape {X.shape}, and the training data had {shape}. {ADVICE}")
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
    raise ValueError(f"X is not the training data: it lacks the support vectors. {ADVICE}")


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


def _snapshot(problem: DualProblem, sums: Rounded, roundoff: float) -> Snapshot:
    """Return the residuals and their errors at β = `problem.start`, where Kβ = `sums`."""
    residual = problem.target - sums.value
    error = roundoff * (sums.error + np.abs(residual))
    if not math.isfinite(largest(error)):
        raise overflow()
    return Snapshot(problem, residual, error)


def _kkt_report(claim: _Claim, tol: float, roundoff: float) -> KKTReport:
    """Return the KKT report of the claim, with each rounding counted as `roundoff`."""
    problem, sums, intercept, margin = claim
    snapshot = _snapshot(problem, sums, roundoff)
    width, constant = assess(snapshot, tol).epsilon if problem.kind == "nu-tube" else 0.0, 0.0
    if problem.kind in _SHIFTABLE and math.ulp(abs(intercept) + abs(width)) > _MOST_NOISE * tol:
        # Residuals near a huge multiplier would each be rounded at its size. Each group's sum is
        # fixed, so taking its multiplier from its targets changes the objectives by a constant.
        centered = problem.target.astype(np.longdouble) - intercept
        target = (centered - np.where(problem.upper > 0, width, -width)).astype(np.float64)
        error = (sums.error + one_rounding(centered) + np.abs(target)).astype(np.float64)
        snapshot = _snapshot(replace(problem, target=target), Rounded(sums.value, error), roundoff)
        intercept, constant = 0.0, width * float(np.abs(problem.start).sum())
    if problem.kind == "nu-margin":
        return assess_model(snapshot, tol, [intercept - margin, intercept + margin])
    if problem.kind != "nu-tube":
        return assess_model(snapshot, tol, [intercept])
    reports = [
        assess_model(snapshot, tol, [intercept + epsilon, intercept - epsilon])
        for epsilon in _candidate_epsilons(snapshot, intercept, tol)
    ]
    reports = [replace(r, primal=r.primal + constant, dual=r.dual + constant) for r in reports]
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
