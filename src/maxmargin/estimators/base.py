"""The base of all SVM estimators, which pass a spec to training and adopt the fitted model."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning

from maxmargin._types import Data
from maxmargin.estimators.exchange.counterparts import Convertible
from maxmargin.estimators.pickling import Picklable
from maxmargin.estimators.validation import check_labels, check_targets, check_weights, on_host
from maxmargin.formulations.base import Formulation
from maxmargin.formulations.data import Dataset
from maxmargin.model.fitted import FittedModel, Model, Schema
from maxmargin.optim.paths import Plan
from maxmargin.runtime.progress import shortfall
from maxmargin.runtime.settings import EstimatorSpec, Limits, Settings, defaults

Fitted = TypeVar("Fitted", bound=Model)


class SVMEstimator(Picklable, Convertible, BaseEstimator, ABC, Generic[Fitted]):
    """Base of the kernel and linear SVMs. `Fitted` is the type of model that a fit returns."""

    #: The formulation's name in `runtime.settings.FORMULATIONS`.
    _formulation: ClassVar[str]
    #: Whether a regressor takes a y with several columns.
    _takes_several_targets: ClassVar[bool] = False
    n_jobs: int | None
    tol: float
    _plan: Plan | None = None

    @property
    def plan_(self) -> Plan | None:
        """The path that the fit took: its method, start, precision and parallelism.

        It is None if the model was loaded from a file, imported or compressed.
        """
        self._current()
        return self._plan

    @abstractmethod
    def _check_X(self, X: Any, *, reset: bool) -> Data:
        """Validate X. With `reset`, record its features' number and names; else check them."""

    @abstractmethod
    def _adopt(self, model: Fitted) -> None:
        """Set the fitted attributes from `model`."""

    @abstractmethod
    def _current(self) -> Fitted:
        """Return the fitted model, updated with what was assigned to the estimator since.

        Raises NotFittedError if there is none.
        """


# The methods above are private so that users do not see them. Other modules call them through the
# functions below.


def spec_of(estimator: SVMEstimator) -> EstimatorSpec:
    """Return the name of the estimator's formulation with its current parameters."""
    name = estimator._formulation
    return EstimatorSpec(
        name, {parameter: getattr(estimator, parameter) for parameter in defaults(name)}
    )


def parts_of(estimator: SVMEstimator[FittedModel[Any]]) -> tuple[Formulation, Settings]:
    """Return a kernel estimator's formulation and settings, as `training.fit` takes them."""
    return spec_of(estimator).kernel_parts(type(estimator).__name__)


def checked_samples(estimator: SVMEstimator, X: Any, *, reset: bool) -> Data:
    return estimator._check_X(X, reset=reset)


def checked_targets(estimator: SVMEstimator, y: Any, n_rows: int) -> tuple[Any, Any]:
    """Validate y, and return the `y` and `labels` fields of a `Dataset`. A detector has neither."""
    if isinstance(estimator, ClassifierMixin):
        labels, numbers = check_labels(on_host(y), n_rows)
        return numbers, labels
    if isinstance(estimator, RegressorMixin):
        targets = check_targets(on_host(y), n_rows, several=estimator._takes_several_targets)
        return targets.reshape(n_rows, -1), None
    return None, None


def dataset_for(estimator: SVMEstimator, X: Data, y: Any, sample_weight: Any) -> Dataset:
    """Validate y and the weights, and return them as a `Dataset` with X, which is valid already."""
    weight = check_weights(on_host(sample_weight), X.shape[0])
    y, labels = checked_targets(estimator, y, X.shape[0])
    return Dataset(X, y, weight, labels, schema_of(estimator))


def model_of(estimator: SVMEstimator[Fitted]) -> Fitted:
    return estimator._current()


def adopt(estimator: SVMEstimator[Fitted], model: Fitted) -> None:
    """Make the estimator a fitted one that holds `model`."""
    set_schema(estimator, model.schema)
    estimator._adopt(model)
    estimator._plan = model.diagnostics.plan


def store_arguments(estimator: BaseEstimator, arguments: dict[str, Any]) -> None:
    """Store a constructor's `locals()` as attributes, unchanged, as scikit-learn requires."""
    for name, value in arguments.items():
        if name != "self":
            setattr(estimator, name, value)


def schema_of(estimator: BaseEstimator) -> Schema:
    """Return the number and names of the estimator's input features, each None if unknown."""
    state = vars(estimator)
    return Schema(state.get("n_features_in_"), state.get("feature_names_in_"))


def set_schema(estimator: BaseEstimator, schema: Schema) -> None:
    """Set `n_features_in_` and `feature_names_in_`, and remove whichever the schema lacks."""
    state = vars(estimator)
    for name, value in ("n_features_in_", schema.width), ("feature_names_in_", schema.names):
        if value is None:
            state.pop(name, None)
        else:
            state[name] = value


class all_or_nothing:
    """Restores the estimator's attributes if the body fails or is interrupted."""

    def __init__(self, estimator: BaseEstimator) -> None:
        self._estimator = estimator

    def __enter__(self) -> None:
        self._before = vars(self._estimator).copy()

    def __exit__(self, failure: type | None, *details: object) -> None:
        if failure is not None:
            self._estimator.__dict__ = self._before


def warn_if_short(model: Model, limits: Limits, stacklevel: int = 3) -> None:
    """Issue a ConvergenceWarning if the fit stopped short of the optimum."""
    if message := shortfall(model, limits):
        warnings.warn(message, ConvergenceWarning, stacklevel=stacklevel)
