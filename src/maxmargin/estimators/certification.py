"""Judges a fitted SVM, ours or scikit-learn's, from its coefficients and its training data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from maxmargin._public import public
from maxmargin.estimators.base import KernelMachine
from maxmargin.estimators.classification import SVC, NuSVC
from maxmargin.estimators.gathering import in_memory
from maxmargin.estimators.imported import is_imported
from maxmargin.estimators.linear import LinearSVC
from maxmargin.estimators.linear_regression import LinearSVR
from maxmargin.estimators.novelty import SVDD, OneClassSVM
from maxmargin.estimators.regression import SVR, NuSVR
from maxmargin.solver.certificate import Certificate, combine, converged
from maxmargin.training.audit.kernel import audit_kernel_machine
from maxmargin.training.audit.linear import audit_linear_machine

_FORMULATIONS = {
    each.__name__: each
    for each in (SVC, NuSVC, SVR, NuSVR, OneClassSVM, SVDD, LinearSVC, LinearSVR)
}


@public
def certify(
    model: Any, X: Any, y: Any = None, sample_weight: Any = None, *, tol: float | None = None
) -> Certificate:
    """Recompute in float64 how close a fitted model is to the optimum of its training problem.

    Nothing that the model says of its own convergence is trusted, and the model is not changed.

    Parameters
    ----------
    model : fitted estimator
        An SVM of this library or of scikit-learn, or a pipeline or search that ends in one.
    X : array-like or sparse matrix of shape (n_samples, n_features)
    y : array-like of shape (n_samples,) or (n_samples, n_targets), optional
    sample_weight : array-like of shape (n_samples,), optional
        All three as they were given to `fit`, in the same order.
    tol : float, optional
        The largest KKT violation that counts as optimal. By default the model's own.

    Returns
    -------
    Certificate
        A model that falls short is "suboptimal", unless it records what stopped its fit.

    Raises
    ------
    ValueError
        If a kernel model cannot have come from this data: its support vectors are not these rows,
        or its coefficients break the dual's constraints.

    Notes
    -----
    `LinearSVC` and `LinearSVR` keep no multipliers, so their problem is solved again for a lower
    bound. Their KKT violation is that solution's, plus the largest difference between its scores
    and the model's.
    """
    X, y, sample_weight = in_memory(X=X, y=y, sample_weight=sample_weight)
    if hasattr(model, "best_estimator_"):
        return certify(model.best_estimator_, X, y, sample_weight, tol=tol)
    if isinstance(model, Pipeline):
        features = model[:-1].transform(X) if len(model) > 1 else X
        return certify(model[-1], features, y, sample_weight, tol=tol)

    check_is_fitted(model)
    ours = _counterpart(model)
    tol = model.tol if tol is None else tol
    if not (isinstance(tol, Real) and 0 < float(tol) < math.inf):
        raise ValueError(f"tol must be a positive number; got {tol!r}.")
    audit = audit_kernel_machine if isinstance(ours, KernelMachine) else audit_linear_machine
    return combine(_with_cause(model, audit(model, ours, X, y, sample_weight, float(tol))))


def _counterpart(model: Any) -> Any:
    """An unfitted estimator of ours that states the model's problem."""
    for base in type(model).__mro__:
        if base.__name__ in _FORMULATIONS and base.__module__.startswith(("maxmargin", "sklearn")):
            ours = _FORMULATIONS[base.__name__]()
            shared = ours.get_params().keys() & vars(model).keys()
            ours.set_params(**{name: getattr(model, name) for name in shared})
            foreign = not isinstance(model, KernelMachine) or is_imported(model)
            if foreign and isinstance(ours, NuSVC):
                ours.class_weight = None  # scikit-learn accepts it there, and ignores it
            elif foreign and isinstance(ours, SVC) and ours.class_weight == "balanced":
                # Its "balanced" counts rows, where ours adds up their weights.
                ours.class_weight = dict(zip(model.classes_, model.class_weight_, strict=True))
            return ours
    raise TypeError(
        f"certify cannot judge a {type(model).__name__}. Pass a fitted "
        f"{', '.join(_FORMULATIONS)}, of maxmargin or scikit-learn."
    )


def _with_cause(model: Any, parts: Sequence[Certificate]) -> list[Certificate]:
    """Where the model knows what stopped its fit, says so of the parts that fall short."""
    cause = getattr(getattr(model, "certificate_", None), "status", None)
    if cause is None and getattr(model, "fit_status_", False):
        cause = "iteration_limit"
    if cause is None or converged(cause):
        return list(parts)
    return [part if converged(part.status) else replace(part, status=cause) for part in parts]
