"""Fast, exact support vector machines that prove their own optimality."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from maxmargin.estimators.classification import SVC as SVC
    from maxmargin.estimators.classification import NuSVC as NuSVC
    from maxmargin.estimators.linear import LinearSVC as LinearSVC
    from maxmargin.estimators.linear import l1_min_c as l1_min_c
    from maxmargin.estimators.linear_regression import LinearSVR as LinearSVR
    from maxmargin.estimators.novelty import SVDD as SVDD
    from maxmargin.estimators.novelty import OneClassSVM as OneClassSVM
    from maxmargin.estimators.regression import SVR as SVR
    from maxmargin.estimators.regression import NuSVR as NuSVR
    from maxmargin.estimators.separability import NotSeparableError as NotSeparableError
    from maxmargin.solver.certificate import Certificate as Certificate

# Loaded on first use, so that the command line starts at once.
_HOMES = {
    "SVC": "estimators.classification",
    "NuSVC": "estimators.classification",
    "SVR": "estimators.regression",
    "NuSVR": "estimators.regression",
    "OneClassSVM": "estimators.novelty",
    "SVDD": "estimators.novelty",
    "NotSeparableError": "estimators.separability",
    "Certificate": "solver.certificate",
    "LinearSVC": "estimators.linear",
    "LinearSVR": "estimators.linear_regression",
    "l1_min_c": "estimators.linear",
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
    return sorted(__all__)
