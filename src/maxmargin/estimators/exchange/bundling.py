"""Converts an estimator to the `Bundle` that files hold, and back."""

import inspect
from dataclasses import replace
from functools import cache
from typing import Any

from sklearn import preprocessing
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from maxmargin._idioms import require
from maxmargin.estimators.approximate import ApproximateSVC, ApproximateSVR
from maxmargin.estimators.automatic import (
    AutomaticEstimator,
    AutoOneClassSVM,
    AutoSVC,
    AutoSVR,
    adopt_bundle,
    record_of,
)
from maxmargin.estimators.base import (
    SVMEstimator,
    adopt,
    model_of,
    schema_of,
    set_schema,
    spec_of,
)
from maxmargin.estimators.classification import SVC, NuSVC
from maxmargin.estimators.feature_maps import KERNEL_OR_NONE, Nystroem, RandomFourierFeatures
from maxmargin.estimators.linear import LinearSVC, LinearSVR
from maxmargin.estimators.novelty import SVDD, OneClassSVM
from maxmargin.estimators.regression import SVR, NuSVR
from maxmargin.estimators.search.tuning import SVCCV, SVRCV
from maxmargin.estimators.table_model import (
    EncodedModel,
    TableModel,
    encoding_of,
    estimator_inside,
    reference_of,
    table_model_of,
)
from maxmargin.estimators.wrappers import Unwrapped, unwrap
from maxmargin.formats.bundle import (
    OTHER_ATTRIBUTES,
    VECTORS,
    Bundle,
    FourierFeatures,
    Projection,
    Scaler,
    Scalers,
    Search,
)
from maxmargin.formats.saved.files import require_known
from maxmargin.formulations.parameters import check_parameters
from maxmargin.runtime.settings import EstimatorSpec

#: Every estimator that can be saved, by its class's name.
ESTIMATORS: dict[str, type[BaseEstimator]] = {
    kind.__name__: kind
    for kind in (
        *(SVC, NuSVC, SVR, NuSVR, OneClassSVM, SVDD, LinearSVC, LinearSVR),
        *(ApproximateSVC, ApproximateSVR, SVCCV, SVRCV, RandomFourierFeatures, Nystroem),
    )
}
#: The automatic estimators, by name. A bundle holds the SVM inside one, and a record of the rest.
AUTOMATIC: dict[str, type[AutomaticEstimator]] = {
    kind.__name__: kind for kind in (AutoSVC, AutoSVR, AutoOneClassSVM)
}
#: The attributes of `SVCCV` and `SVRCV` that hold the fields of `Search` after `best`, in order.
_SEARCH_ATTRIBUTES = ("best_params_", "best_score_", "best_index_", "cv_results_", "n_splits_")


def kind_of(model: object) -> str:
    """Return the module and name of the model's class, as error messages show it."""
    return f"{type(model).__module__}.{type(model).__name__}"


def is_ours(model: object) -> bool:
    """Return whether `model` is one of maxmargin's estimators or a `TableModel`."""
    return isinstance(model, (EncodedModel, *ESTIMATORS.values()))


def bundle_of(model: BaseEstimator | EncodedModel) -> Bundle:
    """Return the bundle of a fitted maxmargin model, or of a pipeline that ends in one.

    A subclass is bundled as its base class.
    """
    if (wrapped := unwrap(model, searches=False)).pipelines:
        if isinstance(wrapped.estimator, EncodedModel):
            raise TypeError(
                f"A file cannot hold a pipeline around {type(wrapped.estimator).__name__}, which "
                "encodes its own columns. Fit it on the raw columns, or use pickle."
            )
        return replace(bundle_of(wrapped.estimator), scalers=_scalers_of(wrapped))
    if isinstance(model, EncodedModel):
        inner = bundle_of(estimator_inside(model))
        if isinstance(model, AutomaticEstimator):
            own = next(each for each in AUTOMATIC.values() if isinstance(model, each))
            inner = replace(inner, automatic=record_of(model, own))
        return replace(inner, encoding=encoding_of(model), reference=reference_of(model))
    check_is_fitted(model)
    name = next(name for name, kind in ESTIMATORS.items() if isinstance(model, kind))
    spec = EstimatorSpec(
        name, {each: getattr(model, each) for each in sorted(_parameter_names(name))}
    )
    if isinstance(model, SVMEstimator):
        return Bundle(spec.but(**spec_of(model).parameters), model_of(model))
    if isinstance(model, SVCCV | SVRCV):
        found = (getattr(model, attribute) for attribute in _SEARCH_ATTRIBUTES)
        return Bundle(spec, Search(bundle_of(model.best_estimator_), *found))
    state = FourierFeatures if isinstance(model, RandomFourierFeatures) else Projection
    drawn = (getattr(model, f"{field}_") for field in state._fields[1:])
    return Bundle(spec, state(schema_of(model), *drawn))


def estimator_of(bundle: Bundle) -> BaseEstimator | TableModel:
    """Build a bundle's fitted estimator, inside whatever held its preprocessing."""
    if bundle.automatic is not None:
        return _automatic_estimator_of(bundle)
    kind, fitted = ESTIMATORS[bundle.spec.name], bundle.fitted
    if not issubclass(kind, SVMEstimator):
        require_known(bundle.spec.parameters, _parameter_names(bundle.spec.name))
    estimator = kind(**bundle.spec.parameters)
    if isinstance(fitted, Search):
        check_parameters(estimator)
        estimator.best_estimator_ = estimator_of(fitted.best)
        vars(estimator).update(zip(_SEARCH_ATTRIBUTES, fitted[1:], strict=True))
    elif isinstance(fitted, FourierFeatures | Projection):
        check_parameters(estimator, KERNEL_OR_NONE)
        set_schema(estimator, fitted.schema)
        vars(estimator).update(
            {f"{field}_": getattr(fitted, field) for field in fitted._fields[1:]}
        )
    else:
        adopt(estimator, fitted)
    if bundle.scalers is not None:
        return _pipeline_of(bundle.scalers, estimator)
    return estimator if bundle.encoding is None else table_model_of(estimator, bundle)


def _automatic_estimator_of(bundle: Bundle) -> AutomaticEstimator:
    assert bundle.automatic is not None
    name, parameters, *_ = bundle.automatic
    require(name in AUTOMATIC, f"the estimator {name[:40]!r} is unknown to this version")
    estimator = AUTOMATIC[name](**parameters)
    adopt_bundle(estimator, bundle)
    return estimator


@cache
def _parameter_names(name: str) -> tuple[str, ...]:
    return tuple(inspect.signature(ESTIMATORS[name]).parameters)


def scalers_among(wrapped: Unwrapped) -> Scalers:
    """Return those of a pipeline's steps that a file can hold, and leave out any others."""
    return Scalers([_scaler(name, step) for name, step in wrapped.steps() if _is_scaler(step)], "")


def _is_scaler(step: Any) -> bool:
    kind = type(step).__name__
    return kind in VECTORS and type(step) is getattr(preprocessing, kind)


def _scalers_of(wrapped: Unwrapped) -> Scalers:
    """Return a pipeline's scalers as plain data. Any other preprocessing step is a TypeError."""
    innermost, last = wrapped.pipelines[-1]
    named: dict[str, Any] = {}
    for name, step in [*wrapped.steps(), innermost.steps[last]]:
        while name in named:  # inner pipelines may repeat one
            name += "+"
        named[name] = step
    final_name, _ = named.popitem()
    return Scalers([_scaler(name, step) for name, step in named.items()], final_name)


def _scaler(name: str, step: Any) -> Scaler:
    """Return one fitted step as plain data, if it is exactly one of the supported scalers."""
    kind = type(step).__name__
    if not _is_scaler(step):
        raise TypeError(
            f"The pipeline's step {name!r} is a {kind}, and a file can hold only "
            f"{', '.join(VECTORS)} before the estimator. Apply that step yourself, or use pickle "
            "or skl2onnx."
        )
    check_is_fitted(step)
    fitted = {
        each: vars(step)[each] for each in (*VECTORS[kind], *OTHER_ATTRIBUTES) if each in vars(step)
    }
    output = getattr(step, "_sklearn_output_config", {}).get("transform")
    return Scaler(name, kind, step.get_params(), fitted, output)


def _pipeline_of(scalers: Scalers, estimator: BaseEstimator) -> Pipeline:
    """Rebuild the fitted pipeline of these scalers and this estimator."""
    steps = []
    for name, kind, parameters, fitted, output in scalers.steps:
        step = getattr(preprocessing, kind)()
        # Another release of scikit-learn may lack a parameter, which is harmless if it is off.
        step.set_params(**{k: v for k, v in parameters.items() if v or k in step.get_params()})
        vars(step).update(fitted)
        steps.append((name, step.set_output(transform=output)))
    return Pipeline([*steps, (scalers.last, estimator)])
