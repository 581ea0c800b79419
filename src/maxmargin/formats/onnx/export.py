"""Export to ONNX. Its own SVM operators are float32, so the graph is plain float64 arithmetic."""

import warnings
from typing import Any

import numpy as np

from maxmargin._atomic import File, atomic_write
from maxmargin._public import public
from maxmargin.estimators.base import KernelMachine
from maxmargin.estimators.classification import KernelClassifier, follows_votes
from maxmargin.estimators.exchange.table_model import TableModel
from maxmargin.estimators.imported import is_imported, reordered_pairs
from maxmargin.estimators.linear import LinearSVC
from maxmargin.estimators.linear_base import LinearMachine
from maxmargin.estimators.novelty import SVDD, NoveltyDetector, linear_centre
from maxmargin.formats.onnx import voting as onnx_voting
from maxmargin.formats.onnx.graph import Graph, Tensor
from maxmargin.formats.onnx.kernels import kernel_diagonal, kernel_values
from maxmargin.formats.standard import unwrapped
from maxmargin.kernels import Linear
from maxmargin.kernels.base import lowered
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.tables import cells
from maxmargin.tables.encode.columns import (
    CategoricalColumn,
    NumericColumn,
    NumericTarget,
    TextColumn,
)
from maxmargin.tables.encode.encoding import TableEncoding
from maxmargin.tiles.expression import Program


@public
def to_onnx(model: Any, file: File | None = None) -> Any:
    """Export a fitted model as an ONNX graph that computes in float64.

    The input "X" has the shape (n_samples, n_features). A model from ``maxmargin fit`` has one
    input for each column in its place. The outputs are "prediction", as from `predict`, and where
    the model has them "scores" and "probabilities", as from `decision_function` and
    `predict_proba`.

    Parameters
    ----------
    model : estimator
        A classifier, regressor or novelty detector of maxmargin, with a kernel on numbers.
    file : path or binary file, optional
        Where to write the graph as well. A path is replaced atomically.

    Returns
    -------
    onnx.ModelProto
    """
    encoding = model._encoding if isinstance(model, TableModel) else None
    estimator = unwrapped(model if encoding is None else model.estimator, "ONNX")
    _check_exportable(estimator)
    graph = Graph([column.name for column in encoding.columns] if encoding else [])
    if encoding is None:
        X = graph.input("X", float, estimator.n_features_in_)
    else:
        X = _encoded(graph, encoding)
    scores = _scores(estimator, X)
    if isinstance(estimator, KernelClassifier):
        _classify_by_pairs(estimator, scores, model.classes_)
    elif isinstance(estimator, LinearSVC):
        _classify_against_rest(scores, model.classes_)
    elif isinstance(estimator, NoveltyDetector):
        _detect(estimator, X, scores)
    else:
        if encoding and isinstance(encoding.target, NumericTarget):
            scores = scores * encoding.target.scale + encoding.target.center
        _output("prediction", scores, np.size(estimator.intercept_))
    exported = graph.model(type(estimator).__name__)
    if file is not None:
        with atomic_write(file) as stream:
            stream.write(exported.SerializeToString())
    return exported


def _check_exportable(estimator: Any) -> None:
    if not isinstance(estimator, KernelMachine | LinearMachine):
        raise TypeError(
            "to_onnx takes maxmargin's classifiers, regressors and novelty detectors, and not a "
            f"{type(estimator).__module__}.{type(estimator).__name__}."
        )
    if isinstance(estimator, LinearMachine):
        return
    kernel, is_numeric = estimator._model.kernel, hasattr(estimator, "n_features_in_")
    if not isinstance(kernel, Precomputed) and not (
        is_numeric and Program(lowered(kernel)).is_native
    ):
        raise ValueError(
            f"ONNX has no operators for the kernel {kernel!r}: none for substrings, for Python "
            "functions, or for the Bessel function that Matern needs unless nu is 0.5, 1.5, 2.5 "
            "or infinite. Use save, or precompute the kernel."
        )


def _scores(estimator: Any, X: Tensor) -> Tensor:
    """Of shape (n_samples, n_outputs)."""
    if isinstance(estimator, LinearMachine):
        w = estimator.coef_.reshape(-1, estimator.coef_.shape[-1]).T
        return X @ w + estimator.intercept_
    model = estimator._model
    if isinstance(model.kernel, Linear):
        return X @ model.w + model.offsets
    if model.support_vectors.shape[0] == 0:
        return 0 * X.take([0], axis=1) + model.offsets
    if isinstance(model.kernel, Precomputed):
        values = X.take(model.support_vectors, axis=1)
    else:
        values = kernel_values(lowered(model.kernel), X, model.support_vectors)
    return values @ model.coefficients + model.offsets


def _output(name: str, columns: Tensor, width: int) -> None:
    if width == 1:
        columns.graph.output(name, columns.take(0, axis=1), float)
    else:
        columns.graph.output(name, columns, float, width)


def _output_labels(chosen: Tensor, classes: np.ndarray) -> None:
    if classes.dtype.kind in "UT" or all(isinstance(label, str) for label in classes):
        classes = classes.astype(object)
    elif classes.dtype.kind not in "biuf":
        raise ValueError(f"ONNX has no labels of type {classes.dtype}. Use numbers or strings.")
    graph = chosen.graph
    graph.output("prediction", graph.op("Gather", classes, chosen), classes.dtype)


def _classify_against_rest(scores: Tensor, classes: np.ndarray) -> None:
    is_binary = len(classes) == 2
    chosen = (scores.take(0, axis=1) > 0).astype(np.int64) if is_binary else scores.argmax()
    _output_labels(chosen, classes)
    _output("scores", scores, 1 if is_binary else len(classes))


def _classify_by_pairs(estimator: Any, scores: Tensor, classes: np.ndarray) -> None:
    graph, k = scores.graph, len(classes)
    conventions = getattr(estimator, "_conventions", None)
    if estimator.break_ties and k > 2:
        chosen = onnx_voting.one_against_rest(scores, k).argmax()
    elif conventions is None:
        chosen = onnx_voting.winners(scores, k)
    else:
        places, signs = reordered_pairs(conventions.order)
        in_order = onnx_voting.winners(scores.take(places, axis=1) * signs, k)
        chosen = graph.op("Gather", np.array(conventions.order), in_order)
    _output_labels(chosen, classes)
    if k == 2 or estimator.decision_function_shape == "ovo":
        _output("scores", scores, len(estimator.intercept_))
    else:
        _output("scores", onnx_voting.one_against_rest(scores, k), k)
    if not (hasattr(estimator, "predict_proba") and len(estimator.probA_)):
        return
    if conventions and (k > 2 or conventions.couples_two_classes):
        warnings.warn(
            "The ONNX graph has no probabilities: this imported model's come from an iteration "
            "of its first library, which is not exported.",
            stacklevel=3,
        )
        return
    p = onnx_voting.class_probabilities(scores, estimator.probA_, estimator.probB_, k)
    if not conventions and follows_votes(estimator):
        p = onnx_voting.put_first(p, chosen, k)
    _output("probabilities", p, k)


def _detect(estimator: Any, X: Tensor, scores: Tensor) -> None:
    if isinstance(estimator, SVDD) and isinstance(estimator._model.kernel, Linear):
        origin, centre = linear_centre(estimator._model)
        away = X - origin - centre
        scores = -estimator.offset_ - (away * away).sum(1)
    elif isinstance(estimator, SVDD):
        own = kernel_diagonal(
            lowered(estimator._model.kernel), X, estimator._model.support_vectors.shape[1]
        )
        scores = 2 * scores - estimator.intercept_ - own
    inside = scores > 0 if is_imported(estimator) else scores >= 0
    _output_labels(inside.take(0, axis=1).astype(np.int64), np.array([-1, 1]))
    _output("scores", scores, 1)


def _encoded(graph: Graph, encoding: TableEncoding) -> Tensor:
    """The features, from inputs that hold the table as it was before `maxmargin fit`."""
    if encoding.indexed is not None:
        indices = np.array(encoding.indexed.indices)
        columns = indices - (indices[0] > 0)
        X = graph.input("X", float, int(columns[-1]) + 1)
        return X.take(columns, axis=1) / np.array(encoding.indexed.scales, dtype=float)
    missing = sorted(cells.MISSING.union(encoding.missing))
    parts = [
        _numbers(graph, column, missing)
        if isinstance(column, NumericColumn)
        else _categories(graph, column, missing)
        for column in encoding.columns
        if not isinstance(column, TextColumn)  # Its kernel has been refused.
    ]
    return graph.op("Concat", *parts, axis=1)


def _numbers(graph: Graph, column: NumericColumn, missing: list[str]) -> Tensor:
    values = graph.input(column.name, float).new_axis(1)
    is_gap = graph.op("Not", values == values)
    for spelling in missing:
        if (code := cells.parse_number(spelling, ".")) is not None:
            is_gap = graph.op("Or", is_gap, values == code)
    return (graph.where(is_gap, column.fill, values) - column.center) / column.scale


def _categories(graph: Graph, column: CategoricalColumn, missing: list[str]) -> Tensor:
    codes = {category: code for code, category in enumerate(column.categories)}
    codes |= dict.fromkeys(missing, codes.get("", -1))
    found = graph.op(
        "LabelEncoder",
        graph.input(column.name, object),
        domain="ai.onnx.ml",
        keys_strings=list(codes),
        values_int64s=list(codes.values()),
        default_int64=-1,
    )
    matches: Any = found.new_axis(1) == np.arange(len(column.categories))
    return matches.astype(float)
