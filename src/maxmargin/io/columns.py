"""Named by the pickles of `TableModel` in release 0.1.0."""

from maxmargin.tables.encode.columns import (
    CategoricalColumn,
    ClassTarget,
    IndexedFeatures,
    NumericColumn,
    NumericTarget,
    TextColumn,
)

__all__ = [
    "CategoricalColumn",
    "ClassTarget",
    "IndexedFeatures",
    "NumericColumn",
    "NumericTarget",
    "TextColumn",
]
