"""The formulations of LinearSVC and LinearSVR, which are solved for w itself.

    minimize  ½‖w‖² or ‖w‖₁,  plus  C Σᵢ weightᵢ loss(yᵢ, wᵀxᵢ)

The intercept is the weight of a constant feature, so it is penalized too. These are the problems of
Fan, Chang, Hsieh, Wang and Lin (2008), "LIBLINEAR: a library for large linear classification".
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from maxmargin._types import Data, Floats, record
from maxmargin.formulations.data import Dataset, class_weights
from maxmargin.formulations.parameters import BOOLEAN, POSITIVE, Rule, one_of
from maxmargin.optim.losses import Box, CrammerSinger

_RULES = {
    "C": Rule(
        POSITIVE.accepts,
        f"{POSITIVE.description} (for a hard margin, use SVC or SVR with kernel='linear')",
    ),
    "dual": one_of("auto") | BOOLEAN,
    "fit_intercept": BOOLEAN,
    "intercept_scaling": POSITIVE,
}


class LinearTask(NamedTuple):
    """Problems that each minimize a penalty on w plus a loss, on the rows that have weight."""

    X: Data
    classes: np.ndarray | None
    #: The number of problems.
    problems: int
    #: Builds a problem's loss from its number. From a column of numbers, it builds one `Box` with a
    #: row for each problem.
    loss: Callable[[Any], Any]
    #: Whether the penalty is ‖w‖₁, and not ½‖w‖².
    is_l1: bool = False
    #: Whether the loss is that of Crammer and Singer, with a column of w for each class.
    is_joint: bool = False
    #: The formulation's objective is this many times that of its problems.
    objective_scale: float = 1.0


@record(kw_only=True)
class LinearFormulation(ABC):
    """A linear formulation with its parameters, which are named as its estimator names them."""

    #: The allowed values of its parameters, where they differ from the common `RULES`.
    rules: ClassVar[dict[str, Rule]]

    loss: str
    C: float = 1.0
    dual: bool | str = "auto"
    fit_intercept: bool = True
    intercept_scaling: float = 1

    @property
    def is_smooth(self) -> bool:
        """Whether the loss is squared, and so differentiable."""
        return self.loss.startswith("squared")

    @property
    def constant(self) -> float:
        """The value of the constant feature, or zero if there is none."""
        return float(self.intercept_scaling) if self.fit_intercept else 0.0

    @abstractmethod
    def check_combination(self) -> None:
        """Raise ValueError for a combination that scikit-learn refuses, or that has no solver."""

    @abstractmethod
    def task(self, data: Dataset) -> LinearTask:
        """Return the problems that this formulation poses on `data`."""

    def _refuse(self, penalty: str, loss: str, cure: str) -> None:
        raise ValueError(
            f"Unsupported set of arguments: penalty={penalty!r}, loss={loss!r}, "
            f"dual={self.dual!r}. {cure}"
        )


@record(kw_only=True)
class LinearClassification(LinearFormulation):
    """LinearSVC: one-vs-rest, or the joint multiclass problem of Crammer and Singer."""

    rules = _RULES | {
        "loss": one_of("hinge", "squared_hinge"),
        "multi_class": one_of("ovr", "crammer_singer"),
        "penalty": one_of("l1", "l2"),
    }

    penalty: str = "l2"
    loss: str = "squared_hinge"
    multi_class: str = "ovr"
    class_weight: dict[Any, float] | str | None = None

    @property
    def is_smooth(self) -> bool:
        return super().is_smooth and self.multi_class == "ovr"

    def check_combination(self) -> None:
        if self.multi_class != "ovr":
            return
        if self.penalty == "l1" and self.loss == "hinge":
            self._refuse(self.penalty, self.loss, "The L1 penalty needs loss='squared_hinge'.")
        if self.dual != "auto" and (self.penalty == "l1" if self.dual else self.loss == "hinge"):
            self._refuse(self.penalty, self.loss, "Use dual='auto'.")

    def task(self, data: Dataset) -> LinearTask:
        assert data.labels is not None
        X, y, cost = _weighted_rows(data, self.C)
        # A class without sample weight is a class without rows. But a bootstrap may leave only one,
        # and since the intercept is penalized, the problem of all classes still has a solution.
        totals = data.label_counts().totals
        totals = totals if np.count_nonzero(totals) > 1 else np.ones(len(data.labels))
        factors, present = class_weights(self.class_weight, data.labels, totals), totals > 0
        classes, factors, y = data.labels[present], factors[present], (present.cumsum() - 1)[y]
        binary, is_joint = len(classes) == 2, self.multi_class != "ovr"
        if is_joint and not binary:
            joint = CrammerSinger(y, cost * factors[y], len(classes))
            return LinearTask(X, classes, 1, lambda _: joint, is_joint=True)

        def against_the_rest(problem: Any) -> Box:
            own = y == problem + binary
            factor = np.where(own, factors[problem + binary], factors[0] if binary else 1.0)
            return Box.hinge(2.0 * own - 1, cost * factor, squared=self.is_smooth)

        if is_joint:
            # The two classes' weights are ±w / 2, which gives half the hinge's objective at 2 C.
            cost = 2 * cost
            return LinearTask(X, classes, 1, against_the_rest, objective_scale=0.5)
        problems = 1 if binary else len(classes)
        return LinearTask(X, classes, problems, against_the_rest, self.penalty == "l1")


@record(kw_only=True)
class LinearRegression(LinearFormulation):
    """LinearSVR: the ε-insensitive loss or its square, with the L2 penalty."""

    rules = _RULES | {"loss": one_of("epsilon_insensitive", "squared_epsilon_insensitive")}

    intercept_scaling: float = 1.0
    epsilon: float = 0.0
    loss: str = "epsilon_insensitive"

    def check_combination(self) -> None:
        if self.loss == "epsilon_insensitive" and not self.dual:
            self._refuse("l2", self.loss, "Use dual='auto'.")

    def task(self, data: Dataset) -> LinearTask:
        X, y, cost = _weighted_rows(data, self.C)

        def tube(problem: Any) -> Box:
            shape = (*np.shape(problem)[:1], -1)
            return Box.tube(
                y.reshape(shape), cost.reshape(shape), float(self.epsilon), squared=self.is_smooth
            )

        return LinearTask(X, None, 1, tube)


def _weighted_rows(data: Dataset, C: float) -> tuple[Data, Any, Floats]:
    """Return X, y and C × weight, without the rows whose weight is zero."""
    if data.weight.all():
        return data.X, data.y, float(C) * data.weight
    rows = np.flatnonzero(data.weight)
    return data.X[rows], data.y[rows], float(C) * data.weight[rows]
