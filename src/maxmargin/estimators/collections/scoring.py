"""scikit-learn's `score`, which would compute a Dask X apart from its y, with the two together."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from maxmargin.estimators.collections.gathering import computed_together, in_memory, is_lazy


class Classifier(ClassifierMixin):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy of `predict` on X, of shape (n_samples, n_features), against y."""
        from sklearn.metrics import accuracy_score

        predicted, y, sample_weight = _predictions(self, X=X, y=y, sample_weight=sample_weight)
        return float(accuracy_score(y, predicted, sample_weight=sample_weight))


class Regressor(RegressorMixin):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The R² of `predict` on X, of shape (n_samples, n_features), against y."""
        from sklearn.metrics import r2_score

        predicted, y, sample_weight = _predictions(self, X=X, y=y, sample_weight=sample_weight)
        return float(r2_score(y, predicted, sample_weight=sample_weight))


def _predictions(model: BaseEstimator, **inputs: Any) -> tuple[Any, ...]:
    """In place of X, before the other inputs. A Dask collection X stays where it is computed."""
    if not is_lazy(inputs["X"]):
        X, *others = in_memory(**inputs)
        return model.predict(X), *others
    model = copy.copy(getattr(model, "best_estimator_", model))
    model.n_jobs = model.n_jobs or 1  # Dask runs the partitions side by side
    return computed_together(inputs, partial(_predict, model))


def _predict(model: BaseEstimator, X: Any) -> Any:
    return model.predict(X) if X.shape[0] else X
