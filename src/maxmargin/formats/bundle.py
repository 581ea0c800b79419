"""`Bundle`: a fitted estimator as plain values, which every file format reads or writes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from maxmargin._idioms import require
from maxmargin._types import Data, Floats, Indices
from maxmargin.kernels import Kernel
from maxmargin.model.fitted import FittedModel, Model, Schema
from maxmargin.runtime.settings import EstimatorSpec

if TYPE_CHECKING:  # slow to import, and LIBSVM's commands have no tables
    from maxmargin.formats.reference import Reference
    from maxmargin.tables.encode.encoding import TableEncoding

#: For each supported scaler, its fitted attributes that have a number per column, or are None.
VECTORS = {
    "StandardScaler": ("mean_", "var_", "scale_"),
    "MinMaxScaler": ("min_", "scale_", "data_min_", "data_max_", "data_range_"),
    "MaxAbsScaler": ("scale_", "max_abs_"),
    "RobustScaler": ("center_", "scale_"),
}
#: The other fitted attributes that are saved, where a scaler has them.
OTHER_ATTRIBUTES = ("n_features_in_", "feature_names_in_", "n_samples_seen_")


class Scaler(NamedTuple):
    """One fitted step of a pipeline. `name` is the step's name, and `kind` its class's."""

    name: str
    kind: str
    parameters: dict[str, Any]
    fitted: dict[str, Any]
    #: What `set_output` was given, if anything.
    output: str | None

    def applied(self, xp: Any, X: Any) -> Any:
        """Transform X as the scaler does, using the array namespace `xp`."""
        given = self.parameters
        fitted = {name: _floats(self.fitted.get(name)) for name in VECTORS[self.kind]}
        if self.kind == "MinMaxScaler":
            X = X * fitted["scale_"] + fitted["min_"]
            return xp.clip(X, *map(float, given["feature_range"])) if given.get("clip") else X
        if given.get("with_mean") or given.get("with_centering"):
            X = X - fitted["mean_" if self.kind == "StandardScaler" else "center_"]
        if given.get("with_std", given.get("with_scaling", True)):
            X = X / fitted["scale_"]
        return xp.clip(X, -1.0, 1.0) if given.get("clip") else X


class Scalers(NamedTuple):
    """The steps of a pipeline before its estimator: scikit-learn's per-column scalers, as data."""

    steps: list[Scaler]
    #: The name of the estimator's step.
    last: str

    @classmethod
    def checked(cls, steps: Any, last: Any, width: int | None) -> Scalers:
        """Build from untrusted data, checking that each step is known and has `width` columns."""
        scalers = [Scaler(*step) for step in steps]
        for name, kind, _, fitted, output in scalers:
            is_known = kind in VECTORS and fitted.keys() <= {*VECTORS[kind], *OTHER_ATTRIBUTES}
            require(is_known and isinstance(name, str), "a step is unknown to this version")
            require(output in (None, "default", "pandas", "polars"), "a step's output is unknown")
            vectors = [fitted[each] for each in VECTORS[kind] if fitted[each] is not None]
            suits = all(each.shape == (width,) and each.dtype.kind in "iuf" for each in vectors)
            require(suits and fitted["n_features_in_"] == width, "a step has other columns")
        names = [*(scaler.name for scaler in scalers), last]
        require(isinstance(last, str) and len(set(names)) == len(names), "steps share a name")
        return cls(scalers, last)


def _floats(vector: Any) -> Any:
    return None if vector is None else np.asarray(vector, dtype=np.float64)


class Search(NamedTuple):
    """The fitted state of `SVCCV` or `SVRCV`."""

    best: Bundle
    best_params: dict[str, Any]
    best_score: float
    best_index: int
    results: dict[str, Any]
    n_splits: int


class FourierFeatures(NamedTuple):
    """The fitted state of `RandomFourierFeatures`."""

    schema: Schema
    kernel: Kernel
    frequencies: Floats
    phases: Floats
    amplitude: float


class Projection(NamedTuple):
    """The fitted state of `Nystroem`."""

    schema: Schema
    kernel: Kernel
    components: Data
    component_indices: Indices
    normalization: Floats


class Automatic(NamedTuple):
    """What an estimator such as `AutoSVC` holds beside its SVM and its encoding."""

    name: str
    parameters: dict[str, Any]
    #: The number and names of the raw columns.
    schema: Schema
    #: What the encoding calls those columns, in order. None for a matrix of numbers.
    column_names: list[str] | None
    #: A classifier's label for each class number, as the user gave it.
    labels: np.ndarray | None
    best_params: dict[str, Any]
    best_score: float


@dataclass(frozen=True)
class Bundle:
    """An estimator's spec and fitted state, with any preprocessing that comes before it."""

    spec: EstimatorSpec
    fitted: Model | Search | FourierFeatures | Projection
    #: How a table's columns become features, for an automatic model or one from `maxmargin fit`.
    encoding: TableEncoding | None = None
    #: What such a model keeps from its training data.
    reference: Reference | None = None
    #: A pipeline's scalers. No model has both these and an encoding.
    scalers: Scalers | None = None
    #: For a model from an automatic estimator, what it takes to load as one again.
    automatic: Automatic | None = None

    def best(self) -> Bundle:
        """Return the bundle that predicts: a search's refitted model, or else this bundle."""
        if not isinstance(self.fitted, Search):
            return self
        return replace(self, spec=self.fitted.best.spec, fitted=self.fitted.best.fitted)

    def compressed_to(self, spec: EstimatorSpec, model: Model) -> Bundle:
        """Return the bundle with a compressed `model` in place of its own kernel model."""
        reference = self.reference
        if reference and self.encoding:
            assert isinstance(self.fitted, FittedModel)
            reference = reference.for_compressed(self.fitted, self.encoding)
        return replace(self, spec=spec, fitted=model, reference=reference)
