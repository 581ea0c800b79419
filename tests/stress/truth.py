"""A model's true scores, KKT violation and duality gap on a hostile problem."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tests import extended, oracle

#: A score may be off by this fraction of the sizes of its terms.
SCORE_ERROR = 1e-9


class Shortfall(NamedTuple):
    """How far a model truly is from the optimum."""

    violation: float
    #: The violation of the intercept alone.
    misplacement: float
    dual: float
    gap: float
    #: The gap once ν-regression has the tube that suits its function best.
    least_gap: float
    #: Of a novelty detector: an upper bound on the optimum that no misplaced intercept loosens.
    highest: float
    #: The sizes of the terms of ‖w‖².
    terms: float

    def relative(self, gap):
        return gap / max(abs(self.dual), abs(self.dual + gap)) if gap > 0 else 0.0


class Truth:
    """A fitted model's function, and how far it is from the optimum."""

    def __init__(self, case, model):
        self.case, self.model = case, model
        # Where the origin is free, the linear kernel's sums would cancel beyond any precision.
        self.beta = oracle.dense(model.dual_coef_)[0].astype(extended.Extended)
        is_free = case.name == "SVDD" or abs(self.beta.sum()) <= 1e-9 * abs(self.beta).sum()
        self.moves = case.family == "linear" and is_free
        self.origin = np.quantile(case.X, 0.5, axis=0, method="lower") * self.moves
        self.vectors = self._moved(case.X[model.support_])
        self.intercept = extended.Extended(model.intercept_[0])
        #: The size of the terms that the move takes out of a score.
        self.moved_size = 0.0
        if self.moves and case.name == "SVDD":
            self.intercept = -model.offset_[0] - ((self.beta @ self.vectors) ** 2).sum()
        elif self.moves:
            w = oracle.dense(model.coef_)[0, : len(self.origin)].astype(extended.Extended)
            self.intercept, self.moved_size = (
                self.intercept + w @ self.origin,
                abs(w) @ abs(self.origin),
            )

    def _moved(self, X):
        return X.astype(extended.Extended) - self.origin if self.moves else X

    def _kernel(self, A, B):
        if not len(B):  # a constant has no support vectors
            return np.zeros((len(A), 0))
        return A @ B.T if self.moves else self.case.truth.formula(A, B)

    def _diagonal(self, A):
        if self.case.matrix is not None:  # its values are exact, and a new row has no K(x, x)
            return np.zeros(len(A))
        return extended.diagonal(self._kernel, A) if len(A) else np.zeros(0)

    def _sums(self, X):
        """Kβ. The terms of a linear kernel's w cancel, so they are summed as fractions."""
        if self.case.family != "linear":
            return self._kernel(X, self.vectors) @ self.beta
        beta, w = [Fraction(float(each)) for each in self.beta], []
        for column, origin in zip(self.case.X[self.model.support_].T, self.origin, strict=True):
            exact = sum(b * Fraction(x) for b, x in zip(beta, column, strict=True))
            exact -= sum(beta) * Fraction(origin)
            w.append(extended.Extended(float(exact)) + float(exact - Fraction(float(exact))))
        return X @ np.array(w)

    def scores(self, X):
        """The true scores, and the errors that float64 may leave in them."""
        X = self._moved(X)
        K, own = self._kernel(X, self.vectors), self._diagonal(X)
        sizes = abs(K) + np.sqrt(abs(np.outer(own, self._diagonal(self.vectors))))
        sizes += self.case.family in ("sigmoid", "indefinite")  # these may vanish on the diagonal
        # As documented, a stretched feature is off by a rounding of its own size.
        sizes += 4e-16 / SCORE_ERROR * self.case.truth.steepness * abs(X[:, :1])
        values, size = K @ self.beta, sizes @ abs(self.beta) + abs(self.intercept)
        if self.case.name == "SVDD":
            values, size = 2 * values - own, 2 * size + abs(own) + abs(self.model.offset_[0])
        return values + self.intercept, SCORE_ERROR * size + 1e-14 * self.moved_size + 1e-300

    def shortfall(self):
        case, X = self.case, self._moved(self.case.X)
        diagonal = np.diag(self._diagonal(X)) if case.name == "SVDD" else np.empty((len(X), 0))
        dual = oracle.dual_of(case.name, case.params, diagonal, case.y, case.weight)
        rescaled = case.name in ("NuSVC", "SVDD")
        scale = dual.b[-1] / abs(self.beta).sum() if rescaled else 1.0
        beta = np.zeros(len(X), extended.Extended)
        beta[self.model.support_] = scale * self.beta
        alpha = np.maximum(dual.sign * beta[dual.row], 0)
        assert (alpha <= dual.bound * (1 + 1e-12)).all(), "outside the box"
        assert abs(dual.sign @ alpha - dual.b[0]) <= 1e-9 * (alpha.sum() + dual.b[-1]), "the sum"

        sums = scale * self._sums(X)
        # A shift of the targets changes nothing, and a large one would cost digits here too.
        middle = float(self.intercept) * case.name.endswith("SVR")
        gain = dual.linear.astype(extended.Extended)
        if case.name.endswith("SVR"):
            gain = dual.sign * (case.y.astype(extended.Extended) - middle)[dual.row] - 0.1 * (
                case.name == "SVR"
            )
        smoothing = case.params.get("smoothing", 0)
        ridged = smoothing * alpha / dual.bound
        slope = dual.sign * (gain - ridged) - sums[dual.row]
        spread = {"NuSVC": -scale, "NuSVR": getattr(self.model, "epsilon_", 0)}.get(case.name, 0)
        offsets = (
            scale * (self.intercept - middle) / (1 + (case.name == "SVDD")) + dual.sign * spread
        )

        below, above = alpha < dual.bound * (1 - 1e-12), alpha > 0
        up, down = np.where(dual.sign > 0, below, above), np.where(dual.sign > 0, above, below)
        groups = [dual.sign > 0, dual.sign < 0] if len(dual.b) == 2 else [True]
        violation = max(
            slope[up & group].max(initial=-np.inf) - slope[down & group].min(initial=np.inf)
            for group in groups
        )
        excess = slope - offsets
        misplacement = max(excess[up].max(initial=0), -excess[down].min(initial=0))

        def gap(widening):
            """Once the tube of ν-regression is so much wider."""
            errors = dual.sign * excess + ridged - widening
            unspent = (spread + widening) * (dual.b[-1] - alpha.sum()) * (case.name == "NuSVR")
            losses = dual.bound * oracle.huber(errors, smoothing)
            return (losses - alpha * (errors - ridged / 2)).sum() + unspent

        def gap_at_best_offset():
            """The best intercept has a row on the boundary."""
            moved = excess - excess[:, None]
            return (dual.bound * np.maximum(moved, 0) - alpha * moved).sum(axis=1).min()

        # The best tube has a row on its edge, or no width.
        widenings = np.maximum(dual.sign * excess, -spread) if case.name == "NuSVR" else [0]
        unit = scale if case.name == "NuSVC" else 1.0
        objective = (gain - ridged / 2) @ alpha - beta @ sums / 2
        highest = 0.0 if case.name == "OneClassSVM" else np.inf  # w = 0 is feasible there
        if case.name == "SVDD":
            highest = objective + gap_at_best_offset()
        lengths = np.sqrt(abs(self._diagonal(self.vectors)))
        return Shortfall(
            violation / unit,
            misplacement / unit,
            dual=objective,
            gap=gap(0),
            least_gap=min(map(gap, widenings)),
            highest=highest,
            terms=(scale * abs(self.beta) @ lengths) ** 2,
        )
