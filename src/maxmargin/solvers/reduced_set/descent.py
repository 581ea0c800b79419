"""Moves a compressed model's centers: by L-BFGS for a smooth kernel, and by Rprop otherwise.

Each minimizes from zero, in coordinates where a center lies about 1 from the middle of the data.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import scipy

from maxmargin._types import Floats

#: The length of a center's first step in Rprop.
_FIRST_STEP = 0.05
#: No step of a coordinate exceeds this multiple of its first.
_LONGEST_STEP = 4.0
#: A coordinate's step is multiplied by this while its derivative keeps its sign.
_GROWTH = 1.2
#: It is multiplied by this when the sign changes.
_DECLINE = 0.5

#: Returns the value and the gradient at a move of the centers, which has a row for each.
Objective = Callable[[Floats], tuple[float, Floats]]


def lbfgs(objective: Objective, shape: tuple[int, ...], steps: int) -> tuple[float, Floats]:
    """Return the least value that L-BFGS finds of a smooth objective, and its place."""

    def flat(moves: Floats) -> tuple[float, Floats]:
        value, gradient = objective(moves.reshape(shape))
        return value, gradient.ravel()

    options = {"maxiter": steps, "maxfun": 2 * steps, "ftol": 1e-5, "gtol": 0.0, "maxcor": 20}
    start = np.zeros(shape).ravel()
    found = scipy.optimize.minimize(flat, start, jac=True, method="L-BFGS-B", options=options)
    return found.fun, found.x.reshape(shape)


def rprop(objective: Objective, shape: tuple[int, ...], steps: int) -> tuple[float, Floats]:
    """Return the least value that resilient backpropagation finds, and its place.

    Each coordinate has its own step, and only the signs of the derivatives count. So one coordinate
    at a kink settles there while the others go on, where a line search would stall them all. This
    is iRprop⁻ of Igel and Hüsken (2000), "Improving the Rprop learning algorithm".
    """
    first = _FIRST_STEP / np.sqrt(shape[1])
    moves, last, lengths = np.zeros(shape), np.zeros(shape), np.full(shape, first)
    best = np.inf, moves
    for _ in range(steps):
        value, gradient = objective(moves)
        best = (value, moves) if value < best[0] else best
        turns = (signs := np.sign(gradient)) * last
        lengths *= np.select([turns > 0, turns < 0], [_GROWTH, _DECLINE], 1.0)
        lengths = np.minimum(lengths, _LONGEST_STEP * first)
        last = np.where(turns < 0, 0.0, signs)
        moves = moves - lengths * last
    return best
