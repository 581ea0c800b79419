"""Fast, exact support vector machines that prove their own optimality.

The public names are those in ``__all__`` of `maxmargin`, `maxmargin.kernels` and `maxmargin.plots`.
Every other module is private, and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from maxmargin import kernels as kernels
    from maxmargin import plots as plots
    from maxmargin.estimators.approximation import Nystroem as Nystroem
    from maxmargin.estimators.approximation import RandomFourierFeatures as RandomFourierFeatures
    from maxmargin.estimators.certification import certify as certify
    from maxmargin.estimators.classification import SVC as SVC
    from maxmargin.estimators.classification import NuSVC as NuSVC
    from maxmargin.estimators.linear import LinearSVC as LinearSVC
    from maxmargin.estimators.linear import l1_min_c as l1_min_c
    from maxmargin.estimators.linear_regression import LinearSVR as LinearSVR
    from maxmargin.estimators.novelty import SVDD as SVDD
    from maxmargin.estimators.novelty import OneClassSVM as OneClassSVM
    from maxmargin.estimators.path import RegularizationPath as RegularizationPath
    from maxmargin.estimators.path import regularization_path as regularization_path
    from maxmargin.estimators.regression import SVR as SVR
    from maxmargin.estimators.regression import NuSVR as NuSVR
    from maxmargin.estimators.separability import NotSeparableError as NotSeparableError
    from maxmargin.estimators.tuning import SVCCV as SVCCV
    from maxmargin.estimators.tuning import SVRCV as SVRCV
    from maxmargin.io.libsvm_model import from_libsvm as from_libsvm
    from maxmargin.io.libsvm_model import to_libsvm as to_libsvm
    from maxmargin.io.onnx_model import to_onnx as to_onnx
    from maxmargin.io.saving import load as load
    from maxmargin.io.saving import save as save
    from maxmargin.io.sklearn_model import from_sklearn as from_sklearn
    from maxmargin.io.sklearn_model import to_sklearn as to_sklearn
    from maxmargin.io.table_model import TableModel as TableModel
    from maxmargin.model.explanation import Explanation as Explanation
    from maxmargin.model.rkhs import RKHSFunction as RKHSFunction
    from maxmargin.model.slack import SlackReport as SlackReport
    from maxmargin.solver.certificate import Certificate as Certificate

# Loaded on first use, so that the command line starts at once.
_HOMES = {
    "Nystroem": "estimators.approximation",
    "RandomFourierFeatures": "estimators.approximation",
    "certify": "estimators.certification",
    "NuSVC": "estimators.classification",
    "SVC": "estimators.classification",
    "LinearSVC": "estimators.linear",
    "l1_min_c": "estimators.linear",
    "LinearSVR": "estimators.linear_regression",
    "OneClassSVM": "estimators.novelty",
    "SVDD": "estimators.novelty",
    "RegularizationPath": "estimators.path",
    "regularization_path": "estimators.path",
    "NuSVR": "estimators.regression",
    "SVR": "estimators.regression",
    "NotSeparableError": "estimators.separability",
    "SVCCV": "estimators.tuning",
    "SVRCV": "estimators.tuning",
    "from_libsvm": "io.libsvm_model",
    "to_libsvm": "io.libsvm_model",
    "to_onnx": "io.onnx_model",
    "load": "io.saving",
    "save": "io.saving",
    "from_sklearn": "io.sklearn_model",
    "to_sklearn": "io.sklearn_model",
    "TableModel": "io.table_model",
    "Explanation": "model.explanation",
    "RKHSFunction": "model.rkhs",
    "SlackReport": "model.slack",
    "Certificate": "solver.certificate",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name in ("kernels", "plots"):
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted([*__all__, "kernels", "plots", "__version__"])
