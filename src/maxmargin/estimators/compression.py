"""`compress`: a reduced-set fit to a kernel estimator, alone or inside a wrapper."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from maxmargin._arrays import random_state_of
from maxmargin._idioms import public
from maxmargin._threads import thread_count
from maxmargin.distributed.collections import in_memory
from maxmargin.estimators.base import checked_samples
from maxmargin.estimators.exchange.bundling import (
    bundle_of,
    estimator_of,
    is_ours,
    kind_of,
    scalers_among,
)
from maxmargin.estimators.exchange.scikit_learn import from_sklearn
from maxmargin.estimators.table_model import EncodedModel, features_of
from maxmargin.estimators.validation import checked_in_parts
from maxmargin.estimators.wrappers import svm_inside, unwrap
from maxmargin.formats.size import float32_bytes
from maxmargin.model.fitted import LinearModel
from maxmargin.solvers.reduced_set.compress import check_limits, compressed, refuse_incompressible
from maxmargin.solvers.reduced_set.student_centers import require_room


@public
def compress(
    model: Any,
    X: Any,
    n_centers: int | None = None,
    *,
    max_bytes: int | None = None,
    agreement: float = 0.99,
    random_state: Any = 0,
) -> Any:
    """Return a model that predicts nearly as a fitted one does, from far fewer centers.

    Parameters
    ----------
    model : fitted estimator
        A kernel SVM of this library or of scikit-learn, with a valid kernel on numbers; or a
        pipeline, search, automatic estimator or `TableModel` that ends in one. It is not
        changed.
    X : array-like or sparse matrix of shape (n_samples, n_features)
        Rows like those to be predicted, such as the training rows. No targets are needed. At most
        100,000 are used, divided equally among the classes, and a fifth of those, up to 8,000,
        only to judge the result.
    n_centers : int, optional
        The most centers. With neither this nor `max_bytes`, the model gets the fewest, to within
        15%, that reach `agreement`.
    max_bytes : int, optional
        The most that the model's numbers may take in float32: its centers, coefficients and
        intercepts, the kernel's scales, the calibration, and any scalers or encoding of a table.
    agreement : float, default=0.99
        The fraction of each class's rows that must keep their label, however rare the class. For
        regression, the R² between the two models.
    random_state : int or RandomState, default=0
        Draws the rows and the first centers.

    Returns
    -------
    estimator
        An `ApproximateSVC` or `ApproximateSVR`, or a detector of the model's own class, in the
        same pipeline, automatic estimator or `TableModel`. Its ``compression_`` tells how well it
        agrees. If an automatic fit chose a linear model, that is returned as it is.
    """
    check_limits(n_centers, max_bytes, agreement)
    wrapped = unwrap(model)
    model, X = wrapped.estimator, wrapped.features(*in_memory(X=X))
    if kind_of(model).startswith("sklearn.svm."):
        model = from_sklearn(model)
    if not is_ours(model):
        raise TypeError(f"compress takes a fitted kernel SVM, and not a {kind_of(model)}.")
    bundle = bundle_of(model).best()
    counted = replace(bundle, scalers=scalers_among(wrapped))
    if bundle.encoding and bundle.encoding.automatic and isinstance(bundle.fitted, LinearModel):
        if max_bytes is not None:
            require_room(max_bytes, float32_bytes(counted))
        return wrapped.around(estimator_of(bundle))
    if isinstance(model, EncodedModel):
        model, X = svm_inside(model), features_of(model, X)
    spec, fitted = compressed(
        bundle.spec,
        refuse_incompressible(bundle.fitted),
        checked_in_parts(X, partial(checked_samples, model, reset=False)),
        n_centers=n_centers,
        max_bytes=max_bytes,
        size_of=partial(float32_bytes, counted),
        agreement=agreement,
        seed=int(random_state_of(random_state).randint(2**31 - 1)),
        threads=thread_count(model.n_jobs),
    )
    return wrapped.around(estimator_of(bundle.compressed_to(spec, fitted)))
