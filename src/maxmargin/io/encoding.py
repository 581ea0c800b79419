"""Named by the pickles of `TableModel` in release 0.1.0."""

from maxmargin.tables.encode.encoding import DroppedColumn, TableEncoding

__all__ = ["DroppedColumn", "TableEncoding"]
