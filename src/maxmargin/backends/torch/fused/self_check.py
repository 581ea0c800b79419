"""Checks the fused kernels against the plain form, before anything relies on them.

No size is an argument of a Triton kernel, so the code that passes here is the code that then runs.
"""

from __future__ import annotations

import copy
from typing import cast

import numpy as np
import torch

from maxmargin._types import Floats
from maxmargin.backends.torch.fused.rounds import FusedRounds
from maxmargin.backends.torch.fused.tiles import FusedTiles
from maxmargin.backends.torch.launch_batcher import LaunchBatcher
from maxmargin.backends.torch.tiles import DeviceTable, Formula, Precision
from maxmargin.backends.torch.variables import Variables
from maxmargin.tiles.rounding import FLOAT64

#: The most targets and outputs of the check. Each takes several tiles on a GPU, and does not fill
#: the last.
_MOST_TARGETS = 139
_MOST_OUTPUTS = 131
#: The targets and the sources beyond two whole tiles.
_IN_LAST_TILE = 11
#: The multiple of a float64 error bound that is tolerated. Such a bound is only the level of the
#: noise, and a tiny exp(−t) exceeds it t times, for t up to 745.
_NOISE_LEVELS = 4096
#: The devices and precisions whose rounds have passed. Those kernels are the same for all data.
_CHECKED_ROUNDS: set[tuple[torch.device, torch.dtype]] = set()


class Disagreement(ArithmeticError):
    """The fused kernels gave another result than the plain form."""

    def __init__(self, subject: str) -> None:
        super().__init__(f"Their {subject} differ from the plain form's. Try another Triton.")


def checked(formula: Formula, table: DeviceTable, plain: Precision, outputs: int) -> Precision:
    """Return the fused kernels for a table, or raise `Disagreement` if they fail the self-check."""
    device, dtype = plain.tiles.device, table.features.dtype
    fused = Precision(tiles := FusedTiles(formula, device, dtype, outputs), table)
    # So few sources would be split into parts of one tile. The check needs a part of several.
    halved = copy.copy(tiles)
    halved.summed = tiles.summed._replace(most_parts=2)
    with np.errstate(all="ignore"):
        _check_passes(Precision(halved, table), plain, outputs)
        if not outputs and (device.place, dtype) not in _CHECKED_ROUNDS:
            _check_rounds(fused)
            _CHECKED_ROUNDS.add((device.place, dtype))
    return fused


def _check_passes(fused: Precision, plain: Precision, outputs: int) -> None:
    """Check kernel values, sums and error bounds on a sample of the user's own rows.

    They must agree to within the bounds that a certificate will trust.
    """
    device, random, size = plain.tiles.device, np.random.default_rng(0), len(plain.table.notes)
    shape = cast(FusedTiles, fused.tiles).summed
    down, across = (2 * each + _IN_LAST_TILE for each in (shape.down, shape.across))
    counts = min(down, _MOST_TARGETS), across
    targets, sources = (device.put(random.integers(size, size=n), np.int64) for n in counts)
    amounts = random.normal(size=(across, min(max(outputs, 1), _MOST_OUTPUTS)))

    def matrix(precision: Precision) -> Floats:
        out = device.empty(*counts, dtype=precision.table.features.dtype)
        precision.tiles.store(precision.pick(targets), precision.pick(sources), out)
        return device.get(out).astype(float)

    def bounds(table: DeviceTable, values: Floats) -> Floats:
        scale, spread, floor = device.get(table.notes[targets, -3:]).T.astype(float)
        scales, spreads, _ = device.get(table.notes[sources, -3:]).T.astype(float)
        return np.outer(scale, scales) * abs(values) + np.outer(spread, spreads) + floor[:, None]

    stored, truth = matrix(fused), matrix(plain)
    picked = fused.pick(targets), fused.pick(sources)
    sums, error = map(device.get, fused.tiles.product(*picked, device.put(amounts)))
    allowed = bounds(fused.table, truth) + _NOISE_LEVELS * bounds(plain.table, truth)
    # Columns that share a pass share the bound of their largest amounts.
    own, sizes = bounds(fused.table, stored), abs(amounts)
    least, most = own @ sizes, own @ sizes.max(axis=1, keepdims=True)
    _require_near(stored, truth, allowed, "values")
    _require_near(sums, truth @ amounts, allowed @ sizes, "sums")
    error = error - FLOAT64 * abs(sums)  # the rounding of the partial sums' total
    _require_near(error, (least + most) / 2, (1.01 * most - least) / 2, "bounds")


def _check_rounds(fused: Precision) -> None:
    """Check the selection of violators, an update and a working set, on a random problem."""
    device, random, size = fused.tiles.device, np.random.default_rng(0), 20_011
    upper = random.integers(2, size=size)
    beta, residual = (upper - 0.5) * random.integers(3, size=size), random.normal(size=size)
    rows = device.put(random.integers(len(fused.table.notes), size=size), np.int64)
    columns = residual, upper - 1, upper, beta, residual, np.zeros(size)
    state = Variables(0.1, True, rows, *device.put(columns))
    rounds, chosen = FusedRounds(state, fused, LaunchBatcher()), np.arange(3, size, 67)

    found, wanted = rounds.worst_violators(8), state.worst_violators(1, device)
    sides = device.get(state.sides()).reshape(4, size)
    _require_near(found.scores[:, :1], wanted.scores, 0.0, "worst violations")
    _require_near(found.scores, np.take_along_axis(sides, found.variables, 1), 0.0, "violators")

    moved = device.put(chosen, np.int64)
    change, picked = device.put(0.25 - beta[chosen]), fused.pick(rows[moved])
    sums, error = map(device.get, fused.tiles.product(picked, picked, change))
    rounds.move(chosen, np.full(len(chosen), 0.25))
    block, _ = rounds.block(chosen, None)
    expected = [residual[chosen] - sums, 0.25 + 0 * sums, upper[chosen] - 1, upper[chosen]]
    levels = 2 if fused.table.features.dtype == torch.float32 else _NOISE_LEVELS
    allowed = 1e-15 + levels * error * np.eye(4, 1)
    _require_near(block, np.array(expected), allowed, "updates")


def _require_near(found: Floats, truth: Floats, allowed: Floats | float, subject: str) -> None:
    """Raise `Disagreement` beyond the allowed error. An overflow is left for the fit to report."""
    is_near = abs(found - truth) <= allowed + 1e-300
    if not (is_near | ~np.isfinite(truth) | ~np.isfinite(allowed)).all():
        raise Disagreement(subject)
