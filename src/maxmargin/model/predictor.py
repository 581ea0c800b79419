"""Prediction with a fitted model on encoded rows, without scikit-learn's checks of input."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from maxmargin._threads import thread_count
from maxmargin._types import Data, Floats, Indices
from maxmargin.backends.choice import open_device
from maxmargin.kernels.base import samples_for
from maxmargin.kernels.samples import as_table
from maxmargin.model.decision_rules import Region
from maxmargin.model.device import on_device
from maxmargin.model.fitted import FittedModel, Model

#: A job with at most this many rows and `_TINY_CELLS` takes a few milliseconds on one thread.
_TINY_ROWS = 500
#: The largest number of matrix entries in such a job.
_TINY_CELLS = 20_000


@dataclass(frozen=True)
class Predictor:
    """A fitted model together with the number of threads to predict with."""

    model: Model
    n_jobs: int | None
    device: str = "cpu"

    @classmethod
    def on(cls, model: Model, n_jobs: int | None, device: str = "cpu") -> Predictor:
        """Return a predictor that evaluates a kernel model on `device`."""
        if device != "cpu" and isinstance(model, FittedModel):
            open_device(device)  # without the device, the model would only warn and use the CPU
        return cls(model, n_jobs, device)

    @property
    def has_scores(self) -> bool:
        """Whether the decision function differs from the prediction. In regression it does not."""
        detects = isinstance(self.model, FittedModel) and isinstance(
            self.model.decision_rule, Region
        )
        return detects or self.model.classes is not None

    @property
    def has_probabilities(self) -> bool:
        return self.model.has_probabilities

    def predict(self, X: Data, probabilities: Floats | None = None) -> np.ndarray:
        """Return the predictions, from X's `probabilities` if those are at hand and decide."""
        classes = self.model.classes
        if probabilities is not None and classes is not None and self.model.predicts_likeliest:
            return classes[probabilities.argmax(axis=1)]
        return self._placed(X).predict(self._samples(X), self._threads(X))

    def decision(self, X: Data) -> Floats:
        """Return the scores that agree with `predict`, which may be calibrated ones."""
        return self._placed(X).deciding_scores(self._samples(X), self._threads(X))

    def probabilities(self, X: Data) -> Floats:
        return self._placed(X).probabilities(self._samples(X), self._threads(X))

    def deciding_values(self, X: Data, background: Data, owners: Indices) -> Iterator[Floats]:
        """Yield, in batches of rows, each column's Shapley value for the score that decides."""
        from maxmargin.model.importance import deciding_values

        return deciding_values(self.model, X, background, owners, thread_count(self.n_jobs))

    def _placed(self, X: Data) -> Model:
        """Return the model that should score X, which may be on the device."""
        if self.device == "cpu" or not isinstance(model := self.model, FittedModel):
            return self.model
        return replace(model, expansion=on_device(model.expansion, self.device, X.shape[0]))

    def _threads(self, X: Data) -> int:
        centers = self.model.expansion.centers if isinstance(self.model, FittedModel) else X
        return thread_count(n_jobs_for(self.n_jobs, X, centers))

    def _samples(self, X: Data) -> Data:
        """Convert X to the form of input that the model takes."""
        model = self.model
        return samples_for(model.kernel, X) if isinstance(model, FittedModel) else as_table(X)


def n_jobs_for(n_jobs: int | None, *tables: Data) -> int | None:
    """Return 1 if `n_jobs` is None and all matrices are tiny, and otherwise `n_jobs`.

    Counting the cores imports joblib, which takes longer than a tiny job does on one thread.
    """
    is_tiny = all(
        X.ndim == 2 and X.shape[0] <= _TINY_ROWS and X.size <= _TINY_CELLS for X in tables
    )
    return 1 if n_jobs is None and is_tiny else n_jobs
