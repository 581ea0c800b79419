"""Counts what a fit's rounds would ask of a GPU, on PyTorch's CPU device and with no card."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from maxmargin.backends.torch import device
from maxmargin.backends.torch.backend import DeviceBackend

#: The least that a GPU reads from its memory, in bytes.
_SECTOR = 32
#: Operations that touch only the rows that they name, and not all of their first argument.
_PICKING = ("index", "index_select", "index_put_")
_FREE = ("empty", "new_empty", "empty_like", "_unsafe_view")


class Ledger:
    """Has the totals of "rounds", "launches", "copies", "waits" and "bytes"."""

    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        self._lock, self._thread = threading.Lock(), threading.local()
        self._sectors: dict[tuple[str, int], np.ndarray] = {}

    def add(self, **counts: int) -> None:
        if getattr(self._thread, "is_counting", False):
            with self._lock:
                self.totals.update(counts)

    @contextmanager
    def _counting(self, state: bool) -> Iterator[None]:
        before, self._thread.is_counting = getattr(self._thread, "is_counting", False), state
        try:
            yield
        finally:
            self._thread.is_counting = before

    def _as_a_step(self, method: Callable[..., Any], rounds: int) -> Callable[..., Any]:
        def step(*arguments: Any) -> Any:
            with self._counting(True), _Operations(self):
                self.add(rounds=rounds)
                return method(*arguments)

        return step

    def _as_one(self, method: Callable[..., Any], **counts: int) -> Callable[..., Any]:
        """Whatever PyTorch does inside it."""

        def call(*arguments: Any, **options: Any) -> Any:
            with self._counting(False):
                result = method(*arguments, **options)
            self.add(**counts)
            return result

        return call

    @contextmanager
    def watching(self, *, fused: bool) -> Iterator[None]:
        """`fused` needs Triton's interpreter."""
        with ExitStack() as stack:

            def wrap(owner: Any, name: str, wrapper: Callable[..., Any], **more: Any) -> None:
                stack.enter_context(
                    patch.object(owner, name, wrapper(getattr(owner, name), **more))
                )

            stack.enter_context(patch.dict(device._LARGEST_TILE, cpu=device._LARGEST_TILE["cuda"]))
            # A verification is no part of a round, and would take most of the time.
            stack.enter_context(patch.object(DeviceBackend, "verify", lambda *_, **__: None))
            for name in ("select_working_set", "working_set_problem", "update"):
                wrap(
                    DeviceBackend, name, self._as_a_step, rounds=int(name == "working_set_problem")
                )
            wrap(device.Device, "get", self._as_one, copies=1, waits=1)
            wrap(device.Device, "put", self._as_one, copies=1)
            if fused:
                from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

                wrap(device.Device, "put_into", self._as_one, copies=1)
                wrap(GridExecutor, "__call__", self._as_a_launch)
                wrap(InterpreterBuilder, "create_masked_load", self._as_an_access, mask_at=1)
                wrap(InterpreterBuilder, "create_masked_store", self._as_an_access, mask_at=2)
            yield

    def _as_a_launch(self, method: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: Any, **options: Any) -> None:
            self._sectors.clear()
            self._as_one(method, launches=1)(*arguments, **options)
            for kind in {kind for kind, _ in self._sectors}:
                own = [found for (each, _), found in self._sectors.items() if each == kind]
                self.add(bytes=_SECTOR * len(np.unique(np.concatenate(own))))

        return call

    def _as_an_access(self, method: Callable[..., Any], mask_at: int) -> Callable[..., Any]:
        def call(builder: Any, *arguments: Any) -> Any:
            sectors = arguments[0].data[arguments[mask_at].data] // _SECTOR
            if (key := (method.__name__, hash(sectors.tobytes()))) not in self._sectors:
                self._sectors[key] = np.unique(sectors)
            return method(builder, *arguments)

        return call


class _Operations(TorchDispatchMode):
    """Each is at least one launch, which reads its arguments and writes its results."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = operation(*args, **(kwargs or {})), operation.overloadpacket.__name__
        if not (operation.is_view or name in _FREE):
            read, written = _bytes(args), _bytes(result)
            if name in _PICKING:
                written = _bytes(args[2] if name == "index_put_" else result)
                read = _bytes(args[1]) + written
            elif name == "copy_":
                read = _bytes(args[1])
            self._ledger.add(launches=1, bytes=read + written)
        return result


def _bytes(values: Any) -> int:
    return sum(each.nbytes for each in tree_leaves(values) if isinstance(each, torch.Tensor))
