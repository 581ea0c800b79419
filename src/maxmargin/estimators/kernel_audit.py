"""Puts a kernel model's coefficients back into its dual problems, and assesses them there."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import dense
from maxmargin._types import Data, Floats, Indices
from maxmargin.backends.cpu import CpuBackend
from maxmargin.backends.policy import Policy
from maxmargin.backends.products import Context
from maxmargin.estimators.classification import KernelClassifier
from maxmargin.estimators.kernel_choice import resolve_kernel
from maxmargin.estimators.kernel_machine import KernelMachine
from maxmargin.estimators.novelty import SVDD
from maxmargin.estimators.regression import KernelRegressor
from maxmargin.estimators.running import thread_count
from maxmargin.estimators.training import Trainer
from maxmargin.estimators.validation import check_weights, on_host, without_unweighted_values
from maxmargin.kernels.linear_tiles import LinearRows
from maxmargin.model import voting
from maxmargin.model.expansion import weights_of
from maxmargin.solver import formulations
from maxmargin.solver.certificate import Certificate
from maxmargin.solver.control import Control
from maxmargin.solver.duality import assess
from maxmargin.solver.problem import DualProblem
from maxmargin.solver.starts import fill

#: The relative error that rounding may leave in a bound, and in a sum after many steps.
_BOUND_ROUNDING, _SUM_ROUNDING = 1e-11, 1e-9
_CURE = "Pass the X, y and sample_weight of the fit, in the same order, and keep its parameters."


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
    threads = thread_count(ours.n_jobs)
    trainer = Trainer(ours, kernel, X, Control(tol), threads, balanced=ours._balanced)
    offsets = np.array(model.intercept_, dtype=np.float64)
    if not (np.isfinite(offsets).all() and np.isfinite(columns.data).all()):
        raise ValueError("The model's coefficients are not finite. Fit it again.")
    if isinstance(ours, SVDD) and isinstance(trainer.rows, LinearRows):
        # A linear sphere predicts from its radius, which does not depend on the origin.
        offsets = -model.offset_ - np.sum(dense(weights_of(trainer.rows.X[support], columns)) ** 2)
    elif trainer.origin is not None:
        offsets += trainer.origin @ weights_of(X[support], columns)

    certificates = []
    for output, (problem, offset) in enumerate(_problems(ours, trainer, y, weight, offsets)):
        coefficients = np.zeros(len(weight))
        coefficients[support] = columns[:, [output]].toarray()[:, 0]
        if problem.kind == "nu-margin" and not coefficients.any():  # `max_time` left it out
            certificates.append(Certificate("suboptimal", np.inf, np.inf, -np.inf))
            continue
        # What the fit divided β by.
        scale = 1.0
        if problem.kind == "nu-margin" or isinstance(ours, SVDD):
            size = 1.0 if isinstance(ours, SVDD) else np.abs(coefficients).sum()
            scale = np.abs(problem.start).sum() / (size or 1.0)
        problem = _started_at(problem, scale * coefficients)
        certificates.append(_judge(problem, trainer, float(scale * offset), float(scale)))
    return certificates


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


def _equal(A: Data, B: Data) -> bool:
    if sp.issparse(A) or sp.issparse(B):
        return (sp.csr_array(A) != sp.csr_array(B)).nnz == 0
    return all(map(np.array_equal, A, B)) if A.dtype == object else np.array_equal(A, B)


def _problems(
    ours: Any, trainer: Trainer, y: Any, weight: Floats, offsets: Floats
) -> Iterator[tuple[DualProblem, float]]:
    """Each output's problem, and the model's offset in it."""
    rows = np.flatnonzero(weight)
    if isinstance(ours, KernelClassifier):
        pairs = zip(*voting.pairs(len(ours.classes_)), offsets, strict=True)
        for first, second, offset in pairs:
            pair = rows[np.isin(y[rows], (first, second))]
            sign = np.where(y[pair] == (second if len(offsets) == 1 else first), 1.0, -1.0)
            yield ours._problem(pair, sign, weight[pair]), offset
    elif isinstance(ours, KernelRegressor):
        # Σβ = 0, so this shift changes no objective, and it saves digits.
        middles = np.median(y[rows], axis=0)
        for target, offset in zip((y[rows] - middles).T, offsets - middles, strict=True):
            yield ours._problem(rows, target, weight[rows]), offset
    elif isinstance(ours, SVDD):
        diagonal = trainer.rows.diagonal()[rows]
        yield formulations.enclosing_sphere(rows, weight[rows], ours.nu, diagonal), offsets[0] / 2
    else:
        yield formulations.one_class(rows, weight[rows], ours.nu), offsets[0]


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


def _judge(problem: DualProblem, trainer: Trainer, offset: float, margin: float) -> Certificate:
    """Of the model with the problem's start as β and this offset. ν-classification has a margin."""
    tol, context = trainer.control.tol, Context(trainer.rows, trainer.control, trainer.threads)
    backend = CpuBackend(
        problem, problem.target.copy(), context, Policy(cache_bytes=0), trainer.rows.float64()
    )
    backend.verify(everything=True)

    offsets = [offset]
    if problem.kind == "nu-margin":
        offsets = [offset - margin, offset + margin]
    elif problem.kind == "nu-tube":
        tube = assess(backend, tol).tube  # no part of the function, so the best one will do
        offsets = [offset + tube, offset - tube]
    state = assess(backend, tol, offsets)

    # That violation is of β alone. The offset must also lie between the rises and the falls.
    misplaced = max(
        max(group.highest_rise - at, at - group.lowest_fall)
        for group, at in zip(backend.extremes(), offsets, strict=True)
    )
    if math.isfinite(state.violation):
        state = replace(state, violation=max(state.violation, misplaced / state.margin))
    if not state.meets(tol):
        return state.certificate("suboptimal")
    return state.certificate("optimal" if trainer.kernel.is_valid else "stationary")
