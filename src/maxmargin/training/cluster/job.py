"""Training and predicting on Dask collections."""

from __future__ import annotations

import copy
import logging
import math
import warnings
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.base import is_classifier, is_regressor
from sklearn.utils.validation import check_is_fitted

from maxmargin._extras import import_extra

import_extra("distributed", extra="dask", purpose="A Dask collection")

# ruff: noqa: E402
import dask
import dask.array as da

from maxmargin._arrays import concatenated
from maxmargin._types import Data
from maxmargin.backends.cluster.backend import ClusterBackend
from maxmargin.backends.cluster.crew import Crew, WorkerLost
from maxmargin.backends.cluster.graphs import row_partitions
from maxmargin.backends.cluster.placement import active_client, spread
from maxmargin.backends.cluster.shard import Shard
from maxmargin.backends.policy import Policy
from maxmargin.estimators.cluster_problems import Recipe, recipes
from maxmargin.solver.control import Control, Round
from maxmargin.solver.decomposition import solve
from maxmargin.solver.problem import HARD_KINDS, net_by_row
from maxmargin.solver.sparse_beta import SparseBeta
from maxmargin.training.checkpoint import Checkpoint, kept_in_file
from maxmargin.training.cluster.intake import Census, prepare
from maxmargin.training.running import thread_count
from maxmargin.training.separability import refuse_if_inseparable
from maxmargin.training.trainer import Fit

#: How many workers may be lost with no progress in between, before the fit gives up.
_FRUITLESS_LOSSES = 4

_log = logging.getLogger("maxmargin")


def fit_on_cluster(estimator: Any, X: Any, y: Any, sample_weight: Any, control: Control) -> Data:
    """Fits the estimator, and returns its support vectors."""
    _refuse_unsupported(estimator, X, y)
    client = active_client()
    with ExitStack() as stack:
        job, losses, progress = _Job(estimator, control, stack), 0, 0
        while True:
            try:
                with spread(client, X, {"y": y, "sample_weight": sample_weight}) as crew:
                    return job.run(crew)
            except WorkerLost as error:
                losses, progress = 1 + losses * (job.steps == progress), job.steps
                if losses == _FRUITLESS_LOSSES:
                    raise RuntimeError(
                        f"The fit lost a worker {losses} times in a row without progress "
                        f"({error}). Check that the workers have memory for their rows, and "
                        "that this process can connect to them directly."
                    ) from error
                _log.warning("Lost a worker (%s). Dealing the rows again.", error)


def _refuse_unsupported(estimator: Any, X: Any, y: Any) -> None:
    if getattr(X, "ndim", None) != 2:
        raise ValueError("On a cluster, X must be a Dask data frame or a 2D Dask array of numbers.")
    if y is None and (is_classifier(estimator) or is_regressor(estimator)):
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if estimator.kernel == "precomputed":
        raise ValueError(
            "A precomputed kernel cannot be trained on a cluster. Pass the kernel as a function."
        )
    if estimator.device != "cpu":
        raise ValueError("A cluster trains on its workers' processors. Use device='cpu'.")
    if hasattr(estimator, "predict_proba"):
        raise ValueError(
            f"probability={estimator.probability!r} is not available on a cluster. Fit without it, "
            "then calibrate on held-out rows with CalibratedClassifierCV(FrozenEstimator(model))."
        )


class _Job:
    """The state of a fit, all of which outlives the workers."""

    def __init__(self, estimator: Any, control: Control, stack: ExitStack) -> None:
        self._estimator, self._control, self._stack = estimator, control, stack
        self._census: Census | None = None
        self._checkpoint: Checkpoint | None = None
        self._guesses = _last_solution(estimator) if estimator.warm_start else {}
        self._fits: list[Fit] = []
        #: The solver's steps: in all, and in the attempts at this problem that were cut short.
        self.steps = self._earlier_steps = 0

    def run(self, crew: Crew) -> Data:
        """Goes on from where the last crew left off."""
        estimator = self._estimator
        census = prepare(crew, estimator, self._census)
        if self._census is not None and census is not self._census:
            _log.warning("The rows came back in another order. Starting from the beginning.")
            self._fits, self._guesses = [], {}
        self._census = census
        if estimator.checkpoint is not None and self._checkpoint is None:
            opened = kept_in_file(estimator, census.fingerprint)
            self._checkpoint = self._stack.enter_context(opened)
            self._guesses |= self._checkpoint.saved
        for recipe in recipes(estimator, census)[len(self._fits) :]:
            self._fits.append(self._solve(crew, census, recipe))
        return self._record(crew, census)

    def _solve(self, crew: Crew, census: Census, recipe: Recipe) -> Fit:
        estimator, number, earlier = self._estimator, len(self._fits), self._earlier_steps
        # LocalCluster sets OMP_NUM_THREADS=1 in this process too, and means it for its workers.
        guess, threads = self._guesses.get(number), thread_count(estimator.n_jobs or -1)
        policy = Policy(estimator.cache_size * 2**20)
        backend = ClusterBackend(
            crew, census.kernel, recipe.build, guess, policy, self._control, threads
        )

        def after_round(state: Round) -> None:
            self.steps += earlier + state.iterations - self._earlier_steps
            self._earlier_steps = earlier + state.iterations
            self._control.report(self._earlier_steps, state.violation, state.backend)
            if self._checkpoint is not None:
                self._checkpoint.follow(number, backend.coefficients)

        left = self._control.max_iter - earlier
        control = replace(self._control, callback=after_round, max_iter=left)
        valid, shrinking = census.kernel.kernel.is_valid, bool(estimator.shrinking)
        try:
            solution = solve(backend, control, valid_kernel=valid, shrinking=shrinking)
            support = backend.support()
        except WorkerLost:
            self._guesses[number] = backend.coefficients()
            raise
        if self._checkpoint is not None:
            self._checkpoint.let_go()
        if support.kind in HARD_KINDS:
            refuse_if_inseparable(solution.certificate, support, support.start, None)
        solution = replace(solution, iterations=earlier + solution.iterations)
        fit = Fit.of(solution, *net_by_row(support, support.start), backend.profile)
        self._earlier_steps = 0
        return fit.shifted(recipe.shift, control.tol)

    def _record(self, crew: Crew, census: Census) -> Data:
        """Makes the model as if the support vectors were all the data, then renumbers them."""
        estimator, shared = self._estimator, census.kernel
        support = np.unique(np.concatenate([fit.rows for fit in self._fits]))
        numbers, rows, y, weight = zip(*crew.ask(Shard.take, support), strict=True)
        order = np.argsort(np.concatenate(numbers))
        X, labels, weights = (concatenated(parts)[order] for parts in (rows, y, weight))
        fits = [replace(fit, rows=np.searchsorted(support, fit.rows)) for fit in self._fits]
        estimator._finish(fits, census.totals.sum())
        estimator._record(shared.kernel, shared.origin, X, labels, weights, fits)
        index = np.int32 if census.shape[0] <= np.iinfo(np.int32).max else np.int64
        estimator.support_ = support[estimator.support_].astype(index)
        estimator.shape_fit_ = census.shape
        estimator._traffic = {name: dict(costs) for name, costs in crew.traffic.items()}
        if is_classifier(estimator):
            estimator.probA_, estimator.probB_ = np.empty(0), np.empty(0)
        return X


def _last_solution(estimator: Any) -> dict[int, SparseBeta]:
    """Each coefficient is offered to both variables of its row. The bounds then pick one."""
    if not hasattr(estimator, "_model"):
        return {}
    columns, guesses = estimator._model.coefficients, {}
    for number in range(columns.shape[1]):
        column = columns[:, [number]]
        names = 2 * estimator.support_[column.indices].astype(np.int64)
        guesses[number] = SparseBeta(np.r_[names, names + 1], np.tile(column.data, 2))
    return guesses


def map_rows(estimator: Any, method: str, X: Any) -> Any:
    """A method of the fitted estimator on each partition of X, as a lazy Dask array."""
    check_is_fitted(estimator, "_model")
    model = copy.copy(estimator)  # a later fit must not change what is still to be computed
    model.n_jobs = model.n_jobs or 1  # Dask runs the partitions side by side
    empty = _empty_result(model, method)
    parts, shipped = row_partitions(X), dask.delayed(model, traverse=False)
    lengths = X.chunks[0] if isinstance(X, da.Array) else [math.nan] * len(parts)
    return da.concatenate(
        [
            da.from_delayed(
                dask.delayed(_apply)(shipped, method, part, empty),
                shape=(length, *empty.shape[1:]),
                meta=empty,
            )
            for part, length in zip(parts, lengths, strict=True)
        ]
    )


def _empty_result(model: Any, method: str) -> np.ndarray:
    """The method's result for no rows, which has its type and its other dimensions."""
    row = model._model.support_vectors[:1]
    if hasattr(model, "n_features_in_") and (row.shape[0] == 0 or model.kernel == "precomputed"):
        shape = (1, model.n_features_in_)
        row = sp.csr_array(shape) if sp.issparse(row) else np.zeros(shape)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        return getattr(model, method)(row)[:0]


def _apply(model: Any, method: str, X: Any, empty: np.ndarray) -> np.ndarray:
    return getattr(model, method)(X) if X.shape[0] else empty
