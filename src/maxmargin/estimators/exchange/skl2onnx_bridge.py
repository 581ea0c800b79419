"""Puts the graph of `to_onnx` into one that skl2onnx is building."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx.helper import get_attribute_value
from skl2onnx.common.data_types import Int64TensorType, StringTensorType, guess_numpy_type
from sklearn.base import is_classifier, is_regressor

from maxmargin.estimators.exchange.bundling import bundle_of
from maxmargin.formats.onnx.export import add_predictor
from maxmargin.formats.onnx.graph import OPSETS, Graph, Tensor

#: Older operators take their axes in another way.
_LEAST_OPSET = 13


def calculate_shapes(operator: Any) -> None:
    model, given = operator.raw_operator, operator.inputs[0]
    rows, numbers = given.get_first_dimension(), type(given.type)
    if is_regressor(model):
        operator.outputs[0].type = numbers([rows, np.size(model.intercept_)])
    elif is_classifier(model):
        labels = StringTensorType if isinstance(model.classes_[0], str) else Int64TensorType
        operator.outputs[0].type, operator.outputs[1].type = labels([rows]), numbers([rows, None])
    else:
        operator.outputs[0].type = Int64TensorType([rows, 1])
        operator.outputs[1].type = numbers([rows, 1])


def convert(scope: Any, operator: Any, container: Any) -> None:
    if container.target_opset < _LEAST_OPSET:
        raise ValueError(f"maxmargin's estimators need a target_opset of at least {_LEAST_OPSET}.")
    model, given = operator.raw_operator, operator.inputs[0]
    graph = Graph(prefix=scope.get_unique_variable_name("maxmargin") + "_")
    add_predictor(bundle_of(model), Tensor(graph, given.full_name).astype(float))
    options = container.get_options(model)
    if options.get("zipmap") or options.get("output_class_labels"):
        raise ValueError("maxmargin's classifiers give plain tensors. Use {'zipmap': False}.")
    if options.get("raw_scores"):
        graph.results.pop("probabilities", None)
    results = _as_skl2onnx_has_them(model, graph.results, guess_numpy_type(given.type))
    for constant in graph.constants:
        content = list(constant.string_data) or constant  # it cannot copy a tensor of text
        container.add_initializer(constant.name, constant.data_type, list(constant.dims), content)
    version = min(container.target_opset, OPSETS[""])
    for node in graph.nodes:
        attributes = {each.name: get_attribute_value(each) for each in node.attribute}
        ends = list(node.input), list(node.output)
        container.add_node(node.op_type, *ends, op_version=version, name=ends[1][0], **attributes)
    for result, output in zip(results, operator.outputs, strict=True):
        container.add_node("Identity", [result.name], [output.full_name], name=f"{result.name}_out")


def _as_skl2onnx_has_them(model: Any, results: dict[str, Tensor], dtype: Any) -> list[Tensor]:
    prediction = results["prediction"]
    if is_regressor(model):
        is_single = np.size(model.intercept_) == 1
        return [(prediction.new_axis(1) if is_single else prediction).astype(dtype)]
    if not is_classifier(model):
        return [prediction.new_axis(1), results["scores"].new_axis(1).astype(dtype)]
    if (scores := results.get("probabilities")) is None:
        scores = results["scores"]
        scores = scores.new_axis(1) * np.array([-1.0, 1.0]) if len(model.classes_) == 2 else scores
    is_text = isinstance(model.classes_[0], str)
    return [prediction if is_text else prediction.astype(np.int64), scores.astype(dtype)]
