"""Exports a model to ONNX as plain float64 arithmetic, since ONNX's SVM operators are float32."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from maxmargin._arrays import row_squares
from maxmargin._atomic import File, atomic_write
from maxmargin._types import Indices
from maxmargin.formats import exportable
from maxmargin.formats import onnx_formulas as formulas
from maxmargin.formats.bundle import Bundle
from maxmargin.formats.onnx_graph import Graph, Tensor
from maxmargin.kernels import Linear
from maxmargin.kernels.base import lowered
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.model.decision_rules import Region, Sphere, Vote, linear_center
from maxmargin.model.expansion import Expansion
from maxmargin.model.fitted import FittedModel, LinearModel, Model
from maxmargin.model.pairwise_coupling import platt_exponents
from maxmargin.model.voting import reordered_pairs
from maxmargin.tables.encode.columns import (
    CategoricalColumn,
    ClassTarget,
    NumericColumn,
    NumericTarget,
)
from maxmargin.tables.encode.encoding import AnyColumn, TableEncoding
from maxmargin.tables.encode.matrices import MatrixFeatures
from maxmargin.tables.encode.times import DateColumn, TimeColumn
from maxmargin.tables.encode.warps import Warp

#: Up to this many classes, the fastest sum is one product with a column for each pair, although
#: only 2 in k of its coefficients can be other than zero.
_MOST_DENSE_CLASSES = 10
#: The rounding of a score that a smaller graph may cost.
_HARMLESS_ROUNDING = 1e-10


def export_onnx(bundle: Bundle, file: File | None, input_dtype: Any = "float64") -> Any:
    """Return the bundle as an ``onnx.ModelProto``, and write it to `file` if one is given."""
    input_dtype, bundle = exportable.float_type(input_dtype, "input_dtype"), bundle.best()
    width, encoding = exportable.predictor_of(bundle, "ONNX").schema.width or 0, bundle.encoding
    names = [column.name for column in encoding.columns] if encoding else []
    graph = Graph(names, input_dtype=input_dtype)
    X = _encoded(graph, encoding, input_dtype) if encoding else graph.input("X", float, width)
    X = _warped(X, encoding.warps, width) if encoding and encoding.warps else X
    for scaler in bundle.scalers.steps if bundle.scalers else ():
        X = scaler.applied(graph, X)
    add_predictor(bundle, X)
    exported = graph.model(bundle.spec.name)
    if isinstance(bundle.fitted, FittedModel) and bundle.fitted.libsvm.noise_scale is not None:
        exported.metadata_props.add(key="noise_scale", value=repr(bundle.fitted.libsvm.noise_scale))
    if file is not None:
        with atomic_write(file) as stream:
            stream.write(exported.SerializeToString())
    return exported


def add_predictor(bundle: Bundle, X: Tensor) -> None:
    """Add the nodes that lead from the features X to the graph's outputs."""
    model, encoding = exportable.predictor_of(bundle := bundle.best(), "ONNX"), bundle.encoding
    X = X.graph.never_empty(X)
    scores, decision_rule = _scores(model, X), getattr(model, "decision_rule", None)
    target = encoding and encoding.target
    if model.classes is not None:
        classes = model.classes
        if isinstance(target, ClassTarget):  # ONNX has no type for dates.
            classes = target.decode(classes) if target.are_dates else target.typed_labels()[classes]
        if isinstance(model, LinearModel):
            # Alone, an estimator gives its own scores, and in a table's model those that decide.
            _classify_against_rest(model, scores, classes, is_calibrated=encoding is not None)
        elif model.predicts_likeliest:
            vote = model.decision_rule
            _classify_by_probability(vote, scores, classes, is_calibrated=encoding is not None)
        else:
            chosen = _classify_by_pairs(vote := model.decision_rule, scores, classes)
            if exportable.gives_probabilities(bundle, model):
                _output_probabilities(vote, scores, chosen)
    elif isinstance(model, FittedModel) and isinstance(decision_rule, Region):
        _detect(decision_rule, model.expansion, X, scores)
        if (marks := model.libsvm.density_marks) is not None:
            _output("probabilities", formulas.inlier_probabilities(scores, marks), 2)
    else:
        if isinstance(target, NumericTarget):
            scores = scores * target.scale + target.center
        _output("prediction", scores, len(model.epsilons) if isinstance(model, FittedModel) else 1)


def _scores(model: Model, X: Tensor) -> Tensor:
    """Add the nodes for the decision scores, of shape (n_samples, n_outputs)."""
    if isinstance(model, LinearModel):
        return X @ model.coef.reshape(-1, model.coef.shape[-1]).T + model.intercept
    expansion = model.expansion
    if isinstance(model.kernel, Linear) and not _keeps_vectors(model):
        return X @ expansion.w + expansion.intercepts
    if expansion.centers.shape[0] == 0:
        return 0 * X.take([0], axis=1) + expansion.intercepts
    if isinstance(model.kernel, Precomputed):
        values = X.take(expansion.centers, axis=1)
    else:
        values = formulas.kernel_values(lowered(model.kernel), X, expansion.centers)
    if (counts := _many_classes(model)) is None:
        return values @ expansion.coefficients + expansion.intercepts
    return formulas.pair_sums(values, model.dual_coef(), counts) + expansion.intercepts


def _many_classes(model: FittedModel[Any]) -> Indices | None:
    """Return each class's number of support vectors, or None unless the classes are many."""
    counts = model.decision_rule.counts if isinstance(model.decision_rule, Vote) else None
    return counts if counts is not None and len(counts) > _MOST_DENSE_CLASSES else None


def _keeps_vectors(model: FittedModel[Any]) -> bool:
    """Return whether a linear kernel's support vectors are smaller than w, and accurate enough.

    w has a column for each pair of classes. Without it, large features would cancel in the sums.
    """
    if (counts := _many_classes(model)) is None:
        return False
    expansion = model.expansion
    size, width = expansion.centers.shape
    if not 0 < 2 * size * (width + len(counts)) < width * len(expansion.intercepts):
        return False
    largest = row_squares(expansion.centers).max() * abs(expansion.coefficients).sum(axis=0).max()
    return bool(largest * np.finfo(float).eps < _HARMLESS_ROUNDING)


def _output(name: str, columns: Tensor, width: int) -> None:
    """Declare a float64 output of `width` columns. A single column becomes a vector."""
    if width == 1:
        columns.graph.output(name, columns.take(0, axis=1), float)
    else:
        columns.graph.output(name, columns, float, width)


def _output_labels(chosen: Tensor, classes: np.ndarray) -> None:
    """Declare the output "prediction" as `classes[chosen]`."""
    if classes.dtype.kind in "UT" or all(isinstance(label, str) for label in classes):
        classes = classes.astype(object)
    elif classes.dtype.kind not in "biuf":
        raise ValueError(f"ONNX has no labels of type {classes.dtype}. Use numbers or strings.")
    graph = chosen.graph
    graph.output("prediction", graph.op("Gather", classes, chosen), classes.dtype)


def _classify_against_rest(
    model: LinearModel, scores: Tensor, classes: np.ndarray, *, is_calibrated: bool
) -> None:
    """Declare a linear classifier's outputs. With `is_calibrated`, its scores are the logits."""
    graph, k, logits = scores.graph, len(classes), model.logits(scores)
    by_class = graph.op("Concat", 0 * logits, logits, axis=1) if k == 2 else logits
    _output_labels(by_class.argmax(), classes)
    _output("scores", logits if is_calibrated else scores, 1 if k == 2 else k)
    if model.has_probabilities:
        _output("probabilities", formulas.softmax(by_class), k)


def _classify_by_probability(
    vote: Vote, scores: Tensor, classes: np.ndarray, *, is_calibrated: bool
) -> None:
    """Declare the outputs of a one-vs-one classifier that predicts its likeliest class.

    With `is_calibrated`, its scores are those of `Vote.log_odds`.
    """
    k = len(classes)
    p = formulas.class_probabilities(scores, vote.slopes, vote.shifts, k)
    _output_labels(p.argmax(), classes)
    if not is_calibrated:
        _output_scores(vote, scores)
    elif k == 2:
        _output("scores", platt_exponents(scores, vote.slopes, vote.shifts, k), 1)
    else:
        _output("scores", p.graph.op("Log", p), k)
    _output("probabilities", p, k)


def _classify_by_pairs(vote: Vote, scores: Tensor, classes: np.ndarray) -> Tensor:
    """Declare a one-vs-one classifier's labels and scores. Return the winning classes' indices."""
    k = len(classes)
    if vote.break_ties and k > 2:
        chosen = formulas.one_against_rest(scores, k).argmax()
    elif vote.conventions is None:
        chosen = formulas.winners(scores, k)
    else:
        places, signs = reordered_pairs(vote.conventions.order)
        in_order = formulas.winners(scores.take(places, axis=1) * signs, k)
        chosen = scores.graph.op("Gather", np.array(vote.conventions.order), in_order)
    _output_labels(chosen, classes)
    _output_scores(vote, scores)
    return chosen


def _output_scores(vote: Vote, scores: Tensor) -> None:
    if (k := len(vote.classes)) == 2 or vote.pairwise:
        _output("scores", scores, k * (k - 1) // 2)
    else:
        _output("scores", formulas.one_against_rest(scores, k), k)


def _output_probabilities(vote: Vote, scores: Tensor, chosen: Tensor) -> None:
    k = len(vote.classes)
    p = formulas.class_probabilities(scores, vote.slopes, vote.shifts, k, vote.conventions)
    _output(
        "probabilities",
        formulas.make_likeliest(p, chosen, k) if vote.makes_winner_likeliest else p,
        k,
    )


def _detect(region: Region, expansion: Expansion, X: Tensor, scores: Tensor) -> None:
    """Declare a novelty detector's outputs: 1 or −1, and the scores."""
    if isinstance(region, Sphere) and isinstance(expansion.kernel, Linear):
        origin, center = linear_center(expansion)
        away = X - origin - center
        scores = float(region.squared_radius) - (away * away).sum(1)
    elif isinstance(region, Sphere):
        own = formulas.kernel_diagonal(lowered(expansion.kernel), X, expansion.centers.shape[1])
        scores = region.from_scores(expansion, scores, own)
    inside = scores >= 0 if region.holds_boundary else scores > 0
    _output_labels(inside.take(0, axis=1).astype(np.int64), np.array([-1, 1]))
    _output("scores", scores, 1)


def _encoded(graph: Graph, encoding: TableEncoding, input_dtype: Any) -> Tensor:
    """Declare inputs for the table's original columns, and return the encoded features."""
    if isinstance(encoding.indexed, MatrixFeatures):
        return _matrix(graph, encoding.indexed)
    if encoding.indexed is not None:
        columns = exportable.matrix_columns(encoding.indexed)
        X = graph.input("X", float, int(columns[-1]) + 1)
        return X.take(columns, axis=1) / np.array(encoding.indexed.scales, dtype=float)
    missing = exportable.missing_texts(encoding)
    codes = exportable.missing_numbers(encoding, input_dtype)
    parts = (_column(graph, column, missing, codes) for column in encoding.columns)
    return graph.op("Concat", *parts, axis=1)


def _matrix(graph: Graph, own: MatrixFeatures) -> Tensor:
    """Declare the input for a matrix, and return its features."""
    X = graph.input("X", float, own.width).take(own.columns[own.owners], axis=1)
    fills = np.array(own.fills)[own.owners] if own.fills else np.zeros(len(own.owners))
    is_indicator = own.is_indicator
    known = X * (1.0 * ~is_indicator) if own.indicated else X
    X = graph.where(X == X, known, np.where(is_indicator, 1.0, fills))
    return X - np.array(own.centers)[own.owners] * ~is_indicator if own.centers else X


def _warped(X: Tensor, warps: Sequence[Warp], width: int) -> Tensor:
    """Apply the warps, each as its first level plus a clipped ramp for every piece."""
    graph, count = X.graph, max(2, *(len(warp.knots) for warp in warps))
    knots, levels = (
        np.array([np.pad(each, (0, count - len(each)), "edge") for each in own])
        for own in ([warp.knots for warp in warps], [warp.levels for warp in warps])
    )
    features, lengths = [warp.feature for warp in warps], np.diff(knots)
    values = X.take(features, axis=1).new_axis(2)
    along = graph.op("Min", graph.op("Max", values, knots[:, :-1]), knots[:, 1:]) - knots[:, :-1]
    ramps = along / np.where(lengths > 0, lengths, 1) * np.diff(levels)
    order = np.arange(width)
    order[features] = width + np.arange(len(warps))
    both = graph.op("Concat", X, ramps.sum(2, keepdims=False) + levels[:, 0], axis=1)
    return both.take(order, axis=1)


def _column(graph: Graph, column: AnyColumn, missing: list[str], codes: list[float]) -> Tensor:
    """Declare the input for one column, and return its features.

    `missing` has the texts that mark a missing value, and `codes` the numbers.
    """
    match column:
        case NumericColumn():
            return _numbers(graph, column, codes)
        case CategoricalColumn():
            return _categories(graph, column, missing)
        case TimeColumn() | DateColumn():
            values = graph.input(column.name, float).new_axis(1)
            features = graph.op("Concat", *column.features(graph, values), axis=1)
            return graph.where(values == values, features, 0.0)
    raise exportable.column_of_words(column.name, "ONNX")


def _numbers(graph: Graph, column: NumericColumn, codes: list[float]) -> Tensor:
    """Encode a numeric column: fill NaN and the missing-value `codes`, then center and scale."""
    values = graph.input(column.name, float).new_axis(1)
    is_missing = graph.op("Not", values == values)
    for code in codes:
        is_missing = graph.op("Or", is_missing, values == code)
    values = (graph.where(is_missing, column.fill, values) - column.center) / column.scale
    if column.has_indicator:
        return graph.op("Concat", values, is_missing.astype(float), axis=1)
    return values


def _categories(graph: Graph, column: CategoricalColumn, missing: list[str]) -> Tensor:
    """One-hot encode a column of categories. An unknown one sets only the indicator, if any."""
    codes = {category: code for code, category in enumerate(column.categories)}
    codes = dict.fromkeys(missing, codes.get("", -1)) | codes
    # Encoding strips the space that pandas leaves where a file has ", " between its cells.
    codes = {f" {text}": code for text, code in codes.items()} | codes
    found = graph.op(
        "LabelEncoder",
        graph.input(column.name, object),
        domain="ai.onnx.ml",
        keys_strings=list(codes),
        values_int64s=list(codes.values()),
        default_int64=-1,
    )
    matches: Any = found.new_axis(1) == np.array(
        [*range(len(column.categories)), *[-1] * column.has_indicator]
    )
    return matches.astype(float)
