"""The main fit of `maxmargin fit`, with its failures told in the table's terms."""

from typing import Any

import numpy as np
from sklearn.model_selection import PredefinedSplit

import maxmargin
from maxmargin._types import Data, Indices
from maxmargin.cli.folds import deal_folds
from maxmargin.cli.table.evaluation import FOLDS, Target, strata
from maxmargin.tables.cells import quote
from maxmargin.tables.encode.columns import ClassTarget
from maxmargin.tables.encode.encoding import TableEncoding
from maxmargin.tables.table import Origin

_MOST_LINES = 10


def search_folds(y: np.ndarray, target: Target, seed: int) -> PredefinedSplit:
    """A search's own folds are runs of rows, which mislead it on a sorted table."""
    if isinstance(target, ClassTarget) and (counts := np.bincount(y)).min() < 2:
        raise ValueError(
            f"--tune needs two rows of each class, and {quote(target.labels[counts.argmin()])} "
            "has one; correct or delete that row"
        )
    # Validation on the very folds that chose the model would flatter it more.
    return PredefinedSplit(deal_folds(strata(y, target), min(FOLDS, len(y)), seed + 1))


def train(
    estimator: Any, X: Data, y: np.ndarray, encoding: TableEncoding, origin: Origin, lines: Indices
) -> None:
    """`lines` has the place of each row of X in the file."""
    try:
        estimator.fit(X, y)
    except maxmargin.NotSeparableError as error:
        rows = lines[error.rows].tolist()
        more = f" and {len(rows) - _MOST_LINES:,} more" if len(rows) > _MOST_LINES else ""
        raise ValueError(
            f"{origin.name}: no model with this kernel fits {origin.unit}s "
            f"{', '.join(map(str, rows[:_MOST_LINES]))}{more} without error, to within float64; "
            "give a finite -C"
        ) from error
    except ValueError as error:
        if encoding.scaled and encoding.columns and str(error).startswith("Negative values"):
            raise ValueError(
                "ChiSquared and Intersection need non-negative features, which standardised "
                "columns are not; give --no-scale, or another --kernel"
            ) from error
        raise
