"""An estimator as a record of its name, its parameters and its fitted state, and back."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from sklearn.utils.validation import check_is_fitted

from maxmargin._require import require
from maxmargin.estimators.approximation import Nystroem, RandomFourierFeatures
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
from maxmargin.estimators.regression import SVR, NuSVR
from maxmargin.estimators.search.tuning import SVCCV, SVRCV
from maxmargin.formats.saved import state as fitted_state
from maxmargin.formats.saved import values
from maxmargin.formats.saved.fields import Fields
from maxmargin.formats.saved.state import State
from maxmargin.machines.parameters import NONE, RULES, check_parameters


class _Family(NamedTuple):
    describe: Callable[[Any], State]
    restore: Callable[[Any, Fields], None]


def _describe_search(model: Any) -> State:
    return {
        "best_estimator": describe(model.best_estimator_),
        "best_params": model.best_params_,
        "best_score": model.best_score_,
        "best_index": model.best_index_,
        "results": model.cv_results_,
        "n_splits": model.n_splits_,
    }


def _restore_search(model: Any, fields: Fields) -> None:
    model.best_estimator_ = restore(fields.take("best_estimator"))
    require(type(model.best_estimator_) is model._base, "'best_estimator' has the wrong type")
    promised, kept = (hasattr(each, "predict_proba") for each in (model, model.best_estimator_))
    require(kept or not promised, "'probability' is set, and the best estimator has none")
    model.best_params_ = fields.take("best_params", dict)
    model.best_score_ = fields.take("best_score", float)
    model.best_index_, model.n_splits_ = fields.count("best_index"), fields.count("n_splits")
    model.cv_results_ = fields.take("results", dict)
    lengths = set(map(len, model.cv_results_.values()))
    require(len(lengths) == 1 and model.best_index_ < min(lengths), "'results' is not a table")


_MACHINE = _Family(fitted_state.describe_machine, fitted_state.restore_machine)
_LINEAR = _Family(fitted_state.describe_linear, fitted_state.restore_linear)
_FAMILIES: dict[type, _Family] = {
    **dict.fromkeys((SVC, NuSVC, SVR, NuSVR, OneClassSVM, SVDD), _MACHINE),
    **dict.fromkeys((LinearSVC, LinearSVR), _LINEAR),
    **dict.fromkeys((SVCCV, SVRCV), _Family(_describe_search, _restore_search)),
    RandomFourierFeatures: _Family(fitted_state.describe_waves, fitted_state.restore_waves),
    Nystroem: _Family(fitted_state.describe_projection, fitted_state.restore_projection),
}
_BY_NAME = {kind.__name__: kind for kind in _FAMILIES}
_IMPORTED: dict[type, type] = {
    SVC: ImportedSVC,
    NuSVC: ImportedNuSVC,
    OneClassSVM: ImportedOneClassSVM,
}
_PLAIN = {imported: plain for plain, imported in _IMPORTED.items()}

_KERNEL_OR_NONE = {"kernel": RULES["kernel"] | NONE}
_OWN_RULES: dict[type, Any] = dict.fromkeys((RandomFourierFeatures, Nystroem), _KERNEL_OR_NONE)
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
    state = _FAMILIES[kind].describe(model)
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
    check_parameters(model, _OWN_RULES.get(kind))
    _FAMILIES[kind].restore(model, fields)
    fields.finish()
    require(is_imported(model) == imported, "only an imported model lacks a certificate")
    return model
