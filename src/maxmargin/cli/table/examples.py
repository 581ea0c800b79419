"""A table's rows as a model learns from them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from maxmargin._types import Data, Floats, Indices
from maxmargin.cli.folds import deal_folds, deal_groups
from maxmargin.tables.encode.columns import ClassTarget, Findings, NumericTarget
from maxmargin.tables.encode.encoding import TableEncoding
from maxmargin.tables.options import EncodingOptions
from maxmargin.tables.table import Table

FOLDS = 5

Target = ClassTarget | NumericTarget | None


class Examples(NamedTuple):
    X: Data
    y: np.ndarray
    #: Where in the file each row is, if a failure may have to name rows.
    lines: Indices
    weight: Floats | None = None
    groups: Indices | None = None

    def folds(self, target: Target, seed: int) -> Indices:
        """Each row's fold, or -1 for one that has no weight and so is never scored."""
        strata = self.y if isinstance(target, ClassTarget) else np.zeros(len(self.y), np.int8)
        rows = slice(None) if self.weight is None else self.weight > 0
        folds = np.full(len(strata), -1, np.int8)
        if self.groups is None:
            folds[rows] = deal_folds(strata[rows], FOLDS, seed)
        else:
            folds[rows] = deal_groups(self.groups[rows], strata[rows], FOLDS, seed)
        return folds


class ExampleMaker:
    """Takes any number of chunks of one table."""

    def __init__(
        self, encoding: TableEncoding, options: EncodingOptions, findings: Findings
    ) -> None:
        self._encoding, self._options, self._findings = encoding, options, findings
        self._groups: dict[str, int] = {}

    def __call__(self, table: Table) -> Examples:
        """Novelty detection has no targets, and ignores the zeros that it gets."""
        encoding, findings = self._encoding, self._findings
        if encoding.target is None:
            X, y = encoding.features(table, findings), np.zeros(len(table))
        else:
            X, y = encoding.labelled(table, findings)
        if len(y) < len(table) and encoding.target is not None:
            present = encoding.target.encode(table.with_missing(encoding.missing), Findings())[1]
            table = table.take(np.flatnonzero(present))
        return Examples(X, y, table.lines, self._weights(table), self._group_numbers(table))

    def _weights(self, table: Table) -> Floats | None:
        if (name := self._options.weight) is None:
            return None
        if (is_bad := ~((weights := table.numbers(name)) >= 0)).any():
            raise table.error(
                int(is_bad.argmax()), name, "is no weight; write 0 to leave a row out"
            )
        return weights

    def _group_numbers(self, table: Table) -> Indices | None:
        if (name := self._options.group) is None or not len(table):
            return None if name is None else table.lines
        codes, texts = table.categories(name)
        if "" in texts:
            row = int((codes == texts.index("")).argmax())
            raise table.error(row, name, "names no group; give the row one, even its own")
        return np.array([self._groups.setdefault(text, len(self._groups)) for text in texts])[codes]
