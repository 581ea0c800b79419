"""Exact interventional Shapley values of a model's scores.

A player is a group of features, and `owners` gives each feature's player. The value of a coalition
S at a row x is the weighted mean score over the background rows b, with x's features in S and b's
elsewhere.
See Lundberg and Lee (2017), "A Unified Approach to Interpreting Model Predictions".

Where a kernel value is a product over the players, with the factor aₖ from x and bₖ from b, player
i's Shapley value is

    (aᵢ − bᵢ) ∫₀¹ Π_{k≠i} (t aₖ + (1 − t) bₖ) dt,

by Owen (1972), "Multilinear Extensions of Games". `kernel_products` writes a kernel as a sum of
such products. A linear model's values have a closed form, and `tanimoto` has that kernel's.

The integrand is a polynomial, so a Gauss–Legendre rule of n nodes is exact for 2n players. If its
factors are positive, fewer nodes reach float64's precision, depending on their spread
Λ = Σ |aₖ − bₖ| / max(aₖ, bₖ).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from maxmargin import _blas
from maxmargin._arrays import dense, row_squares
from maxmargin._idioms import lazy
from maxmargin._native import engine
from maxmargin._types import Data, Floats, Indices
from maxmargin.kernels import Linear, Tanimoto
from maxmargin.model.decision_rules import Sphere, linear_center
from maxmargin.model.fitted import FittedModel, LinearModel, Model
from maxmargin.model.kernel_products import KernelProduct, owners_after, products_of
from maxmargin.model.tanimoto import USUAL_NODES, tanimoto_values
from maxmargin.tiles.expression import Term, mapped
from maxmargin.tiles.interface import overflow
from maxmargin.tiles.rounding import FLOAT64

#: Multiplications in one native call: few enough that threads share the work and Ctrl-C is seen.
_WORK_PER_CALL = 2e8
#: Rows explained in one block, which reuse the factors computed for the background.
_ROWS = 16
#: Background rows in one block, whose factors are held in memory at once.
_BACKGROUND_ROWS = 64
#: The most numbers in the dense copy of the centers that one native call gets.
_CENTER_CELLS = 1 << 20
#: With at most this many players even the exact rule is quick to compute, so the spread of the
#: factors is not estimated.
_FEW_PLAYERS = 64
#: The parameters ρ of the Bernstein ellipses over which the error bound is optimized.
_ELLIPSES = 1 + np.geomspace(1e-3, 1e17, 400)
#: Every rule of up to this many nodes is computed. Longer ones are costly, so only some are.
_MOST_CONSECUTIVE = 128


class Background(NamedTuple):
    """The rows that stand in for the features outside a coalition, and weights that add up to 1."""

    rows: Data
    weights: Floats

    @classmethod
    def uniform(cls, rows: Data) -> Background:
        return cls(rows, np.full(rows.shape[0], 1 / rows.shape[0]))

    def mean(self, values: Data) -> Floats:
        """Return the weighted mean of a table that has a row for each background row."""
        if sp.issparse(values):
            return self.weights @ values
        # Measured from one row, a constant column's mean is exact and a distant one's accurate.
        return values[0] + np.einsum("i,ik->k", self.weights, values - values[0])


def shapley(
    model: Model,
    X: Data,
    background: Background,
    owners: Indices,
    threads: int,
    combinations: sp.csc_array | None = None,
) -> Floats:
    """Return the Shapley values of X, of shape (rows, players, scores).

    The scores are the model's outputs, or the sums of them that the columns of `combinations` give.
    `owners` has each feature's player, and is sorted. A row's values add up to its score minus the
    background's mean score.
    """

    def combined(by_output: Data) -> Data:
        return by_output if combinations is None else by_output @ combinations

    with np.errstate(over="ignore", invalid="ignore"):
        if isinstance(model, LinearModel):
            w = combined(dense(model.coef).reshape(-1, X.shape[1]).T)
            values = _linear_values(w, X, background, owners)
        elif not isinstance(model.kernel, Linear):
            coefficients = sp.csr_array(combined(model.expansion.coefficients))
            values = _expansion_values(model, coefficients, X, background, owners, threads)
        elif isinstance(model.decision_rule, Sphere):
            values = _linear_sphere_values(model, X, background, owners)
            values = combined(values.reshape(-1, 1)).reshape(*values.shape[:2], -1)
        else:
            values = _linear_values(dense(combined(model.expansion.w)), X, background, owners)
    if not np.isfinite(values).all():
        raise overflow()
    return values


def check_explainable(model: Model) -> None:
    """Raise a ValueError that says why, unless the model has exact Shapley values."""
    if isinstance(model, FittedModel) and not isinstance(model.kernel, Tanimoto):
        products_of(model.kernel)


def is_explainable(model: Model) -> bool:
    """Return whether the model has exact Shapley values."""
    try:
        check_explainable(model)
    except ValueError:
        return False
    return True


def work_per_row(model: Model, background: int, players: int, spread: float = math.inf) -> float:
    """Estimate the multiplications that one row takes against `background` rows.

    `spread` is a bound on the spread Λ of the factors.
    """
    if isinstance(model, LinearModel) or isinstance(model.kernel, Linear):
        return players
    pairs = background * model.expansion.centers.shape[0]
    if isinstance(model.kernel, Tanimoto):
        return pairs * 4.0 * players * USUAL_NODES
    return pairs * sum(_work(each, players, spread) for each in products_of(model.kernel))


def _by_player(contributions: Floats, owners: Indices) -> Floats:
    """Sum the features' values, along axis 1, into their players'."""
    if np.array_equal(owners, np.arange(len(owners))):
        return contributions
    return np.add.reduceat(contributions, np.unique(owners, return_index=True)[1], axis=1)


def _linear_values(w: Floats, X: Data, background: Background, owners: Indices) -> Floats:
    """Return the Shapley values (x − mean) × w of linear scores. `w` has a column per output."""
    mean = background.mean(background.rows)
    if not sp.issparse(X):
        changes = (X - mean)[:, :, None]
        values = np.multiply(changes, w, out=changes if w.shape[1] == 1 else None)
        return _by_player(values, owners)
    # Each feature's weights go in its player's columns, so that the rows stay sparse.
    n_players, n_outputs = owners.max() + 1, w.shape[1]
    columns = (n_outputs * owners[:, None] + np.arange(n_outputs)).ravel()
    parts = w.ravel(), columns, n_outputs * np.arange(len(w) + 1)
    spread = sp.csr_array(parts, shape=(len(w), n_players * n_outputs))
    values = (X @ spread).toarray()
    values -= mean @ spread
    return values.reshape(-1, n_players, n_outputs)


def _linear_sphere_values(
    model: FittedModel[Any], X: Data, background: Background, owners: Indices
) -> Floats:
    """Return the Shapley values of an SVDD with the linear kernel, in closed form."""
    origin, center = linear_center(model.expansion)
    if sp.issparse(X):  # −(x − c)² = 2cx − x² − c²
        squared = background._replace(rows=background.rows**2)
        squares = _linear_values(np.ones((len(owners), 1)), X**2, squared, owners)
        return _linear_values(2 * (origin + center)[:, None], X, background, owners) - squares
    own, others = ((dense(rows) - origin - center) ** 2 for rows in (X, background.rows))
    return _by_player((background.mean(others) - own)[:, :, None], owners)


def _expansion_values(
    model: FittedModel[Any],
    coefficients: sp.csr_array,
    X: Data,
    background: Background,
    owners: Indices,
    threads: int,
) -> Floats:
    """Return the Shapley values of a nonlinear kernel model, summed over its kernel's products."""
    others, weights = background
    rule, used = model.decision_rule, np.flatnonzero(np.diff(coefficients.indptr))
    centers, coefficients = model.expansion.centers[used], rule.factor * coefficients[used]
    if isinstance(model.kernel, Tanimoto):  # K(x, x) is 1, so SVDD has no further term.
        return tanimoto_values(
            centers, coefficients, X, others, weights, owners, _owen_rule, threads
        )
    values = np.zeros((X.shape[0], owners.max() + 1, coefficients.shape[1]))
    for each in products_of(model.kernel):
        sums = [_Sum.of(term, X, others, centers, owners) for term in each.terms]
        _add_product_values(values, each, sums, weights, coefficients, threads)
        if isinstance(rule, Sphere):  # Its decision value also has the term −K(x, x).
            diagonal = [own.with_itself() for own in sums]
            _add_product_values(values, each, diagonal, weights, sp.csr_array([[-1.0]]), threads)
    return values


@dataclass(frozen=True)
class _Sum:
    """One term of a kernel, a sum over columns, with the tables after the term's feature maps."""

    primitive: str
    rows: Data
    background: Data
    centers: Data
    owners: Indices

    @classmethod
    def of(cls, term: Term, X: Data, background: Data, centers: Data, owners: Indices) -> _Sum:
        rows, others, vectors = (mapped(each, term.maps) for each in (X, background, centers))
        return cls(str(term.primitive), rows, others, vectors, owners_after(term, owners))

    def with_itself(self) -> _Sum:
        """Return the term between each row and itself, recast as a dot product with one center."""
        power = {"dot": 2, "minimum": 1}.get(self.primitive)
        rows, others = (each ** (power or 1) for each in (self.rows, self.background))
        center = np.full((1, len(self.owners)), float(power is not None))
        return replace(self, primitive="dot", rows=rows, background=others, centers=center)

    @lazy
    def largest_changes(self) -> Floats:
        """A bound for each column on how much its summand differs between any two rows."""
        tables = [each for each in (self.rows, self.background, self.centers) if each.shape[0]]
        low = np.min([dense(each.min(axis=0)).ravel() for each in tables], axis=0)
        high = np.max([dense(each.max(axis=0)).ravel() for each in tables], axis=0)
        factors = {"squared_distance": high - low, "dot": np.maximum(-low, high)}
        return (high - low) * factors.get(self.primitive, 1.0)

    def from_zero(self, columns: Indices) -> Floats:
        """Return what these columns add to the term between a row of zeros and each center."""
        if self.primitive in ("dot", "minimum") or not len(columns):
            return np.zeros(self.centers.shape[0])
        rest = self.centers[:, columns]
        is_square = self.primitive == "squared_distance"
        return row_squares(rest) if is_square else np.asarray(abs(rest).sum(axis=1))


def _add_product_values(
    values: Floats,
    kernel: KernelProduct,
    sums: list[_Sum],
    weights: Floats,
    coefficients: sp.csr_array,
    threads: int,
) -> None:
    """Add one product's Shapley values to `values`, summed over the centers and the background."""

    def play(game: _Game, part: slice) -> tuple[_Game, Floats]:
        return game, game.play(part, weights[game.others], coefficients)

    calls = ((game, part) for game in _games(kernel, sums) for part in game.parts())
    for game, contributions in _blas.in_order(lambda call: play(*call), calls, threads):
        values[game.rows, game.players] += contributions.transpose(0, 2, 1)


def _games(kernel: KernelProduct, sums: list[_Sum]) -> Iterator[_Game]:
    """Yield a `_Game` for each block of rows and each block of the background."""
    count, others = sums[0].rows.shape[0], sums[0].background.shape[0]
    for top, first in product(range(0, count, _ROWS), range(0, others, _BACKGROUND_ROWS)):
        yield _Game(kernel, sums, slice(top, top + _ROWS), slice(first, first + _BACKGROUND_ROWS))


def _nodes(kernel: KernelProduct, players: int, spread: float) -> int:
    """Return the number of quadrature nodes that a product needs."""
    degree = players if any(kernel.rates) else sum(kernel.reading.shape) - len(kernel.terms)
    # Each positive factor adds at most 1 to the spread.
    spread = min(spread, players) if kernel.reading.size == 1 else math.inf
    return _nodes_needed(min(players, degree), spread)


def _work(kernel: KernelProduct, players: int, spread: float) -> float:
    """Estimate a product's multiplications for one row, one background row and one center."""
    return 3.0 * players * _nodes(kernel, players, spread) * kernel.reading.size**2


class _Game:
    """The Shapley computation of one product, for a block of rows and a block of the background.

    Columns that are zero in both blocks are left out, since they change no coalition's value.
    """

    def __init__(self, kernel: KernelProduct, sums: list[_Sum], rows: slice, others: slice) -> None:
        self._kernel, self._sums, self.rows, self.others = kernel, sums, rows, others
        self._tables = [(each.rows[rows], each.background[others]) for each in sums]
        self._used = [
            np.union1d(own.nonzero()[1], other.nonzero()[1]) for own, other in self._tables
        ]
        owned = [each.owners[used] for each, used in zip(sums, self._used, strict=True)]
        self.players = np.unique(np.concatenate(owned))
        self._used = [
            used[np.argsort(by, kind="stable")] for used, by in zip(self._used, owned, strict=True)
        ]
        self._spread = math.inf
        if len(self.players) > _FEW_PLAYERS:
            # Two factors differ, relatively, by at most 1 and at most the change in their exponent.
            self._spread = sum(
                np.fmin(abs(rate) * each.largest_changes[used], 1).sum()
                for rate, each, used in zip(kernel.rates, sums, self._used, strict=True)
            )
        nodes = _nodes(kernel, len(self.players), self._spread)
        self._rules = quadrature_rules(nodes, kernel.reading.size == 1)

    def parts(self) -> list[slice]:
        """Split the centers into slices, each sized for one native call."""
        pairs = self._tables[0][0].shape[0] * self._tables[0][1].shape[0]
        work = pairs * _work(self._kernel, len(self.players), self._spread)
        affordable = min(
            _WORK_PER_CALL / max(work, 1), _CENTER_CELLS / max(1, *map(len, self._used))
        )
        step = engine.SHAPLEY_LANES * max(int(affordable) // engine.SHAPLEY_LANES, 1)
        return [slice(at, at + step) for at in range(0, self._sums[0].centers.shape[0], step)]

    @lazy
    def _fixed_arguments(self) -> list[tuple[Any, ...]]:
        """Each term's native arguments that are the same for every slice of the centers.

        With them comes what the omitted columns add to the term, for each center.
        """
        found, kernel = [], self._kernel
        for at, (each, used) in enumerate(zip(self._sums, self._used, strict=True)):
            starts = np.append(each.owners[used].searchsorted(self.players), len(used))
            rows, others = (
                np.ascontiguousarray(dense(t[:, used]), float) for t in self._tables[at]
            )
            rest = each.from_zero(np.delete(np.arange(len(each.owners)), used))
            form = engine.Primitive[each.primitive], kernel.rates[at], kernel.reading.shape[at] - 1
            found.append(((*form, starts, rows, others), rest))
        return found

    def play(self, part: slice, weights: Floats, coefficients: sp.csr_array) -> Floats:
        """Return the values from a slice of the centers, of shape (rows, outputs, players)."""
        own, sums = coefficients[part], []
        # Copies of the last center, with no coefficients, pad the last SIMD vector.
        lanes = -(-own.shape[0] // engine.SHAPLEY_LANES) * engine.SHAPLEY_LANES
        padded = np.arange(lanes).clip(max=own.shape[0] - 1)
        for each, used, (fixed, rest) in zip(
            self._sums, self._used, self._fixed_arguments, strict=True
        ):
            centers = dense(each.centers[part][:, used]).T.take(padded, axis=1)
            sums.append((*fixed, centers, rest[part][padded]))
        contributions = np.zeros((self._tables[0][0].shape[0], own.shape[1], len(self.players)))
        starts = own.indptr[np.arange(lanes + 1).clip(max=own.shape[0])]
        reading = self._kernel.reading.ravel()
        engine.add_shapley_values(
            sums, weights, reading, self._rules, starts, own.indices, own.data, contributions
        )
        return contributions


def _nodes_needed(players: int, spread: float) -> int:
    """Return how many nodes integrate a product over `players` to float64's precision.

    `spread` is a bound on Λ, or infinity if a factor may be negative.
    """
    exact = max(math.ceil(players / 2), 1)
    counts = range(1, exact) if math.isfinite(spread) else ()
    return next((n for n in counts if _largest_spread(_rounded_down(n)) >= spread), exact)


def _owen_rule(players: int, spread: float) -> tuple[Floats, Floats]:
    """Return the nodes and weights on [0, 1] for positive factors, times a sum over the players."""
    return _legendre_rule(_nodes_needed(players, math.ceil(spread)) + 1)


@functools.cache
def _legendre_rule(count: int) -> tuple[Floats, Floats]:
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


@functools.lru_cache(8)
def quadrature_rules(most: int, is_positive: bool) -> tuple[Floats, Floats, Floats]:
    """Return the rules of 1 to `most` nodes: their nodes, weights and largest spreads.

    The nodes and the weights are concatenated, rule after rule. For positive factors, a long rule
    is a slightly shorter one padded with weights of zero. That still covers any spread of the 2n
    factors for which the rule of n nodes would be exact.
    """
    counts = [_rounded_down(n) if is_positive else n for n in range(1, most + 1)]
    padded = [
        np.pad(_legendre_rule(count), [(0, 0), (0, n - count)]) for n, count in enumerate(counts, 1)
    ]
    nodes, weights = np.hstack(padded)
    return nodes, weights, np.array(list(map(_largest_spread, counts)))


def _rounded_down(nodes: int) -> int:
    """Round a large number of nodes down to its three leading bits.

    A rule of n nodes takes O(n³) to compute, so few long ones should be needed.
    """
    shift = nodes.bit_length() - 3 if nodes > _MOST_CONSECUTIVE else 0
    return nodes >> shift << shift


@functools.cache
def _largest_spread(nodes: int) -> float:
    """Return the largest spread Λ at which a rule of `nodes` errs by less than one rounding.

    The error is relative to Π max(aₖ, bₖ), the best coalition's kernel value. On the Bernstein
    ellipse ρ the integrand is at most M = exp(Λ (ρ − 1/ρ) / 4) times that, and the rule's error at
    most (32/15) M ρ^(2 − 2n) / (ρ² − 1) (Trefethen, 2013, "Approximation Theory and Approximation
    Practice", theorem 19.3).
    """
    rho = _ELLIPSES
    room = np.log(FLOAT64 * 15 / 32 * (rho**2 - 1)) + (2 * nodes - 2) * np.log(rho)
    return float((4 * room / (rho - 1 / rho)).max())
