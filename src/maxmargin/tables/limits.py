"""The sizes beyond which input is refused. docs/tables.md states them."""

MAX_LINE_LENGTH = 64 << 20
MAX_FEATURE_INDEX = 2**31 - 1
MAX_COLUMNS = 100_000
#: Compressed data may always expand to this size, and further up to MAX_EXPANSION times its own.
FREE_EXPANSION_BYTES = 4 << 20
MAX_EXPANSION = 500
#: For what cannot be streamed: a workbook, or one row group of a Parquet file.
MAX_UNPACKED_BYTES = 4 << 30


def check_width(place: str, n_columns: int) -> None:
    if n_columns > MAX_COLUMNS:
        raise ValueError(f"{place}: more columns than the limit of {MAX_COLUMNS:,}")


def check_expansion(name: str, packed: int, unpacked: int) -> None:
    """Refuse data that expands as only a decompression bomb does."""
    if unpacked > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * packed):
        raise ValueError(
            f"{name} expands to over {MAX_EXPANSION} times its size, which is the limit; "
            "if you trust it, store it uncompressed"
        )
