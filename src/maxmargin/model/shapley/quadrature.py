"""Gauss–Legendre rules on [0, 1], and how many nodes a product over the players needs."""

from __future__ import annotations

import functools
import math

import numpy as np

from maxmargin._types import Floats
from maxmargin.tiles.rounding import FLOAT64

#: The sizes ρ of the ellipses among which the sharpest bound is sought.
_ELLIPSES = 1 + np.geomspace(1e-3, 1e17, 400)


def nodes_needed(players: int, *, is_positive: bool) -> int:
    """The integrand has degree players − 1. Each positive factor adds at most 1 to the spread."""
    nodes = max(math.ceil(players / 2), 1)
    return next((n for n in range(1, nodes * is_positive) if _reach(n) >= players), nodes)


@functools.lru_cache(8)
def rules(most: int) -> tuple[Floats, Floats, Floats]:
    """The nodes and the weights of the rules of 1 to `most` nodes, in turn, and their reaches."""
    found = [np.polynomial.legendre.leggauss(count) for count in range(1, most + 1)]
    nodes, weights = map(np.concatenate, zip(*found, strict=True))
    return (nodes + 1) / 2, weights / 2, np.array([_reach(n) for n in range(1, most + 1)])


def _reach(nodes: int) -> float:
    """The largest spread Λ = Σ |aₖ − bₖ| / max(aₖ, bₖ) at which the error is below one rounding.

    That is relative to Π max(aₖ, bₖ), the best coalition's kernel value. On the Bernstein ellipse
    ρ the integrand is at most M = exp(Λ (ρ − 1/ρ) / 4) times that, and the rule's error at most
    (32/15) M ρ^(2 − 2n) / (ρ² − 1) (Trefethen, Approximation Theory and Approximation Practice,
    theorem 19.3).
    """
    rho = _ELLIPSES
    room = np.log(FLOAT64 * 15 / 32 * (rho**2 - 1)) + (2 * nodes - 2) * np.log(rho)
    return float((4 * room / (rho - 1 / rho)).max())
