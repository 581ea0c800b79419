"""Apply a model from 'maxmargin fit' to a table, and write one row for each of its rows.

Columns are matched by name. The table is streamed, so it may be larger than memory.
  maxmargin predict model.mm test.csv -o out.csv --keep id --probability
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from maxmargin.cli.console import UsageError, print_json, refuse_overwriting, tell
from maxmargin.cli.model_flags import add_running_flags
from maxmargin.cli.table.flags import add_table_flags

if TYPE_CHECKING:
    from maxmargin.cli.table.saved import ModelOnTable
    from maxmargin.tables.table import Table


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "maxmargin predict MODEL DATA [-o FILE] [options]"
    add = parser.add_argument
    add("model", help="a file from 'maxmargin fit'")
    add("data", help="a table, or - for standard input")
    formats = ".csv, .tsv, .parquet or .xlsx (default: CSV on standard output)"
    add("-o", "--output", metavar="FILE", default="-", help=formats)
    add("--keep", metavar="COLUMN", action="append", default=[], help="copy a column; repeatable")
    add("--probability", dest="with_probabilities", action="store_true", help="add one per class")
    add("--scores", action="store_true", help="add the decision function")
    add("--json", action="store_true", help="print the row count and notes as JSON; needs -o")
    add_running_flags(parser)
    add_table_flags(parser)


def run(arguments: Namespace) -> None:
    from maxmargin.cli.table.saved import ModelOnTable
    from maxmargin.tables.writing import write_table

    if arguments.json and arguments.output == "-":
        raise UsageError("--json takes standard output, so give -o a file for the predictions")
    refuse_overwriting([arguments.model, arguments.data], [arguments.output])
    job = ModelOnTable(arguments)
    names = _names(job, arguments)
    if len(set(names)) < len(names):
        raise UsageError("--keep names a column that the output has already")
    write_table(arguments.output, names, (_columns(job, part, arguments) for part in job.tables()))
    if arguments.json:
        print_json({"rows": job.n_rows, "columns": names, "notes": job.notes()})
    else:
        for note in job.notes():
            tell("note", note)


def _names(job: ModelOnTable, arguments: Namespace) -> list[str]:
    predictor, target = job.predictor, job.encoding.target
    classes = predictor.model.classes
    labels = list(target.decode(classes)) if target and classes is not None else []
    names = [*arguments.keep, "prediction"]
    if arguments.with_probabilities:
        if not predictor.has_probabilities:
            raise ValueError(
                f"{arguments.model} gives no probabilities; fit an SVC or NuSVC with --probability "
                "or --probability=calibrated"
            )
        names += [f"probability {label}" for label in labels]
    if arguments.scores:
        if not predictor.has_scores:
            raise UsageError("in regression the prediction is the score; leave out --scores")
        names += [f"score {label}" for label in labels] if len(labels) > 2 else ["score"]
    return names


def _columns(job: ModelOnTable, table: Table, arguments: Namespace) -> list[Any]:
    import numpy as np

    from maxmargin.tables.cells import as_text

    predictor, target = job.predictor, job.encoding.target
    columns: list[Any] = [list(map(as_text, table.column(name))) for name in arguments.keep]
    X = job.encoding.features(table, job.findings)
    values = predictor.predict(X)
    columns.append(target.decode(values) if target else np.where(values > 0, "inlier", "outlier"))
    if arguments.with_probabilities:
        columns.extend(predictor.probabilities(X).T)
    if arguments.scores:
        columns.extend(predictor.decision(X).reshape(len(table), -1).T)
    return columns
