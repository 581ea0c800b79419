"""Fits LinearSVC and LinearSVR: packs the data, solves the problems, and builds the model."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import random_state_of
from maxmargin._threads import parallel_map
from maxmargin._types import Floats
from maxmargin.formulations.data import Dataset
from maxmargin.formulations.linear import LinearFormulation, LinearTask
from maxmargin.formulations.parameters import check_argument
from maxmargin.model.fitted import Diagnostics, LinearModel, Schema
from maxmargin.optim.certificate import STATUSES, Certificate, combine_table, is_optimal
from maxmargin.optim.control import Control
from maxmargin.optim.design import Design
from maxmargin.optim.paths import Plan
from maxmargin.runtime.progress import MOST_NAMED, controlled
from maxmargin.runtime.settings import LinearSettings
from maxmargin.solvers.linear.batched import (
    BatchedLinearSolver,
    Budget,
    joint_budget,
    l1_budget,
    l2_budget,
)
from maxmargin.solvers.linear.solve import Progress, solve_problem
from maxmargin.training.plan import Workload, choose_plan

#: The code of the status "optimal" in a table of results.
_OPTIMAL = STATUSES.index("optimal")
#: A feature is named as the cause of a stall if its root mean square is over this.
_LARGE_FEATURE = 1e4
#: Larger features are refused: the objective sums their squares over the rows, and would overflow.
_LARGEST_FEATURE = 1e140


def fit_linear(
    formulation: LinearFormulation, data: Dataset, settings: LinearSettings
) -> LinearModel:
    """Check the formulation's parameters, solve its problems, and return the certified model."""
    for name, rule in formulation.rules.items():
        check_argument(settings.title, name, getattr(formulation, name), rule)
    formulation.check_combination()
    task, threads, width = formulation.task(data), settings.threads, data.X.shape[1]
    with controlled(settings) as control:
        design = Design.with_constant(task.X, formulation.constant, threads)
        # If rows without weight were dropped, task.X is a copy. Replacing it frees that memory.
        is_sparse, task = sp.issparse(task.X), task._replace(X=None)
        columns: Any = slice(None)
        if design.sparse and design.n_features > design.n_rows:
            design, columns = design.without_empty_columns()
        sizes = design.column_norms / math.sqrt(design.n_rows)
        if not sizes.max() < _LARGEST_FEATURE:
            raise ValueError(
                "X or intercept_scaling holds values so large that their squares overflow "
                "float64. Scale the features, for example with StandardScaler."
            )
        budget = _budget_for(task, design, formulation.is_smooth)
        workload = Workload(
            np.full(task.problems, design.n_rows),
            rows=design.n_rows,
            is_l1=task.is_l1,
            product_work=design.product_work,
            least_work=budget.least_work,
        )
        plan, seed = choose_plan(formulation, workload, settings), _seed_of(settings.random_state)
        w, iterations, certificate = _solve_all(
            task, design, formulation.constant, plan, budget, control, seed
        )

    if not math.isfinite(certificate.primal_objective):
        raise ValueError("The objective overflows float64. Lower C, or scale the data.")
    # Products with sparse rows read the weights feature by feature, hence Fortran order.
    weights = np.zeros(
        (len(w), width + bool(formulation.constant)), order="F" if is_sparse else "C"
    )
    weights[:, columns] = w
    coef = weights[:, :width] if is_sparse else weights[:, :width].copy()
    intercept = formulation.constant * weights[:, -1] if formulation.constant else 0.0
    advice = ""
    if certificate.status == "stalled":
        by_feature = np.zeros(weights.shape[1])
        by_feature[columns] = sizes
        advice = _stall_advice(by_feature[:width], data.schema)
    return LinearModel(
        coef=coef[0] if task.classes is None else coef,
        intercept=intercept,
        classes=task.classes,
        schema=data.schema,
        iterations=iterations,
        certificate=certificate,
        diagnostics=Diagnostics(plan=plan, stall_advice=advice),
    )


def _budget_for(task: LinearTask, design: Design, smooth: bool) -> Budget:
    """Return the limits that the task's problems would have in a batch."""
    if task.is_joint:
        return joint_budget(design, task.loss(0).n_classes)
    return l1_budget(design) if task.is_l1 else l2_budget(design, task.problems, smooth)


def _solve_all(
    task: LinearTask,
    design: Design,
    constant: float,
    plan: Plan,
    budget: Budget,
    control: Control,
    seed: int,
) -> tuple[Floats, int, Certificate]:
    """Solve every problem. Return a row of weights per score, the iterations and the certificate.

    The general solver takes whatever a batch leaves uncertified.
    """
    w, starts = {}, {}
    # A row for each problem: its iterations, KKT violation, and primal and dual objectives.
    results, statuses = np.empty((task.problems, 4)), np.full(task.problems, _OPTIMAL)
    batched = _in_batches(task, design, budget, control, seed) if plan.largest_small else ()
    for k, (weights, beta, (steps, violation, primal, dual)) in enumerate(batched):
        control.report(int(steps), violation)
        if is_optimal(violation, primal, dual, control.tol):
            w[k], results[k] = weights, (steps, violation, primal, dual)
        elif budget.is_resumed:
            starts[k] = Progress(weights, beta, int(steps))

    if rest := [k for k in range(task.problems) if k not in w]:
        n_workers = min(plan.workers, len(rest))
        design.threads //= n_workers
        solutions = parallel_map(
            lambda k: solve_problem(
                design, task.loss(k), control, seed, constant, starts.get(k), is_l1=task.is_l1
            ),
            rest,
            n_workers,
            control.cancelled,
        )
        for k, (weights, part, steps) in zip(rest, solutions, strict=True):
            w[k], statuses[k] = weights, STATUSES.index(part.status)
            results[k] = steps, part.kkt_violation, part.primal_objective, part.dual_objective
    iterations = int(results[:, 0].max())
    results[:, 0] = statuses
    results[:, 2:] *= task.objective_scale
    by_score = w[0].T if task.is_joint else np.array([w[k] for k in range(task.problems)])
    return by_score, iterations, combine_table(results)


def _in_batches(
    task: LinearTask, design: Design, budget: Budget, control: Control, seed: int
) -> Iterator[tuple[Floats, Floats, list[float]]]:
    """Yield each problem's row of a `Batch`, in order, until time is up."""
    solver = BatchedLinearSolver(design, budget, control, seed, is_l1=task.is_l1)
    step = max(budget.at_once, design.threads)
    for first in range(0, task.problems, step):
        if control.out_of_time():
            return
        due = np.arange(first, min(first + step, task.problems))
        w, beta, results = solver.solve(task.loss(due[:, None]))
        yield from zip(w, beta, results.tolist(), strict=True)


def _seed_of(random_state: Any) -> int:
    """Draw the solvers' seed from `random_state`. None counts as 0, so that fits are repeatable."""
    if random_state is None or isinstance(random_state, Integral):
        return _drawn_seed(int(random_state or 0))
    return int(random_state_of(random_state).randint(2**31 - 1))


@functools.lru_cache(maxsize=64)
def _drawn_seed(number: int) -> int:
    """Draw a seed from an integer state. Cached: seeding takes as long as a small fit."""
    return _seed_of(np.random.RandomState(number))


def _stall_advice(sizes: Floats, schema: Schema) -> str:
    """Return advice that names the features large enough to cause a stall, or "" if none is."""
    large = np.flatnonzero(sizes > _LARGE_FEATURE)
    names = range(len(sizes)) if schema.names is None else schema.names
    worst = large[np.argsort(-sizes[large])][:MOST_NAMED]
    listed = ", ".join(f"feature {names[j]!r} (about {sizes[j]:.0e})" for j in worst)
    return f"Center and scale {listed}, or raise tol." if listed else ""
