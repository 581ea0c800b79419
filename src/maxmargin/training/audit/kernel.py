"""Puts a kernel model's coefficients back into its dual problems, and assesses them there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import dense
from maxmargin._native import engine
from maxmargin._types import Data, Floats, Indices
from maxmargin.estimators.base import KernelMachine
from maxmargin.estimators.classification import KernelClassifier
from maxmargin.estimators.novelty import SVDD
from maxmargin.estimators.regression import KernelRegressor
from maxmargin.estimators.validation import check_weights, on_host, without_unweighted_values
from maxmargin.kernels import Linear
from maxmargin.kernels.samples import unwrapped
from maxmargin.model import voting
from maxmargin.solver import formulations
from maxmargin.solver.backend import Extremes, Totals
from maxmargin.solver.certificate import Certificate
from maxmargin.solver.duality import assess
from maxmargin.solver.problem import DualProblem
from maxmargin.solver.starts import fill
from maxmargin.tiles.interface import overflow
from maxmargin.training.kernel_choice import resolve_kernel
from maxmargin.training.running import thread_count
from maxmargin.witness.rounded import ROUNDOFF, Rounded
from maxmargin.witness.scores import KernelScores, LinearScores

Scores = KernelScores | LinearScores

#: The relative error that rounding may leave in a bound, and in a sum after many steps.
_BOUND_ROUNDING, _SUM_ROUNDING = 1e-11, 1e-9
_CURE = "Pass the X, y and sample_weight of the fit, in the same order, and keep its parameters."


# An overflow is reported once it reaches the residuals.
@np.errstate(all="ignore")
def audit_kernel_machine(
    model: Any, ours: Any, X: Any, y: Any, sample_weight: Any, tol: float
) -> list[Certificate]:
    """One certificate for each output. `ours` is an unfitted estimator of the same problem."""
    is_ours = isinstance(model, KernelMachine)
    kernel = model._model.kernel if is_ours else resolve_kernel(model, model._gamma)
    X = model._check_X(X, reset=False) if is_ours else ours._check_X(X, reset=True)
    sample_weight = check_weights(on_host(sample_weight), X.shape[0])
    y, weight = ours._check_y(on_host(y), sample_weight)
    _check_outputs(model, ours, y)
    support = _support_rows(model, X, sample_weight)
    columns = ours._columns(dense(model.dual_coef_), model.n_support_)

    if not weight.all() and ours.kernel != "precomputed":
        X = without_unweighted_values(X, weight)
    offsets: Floats = np.array(model.intercept_, dtype=np.float64)
    if not (np.isfinite(offsets).all() and np.isfinite(columns.data).all()):
        raise ValueError("The model's coefficients are not finite. Fit it again.")
    scores: Scores
    if isinstance(kernel, Linear):
        scores = LinearScores(X, support, columns, movable=ours._balanced)
        offsets = _moved_offsets(model, scores)
    else:
        scores = KernelScores(kernel, X, support, columns, thread_count(ours.n_jobs))

    certificates = []
    for output, (problem, offset, sums) in enumerate(_outputs(ours, scores, y, weight, offsets)):
        coefficients = np.zeros(len(weight))
        coefficients[support] = columns[:, [output]].toarray()[:, 0]
        if problem.kind == "nu-margin" and not coefficients.any():  # `max_time` left it out
            certificates.append(Certificate("suboptimal", np.inf, np.inf, -np.inf))
            continue
        # What the fit divided β by.
        scale = 1.0
        if problem.kind == "nu-margin" or isinstance(ours, SVDD):
            size = 1.0 if isinstance(ours, SVDD) else np.abs(coefficients).sum()
            scale = float(np.abs(problem.start).sum() / (size or 1.0))
        evidence = _Evidence(_started_at(problem, scale * coefficients), sums, scale)
        certificates.append(_judge(evidence, float(scale * offset), scale, tol, kernel.is_valid))
    return certificates


def _moved_offsets(model: Any, scores: LinearScores) -> Floats:
    """A linear model's offsets, once the rows are taken from the origin of `scores`."""
    if isinstance(model, SVDD):
        # A linear sphere predicts from its radius, which does not depend on the origin.
        return -model.offset_ - np.sum(scores.w**2)
    if not scores.origin.any():
        return model.intercept_
    # By the w that the model predicts with, whose last digits a distant origin magnifies.
    return model.intercept_ + model.coef_.astype(np.longdouble) @ scores.origin


def _check_outputs(model: Any, ours: Any, y: Any) -> None:
    if isinstance(ours, KernelClassifier) and ours.classes_.tolist() != model.classes_.tolist():
        raise ValueError(
            f"y has the classes {ours.classes_}, and the model has {model.classes_}. {_CURE} "
            "If a class has no weight, fit without its rows."
        )
    if isinstance(ours, KernelRegressor) and y.shape[1] != len(model.intercept_):
        raise ValueError(
            f"y has {y.shape[1]} targets, and the model has {len(model.intercept_)}. {_CURE}"
        )


def _support_rows(model: Any, X: Data, sample_weight: Floats) -> Indices:
    """The rows of X that are the support vectors."""
    shape = tuple(getattr(model, "shape_fit_", X.shape))
    if any(fitted != given for fitted, given in zip(shape, X.shape, strict=False)):
        if shape[0] == len(model.support_) and np.isnan(getattr(model, "_prices", 0.0)).all():
            raise ValueError(
                "This model was imported with its support vectors alone, as from a LIBSVM file, "
                "and does not record its training problem. Fit it on its data."
            )
        raise ValueError(f"X has shape {X.shape}, and the training data had {shape}. {_CURE}")
    vectors = model.support_vectors_
    # scikit-learn numbers the rows after dropping those without weight.
    numberings = [np.arange(X.shape[0]), np.flatnonzero(sample_weight)]
    if isinstance(model, KernelMachine):
        vectors = vectors if model.kernel == "precomputed" else model._model.support_vectors
    else:
        numberings.reverse()
    for rows in numberings:
        if model.support_.max(initial=-1) < len(rows):
            support = rows[model.support_]
            if vectors.shape[0] == 0 or _equal(X[support], vectors):
                return support
    raise ValueError(f"X is not the training data: it lacks the support vectors. {_CURE}")


def _equal(A: Any, B: Any) -> bool:
    """Of two sets of samples, or of two samples. NaN may pad them, and equals itself."""
    A, B = (
        np.asarray(each) if hasattr(each, "columns") else each for each in map(unwrapped, (A, B))
    )
    if sp.issparse(A) or sp.issparse(B):
        A, B = sp.csr_array(A), sp.csr_array(B)
        return (A != B).nnz == np.isnan(A.data).sum() == np.isnan(B.data).sum()
    if isinstance(A, list | tuple) or getattr(A, "dtype", np.dtype(float)).kind == "O":
        return len(A) == len(B) and all(map(_equal, A, B))
    return np.array_equal(A, B, equal_nan=np.asarray(A).dtype.kind == "f")


def _outputs(
    ours: Any, scores: Scores, y: Any, weight: Floats, offsets: Floats
) -> Iterator[tuple[DualProblem, float, Rounded]]:
    """Each output's problem, the model's offset in it, and Kβ at each of its rows."""
    rows = np.flatnonzero(weight)
    if isinstance(ours, KernelClassifier):
        yield from _class_pairs(ours, scores, y, weight, offsets)
        return
    sums = scores.at(rows, np.arange(len(offsets)))
    if isinstance(ours, KernelRegressor):
        # Σβ = 0, so this shift changes no objective, and it saves digits.
        middles = np.quantile(y[rows], 0.5, axis=0, method="lower")
        for at, middle in enumerate(middles):
            problem = ours._problem(rows, y[rows, at] - middle, weight[rows])
            yield problem, offsets[at] - middle, sums[np.searchsorted(rows, problem.rows), at]
    elif isinstance(ours, SVDD):
        diagonal = scores.diagonal()[rows]
        problem = formulations.enclosing_sphere(rows, weight[rows], ours.nu, diagonal.value)
        # A linear sphere's offset is what ‖w‖² leaves of its squared radius.
        cancelled = np.sum(scores.w**2) if isinstance(scores, LinearScores) else 0.0
        yield problem, offsets[0] / 2, sums[:, 0] + Rounded(0.0, diagonal.error / 2 + cancelled)
    else:
        yield formulations.one_class(rows, weight[rows], ours.nu), offsets[0], sums[:, 0]


def _class_pairs(
    ours: Any, scores: Scores, y: Indices, weight: Floats, offsets: Floats
) -> Iterator[tuple[DualProblem, float, Rounded]]:
    firsts, seconds = voting.pairs(len(ours.classes_))
    members = [np.flatnonzero((y == c) & (weight > 0)) for c in range(len(ours.classes_))]
    # A class's rows are scored only in its own pairs: a column for each other class.
    against = [
        scores.at(rows, np.flatnonzero((firsts == c) | (seconds == c)))
        for c, rows in enumerate(members)
    ]
    for first, second, offset in zip(firsts, seconds, offsets, strict=True):
        rows = np.r_[members[first], members[second]]
        sign = np.where(y[rows] == (second if len(offsets) == 1 else first), 1.0, -1.0)
        one, other = against[first][:, second - 1], against[second][:, first]
        sums = Rounded(np.r_[one.value, other.value], np.r_[one.error, other.error])
        yield ours._problem(rows, sign, weight[rows]), offset, sums


def _started_at(problem: DualProblem, coefficients: Floats) -> DualProblem:
    """The problem with these coefficients, one for each row of the data, as its feasible β."""
    beta, lower, upper = coefficients[problem.rows], problem.lower, problem.upper
    if problem.kind == "nu-tube":
        beta = _split_by_sign(problem, beta[: problem.size // 2])
    for bound in (lower, upper):
        beta = np.where(np.isclose(beta, bound, rtol=_BOUND_ROUNDING, atol=0), bound, beta)

    outside = np.union1d(
        problem.rows[(beta < lower) | (beta > upper)],
        np.setdiff1d(np.flatnonzero(coefficients), problem.rows),
    )
    if len(outside):
        raise ValueError(
            f"The model is not feasible for this data: the coefficient of row {outside[0]} is "
            f"outside the bounds that its label, its weight and C allow. {_CURE}"
        )
    for group in (upper > 0, upper <= 0) if problem.split else (np.True_,):
        excess = np.sum(beta - problem.start, where=group)
        if abs(excess) > _SUM_ROUNDING * np.abs(beta).sum():
            raise ValueError(
                "The model is not feasible for this data: the sum of its coefficients misses the "
                f"dual's equality constraint by {excess:.3g}. {_CURE}"
            )
    return replace(problem, start=beta)


def _split_by_sign(problem: DualProblem, net: Floats) -> Floats:
    """α and −α* from their sum. Where the tube has no width, a row may hold some of both."""
    alpha, minus_alpha_star = np.maximum(net, 0), np.minimum(net, 0)
    budget, room = problem.start[: len(net)].sum(), problem.upper[: len(net)] - np.abs(net)
    unspent, both = budget - alpha.sum(), np.zeros_like(net)
    if unspent > _SUM_ROUNDING * budget:
        both = fill(np.maximum(room, 0), unspent)
    return np.r_[alpha + both, minus_alpha_star - both]


class _Evidence:
    """Implements `solver.backend.Evidence`, for a problem's start, whose Kβ is `scale` × `sums`."""

    precise = True

    def __init__(self, problem: DualProblem, sums: Rounded, scale: float) -> None:
        self.kind, self.epsilon, self._problem = problem.kind, problem.epsilon, problem
        self.largest_target = float(np.abs(problem.target).max())
        residual = problem.target - scale * sums.value
        self._error = ROUNDOFF * (scale * sums.error + np.abs(residual))
        if not np.isfinite(self._error).all():
            raise overflow()
        arrays = residual, problem.start, problem.lower, problem.upper
        self._variables = engine.Variables(*arrays, problem.epsilon, problem.split)

    def extremes(self) -> list[Extremes]:
        groups = range(1 + self._problem.split)
        return [Extremes(*self._variables.extremes(self._error, group)) for group in groups]

    def totals(self, offsets: Sequence[float]) -> Totals:
        return Totals(*self._variables.totals(self._problem.target, self._error, offsets))


def _judge(
    evidence: _Evidence, offset: float, margin: float, tol: float, valid_kernel: bool
) -> Certificate:
    """Of the model with this offset. ν-classification also has a margin."""
    offsets = [offset]
    if evidence.kind == "nu-margin":
        offsets = [offset - margin, offset + margin]
    elif evidence.kind == "nu-tube":
        tube = assess(evidence, tol).tube  # no part of the function, so the best one will do
        offsets = [offset + tube, offset - tube]
    state = assess(evidence, tol, offsets)
    # The violation is of β alone. The offset must also lie between the rises and the falls.
    state = replace(state, violation=max(state.violation, state.misplacement))
    if not valid_kernel:  # the gap proves nothing
        return state.certificate("stationary" if state.violation <= tol else "suboptimal")
    return state.certificate("optimal" if state.meets(tol) else "suboptimal")
