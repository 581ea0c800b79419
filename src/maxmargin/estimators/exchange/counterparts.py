"""What makes our estimators pass for scikit-learn's with other packages."""

from __future__ import annotations

from importlib import import_module
from typing import Any

# Not by `sklearn.svm`, whose names a patch may have replaced.
from sklearn.svm import _classes as svm

__all__ = ["Convertible", "Stored", "svm"]

#: It needs every estimator, so it cannot be imported beside them.
_BRIDGE = "maxmargin.estimators.exchange.skl2onnx_bridge"


class Stored:
    """Hides a read-only property of scikit-learn's class, so that ours can store that attribute."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        raise AttributeError(f"{type(instance).__name__!r} object has no attribute {self._name!r}")


class Convertible:
    """skl2onnx looks for these methods on a class that it does not know."""

    #: For skl2onnx: the converter whose options it is to accept.
    alias = "SklearnSVC"

    def onnx_shape_calculator(self) -> Any:
        """For skl2onnx, which calls it."""
        return import_module(_BRIDGE).calculate_shapes

    def onnx_converter(self) -> Any:
        """For skl2onnx, which calls it."""
        return import_module(_BRIDGE).convert
