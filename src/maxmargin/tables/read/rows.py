"""What a reader yields: single rows, or a block of regular ones that is already in columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from maxmargin.tables.cells import Cell
from maxmargin.tables.column import Piece

#: Fewer rows do not repay what each column of a block costs.
LEAST_ROWS = 256
#: A position in the file, and the cells there.
Row: TypeAlias = tuple[int, Sequence[Cell]]


@dataclass(frozen=True)
class Block:
    """Rows at consecutive positions. None is empty, and none repeats the header."""

    first: int
    pieces: Sequence[Piece]


Item: TypeAlias = Row | Block
