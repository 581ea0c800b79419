"""Evaluates a kernel by the Triton kernels of `passes`: chooses their tiles, and launches them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from maxmargin.backends.placement import MOST_COLUMNS, STRIDE
from maxmargin.backends.torch.device import Device
from maxmargin.backends.torch.fused import passes
from maxmargin.backends.torch.fused.jobs import JobBuffer, cdiv, launch
from maxmargin.backends.torch.fused.passes import StoreJob, SumJob
from maxmargin.backends.torch.fused.source import constants_of, function_of, source_of
from maxmargin.backends.torch.tiles import (
    FLOAT32_BATCH,
    PRODUCT_FORMS,
    DeviceTable,
    DeviceTiles,
    Formula,
    RowSelection,
    edges_of,
    slices,
)

#: The outputs that share one pass, if there are few. A matrix product takes no fewer.
_FEW_COLUMNS = 16
#: The most features in the panels of one product, which is 64 MB.
_MOST_PACKED_CELLS = 1 << 24
#: The features that one program of `pack` copies.
_PACKED_DEPTH = 64
#: The stages of a pipelined loop. Shared memory then holds two strides: one in use, one arriving.
_STAGES = 3
#: All the registers that a thread can have. Left to choose, the assembler takes fewer and spills.
_REGISTERS = 255

_Job = TypeVar("_Job", StoreJob, SumJob)


class Shape(NamedTuple):
    """The rows and columns of a tile, and the size of its launch."""

    down: int
    across: int
    warps: int = 4
    #: How many neighboring cells of a row one thread holds, and so can add with no other's help.
    group: int = 1
    #: The number of Triton programs that keeps the whole device busy.
    programs: int = 1024
    #: The most parts of a sum, since one thread adds them in turn. An H100 runs 132 side by side.
    most_parts: int = 144
    #: The results that one program of `subtract` finishes.
    results: int = 128


def _is_packed(formula: Formula, dtype: torch.dtype) -> bool:
    """Return whether the sources are read from panels: by a matrix product, in float32."""
    return dtype == torch.float32 and not PRODUCT_FORMS.isdisjoint(formula.forms)


def _columns_in_a_pass(formula: Formula, dtype: torch.dtype, outputs: int) -> int:
    """Return how many outputs share one pass over the kernel values."""
    if outputs <= 2 * _FEW_COLUMNS:
        return 1 if outputs <= 1 else _FEW_COLUMNS
    # A packed tile is wide, so with several terms all the columns would spill from the registers.
    is_crowded = _is_packed(formula, dtype) and len(formula.forms) > 1
    return MOST_COLUMNS // 2 if is_crowded else MOST_COLUMNS


def gpu_shape(formula: Formula, dtype: torch.dtype, columns: int) -> Shape:
    """Return the largest tile whose values fit in the registers.

    It never depends on a timing, so neither does the order of a sum.
    """
    is_double, is_composite = dtype == torch.float64, len(formula.forms) > 1
    is_roomy = columns == 1 and not (is_double or is_composite)
    warps = 4 if columns < MOST_COLUMNS else 8
    if _is_packed(formula, dtype):
        # A tile is exactly one warp wide, so a warp's threads read the same row. Two rows would
        # share banks. A thread holds 4 × 4 cells at a time, or 2 × 2 if it has under 16 in all.
        return Shape(32, 128, 4, group=4) if is_roomy else Shape(32, 64, 8, group=2)
    if formula.by_products and not is_composite:
        return Shape(64, 32, warps, group=2)
    return Shape(128 if is_roomy else 64, 16, warps)


def interpreter_shape(formula: Formula, dtype: torch.dtype, columns: int) -> Shape:
    """Return a large tile, since in the interpreter an operation's size hardly affects its cost."""
    down, across = 2048 if formula.by_products else 512, 128 if columns == 1 else FLOAT32_BATCH
    return Shape(down, across, programs=2, results=1 << 14)


class FusedTiles(DeviceTiles):
    """Implements `DeviceTiles` with Triton kernels, in float32 or float64."""

    def __init__(self, formula: Formula, device: Device, dtype: torch.dtype, outputs: int) -> None:
        self.formula, self.device, self.dtype = formula, device, dtype
        self._columns = _columns_in_a_pass(formula, dtype, outputs)
        shape_of = gpu_shape if device.is_gpu else interpreter_shape
        self.stored, self.summed = (shape_of(formula, dtype, each) for each in (1, self._columns))
        self._values = function_of(source_of(formula.program, formula.forms))
        self._edges = device.put(np.array(edges := edges_of(formula.widths)) // STRIDE, np.int32)
        self._constants = device.put(constants_of(formula.program)).to(dtype)
        self._width = edges[-1]
        self._packs = _is_packed(formula, dtype)

    def store(self, down: RowSelection, across: RowSelection, out: Tensor) -> None:
        assert (out.is_contiguous(), out.dtype) == (True, self.dtype)
        rows = *_address_and_length(down.rows), *_address_and_length(across.rows)
        jobs = self.planned_stores([StoreJob(*rows, out.data_ptr(), out.shape[1])])
        (table,) = JobBuffer(self.device, 1).send(jobs)
        self.launch_stores(table, jobs, down.table, across.table)

    def product(
        self, targets: RowSelection, sources: RowSelection, amounts: Tensor
    ) -> tuple[Tensor, Tensor]:
        length, columns = len(sources.rows), 1 if amounts.ndim == 1 else amounts.shape[1]
        negated = amounts.neg().to(self.dtype).contiguous()
        values, error = self.device.zeros(2, len(targets.rows), *amounts.shape[1:])
        at_once = _MOST_PACKED_CELLS // self._width if self._packs else length
        for part in slices(length, max(at_once, 1)):
            rows = *_address_and_length(targets.rows), *_address_and_length(sources.rows[part])
            job = SumJob(*rows, negated[part].data_ptr(), columns)
            jobs = self.planned_sums(
                [job._replace(values=values.data_ptr(), error=error.data_ptr())]
            )
            (table,) = JobBuffer(self.device, 1).send(jobs)
            self.launch_sums(table, jobs, targets.table, sources.table)
        return values, error

    def planned_stores(self, jobs: Sequence[StoreJob]) -> list[StoreJob]:
        """Return the jobs of one launch, each with its place among the panels."""
        return _with_panels(jobs, self.stored)

    def planned_sums(self, jobs: Sequence[SumJob]) -> list[SumJob]:
        """Return the jobs of one launch, each split into parts and with its place in memory.

        Few targets would leave a GPU idle, so their sources are split until there are programs
        enough. That depends on the job alone, and so the order of its sums does too.
        """
        shape, planned, first_cell = self.summed, [], 0
        for job in _with_panels(jobs, shape):
            strips = cdiv(job.target_count, shape.down) * cdiv(job.columns, self._columns)
            parts = min(cdiv(shape.programs, max(strips, 1)), shape.most_parts)
            step = shape.across * cdiv(job.source_count, shape.across * parts)
            planned.append(job._replace(step=step, first_cell=first_cell))
            first_cell += _partial_cells(planned[-1])
        return planned

    def launch_stores(
        self, table: Tensor, jobs: Sequence[StoreJob], x: DeviceTable, y: DeviceTable
    ) -> None:
        """Launch these planned jobs, which `table` holds on the device."""
        if not jobs:
            return
        across = cdiv(max(job.stride for job in jobs), self.stored.across)
        down = cdiv(max(job.target_count for job in jobs), self.stored.down)
        self._launch(passes.store, table, jobs, (across, down), (x, y), self.stored)

    def launch_sums(
        self, table: Tensor, jobs: Sequence[SumJob], x: DeviceTable, y: DeviceTable
    ) -> None:
        """Launch these planned jobs, which `table` holds on the device."""
        if not jobs:
            return
        shape, partials = self.summed, self.device.empty(sum(map(_partial_cells, jobs)))
        down = cdiv(max(job.target_count for job in jobs), shape.down)
        parts = max(
            cdiv(job.source_count, job.step) * cdiv(job.columns, self._columns) for job in jobs
        )
        own = {"partials": partials, "COLUMNS": self._columns, "GROUP": shape.group}
        self._launch(passes.partial_sums, table, jobs, (down, parts), (x, y), shape, **own)
        blocks = cdiv(max(job.target_count * job.columns for job in jobs), shape.results)
        launch(passes.subtract, self.device, table, (blocks, 1), partials, WIDTH=shape.results)

    def _launch(
        self,
        kernel: Any,
        table: Tensor,
        jobs: Sequence[StoreJob | SumJob],
        grid: tuple[int, int],
        operands: tuple[DeviceTable, DeviceTable],
        shape: Shape,
        **own: Any,
    ) -> None:
        """Launch a Triton kernel that computes tiles, after packing the sources if need be."""
        (x, y), device = operands, self.device
        fixed = {"TERMS": len(self.formula.forms), "ACROSS": shape.across}
        panels = y.features  # which is then not read
        if self._packs:
            counts = [cdiv(job.source_count, shape.across) for job in jobs]
            panels = device.empty(sum(counts), self._width, shape.across, dtype=self.dtype)
            blocks, arrays = (max(counts), cdiv(self._width, _PACKED_DEPTH)), (y.features, panels)
            launch(
                passes.pack,
                device,
                table,
                blocks,
                *arrays,
                self._edges,
                **fixed,
                DEPTH=_PACKED_DEPTH,
            )
        launch(
            kernel,
            device,
            table,
            grid,
            *(*x, *y, panels, self._edges, self._constants),
            **fixed,
            **own,
            VALUES=self._values,
            DOWN=shape.down,
            num_warps=shape.warps,
            num_stages=_STAGES,
            maxnreg=_REGISTERS,
        )


def _with_panels(jobs: Sequence[_Job], shape: Shape) -> list[_Job]:
    """Return the jobs with their sources' panels one after another."""
    placed, first = [], 0
    for job in jobs:
        placed.append(job._replace(first_panel=first))
        first += cdiv(job.source_count, shape.across)
    return placed


def _partial_cells(job: SumJob) -> int:
    """Return how many numbers a job's partial sums and their bounds take."""
    return 2 * cdiv(job.source_count, job.step) * job.target_count * job.columns


def _address_and_length(rows: Tensor) -> tuple[int, int]:
    """Return the address and the length of a tensor of row numbers."""
    assert (rows.is_contiguous(), rows.dtype) == (True, torch.int64)
    return rows.data_ptr(), len(rows)
