"""`shapley_values`: exact Shapley values of an estimator, a pipeline or a model of a table."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn import preprocessing
from sklearn.impute import SimpleImputer

from maxmargin._idioms import public
from maxmargin._threads import thread_count
from maxmargin._types import Data, Floats, Indices
from maxmargin.distributed.collections import in_memory
from maxmargin.estimators.base import SVMEstimator, checked_samples, model_of
from maxmargin.estimators.exchange.bundling import kind_of
from maxmargin.estimators.table_model import (
    EncodedModel,
    encoding_of,
    estimator_inside,
    features_and_places,
    features_of,
    reference_of,
)
from maxmargin.estimators.wrappers import Unwrapped, unwrap
from maxmargin.formulations.parameters import BOOLEAN, check_argument
from maxmargin.model import voting
from maxmargin.model.decision_rules import Vote
from maxmargin.model.fitted import LinearModel, Model
from maxmargin.model.pairwise_coupling import platt_exponents
from maxmargin.model.shapley import Background, check_explainable, shapley
from maxmargin.tables.encode.columns import NumericTarget
from maxmargin.tables.encode.encoding import TableEncoding

#: Pipeline steps that transform each column by itself, so that Shapley values carry over to X.
_PER_COLUMN = (
    preprocessing.StandardScaler,
    preprocessing.MinMaxScaler,
    preprocessing.MaxAbsScaler,
    preprocessing.RobustScaler,
    preprocessing.QuantileTransformer,
    preprocessing.PowerTransformer,
    preprocessing.Binarizer,
    SimpleImputer,
)


@public
def shapley_values(
    model: Any,
    X: Any,
    background: Any = None,
    *,
    weights: Any = None,
    by_class: bool = False,
    return_base_values: bool = False,
) -> Any:
    """Return each column's contribution to each row's score, exactly and with no sampling.

    These are interventional Shapley values: a column that is left out takes its value from a row
    of `background`. A row's values add up to its score less the background's mean score. The score
    is `decision_function`, with a value for each class pair, or `predict` in regression. For an
    automatic classifier, a pair's score is its log-odds.

    Parameters
    ----------
    model : estimator, Pipeline or TableModel
        Fitted. Its kernel must be linear, polynomial, a product over the features such as `RBF` and
        `Laplacian`, a sum or product of those, or `Tanimoto`. A pipeline may scale or fill each
        column.
    X : array-like, sparse matrix or data frame of shape (n_samples, n_columns)
    background : of the same kind as X, or the result of ``shap.kmeans``
        Typical rows, such as 50 training rows. The time is in proportion to their number. An
        automatic estimator or a `TableModel` has its own by default.
    weights : array-like of shape (n_background,), optional
        How much each background row counts. By default they count equally, or as ``shap.kmeans``
        weighted them.
    by_class : bool, default=False
        Whether to explain a score for each class, in the order of ``classes_``: the sum of its
        pairs' scores, signed in its favor. Of two classes, the first gets the negated values of the
        second. A linear model of more classes has a score for each in any case.
    return_base_values : bool, default=False
        Whether to return the background's mean score too.

    Returns
    -------
    values : ndarray of shape (n_samples, n_columns), or (n_samples, n_columns, n_outputs)
        As ``shap`` shapes them. An output is a class pair, a class or a target.
        Of raw columns, one of categories or text has one value, and an unused one has zeros.
    base_values : ndarray of shape (n_samples,), or (n_samples, n_outputs)
        Only with `return_base_values`. It is the same for each row, and with the row's values it
        adds up to the row's score. ``shap.Explanation`` takes both.

    Examples
    --------
    >>> from maxmargin import SVR, shapley_values
    >>> X = [[0, 0], [1, 0], [0, 1], [1, 1]]
    >>> model = SVR(kernel="linear", C=100, epsilon=0).fit(X, [0, 4, 2, 6])
    >>> shapley_values(model, [[1, 1]], background=X).round(2).tolist()
    [[2.0, 1.0]]
    """
    for name, flag in (("by_class", by_class), ("return_base_values", return_base_values)):
        check_argument("shapley_values", name, flag, BOOLEAN)
    if background is None and weights is not None:
        raise TypeError("weights are those of the background's rows. Pass a background with them.")
    if _is_summary(background):
        weights = background.weights if weights is None else weights
        background = _rows_of_summary(background, X)
    X, background = (in_memory(X=rows)[0] for rows in (X, background))
    wrapped = unwrap(model)
    prepare = _of_table if isinstance(wrapped.estimator, EncodedModel) else _of_matrix
    task = prepare(wrapped, X, background)
    fitted, threads = task.model, thread_count(task.n_jobs)
    others, sums = _weighted(task.background, weights), _class_sums(fitted) if by_class else None
    combinations = sums
    if task.encoding is not None:
        factors = sp.diags_array(task.encoding.unit * fitted.score_factors, format="csc")
        combinations = factors if sums is None else factors @ sums
    owners = np.arange(task.rows.shape[1]) if task.encoding is None else task.encoding.owners
    values = task.spread(shapley(fitted, task.rows, others, owners, threads, combinations))
    outputs = 0 if values.shape[2] == 1 else slice(None)
    if not return_base_values:
        return values[:, :, outputs]
    base = others.mean(_scores(fitted, others.rows, task.encoding, threads))
    base = base if sums is None else base @ sums
    return values[:, :, outputs], np.tile(base, (len(values), 1))[:, outputs]


class _Task(NamedTuple):
    """The SVM inside a model, and the rows and the background as its features."""

    model: Model
    n_jobs: int | None
    rows: Data
    background: Data
    #: The rest is for a model of a table's raw columns.
    encoding: TableEncoding | None = None
    #: The number of X's columns, and the place among them of each column of the encoding.
    width: int = 0
    places: Indices | None = None

    def spread(self, values: Floats) -> Floats:
        """Convert the values of the encoding's columns to those of X's."""
        if self.places is None:
            return values
        spread, is_given = (
            np.zeros((len(values), self.width, values.shape[2])),
            self.places < self.width,
        )
        spread[:, self.places[is_given]] = values[:, is_given]
        return spread


def _of_matrix(wrapped: Unwrapped, X: Any, background: Any) -> _Task:
    if background is None:
        raise TypeError("shapley_values needs a background. Pass some rows, such as X_train[:50].")
    estimator, fitted = _explainable(wrapped)
    rows, others = (
        checked_samples(estimator, wrapped.features(each), reset=False) for each in (X, background)
    )
    return _Task(fitted, estimator.n_jobs, rows, others)


def _of_table(wrapped: Unwrapped, X: Any, background: Any) -> _Task:
    _check_steps(wrapped)
    model, reference = wrapped.estimator, reference_of(wrapped.estimator)
    estimator, fitted = _explainable(unwrap(estimator_inside(model)))
    if background is not None:
        others = features_of(model, wrapped.features(background))
    elif reference is not None and reference.background is not None:
        others = reference.background
    else:
        raise TypeError("This model stores no background. Pass some rows, or fit it again.")
    rows, width, places = features_and_places(model, wrapped.features(X))
    if not (rows.shape[0] and others.shape[0]):
        raise ValueError("X and background each need at least one row.")
    return _Task(fitted, estimator.n_jobs, rows, others, encoding_of(model), width, places)


def _is_summary(background: Any) -> bool:
    """Return whether this is an object like the result of ``shap.kmeans``, and not a table."""
    names = ("data", "weights", "group_names")
    return not hasattr(background, "shape") and all(hasattr(background, name) for name in names)


def _rows_of_summary(summary: Any, X: Any) -> Any:
    """Return a summary's rows, as a data frame of X's kind if X is one."""
    rows, names = np.asarray(summary.data), list(summary.group_names)
    if not hasattr(X, "columns"):
        return rows
    # shap numbers the columns of an array, and those are then X's in order.
    if names == list(map(str, range(len(X.columns)))):
        names = list(X.columns)
    return type(X)(dict(zip(names, rows.T, strict=True)))


def _weighted(rows: Data, weights: Any) -> Background:
    """Return the background of the rows that have weight, or raise if the weights are not valid."""
    if weights is None:
        return Background.uniform(rows)
    weights = np.asarray(weights, dtype=np.float64)
    if weights.shape != rows.shape[:1]:
        raise ValueError(
            f"weights has the shape {weights.shape}, and the background has {rows.shape[0]} rows. "
            "Give one weight for each."
        )
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise ValueError("weights must be finite and not negative, and at least one positive.")
    kept = np.flatnonzero(weights := weights / weights.max())
    return Background(rows[kept], weights[kept] / weights.sum())


def _class_sums(model: Model) -> sp.csc_array | None:
    """Return each output's sign in each class's score, or None if the outputs are the classes."""
    if model.classes is None:
        raise ValueError(
            "by_class=True is for classifiers, and this model has no classes. Leave it out."
        )
    k = len(model.classes)
    if isinstance(model, LinearModel) and len(model.score_factors) == k:
        return None
    pairs, signs = voting.pairs_of_labels(np.arange(k), k)
    starts = (k - 1) * np.arange(k + 1)
    return sp.csc_array((signs.ravel(), pairs.ravel(), starts), (k * (k - 1) // 2, k))


def _scores(model: Model, X: Data, encoding: TableEncoding | None, threads: int) -> Floats:
    """Return the scores that are explained, with a column for each output.

    Those of a table's model are in its target's units, or in log-odds if those decide.
    """
    if isinstance(model, LinearModel):
        scores = (model.deciding_scores if encoding else model.decision)(X, threads)
    elif isinstance(vote := model.decision_rule, Vote):
        scores, k = model.expansion.scores(X, threads), len(vote.classes)
        if encoding and vote.predicts_likeliest:
            # The exponent is the log-odds of a pair's second class.
            scores = platt_exponents(scores, vote.slopes, vote.shifts, k) * (1 if k == 2 else -1)
    else:
        scores = model.decision(X, threads)
    if encoding and isinstance(encoding.target, NumericTarget):
        scores = encoding.target.decode(scores)
    return scores.reshape(X.shape[0], -1)


def _check_steps(wrapped: Unwrapped) -> None:
    """Raise if a step before the final estimator mixes columns."""
    for name, step in wrapped.steps():
        if not isinstance(step, _PER_COLUMN) or _changes_columns(step):
            raise ValueError(
                f"The step {name!r} ({type(step).__name__}) is not known to treat each column by "
                "itself. Transform the rows first, and explain the last step in the new columns."
            )


def _explainable(wrapped: Unwrapped) -> tuple[SVMEstimator, Model]:
    """Return the final estimator and its model. Raise if it or a step rules out exact values."""
    _check_steps(wrapped)
    if not isinstance(last := wrapped.estimator, SVMEstimator):
        raise TypeError(
            f"shapley_values takes a fitted estimator of maxmargin, and got a {kind_of(last)}. "
            "Fit it, or convert a scikit-learn SVM with from_sklearn."
        )
    check_explainable(fitted := model_of(last))
    return last, fitted


def _changes_columns(step: Any) -> bool:
    """Return whether the step is an imputer that drops columns or adds indicator columns."""
    kept = step.get_feature_names_out() if isinstance(step, SimpleImputer) else None
    return kept is not None and (len(kept) != step.n_features_in_ or step.indicator_ is not None)
