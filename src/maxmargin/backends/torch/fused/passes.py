"""The Triton kernels that compute kernel values, in tiles that stay in a GPU's registers.

A tile's values come from `VALUES`. Its rows are picked from the table `x`, and its columns from
`y`. `x_notes` and `y_notes` are their `DeviceTable.notes`. A tile that reaches past the end repeats
the last row. One program owns each result and adds its terms in a fixed order.

In float32, a matrix product reads the columns from `panels`, which `pack` has filled.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from maxmargin.backends.placement import STRIDE
from maxmargin.backends.torch.fused.jobs import between, words_of
from maxmargin.backends.torch.tiles import FLOAT32_BATCH
from maxmargin.tiles.rounding import FLOAT64

#: Triton kernels can read a global only if it is a constexpr.
_STRIDE = tl.constexpr(STRIDE)
_BATCH = tl.constexpr(FLOAT32_BATCH)
_FLOAT64 = tl.constexpr(FLOAT64)


class StoreJob(NamedTuple):
    """Writes K(targets, sources) to `out`, and pads its rows with zeros up to `stride`."""

    targets: int
    target_count: int
    sources: int
    source_count: int
    out: int
    stride: int
    #: The number of its sources' first panel.
    first_panel: int = 0


class SumJob(NamedTuple):
    """Subtracts K(targets, sources) × amounts from `values`, and adds its bound to `error`."""

    targets: int
    target_count: int
    sources: int
    source_count: int
    #: The address of the coefficients: in the tables' precision, with a row for each source.
    amounts: int
    columns: int
    first_panel: int = 0
    #: The sources of one partial sum.
    step: int = 0
    #: Where its partial sums begin, in the array that the jobs of a launch share.
    first_cell: int = 0
    #: The address of the results: in float64, with a row for each target.
    values: int = 0
    error: int = 0


@triton.jit
def _picked(
    table: tl.tensor,
    notes: tl.tensor,
    edges: tl.tensor,
    numbers: tl.tensor,
    count: tl.tensor,
    places: tl.tensor,
    TERMS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return pointers to the features and notes of the rows `numbers[places]`."""
    rows = tl.load(numbers.to(tl.pointer_type(tl.int64)) + tl.minimum(places, count - 1))
    return table + rows * tl.load(edges + TERMS) * _STRIDE, notes + rows * (TERMS + 3)


@triton.jit
def _panel(
    panels: tl.tensor,
    edges: tl.tensor,
    number: tl.tensor,
    TERMS: tl.constexpr,
    ACROSS: tl.constexpr,
) -> tl.tensor:
    """Return pointers to the first feature of each source in a panel."""
    return panels + number * tl.load(edges + TERMS) * (_STRIDE * ACROSS) + tl.arange(0, ACROSS)


@triton.jit
def pack(
    jobs: tl.tensor,
    y: tl.tensor,
    panels: tl.tensor,
    edges: tl.tensor,
    TERMS: tl.constexpr,
    ACROSS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Copy `DEPTH` features of `ACROSS` sources of either job into a panel, feature by feature.

    Triton keeps the operands of a float32 product in shared memory in the order of their source,
    unswizzled, and neighboring threads read neighboring columns. Row by row, those would all lie in
    the same banks.
    """
    sources, length, _, _, first_panel = words_of(jobs)[2:7]
    if tl.program_id(0) * ACROSS >= length:
        return
    across = tl.program_id(0) * ACROSS + tl.arange(0, ACROSS)
    features = tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)[:, None]
    exists = features < tl.load(edges + TERMS) * _STRIDE
    rows, _notes = _picked(y, y, edges, sources, length, across, TERMS)
    panel = _panel(panels, edges, first_panel + tl.program_id(0), TERMS, ACROSS)
    tl.store(panel + features * ACROSS, tl.load(rows + features, exists), exists)


@triton.jit
def store(
    jobs: tl.tensor,
    x: tl.tensor,
    x_notes: tl.tensor,
    y: tl.tensor,
    y_notes: tl.tensor,
    panels: tl.tensor,
    edges: tl.tensor,
    constants: tl.tensor,
    VALUES: tl.constexpr,
    TERMS: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """Compute one tile of a `StoreJob`."""
    targets, count, sources, length, out, stride, first_panel = words_of(jobs)[:7]
    if (tl.program_id(1) * DOWN >= count) | (tl.program_id(0) * ACROSS >= stride):
        return
    down = tl.program_id(1) * DOWN + tl.arange(0, DOWN)
    across = tl.program_id(0) * ACROSS + tl.arange(0, ACROSS)
    left, left_notes = _picked(x, x_notes, edges, targets, count, down, TERMS)
    right, right_notes = _picked(y, y_notes, edges, sources, length, across, TERMS)
    number = first_panel + tl.minimum(tl.program_id(0), (length - 1) // ACROSS)
    panel = _panel(panels, edges, number, TERMS, ACROSS)
    tile = VALUES(left, right, panel, left_notes, right_notes, edges, constants)
    cells = out.to(x.dtype) + down[:, None] * stride + across[None, :]
    exists = (down < count)[:, None] & (across < stride)[None, :]
    tl.store(cells, tl.where((across < length)[None, :], tile, 0), exists)


@triton.jit
def _in_groups(tile: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Sum each row's cells in groups of neighbors."""
    if GROUP > 1:
        tile = tl.sum(tl.reshape(tile, (tile.shape[0], tile.shape[1] // GROUP, GROUP)), 2)
    return tile


@triton.jit
def partial_sums(
    jobs: tl.tensor,
    x: tl.tensor,
    x_notes: tl.tensor,
    y: tl.tensor,
    y_notes: tl.tensor,
    panels: tl.tensor,
    edges: tl.tensor,
    constants: tl.tensor,
    partials: tl.tensor,
    VALUES: tl.constexpr,
    TERMS: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Sum one part of a `SumJob`'s sources for one strip of its targets, with an error bound.

    No term is rounded more than `_BATCH` times in the tables' precision before its sum moves to
    float64. With one column of amounts, each `GROUP` of a thread's cells keeps a sum of its own, so
    that threads seldom synchronize. With more, the tile multiplies a block of the amounts, and each
    source's largest amount bounds the error of all columns.
    """
    targets, count, sources, length, amounts, columns, first_panel, step = words_of(jobs)[:8]
    # Registers are scarce in the loops, so counts take 32 bits, and `first_cell` is loaded after.
    count, blocks = count.to(tl.int32), (columns.to(tl.int32) + COLUMNS - 1) // COLUMNS
    part, block = tl.program_id(1) // blocks, tl.program_id(1) % blocks
    if (tl.program_id(0) * DOWN >= count) | (part * step >= length):
        return
    tl.static_assert(COLUMNS == 1 or ACROSS <= _BATCH)
    REAL: tl.constexpr = x.dtype.element_ty
    RUN: tl.constexpr = _BATCH - GROUP + 1
    down = tl.program_id(0) * DOWN + tl.arange(0, DOWN)
    column = block * COLUMNS + tl.arange(0, COLUMNS)
    left, left_notes = _picked(x, x_notes, edges, targets, count, down, TERMS)
    amounts = amounts.to(x.dtype)
    first_tile = (part * step // ACROSS).to(tl.int32)
    end = ((tl.minimum(part * step + step, length) + ACROSS - 1) // ACROSS).to(tl.int32)
    length = length.to(tl.int32)

    sums, masses = tl.full((DOWN, COLUMNS), 0, tl.float64), tl.full((DOWN,), 0, tl.float64)
    sizes, spreads = tl.full((), 0, tl.float64), tl.full((), 0, tl.float64)
    for run in between(first_tile, end, RUN):
        total = tl.full((DOWN, ACROSS // GROUP), 0, REAL)
        mass, size, spread = total, tl.full((ACROSS,), 0, REAL), tl.full((ACROSS,), 0, REAL)
        for number in between(run, tl.minimum(run + RUN, end)):
            across = number * ACROSS + tl.arange(0, ACROSS)
            right, notes = _picked(y, y_notes, edges, sources, length, across, TERMS)
            panel = _panel(panels, edges, first_panel + number, TERMS, ACROSS)
            tile = VALUES(left, right, panel, left_notes, notes, edges, constants)
            if COLUMNS == 1:
                amount = tl.load(amounts + across, across < length, 0)
                total += _in_groups(tile * amount[None, :], GROUP)
                largest = tl.abs(amount)
            else:
                exists = (across < length)[:, None] & (column < columns)[None, :]
                amount = tl.load(amounts + across[:, None] * columns + column[None, :], exists, 0)
                sums += tl.dot(tile, amount, input_precision="ieee", out_dtype=REAL).to(tl.float64)
                largest = tl.max(tl.abs(amount), 1)
            mass += _in_groups(tl.abs(tile) * (largest * tl.load(notes + TERMS))[None, :], GROUP)
            spread += largest * tl.load(notes + TERMS + 1)
            size += largest
        if COLUMNS == 1:
            sums += tl.sum(total.to(tl.float64), 1)[:, None]
        masses += tl.sum(mass, 1).to(tl.float64)
        spreads += tl.sum(spread, 0).to(tl.float64)
        sizes += tl.sum(size, 0).to(tl.float64)

    bound = tl.load(left_notes + TERMS).to(tl.float64) * masses
    bound += tl.load(left_notes + TERMS + 1).to(tl.float64) * spreads
    # A table's floor holds against the reference rows, which may be either x or y.
    floor = tl.maximum(tl.load(x_notes + TERMS + 2), tl.load(y_notes + TERMS + 2))
    bound += floor.to(tl.float64) * sizes
    first_cell = words_of(jobs)[8] + 2 * part * columns * count
    cells = partials + first_cell + down[:, None] * columns + column[None, :]
    owned = (down < count)[:, None] & (column < columns)[None, :]
    tl.store(cells, sums, owned)
    tl.store(cells + count * columns, bound[:, None], owned)


@triton.jit
def subtract(jobs: tl.tensor, partials: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Finish `WIDTH` results of a `SumJob`, by adding their partial sums in order.

    The sum is compensated (Knuth's TwoSum), so however many parts it has, it is rounded only once.
    """
    _, count, _, length, _, columns, _, step, first_cell, values, error = words_of(jobs)
    size = count * columns
    if tl.program_id(0).to(tl.int64) * WIDTH >= size:
        return
    places = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    exists, total = places < size, tl.full((WIDTH,), 0, tl.float64)
    lost, bound = total, total
    for part in between(0, (length + step - 1) // step):
        cells = partials + first_cell + 2 * part * size + places
        term = tl.load(cells, exists, 0)
        rounded = total + term
        taken = rounded - total
        lost += (total - (rounded - taken)) + (term - taken)
        total = rounded
        bound += tl.load(cells + size, exists, 0)
    total += lost
    totals = values.to(tl.pointer_type(tl.float64)) + places
    errors = error.to(tl.pointer_type(tl.float64)) + places
    tl.store(totals, tl.load(totals, exists) - total, exists)
    tl.store(errors, tl.load(errors, exists) + bound + _FLOAT64 * tl.abs(total), exists)
