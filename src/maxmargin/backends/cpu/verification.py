"""Verification: recomputes residuals in float64, so that a certificate need not trust updates."""

from __future__ import annotations

import copy
import time

import numpy as np

from maxmargin._types import Floats, Indices
from maxmargin.backends.cpu.products import CpuContext, Updater
from maxmargin.optim.problem import DualProblem, net_by_row
from maxmargin.tiles.rounding import FLOAT64

#: The most rows verified at a time, to bound their memory.
_ROWS_AT_ONCE = 1 << 15
#: The most multiply-adds at a time, to stop soon after `max_time`.
_WORK_AT_ONCE = 2e10
#: Fewer rows at a time would not repay packing the sources again.
_LEAST_ROWS = 256


class Verifier:
    """Recomputes residuals, and remembers them, so that a second check needs only β's changes."""

    def __init__(self, context: CpuContext, problem: DualProblem) -> None:
        self._context, self._problem = context, problem
        self._beta: Floats = np.zeros(problem.size)
        self._known = np.zeros(problem.size, dtype=bool)
        self._residual, self._error = np.zeros((2, problem.size))
        self._started = 0.0

    def carried_to(self, problem: DualProblem) -> Verifier:
        """Return a copy for another problem on the same rows."""
        other = copy.copy(self)
        other._problem, other._beta, other._error = problem, self._beta.copy(), self._error.copy()
        other._residual = self._residual + (problem.target - self._problem.target)
        return other

    def scale(self, factor: float) -> None:
        """Adjust the remembered values after β was multiplied by `factor`."""
        target = self._problem.target
        self._beta *= factor
        self._error *= factor
        self._residual[:] = target - factor * (target - self._residual)

    def begin(self, beta: Floats, *, from_scratch: bool) -> None:
        """Start a check of this β. It builds on the last one, unless most of β has changed."""
        self._change = beta - self._beta
        self._beta = beta.copy()
        # From scratch, symmetry halves the work.
        from_scratch |= bool(2 * np.count_nonzero(self._change != 0) > np.count_nonzero(beta != 0))
        self._known_before = self._known & (not from_scratch)
        self._known = np.zeros_like(self._known)
        self._started = time.monotonic()

    def check(self, variables: Indices, residual: Floats, error: Floats) -> None:
        """Overwrite the residuals and errors of these variables, as far as time allows."""
        variables = variables[~self._known[variables]]
        fresh = variables[~self._known_before[variables]]
        self._residual[fresh] = self._problem.target[fresh]
        self._error[fresh] = FLOAT64 * np.abs(self._residual[fresh])
        self._subtract_among_support(fresh)
        self._subtract(fresh[~self._known[fresh]], self._beta)
        updated = variables[self._known_before[variables]]
        self._error[updated] += FLOAT64 * np.abs(self._residual[updated])
        self._subtract(updated, self._change)
        done = variables[self._known[variables]]
        residual[done], error[done] = self._residual[done], self._error[done]

    def _has_time(self) -> bool:
        return self._context.control.has_time_to_verify(self._started)

    def _subtract_among_support(self, variables: Indices) -> None:
        """Subtract Kβ for the support vectors among `variables`, at half the cost by symmetry.

        Do nothing unless over two thirds of the support vectors are among them, and their sums need
        no compensation.
        """
        context, rows = self._context, self._problem.rows[variables]
        sources, amounts = net_by_row(self._problem, self._beta)
        place = np.full(context.kernel.size, -1)
        place[sources] = np.arange(len(sources))
        among = place[rows] >= 0
        if 3 * np.count_nonzero(among) <= 2 * len(sources) or context.needs_compensation(amounts):
            return
        product = context.kernel.float64().symmetric_product(
            sources, amounts, context.threads, skip=context.skip, proceed=self._has_time
        )
        if product is not None:
            values, error, computed = product
            done, at = variables[among], place[rows[among]]
            self._residual[done] -= values[at]
            self._error[done] += error[at]
            self._known[done] = True
            context.profile.kernel_values += computed

    def _subtract(self, variables: Indices, change: Floats) -> None:
        """Subtract K × change from these variables' remembered residuals, while time allows."""
        context, rows = self._context, self._problem.rows
        sources, amounts = net_by_row(self._problem, change)
        work = 1 if context.kernel.keeps_w else context.kernel.cost * max(len(sources), 1)
        step = int(np.clip(_WORK_AT_ONCE / work, _LEAST_ROWS, _ROWS_AT_ONCE))
        for start in range(0, len(variables), step):
            if not self._has_time():
                return
            part = variables[start : start + step]
            updater = Updater(context, context.kernel.float64(), rows[part])
            self._residual[part] += updater.negated_product(sources, amounts)
            self._error[part] += updater.take_error()
            self._known[part] = True
