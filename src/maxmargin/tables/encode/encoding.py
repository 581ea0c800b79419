"""The encoding that turns a table into a matrix, as plain data that a saved model can hold."""

import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from functools import cache
from itertools import compress, pairwise
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from maxmargin._arrays import dense
from maxmargin._idioms import lazy
from maxmargin._types import Data, Indices
from maxmargin.tables.cells import quote, quote_some
from maxmargin.tables.encode.column_set import ColumnSet
from maxmargin.tables.encode.column_types import as_in_text
from maxmargin.tables.encode.columns import (
    CategoricalColumn,
    ClassTarget,
    Findings,
    IndexedFeatures,
    NumericColumn,
    NumericTarget,
    TextColumn,
)
from maxmargin.tables.encode.matrices import MatrixFeatures
from maxmargin.tables.encode.times import DateColumn, TimeColumn
from maxmargin.tables.encode.warps import Warp, WarpSet
from maxmargin.tables.encode.words import WordsColumn
from maxmargin.tables.table import Table

AnyColumn = NumericColumn | CategoricalColumn | TextColumn | TimeColumn | DateColumn | WordsColumn
#: The encoding of the target column. None in novelty detection.
Target = ClassTarget | NumericTarget | None
_Column = TypeVar("_Column")
#: The matrix is sparse only if it has at least this many features, since a narrow one is cheap.
_MIN_SPARSE_FEATURES = 256
#: It also needs this many features for each column on average, so that it is mostly zeros.
_MIN_SPARSE_FEATURES_PER_COLUMN = 16

_annotations = cache(get_type_hints)


@dataclass(frozen=True)
class DroppedColumn:
    """A column of the training table that the model does not use, and why."""

    name: str
    reason: str


@dataclass(frozen=True)
class TableEncoding:
    """How a table becomes features and a target, as learned by `learn_encoding`.

    The features come either from named `columns` or, for LIBSVM text and matrices, from `indexed`.
    """

    columns: tuple[AnyColumn, ...]
    indexed: IndexedFeatures | MatrixFeatures | None
    target: Target
    dropped: tuple[DroppedColumn, ...]
    scaled: bool
    #: The spellings given with --missing, which later files are to be read with too.
    missing: tuple[str, ...]
    #: Whether it was learned for an automatic fit, which reads strings as a text file gives them.
    automatic: bool = False
    #: The columns in which missing or unknown values are normal, as training showed.
    incomplete: tuple[str, ...] = ()
    warps: tuple[Warp, ...] = ()

    def __post_init__(self) -> None:
        if bool(self.columns) == (self.indexed is not None):
            raise ValueError("needs either columns or indexed features")
        if len({column.name for column in self.columns}) < len(self.columns):
            raise ValueError("names a column twice")
        if self._names(TextColumn) and len(self.columns) > 1:
            raise ValueError("has other columns beside its text")
        features = [warp.feature for warp in self.warps]
        if features and not (np.diff([-1, *features, self.n_features or 0]) > 0).all():
            raise ValueError("warps a feature twice, or one that it does not have")

    def with_warps(self, warps: Iterable[Warp]) -> "TableEncoding":
        """Return the encoding with these warps, in place of any that it has."""
        plain = (
            Warp(int(each.feature), tuple(map(float, each.knots)), tuple(map(float, each.levels)))
            for each in warps
        )
        return replace(self, warps=tuple(sorted(plain, key=lambda warp: warp.feature)))

    def warped(self, X: Data) -> Data:
        """Convert the features without warps to those that `features` returns."""
        if not self.warps:
            return X
        return self._warp_set(dense(X) if sp.issparse(X) and not self.is_sparse else X)

    def to_json(self) -> dict[str, Any]:
        return _to_json(self)

    @classmethod
    def from_json(cls, data: Any) -> "TableEncoding":
        """Rebuild an encoding from untrusted data, or raise a ValueError."""
        return _from_json(cls, data, "the table encoding")

    @property
    def feature_names(self) -> list[str]:
        if isinstance(self.indexed, MatrixFeatures):
            return self.indexed.feature_names
        if self.indexed is not None:
            return self.column_names
        return [name for column in self.columns for name in column.feature_names]

    @lazy
    def column_names(self) -> list[str]:
        """The names of the columns in use. Without names, they are the indices."""
        if self.indexed is not None:
            return list(map(str, self.indexed.indices))
        return [column.name for column in self.columns]

    @property
    def spelled(self) -> list[str]:
        """The columns whose exact text matters, which a reader must not convert to numbers."""
        return [column.name for column in self.columns if not isinstance(column, NumericColumn)]

    @property
    def known_values(self) -> dict[str, Sequence[str] | None]:
        """The categories or labels of each column that has some. None stands for free text."""
        known: dict[str, Sequence[str] | None] = {
            column.name: column.categories if isinstance(column, CategoricalColumn) else None
            for column in self.columns
            if isinstance(column, CategoricalColumn | TextColumn | WordsColumn)
        }
        if isinstance(self.target, ClassTarget):
            known[self.target.name] = self.target.labels
        return known

    @property
    def is_sparse(self) -> bool:
        """Whether `features` returns a CSR matrix."""
        if self.indexed is not None:
            return self.indexed.is_sparse and not self.warps
        least = max(_MIN_SPARSE_FEATURES, _MIN_SPARSE_FEATURES_PER_COLUMN * len(self.columns))
        return len(self.owners) >= least

    @lazy
    def owners(self) -> Indices:
        """For each feature, the index in `column_names` of the column that it comes from."""
        if self.indexed is not None:
            return self.indexed.owners
        widths = [len(column.feature_names) for column in self.columns]
        return np.arange(len(widths)).repeat(widths)

    @property
    def starts(self) -> list[int]:
        """The index of each column's first feature, followed by the number of features."""
        return self.owners.searchsorted(np.arange(self.owners[-1] + 2)).tolist()

    def columns_of(self, kind: type[_Column]) -> dict[int, _Column]:
        """Return the columns of class `kind`, by the index of their first feature."""
        columns = zip(self.starts, self.columns, strict=False)
        return {start: column for start, column in columns if isinstance(column, kind)}

    @property
    def unit(self) -> float:
        """The factor from the model's scores to the target's units.

        It is 1 except in regression.
        """
        return self.target.scale if isinstance(self.target, NumericTarget) else 1.0

    @property
    def n_features(self) -> int | None:
        """The number of features, or None if the model takes strings."""
        return None if self._names(TextColumn) else len(self.owners)

    def features(self, table: Table, findings: Findings) -> Data:
        """Encode `table` as a dense or CSR matrix of shape (rows, features), or as strings."""
        return self.warped(self.unwarped(table, findings))

    def unwarped(self, table: Table, findings: Findings) -> Data:
        """Return what `features` does, before the warps."""
        table = table.with_missing(self.missing)
        if isinstance(self.indexed, MatrixFeatures):
            target = self.target.name if self.target else None
            return self.indexed.encode(
                as_in_text(table) if table.names else table, findings, target
            )
        if (self.indexed is None) != (table.sparse is None):
            expected = "a table with named columns" if self.columns else "LIBSVM text"
            raise ValueError(f"the model was fitted on {expected}, and {table.origin.name} is not")
        if self.indexed is not None:
            return self.indexed.encode(table, findings)
        if not isinstance(self.columns[0], TextColumn):
            return self._column_set.encode(table, findings)
        table = table.only(self._column_set.positions(table)[0])
        return self.columns[0].strings(as_in_text(table) if self.automatic else table)

    @lazy
    def _column_set(self) -> ColumnSet:
        return ColumnSet(
            self.columns,
            self.starts,
            self.missing,
            is_sparse=self.is_sparse,
            automatic=self.automatic,
        )

    @lazy
    def _warp_set(self) -> WarpSet:
        return WarpSet(self.warps)

    def labeled(self, table: Table, findings: Findings) -> tuple[Data, NDArray[Any]]:
        """Return the features and targets of the rows with a target. An unseen label gives -1."""
        if self.target is None:
            raise ValueError("the model was fitted without a target")
        matrix = self.features(table, findings)
        targets, present = self.target.encode(table.with_missing(self.missing), findings)
        findings.add(f"Left out for lack of {quote(self.target.name)}", int((~present).sum()))
        return (matrix, targets) if present.all() else (matrix[present], targets[present])

    def missing_masks(self, table: Table, X: Data) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each column that has missing or unknown values, with a mask of those rows.

        X holds the features of `table`.
        """
        if isinstance(self.indexed, MatrixFeatures):
            target = self.target.name if self.target else None
            table = as_in_text(table.with_missing(self.missing))
            yield from self.indexed.missing_masks(table, target)
        if not self.columns or X.ndim != 2:
            return
        X = self.unwarped(table, Findings()) if self.warps else X
        table, numeric = table.with_missing(self.missing), self.columns_of(NumericColumn)
        table = as_in_text(table) if self.automatic else table
        fills = [(column.fill - column.center) / column.scale for column in numeric.values()]
        may_be_missing = (dense(X[:, list(numeric)]) == fills).any(axis=0)
        for own in compress(numeric.values(), may_be_missing):
            if (is_missing := np.isnan(table.numbers(own.name))).any():
                yield own.name, is_missing
        for column, (start, stop) in zip(self.columns, pairwise(self.starts), strict=True):
            if start not in numeric:
                is_missing = (X[:, start:stop] != 0).sum(axis=1) == 0
                # The mean date has a trend of 0 too.
                if is_missing.any() and isinstance(column, DateColumn):
                    is_missing &= np.array(table.texts(column.name)) == ""
                if is_missing.any():
                    yield column.name, is_missing

    def describe(self) -> list[str]:
        """Describe the encoding to the user, in a sentence for each step."""
        sentences = [self.target.describe()] if self.target else []
        if isinstance(matrix := self.indexed, MatrixFeatures):
            sentences.append(f"{len(matrix.indices):,} of a matrix's {matrix.width:,} columns.")
        elif self.indexed is not None:
            scaling = "each divided by its largest magnitude" if self.scaled else "as they are"
            sentences.append(f"{len(self.indexed.indices):,} indexed features, {scaling}.")
        numbers = [column for column in self.columns if isinstance(column, NumericColumn)]
        unscaled = "on learned scales" if self.warps else "not scaled"
        for scaling, is_scaled in (("standardized", True), (unscaled, False)):
            own = [
                each.name
                for each in numbers
                if (self.scaled and (each.center, each.scale) != (0, 1)) == is_scaled
            ]
            if names := quote_some(own, 12):
                sentences.append(
                    f"Numbers, {scaling}, with the median for missing values: {names}."
                )
        if indicated := quote_some([each.name for each in numbers if each.has_indicator], 12):
            sentences.append(f"A further feature marks the missing values of {indicated}.")
        if categorical := self._names(CategoricalColumn):
            sentences.append(f"Categories, one feature each, missing included: {categorical}.")
        for kind, meaning in [
            (DateColumn, "Dates, as a trend and seasons"),
            (TimeColumn, "Times of day, as points on a circle"),
            (WordsColumn, "Words, weighted by TF-IDF"),
        ]:
            sentences += [f"{meaning}: {names}."] if (names := self._names(kind)) else []
        if text := self._names(TextColumn):
            sentences.append(f"Strings from {text}, and no other column.")
        dropped: dict[str, list[str]] = {}
        for column in self.dropped:
            dropped.setdefault(column.reason, []).append(column.name)
        for reason, own in dropped.items():
            sentences.append(
                f"Dropped {'each of ' * (len(own) > 1)}{quote_some(own, 12)}: {reason}."
            )
        return sentences

    def _names(self, kind: type) -> str:
        """Return the names of the columns of class `kind`, quoted for a message. "" if none."""
        return quote_some([column.name for column in self.columns if isinstance(column, kind)], 12)


def _to_json(value: Any) -> Any:
    """Convert `value` to dicts, lists and scalars, omitting the fields that have their default.

    A record's class attribute `kind` is stored with it.
    """
    if isinstance(value, tuple) and value and isinstance(value[0], int | float | str):
        return list(value)
    if is_dataclass(value):
        own = ((field, getattr(value, field.name)) for field in fields(value))
        values = {field.name: _to_json(item) for field, item in own if item != field.default}
        return {"kind": value.kind, **values} if hasattr(value, "kind") else values
    return [_to_json(item) for item in value] if isinstance(value, tuple) else value


def _from_json(expected: Any, data: Any, place: str) -> Any:
    """Build a value of type `expected` from untrusted `data`, or raise a ValueError.

    `place` describes where `data` lies, so that the error can name the field.
    """
    if get_origin(expected) is types.UnionType:
        kind = data.get("kind") if isinstance(data, dict) else None
        for choice in get_args(expected):
            if data is None and choice is types.NoneType:
                return None
            if kind is not None and getattr(choice, "kind", None) == kind:
                return _from_json(choice, data, place)
    elif get_origin(expected) is tuple:
        if isinstance(data, list):
            item_type = get_args(expected)[0]
            if item_type in (int, str) and set(map(type, data)) == {item_type}:
                return tuple(data)
            return tuple(
                _from_json(item_type, item, f"{place}[{i}]") for i, item in enumerate(data)
            )
    elif is_dataclass(expected):
        if isinstance(data, dict):
            return _record(expected, data, place)
    elif expected is float:
        if type(data) in (int, float) and abs(data) <= sys.float_info.max:
            return float(data)
    elif type(data) is expected:
        return data
    raise ValueError(f"{place} has a value of the wrong kind")


def _record(record_type: Any, data: dict[str, Any], place: str) -> Any:
    """Build the dataclass `record_type` from a dict, which may omit fields with defaults."""
    names = [field.name for field in fields(record_type)]
    needed = {f.name for f in fields(record_type) if f.default is MISSING}
    if not needed <= (given := set(data) - {"kind"}) <= set(names):
        raise ValueError(f"{place} must have exactly the fields {', '.join(names)}")
    hints = _annotations(record_type)
    values = {
        name: _from_json(hints[name], data[name], f"{place}.{name}") for name in sorted(given)
    }
    try:
        return record_type(**values)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
