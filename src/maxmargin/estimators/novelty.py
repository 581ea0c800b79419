"""Novelty detection: a region that holds all but a share ν of the training rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import OutlierMixin

from maxmargin._public import public
from maxmargin._types import Data, Floats
from maxmargin.estimators.base import KernelMachine, lazy_on_collections
from maxmargin.estimators.docstrings import documented
from maxmargin.kernels import Kernel, Linear
from maxmargin.kernels.base import bind
from maxmargin.model.expansion import Expansion
from maxmargin.solver import formulations
from maxmargin.tiles.interface import overflow
from maxmargin.tiles.linear import centred, moved
from maxmargin.training.running import thread_count
from maxmargin.training.trainer import Fit, Trainer


class NoveltyDetector(OutlierMixin, KernelMachine):
    _balanced = False
    offset_: Floats

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        nu: float = 0.5,
        shrinking: bool = True,
        cache_size: float = 200,
        verbose: bool | int = False,
        max_iter: int = -1,
        n_jobs: int | None = None,
        max_time: float | None = None,
        warm_start: bool = False,
        device: str = "cpu",
        checkpoint: Any = None,
        checkpoint_interval: float = 60.0,
    ) -> None:
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.tol = tol
        self.nu = nu
        self.shrinking = shrinking
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.n_jobs = n_jobs
        self.max_time = max_time
        self.warm_start = warm_start
        self.device = device
        self.checkpoint = checkpoint
        self.checkpoint_interval = checkpoint_interval

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train on X of shape (n_samples, n_features). y is ignored.

        A sample weight of k gives the model of that row repeated k times.
        """
        return self._fit(X, None, sample_weight)

    def _check_y(self, y: Any, weight: Floats) -> tuple[None, Floats]:
        return None, weight

    @lazy_on_collections
    def decision_function(self, X: Any) -> Floats:
        """Scores of shape (n_samples,): negative outside the region."""
        return self._scores(X)[:, 0]

    @lazy_on_collections
    def score_samples(self, X: Any) -> Floats:
        """``decision_function(X) + offset_``. The lower, the more unusual."""
        return self.decision_function(X) + self.offset_

    @lazy_on_collections
    def predict(self, X: Any) -> np.ndarray:
        """1 for each row inside the region and −1 for each outside, of shape (n_samples,)."""
        return np.where(self.decision_function(X) >= 0, 1, -1)


@public
@documented
class OneClassSVM(NoveltyDetector):
    """Novelty detection by the hyperplane that parts the rows from the origin in feature space.

    At most a share ν of the training rows, by weight, are outliers.
    """

    def _train(self, trainer: Trainer, y: None, weight: Floats) -> list[Fit]:
        rows = np.flatnonzero(weight)
        problem = formulations.one_class(rows, weight[rows], float(self.nu))
        return trainer.solve_all([lambda: problem], [len(rows)])

    def _finish(self, fits: Sequence[Fit], total_weight: float) -> None:
        self.offset_ = np.array([-fits[0].offset])


@public
@documented
class SVDD(NoveltyDetector):
    """Novelty detection by the smallest sphere, in feature space, that leaves out a share ν.

    The centre is Σ ``dual_coef_`` φ(``support_vectors_``), and the radius is ``radius_``.
    `score_samples` is minus the squared distance from the centre, and `decision_function` adds
    the squared radius. The certificate is in the scale of `OneClassSVM`, where the coefficients
    sum to ν times the total weight.
    """

    # Σβ is not zero, but the sphere moves with the data.
    _balanced = True

    def _train(self, trainer: Trainer, y: None, weight: Floats) -> list[Fit]:
        if self.kernel == "precomputed":
            raise ValueError(
                "SVDD needs K(x, x) for new rows, which a precomputed kernel does not give. "
                "Pass the kernel as a function, or use OneClassSVM."
            )
        rows = np.flatnonzero(weight)
        diagonal = trainer.rows.diagonal()[rows]
        problem = formulations.enclosing_sphere(rows, weight[rows], float(self.nu), diagonal)
        return trainer.solve_all([lambda: problem], [len(rows)])

    def _finish(self, fits: Sequence[Fit], total_weight: float) -> None:
        fit, total = fits[0], self.nu * total_weight
        fit.coefficients, fit.offset = fit.coefficients / total, 2 * fit.offset / total
        fit.margin = total
        squared_radius = fit.offset + fit.solution.primal.squared_norm / total**2
        self.radius_ = math.sqrt(max(squared_radius, 0.0))
        self.offset_ = np.array([-squared_radius])

    def _record(
        self,
        kernel: Kernel,
        origin: Floats | None,
        X: Data,
        y: Any,
        weight: Floats,
        fits: Sequence[Fit],
    ) -> None:
        if origin is not None:  # it predicts from its radius, which holds ‖w‖²
            fit = fits[0]
            error = fit.solution.primal.norm_error / fit.margin
            fits = [replace(fit, solution=fit.solution.with_offset_off_by(error, self.tol))]
        super()._record(kernel, None, X, y, weight, fits)
        if origin is not None:
            # In place, since the model holds the same array.
            self.intercept_ += origin @ origin - 2 * (origin @ self._model.w)

    @lazy_on_collections
    def decision_function(self, X: Any) -> Floats:
        """The squared radius less each row's squared distance from the centre."""
        X, model = self._check_X(X, reset=False), self._evaluator()
        if isinstance(model.kernel, Linear):
            return -self.offset_ - _squared_distances(model, X)
        threads = thread_count(self.n_jobs)
        scores = 2 * model.scores(X, threads)[:, 0] - self.intercept_
        for part, batch in model.batches(X):
            scores[part] -= bind(self._model.kernel, batch, threads, exact=False).diagonal()
        return scores


def linear_centre(model: Expansion) -> tuple[Floats, Floats]:
    """An origin among the support vectors, and a linear sphere's centre as seen from there."""
    vectors, origin = centred(model.support_vectors)
    return origin, vectors.T @ model.coefficients.toarray()[:, 0]


def _squared_distances(model: Expansion, X: Data) -> Floats:
    """From the centre of a linear sphere. Distant features would cancel in ‖x‖² − 2⟨x, w⟩."""
    origin, centre = linear_centre(model)
    distances = np.empty(X.shape[0])
    for part, batch in model.batches(X):
        rows = moved(batch, origin)
        if sp.issparse(rows):
            distances[part] = (rows * rows).sum(axis=1) - 2 * (rows @ centre) + centre @ centre
        else:
            distances[part] = np.einsum("ik,ik->i", rows - centre, rows - centre)
    if not np.isfinite(distances).all():
        raise overflow()
    return distances
