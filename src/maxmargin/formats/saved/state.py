"""Converts each kind of fitted state to the named fields of the saved format, and back.

The fields' names belong to the format and never change, even where the code's names do. Each
`describe_` function gives None for a field to omit, and each `restore_` function validates what it
reads.
"""

import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._idioms import require
from maxmargin._types import Data, Floats, Indices
from maxmargin.formats.bundle import FourierFeatures, Projection
from maxmargin.formats.libsvm_text import N_DENSITY_MARKS
from maxmargin.kernels import Kernel, Normalized, OnColumns
from maxmargin.kernels.algebra import Selection
from maxmargin.kernels.base import lowered, takes_objects
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.model.decision_rules import DecisionRule, Region, Sphere, Targets, Vote
from maxmargin.model.expansion import Expansion
from maxmargin.model.fitted import Compression, FittedModel, LibsvmExtras, LinearModel, Schema
from maxmargin.model.voting import Conventions
from maxmargin.optim.certificate import STATUSES, Certificate, table_of_parts
from maxmargin.runtime.settings import ON_CENTERS, EstimatorSpec

State = dict[str, Any]
#: The deepest nesting of `Normalized`. Each level doubles the work of evaluating the kernel.
_MAX_NORMALIZED = 8
#: The numeric fields of a certificate.
_CERTIFICATE_NUMBERS = ("kkt_violation", "primal_objective", "dual_objective")
#: The statuses of a fit, which a table of parts numbers in this order. Only `certify` has another.
_STATUSES = STATUSES[: STATUSES.index("suboptimal")]


class Fields:
    """A record of untrusted values. Each accessor removes one field, and validates it.

    In a shape, None stands for any length.
    """

    def __init__(self, values: Any) -> None:
        require(isinstance(values, dict), "a record was expected")
        self._values = dict(values)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def take(self, name: str, kind: Any = object) -> Any:
        require(name in self._values, f"{name!r} is missing")
        require(isinstance(self._values[name], kind), f"{name!r} has the wrong type")
        return self._values.pop(name)

    def require(self, condition: Any, problem: str) -> None:
        """Raise ValueError unless `condition` holds. It is for checks across fields."""
        require(condition, problem)

    def finish(self) -> None:
        """Raise if any field was not taken, since an unknown one may change the model's meaning."""
        if self._values:
            raise ValueError(f"{next(iter(self._values))!r:.40} is unknown to this version")

    def count(self, name: str, least: int = 0) -> int:
        value = self.take(name, int)
        require(least <= value < 2**63, f"{name!r} is out of range")
        return int(value)

    def number(self, name: str, least: float = -math.inf) -> float:
        value = float(self.take(name, int | float))
        require(math.isfinite(value) and value >= least, f"{name!r} is out of range")
        return value

    def floats(self, name: str, *shape: int | None, finite: bool = True) -> Floats:
        return self._reals(name, np.ndarray, shape, finite)

    def matrix(self, name: str, rows: int | None, columns: int | None) -> Data:
        """Take a finite float64 matrix, dense or sparse."""
        return self._reals(name, np.ndarray | sp.csr_array, (rows, columns), True)

    def indices(self, name: str, length: int | None, end: int) -> Indices:
        """Take a vector of integers from 0 up to, and not including, `end`."""
        array = self._shaped(name, np.ndarray, (length,))
        is_valid = array.dtype.kind == "i" and ((array >= 0) & (array < end)).all()
        require(is_valid, f"{name!r} is out of range")
        return array

    def texts(self, name: str, length: int | None) -> np.ndarray:
        array = self._shaped(name, np.ndarray, (length,))
        is_text = array.dtype == object and all(isinstance(item, str) for item in array)
        require(is_text, f"{name!r} must hold text")
        return array

    def classes(self) -> np.ndarray:
        classes = self._shaped("classes", np.ndarray, (None,))
        is_plain = classes.dtype != object or all(np.isscalar(label) for label in classes)
        require(
            is_plain and len(classes) > 1 and (classes[:-1] < classes[1:]).all(),
            "'classes' must be two or more distinct labels, in order",
        )
        return classes

    def _reals(self, name: str, kind: Any, shape: tuple[int | None, ...], finite: bool) -> Any:
        array = self._shaped(name, kind, shape)
        require(array.dtype == np.float64, f"{name!r} must be float64")
        values = array.data if sp.issparse(array) else array
        require(not finite or np.isfinite(values).all(), f"{name!r} must be finite")
        return array

    def _shaped(self, name: str, kind: Any, shape: tuple[int | None, ...]) -> Any:
        array = self.take(name, kind)
        require(
            array.ndim == len(shape)
            and all(size in (None, real) for size, real in zip(shape, array.shape, strict=True)),
            f"{name!r} has the shape {array.shape}, which does not fit the rest of the model",
        )
        return array


class TrustedFields(Fields):
    """The fields of a pickle, which are taken unchecked. They may hold any Python object."""

    def take(self, name: str, *_: Any, **__: Any) -> Any:
        return self._values.pop(name)

    count = number = floats = matrix = indices = texts = take

    def classes(self) -> np.ndarray:
        return self.take("classes")

    def require(self, condition: Any, problem: str) -> None:
        pass


def describe_kernel_model(model: FittedModel[Any]) -> State:
    expansion, decision_rule = model.expansion, model.decision_rule
    is_precomputed = isinstance(model.kernel, Precomputed)
    state = _describe_schema(model.schema) | {
        "kernel": None if is_precomputed else model.kernel,
        "gamma": model.gamma,
        "n_samples": model.shape[0],
        "support": model.support.astype(np.int32 if model.shape[0] < 2**31 else np.int64),
        "support_vectors": None if is_precomputed else expansion.centers,
        "dual_coef": model.dual_coef(),
        "intercept": expansion.intercepts,
        "support_weights": model.weights,
        "costs": model.effective_Cs,
        "tubes": model.epsilons.astype(float),
        "smoothing": model.smoothing or None,
        "intercept_shift": model.intercept_shift or None,
        "iterations": model.iterations,
        "certificate": _describe_certificate(model.certificate),
        "density_marks": model.libsvm.density_marks,
        "noise_scale": model.libsvm.noise_scale,
        "zero_based": model.libsvm.zero_based or None,
    }
    if model.on_centers:
        state |= {"on_centers": True, "compression": model.compression and vars(model.compression)}
    if isinstance(decision_rule, Sphere):
        state["squared_radius"] = decision_rule.squared_radius
    if isinstance(decision_rule, Vote):
        counts = decision_rule.counts
        state |= {
            "classes": decision_rule.classes,
            "class_weights": decision_rule.class_weights,
            "n_support": None if counts is None else counts.astype(np.int32),
            "platt_slopes": decision_rule.slopes,
            "platt_offsets": decision_rule.shifts,
            "predicts_likeliest": decision_rule.predicts_likeliest or None,
        }
        if decision_rule.conventions:
            state["vote_order"] = np.array(decision_rule.conventions.order)
            state["couples_two_classes"] = decision_rule.conventions.couples_two_classes
    return state


def restore_kernel_model(
    spec: EstimatorSpec, fields: Fields, *, imported: bool
) -> FittedModel[Any]:
    schema, n_samples = _restore_schema(fields), fields.count("n_samples")
    support = fields.indices("support", None, min(n_samples, 2**31))
    intercepts = fields.floats("intercept", None)
    size, n_outputs = len(support), len(intercepts)
    on_centers = "on_centers" in fields and fields.take("on_centers", bool)
    decision_rule = _restore_decision_rule(spec, fields, size, n_outputs, imported)
    counts = decision_rule.counts if isinstance(decision_rule, Vote) else None
    is_suited = on_centers or spec.name not in ON_CENTERS
    is_suited &= not (on_centers and (imported or "kernel" not in fields))
    is_suited &= not (on_centers and counts is not None and spec.name not in ON_CENTERS)
    fields.require(is_suited, "'on_centers' does not suit the rest of the model")
    rows = n_outputs if counts is None else len(counts) - 1
    coefficients = decision_rule.coefficients(fields.floats("dual_coef", rows, size))
    if "kernel" in fields:
        kernel = fields.take("kernel", Kernel)
        centers = _restore_samples(schema, fields, "support_vectors", kernel, size)
    else:
        fields.require(
            schema.width == n_samples, "a precomputed kernel needs one feature for each sample"
        )
        fields.require(not isinstance(decision_rule, Sphere), "SVDD has no precomputed kernel")
        kernel, centers = Precomputed(), support
    is_shifted = "intercept_shift" in fields and type(decision_rule) is Region
    return FittedModel(
        expansion=Expansion(kernel, centers, coefficients, intercepts),
        decision_rule=decision_rule,
        schema=schema,
        gamma=fields.number("gamma", least=0),
        shape=(n_samples,) if schema.width is None else (n_samples, schema.width),
        support=support,
        weights=fields.floats("support_weights", size, finite=False),
        effective_Cs=fields.floats("costs", n_outputs, finite=False),
        epsilons=fields.floats("tubes", n_outputs, finite=False),
        smoothing=fields.number("smoothing", least=0) if "smoothing" in fields else 0.0,
        intercept_shift=fields.number("intercept_shift") if is_shifted else 0.0,
        iterations=fields.indices("iterations", n_outputs, 2**63 - 1),
        certificate=_certificate_in(fields),
        on_centers=on_centers,
        compression=_compression_in(fields, n_outputs) if on_centers else None,
        libsvm=_libsvm_extras_in(fields, decision_rule),
    )


def _libsvm_extras_in(fields: Fields, decision_rule: DecisionRule) -> LibsvmExtras:
    """Take the optional fields that only a model from a LIBSVM file has."""
    has_marks = "density_marks" in fields and isinstance(decision_rule, Region)
    has_noise = "noise_scale" in fields and isinstance(decision_rule, Targets)
    return LibsvmExtras(
        density_marks=fields.floats("density_marks", N_DENSITY_MARKS) if has_marks else None,
        noise_scale=fields.number("noise_scale") if has_noise else None,
        zero_based="zero_based" in fields and fields.take("zero_based", bool),
    )


def _compression_in(outer: Fields, n_outputs: int) -> Compression | None:
    """Take the report that `compress` left, or return None if there is none."""
    if "compression" not in outer:
        return None
    fields = Fields(outer.take("compression"))
    compression = Compression(
        fields.count("n_support"),
        fields.count("n_centers"),
        fields.count("n_held_out"),
        fields.number("agreement"),
        fields.number("error", least=0),
        fields.floats("distance", n_outputs),
        fields.floats("intercept_change", n_outputs),
    )
    fields.finish()
    return compression


def _restore_decision_rule(
    spec: EstimatorSpec, fields: Fields, size: int, n_outputs: int, imported: bool
) -> DecisionRule:
    """Restore the decision rule of a model with `size` centers and `n_outputs` outputs."""
    formulation, _ = spec.kernel_parts()
    if formulation.reads is not Vote:
        is_right = n_outputs > 0 if formulation.reads is Targets else n_outputs == 1
        fields.require(is_right, "'intercept' has the wrong length")
        if formulation.reads is Sphere:
            return Sphere(fields.number("squared_radius"))
        return Targets() if formulation.reads is Targets else Region(holds_boundary=not imported)
    classes, conventions = fields.classes(), None
    k = len(classes)
    fields.require(
        n_outputs == k * (k - 1) // 2, "'intercept' needs one number for each pair of classes"
    )
    slopes = fields.floats("platt_slopes", None)
    fields.require(
        len(slopes) in (0, n_outputs), "'platt_slopes' needs one for each pair of classes"
    )
    likeliest = "predicts_likeliest" in fields and fields.take("predicts_likeliest", bool)
    fields.require(len(slopes) or not likeliest, "'predicts_likeliest' needs 'platt_slopes'")
    counts = None
    if spec.name not in ON_CENTERS or "n_support" in fields:
        counts = fields.indices("n_support", k, size + 1)
        fields.require(counts.sum() == size, "'n_support' does not add up to the support vectors")
    if imported:
        order = fields.indices("vote_order", k, k).tolist()
        fields.require(len(set(order)) == k, "'vote_order' names a class twice")
        conventions = Conventions(tuple(order), fields.take("couples_two_classes", bool))
    return Vote(
        classes,
        fields.floats("class_weights", k, finite=False),
        counts,
        slopes,
        fields.floats("platt_offsets", len(slopes)),
        break_ties=bool(spec.parameters["break_ties"]),
        pairwise=spec.parameters["decision_function_shape"] == "ovo",
        conventions=conventions,
        predicts_likeliest=likeliest,
    )


def describe_linear(model: LinearModel) -> State:
    slope, shifts = model.softmax or (None, None)
    return _describe_schema(model.schema) | {
        "classes": model.classes,
        "coef": model.coef,
        "intercept": model.intercept if np.ndim(model.intercept) else None,
        "iterations": model.iterations,
        "certificate": _describe_certificate(model.certificate),
        "softmax_slope": slope and float(slope),
        "softmax_shifts": shifts,
    }


def restore_linear(spec: EstimatorSpec, fields: Fields, *, imported: bool) -> LinearModel:
    schema, classes, n_outputs = _restore_schema(fields, is_table=True), None, 1
    softmax = None
    if spec.name == "LinearSVC":
        classes = fields.classes()
        n_outputs = 1 if len(classes) == 2 else len(classes)
        coef = fields.matrix("coef", n_outputs, schema.width)
        if "softmax_slope" in fields:
            softmax = fields.number("softmax_slope"), fields.floats("softmax_shifts", len(classes))
    else:
        coef = fields.floats("coef", schema.width)
    return LinearModel(
        coef=sp.csr_matrix(coef) if sp.issparse(coef) else coef,
        intercept=fields.floats("intercept", n_outputs) if "intercept" in fields else 0.0,
        classes=classes,
        schema=schema,
        iterations=fields.count("iterations"),
        certificate=_certificate_in(fields),
        softmax=softmax,
    )


def describe_transformer(fitted: FourierFeatures | Projection) -> State:
    return _describe_schema(fitted.schema) | fitted._asdict() | {"schema": None}


def restore_fourier_features(fields: Fields) -> FourierFeatures:
    schema, kernel = _restore_schema(fields, is_table=True), fields.take("kernel", Kernel)
    _check_kernel(kernel, schema.width)
    phases = fields.floats("phases", None)
    frequencies = fields.floats("frequencies", len(phases), schema.width)
    return FourierFeatures(schema, kernel, frequencies, phases, fields.number("amplitude"))


def restore_projection(fields: Fields) -> Projection:
    schema, kernel = _restore_schema(fields), fields.take("kernel", Kernel)
    indices = fields.indices("component_indices", None, 2**63 - 1)
    require(size := len(indices), "there are no components")
    components = _restore_samples(schema, fields, "components", kernel, size)
    return Projection(
        schema, kernel, components, indices, fields.floats("normalization", size, size)
    )


def _describe_schema(schema: Schema) -> State:
    return {"n_features": schema.width, "feature_names": schema.names}


def _restore_schema(fields: Fields, *, is_table: bool = False) -> Schema:
    """Restore the features' number and names. With `is_table`, the number is required."""
    if not (is_table or "n_features" in fields):
        return Schema()
    width = fields.count("n_features", least=1)
    return Schema(
        width, fields.texts("feature_names", width) if "feature_names" in fields else None
    )


def _describe_certificate(certificate: Certificate | None) -> State | None:
    if certificate is None:
        return None
    return {
        "status": certificate.status,
        **{name: float(getattr(certificate, name)) for name in _CERTIFICATE_NUMBERS},
        "parts": table_of_parts(certificate),
    }


def _restore_certificate(values: Any) -> Certificate:
    fields = Fields(values)
    status: Any = fields.take("status", str)
    require(status in _STATUSES, "the certificate's status is unknown")
    violation, primal, dual = (fields.take(name, float) for name in _CERTIFICATE_NUMBERS)
    parts: Any
    if isinstance(values.get("parts"), list):  # as in version 1
        parts = tuple(map(_restore_certificate, fields.take("parts")))
    else:
        parts = fields.floats("parts", None, 1 + len(_CERTIFICATE_NUMBERS), finite=False)
        is_known = set(parts[:, 0].tolist()) <= set(range(len(_STATUSES)))
        require(is_known, "the certificate's status is unknown")
    fields.finish()
    return Certificate(status, violation, primal, dual, parts)


def _certificate_in(fields: Fields) -> Certificate | None:
    """Take the certificate, or return None if there is none, as in an imported model."""
    if "certificate" not in fields:
        return None
    values = fields.take("certificate")
    if isinstance(fields, TrustedFields) and isinstance(values["parts"], np.ndarray):
        return Certificate(**values)
    return _restore_certificate(values)


def _restore_samples(schema: Schema, fields: Fields, name: str, kernel: Kernel, n: int) -> Data:
    """Take the `n` samples in the field `name`, and check that `kernel` accepts them."""
    if isinstance(fields, TrustedFields):
        return fields.take(name)
    _check_kernel(kernel, schema.width)
    if schema.width is None:
        return fields.texts(name, n)
    samples = fields.matrix(name, n, schema.width)
    return samples if sp.issparse(samples) else np.ascontiguousarray(samples)


def _check_kernel(kernel: Kernel, width: int | None, normalized: int = 0) -> None:
    """Raise unless each part of the kernel suits `width` features, or strings if that is None.

    `normalized` counts the `Normalized` kernels around this one.
    """
    lowered(kernel)
    parts = [part for part in kernel.get_params(deep=False).values() if isinstance(part, Kernel)]
    if isinstance(kernel, OnColumns):
        require(width, "OnColumns does not take strings")
        width = len(Selection(tuple(map(int, kernel.columns))).within(width or 0))
    normalized += isinstance(kernel, Normalized)
    require(normalized <= _MAX_NORMALIZED, f"Normalized is nested over {_MAX_NORMALIZED} deep")
    for part in parts:
        _check_kernel(part, width, normalized)
    if not parts:
        takes_strings = takes_objects(kernel, np.zeros((1, 1)))
        require(takes_strings == (width is None), "the kernel does not suit the samples")
