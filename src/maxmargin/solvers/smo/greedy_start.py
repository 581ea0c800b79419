"""A greedy start for ν-classifiers and novelty detectors, whose β cannot start at zero.

Their sums put ν n rows on a bound from the start, and each costs a kernel row whether or not it is
a support vector in the end. So the sums are filled a few rows at a time, with the rows that the
model so far scores worst. That costs no more kernel rows than an arbitrary choice.

It is kernel herding without replacement. See Chen, Welling and Smola (2010), "Super-samples from
kernel herding".
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from maxmargin._types import Floats, Indices
from maxmargin.optim.backend import LocalBackend
from maxmargin.optim.control import Control
from maxmargin.optim.feasible_points import bounds_of, starting_near
from maxmargin.optim.problem import DualProblem
from maxmargin.tiles.interface import WORK_PER_CALL

#: The rows that the first steps add to each group: one batch of a tile.
_LEAST_STEP = 24
#: A later step adds this fraction of the rows so far.
_GROWTH = 0.25
#: A step grows until it takes this many multiply-adds for each row of the data. Choosing its rows
#: is then a small part of its time.
_STEP_WORK = 2e4


def load_greedily(
    problem: DualProblem,
    load: Callable[[DualProblem], LocalBackend],
    kernel_cost: float,
    control: Control,
) -> LocalBackend:
    """Return a backend from `load`, at a β with the sums of the problem's start."""
    bound, beta = bounds_of(problem), np.zeros(problem.size)
    sign = np.where(problem.upper > 0, 1.0, -1.0)
    groups = [np.flatnonzero(group) for group in problem.groups()]
    total = float(np.abs(problem.start[groups[0]]).sum())
    typical = max(float(bound[group].mean()) for group in groups)
    most = max(_STEP_WORK / kernel_cost, _LEAST_STEP)
    backend, filled = load(replace(problem, start=beta)), 0.0
    while filled < total:
        work_left = (total - filled) / typical * problem.size * kernel_cost
        if work_left > WORK_PER_CALL and control.out_of_time():
            return load(starting_near(problem, beta))  # a load heeds the deadline
        step = typical * min(max(_GROWTH * filled / typical, _LEAST_STEP), most)
        filled = min(filled + step, total)
        # SVDD's targets are in proportion to the sum.
        gradient = sign * (backend.residuals() - (1 - filled / total) * problem.target)
        sizes = np.abs(beta)
        for group in groups:
            _raise_to(filled, sizes, group, bound, gradient)
        backend.move_to(beta := sign * sizes)
    return backend.variant(starting_near(problem, beta))


def _raise_to(total: float, sizes: Floats, group: Indices, bound: Floats, gradient: Floats) -> None:
    """Raise the group's `sizes` in place until they sum to `total`, largest gradient first."""
    missing, unfilled = total - sizes[group].sum(), group[sizes[group] < bound[group]]
    if missing <= 0 or not len(unfilled):
        return
    # Twice as many rows as the mean bound calls for. If they fall short, the next step makes it up.
    count = min(math.ceil(2 * missing / bound[unfilled].mean()) + 1, len(unfilled))
    best = unfilled[np.argpartition(-gradient[unfilled], count - 1)[:count]]
    best = best[np.argsort(-gradient[best], kind="stable")]
    room = bound[best] - sizes[best]
    left = missing - (room.cumsum() - room)
    sizes[best] = np.minimum(sizes[best] + np.maximum(left, 0), bound[best])
