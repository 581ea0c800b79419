"""Judging from a training table what each column is, and so how to encode it."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from maxmargin._types import Floats
from maxmargin.tables import cells
from maxmargin.tables.cells import Cell, quote
from maxmargin.tables.encode import unusable
from maxmargin.tables.encode.columns import (
    CategoricalColumn,
    ClassTarget,
    IndexedFeatures,
    NumericColumn,
    NumericTarget,
    TextColumn,
    spelling_key,
)
from maxmargin.tables.encode.encoding import AnyColumn, DroppedColumn, TableEncoding
from maxmargin.tables.encode.times import DateColumn, TimeColumn, days_of, hours_of
from maxmargin.tables.encode.words import WordsColumn
from maxmargin.tables.options import EncodingOptions
from maxmargin.tables.read.libsvm_data import select_features, used_indices
from maxmargin.tables.table import Table

#: A column keeps only its commonest categories.
_MAX_CATEGORIES = 200
#: Whole numbers with more distinct values than this are taken for a quantity, not for classes.
_MAX_NUMERIC_CLASSES = 30
#: A column's type is judged from about this many cells, spread over it.
_SAMPLE_CELLS = 2000
#: Sums of squares of larger values would overflow.
_LARGEST_VALUE = 1e140
_LEADING_ZERO = re.compile("0[0-9]+")
_UNUSED = {"ignore": "as asked", "weight": "it holds the weights", "group": "it holds the groups"}


def learn_encoding(
    table: Table, options: EncodingOptions, notes: list[str] | None = None
) -> TableEncoding:
    """Decide how to encode `table`, from the rows that have a target."""
    roles, target, notes = _roles(table, options), None, [] if notes is None else notes
    if options.target is not None:
        name = table.names[table.position(options.target)]
        target, table = _learn_target(table, name, options, notes)
    missing = tuple(sorted(table.origin.missing - cells.MISSING))
    if options.text is not None:
        text = TextColumn(table.names[table.position(options.text)])
        return TableEncoding((text,), None, target, (), options.scale, missing)
    if table.sparse is not None:
        indexed = _learn_indexed(table, options.scale)
        return TableEncoding((), indexed, target, (), options.scale, missing)
    judged = [
        _learn_column(table, name, roles.get(position), options.scale, notes)
        for position, name in enumerate(table.names)
        if roles.get(position) != "target"
    ]
    if all(isinstance(column, DroppedColumn) for column in judged):
        # A count that is all there is to learn from is a measurement.
        judged = [
            _learn_column(table, each.name, "numeric", options.scale, notes)
            if getattr(each, "reason", None) == unusable.COUNTS_ROWS
            else each
            for each in judged
        ]
    dropped = tuple(column for column in judged if isinstance(column, DroppedColumn))
    columns = tuple(column for column in judged if not isinstance(column, DroppedColumn))
    if not columns:
        reasons = "".join(f"; {quote(column.name)}: {column.reason}" for column in dropped[:5])
        raise ValueError(f"{table.origin.name} has no column to learn from{reasons}")
    return TableEncoding(columns, None, target, dropped, options.scale, missing)


def learn_like(encoding: TableEncoding, table: Table) -> TableEncoding:
    """An encoding of the same columns in the same ways, from other rows."""

    def named(*kinds: type) -> tuple[str, ...]:
        return tuple(column.name for column in encoding.columns if isinstance(column, kinds))

    used = [*named(object), *([encoding.target.name] if encoding.target else [])]
    options = EncodingOptions(
        target=encoding.target.name if encoding.target else None,
        task=encoding.target.kind if encoding.target else None,
        numeric=named(NumericColumn),
        categorical=named(CategoricalColumn),
        dates=named(DateColumn),
        words=named(WordsColumn),
        text=next(iter(named(TextColumn)), None),
        scale=encoding.scaled,
    )
    table = replace(table, names=used, columns=list(map(table.column, used)))
    return learn_encoding(table.with_missing(encoding.missing), options)


def _roles(table: Table, options: EncodingOptions) -> dict[int, str]:
    """By each column's position, the flag that names it."""
    roles: dict[int, str] = {}
    for role, names in [
        ("target", [options.target]),
        ("text", [options.text]),
        ("numeric", options.numeric),
        ("categorical", options.categorical),
        ("date", options.dates),
        ("words", options.words),
        ("ignore", options.ignore),
    ]:
        for name in (name for name in names if name is not None):
            if (earlier := roles.setdefault(table.position(name), role)) != role:
                raise ValueError(f"{quote(name)} is given to both --{earlier} and --{role}")
    for role, steering in (("weight", options.weight), ("group", options.group)):
        if steering is not None:  # It is a feature as well only if a flag says so.
            roles.setdefault(table.position(steering), role)
    return roles


def _glance(table: Table, name: str) -> Counter[Cell]:
    """The filled cells among some that are spread over the column."""
    rows = np.arange(0, len(table), 1 + len(table) // _SAMPLE_CELLS)
    counts, is_gap = Counter(table.column(name).take(rows)), table.origin.is_missing_number
    return Counter({cell: count for cell, count in counts.items() if not is_gap(cell)})


def _is_numeric(filled: Counter[Cell]) -> bool:
    """Whether a column is meant as numbers. A few words among them are errors to be reported."""
    words = [count for cell, count in filled.items() if not cells.looks_numeric(cell)]
    share = sum(words) / filled.total() if filled else 1
    return share < (0.1 if len(words) > unusable.MANY_VALUES else 0.5)


def _are_codes(filled: Counter[Cell]) -> bool:
    texts = list(map(cells.as_text, filled))
    return any(map(_LEADING_ZERO.fullmatch, texts)) and all(map(str.isalnum, texts))


def _center_and_scale(table: Table, name: str, values: Floats, scale: bool) -> tuple[float, float]:
    if np.abs(values).max() > _LARGEST_VALUE:
        row = int(np.nanargmax(np.abs(table.numbers(name))))
        raise table.error(row, name, "is too large; correct it, or name it with --missing")
    return (float(values.mean()), float(values.std()) or 1.0) if scale else (0.0, 1.0)


def _learn_target(
    table: Table, name: str, options: EncodingOptions, notes: list[str]
) -> tuple[ClassTarget | NumericTarget, Table]:
    """The target, and the rows that have one."""
    task = options.task or ("classification" if name in table.origin.nominal else None)
    if task == "regression" or (task is None and _is_numeric(_glance(table, name))):
        values = table.numbers(name, cure=", or give --task classification")
        present = ~np.isnan(values)
        if present.any() and (task or not _are_classes(values[present])):
            center, scale = _center_and_scale(table, name, values[present], options.scale)
            return NumericTarget(name, center, scale), _only(table, present)
        # Whatever was a gap among these numbers must not become a class.
        gaps = table.column(name).take(np.flatnonzero(~present))
        table = table.with_missing(map(cells.as_text, gaps))
    codes, texts = table.categories(name)
    if not any(texts):
        raise ValueError(f"{table.origin.name}: the target {quote(name)} is missing in every row")
    texts_in_order = [texts[at] for at in np.argsort(np.unique(codes, return_index=True)[1])]
    labels = _distinct_labels(table, texts_in_order)
    if len(labels) < 2:
        raise ValueError(
            f"{table.origin.name}: the target {quote(name)} has fewer than two distinct values"
        )
    if task is None and len(labels) > max(_MAX_NUMERIC_CLASSES, len(table) / 2):
        raise ValueError(
            f"{table.origin.name}: the target {quote(name)} has {len(labels):,} distinct labels in "
            f"{len(table):,} rows; check --target, or insist with --task classification"
        )
    _note_lookalikes(notes, name, labels, "classes")
    return ClassTarget(name, labels), _only(table, np.array(list(map(bool, texts)))[codes])


def _only(table: Table, kept: np.ndarray) -> Table:
    return table if kept.all() else table.take(np.flatnonzero(kept))


def _note_lookalikes(notes: list[str], name: str, texts: Iterable[str], kind: str) -> None:
    """Notes values that look alike. They stay apart, since Co and CO may be two things."""
    seen: dict[str, str] = {}
    for text in texts:
        if (first := seen.setdefault(cells.fold(text), text)) != text:
            notes.append(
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
    for text in filter(None, texts):
        key = spelling_key(text, table.origin.decimal or ".")
        if isinstance(key, str):
            words.append(text)
        else:
            numbers.setdefault(key, text)
    return (*(numbers[key] for key in sorted(numbers)), *sorted(words))


def _learn_column(
    table: Table, name: str, role: str | None, scale: bool, notes: list[str]
) -> AnyColumn | DroppedColumn:
    if role in _UNUSED:
        return DroppedColumn(name, _UNUSED[role])
    if role in ("date", "words"):
        return (DateColumn if role == "date" else WordsColumn).learned(table, name)
    if role is None and unusable.is_saved_index(table, name):
        reason = "it is a saved index, like an identifier (--numeric or --categorical keeps it)"
        return DroppedColumn(name, reason)
    is_judged = role is None and name not in table.origin.nominal
    if role == "numeric" or (
        is_judged and _is_numeric(filled := _glance(table, name)) and not _are_codes(filled)
    ):
        values = table.numbers(name, cure=", or give the column to --categorical or --ignore")
        if not len(known := values[~np.isnan(values)]):
            return DroppedColumn(name, "it never varies")
        if is_judged and (why := unusable.why_not_numbers(table, name, known)):
            return DroppedColumn(name, why)
        center, spread = _center_and_scale(table, name, known, scale)
        return NumericColumn(name, center, spread, float(np.median(known)))
    codes, texts = table.categories(name)
    counts = np.bincount(codes)
    if is_judged and _are_times(texts):
        return TimeColumn(name)
    if (is_judged or (role is None and len(texts) == 1)) and (
        why := unusable.why_not_categories(texts, counts)
    ):
        return DroppedColumn(name, why)
    commonest = [text for _, text in sorted(zip(-counts, texts, strict=True))[:_MAX_CATEGORIES]]
    _note_lookalikes(notes, name, commonest, "categories")
    return CategoricalColumn(name, tuple(sorted(commonest)))


def _are_times(texts: list[str]) -> bool:
    """So many that they are not a few shifts. 01.02.03 may also be a date."""
    filled = list(filter(None, texts))
    if len(filled) < unusable.MANY_VALUES or any(hours_of(text) is None for text in filled):
        return False
    return any(days_of(text, "dmy") is None for text in filled)


def _learn_indexed(table: Table, scale: bool) -> IndexedFeatures:
    indices = used_indices(table.sparse)
    if not len(indices):
        raise ValueError(f"{table.origin.name} has no features to learn from")
    scales = np.zeros(len(indices))
    if scale:
        matrix = select_features(table.sparse, indices)
        np.maximum.at(scales, matrix.indices, np.abs(matrix.data))
    return IndexedFeatures(tuple(indices.tolist()), tuple(np.where(scales, scales, 1).tolist()))
