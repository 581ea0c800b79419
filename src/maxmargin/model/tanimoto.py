"""Shapley values under the Tanimoto kernel, which is not a product over the features.

Between a row x and a center c the kernel is I / z, where I = ⟨x, c⟩ and z = ‖x‖² + ‖c‖² − I are
both sums over the players. Since 1 / z = ∫ exp(−t z) dt, it is a mixture of products, to each of
which Owen's formula applies (see `shapley`). Both integrals are taken by Gauss–Legendre rules.

A player's factor depends on a center only through the center's values in that player's features,
its pattern. Fingerprints have one pattern for each bit, so the sums over the players and over the
centers are matrix products.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np
import scipy
import scipy.sparse as sp

from maxmargin import _blas
from maxmargin._arrays import canonical_csr, dense, entry_rows, row_hashes, row_squares
from maxmargin._types import Data, Floats, Indices

#: The relative error of the mixture that stands for 1 / z.
_ERROR = 1e-11
#: The nodes of both integrals together, for typical fingerprints.
USUAL_NODES = 256
#: The most centers in one matrix product, whose results then stay in the processor's cache.
_CENTERS_AT_ONCE = 512
#: The most patterns at once, which bounds the memory. Real-valued centers share none.
_MOST_PATTERNS = 8192
#: Above this fraction of nonzeros, a dense matrix product is faster than a sparse one.
_DENSE_FRACTION = 0.03

#: Returns Gauss–Legendre nodes and weights on [0, 1], for a number of players and their spread.
OwenRule = Callable[[int, float], tuple[Floats, Floats]]


def tanimoto_values(
    centers: Data,
    coefficients: sp.csr_array,
    X: Data,
    background: Data,
    weights: Floats,
    owners: Indices,
    rule: OwenRule,
    threads: int,
) -> Floats:
    """Return the Shapley values of an expansion, of shape (rows, players, outputs)."""
    centers, n_players = canonical_csr(centers), owners.max() + 1
    is_zero = row_squares(centers) == 0
    by_output = coefficients.toarray().T
    games = [
        (output, game)
        for output, own in enumerate(by_output)
        if (used := (own != 0) & ~is_zero).any()
        for game in _in_bounded_parts(centers[used], own[used], owners, rule)
    ]
    of_zeros = np.array([own[is_zero].sum() for own in by_output])

    def explained(at: int) -> Floats:
        values, row = np.zeros((n_players, len(by_output))), dense(X[[at]])[0]
        for each, weight in enumerate(weights):
            own, other = np.zeros_like(values), dense(background[[each]])[0]
            for output, game in games:
                game.add_values(own[:, output], row, other)
            if of_zeros.any():
                own += np.outer(_values_of_zero_center(row, other, owners), of_zeros)
            values += weight * own
        return values

    return np.array(list(_blas.in_order(explained, range(X.shape[0]), threads)))


def _in_bounded_parts(
    centers: Data, coefficients: Floats, owners: Indices, rule: OwenRule
) -> list[_Patterns]:
    """Split the centers into parts that each have at most `_MOST_PATTERNS`, or a single center."""
    whole = _Patterns(centers, coefficients, owners, rule)
    if len(whole) <= _MOST_PATTERNS or len(coefficients) == 1:
        return [whole]
    halves = np.array_split(np.arange(len(coefficients)), 2)
    return [
        part
        for rows in halves
        for part in _in_bounded_parts(centers[rows], coefficients[rows], owners, rule)
    ]


def _values_of_zero_center(row: Floats, other: Floats, owners: Indices) -> Floats:
    """Return the Shapley values for a center of zeros, whose kernel is 1 only at a row of zeros."""
    in_row, in_other = (np.bincount(owners, each != 0) > 0 for each in (row, other))
    if (in_row & in_other).any():
        return np.zeros(len(in_row))
    # The coalition must hold every player that is nonzero in `other`, and none that is in `row`.
    n_in, n_out = int(in_other.sum()), int(in_row.sum())
    chance = 1 / math.comb(n_in + n_out, n_in)
    return chance * (in_other / max(n_in, 1) - in_row / max(n_out, 1))


class _Patterns:
    """The centers of one output, as the distinct nonzero patterns that they have in each player."""

    def __init__(
        self, centers: Data, coefficients: Floats, owners: Indices, rule: OwenRule
    ) -> None:
        self._centers, self._coefficients, self._owners = centers, coefficients, owners
        self._squares, self._rule = row_squares(centers), rule
        # Cut each center into a row for each of its players.
        rows, players = entry_rows(centers), owners[centers.indices]
        starts = np.flatnonzero(np.diff(rows, prepend=-1) | np.diff(players, prepend=-1))
        parts = centers.data, centers.indices, np.append(starts, centers.nnz)
        pieces = sp.csr_array(parts, shape=(len(starts), centers.shape[1]))
        _, firsts, numbers = np.unique(row_hashes(pieces), return_index=True, return_inverse=True)
        self._patterns, self._players = pieces[firsts], players[starts[firsts]]
        #: For each pattern, the centers that have it.
        self._members = sp.csr_array(
            (np.ones(len(starts)), (numbers, rows[starts])), shape=(len(firsts), centers.shape[0])
        )

    def __len__(self) -> int:
        return len(self._players)

    def add_values(self, values: Floats, row: Floats, other: Floats) -> None:
        """Add to `values` each player's Shapley value for `row` against one background row."""
        is_playing = np.bincount(self._owners, row != other) > 0
        if not len(players := np.flatnonzero(is_playing)):
            return
        patterns = np.flatnonzero(is_playing[self._players])
        own = players.searchsorted(self._players[patterns])
        # What a player adds to I and to z by taking its values from `row`, for a pattern of zeros
        # (the first entries) and for each other pattern.
        square_gains = np.bincount(self._owners, row**2 - other**2)[players]
        gains = np.append(np.zeros(len(players)), self._patterns[patterns] @ (row - other))
        changes = np.append(square_gains, square_gains[own]) - gains
        products = self._centers @ other
        unions = self._squares + other @ other - products
        t, s, weights = self._nodes(unions, changes, own)

        # A player's factor is s exp(−t change) + 1 − s, and `chosen` is the first term's fraction.
        distinct, places = np.unique(changes, return_inverse=True)
        exponents = np.log(s / (1 - s)) - np.outer(distinct, t)
        logs = (np.logaddexp(exponents, 0) + np.log1p(-s))[places]
        chosen = scipy.special.expit(exponents)[places]
        slopes, means = (chosen - s) / (s * (1 - s)), chosen * gains[:, None]
        zeros, others = slice(len(players)), slice(len(players), None)
        by_pattern = np.hstack([logs[others] - logs[zeros][own], means[others]])
        log_of_zeros, members = logs[zeros].sum(axis=0), self._members[patterns]
        is_dense = members.nnz > _DENSE_FRACTION * math.prod(members.shape)
        members, n = dense(members) if is_dense else members.tocsc(), len(t)
        totals, sums = np.zeros(2 * n), np.zeros((len(patterns), 2 * n))
        for start in range(0, len(unions), _CENTERS_AT_ONCE):
            part = slice(start, start + _CENTERS_AT_ONCE)
            # For each center and node: the mean of exp(−t z), and that of I exp(−t z).
            terms = members[:, part].T @ by_pattern
            terms[:, :n] += log_of_zeros - np.outer(unions[part], t)
            terms[:, :n] = np.exp(terms[:, :n]) * self._coefficients[part, None]
            terms[:, n:] = (terms[:, n:] + products[part, None]) * terms[:, :n]
            totals += terms.sum(axis=0)
            sums += members[:, part] @ terms
        by_player = sp.csr_array(
            (np.ones(len(own)), (own, np.arange(len(own)))), (len(players), len(own))
        )
        sums = np.vstack([totals - by_player @ sums, sums])
        found = (slopes * sums[:, n:] + means * (1 / s - slopes) * sums[:, :n]) @ weights
        values[players] += found[zeros] + by_player @ found[others]

    def _nodes(
        self, unions: Floats, changes: Floats, own: Indices
    ) -> tuple[Floats, Floats, Floats]:
        """Return the nodes t and s of the double integral, and their weights."""
        n_players = len(changes) - len(own)
        largest = np.abs(changes[:n_players])
        np.maximum.at(largest, own, np.abs(changes[n_players:]))
        least = 0.75 * self._squares.min()  # since z = ‖x − c / 2‖² + ¾ ‖c‖²
        most = unions.max() + largest.sum()
        rates, masses = _reciprocal_rule(math.ceil(2 * math.log2(most / least)))
        parts = []
        for rate, mass in zip(rates / least, masses / least, strict=True):
            nodes, weights = self._rule(n_players, float(-np.expm1(-rate * largest).sum()))
            parts.append([np.full(len(nodes), rate), nodes, mass * weights])
        t, s, weights = np.hstack(parts)
        return t, s, weights


@functools.cache
def _reciprocal_rule(half_octaves: int) -> tuple[Floats, Floats]:
    """Return rates t and weights w with Σ w exp(−t z) = 1 / z to `_ERROR`, for z from 1 up.

    The range of z ends at 2 ** (half_octaves / 2). It is the shortest Gauss–Legendre rule in
    log(t + a), for a small a, that meets the error on a fine grid of z.
    """
    z = np.geomspace(1, most := 2 ** (half_octaves / 2), 64 * (half_octaves + 1))
    offset = 3 / most
    length = math.log1p(-math.log(_ERROR / 2) / offset)
    for count in itertools.count(8):
        nodes, weights = scipy.special.roots_sh_legendre(count)
        rates = offset * np.expm1(length * nodes)
        weights = length * weights * (rates + offset)
        if np.abs(z * (np.exp(-np.outer(z, rates)) @ weights) - 1).max() <= _ERROR:
            break
    return rates, weights
