"""Counts the numbers that a model needs in order to predict, which `compress` keeps to a budget.

The C export stores no more than is counted here, except that under the linear kernel it stores w in
place of the centers. Names and labels are text, and do not count.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._types import Data
from maxmargin.formats.bundle import Bundle
from maxmargin.kernels import Kernel
from maxmargin.kernels.algebra import InverseNorm, Selection, unit_rows
from maxmargin.kernels.base import lowered
from maxmargin.model.decision_rules import Vote
from maxmargin.model.fitted import FittedModel, LinearModel, Model
from maxmargin.tables.encode.columns import IndexedFeatures, NumericColumn, NumericTarget
from maxmargin.tables.encode.encoding import AnyColumn, TableEncoding
from maxmargin.tables.encode.matrices import MatrixFeatures
from maxmargin.tables.encode.times import DateColumn
from maxmargin.tables.encode.words import WordsColumn
from maxmargin.tiles.expression import Program

#: The size of a float32, and of an index.
_BYTES_PER_NUMBER = 4


def float32_bytes(bundle: Bundle, model: Model | None = None) -> int:
    """Return the size in float32 of the numbers of a model, its encoding and its scalers.

    `model` is counted in place of the bundle's own.
    """
    own = model or bundle.best().fitted
    assert isinstance(own, FittedModel | LinearModel)
    count = _in_linear_model(own) if isinstance(own, LinearModel) else _in_kernel_model(own)
    if bundle.encoding:
        count += _in_encoding(bundle.encoding)
    if bundle.scalers:  # Each has at most a shift and a factor for each column.
        count += sum(2 * step.fitted["n_features_in_"] for step in bundle.scalers.steps)
    return _BYTES_PER_NUMBER * count


def _in_matrix(X: Data) -> int:
    """Count a dense matrix's cells, or a sparse one's values, column indices and row starts."""
    shape = getattr(X, "given_shape", X.shape)
    return int(2 * X.nnz + shape[0] + 1 if sp.issparse(X) else math.prod(shape))


def _in_linear_model(model: LinearModel) -> int:
    calibration = 1 + len(model.softmax[1]) if model.softmax else 0
    return _in_matrix(model.coef) + np.size(model.intercept) + calibration


def _in_kernel_model(model: FittedModel[Any]) -> int:
    centers, rule = model.expansion.centers, model.decision_rule
    per_center = n_outputs = len(model.expansion.intercepts)
    count = _in_matrix(centers) + n_outputs + _in_kernel(model.kernel)
    count += _in_feature_maps(model.kernel, centers)
    if isinstance(rule, Vote):
        count += len(rule.slopes) + len(rule.shifts)
        if rule.counts is not None:  # LIBSVM's layout, with the bounds of each class's centers
            per_center, count = len(rule.classes) - 1, count + len(rule.classes) + 1
    return count + per_center * centers.shape[0]


def _in_kernel(kernel: Kernel) -> int:
    """Count the numbers among a kernel's parameters: its scales, weights and column positions."""
    parameters = map(np.asarray, kernel.get_params(deep=True).values())
    return sum(each.size for each in parameters if each.dtype.kind in "iuf")


def _in_feature_maps(kernel: Kernel, centers: Data) -> int:
    """Count what the kernel's feature maps need, beyond its parameters.

    A normalization has each center's norm. Beside sparse centers, a choice of columns has a scale
    for every column.
    """
    count = 0
    for term in Program(lowered(kernel)).terms:
        norms = sum(each is unit_rows or isinstance(each, InverseNorm) for each in term.maps)
        count += norms * centers.shape[0]
        if sp.issparse(centers) and any(isinstance(each, Selection) for each in term.maps):
            count += centers.shape[1]
    return count


def _in_encoding(encoding: TableEncoding) -> int:
    count = sum(map(_in_column, encoding.columns)) + 2 * isinstance(encoding.target, NumericTarget)
    if isinstance(own := encoding.indexed, MatrixFeatures):
        count += sum(map(len, (own.indices, own.fills, own.indicated, own.centers)))
    elif isinstance(own, IndexedFeatures):
        count += len(own.indices) + len(own.scales)
    # A warp also has the index of its feature, and its length.
    return count + sum(len(warp.knots) + len(warp.levels) + 2 for warp in encoding.warps)


def _in_column(column: AnyColumn) -> int:
    match column:
        case NumericColumn():
            return 4  # the center, the scale, the fill, and its places in a row and in the features
        case DateColumn():
            return 2 + len(column.seasons)  # the center, the scale and the periods
        case WordsColumn():
            return len(column.rarities)
    return 0
