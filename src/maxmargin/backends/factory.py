"""The interface through which a trainer makes backends for the problems of one data set."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from maxmargin._types import Indices
from maxmargin.backends.policy import Policy
from maxmargin.optim.backend import LocalBackend
from maxmargin.optim.control import Control
from maxmargin.optim.problem import DualProblem
from maxmargin.tiles.interface import KernelRows

#: The numbers of rows of some problems.
Sizes = Sequence[int] | Indices


@dataclass(frozen=True)
class BackendFactory(ABC):
    """Loads problems into backends, and decides what they share and how many run at once.

    By default it solves one problem at a time, and shares nothing between problems.
    """

    #: Whether its memory may hold more than one problem: others, or a factor of K.
    holds_several: ClassVar[bool] = False

    #: The kernel on the rows, in this process's memory.
    rows: KernelRows
    policy: Policy
    #: Why the problems stay on the host, if the user named a device.
    why_on_host: str = field(default="", kw_only=True)

    @property
    def shares_passes(self) -> bool:
        """Whether problems cost less in parallel than one after another, even with one thread."""
        return False

    @property
    def least_device_size(self) -> int:
        """The size from which a problem repays its device, or 0 on the CPU."""
        return 0

    @abstractmethod
    def load(self, problem: DualProblem, control: Control, threads: int) -> LocalBackend:
        """Return a backend that holds the problem, with the residuals of its start."""

    def n_workers(self, sizes: Sizes, threads: int) -> int:
        """Return how many problems of these sizes to solve at once."""
        return 1

    def in_float64(self) -> Self:
        """Return a factory whose backends never use float32."""
        return replace(self, policy=replace(self.policy, float32_allowed=False))

    def worker(self) -> AbstractContextManager[None]:
        """Return the context in which to solve each problem that may run beside others."""
        return nullcontext()

    def for_pairs_of(self, classes: Sequence[Indices], largest: int) -> BackendFactory:
        """Return a factory for one-vs-one problems on these classes, of up to `largest` rows."""
        return self
