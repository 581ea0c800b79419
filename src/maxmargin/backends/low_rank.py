"""A way out for problems so ill-conditioned that blocks crawl.

Their kernel matrix is often nearly of low rank: a polynomial, or a wide Gaussian, on few features.
With K ≈ GGᵀ the problem is a linear one, which an interior-point method solves in a few dozen
steps whatever its conditioning. That answer is only a start: blocks finish it on the true kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.linalg import lapack, solve_triangular

from maxmargin import _blas
from maxmargin._arrays import sample_of
from maxmargin._types import Floats
from maxmargin.backends.cpu.backend import CpuBackend
from maxmargin.solver.control import Control, Round
from maxmargin.solver.decomposition import Solution
from maxmargin.solver.linear.interior_point import interior_point_start
from maxmargin.solver.problem import HARD_KINDS, DualProblem
from maxmargin.solver.starts import starting_near
from maxmargin.tiles.interface import KernelRows

#: The numbers of rows on which the rank is probed, in turn.
_PROBES = (256, 512, 1024, 1536)
#: An interior-point solve at rank r takes about three times as long as n r² / this solver steps.
_STEPS_DIVISOR = 4000


class _BetterStart(Exception):
    """Unwinds the solver, with a guess at β and the iterations spent."""


class LowRankRescue:
    """Tries a rank only once the solver has spent a fair share of what that rank would cost."""

    def __init__(
        self, backend: CpuBackend, kernel: KernelRows, memory: float, threads: int
    ) -> None:
        self._backend, self._kernel, self._threads = backend, kernel, threads
        size = 0 if backend.kind in HARD_KINDS else backend.size  # the method needs a finite box
        # The method holds the factor three times over, in float64.
        self._probes = [rank for rank in _PROBES if 2 * rank <= size <= memory / (24 * rank)]

    def around(self, solve: Callable[[Control], Solution], control: Control) -> Solution:
        problem = self._backend.given_problem

        def watch(state: Round) -> None:
            control.report(*state)
            if (
                self._probes
                and state.iterations > problem.size * self._probes[0] ** 2 / _STEPS_DIVISOR
            ):
                beta, probe = state.backend.coefficients(), self._probes.pop(0)
                guess = _low_rank_start(problem, beta, self._kernel, probe, control, self._threads)
                if guess is not None:
                    raise _BetterStart(guess, state.iterations)

        try:
            return solve(replace(control, callback=watch))
        except _BetterStart as better:
            guess, spent = better.args
        self._backend.move_to(starting_near(problem, guess).start)
        solution = solve(replace(control, max_iter=control.max_iter - spent))
        return replace(solution, iterations=solution.iterations + spent)


def _low_rank_start(
    problem: DualProblem,
    beta: Floats,
    kernel: KernelRows,
    probe: int,
    control: Control,
    threads: int,
) -> Floats | None:
    """A β near the optimum, or None if `probe` rows do not span the kernel's space."""
    # The free variables are where the model is decided, so they are the first landmarks.
    free = np.flatnonzero((problem.lower < beta) & (beta < problem.upper) & (beta != 0))
    chosen = sample_of(problem.rows[free], 3 * probe // 4)
    others = np.setdiff1d(problem.rows, chosen)
    landmarks = np.union1d(chosen, sample_of(others, probe - len(chosen)))

    tiles = kernel.float64()
    gram = tiles.gram(landmarks, threads)[:, : len(landmarks)]
    sizes = np.sqrt(np.maximum(gram.diagonal(), 1e-300))
    cosines = gram / sizes / sizes[:, None]
    with _blas.one_thread():
        factor, pivots, rank, _ = lapack.dpstrf(cosines, tol=1e-13, lower=True)
    if not 0 < rank <= 0.9 * len(landmarks):
        return None
    pivots = pivots[:rank] - 1
    values = np.empty((rank, problem.size))
    tiles.targets(problem.rows, threads).store(tiles.sources(landmarks[pivots]), values)
    values /= sizes[pivots, None]
    with _blas.one_thread():
        features = solve_triangular(factor[:rank, :rank], values, lower=True, check_finite=False).T
    del values
    linear = replace(problem, rows=np.arange(problem.size))
    guess = interior_point_start(features, linear, control, threads)
    return None if control.out_of_time() else guess
