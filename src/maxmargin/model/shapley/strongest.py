"""One value for each row and player, however many classes there are, and what matters most."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from maxmargin._types import Data, Floats, Indices
from maxmargin.model import voting
from maxmargin.model.explanation import closest_contests
from maxmargin.model.fitted import LinearModel, Model
from maxmargin.model.shapley.values import shapley, work_per_row

_CELLS_AT_ONCE = 1 << 22
#: Importance is averaged over as many rows as take this many multiplications, but at least so many.
_IMPORTANCE_WORK, _LEAST_ROWS = 2e10, 8


def deciding_values(
    model: Model, X: Data, background: Data, owners: Indices, threads: int
) -> Iterator[Floats]:
    """For a batch of rows at a time. With many classes, of the winner against its closest rival."""
    step = max(_CELLS_AT_ONCE // len(owners), 1)
    for start in range(0, X.shape[0], step):
        batch = X[start : start + step]
        if model.classes is None or (len(model.classes) == 2 and _outputs(model) == 1):
            yield shapley(model, batch, background, owners, threads)[:, :, 0]
            continue
        values = np.zeros((batch.shape[0], owners.max() + 1))
        for outputs, signs in _contests(model, batch, threads):
            for output in np.unique(outputs):
                rows = np.flatnonzero(outputs == output)
                own = shapley(model, batch[rows], background, owners, threads, output[None])
                values[rows] += signs[rows, None] * own[:, :, 0]
        yield values


def importance(model: Model, background: Data, owners: Indices, threads: int) -> tuple[Floats, int]:
    """Each player's mean absolute value over rows of the background, and their number."""
    players = np.unique(owners[background.nonzero()[1]]).size
    work = work_per_row(model, background.shape[0], players)
    rows = background[: max(int(_IMPORTANCE_WORK / max(work, 1)), _LEAST_ROWS)]
    batches = deciding_values(model, rows, background, owners, threads)
    return np.sum([np.abs(each).sum(axis=0) for each in batches], 0) / rows.shape[0], rows.shape[0]


def _outputs(model: Model) -> int:
    return model.coef.shape[0] if isinstance(model, LinearModel) else len(model.expansion.offsets)


def _contests(model: Model, X: Data, threads: int) -> list[tuple[Indices, Floats]]:
    """For each row, the outputs that make up the winner's lead, and their signs."""
    if isinstance(model, LinearModel):
        ranks, ones = np.argsort(-model.decision(X, threads), kind="stable"), np.ones(X.shape[0])
        return [(ranks[:, 0], ones), (ranks[:, 1], -ones)]
    classes, outputs = model.readout.classes, closest_contests(model, X, threads)
    is_first = classes[voting.pairs(len(classes))[0][outputs]] == model.predict(X, threads)
    return [(outputs, np.where(is_first, 1.0, -1.0))]
