"""`regularization_path`: the models for a range of C, each warm-started from the one before."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone
from tqdm.auto import tqdm

from maxmargin._idioms import public
from maxmargin._types import Floats, Indices
from maxmargin.estimators.base import (
    adopt,
    checked_samples,
    dataset_for,
    parts_of,
    warn_if_short,
)
from maxmargin.estimators.classification import SVC
from maxmargin.estimators.regression import SVR, NuSVR
from maxmargin.estimators.search.cross_validation import in_memory_if_small
from maxmargin.estimators.search.grids import checked_values
from maxmargin.formulations.parameters import check_parameters
from maxmargin.runtime.progress import controlled
from maxmargin.training.cross_validation import Continuation


@public
@dataclass(frozen=True)
class RegularizationPath:
    """The result of `regularization_path`, in the order of the given values of C.

    Attributes
    ----------
    Cs : ndarray of shape (n_Cs,)
    models : list of estimators
        Each is fitted, and has its own ``certificate_``.
    objectives : ndarray of shape (n_Cs,)
        The primal objectives, summed over class pairs or targets.
    n_support : ndarray of shape (n_Cs,)
        The numbers of support vectors.
    """

    Cs: Floats
    models: list[SVC | SVR | NuSVR]
    objectives: Floats
    n_support: Indices


@public
def regularization_path(
    estimator: SVC | SVR | NuSVR, X: Any, y: Any, Cs: Any, *, sample_weight: Any = None
) -> RegularizationPath:
    """Fit a certified model for each value of C, each from the solution for the next smaller.

    Parameters
    ----------
    estimator : SVC, SVR or NuSVR
        Gives every parameter but C, and is left as it is. Its ``max_time`` is for the whole path.
    X : array-like or sparse matrix of shape (n_samples, n_features)
    y : array-like of shape (n_samples,)
    Cs : array-like of shape (n_Cs,)
        Finite and positive, in any order.
    sample_weight : array-like of shape (n_samples,), optional

    Returns
    -------
    RegularizationPath
        With the fields ``Cs``, ``models``, ``objectives`` and ``n_support``.
    """
    if not isinstance(estimator, SVC | SVR | NuSVR):
        raise TypeError(
            "regularization_path takes an SVC, SVR or NuSVR, such as SVC(kernel='linear'). "
            f"Got {estimator!r}."
        )
    Cs = checked_values("C", Cs)
    prepared = clone(estimator).set_params(C=min(Cs), verbose=False)
    check_parameters(prepared)
    formulation, settings = parts_of(prepared)
    with controlled(settings) as control:
        X, y, sample_weight = in_memory_if_small(X=X, y=y, sample_weight=sample_weight)
        data = dataset_for(prepared, checked_samples(prepared, X, reset=True), y, sample_weight)
        path = Continuation.on_all_rows(formulation, data, settings, control, max(Cs))
        rising = tqdm(sorted(set(Cs)), desc="Path", unit="C", disable=not estimator.verbose)
        fitted = {}
        for C in rising:
            path.solve(C)
            fitted[C] = path.model()
    models = {C: clone(estimator).set_params(C=C) for C in fitted}
    for C, model in fitted.items():
        adopt(models[C], model)
        warn_if_short(model, settings)
    ordered = [models[C] for C in Cs]
    return RegularizationPath(
        Cs=np.array(Cs),
        models=ordered,
        objectives=np.array([model.certificate_.primal_objective for model in ordered]),
        n_support=np.array([len(model.support_) for model in ordered]),
    )
