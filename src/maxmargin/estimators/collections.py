"""What estimators do with a Dask collection: fit, predict and score without gathering it."""

from __future__ import annotations

import copy
import warnings
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone
from sklearn.utils import check_array, get_tags

from maxmargin._idioms import import_extra
from maxmargin.distributed.collections import compute_aligned, in_memory, is_partitioned, map_lazily
from maxmargin.estimators.base import (
    SVMEstimator,
    checked_targets,
    model_of,
    parts_of,
    schema_of,
)
from maxmargin.estimators.validation import (
    check_features,
    check_weights,
    checked_in_parts,
    require_targets,
)
from maxmargin.formulations.base import Formulation
from maxmargin.formulations.data import Dataset
from maxmargin.kernels.custom import with_numeric_functions
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.model.fitted import FittedModel
from maxmargin.runtime.kernel_choice import resolve_kernel
from maxmargin.runtime.settings import CenterSettings, Settings

if TYPE_CHECKING:
    from maxmargin.distributed.intake import Partition


def fit_in_place(
    estimator: SVMEstimator,
    X: Any,
    y: Any,
    sample_weight: Any,
    previous: FittedModel[Any] | None,
) -> FittedModel[Any]:
    """Fit a kernel estimator on the cluster that holds X. `previous` is a warm start, or None."""
    import_extra("distributed", extra="dask", purpose="A Dask collection")
    from maxmargin.distributed.job import fit_on_cluster

    if getattr(X, "ndim", None) != 2:
        raise ValueError("On a cluster, X must be a Dask data frame or a 2D Dask array of numbers.")
    if get_tags(estimator).target_tags.required:
        require_targets(y)
    formulation, settings = parts_of(estimator)
    _refuse_unsupported(formulation, settings)
    if callable(settings.kernel):  # a cluster holds its rows as numbers
        settings = replace(settings, kernel=with_numeric_functions(resolve_kernel(settings, 1.0)))
    check = partial(_checked_partition, clone(estimator), isinstance(settings, CenterSettings))
    inputs = {"X": X, "y": y, "sample_weight": sample_weight}
    return fit_on_cluster(formulation, inputs, check, settings, previous)


def _refuse_unsupported(formulation: Formulation, settings: Settings) -> None:
    if formulation.loss_smoothing and not isinstance(settings, CenterSettings):
        raise ValueError(
            "An exact fit with smoothing cannot run on a cluster. Pass X.compute(), or use "
            "smoothing=0, or ApproximateSVC or ApproximateSVR."
        )
    if settings.kernel == "precomputed":
        raise ValueError(
            "A precomputed kernel cannot be trained on a cluster. Pass the kernel as a function."
        )
    if settings.device != "cpu":
        raise ValueError("A cluster trains on its workers' processors. Use device='cpu'.")


def _checked_partition(estimator: SVMEstimator, streams: bool, part: Partition) -> Dataset:
    """Validate one partition on its worker, and return it as a `Dataset`.

    With `streams`, as in a reduced-set fit, a large array is not converted to float64.
    """
    check = partial(check_features, estimator := copy.copy(estimator), reset=True)
    X = checked_in_parts(part.X, check) if streams else check(part.X)
    y, labels = checked_targets(estimator, part.columns["y"], X.shape[0])
    weight = np.ones(count := X.shape[0])
    if (given := part.columns["sample_weight"]) is not None:
        given = check_array(given, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
        # Unlike a whole data set's weights, a partition's may all be zero.
        weight = check_weights(given, count, part.first_row) if given.any() else np.zeros(count)
    return Dataset(X, y, weight, labels, schema_of(estimator))


def map_rows(estimator: SVMEstimator, method: str, X: Any) -> Any:
    """Apply the fitted estimator's `method` to each partition of X. Return a lazy Dask array."""
    estimator = _for_partitions(estimator)
    return map_lazily(getattr(estimator, method), X, _empty_result(estimator, method))


def _for_partitions(estimator: Any) -> Any:
    """Return a copy for Dask's tasks, which a later fit cannot change."""
    estimator = copy.copy(estimator)
    estimator.n_jobs = estimator.n_jobs or 1  # Dask runs the partitions in parallel
    return estimator


def _empty_result(estimator: SVMEstimator, method: str) -> np.ndarray:
    """Return the method's result for zero rows."""
    model = model_of(estimator)
    row, width = model.expansion.centers[:1], model.schema.width
    if width is not None and (row.shape[0] == 0 or isinstance(model.kernel, Precomputed)):
        row = sp.csr_array((1, width)) if sp.issparse(row) else np.zeros((1, width))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        return getattr(estimator, method)(row)[:0]


# scikit-learn's `score` would compute a Dask X and y separately, which can misalign their rows.


class Classifier(ClassifierMixin):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of `predict` on X, of shape (n_samples, n_features), against y."""
        from sklearn.metrics import accuracy_score

        predicted, y, sample_weight = _predictions(self, X=X, y=y, sample_weight=sample_weight)
        return float(accuracy_score(y, predicted, sample_weight=sample_weight))


class Regressor(RegressorMixin):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the R² of `predict` on X, of shape (n_samples, n_features), against y."""
        from sklearn.metrics import r2_score

        predicted, y, sample_weight = _predictions(self, X=X, y=y, sample_weight=sample_weight)
        return float(r2_score(y, predicted, sample_weight=sample_weight))


def _predictions(model: BaseEstimator, **inputs: Any) -> tuple[Any, ...]:
    """Return the predictions for X, followed by the other inputs, all in memory.

    A Dask X is not gathered: each partition is predicted where it is computed.
    """
    if not is_partitioned(inputs["X"]):
        X, *others = in_memory(**inputs)
        return model.predict(X), *others
    model = _for_partitions(getattr(model, "best_estimator_", model))
    return compute_aligned(inputs, model.predict)
