"""Chooses the backend that `device` names. PyTorch is imported only once it is asked for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from maxmargin._idioms import import_extra
from maxmargin._types import Data
from maxmargin.backends.cpu.factory import CpuBackendFactory
from maxmargin.backends.factory import BackendFactory
from maxmargin.backends.placement import why_exact_fit_stays
from maxmargin.backends.policy import Policy
from maxmargin.kernels import Kernel, Linear
from maxmargin.kernels.base import bind, lowered
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.tiles.basis import Basis
from maxmargin.tiles.expression import Program
from maxmargin.tiles.linear import LinearRows
from maxmargin.tiles.python_kernel import remembered

if TYPE_CHECKING:
    from maxmargin.backends.torch import Device


def factory_for(
    kernel: Kernel, X: Data, device: str, policy: Policy, threads: int, n_classes: int = 2
) -> BackendFactory:
    """Pack the rows for this kernel and device, and return the factory of their backends.

    `n_classes` tells how small the problems are, since each has the rows of two classes.
    """
    if device == "cpu":
        rows = LinearRows(X, threads) if isinstance(kernel, Linear) else bind(kernel, X, threads)
        kept, cache_bytes = remembered(rows, policy.cache_bytes, threads, n_classes)
        policy = policy if kept is rows else replace(policy, cache_bytes=cache_bytes)
        return CpuBackendFactory(kept, policy)
    opened, program = open_device(device), program_on(device, kernel)
    host = factory_for(kernel, X, "cpu", policy, threads, n_classes)
    if reason := why_exact_fit_stays(
        device, program, X, host.rows, n_classes, is_smoothed=policy.is_smoothed
    ):
        return replace(host, why_on_host=reason)
    from maxmargin.backends.torch import DeviceRows
    from maxmargin.backends.torch.backend import TorchBackendFactory
    from maxmargin.backends.torch.launch_batcher import LaunchBatcher

    samples = X if host.rows.explicit is None else host.rows.explicit
    on_device = DeviceRows(program, samples, opened)
    opened.wait()  # other threads have other streams
    return TorchBackendFactory(host.rows, host.policy, on_device, LaunchBatcher(threads))


def placing(kernel: Kernel, device: str) -> Callable[[Data, Basis], tuple[Data, Basis]]:
    """Return a function that moves a reduced-set fit's rows and basis to the device.

    A device that is missing, or cannot run the kernel, is refused at once.
    """
    if device == "cpu":
        return lambda X, basis: (X, basis)
    opened = open_device(device)
    program_on(device, kernel)
    from maxmargin.backends.torch.basis import DeviceBasis

    def place(X: Data, basis: Basis) -> tuple[Data, Basis]:
        placed = DeviceBasis(basis, X, opened)
        return placed.names, placed

    return place


def open_device(name: str) -> Device:
    """Import PyTorch, with advice if it is missing, and open the device of this name."""
    import_extra("torch", extra="gpu", purpose=f"device={name!r}")
    from maxmargin.backends.torch import Device

    return Device(name)


def program_on(device: str, kernel: Kernel) -> Program:
    """Return the kernel lowered to a program, or raise ValueError if no device can run it."""
    program = Program(lowered(kernel))
    if not program.is_native:
        reason = (
            "a precomputed kernel has no values left to compute"
            if isinstance(kernel, Precomputed)
            else "all or part of it is a function that only the host can call"
        )
        raise ValueError(
            f"This kernel cannot run on device={device!r}: {reason}. "
            "Use device='cpu', or build it from the numeric kernels in maxmargin.kernels."
        )
    return program
