"""Fast, exact support vector machines that prove their own optimality.

The public names are those in ``__all__`` of `maxmargin`, `maxmargin.kernels` and `maxmargin.plots`.
Every other module is private, and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from maxmargin._migrations import register_moved_modules as _register_moved_modules

if TYPE_CHECKING:
    from maxmargin import kernels as kernels
    from maxmargin import plots as plots
    from maxmargin.estimators.approximate import ApproximateSVC as ApproximateSVC
    from maxmargin.estimators.approximate import ApproximateSVR as ApproximateSVR
    from maxmargin.estimators.automatic import AutoOneClassSVM as AutoOneClassSVM
    from maxmargin.estimators.automatic import AutoSVC as AutoSVC
    from maxmargin.estimators.automatic import AutoSVR as AutoSVR
    from maxmargin.estimators.certification import certify as certify
    from maxmargin.estimators.classification import SVC as SVC
    from maxmargin.estimators.classification import NuSVC as NuSVC
    from maxmargin.estimators.compression import compress as compress
    from maxmargin.estimators.exchange.files import from_libsvm as from_libsvm
    from maxmargin.estimators.exchange.files import load as load
    from maxmargin.estimators.exchange.files import save as save
    from maxmargin.estimators.exchange.files import to_c as to_c
    from maxmargin.estimators.exchange.files import to_libsvm as to_libsvm
    from maxmargin.estimators.exchange.files import to_onnx as to_onnx
    from maxmargin.estimators.exchange.scikit_learn import from_sklearn as from_sklearn
    from maxmargin.estimators.exchange.scikit_learn import patch_sklearn as patch_sklearn
    from maxmargin.estimators.exchange.scikit_learn import to_sklearn as to_sklearn
    from maxmargin.estimators.exchange.scikit_learn import unpatch_sklearn as unpatch_sklearn
    from maxmargin.estimators.feature_maps import Nystroem as Nystroem
    from maxmargin.estimators.feature_maps import RandomFourierFeatures as RandomFourierFeatures
    from maxmargin.estimators.linear import LinearSVC as LinearSVC
    from maxmargin.estimators.linear import LinearSVR as LinearSVR
    from maxmargin.estimators.linear import l1_min_c as l1_min_c
    from maxmargin.estimators.novelty import SVDD as SVDD
    from maxmargin.estimators.novelty import OneClassSVM as OneClassSVM
    from maxmargin.estimators.regression import SVR as SVR
    from maxmargin.estimators.regression import NuSVR as NuSVR
    from maxmargin.estimators.reporting import report as report
    from maxmargin.estimators.search.path import RegularizationPath as RegularizationPath
    from maxmargin.estimators.search.path import regularization_path as regularization_path
    from maxmargin.estimators.search.tuning import SVCCV as SVCCV
    from maxmargin.estimators.search.tuning import SVRCV as SVRCV
    from maxmargin.estimators.shapley import shapley_values as shapley_values
    from maxmargin.estimators.table_model import TableEstimator as TableEstimator
    from maxmargin.estimators.table_model import TableModel as TableModel
    from maxmargin.model.fitted import Compression as Compression
    from maxmargin.model.insight import Explanation as Explanation
    from maxmargin.model.insight import SlackReport as SlackReport
    from maxmargin.model.rkhs import RKHSFunction as RKHSFunction
    from maxmargin.optim.certificate import Certificate as Certificate
    from maxmargin.solvers.separability import NotSeparableError as NotSeparableError

#: The module that defines each public name. It is imported on first use, so that the command line
#: starts at once.
_DEFINING_MODULES = {
    "AutoOneClassSVM": "estimators.automatic",
    "AutoSVC": "estimators.automatic",
    "AutoSVR": "estimators.automatic",
    "report": "estimators.reporting",
    "Nystroem": "estimators.feature_maps",
    "RandomFourierFeatures": "estimators.feature_maps",
    "ApproximateSVC": "estimators.approximate",
    "ApproximateSVR": "estimators.approximate",
    "compress": "estimators.compression",
    "Compression": "model.fitted",
    "certify": "estimators.certification",
    "NuSVC": "estimators.classification",
    "SVC": "estimators.classification",
    "LinearSVC": "estimators.linear",
    "l1_min_c": "estimators.linear",
    "LinearSVR": "estimators.linear",
    "OneClassSVM": "estimators.novelty",
    "SVDD": "estimators.novelty",
    "RegularizationPath": "estimators.search.path",
    "regularization_path": "estimators.search.path",
    "NuSVR": "estimators.regression",
    "SVR": "estimators.regression",
    "NotSeparableError": "solvers.separability",
    "SVCCV": "estimators.search.tuning",
    "SVRCV": "estimators.search.tuning",
    "from_libsvm": "estimators.exchange.files",
    "to_c": "estimators.exchange.files",
    "to_libsvm": "estimators.exchange.files",
    "to_onnx": "estimators.exchange.files",
    "load": "estimators.exchange.files",
    "save": "estimators.exchange.files",
    "from_sklearn": "estimators.exchange.scikit_learn",
    "to_sklearn": "estimators.exchange.scikit_learn",
    "patch_sklearn": "estimators.exchange.scikit_learn",
    "unpatch_sklearn": "estimators.exchange.scikit_learn",
    "TableEstimator": "estimators.table_model",
    "TableModel": "estimators.table_model",
    "shapley_values": "estimators.shapley",
    "Explanation": "model.insight",
    "RKHSFunction": "model.rkhs",
    "SlackReport": "model.insight",
    "Certificate": "optim.certificate",
}

__all__ = list(_DEFINING_MODULES)

_register_moved_modules()


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name in ("kernels", "plots"):
        return import_module(f"{__name__}.{name}")
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_DEFINING_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted([*__all__, "kernels", "plots", "__version__"])
