"""The kinds of model that an automatic fit chooses among, and the settings of each.

Each kernel model has a smoothed loss, and so is close to a Gaussian process: its C follows from the
ridge, the ratio of the noise's variance to the kernel's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from maxmargin import _blas
from maxmargin._arrays import dense, row_squares, sample_of, stored_values
from maxmargin._types import Data, Indices
from maxmargin.kernels import RBF, Kernel, Laplacian, Linear, OnColumns, Tanimoto
from maxmargin.kernels.widths import scaled_gamma, weighted_variance
from maxmargin.runtime.settings import EstimatorSpec
from maxmargin.tables.encode.columns import CategoricalColumn
from maxmargin.tables.encode.encoding import TableEncoding, Warp
from maxmargin.tables.encode.times import DateColumn, TimeColumn
from maxmargin.tables.encode.words import WordsColumn
from maxmargin.tables.examples import Examples
from maxmargin.training.ard.learner import GAUSSIAN, LAPLACIAN, LearnedKernel, Learner

#: From this many features, all numbers or words, the rows may be pixels, embeddings or text.
_LEAST_WIDE = 64
#: No more features than this get a scale each.
_MOST_SCALES = 1000
#: The same limit for a sparse matrix, which the warps would make dense, and for fingerprints.
_MOST_SPARSE_SCALES = 500
#: From this many features, scales are not even tried if the features are one signal.
_LEAST_SIGNAL_WIDTH = 128
#: The rows on which that is judged.
_SIGNAL_ROWS = 500
#: In one signal, the variance is spread over at least this fraction of the features.
_EVEN_FRACTION = 1 / 8
#: There are also this many such features for each independent direction.
_REDUNDANCY = 3
#: A flag that fewer than this fraction of the rows have enters linearly. A batch holds too few of
#: them to learn its scale, and it would slow every kernel value.
_RARE_FRACTION = 0.01
#: The pieces of a warp.
_PIECES = 12
#: Sines and cosines are rounded to this many decimals for learning. Two Mondays' sines differ by
#: rounding error, and a warp with a knot at each would turn that error into a step.
_CYCLIC_DECIMALS = 6

#: A classifier's smoothing. At 2 the loss is Zhang's modified Huber loss, whose minimizer is
#: 2p − 1. The hinge's is ±1, which says nothing of how likely the class is.
_CLASS_SMOOTHING = 2.0
#: A regression's smoothing, in standard deviations of the noise. Larger errors cost only linearly.
_SMOOTHING = 2.0
#: Its ε, in the same unit. It saves a few support vectors, and costs no accuracy.
_EPSILON = 0.15
#: The ε of the plain ε-insensitive loss, in the same unit.
_PLAIN_EPSILON = 0.3
#: The first ridge of a kernel that was not learned.
_FIRST_RIDGE = 0.05
#: The first guess at a regression's noise there, as a fraction of the target's variance.
_FIRST_NOISE = 0.1
#: A step multiplies C by this.
_C_STEP = 3.0
#: A step multiplies γ by this.
_GAMMA_STEP = 2.0


class Setting(NamedTuple):
    """A point near a candidate's first guess, in steps from it."""

    C: int = 0
    gamma: int = 0
    #: Whether a regression has the plain ε-insensitive loss, which suits errors with heavy tails.
    is_plain: bool = False


class Summand(NamedTuple):
    """One summand of a kernel, on some features or on all."""

    variance: float
    kind: Callable[..., Kernel]
    gamma: Any = None
    columns: Indices | None = None

    def kernel(self, gamma_factor: float) -> Kernel:
        arguments = [] if self.gamma is None else [self.gamma * gamma_factor]
        kernel = self.kind(*arguments)
        kernel = kernel if self.columns is None else OnColumns(kernel, self.columns.tolist())
        return kernel if self.variance == 1 else self.variance * kernel


@dataclass(frozen=True)
class Candidate:
    """A kind of model, with a first guess at its parameters."""

    is_classifier: bool
    #: The summands of its kernel. A linear model has none.
    terms: tuple[Summand, ...]
    #: For a row of weight 1.
    ridge: float
    #: The variance of a regression's errors.
    noise: float = _FIRST_NOISE
    warps: tuple[Warp, ...] = ()

    @property
    def is_learned(self) -> bool:
        return any(np.ndim(term.gamma) for term in self.terms)

    def neighbors(self, setting: Setting) -> Iterator[Setting]:
        """Yield the settings that are one step away, the likeliest to be better first."""
        yield from (setting._replace(C=setting.C + step) for step in (1, -1))
        if any(term.gamma is not None for term in self.terms):
            # A wider kernel is flatter, and needs a larger C to fit as closely.
            yield setting._replace(gamma=setting.gamma + 1, C=setting.C - self.is_learned)
            yield setting._replace(gamma=setting.gamma - 1, C=setting.C + self.is_learned)
        if self.terms and not self.is_classifier:
            yield setting._replace(is_plain=not setting.is_plain)

    def spec(self, setting: Setting, mean_weight: float = 1.0) -> EstimatorSpec:
        """Return the estimator at this setting, for rows whose weights have this mean."""
        ridge, sigma = self.ridge * mean_weight / _C_STEP**setting.C, math.sqrt(self.noise)
        if not self.terms:
            name, loss = ("SVC", "hinge") if self.is_classifier else ("SVR", "epsilon_insensitive")
            return EstimatorSpec.of(f"Linear{name}", C=0.5 / ridge, loss=f"squared_{loss}")
        kernel = reduce(add, (term.kernel(_GAMMA_STEP**setting.gamma) for term in self.terms))
        if self.is_classifier:
            smoothing = _CLASS_SMOOTHING
            return EstimatorSpec.of("SVC", kernel=kernel, C=smoothing / ridge, smoothing=smoothing)
        if setting.is_plain:
            return EstimatorSpec.of(
                "SVR", kernel=kernel, C=sigma / ridge, epsilon=_PLAIN_EPSILON * sigma
            )
        smoothing, epsilon = _SMOOTHING * sigma, _EPSILON * sigma
        return EstimatorSpec.of(
            "SVR", kernel=kernel, C=smoothing / ridge, epsilon=epsilon, smoothing=smoothing
        )


def is_wide(encoding: TableEncoding) -> bool:
    """Return whether the features are many and of one kind, as pixels or words are."""
    is_mixed = any(map(encoding.columns_of, (CategoricalColumn, DateColumn, TimeColumn)))
    return not is_mixed and (encoding.n_features or 0) >= _LEAST_WIDE


def unscaled_candidates(sample: Examples, *, is_classifier: bool) -> list[Candidate]:
    """Return the models that take the features as they are, the quickest first."""
    X, _, weight, _ = sample
    assert weight is not None
    gamma = scaled_gamma(weighted_variance(X, weight, 1), X.shape[1])
    terms = [Summand(1, RBF, gamma), Summand(1, Tanimoto)][: 2 if flag_mask(X).all() else 1]
    mean_square = float(np.average(row_squares(X), weights=weight)) or 1.0
    linear = Candidate(is_classifier, (), mean_square / 2)
    return [linear, *(Candidate(is_classifier, (term,), _FIRST_RIDGE) for term in terms)]


class FeatureRoles(NamedTuple):
    """How the features enter a learned kernel."""

    #: The features that get a scale in the Laplacian and the Gaussian term.
    scaled: Indices
    #: For each of those, whether it has only the values 0 and 1, and so needs no warp.
    are_flags: np.ndarray
    #: Words and rare flags, which enter linearly.
    linear: Indices
    #: For each scaled feature, whether it is the sine or cosine of a date or a time of day.
    are_cyclic: np.ndarray

    @classmethod
    def of(cls, X: Data, encoding: TableEncoding) -> FeatureRoles | None:
        """Assign the roles from all the rows, or return None if a learned kernel does not suit."""
        are_words, are_flags = np.zeros(X.shape[1], bool), flag_mask(X)
        most = _MOST_SPARSE_SCALES if sp.issparse(X) or are_flags.all() else _MOST_SCALES
        has_one_kind = is_wide(encoding) and not encoding.columns_of(WordsColumn)
        if has_one_kind and (X.shape[1] > most or _are_one_signal(X)):
            return None
        for start, column in encoding.columns_of(WordsColumn).items():
            are_words[start : start + len(column.words)] = True
        varies, fractions = dense(X.max(axis=0) != X.min(axis=0)).ravel(), X.mean(axis=0)
        are_linear = are_words | (are_flags & (fractions < _RARE_FRACTION))
        if not len(scaled := np.flatnonzero(varies & ~are_linear)):
            return None
        are_cyclic = np.zeros(X.shape[1], bool)
        for start, date in encoding.columns_of(DateColumn).items():
            are_cyclic[start + 1 : start + len(date.feature_names)] = True
        for start in encoding.columns_of(TimeColumn):
            are_cyclic[start : start + 2] = True
        linear = np.flatnonzero(varies & are_linear)
        return cls(scaled, are_flags[scaled], linear, are_cyclic[scaled])

    def learner(self, examples: Examples, random: np.random.Generator, **more: Any) -> Learner:
        scaled = dense((X := examples.X)[:, self.scaled])
        scaled[:, self.are_cyclic] = scaled[:, self.are_cyclic].round(_CYCLIC_DECIMALS)
        return Learner(
            examples._replace(X=scaled),
            (LAPLACIAN, GAUSSIAN),
            pieces=_PIECES,
            random=random,
            sparse=sp.csr_array(X[:, self.linear]) if len(self.linear) else None,
            **more,
        )

    def candidate(self, learned: LearnedKernel, *, is_classifier: bool) -> Candidate:
        """Return the model with the learned kernel, scaled to a variance of 1."""
        warps, gammas, total = [], learned.gammas.copy(), learned.variances.sum()
        for at, (knots, levels) in enumerate(learned.warps):
            if self.are_flags[at]:
                gammas[:, at] *= np.ptp(levels) ** np.array([1, 2])
            else:
                feature = int(self.scaled[at])
                warps.append(Warp(feature, tuple(knots.tolist()), tuple(levels.tolist())))
        kinds: list[Callable[..., Kernel]] = [Laplacian, RBF]
        terms = [
            Summand(float(variance / total), kind, own, self.scaled)
            for variance, kind, own in zip(learned.variances, kinds, gammas, strict=True)
        ]
        if len(self.linear):
            terms.append(Summand(float(learned.sparse_variance / total), Linear, None, self.linear))
        ridge = float(learned.noise / total)
        return Candidate(is_classifier, tuple(terms), ridge, learned.noise, tuple(warps))


def flag_mask(X: Data) -> np.ndarray:
    """Return which features have no values but 0 and 1."""
    is_other = ((values := stored_values(X)) != 0) & (values != 1)
    if sp.issparse(X):
        return np.bincount(X.indices[is_other], minlength=X.shape[1]) == 0
    return ~is_other.reshape(X.shape).any(axis=0)


def _are_one_signal(X: Data) -> bool:
    """Return whether the features are many, alike in size and redundant, as an image's pixels are.

    No feature then hides the others in a distance, and neither does a mass of independent noise.
    Those are what a scale for each feature cures. Both are measured by the participation ratio
    (Σλ)² / Σλ², of the features' variances and of the covariance's eigenvalues.
    """
    if X.shape[1] < _LEAST_SIGNAL_WIDTH or X.shape[0] < _SIGNAL_ROWS:
        return False
    sample = dense(sample_of(X, _SIGNAL_ROWS))
    sample = sample - sample.mean(axis=0)
    sample /= np.abs(sample).max() or 1.0
    squares, products = (sample**2).sum(axis=0), _blas.product(sample, sample.T, 1)
    np.fill_diagonal(products, 0)
    features, directions = (squares.sum() ** 2 / ((x**2).sum() or 1.0) for x in (squares, products))
    return bool(features > max(_EVEN_FRACTION * X.shape[1], _REDUNDANCY * directions))
