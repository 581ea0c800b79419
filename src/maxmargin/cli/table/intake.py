"""The training rows of `maxmargin fit`: in memory, or on disk for a model on few centres."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import numpy as np

from maxmargin._streamed import CELLS_AT_ONCE, Streamed
from maxmargin._types import Data, Indices
from maxmargin.cli.table.evaluation import example_lines, examples
from maxmargin.cli.table.saved import counted
from maxmargin.tables.encode.columns import ClassTarget, Findings
from maxmargin.tables.encode.encoding import TableEncoding
from maxmargin.tables.options import TableOptions
from maxmargin.tables.read.files import read_table, stream_table
from maxmargin.tables.spool import MOST_LABELS, Spool
from maxmargin.tables.table import Origin, Table

Learn = Callable[[Table], TableEncoding]


class Intake(NamedTuple):
    encoding: TableEncoding
    X: Data
    y: np.ndarray
    origin: Origin
    #: Where in the file each row is, if a failure may have to name rows.
    lines: Indices
    notes: list[str]


def in_memory(source: str, options: TableOptions, learn: Learn) -> Intake:
    return _encoded(read_table(source, options), learn)


def _encoded(table: Table, learn: Learn) -> Intake:
    encoding, findings = learn(table), Findings()
    X, y = examples(encoding, table, findings)
    notes = [*table.origin.notes, *findings.describe()]
    return Intake(encoding, X, y, table.origin, example_lines(encoding, table), notes)


@contextmanager
def on_disk(
    source: str,
    options: TableOptions,
    learn: Learn,
    check: Callable[[Table], str | None],
    beside: str,
) -> Iterator[Intake]:
    """In nameless files in the folder of `beside`, since the system's own may lie in memory.

    `check` gets the first rows, so that a mistake shows at once, and gives the target's name.
    """
    folder = os.path.dirname(os.path.abspath(beside))
    chunks = counted(stream_table(source, options, splits_libsvm=False))
    target = check(first := next(chunks))
    if first.sparse is not None:
        yield _encoded(first, learn)
        return
    with tempfile.TemporaryFile(dir=folder) as features:
        with tempfile.TemporaryFile(dir=folder) as cells:
            spool = Spool(chain([first], chunks), cells, target)
            encoding, findings, targets = learn(sample := spool.sample()), Findings(), []
            width = len(encoding.feature_names)
            for table in counted(_in_pieces(spool, CELLS_AT_ONCE // width + 1)):
                X, y = examples(encoding, table, findings)
                features.write(X.data)
                targets.append(y)
        features.flush()
        y, notes = np.concatenate(targets), [*first.origin.notes, *findings.describe()]
        if isinstance(encoding.target, ClassTarget) and y.min() < 0:
            raise ValueError(
                f"{first.origin.name}: the target has over {MOST_LABELS:,} labels, the limit of a "
                "streamed table; merge the rare ones, or give --task regression"
            )
        if sample.is_sample:
            notes.append(
                f"The columns' scales and categories come from {len(sample):,} of the rows."
            )
        del spool, sample, targets
        X = Streamed(np.memmap(features, np.float64, "r", shape=(len(y), width)))
        yield Intake(encoding, X, y, first.origin, np.empty(0, np.intp), notes)


def _in_pieces(spool: Spool, step: int) -> Iterator[Table]:
    """One-hot columns make a chunk many times larger."""
    for table in spool:
        for start in range(0, len(table), step):
            columns = [column[start : start + step] for column in table.columns]
            yield Table(table.origin, table.names, columns, table.lines[start : start + step])
