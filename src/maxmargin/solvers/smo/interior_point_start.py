"""An interior-point restart for problems so ill-conditioned that SMO is very slow.

Their kernel matrix is often nearly of low rank: a polynomial, or a wide Gaussian, on few features.
With K ≈ GGᵀ the problem is a linear SVM, which an interior-point method solves in a few dozen steps
whatever its conditioning. That answer is only a start: SMO finishes it on the true kernel. Under
the linear kernel, G may be the data itself.

Fine and Scheinberg (2001), "Efficient SVM training using low-rank kernel representations".
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from maxmargin._arrays import dense, sample_of
from maxmargin._types import Floats
from maxmargin.optim.backend import Backend, LocalBackend
from maxmargin.optim.control import Control
from maxmargin.optim.feasible_points import starting_near
from maxmargin.optim.problem import HARD_KINDS
from maxmargin.solvers.linear.interior_point import interior_point_start
from maxmargin.tiles.basis import low_rank_factor
from maxmargin.tiles.interface import KernelRows

#: The numbers of landmarks to try, in turn.
_RANKS = (256, 512, 1024, 1536)
#: An interior-point solve at rank r takes about three times as long as n r² / this SMO iterations.
_STEPS_DIVISOR = 4000
#: On a linear kernel's own features, it costs about this many SMO iterations for each variable.
_LINEAR_STEPS = 3
#: So many features add one more.
_FEATURES_PER_STEP = 20
#: The interior-point method holds the factor three times over, in float64.
_BYTES_PER_ENTRY = 24
#: The fraction of the landmarks that may be free variables, which are where the model is decided.
_FREE_FRACTION = 0.75


class BetterStart(Exception):
    """Raised to end a run of SMO. Its argument is a β that is nearer the optimum."""


class Restart:
    """Watches SMO, and tries each rank once SMO has spent a third or more of what that costs."""

    def __init__(
        self,
        backend: LocalBackend,
        kernel: KernelRows,
        memory: float,
        threads: int,
        *,
        on_features: bool = False,
    ) -> None:
        """A factor may take `memory` bytes. With `on_features`, G is a linear kernel's own rows."""
        self._backend, self._kernel, self._threads = backend, kernel, threads
        size, self._X = backend.size, kernel.explicit if on_features else None
        applies = backend.kind not in HARD_KINDS and backend.working_set_sizes[0] < size
        fitting = (rank for rank in _RANKS if 2 * rank <= size <= memory / _BYTES_PER_ENTRY / rank)
        ranks = fitting if self._X is None else [self._X.shape[1]]
        self._ranks = list(ranks) if applies else []

    def look(self, steps: int, at_work: Backend, control: Control) -> None:
        """Try the next rank if `steps` iterations make it due. Raise `BetterStart` on success."""
        if not self._ranks or steps <= self._backend.size * self._due(self._ranks[0]):
            return
        problem = self._backend.given_problem
        if (features := self._factor(self._ranks.pop(0), at_work)) is None:
            return
        linear = replace(problem, rows=np.arange(problem.size))
        guess = interior_point_start(features, linear, control, self._threads)
        if not control.out_of_time():
            raise BetterStart(starting_near(problem, guess).start)

    def _due(self, rank: int) -> float:
        """Return the iterations for each variable after which to try this rank."""
        if self._X is None:
            return rank**2 / _STEPS_DIVISOR
        return _LINEAR_STEPS + rank / _FEATURES_PER_STEP

    def _factor(self, rank: int, at_work: Backend) -> Floats | None:
        """Return G with a row for each variable, or None if so many landmarks do not span them."""
        problem = self._backend.given_problem
        if self._X is not None:
            return dense(self._X[problem.rows])
        beta = at_work.coefficients()
        free = np.flatnonzero((problem.lower < beta) & (beta < problem.upper) & (beta != 0))
        chosen = sample_of(problem.rows[free], int(_FREE_FRACTION * rank))
        others = sample_of(np.setdiff1d(problem.rows, chosen), rank - len(chosen))
        landmarks = np.union1d(chosen, others)
        return low_rank_factor(self._kernel, self._threads, landmarks, problem.rows)
