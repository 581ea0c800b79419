"""Fits an SVM to a table with no parameter given.

1. Hold out some rows (`rows`).
2. Learn a kernel on the others (`training.ard`). For wide data, such as pixels or text, also take
   the models on unscaled features (`candidates`).
3. Keep the candidate with the least held-out loss, and walk over its C, width and loss (`trials`).
4. Score the held-out rows by a fit to all the others. That calibrates the probabilities.
5. Let the kernel learn from the held-out rows too, and fit all the rows to the certificate.
"""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from maxmargin._arrays import cells_per_row
from maxmargin._threads import thread_count
from maxmargin._types import Floats, Indices
from maxmargin.calibration.whole_model import uninformed
from maxmargin.formulations.data import class_weights
from maxmargin.model.fitted import FittedModel, Model
from maxmargin.optim.certificate import Certificate, converged
from maxmargin.runtime.progress import shortfall
from maxmargin.runtime.settings import EstimatorSpec
from maxmargin.solvers.reduced_set.centers import center_count
from maxmargin.tables.encode.columns import ClassTarget
from maxmargin.tables.encode.encoding import TableEncoding
from maxmargin.tables.examples import Examples
from maxmargin.training.automatic.candidates import (
    Candidate,
    FeatureRoles,
    Setting,
    is_wide,
    unscaled_candidates,
)
from maxmargin.training.automatic.rows import SelectionRows
from maxmargin.training.automatic.trials import Judge, Scorer, Split, Trial, seconds_until
from maxmargin.training.fit import fit_spec
from maxmargin.training.subsample_fits import USABLE_GAP
from maxmargin.validation.splits import Splitter

#: The kernel is learned on at most this many rows, among which it finds its neighborhoods.
_MOST_LEARNER_ROWS = 30_000
#: Those rows also have at most this many numbers, which bounds the time of a wide table.
_MOST_LEARNER_CELLS = 1 << 21
#: However wide the table, the learner may have this many rows.
_LEAST_LEARNER_ROWS = 3000
#: The learner's steps without the held-out rows.
_FIRST_STEPS = 60
#: Its further steps on all rows.
_LAST_STEPS = 30
#: The length of those, as a fraction of the first.
_LAST_RATE = 0.5
#: Candidates and settings are compared by fits to at most this many rows.
_TRIAL_ROWS = 2000
#: A learned kernel's settings are walked over on up to this many rows, or for a user's scorer. On
#: more, the walk takes several times as long as the fit and seldom moves.
_MOST_ROWS_TO_WALK = 2000
#: On wide data a learned kernel must lower the loss by this fraction, since it is slower.
_LEARNED_MARGIN = 0.05

#: An exact fit to this many rows is quick enough that no trial on a sample has to show it.
_SURELY_EXACT_ROWS = 30_000
#: An exact fit computes at most about this many kernel values in a pass, which is a minute's work
#: for two cores. A larger table gets a model on centers.
_MOST_EXACT_VALUES = 4e9
#: A kernel value counts twice at this many features.
_FEATURES_PER_VALUE = 300
#: The held-out rows of a model on centers are scored by a fit to at most this many rows.
_MOST_ROWS_TO_SCORE_CENTERS = 100_000
#: However short the time, a model has this many centers.
_LEAST_CENTERS = 100
#: A regression is solved to at most this fraction of the noise, which an outlier may make tiny
#: beside the standardized target.
_TOL_OVER_NOISE = 0.05
#: So few distinct rows are fitted to `_TINY_TOL` if they can be. It takes no time, and then weights
#: give the model of repeated rows to many digits.
_TINY_ROWS = 200
_TINY_TOL = 1e-10
#: The parameters that are chosen.
_CHOSEN = ("kernel", "C", "epsilon", "smoothing", "loss", "n_centers")

#: The fractions of `max_time` by which learning, choosing, scoring and the last steps of learning
#: end. The final fit has the rest, less a reserve for its last pass.
_LEARNED_BY = 0.2
_CHOSEN_BY = 0.35
_SCORED_BY = 0.55
_RELEARNED_BY = 0.6
_FITTED_BY = 0.9


_Model = TypeVar("_Model", bound=Model)


@dataclass(frozen=True, kw_only=True)
class AutomaticSettings:
    """What a user may set of an automatic fit."""

    scorer: Scorer | None = None
    #: By class number.
    class_weight: dict[Any, float] | str | None = None
    max_time: float | None = None
    n_jobs: int | None = None
    seed: int = 0
    # The rest apply to the final fit only.
    verbose: bool | int = False
    tol: float = 1e-3
    max_iter: int = -1
    cache_size: float = 200
    shrinking: bool = True
    device: str = "cpu"


class AutomaticFit(NamedTuple):
    """The chosen model, and how it did on held-out rows."""

    #: With the warps that the model's features have.
    encoding: TableEncoding
    spec: EstimatorSpec
    model: Model
    #: The chosen parameters.
    params: dict[str, Any]
    #: The score on the held-out rows, or NaN if there were too few rows to hold any out.
    score: float
    splitter: Splitter
    #: Indices into the splitter's observations, whose features are not warped.
    held_out_rows: Indices
    #: Those rows' probabilities, with a column for each class number, or their predictions.
    held_out: Floats
    #: The text of a convergence warning, if the fit stopped short.
    shortfall: str | None = None


def fit_automatic(
    examples: Examples, encoding: TableEncoding, settings: AutomaticSettings
) -> AutomaticFit:
    """Choose and fit a model for examples that an automatic encoding made."""
    return _Selection(examples, encoding, settings).run()


class _Selection:
    """The state of one automatic fit."""

    def __init__(self, examples: Examples, encoding: TableEncoding, settings: AutomaticSettings):
        self._started, self._examples, self._settings = time.monotonic(), examples, settings
        self._random = np.random.default_rng(settings.seed)
        self._threads = thread_count(settings.n_jobs)
        target = encoding.target
        n_classes = len(target.labels) if isinstance(target, ClassTarget) else 0
        self._is_classifier, factors = n_classes > 0, None
        if n_classes:
            totals = np.bincount(examples.y, examples.weight, n_classes).astype(float)
            factors = class_weights(settings.class_weight, np.arange(n_classes), totals)
        self._splitter = Splitter(examples, encoding, settings.seed)
        self._rows = rows = SelectionRows.of(self._splitter.observations, factors, self._random)
        self._judge = Judge(rows, encoding, n_classes, settings.scorer, self._threads)
        self._roles = FeatureRoles.of(rows.examples.X, encoding)
        #: The rows that the choice may learn from.
        self._seen = rows.without(rows.held_out)

    def _by(self, fraction: float) -> float:
        """Return the reading of `time.monotonic` at this fraction of `max_time`."""
        return self._started + fraction * (self._settings.max_time or math.inf)

    def run(self) -> AutomaticFit:
        candidates, rows = self._candidates(), self._rows
        if not rows.folds:
            candidate = candidates[-1]
            model = self._final_fit(candidate, spec := candidate.spec(Setting(), rows.mean_weight))
            model = uninformed(model).applied_to(model) if self._is_classifier else model
            return self._result(candidate, spec, model, None)
        trial = self._choose(candidates)
        centers = self._centers_for(trial)
        trial = self._on_all_other_rows(trial, centers)
        start = trial.models[0] if _is_on_centers(trial.models[0]) else None
        # Among so many rows the held-out ones add little, and a new kernel needs new centers.
        is_relearned = trial.candidate.is_learned and centers is None
        candidate = self._relearned() if is_relearned else trial.candidate
        spec = _on_centers(candidate.spec(trial.setting, rows.mean_weight), centers)
        model = self._final_fit(candidate, spec, start)
        if self._settings.max_time is not None and start is None and not _is_usable(model):
            candidate, model = trial.candidate, as_fallback(trial.models[0])
            spec = candidate.spec(trial.setting, rows.mean_weight)
        model = trial.calibration.applied_to(model) if trial.calibration else model
        return self._result(candidate, spec, model, trial)

    # The candidates

    def _candidates(self) -> list[Candidate]:
        """Return the candidates, the quickest first, and learn the kernel of one if it suits."""
        rows, roles, found = self._rows, self._roles, list[Candidate]()
        if roles is None or is_wide(self._judge.encoding):
            sample = rows.take(rows.sample(self._seen, _TRIAL_ROWS, self._random))
            found += unscaled_candidates(sample, is_classifier=self._is_classifier)
        if roles is None:
            return found
        most = np.clip(
            _MOST_LEARNER_CELLS // len(roles.scaled), _LEAST_LEARNER_ROWS, _MOST_LEARNER_ROWS
        )
        self._pool = rows.sample(np.arange(len(rows.strata)), int(most), self._random)
        self._learner = roles.learner(
            rows.examples.take(self._pool), self._random, are_classes=self._is_classifier
        )
        if self._settings.max_time is not None:  # in case the learner is stopped at a poor point
            found.append(self._learned())
        seen = np.flatnonzero(np.isin(self._pool, self._seen))
        self._learner.descend(seen, _FIRST_STEPS, self._threads, until=self._by(_LEARNED_BY))
        return [*found, self._learned()]

    def _learned(self) -> Candidate:
        """Return the candidate with the learner's kernel as it now is."""
        assert self._roles is not None
        return self._roles.candidate(self._learner.kernel(), is_classifier=self._is_classifier)

    def _relearned(self) -> Candidate:
        """Go on learning with the held-out rows too, and return the candidate."""
        every, until = np.arange(len(self._pool)), self._by(_RELEARNED_BY)
        self._learner.descend(every, _LAST_STEPS, self._threads, rate=_LAST_RATE, until=until)
        return self._learned()

    # The choice

    def _splits(self, most_rows: float) -> list[Split]:
        """Return a split for each held-out fold, or if that is too many rows, one on a sample."""
        rows = self._rows
        if len(rows.strata) - len(rows.folds[0]) <= most_rows:
            return [(rows.without(fold), fold) for fold in rows.folds]
        return [(rows.sample(self._seen, int(most_rows), self._random), rows.held_out)]

    def _choose(self, candidates: list[Candidate]) -> Trial:
        """Return the trial of the best candidate at its best setting."""
        judge, until, n_rows = self._judge, self._by(_CHOSEN_BY), len(self._rows.strata)
        # A learned kernel's C and width already suit all the rows, unless those are few.
        is_settled = n_rows > _MOST_ROWS_TO_WALK and judge.scorer is None
        is_foregone = is_settled and len(candidates) == 1 and n_rows <= _SURELY_EXACT_ROWS
        splits = self._splits(math.inf if is_foregone else _TRIAL_ROWS)
        # However short the time, there has to be one finished model.
        best = judge.trial(candidates[0], Setting(), splits, math.inf)
        for candidate in candidates[1:]:
            trial = judge.trial(candidate, Setting(), splits, self._by(_SCORED_BY))
            is_slower = candidate.is_learned and not best.candidate.is_learned
            if judge.is_better(trial, best, _LEARNED_MARGIN * is_slower):
                best = trial
        return best if is_settled and best.candidate.is_learned else judge.walk(best, until)

    def _is_on_sample(self, trial: Trial) -> bool:
        """Return whether the trial's fits left out more than their held-out rows."""
        return sum(map(len, trial.splits[0])) < len(self._rows.strata)

    def _centers_for(self, trial: Trial) -> int | None:
        """Return the number of centers if an exact fit would take too long, and otherwise None."""
        model, n_rows = trial.models[0], len(self._examples.y)
        if not isinstance(model, FittedModel) or n_rows <= _TRIAL_ROWS:
            return None
        trial_rows, left = len(trial.splits[0][0]), self._by(_FITTED_BY) - time.monotonic()
        values = len(model.support) / trial_rows * n_rows**2
        work = values * (1 + cells_per_row(self._examples.X) / _FEATURES_PER_VALUE)
        # Larger fits make more passes than the trial, with less overhead, so this holds for them.
        seconds_per_value = trial.seconds / max(len(model.support) * trial_rows, 1)
        if work <= _MOST_EXACT_VALUES and values * seconds_per_value <= left:
            return None
        affordable = left / (seconds_per_value * n_rows)
        default = center_count(None, n_rows, 1)
        return int(min(default, max(affordable, _LEAST_CENTERS)))

    def _on_all_other_rows(self, trial: Trial, centers: int | None) -> Trial:
        """Repeat a trial that ran on a sample with a model like the final one, if time allows."""
        until = self._by(_SCORED_BY)
        if not self._is_on_sample(trial) or time.monotonic() + trial.seconds > until:
            return trial
        splits = self._splits(_MOST_ROWS_TO_SCORE_CENTERS if centers else math.inf)
        spec = _on_centers(trial.candidate.spec(trial.setting), centers)
        full = self._judge.trial(trial.candidate, trial.setting, splits, until, spec)
        is_spoiled = not all(map(_is_usable, full.models)) and self._judge.is_better(trial, full)
        return trial if is_spoiled else full

    # The model

    def _final_fit(self, candidate: Candidate, spec: EstimatorSpec, start: Any = None) -> Model:
        """Fit all the examples as they were given, from the model `start` if there is one."""
        X, y, weight, _ = self._examples
        X, spec = self._judge.features(candidate, X), self._with_settings(spec)
        until = self._by(_FITTED_BY) if len(y) > _TRIAL_ROWS else math.inf
        spec = spec.but(max_time=seconds_until(until), warm_start=start is not None)
        if not self._is_classifier:
            spec = spec.but(tol=min(self._settings.tol, _TOL_OVER_NOISE * candidate.noise**0.5))
        if len(self._rows.strata) <= _TINY_ROWS and len(y) <= _TRIAL_ROWS:
            model = fit_spec(spec.but(tol=min(self._settings.tol, _TINY_TOL)), X, y, weight)
            if shortfall(model, spec.limits()) is None:
                return model
        return fit_spec(spec, X, y, weight, previous=start)

    def _with_settings(self, spec: EstimatorSpec) -> EstimatorSpec:
        """Return the spec with the user's settings, those that its estimator has."""
        given = vars(self._settings) | {"random_state": self._settings.seed}
        if given["max_iter"] < 0:
            del given["max_iter"]
        return spec.but(**given)

    def _result(
        self, candidate: Candidate, spec: EstimatorSpec, model: Model, trial: Trial | None
    ) -> AutomaticFit:
        chosen = {name: spec.parameters[name] for name in _CHOSEN if name in spec.parameters}
        params = {"estimator": spec.name} | chosen
        spec = self._with_settings(spec).but(probability=True)
        # The extra last entry serves the observations without weight, whose number is −1.
        places = np.full(len(self._rows.strata) + 1, -1)
        places[self._rows.held_out] = np.arange(len(self._rows.held_out))
        held_out_rows = np.flatnonzero((places := places[self._rows.numbers]) >= 0)
        return AutomaticFit(
            self._judge.encoding.with_warps(candidate.warps),
            spec,
            model,
            params,
            math.nan if trial is None else trial.score,
            self._splitter,
            held_out_rows,
            np.empty(0) if trial is None else trial.predicted[places[held_out_rows]],
            shortfall(model, spec.limits()),
        )


def _on_centers(spec: EstimatorSpec, centers: int | None) -> EstimatorSpec:
    """Return the spec of the same model on this many centers, or `spec` itself for None."""
    if centers is None:
        return spec
    return EstimatorSpec.of(f"Approximate{spec.name}", n_centers=centers).but(**spec.parameters)


def _is_on_centers(model: Model) -> bool:
    return isinstance(model, FittedModel) and model.on_centers


def _is_usable(model: Model) -> bool:
    """Return whether a fit converged, or nearly so."""
    certificate = model.certificate
    assert certificate is not None
    return converged(certificate.status) or certificate.relative_gap <= USABLE_GAP


def as_fallback(model: _Model) -> _Model:
    """Return a fit to some of the rows with a certificate for all, which claims nothing."""
    rows = model.shape[0] if isinstance(model, FittedModel) else 0
    return replace(
        model,
        certificate=Certificate("time_limit", math.inf, math.inf, -math.inf),
        diagnostics=replace(model.diagnostics, sample_rows=rows),
    )
