"""How a fit runs: its limits, its progress bar, and its problems side by side."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from maxmargin.solver.control import Control, Round
from maxmargin.training.settings import Limits

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextmanager
def controlled(limits: Limits) -> Iterator[Control]:
    """`tol`, `max_iter` and `max_time` from now on, with a bar if `verbose`."""
    control = functools.partial(
        Control,
        tol=float(limits.tol),
        max_iter=math.inf if limits.max_iter < 0 else int(limits.max_iter),
        deadline=time.monotonic() + (limits.max_time or math.inf),
    )
    if not limits.verbose:
        yield control()
        return

    from tqdm.auto import tqdm

    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    with tqdm(total=1.0, desc=limits.title, bar_format=layout, miniters=0) as bar:
        worst = limits.tol * 2

        def show(state: Round) -> None:
            # The violation falls about geometrically, so the bar measures its logarithm.
            nonlocal worst
            violation = min(max(state.violation, limits.tol), 1e300)
            worst = max(worst, violation)
            bar.n = math.log(worst / violation) / math.log(worst / limits.tol)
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
