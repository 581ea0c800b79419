"""The training rows of `maxmargin fit`: in memory, or on disk for a model on few centres."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import numpy as np

from maxmargin._arrays import dense
from maxmargin._streamed import CELLS_AT_ONCE, Streamed
from maxmargin.cli.table.examples import ExampleMaker, Examples
from maxmargin.cli.table.saved import counted
from maxmargin.tables.encode.columns import ClassTarget, Findings
from maxmargin.tables.encode.encoding import TableEncoding
from maxmargin.tables.encode.inference import learn_encoding
from maxmargin.tables.options import EncodingOptions, TableOptions
from maxmargin.tables.read.files import read_table, stream_table
from maxmargin.tables.spool import MOST_LABELS, Spool
from maxmargin.tables.table import Origin, Table

#: Gives the options once the table's columns are known. It raises for a mistake in the flags.
Settle = Callable[[Table], EncodingOptions]


class Intake(NamedTuple):
    encoding: TableEncoding
    examples: Examples
    origin: Origin
    notes: list[str]


def in_memory(source: str, options: TableOptions, spelled: list[str], settle: Settle) -> Intake:
    table = read_table(source, options, spelled)
    intake = _encoded(table, settle(table))
    del table
    if arrow := sys.modules.get("pyarrow"):  # it would keep the table's memory through the fit
        arrow.default_memory_pool().release_unused()
    return intake


def _encoded(table: Table, options: EncodingOptions) -> Intake:
    notes, findings = list(table.origin.notes), Findings()
    encoding = learn_encoding(table, options, notes)
    examples = ExampleMaker(encoding, options, findings)(table)
    return Intake(encoding, examples, table.origin, notes + findings.describe())


@contextmanager
def on_disk(
    source: str, options: TableOptions, spelled: list[str], settle: Settle, beside: str
) -> Iterator[Intake]:
    """In nameless files in the folder of `beside`, since the system's own may lie in memory."""
    folder = os.path.dirname(os.path.abspath(beside))
    chunks = counted(stream_table(source, options, splits_libsvm=False, spelled=spelled))
    settled = settle(first := next(chunks))
    if first.sparse is not None:
        yield _encoded(first, settled)
        return
    with tempfile.TemporaryFile(dir=folder) as features:
        with tempfile.TemporaryFile(dir=folder) as cells:
            spool = Spool(chain([first], chunks), cells, settled.target)
            origin, notes, findings = spool.origin, list(spool.origin.notes), Findings()
            encoding = learn_encoding(sample := spool.sample(), settled, notes)
            width, parts = len(encoding.feature_names), []
            pieces = counted(_in_pieces(spool, CELLS_AT_ONCE // width + 1))
            for part in map(ExampleMaker(encoding, settled, findings), pieces):
                features.write(dense(part.X).data)
                parts.append((part.y, part.weight, part.groups))
        features.flush()
        y, weight, groups = (
            None if each[0] is None else np.concatenate(each) for each in zip(*parts, strict=True)
        )
        assert y is not None
        if isinstance(encoding.target, ClassTarget) and y.min() < 0:
            raise ValueError(
                f"{origin.name}: the target has over {MOST_LABELS:,} labels, the limit of a "
                "streamed table; merge the rare ones, or give --task regression"
            )
        notes += findings.describe()
        if sample.is_sample:
            notes.append(
                f"The columns' scales and categories come from {len(sample):,} of the rows."
            )
        del spool, sample, parts
        X = Streamed(np.memmap(features, np.float64, "r", shape=(len(y), width)))
        yield Intake(encoding, Examples(X, y, np.empty(0, np.intp), weight, groups), origin, notes)


def _in_pieces(spool: Spool, step: int) -> Iterator[Table]:
    """One-hot columns make a chunk many times larger."""
    for table in spool:
        cuts = np.array_split(np.arange(len(table)), -(-len(table) // step))
        yield from map(table.take, cuts) if len(cuts) > 1 else [table]
