"""What all kernel estimators share: input, the course of a fit, and the fitted attributes."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn import get_config
from sklearn.base import BaseEstimator

from maxmargin._arrays import dense, sample_of
from maxmargin._types import Data, Floats, Indices
from maxmargin.estimators.gathering import in_memory
from maxmargin.estimators.insight import Insight
from maxmargin.estimators.validation import (
    check_bounds,
    check_gram,
    check_samples,
    check_weights,
    is_collection,
    on_host,
    without_unweighted_values,
)
from maxmargin.kernels import Kernel, Linear
from maxmargin.kernels.base import intake_of
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.kernels.samples import Intake, unwrapped
from maxmargin.machines.parameters import check_parameters
from maxmargin.model.expansion import Expansion
from maxmargin.solver import profile
from maxmargin.solver.certificate import combine, converged
from maxmargin.solver.control import Control
from maxmargin.training.kernel_choice import resolve_gamma, resolve_kernel
from maxmargin.training.running import all_or_nothing, controlled, thread_count, warn_if_short
from maxmargin.training.trainer import Fit, Observer, Trainer
from maxmargin.training.warm_start import WarmStart


def lazy_on_collections(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Makes a method of X give a Dask collection for a Dask collection."""

    @functools.wraps(method)
    def dispatch(self: Any, X: Any) -> Any:
        if not is_collection(X):
            return method(self, X)
        from maxmargin.training.cluster.job import map_rows

        return map_rows(self, method.__name__, X)

    return dispatch


class KernelMachine(Insight, BaseEstimator, ABC):
    kernel: Any
    tol: float
    device: str
    warm_start: bool
    checkpoint: Any
    n_jobs: int | None
    #: Whether a linear kernel may move its origin, as it may where Σβ = 0.
    _balanced = True
    #: A multiplier's bound is its row's weight times its output's price: C, or what ν implies.
    _support_weight: Floats
    _prices: Floats
    #: The half-width of each output's tube.
    _tubes: Floats

    @abstractmethod
    def _check_y(self, y: Any, weight: Floats) -> tuple[Any, Floats]:
        """The targets as `_train` takes them, and the rows' weights in the loss."""

    @abstractmethod
    def _train(self, trainer: Trainer, y: Any, weight: Floats) -> list[Fit]:
        """Solves the dual problems on the rows of positive weight."""

    def _finish(self, fits: Sequence[Fit], total_weight: float) -> None:
        """Turns the solver's functions into this estimator's, where they differ."""

    def _fit(self, X: Any, y: Any, sample_weight: Any, observer: Observer | None = None) -> Self:
        check_parameters(self)
        with all_or_nothing(self), controlled(self) as control:
            if is_collection(X):
                from maxmargin.training.cluster.job import fit_on_cluster

                self._refuse_raw_function()
                X = fit_on_cluster(self, X, y, sample_weight, control)
            else:
                X = self._fit_here(X, y, sample_weight, control, observer)
        if self.fit_status_:
            warn_if_short(self, self.certificate_, self._stall_advice(X))
        return self

    def _refuse_raw_function(self) -> None:
        if isinstance(self.kernel, Kernel) and Intake.RAW in intake_of(self.kernel):
            raise ValueError(
                "A cluster holds its rows as numbers, so a function cannot have them raw. Use "
                "raw=False, or fit on X.compute()."
            )

    def _stall_advice(self, X: Data) -> str:
        return _scale_advice(self, X)

    def _fit_here(
        self, X: Any, y: Any, sample_weight: Any, control: Control, observer: Observer | None
    ) -> Data:
        X, y, sample_weight = in_memory(X=X, y=y, sample_weight=sample_weight)
        previous = WarmStart.of(self) if self.warm_start else None
        X, y, weight, trainer = self._prepare(X, y, sample_weight, control)
        trainer.observers = [each for each in (previous, observer) if each is not None]
        with ExitStack() as stack:
            if self.checkpoint is not None:
                from maxmargin.training.checkpoint import checkpointing

                trainer.observers.append(stack.enter_context(checkpointing(self, X, y, weight)))
            fits = self._train(trainer, y, weight)
        self._finish(fits, weight.sum())
        self._record(trainer.kernel, trainer.origin, X, y, weight, fits)
        return X

    def _prepare(
        self, X: Any, y: Any, sample_weight: Any, control: Control
    ) -> tuple[Data, Any, Floats, Trainer]:
        """Checks the input. Gives X, y and the weights as `_train` takes them, and a trainer."""
        X = self._check_X(X, reset=True)
        sample_weight = check_weights(on_host(sample_weight), X.shape[0])
        y, weight = self._check_y(on_host(y), sample_weight)
        check_bounds(getattr(self, "C", 1.0), weight)
        threads = thread_count(self.n_jobs)
        if not weight.all() and self.kernel != "precomputed":
            X = without_unweighted_values(X, weight)
            sample_weight = np.where(weight > 0, sample_weight, 0.0)
        self._gamma = resolve_gamma(self, X, sample_weight, threads)
        return X, y, weight, self._trainer(resolve_kernel(self, self._gamma), X, control, threads)

    def _trainer(self, kernel: Kernel, X: Data, control: Control, threads: int) -> Trainer:
        if self.device == "cpu":
            return Trainer(self, kernel, X, control, threads, balanced=self._balanced)
        from maxmargin.model.device import DeviceTrainer

        return DeviceTrainer(self, kernel, X, control, threads, balanced=self._balanced)

    def _evaluator(self) -> Expansion:
        """The model, on the device that predicts."""
        if self.device == "cpu":
            return self._model
        from maxmargin.model.device import on_device

        return on_device(self._model, str(self.device))

    def _check_X(self, X: Any, *, reset: bool) -> Data:
        kernel = resolve_kernel(self, gamma=1.0) if reset else self._fitted().kernel
        if isinstance(kernel, Precomputed):
            return check_gram(self, X, reset=reset)
        fitted = None if reset else self._model.support_vectors
        return check_samples(self, kernel, X, reset=reset, fitted=fitted)

    def _layout(self, y: Any, fits: Sequence[Fit]) -> tuple[Indices, Floats, Indices]:
        """`support_`, `dual_coef_` and `n_support_`."""
        support = np.bincount(np.concatenate([fit.rows for fit in fits])).nonzero()[0]
        dual_coef = np.zeros((len(fits), len(support)))
        for row, fit in zip(dual_coef, fits, strict=True):
            row[np.searchsorted(support, fit.rows)] = fit.coefficients
        return support, dual_coef, np.array([len(support)])

    def _columns(self, dual_coef: Floats, n_support: Indices) -> sp.csc_array:
        """`dual_coef_` with one column for each output."""
        return sp.csc_array(dual_coef.T)

    def _record(
        self,
        kernel: Kernel,
        origin: Floats | None,
        X: Data,
        y: Any,
        weight: Floats,
        fits: Sequence[Fit],
    ) -> None:
        """Sets the fitted attributes. `origin` is the trainer's."""
        support, dual_coef, n_support = self._layout(y, fits)
        vectors = support if isinstance(kernel, Precomputed) else X[support]
        offsets = np.array([fit.offset for fit in fits])
        self._adopt(kernel, support, vectors, dual_coef, n_support, offsets)
        if origin is not None:
            w = dense(self._model.w[np.flatnonzero(origin)]).astype(np.longdouble)
            terms = origin[origin != 0, None] * w
            errors = np.finfo(np.longdouble).eps * np.abs(terms).sum(axis=0)
            moves = zip(fits, terms.sum(axis=0), errors, strict=True)
            fits = [fit.shifted(-amount, self.tol, error) for fit, amount, error in moves]
            offsets[:] = [fit.offset for fit in fits]
        self._support_weight = weight[support]
        self._prices = np.array([getattr(self, "C", 1.0) / fit.margin for fit in fits])
        self._tubes = np.array([fit.solution.primal.tube for fit in fits])
        self.shape_fit_ = X.shape
        self.certificate_ = combine([fit.solution.certificate for fit in fits])
        self.fit_status_ = int(not converged(self.certificate_.status))
        iterations = np.array([fit.solution.iterations for fit in fits])
        self.n_iter_ = (
            iterations if len(fits) > 1 or hasattr(self, "classes_") else int(iterations[0])
        )
        self._profile = profile.total(fit.profile for fit in fits)

    def _adopt(
        self,
        kernel: Kernel,
        support: Indices,
        vectors: Data,
        dual_coef: Floats,
        n_support: Indices,
        offsets: Floats,
    ) -> None:
        """Becomes the model with these parts, in the layout of the fitted attributes."""
        self._model = Expansion(kernel, vectors, self._columns(dual_coef, n_support), offsets)
        self.support_, self.n_support_ = support.astype(np.int32), n_support.astype(np.int32)
        self.intercept_ = offsets
        self.dual_coef_ = _as_sparse(dual_coef) if sp.issparse(vectors) else dual_coef
        if self.kernel == "precomputed" or not isinstance(self.kernel, str | Kernel):
            vectors = np.empty((0, 0))
        self.support_vectors_ = _as_sparse(vectors) if sp.issparse(vectors) else unwrapped(vectors)

    def _scores(self, X: Any) -> Floats:
        X = self._check_X(X, reset=False)
        return self._evaluator().scores(X, thread_count(self.n_jobs))

    @property
    def coef_(self) -> Any:
        """The weights w of the features, of shape (n_outputs, n_features). Linear kernel only."""
        if not isinstance(self._fitted().kernel, Linear):
            raise AttributeError("coef_ is only available when using a linear kernel")
        w = self._model.w.T.copy()
        coef: Any = _as_sparse(w) if sp.issparse(self.support_vectors_) else dense(w)
        if sp.issparse(coef):
            coef.sort_indices()
        # Writing to it would not change the model.
        (coef.data if sp.issparse(coef) else coef).flags.writeable = False
        return coef

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.sparse = self.kernel != "precomputed"
        return tags


def _as_sparse(matrix: Any) -> Any:
    wants_arrays = get_config().get("sparse_interface") == "sparray"
    return sp.csr_array(matrix) if wants_arrays else sp.csr_matrix(matrix)


def _scale_advice(estimator: Any, X: Data) -> str:
    """Names the features whose size is what float64 cannot resolve, if there are such."""
    if X.ndim != 2 or X.dtype != float or estimator.kernel == "precomputed" or X.shape[1] > 1 << 24:
        return ""
    sizes = np.nan_to_num(dense(abs(sample_of(X, 1024)).max(axis=0))).ravel()
    large = np.argsort(-sizes)[: min(np.count_nonzero(sizes >= max(30, sizes.max() / 100)), 5)]
    if not len(large):
        return ""
    names = getattr(estimator, "feature_names_in_", None)
    listed = ", ".join(
        f"{at if names is None else repr(names[at])} (up to {sizes[at]:.3g})" for at in large
    )
    return f"The cause is the scale of feature {listed}. Standardise the features, or lower C."
