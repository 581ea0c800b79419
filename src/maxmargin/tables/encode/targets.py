"""Learning a training table's target: whether it holds classes or numbers, and its encoder."""

from dataclasses import replace

import numpy as np

from maxmargin._types import Floats
from maxmargin.tables.cells import quote
from maxmargin.tables.encode import column_types
from maxmargin.tables.encode.columns import (
    NAIVE_DATE,
    ClassTarget,
    NumericTarget,
    center_and_scale,
    spelling_key,
)
from maxmargin.tables.options import EncodingOptions
from maxmargin.tables.table import NUMERIC_TYPES, Table

#: A target of whole numbers with more distinct values than this is taken for regression.
_MAX_NUMERIC_CLASSES = 30


def learn_target(
    table: Table, name: str, options: EncodingOptions
) -> tuple[ClassTarget | NumericTarget, Table]:
    """Return the target's encoder, inferring the task if needed, and the rows with a target."""
    column = table.column(name)
    task = options.task or ("classification" if column.is_nominal else None)
    if task == "regression" or (
        task is None and column_types.type_of(table, name, is_target=True) in NUMERIC_TYPES
    ):
        values = table.numbers(name, advice=", or give --task classification")
        present = ~np.isnan(values)
        if present.any() and (task or not _are_classes(values[present])):
            table = table.where(present)
            values, weights = values[present], table.weights(options.weight)
            if options.automatic:  # The same bits for rows in any order, weighted or repeated.
                values, places = np.unique(values, return_inverse=True)
                weights = np.bincount(places, weights).astype(float)
            scale = options.scale or options.automatic
            return NumericTarget(
                name, *center_and_scale(table, name, values, weights, scale)
            ), table
        # A spelling that means missing among numbers must not become a class.
        missing = np.flatnonzero(~present)
        table = table.with_missing(
            filter(None, table.take(missing).texts(name)) if len(missing) else ()
        )
    codes, texts = column_types.distinct_values(table, name)
    if not any(texts):
        raise ValueError(f"{table.origin.name}: the target {quote(name)} is missing in every row")
    texts_in_order = [texts[at] for at in np.argsort(np.unique(codes, return_index=True)[1])]
    labels = _distinct_labels(table, name, list(filter(None, texts_in_order)))
    if len(labels) < 2:
        raise ValueError(
            f"{table.origin.name}: the target {quote(name)} has fewer than two distinct values"
        )
    if task is None and len(labels) > max(_MAX_NUMERIC_CLASSES, len(table) / 2):
        raise ValueError(
            f"{table.origin.name}: the target {quote(name)} has {len(labels):,} distinct labels in "
            f"{len(table):,} rows; check --target, or give --task classification or regression"
        )
    target = ClassTarget(name, labels)
    if column.dtype == "string" and target.typed_labels().dtype != object:
        target = replace(target, are_strings=True)
    if column.dtype == "date" and all(map(NAIVE_DATE.fullmatch, labels)):
        target = replace(target, are_dates=True)
    return target, table.where(np.array(list(map(bool, texts)))[codes])


def _are_classes(values: Floats) -> bool:
    """Return whether numeric targets look like classes: two values, or a few repeated integers."""
    distinct = np.unique(values)
    are_few = len(distinct) <= min(_MAX_NUMERIC_CLASSES, len(values) / 3)
    return len(distinct) <= 2 or (are_few and bool((distinct == np.round(distinct)).all()))


def _distinct_labels(table: Table, name: str, texts: list[str]) -> tuple[str, ...]:
    """Return the sorted class labels, numbers first and then words.

    Equal numbers are one label, in their first spelling, unless the file declares the column to
    hold strings or categories.
    """
    column, mark = table.column(name), table.decimal_mark(name)
    keeps_spellings = column.dtype == "string" or column.is_nominal
    numbers: dict[tuple[float, str], str] = {}
    words = []
    for text in texts:
        if isinstance(key := spelling_key(text, mark), str):
            words.append(text)
        else:
            spelling = repr(float(text)) if column.dtype == "real" else text
            numbers.setdefault((key, text * keeps_spellings), spelling)
    return (*(numbers[key] for key in sorted(numbers)), *sorted(words))
