"""The description of a solve path, and the thresholds between paths.

`training.plan` chooses the path. These values are kept lower, since solvers and models hold them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Method = Literal[
    "batched SMO",
    "block SMO",
    "distributed SMO",
    "batched SMO on centers",
    "SMO on centers",
    "smoothed Newton on centers",
    "batched coordinate descent and Newton",
    "coordinate descent and Newton",
    "batched proximal Newton",
    "proximal Newton",
]
#: The starts that are computed from the data alone.
ColdStart = Literal["zero", "interior point", "coordinate descent", "projection", "greedy"]
#: The starts that carry on from earlier work.
EarlierWork = Literal["checkpoint", "warm start"]
#: The starts that guess the support vectors from a simpler model.
Guess = Literal["reduced-set model", "outlying rows", "previous C"]
#: How the folds of a search share work on one output. See `training.c_path`.
FoldPath = Literal["joint", "parallel", "chained"]


@dataclass(frozen=True)
class Plan:
    """The path of a fit, as chosen before solving. An estimator has it as ``plan_``.

    It describes the fit's largest problem. A smaller class pair may take a simpler path.
    """

    method: Method
    start: ColdStart | EarlierWork | Guess = "zero"
    #: "mixed" iterates in float32 where that is safe, and verifies in float64.
    precision: Literal["float64", "mixed"] = "float64"
    #: "cpu", a PyTorch device, or "cluster".
    device: str = "cpu"
    threads: int = 1
    #: How many problems are solved at once, outside a batch. They share the threads.
    workers: int = 1
    #: Problems of up to this many rows take the method's path for small ones: a batch, SMO in place
    #: of smoothed Newton, or a single task of a cluster.
    largest_small: int = 0
    #: The start of a problem for which `start` has no guess.
    cold_start: ColdStart = "zero"
    #: Whether fits of subsamples come first, to forecast the time and to give a fallback model.
    forecasts: bool = False
    #: On a C path, how each output's folds share work.
    folds: tuple[FoldPath, ...] = ()
    #: On a C path, how many of the first outputs keep their backends from one C to the next.
    kept: int = 0
    #: Why the fit stayed on the host, if a device was named. See `backends.placement`.
    why_on_host: str = ""

    def __str__(self) -> str:
        parts = [self.method, f"start: {self.start}", f"precision: {self.precision}"]
        why = f" ({self.why_on_host})" if self.why_on_host else ""
        parts += [f"device: {self.device}{why}", f"threads: {self.threads}"]
        if not self.method.startswith("batched"):
            parts.append(f"problems at once: {self.workers}")
        if self.folds:
            parts.append(f"folds: {' and '.join(dict.fromkeys(self.folds))}")
        return ", ".join(parts)


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """The sizes at which a fit changes its path. Tests lower them, to take every path cheaply."""

    #: A problem of up to this many variables is one working set, whose kernel rows are computed as
    #: SMO asks for them.
    one_working_set: int = 2048
    #: A larger problem's working sets start at the first size, and grow to the second while most of
    #: their variables move.
    working_set_sizes: tuple[int, int] = (128, 1024)
    #: From this many multiply-adds for a kernel value, reading it is clearly faster than computing.
    worth_caching: float = 100

    #: No larger problem is batched: it gains more from the general solver's threads. For SMO it
    #: must also be one working set.
    largest_batched: int = 30_000
    #: The variables of one batch. With more, NumPy's passes would leave the processor's cache.
    batch_variables: int = 1 << 16
    #: A batched problem that takes more iterations times variables goes to the general solver.
    batch_work: int = 2 * 10**8
    #: A native call begins no problem after this many seconds, so that limits and Ctrl-C are seen.
    batch_seconds: float = 0.05

    #: Below this many rows, a fit is too short to be worth a forecast of its time, and a subsample
    #: too small to give a fallback model.
    least_forecast: int = 1 << 14
    #: The same limit without `verbose` or `max_time`, where the forecast serves only a warning.
    least_silent_forecast: int = 1 << 17
    #: The rows of the first subsample. For the forecast, each one doubles the last.
    first_subsample: int = 2048
    #: Below this many rows, a start from a reduced-set model costs as much as it saves.
    least_reduced_set_start: int = 1 << 16

    #: On centers, a problem of up to this many rows goes straight to SMO.
    largest_exact_on_centers: int = 2048
    #: Batching such problems pays from this many of them.
    least_batch_on_centers: int = 6
    #: Choosing the centers may take this fraction of `max_time`.
    selection_time_fraction: float = 0.4

    #: Where a sample is calibrated in place of all rows, it has about this many for each class.
    calibration_rows: int = 20_000
    #: Such a sample has at least this many rows of a rare class, or all of them.
    least_calibration_rows: int = 4000
