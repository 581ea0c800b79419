"""Fits a reduced-set model: chooses the centers, solves over their basis, and calibrates."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from maxmargin import _blas
from maxmargin._arrays import Streamed, random_state_of
from maxmargin._deadline import TimeIsUp
from maxmargin._threads import parallel_map
from maxmargin._types import Data, Floats, Indices
from maxmargin.backends.choice import placing
from maxmargin.backends.placement import why_fit_on_centers_stays
from maxmargin.calibration.platt_scaling import Calibrator
from maxmargin.formulations.base import Formulation, RowSource, Task
from maxmargin.formulations.data import Dataset, check_bounds
from maxmargin.kernels import Kernel, Linear
from maxmargin.kernels.base import lowered, takes_as_given
from maxmargin.model.expansion import Expansion
from maxmargin.model.fitted import Diagnostics, FittedModel, Schema
from maxmargin.optim.certificate import combine
from maxmargin.optim.control import Control, Round
from maxmargin.optim.paths import EarlierWork, Plan
from maxmargin.optim.problem import ProblemBatch
from maxmargin.optim.solution import Solution
from maxmargin.runtime.checkpoint import fingerprint_in_parts
from maxmargin.runtime.kernel_choice import fitted_kernel, resolve_kernel
from maxmargin.runtime.progress import Progress, controlled
from maxmargin.runtime.settings import CenterSettings, Settings
from maxmargin.solvers.assembly import cut_short, with_late_calibration_reported
from maxmargin.solvers.reduced_set.bounds import compute_batch_bounds
from maxmargin.solvers.reduced_set.centers import (
    center_count,
    centers_for,
    refuse_indefinite,
    refuse_unsuited,
)
from maxmargin.solvers.reduced_set.newton import Estimate
from maxmargin.solvers.reduced_set.probabilities import calibrator_of
from maxmargin.solvers.reduced_set.problems import Outcome, Problems
from maxmargin.solvers.reduced_set.resuming import SavedPoints, lasting_basis, nearest_points
from maxmargin.solvers.smo.trainer import Trainer
from maxmargin.tiles.basis import Basis
from maxmargin.training.plan import Workload, choose_plan, workload_of

#: A warm start is near the optimum, so its smoothed zone starts at this fraction of the cold width.
_WARM_WIDTH = 1 / 16
#: Solving on all rows takes about this many times as long as the samples did.
_WHOLE_OVER_SAMPLES = 4
#: Small problems are bounded together, about this many variables at a time, which fit the cache.
_VARIABLES_AT_ONCE = 1 << 14


class Source(NamedTuple):
    """The inputs of a reduced-set fit, whose rows may be in this process or on a cluster."""

    task: RowSource
    #: It only needs to have a shape, and to give rows by their numbers.
    X: Data
    schema: Schema
    kernel: Kernel
    gamma: float
    #: Computes the fingerprint by which a checkpoint recognizes its problem.
    fingerprint: Callable[[], str]
    #: Builds the task's problems over a basis.
    problems: Callable[[Basis], Problems]
    #: The threads of all workers, or 0 off a cluster.
    cluster_threads: int = 0
    #: Tells why the problems over a basis stay on the host, if a device was named.
    why_on_host: Callable[[Basis], str] = lambda _: ""


@np.errstate(all="ignore")
def fit_on_centers(
    formulation: Formulation,
    data: Dataset,
    settings: CenterSettings,
    previous: FittedModel[Any] | None,
) -> FittedModel[Any]:
    """Fit a reduced-set model to data in this process."""
    progress, threads = Progress(settings, "relative gap"), settings.threads
    with controlled(settings, progress) as control:
        refuse_unsuited(formulation, data.X, settings)
        task = formulation.task(data)
        check_bounds(formulation.effective_C, task.weight)
        is_given = takes_as_given(resolve_kernel(settings, 1.0))
        is_streamed = isinstance(data.X, Streamed) or not (is_given or sp.issparse(data.X))
        X = Streamed.of(data.X) if is_streamed else data.only(task.weight > 0).X
        kernel, gamma = fitted_kernel(settings, X, data.weight * (task.weight > 0), threads)
        place = placing(kernel, str(settings.device))
        stays = partial(why_fit_on_centers_stays, str(settings.device), int(task.sizes.max()))
        source = Source(
            task,
            X,
            data.schema,
            kernel,
            gamma,
            lambda: fingerprint_in_parts(task, data.X, settings),
            lambda basis: Problems(
                task, *((X, basis) if stays(basis) else place(X, basis)), control, threads
            ),
            why_on_host=stays,
        )
        return fit_source(source, settings, control, progress, previous)


# An overflow is reported once it reaches a score or a Hessian.
@np.errstate(all="ignore")
def fit_source(
    source: Source,
    settings: CenterSettings,
    control: Control,
    progress: Progress,
    previous: FittedModel[Any] | None,
) -> FittedModel[Any]:
    """Fit a reduced-set model to the source's rows, from any checkpoint or `previous` model."""
    task, X, kernel, threads = source.task, source.X, source.kernel, settings.threads
    count = center_count(settings.n_centers, int(task.lengths.sum()), len(task.sizes))
    if not kernel.is_valid:
        refuse_indefinite(kernel, X[task.sample(128)])
    if previous is not None and previous.shape[1:] != X.shape[1:]:
        previous = None

    with ExitStack() as stack:
        saved, basis, is_hurried = None, None, False
        points: dict[int, Floats] = {}
        if settings.checkpoint is not None:
            opened = SavedPoints.opened(task.formulation, settings, source.fingerprint)
            saved = stack.enter_context(opened)
        elif previous is not None:
            basis = lasting_basis(previous, task, X, lowered(kernel), count, threads)
        if basis is None:
            basis, points, is_hurried = _new_basis(task, X, kernel, count, settings, control, saved)
        is_resumed = bool(points)
        if previous is not None:
            points = nearest_points(previous, task, basis, threads) | points

        problems = source.problems(basis)
        earlier: list[EarlierWork] = ["checkpoint"] if is_resumed else []
        workload = Workload(
            task.sizes,
            rows=int(task.lengths.sum()),
            earlier=tuple(earlier if previous is None else [*earlier, "warm start"]),
            most_workers=problems.basis.safe_threads(threads),
            why_on_host=source.why_on_host(basis),
            cluster_threads=source.cluster_threads,
            centers=basis.size,
        )
        problems = replace(problems, plan=choose_plan(task.formulation, workload, settings))
        if problems.plan.method == "batched SMO on centers":
            outcomes, calibrator = _solve_as_batch(problems.in_this_process(), settings)
        else:
            outcomes = _solve_all(problems, points, saved, progress)
            calibrator = calibrator_of(problems, outcomes, settings.thresholds)
        model = _assembled(
            problems, outcomes, kernel, shape=X.shape, gamma=source.gamma, schema=source.schema
        )
        model = model if calibrator is None else calibrator.applied_to(model)
        model = cut_short(model, "the choice of centers") if is_hurried else model
        return with_late_calibration_reported(model, control)


def _new_basis(
    task: RowSource,
    X: Data,
    kernel: Kernel,
    count: int,
    settings: CenterSettings,
    control: Control,
    saved: SavedPoints | None,
) -> tuple[Basis, dict[int, Floats], bool]:
    """Choose the centers, or read them from the checkpoint.

    Returns their basis, any saved points by output, and whether `max_time` cut the choice short.
    """
    is_hurried = False
    if (rows := saved.centers() if saved else None) is None:
        seed = int(random_state_of(settings.random_state).randint(2**31 - 1))
        # A checkpoint would keep a hurried choice for good.
        spare = (1 - settings.thresholds.selection_time_fraction) * (settings.max_time or 0)
        is_limited = saved is None and spare < math.inf
        limited = replace(control, deadline=control.deadline - spare if is_limited else math.inf)
        solve = partial(solve_quietly, kernel, settings)
        rows, is_hurried = centers_for(
            task, X, kernel, count, seed, solve, limited, settings.threads
        )
    basis, kept = Basis.of(lowered(kernel), X[rows], settings.threads)
    return basis, saved.use(rows[kept]) if saved else {}, is_hurried


def _solve_all(
    problems: Problems, points: dict[int, Floats], saved: SavedPoints | None, progress: Progress
) -> list[Outcome]:
    """Solve every output, from its entry in `points` or else by way of growing samples.

    Every output is solved on its samples before any is on all rows, in case time runs out.
    """

    def followed(own: Problems, output: int) -> Problems:
        """Return `own` with a callback that shows progress and checkpoints the output's point."""

        def after_step(state: Round) -> None:
            progress(state)
            if saved is not None and state.backend is not None:
                saved.note(output, state.backend.estimate.point)

        return replace(own, control=replace(own.control, callback=after_step))

    def start(own: Problems, output: int) -> Estimate:
        cold = own.cold(output)
        if output in points:
            return Estimate(points[output], _WARM_WIDTH * cold.width)
        return cold

    def on_sample(depth: int, own: Problems, output: int) -> Estimate:
        sizes = [] if output in points else own.levels(output)
        if depth >= len(sizes):
            return estimates[output]
        return own.on_sample(output, sizes[depth], estimates[output])

    def solve(own: Problems, output: int) -> Outcome:
        outcome = followed(own, output).solve(output, estimates[output])
        if saved is not None and outcome.estimate.point.any():
            saved.note(output, outcome.estimate.point)
        return outcome

    began, estimates = time.monotonic(), problems.each(start)
    deepest = len(problems.levels(int(problems.task.sizes.argmax())))
    for depth in reversed(range(deepest)):
        estimates = problems.each(partial(on_sample, depth))
    if deepest and not points:
        progress.expect(_WHOLE_OVER_SAMPLES * (time.monotonic() - began))
    return problems.each(solve)


def _solve_as_batch(problems: Problems, like: Settings) -> tuple[list[Outcome], Calibrator | None]:
    """Solve many small problems, and return the outcomes and the calibrator if one is wanted.

    The rows' coordinates in the basis are computed once. SMO then takes them with a linear kernel.
    """
    rows = problems.task.sample(np.inf)
    part, (features, middle) = problems.task.on(rows), problems.coordinates(rows)
    control = problems.exact_control(int(part.sizes.max()))
    calibrator = Calibrator.for_task(part, control)
    trainer, plan = _planned_trainer(Linear(), like, part, features, control)
    solution = trainer.solve_all(part, plan, calibrator)
    if trainer.space.origin is not None:
        middle = middle + trainer.space.origin

    starts = np.append(0, solution.n_support.cumsum())
    shape = len(solution.n_support), len(rows)
    coefficients = sp.csr_array((solution.coefficients, solution.rows, starts), shape)
    w = (coefficients @ features).T
    with _blas.one_thread():
        points = np.vstack(
            [problems.basis.whitened(w, back=True), solution.intercept - middle @ w]
        ).T

    X = problems.X[rows]

    def certify(outputs: Indices) -> list[Outcome]:
        estimates = [Estimate(point, 0.0, 1) for point in points[outputs]]
        outcomes = list(map(Outcome, estimates))
        with suppress(TimeIsUp):
            if not problems.control.out_of_time():
                batch = _solved_batch(part, outputs, coefficients[outputs])
                bounds = compute_batch_bounds(batch, X, problems.basis, points[outputs])
                outcomes = list(map(problems.judged, estimates, bounds))
        return list(map(alone.no_worse_than_constant, outputs.tolist(), outcomes))

    ends = np.flatnonzero(np.diff(part.sizes.cumsum() // _VARIABLES_AT_ONCE)) + 1
    batches, workers = np.split(np.arange(len(points)), ends), problems.plan.workers
    alone = replace(problems, threads=problems.threads // workers)
    found = parallel_map(certify, batches, workers, problems.control.cancelled)
    return list(chain.from_iterable(found)), calibrator


def _solved_batch(task: Task, outputs: Indices, coefficients: sp.csr_array) -> ProblemBatch:
    """Pose the outputs' problems, each started from its row of `coefficients`."""
    batch = task.batch(outputs)
    coefficients.sort_indices()  # so that each is found by bisection
    owners = batch.segments.spread(np.arange(len(outputs)))
    return batch.starting_at(coefficients[owners, batch.joined.rows])


def solve_quietly(
    kernel: Kernel, like: Settings, task: Task, X: Data, control: Control
) -> Solution:
    """Solve a task on the rows X by SMO, as a step of a larger fit whose settings are `like`."""
    trainer, plan = _planned_trainer(kernel, like, task, X, control)
    return trainer.solve_all(task, plan)


def _planned_trainer(
    kernel: Kernel, like: Settings, task: Task, X: Data, control: Control
) -> tuple[Trainer, Plan]:
    """Return the trainer and plan of `solve_quietly`, which runs on the CPU and reports nothing."""
    settings = Settings(
        kernel=kernel,
        max_iter=int(control.max_iter),
        n_jobs=like.threads,
        thresholds=like.thresholds,
    )
    trainer = Trainer.on_rows(task, X, settings, replace(control, callback=None))
    return trainer, choose_plan(task.formulation, workload_of(task, trainer), settings)


def _assembled(
    problems: Problems, outcomes: list[Outcome], kernel: Kernel, **fields: Any
) -> FittedModel[Any]:
    """Build the model and its certificate from the outcomes. `fields` go to the model."""
    task, points = problems.task, np.array([outcome.estimate.point for outcome in outcomes]).T
    middles = task.summary.middles if len(task.summary.middles) else 0.0
    intercepts = points[-1] + middles
    # Adding the middles back rounds the intercepts, and each row's loss may rise by that error.
    added_losses = (
        np.abs(intercepts - middles - points[-1])
        * task.formulation.effective_C
        * task.summary.totals.sum()
    )
    parts = [
        outcome.certificate(added_loss, problems.control.tol)
        for outcome, added_loss in zip(outcomes, added_losses.tolist(), strict=True)
    ]
    return FittedModel.on_basis(
        Expansion(kernel, problems.basis.centers, sp.csc_array(points[:-1]), intercepts),
        task.formulation.decision_rule(task.summary, None),
        effective_Cs=np.full(len(parts), task.formulation.effective_C),
        epsilons=np.full(len(parts), float(getattr(task.formulation, "epsilon", 0.0))),
        smoothing=task.formulation.loss_smoothing,
        iterations=np.array([outcome.estimate.iterations for outcome in outcomes]),
        certificate=combine(parts),
        diagnostics=Diagnostics(plan=problems.plan),
        **fields,
    )
