"""Kernel classifiers, which train one-vs-one: one problem for each pair of classes."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if

from maxmargin._idioms import public
from maxmargin._types import Floats
from maxmargin.estimators.base import store_arguments
from maxmargin.estimators.collections import Classifier
from maxmargin.estimators.docstrings import documented
from maxmargin.estimators.exchange.counterparts import Stored, svm
from maxmargin.estimators.kernel_base import KernelEstimator, lazy_on_collections
from maxmargin.formulations.classification import wants_probabilities
from maxmargin.model.decision_rules import Vote
from maxmargin.model.fitted import FittedModel


def _gives_probabilities(estimator: KernelClassifier) -> bool:
    """Return True if `probability` is set. Else raise the AttributeError that hides the method."""
    if not wants_probabilities(estimator.probability):
        raise AttributeError("predict_proba is not available when probability=False")
    return True


class KernelClassifier(Classifier, KernelEstimator):
    """Base of the kernel classifiers, which predict by the votes of class pairs."""

    probability: bool | str
    break_ties: bool
    decision_function_shape: str
    probA_: Any = Stored()
    probB_: Any = Stored()

    def _adopt(self, model: FittedModel[Vote]) -> None:
        super()._adopt(model)
        vote = model.decision_rule
        self.classes_, self.class_weight_ = vote.classes, vote.class_weights
        if vote.counts is not None:
            self.n_support_ = vote.counts.astype(np.int32)
        self.probA_, self.probB_ = vote.slopes, vote.shifts

    def _decision_rule(self) -> Vote:
        """Return the voting rule, with the current attributes and prediction parameters."""
        fitted, pairwise = self._as_fitted().decision_rule, self.decision_function_shape == "ovo"
        if (
            fitted.classes is self.classes_
            and fitted.class_weights is self.class_weight_
            and fitted.slopes is self.probA_
            and fitted.shifts is self.probB_
            and (fitted.break_ties, fitted.pairwise) == (self.break_ties, pairwise)
        ):
            return fitted
        return Vote(
            self.classes_,
            self.class_weight_,
            fitted.counts,
            self.probA_,
            self.probB_,
            break_ties=bool(self.break_ties),
            pairwise=pairwise,
            conventions=fitted.conventions,
            predicts_likeliest=fitted.predicts_likeliest,
        )

    @lazy_on_collections
    def decision_function(self, X: Any) -> Floats:
        """Return the scores of X, accurate to float64.

        Returns
        -------
        ndarray
            With two classes, of shape (n_samples,), and positive for ``classes_[1]``. With more,
            (n_samples, n_classes) for "ovr", or one column for each pair for "ovo", positive for
            the first of the pair.
        """
        return self._decision_rule().decision(*self._predict_args(X))

    @lazy_on_collections
    def predict(self, X: Any) -> np.ndarray:
        """Return the class of each row of X, of shape (n_samples,)."""
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        return self._decision_rule().predict(*self._predict_args(X))

    @available_if(_gives_probabilities)
    @lazy_on_collections
    def predict_proba(self, X: Any) -> Floats:
        """Return class probabilities of shape (n_samples, n_classes).

        They match how often each class occurs, so the likeliest class may differ from `predict`.
        """
        vote = self._decision_rule()
        if not len(vote.slopes):
            raise NotFittedError(
                "predict_proba is not available when fitted with probability=False"
            )
        return vote.probabilities(*self._predict_args(X))

    @available_if(_gives_probabilities)
    @lazy_on_collections
    def predict_log_proba(self, X: Any) -> Floats:
        """Return the logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X))


@public
@documented
class SVC(KernelClassifier, svm.SVC):
    """Support vector classification, solved exactly and certified.

    Examples
    --------
    >>> from maxmargin import SVC
    >>> model = SVC().fit([[0, 0], [1, 1]], ["no", "yes"])
    >>> model.certificate_.status
    'optimal'
    """

    _formulation = "SVC"

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool | str = False,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: dict[Any, float] | str | None = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        smoothing: float = 0.0,
        n_jobs: int | None = None,
        max_time: float | None = None,
        warm_start: bool = False,
        device: str = "cpu",
        checkpoint: Any = None,
        checkpoint_interval: float = 60.0,
    ) -> None:
        store_arguments(self, locals())


@public
@documented
class NuSVC(KernelClassifier, svm.NuSVC):
    """Support vector classification in which ν takes the place of C.

    At most a fraction ν of the rows, by weight, lie inside the margin, and at least that fraction
    are support vectors.
    """

    _formulation = "NuSVC"

    def __init__(
        self,
        *,
        nu: float = 0.5,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool | str = False,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: dict[Any, float] | str | None = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        n_jobs: int | None = None,
        max_time: float | None = None,
        warm_start: bool = False,
        device: str = "cpu",
        checkpoint: Any = None,
        checkpoint_interval: float = 60.0,
    ) -> None:
        store_arguments(self, locals())
