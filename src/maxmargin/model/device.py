"""Fits and predicts on a PyTorch device. PyTorch is imported only once one is asked for."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from maxmargin._extras import import_extra
from maxmargin._types import Data, Floats
from maxmargin.kernels import Kernel, Linear
from maxmargin.kernels.base import lowered
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.model.expansion import Expansion
from maxmargin.solver.backend import LocalBackend
from maxmargin.solver.control import Control
from maxmargin.solver.problem import DualProblem
from maxmargin.tiles.expression import Program
from maxmargin.tiles.interface import overflow
from maxmargin.tiles.linear import LinearRows
from maxmargin.training.trainer import Trainer

if TYPE_CHECKING:
    from maxmargin.backends.device import Device

#: Numbers that the host holds for a batch of new samples.
_CELLS_PER_BATCH = 1 << 24


class DeviceTrainer(Trainer):
    """The host keeps its own `rows`, for the diagonal and a linear kernel's first guess."""

    def __init__(
        self,
        estimator: Any,
        kernel: Kernel,
        X: Data,
        control: Control,
        threads: int,
        *,
        balanced: bool,
    ) -> None:
        device = _open(str(estimator.device))
        from maxmargin.backends.device import DeviceRows

        program = _program(kernel, device)
        super().__init__(estimator, kernel, X, control, threads, balanced=balanced)
        self._diagonal = np.abs(self.rows.diagonal())
        moved = self.rows.X if isinstance(self.rows, LinearRows) else X
        self._on_device = DeviceRows(program, moved, device)

    def lanes(self, sizes: Sequence[int]) -> int:
        """The device's memory is planned for one problem."""
        return 1

    def load(self, problem: DualProblem, threads: int) -> LocalBackend:
        from maxmargin.backends.device import DeviceBackend

        largest = float(self._diagonal[problem.rows].max())
        return DeviceBackend.load(
            problem, self._on_device, self.policy.cache_bytes, self.control, largest
        )


def on_device(model: Expansion, device: str) -> Expansion:
    """The model with its support vectors on a device, where they stay until it is pickled.

    A fitted model must work anywhere, so without that device it is the same model on the CPU.
    """
    try:
        opened = _open(device)
    except (ImportError, ValueError) as error:
        warnings.warn(
            f"Predicting on the CPU; set_params(device='cpu') makes that the choice. {error}",
            stacklevel=2,
        )
        return model
    # A product with w costs less than sending the rows would.
    if isinstance(model.kernel, Linear) or model.support_vectors.shape[0] == 0:
        return model
    if opened.place not in model._packed:
        model._packed[opened.place] = _DeviceExpansion(model, opened)
    return model._packed[opened.place]


class _DeviceExpansion(Expansion):
    def __init__(self, model: Expansion, device: Device) -> None:
        from maxmargin.backends.device import DeviceRows

        super().__init__(model.kernel, model.support_vectors, model.coefficients, model.offsets)
        program, (size, outputs) = _program(model.kernel, device), model.coefficients.shape
        device.spare_bytes(8 * size * outputs, f"{size:,} × {outputs:,} coefficients")
        self._weights = device.put(model.coefficients.toarray())
        self._vectors = DeviceRows(program, model.support_vectors, device)
        device.wait()  # a later call may come from another stream

    def batches(self, X: Data, outputs: int = 0) -> Iterator[tuple[slice, Data]]:
        width = max(self._vectors.width, X[:1].size) + max(outputs, len(self.offsets))
        step = max(min(_CELLS_PER_BATCH, self._vectors.cells) // width, 1)
        for start in range(0, X.shape[0], step):
            yield slice(start, start + step), X[start : start + step]

    def scores(self, X: Data, threads: int) -> Floats:
        """As on the CPU, except that the last digits may depend on the batch."""
        scores = np.empty((X.shape[0], len(self.offsets)))
        for part, batch in self.batches(X):
            scores[part] = self._vectors.device.get(self._vectors.sums_at(batch, self._weights))
        scores += self.offsets
        if not np.isfinite(scores).all():
            raise overflow()
        return scores

    def rough_scores(self, batch: Data, threads: int) -> None:
        """The device has no reduced precision."""


def _open(name: str) -> Device:
    import_extra("torch", extra="gpu", purpose=f"device={name!r}")
    from maxmargin.backends.device import Device

    return Device(name)


def _program(kernel: Kernel, device: Device) -> Program:
    program = Program(lowered(kernel))
    if not program.is_native:
        reason = (
            "a precomputed kernel has no values left to compute"
            if isinstance(kernel, Precomputed)
            else "all or part of it is a function that only the host can call"
        )
        raise ValueError(
            f"This kernel cannot run on device={device.name!r}: {reason}. "
            "Use device='cpu', or build it from the numeric kernels in maxmargin.kernels."
        )
    return program
