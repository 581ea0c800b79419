"""A way out for problems so ill-conditioned that blocks crawl.

Their kernel matrix is often nearly of low rank: a polynomial, or a wide Gaussian, on few features.
With K ≈ GGᵀ the problem is a linear one, which an interior-point method solves in a few dozen
steps whatever its conditioning. That answer is only a start: blocks finish it on the true kernel.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.linalg import lapack, solve_triangular

from maxmargin._arrays import sample_of
from maxmargin._types import Floats
from maxmargin.kernels.tiles import KernelRows
from maxmargin.solver.control import Control
from maxmargin.solver.linear.interior_point import interior_point_start
from maxmargin.solver.problem import DualProblem

#: The numbers of rows on which the rank is probed, in turn.
PROBES = (256, 512, 1024, 1536)


def steps_before_probe(size: int, probe: int) -> float:
    """Solver steps that take about a third of the time of the interior-point method at this rank."""
    return size * probe**2 / 4000


def low_rank_start(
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
    factor, pivots, rank, _ = lapack.dpstrf(gram / sizes / sizes[:, None], tol=1e-13, lower=True)
    if not 0 < rank <= 0.9 * len(landmarks):
        return None
    pivots = pivots[:rank] - 1
    values = np.empty((rank, problem.size))
    tiles.targets(problem.rows, threads).store(tiles.sources(landmarks[pivots]), values)
    values /= sizes[pivots, None]
    features = solve_triangular(factor[:rank, :rank], values, lower=True, check_finite=False).T
    del values
    guess = interior_point_start(features, replace(problem, rows=np.arange(problem.size)), control)
    return None if control.out_of_time() else guess
