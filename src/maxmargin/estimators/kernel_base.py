"""What all kernel estimators share: their input, their fit, and the ways to inspect it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn.exceptions import NotFittedError

from maxmargin._arrays import dense
from maxmargin._idioms import lazy
from maxmargin._threads import thread_count
from maxmargin._types import Data, Floats, Indices
from maxmargin.distributed.collections import in_memory, is_collection
from maxmargin.estimators.base import (
    SVMEstimator,
    adopt,
    all_or_nothing,
    dataset_for,
    parts_of,
    schema_of,
    warn_if_short,
)
from maxmargin.estimators.collections import fit_in_place, map_rows
from maxmargin.estimators.exchange.counterparts import Stored
from maxmargin.estimators.validation import (
    as_sparse,
    check_count,
    check_features,
    check_gram,
    check_output,
    check_samples,
    check_targets,
    check_weights,
    class_numbers,
    on_host,
)
from maxmargin.formulations.parameters import check_parameters
from maxmargin.kernels import Kernel, Linear
from maxmargin.kernels.base import copy_of
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.kernels.samples import unwrapped
from maxmargin.model import insight
from maxmargin.model.decision_rules import DecisionRule, Sphere, Targets, Vote
from maxmargin.model.device import on_device
from maxmargin.model.expansion import Expansion
from maxmargin.model.fitted import FittedModel
from maxmargin.model.rkhs import RKHSFunction
from maxmargin.optim.certificate import converged
from maxmargin.runtime.kernel_choice import WITH_GAMMA, resolve_kernel
from maxmargin.tiles.bits import is_bytes
from maxmargin.training.fit import fit

#: The kernels with a name that take nothing but a table of finite numbers.
_ON_TABLES = (*WITH_GAMMA, "linear")


def lazy_on_collections(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Decorate a prediction method so that it returns a lazy Dask array for a Dask X."""

    @functools.wraps(method)
    def dispatch(self: KernelEstimator, X: Any) -> Any:
        return map_rows(self, method.__name__, X) if is_collection(X) else method(self, X)

    return dispatch


class KernelEstimator(SVMEstimator[FittedModel[Any]]):
    """Base of the kernel SVMs. It predicts from `_fitted`, which its attributes describe.

    An output is one of the model's functions: a class pair or a target, as in `intercept_`.
    """

    kernel: Any
    degree: int
    coef0: float
    device: str
    _fitted: FittedModel[Any]
    n_support_: Any = Stored()

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on X of shape (n_samples, n_features) and labels or targets y.

        y has shape (n_samples,), or in regression also (n_samples, n_targets). A sample weight of k
        gives the model of that row repeated k times.
        """
        fit_estimator(self, X, y, sample_weight)
        return self

    def _check_X(self, X: Any, *, reset: bool) -> Data:
        fitted = None if reset else self._as_fitted().expansion
        if fitted.takes_tables if fitted else self.kernel in _ON_TABLES:
            return check_features(self, X, reset=reset)
        kernel = self._unfitted_kernel() if fitted is None else fitted.kernel
        if isinstance(kernel, Precomputed):
            return check_gram(self, X, reset=reset)
        return check_samples(self, kernel, X, reset=reset, fitted=fitted and fitted.centers)

    def _unfitted_kernel(self) -> Kernel:
        """Return the kernel with a placeholder γ, which is enough to tell what input it takes."""
        return resolve_kernel(self, gamma=1.0)

    def _adopt(self, model: FittedModel[Any]) -> None:
        self._fitted, vectors = model, model.expansion.centers
        self._gamma = model.gamma  # as scikit-learn has it, whose users read it
        index = np.int32 if model.shape[0] < 2**31 else np.int64
        self.support_, width = model.support.astype(index), model.schema.width
        self.shape_fit_ = model.shape if width is None else (model.shape[0], width)
        self.__dict__.pop("compression_", None)
        self.__dict__.pop("dual_coef_", None)
        if model.on_centers:
            del self.support_
        if model.compression is not None:
            self.compression_ = model.compression
        self.n_support_ = np.array([len(model.support)], dtype=np.int32)
        self.intercept_ = model.expansion.intercepts
        is_function = not isinstance(self.kernel, (str, Kernel))
        if self.kernel == "precomputed" or (is_function and not model.on_centers):
            vectors = np.empty((0, 0))
        if type(vectors) is not np.ndarray:
            vectors = as_sparse(vectors) if sp.issparse(vectors) else unwrapped(vectors)
        self.support_vectors_ = vectors
        self.certificate_ = certificate = model.certificate
        self.fit_status_ = int(certificate is not None and not converged(certificate.status))
        is_single = len(model.iterations) == 1 and model.classes is None
        self.n_iter_ = int(model.iterations[0]) if is_single else model.iterations

    @lazy
    def dual_coef_(self) -> Any:
        """The coefficients as LIBSVM lays them out. Predictions do not read them."""
        model = self._as_fitted()
        values = model.dual_coef()
        return as_sparse(values) if sp.issparse(model.expansion.centers) else values

    def _as_fitted(self) -> FittedModel[Any]:
        """Return the model as training left it, ignoring later assignments to the estimator."""
        if not hasattr(self, "_fitted"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self._fitted

    def _decision_rule(self) -> DecisionRule:
        return self._as_fitted().decision_rule

    def _current(self) -> FittedModel[Any]:
        return replace(
            self._as_fitted(), decision_rule=self._decision_rule(), schema=schema_of(self)
        )

    def _predict_args(self, X: Any) -> tuple[Expansion, Data, int]:
        """Return a decision rule's arguments: the expansion on its device, valid X, and threads."""
        if is_bytes(X) and self._as_fitted().expansion.takes_bytes():
            self._check_X(X[:1], reset=False)  # every byte is finite, so one row stands for all
        else:
            X = self._check_X(X, reset=False)
        expansion = on_device(self._fitted.expansion, str(self.device), X.shape[0])
        return expansion, X, thread_count(self.n_jobs)

    @property
    def kernel_(self) -> Kernel:
        """The kernel of the fit as an object, with a number for every width."""
        if isinstance(kernel := self._as_fitted().kernel, Precomputed):
            raise AttributeError("kernel_ is not available when using a precomputed kernel")
        return copy_of(kernel)

    @property
    def coef_(self) -> Any:
        """The weights w of the features, of shape (n_outputs, n_features). Linear kernel only."""
        if not isinstance(self._as_fitted().kernel, Linear):
            raise AttributeError("coef_ is only available when using a linear kernel")
        w = self._fitted.expansion.w.T.copy()
        coef: Any = as_sparse(w) if sp.issparse(self.support_vectors_) else dense(w)
        if sp.issparse(coef):
            coef.sort_indices()
        # Writing to it would not change the model.
        (coef.data if sp.issparse(coef) else coef).flags.writeable = False
        return coef

    @property
    def margin_(self) -> float | Floats:
        """The distance from the boundary to either edge of the margin, in feature space: 1/‖w‖.

        With many classes, one for each pair. For `OneClassSVM`, the distance from the origin to
        the hyperplane.
        """
        model = self._current()
        if isinstance(model.decision_rule, Targets | Sphere):
            instead = "epsilon_" if isinstance(model.decision_rule, Targets) else "radius_"
            raise AttributeError(f"{type(self).__name__} has no margin. See {instead}.")
        threads = thread_count(self.n_jobs)
        return _one_or_all(insight.margins(model, threads, is_nu_form=hasattr(self, "nu")))

    @property
    def epsilon_(self) -> float | Floats:
        """The half-width of the regression tube, for each target. `NuSVR` finds its own."""
        model = self._current()
        if not isinstance(model.decision_rule, Targets):
            raise AttributeError(f"{type(self).__name__} has no tube. epsilon_ is for regression.")
        return _one_or_all(insight.epsilons(model))

    @property
    def alpha_(self) -> Floats:
        """The multipliers α ≥ 0 of the margin constraints, dense and laid out as `dual_coef_`.

        Every row that is not in `support_` has α = 0.
        """
        return insight.multipliers(self._current())

    @property
    def mu_(self) -> Floats:
        """The multipliers μ = C × weight − α of the constraints ξ ≥ 0, laid out as `alpha_`.

        In the ν forms, C is the one that gives the same model.
        """
        return insight.slack_multipliers(self._current())

    def rkhs_function(self, output: int | None = None) -> RKHSFunction:
        """Return the model without its intercept, as an element of the kernel's Hilbert space.

        For `SVDD` it is the center of the sphere.

        Parameters
        ----------
        output : int, optional
            Which class pair or target, in the order of `intercept_`, if there are several.
        """
        expansion = self._current().expansion
        if isinstance(expansion.kernel, Precomputed):
            raise ValueError(
                "A precomputed kernel cannot be evaluated at new points. Fit with a Kernel instead."
            )
        column = expansion.coefficients[:, [check_output(output, len(expansion.intercepts))]]
        return RKHSFunction(expansion.kernel, expansion.centers[column.indices], column.data)

    def slack_report(self, X: Any, y: Any = None, sample_weight: Any = None) -> insight.SlackReport:
        """Report each row's margin, slack, role and penalty. They need not be training rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Ignored in novelty detection.
        sample_weight : array-like of shape (n_samples,), optional
            Scales the penalties.
        """
        X, y, sample_weight = in_memory(X=X, y=y, sample_weight=sample_weight)
        X, y, model = self._check_X(X, reset=False), on_host(y), self._current()
        n_rows = X.shape[0]
        weight = check_weights(on_host(sample_weight), n_rows)
        if isinstance(model.decision_rule, Vote):
            y = class_numbers(y, n_rows, model.decision_rule.classes)
        elif isinstance(model.decision_rule, Targets):
            y = check_targets(y, n_rows, several=True).reshape(n_rows, -1)
        return insight.slack_report(model, X, y, weight, self.tol, thread_count(self.n_jobs))

    def explain(self, X: Any, *, top: int = 5, output: int | None = None) -> insight.Explanation:
        """Return the support vectors that contribute most to each row's score.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        top : int, default=5
            How many to name. Fewer are named if there are fewer.
        output : int, optional
            Which class pair or target, in the order of `intercept_`. With many classes the
            default is, for each row, the pair of the predicted class and its closest rival.
        """
        X, model = self._check_X(X, reset=False), self._current()
        top = check_count("top", top)
        n_outputs, threads = len(model.expansion.intercepts), thread_count(self.n_jobs)
        if output is None and isinstance(model.decision_rule, Vote) and n_outputs > 1:
            outputs = insight.closest_pairs(model, X, threads)
        else:
            outputs = np.full(X.shape[0], check_output(output, n_outputs))
        return insight.explain(model, X, outputs, top, threads)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.sparse = self.kernel != "precomputed"
        return tags


def _one_or_all(values: Floats) -> float | Floats:
    """Return a single value as a float, and several as the array."""
    return float(values[0]) if len(values) == 1 else values


def fit_estimator(
    estimator: KernelEstimator,
    X: Any,
    y: Any,
    sample_weight: Any,
    group_ids: Indices | None = None,
) -> None:
    """Validate the data, train, and set the fitted attributes. On failure nothing changes.

    Rows with the same group id stay in one fold of probability calibration. `group_ids` is
    ignored if X is a Dask collection.
    """
    check_parameters(estimator)
    formulation, settings = parts_of(estimator)
    previous = (
        estimator._current() if settings.warm_start and hasattr(estimator, "_fitted") else None
    )
    with all_or_nothing(estimator):
        if is_collection(X):
            model = fit_in_place(estimator, X, y, sample_weight, previous)
        else:
            X, y, sample_weight = in_memory(X=X, y=y, sample_weight=sample_weight)
            data = dataset_for(estimator, estimator._check_X(X, reset=True), y, sample_weight)
            data = data if group_ids is None else replace(data, group_ids=group_ids)
            model = fit(formulation, data, settings, previous)
        adopt(estimator, model)
    warn_if_short(model, settings, stacklevel=4)
