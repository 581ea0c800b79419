"""Fits a kernel model in this process: the plan, start, checkpoint, solve and calibration."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from maxmargin._arrays import Streamed
from maxmargin._types import Data, Floats, Indices
from maxmargin.calibration.platt_scaling import Calibrator
from maxmargin.formulations.base import Formulation, Task
from maxmargin.formulations.classification import Classification
from maxmargin.formulations.data import Dataset, check_bounds, numbered
from maxmargin.kernels.base import samples_for
from maxmargin.kernels.samples import as_table
from maxmargin.model.decision_rules import Region
from maxmargin.model.fitted import FittedModel, Model, Schema
from maxmargin.model.predictor import n_jobs_for
from maxmargin.optim.control import Control, Observer
from maxmargin.optim.paths import EarlierWork, Plan
from maxmargin.optim.problem import SparseBeta
from maxmargin.optim.solution import Solution
from maxmargin.runtime.checkpoint import checkpointing
from maxmargin.runtime.kernel_choice import resolve_kernel
from maxmargin.runtime.progress import Progress, controlled
from maxmargin.runtime.settings import CenterSettings, EstimatorSpec, Settings
from maxmargin.solvers.assembly import assemble, with_late_calibration_reported
from maxmargin.solvers.smo.starts import OutlyingStart, SavedStart, Start, WarmStart
from maxmargin.solvers.smo.trainer import Trainer
from maxmargin.training.linear_fit import fit_linear
from maxmargin.training.plan import choose_plan, workload_of
from maxmargin.training.subsample_fits import fit_with_forecast


def fit(
    formulation: Formulation,
    data: Dataset,
    settings: Settings,
    previous: FittedModel[Any] | Mapping[int, SparseBeta] | None = None,
    observer: Observer | None = None,
) -> FittedModel[Any]:
    """Fit the formulation to the data, exactly or on a reduced set as the settings say.

    A warm start begins from `previous`: a model or, in an exact fit, each output's β. This gives no
    warning if the fit stops short: `progress.shortfall` tells that from the model.
    """
    previous = previous if settings.warm_start else None
    if isinstance(settings, CenterSettings):
        from maxmargin.training.reduced_set_fit import fit_on_centers  # slow to import

        assert not isinstance(previous, Mapping)
        return fit_on_centers(formulation, data, settings, previous)
    is_followed = settings.verbose or len(data.weight) >= settings.thresholds.least_forecast
    progress = Progress(settings, is_exact=True) if is_followed else None
    with controlled(settings, progress) as control:
        task, data = prepare(formulation, data, settings)
        is_saved = settings.checkpoint is not None
        with checkpointing(task, data.X, settings) if is_saved else nullcontext() as checkpoint:
            observers = [] if observer is None else [observer]
            starts: dict[EarlierWork, Start] = {}
            if checkpoint is not None:
                observers.append(checkpoint)
                if checkpoint.saved:
                    starts["checkpoint"] = SavedStart(checkpoint.saved, task)
            has_new_rows = False
            if isinstance(previous, Mapping):
                starts["warm start"] = SavedStart(previous, task)
            elif previous is not None and not previous.on_centers:
                starts["warm start"] = WarmStart(previous, task)
                has_new_rows = bool(task.weight[previous.shape[0] :].any())

            trainer = Trainer(formulation, data, settings, control)
            workload = workload_of(task, trainer)
            if starts:
                workload = workload._replace(earlier=tuple(starts), has_new_rows=has_new_rows)
            plan = choose_plan(formulation, workload, settings)
            chosen = list(starts.values()) if plan.start in starts else []
            whole = partial(_fit_as_planned, task, data, trainer, plan, chosen, observers)
            if progress is None or not plan.forecasts:
                return whole()
            fixed = replace(settings, kernel=trainer.space.kernel, gamma=trainer.space.gamma)
            fit_sample = partial(_fit_sample, task, data, fixed, control)
            return fit_with_forecast(whole, fit_sample, task, data, settings, control, progress)


def fit_spec(
    spec: EstimatorSpec,
    X: Data,
    y: np.ndarray,
    weight: Floats | None = None,
    groups: Indices | None = None,
    previous: FittedModel[Any] | None = None,
) -> Model:
    """Fit the model that `spec` describes to rows that need no checks, such as encoded ones.

    Rows of one group stay in one fold of probability calibration. `previous` is the model
    that a kernel fit with `warm_start` begins from.
    """
    spec = spec.but(n_jobs=n_jobs_for(spec.parameters["n_jobs"], X))
    if spec.is_linear:
        linear, limits = spec.linear_parts()
        return fit_linear(linear, _dataset(spec, as_table(X), y, weight), limits)
    formulation, settings = spec.kernel_parts()
    X = X if isinstance(X, Streamed) else samples_for(resolve_kernel(settings, 1.0), X)
    data = replace(_dataset(spec, X, y, weight), group_ids=groups)
    is_detector = issubclass(formulation.reads, Region)
    return fit(formulation, replace(data, y=None) if is_detector else data, settings, previous)


def _dataset(spec: EstimatorSpec, X: Data, y: np.ndarray, weight: Floats | None) -> Dataset:
    """Return the `Dataset` to fit, with numbered classes or with a column of numeric targets."""
    weight = np.ones(len(y)) if weight is None else weight
    schema = Schema(X.shape[1] if X.ndim == 2 else None)
    if "class_weight" not in spec.parameters:
        return Dataset(X, np.asarray(y, dtype=float)[:, None], weight, schema=schema)
    labels, numbers = numbered(y)
    return Dataset(X, numbers, weight, labels, schema)


def prepare(formulation: Formulation, data: Dataset, settings: Settings) -> tuple[Task, Dataset]:
    """Return the task, and the data with the values of its weightless rows overwritten."""
    task = formulation.task(data)
    check_bounds(formulation.effective_C, task.weight)
    if len(task.grouped_rows) == len(task.weight) or settings.kernel == "precomputed":
        return task, data
    return task, data.only(task.weight > 0)


def _fit_as_planned(
    task: Task,
    data: Dataset,
    trainer: Trainer,
    plan: Plan,
    starts: Sequence[Start] = (),
    observers: Sequence[Observer] = (),
) -> FittedModel[Any]:
    """Solve and calibrate the task's problems, and build the model."""
    if plan.start == "reduced-set model":
        from maxmargin.training.reduced_set_start import reduced_set_start  # slow to import

        if start := reduced_set_start(task, data, trainer):
            starts = [start]
        else:
            plan = replace(plan, start=plan.cold_start)
    elif plan.start == "outlying rows":
        starts = [OutlyingStart(trainer.factory.rows, trainer.threads)]
    calibrator = Calibrator.for_task(task, trainer.control)
    solution = trainer.solve_all(task, plan, calibrator, starts=starts, observers=observers)
    return finished_model(task, trainer, plan, solution, calibrator)


def _fit_sample(
    task: Task, data: Dataset, settings: Settings, control: Control, count: int
) -> FittedModel[Any]:
    """Fit a sample of about `count` rows. The model's row numbers refer to the whole data."""
    part = task.on(rows := task.sample(count))
    if isinstance(part.formulation, Classification):  # leave the user's random state untouched
        part = replace(part, formulation=replace(part.formulation, random_state=0))
    trainer = Trainer.on_rows(part, data.X[rows], settings, control)
    plan = choose_plan(part.formulation, workload_of(part, trainer), settings)
    # A start from centers would make the times of the samples a poor guide to one another.
    model = _fit_as_planned(part, data, trainer, replace(plan, start=plan.cold_start))
    return replace(
        model,
        schema=data.schema,
        shape=data.X.shape,
        support=rows[model.support],
        diagnostics=replace(model.diagnostics, sample_rows=len(rows)),
    )


def finished_model(
    task: Task, trainer: Trainer, plan: Plan, solution: Solution, calibrator: Calibrator | None
) -> FittedModel[Any]:
    """Build the model from the solutions of all outputs, and from their sigmoids if any."""
    model = assemble(task, trainer.space, solution, plan, trainer.control.tol)
    model = model if calibrator is None else calibrator.applied_to(model)
    return with_late_calibration_reported(model, trainer.control)
