"""Opening a model, and streaming a table through it."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from maxmargin.cli.console import shows_progress
from maxmargin.cli.table.estimator_choice import apply_running_flags
from maxmargin.cli.table.flags import options_from
from maxmargin.estimators.exchange.files import load
from maxmargin.estimators.exchange.table_model import TableModel
from maxmargin.formats.libsvm.conversion import from_libsvm
from maxmargin.tables.encode.columns import Findings
from maxmargin.tables.encode.encoding import TableEncoding
from maxmargin.tables.options import TableOptions
from maxmargin.tables.read.files import stream_table
from maxmargin.tables.table import Table

_LIBSVM_START = b"svm_type"
#: A chunk's cells after encoding, which turns one column into as many as it has categories.
_ENCODED_CELLS = 1 << 23
_READ_CELLS = 1 << 17


def open_model(path: str) -> tuple[Any, TableEncoding | None]:
    """A saved model or a LIBSVM model. Only one from `fit` has an encoding."""
    with open(path, "rb") as file:
        if file.peek(len(_LIBSVM_START)).startswith(_LIBSVM_START):
            return from_libsvm(file), None
        model = load(file)
    return (model.estimator, model._encoding) if isinstance(model, TableModel) else (model, None)


class ModelOnTable:
    """The model and the table that the command line names."""

    def __init__(self, arguments: Namespace) -> None:
        self._source, self._options = arguments.data, options_from(arguments, TableOptions)
        self.estimator, encoding = open_model(arguments.model)
        if encoding is None:
            raise ValueError(
                f"{arguments.model} was not made by 'maxmargin fit', so it knows no columns; use "
                "'maxmargin svm-predict' for a LIBSVM model, and maxmargin.load for any other"
            )
        apply_running_flags(self.estimator, arguments)
        self.encoding, self.findings = encoding, Findings()
        self.n_rows = 0
        self._reader_notes: list[str] = []

    def tables(self) -> Iterator[Table]:
        growth = len(self.encoding.feature_names) / max(len(self.encoding.columns), 1)
        chunk_cells = min(_READ_CELLS, int(_ENCODED_CELLS / growth) + 1)
        with tqdm(unit=" rows", unit_scale=True, leave=False, disable=not shows_progress()) as bar:
            for table in stream_table(self._source, self._options, chunk_cells):
                self._reader_notes = table.origin.notes
                yield table
                self.n_rows += len(table)
                bar.update(len(table))

    def notes(self) -> list[str]:
        return [*self._reader_notes, *self.findings.describe()]
