"""What the exports to ONNX and to C have in common: the models that they take, and their inputs."""

from typing import Any

import numpy as np

from maxmargin._types import Indices
from maxmargin.formats.bundle import Bundle
from maxmargin.formulations.classification import wants_probabilities
from maxmargin.kernels.base import lowered
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.model.fitted import FittedModel, LinearModel, Model
from maxmargin.tables import cells
from maxmargin.tables.encode.columns import IndexedFeatures
from maxmargin.tables.encode.encoding import TableEncoding
from maxmargin.tiles.expression import Program


def float_type(dtype: Any, parameter: str) -> np.dtype:
    """Return the value of the `parameter` as a dtype. Raise unless it is float32 or float64."""
    if not any(dtype in (name, np.dtype(name)) for name in ("float32", "float64", float)):
        raise ValueError(f"{parameter} must be float32 or float64, not {dtype!r}.")
    return np.dtype(dtype)


def predictor_of(bundle: Bundle, format: str) -> Model:
    """Return the bundle's SVM. Raise if it is a transformer, or its kernel is not arithmetic."""
    if not isinstance(model := bundle.fitted, FittedModel | LinearModel):
        raise not_a_predictor(f"maxmargin.{bundle.spec.name}", format)
    if isinstance(model, LinearModel) or isinstance(model.kernel, Precomputed):
        return model
    if model.schema.width is None or not Program(lowered(model.kernel)).is_native:
        raise ValueError(
            f"{format} has no operators for the kernel {model.kernel!r}: none for substrings, for "
            "Python functions, or for the Bessel function that Matern needs unless nu is 0.5, 1.5, "
            "2.5 or infinite. Use save, or precompute the kernel."
        )
    return model


def not_a_predictor(kind: str, format: str) -> TypeError:
    return TypeError(
        f"to_{format.lower()} takes maxmargin's classifiers, regressors and novelty detectors, and "
        f"not a {kind}."
    )


def python_feature_map(format: str) -> ValueError:
    return ValueError(
        f"This kernel's feature map is Python code, which {format} cannot hold. Apply the map "
        "yourself, and fit on its features."
    )


def column_of_words(name: str, format: str) -> ValueError:
    return ValueError(
        f"{format} cannot split {cells.quote(name)} into words as the model does. Fit without "
        "--words and without that column, or predict with maxmargin."
    )


def gives_probabilities(bundle: Bundle, model: Model) -> bool:
    """Return whether the bundle's classifier `model` has probabilities, and offers them."""
    return model.has_probabilities and (
        model.predicts_likeliest or wants_probabilities(bundle.spec.parameters["probability"])
    )


def matrix_columns(indexed: IndexedFeatures) -> Indices:
    """Return each feature's column in a matrix of LIBSVM text, whose first index is 1 or 0."""
    indices = np.array(indexed.indices)
    return indices - (indices[0] > 0)


def missing_texts(encoding: TableEncoding) -> list[str]:
    """Return the texts that mark a missing value."""
    return sorted(cells.MISSING.union(encoding.missing))


def missing_numbers(encoding: TableEncoding, dtype: Any) -> list[float]:
    """Return the numbers that mark a missing value, as an input of this dtype holds them."""
    numbers = (cells.parse_number(text, ".") for text in missing_texts(encoding))
    with np.errstate(over="ignore"):
        return np.array([each for each in numbers if each is not None], dtype).tolist()
