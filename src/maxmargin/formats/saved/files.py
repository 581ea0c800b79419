"""Writes a `Bundle` to a file of the saved format, and reads it back.

The manifest holds the estimator's record (its name, parameters and fitted state), and may hold a
table's encoding with its `Reference` and an automatic estimator's record, or a pipeline's scalers.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

import numpy as np
import scipy.sparse as sp

import maxmargin
from maxmargin._atomic import File
from maxmargin._idioms import require
from maxmargin._types import Data, Floats
from maxmargin.formats.bundle import Automatic, Bundle, FourierFeatures, Projection, Scalers, Search
from maxmargin.formats.reference import Importance, Reference
from maxmargin.formats.saved import container, state
from maxmargin.formats.saved.state import Fields
from maxmargin.formulations.classification import wants_probabilities
from maxmargin.model.decision_rules import Region
from maxmargin.model.fitted import FittedModel, LinearModel, Schema
from maxmargin.runtime.settings import FORMULATIONS, EstimatorSpec, defaults
from maxmargin.tables.encode.columns import ClassTarget, NumericTarget
from maxmargin.tables.encode.encoding import TableEncoding
from maxmargin.validation.error_scale import ErrorScale
from maxmargin.validation.intervals import Coverage

Built = TypeVar("Built")

#: The errors that building a model can raise from well-formed JSON of the wrong shape.
_MALFORMED_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)
#: For each search, the estimator that it tunes.
_SEARCHES = {"SVCCV": "SVC", "SVRCV": "SVR"}
#: For each transformer, the function that restores its fitted state.
_TRANSFORMERS: dict[str, Callable[[Fields], FourierFeatures | Projection]] = {
    "RandomFourierFeatures": state.restore_fourier_features,
    "Nystroem": state.restore_projection,
}
#: Parameters that are never saved: a loaded model must not use the training computer's resources.
_LOCAL_PARAMETERS = ("device", "checkpoint")
#: Parameters that affect only a new fit, and so are dropped if they are not plain data.
_FIT_ONLY_PARAMETERS = ("random_state", "cv", "scoring")


def as_it_is(bundle: Bundle) -> Bundle:
    """Return the bundle unchanged. This is the `build` of callers that want no estimator."""
    return bundle


def write_bundle(bundle: Bundle, file: File, build: Callable[[Bundle], Any] = as_it_is) -> None:
    """Write the bundle, after checking that `read_bundle` with the same `build` would accept it."""
    arrays: list[np.ndarray] = []
    manifest = {
        "writer": _writer(),
        "model": container.encode(_describe_record(bundle), arrays),
        "table": bundle.encoding and bundle.encoding.to_json(),
    }
    if bundle.reference is not None:
        manifest["reference"] = container.encode(describe_reference(bundle.reference), arrays)
    if bundle.scalers is not None:
        manifest["pipeline"] = container.encode(bundle.scalers, arrays)
    if bundle.automatic is not None:
        manifest["automatic"] = container.encode(_describe_automatic(bundle.automatic), arrays)
    try:
        build(_bundle_from(manifest, arrays))  # Better refused now than found unreadable in a year.
    except _MALFORMED_ERRORS as error:
        raise ValueError(f"This model cannot be saved: {error}") from error
    container.write_container(file, manifest, arrays)


def read_bundle(file: File, build: Callable[[Bundle], Built]) -> Built:
    """Read a bundle, and return `build(bundle)`. Errors of `build` are reported as the file's."""
    text, body = container.read_container(file)
    try:
        return build(_bundle_from(*container.unpack(text, body)))
    except _MALFORMED_ERRORS as error:
        raise ValueError(
            f"{container.name_of(file)} is not a consistent model: {error}; save it again, or "
            "upgrade maxmargin if a newer version wrote it"
        ) from error


def _bundle_from(manifest: Any, arrays: list[np.ndarray]) -> Bundle:
    """Validate a manifest and its arrays, and return the bundle that they describe."""
    fields = Fields(manifest)
    _, model, table = fields.take("writer", str), fields.take("model"), fields.take("table")
    keys = "reference", "pipeline", "automatic"
    optional = [fields.take(key) if key in manifest else None for key in keys]
    fields.finish()
    model, stored, pipeline, automatic = container.decode([model, *optional], arrays)
    bundle = _restore_record(model)
    if pipeline is not None:
        require(table is None, "a table's model has no 'pipeline'")
        fitted, (steps, last) = bundle.best().fitted, pipeline
        assert not isinstance(fitted, Search)
        bundle = replace(bundle, scalers=Scalers.checked(steps, last, fitted.schema.width))
    if table is None:
        require(stored is None, "only a table's model has a 'reference'")
        require(automatic is None, "only a table's model is 'automatic'")
        return bundle
    encoding = TableEncoding.from_json(table)
    _check_encoding(bundle.best().fitted, encoding)
    reference = None if stored is None else restore_reference(stored, encoding)
    record = None if automatic is None else _restore_automatic(automatic, encoding)
    return replace(bundle, encoding=encoding, reference=reference, automatic=record)


def _describe_automatic(record: Automatic) -> state.State:
    fields = {
        "estimator": record.name,
        "parameters": _saved_parameters(record.parameters),
        "n_features": record.schema.width,
        "feature_names": record.schema.names,
        "column_names": record.column_names and np.array(record.column_names, dtype=object),
        "classes": record.labels,
        "best_params": record.best_params,
        "best_score": record.best_score,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _restore_automatic(stored: Any, encoding: TableEncoding) -> Automatic:
    """Validate an automatic estimator's record. Its name and parameters are left to its class."""
    fields = Fields(stored)
    width, columns, labels = fields.count("n_features", least=1), None, None
    names = fields.texts("feature_names", width) if "feature_names" in fields else None
    if encoding.indexed is None:
        columns = fields.texts("column_names", width).tolist()
        require(set(columns) >= set(encoding.column_names), "'column_names' lacks a column")
    else:
        require(getattr(encoding.indexed, "width", 0) == width, "'n_features' is not the matrix's")
    if isinstance(encoding.target, ClassTarget):
        labels = fields.classes()
        require(len(labels) == len(encoding.target.labels), "'classes' are not the table's")
    record = Automatic(
        fields.take("estimator", str),
        fields.take("parameters", dict),
        Schema(width, names),
        columns,
        labels,
        fields.take("best_params", dict),
        fields.take("best_score", float),
    )
    fields.finish()
    return record


def _check_encoding(model: object, encoding: TableEncoding) -> None:
    """Raise unless the table's encoding gives the features and the target that the model takes."""
    target, unsuited = encoding.target, "the table's target does not suit the estimator"
    if not isinstance(model, FittedModel | LinearModel):
        raise ValueError(unsuited)
    is_matched = model.schema.width == encoding.n_features
    require(is_matched, "the table gives other features than the estimator takes")
    if (codes := model.classes) is None:
        detects = isinstance(getattr(model, "decision_rule", None), Region)
        require(target is None if detects else isinstance(target, NumericTarget), unsuited)
        return
    if not isinstance(target, ClassTarget):
        raise ValueError(unsuited)
    is_coded = codes.dtype.kind in "iu" and codes[0] >= 0 and codes[-1] < len(target.labels)
    require(is_coded, "the table has no label for some class")


@cache
def _writer() -> str:
    """Return the name and version of this library, for the manifest's field "writer"."""
    try:
        return f"maxmargin {maxmargin.__version__}"
    except ImportError:  # the package is not installed
        return "maxmargin"


def _describe_record(bundle: Bundle) -> state.State:
    """Return the bundle's record, as Python values that `container.encode` takes."""
    match fitted := bundle.fitted:
        case FittedModel():
            fields = state.describe_kernel_model(fitted)
        case LinearModel():
            fields = state.describe_linear(fitted)
        case FourierFeatures() | Projection():
            fields = state.describe_transformer(fitted)
        case Search():
            fields = {
                "best_estimator": _describe_record(fitted.best),
                **fitted._asdict(),
                "best": None,
            }
    return {
        "estimator": bundle.spec.name,
        "imported": _is_imported(bundle),
        "parameters": _saved_parameters(bundle.spec.parameters),
        "fitted": {name: value for name, value in fields.items() if value is not None},
    }


def _saved_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters that a file holds."""
    return {
        name: value
        for name, value in parameters.items()
        if name not in _LOCAL_PARAMETERS
        and (name not in _FIT_ONLY_PARAMETERS or _is_data(value))
        and (name != "smoothing" or value)  # so that a reader without it opens other models
    }


def _is_imported(bundle: Bundle) -> bool:
    """Return whether the model came from another library, which shows in its None certificate."""
    return getattr(bundle.best().fitted, "certificate", ...) is None


def _is_data(value: Any) -> bool:
    """Return whether the saved format can hold `value`."""
    try:
        container.encode(value, [])
    except TypeError:
        return False
    return True


def _restore_record(record: Any) -> Bundle:
    """Validate a record, and return its bundle.

    The parameters of a search or a transformer are left for its estimator to check.
    """
    outer = Fields(record)
    name, imported = outer.take("estimator", str), outer.take("imported", bool)
    parameters, fields = outer.take("parameters", dict), Fields(outer.take("fitted"))
    outer.finish()
    is_known = name in FORMULATIONS | _SEARCHES | _TRANSFORMERS
    require(is_known, f"the estimator {name[:40]!r} is unknown to this version")
    require_known(parameters, defaults(name) if name in FORMULATIONS else parameters)
    if name in FORMULATIONS:
        spec = EstimatorSpec.of(name, **parameters)
        restore_model = state.restore_linear if spec.is_linear else state.restore_kernel_model
        bundle = Bundle(spec, restore_model(spec, fields, imported=imported))
    elif name in _SEARCHES:
        bundle = Bundle(EstimatorSpec(name, parameters), _restore_search(name, parameters, fields))
    else:
        bundle = Bundle(EstimatorSpec(name, parameters), _TRANSFORMERS[name](fields))
    fields.finish()
    require(_is_imported(bundle) == imported, "only an imported model lacks a certificate")
    return bundle


def require_known(parameters: Any, known: Any) -> None:
    """Raise if a saved parameter is not among `known`, or is one that is never saved."""
    for name in parameters:
        is_known = name in known and name not in _LOCAL_PARAMETERS
        require(is_known, f"the parameter {name!r:.40} is unknown to this version")


def _restore_search(name: str, parameters: dict[str, Any], fields: Fields) -> Search:
    best = _restore_record(fields.take("best_estimator"))
    require(best.spec.name == _SEARCHES[name], "'best_estimator' has the wrong type")
    promised, kept = (
        wants_probabilities(each.get("probability", False))
        for each in (parameters, best.spec.parameters)
    )
    require(kept or not promised, "'probability' is set, and the best estimator has none")
    search = Search(
        best,
        fields.take("best_params", dict),
        fields.take("best_score", float),
        fields.count("best_index"),
        fields.take("results", dict),
        fields.count("n_splits"),
    )
    lengths = set(map(len, search.results.values()))
    require(len(lengths) == 1 and search.best_index < min(lengths), "'results' is not a table")
    return search


def describe_reference(reference: Reference) -> list[Any]:
    """Return the background, the residuals, and a record of the optional fields if any is set."""
    importance = reference.measured_importance
    optional = {
        "is_summary": reference.is_summary,
        "importance": importance and importance._asdict(),
        "coverage": reference.coverage and _describe_coverage(reference.coverage),
        "weight_column": reference.weight_column,
        "group_column": reference.group_column,
    }
    optional = {name: value for name, value in optional.items() if value}
    return [reference.background, reference.residuals, *([optional] if optional else [])]


def _describe_coverage(coverage: Coverage) -> state.State:
    record = coverage._asdict()
    scale, sign = record.pop("scale"), record.pop("target_sign")
    return record | ({"scale": scale._asdict(), "target_sign": sign} if scale else {})


def restore_reference(stored: Any, encoding: TableEncoding) -> Reference:
    """Validate what `describe_reference` returned against the encoding, and rebuild it."""
    rows, residuals, record = stored if len(stored) == 3 else (*stored, {})
    require((rows is None) == (encoding.n_features is None), "the background is missing")
    if rows is not None:
        suits = rows.ndim == 2 and rows.shape[0] > 0 and rows.shape[1] == encoding.n_features
        require(suits and _is_finite(rows), "the background is not rows of the table's features")
    reference, fields = Reference(rows, _checked_residuals(residuals, encoding)), Fields(record)
    for name, kind in [("is_summary", bool), ("weight_column", str), ("group_column", str)]:
        if name in fields:
            reference = reference._replace(**{name: fields.take(name, kind)})
    if "importance" in fields:
        reference = reference._replace(
            importance=_restore_importance(fields.take("importance"), encoding)
        )
    if "coverage" in fields:
        reference = reference._replace(
            coverage=_restore_coverage(fields.take("coverage"), encoding)
        )
    fields.finish()
    return reference


def _restore_importance(record: Any, encoding: TableEncoding) -> Importance:
    fields = Fields(record)
    values = fields.floats("values", len(encoding.column_names))
    importance = Importance(values, fields.count("n_rows", least=1))
    fields.finish()
    return importance


def _restore_coverage(record: Any, encoding: TableEncoding) -> Coverage:
    fields = Fields(record)
    features = fields.indices("features", None, encoding.n_features or 0)
    coverage = Coverage(
        fields.count("n_effective", least=1),
        features,
        fields.floats("low", len(features)),
        fields.floats("high", len(features)),
        list(map(str, fields.take("columns_with_gaps", list))),
        fields.floats("horizon", len(features)),
        fields.floats("holes", None, 3),
        _checked_residuals(fields.take("latest_residuals"), encoding),
        fields.count("latest_n_effective"),
    )
    if "scale" in fields:
        scale, sign = (
            _restore_scale(fields.take("scale"), encoding),
            fields.take("target_sign", int),
        )
        require(abs(sign) <= 1, "'target_sign' is out of range")
        coverage = coverage._replace(scale=scale, target_sign=sign)
    fields.finish()
    require(np.isin(coverage.holes[:, 0], range(len(features))).all(), "'holes' is out of range")
    return coverage


def _restore_scale(record: Any, encoding: TableEncoding) -> ErrorScale:
    fields = Fields(record)
    inputs = fields.indices("inputs", None, 1 + (encoding.n_features or 0))
    starts, ends, heights = (
        fields.floats(name, len(inputs)) for name in ("starts", "ends", "heights")
    )
    sides = fields.floats("sides", 2)
    fields.finish()
    require((starts < ends).all() and (sides > 0).all(), "'scale' is out of range")
    return ErrorScale(inputs, starts, ends, heights, sides)


def _checked_residuals(sizes: Any, encoding: TableEncoding) -> Floats | None:
    """Validate quantiles of absolute errors: finite, non-negative and sorted. None passes."""
    if sizes is not None:
        suits = isinstance(encoding.target, NumericTarget) and _is_finite(sizes) and sizes.ndim == 1
        is_rising = suits and len(sizes) and (np.diff(sizes, prepend=0) >= 0).all()
        require(is_rising, "the residuals are not in order")
    return sizes


def _is_finite(array: Data) -> bool:
    stored = array.data if sp.issparse(array) else array
    return bool(array.dtype == np.float64 and np.isfinite(stored).all())
