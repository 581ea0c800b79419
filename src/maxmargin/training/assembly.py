"""From solved problems to a model, however and wherever they were solved."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from maxmargin._types import Data, Floats, Indices
from maxmargin.kernels import Kernel
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.machines.base import Task
from maxmargin.model.expansion import Expansion
from maxmargin.model.fitted import Diagnostics, FittedModel, Schema
from maxmargin.solver import profile
from maxmargin.solver.certificate import combine
from maxmargin.solver.fit import Fit
from maxmargin.training.advice import scale_advice


class Space(NamedTuple):
    """The rows of a fit, and the kernel that they were fitted with."""

    kernel: Kernel
    gamma: float
    X: Data
    schema: Schema
    #: What the solver's rows had subtracted, under a linear kernel.
    origin: Floats | None


def assemble(task: Task, space: Space, fits: Sequence[Fit], tol: float) -> FittedModel[Any]:
    """`fits` has the solver's function for each of the task's outputs."""
    machine, census = task.machine, task.census
    fits = [machine.read(fit, census, output, tol) for output, fit in enumerate(fits)]
    support, counts, coefficients = _gathered(task, fits)
    is_precomputed = isinstance(space.kernel, Precomputed)
    centres = support if is_precomputed else space.X[support]
    expansion = Expansion(space.kernel, centres, coefficients, _offsets(fits))
    readout = machine.readout(census, counts, fits)
    if space.origin is not None:
        fits = machine.moved_back(fits, expansion, space.origin, tol)
        expansion = replace(expansion, offsets=_offsets(fits))

    certificate, advice = combine([fit.solution.certificate for fit in fits]), ""
    if certificate.status == "stalled":
        of_features = "" if is_precomputed else scale_advice(space.X, space.schema)
        advice = machine.stall_advice(fits, tol, of_features)
    return FittedModel(
        expansion=expansion,
        readout=readout,
        schema=space.schema,
        gamma=space.gamma,
        shape=space.X.shape,
        support=support,
        weights=task.weight[support],
        prices=machine.price / np.array([fit.margin for fit in fits]),
        tubes=np.array([fit.solution.primal.tube for fit in fits]),
        iterations=np.array([fit.solution.iterations for fit in fits]),
        certificate=certificate,
        diagnostics=Diagnostics(profile.total(fit.profile for fit in fits), stall_advice=advice),
    )


def _gathered(task: Task, fits: Sequence[Fit]) -> tuple[Indices, Indices, sp.csc_array]:
    """The rows that any fit uses, group by group; how many each group has; and the coefficients."""
    rows = np.concatenate([fit.rows for fit in fits])
    place = np.zeros(len(task.weight), dtype=np.intp)
    place[rows] = 1
    groups = [group[place[group] > 0] for group in task.groups]
    support = np.concatenate(groups)
    place[support] = np.arange(len(support))
    values = np.concatenate([fit.coefficients for fit in fits])
    starts = np.cumsum([0, *(len(fit.rows) for fit in fits)])
    coefficients = sp.csc_array((values, place[rows], starts), (len(support), len(fits)))
    coefficients.sort_indices()
    return support, np.array(list(map(len, groups))), coefficients


def _offsets(fits: Sequence[Fit]) -> Floats:
    return np.array([fit.offset for fit in fits])
