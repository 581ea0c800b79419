"""Coordinate descent on the dual: the fastest method where the rows are far from parallel."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from maxmargin._types import Floats
from maxmargin.solver.linear.design import Design
from maxmargin.solver.linear.losses import Iterate, Loss

#: The rows set aside come back each time the others' violation has fallen by this factor,
#: and at least once in this many passes.
_RECHECK, _RECHECK_PASSES = 0.03, 12
#: A row is set aside when it is held by more than this share of the last violation.
_HOLD = 0.1
#: A sweep counts as at least this share of a pass, however few rows it visits.
_LEAST_SHARE = 0.05


def coordinate_descent(
    design: Design, loss: Loss, w: Floats, beta: Floats, goal: float, random: np.random.Generator
) -> Iterator[Iterate]:
    """Improve w and β in place, and yield after each pass's worth of rows.

    Rows that are held firmly at a bound are set aside. A violation under `goal` is reported only
    by a sweep of all the rows.
    """
    sweep, n = loss.sweeper(design), design.n_rows
    active, hold = np.arange(n), np.inf
    overall, passes, unchecked = np.inf, 0.0, 0
    while True:
        kept, violation = sweep(beta, w, active, int(random.integers(2**63)), hold)
        passes += max(len(active) / n, _LEAST_SHARE)
        whole = len(active) == n
        if whole:
            overall, unchecked = violation, 0
        if passes >= 1:
            passes, unchecked = passes - 1, unchecked + 1
            yield Iterate(w, beta, overall)
        due = unchecked >= _RECHECK_PASSES or violation <= max(goal / 2, _RECHECK * overall)
        if due and not whole:
            active = np.arange(n)
        else:
            active, hold = active[:kept], _HOLD * violation
