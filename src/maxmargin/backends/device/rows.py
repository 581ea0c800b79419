"""A lowered kernel on rows that live on the device. Its matrix is made a tile at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import scipy.sparse as sp
import torch
from torch import Tensor

from maxmargin._types import Data
from maxmargin.backends.device.link import SMALLEST_TILE, Device
from maxmargin.backends.device.terms import DeviceLayout, expanded_sources, pairwise
from maxmargin.tiles import noise
from maxmargin.tiles.evaluation import run_step
from maxmargin.tiles.expression import Program, mapped
from maxmargin.tiles.forms import CANCELLATION
from maxmargin.tiles.rounding import FLOAT64

#: The most variables in a block, and so the most sources in a tile.
LARGEST_BLOCK = 2048
#: Numbers held for each row at the peak of a solve: two variables' state, sorting and shrinking.
_CELLS_PER_ROW = 100
#: Tiles alive besides a program's registers: the last result, and temporaries.
_SCRATCH_TILES = 6

#: Which sources, which targets, and the kernel's values between them.
Tile = tuple[slice, slice, Tensor]


class DeviceRows:
    """A kernel bound to samples on a device. Rows are named by tensors of their numbers."""

    def __init__(self, program: Program, X: Data, device: Device) -> None:
        """Refuses data that does not fit before any of it is sent."""
        self.program, self.device = program, device
        features = [mapped(X, term.maps) for term in program.terms]
        self._layouts = [
            DeviceLayout(str(term.primitive), own)
            for term, own in zip(program.terms, features, strict=True)
        ]
        self.size = features[0].shape[0]
        self.width = sum(layout.width for layout in self._layouts)
        self._sparse = any(map(sp.issparse, features))
        self.plan_memory(sent=False)
        self._tables = [
            layout.upload(own, device) for layout, own in zip(self._layouts, features, strict=True)
        ]
        self._forms = [self._form(at) for at in range(len(features))]
        terms = [self._noise(at) for at in range(len(features))]
        self._move_to_centres(self._tables)
        rounding = noise.float64_rounding(program, terms, self.size)
        self._scale, self._floor = device.put(rounding.scale), float(rounding.floor)
        self._spread = None if rounding.spread is None else device.put(rounding.spread)
        self.is_linear = self._forms == ["dot"] and not program.steps
        #: Whether matrix products do all the work on the features.
        self.by_products = set(self._forms) <= {"dot", "expanded_distance"}
        if self.is_linear:
            self._lengths = torch.linalg.vector_norm(self._tables[0], dim=1)

    def plan_memory(self, *, sent: bool = True) -> None:
        """Sizes the tiles to the memory that is free now. Raises if a solve would not fit."""
        tiles = len(self.program.terms) + len(self.program.steps) + _SCRATCH_TILES
        block = min(self.size, LARGEST_BLOCK)
        cells = self.size * (_CELLS_PER_ROW if sent else _CELLS_PER_ROW + self.width)
        cells += block * (4 * self.width + 2 * block) + tiles * SMALLEST_TILE
        purpose = f"{self.size:,} rows of {self.width:,} columns"
        if self._sparse:
            purpose += ", sparse here but dense there,"
        #: What is left once a solve has the least that it needs. Tiles take up to half of it.
        self.spare_bytes = self.device.spare_bytes(8 * cells, purpose)
        #: The size of a tile.
        self.cells = self.device.tile_cells(self.spare_bytes / 2, tiles)

    def _form(self, at: int) -> str:
        """How a term is computed. Only under exp(−rate ×) is cancellation known to be harmless."""
        term = self.program.terms[at]
        readers = [step for step in self.program.steps if term in step.operands]
        only_decays = readers and all(step.operation == "decay" for step in readers)
        if term.primitive != "squared_distance" or not only_decays:
            return str(term.primitive)
        loss = max(-step.a for step in readers) * self.device.get(self._tables[at][:, -1].max())
        return "expanded_distance" if loss <= CANCELLATION else "squared_distance"

    def _noise(self, at: int) -> noise.Noise:
        form, table, get = self._forms[at], self._tables[at], self.device.get
        is_distance = self.program.terms[at].primitive == "squared_distance"
        lengths = get(torch.linalg.vector_norm(table[:, :-2] if is_distance else table, dim=1))
        if form == "dot":
            return noise.dot_noise(lengths**2, signed=bool(get(table.min() < 0)))
        if form == "minimum":
            return noise.minimum_noise(lengths**2, table.shape[1])
        blur = noise.blur_of(float(lengths.max())) * self.program.terms[at].rounded
        if form == "expanded_distance":
            norms = get(table[:, -1])
            return noise.expanded_noise(norms, float(norms.mean()))._replace(blur=blur)
        return noise.Noise(0.0, 2.0, blur=blur)  # `cdist` takes a root, which is squared again

    def _move_to_centres(self, tables: list[Tensor]) -> None:
        for form, layout, table in zip(self._forms, self._layouts, tables, strict=True):
            if form == "expanded_distance":
                layout.move_to_centre(table, self.device)

    def tiles(self, sources: Tensor, targets: Tensor) -> Iterator[Tile]:
        return self._tiles(sources, targets, self._tables)

    def _tiles(self, sources: Tensor, targets: Tensor, tables: list[Tensor]) -> Iterator[Tile]:
        """`targets` are rows of `tables`."""
        rate = self.program.gaussian_rate if self.by_products else None
        for down in _slices(len(sources), LARGEST_BLOCK):
            left = [table.index_select(0, sources[down]) for table in self._tables]
            if rate is not None:
                left = [expanded_sources(left[0], -rate)]
            for across in self.strips(len(targets), max(len(left[0]), self.width)):
                right = [table.index_select(0, targets[across]) for table in tables]
                if rate is None:
                    yield down, across, self._run(left, right)
                else:
                    yield down, across, (left[0] @ right[0].T).exp_()

    def strips(self, count: int, depth: int) -> Iterator[slice]:
        """Cuts `count` targets so that `depth` numbers for each fill at most a tile."""
        return _slices(count, max(self.cells // depth, 1))

    def _run(self, sources: list[Tensor], targets: list[Tensor]) -> Tensor:
        terms = zip(self._forms, sources, targets, strict=True)
        registers = [pairwise(form, left, right, self.cells) for form, left, right in terms]
        for step in self.program.steps:
            x, y = (registers[self.program.register(step.operands[end])] for end in (0, -1))
            registers.append(run_step(torch, step, x, y))
        return registers[-1]

    def store(self, rows: Tensor, out: Tensor) -> None:
        """Writes K(rows, rows) to `out`."""
        for down, across, tile in self.tiles(rows, rows):
            out[down, across] = tile

    def product(
        self, sources: Tensor, amounts: Tensor, targets: Tensor, tiles: Iterable[Tile] | None = None
    ) -> tuple[Tensor, Tensor]:
        """K(targets, sources) × amounts, and the level of its rounding noise.

        `tiles` may supply the matrix, such as from a cache.
        """
        if self.is_linear:
            return self._through_w(sources, amounts, targets)
        size = amounts.abs()
        weights = torch.stack([amounts, size * self._scale[sources]])
        sums = self.device.zeros(2, len(targets))
        positive = self.program.steps and self.program.steps[-1].operation in ("decay", "exp")
        for down, across, tile in self.tiles(sources, targets) if tiles is None else tiles:
            if positive:
                sums[:, across].add_(weights[:, down] @ tile)
            else:
                sums[:1, across].add_(weights[:1, down] @ tile)
                sums[1:, across].add_(weights[1:, down] @ tile.abs())
        error = self._scale[targets] * sums[1] + self._floor * size.sum()
        if self._spread is not None:
            error += self._spread[targets] * (size * self._spread[sources]).sum()
        return sums[0], error

    def _through_w(
        self, sources: Tensor, amounts: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        table, w = self._tables[0], self.device.zeros(self.width)
        for part in self.strips(len(sources), self.width):
            w += amounts[part] @ table.index_select(0, sources[part])
        # ⟨x, y⟩ may be small by cancellation, so its rounding goes by ‖x‖ ‖y‖.
        mass = (amounts.abs() * self._lengths[sources]).sum()
        return (table @ w)[targets], FLOAT64 * mass * self._lengths[targets]

    def sums_at(self, X: Data, coefficients: Tensor) -> Tensor:
        """K(X, rows) × coefficients, for other samples. Shape (len(X), outputs)."""
        count, outputs = X.shape[0], coefficients.shape[1]
        tables = [
            layout.upload(mapped(X, term.maps), self.device)
            for layout, term in zip(self._layouts, self.program.terms, strict=True)
        ]
        self._move_to_centres(tables)
        sums = self.device.zeros(count, outputs)
        everyone = self.device.arange(self.size)
        for down, across, tile in self._tiles(everyone, self.device.arange(count), tables):
            sums[across].addmm_(tile.T, coefficients[down])
        return sums


def _slices(count: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, count, step))
