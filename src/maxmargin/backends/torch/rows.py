"""A lowered kernel bound to rows on a device. It runs as fused Triton code wherever that can."""

from __future__ import annotations

import os
import threading
import warnings

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from maxmargin._arrays import Streamed, in_parts, sample_of
from maxmargin._idioms import lazy
from maxmargin._types import Data
from maxmargin.backends.placement import LARGEST_WORKING_SET
from maxmargin.backends.torch.device import SMALLEST_TILE, Device
from maxmargin.backends.torch.tables import (
    DeviceSamples,
    TableScheme,
    TermLayout,
    float64_form,
    upload,
)
from maxmargin.backends.torch.tiles import DeviceTable, Formula, PlainTiles, Precision, edges_of
from maxmargin.tiles.expression import Program, mapped
from maxmargin.tiles.forms import effective_length, float32_primitive
from maxmargin.tiles.rounding import FLOAT64, is_accurate_enough

#: The numbers held for each row at the peak of a solve: the state of two variables, and room for
#: sorting and shrinking.
CELLS_PER_ROW = 100
#: The tiles alive besides a program's registers: the last result, and temporaries.
_SCRATCH_TILES = 6
#: The numbers held for each term of a row that is only scored, besides its features.
_CELLS_PER_TERM = 8
#: The oldest supported version of Triton.
_OLDEST_TRITON = (3, 6)
#: The lowest supported compute capability of an NVIDIA card.
_OLDEST_CARD = (8, 0)


class DeviceRows:
    """A kernel bound to rows on a device. Its methods take tensors of row numbers."""

    def __init__(self, program: Program, X: Data, device: Device, outputs: int = 0) -> None:
        """Upload X, after refusing data that would not fit.

        If X holds a model's centers, which are to meet other rows, `outputs` is the model's number
        of outputs. It is 0 for the rows of a dual problem.
        """
        self.program, self.device, self._outputs = program, device, outputs
        self._building, features = threading.Lock(), self._mapped(X)
        layouts = [
            TermLayout(str(term.primitive), own, device)
            for term, own in zip(program.terms, features, strict=True)
        ]
        self._widths = [each.width for each in layouts]
        self._sparse = any(map(sp.issparse, features))
        self.size, self.width = features[0].shape[0], edges_of(self._widths)[-1]
        cells = self._plan(self.width)

        sent = upload([(slice(None), features)], self.size, layouts, device)
        reference = [
            each._replace(
                signed=each.signed or outputs > 0,  # as other samples may be
                effective_length=effective_length(program, term, X, each.longest_row),
            )
            for term, each in zip(program.terms, sent.measures, strict=True)
        ]
        terms = list(zip(program.terms, reference, strict=True))
        double = Formula(program, [float64_form(program, *each) for each in terms], self._widths)
        single = Formula(
            program, [float32_primitive(program, each) for each, _ in terms], self._widths
        )
        self._scheme = TableScheme(device, layouts, reference, double, single)
        self._own, self.plain = DeviceSamples(self._scheme, sent), PlainTiles(double, device, cells)
        self.is_linear = double.is_linear

        self._unfused = Precision(self.plain, self._own.float64)
        self.float64 = (
            fused_tiles(double, self._own.float64, self._unfused, outputs) or self._unfused
        )
        self.is_fused = self.float64 is not self._unfused

    def _mapped(self, X: Data) -> list[Data]:
        """Return the features of each pairwise term: X after that term's feature maps."""
        return [mapped(X, term.maps) for term in self.program.terms]

    def plan_memory(self) -> None:
        """Size the tiles to the memory that is free now. Raise if a solve would not fit."""
        self.plain.cells = self._plan(0)

    def _plan(self, unsent: int) -> int:
        """Return the cells in a tile, leaving room for `unsent` more numbers for each row."""
        tiles = len(self.program.terms) + len(self.program.steps) + _SCRATCH_TILES
        block = min(self.size, LARGEST_WORKING_SET)
        cells = self.size * (CELLS_PER_ROW + unsent)
        cells += block * (4 * self.width + 2 * block) + tiles * SMALLEST_TILE
        #: What is left once a solve has the least that it needs. Tiles take up to half of it.
        self.spare_bytes = self.device.spare_bytes(8 * cells, self._described(self.size))
        return self.device.tile_cells(self.spare_bytes / 2, tiles)

    def _described(self, count: int) -> str:
        """Describe `count` rows, for the error that says that they do not fit."""
        shape = f"{count:,} rows of {sum(self._widths):,} columns"
        return shape + ", sparse here but dense there," * self._sparse

    @property
    def float32(self) -> Precision | None:
        """The kernel in float32, or None unless it is fused, has a useful bound and fits."""
        with self._building:  # or each parallel problem would make a table of its own
            return self._float32

    @lazy
    def _float32(self) -> Precision | None:
        has_room = self.float64.table.features.nbytes <= self.spare_bytes
        if not (self.is_fused and has_room) or self.is_linear:
            return None
        rounding = self._own.float32_rounding
        if rounding is None or not is_accurate_enough(rounding, self._diagonal_sample()):
            return None
        table = self._own.float32
        return table and fused_tiles(self._scheme.single, table, self._unfused, self._outputs)

    def _diagonal_sample(self) -> np.ndarray:
        """Return K(x, x) for a sample of the rows."""
        rows = sample_of(np.arange(self.size), 64)
        picked = self.float64.pick(self.device.put(rows, np.int64))
        self.float64.tiles.store(picked, picked, gram := self.device.empty(len(rows), len(rows)))
        return self.device.get(gram.diagonal())

    def alongside(self, X: Data) -> DeviceSamples:
        """Upload other rows, in tables that can meet these rows in a tile."""
        count, layouts = X.shape[0], self._scheme.layouts
        cells = count * (self.width + _CELLS_PER_TERM * len(layouts))
        self.device.spare_bytes(8 * cells, self._described(count))
        parts = in_parts(X) if isinstance(X, Streamed) else [(slice(None), X)]
        features = ((rows, self._mapped(part)) for rows, part in parts)
        return DeviceSamples(self._scheme, upload(features, count, layouts, self.device))

    def product(
        self, precision: Precision, targets: Tensor, sources: Tensor, amounts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return K(targets, sources) × amounts among these rows, and the bound on its rounding."""
        if not self.is_linear:
            return precision.tiles.product(
                precision.pick(targets), precision.pick(sources), amounts
            )
        table, w = self.float64.table.features, self.device.zeros(self.width)
        for part in self.plain.strips(len(sources), self.width):
            # `sum` adds pairwise, where a matrix product would let the roundings add up.
            w += table.index_select(0, sources[part]).mul_(amounts[part, None]).sum(dim=0)
        # ⟨x, y⟩ may be small by cancellation, so its rounding goes by ‖x‖ ‖y‖.
        mass = (amounts.abs() * self._lengths[sources]).sum()
        return (table @ w)[targets], FLOAT64 * mass * self._lengths[targets]

    @lazy
    def _lengths(self) -> Tensor:
        return self.float64.table.notes[:, 0].sqrt()


def fused_tiles(
    formula: Formula, table: DeviceTable, plain: Precision, outputs: int
) -> Precision | None:
    """Return the fused kernels for this table, or None if they cannot run or fail a self-check.

    The self-check compares them with the plain form on a sample of the table. If `outputs` is 0 the
    rows are a dual problem's, and the Triton kernels of its rounds are checked too.
    """
    device = plain.tiles.device
    if not (device.is_gpu or _is_interpreted()):
        return None
    try:
        _require_support(device)
        from maxmargin.backends.torch.fused.self_check import checked

        return checked(formula, table, plain, outputs)
    except Exception as error:  # a compiler, a driver and a loader have no error type in common
        while isinstance(error.__cause__, Exception):  # a compiler's outer errors name no reason
            error = error.__cause__
        is_single = table.features.dtype == torch.float32
        instead = "float64 alone" if is_single else "PyTorch's plain operations"
        warnings.warn(
            f"device={device.name!r} uses {instead}, which is as exact but slower, since the "
            f"fused kernels cannot be used. {type(error).__name__}: {error}",
            stacklevel=2,
        )
        return None


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _require_support(device: Device) -> None:
    """Raise an error that gives the reason if Triton cannot run the kernels on this device."""
    remedy = "Install a Linux build of torch 2.11 or newer, which brings Triton."
    try:
        import triton
    except ModuleNotFoundError:
        raise ImportError(f"Triton is not installed. {remedy}") from None
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        raise ImportError(f"Triton {triton.__version__} is older than 3.6. {remedy}")
    if device.is_gpu and triton.knobs.runtime.interpret:
        raise RuntimeError("The interpreter cannot read a GPU's memory. Unset TRITON_INTERPRET.")
    # The error bounds assume the accuracy of NVIDIA's instructions.
    if device.is_gpu and (
        torch.version.hip or torch.cuda.get_device_capability(device.place) < _OLDEST_CARD
    ):
        raise RuntimeError("They need an NVIDIA card of compute capability 8.0 or more.")
