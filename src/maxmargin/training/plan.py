"""Chooses the path of a fit: its method, start, precision and parallelism.

`choose_plan` is a pure function of the formulation, a `Workload` and the settings. Only what a
solver learns from its own progress is decided elsewhere:

- SMO rises to float64 when float32 stops helping (`solvers.smo.solve`), and restarts from a
  low-rank interior point when it is very slow (`solvers.smo.interior_point_start`).
- An interior-point start is left out if coordinate descent shows few support vectors
  (`solvers.smo.starts`). SMO restarts from one if it is slow after all.
- A problem that a batch leaves unfinished goes on in the general solver.
- The linear methods hand over to one another (`solvers.linear.solve`).
- Smoothed Newton turns to working sets if few rows are support vectors (`solvers.reduced_set`).
- A start from a reduced-set model is given up if a trial fit shows that the data is not noisy.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from maxmargin._types import Data, Floats, Indices
from maxmargin.formulations.base import Formulation, Task
from maxmargin.formulations.classification import NuClassification
from maxmargin.formulations.linear import LinearFormulation
from maxmargin.formulations.novelty import OneClass
from maxmargin.optim.paths import ColdStart, EarlierWork, FoldPath, Guess, Method, Plan
from maxmargin.runtime.settings import CenterSettings, Limits, Settings
from maxmargin.solvers.linear.batched import MOST_WORK
from maxmargin.solvers.smo.starts import stiffness_of
from maxmargin.solvers.smo.trainer import Trainer
from maxmargin.tiles.interface import KernelRows
from maxmargin.tiles.native import NativeRows

#: An interior-point step is cubic in the features, so it takes at most this many.
_MOST_INTERIOR_FEATURES = 2048
#: A linear ν problem starts by coordinate descent from this many features on. Below, SMO is faster.
_LEAST_NU_DESCENT_FEATURES = 200
#: For a linear start, dense rows or w may take this many times the data's memory.
_MOST_GROWTH = 8
#: They may always take this many numbers, which is 128 MiB. So may a batch's rows on centers.
_SMALL_TABLE = 1 << 24
#: From this many numbers, a centered one-class problem is projected sooner than SMO solves it.
_LEAST_PROJECTED = 30_000
#: That takes this many rows for each feature, or the origin may lie outside them.
_ROWS_PER_FEATURE = 4
#: A linear one-class problem is light if it has at most this many features.
_MOST_LIGHT_FEATURES = 32
#: Its support vectors' kernel rows must also hold at most this many values.
_MOST_LIGHT_VALUES = 1e6
#: Up to this ν, a problem is batched at twice the usual size.
_SMALL_NU = 0.25
#: A novelty detector with fewer support vectors does not repay the search for outlying rows.
_LEAST_RANKED = 90
#: A start's work cannot count against max_iter, so max_iter must exceed this for each variable.
_AMPLE_STEPS = 10
#: A reduced-set start does not pay if a kernel value takes more multiply-adds than this.
_MOST_COST_FOR_CENTERS = 64
#: Beside its multiply-adds, a kernel value costs about this many for its elementwise function.
_EXPONENTIAL_COST = 20
#: On a C path, problems whose kernel matrices take fewer multiply-adds than this are small.
_LEAST_PATH_WORK = 3e7
#: On a C path, a single problem of up to this many rows is batched too.
_LARGEST_LONE_BATCH = 400
#: On centers, a problem of up to this many rows is too small to split among threads.
_MOST_ROWS_ON_ONE_THREAD = 1 << 15
#: With fewer multiplications per product with X, threads would only queue for the interpreter lock.
_LEAST_PARALLEL_PRODUCT = 100_000


class LinearKernel(NamedTuple):
    """The data under a linear kernel, and how hard its largest problem is."""

    features: int
    #: The numbers in X as a dense table.
    cells: int
    #: The numbers that X stores, which are fewer if it is sparse.
    stored: int
    #: From `stiffness_of`.
    stiffness: float


class CPathLoad(NamedTuple):
    """The memory that a C path needs and has, and what its backends can share."""

    #: For each output, whether its backend stores kernel values, as a matrix or in a cache.
    stores_kernel: np.ndarray
    #: For each output, the bytes that its backends would hold from one C to the next.
    bytes_kept: Floats
    #: The bytes that may be held so.
    budget: float
    #: Whether the backend's memory may hold more than one problem.
    holds_several: bool = True
    #: Whether each fold is calibrated, which needs its own backend, one fold at a time.
    calibrates: bool = False
    #: How many folds may run at once. It is over 1 only if they then share their passes.
    fold_workers: int = 1


class Workload(NamedTuple):
    """A summary of the data, as far as it bears on the path. A method reads only its own part."""

    #: The rows of each problem.
    sizes: Indices
    #: The rows that have weight, in all.
    rows: int
    #: What there is to carry on from, the preferred first.
    earlier: tuple[EarlierWork, ...] = ()
    #: Whether there are rows that the warm start's model has not seen.
    has_new_rows: bool = False
    #: How many problems may run at once, for the backend's memory and the kernel's thread safety.
    most_workers: int = 1
    #: Why `backends.placement` keeps the work on the host, if the settings name a device.
    why_on_host: str = ""

    # An exact kernel fit

    #: The multiply-adds of one kernel value.
    kernel_cost: float = 1.0
    is_valid_kernel: bool = True
    #: Whether the native tiles compute the kernel's values in the general solver.
    is_native: bool = True
    #: Whether native code can compute or read them in a batch, as it can for the linear kernel.
    can_batch: bool = True
    #: Whether the whole kernel matrix is in memory.
    is_stored: bool = False
    #: The size up to which a problem is one working set.
    one_working_set: int = 0
    #: Whether float32 has the range and the precision for the largest problem.
    suits_float32: bool = False
    #: The size from which a problem repays its device, or 0 on the CPU.
    least_device_size: int = 0
    linear_kernel: LinearKernel | None = None
    #: Whether it is a one-class problem whose optimum is probably w = 0, from `_surrounds_origin`.
    surrounds_origin: bool = False
    #: Whether it is a novelty detector whose kernel tells which rows to start on.
    ranks_outliers: bool = False
    c_path: CPathLoad | None = None
    #: The threads of all workers, or 0 off a cluster.
    cluster_threads: int = 0

    # A fit on centers

    centers: int = 0

    # `LinearSVC` and `LinearSVR`

    is_l1: bool = False
    #: The multiplications of one product with X.
    product_work: float = 0.0
    #: The multiplications that a batch would have to allow one problem.
    least_work: float = 0.0

    @property
    def largest(self) -> int:
        """The rows of the largest problem."""
        return int(self.sizes[self.sizes.argmax()])  # `max` takes longer on a tiny array


def choose_plan(
    formulation: Formulation | LinearFormulation, workload: Workload, settings: Limits
) -> Plan:
    """Return the path by which to fit this formulation to such data, with these settings."""
    if isinstance(formulation, LinearFormulation):
        return _linear_plan(workload, settings)
    assert isinstance(settings, Settings)
    if why := workload.why_on_host:
        on_host = workload._replace(why_on_host=""), replace(settings, device="cpu")
        return replace(choose_plan(formulation, *on_host), why_on_host=why)
    if isinstance(settings, CenterSettings):
        return _reduced_set_plan(workload, settings)
    if workload.cluster_threads:
        return _cluster_plan(formulation, workload)
    if workload.c_path is not None:
        return _c_path_plan(formulation, workload, workload.c_path, settings)
    return _smo_plan(formulation, workload, settings)


def _smo_plan(formulation: Formulation, workload: Workload, settings: Settings) -> Plan:
    """Plan an exact fit in this process."""
    is_projected = workload.surrounds_origin and settings.max_iter < 0
    largest_small = 0 if is_projected else _largest_batched(formulation, workload, settings)
    is_batched, earlier = workload.largest <= largest_small, workload.earlier
    cold: ColdStart = "projection" if is_projected else "zero"
    if not (is_batched or is_projected):
        is_greedy = _suits_greedy_start(formulation, workload)
        cold = "greedy" if is_greedy else _cold_start(formulation, workload, settings)
    # An interior point solves for every row, and so beats a guess that leaves some out.
    if earlier == ("warm start",) and workload.has_new_rows and cold == "interior point":
        earlier = ()
    is_ranked = workload.ranks_outliers and cold != "greedy"
    guess: ColdStart | Guess = "outlying rows" if is_ranked else cold
    if _suits_reduced_set_start(formulation, workload, settings):
        guess = "reduced-set model"
    return Plan(
        "batched SMO" if is_batched else "block SMO",
        start=earlier[0] if earlier else guess,
        precision="mixed" if workload.suits_float32 and not is_batched else "float64",
        device=str(settings.device) if workload.least_device_size and not is_batched else "cpu",
        threads=settings.threads,
        workers=workload.most_workers,
        largest_small=largest_small,
        cold_start=cold,
        forecasts=_wants_forecast(formulation, workload, settings),
    )


def _largest_batched(formulation: Formulation, workload: Workload, settings: Settings) -> int:
    """Return the size up to which SMO's problems are batched, or 0 if none is."""
    if not workload.can_batch:
        return 0
    limit = workload.one_working_set
    # A larger problem is still quick in one piece if its kernel rows are only read, or if a small ν
    # needs few of them.
    is_sparse = getattr(formulation, "nu", 1.0) <= _SMALL_NU
    if (linear := workload.linear_kernel) is not None:
        is_sparse = _is_light(formulation, workload.largest, linear.features)
    if (is_sparse or workload.is_stored) and 8 * (2 * limit) ** 2 <= settings.cache_bytes:
        limit *= 2
    limit = min(limit, settings.thresholds.largest_batched)
    if not workload.least_device_size:
        return limit
    # A device leaves its small problems to the host, if there are several.
    is_small = workload.sizes < workload.least_device_size
    return min(limit, workload.least_device_size - 1) if is_small.sum() > 1 else 0


def _is_light(formulation: Formulation, size: int, features: int) -> bool:
    """Return whether a linear kernel's problem is one-class, and too quick to repay keeping w."""
    values = getattr(formulation, "nu", 1.0) * size**2
    is_one_class = not formulation.ignores_origin
    return is_one_class and features <= _MOST_LIGHT_FEATURES and values <= _MOST_LIGHT_VALUES


def _cold_start(formulation: Formulation, workload: Workload, settings: Settings) -> ColdStart:
    """Choose the start of a large problem under the linear kernel. Any other starts at zero.

    It is an interior point if there are few features and SMO would take many rounds, and otherwise
    comes from dual coordinate descent. A one-class problem is no harder for a larger scale.
    """
    if (linear := workload.linear_kernel) is None or formulation.effective_C == math.inf:
        return "zero"
    size = workload.largest * formulation.variables_per_row
    if size <= workload.one_working_set or 0 <= settings.max_iter <= _AMPLE_STEPS * size:
        return "zero"
    room = max(_MOST_GROWTH * linear.stored, _SMALL_TABLE)
    is_narrow = linear.features <= _MOST_INTERIOR_FEATURES and linear.cells <= room
    is_one_class = not formulation.ignores_origin
    if is_narrow and not is_one_class and linear.stiffness > linear.features:
        return "interior point"
    has_room_for_w = linear.features <= min(room, np.iinfo(np.int32).max)
    is_wide = linear.features >= _LEAST_NU_DESCENT_FEATURES
    is_worthwhile = formulation.is_soft_margin or is_one_class or is_wide
    return "coordinate descent" if is_worthwhile and has_room_for_w else "zero"


def _suits_greedy_start(formulation: Formulation, workload: Workload) -> bool:
    """Return whether β cannot start at zero, and each non-zero costs the host a kernel row."""
    return (
        isinstance(formulation, NuClassification | OneClass)
        and workload.linear_kernel is None
        and workload.is_native
        and workload.is_valid_kernel
        and not workload.least_device_size
    )


def _suits_reduced_set_start(
    formulation: Formulation, workload: Workload, settings: Settings
) -> bool:
    """Return whether a fit is large enough, and its kernel cheap enough, to start from centers."""
    return bool(
        len(workload.sizes) == 1
        and workload.sizes[0] >= settings.thresholds.least_reduced_set_start
        and formulation.is_soft_margin
        and settings.max_iter < 0
        and settings.device == "cpu"
        and workload.is_valid_kernel
        and workload.is_native
        and workload.kernel_cost <= _MOST_COST_FOR_CENTERS
    )


def _wants_forecast(formulation: Formulation, workload: Workload, settings: Settings) -> bool:
    """Return whether a fit may be long, and fits of subsamples would tell how long."""
    thresholds, is_asked = settings.thresholds, settings.verbose or settings.max_time is not None
    least = thresholds.least_forecast if is_asked else thresholds.least_silent_forecast
    return (
        workload.rows >= least
        and "warm start" not in workload.earlier
        and settings.kernel != "precomputed"
        and formulation.effective_C < math.inf
    )


def _c_path_plan(
    formulation: Formulation, workload: Workload, load: CPathLoad, settings: Settings
) -> Plan:
    """Plan one C of a C path. The first outputs get the memory budget."""
    kept = int(np.count_nonzero(load.bytes_kept.cumsum() <= load.budget))
    kept = kept if load.holds_several else min(kept, 1)
    # A path pays Python's overhead for each problem, which only a large, kept matrix makes up for.
    # Other problems are solved as in a plain fit, if that batches them.
    typical = float(np.median(workload.sizes))
    is_small = typical**2 * (workload.kernel_cost + _EXPONENTIAL_COST) < _LEAST_PATH_WORK
    are_many = len(workload.sizes) > 1 and (is_small or kept < len(workload.sizes))
    if are_many or workload.largest <= _LARGEST_LONE_BATCH:
        plain = _smo_plan(formulation, workload, settings)
        if typical <= plain.largest_small:
            return replace(plain, start="previous C", forecasts=False)
    can_join = formulation.is_soft_margin and workload.is_native and load.holds_several
    shared: FoldPath = "parallel" if load.fold_workers > 1 else "chained"
    shared = "joint" if can_join and not load.calibrates else shared
    # Kernel values that are stored and kept serve every fold and every C as it is.
    folds: tuple[FoldPath, ...] = tuple(
        "chained" if stores and output < kept else shared
        for output, stores in enumerate(load.stores_kernel.tolist())
    )
    # Coordinate descent is no better a start than the previous C.
    is_interior = _cold_start(formulation, workload, settings) == "interior point"
    largest = int(workload.sizes.argmax())
    is_stored = load.stores_kernel[largest] and largest < kept
    return Plan(
        "block SMO",
        start="interior point" if is_interior else "previous C",
        precision="mixed" if workload.suits_float32 and not is_stored else "float64",
        device=str(settings.device) if workload.least_device_size else "cpu",
        threads=settings.threads,
        workers=workload.most_workers,
        cold_start="interior point" if is_interior else "zero",
        folds=folds,
        kept=kept,
    )


def _cluster_plan(formulation: Formulation, workload: Workload) -> Plan:
    """Plan an exact fit on a cluster: one task solves a small problem, and all share a large one.

    A problem is small if it is one working set, or no more than one thread's part of all the work.
    """
    sizes, work = workload.sizes, workload.sizes.astype(float) ** 2
    is_small = (work <= work.sum() / workload.cluster_threads) | (sizes <= workload.one_working_set)
    # A hard margin's refusal names rows, which only the client can number.
    is_small &= len(sizes) > 1 and formulation.effective_C < math.inf
    is_large = workload.largest * formulation.variables_per_row > workload.one_working_set
    return Plan(
        "distributed SMO",
        start=workload.earlier[0] if workload.earlier else "zero",
        precision="mixed" if is_large else "float64",
        device="cluster",
        threads=workload.cluster_threads,
        workers=min(workload.cluster_threads, len(sizes)) if is_small.all() else 1,
        largest_small=int(sizes[is_small].max(initial=0)),
    )


def _reduced_set_plan(workload: Workload, settings: CenterSettings) -> Plan:
    """Plan a fit on centers: SMO on the rows' coordinates if they are few, and else Newton."""
    thresholds, count, largest = settings.thresholds, len(workload.sizes), workload.largest
    largest_small = thresholds.largest_exact_on_centers if settings.max_iter != 0 else 0
    is_newton = largest > largest_small
    method: Method = "smoothed Newton on centers" if is_newton else "SMO on centers"
    has_room = workload.rows * workload.centers <= _SMALL_TABLE
    if not is_newton and count >= thresholds.least_batch_on_centers and has_room:
        method = "batched SMO on centers"
    are_many = count >= 2 * settings.threads and largest <= _MOST_ROWS_ON_ONE_THREAD
    return Plan(
        method,
        start=workload.earlier[0] if workload.earlier and is_newton else "zero",
        precision="mixed" if is_newton else "float64",
        device="cluster" if workload.cluster_threads else str(settings.device),
        threads=settings.threads,
        workers=workload.most_workers if are_many else 1,
        largest_small=largest_small,
    )


def _linear_plan(workload: Workload, settings: Limits) -> Plan:
    """Plan `LinearSVC` or `LinearSVR`, whose problems all have the same rows."""
    threads, is_small = settings.threads, workload.rows <= settings.thresholds.largest_batched
    is_batched = is_small and workload.least_work <= MOST_WORK
    method: Method = "proximal Newton" if workload.is_l1 else "coordinate descent and Newton"
    is_parallel = workload.product_work >= _LEAST_PARALLEL_PRODUCT
    return Plan(
        cast(Method, f"batched {method}") if is_batched else method,
        threads=threads,
        workers=min(threads, len(workload.sizes)) if is_parallel else 1,
        largest_small=workload.rows if is_batched else 0,
    )


def workload_of(task: Task, trainer: Trainer, outputs: Indices | None = None) -> Workload:
    """Summarize the problems of `outputs`, by default all, on a trainer's kernel and device."""
    sizes = task.sizes if outputs is None else task.sizes[outputs]
    formulation, kernel, largest = task.formulation, trainer.factory.rows, int(sizes.argmax())
    size = int(sizes[largest])
    factory = trainer.factory
    factory = factory.for_pairs_of(task.groups, size) if len(task.sizes) > 1 else factory
    one_working_set = factory.policy.largest_single_set(kernel)
    can_batch = (kernel.stored or kernel.native_tiles()) is not None
    is_large = size * (1 if can_batch else formulation.variables_per_row) > one_working_set
    on_device = factory.least_device_size > 0
    suits_float32, linear = False, None
    # A Python kernel has no use for these facts, and its diagonal may be slow.
    if (is_large or on_device) and not kernel.calls_python:
        output = largest if outputs is None else int(outputs[largest])
        problem, diagonal = task.problem(output, kernel.diagonal), kernel.diagonal()
        is_moderate = factory.policy.suits_float32(problem, np.abs(diagonal[problem.rows]).max())
        suits_float32 = is_moderate and bool(on_device or kernel.float32())
        if (X := kernel.explicit) is not None and formulation.effective_C < math.inf:
            stiffness = stiffness_of(problem, diagonal)
            linear = LinearKernel(X.shape[1], X.shape[0] * X.shape[1], X.size, stiffness)
    return Workload(
        sizes,
        rows=len(task.grouped_rows),
        most_workers=factory.n_workers(sizes, trainer.threads),
        why_on_host=factory.why_on_host,
        kernel_cost=kernel.cost,
        is_valid_kernel=trainer.space.kernel.is_valid,
        is_native=kernel.is_native,
        can_batch=can_batch,
        is_stored=kernel.stored is not None,
        one_working_set=one_working_set,
        suits_float32=suits_float32,
        least_device_size=factory.least_device_size,
        linear_kernel=linear,
        surrounds_origin=_surrounds_origin(formulation, kernel, trainer.space.X),
        ranks_outliers=_ranks_outliers(formulation, kernel, size),
    )


def _ranks_outliers(formulation: Formulation, kernel: KernelRows, size: int) -> bool:
    """Return whether a novelty detector has many support vectors, and a decaying kernel."""
    if not isinstance(formulation, OneClass) or formulation.nu * size < _LEAST_RANKED:
        return False
    steps = kernel.program.steps if isinstance(kernel, NativeRows) else []
    return bool(steps) and steps[-1].operation == "decay"


def _surrounds_origin(formulation: Formulation, kernel: KernelRows, X: Data) -> bool:
    """Return whether a linear one-class problem has many rows, with a mean near the origin.

    Near is within one feature's standard deviation.
    """
    if formulation.ignores_origin or not kernel.keeps_w or _is_light(formulation, *X.shape):
        return False
    (count, features), room = X.shape, max(_MOST_GROWTH * X.size, _SMALL_TABLE)
    most_features = min(count // _ROWS_PER_FEATURE, _MOST_INTERIOR_FEATURES)
    if not (_LEAST_PROJECTED <= count * features <= room and features <= most_features):
        return False
    mean = np.asarray(X.mean(axis=0))
    return bool(features * np.square(mean).sum() <= kernel.diagonal().mean())
