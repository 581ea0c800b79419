"""What a fitted kernel machine can tell of itself. All of it is computed on demand."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.utils import column_or_1d

from maxmargin._arrays import dense
from maxmargin._types import Data, Floats, Indices
from maxmargin.estimators.gathering import in_memory
from maxmargin.estimators.validation import check_targets, check_weights, on_host
from maxmargin.kernels.base import bind
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.model import explanation, slack, voting
from maxmargin.model.expansion import Expansion
from maxmargin.model.rkhs import RKHSFunction, inner_products
from maxmargin.solver.certificate import Certificate
from maxmargin.training.running import thread_count


class Insight:
    """An output is one of the model's functions: a class pair or a target, as in `intercept_`."""

    n_jobs: int | None
    tol: float
    certificate_: Certificate
    classes_: np.ndarray
    class_weight_: Floats
    dual_coef_: Any
    n_support_: Indices
    support_: Indices
    _check_X: Callable[..., Data]
    _model: Expansion
    _prices: Floats
    _support_weight: Floats
    _tubes: Floats

    @property
    def margin_(self) -> float | Floats:
        """The distance from the boundary to either edge of the margin, in feature space: 1/‖w‖.

        With many classes, one for each pair. For `OneClassSVM`, the distance from the origin to
        the hyperplane.
        """
        model = self._fitted()
        if is_regressor(self) or self._is_sphere():
            instead = "epsilon_" if is_regressor(self) else "radius_"
            raise AttributeError(f"{type(self).__name__} has no margin. See {instead}.")
        squared = self._squared_norms()
        if not model.kernel.is_valid and squared.min() < 0:
            raise AttributeError(
                "This model has no margin: ‖w‖² is negative, so its kernel is not positive "
                "semidefinite. Use a valid kernel."
            )
        height = 1.0 if is_classifier(self) else -model.offsets
        with np.errstate(divide="ignore", invalid="ignore"):
            return _one_or_all(height / np.sqrt(np.maximum(squared, 0.0)))

    @property
    def epsilon_(self) -> float | Floats:
        """The half-width of the regression tube, for each target. `NuSVR` finds its own."""
        self._fitted()
        if not is_regressor(self):
            raise AttributeError(f"{type(self).__name__} has no tube. epsilon_ is for regression.")
        if np.isnan(self._tubes).any():
            raise AttributeError(_not_recorded("the width of its tube"))
        return _one_or_all(np.maximum(self._tubes, 0.0))

    @property
    def alpha_(self) -> Floats:
        """The multipliers α ≥ 0 of the margin constraints, dense and laid out as `dual_coef_`.

        Every row that is not in `support_` has α = 0.
        """
        self._fitted()
        return np.abs(dense(self.dual_coef_))

    @property
    def mu_(self) -> Floats:
        """The multipliers μ = C × weight − α of the constraints ξ ≥ 0, laid out as `alpha_`.

        In the ν forms, C is the one that gives the same model.
        """
        alpha = self.alpha_
        if np.isinf(self._prices).any():
            raise AttributeError("A hard margin has no slack, and so no mu_. Use a finite C.")
        prices = self._prices[:, None]
        if is_classifier(self):
            own = np.repeat(np.arange(len(self.classes_)), self.n_support_)
            prices = self._prices[_contests(own, len(self.classes_))[0].T]
        bound = prices * self._support_weight
        if np.isnan(bound).any():
            raise AttributeError(_not_recorded("its C and weights"))
        # The ν forms are rescaled, which can leave α a rounding away from its bound.
        return np.where(alpha < bound * (1 - 1e-14), bound - alpha, 0.0)

    def rkhs_function(self, output: int | None = None) -> RKHSFunction:
        """The model without its intercept, as an element of the kernel's Hilbert space.

        For `SVDD` it is the centre of the sphere.

        Parameters
        ----------
        output : int, optional
            Which class pair or target, in the order of `intercept_`, if there are several.
        """
        model = self._fitted()
        if isinstance(model.kernel, Precomputed):
            raise ValueError(
                "A precomputed kernel cannot be evaluated at new points. Fit with a Kernel instead."
            )
        column = model.coefficients[:, [check_output(output, len(model.offsets))]]
        return RKHSFunction(model.kernel, model.support_vectors[column.indices], column.data)

    def slack_report(self, X: Any, y: Any = None, sample_weight: Any = None) -> slack.SlackReport:
        """Each row's margin, slack, role and penalty. The rows need not be the training rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Ignored in novelty detection.
        sample_weight : array-like of shape (n_samples,), optional
            Scales the penalties.
        """
        X, y, sample_weight = in_memory(X=X, y=y, sample_weight=sample_weight)
        X, y = self._check_X(X, reset=False), on_host(y)
        scores = self._model.scores(X, thread_count(self.n_jobs))
        weight = check_weights(on_host(sample_weight), len(scores))[:, None]
        prices, tol = self._prices, self.tol
        margin: Floats
        if is_classifier(self):
            labels = self._class_numbers(y, len(scores))
            pair, sign = _contests(labels, len(self.classes_))
            margin, roles = sign * np.take_along_axis(scores, pair, axis=1), slack.CLASS_ROLES
            prices, weight = prices[pair], weight * self.class_weight_[labels, None]
        elif is_regressor(self):
            y = check_targets(y, len(scores), several=True).reshape(len(scores), -1)
            if y.shape != scores.shape:
                raise ValueError(f"y has {y.shape[1]} targets; give the model's {scores.shape[1]}.")
            margin, roles = self.epsilon_ - np.abs(y - scores), slack.TUBE_ROLES
        else:
            margin, roles = scores, slack.REGION_ROLES
            if self._is_sphere():
                margin = 2 * scores - self._model.offsets - self._diagonal(X)[:, None]
                tol *= float(np.nan_to_num(2 * prices[0], nan=1.0))
        return slack.report(margin, roles, np.where(weight > 0, prices, 0.0) * weight, tol)

    def explain(
        self, X: Any, *, top: int = 5, output: int | None = None
    ) -> explanation.Explanation:
        """The support vectors that contribute most to each row's score.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        top : int, default=5
            How many to name. Fewer are named if there are fewer.
        output : int, optional
            Which class pair or target, in the order of `intercept_`. With many classes the
            default is, for each row, the pair of the predicted class and its closest rival.
        """
        X, model = self._check_X(X, reset=False), self._model
        if not isinstance(top, Integral) or top < 1:
            raise ValueError(f"top must be a positive integer; got {top!r}.")
        if output is None and is_classifier(self) and len(self.classes_) > 2:
            outputs = self._closest_contests(X)
        else:
            outputs = np.full(X.shape[0], check_output(output, len(model.offsets)))
        found = explanation.explain(model, self.support_, X, outputs, int(top))
        if not self._is_sphere():
            return found
        # R² − ‖φ(x) − centre‖² = 2 ⟨centre, φ(x)⟩ + R² − ‖centre‖² − K(x, x)
        offset = found.offset - self._diagonal(X)
        return replace(
            found, contribution=2 * found.contribution, rest=2 * found.rest, offset=offset
        )

    def _fitted(self) -> Expansion:
        if not hasattr(self, "_model"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self._model

    def _is_sphere(self) -> bool:
        return hasattr(self, "radius_")

    def _diagonal(self, X: Data) -> Floats:
        return bind(self._model.kernel, X, thread_count(self.n_jobs), exact=False).diagonal()

    def _squared_norms(self) -> Floats:
        model = self._model
        if not isinstance(model.kernel, Precomputed):
            return inner_products(model, model, thread_count(self.n_jobs))
        # The matrix is gone, but the dual objective is Σα − ½‖w‖², or −½‖w/C‖² in the ν forms.
        parts = getattr(getattr(self, "certificate_", None), "parts", ())
        if not parts:
            raise AttributeError(_not_recorded("the norm of w"))
        dual = np.array([part.dual_objective for part in parts])
        if hasattr(self, "nu"):
            return -2 * dual * self._prices**2
        return 2 * (abs(model.coefficients).sum(axis=0) - dual)

    def _class_numbers(self, y: Any, n_rows: int) -> Indices:
        if y is None or len(y := column_or_1d(y)) != n_rows:
            raise ValueError(f"Give y, with one label for each of the {n_rows} rows of X.")
        numbers = {label: at for at, label in enumerate(self.classes_.tolist())}
        try:
            return np.array([numbers[label] for label in y.tolist()])
        except KeyError as error:
            raise ValueError(
                f"y holds {error}, which the model does not know. Its classes are {list(numbers)}. "
                "Leave out the rows of any other."
            ) from None

    def _closest_contests(self, X: Data) -> Indices:
        """For each row, the pair in which its predicted class does worst."""
        scores, n_classes = self._model.scores(X, thread_count(self.n_jobs)), len(self.classes_)
        winners = voting.winners(scores, n_classes, break_ties=getattr(self, "break_ties", False))
        pair, sign = _contests(winners, n_classes)
        worst = (sign * np.take_along_axis(scores, pair, axis=1)).argmin(axis=1)
        return pair[np.arange(len(pair)), worst]


def check_output(output: int | None, n_outputs: int) -> int:
    """The number of a class pair or target. None will do where there is only one."""
    if output is None and n_outputs == 1:
        return 0
    if not isinstance(output, Integral) or not 0 <= output < n_outputs:
        raise ValueError(
            f"output must name a class pair or target, from 0 to {n_outputs - 1} in the order of "
            f"intercept_; got {output!r}."
        )
    return int(output)


def _contests(labels: Indices, n_classes: int) -> tuple[Indices, Floats]:
    """For each label against each other class: their pair, and the sign that favours the label."""
    first, second = voting.pairs(n_classes)
    pair, sign = np.zeros((n_classes, n_classes - 1), np.intp), np.ones((n_classes, n_classes - 1))
    pair[first, second - 1] = pair[second, first] = np.arange(len(first))
    sign[second, first] = -1
    return pair[labels], (-sign if n_classes == 2 else sign)[labels]


def _one_or_all(values: Floats) -> float | Floats:
    return float(values[0]) if len(values) == 1 else values


def _not_recorded(what: str) -> str:
    return f"This model was imported, and does not record {what}. Fit it on its data."
