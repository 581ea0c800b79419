"""Kernel sums Σⱼ cⱼ K(xᵢ, xⱼ) on a device, and the verification of residuals by such sums.

A verification recomputes residuals in float64, so that a certificate can rely on them. Long sums
are split, so that a time limit is seen.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from maxmargin.backends import compensation
from maxmargin.backends.torch.rows import DeviceRows
from maxmargin.backends.torch.tiles import FLOAT32_BATCH, MOST_SOURCES, Precision
from maxmargin.backends.torch.variables import Variables, nonzero_positions
from maxmargin.optim.control import Control, Profile
from maxmargin.tiles.rounding import FLOAT64

#: The multiply-adds between two checks of the clock, by type of device.
_WORK_AT_ONCE = {"cuda": 1e12, "cpu": 6e9}


class SumTerms(NamedTuple):
    """The rows xⱼ of a kernel sum, by their numbers, and their coefficients cⱼ."""

    rows: Tensor
    amounts: Tensor


@dataclass(frozen=True)
class DeviceProducts:
    """Computes the kernel sums of one solve, and counts their cost."""

    kernel: DeviceRows
    control: Control
    #: The largest |K(x, x)| of the problem.
    largest_diagonal: float
    profile: Profile = field(default_factory=Profile)

    def terms(self, state: Variables, amounts: Tensor) -> SumTerms:
        """Turn an amount for each variable into the non-zero terms of a sum over data rows."""
        net = state.net_by_row(amounts, self.kernel.size)
        rows = nonzero_positions(net)
        return SumTerms(rows, net[rows])

    def at(self, precision: Precision, targets: Tensor, terms: SumTerms) -> tuple[Tensor, Tensor]:
        """Return the kernel sums at the target rows, and their error bounds."""
        self.profile.kernel_values += len(targets) * (self.kernel.is_linear or len(terms.rows))
        return self.kernel.product(precision, targets, *terms)

    def in_float64(self, targets: Tensor, terms: SumTerms) -> tuple[Tensor, Tensor]:
        """Do as `at` in float64, with compensated sums if that is needed."""
        precision, count = self.kernel.float64, len(terms.rows)
        mass = self.largest_diagonal * terms.amounts.abs().sum().item()
        chain = min(count, MOST_SOURCES) + count // FLOAT32_BATCH
        if self.kernel.is_linear or not compensation.is_needed(chain, mass, self.control.tol):
            return self.at(precision, targets, terms)
        parts = map(SumTerms, *(each.split(compensation.PART_SIZE) for each in terms))
        sums, error = compensation.kahan_sum(
            torch.stack(self.at(precision, targets, part)) for part in parts
        )
        return sums, error

    def at_once(self, count: int) -> int:
        """Return how many rows to pair with `count` others between two checks of the clock."""
        if self.kernel.is_linear:
            return 2 * self.kernel.size
        work = max(count, 1) * (self.kernel.width + 32)
        return max(int(_WORK_AT_ONCE[self.kernel.device.place.type] / work), 64)

    def out_of_time(self) -> bool:
        """Wait for the queued work, and tell whether the time limit has passed."""
        self.kernel.device.wait()
        return self.control.out_of_time()


class Verified(NamedTuple):
    """The result of a verification. The next one then needs only the changes of β.

    It holds Kβ and no residuals, so it also serves a variant with other targets.
    """

    beta: Tensor
    #: A mask of the variables that were verified. `sums` and `error` are zero elsewhere.
    known: Tensor
    #: Kβ, for which `error` is the bound.
    sums: Tensor
    error: Tensor


def verify(
    state: Variables, products: DeviceProducts, last: Verified | None, *, everything: bool
) -> Verified:
    """Overwrite the residuals on which a certificate could depend, as far as time allows.

    Variables that `last` has verified are updated by the change of β since then, if that has fewer
    terms than β itself.
    """
    started, whole = time.monotonic(), products.terms(state, state.beta)
    zeros = torch.zeros_like(state.beta)
    found = Verified(state.beta.clone(), zeros.bool(), zeros.clone(), zeros.clone())
    baselines = [(Verified(zeros, zeros == 0, zeros, zeros), whole)]
    if last is not None:
        change = products.terms(state, state.beta - last.beta)
        baselines[:0] = [(last, change)] if len(change.rows) < len(whole.rows) else []

    def check(wanted: Tensor, before: Verified, since: SumTerms) -> None:
        due = nonzero_positions(wanted & before.known & ~found.known)
        for variables in due.split(products.at_once(len(since.rows))) if len(due) else ():
            if products.out_of_time() and not products.control.has_time_to_verify(started):
                return
            sums, error = products.in_float64(state.rows[variables], since)
            sums, error = sums + before.sums[variables], error + before.error[variables]
            found.sums[variables], found.error[variables] = sums, error
            found.known.index_fill_(0, variables, True)
            target = state.target[variables]
            state.residual[variables] = target - sums
            state.error[variables] = error + FLOAT64 * target.abs()

    # The objective needs every support vector. Their residuals then tell which others matter.
    for marks in (lambda: (state.beta != 0) | everything, state.doubtful):
        wanted = marks()
        for baseline in baselines:
            check(wanted, *baseline)
    return found
