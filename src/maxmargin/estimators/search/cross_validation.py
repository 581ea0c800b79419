"""Cross-validation by scikit-learn's splitters and scorers, on threads or on a Dask cluster.

`training.cross_validation` fits the folds.
"""

from __future__ import annotations

import inspect
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring, r2_score
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing

from maxmargin._deadline import TimeIsUp
from maxmargin._threads import parallel_map
from maxmargin._types import Floats, Indices
from maxmargin.calibration.platt_scaling import Calibrator
from maxmargin.distributed.collections import (
    client_for_tasks,
    in_memory,
    is_collection,
    size_in_bytes,
)
from maxmargin.estimators.base import adopt, checked_samples, dataset_for, parts_of
from maxmargin.estimators.classification import SVC
from maxmargin.estimators.regression import SVR
from maxmargin.estimators.search.grids import Cell, FoldScore, target_unit
from maxmargin.formulations.data import numbered
from maxmargin.model import voting
from maxmargin.optim.certificate import converged
from maxmargin.optim.control import Control
from maxmargin.training.cross_validation import Folds, Rung, too_rare

#: The largest data that a search gathers from Dask or copies to every worker, in bytes.
COPYABLE_BYTES = 2**30

#: The tolerance of a fit to a subsample, in margins or in standard deviations of the targets. It
#: changes a score far less than subsampling does.
_ROUGH_TOL = 0.1

#: A callback that receives a cell with its score in each fold of a job, by the fold's number.
Record = Callable[[Cell, Mapping[int, FoldScore]], None]


class _TestRows(NamedTuple):
    """A fold's test rows, with their decision scores if the solver has already computed them."""

    X: Any
    scores: Floats | None
    classes: Any = None


class _FoldSVC(SVC):
    """An `SVC` that answers a scorer from cached scores when given that very X."""

    known = _TestRows(None, None)
    #: The labels that it predicted for the test rows, if it was asked for them.
    predicted: np.ndarray | None = None

    def decision_function(self, X: Any) -> Floats:
        if self.known.scores is None or X is not self.known.X or len(self.known.classes) > 2:
            return super().decision_function(X)
        return self.known.scores[:, 0].copy()

    def predict(self, X: Any) -> np.ndarray:
        if X is not self.known.X:
            return super().predict(X)
        _, scores, classes = self.known
        if scores is None:
            self.predicted = super().predict(X)
        else:
            winners = voting.winners(scores, len(classes), break_ties=self.break_ties)
            self.predicted = classes[winners]
        return self.predicted.copy()


class _FoldSVR(SVR):
    """An `SVR` that answers a scorer from cached scores when given that very X."""

    known = _TestRows(None, None)

    def predict(self, X: Any) -> Floats:
        if self.known.scores is None or X is not self.known.X:
            return super().predict(X)
        scores = self.known.scores.copy()
        return scores[:, 0] if scores.shape[1] == 1 else scores


class CrossValidation:
    """The data, folds and scorer that all grid cells share. It can be pickled for a cluster."""

    def __init__(
        self, estimator: SVC | SVR, X: Any, y: Any, sample_weight: Any, control: Control
    ) -> None:
        """Validate the data. `estimator` has every parameter that the grid does not set."""
        kind = _FoldSVC if is_classifier(estimator) else _FoldSVR
        self.model = model = kind(**estimator.get_params(deep=False))
        given = dataset_for(model, checked_samples(model, X, reset=True), y, sample_weight)
        formulation, settings = parts_of(model)
        self.folds = Folds(formulation, given, settings, control)
        self._weighted = sample_weight is not None
        self._given_X = X.tocsr() if hasattr(X, "tocsr") else _indexable(X)
        self._given_y = _indexable(y)
        self.tol, self.max_iter = control.tol, control.max_iter

    def on(self, rung: Rung) -> CrossValidation:
        """Return the cross-validation of one rung. On a subsample, its fits are rough."""
        part, task = copy(self), self.folds.task
        part.folds = self.folds.on(rung)
        if rung.rows is not None:
            unit = 1.0 if is_classifier(self.model) else target_unit(task.y, task.weight)
            part.tol = max(self.tol, _ROUGH_TOL * unit)
        return part

    def use_scoring(self, scoring: Any) -> None:
        """Choose the scorer, and turn off probability calibration if the scorer cannot need it."""
        self._scorer = check_scoring(self.model, scoring)
        needs = getattr(self._scorer, "_response_method", None if scoring else "predict")
        if needs == "predict_proba" and not hasattr(self.model, needs):
            raise ValueError(f"scoring={scoring!r} needs probabilities. Set probability=True.")
        if needs not in (None, "predict_proba") and is_classifier(self.model):
            self.model.probability = False  # calibrating every fold would change no score
        if is_classifier(self.model) and scoring in (None, "accuracy"):
            self._scorer = _accuracy
        elif not is_classifier(self.model) and scoring in (None, "r2"):
            self._scorer = _r2
        if self._weighted and not _accepts_weights(self._scorer):
            self._weighted = False
            warnings.warn(
                f"scoring={scoring!r} takes no sample_weight, so the weights count in training, "
                "but the scores count each row with weight once.",
                stacklevel=4,
            )

    def split(self, cv: Any, groups: Any) -> None:
        """Add the splits that scikit-learn's `cv` argument gives to `folds`."""
        folds, task = self.folds, self.folds.task
        if (classes := task.summary.classes) is not None and isinstance(cv, Integral):
            counts = np.bincount(task.y[task.weight > 0])
            if counts.min() < cv:
                rarest = classes[counts.argmin()]
                raise too_rare(rarest, f"has fewer rows ({counts.min()}) than folds ({cv})")
        splitter = check_cv(cv, self._given_y, classifier=classes is not None)
        splits = splitter.split(self._given_X, self._given_y, groups)
        if groups is not None and Calibrator.serves(task):
            folds.data = replace(folds.data, group_ids=_group_ids(groups, len(task.weight)))
        for train, test in splits:
            folds.add(train, test)
        if not folds.splits:
            raise ValueError("cv gave no folds. If it is a generator, it may have been used up.")
        if not self._weighted:  # a scorer that takes no weights must not see rows of weight 0
            folds.stop_scoring(np.flatnonzero(folds.sample_weight == 0))

    def evaluate(
        self, cells: Sequence[Cell], control: Control, threads: int
    ) -> Iterator[tuple[Cell, dict[int, FoldScore]]]:
        """Fit and score cells that differ only in C along a C path, until the time runs out.

        Yields each finished cell with its score in each fold, in rising order of C.
        """
        if control.out_of_time():
            return
        control = replace(control, tol=self.tol, max_iter=self.max_iter)
        prepared = copy(self.model).set_params(**cells[0].params, n_jobs=threads)
        continuations = self.folds.continuations(*parts_of(prepared), control)
        for cell in sorted(cells, key=lambda cell: cell.C):
            found = {}
            for at, (continuation, fold) in enumerate(
                zip(continuations, self.folds.splits, strict=True)
            ):
                if control.out_of_time():
                    return
                started, model = time.perf_counter(), copy(prepared)
                model.C = cell.C
                status, test = continuation.solve(cell.C, at), fold.test
                scores = continuation.scores(test)
                # Our own scorers ask only for predictions, which the scores give.
                if scores is None or self._scorer not in (_accuracy, _r2):
                    adopt(model, continuation.model())
                    status = model.certificate_.status
                if not converged(status) and control.out_of_time():
                    return
                fitted = time.perf_counter()
                score = self._score(model, test, scores)
                times = fitted - started, time.perf_counter() - fitted
                predicted = self._weight_predicted(model, fold.test)
                found[self.folds.numbers[at]] = FoldScore(score, *times, status, predicted)
            yield cell, found

    def _score(self, model: _FoldSVC | _FoldSVR, test: Indices, scores: Floats | None) -> float:
        """Score a fold's model on its test rows, reusing the solver's `scores` if given."""
        X, y = _rows_of(self._given_X, test), _rows_of(self._given_y, test)
        model.known = _TestRows(X, scores, self.folds.task.summary.classes)
        weights = {"sample_weight": self.folds.sample_weight[test]} if self._weighted else {}
        score = self._scorer(model, X, y, **weights)
        if np.ndim(score) or np.asarray(score).dtype.kind not in "biuf":
            raise ValueError(f"scoring must return one number, and returned {score!r}.")
        return float(score)

    def _weight_predicted(self, model: _FoldSVC | _FoldSVR, test: Indices) -> Floats | None:
        """Return the weight of the test rows that a scored model gave to each class, if known."""
        if not isinstance(model, _FoldSVC) or model.predicted is None:
            return None
        numbers = model.known.classes.searchsorted(model.predicted)
        weights = self.folds.sample_weight[test]
        return np.bincount(numbers, weights, len(model.known.classes)).astype(float)


class Job(NamedTuple):
    """Cells that differ only in C, to be fitted to the folds of `validation`."""

    validation: CrossValidation
    cells: list[Cell]


def _group_ids(groups: Any, n_rows: int) -> Indices:
    """Number the groups from 0, and return each row's number."""
    if len(groups := np.ravel(groups)) != n_rows:
        raise ValueError(
            f"groups has {len(groups)} values and X has {n_rows} rows. Give one a row."
        )
    return numbered(groups)[1]


def _indexable(values: Any) -> Any:
    """Return `values` in a form from which `_rows_of` can take rows."""
    return values if hasattr(values, "iloc") or isinstance(values, list) else np.asarray(values)


def _rows_of(values: Any, rows: Indices) -> Any:
    return values[rows] if isinstance(values, np.ndarray) else _safe_indexing(values, rows)


def _accuracy(model: SVC, X: Any, y: Any, sample_weight: Floats | None = None) -> float:
    """Return the accuracy. scikit-learn's checks the labels again, which can outlast the fit."""
    return float(np.average(model.predict(X) == np.ravel(y), weights=sample_weight))


def _r2(model: SVR, X: Any, y: Any, sample_weight: Floats | None = None) -> float:
    """Return R² without scikit-learn's checks. Constant targets and single rows are left to it."""
    predicted, average = model.predict(X), partial(np.average, axis=0, weights=sample_weight)
    y = np.asarray(y, dtype=np.float64).reshape(predicted.shape)
    spread = average((y - average(y)) ** 2)
    if len(y) < 2 or not spread.all():
        return float(r2_score(y, predicted, sample_weight=sample_weight))
    return float(np.mean(1 - average((y - predicted) ** 2) / spread))


def _accepts_weights(scorer: Any) -> bool:
    if hasattr(scorer, "_accept_sample_weight"):
        return bool(scorer._accept_sample_weight())
    return "sample_weight" in inspect.signature(scorer).parameters


def in_memory_if_small(**inputs: Any) -> tuple[Any, ...]:
    """Compute any Dask inputs as `in_memory` does, but refuse those too large to copy again."""
    for values in filter(is_collection, inputs.values()):
        if (size := size_in_bytes(values)) > COPYABLE_BYTES:
            raise ValueError(
                f"This Dask collection takes {size / 2**20:,.0f} MB, and tuning copies its data, "
                f"up to {COPYABLE_BYTES / 2**20:,.0f} MB. Tune on a sample, then fit SVC or SVR "
                "with best_params_ on all rows."
            )
    return in_memory(**inputs)


def run_jobs(jobs: Sequence[Job], control: Control, record: Record) -> None:
    """Begin the jobs in order, and call `record`, from any thread, for each cell that finishes."""
    if not jobs:
        return
    folds, client = jobs[0].validation.folds, client_for_tasks()
    if client is not None and size_in_bytes(folds.data.X) <= COPYABLE_BYTES:
        _run_on_cluster(client, jobs, control, record)
        return
    n_workers = folds.n_workers(len(jobs))
    threads = max(folds.threads // n_workers, 1)

    def work(job: Job) -> None:
        for cell, scores in job.validation.evaluate(job.cells, control, threads):
            record(cell, scores)

    parallel_map(work, jobs, n_workers, control.cancelled)


def _run_on_cluster(client: Any, jobs: Sequence[Job], control: Control, record: Record) -> None:
    """Run each job as one Dask task, and resubmit those that are lost with a worker."""
    from maxmargin.distributed.task_runner import runner_on

    def record_all(results: list[tuple[Cell, dict[int, FoldScore]]]) -> None:
        for cell, scores in results:
            record(cell, scores)

    work = partial(_on_worker, jobs, time.time() + (control.deadline - time.monotonic()))
    with runner_on(client, control.deadline) as runner, suppress(TimeIsUp):
        runner.map_broadcast(work, range(len(jobs)), record_all)


def _on_worker(
    jobs: Sequence[Job], deadline: float, number: int
) -> list[tuple[Cell, dict[int, FoldScore]]]:
    """Run one of the jobs in a Dask task, which has a single thread.

    `deadline` is on the clock of `time.time`, which computers share.
    """
    from maxmargin.distributed.task_runner import Abandonment

    validation, cells = jobs[number]
    deadline += time.monotonic() - time.time()
    control = Control(validation.tol, deadline=deadline, cancelled=Abandonment())
    return list(validation.evaluate(cells, control, threads=1))
