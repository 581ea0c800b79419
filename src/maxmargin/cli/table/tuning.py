"""What --tune does, which is the one use that the commands make of scikit-learn."""

from difflib import get_close_matches
from typing import Any

import numpy as np
from sklearn.metrics import get_scorer_names
from sklearn.model_selection import PredefinedSplit

from maxmargin._types import Indices
from maxmargin.cli.console import UsageError
from maxmargin.cli.table.examples import Examples, Target
from maxmargin.estimators.exchange.bundling import ESTIMATORS, bundle_of
from maxmargin.estimators.search.tuning import teaching_rows
from maxmargin.formats.bundle import Bundle
from maxmargin.tables.cells import quote
from maxmargin.tables.encode.columns import ClassTarget
from maxmargin.training.recipe import Recipe


def search_defaults(name: str) -> dict[str, Any]:
    return dict(ESTIMATORS[name]().get_params())


def checked_scoring(name: str) -> str:
    if name not in (known := get_scorer_names()):
        near = get_close_matches(name, known, cutoff=0.4) or ["balanced_accuracy", "roc_auc", "r2"]
        raise UsageError(f"--scoring {quote(name)} is no scorer; try {', '.join(near)}")
    return name


def searched(
    recipe: Recipe, examples: Examples, target: Target, seed: int
) -> tuple[Bundle, Indices | None]:
    """The search, and the rows from which its model's scales were learned."""
    X, y, _, weight, groups = examples
    if isinstance(target, ClassTarget) and (counts := np.bincount(y)).min() < 2:
        raise ValueError(
            f"--tune needs two rows of each class, and {quote(target.labels[counts.argmin()])} "
            "has one; correct or delete that row"
        )
    # A search's own folds are runs of rows, which mislead it on a sorted table. And validation on
    # the very folds that chose the model would flatter it more.
    folds = list(PredefinedSplit(examples.folds(target, seed + 1)).split())
    search = ESTIMATORS[recipe.name](**{**recipe.parameters, "cv": folds})
    return bundle_of(search.fit(X, y, weight, groups=groups)), teaching_rows(search)
