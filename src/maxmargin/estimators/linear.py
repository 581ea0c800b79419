"""`LinearSVC` and `LinearSVR`, which store the weights w and no support vectors.

They fit in time proportional to the non-zeros of the data.
"""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted

from maxmargin import _blas
from maxmargin._arrays import check_structure
from maxmargin._idioms import public
from maxmargin._threads import thread_count
from maxmargin._types import Data, Floats
from maxmargin.distributed.collections import in_memory, is_collection
from maxmargin.estimators.base import (
    SVMEstimator,
    adopt,
    all_or_nothing,
    dataset_for,
    spec_of,
    store_arguments,
    warn_if_short,
)
from maxmargin.estimators.collections import Classifier, Regressor
from maxmargin.estimators.exchange.counterparts import svm
from maxmargin.estimators.validation import (
    as_sparse,
    check_features,
    check_labels,
)
from maxmargin.formulations.data import require_two
from maxmargin.formulations.parameters import (
    BOOLEAN,
    POSITIVE,
    check_argument,
    check_parameters,
    one_of,
)
from maxmargin.model.fitted import LinearModel, Schema
from maxmargin.training.linear_fit import fit_linear


class LinearEstimator(SVMEstimator[LinearModel]):
    """Base of the linear SVMs. It predicts from `coef_` and `intercept_`, which users assign to."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. If this fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
        sample_weight : array-like of shape (n_samples,), optional
            A weight of k counts as k copies of the row.
        """
        formulation, settings = spec_of(self).linear_parts(type(self).__name__)
        check_parameters(self, formulation.rules)
        X, y, sample_weight = in_memory(X=X, y=y, sample_weight=sample_weight)
        with all_or_nothing(self):
            data = dataset_for(self, self._check_X(X, reset=True, convert=False), y, sample_weight)
            model = fit_linear(formulation, data, settings)
            adopt(self, model)
        warn_if_short(model, settings)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the class with the highest score, or in regression the predicted target.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        return self._current().predict(*self._predict_args(X))

    def _check_X(self, X: Any, *, reset: bool, convert: bool = True) -> Data:
        X = X.compute() if is_collection(X) else X
        return check_features(self, X, reset=reset, convert=convert)

    def _adopt(self, model: LinearModel) -> None:
        self.coef_, self.intercept_ = model.coef, model.intercept
        self.n_iter_, self.certificate_ = model.iterations, model.certificate
        self._softmax = model.softmax
        if model.classes is not None:
            self.classes_ = model.classes

    def _current(self) -> LinearModel:
        if not hasattr(self, "coef_"):
            check_is_fitted(self, "coef_")
        return linear_model_of(self)

    def _predict_args(self, X: Any) -> tuple[Data, int]:
        """Return the arguments of the model's prediction methods: valid X, and threads."""
        X, width = self._check_X(X, reset=False, convert=False), np.shape(self.coef_)[-1]
        if X.shape[1] != width:  # weights that were assigned come without `n_features_in_`
            raise ValueError(
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting {width} "
                "features as input."
            )
        return X, thread_count(self.n_jobs)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def linear_model_of(svm: BaseEstimator) -> LinearModel:
    """Build a `LinearModel` from the attributes of a linear SVM, ours or scikit-learn's."""
    coef = svm.coef_ if sp.issparse(svm.coef_) else np.asarray(svm.coef_, dtype=np.float64)
    classes, intercept = getattr(svm, "classes_", None), svm.intercept_
    return LinearModel(
        coef=coef.reshape(1, -1) if classes is not None and coef.ndim == 1 else coef,
        intercept=np.asarray(intercept, dtype=np.float64) if np.ndim(intercept) else intercept,
        classes=None if classes is None else np.asarray(classes),
        schema=Schema(coef.shape[-1], vars(svm).get("feature_names_in_")),
        iterations=getattr(svm, "n_iter_", 0),
        certificate=getattr(svm, "certificate_", None),
        softmax=getattr(svm, "_softmax", None),
    )


@public
class LinearSVC(Classifier, LinearEstimator, svm.LinearSVC):
    """Linear support vector classification, with a certificate of optimality.

    Minimizes ½‖w‖² or ‖w‖₁, plus C times the sum of the losses.

    Parameters
    ----------
    penalty : {"l2", "l1"}, default="l2"
        "l1" sets many coefficients to exactly zero. It needs the squared hinge.
    loss : {"squared_hinge", "hinge"}, default="squared_hinge"
        The hinge is max(0, 1 − y f(x)).
    dual : "auto" or bool, default="auto"
        Checked as in scikit-learn. The optimum is the same, and the solver picks its own method.
    tol : float, default=1e-4
        The largest KKT violation. The relative duality gap is at most ten times this.
    C : float, default=1.0
        The cost of the loss. It must be finite.
    multi_class : {"ovr", "crammer_singer"}, default="ovr"
        Each class against the rest, or one joint problem. The joint problem ignores `penalty`,
        `loss` and `dual`.
    class_weight : dict, "balanced" or None, default=None
        A factor on C for each class. Against the rest, only the one class's rows are weighted.
    fit_intercept : bool, default=True
        Whether to add a constant feature. Its weight is penalized like the others.
    intercept_scaling : float, default=1
        The value of that feature. A larger one penalizes the intercept less.
    verbose : int, default=0
        Whether to show a progress bar.
    random_state : int, RandomState or None, default=None
        Seeds the order in which rows are visited. None is a fixed seed.
    max_iter : int, default=1000
        The most passes over the data and Newton steps for each problem, or -1 for no limit.
    max_time : float or None, default=None
        Seconds after which the fit stops, with the model that it has and a warning.
    n_jobs : int or None, default=None
        The number of threads. None is every usable core. The model does not depend on it.

    Attributes
    ----------
    coef_ : ndarray of shape (1, n_features) for two classes, else (n_classes, n_features)
    intercept_ : ndarray of shape (1,) or (n_classes,), or 0.0 without `fit_intercept`
    classes_ : ndarray of shape (n_classes,)
        The labels that have sample weight, sorted.
    certificate_ : Certificate
        How close the model is to the optimum.
    plan_ : object
        The path that the fit took. Print it to see the method and the threads.
    n_iter_ : int
        The most iterations that a problem took.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only where X had names for its columns.
    """

    _formulation = "LinearSVC"

    def __init__(
        self,
        penalty: str = "l2",
        loss: str = "squared_hinge",
        *,
        dual: bool | str = "auto",
        tol: float = 1e-4,
        C: float = 1.0,
        multi_class: str = "ovr",
        fit_intercept: bool = True,
        intercept_scaling: float = 1,
        class_weight: dict[Any, float] | str | None = None,
        verbose: int = 0,
        random_state: Any = None,
        max_iter: int = 1000,
        max_time: float | None = None,
        n_jobs: int | None = None,
    ) -> None:
        store_arguments(self, locals())

    def decision_function(self, X: Any) -> Floats:
        """Return each class's score, or with two classes one that is positive for ``classes_[1]``.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,) for two classes, else (n_samples, n_classes)
        """
        return self._current().decision(*self._predict_args(X))

    def sparsify(self) -> Self:
        """Store `coef_` as a sparse matrix, which saves memory after an L1 fit."""
        check_is_fitted(self, "coef_")
        self.coef_ = as_sparse(self.coef_)
        return self

    def densify(self) -> Self:
        """Store `coef_` as an array again."""
        check_is_fitted(self, "coef_")
        if sp.issparse(self.coef_):
            self.coef_ = self.coef_.toarray()
        return self


@public
def l1_min_c(
    X: Any,
    y: Any,
    *,
    loss: str = "squared_hinge",
    fit_intercept: bool = True,
    intercept_scaling: float = 1.0,
) -> float:
    """Return the largest C at which an L1-penalized classifier, without weights, is all zeros.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_samples, n_features)
    y : array-like of shape (n_samples,)
    loss : {"squared_hinge", "log"}, default="squared_hinge"
        That of `LinearSVC`, or that of logistic regression.
    fit_intercept : bool, default=True
    intercept_scaling : float, default=1.0
        Both as they will be given to the classifier.

    Returns
    -------
    float
        Any larger C gives a model that is not empty.
    """
    check_argument("l1_min_c", "loss", loss, one_of("squared_hinge", "log"))
    check_argument("l1_min_c", "fit_intercept", fit_intercept, BOOLEAN)
    check_argument("l1_min_c", "intercept_scaling", intercept_scaling, POSITIVE)
    X, y = in_memory(X=X, y=y)
    if sp.issparse(X):
        check_structure(X)
    X = check_array(X, accept_sparse="csr", dtype=np.float64)
    classes, labels = check_labels(y, X.shape[0])
    require_two(classes)

    # w = 0 is optimal while no entry of the loss term's gradient there exceeds the L1 slope of 1.
    max_gradient = 0.0
    for label in range(len(classes)):
        signs = np.where(labels == label, 1.0, -1.0)
        constant = abs(signs.sum()) * intercept_scaling if fit_intercept else 0.0
        with _blas.one_thread(X.size):
            max_gradient = max(max_gradient, np.abs(signs @ X).max(), constant)
    if max_gradient == 0:
        raise ValueError(
            "Ill-posed l1_min_c: every feature has the same sum in each class as in the rest, so "
            "the L1 model is empty at any C. Use features that differ between the classes."
        )
    slope_at_zero = 2.0 if loss == "squared_hinge" else 0.5
    return float(1 / (slope_at_zero * max_gradient))


@public
class LinearSVR(Regressor, LinearEstimator, svm.LinearSVR):
    """Linear support vector regression, with a certificate of optimality.

    Minimizes ½‖w‖² plus C times the sum of the losses.

    Parameters
    ----------
    epsilon : float, default=0.0
        Errors up to this size cost nothing.
    loss : {"epsilon_insensitive", "squared_epsilon_insensitive"}, default="epsilon_insensitive"
        max(0, |y − f(x)| − ε), or its square.
    dual : "auto" or bool, default="auto"
        Checked as in scikit-learn. The optimum is the same, and the solver picks its own method.
    tol : float, default=1e-4
        The largest KKT violation. The relative duality gap is at most ten times this.
    C : float, default=1.0
        The cost of the loss. It must be finite.
    fit_intercept : bool, default=True
        Whether to add a constant feature. Its weight is penalized like the others.
    intercept_scaling : float, default=1
        The value of that feature. A larger one penalizes the intercept less.
    verbose : int, default=0
        Whether to show a progress bar.
    random_state : int, RandomState or None, default=None
        Seeds the order in which rows are visited. None is a fixed seed.
    max_iter : int, default=1000
        The most passes over the data and Newton steps for each problem, or -1 for no limit.
    max_time : float or None, default=None
        Seconds after which the fit stops, with the model that it has and a warning.
    n_jobs : int or None, default=None
        The number of threads. None is every usable core. The model does not depend on it.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
    intercept_ : ndarray of shape (1,), or 0.0 without `fit_intercept`
    certificate_ : Certificate
        How close the model is to the optimum.
    plan_ : object
        The path that the fit took. Print it to see the method and the threads.
    n_iter_ : int
        The most iterations that a problem took.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only where X had names for its columns.
    """

    _formulation = "LinearSVR"

    def __init__(
        self,
        *,
        epsilon: float = 0.0,
        tol: float = 1e-4,
        C: float = 1.0,
        loss: str = "epsilon_insensitive",
        fit_intercept: bool = True,
        intercept_scaling: float = 1.0,
        dual: bool | str = "auto",
        verbose: int = 0,
        random_state: Any = None,
        max_iter: int = 1000,
        max_time: float | None = None,
        n_jobs: int | None = None,
    ) -> None:
        store_arguments(self, locals())
