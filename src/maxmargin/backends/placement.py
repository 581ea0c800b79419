"""Decides whether work goes to the device that the user named, or stays on the host.

Work stays wherever a GPU could make it much slower. Each function returns the reason, or "" if the
work goes to the device. A host's speed is taken to be that of 16 cores, about 10¹² multiply-adds a
second, whatever `n_jobs` is, since the model must not depend on that. The limits are estimates,
which no timing on a GPU has yet checked.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import canonical_csr
from maxmargin._types import Data
from maxmargin.tiles.basis import Basis
from maxmargin.tiles.expression import Program, mapped
from maxmargin.tiles.forms import needs_exact_dots
from maxmargin.tiles.interface import KernelRows

#: The devices that get all the work that they can do, since they exist to test its code.
ALWAYS_USED = frozenset({"torch-cpu"})
#: The most variables of a problem that a device solves as a single working set.
LARGEST_WORKING_SET = 2048
#: Each term's columns are padded with zeros to a multiple of this, a matrix product's least depth.
STRIDE = 16
#: The most outputs that share one pass over the kernel values.
MOST_COLUMNS = 64

#: A GPU does about this many multiply-adds in the time of one on the host.
_GPU_SPEED = 8
#: The multiply-adds that a kernel value's elementwise steps cost.
_STEPS_COST = 16
#: The host does this many multiply-adds in a millisecond. A round's launches and waits take about
#: half of that, and so does SMO on its working set, which no device speeds up.
_LEAST_WORK = 8e8
#: The variables that a round moves, for each of which every row needs a kernel value.
_MOVED_VARIABLES = 512
#: Under the linear kernel a round reads each number once, which takes as long as this many
#: multiply-adds.
_READING_COST = 8
#: Sending one number to a GPU takes as long as this many multiply-adds on the host.
_SENDING_COST = 2000
#: A fit on centers makes at least about this many passes over the rows that it sends once.
_PASSES_ON_CENTERS = 20
#: With fewer multiply-adds in its kernel matrix, the host solves a problem in a few milliseconds,
#: which is as long as launching the hundred and more operations of its certificate would take.
_LEAST_MATRIX_WORK = 3e8

_SMALL = "the problem is too small to gain"
_SPARSE = "the host skips zeros that the device would multiply"


class RowCosts(NamedTuple):
    """What it takes to score one row against a set of centers, in multiply-adds."""

    on_host: float
    on_device: float
    #: The numbers that the row takes on a device.
    width: int

    @classmethod
    def of(cls, program: Program, centers: Data, on_host: float, outputs: int = 1) -> RowCosts:
        """Add the device's side to the host's cost. A device holds all coefficients, zeros too."""
        width, passes = _dense_width(program, centers), math.ceil(outputs / MOST_COLUMNS)
        return cls(on_host, centers.shape[0] * (passes * (width + _STEPS_COST) + outputs), width)

    def why_on_host(self, rows: int, passes: int = 1) -> str:
        """Return why this many passes over these rows do not repay sending and launching them."""
        if rows * self.on_host < _LEAST_WORK or passes * self.on_host < _SENDING_COST * self.width:
            return _SMALL
        return _SPARSE if self.on_device > _GPU_SPEED * self.on_host else ""


def why_exact_fit_stays(
    device: str, program: Program, X: Data, rows: KernelRows, n_classes: int, *, is_smoothed: bool
) -> str:
    """Return why an exact fit or a search stays on the host, whose packing of X is `rows`."""
    if is_smoothed:
        return "only the host fits a smoothed loss exactly"
    if needs_exact_dots(program, X, X):
        return "only the host has the exact dot products that this kernel needs"
    if device in ALWAYS_USED:
        return ""
    size = 2 * rows.size / max(n_classes, 2)
    work = size * rows.cost * (_READING_COST if rows.keeps_w else _MOVED_VARIABLES)
    if size <= LARGEST_WORKING_SET or work < _LEAST_WORK:
        return _SMALL
    return _SPARSE if _dense_width(program, X) + _STEPS_COST > _GPU_SPEED * rows.cost else ""


def least_device_size(rows: KernelRows) -> int:
    """Return the size under which the class pairs of a fit on a device go to the host instead."""
    return int(math.sqrt(_LEAST_MATRIX_WORK / rows.cost)) + 1


def why_fit_on_centers_stays(device: str, size: int, basis: Basis) -> str:
    """Return why a fit on centers, whose largest problem has `size` rows, stays on the host."""
    if device == "cpu" or device in ALWAYS_USED:
        return ""
    costs = RowCosts.of(basis.program, basis.centers, basis.cost)
    return costs.why_on_host(size, _PASSES_ON_CENTERS)


def why_prediction_stays(device: str, rows: int, costs: RowCosts) -> str:
    """Return why a call that scores this many rows stays on the host."""
    return "" if device in ALWAYS_USED else costs.why_on_host(rows)


def _dense_width(program: Program, X: Data) -> int:
    """Return the numbers that a row takes on a device, where only empty columns are left out."""
    features = (mapped(X, term.maps) for term in program.terms)
    widths = (
        len(np.unique(canonical_csr(each).indices)) + 1 if sp.issparse(each) else each.shape[1]
        for each in features
    )
    return sum(width + -width % STRIDE for width in widths)
