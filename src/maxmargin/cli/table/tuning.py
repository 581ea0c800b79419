"""What --tune does, which is the one use that the commands make of scikit-learn."""

from typing import Any

import numpy as np
from sklearn.model_selection import PredefinedSplit

from maxmargin._types import Data, Indices
from maxmargin.cli.folds import deal_folds
from maxmargin.cli.table.evaluation import FOLDS, Target, strata
from maxmargin.estimators.exchange.bundling import ESTIMATORS, bundle_of
from maxmargin.estimators.search.tuning import teaching_rows
from maxmargin.formats.bundle import Bundle
from maxmargin.tables.cells import quote
from maxmargin.tables.encode.columns import ClassTarget
from maxmargin.training.recipe import Recipe


def search_defaults(name: str) -> dict[str, Any]:
    return dict(ESTIMATORS[name]().get_params())


def searched(
    recipe: Recipe, X: Data, y: np.ndarray, target: Target, seed: int
) -> tuple[Bundle, Indices | None]:
    """The search, and the rows from which its model's scales were learned."""
    search = ESTIMATORS[recipe.name](**{**recipe.parameters, "cv": _folds(y, target, seed)})
    return bundle_of(search.fit(X, y)), teaching_rows(search)


def _folds(y: np.ndarray, target: Target, seed: int) -> PredefinedSplit:
    """A search's own folds are runs of rows, which mislead it on a sorted table."""
    if isinstance(target, ClassTarget) and (counts := np.bincount(y)).min() < 2:
        raise ValueError(
            f"--tune needs two rows of each class, and {quote(target.labels[counts.argmin()])} "
            "has one; correct or delete that row"
        )
    # Validation on the very folds that chose the model would flatter it more.
    return PredefinedSplit(deal_folds(strata(y, target), min(FOLDS, len(y)), seed + 1))
