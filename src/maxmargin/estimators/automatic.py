"""The automatic estimators, which encode a raw table and choose their own SVM."""

from __future__ import annotations

import time
import warnings
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self, cast

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, OutlierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, column_or_1d
from sklearn.utils.validation import check_is_fitted

from maxmargin._arrays import random_state_of
from maxmargin._idioms import public, require
from maxmargin._types import Data, Floats, Indices
from maxmargin.backends.choice import open_device
from maxmargin.distributed.collections import in_memory
from maxmargin.estimators.approximate import ApproximateSVC, ApproximateSVR
from maxmargin.estimators.base import adopt, schema_of, set_schema, store_arguments
from maxmargin.estimators.classification import SVC
from maxmargin.estimators.linear import LinearSVC, LinearSVR
from maxmargin.estimators.novelty import OneClassSVM
from maxmargin.estimators.raw_input import Columns, training_table
from maxmargin.estimators.regression import SVR
from maxmargin.estimators.scoring import automatic_scorer
from maxmargin.estimators.table_model import EncodedModel, intervals_for
from maxmargin.estimators.validation import check_labels, check_targets, check_weights, on_host
from maxmargin.formats.automatic import bundle_of_fit, on_latest_rows, sparing_time
from maxmargin.formats.bundle import Automatic, Bundle
from maxmargin.formulations.data import class_weights, require_two
from maxmargin.formulations.parameters import NONE, Rule, check_parameters
from maxmargin.model.fitted import Model
from maxmargin.optim.paths import Plan
from maxmargin.tables.cells import as_cell
from maxmargin.tables.encode.columns import ClassTarget, NumericTarget
from maxmargin.tables.encode.encoding import TableEncoding
from maxmargin.tables.examples import Examples
from maxmargin.tables.frames import column_of
from maxmargin.tables.options import EncodingOptions
from maxmargin.tables.read.files import LIBSVM_TARGET
from maxmargin.tables.table import Table
from maxmargin.tables.training_rows import TrainingRows, encode_table
from maxmargin.training.automatic.fit import AutomaticFit, AutomaticSettings, fit_automatic
from maxmargin.training.automatic.novelty import fit_automatic_detector

#: The estimators that an automatic fit may choose, by name.
_SVMS = {
    kind.__name__: kind
    for kind in (SVC, SVR, LinearSVC, LinearSVR, ApproximateSVC, ApproximateSVR, OneClassSVM)
}
#: The seconds that a fit gets if encoding used up `max_time`. It then returns its first model.
_NO_TIME = 1e-6


class AutomaticEstimator(EncodedModel, BaseEstimator):
    """Base of the estimators that encode a raw table, and choose their SVM on held-out rows."""

    #: "classification", "regression", or None in novelty detection.
    _task: ClassVar[str | None] = None
    #: The rules for the parameters that only these estimators have.
    _rules: ClassVar[dict[str, Rule]] = {
        "scoring": Rule(lambda v: isinstance(v, str) or callable(v), "a name or a function") | NONE
    }
    max_time: float | None
    device: str
    random_state: Any

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Encode X, choose an SVM and fit it. On failure the estimator stays as it was.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (n_samples, n_columns)
            Numbers, booleans, categories, dates, durations or free text. Values may be missing.
        y : array-like of shape (n_samples,)
        sample_weight : array-like of shape (n_samples,), optional
            A weight of k counts as k copies of the row.
        groups : array-like of shape (n_samples,), optional
            The rows of a group, such as one patient's, are held out together.
        """
        deadline = None if (limit := self._checked_limit()) is None else time.monotonic() + limit
        X, y, sample_weight, groups = in_memory(
            X=X, y=y, sample_weight=sample_weight, groups=groups
        )
        table, columns = training_table(X)
        training, labels = self._training_rows(table, y, sample_weight, groups)
        settings = self._settings(training.encoding, labels, deadline)
        # Only a regression's intervals need the errors on the latest rows.
        has_intervals = self._task == "regression"
        own = sparing_time(settings, training.encoding) if has_intervals else settings
        fit = self._search(training.examples, training.encoding, own)
        bundle = bundle_of_fit(fit, training, settings.seed)
        if has_intervals:
            with suppress(ValueError):  # Later dates then get no interval, and a warning says so.
                bundle, _ = on_latest_rows(bundle, fit, self._search, settings)
        score = float(fit.score)
        if settings.scorer is None and isinstance(target := fit.encoding.target, NumericTarget):
            score *= target.scale**2
        record = Automatic(type(self).__name__, {}, *columns, labels, fit.params, score)
        adopt_bundle(self, replace(bundle, automatic=record))
        if fit.shortfall:
            warnings.warn(fit.shortfall, ConvergenceWarning, stacklevel=2)
        return self

    def _checked_limit(self) -> float | None:
        """Check all the parameters, and return `max_time` if it is finite."""
        check_parameters(self, self._rules)
        if self.device != "cpu":
            open_device(str(self.device))  # A missing one is an error, whichever model is chosen.
        return None if self.max_time == np.inf else self.max_time

    def _search(
        self, examples: Examples, encoding: TableEncoding, settings: AutomaticSettings
    ) -> AutomaticFit:
        """Choose and fit the SVM."""
        return fit_automatic(examples, encoding, settings)

    def _training_rows(
        self, table: Table, y: Any, sample_weight: Any, groups: Any
    ) -> tuple[TrainingRows, np.ndarray | None]:
        """Encode the arguments of `fit`. Also return a classifier's label for each class number."""
        options, labels = EncodingOptions(task=self._task, automatic=True), None
        if self._task is not None:
            name = getattr(y, "name", None)
            if not (isinstance(name, str) and name.strip()):
                name = "target" if table.matrix is None else LIBSVM_TARGET
            if self._task == "classification":
                labels, y = check_labels(on_host(y), len(table))
            else:
                y = check_targets(on_host(y), len(table))
            table = table.with_column(name := _unused(name.strip(), table), column_of(y))
            options = replace(options, target=name)
        if groups is not None:
            groups = column_or_1d(on_host(groups))
            require(len(groups) == len(table), "groups needs one value for each row of X.")
            table = table.with_column(name := _unused("groups", table), column_of(groups))
            options = replace(options, group=name)
        if sample_weight is not None:
            table = table.with_weights(check_weights(on_host(sample_weight), len(table)))
        if labels is None:
            return encode_table(table, options), None
        weights = table.weights(None)
        require_two(labels := labels[np.unique(y if weights is None else y[weights > 0])])
        training = encode_table(table, options)
        target = _class_target(str(options.target), labels)
        return training._replace(encoding=replace(training.encoding, target=target)), labels

    def _settings(
        self, encoding: TableEncoding, labels: np.ndarray | None, deadline: float | None
    ) -> AutomaticSettings:
        """Return the settings of the fit, in terms of class numbers and standardized targets."""
        own, seed = self.get_params(deep=False), self.random_state or 0
        if not isinstance(seed, Integral):
            seed = random_state_of(seed).randint(2**31 - 1)
        scorer, weights = None, own.get("class_weight")
        if own.get("scoring") is not None and encoding.target is not None:
            scorer = automatic_scorer(own["scoring"], encoding.target, labels)
        if isinstance(weights, dict) and labels is not None:
            weights = dict(enumerate(class_weights(weights, labels, np.ones(len(labels))).tolist()))
        return AutomaticSettings(
            scorer=scorer,
            class_weight=weights,
            max_time=deadline and max(deadline - time.monotonic(), _NO_TIME),
            seed=int(seed),
            **{name: own[name] for name in own.keys() & {"n_jobs", "verbose", "tol", "device"}},
        )

    def _parts(self) -> tuple[BaseEstimator, TableEncoding]:
        if not hasattr(self, "best_estimator_"):
            check_is_fitted(self, "best_estimator_")
        return self.best_estimator_, self._encoding

    def _classes(self) -> tuple[np.ndarray, Indices]:
        return self._labels, np.arange(len(self.classes_))

    def _table(self, X: Any) -> Table:
        _, encoding = self._parts()
        columns = Columns(schema_of(self), self._column_names)
        return columns.table(in_memory(X=X)[0], encoding, type(self).__name__)

    def _places(self, table: Table) -> tuple[int, Indices]:
        if self._encoding.indexed is None:
            return super()._places(table)
        return self.n_features_in_, np.array(self._encoding.indexed.indices)

    def encode(self, X: Any) -> Data:
        """Return the features that `best_estimator_` takes, as an array or a CSR matrix.

        `encoded_names_` names them.
        """
        return self._features(X)

    @property
    def encoded_names_(self) -> np.ndarray:
        """The name of each feature that `encode` gives."""
        return np.array(self._parts()[1].feature_names, dtype=object)

    @property
    def plan_(self) -> Plan | None:
        """The path of the final fit, with its device. It is None for a loaded model."""
        return cast(Plan | None, self._parts()[0].plan_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


def adopt_bundle(estimator: AutomaticEstimator, bundle: Bundle) -> None:
    """Make the estimator a fitted one that holds the bundle's model."""
    record, state = bundle.automatic, estimator.__dict__
    assert record is not None
    target = bundle.encoding and bundle.encoding.target
    require(
        getattr(target, "kind", None) == estimator._task, "the task does not suit the estimator"
    )
    check_parameters(estimator, estimator._rules)
    require(bundle.spec.name in _SVMS, f"an automatic fit never gives a {bundle.spec.name}")
    svm: Any = _SVMS[bundle.spec.name](**bundle.spec.parameters)
    adopt(svm, cast(Model, bundle.fitted))
    set_schema(estimator, record.schema)
    state.pop("compression_", None)
    state |= {
        "_encoding": bundle.encoding,
        "_reference": bundle.reference,
        "_column_names": record.column_names,
        "_labels": record.labels,
        "best_estimator_": svm,
        "best_params_": record.best_params,
        "best_score_": record.best_score,
        "certificate_": svm.certificate_,
    }
    if record.labels is not None:
        state["classes_"] = record.labels[svm.classes_]
    if hasattr(svm, "compression_"):
        state["compression_"] = svm.compression_


def record_of(estimator: AutomaticEstimator, kind: type) -> Automatic:
    """Return what a bundle needs to rebuild a fitted estimator as the class `kind`."""
    return Automatic(
        kind.__name__,
        {name: getattr(estimator, name) for name in kind().get_params(deep=False)},
        schema_of(estimator),
        estimator._column_names,
        estimator._labels,
        estimator.best_params_,
        estimator.best_score_,
    )


def _unused(name: str, table: Table) -> str:
    """Return `name`, with underscores added until no column of the table has it."""
    return _unused(f"{name}_", table) if name in table else name


def _class_target(name: str, labels: np.ndarray) -> ClassTarget:
    """Return the target whose class k is `labels[k]`, spelled as a file would spell it."""
    target = ClassTarget(name, tuple(str(as_cell(label)) for label in labels))
    are_strings = isinstance(labels[0], str) and target.typed_labels().dtype != object
    return replace(target, are_strings=are_strings)


@public
class AutoSVC(ClassifierMixin, AutomaticEstimator):
    """A classifier for a raw table, which chooses its own encoding, kernel, loss and C.

    It learns a scale for each feature, judges its choices on held-out rows, and ends with one
    certified SVM. It predicts the class of the highest calibrated probability.

    Parameters
    ----------
    scoring : str, callable or None, default=None
        The name of a scikit-learn scorer, or a function of (estimator, X, y), to choose by. None is
        minus the log-loss. A function may only pass its X on to the estimator's methods.
    class_weight : dict, "balanced" or None, default=None
        A factor on the weight of each class's rows. The probabilities follow those weights.
    max_time : float or None, default=None
        Seconds for the whole fit. It returns the best model that the time allowed.
    tol : float, default=1e-3
        The largest KKT violation of the final SVM.
    n_jobs : int or None, default=None
        The number of threads. None is every usable core. The model does not depend on it.
    device : str, default="cpu"
        A GPU that the final fit and predictions may use. The choice of model runs on the CPU, and
        so does an exact fit with a smoothed loss. `plan_` tells where the final fit ran, and why.
    random_state : int, RandomState or None, default=None
        Draws the held-out rows and the batches of learning. None is the seed 0, as on the command
        line.
    verbose : bool, default=False
        Whether to show the progress of the final fit.

    Attributes
    ----------
    best_estimator_ : estimator
        The SVM. It takes the features from `encode`, and its classes are numbered from 0.
    best_params_ : dict
        The SVM's class, under "estimator", and the parameters that were chosen for it.
    best_score_ : float
        The score on the held-out rows, or NaN if there were too few rows to hold any out.
    certificate_ : Certificate
        How close the SVM is to its optimum.
    classes_ : ndarray of shape (n_classes,)
    n_features_in_ : int
        The number of X's columns, used or not.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Only where X had names for its columns. They are then matched by name.

    Examples
    --------
    >>> from maxmargin import AutoSVC
    >>> table = {"size": [1, None, 8, 9] * 9, "color": ["red", "red", "blue", None] * 9}
    >>> model = AutoSVC().fit(table, ["cherry", "cherry", "plum", "plum"] * 9)
    >>> model.predict({"size": 8.5, "color": "blue"}).tolist()
    ['plum']
    """

    _task = "classification"

    def __init__(
        self,
        *,
        scoring: Any = None,
        class_weight: dict[Any, float] | str | None = None,
        max_time: float | None = None,
        tol: float = 1e-3,
        n_jobs: int | None = None,
        device: str = "cpu",
        random_state: Any = None,
        verbose: bool | int = False,
    ) -> None:
        store_arguments(self, locals())

    def predict_proba(self, X: Any) -> Floats:
        """Return probabilities of shape (n_samples, n_classes), in the order of `classes_`."""
        return self._probabilities(X)

    def predict_log_proba(self, X: Any) -> Floats:
        """Return the logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self._probabilities(X))

    def decision_function(self, X: Any) -> Floats:
        """Return the log-odds of ``classes_[1]``, or with more classes a logit for each.

        The sign, or the largest, gives the class that `predict` does.
        """
        return self._scores(X)


@public
class AutoSVR(RegressorMixin, AutomaticEstimator):
    """A regressor for a raw table, which chooses its own encoding, kernel, loss, C and ε.

    It takes the parameters of `AutoSVC` but `class_weight`, and has its attributes but `classes_`.
    The default `scoring` is minus the mean squared error. `best_estimator_` predicts the
    standardized target.
    """

    _task = "regression"

    def __init__(
        self,
        *,
        scoring: Any = None,
        max_time: float | None = None,
        tol: float = 1e-3,
        n_jobs: int | None = None,
        device: str = "cpu",
        random_state: Any = None,
        verbose: bool | int = False,
    ) -> None:
        store_arguments(self, locals())

    def predict_interval(self, X: Any, level: float = 0.9) -> Floats:
        """Return lower and upper bounds, of shape (n_samples, 2), that hold `level` of the targets.

        A row that the held-out errors do not apply to gets NaN, and a warning gives the reason.
        """
        estimator, encoding = self._parts()
        return intervals_for(encoding, self._reference, estimator, self._table(X), level)


@public
class AutoOneClassSVM(OutlierMixin, AutomaticEstimator):
    """A novelty detector for a raw table, which flags a chosen fraction of new normal rows.

    It chooses its own scales and width, and sets its threshold on held-out rows. It takes the
    parameters of `AutoSVC` but `scoring` and `class_weight`, and `fit` ignores y.

    Parameters
    ----------
    false_alarm_rate : float, default=0.01
        The fraction of new rows like the training rows to flag. It needs 1 / rate − 1 independent
        rows. With fewer, the threshold is extrapolated, and a warning says so.

    Attributes
    ----------
    best_estimator_ : OneClassSVM
        The SVM, with its intercept moved to the threshold. It takes the features from `encode`.
    best_params_ : dict
        The SVM's class, under "estimator", and its kernel and ν.
    best_score_ : float
        The fraction of the held-out rows that the threshold accepts.
    certificate_ : Certificate
        How close the SVM is to its optimum, before its intercept is moved.
    """

    def __init__(
        self,
        false_alarm_rate: float = 0.01,
        *,
        max_time: float | None = None,
        tol: float = 1e-3,
        n_jobs: int | None = None,
        device: str = "cpu",
        random_state: Any = None,
        verbose: bool | int = False,
    ) -> None:
        store_arguments(self, locals())

    def _search(
        self, examples: Examples, encoding: TableEncoding, settings: AutomaticSettings
    ) -> AutomaticFit:
        return fit_automatic_detector(examples, encoding, settings, self.false_alarm_rate)

    @property
    def offset_(self) -> float:
        """The threshold: a row is flagged if its `score_samples` is below this."""
        return float(self._parts()[0].offset_[0])

    def predict(self, X: Any) -> np.ndarray:
        """Return 1 for normal rows and −1 for flagged ones, of shape (n_samples,)."""
        return super().predict(X)

    def decision_function(self, X: Any) -> Floats:
        """Return scores of shape (n_samples,), which are negative for flagged rows."""
        return self._scores(X)

    def score_samples(self, X: Any) -> Floats:
        """Return ``decision_function(X) + offset_``. The lower, the more unusual."""
        return self._scores(X) + self.offset_
