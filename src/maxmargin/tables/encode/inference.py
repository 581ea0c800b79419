"""Judging from a training table what each column is, and so how to encode it."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import compress

import numpy as np

from maxmargin._types import Floats
from maxmargin.tables import cells
from maxmargin.tables.cells import quote
from maxmargin.tables.encode.columns import (
    CategoricalColumn,
    ClassTarget,
    IndexedFeatures,
    NumericColumn,
    NumericTarget,
    TextColumn,
    spelling_key,
)
from maxmargin.tables.encode.encoding import DroppedColumn, TableEncoding
from maxmargin.tables.options import EncodingOptions
from maxmargin.tables.read.libsvm_data import select_features, used_indices
from maxmargin.tables.table import Table

#: Each category is a dense feature, so a column keeps only its commonest.
_MAX_CATEGORIES = 200
#: Whole numbers with more distinct values than this are taken for a quantity, not for classes.
_MAX_NUMERIC_CLASSES = 30
#: A column's type is judged from about this many cells, spread over it.
_SAMPLE_CELLS = 2000
#: Sums of squares of larger values would overflow.
_LARGEST_VALUE = 1e140
#: With fewer distinct values than this, their being distinct means nothing.
_MANY_VALUES = 10
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|#|no\.?|nr\.?)$|^(index|row)$)|[a-z]I[dD]$"
    r"|^(\(column 1\)|Unnamed: 0|__index_level_0__)$"  # What a saved pandas index is called.
)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d){1,2}"
    rf"|(\d\d?\.?[- ]{_MONTH}|{_MONTH} \d\d?),?[- ](\d\d){{1,2}})([T ]\d\d?:.*)?",
    re.IGNORECASE,
)


def learn_encoding(table: Table, options: EncodingOptions) -> TableEncoding:
    """Decide how to encode `table`, from the rows that have a target."""
    roles: dict[int, str] = {}
    for role, names in [
        ("target", () if options.target is None else (options.target,)),
        ("text", () if options.text is None else (options.text,)),
        ("numeric", options.numeric),
        ("categorical", options.categorical),
        ("ignore", options.ignore),
    ]:
        for name in names:
            if (earlier := roles.setdefault(table.position(name), role)) != role:
                raise ValueError(f"{quote(name)} is given to both --{earlier} and --{role}")
    target = None
    if options.target is not None:
        target, present = _learn_target(table, table.names[table.position(options.target)], options)
        table = table if all(present) else _subset(table, present)
    missing = tuple(sorted(table.origin.missing - cells.MISSING))
    if options.text is not None:
        text = TextColumn(table.names[table.position(options.text)])
        return TableEncoding((text,), None, target, (), options.scale, missing)
    if table.sparse is not None:
        indexed = _learn_indexed(table, options.scale)
        return TableEncoding((), indexed, target, (), options.scale, missing)
    judged = [
        _learn_column(table, name, roles.get(position), options.scale)
        for position, name in enumerate(table.names)
        if roles.get(position) != "target"
    ]
    dropped = tuple(column for column in judged if isinstance(column, DroppedColumn))
    columns = tuple(column for column in judged if not isinstance(column, DroppedColumn))
    if not columns:
        reasons = "".join(f"; {quote(column.name)}: {column.reason}" for column in dropped[:5])
        raise ValueError(f"{table.origin.name} has no column to learn from{reasons}")
    return TableEncoding(columns, None, target, dropped, options.scale, missing)


def _subset(table: Table, kept: list[bool]) -> Table:
    columns = [list(compress(column, kept)) for column in table.columns]
    features = None if table.sparse is None else table.sparse[np.array(kept)]
    return replace(table, columns=columns, lines=list(compress(table.lines, kept)), sparse=features)


def _is_numeric(table: Table, name: str) -> bool:
    """Whether a column is meant as numbers. A few words among them are errors to be reported."""
    counts = Counter(table.column(name)[:: 1 + len(table) // _SAMPLE_CELLS])
    filled = {cell: count for cell, count in counts.items() if not table.is_missing_number(cell)}
    words = [count for cell, count in filled.items() if not cells.looks_numeric(cell)]
    share = sum(words) / sum(filled.values()) if filled else 1
    return share < (0.1 if len(words) > _MANY_VALUES else 0.5)


def _center_and_scale(table: Table, name: str, values: Floats, scale: bool) -> tuple[float, float]:
    if np.abs(values).max() > _LARGEST_VALUE:
        row = int(np.nanargmax(np.abs(table.numbers(name))))
        raise table.error(row, name, "is too large; correct it, or name it with --missing")
    return (float(values.mean()), float(values.std()) or 1.0) if scale else (0.0, 1.0)


def _learn_target(
    table: Table, name: str, options: EncodingOptions
) -> tuple[ClassTarget | NumericTarget, list[bool]]:
    """The target, and which rows have one."""
    texts = table.texts(name)
    if not any(texts):
        raise ValueError(f"{table.origin.name}: the target {quote(name)} is missing in every row")
    if options.task == "regression" or (options.task is None and _is_numeric(table, name)):
        values = table.numbers(name, cure=", or give --task classification")
        present = ~np.isnan(values)
        if present.any() and (options.task or not _are_classes(values[present])):
            center, scale = _center_and_scale(table, name, values[present], options.scale)
            return NumericTarget(name, center, scale), present.tolist()
        # Whatever was a gap among these numbers must not become a class.
        table.origin.missing |= set(compress(texts, ~present))
        texts = table.texts(name)
    labels = _distinct_labels(table, texts)
    if len(labels) < 2:
        raise ValueError(
            f"{table.origin.name}: the target {quote(name)} has fewer than two distinct values"
        )
    if options.task is None and len(labels) > max(_MAX_NUMERIC_CLASSES, len(table) / 2):
        raise ValueError(
            f"{table.origin.name}: the target {quote(name)} has {len(labels):,} distinct labels in "
            f"{len(table):,} rows; check --target, or insist with --task classification"
        )
    _note_lookalikes(table, name, labels, "classes")
    return ClassTarget(name, labels), [bool(text) for text in texts]


def _note_lookalikes(table: Table, name: str, texts: Iterable[str], kind: str) -> None:
    """Notes values that look alike. They stay apart, since Co and CO may be two things."""
    seen: dict[str, str] = {}
    for text in texts:
        if (first := seen.setdefault(cells.fold(text), text)) != text:
            table.origin.notes.append(
                f"Values of {quote(name)} that differ only in case, spacing or Unicode form are "
                f"separate {kind}, such as {quote(first)} and {quote(text)}."
            )
            return


def _are_classes(values: Floats) -> bool:
    distinct = np.unique(values)
    are_few = len(distinct) <= min(_MAX_NUMERIC_CLASSES, len(values) / 3)
    return len(distinct) <= 2 or (are_few and bool((distinct == np.round(distinct)).all()))


def _distinct_labels(table: Table, texts: list[str]) -> tuple[str, ...]:
    """Numbers in order, each in its first spelling; then words in order."""
    numbers: dict[float, str] = {}
    words = []
    for text in filter(None, dict.fromkeys(texts)):
        key = spelling_key(text, table.origin.decimal or ".")
        if isinstance(key, str):
            words.append(text)
        else:
            numbers.setdefault(key, text)
    return (*(numbers[key] for key in sorted(numbers)), *sorted(words))


def _learn_column(
    table: Table, name: str, role: str | None, scale: bool
) -> NumericColumn | CategoricalColumn | DroppedColumn:
    if role == "ignore":
        return DroppedColumn(name, "as asked")
    if role == "numeric" or (role is None and _is_numeric(table, name)):
        values = table.numbers(name, cure=", or give the column to --categorical or --ignore")
        known = values[~np.isnan(values)]
        if not len(known) or (role is None and known.min() == known.max()):
            return DroppedColumn(name, "it never varies")
        if role is None and _is_numeric_identifier(table, name, known):
            return DroppedColumn(name, "it looks like an identifier (--numeric keeps it)")
        center, spread = _center_and_scale(table, name, known, scale)
        return NumericColumn(name, center, spread, float(np.median(known)))
    counts = Counter(table.texts(name))
    if role is None and len(counts) == 1:
        return DroppedColumn(name, "it never varies")
    n_distinct, n_filled = len(counts) - ("" in counts), len(table) - counts[""]
    if role is None and n_distinct >= _MANY_VALUES:
        if n_distinct > n_filled / 2:
            reason = "it looks like an identifier, a date or free text (--categorical keeps it)"
            return DroppedColumn(name, reason)
        if all(_DATE.fullmatch(text) for text in counts if text):
            return DroppedColumn(name, "it holds dates (--categorical keeps it)")
    commonest = sorted(counts, key=lambda text: (-counts[text], text))[:_MAX_CATEGORIES]
    _note_lookalikes(table, name, commonest, "categories")
    return CategoricalColumn(name, tuple(sorted(commonest)))


def _is_numeric_identifier(table: Table, name: str, values: Floats) -> bool:
    if (values != np.round(values)).any() or len(np.unique(values)) <= 0.9 * len(values):
        return False
    counts_rows = len(values) >= _MANY_VALUES and np.ptp(values) == len(values) - 1
    if table.is_sample:  # which has gaps, so the numbers must be about as many as the file's lines
        lines = table.lines[-1] - table.lines[0]
        is_distinct = len(np.unique(values)) == len(values)
        counts_rows = is_distinct and 0.99 * lines <= np.ptp(values) <= 1.01 * lines
    return bool(_IDENTIFIER_NAME.search(name) or counts_rows)


def _learn_indexed(table: Table, scale: bool) -> IndexedFeatures:
    indices = used_indices(table.sparse)
    if not len(indices):
        raise ValueError(f"{table.origin.name} has no features to learn from")
    scales = np.zeros(len(indices))
    if scale:
        matrix = select_features(table.sparse, indices)
        np.maximum.at(scales, matrix.indices, np.abs(matrix.data))
    return IndexedFeatures(tuple(indices.tolist()), tuple(np.where(scales, scales, 1).tolist()))
