"""A model together with the encoding of the table that it was fitted on."""

import warnings
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator
from sklearn.utils import check_array
from sklearn.utils.metaestimators import available_if

from maxmargin._arrays import canonical_csr, check_structure
from maxmargin._public import public
from maxmargin._require import require
from maxmargin._types import Data, Floats, Indices
from maxmargin.formats.bundle import Bundle
from maxmargin.formats.reference import Reference
from maxmargin.tables.cells import as_cell
from maxmargin.tables.encode.columns import ClassTarget, Findings
from maxmargin.tables.encode.encoding import TableEncoding
from maxmargin.tables.table import Origin, Table


@public
class TableModel:
    """What `load` gives for a model from ``maxmargin fit``: it predicts on the original columns.

    X is a data frame, or a dict of columns, and is scaled, encoded and filled as in training. If
    the model was fitted on LIBSVM text, X is a matrix as from `load_svmlight_file`.

    Attributes
    ----------
    estimator : estimator
        The model inside, which takes encoded features and gives encoded targets.
    classes_ : ndarray of shape (n_classes,)
        A classifier's labels, as the training file spelled them.
    """

    _reference: Reference | None = None

    def __init__(self, estimator: BaseEstimator, encoding: TableEncoding) -> None:
        self.estimator, self._encoding = estimator, encoding
        if isinstance(encoding.target, ClassTarget):
            self.classes_ = encoding.target.decode(estimator.classes_)

    def __repr__(self) -> str:
        return "\n  ".join([f"TableModel of {self.estimator!r}", *self._encoding.describe()])

    def predict(self, X: Any) -> np.ndarray:
        """Labels, or targets in their own units, of shape (n_samples,)."""
        predictions, target = self.estimator.predict(self._features(X)), self._encoding.target
        return predictions if target is None else target.decode(predictions)

    @available_if(lambda self: hasattr(self.estimator, "predict_proba"))
    def predict_proba(self, X: Any) -> Floats:
        """Probabilities of shape (n_samples, n_classes), in the order of `classes_`."""
        return self.estimator.predict_proba(self._features(X))

    @available_if(lambda self: hasattr(self.estimator, "decision_function"))
    def decision_function(self, X: Any) -> Floats:
        """The estimator's scores."""
        return self.estimator.decision_function(self._features(X))

    def _features(self, X: Any) -> Data:
        indexed, findings = self._encoding.indexed, Findings()
        table = _frame_table(X) if indexed is None else _matrix_table(X, indexed.indices[0] == 0)
        features = self._encoding.features(table, findings)
        for sentence in findings.describe():
            warnings.warn(sentence, UserWarning, stacklevel=3)
        return features


def encoding_of(model: TableModel) -> TableEncoding:
    return model._encoding


def table_model_of(estimator: BaseEstimator, bundle: Bundle) -> TableModel:
    assert bundle.encoding is not None
    model = TableModel(estimator, bundle.encoding)
    model._reference = bundle.reference
    return model


def reference_of(model: TableModel) -> Reference | None:
    return model._reference


def places_in(model: TableModel, X: Any) -> tuple[int, Indices]:
    """The number of X's columns, and where among them each of the model's is."""
    if (indexed := model._encoding.indexed) is not None:
        return np.shape(X)[1], np.array(indexed.indices) - (indexed.indices[0] != 0)
    table = _frame_table(X)
    return len(table.names), np.array(list(map(table.position, model._encoding.column_names)))


def features_of(model: TableModel, X: Any) -> Data:
    return model._features(X)


def _frame_table(X: Any) -> Table:
    if not (isinstance(X, dict) or hasattr(X, "columns")):
        raise TypeError(
            "This model matches columns by name. Pass a data frame or a dict of columns, "
            f"not {type(X).__name__}."
        )
    names = list(X if isinstance(X, dict) else getattr(X, "column_names", X.columns))
    require(len(set(names)) == len(names), "X names a column twice. Rename one.")
    arrays = [np.asarray(X[name], dtype=object) for name in names]
    for name, array in zip(names, arrays, strict=True):
        require(array.ndim == 1, f"X[{name!r}] must be a column. For one row, write [value].")
    columns = [list(map(as_cell, array)) for array in arrays]
    require(len(set(map(len, columns))) == 1, "X needs columns, all of one length.")
    origin = Origin("X", unit="row", decimal=".")
    return Table(origin, [str(name).strip() for name in names], columns, range(len(columns[0])))


def _matrix_table(X: Any, zero_based: bool) -> Table:
    if sp.issparse(X):
        check_structure(X)
    X = canonical_csr(check_array(X, accept_sparse="csr"))
    if not zero_based:
        X = sp.hstack([sp.csr_array((X.shape[0], 1)), X], format="csr")
    return Table(Origin("X", unit="row"), [], [], range(X.shape[0]), X)
