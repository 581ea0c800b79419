"""Decision rules, which turn an expansion's scores into targets, classes, or inlier labels."""

from __future__ import annotations

import math
from dataclasses import field
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp

from maxmargin import _blas
from maxmargin._types import Data, Floats, Indices, record
from maxmargin.kernels import Linear
from maxmargin.model import pairwise_coupling, voting
from maxmargin.model.expansion import Expansion
from maxmargin.model.voting import Conventions
from maxmargin.tiles.interface import overflow
from maxmargin.tiles.linear import centered, moved


@record(eq=False)
class DecisionRule:
    """Base of the rules that turn scores into predictions. By default it returns the scores."""

    #: How far a decision value moves when the expansion's sum moves by 1.
    factor: ClassVar[int] = 1

    def decision(self, expansion: Expansion, X: Data, threads: int) -> Floats:
        """Return the decision values, as a vector if the model has one output."""
        scores = expansion.scores(X, threads)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, expansion: Expansion, X: Data, threads: int) -> np.ndarray:
        return self.decision(expansion, X, threads)

    def dual_coef(self, coefficients: sp.csc_array) -> Floats:
        """Convert coefficients with a column for each output to LIBSVM's dense layout."""
        count, outputs = coefficients.shape
        dual_coef, starts = np.zeros((outputs, count)), coefficients.indptr
        places = coefficients.indices
        if outputs > 1:
            places = places + (count * np.arange(outputs)).repeat(starts[1:] - starts[:-1])
        dual_coef.ravel()[places] = coefficients.data
        return dual_coef

    def coefficients(self, dual_coef: Floats) -> sp.csc_array:
        """Convert LIBSVM's layout to a sparse column for each output. This inverts `dual_coef`."""
        return sp.csc_array(dual_coef.T)


@record(eq=False)
class Targets(DecisionRule):
    """The decision rule of regression: each output predicts a target."""


@record(eq=False)
class Vote(DecisionRule):
    """The decision rule of classification: a one-vs-one vote.

    Each output is a pair of classes, in the order that `voting` defines.
    """

    classes: np.ndarray
    #: The factor on each class's weight in training.
    class_weights: Floats
    #: The number of centers in each class, where the centers are listed class by class. None if
    #: every pair uses all centers, and then `dual_coef` has a row for each pair.
    counts: Indices | None
    #: Platt scaling's A for each pair, in LIBSVM's convention. Empty without probabilities.
    slopes: Floats = field(default_factory=lambda: np.empty(0))
    #: Platt scaling's B for each pair, likewise.
    shifts: Floats = field(default_factory=lambda: np.empty(0))
    break_ties: bool = False
    #: Whether `decision` has a column for each pair, and not for each class.
    pairwise: bool = False
    #: For an imported model, how the library that trained it voted and coupled probabilities.
    conventions: Conventions | None = None
    #: Whether `predict` gives the class of the highest probability, and not the vote's winner.
    predicts_likeliest: bool = False

    @property
    def makes_winner_likeliest(self) -> bool:
        """Whether the probabilities are adjusted so that the vote's winner is the likeliest class.

        That is so in stored models of release 0.1.0, whose sigmoids all have B = 0.
        """
        return self.conventions is None and not (
            self.predicts_likeliest or np.count_nonzero(self.shifts)
        )

    @property
    def thresholds(self) -> Floats | float:
        """The score at which each pair's two classes tie."""
        if not self.predicts_likeliest:
            return 0.0
        slopes = self.slopes if len(self.classes) == 2 else -self.slopes
        return np.divide(self.shifts, slopes, out=np.zeros(len(slopes)), where=slopes != 0)

    def decision(self, expansion: Expansion, X: Data, threads: int) -> Floats:
        n_classes = len(self.classes)
        if n_classes == 2 or self.pairwise:
            return super().decision(expansion, X, threads)
        result = np.empty((X.shape[0], n_classes))
        for part, batch in expansion.batches(X):
            scores = expansion.batch_scores(batch, threads)
            result[part] = voting.one_against_rest(scores, n_classes)
        return result

    def predict(self, expansion: Expansion, X: Data, threads: int) -> np.ndarray:
        n_classes = len(self.classes)
        if self.predicts_likeliest:
            return self.classes[self.probabilities(expansion, X, threads).argmax(axis=1)]
        if self.conventions is None or self.break_ties:
            chosen = voting.classify(expansion, X, n_classes, threads, break_ties=self.break_ties)
            return self.classes[chosen]
        order = self.conventions.order
        reordered = expansion.cached(order, lambda: voting.reordered(expansion, order))
        chosen = voting.classify(reordered, X, n_classes, threads, break_ties=False)
        return self.classes[np.array(order)[chosen]]

    def probabilities(self, expansion: Expansion, X: Data, threads: int) -> Floats:
        n_classes = len(self.classes)
        result = np.empty((X.shape[0], n_classes))
        for part, batch in expansion.batches(X, outputs=2 * n_classes**2):
            result[part] = self._coupled(expansion.batch_scores(batch, threads), threads)
        return result

    def log_odds(self, expansion: Expansion, X: Data, threads: int) -> Floats:
        """Return the second class's log-odds, or with more classes each one's log-probability."""
        if len(self.classes) > 2:
            return np.log(self.probabilities(expansion, X, threads))
        scores = expansion.scores(X, threads)
        return pairwise_coupling.platt_exponents(scores, self.slopes, self.shifts, 2)[:, 0]

    def _coupled(self, scores: Floats, threads: int) -> Floats:
        """Return class probabilities from the pairs' scores, by Platt scaling and coupling."""
        n_classes = len(self.classes)
        if self.conventions is not None:
            return pairwise_coupling.libsvm_probabilities(
                scores, self.slopes, self.shifts, self.conventions
            )
        coupled = pairwise_coupling.class_probabilities(
            scores, self.slopes, self.shifts, n_classes, threads
        )
        if not self.makes_winner_likeliest:
            return coupled
        winners = voting.winners(scores, n_classes, break_ties=self.break_ties)
        return pairwise_coupling.make_likeliest(coupled, winners)

    def dual_coef(self, coefficients: sp.csc_array) -> Floats:
        if self.counts is None or len(self.counts) == 2:
            return super().dual_coef(coefficients)
        return voting.by_other_class(coefficients, self.counts)

    def coefficients(self, dual_coef: Floats) -> sp.csc_array:
        if self.counts is None:
            return super().coefficients(dual_coef)
        return voting.by_pair(dual_coef, self.counts)


@record(eq=False, kw_only=True)
class Region(DecisionRule):
    """The decision rule of novelty detection: a row is an inlier where the score is positive."""

    #: Whether a score of exactly zero is an inlier's. In LIBSVM and scikit-learn it is not.
    holds_boundary: bool = True

    def predict(self, expansion: Expansion, X: Data, threads: int) -> np.ndarray:
        scores = self.decision(expansion, X, threads)
        return np.where(scores >= 0 if self.holds_boundary else scores > 0, 1, -1)

    def level(self, expansion: Expansion) -> Floats:
        """Return scikit-learn's ``offset_``, which `score_samples` adds to `decision`."""
        return -expansion.intercepts


@record(eq=False)
class Sphere(Region):
    """The decision rule of SVDD: a row is an inlier within a sphere in feature space.

    The sphere's center is c = Σⱼ αⱼ φ(xⱼ), from the expansion's coefficients, and the expansion's
    intercept is R² − ‖c‖². See Tax and Duin (2004), "Support Vector Data Description".
    """

    factor = 2
    squared_radius: float

    @property
    def radius(self) -> float:
        return math.sqrt(max(self.squared_radius, 0.0))

    def level(self, expansion: Expansion) -> Floats:
        return np.array([-self.squared_radius])

    def decision(self, expansion: Expansion, X: Data, threads: int) -> Floats:
        """Return R² minus each row's squared distance from the sphere's center."""
        if isinstance(expansion.kernel, Linear):
            return self.squared_radius - _squared_distances(expansion, X)
        scores = expansion.scores(X, threads)[:, 0]
        return self.from_scores(expansion, scores, expansion.diagonal(X, threads))

    def from_scores(self, expansion: Expansion, scores: Any, diagonal: Any) -> Any:
        """Return the decision values for the expansion's `scores` and the `diagonal` K(x, x).

        R² − ‖φ(x) − c‖² = 2 ⟨c, φ(x)⟩ + (R² − ‖c‖²) − K(x, x), and a score has the intercept once.
        The arguments may be arrays or the tensors of an ONNX graph.
        """
        return self.factor * scores - expansion.intercepts - diagonal


def linear_center(expansion: Expansion) -> tuple[Floats, Floats]:
    """Return an origin among a linear SVDD's support vectors, and its center relative to that."""
    vectors, origin = centered(expansion.centers)
    with _blas.one_thread(vectors.size, numpy_only=True):
        return origin, vectors.T @ expansion.coefficients.toarray()[:, 0]


def _squared_distances(expansion: Expansion, X: Data) -> Floats:
    """Return each row's squared distance from the center of a linear SVDD.

    The rows are first moved to a nearby origin, since features far from zero would cancel in ‖x‖² −
    2⟨x, c⟩ + ‖c‖².
    """
    origin, center = linear_center(expansion)
    distances = np.empty(X.shape[0])
    for part, batch in expansion.batches(X):
        rows = moved(batch, origin)
        if sp.issparse(rows):
            distances[part] = (rows * rows).sum(axis=1) - 2 * (rows @ center) + center @ center
        else:
            distances[part] = np.einsum("ik,ik->i", rows - center, rows - center)
    if not np.isfinite(distances).all():
        raise overflow()
    return distances
