"""Batched solver for small linear problems, with any loss and penalty.

One native call solves and certifies many problems, spread over the threads, with no Python per
problem. Each problem gets dual coordinate descent and then Newton steps, as its `Budget` allows.
Work is counted in the multiplications of a pass over X.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from maxmargin._native import linear as native
from maxmargin._types import Floats
from maxmargin.optim.certificate import GAP_FACTOR
from maxmargin.optim.control import Control
from maxmargin.optim.design import Design
from maxmargin.optim.losses import Box, CrammerSinger

#: A tiled matrix product does this many multiplications in the time that a pass takes for one.
_TILE_SPEED = 5
#: A multiplication in a sparse row takes as long as this many in a dense one.
_SPARSE_WORK = 3
#: The work that a pass spends on each row besides its multiplications.
_ROW_WORK = 30
#: The most work for one problem, and roughly for one native call. Ctrl-C waits for the call to end.
MOST_WORK = 1.5e9
#: A batch with less work than this is done before a second thread would wake.
_LEAST_PARALLEL = 3e5
#: With at most this many rows per feature, the Newton systems are solved through X Xᵀ.
_WIDE = 1.5
#: Transposing X, and packing it for X Xᵀ, takes as long as this many passes.
_TRANSPOSE_PASSES = 10
#: The Newton steps that a smooth loss usually takes, for estimating the work.
_USUAL_STEPS = 8
#: The most Newton steps for a problem. One that needs more goes to the general solver.
_MOST_STEPS = 200
#: Coordinate descent is not tried if Newton's method costs at most this many passes.
_CHEAP_NEWTON = 20
#: Its rate of progress is judged once it has had this fraction of the work of Newton's method.
_TRIAL_FRACTION = 0.25
#: The passes that coordinate descent may take where Newton's method is costly or out of reach.
_AMPLE_PASSES = 150
#: The most passes, if its rate promises to beat Newton's method.
_MOST_PASSES = 700
#: The fewest passes for a nonsmooth loss. They find the rows near a kink, which would take Newton's
#: method many steps.
_FIRST_PASSES = 2
#: The passes over X that the L1 penalty usually takes, for estimating the work.
_USUAL_L1_PASSES = 30
#: The Newton steps that the joint multiclass problem usually takes.
_USUAL_JOINT_STEPS = 30
#: The passes that the joint multiclass problem should be able to take.
_USUAL_JOINT_PASSES = 300


class Budget(NamedTuple):
    """The iteration limits and estimated work of each problem in a batch."""

    #: The work that a problem should be allowed. If that is too much, it is not for a batch.
    least_work: float
    #: The estimated work of a typical problem.
    work: float
    #: Coordinate descent takes from the first to the second number of passes, unless it finishes.
    least_passes: int = 0
    most_passes: int = 0
    #: Between the two, it gives way once it seems to need over this many more.
    newton_passes: float = math.inf
    #: The most Newton steps.
    newton_steps: int = 0
    #: Whether the Newton systems are solved through X Xᵀ rather than XᵀX.
    is_wide: bool = False
    #: Whether the general solver carries on from an unfinished problem, and does not start afresh.
    is_resumed: bool = False

    @property
    def at_once(self) -> int:
        """The number of problems that one native call may take."""
        return int(MOST_WORK / max(self.work, MOST_WORK / 1024)) + 1


class Batch(NamedTuple):
    """What the solver found, with a row for each problem."""

    w: Floats
    beta: Floats
    #: The iterations, the KKT violation, and the primal and dual objectives. The violation is
    #: infinite unless the problem is certified.
    results: Floats


def l2_budget(design: Design, n_problems: int, smooth: bool) -> Budget:
    """Divide the work of a problem with the L2 penalty between coordinate descent and Newton."""
    n, d, one_pass = design.n_rows, design.n_features, _pass_work(design)
    is_wide = n <= _WIDE * d
    size = n if is_wide else d
    if design.sparse:  # the matrix sums the squares of the rows or of the columns
        gram = _SPARSE_WORK * design.stored * (n / 8 if is_wide else design.stored / n)
    else:  # among the features, it is summed about twice
        gram = design.stored * (n / 2 if is_wide else d) / _TILE_SPEED
    step = one_pass * (1 + is_wide) + size**3 / (6 * _TILE_SPEED) / (1 + 3 * (is_wide and smooth))
    if gram + _USUAL_STEPS * step >= MOST_WORK:
        work = _AMPLE_PASSES * one_pass
        return Budget(work, work, _AMPLE_PASSES, _AMPLE_PASSES, is_resumed=True)
    # X Xᵀ serves all the problems.
    newton = (
        (gram + _TRANSPOSE_PASSES * one_pass) / n_problems if is_wide else gram
    ) + _USUAL_STEPS * step
    passes, fewest = newton / one_pass, 0 if smooth else _FIRST_PASSES
    most = min(int(passes), _MOST_PASSES) if passes > _CHEAP_NEWTON else fewest
    least = min(max(int(_TRIAL_FRACTION * passes), _FIRST_PASSES), _AMPLE_PASSES, most)
    steps = int(min((MOST_WORK - gram) / step, _MOST_STEPS))
    return Budget(most * one_pass, least * one_pass + newton, least, most, passes, steps, is_wide)


def l1_budget(design: Design) -> Budget:
    """Return the limits of a problem with the L1 penalty, which counts its work as it goes."""
    work = _USUAL_L1_PASSES * _pass_work(design)
    return Budget(work, work, newton_steps=_MOST_STEPS, is_resumed=True)


def joint_budget(design: Design, n_classes: int) -> Budget:
    """Return the limits of Crammer and Singer's problem."""
    size = n_classes * design.n_features
    one_pass = n_classes * (_pass_work(design) + _ROW_WORK * design.n_rows) / 2
    step = one_pass + size**2 * (_ROW_WORK + size / (6 * _TILE_SPEED))
    newton, work = _USUAL_JOINT_STEPS * step, _USUAL_JOINT_PASSES * one_pass
    most = int(min(MOST_WORK / one_pass, _MOST_PASSES))
    if newton >= MOST_WORK:
        return Budget(work, work, most, most, is_resumed=True)
    passes, steps = newton / one_pass, int(min(2 * MOST_WORK / step, _MOST_STEPS))
    least = int(_TRIAL_FRACTION * passes)
    return Budget(newton, newton, least, min(int(passes), most), passes, steps)


def _pass_work(design: Design) -> float:
    """Return the work of a pass of coordinate descent."""
    return 2 * design.stored * (_SPARSE_WORK if design.sparse else 1) + _ROW_WORK * design.n_rows


class BatchedLinearSolver:
    """Solves batches of small problems that share one data matrix."""

    def __init__(
        self, design: Design, budget: Budget, control: Control, seed: int, *, is_l1: bool
    ) -> None:
        self._design, self._work, self._is_l1 = design, budget.work, is_l1
        self._problems = native.SmallProblems(design.rows, design.column_norms)
        self._budget = native.Budget(
            budget.least_passes,
            budget.most_passes,
            budget.newton_steps,
            int(min(control.max_iter, budget.most_passes + budget.newton_steps)),
            budget.newton_passes,
            MOST_WORK,
            budget.is_wide,
            control.tol,
            GAP_FACTOR * control.tol,
            seed,
        )

    def solve(self, loss: Box | CrammerSinger) -> Batch:
        """Solve a problem for each row of a `Box`, or the one problem of Crammer and Singer."""
        n, d = self._design.n_rows, self._design.n_features
        if isinstance(loss, CrammerSinger):
            w, beta = np.zeros((1, d, loss.n_classes)), np.zeros((1, n, loss.n_classes))
            results = np.empty((1, 4))
            self._problems.solve_simplex(
                self._budget, loss.labels, loss.cost, w[0], beta[0], results[0]
            )
            return Batch(w, beta, results)
        count = len(loss.target)
        batch = Batch(np.zeros((count, d)), np.empty((count, n)), np.empty((count, 4)))
        box = loss.target, loss.cost, loss.lower, loss.upper, loss.epsilon, loss.smooth
        threads = self._design.threads if count * self._work > _LEAST_PARALLEL else 1
        self._problems.solve_boxes(self._budget, *box, self._is_l1, *batch, threads)
        return batch
