"""What a formulation must say: the problems that it poses, and how to read their solutions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from maxmargin._arrays import dense
from maxmargin._lazy import lazy
from maxmargin._types import Floats, Indices
from maxmargin.kernels import Kernel
from maxmargin.machines.data import Census, Dataset, Tally
from maxmargin.model.expansion import Expansion
from maxmargin.model.readouts import Readout
from maxmargin.solver.fit import Fit
from maxmargin.solver.problem import HARD_KINDS, DualProblem
from maxmargin.solver.starts import bounds_of, carried

#: Gives K(x, x) for every row. Few machines ask, and it can be costly.
Diagonal = Callable[[], Floats]


@dataclass(frozen=True, kw_only=True)
class Machine(ABC):
    """A formulation with its parameters, which are named as its estimator names them."""

    #: How its models' scores are read.
    reads: ClassVar[type[Readout]]
    #: Whether moving all rows alike leaves a linear kernel's problem as it was.
    ignores_origin: ClassVar[bool] = True
    #: Whether `read` adds something to the solver's offset.
    shifts_offset: ClassVar[bool] = False

    @property
    def price(self) -> float:
        """A multiplier's bound for a row of weight 1."""
        return float(getattr(self, "C", 1.0))

    # Posing the problems

    def check_kernel(self, kernel: Kernel) -> None:  # noqa: B027 (most machines take any)
        """Raises ValueError for a kernel that this formulation cannot use."""

    def census(self, tally: Tally) -> Census:
        return Census(tally.totals)

    def task(self, data: Dataset) -> Task:
        census = self.census(data.tally())
        return Task(self, census, *census.weigh(data.y, data.weight))

    def outputs(self, census: Census) -> Sequence[tuple[int, ...]]:
        """For each function of the model, the groups of rows that it is fitted to."""
        return [(0,)]

    @abstractmethod
    def problem(self, task: Task, output: int, diagonal: Diagonal) -> DualProblem:
        """On the task's rows. If those are a part, the parts' starts are feasible together."""

    # From the solutions to a model

    def read(self, fit: Fit, census: Census, output: int, tol: float) -> Fit:
        """The model's function, where that is not the solver's."""
        return fit

    @abstractmethod
    def readout(self, census: Census, counts: Indices, fits: Sequence[Fit]) -> Readout:
        """`counts` is the number of support vectors in each group."""

    def moved_back(
        self, fits: Sequence[Fit], expansion: Expansion, origin: Floats, tol: float
    ) -> list[Fit]:
        """A linear kernel's fits on the rows as given, from those on the rows less `origin`."""
        columns = np.flatnonzero(origin)
        terms = origin[columns, None] * dense(expansion.w[columns]).astype(np.longdouble)
        errors = np.finfo(np.longdouble).eps * np.abs(terms).sum(axis=0)
        moves = zip(fits, terms.sum(axis=0), errors, strict=True)
        return [fit.shifted(-amount, tol, error) for fit, amount, error in moves]

    def stall_advice(self, fits: Sequence[Fit], tol: float, of_features: str) -> str:
        """What to try when a fit stalls. `of_features` is what the data suggest, if anything."""
        return of_features

    # From a model back to the problems

    def scale(self, problem: DualProblem, coefficients: Floats) -> float:
        """β over the model's coefficients."""
        return 1.0

    def multiplier(self, offset: Any, census: Census, output: int) -> Any:
        """The offset as the problem has it, but for `scale`."""
        return offset

    def guess(self, problem: DualProblem, beta: Floats, weight: Floats, price: float) -> Floats:
        """A start from an earlier model's coefficients, whose bounds were `price` × `weight`."""
        if problem.kind in HARD_KINDS or np.isinf(price):
            return beta
        return carried(beta, price * weight, bounds_of(problem))


@dataclass(frozen=True)
class Task:
    """A machine's problems on some rows: all of them, a fold's, or a worker's."""

    machine: Machine
    census: Census
    #: Class numbers, or a column for each target, or None.
    y: Any
    #: In the loss, so with the classes' factors. A row without weight is in no problem.
    weight: Floats

    @lazy
    def groups(self) -> list[Indices]:
        """The rows of each class, or else all rows as one group."""
        rows = np.flatnonzero(self.weight)
        if self.census.classes is None:
            return [rows]
        rows = rows[np.argsort(self.y[rows], kind="stable")]
        edges = np.searchsorted(self.y[rows], np.arange(len(self.census.classes) + 1)).tolist()
        return [rows[start:stop] for start, stop in pairwise(edges)]

    @lazy
    def outputs(self) -> Sequence[tuple[int, ...]]:
        return self.machine.outputs(self.census)

    @lazy
    def sizes(self) -> list[int]:
        """The number of rows in each output."""
        lengths = list(map(len, self.groups))
        return [sum([lengths[group] for group in groups]) for groups in self.outputs]

    def rows(self, output: int) -> Indices:
        """Group after group."""
        return np.concatenate([self.groups[group] for group in self.outputs[output]])

    def problem(self, output: int, diagonal: Diagonal) -> DualProblem:
        return self.machine.problem(self, output, diagonal)
