"""Verification of the models that keep no multipliers, by solving their problem again.

These are the linear and the reduced-set models. The new solution's dual objective bounds the
optimum from below, whatever the model is. The model's own primal objective bounds it from above.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from maxmargin._arrays import Streamed, dense
from maxmargin._types import Floats
from maxmargin.formulations.base import Formulation
from maxmargin.formulations.data import Dataset
from maxmargin.formulations.linear import LinearFormulation, LinearTask
from maxmargin.kernels.samples import joined
from maxmargin.model.fitted import FittedModel, LinearModel
from maxmargin.optim.certificate import Certificate, Status, is_optimal
from maxmargin.optim.design import Design, largest
from maxmargin.optim.losses import CrammerSinger, l1_penalty, l2_penalty
from maxmargin.optim.problem import worst_losses
from maxmargin.runtime.settings import LinearSettings, Settings
from maxmargin.solvers.linear.bounds import bounded_scores
from maxmargin.training.fit import fit
from maxmargin.training.linear_fit import fit_linear
from maxmargin.verify.kernel import check_classes, check_outputs, verify_kernel_model
from maxmargin.verify.reference import ROUNDOFF
from maxmargin.verify.scores import OutputSums, scores_of

#: The last reference solution is solved to this fraction of `tol`, so that its own error uses up
#: little of the tolerance.
_REFERENCE_TOL_FACTOR = 1e-3


def verify_linear_model(
    formulation: LinearFormulation,
    data: Dataset,
    settings: LinearSettings,
    model: LinearModel,
    tol: float,
) -> list[Certificate]:
    """Return a certificate for each of a linear model's problems, from its training data."""
    if not formulation.fit_intercept and np.any(model.intercept):
        raise ValueError("The model has an intercept, but fit_intercept=False. Fit it again.")
    formulation = replace(formulation, dual="auto")
    task = formulation.task(data)
    check_classes(task.classes, model.classes)
    # Refitting a model of ours at its own tolerance reproduces it, with multipliers that prove it.
    own = [] if model.certificate is None else [settings.tol]
    best: list[Certificate] = []
    for accuracy in (*own, _REFERENCE_TOL_FACTOR * tol):
        unlimited = replace(settings, tol=accuracy, max_iter=-1, max_time=None, verbose=0)
        found = _compare_with_reference(
            formulation, task, model, fit_linear(formulation, data, unlimited), tol
        )
        best = [
            old if old.status == "optimal" else new
            for old, new in zip(best or found, found, strict=True)
        ]
        if all(part.status == "optimal" for part in best):
            break
    return best


def _compare_with_reference(
    formulation: LinearFormulation,
    task: LinearTask,
    model: LinearModel,
    reference: LinearModel,
    tol: float,
) -> list[Certificate]:
    """Return certificates from the model's primal objectives and the reference's dual ones.

    The KKT violation is the reference's, plus the largest difference between the two models'
    scores.
    """
    assert reference.certificate is not None
    design, certificates = Design.with_constant(task.X, formulation.constant), []
    for problem, reference_part in enumerate(reference.certificate.parts):
        loss = task.loss(problem)
        w, own = (_weights(formulation, each, loss, problem) for each in (model, reference))
        penalty = (l1_penalty if task.is_l1 else l2_penalty)(w)
        objective = penalty + loss.value(*bounded_scores(design, w, extended=True))
        primal = task.objective_scale * objective
        apart, error = bounded_scores(design, w - own, extended=True)
        violation = reference_part.kkt_violation + largest(np.abs(apart) + error)
        meets = is_optimal(violation, primal, reference_part.dual_objective, tol)
        status: Status = "optimal" if meets else "suboptimal"
        certificates.append(Certificate(status, violation, primal, reference_part.dual_objective))
    return certificates


def _weights(formulation: LinearFormulation, model: LinearModel, loss: Any, problem: int) -> Floats:
    """Return one problem's w as the solver has it, with the intercept as a feature's weight."""
    w = np.atleast_2d(dense(model.coef)).astype(np.float64)
    if formulation.constant:
        w = np.column_stack([w, np.broadcast_to(model.intercept, len(w)) / formulation.constant])
    return np.ascontiguousarray(w.T) if isinstance(loss, CrammerSinger) else w[problem]


@np.errstate(all="ignore")
def verify_reduced_set_model(
    formulation: Formulation, data: Dataset, model: FittedModel[Any], settings: Settings
) -> list[Certificate]:
    """Bound how far each output of a reduced-set model is from the exact SVM's optimum.

    This runs an exact fit, with `settings` and the model's kernel. Both objectives are evaluated
    with the reference kernels, so neither solver is trusted.
    """
    if not formulation.is_soft_margin:
        raise ValueError(
            "certify judges a model on few centers against SVC or SVR with a finite C, and this "
            "one is neither. Certify the model that it was compressed from, and see compression_."
        )
    if isinstance(data.X, Streamed):
        data = replace(data, X=data.X[:])
    task, expansion, threads = formulation.task(data), model.expansion, settings.threads
    check_outputs(task, model)
    if hasattr(formulation, "probability"):
        formulation = replace(formulation, probability=False)  # type: ignore[call-arg]
    exact = fit(formulation, data, replace(settings, kernel=model.kernel))
    lower_bounds = verify_kernel_model(formulation, data, exact, settings.tol, threads)

    X = data.only(task.weight > 0).X
    both, centers = joined(X, expansion.centers), X.shape[0] + model.support
    scores = scores_of(model, both, centers, threads, movable=False)
    coefficients = expansion.coefficients.toarray()
    at_centers = scores.at(centers, np.arange(len(lower_bounds)))
    terms = at_centers.value * coefficients
    errors = np.abs(terms) + at_centers.error * np.abs(coefficients)
    squared_norms = (terms + ROUNDOFF * errors).sum(axis=0, dtype=np.longdouble)
    differences = np.max(
        [
            np.abs(expansion.scores(batch, threads) - exact.expansion.scores(batch, threads)).max(0)
            for _, batch in expansion.batches(X)
        ],
        axis=0,
    )

    certificates, all_sums = [], OutputSums(task, scores)
    for output, exact_part in enumerate(lower_bounds):
        problem = task.problem(output)
        intercept = formulation.multiplier(expansion.intercepts[output], task.summary, output)
        sums, rest = all_sums.at(problem.rows, output), problem.target - intercept
        error = ROUNDOFF * (sums.error + np.abs(problem.target) + 2 * np.abs(rest))
        loss = worst_losses(problem, rest - sums.value, error).sum()
        primal = float(np.nan_to_num(squared_norms[output] / 2 + loss, nan=np.inf, posinf=np.inf))
        dual = exact_part.dual_objective if model.kernel.is_valid else -math.inf
        violation = exact_part.kkt_violation + float(differences[output])
        certificates.append(Certificate("approximate", violation, primal, dual))
    return certificates
