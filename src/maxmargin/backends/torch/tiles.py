"""Tiles of a kernel matrix on a device: their interface, and its plain form.

The plain form uses PyTorch's own operations, in float64. Each tile then goes through memory, which
the fused form in `fused.tiles` avoids.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from maxmargin.backends.placement import STRIDE
from maxmargin.backends.torch.device import Device
from maxmargin.tiles.evaluation import run_step
from maxmargin.tiles.expression import Program

#: The terms of a sum in float32, after which it is added to a sum in float64.
FLOAT32_BATCH = 64
#: The forms of a pairwise term that are computed by a matrix product.
PRODUCT_FORMS = frozenset({"dot", "expanded_distance"})
#: The most sources in a tile.
MOST_SOURCES = 2048

#: A slice of the sources, a slice of the targets, and the kernel values between them.
Tile = tuple[slice, slice, Tensor]


def edges_of(widths: Sequence[int]) -> list[int]:
    """Return the first column of each term, and then the table's width."""
    return [0, *accumulate(width + -width % STRIDE for width in widths)]


def columns_of(widths: Sequence[int]) -> list[slice]:
    """Return each term's columns in the table, without its padding."""
    return [slice(at, at + width) for at, width in zip(edges_of(widths), widths, strict=False)]


@dataclass(frozen=True)
class Formula:
    """A lowered kernel, with the arithmetic and the number of features of each pairwise term."""

    program: Program
    #: How each term is computed: as its primitive, or as "expanded_distance".
    forms: Sequence[str]
    widths: Sequence[int]

    @property
    def columns(self) -> list[slice]:
        return columns_of(self.widths)

    @property
    def is_linear(self) -> bool:
        return list(self.forms) == ["dot"] and not self.program.steps

    @property
    def by_products(self) -> bool:
        """Whether matrix products do all the work on the features."""
        return set(self.forms) <= PRODUCT_FORMS


class DeviceTable(NamedTuple):
    """The features of some rows on a device, in one precision."""

    features: Tensor
    #: For each row: its squared length in each term, then `Rounding`'s scale, spread and floor.
    notes: Tensor

    def whole(self) -> RowSelection:
        return RowSelection(self, torch.arange(len(self.notes), device=self.notes.device))


class RowSelection(NamedTuple):
    """Some rows of a table, selected by their numbers."""

    table: DeviceTable
    rows: Tensor


class DeviceTiles(ABC):
    """Evaluates a kernel between the rows of tables that share its layout and precision."""

    formula: Formula
    device: Device

    @abstractmethod
    def store(self, down: RowSelection, across: RowSelection, out: Tensor) -> None:
        """Write K(down, across) to `out`, whose rows may be padded."""

    @abstractmethod
    def product(
        self, targets: RowSelection, sources: RowSelection, amounts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return K(targets, sources) × amounts in float64, and the bound on its rounding.

        The amounts have a row for each source. They may have columns, which the results keep.
        """


class Precision(NamedTuple):
    """A kernel in one precision: a table of rows, and the evaluator that reads it."""

    tiles: DeviceTiles
    table: DeviceTable

    def pick(self, rows: Tensor) -> RowSelection:
        return RowSelection(self.table, rows)


def slices(count: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, count, step))


class PlainTiles(DeviceTiles):
    """Implements `DeviceTiles` with PyTorch's own operations."""

    def __init__(self, formula: Formula, device: Device, cells: int) -> None:
        self.formula, self.device = formula, device
        #: The size of a tile.
        self.cells = cells

    def store(self, down: RowSelection, across: RowSelection, out: Tensor) -> None:
        for rows, columns, tile in self.tiles(down, across):
            out[:, : len(across.rows)][rows, columns] = tile

    def product(
        self, targets: RowSelection, sources: RowSelection, amounts: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.product_by(self.tiles(sources, targets), targets, sources, amounts)

    def product_by(
        self, tiles: Iterable[Tile], targets: RowSelection, sources: RowSelection, amounts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return `product` for kernel values that `tiles` supplies, such as from a cache."""
        signed = amounts[None] if amounts.ndim == 1 else amounts.T
        count, size = len(signed), signed.abs()
        scale, spread, _ = sources.table.notes[sources.rows, -3:].T
        weights = torch.cat([signed, size * scale])
        sums = self.device.zeros(2 * count, len(targets.rows))
        steps = self.formula.program.steps
        for down, across, tile in tiles:
            if steps and steps[-1].operation in ("decay", "exp"):
                sums[:, across].add_(weights[:, down] @ tile)
            else:
                sums[:count, across].add_(weights[:count, down] @ tile)
                sums[count:, across].add_(weights[count:, down] @ tile.abs())
        own = targets.table.notes[targets.rows, -3:]
        error = own[:, :1] * sums[count:].T + own[:, 1:] @ torch.stack([size @ spread, size.sum(1)])
        shape = len(targets.rows), *amounts.shape[1:]
        return sums[:count].T.reshape(shape), error.reshape(shape)

    def tiles(self, sources: RowSelection, targets: RowSelection) -> Iterator[Tile]:
        """Compute K(sources, targets), and yield it a tile at a time."""
        for down in slices(len(sources.rows), MOST_SOURCES):
            left = _taken(sources, down)
            for across in self.strips(len(targets.rows), max(left.features.shape)):
                yield down, across, self._values(left, _taken(targets, across))

    def strips(self, count: int, depth: int) -> Iterator[slice]:
        """Split `count` rows into slices that fill at most a tile, at `depth` numbers a row."""
        return slices(count, max(self.cells // depth, 1))

    def _values(self, left: DeviceTable, right: DeviceTable) -> Tensor:
        """Return the kernel values between two tables: the pairwise terms, then the steps."""
        program = self.formula.program
        if program.gaussian_rate is not None and self.formula.by_products:
            # Scaled first, flags would give equal inexact summands, whose roundings add up.
            return self._expanded(0, left, right).mul_(-program.gaussian_rate).exp_()
        registers = [self._term(at, left, right) for at in range(len(program.terms))]
        for step in program.steps:
            x, y = program.inputs(step)
            registers.append(run_step(torch, step, registers[x], registers[y]))
        return registers[-1]

    def _expanded(self, term: int, left: DeviceTable, right: DeviceTable) -> Tensor:
        """Return ‖x‖² + ‖y‖² − 2⟨x, y⟩, computed as one matrix product."""
        x, y = (side.features[:, self.formula.columns[term]] for side in (left, right))
        x_norms, y_norms = (side.notes[:, term, None] for side in (left, right))
        x = torch.cat([-2 * x, x_norms, torch.ones_like(x_norms)], dim=1)
        return x @ torch.cat([y, torch.ones_like(y_norms), y_norms], dim=1).T

    def _term(self, at: int, left: DeviceTable, right: DeviceTable) -> Tensor:
        """Return pairwise term number `at`, with no temporary larger than the result or a tile."""
        x, y = (side.features[:, self.formula.columns[at]] for side in (left, right))
        match form := self.formula.forms[at]:
            case "dot":
                return x @ y.T
            case "expanded_distance":
                return self._expanded(at, left, right).clamp_(min=0.0)
            case "squared_distance":
                return torch.cdist(x, y, 2.0, "donot_use_mm_for_euclid_dist").square_()
            case "manhattan":
                return torch.cdist(x, y, 1.0)
        total = x.new_zeros((len(x), len(y)))
        step = max(self.cells // total.numel(), 1)
        for some, others in zip(x.T.split(step), y.T.contiguous().split(step), strict=True):
            total += _SUMMANDS[form](some[:, :, None], others[:, None, :]).sum(dim=0)
        return total


def _taken(picked: RowSelection, part: slice) -> DeviceTable:
    """Copy a slice of the selected rows into a table of their own."""
    return DeviceTable(*(each.index_select(0, picked.rows[part]) for each in picked.table))


def _chi_squared(x: Tensor, y: Tensor) -> Tensor:
    total = x + y
    return (x - y).square_().div_(total).masked_fill_(total <= 0, 0.0)


#: What each feature adds to the terms that PyTorch has no operation for.
_SUMMANDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "chi_squared": _chi_squared,
    "minimum": torch.minimum,
}
