"""Our estimators under scikit-learn's names. Pickles name this module, so it must not move."""

from __future__ import annotations

from abc import ABCMeta
from typing import Any

import sklearn.svm

from maxmargin._public import public
from maxmargin.estimators import classification, novelty, regression
from maxmargin.estimators.exchange.counterparts import svm
from maxmargin.estimators.linear.classification import LinearSVC as _LinearSVC
from maxmargin.estimators.linear.regression import LinearSVR as _LinearSVR
from maxmargin.kernels import FromFunction, Kernel


class _Substitute(ABCMeta):
    """What was an instance of scikit-learn's class is also one of the class that takes its name."""

    def __instancecheck__(cls, instance: Any) -> bool:
        is_own = cls.__module__ == __name__
        return (getattr(svm, cls.__name__) if is_own else cls) in type(instance).__mro__


class _AsInSklearn(metaclass=_Substitute):
    def _meaning(self, name: str) -> Any:
        value = getattr(self, name)
        if name == "probability" and not isinstance(value, str) and value:
            return "calibrated"
        is_function = name == "kernel" and callable(value) and not isinstance(value, Kernel | type)
        return FromFunction(value, raw=True) if is_function else value


class SVC(_AsInSklearn, classification.SVC):
    """`maxmargin.SVC`, with scikit-learn's ``probability`` and callables."""


class NuSVC(_AsInSklearn, classification.NuSVC):
    """`maxmargin.NuSVC`, with scikit-learn's ``probability`` and callables."""


class SVR(_AsInSklearn, regression.SVR):
    """`maxmargin.SVR`, whose callable kernel gets its input as it was given."""


class NuSVR(_AsInSklearn, regression.NuSVR):
    """`maxmargin.NuSVR`, whose callable kernel gets its input as it was given."""


class OneClassSVM(_AsInSklearn, novelty.OneClassSVM):
    """`maxmargin.OneClassSVM`, whose callable kernel gets its input as it was given."""


class LinearSVC(_AsInSklearn, _LinearSVC):
    """`maxmargin.LinearSVC`."""


class LinearSVR(_AsInSklearn, _LinearSVR):
    """`maxmargin.LinearSVR`."""


SUBSTITUTES = (SVC, NuSVC, SVR, NuSVR, OneClassSVM, LinearSVC, LinearSVR)
_replaced: dict[str, type] = {}


@public
def patch_sklearn() -> None:
    """Make the seven estimators of ``sklearn.svm`` ours, for code that imports them afterwards.

    As in scikit-learn, ``probability=True`` is then calibrated, and a callable kernel gets its
    input as it was given.

    Examples
    --------
    >>> import maxmargin, sklearn.svm
    >>> maxmargin.patch_sklearn()
    >>> sklearn.svm.SVC().fit([[0], [1]], [0, 1]).certificate_.status
    'optimal'
    >>> maxmargin.unpatch_sklearn()
    """
    for substitute in SUBSTITUTES:
        _replaced.setdefault(name := substitute.__name__, getattr(sklearn.svm, name))
        setattr(sklearn.svm, name, substitute)


@public
def unpatch_sklearn() -> None:
    """Undo `patch_sklearn`. Names that were imported meanwhile stay ours."""
    while _replaced:
        setattr(sklearn.svm, *_replaced.popitem())
