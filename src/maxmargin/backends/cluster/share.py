"""One worker's variables: a CPU back end whose residuals also follow the other workers' β."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from maxmargin._types import Data, Floats, Indices
from maxmargin.backends.cluster.shared_kernel import SharedKernel
from maxmargin.backends.cpu.backend import CpuBackend
from maxmargin.backends.cpu.products import Updater
from maxmargin.backends.policy import Policy
from maxmargin.solver.backend import Survey
from maxmargin.tiles.interface import KernelRows, Tiles

#: Rows checked at a time, which bounds the memory of their float64 panels.
_ROWS_AT_ONCE = 1 << 15


class Sources(NamedTuple):
    """Rows from any worker, and a coefficient or its change for each."""

    X: Data
    amounts: Floats


class SharePolicy(Policy):
    """A share is never a block by itself, and a cache would hold only its own rows' values."""

    def is_one_block(self, size: int, kernel: KernelRows) -> bool:
        return False

    def cached_rows(self, size: int, kernel: KernelRows, tiles: Tiles) -> int:
        return 0


class Share(CpuBackend):
    #: While a check is under way: the model, and the variables that have been checked.
    _checking: tuple[SharedKernel, Sources, Indices]

    def subtract(self, kernel: SharedKernel, sources: Sources) -> None:
        _subtract(self._updater, self.residual, kernel, sources)

    def switch_to_float64(self) -> None:
        self._settle_error()
        self._use(self._context.kernel.float64())

    def count_contenders(self, survey: Survey) -> int:
        return len(self.contenders(survey))

    def narrowed(self, survey: Survey) -> Share:
        """The variables that contend with the extremes of the whole cluster."""
        return self._part(self.contenders(survey), self._updater.tiles)

    def take_back(self, part: Share | None, kernel: SharedKernel, changes: Sources) -> None:
        """`part` is None if no variable of this share contended."""
        rest = np.arange(self.size) if part is None else self._copy_back(part)
        self._subtract_from(rest, self._updater.tiles, kernel, changes)

    def check_support(self, kernel: SharedKernel, model: Sources, everything: bool) -> Survey:
        """Begins a verification. `check_doubtful` ends it, given the extremes of every share."""
        support = np.arange(self.size) if everything else np.flatnonzero(self.beta)
        self._recompute(support, kernel, model)
        self._checking = kernel, model, support
        return self.survey(1, support[:0])

    def check_doubtful(self, survey: Survey) -> None:
        kernel, model, checked = self._checking
        del self._checking
        doubtful = self._doubtful(survey.highest_rise, survey.lowest_fall)
        self._recompute(np.setdiff1d(doubtful, checked), kernel, model)

    def _recompute(self, variables: Indices, kernel: SharedKernel, model: Sources) -> None:
        self._settle_error()[variables] = 0.0
        self.residual[variables] = self.problem.target[variables]
        self._subtract_from(variables, self._context.kernel.float64(), kernel, model)

    def _subtract_from(
        self, variables: Indices, tiles: Tiles, kernel: SharedKernel, sources: Sources
    ) -> None:
        for start in range(0, len(variables), _ROWS_AT_ONCE):
            some = variables[start : start + _ROWS_AT_ONCE]
            updater = Updater(self._context, tiles, self.problem.rows[some])
            residual = self.residual[some]
            _subtract(updater, residual, kernel, sources)
            self.residual[some] = residual
            self._error[some] += updater.take_error()


def _subtract(updater: Updater, residual: Floats, kernel: SharedKernel, sources: Sources) -> None:
    count, step = len(sources.amounts), updater.context.sources_per_call(len(residual))
    if count == 0:
        return
    tiles = kernel.tiles(sources.X, updater.tiles.dtype)
    for start in range(0, count, step):
        updater.context.control.out_of_time()
        rows = np.arange(start, min(start + step, count))
        amounts = sources.amounts[rows]
        negated, weights = tiles.coefficients(rows, -amounts), tiles.rounding.weigh(rows, amounts)
        updater.subtract_packed(
            residual, tiles.sources(rows, updater.context.threads), negated, weights
        )
