"""Describes what a model's C takes, and how that becomes the features that its SVM takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from maxmargin.formats import exportable
from maxmargin.formats.bundle import Bundle
from maxmargin.formats.c.source import Code, Source
from maxmargin.model.fitted import Model
from maxmargin.tables.encode.columns import CategoricalColumn, NumericColumn
from maxmargin.tables.encode.encoding import TableEncoding
from maxmargin.tables.encode.matrices import MatrixFeatures
from maxmargin.tables.encode.times import SEASONS, DateColumn, TimeColumn, cyclic_features
from maxmargin.tables.encode.warps import Warp


class Numbers(NamedTuple):
    """The numeric inputs. Input `sources[j]` gives (value − center) / scale at `targets[j]`."""

    sources: Any
    targets: Any
    centers: Any
    scales: Any
    #: The value of a missing one, or None if none may be missing.
    fills: Any = None
    #: The positions j of those whose next feature is 1 where the value is missing.
    indicated: Any = ()


class Placed(NamedTuple):
    """A column that is not numeric, with the positions of its input and of its first feature."""

    source: int
    target: int
    column: CategoricalColumn | DateColumn | TimeColumn

    def time_features(self, value: Code) -> list[Code]:
        """Return the features of a date or a time of day."""
        column, source = self.column, value.source
        assert not isinstance(column, CategoricalColumn)
        if isinstance(column, TimeColumn) or source.dtype == np.float64:
            return column.features(source, value)
        # Thousands of turns would leave float32 few digits for the angle. The remainder is exact.
        features = replace(column, seasons=()).features(source, value)
        for period in map(SEASONS.__getitem__, column.seasons):
            features += cyclic_features(source, source.math("fmod", value, period), [period])
        return features


@dataclass(frozen=True)
class Inputs:
    """The inputs of the C functions. Without `numbers` or `others`, they need no encoding."""

    count: int
    #: Their names, or nothing if they are known by position.
    names: list[str]
    numbers: Numbers | None = None
    others: list[Placed] = field(default_factory=list)

    @property
    def takes_gaps(self) -> bool:
        """Whether NaN stands for a missing value."""
        return bool(self.others) or (self.numbers is not None and self.numbers.fills is not None)


def inputs_of(bundle: Bundle, model: Model) -> Inputs:
    if bundle.encoding is None:
        steps = bundle.scalers.steps if bundle.scalers else []
        names = steps[0].fitted.get("feature_names_in_") if steps else model.schema.names
        return Inputs(model.schema.width or 0, [] if names is None else list(map(str, names)))
    if (indexed := bundle.encoding.indexed) is None:
        return _of_columns(bundle.encoding)
    if isinstance(indexed, MatrixFeatures):
        targets, fills = np.flatnonzero(~indexed.is_indicator), indexed.fills or [0]
        centers = indexed.centers or [0]
        numbers = Numbers(indexed.columns, targets, centers, [1], fills, list(indexed.indicated))
        return Inputs(indexed.width, [], numbers)
    sources = exportable.matrix_columns(indexed)
    numbers = Numbers(sources, np.arange(len(sources)), [0], indexed.scales)
    return Inputs(int(sources[-1]) + 1, [], numbers)


def warp_knots(source: Source, warps: Sequence[Warp]) -> np.ndarray:
    """Return the knots of each warp in turn, as reals. Raise if two of one warp round together."""
    knots = [source.rounded(warp.knots, may_vanish=True) for warp in warps]
    if not all(np.diff(each).all() for each in knots):
        raise ValueError(
            "The model tells apart values of a feature that are equal in float32. Export it in "
            "float64, or fit it again on rounded values."
        )
    return np.concatenate(knots)


def _of_columns(encoding: TableEncoding) -> Inputs:
    numeric: list[tuple[int, int, float, float, float]] = []
    others, indicated = [], []
    for source, (target, column) in enumerate(zip(encoding.starts, encoding.columns, strict=False)):
        if isinstance(column, NumericColumn):
            indicated += [len(numeric)] * column.has_indicator
            numeric.append((source, target, column.center, column.scale, column.fill))
        elif isinstance(column, CategoricalColumn | DateColumn | TimeColumn):
            others.append(Placed(source, target, column))
        else:
            raise exportable.column_of_words(column.name, "C")
    numbers = None
    if numeric:
        sources, targets, centers, scales, fills = map(np.array, zip(*numeric, strict=True))
        numbers = Numbers(sources, targets, centers, scales, fills, indicated)
    return Inputs(len(encoding.columns), encoding.column_names, numbers, others)
