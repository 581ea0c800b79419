"""Launches a Triton kernel on a list of jobs, so that any number of problems can share a launch.

A job is a record of 64-bit words on the device: counts, and the addresses of arrays. The grid's
last axis numbers the jobs, and a program that lies beyond its own job's size does nothing. No count
is an argument of a kernel, so Triton never compiles it again for another size.
"""

import threading
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from maxmargin.backends.torch.device import Device

#: The words in a job's record. It is even, so that every list of jobs has the same alignment:
#: Triton would compile again for another.
WORDS = 12
_WORDS = tl.constexpr(WORDS)
#: Serializes launches, since Triton's interpreter keeps its state in globals.
_LAUNCH_LOCK = threading.Lock()


@triton.jit
def words_of(jobs: tl.tensor) -> tuple[tl.tensor, ...]:
    """Load the first eleven words of this program's job."""
    job = jobs + tl.program_id(2) * _WORDS
    return (
        tl.load(job),
        tl.load(job + 1),
        tl.load(job + 2),
        tl.load(job + 3),
        tl.load(job + 4),
        tl.load(job + 5),
        tl.load(job + 6),
        tl.load(job + 7),
        tl.load(job + 8),
        tl.load(job + 9),
        tl.load(job + 10),
    )


def _interpreted_range(*ends: Any) -> range:
    """Replace `tl.range` in Triton 3.6's interpreter, where it fails under NumPy 2.4.

    There it cannot count up to a tensor.
    """
    return range(*(end.handle.data.item() if isinstance(end, tl.tensor) else end for end in ends))


#: The `range` of a loop in a Triton kernel.
between = _interpreted_range if triton.knobs.runtime.interpret else tl.range


class JobBuffer:
    """Jobs and the short arrays that they point to, sent to the device in one copy."""

    def __init__(self, device: Device, jobs: int, cells: int = 0) -> None:
        """Make room for `jobs` jobs, and for arrays of `cells` 64-bit numbers in all."""
        self._device, self._cells = device, jobs * WORDS
        self._on_host = np.zeros(jobs * WORDS + cells, np.int64)
        self._on_device = device.empty(len(self._on_host), dtype=torch.int64)

    def add(self, array: np.ndarray) -> int:
        """Append an array of 64-bit numbers, and return its future address on the device."""
        start, self._cells = self._cells, self._cells + len(array)
        self._on_host[start : self._cells] = array.view(np.int64)
        return self._on_device.data_ptr() + 8 * start

    def send(self, *lists: Sequence[tuple[int, ...]]) -> list[Tensor]:
        """Copy the arrays and these lists of jobs to the device, and return each list there."""
        for at, job in enumerate(chain(*lists)):
            self._on_host[at * WORDS : at * WORDS + len(job)] = job
        self._device.put_into(self._on_device, self._on_host)
        edges = [0, *accumulate(len(jobs) * WORDS for jobs in lists)]
        return [self._on_device[start:end] for start, end in pairwise(edges)]


def cdiv(count: int, step: int) -> int:
    """Divide and round up. Triton's own `cdiv` takes microseconds on the host."""
    return -(-count // step)


def launch(
    kernel: Any, device: Device, jobs: Tensor, grid: tuple[int, int], *arrays: Any, **fixed: Any
) -> None:
    """Run a Triton kernel once for all `jobs`, on the `grid` that the largest job needs."""
    if not (len(jobs) and all(grid)):
        return
    # Triton launches on PyTorch's current GPU, wherever the arrays are.
    place = torch.cuda.device(device.place) if device.is_gpu else np.errstate(all="ignore")
    with _LAUNCH_LOCK, place:
        kernel[*grid, len(jobs) // WORDS](jobs, *arrays, **fixed, enable_fp_fusion=True)
