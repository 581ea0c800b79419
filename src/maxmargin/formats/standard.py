"""What LIBSVM and scikit-learn can express, and the reason when a model is beyond it."""

from typing import Any

from sklearn.utils.validation import check_is_fitted

from maxmargin.estimators.classification import SVC, NuSVC
from maxmargin.estimators.exchange.table_model import TableModel
from maxmargin.estimators.imported import ImportedNuSVC, ImportedOneClassSVM, ImportedSVC
from maxmargin.estimators.novelty import OneClassSVM
from maxmargin.estimators.regression import SVR, NuSVR
from maxmargin.kernels import RBF, Kernel, Linear, Polynomial, Sigmoid
from maxmargin.kernels.precomputed import Precomputed

#: What a foreign model becomes, in the order of LIBSVM's flag -s.
IMPORTED_TYPES = (ImportedSVC, ImportedNuSVC, ImportedOneClassSVM, SVR, NuSVR)
_KERNEL_NAMES = {
    Linear: "linear",
    Polynomial: "poly",
    RBF: "rbf",
    Sigmoid: "sigmoid",
    Precomputed: "precomputed",
}


def unwrapped(model: Any, target: str) -> Any:
    """The fitted estimator that makes the predictions of `model`."""
    if isinstance(model, TableModel):
        raise ValueError(
            f"{target} has no place for this model's scaling and encoding of columns, without "
            "which it would predict wrongly. Export it to ONNX."
        )
    check_is_fitted(model)
    return getattr(model, "best_estimator_", model)


def five_types(model: Any, target: str) -> int:
    """The number of the model's formulation, as in LIBSVM's flag -s."""
    for number, kind in enumerate((SVC, NuSVC, OneClassSVM, SVR, NuSVR)):
        if isinstance(model, kind):
            if kind in (SVR, NuSVR) and len(model.intercept_) > 1:
                raise ValueError(f"{target} has one target per model. Fit a model for each.")
            return number
    raise TypeError(
        f"{target} has no counterpart of {type(model).__module__}.{type(model).__name__}. It "
        "takes maxmargin's SVC, NuSVC, OneClassSVM, SVR and NuSVR; for others use save or to_onnx."
    )


def standard_kernel(kernel: Kernel, target: str) -> tuple[str, dict[str, float]]:
    """The kernel's name and parameters in scikit-learn's terms."""
    if type(kernel) not in _KERNEL_NAMES:
        raise ValueError(
            f"{target} has no kernel {type(kernel).__name__}, only linear, polynomial, RBF, "
            "sigmoid and precomputed. Use save or to_onnx."
        )
    return _KERNEL_NAMES[type(kernel)], {
        name: int(value) if name == "degree" else float(value)
        for name, value in kernel.get_params().items()
    }
