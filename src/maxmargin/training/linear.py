"""The course of a fit that keeps w: packing the data, and solving side by side."""

from __future__ import annotations

import numpy as np

from maxmargin._random import random_state_of
from maxmargin._types import Floats
from maxmargin.machines.data import Dataset
from maxmargin.machines.linear import LinearMachine
from maxmargin.machines.parameters import check_argument
from maxmargin.model.fitted import Diagnostics, LinearModel, Schema
from maxmargin.solver.certificate import combine
from maxmargin.solver.linear.design import Design
from maxmargin.solver.linear.solve import solve_l1, solve_l2
from maxmargin.training.advice import MOST_NAMED
from maxmargin.training.running import controlled, side_by_side
from maxmargin.training.settings import LinearSettings

#: On less data than this, threads would only queue for the interpreter.
_LEAST_PARALLEL_WORK = 100_000
#: A column is named as the cause of a stall if its typical size is over this.
_LARGE_FEATURE = 1e4
#: The objective holds squares of the features, summed over the rows.
_LARGEST_FEATURE = 1e140


def fit_linear(machine: LinearMachine, data: Dataset, settings: LinearSettings) -> LinearModel:
    for name, rule in machine.rules.items():
        check_argument(settings.title, name, getattr(machine, name), rule)
    machine.check_combination()
    task, threads, width = machine.task(data), settings.threads, data.X.shape[1]
    random = random_state_of(0 if settings.random_state is None else settings.random_state)
    seed, solve = int(random.randint(2**31 - 1)), solve_l1 if task.is_l1 else solve_l2
    with controlled(settings) as control:
        design = Design.with_constant(task.X, machine.constant, threads)
        sizes = design.column_norms / np.sqrt(design.n_rows)
        if not sizes.max() < _LARGEST_FEATURE:
            raise ValueError(
                "X or intercept_scaling holds values so large that their squares overflow "
                "float64. Scale the features, for example with StandardScaler."
            )
        lanes = min(threads, task.problems) if design.product_work >= _LEAST_PARALLEL_WORK else 1
        design.threads = threads // lanes
        solutions = side_by_side(
            lambda k: solve(design, task.loss(k), control, seed),
            range(task.problems),
            lanes,
            control,
        )

    certificate = combine([solution.certificate for solution in solutions])
    if not np.isfinite(certificate.primal_objective):
        raise ValueError("The objective overflows float64. Lower C, or scale the data.")
    weights = np.vstack([solution.w.T for solution in solutions])
    coef, intercept = machine.read(
        np.ascontiguousarray(weights[:, :width]),
        machine.constant * weights[:, -1] if machine.constant else 0.0,
    )
    return LinearModel(
        coef=coef,
        intercept=intercept,
        classes=task.classes,
        schema=data.schema,
        iterations=max(solution.iterations for solution in solutions),
        certificate=certificate,
        diagnostics=Diagnostics(stall_advice=_stall_advice(sizes[:width], data.schema)),
    )


def _stall_advice(sizes: Floats, schema: Schema) -> str:
    large = np.flatnonzero(sizes > _LARGE_FEATURE)
    names = range(len(sizes)) if schema.names is None else schema.names
    worst = large[np.argsort(-sizes[large])][:MOST_NAMED]
    listed = ", ".join(f"feature {names[j]!r} (about {sizes[j]:.0e})" for j in worst)
    return f"Centre and scale {listed}, or raise tol." if listed else ""
