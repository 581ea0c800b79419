"""The report of how closely a compressed model matches the one that it came from."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import scipy
import scipy.sparse as sp

from maxmargin import _blas
from maxmargin._arrays import as_native, dense
from maxmargin._idioms import public
from maxmargin._native import linear as native
from maxmargin._types import Data, Floats, Indices, record
from maxmargin.kernels import Kernel
from maxmargin.model.decision_rules import DecisionRule, Sphere, Vote
from maxmargin.model.expansion import Expansion
from maxmargin.optim.certificate import Certificate
from maxmargin.optim.control import Profile
from maxmargin.optim.design import CompressedRows, Design
from maxmargin.optim.paths import Plan

Rule = TypeVar("Rule", bound=DecisionRule, covariant=True)

#: Up to this many outputs, reading X once in its own type beats converting it for BLAS.
_FEW_OUTPUTS = 4


@public
@dataclass(frozen=True, eq=False)
class Compression:
    """How closely the model g that `compress` returned matches the model f that it was given.

    For any x whatever, an output's score moves by at most ``distance * sqrt(K(x, x)) +
    abs(intercept_change)``, and an `SVDD`'s by twice the first term. Expect that to be loose.

    Attributes
    ----------
    n_support : int
        The number of f's support vectors.
    n_centers : int
        The number of g's centers.
    n_held_out : int
        The number of rows that g was not fitted to, on which the next two are measured.
    agreement : float
        The fraction of the rows that f assigns to a class which g assigns to it too, for the worst
        class. A detector's classes are its outliers and its inliers. For a class with few rows it
        is estimated from their margins too. For regression, the R² of g's predictions as a
        forecast of f's, for the worst target.
    error : float
        The root mean square of the difference between their scores, over all outputs.
    distance : ndarray of shape (n_outputs,)
        ‖f − g‖ in the kernel's Hilbert space, without the intercepts, rounded up.
    intercept_change : ndarray of shape (n_outputs,)
        g's intercept minus f's.
    """

    n_support: int
    n_centers: int
    n_held_out: int
    agreement: float
    error: float
    distance: Floats
    intercept_change: Floats


class Schema(NamedTuple):
    """The number and names of a model's input columns. Samples such as strings have neither."""

    width: int | None = None
    names: np.ndarray | None = None


class LibsvmExtras(NamedTuple):
    """What a LIBSVM model file holds beyond the model's function, kept to be written back."""

    #: A novelty detector's ten score thresholds for ``svm-predict -b 1``.
    density_marks: Floats | None = None
    #: A regression's ``probA``: the scale of the Laplace distribution of its errors.
    noise_scale: float | None = None
    #: Whether column j is the feature index j, and not j + 1.
    zero_based: bool = False


_NO_EXTRAS = LibsvmExtras()


@record()
class Diagnostics:
    """A record of how the fit went. It is not part of the model, so files and pickles omit it."""

    profile: Profile = field(default_factory=Profile)
    plan: Plan | None = None
    #: What to try, if the fit stalled and its cause is known.
    stall_advice: str = ""
    #: The size of the subsample, if `max_time` allowed only a subsample to be fitted.
    sample_rows: int = 0
    #: If the solver converged but `max_time` cut another step short, that step's name.
    cut_step: str = ""


_NO_DIAGNOSTICS = Diagnostics()


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedModel(Generic[Rule]):
    """A fitted kernel model. An output is one of its functions: a class pair, or a target.

    It predicts by `expansion` and `decision_rule` alone. The other fields record how it was
    trained, and are NaN if another library did that.
    """

    expansion: Expansion
    decision_rule: Rule
    schema: Schema
    #: The number that ``gamma="scale"`` or "auto" resolved to.
    gamma: float
    #: The shape of the training data.
    shape: tuple[int, ...]
    #: An index for each center: that of its training row, or its own position in a reduced set.
    support: Indices
    #: Each center's weight in training. Its multiplier's bound is this times the effective C.
    weights: Floats
    #: Each output's C, as given or as ν implies it.
    effective_Cs: Floats
    #: Each output's ε, the half-width of the regression tube.
    epsilons: Floats
    #: The slack up to which the loss was quadratic.
    smoothing: float = 0.0
    #: What was added to a detector's intercept after the fit, to set its rate of false alarms.
    intercept_shift: float = 0.0
    iterations: Indices
    #: None if another library trained it.
    certificate: Certificate | None
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    #: Whether this is a reduced-set model, whose coefficients are not Lagrange multipliers.
    on_centers: bool = False
    compression: Compression | None = None
    libsvm: LibsvmExtras = _NO_EXTRAS

    @classmethod
    def on_basis(cls, expansion: Expansion, decision_rule: Any, **fields: Any) -> FittedModel[Any]:
        """Build a reduced-set model, whose centers are not training rows with multipliers."""
        count = expansion.centers.shape[0]
        return cls(
            expansion=expansion,
            decision_rule=decision_rule,
            support=np.arange(count),
            weights=np.full(count, np.nan),
            on_centers=True,
            **fields,
        )

    @classmethod
    def imported(
        cls,
        expansion: Expansion,
        decision_rule: Any,
        *,
        gamma: float,
        shape: tuple[int, ...],
        support: Indices,
    ) -> FittedModel[Any]:
        """Build a model that another library trained, with NaN for what is not known of its fit."""
        unknown = np.full(len(expansion.intercepts), np.nan)
        return cls(
            expansion=expansion,
            decision_rule=decision_rule,
            schema=Schema(shape[1] if len(shape) > 1 else None),
            gamma=gamma,
            shape=shape,
            support=support,
            weights=np.full(len(support), np.nan),
            effective_Cs=unknown,
            epsilons=unknown,
            iterations=np.zeros(len(unknown), dtype=int),
            certificate=None,
        )

    @property
    def kernel(self) -> Kernel:
        return self.expansion.kernel

    @property
    def classes(self) -> np.ndarray | None:
        return getattr(self.decision_rule, "classes", None)

    def with_intercept_shift(self, shift: float) -> FittedModel[Rule]:
        """Return the model whose intercept is the solver's plus `shift`."""
        if shift == self.intercept_shift:
            return self
        intercepts = self.expansion.intercepts - self.intercept_shift + shift
        expansion = replace(self.expansion, intercepts=intercepts)
        return replace(self, expansion=expansion, intercept_shift=shift)

    def decision_tolerance(self, tol: float) -> float:
        """Convert the solver's `tol` to the units of the decision values.

        SVDD is solved in the scale of the one-class SVM, and its coefficients are then scaled by C.
        """
        if not isinstance(self.decision_rule, Sphere):
            return tol
        return tol * float(np.nan_to_num(Sphere.factor * self.effective_Cs[0], nan=1.0))

    def dual_coef(self) -> Floats:
        """Return the coefficients as LIBSVM and scikit-learn lay them out."""
        return self.decision_rule.dual_coef(self.expansion.coefficients)

    def decision(self, X: Data, threads: int) -> Floats:
        return self.decision_rule.decision(self.expansion, X, threads)

    def predict(self, X: Data, threads: int) -> np.ndarray:
        return self.decision_rule.predict(self.expansion, X, threads)

    @property
    def has_probabilities(self) -> bool:
        return isinstance(self.decision_rule, Vote) and len(self.decision_rule.slopes) > 0

    @property
    def predicts_likeliest(self) -> bool:
        return isinstance(self.decision_rule, Vote) and self.decision_rule.predicts_likeliest

    @property
    def score_factors(self) -> Floats:
        """Each output's factor from its score to its log-odds, if those decide. Otherwise 1."""
        if isinstance(self.decision_rule, Vote) and self.predicts_likeliest:
            return -self.decision_rule.slopes
        return np.ones(len(self.expansion.intercepts))

    def probabilities(self, X: Data, threads: int) -> Floats:
        assert isinstance(self.decision_rule, Vote)
        return self.decision_rule.probabilities(self.expansion, X, threads)

    def deciding_scores(self, X: Data, threads: int) -> Floats:
        """Return the scores that agree with `predict`: `Vote.log_odds`, or else `decision`."""
        if isinstance(self.decision_rule, Vote) and self.predicts_likeliest:
            return self.decision_rule.log_odds(self.expansion, X, threads)
        return self.decision(X, threads)


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearModel:
    """A fitted linear model X coefᵀ + intercept, which keeps no multipliers.

    For regression, `classes` is None and `coef` is a vector.
    """

    coef: Data
    #: An array, or 0.0 if none was fitted.
    intercept: Any
    classes: np.ndarray | None
    schema: Schema
    iterations: int
    certificate: Certificate | None
    diagnostics: Diagnostics = _NO_DIAGNOSTICS
    #: A calibrated classifier's slope, and its shift for each class. The probabilities are
    #: softmax(slope × scores + shifts), where two classes have the scores 0 and f.
    softmax: tuple[float, Floats] | None = None

    @property
    def has_probabilities(self) -> bool:
        return self.softmax is not None

    predicts_likeliest = has_probabilities

    @property
    def score_factors(self) -> Floats:
        """Each output's factor from its score to its logit, if those decide. Otherwise 1."""
        n_outputs = self.coef.shape[0] if self.coef.ndim == 2 else 1
        return np.full(n_outputs, self.softmax[0] if self.softmax else 1.0)

    def logits(self, scores: Any) -> Any:
        """Calibrate an array or ONNX tensor of scores. Two classes give the second's log-odds."""
        if self.softmax is None:
            return scores
        slope, shifts = self.softmax
        return scores * float(slope) + (np.diff(shifts) if len(shifts) == 2 else shifts)

    def deciding_scores(self, X: Data, threads: int) -> Floats:
        """Return the scores that agree with `predict`: the logits, or else `decision`."""
        return self.logits(self.decision(X, threads))

    def probabilities(self, X: Data, threads: int) -> Floats:
        logits = self.deciding_scores(X, threads)
        logits = np.column_stack([np.zeros(len(logits)), logits]) if logits.ndim == 1 else logits
        return scipy.special.softmax(logits, axis=1)

    def decision(self, X: Data, threads: int) -> Floats:
        """Return a score for each row and class, or one per row for two classes or regression."""
        if sp.issparse(X) or sp.issparse(self.coef):
            w = self.coef.T
            product = dense(X @ w) if sp.issparse(w) else _sparse_times(X, w, threads)
            scores = product + self.intercept
        elif self.coef.size <= _FEW_OUTPUTS * X.shape[1]:
            X, coef = as_native(X, "F" if X.flags.fnc else "C"), self.coef.reshape(-1, X.shape[1])
            native.dense_scores(X, coef, scores := np.empty((len(X), len(coef))), threads)
            scores += self.intercept
        else:
            X = np.asarray(X, np.float64, "F" if X.flags.fnc else "C")
            scores = _blas.product(X, self.coef.T, threads) + self.intercept
        return scores[:, 0] if scores.shape[1:] == (1,) else scores

    def predict(self, X: Data, threads: int) -> np.ndarray:
        scores = self.deciding_scores(X, threads)
        if self.classes is None:
            return scores
        return self.classes[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(1)]


def _sparse_times(X: Data, w: Floats, threads: int) -> Floats:
    """Return X w for a CSR matrix X. A w in the wrong order is copied only where X needs it."""
    X = X.tocsr()
    shape, columns = X.shape, X.indices
    if not w.flags.c_contiguous and 0 < X.nnz < len(w):
        shape, columns, w = (shape[0], X.nnz), np.arange(X.nnz), w[columns[: X.nnz]]
    rows = CompressedRows(shape, X.data.astype(float, copy=False), columns, X.indptr)
    return Design(rows, threads).times(w.astype(float, copy=False))


#: The result of any fit.
Model = FittedModel[Any] | LinearModel
