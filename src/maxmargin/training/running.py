"""How a fit runs: threads, limits, progress, interruption, and the warning if it falls short."""

from __future__ import annotations

import functools
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

import joblib
import numpy as np
from sklearn.exceptions import ConvergenceWarning

from maxmargin.solver.certificate import Certificate, converged
from maxmargin.solver.control import Control, Round

Item = TypeVar("Item")
Result = TypeVar("Result")

#: A model is called usable if its optimality conditions hold to a tenth of the margin, and its
#: objective is within this share of the optimum. The gap alone says little when C is small.
_USABLE_VIOLATION, _USABLE_GAP = 0.1, 0.01


@functools.cache
def _usable_cores(process: int) -> int:
    """Counts affinity and CPU quota. Reading them is slow, so once for each process."""
    return int(joblib.cpu_count())


def thread_count(n_jobs: int | None) -> int:
    """None is every usable core, capped by OMP_NUM_THREADS; -1 is all, -2 all but one."""
    cores = _usable_cores(os.getpid())
    if n_jobs is None:
        cap = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        return min(cores, int(cap)) if cap.isdecimal() and int(cap) > 0 else cores
    return int(min(n_jobs, 8 * cores) if n_jobs > 0 else max(cores + 1 + n_jobs, 1))


@contextmanager
def all_or_nothing(estimator: Any) -> Iterator[None]:
    """Puts the estimator's attributes back if the body fails or is interrupted."""
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        estimator.__dict__ = before
        raise


@contextmanager
def controlled(estimator: Any) -> Iterator[Control]:
    """The estimator's `tol`, `max_iter` and `max_time` from now on, with a bar if `verbose`."""
    control = functools.partial(
        Control,
        tol=float(estimator.tol),
        max_iter=math.inf if estimator.max_iter < 0 else int(estimator.max_iter),
        deadline=time.monotonic() + (estimator.max_time or math.inf),
    )
    if not estimator.verbose:
        yield control()
        return

    from tqdm.auto import tqdm

    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    with tqdm(total=1.0, desc=type(estimator).__name__, bar_format=layout, miniters=0) as bar:
        worst = estimator.tol * 2

        def show(state: Round) -> None:
            # The violation falls about geometrically, so the bar measures its logarithm.
            nonlocal worst
            violation = min(max(state.violation, estimator.tol), 1e300)
            worst = max(worst, violation)
            bar.n = math.log(worst / violation) / math.log(worst / estimator.tol)
            bar.set_postfix_str(f"KKT violation {state.violation:.2e}", refresh=False)
            bar.update(0)

        yield control(callback=show)


def side_by_side(
    work: Callable[[Item], Result], items: Sequence[Item], lanes: int, control: Control
) -> list[Result]:
    """`work` on each item, `lanes` at a time. An error or Ctrl-C stops the others."""
    if lanes <= 1 or len(items) <= 1:
        return [work(item) for item in items]
    results: list[Any] = [None] * len(items)
    pending = iter(range(len(items)))

    def lane() -> None:
        for position in pending:
            control.out_of_time()
            results[position] = work(items[position])

    with ThreadPoolExecutor(lanes) as pool:
        try:
            running = {pool.submit(lane) for _ in range(min(lanes, len(items)))}
            while running:
                # A signal delivered to another thread does not wake this one.
                done, running = wait(running, timeout=0.1, return_when=FIRST_EXCEPTION)
                for future in done:
                    future.result()
        except BaseException:
            control.cancelled.set()
            raise
    return results


def warn_if_short(estimator: Any, certificate: Certificate, stall_advice: str = "") -> None:
    """Says how far from the optimum a fit stopped, and what to try."""
    if converged(certificate.status):
        return
    cause, advice = {
        "iteration_limit": (
            f"stopped at max_iter={estimator.max_iter}",
            "Raise max_iter, or scale the features.",
        ),
        "time_limit": (
            f"stopped at max_time={estimator.max_time}",
            "Raise max_time, lower C, or scale the features.",
        ),
        "stalled": (
            "stalled at the limit of float64 precision",
            stall_advice or "Scale the features, lower C, or raise tol.",
        ),
    }[certificate.status]
    warnings.warn(
        f"{type(estimator).__name__} failed to converge: it {cause}, with a KKT violation of "
        f"{certificate.kkt_violation:.3g} (tol is {estimator.tol:g}) and a relative duality gap of "
        f"{certificate.relative_gap:.3g}. {_verdict(certificate, estimator.n_iter_)} {advice}",
        ConvergenceWarning,
        stacklevel=3,
    )


def _verdict(certificate: Certificate, iterations: Any) -> str:
    """What the model is worth. One problem that is far off spoils it, however small in the sums."""
    parts = certificate.parts or (certificate,)
    steps = np.broadcast_to(iterations, len(parts)).tolist()
    far = [taken for part, taken in zip(parts, steps, strict=True) if not _is_near(part)]
    if not far:
        return "The model is close to the optimum, and usable."
    if not (untouched := far.count(0)):
        return "The model may be far from the optimum: test it before you rely on it."
    which = "It" if untouched == len(parts) else f"Of its {len(parts)} problems, {untouched}"
    return f"{which} took no step, so do not rely on the model."


def _is_near(part: Certificate) -> bool:
    near = part.kkt_violation <= _USABLE_VIOLATION and part.relative_gap <= _USABLE_GAP
    return near or converged(part.status)
