"""Learning an encoding from a training table: the kind of each column, and its parameters."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from maxmargin._idioms import require
from maxmargin._types import Floats
from maxmargin.tables import cells
from maxmargin.tables.cells import quote, quote_some
from maxmargin.tables.encode import column_types
from maxmargin.tables.encode.columns import (
    CategoricalColumn,
    ClassTarget,
    IndexedFeatures,
    NumericColumn,
    TextColumn,
    automatic_center,
    center_and_scale,
    median,
)
from maxmargin.tables.encode.encoding import AnyColumn, DroppedColumn, TableEncoding
from maxmargin.tables.encode.matrices import MatrixFeatures
from maxmargin.tables.encode.targets import learn_target
from maxmargin.tables.encode.times import DateColumn, TimeColumn
from maxmargin.tables.encode.words import WordsColumn, is_free_text
from maxmargin.tables.options import EncodingOptions
from maxmargin.tables.read.libsvm_data import select_features, used_indices
from maxmargin.tables.table import NUMERIC_TYPES, DataType, Table

#: A column keeps at most this many categories, the most frequent, which bounds its features.
_MAX_CATEGORIES = 200
#: Phrases are categories, and not free text, if they are few and have this many rows each.
_ROWS_PER_CATEGORY = 10
#: The roles that exclude a column from the features, with the reason to report.
_UNUSED = {"ignore": "as asked", "weight": "it holds the weights", "group": "it holds the groups"}


def learn_encoding(
    table: Table, options: EncodingOptions, notes: list[str] | None = None
) -> TableEncoding:
    """Decide how to encode `table`, from the rows that have a target and a positive weight."""
    return _learn(table, options, _roles(table, options), [] if notes is None else notes)


def drop_zero_weights(chunks: Iterable[Table], options: EncodingOptions) -> Iterator[Table]:
    """Yield the chunks without their rows of weight 0, and raise if no row is left."""
    n_rows = 0
    for chunk in chunks:
        if len(chunk := chunk.without_weightless_rows(options.weight)):
            n_rows += len(chunk)
            yield chunk
    require(n_rows, f"{chunk.origin.name}: every row has the weight 0")


def _learn(
    table: Table, options: EncodingOptions, roles: dict[int, str], notes: list[str]
) -> TableEncoding:
    """Learn the encoding, given the roles that some columns must have, by position."""
    (table,), target = drop_zero_weights([table], options), None
    if options.target is not None:
        target, table = learn_target(table, table.names[table.position(options.target)], options)
    missing, weights = tuple(sorted(table.origin.missing)), table.weights(options.weight)
    columns: tuple[AnyColumn, ...] = ()
    indexed: IndexedFeatures | MatrixFeatures | None = None
    dropped, incomplete = tuple[DroppedColumn, ...](), tuple[str, ...]()
    scale = options.scale and not options.automatic
    if options.text is not None:
        columns = (TextColumn(table.names[table.position(options.text)]),)
    elif table.sparse is not None:
        indexed = _learn_indexed(table, scale)
    elif table.matrix is not None:
        indexed = MatrixFeatures.learned(table, weights, detects=target is None)
        incomplete = tuple(str(indexed.indices[at]) for at in indexed.indicated)
    else:
        if options.automatic:
            learned, incomplete = _learn_automatic_columns(table, roles, weights)
        else:
            learned = _learn_columns(table, roles, weights, scale)
        dropped = tuple(column for column in learned if isinstance(column, DroppedColumn))
        columns = tuple(column for column in learned if not isinstance(column, DroppedColumn))
        if not columns:
            reasons = "".join(f"; {quote(column.name)}: {column.reason}" for column in dropped[:5])
            raise ValueError(f"{table.origin.name} has no column to learn from{reasons}")
    if isinstance(target, ClassTarget):
        notes += _lookalikes({target.name: target.labels}, "classes")
    categorical = (column for column in columns if isinstance(column, CategoricalColumn))
    notes += _lookalikes({column.name: column.categories for column in categorical}, "categories")
    return TableEncoding(
        columns, indexed, target, dropped, scale, missing, options.automatic, incomplete
    )


def _learn_columns(
    table: Table,
    roles: dict[int, str],
    weights: Floats | None,
    scale: bool,
    automatic: bool = False,
) -> list[AnyColumn | DroppedColumn]:
    """Return an encoder, or the reason for dropping it, for each column but the target."""
    learned = [
        _learn_column(table, name, roles.get(position), weights, scale, automatic)
        for position, name in enumerate(table.names)
        if roles.get(position) != "target"
    ]
    if not all(isinstance(column, DroppedColumn) for column in learned):
        return learned
    # If nothing else is left to learn from, a column that looks like a row number is kept.
    return [
        _learn_column(table, each.name, "numeric", weights, scale, automatic)
        if getattr(each, "reason", None) == column_types.COUNTS_ROWS
        else each
        for each in learned
    ]


def _learn_automatic_columns(
    table: Table, roles: dict[int, str], weights: Floats | None
) -> tuple[list[AnyColumn | DroppedColumn], tuple[str, ...]]:
    """Return what `_learn_columns` does for an automatic fit, and the incomplete columns' names."""
    declared, unused = table, (*_UNUSED, "target")
    free = [
        at
        for at, name in enumerate(table.names)
        if at not in roles
        and not (column_types.is_saved_index(table, name) or name in table.origin.unused)
    ]
    features = [*free, *(at for at, role in roles.items() if role not in unused)]
    targets = [at for at, role in roles.items() if role == "target"]
    table, weights = column_types.without_copies(
        column_types.as_in_text(table), weights, features, targets
    )
    roles = roles | {
        at: role
        for at in free
        if (role := _automatic_role(table, table.names[at], declared.columns[at].dtype))
    }
    learned = _learn_columns(table, roles, weights, scale=False, automatic=True)
    learned = learned if targets else [_for_detection(table, each, weights) for each in learned]
    used = [each for each in learned if not isinstance(each, DroppedColumn)]
    # A detector needs the magnitudes, to tell a change from rounding.
    learned = [
        replace(each, center=automatic_center(table.numbers(each.name), weights, len(used)))
        if targets and isinstance(each, NumericColumn)
        else each
        for each in learned
    ]
    return learned, tuple(each.name for each in used if _is_incomplete(table, each))


def _for_detection(
    table: Table, column: AnyColumn | DroppedColumn, weights: Floats | None
) -> AnyColumn | DroppedColumn:
    """Return a detector's encoder, to which a value that training never saw is evidence.

    It keeps a constant column, and marks an unknown category or text, whose zeros would otherwise
    lie nearer to the training rows than those lie to each other.
    """
    if isinstance(column, DroppedColumn) and column.reason == column_types.NEVER_VARIES:
        name = column.name
        is_number = column_types.type_of(table, name) in (*NUMERIC_TYPES, "boolean")
        role = "numeric" if is_number and not table.column(name).is_nominal else "categorical"
        if any(column_types.distinct_values(table, name)[1]):
            column = _learn_column(table, name, role, weights, scale=False, automatic=True)
    if isinstance(column, CategoricalColumn):
        return replace(column, has_indicator=True)
    return replace(column, has_indicator=True) if isinstance(column, WordsColumn) else column


def _automatic_role(table: Table, name: str, declared: DataType | None) -> str | None:
    """Return the role that a flag would give a column of dates, free text or digits, or None.

    `declared` is the column's type in its file or frame.
    """
    if table.column(name).is_nominal:
        return None
    if (dtype := column_types.type_of(table, name)) in NUMERIC_TYPES:
        may_be_text = declared == "string" or (declared is None and table.origin.is_in_memory)
        return "string" if may_be_text and _resembles_numbers(table, name) else None
    texts = list(filter(None, column_types.distinct_values(table, name)[1]))
    if dtype == "boolean":
        return "boolean"
    if len(texts) < column_types.MANY_VALUES:
        return None
    if dtype == "date":
        return "inferred date"
    are_many = len(texts) > min(_MAX_CATEGORIES, len(table) / _ROWS_PER_CATEGORY)
    return "free text" if dtype == "string" and are_many and is_free_text(texts) else None


def _resembles_numbers(table: Table, name: str) -> bool:
    """Return whether a column has categories such as 1, 2 and 3+, and not numbers with a typo."""
    with suppress(ValueError):
        table.numbers(name)
        return False
    n_values = len(column_types.distinct_values(table, name)[1])
    return n_values <= max(
        column_types.MANY_VALUES, min(_MAX_CATEGORIES, len(table) / _ROWS_PER_CATEGORY)
    )


def _is_incomplete(table: Table, column: AnyColumn) -> bool:
    """Return whether training shows that missing or unknown values are normal in this column."""
    if isinstance(column, NumericColumn):
        return column.has_indicator
    codes, texts = column_types.distinct_values(table, column.name)
    if isinstance(column, CategoricalColumn):
        # Where a category occurs only once, new rows will bring others (Good and Turing).
        return len(texts) > len(column.categories) or bool(np.bincount(codes).min() == 1)
    return "" in texts or isinstance(column, WordsColumn)


def learn_like(encoding: TableEncoding, table: Table) -> TableEncoding:
    """Learn from `table` an encoding with the same columns, of the same kinds, as `encoding`.

    An automatic encoding keeps its features, to which its model's kernel refers by number.
    """
    roles, target = [column.kind for column in encoding.columns], encoding.target
    used = [column.name for column in encoding.columns]
    options = EncodingOptions(
        target=target.name if target else None,
        task=target.kind if target else None,
        text=used[0] if roles == ["text"] else None,
        scale=encoding.scaled,
        automatic=encoding.automatic,
    )
    if target:
        used, roles = [*used, target.name], [*roles, "target"]
    table = replace(table, names=used, columns=list(map(table.column, used)))
    table = table.with_missing(encoding.missing)
    if not encoding.automatic:
        return _learn(table, options, dict(enumerate(roles)), [])
    (table,) = drop_zero_weights([table], options)
    return replace(encoding, target=target and learn_target(table, target.name, options)[0])


def _roles(table: Table, options: EncodingOptions) -> dict[int, str]:
    """Return the role that a flag gives each column, such as "target" or "ignore", by position."""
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
            is_skipped = role == "ignore" and name in table
            for position in table.positions(name) if is_skipped else [table.position(name)]:
                if (earlier := roles.setdefault(position, role)) != role:
                    raise ValueError(f"{quote(name)} is given to both --{earlier} and --{role}")
    for role, column_name in (("weight", options.weight), ("group", options.group)):
        if column_name is not None:  # It is a feature as well only if a flag says so.
            roles.setdefault(table.position(column_name), role)
    return roles


def _lookalikes(values: dict[str, Collection[str]], kind: str) -> list[str]:
    """Return a note if some column has values that differ only in case or spacing.

    Such values are not merged, since Co and CO may be different things.
    """

    def first_pair(texts: Iterable[str]) -> tuple[str, str] | None:
        seen: dict[str, str] = {}
        pairs = ((seen.setdefault(cells.fold(text), text), text) for text in texts)
        return next((pair for pair in pairs if pair[0] != pair[1]), None)

    pairs = {name: pair for name, texts in values.items() if (pair := first_pair(texts))}
    return [
        f"Values of {quote_some(list(pairs))} that differ only in case or spacing "
        f"are separate {kind}, such as {quote(first)} and {quote(second)}."
        for first, second in list(pairs.values())[:1]
    ]


def _learn_column(
    table: Table, name: str, role: str | None, weights: Floats | None, scale: bool, automatic: bool
) -> AnyColumn | DroppedColumn:
    """Return the encoder for one column, or the reason to drop it.

    With no `role`, infer its kind.
    """
    if role in _UNUSED:
        return DroppedColumn(name, _UNUSED[role])
    if role in ("date", "words"):
        return (DateColumn if role == "date" else WordsColumn).learned(table, name, weights)
    if role == "free text":
        return WordsColumn.learned(table, name, weights, least_texts=2)
    if role == "inferred date":
        with suppress(ValueError):
            return DateColumn.learned(table, name, weights)
        return DroppedColumn(name, "its dates are ambiguous (--date tells why)")
    if role == "time":
        return TimeColumn(name)
    kept = "(--numeric or --categorical keeps it)"
    if role is None and column_types.is_saved_index(table, name):
        return DroppedColumn(name, f"it is a saved index, like an identifier {kept}")
    if role is None and name in table.origin.unused:
        return DroppedColumn(name, f"the file does not list it among its inputs {kept}")
    is_inferred = role in (None, "string", "boolean") and not table.column(name).is_nominal
    dtype = role or column_types.type_of(table, name) if is_inferred else None
    if role in ("numeric", "boolean") or dtype in NUMERIC_TYPES:
        return _learn_numbers(
            table, name, weights, scale=scale, is_inferred=is_inferred, indicates=automatic
        )
    codes, texts = column_types.distinct_values(table, name)
    # A column with only a few times of day, such as work shifts, is categorical.
    if dtype == "time" and sum(map(bool, texts)) >= column_types.MANY_VALUES:
        return TimeColumn(name)
    if (is_inferred or (role is None and len(texts) == 1)) and (
        why := column_types.why_not_categories(texts, np.bincount(codes), are_dates=dtype == "date")
    ):
        return DroppedColumn(name, why)
    ranked = sorted(zip(-np.bincount(codes, weights), texts, strict=True))
    categories = tuple(sorted(text for _, text in ranked[:_MAX_CATEGORIES]))
    are_strings = table.column(name).dtype == "string" and any(map(cells.looks_numeric, categories))
    return CategoricalColumn(name, categories, are_strings)


def _learn_numbers(
    table: Table,
    name: str,
    weights: Floats | None,
    *,
    scale: bool,
    is_inferred: bool,
    indicates: bool,
) -> NumericColumn | DroppedColumn:
    """Return a numeric column's encoder, or the reason to drop it.

    `is_inferred` means that no flag chose its kind, so it is dropped if constant or an identifier.
    With `indicates`, a column that has missing values gets an indicator of them.
    """
    values = table.numbers(name, advice=", or give the column to --categorical or --ignore")
    if not (is_known := ~np.isnan(values)).any():
        return DroppedColumn(name, column_types.NEVER_VARIES)
    values, weights = values[is_known], None if weights is None else weights[is_known]
    has_indicator = indicates and not is_known.all()
    only_indicates = has_indicator and values.min() == values.max()
    why = is_inferred and not only_indicates and column_types.why_not_numbers(table, name, values)
    if why:
        return DroppedColumn(name, why)
    # Standardizing would make a rare flag dwarf the other features, and Tanimoto needs 0 and 1.
    is_flag = not ((values != 0) & (values != 1)).any()
    center, deviation = center_and_scale(table, name, values, weights, scale and not is_flag)
    return NumericColumn(name, center, deviation, float(median(values, weights)), has_indicator)


def _learn_indexed(table: Table, scale: bool) -> IndexedFeatures:
    """Return the encoder for LIBSVM text, which may scale each feature by its largest magnitude."""
    indices = used_indices(table.sparse)
    if not len(indices):
        raise ValueError(f"{table.origin.name} has no features to learn from")
    scales = np.zeros(len(indices))
    if scale:
        matrix = select_features(table.sparse, indices)
        np.maximum.at(scales, matrix.indices, np.abs(matrix.data))
    return IndexedFeatures(tuple(indices.tolist()), tuple(np.where(scales, scales, 1).tolist()))
