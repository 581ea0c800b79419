"""A PyTorch device, as a place to solve problems."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from maxmargin.backends.device.backend import DeviceBackend
from maxmargin.backends.device.rows import DeviceRows
from maxmargin.backends.site import Site
from maxmargin.solver.control import Control
from maxmargin.solver.problem import DualProblem


@dataclass(frozen=True)
class DeviceSite(Site):
    """The host keeps its own `rows`, for the diagonal and a linear kernel's first guess."""

    on_device: DeviceRows

    def load(self, problem: DualProblem, control: Control, threads: int) -> DeviceBackend:
        largest = float(np.abs(self.rows.diagonal()[problem.rows]).max())
        return DeviceBackend.load(
            problem, self.on_device, self.policy.cache_bytes, control, largest
        )
