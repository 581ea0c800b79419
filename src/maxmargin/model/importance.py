"""Shapley values of the predicted class's lead, and the feature importance averaged from them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import cells_per_row
from maxmargin._threads import thread_count
from maxmargin._types import Data, Floats, Indices
from maxmargin.kernels import Linear, Tanimoto
from maxmargin.model import voting
from maxmargin.model.fitted import FittedModel, LinearModel, Model
from maxmargin.model.insight import closest_pairs
from maxmargin.model.shapley import Background, is_explainable, shapley, work_per_row

#: The most rows × features in a batch, which bounds the memory of its values.
_CELLS_AT_ONCE = 1 << 22
#: `importance` averages over as many rows as this many multiplications allow.
_IMPORTANCE_WORK = 2e10
#: The fewest rows that are averaged over, or that make a batch, however costly the model.
_LEAST_ROWS = 8
#: `sampled_importance` draws this many rows, and uses them all if its budget allows.
_SAMPLE_ROWS = 64
#: The fewest batches of `_LEAST_ROWS` rows that `sampled_importance` uses for a costly model.
_LEAST_BATCHES = 4
#: A linear model's values cost so little that it gets this many rows.
_LINEAR_SAMPLE_ROWS = 1024
#: The least budget of `sampled_importance`, in multiplications: a few hundredths of a second.
_SAMPLE_WORK = 1e8
#: A model gets no sampled importance if its smallest sample would cost over this multiple of its
#: budget, and over `_IMPORTANCE_WORK`.
_MOST_OVERRUN = 100
#: The spread Λ (see `shapley`) assumed in estimating work. It is typical of a kernel whose width
#: suits the data.
_USUAL_SPREAD = 8.0


def deciding_values(
    model: Model, X: Data, background: Data, owners: Indices, threads: int
) -> Iterator[Floats]:
    """Yield one Shapley value for each row and player, a batch of rows at a time.

    With more than two classes, they explain the predicted class's lead over its closest rival.
    """
    step, factors = max(_CELLS_AT_ONCE // len(owners), 1), model.score_factors
    others = Background.uniform(background)
    for start in range(0, X.shape[0], step):
        batch = X[start : start + step]
        if model.classes is None or (len(model.classes) == 2 and len(factors) == 1):
            yield factors[0] * shapley(model, batch, others, owners, threads)[:, :, 0]
            continue
        values = np.zeros((batch.shape[0], owners.max() + 1))
        for outputs, signs in _lead_terms(model, batch, threads):
            for output in np.unique(outputs):
                rows = np.flatnonzero(outputs == output)
                one = sp.csc_array(([factors[output]], [output], [0, 1]), (len(factors), 1))
                own = shapley(model, batch[rows], others, owners, threads, one)
                values[rows] += signs[rows, None] * own[:, :, 0]
        yield values


def importance(model: Model, background: Data, owners: Indices, threads: int) -> tuple[Floats, int]:
    """Return each player's mean |Shapley value| over background rows, and how many were used."""
    players = np.unique(owners[background.nonzero()[1]]).size
    work = work_per_row(model, background.shape[0], players)
    rows = background[: max(int(_IMPORTANCE_WORK / max(work, 1)), _LEAST_ROWS)]
    batches = deciding_values(model, rows, background, owners, threads)
    return np.sum([np.abs(each).sum(axis=0) for each in batches], 0) / rows.shape[0], rows.shape[0]


def importance_sample(model: Model, X: Data, weight: Floats | None, seed: int) -> Indices:
    """Draw the rows for `sampled_importance` by their weight, in a random order."""
    size = (
        _LINEAR_SAMPLE_ROWS
        if _is_linear(model) and X.shape[1] < _LINEAR_SAMPLE_ROWS
        else _SAMPLE_ROWS
    )
    random = np.random.default_rng(seed)
    # A stratified sample: one row from each of `size` equal intervals of the cumulative weight.
    ends = np.arange(1.0, X.shape[0] + 1) if weight is None else (weight / weight.max()).cumsum()
    places = (np.arange(size) + random.random(size)) * (ends[-1] / size)
    return ends[:-1].searchsorted(places, "right")[random.permutation(size)]


def sampled_importance(
    model: Model, rows: Data, owners: Indices, n_jobs: int | None
) -> tuple[Floats, int] | None:
    """Estimate `importance` on a sample of rows, at a small fraction of a fit's cost.

    Each batch of rows is its own background. A costly model gets smaller and fewer batches. Return
    None if the model has no exact Shapley values, or if even the smallest sample costs too much.
    """
    if not is_explainable(model):
        return None
    size = batch = rows.shape[0]
    threads = 1
    if isinstance(model, FittedModel) and not _is_linear(model):
        centers = model.expansion.centers
        # A fit takes at least half the kernel values between its support vectors.
        budget = max(_SAMPLE_WORK, centers.shape[0] ** 2 * cells_per_row(centers) / 2)
        threads = thread_count(n_jobs) if budget > _SAMPLE_WORK else 1
        players = np.unique(owners[rows[: 2 * _LEAST_ROWS].nonzero()[1]]).size
        work = max(work_per_row(model, 1, players, _USUAL_SPREAD), 1)
        # A player may own many features, such as words, and each takes a multiplication.
        work += centers.shape[0] * cells_per_row(rows)
        # A fit to fingerprints counts bits, and so costs far less than its budget assumes.
        overrun = 0 if isinstance(model.kernel, Tanimoto) else _MOST_OVERRUN * budget
        if _LEAST_BATCHES * _LEAST_ROWS**2 * work > max(_IMPORTANCE_WORK, overrun):
            return None
        n_pairs = budget / work
        batch = int(np.clip(n_pairs / size, _LEAST_ROWS, size))
        size = batch * min(max(int(n_pairs / batch**2), _LEAST_BATCHES), size // batch)
    total = np.zeros(owners.max() + 1)
    for start in range(0, size, batch):
        own = rows[start : start + batch]
        for values in deciding_values(model, own, own, owners, threads):
            total += np.abs(values).sum(axis=0)
    return total / size, size


def _is_linear(model: Model) -> bool:
    return isinstance(model, LinearModel) or isinstance(model.kernel, Linear)


def _lead_terms(model: Model, X: Data, threads: int) -> list[tuple[Indices, Floats]]:
    """Return the outputs whose signed sum is the predicted class's lead, as (outputs, signs).

    Each array has an entry for each row. A linear model needs two such pairs, and a kernel model
    one.
    """
    if isinstance(model, LinearModel):
        ranks = np.argsort(-model.deciding_scores(X, threads), kind="stable")
        ones = np.ones(X.shape[0])
        return [(ranks[:, 0], ones), (ranks[:, 1], -ones)]
    classes, outputs = model.decision_rule.classes, closest_pairs(model, X, threads)
    is_first = classes[voting.pairs(len(classes))[0][outputs]] == model.predict(X, threads)
    return [(outputs, np.where(is_first, 1.0, -1.0))]
