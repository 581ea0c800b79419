"""Kernel classifiers: one problem for each pair of classes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if

from maxmargin._public import public
from maxmargin._types import Data, Floats, Indices
from maxmargin.estimators.base import KernelMachine, lazy_on_collections
from maxmargin.estimators.docstrings import documented
from maxmargin.estimators.scoring import Classifier
from maxmargin.estimators.validation import check_labels, class_weights
from maxmargin.model import probability, voting
from maxmargin.solver import formulations
from maxmargin.solver.problem import DualProblem
from maxmargin.training.calibration.calibrator import Calibrator, warn_if_costly
from maxmargin.training.running import thread_count
from maxmargin.training.trainer import Fit, Trainer


def _gives_probabilities(estimator: Any) -> bool:
    setting = estimator.probability
    if not (setting == "calibrated" if isinstance(setting, str) else setting):
        raise AttributeError("predict_proba is not available when probability=False")
    return True


def follows_votes(model: KernelClassifier) -> bool:
    """Whether the likeliest class must win the vote, as it can if no sigmoid has an offset.

    This is read from the fitted state, since `probability` may have been set anew after the fit.
    """
    return not model.probB_.any()


class KernelClassifier(Classifier, KernelMachine):
    class_weight: Any
    probability: bool | str
    random_state: Any
    break_ties: bool
    decision_function_shape: str
    probA_: Floats
    probB_: Floats
    #: What `probability=True` cost at its last fit, as a share of the calibrated log-loss.
    _excess_loss = 0.0

    @abstractmethod
    def _problem(self, rows: Indices, sign: Floats, weight: Floats) -> DualProblem: ...

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on X of shape (n_samples, n_features) and labels y of shape (n_samples,).

        A sample weight of k gives the model of that row repeated k times.
        """
        self._fit(X, y, sample_weight)
        if len(self.probA_):
            warn_if_costly(self._excess_loss)
        return self

    def _check_y(self, y: Any, weight: Floats) -> tuple[Indices, Floats]:
        classes, labels = check_labels(y, len(weight))
        totals: Any = np.bincount(labels, weight)  # floats, which NumPy's stubs call integers
        numbers, factors = self._weigh_classes(classes, totals)
        return numbers[labels], weight * factors[labels]

    def _weigh_classes(self, classes: np.ndarray, totals: Floats) -> tuple[Indices, Floats]:
        """Settles `classes_` from each label's total weight. Gives each its number and factor."""
        factors = class_weights(self.class_weight, classes, totals)
        # A class without weight is a class without rows.
        present = factors * totals > 0
        self.classes_, self.class_weight_ = classes[present], factors[present]
        return np.cumsum(present) - 1, factors

    def _members(self, y: Indices, weight: Floats) -> list[Indices]:
        labels = np.where(weight > 0, y, -1)
        return [(labels == c).nonzero()[0] for c in range(len(self.classes_))]

    def _problems(self, y: Indices, weight: Floats) -> list[Callable[[], DualProblem]]:
        members = self._members(y, weight)

        def problem(first: int, second: int) -> DualProblem:
            rows = np.concatenate([members[first], members[second]])
            positive = second if len(members) == 2 else first
            return self._problem(rows, np.where(y[rows] == positive, 1.0, -1.0), weight[rows])

        return [partial(problem, *pair) for pair in combinations(range(len(members)), 2)]

    def _train(self, trainer: Trainer, y: Indices, weight: Floats) -> list[Fit]:
        members, problems = self._members(y, weight), self._problems(y, weight)
        sizes = [len(first) + len(second) for first, second in combinations(members, 2)]
        if not hasattr(self, "predict_proba"):
            self.probA_, self.probB_ = np.empty(0), np.empty(0)
            return trainer.solve_all(problems, sizes, None, members)
        random, calibrated = check_random_state(self.random_state), self.probability == "calibrated"
        calibrator = Calibrator(
            y, weight, self.class_weight_, random, trainer.control, calibrated=calibrated
        )
        fits = trainer.solve_all(problems, sizes, calibrator.calibrate, members)
        self.probA_, self.probB_ = calibrator.parameters()
        self._excess_loss = calibrator.excess_loss()
        return fits

    def _layout(self, y: Indices, fits: Sequence[Fit]) -> tuple[Indices, Floats, Indices]:
        n_classes = len(self.classes_)
        rows, counts = np.concatenate([fit.rows for fit in fits]), [len(fit.rows) for fit in fits]
        support = np.flatnonzero(np.bincount(rows))
        support = support[np.argsort(y[support], kind="stable")]
        place = np.empty(len(y), dtype=np.intp)
        place[support] = np.arange(len(support))
        first, second = voting.pairs(n_classes)
        other = np.repeat(first + second, counts) - y[rows]
        dual_coef = np.zeros((n_classes - 1, len(support)))
        dual_coef[other - (other > y[rows]), place[rows]] = np.concatenate(
            [fit.coefficients for fit in fits]
        )
        return support, dual_coef, np.bincount(y[support], minlength=n_classes)

    def _columns(self, dual_coef: Floats, n_support: Indices) -> sp.csc_array:
        return voting.pair_coefficients(dual_coef, n_support)

    @lazy_on_collections
    def decision_function(self, X: Any) -> Floats:
        """The scores of X, accurate to float64.

        Returns
        -------
        ndarray
            With two classes, of shape (n_samples,), and positive for ``classes_[1]``. With more,
            (n_samples, n_classes) for "ovr", or one column for each pair for "ovo", positive for
            the first of the pair.
        """
        X, model = self._check_X(X, reset=False), self._evaluator()
        n_classes, threads = len(self.classes_), thread_count(self.n_jobs)
        if n_classes == 2 or self.decision_function_shape == "ovo":
            scores = model.scores(X, threads)
            return scores[:, 0] if n_classes == 2 else scores
        result = np.empty((X.shape[0], n_classes))
        for part, batch in model.batches(X):
            result[part] = voting.one_against_rest(model.scores(batch, threads), n_classes)
        return result

    @lazy_on_collections
    def predict(self, X: Any) -> np.ndarray:
        """The class of each row of X, of shape (n_samples,)."""
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        X, model = self._check_X(X, reset=False), self._evaluator()
        n_classes, threads = len(self.classes_), thread_count(self.n_jobs)
        return self.classes_[
            voting.classify(model, X, n_classes, threads, break_ties=self.break_ties)
        ]

    @available_if(_gives_probabilities)
    @lazy_on_collections
    def predict_proba(self, X: Any) -> Floats:
        """Probabilities of shape (n_samples, n_classes).

        With ``probability=True`` the likeliest class is what `predict` gives. With "calibrated" it
        need not be.
        """
        X, model = self._check_X(X, reset=False), self._evaluator()
        if not len(self.probA_):
            raise NotFittedError(
                "predict_proba is not available when fitted with probability=False"
            )
        n_classes = len(self.classes_)
        result = np.empty((X.shape[0], n_classes))
        for part, batch in model.batches(X, outputs=2 * n_classes**2):
            result[part] = self._probabilities(model.scores(batch, thread_count(self.n_jobs)))
        return result

    def _probabilities(self, scores: Floats) -> Floats:
        n_classes = len(self.classes_)
        coupled = probability.class_probabilities(scores, self.probA_, self.probB_, n_classes)
        if not follows_votes(self):
            return coupled
        return probability.put_first(
            coupled, voting.winners(scores, n_classes, break_ties=self.break_ties)
        )

    @available_if(_gives_probabilities)
    @lazy_on_collections
    def predict_log_proba(self, X: Any) -> Floats:
        """The logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X))


@public
@documented
class SVC(KernelClassifier):
    """Support vector classification, solved exactly and certified.

    Examples
    --------
    >>> from maxmargin import SVC
    >>> model = SVC().fit([[0, 0], [1, 1]], ["no", "yes"])
    >>> model.certificate_.status
    'optimal'
    """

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
        n_jobs: int | None = None,
        max_time: float | None = None,
        warm_start: bool = False,
        device: str = "cpu",
        checkpoint: Any = None,
        checkpoint_interval: float = 60.0,
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.probability = probability
        self.tol = tol
        self.cache_size = cache_size
        self.class_weight = class_weight
        self.verbose = verbose
        self.max_iter = max_iter
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.max_time = max_time
        self.warm_start = warm_start
        self.device = device
        self.checkpoint = checkpoint
        self.checkpoint_interval = checkpoint_interval

    def _problem(self, rows: Indices, sign: Floats, weight: Floats) -> DualProblem:
        return formulations.classification(rows, sign, weight, float(self.C))


@public
@documented
class NuSVC(KernelClassifier):
    """Support vector classification in which ν takes the place of C.

    At most a share ν of the rows, by weight, lie inside the margin, and at least that share are
    support vectors.
    """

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
        self.nu = nu
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.probability = probability
        self.tol = tol
        self.cache_size = cache_size
        self.class_weight = class_weight
        self.verbose = verbose
        self.max_iter = max_iter
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.max_time = max_time
        self.warm_start = warm_start
        self.device = device
        self.checkpoint = checkpoint
        self.checkpoint_interval = checkpoint_interval

    def _weigh_classes(self, classes: np.ndarray, totals: Floats) -> tuple[Indices, Floats]:
        numbers, factors = super()._weigh_classes(classes, totals)
        totals = (factors * totals)[factors * totals > 0]
        largest = formulations.largest_nu(totals.min(), totals.max())
        if self.nu > largest * (1 + 1e-15):
            # Rounded down, so that the number shown is itself feasible.
            unit = 10.0 ** (np.floor(np.log10(largest)) - 5)
            shown = np.floor(largest / unit + 1e-10) * unit
            raise ValueError(
                f"The specified nu is infeasible: with classes of weight {totals.min():g} and "
                f"{totals.max():g}, the largest feasible nu is {shown:.6g}. "
                "Lower nu, or use class_weight='balanced'."
            )
        return numbers, factors

    def _stall_advice(self, X: Data) -> str:
        advice = super()._stall_advice(X)
        if self.certificate_.kkt_violation <= 0.1:
            return advice
        return (
            "The classes overlap so much that at this nu the margin is zero or too thin to "
            f"resolve, so do not trust the model. Raise nu, or use another kernel. {advice}"
        )

    def _problem(self, rows: Indices, sign: Floats, weight: Floats) -> DualProblem:
        return formulations.nu_classification(rows, sign, weight, float(self.nu))
