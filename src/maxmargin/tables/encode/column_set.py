"""Encodes all the named columns of a table together, so that few rows cost little for each column.

The numeric columns are scaled as one array. In memory, plain numbers and known categories are also
read as one array, and only a column that has some other value is converted and parsed by itself.
A single row is encoded value by value, since NumPy's calls would take longer than its prediction.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import CELLS_AT_ONCE, csr_of_entries, dense
from maxmargin._idioms import lazy
from maxmargin._types import Data, Floats, Indices
from maxmargin.tables.cells import quote, quote_some
from maxmargin.tables.encode.column_types import as_in_text
from maxmargin.tables.encode.columns import (
    TOO_LARGE,
    CategoricalColumn,
    Findings,
    NumericColumn,
)
from maxmargin.tables.frames import ColumnsInMemory, plain_number, plain_text
from maxmargin.tables.table import Table

#: Some features' numbers, and their values with a row for each feature and a column for each of the
#: table's rows. The numbers are a vector, or have that shape too if they differ from row to row.
#: The values may be sparse, and the features are then consecutive.
Block = tuple[Indices, Data]
#: With more columns than this, arrays are quicker even for a single row.
_MOST_BY_VALUE = 128
#: The finding for missing numbers.
_FILLED = "Filled missing values in {} with the median"


class ColumnSet:
    """The encoders of a table's columns, with their constants gathered into arrays."""

    def __init__(
        self,
        columns: Sequence[Any],
        starts: Sequence[int],
        missing: Sequence[str],
        *,
        is_sparse: bool,
        automatic: bool,
    ) -> None:
        """`starts` has each column's first feature, followed by the number of features."""
        self._columns, self._starts, self._missing = columns, np.array(starts), missing
        self._is_sparse, self._automatic = is_sparse, automatic
        is_numeric, is_categorical = (
            np.array([isinstance(column, kind) for column in columns])
            for kind in (NumericColumn, CategoricalColumn)
        )
        self._numeric, self._categorical = is_numeric.nonzero()[0], is_categorical.nonzero()[0]
        self._others = np.flatnonzero(~(is_numeric | is_categorical)).tolist()
        numeric = [columns[at] for at in self._numeric.tolist()]
        self._fills, self._centers, self._scales, self._has_indicator = (
            np.array([getattr(column, name) for column in numeric])[:, None]
            for name in ("fill", "center", "scale", "has_indicator")
        )
        #: The latest table's names, and the position there of each column.
        self._latest: tuple[Sequence[str] | None, Indices] = None, self._starts[:0]

    def positions(self, table: Table) -> Indices:
        """Return each column's position in `table`, or raise unless each has one of its own."""
        names, positions = self._latest
        if names != table.names:
            self._latest = table.names, (positions := self._found_in(table))
        return positions

    def encode(self, table: Table, findings: Findings) -> Data:
        """Return the features, as a dense or CSR matrix."""
        is_narrow = len(self._columns) <= _MOST_BY_VALUE and not self._is_sparse
        if is_narrow and isinstance(own := table.columns, ColumnsInMemory) and own.only_row:
            return self._encode_row(own.only_row, table, findings)[None]
        shape, blocks = (len(table), self._starts[-1]), self._blocks(table, findings)
        return _sparse_matrix(blocks, shape) if self._is_sparse else _dense_matrix(blocks, shape)

    def _alone(self, table: Table, at: int) -> Table:
        """Return the table of the one column that encoder `at` reads."""
        own = table.only(self.positions(table)[at])
        return as_in_text(own) if self._automatic else own

    def _encode_row(self, row: list[Any], table: Table, findings: Findings) -> Floats:
        """Return the features of a table's only row, given its values."""
        features, missing = np.zeros(self._starts[-1]), table.origin.missing_numbers
        values = map(row.__getitem__, self.positions(table).tolist())
        for value, (at, column, start, end, spellings) in zip(values, self._layout, strict=True):
            if spellings is not None:
                if (place := _category(spellings, value)) < 0:
                    place = column.places(self._alone(table, at), findings).item()
                if place >= 0:
                    features[start + place] = 1.0
            elif isinstance(column, NumericColumn):
                if math.isinf(number := plain_number(value, missing)):
                    number = self._alone(table, at).numbers(column.name).item()
                if math.isnan(number):
                    findings.add(_FILLED, 1, column=column.name)
                    number, features[start + 1 : end] = column.fill, 1.0
                features[start] = scaled = (number - column.center) / column.scale
                if math.isinf(scaled):
                    raise self._alone(table, at).error(0, column.name, TOO_LARGE)
            else:
                encoded = column.encode(self._alone(table, at), findings)
                features[start:end] = dense(encoded)[0]
        return features

    def _blocks(self, table: Table, findings: Findings) -> Iterator[Block]:
        """Yield blocks that hold all features but zeros. Findings are recorded in column order."""
        n_missing: dict[int, int] = {}
        step = CELLS_AT_ONCE // max(len(table), 1) + 1
        for start in range(0, len(self._numeric), step):
            yield from self._numbers(table, slice(start, start + step), n_missing)
        places, unmatched = self._known_categories(table)
        for at in sorted([*n_missing, *unmatched, *self._others]):
            column = self._columns[at]
            if at in n_missing:
                findings.add(_FILLED, n_missing[at], column=column.name)
            elif at in unmatched:
                places[unmatched[at]] = column.places(self._alone(table, at), findings)
            else:
                encoded = column.encode(self._alone(table, at), findings)
                yield np.arange(*self._starts[at : at + 2]), encoded.T
        if len(places):
            yield self._category_starts + np.maximum(places, 0), places >= 0

    def _numbers(self, table: Table, part: slice, n_missing: dict[int, int]) -> Iterator[Block]:
        """Yield the features of a part of the numeric columns, and count their missing values."""
        own, values = self._numeric[part], None
        if isinstance(table.columns, ColumnsInMemory):
            values = table.columns.numbers(self.positions(table)[own], table.origin.missing_numbers)
        values = np.full((len(own), len(table)), np.inf) if values is None else values
        if np.count_nonzero(np.isfinite(values)) < values.size:
            for row in np.flatnonzero(np.isinf(values).any(axis=1)).tolist():
                values[row] = self._alone(table, own[row]).numbers(self._columns[own[row]].name)
            is_missing = np.isnan(values)
            np.copyto(values, self._fills[part], where=is_missing)
            has_missing = (counts := is_missing.sum(axis=1)) > 0
            n_missing.update(
                zip(own[has_missing].tolist(), counts[has_missing].tolist(), strict=True)
            )
            indicated = has_missing & self._has_indicator[part, 0]
            yield self._starts[own[indicated]] + 1, is_missing[indicated]
        with np.errstate(over="ignore"):
            values -= self._centers[part]
            values /= self._scales[part]
        if np.count_nonzero(overflowed := np.isinf(values)):
            row, line = divmod(int(overflowed.argmax()), len(table))
            name = self._columns[own[row]].name
            raise self._alone(table, own[row]).error(line, name, TOO_LARGE)
        yield self._starts[own], values

    def _known_categories(self, table: Table) -> tuple[Indices, dict[int, int]]:
        """Look the cells up among their columns' categories, as they are spelled.

        Return each cell's category, with a row for each categorical column. Also return the row of
        each column that is still to be matched, by its index among all columns.
        """
        own, values = self._categorical, None
        if len(own) and isinstance(table.columns, ColumnsInMemory):
            values = table.columns.few_values(self.positions(table)[own])
        if values is None:
            places: Indices = np.empty((len(own), len(table)), np.intp)
            return places, {at: row for row, at in enumerate(own.tolist())}
        found = [
            _category(known, value)
            for known, row in zip(self._spellings.values(), values.tolist(), strict=True)
            for value in row
        ]
        places = np.array(found).reshape(values.shape)
        unmatched = np.flatnonzero(places.min(axis=1) < 0).tolist() if -1 in found else []
        return places, {int(own[row]): row for row in unmatched}

    @lazy
    def _spellings(self) -> dict[int, dict[str | None, int]]:
        """The category of each plain spelling, by the index of its column."""
        own = self._categorical.tolist()
        return {
            at: self._columns[at].plain_spellings(self._missing, stripped=self._automatic)
            for at in own
        }

    @lazy
    def _layout(self) -> list[tuple[int, Any, int, int, dict[str | None, int] | None]]:
        """Each column's index, its encoder, the range of its features, and any `_spellings`."""
        starts = self._starts.tolist()
        return [
            (at, column, starts[at], starts[at + 1], self._spellings.get(at))
            for at, column in enumerate(self._columns)
        ]

    @lazy
    def _category_starts(self) -> Indices:
        return self._starts[self._categorical, None]

    def _found_in(self, table: Table) -> Indices:
        if absent := [column.name for column in self._columns if column.name not in table]:
            raise ValueError(
                f"{table.origin.name} lacks {quote_some(absent)}, which the model needs; its "
                f"columns are {quote_some(list(table.names), 20)} (see --header-line, --delimiter)"
            )
        owners: dict[int, str] = {}
        for column in self._columns:
            owner = owners.setdefault(table.position(column.name), column.name)
            if owner != column.name:
                raise ValueError(
                    f"{table.origin.name} has one column for both {quote(owner)} and "
                    f"{quote(column.name)}, which the model tells apart"
                )
        return np.array(list(owners))


def _category(spellings: dict[str | None, int], value: Any) -> int:
    """Return the category of a value with a plain spelling, whatever spaces surround it, or -1."""
    if type(value) is not str:
        return spellings.get(plain_text(value), -1)
    return spellings[value] if value in spellings else spellings.get(value.strip(), -1)


def _dense_matrix(blocks: Iterator[Block], shape: tuple[int, int]) -> Floats:
    matrix = np.zeros(shape)
    for features, values in blocks:
        if features.ndim == 1:
            matrix[:, features] = dense(values).T
        else:
            matrix[np.arange(shape[0]), features] = values
    return matrix


def _sparse_matrix(blocks: Iterator[Block], shape: tuple[int, int]) -> sp.csr_array:
    """Return the canonical CSR matrix of the blocks, without their zeros."""
    entries = []
    for features, values in blocks:
        if sp.issparse(values):
            (own, rows), stored = (values := values.tocoo()).coords, values.data
        else:
            own, rows = values.nonzero()
            stored = values[own, rows]
        entries.append((rows, features[own] if features.ndim == 1 else features[own, rows], stored))
    return csr_of_entries(entries, shape)
