"""A reduced-set basis whose passes over the training rows run on a device."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from maxmargin._idioms import lazy
from maxmargin._types import Data, Floats, Indices
from maxmargin.backends.torch.device import Device
from maxmargin.backends.torch.rows import DeviceRows
from maxmargin.backends.torch.tiles import DeviceTiles, RowSelection, slices
from maxmargin.tiles.basis import Basis, BothProducts, BoundedProduct, Operands
from maxmargin.tiles.interface import require_finite

#: On CUDA, the first call of `torch.linalg` loads a library, and raises if another thread calls
#: meanwhile (pytorch#90613). So a basis makes one call under this lock, before its threads do.
_FIRST_LINALG_CALL = threading.Lock()


class DeviceBasis(Basis):
    """A `Basis` that holds all training rows on the device.

    Wherever a `Basis` takes rows of X, this takes rows of `names`, which hold row numbers.
    """

    #: The rows in one pass: enough to hide its launches, and few enough that the host's threads can
    #: share the passes.
    rows_at_once = 1 << 17

    def __init__(self, basis: Basis, X: Data, device: Device) -> None:
        super().__init__(basis.expression, basis.centers, basis.factor)
        self.density, self.is_narrow = 1.0, False  # a device skips no tile
        self._host, self._device = basis, device
        self._centers = DeviceRows(basis.program, basis.centers, device, outputs=1)
        self._samples = self._centers.alongside(X)
        #: What the solver gets in place of X, whose one feature is the number of the row.
        self.names: Indices = np.arange(X.shape[0])[:, None]
        single = None if self.is_ill_conditioned else self._centers.float32
        self._single = (single, table) if single and (table := self._samples.float32) else None
        self._factor = device.put(self.factor) if self.is_ill_conditioned else None
        if self._factor is not None:
            with _FIRST_LINALG_CALL:
                torch.linalg.solve_triangular(self._factor, self._factor[:, :1], upper=False)
        self._centers.plan_memory()
        device.wait()  # other threads have other streams

    @lazy
    def gram(self) -> Floats:
        return self._host.gram

    def _operands(
        self, names: Indices, precise: bool
    ) -> tuple[DeviceTiles, RowSelection, RowSelection]:
        """Return the tile evaluator, the centers and these rows, in float32 where allowed."""
        double = self._centers.float64, self._samples.float64
        own, others = double if precise else self._single or double
        return (
            own.tiles,
            own.table.whole(),
            RowSelection(others, self._device.put(names[:, 0], np.int64)),
        )

    def scores(self, X: Data, coefficients: Floats, *, precise: bool) -> BoundedProduct:
        tiles, centers, rows = self._operands(X, precise)
        return self._to_host(tiles.product(rows, centers, self._device.put(coefficients)))

    def k_beta(self, X: Data, beta: Floats, *, precise: bool) -> BoundedProduct:
        tiles, centers, rows = self._operands(X, precise)
        return self._to_host(tiles.product(centers, rows, self._device.put(beta)))

    def both(self, X: Data, parts: Iterable[Operands]) -> Iterator[BothProducts]:
        for rows, coefficients, beta in parts:
            support = np.flatnonzero(beta)
            k_beta = self.k_beta(X[rows[support]], beta[support], precise=True)
            yield self.scores(X[rows], coefficients, precise=True), k_beta

    def _to_host(self, product: tuple[Tensor, Tensor]) -> BoundedProduct:
        """Copy a product and its error bound to the host, and raise if it overflowed."""
        values, error = self._device.get(torch.stack(product))
        return BoundedProduct(require_finite(values), error)

    def values(self, X: Data) -> Floats:
        return require_finite(self._device.get(self._values(X)))

    def _values(self, names: Indices) -> Tensor:
        """Return K(centers, rows) in float64, on the device."""
        tiles, centers, rows = self._operands(names, precise=True)
        tiles.store(centers, rows, out := self._device.empty(self.size, len(names)))
        return out

    def add_curvature(self, total: Floats, X: Data, weights: Floats, threads: int) -> None:
        device = self._device
        sums, roots = device.zeros(*total.shape), device.put(np.sqrt(weights))
        for block in slices(len(X), max(self._centers.plain.cells // self.size, 1)):
            values = self._values(X[block])
            if self._factor is not None:
                values = torch.linalg.solve_triangular(self._factor, values, upper=False)
            scaled = torch.cat([values * roots[block], roots[None, block]])
            sums.addmm_(scaled, scaled.T)
        total += require_finite(device.get(sums))
