"""What the estimators that keep w have in common: packing the data, and solving side by side."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.extmath import safe_sparse_dot
from sklearn.utils.validation import check_is_fitted

from maxmargin import _blas
from maxmargin._types import Data, Floats
from maxmargin.estimators.validation import check_features, is_collection
from maxmargin.machines.parameters import BOOLEAN, POSITIVE, Rule, one_of
from maxmargin.solver.certificate import combine
from maxmargin.solver.control import Control
from maxmargin.solver.linear.design import Design
from maxmargin.solver.linear.solve import LinearSolution
from maxmargin.training.running import controlled, side_by_side, thread_count

LINEAR_RULES = {
    "C": Rule(
        POSITIVE.accepts,
        f"{POSITIVE.description} (for a hard margin, use SVC or SVR with kernel='linear')",
    ),
    "dual": one_of("auto") | BOOLEAN,
    "fit_intercept": BOOLEAN,
    "intercept_scaling": POSITIVE,
}

#: On less data than this, threads would only queue for the interpreter.
_LEAST_PARALLEL_WORK = 100_000
#: A column is named as the cause of a stall if its typical size is over this.
_LARGE_FEATURE = 1e4


class LinearMachine(BaseEstimator):
    """A model X coef_ᵀ + intercept_, whose intercept is the weight of a constant feature."""

    fit_intercept: bool
    intercept_scaling: float
    n_jobs: int | None
    random_state: Any
    coef_: Any
    intercept_: Any

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _solve(
        self,
        X: Data,
        solve: Callable[[Design, Any, Control, int], LinearSolution],
        loss_of: Callable[[int], Any],
        problems: int = 1,
    ) -> str:
        """Set the fitted attributes, from each problem in turn. Returns advice for a stall."""
        threads = thread_count(self.n_jobs)
        constant = float(self.intercept_scaling) if self.fit_intercept else 0.0
        random = check_random_state(0 if self.random_state is None else self.random_state)
        seed = int(random.randint(2**31 - 1))
        with controlled(self) as control:
            design = Design.with_constant(X, constant, threads)
            sizes = design.column_norms / np.sqrt(design.n_rows)
            if not sizes.max() < 1e140:
                raise ValueError(
                    "X or intercept_scaling holds values so large that their squares overflow "
                    "float64. Scale the features, for example with StandardScaler."
                )
            lanes = min(threads, problems) if design.product_work >= _LEAST_PARALLEL_WORK else 1
            design.threads = threads // lanes
            solutions = side_by_side(
                lambda k: solve(design, loss_of(k), control, seed), range(problems), lanes, control
            )

        certificate = combine([solution.certificate for solution in solutions])
        if not np.isfinite(certificate.primal_objective):
            raise ValueError("The objective overflows float64. Lower C, or scale the data.")
        weights = np.vstack([solution.w.T for solution in solutions])
        self.coef_ = np.ascontiguousarray(weights[:, : X.shape[1]])
        self.intercept_ = constant * weights[:, -1] if constant else 0.0
        self.n_iter_ = max(solution.iterations for solution in solutions)
        self.certificate_ = certificate
        return self._stall_advice(sizes[: X.shape[1]])

    def _stall_advice(self, sizes: Floats) -> str:
        large = np.flatnonzero(sizes > _LARGE_FEATURE)
        names = getattr(self, "feature_names_in_", range(len(sizes)))
        worst = large[np.argsort(-sizes[large])][:5]
        listed = ", ".join(f"feature {names[j]!r} (about {sizes[j]:.0e})" for j in worst)
        return f"Centre and scale {listed}, or raise tol." if listed else ""

    def _scores(self, X: Any) -> Floats:
        check_is_fitted(self, "coef_")
        X = check_features(self, X.compute() if is_collection(X) else X, reset=False)
        if sp.issparse(X) or sp.issparse(self.coef_):
            return safe_sparse_dot(X, self.coef_.T, dense_output=True) + self.intercept_
        return _blas.product(X, self.coef_.T, thread_count(self.n_jobs)) + self.intercept_


def rows_that_count(weights: Floats, *arrays: Any) -> tuple[Any, ...]:
    """The weights and the arrays, without the rows that weigh nothing."""
    if weights.all():
        return weights, *arrays
    rows = np.flatnonzero(weights)
    return weights[rows], *(array[rows] for array in arrays)


def refuse_combination(penalty: str, loss: str, dual: bool | str, cure: str) -> None:
    raise ValueError(
        f"Unsupported set of arguments: penalty={penalty!r}, loss={loss!r}, dual={dual!r}. {cure}"
    )
