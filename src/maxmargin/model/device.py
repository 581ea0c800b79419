"""Predicts on a PyTorch device."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from maxmargin._types import Data, Floats
from maxmargin.backends.choice import open_device, program_on
from maxmargin.kernels import Linear
from maxmargin.model.expansion import Expansion
from maxmargin.tiles.interface import overflow

if TYPE_CHECKING:
    from maxmargin.backends.device import Device

#: Numbers that the host holds for a batch of new samples.
_CELLS_PER_BATCH = 1 << 24


def on_device(expansion: Expansion, device: str) -> Expansion:
    """The expansion with its centres on a device, where they stay until it is pickled.

    A fitted model must work anywhere, so without that device it stays on the CPU.
    """
    if device == "cpu":
        return expansion
    try:
        opened = open_device(device)
    except (ImportError, ValueError) as error:
        warnings.warn(
            f"Predicting on the CPU; set_params(device='cpu') makes that the choice. {error}",
            stacklevel=2,
        )
        return expansion
    # A product with w costs less than sending the rows would.
    if isinstance(expansion.kernel, Linear) or expansion.centres.shape[0] == 0:
        return expansion
    return expansion.kept(opened.place, lambda: _DeviceExpansion(expansion, opened))


class _DeviceExpansion(Expansion):
    def __init__(self, model: Expansion, device: Device) -> None:
        from maxmargin.backends.device import DeviceRows

        super().__init__(model.kernel, model.centres, model.coefficients, model.offsets)
        program, (size, outputs) = program_on(device, model.kernel), model.coefficients.shape
        device.spare_bytes(8 * size * outputs, f"{size:,} × {outputs:,} coefficients")
        self._weights = device.put(model.coefficients.toarray())
        self._vectors = DeviceRows(program, model.centres, device)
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
