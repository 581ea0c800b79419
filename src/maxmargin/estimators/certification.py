"""`certify`: verify a fitted SVM, ours or scikit-learn's, against its training data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import assert_all_finite
from sklearn.utils.validation import check_is_fitted

from maxmargin._arrays import dense
from maxmargin._idioms import public
from maxmargin._threads import thread_count
from maxmargin.distributed.collections import in_memory
from maxmargin.estimators.base import (
    SVMEstimator,
    checked_samples,
    dataset_for,
    model_of,
    parts_of,
    spec_of,
)
from maxmargin.estimators.classification import SVC, NuSVC
from maxmargin.estimators.exchange.bundling import ESTIMATORS
from maxmargin.estimators.exchange.scikit_learn import kernel_model_of
from maxmargin.estimators.linear import LinearEstimator, linear_model_of
from maxmargin.estimators.validation import check_features
from maxmargin.estimators.wrappers import as_svm_sees, svm_inside
from maxmargin.model.fitted import FittedModel
from maxmargin.optim.certificate import Certificate, combine, converged
from maxmargin.runtime.settings import FORMULATIONS, Settings
from maxmargin.verify.kernel import verify_kernel_model
from maxmargin.verify.refit import verify_linear_model, verify_reduced_set_model


@public
def certify(
    model: BaseEstimator,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    tol: float | None = None,
) -> Certificate:
    """Recompute in float64 how close a fitted model is to the optimum of its training problem.

    Nothing that the model says of its own convergence is trusted, and the model is not changed.

    Parameters
    ----------
    model : fitted estimator
        An SVM of this library or of scikit-learn, or a pipeline or search that ends in one. An
        automatic estimator or a `TableModel` takes the raw columns and targets.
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

    A model on few centers is judged in the same way against the exact SVM, so this costs an exact
    fit, within the model's ``max_time``. Its status stays "approximate", and the exact optimum
    lies between the two objectives.
    """
    X, y, sample_weight = in_memory(X=X, y=y, sample_weight=sample_weight)
    model, (X, y, sample_weight) = svm_inside(model), as_svm_sees(model, X, y, sample_weight)
    check_is_fitted(model)
    ours = _counterpart(model)
    tol = model.tol if tol is None else tol
    if not (isinstance(tol, Real) and 0 < float(tol) < math.inf):
        raise ValueError(f"tol must be a positive number; got {tol!r}.")
    verify = _verify_linear if isinstance(ours, LinearEstimator) else _verify_kernel
    return combine(_with_stop_reason(model, verify(model, ours, X, y, sample_weight, float(tol))))


def _verify_linear(
    model: BaseEstimator, ours: SVMEstimator, X: Any, y: Any, sample_weight: Any, tol: float
) -> list[Certificate]:
    """Return a certificate for each problem of a linear SVM. `ours` is its `_counterpart`."""
    data = dataset_for(ours, check_features(model, X, reset=False), y, sample_weight)
    formulation, settings = spec_of(ours).linear_parts()
    return verify_linear_model(formulation, data, settings, linear_model_of(model), tol)


def _verify_kernel(
    model: BaseEstimator, ours: SVMEstimator, X: Any, y: Any, sample_weight: Any, tol: float
) -> list[Certificate]:
    """Return a certificate for each problem of a kernel SVM. `ours` is its `_counterpart`."""
    if isinstance(model, SVMEstimator):
        X, claimed, w = checked_samples(model, X, reset=False), _model_from_attributes(model), None
    else:
        X, claimed = checked_samples(ours, X, reset=True), kernel_model_of(model)
        if model.kernel == "precomputed":  # whose values only a fit would have read
            assert_all_finite(X, input_name="X")
        w = model.coef_.T if model.kernel == "linear" else None
    data, threads = dataset_for(ours, X, y, sample_weight), thread_count(ours.n_jobs)
    formulation, settings = parts_of(ours)
    if claimed.on_centers:
        limits = {name: getattr(settings, name) for name in ("n_jobs", "verbose", "max_time")}
        return verify_reduced_set_model(
            formulation, data, claimed, Settings(title="certify", tol=tol, **limits)
        )
    return verify_kernel_model(formulation, data, claimed, tol, threads, w)


def _model_from_attributes(estimator: SVMEstimator) -> FittedModel[Any]:
    """Return the model that `dual_coef_`, `intercept_` and `support_` describe.

    These are what the user sees, so they are verified in place of the private model. A detector's
    threshold from held-out rows is no part of its problem, and is taken off the intercept.
    """
    model = model_of(estimator)
    expansion = replace(
        model.expansion,
        coefficients=model.decision_rule.coefficients(dense(estimator.dual_coef_)),
        intercepts=np.array(estimator.intercept_, dtype=np.float64),
    )
    support = getattr(estimator, "support_", model.support)
    return replace(model, expansion=expansion, support=support).with_intercept_shift(0.0)


def _counterpart(model: BaseEstimator) -> SVMEstimator:
    """Return an unfitted estimator of ours that poses the same problem as `model`."""
    for base in type(model).__mro__:
        if base.__name__ in FORMULATIONS and base.__module__.startswith(("maxmargin", "sklearn")):
            ours = ESTIMATORS[base.__name__]()
            for name in vars(ours).keys() & vars(model).keys():
                setattr(ours, name, getattr(model, name))
            foreign = getattr(model, "certificate_", None) is None
            if foreign and isinstance(ours, NuSVC):
                ours.class_weight = None  # scikit-learn's NuSVC ignores it
            elif foreign and isinstance(ours, SVC) and ours.class_weight == "balanced":
                # scikit-learn's "balanced" counts rows, where ours adds up their weights.
                ours.class_weight = dict(zip(model.classes_, model.class_weight_, strict=True))
            return ours
    raise TypeError(
        f"certify cannot judge a {type(model).__name__}. Pass a fitted "
        f"{', '.join(FORMULATIONS)}, of maxmargin or scikit-learn."
    )


def _with_stop_reason(model: BaseEstimator, parts: Sequence[Certificate]) -> list[Certificate]:
    """Give the unconverged parts the status that stopped the fit, if the model records one."""
    cause = getattr(getattr(model, "certificate_", None), "status", None)
    if cause is None and getattr(model, "fit_status_", False):
        cause = "iteration_limit"
    if cause is None or converged(cause):
        return list(parts)
    return [part if converged(part.status) else replace(part, status=cause) for part in parts]
