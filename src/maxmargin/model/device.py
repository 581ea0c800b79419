"""Prediction on a PyTorch device."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

from maxmargin._arrays import sample_of
from maxmargin._types import Data, Floats
from maxmargin.backends.choice import open_device, program_on
from maxmargin.backends.placement import RowCosts, why_prediction_stays
from maxmargin.kernels import Linear
from maxmargin.kernels.base import bind
from maxmargin.model.expansion import UNDERFLOW, Expansion
from maxmargin.tiles.bits import is_bytes
from maxmargin.tiles.forms import needs_exact_dots
from maxmargin.tiles.interface import require_finite

if TYPE_CHECKING:
    from torch import Tensor

    from maxmargin.backends.torch import Device
    from maxmargin.backends.torch.tiles import DeviceTable, Precision

#: The most numbers that the host holds for a batch of new samples, which bounds its memory.
_CELLS_PER_BATCH = 1 << 24
#: Below this many multiply-adds, a first pass in float32 saves less than its launches cost.
_WORTH_FLOAT32 = 1e9
#: The centers from which the host's cost of a kernel value is estimated.
_SAMPLED_CENTERS = 512


def on_device(expansion: Expansion, device: str, rows: int) -> Expansion:
    """Return the expansion that should score this many rows: on the device, if they repay it.

    Its centers then stay there until it is pickled. Other calls do not even import PyTorch.

    A fitted model must work anywhere, so if the device is missing this warns and stays on the CPU.
    """
    # A product with w costs less than sending the rows would.
    if device == "cpu" or isinstance(expansion.kernel, Linear) or expansion.centers.shape[0] == 0:
        return expansion
    costs = expansion.cached("row costs", lambda: _row_costs(expansion, device))
    if why_prediction_stays(device, rows, costs):
        return expansion
    try:
        opened = open_device(device)
    except (ImportError, ValueError) as error:
        warnings.warn(
            f"Predicting on the CPU; set_params(device='cpu') makes that the choice. {error}",
            stacklevel=2,
        )
        return expansion
    return expansion.cached(opened.place, lambda: _DeviceExpansion(expansion, opened))


def _row_costs(expansion: Expansion, device: str) -> RowCosts:
    """Return what scoring one row takes. Raise ValueError if no device can run the kernel."""
    kernel, centers, coefficients = expansion.kernel, expansion.centers, expansion.coefficients
    program, (size, outputs) = program_on(device, kernel), coefficients.shape
    on_host = size * bind(kernel, sample_of(centers, _SAMPLED_CENTERS), 1).cost + coefficients.nnz
    return RowCosts.of(program, centers, on_host, outputs)


class _DeviceExpansion(Expansion):
    """An expansion whose centers and coefficients are on a device, which computes its scores."""

    def __init__(self, model: Expansion, device: Device) -> None:
        from maxmargin.backends.torch import DeviceRows

        super().__init__(model.kernel, model.centers, model.coefficients, model.intercepts)
        program, (size, outputs) = program_on(device.name, model.kernel), model.coefficients.shape
        self._program, self._on_host = program, model
        # A pass copies the coefficients, with the sign and the precision that it needs.
        device.spare_bytes(3 * 8 * size * outputs, f"{size:,} × {outputs:,} coefficients")
        self._weights = device.put(model.coefficients.toarray())
        self._vectors = DeviceRows(program, model.centers, device, outputs)
        device.wait()  # a later call may come from another stream

    def batches(self, X: Data, outputs: int = 0) -> Iterator[tuple[slice, Data]]:
        width = max(self._vectors.width, X[:1].size) + 2 * max(outputs, len(self.intercepts))
        step = max(min(_CELLS_PER_BATCH, self._vectors.plain.cells) // width, 1)
        for start in range(0, X.shape[0], step):
            batch = X[part := slice(start, start + step)]
            yield part, batch.astype(float) if is_bytes(batch) else batch

    def batch_scores(self, batch: Data, threads: int) -> Floats:
        """Return the scores in float64. Unlike the CPU's, their last digits may vary by batch."""
        if needs_exact_dots(self._program, batch, self.centers):  # which only the CPU has
            return self._on_host.scores(batch, threads)
        vectors = self._vectors
        sums, _ = self._product(vectors.float64, vectors.alongside(batch).float64)
        return require_finite(vectors.device.get(sums) + self.intercepts)

    def float32_scores(self, batch: Data, threads: int) -> tuple[Floats, Floats] | None:
        vectors = self._vectors
        if batch.shape[0] * vectors.size * (vectors.width + 32) < _WORTH_FLOAT32:
            return None
        if vectors.float32 is None or (table := vectors.alongside(batch).float32) is None:
            return None
        sums, error = map(vectors.device.get, self._product(vectors.float32, table))
        return (sums + self.intercepts).T, error.T + UNDERFLOW * vectors.size

    def _product(self, centers: Precision, samples: DeviceTable) -> tuple[Tensor, Tensor]:
        """Return K(samples, centers) times the coefficients, and bounds on its float32 errors."""
        return centers.tiles.product(samples.whole(), centers.table.whole(), self._weights)
