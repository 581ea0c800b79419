"""The course of a fit in this process."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from maxmargin.machines.base import Machine, Task
from maxmargin.machines.data import Dataset, check_bounds
from maxmargin.model.fitted import FittedModel
from maxmargin.solver.fits import Fits
from maxmargin.training.assembly import assemble
from maxmargin.training.calibration.calibrator import Calibrator
from maxmargin.training.checkpoint import checkpointing
from maxmargin.training.observer import Observer
from maxmargin.training.running import controlled
from maxmargin.training.settings import Settings
from maxmargin.training.trainer import Afterwards, Trainer
from maxmargin.training.warm_start import WarmStart


def fit(
    machine: Machine,
    data: Dataset,
    settings: Settings,
    previous: FittedModel[Any] | None = None,
    observer: Observer | None = None,
) -> FittedModel[Any]:
    """`previous` is where a warm start begins. `advice.shortfall` tells if the fit fell short."""
    with controlled(settings) as control, ExitStack() as stack:
        task, data = prepare(machine, data, settings)
        trainer = Trainer(machine, data, settings, control)
        if settings.warm_start and previous is not None:
            trainer.observers.append(WarmStart(previous, task))
        if observer is not None:
            trainer.observers.append(observer)
        if settings.checkpoint is not None:
            trainer.observers.append(stack.enter_context(checkpointing(task, data.X, settings)))
        return train(task, trainer, partial(trainer.solve_all, task))


def prepare(machine: Machine, data: Dataset, settings: Settings) -> tuple[Task, Dataset]:
    """The task, and the data cleared of values that are in none of its problems."""
    task = machine.task(data)
    check_bounds(machine.price, task.weight)
    return task, data if settings.kernel == "precomputed" else data.only(task.weight > 0)


def train(
    task: Task, trainer: Trainer, solve_all: Callable[[Afterwards | None], Fits]
) -> FittedModel[Any]:
    """Has the task's problems solved, calibrates them if it asks for that, and makes the model."""
    calibrator = Calibrator.for_task(task, trainer.control)
    fits = solve_all(calibrator.calibrate if calibrator else None)
    model = assemble(task, trainer.space, fits, trainer.control.tol)
    if calibrator is None:
        return model
    slopes, shifts = calibrator.parameters()
    return replace(
        model,
        readout=replace(model.readout, slopes=slopes, shifts=shifts),
        diagnostics=replace(model.diagnostics, excess_loss=calibrator.excess_loss()),
    )
