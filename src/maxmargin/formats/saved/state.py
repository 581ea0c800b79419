"""Each family's fitted state as the named fields of the saved format, and back.

The fields' names are the format's and never change. The attributes behind them may.
"""

from typing import Any, get_args

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import dense
from maxmargin._require import require
from maxmargin._types import Data
from maxmargin.estimators.classification import KernelClassifier
from maxmargin.estimators.imported import Conventions, ImportedClassifier
from maxmargin.estimators.linear import LinearSVC
from maxmargin.estimators.novelty import SVDD, NoveltyDetector
from maxmargin.formats.saved.fields import Fields
from maxmargin.kernels import Kernel, Normalized, OnColumns
from maxmargin.kernels.base import lowered, takes_objects
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.solver.certificate import Certificate, Status, converged

State = dict[str, Any]
#: Each level doubles the work of evaluating the kernel.
_MAX_NORMALISED = 8
_NUMBERS = ("kkt_violation", "primal_objective", "dual_objective")


def _describe_features(model: Any) -> State:
    return {
        "n_features": getattr(model, "n_features_in_", None),
        "feature_names": getattr(model, "feature_names_in_", None),
    }


def _restore_features(model: Any, fields: Fields) -> None:
    if "n_features" in fields:
        model.n_features_in_ = fields.count("n_features", least=1)
        if "feature_names" in fields:
            model.feature_names_in_ = fields.texts("feature_names", model.n_features_in_)


def _describe_certificate(certificate: Certificate | None) -> State | None:
    if certificate is None:
        return None
    return {
        "status": certificate.status,
        **{name: float(getattr(certificate, name)) for name in _NUMBERS},
        "parts": [_describe_certificate(part) for part in certificate.parts],
    }


def _restore_certificate(values: Any) -> Certificate:
    fields = Fields(values)
    status = fields.take("status", str)
    # Only `certify` says "suboptimal", so it is no part of the format.
    is_known = status in get_args(Status) and status != "suboptimal"
    require(is_known, "the certificate's status is unknown")
    violation, primal, dual = (fields.take(name, float) for name in _NUMBERS)
    parts = tuple(map(_restore_certificate, fields.take("parts", list)))
    fields.finish()
    return Certificate(status, violation, primal, dual, parts)


def _certificate_in(fields: Fields) -> Certificate | None:
    return _restore_certificate(fields.take("certificate")) if "certificate" in fields else None


def _restore_samples(model: Any, fields: Fields, name: str, kernel: Kernel, n: int | None) -> Data:
    """The `n` samples in the field `name`, which `kernel` must be able to take."""
    if hasattr(model, "n_features_in_"):
        samples = fields.matrix(name, n, model.n_features_in_)
        samples = samples if sp.issparse(samples) else np.ascontiguousarray(samples)
    else:
        samples = fields.texts(name, n)
    _check_kernel(kernel, getattr(model, "n_features_in_", None))
    return samples


def _check_kernel(kernel: Kernel, width: int | None, normalised: int = 0) -> None:
    """Whether each part suits samples with `width` features, or strings for None."""
    lowered(kernel)
    parts = [part for part in kernel.get_params(deep=False).values() if isinstance(part, Kernel)]
    if isinstance(kernel, OnColumns):
        require(width, "OnColumns does not take strings")
        width = len(kernel._selection().within(width or 0))
    normalised += isinstance(kernel, Normalized)
    require(normalised <= _MAX_NORMALISED, f"Normalized is nested over {_MAX_NORMALISED} deep")
    for part in parts:
        _check_kernel(part, width, normalised)
    if not parts:
        takes_strings = takes_objects(kernel, np.zeros((1, 1)))
        require(takes_strings == (width is None), "the kernel does not suit the samples")


def describe_machine(model: Any) -> State:
    expansion = model._model
    is_precomputed = isinstance(expansion.kernel, Precomputed)
    state = _describe_features(model) | {
        "kernel": None if is_precomputed else expansion.kernel,
        "gamma": model._gamma,
        "n_samples": model.shape_fit_[0],
        "support": model.support_,
        "support_vectors": None if is_precomputed else expansion.support_vectors,
        "dual_coef": dense(model.dual_coef_),
        "intercept": expansion.offsets,
        "support_weights": np.asarray(model._support_weight, dtype=float),
        "costs": np.asarray(model._prices, dtype=float),
        "tubes": np.asarray(model._tubes, dtype=float),
        "iterations": np.atleast_1d(model.n_iter_),
        "certificate": _describe_certificate(model.certificate_),
    }
    if isinstance(model, KernelClassifier):
        state |= {
            "classes": model.classes_,
            "class_weights": model.class_weight_,
            "n_support": model.n_support_,
            "platt_slopes": model.probA_,
            "platt_offsets": model.probB_,
        }
    if conventions := getattr(model, "_conventions", None):
        state["vote_order"] = np.array(conventions.order)
        state["couples_two_classes"] = conventions.couples_two_classes
    if isinstance(model, SVDD):
        state["squared_radius"] = -model.offset_[0]
    return state


def restore_machine(model: Any, fields: Fields) -> None:
    _restore_features(model, fields)
    n_samples = fields.count("n_samples")
    support = fields.indices("support", None, min(n_samples, 2**31))
    offsets = fields.floats("intercept", None)
    size, n_outputs = len(support), len(offsets)
    is_classifier = isinstance(model, KernelClassifier)
    if is_classifier:
        n_support = _restore_classes(model, fields, size, n_outputs)
    else:
        n_support = np.array([size])
        is_novelty = isinstance(model, NoveltyDetector)
        require(n_outputs == 1 if is_novelty else n_outputs, "'intercept' has the wrong length")
    dual_coef = fields.floats("dual_coef", len(n_support) - 1 if is_classifier else n_outputs, size)
    model._support_weight = fields.floats("support_weights", size, finite=False)
    model._prices = fields.floats("costs", n_outputs, finite=False)
    model._tubes = fields.floats("tubes", n_outputs, finite=False)
    model._gamma = fields.number("gamma", least=0)
    iterations = fields.indices("iterations", n_outputs, 2**63 - 1)
    model.n_iter_ = iterations if is_classifier or n_outputs > 1 else int(iterations[0])
    model.certificate_ = certificate = _certificate_in(fields)
    model.fit_status_ = int(certificate is not None and not converged(certificate.status))
    width = getattr(model, "n_features_in_", None)
    model.shape_fit_ = (n_samples,) if width is None else (n_samples, width)

    if "kernel" in fields:
        kernel = fields.take("kernel", Kernel)
        vectors = _restore_samples(model, fields, "support_vectors", kernel, size)
    else:
        require(width == n_samples, "a precomputed kernel needs one feature for each sample")
        require(not isinstance(model, SVDD), "SVDD has no precomputed kernel")
        kernel, vectors = Precomputed(), support
    model._adopt(kernel, support, vectors, dual_coef, n_support, offsets)

    if isinstance(model, SVDD):
        squared_radius = fields.number("squared_radius")
        model.radius_ = float(np.sqrt(max(squared_radius, 0.0)))
        model.offset_ = np.array([-squared_radius])
    elif isinstance(model, NoveltyDetector):
        model.offset_ = -offsets
    elif isinstance(model, ImportedClassifier):
        order = fields.indices("vote_order", len(n_support), len(n_support)).tolist()
        require(len(set(order)) == len(order), "'vote_order' names a class twice")
        model._follow(Conventions(tuple(order), fields.take("couples_two_classes", bool)))


def _restore_classes(model: Any, fields: Fields, size: int, n_pairs: int) -> np.ndarray:
    model.classes_ = fields.classes()
    k = len(model.classes_)
    require(n_pairs == k * (k - 1) // 2, "'intercept' needs one number for each pair of classes")
    model.class_weight_ = fields.floats("class_weights", k, finite=False)
    model.probA_ = fields.floats("platt_slopes", None)
    model.probB_ = fields.floats("platt_offsets", len(model.probA_))
    require(len(model.probA_) in (0, n_pairs), "'platt_slopes' needs one for each pair of classes")
    n_support = fields.indices("n_support", k, size + 1)
    require(n_support.sum() == size, "'n_support' does not add up to the support vectors")
    return n_support


def describe_linear(model: Any) -> State:
    return _describe_features(model) | {
        "classes": getattr(model, "classes_", None),
        "coef": model.coef_,
        "intercept": model.intercept_ if np.ndim(model.intercept_) else None,
        "iterations": model.n_iter_,
        "certificate": _describe_certificate(model.certificate_),
    }


def restore_linear(model: Any, fields: Fields) -> None:
    _restore_features(model, fields)
    if isinstance(model, LinearSVC):
        model.classes_ = fields.classes()
        n_outputs = 1 if len(model.classes_) == 2 else len(model.classes_)
        coef = fields.matrix("coef", n_outputs, model.n_features_in_)
        model.coef_ = sp.csr_matrix(coef) if sp.issparse(coef) else coef
    else:
        n_outputs, model.coef_ = 1, fields.floats("coef", model.n_features_in_)
    model.intercept_ = fields.floats("intercept", n_outputs) if "intercept" in fields else 0.0
    model.n_iter_ = fields.count("iterations")
    model.certificate_ = _certificate_in(fields)


def describe_waves(model: Any) -> State:
    return _describe_features(model) | {
        "kernel": model.kernel_,
        "frequencies": model.frequencies_,
        "phases": model.phases_,
        "amplitude": model.amplitude_,
    }


def restore_waves(model: Any, fields: Fields) -> None:
    _restore_features(model, fields)
    model.kernel_ = fields.take("kernel", Kernel)
    _check_kernel(model.kernel_, model.n_features_in_)
    model.phases_ = fields.floats("phases", None)
    model._n_features_out = size = len(model.phases_)
    model.frequencies_ = fields.floats("frequencies", size, model.n_features_in_)
    model.amplitude_ = fields.number("amplitude")


def describe_projection(model: Any) -> State:
    return _describe_features(model) | {
        "kernel": model.kernel_,
        "components": model.components_,
        "component_indices": model.component_indices_,
        "normalization": model.normalization_,
    }


def restore_projection(model: Any, fields: Fields) -> None:
    _restore_features(model, fields)
    model.kernel_ = fields.take("kernel", Kernel)
    model.component_indices_ = fields.indices("component_indices", None, 2**63 - 1)
    model._n_features_out = size = len(model.component_indices_)
    require(size, "there are no components")
    model.components_ = _restore_samples(model, fields, "components", model.kernel_, size)
    model.normalization_ = fields.floats("normalization", size, size)
