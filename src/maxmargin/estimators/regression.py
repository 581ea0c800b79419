"""Kernel regression: one problem for each target."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np

from maxmargin._public import public
from maxmargin._types import Data, Floats, Indices
from maxmargin.estimators.base import KernelMachine, lazy_on_collections
from maxmargin.estimators.docstrings import documented
from maxmargin.estimators.scoring import Regressor
from maxmargin.estimators.validation import check_targets
from maxmargin.solver import formulations
from maxmargin.solver.problem import DualProblem
from maxmargin.training.trainer import Fit, Trainer


def _middles(y: Floats) -> Floats:
    """The offset absorbs any shift of the targets, and a large one would cost digits."""
    return np.sort(y, axis=0)[len(y) // 2]


class KernelRegressor(Regressor, KernelMachine):
    @abstractmethod
    def _problem(self, rows: Indices, y: Floats, weight: Floats) -> DualProblem: ...

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on X of shape (n_samples, n_features), and y of shape (n_samples,) or
        (n_samples, n_targets).

        A sample weight of k gives the model of that row repeated k times.
        """
        return self._fit(X, y, sample_weight)

    def _check_y(self, y: Any, weight: Floats) -> tuple[Floats, Floats]:
        y = check_targets(y, len(weight), several=True).reshape(len(weight), -1)
        if np.abs(y[weight > 0]).max() > 1e140:
            raise ValueError("The targets are so large that the objective overflows. Scale y.")
        return y, weight

    def _problems(self, y: Floats, weight: Floats) -> list[Callable[[], DualProblem]]:
        rows = np.flatnonzero(weight)
        targets = y[rows] - _middles(y[rows])
        return [partial(self._problem, rows, column, weight[rows]) for column in targets.T]

    def _train(self, trainer: Trainer, y: Floats, weight: Floats) -> list[Fit]:
        used = y[weight > 0]
        fits = trainer.solve_all(self._problems(y, weight), [len(used)] * y.shape[1])
        return [fit.shifted(by, self.tol) for fit, by in zip(fits, _middles(used), strict=True)]

    def _stall_advice(self, X: Data) -> str:
        advice, size = super()._stall_advice(X), np.abs(self.intercept_).max()
        if not advice and np.spacing(size) > self.tol:
            return f"The targets lie near {size:.3g}. Subtract a constant from them, or raise tol."
        return advice

    @lazy_on_collections
    def predict(self, X: Any) -> Floats:
        """The predictions for X, of shape (n_samples,) or (n_samples, n_targets)."""
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


@public
@documented
class SVR(KernelRegressor):
    """Support vector regression, solved exactly and certified."""

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        C: float = 1.0,
        epsilon: float = 0.1,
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
        self.C = C
        self.epsilon = epsilon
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

    def _problem(self, rows: Indices, y: Floats, weight: Floats) -> DualProblem:
        return formulations.regression(rows, y, weight, float(self.C), float(self.epsilon))


@public
@documented
class NuSVR(KernelRegressor):
    """Support vector regression that finds the width of its tube.

    At most a share ν of the rows, by weight, lie outside the tube, and at least that share are
    support vectors.
    """

    def __init__(
        self,
        *,
        nu: float = 0.5,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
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
        self.nu = nu
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.tol = tol
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.n_jobs = n_jobs
        self.max_time = max_time
        self.warm_start = warm_start
        self.device = device
        self.checkpoint = checkpoint
        self.checkpoint_interval = checkpoint_interval

    def _problem(self, rows: Indices, y: Floats, weight: Floats) -> DualProblem:
        if math.isinf(self.C):
            raise ValueError(
                "NuSVR needs a finite C, since C prices the width of its tube. For a hard "
                "margin, use SVR(C=float('inf')) with the epsilon that you want."
            )
        return formulations.nu_regression(rows, y, weight, float(self.C), float(self.nu))
