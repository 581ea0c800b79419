"""An estimator's dual problems, as functions that give each shard its own variables."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone, is_classifier, is_regressor

from maxmargin._types import Floats
from maxmargin.backends.cluster.shard import Shard
from maxmargin.estimators.novelty import SVDD
from maxmargin.model import voting
from maxmargin.solver import formulations
from maxmargin.solver.problem import DualProblem
from maxmargin.solver.starts import fill
from maxmargin.training.cluster.intake import Census


class Recipe(NamedTuple):
    build: Callable[[Shard], DualProblem]
    #: What was subtracted from the targets, and must be added to the offset.
    shift: float = 0.0


def recipes(estimator: Any, census: Census) -> list[Recipe]:
    """In the order of ``intercept_``."""
    template, totals = clone(estimator), census.totals
    if is_classifier(estimator):
        pairs = [(1, 0)] if len(totals) == 2 else zip(*voting.pairs(len(totals)), strict=True)
        return [Recipe(partial(_class_pair, template, totals, *pair)) for pair in pairs]
    if is_regressor(estimator):
        return [
            Recipe(partial(_target, template, column, middle), middle)
            for column, middle in enumerate(census.middles.tolist())
        ]
    sphere = isinstance(estimator, SVDD)
    return [Recipe(partial(_region, float(estimator.nu), totals.sum(), sphere))]


def _class_pair(
    estimator: Any, totals: Floats, positive: int, negative: int, shard: Shard
) -> DualProblem:
    rows = np.flatnonzero((shard.y == positive) | (shard.y == negative))
    sign = np.where(shard.y[rows] == positive, 1.0, -1.0)
    problem: DualProblem = estimator._problem(rows, sign, shard.weight[rows])
    if not problem.split:
        return problem
    # A shard may hold one class only, so it carries its share of each class's sum.
    half = estimator.nu * (totals[positive] + totals[negative]) / 2
    up, down = (
        fill(bound, half * bound.sum() / totals[label])
        for bound, label in ((problem.upper, positive), (-problem.lower, negative))
    )
    return replace(problem, start=up - down)


def _target(estimator: Any, column: int, middle: float, shard: Shard) -> DualProblem:
    rows = np.arange(len(shard.weight))
    return estimator._problem(rows, shard.y[:, column] - middle, shard.weight)


def _region(nu: float, total_weight: float, sphere: bool, shard: Shard) -> DualProblem:
    rows, weight = np.arange(len(shard.weight)), shard.weight
    if not sphere:
        return formulations.one_class(rows, weight, nu)
    # The targets scale with the weight of all rows, and not with the shard's.
    diagonal = shard.rows.diagonal() * (total_weight / weight.sum())
    return formulations.enclosing_sphere(rows, weight, nu, diagonal)
