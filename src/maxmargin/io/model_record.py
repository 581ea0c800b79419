"""An estimator as a record of its name, its parameters and its fitted state, and back."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from sklearn.utils.validation import check_is_fitted

from maxmargin.estimators.classification import SVC, NuSVC
from maxmargin.estimators.imported import (
    ImportedNuSVC,
    ImportedOneClassSVM,
    ImportedSVC,
    is_imported,
)
from maxmargin.estimators.linear import LinearSVC
from maxmargin.estimators.linear_regression import LinearSVR
from maxmargin.estimators.novelty import SVDD, OneClassSVM
from maxmargin.estimators.parameters import check_parameters
from maxmargin.estimators.regression import SVR, NuSVR
from maxmargin.io import fitted_state, values
from maxmargin.io.fields import Fields, require
from maxmargin.io.fitted_state import State


class _Family(NamedTuple):
    describe: Callable[[Any], State]
    restore: Callable[[Any, Fields], None]


_MACHINE = _Family(fitted_state.describe_machine, fitted_state.restore_machine)
_LINEAR = _Family(fitted_state.describe_linear, fitted_state.restore_linear)
_FAMILIES: dict[type, _Family] = {
    **dict.fromkeys((SVC, NuSVC, SVR, NuSVR, OneClassSVM, SVDD), _MACHINE),
    **dict.fromkeys((LinearSVC, LinearSVR), _LINEAR),
}
_BY_NAME = {kind.__name__: kind for kind in _FAMILIES}
_IMPORTED: dict[type, type] = {
    SVC: ImportedSVC,
    NuSVC: ImportedNuSVC,
    OneClassSVM: ImportedOneClassSVM,
}
_PLAIN = {imported: plain for plain, imported in _IMPORTED.items()}

#: These describe the machine that trained, and a loaded model must not reach for them.
_LOCAL = ("device", "checkpoint")
#: These steer only a new fit, so one that is not plain data can be left at its default.
_DISPENSABLE = ("random_state", "cv", "scoring")


def describe(model: Any) -> State:
    kind = _PLAIN.get(type(model), type(model))
    if kind not in _FAMILIES:
        raise TypeError(
            f"A {kind.__module__}.{kind.__name__} cannot be saved, only maxmargin's own "
            "estimators. Convert a scikit-learn SVM with from_sklearn, and save the steps of a "
            "pipeline one by one."
        )
    check_is_fitted(model)
    state = fitted_state.describe_features(model) | _FAMILIES[kind].describe(model)
    return {
        "estimator": kind.__name__,
        "imported": is_imported(model),
        "parameters": {
            name: value
            for name, value in model.get_params(deep=False).items()
            if name not in _LOCAL and (name not in _DISPENSABLE or _is_data(value))
        },
        "fitted": {name: value for name, value in state.items() if value is not None},
    }


def _is_data(value: Any) -> bool:
    try:
        values.encode(value, [])
    except TypeError:
        return False
    return True


def restore(record: Any) -> Any:
    outer = Fields(record)
    name, imported = outer.take("estimator", str), outer.take("imported", bool)
    parameters, fields = outer.take("parameters", dict), Fields(outer.take("fitted"))
    outer.finish()
    require(name in _BY_NAME, f"the estimator {name[:40]!r} is unknown to this version")
    kind = _BY_NAME[name]
    for parameter in parameters:
        is_known = parameter in inspect.signature(kind).parameters and parameter not in _LOCAL
        require(is_known, f"the parameter {parameter!r:.40} is unknown to this version")
    model = (_IMPORTED.get(kind, kind) if imported else kind)(**parameters)
    check_parameters(model)
    fitted_state.restore_features(model, fields)
    _FAMILIES[kind].restore(model, fields)
    fields.finish()
    require(is_imported(model) == imported, "only an imported model lacks a certificate")
    return model
