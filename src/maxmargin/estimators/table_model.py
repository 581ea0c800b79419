"""Models that hold a table's encoding with their estimator, and so predict on raw columns."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import check_array, column_or_1d, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from maxmargin._arrays import canonical_csr, check_structure
from maxmargin._idioms import public, require
from maxmargin._types import Data, Floats, Indices
from maxmargin.estimators.base import SVMEstimator, model_of
from maxmargin.estimators.pickling import Picklable
from maxmargin.estimators.validation import check_weights, on_host
from maxmargin.formats.bundle import Bundle
from maxmargin.formats.reference import Reference
from maxmargin.formulations.parameters import check_argument, number
from maxmargin.model.predictor import Predictor
from maxmargin.tables.encode.columns import ClassTarget, Findings, NumericTarget
from maxmargin.tables.encode.encoding import TableEncoding
from maxmargin.tables.encode.inference import learn_like
from maxmargin.tables.encode.matrices import MatrixFeatures
from maxmargin.tables.examples import ExampleMaker, Examples
from maxmargin.tables.frames import column_of, table_of, table_of_array
from maxmargin.tables.options import EncodingOptions
from maxmargin.tables.table import Origin, Table

#: The values that the level of a prediction interval may take.
_LEVEL_RULE = number(lambda value: 0 < value < 1, "a number between 0 and 1, such as 0.9")


class EncodedModel(Picklable, ABC):
    """Base of the models that predict on a table's raw columns, through an encoding.

    The estimator inside takes encoded features, and gives class numbers or scaled targets.
    """

    _reference: Reference | None = None

    @abstractmethod
    def _parts(self) -> tuple[BaseEstimator, TableEncoding]:
        """Return the fitted estimator and its encoding."""

    @abstractmethod
    def _classes(self) -> tuple[np.ndarray, Indices]:
        """Return each class number's label, and the estimator's classes' order in `classes_`."""

    def _table(self, X: Any) -> Table:
        """Convert X to a `Table` that has the encoding's columns."""
        return _table_for(self._parts()[1], X)

    def _places(self, table: Table) -> tuple[int, Indices]:
        """Return the number of X's columns, and the position in X of each of the encoding's."""
        _, encoding = self._parts()
        if (indexed := encoding.indexed) is None:
            return len(table.names), np.array(list(map(table.position, encoding.column_names)))
        if isinstance(indexed, MatrixFeatures):
            return indexed.width, indexed.columns
        first = int(indexed.indices[0] != 0)
        return table.sparse.shape[1] - first, np.array(indexed.indices) - first

    def _features(self, X: Any) -> Data:
        return features_for(self._parts()[1], self._table(X))

    def predict(self, X: Any) -> np.ndarray:
        """Return labels, or targets in their own units, of shape (n_samples,)."""
        estimator, encoding = self._parts()
        predicted, target = (
            estimator.predict(features_for(encoding, self._table(X))),
            encoding.target,
        )
        if isinstance(target, ClassTarget):
            return self._classes()[0][predicted]
        return predicted if target is None else target.decode(predicted)

    def _probabilities(self, X: Any) -> Floats:
        estimator, features = self._parts()[0], self._features(X)
        if not hasattr(estimator, "predict_proba") and (calibrated := _calibrated(estimator)):
            return calibrated.probabilities(features).take(self._classes()[1], axis=1)
        return estimator.predict_proba(features).take(self._classes()[1], axis=1)

    def _scores(self, X: Any) -> Floats:
        (estimator, encoding), features = self._parts(), self._features(X)
        calibrated = _calibrated(estimator)
        scores = (
            calibrated.decision(features) if calibrated else estimator.decision_function(features)
        )
        is_by_pair = getattr(estimator, "decision_function_shape", "") == "ovo" and not calibrated
        if is_by_pair or not isinstance(encoding.target, ClassTarget):
            return scores
        _, order = self._classes()
        return scores.take(order, axis=1) if scores.ndim == 2 else scores * np.diff(order)


def _calibrated(estimator: BaseEstimator) -> Predictor | None:
    """Return a predictor for a fitted SVM that predicts from its probabilities, and else None."""
    if not (isinstance(estimator, SVMEstimator) and hasattr(estimator, "classes_")):
        return None
    model = model_of(estimator)
    return Predictor(model, estimator.n_jobs) if model.predicts_likeliest else None


class _Wrapper(EncodedModel):
    """Base of the encoded models that are given their estimator, and have the methods it has."""

    estimator: BaseEstimator

    @available_if(
        lambda self: (
            hasattr(self.estimator, "predict_proba")
            or _calibrated(getattr(self, "estimator_", self.estimator))
        )
    )
    def predict_proba(self, X: Any) -> Floats:
        """Return probabilities of shape (n_samples, n_classes), in the order of `classes_`."""
        return self._probabilities(X)

    @available_if(lambda self: hasattr(self.estimator, "decision_function"))
    def decision_function(self, X: Any) -> Floats:
        """Return the estimator's scores, in the order of `classes_`.

        Those of an automatic classifier are calibrated, as in `AutoSVC`.
        """
        return self._scores(X)


@public
class TableModel(_Wrapper):
    """A model from ``maxmargin fit``, as `load` returns it. It predicts on the original columns.

    X is a data frame, a dict of columns, a dict for one row or a list of those. It is scaled,
    encoded and filled as in training. If the model was fitted on LIBSVM text, X is a matrix as from
    `load_svmlight_file`.

    Attributes
    ----------
    estimator : estimator
        The model inside, which takes encoded features and gives encoded targets.
    classes_ : ndarray of shape (n_classes,)
        A classifier's labels, in the type that they had in the training table.
    """

    def __init__(self, estimator: BaseEstimator, encoding: TableEncoding) -> None:
        self.estimator, self._encoding = estimator, encoding

    def _parts(self) -> tuple[BaseEstimator, TableEncoding]:
        return self.estimator, self._encoding

    def _classes(self) -> tuple[np.ndarray, Indices]:
        if not isinstance(target := self._encoding.target, ClassTarget):
            raise AttributeError("Only a classifier has classes_.")
        return target.typed_labels(), np.arange(len(self.estimator.classes_))

    @property
    def classes_(self) -> np.ndarray:
        return self._classes()[0][self.estimator.classes_]

    def __repr__(self) -> str:
        return "\n  ".join([f"TableModel of {self.estimator!r}", *self._encoding.describe()])

    @available_if(lambda self: self._encoding.target is not None)
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the accuracy, or R², on the rows that have a target.

        By default y is X's own target column.
        """
        encoding, target = self._encoding, self._encoding.target
        predicted = self.estimator.predict(self._features(X))
        table = _table_for(encoding, X).with_missing(encoding.missing)
        assert target is not None
        if y is not None:
            table = replace(table, names=[target.name], columns=[column_of(column_or_1d(y))])
        require(target.name in table, f"X has no column {target.name!r}, so pass y.")
        require(len(table.column(target.name)) == len(table), "y needs a value for each row of X.")
        truth, rows = target.encode(table, Findings())
        require(bool(rows.any()), "No row has a target.")
        weight = None if sample_weight is None else np.asarray(sample_weight)[rows]
        if isinstance(target, ClassTarget):
            return float(np.average((truth == predicted)[rows], weights=weight))
        return float(r2_score(truth[rows], predicted[rows], sample_weight=weight))

    @available_if(lambda self: isinstance(self._encoding.target, NumericTarget))
    def predict_interval(self, X: Any, level: float = 0.9) -> Floats:
        """Return lower and upper bounds, of shape (n_samples, 2), that hold `level` of the targets.

        A row that the held-out errors do not apply to gets NaN, and a warning gives the reason.
        """
        return intervals_for(self._encoding, self._reference, self.estimator, X, level)

    def as_estimator(self) -> BaseEstimator:
        """Return the model as an ordinary fitted scikit-learn estimator over the raw columns.

        Scorers and ``permutation_importance`` take it. It can be cloned, and fitted on other rows.
        """
        outer = TableEstimator(self.estimator, self._encoding)
        is_classes = isinstance(self._encoding.target, ClassTarget)
        outer._adopt(self.estimator, self._encoding, self._classes()[0] if is_classes else None)
        return outer


@public
class TableEstimator(_Wrapper, BaseEstimator):
    """Encodes a table's raw columns for an estimator. Get one from `TableModel.as_estimator`.

    `fit` learns the scales and categories anew, for the same columns.
    """

    def __init__(self, estimator: BaseEstimator, encoding: TableEncoding) -> None:
        self.estimator = estimator
        self.encoding = encoding

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        table, target = _table_for(self.encoding, X), self.encoding.target
        if sample_weight is not None:
            table = table.with_weights(check_weights(sample_weight, len(table)))
        if target is not None:
            y = column_or_1d(y)
            require(
                len(y) == len(table), f"X has {len(table)} rows and y has {len(y)}. Match them."
            )
            used = [column.name for column in self.encoding.columns]
            columns = [*map(table.column, used), column_of(y)]
            table = replace(table, names=[*used, target.name], columns=columns)
        encoding, codes, labels = learn_like(self.encoding, table), None, None
        if target is None:
            features = encoding.features(table, Findings())
        else:
            features, codes = encoding.labeled(table, Findings())
            require(len(codes) == len(y), "y has gaps. Drop the rows that have no target.")
            if isinstance(target, ClassTarget):
                # A label that only rows of weight 0 have is no class, and has the code -1.
                found, firsts = np.unique(codes, return_index=True)
                codes, labels = codes.clip(0), y[firsts[found >= 0]]
        self._adopt(clone(self.estimator).fit(features, codes, sample_weight), encoding, labels)
        return self

    def _adopt(
        self, estimator: BaseEstimator, encoding: TableEncoding, labels: np.ndarray | None
    ) -> None:
        """Set the fitted attributes. `labels` has the label of each of the encoding's classes."""
        self.estimator_, self.encoding_ = estimator, encoding
        if labels is not None:
            known = labels[estimator.classes_]
            self._labels, self._order = labels, np.argsort(known)  # Scorers expect sorted classes.
            self.classes_ = known[self._order]

    def _parts(self) -> tuple[BaseEstimator, TableEncoding]:
        if not hasattr(self, "estimator_"):
            check_is_fitted(self)
        return self.estimator_, self.encoding_

    def _classes(self) -> tuple[np.ndarray, Indices]:
        return self._labels, self._order

    @available_if(lambda self: is_classifier(self) or is_regressor(self))
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy, or R² in regression."""
        metric = accuracy_score if is_classifier(self) else r2_score
        return float(metric(y, self.predict(X), sample_weight=sample_weight))

    def __sklearn_tags__(self) -> Any:
        tags = get_tags(self.estimator)
        return replace(tags, input_tags=replace(tags.input_tags, allow_nan=True, string=True))

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return f"TableEstimator({self.estimator!r}, on {len(self.encoding.column_names)} columns)"


def estimator_inside(model: EncodedModel) -> BaseEstimator:
    return model._parts()[0]


def encoding_of(model: EncodedModel) -> TableEncoding:
    return model._parts()[1]


def table_model_of(estimator: BaseEstimator, bundle: Bundle) -> TableModel:
    """Wrap a fitted estimator with the bundle's encoding and reference data."""
    assert bundle.encoding is not None
    model = TableModel(estimator, bundle.encoding)
    model._reference = bundle.reference
    return model


def reference_of(model: EncodedModel) -> Reference | None:
    return model._reference


def features_for(encoding: TableEncoding, X: Any) -> Data:
    """Encode X, and warn of missing values and unseen categories that training did not show."""
    findings = Findings(expected=encoding.incomplete)
    features = encoding.features(_table_for(encoding, X), findings)
    _warn_of(findings.describe())
    return features


def features_of(model: EncodedModel, X: Any) -> Data:
    return model._features(X)


def features_and_places(model: EncodedModel, X: Any) -> tuple[Data, int, Indices]:
    """Return X's features, its number of columns, and the position of each of the encoding's."""
    table = model._table(X)
    return features_for(encoding_of(model), table), *model._places(table)


def examples_for(model: EncodedModel, X: Any, y: Any, sample_weight: Any) -> Examples:
    """Encode the rows that have a target and a weight above 0, as the estimator inside takes them.

    Without y, X must have the target's column. A label that training never saw becomes -1.
    """
    encoding, table = encoding_of(model), model._table(X)
    if (target := encoding.target) is not None and y is not None:
        y = column_or_1d(on_host(y))
        require(len(y) == len(table), f"X has {len(table)} rows and y has {len(y)}. Match them.")
        table = table.with_column(target.name, column_of(y))
    elif target is not None:
        is_given = isinstance(model, _Wrapper) and target.name in table
        require(is_given, "Pass y, with a target for each row of X.")
    if sample_weight is not None:
        table = table.with_weights(check_weights(on_host(sample_weight), len(table)))
    findings = Findings(expected=encoding.incomplete)
    examples, _ = ExampleMaker(encoding, EncodingOptions(), findings)(table)
    _warn_of(findings.describe())
    return examples


def intervals_for(
    encoding: TableEncoding, reference: Reference | None, estimator: Any, X: Any, level: float
) -> Floats:
    """Return the bounds of a regression on X's raw columns, and warn of the rows that get none."""
    check_argument("predict_interval", "level", level, _LEVEL_RULE)
    svm = getattr(estimator, "best_estimator_", estimator)
    if (intervals := reference and reference.intervals(model_of(svm), encoding, level)) is None:
        raise ValueError(
            "This model stores no held-out errors, as after compress or --no-validation. For "
            "intervals, use the original model, or fit it again."
        )
    findings = Findings(expected=encoding.incomplete)
    unwarped = encoding.unwarped(table := _table_for(encoding, X), findings)
    bounds = intervals.bounds(table, unwarped, estimator.predict(encoding.warped(unwarped)))
    _warn_of(findings.describe() + intervals.notes())
    return bounds


def _warn_of(sentences: list[str]) -> None:
    for sentence in sentences:
        warnings.warn(sentence, UserWarning, stacklevel=4)


def _table_for(encoding: TableEncoding, X: Any) -> Table:
    """Convert X to a `Table`: from a matrix if the encoding is of LIBSVM data, else by name."""
    if isinstance(X, Table):
        return X
    if encoding.indexed is None:
        target = [encoding.target.name] if encoding.target else []
        return table_of(X, [*encoding.column_names, *target])
    if sp.issparse(X):
        check_structure(X)
    if isinstance(encoding.indexed, MatrixFeatures):
        if not (type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "biuf"):
            X = check_array(X, accept_sparse="csr", ensure_all_finite=False)
        return table_of_array(canonical_csr(X) if sp.issparse(X) else X)
    X = canonical_csr(check_array(X, accept_sparse="csr"))
    if encoding.indexed.indices[0] != 0:  # In the table, column j is the feature index j.
        X = sp.hstack([sp.csr_array((X.shape[0], 1)), X], format="csr")
    return Table(Origin("X", unit="row"), [], [], np.arange(X.shape[0]), X)
