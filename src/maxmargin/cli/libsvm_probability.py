"""LIBSVM's -b 1: Platt's sigmoids with their offsets, and Laplace noise for regression."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.utils import check_random_state

from maxmargin._types import Floats, Indices
from maxmargin.estimators import calibration, classification
from maxmargin.estimators.training import Afterwards, Fit, Trainer
from maxmargin.solver.backend import LocalBackend
from maxmargin.solver.problem import DualProblem

#: A residual beyond this many standard deviations is an outlier, and not noise.
_OUTLIER = 5


class _WithOffsets(classification.KernelClassifier):
    """Its sigmoids need not cross ½ on the boundary, so the likeliest class may lose the vote."""

    def _calibrator(self, trainer: Trainer, y: Indices, weight: Floats) -> Afterwards:
        folds = calibration.assign_folds(y, weight, check_random_state(self.random_state))
        self._shifts: dict[int, float] = {}

        def calibrate(problem: DualProblem, backend: LocalBackend, fit: Fit) -> None:
            own = folds[problem.rows]
            scores = calibration.held_out_scores(problem, backend, fit, own, trainer.control)
            fit.slope, self._shifts[id(fit)] = platt_sigmoid(scores, problem.upper > 0)

        return calibrate

    def _train(self, trainer: Trainer, y: Indices, weight: Floats) -> list[Fit]:
        fits = super()._train(trainer, y, weight)
        if self.probability:
            shifts = np.array([self._shifts.pop(id(fit)) for fit in fits])
            # probB_ counts against a pair's first class, which is positive unless there are two.
            self.probB_ = shifts if len(self.classes_) == 2 else -shifts
        return fits


# Messages and progress bars show these names.
class SVC(_WithOffsets, classification.SVC):
    pass


class NuSVC(_WithOffsets, classification.NuSVC):
    pass


def platt_sigmoid(scores: Floats, positive: np.ndarray) -> tuple[float, float]:
    """The a and b for which σ(a × score + b) best fits the softened labels of Platt (1999)."""
    n_positive, n_negative = positive.sum(), (~positive).sum()
    targets = np.where(positive, (n_positive + 1) / (n_positive + 2), 1 / (n_negative + 2))
    size = np.abs(scores).mean() or 1.0
    design = np.column_stack([scores / size, np.ones(len(scores))])

    def loss(parameters: Floats) -> tuple[float, Floats]:
        z = design @ parameters
        return np.mean(np.logaddexp(0, z) - targets * z), (expit(z) - targets) @ design / len(z)

    prior = np.log((n_positive + 1) / (n_negative + 1))
    slope, shift = minimize(loss, [0.0, prior], jac=True, method="BFGS", tol=1e-8).x
    return float(slope / size), float(shift)


def laplace_scale(residuals: Floats) -> float:
    """The likeliest σ of the density exp(−|z| / σ) / 2σ, once outliers are set aside."""
    sizes = np.abs(residuals)
    return float(sizes[sizes <= _OUTLIER * np.sqrt(2) * sizes.mean()].mean())
