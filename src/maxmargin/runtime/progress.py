"""What a fit tells its user: the progress bar, and warnings of a long wait or of stopping short."""

from __future__ import annotations

import math
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from maxmargin._arrays import dense, sample_of
from maxmargin._types import Data
from maxmargin.model.fitted import FittedModel, Model, Schema
from maxmargin.optim.certificate import Certificate, converged
from maxmargin.optim.control import Control, Round
from maxmargin.runtime.settings import CenterSettings, Limits

#: With more seconds than this still to go, a fit says what would be faster.
LONG_WAIT = 600.0
#: The seconds between two drawings of the bar.
_TICK = 0.5
#: The violation hardly falls at first, so at least this fraction of a fit counts as done.
_LEAST_DONE = 0.1
#: A fit that overruns this fraction of its forecast is shown as staying at that fraction.
_NEARLY_DONE = 0.9
#: A model is called usable only up to this KKT violation. The gap alone says little when C is
#: small.
_USABLE_VIOLATION = 0.1
#: Its relative duality gap must also be at most this.
_USABLE_GAP = 0.01
#: A feature is blamed for a stall only if its values reach this size.
_LARGE_FEATURE = 30
#: It must also be within this factor of the largest feature.
_NEAR_LARGEST = 100
#: Above this many features, even one number for each would take too much memory.
_MOST_FEATURES = 1 << 24
#: The most items that one message lists.
MOST_NAMED = 5
#: The advice for an exact fit that takes too long.
FEW_CENTERS = (
    "An exact fit's time grows with the square of the rows; that of ApproximateSVC or "
    "ApproximateSVR grows only in proportion."
)


class Progress:
    """The callback of a `Control` that tracks progress. `measure` names what the rounds report."""

    def __init__(
        self, limits: Limits, measure: str = "KKT violation", *, is_exact: bool = False
    ) -> None:
        """Start the clock. With `is_exact`, also count support vectors and warn of a long wait."""
        self._limits, self._measure, self._is_exact = limits, measure, is_exact
        self._began = time.monotonic()
        self._expected_end: float | None = None
        self._worst, self._violation = 2 * limits.tol, math.inf
        self._support, self._counted = 0, -math.inf
        self._may_warn, self._is_rough = is_exact, False

    def expect(self, seconds: float, *, is_rough: bool = False) -> None:
        """Record a forecast of the seconds left. A rough forecast is no cause for a warning."""
        self._expected_end, self._is_rough = time.monotonic() + seconds, is_rough
        self._warn_if_long()

    def __call__(self, state: Round) -> None:
        self._violation = state.violation
        self._worst = max(self._worst, min(state.violation, 1e300))
        is_due = self._limits.verbose and time.monotonic() >= self._counted + _TICK
        if is_due and self._is_exact and state.backend is not None:
            beta = state.backend.coefficients()
            self._support = int(np.count_nonzero(getattr(beta, "values", beta)))
            self._counted = time.monotonic()
        self._warn_if_long()

    def seconds_left(self) -> float:
        """Estimate the time left, from the forecast or else from the violation's decrease."""
        elapsed, tol = time.monotonic() - self._began, self._limits.tol
        if self._expected_end is None:
            # The violation falls about geometrically.
            violation = min(max(self._violation, tol), self._worst)
            done = math.log(self._worst / violation) / math.log(self._worst / tol)
            total = elapsed / max(done, _LEAST_DONE)
        else:
            total = max(self._expected_end - self._began, elapsed / _NEARLY_DONE)
        return max(min(total, self._limits.max_time or math.inf) - elapsed, 0.0)

    def _warn_if_long(self) -> None:
        """Warn, at most once, if an exact fit has over `LONG_WAIT` seconds to go."""
        # With no forecast, the violation tells little until the fit has run for a while.
        is_early = self._expected_end is None and time.monotonic() < self._began + LONG_WAIT / 3
        if not self._may_warn or self._is_rough or is_early:
            return
        if (left := self.seconds_left()) > LONG_WAIT:
            self._may_warn = False
            warnings.warn(
                f"{self._limits.title} may need another {left / 60:,.0f} minutes. {FEW_CENTERS}",
                stacklevel=1,
            )

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Show the bar, drawn by a thread of its own since one round can take many seconds."""
        from tqdm.auto import tqdm

        layout, ended = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}", threading.Event()
        with tqdm(total=1.0, desc=self._limits.title, bar_format=layout) as bar:

            def tick() -> None:
                while not ended.wait(_TICK):
                    self._draw(bar, self.seconds_left())

            (ticker := threading.Thread(target=tick, daemon=True)).start()
            try:
                yield
            finally:
                ended.set()
                ticker.join()
            self._draw(bar, 0.0)

    def _draw(self, bar: Any, left: float) -> None:
        """Redraw the bar for `left` seconds to go, with the latest figures."""
        elapsed = time.monotonic() - self._began
        bar.n = elapsed / (elapsed + left) if left else 1.0
        facts = [
            left and f"about {bar.format_interval(left)} left",
            self._support and f"{self._support:,} support vectors",
            self._violation < math.inf and f"{self._measure} {self._violation:.2e}",
        ]
        bar.set_postfix_str(", ".join(fact for fact in facts if isinstance(fact, str)))


def controlled(limits: Limits, progress: Progress | None = None) -> AbstractContextManager[Control]:
    """Provide a `Control` for these limits, with the clock started, and a bar if `verbose`."""
    if progress is None and limits.verbose:
        progress = Progress(limits)
    control = Control(
        tol=float(limits.tol),
        max_iter=math.inf if limits.max_iter < 0 else int(limits.max_iter),
        deadline=time.monotonic() + (limits.max_time or math.inf),
        callback=progress,
    )
    return _with_bar(control, progress) if progress and limits.verbose else nullcontext(control)


@contextmanager
def _with_bar(control: Control, progress: Progress) -> Iterator[Control]:
    with progress.shown():
        yield control


def shortfall(model: Model, limits: Limits) -> str | None:
    """Return the text of the convergence warning, or None if the fit converged."""
    certificate = model.certificate
    if certificate is None or converged(certificate.status):
        return None
    if rows := model.diagnostics.sample_rows:
        return (
            f"{limits.title} failed to converge: max_time={limits.max_time} is too short for all "
            f"rows, so the model is the fit of a sample of {rows:,}. {FEW_CENTERS}"
        )
    if step := model.diagnostics.cut_step:
        return (
            f"{limits.title} ran out of time: max_time={limits.max_time} cut short {step}. "
            "Raise max_time."
        )
    cause, advice = {
        "iteration_limit": (
            f"stopped at max_iter={limits.max_iter}",
            "Raise max_iter, or scale the features.",
        ),
        "time_limit": (
            f"stopped at max_time={limits.max_time}",
            "Raise max_time, lower C, or scale the features.",
        ),
        "stalled": (
            "stalled at the limit of float64 precision",
            model.diagnostics.stall_advice or "Scale the features, lower C, or raise tol.",
        ),
    }[certificate.status]
    gap, tol = f"a relative duality gap of {certificate.relative_gap:.3g}", f"tol is {limits.tol:g}"
    found = f"a KKT violation of {certificate.kkt_violation:.3g} ({tol}) and {gap}"
    if isinstance(limits, CenterSettings):
        found = f"{gap} ({tol})" if np.isfinite(certificate.relative_gap) else "no gap proved"
    return (
        f"{limits.title} failed to converge: it {cause}, with {found}. "
        f"{_verdict(certificate, model)} {advice}"
    )


def _verdict(certificate: Certificate, model: Model) -> str:
    """Say in a sentence whether the model is usable. One problem that is far off spoils it."""
    parts = certificate.parts or (certificate,)
    steps = np.broadcast_to(model.iterations, len(parts)).tolist()
    far = [taken for part, taken in zip(parts, steps, strict=True) if not _is_near(part)]
    if not far:
        return "The model is close to the optimum, and usable."
    if not (untouched := far.count(0)):
        if isinstance(model, FittedModel) and not len(model.support):
            return "No better model than a constant was found."
        return "The model may be far from the optimum: test it before you rely on it."
    which = "It" if untouched == len(parts) else f"Of its {len(parts)} problems, {untouched}"
    return f"{which} took no step, so do not rely on the model."


def _is_near(part: Certificate) -> bool:
    """Return whether one problem's solution is near enough to the optimum to be usable."""
    near = part.kkt_violation <= _USABLE_VIOLATION and part.relative_gap <= _USABLE_GAP
    return near or converged(part.status)


def scale_advice(X: Data, schema: Schema) -> str:
    """Return advice that names the features large enough to cause a stall, or "" if none is."""
    if X.ndim != 2 or X.dtype != float or X.shape[1] > _MOST_FEATURES:
        return ""
    sizes = np.nan_to_num(dense(abs(sample_of(X, 1024)).max(axis=0))).ravel()
    count = np.count_nonzero(sizes >= max(_LARGE_FEATURE, sizes.max() / _NEAR_LARGEST))
    listed = ", ".join(
        f"{at if schema.names is None else repr(schema.names[at])} (up to {sizes[at]:.3g})"
        for at in np.argsort(-sizes)[: min(count, MOST_NAMED)]
    )
    if not listed:
        return ""
    return f"The cause is the scale of feature {listed}. Standardize the features, or lower C."
