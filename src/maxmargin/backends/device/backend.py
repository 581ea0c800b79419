"""The back end that keeps a problem on a PyTorch device.

A round waits for the device twice: for the worst violators, and for their block. The host solves
the block, whose steps are too small and sequential for a GPU, and sends back what moved.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from maxmargin._types import Floats, Indices
from maxmargin.backends.device.cache import RowCache
from maxmargin.backends.device.rows import LARGEST_BLOCK, DeviceRows
from maxmargin.backends.device.variables import Variables
from maxmargin.solver.backend import Block, Extremes, Survey, Totals
from maxmargin.solver.control import Control
from maxmargin.solver.problem import DualProblem
from maxmargin.solver.profile import Profile
from maxmargin.tiles.interface import overflow, padded_rows

#: Larger than the CPU's: a round's launches and waits cost the same whatever its size.
BLOCK_SIZES = (512, 1024)
#: Multiply-adds between two looks at the clock, outside the rounds.
_WORK_AT_ONCE = {"cuda": 1e12, "cpu": 6e9}
#: How long a check may go on once the time is up, in seconds.
_GRACE = 0.1


class DeviceBackend:
    """Implements `solver.backend.LocalBackend`. Make one with `DeviceBackend.load`."""

    precise = True

    def __init__(
        self,
        problem: DualProblem,
        state: Variables,
        kernel: DeviceRows,
        cache_bytes: float,
        control: Control,
        largest_diagonal: float,
    ) -> None:
        """`state` holds the variables of `problem`, or some of them."""
        self.given_problem, self.kind, self.epsilon = problem, problem.kind, problem.epsilon
        self.size = len(state.rows)
        self.block_sizes = (self.size, self.size) if self.size <= LARGEST_BLOCK else BLOCK_SIZES
        self.largest_diagonal = largest_diagonal
        self.largest_target = float(np.abs(problem.target).max())
        self.profile = Profile()
        self._state, self._kernel, self._device = state, kernel, kernel.device
        self._cache_bytes, self._control = cache_bytes, control
        self._cache = RowCache(kernel, state.rows, cache_bytes)
        #: The back end that this one was restricted from, and where its variables stand there.
        self._origin: tuple[DeviceBackend, Tensor] | None = None
        #: The kernel matrix of a problem that is one block, which crosses to the host only once.
        self._whole_gram: Floats | None = None
        self._contenders = self.size

    @classmethod
    def load(
        cls,
        problem: DualProblem,
        kernel: DeviceRows,
        cache_bytes: float,
        control: Control,
        largest_diagonal: float,
    ) -> DeviceBackend:
        kernel.plan_memory()  # a search keeps other kernels and problems on the same device
        device = kernel.device
        target, lower, upper, beta = device.put(_columns(problem))
        state = Variables(
            float(problem.epsilon),
            problem.split,
            device.put(problem.rows, np.int64),
            *(target, lower, upper, beta),
            residual=target.clone(),
            error=device.zeros(problem.size),
        )
        backend = cls(problem, state, kernel, cache_bytes, control, largest_diagonal)
        if problem.start.any():
            backend._apply(beta)
        return backend

    def _sibling(self, problem: DualProblem, state: Variables) -> DeviceBackend:
        other = DeviceBackend(
            problem, state, self._kernel, self._cache_bytes, self._control, self.largest_diagonal
        )
        other.profile = self.profile
        return other

    def variant(self, problem: DualProblem) -> DeviceBackend:
        old = self._state
        target, lower, upper, beta = self._device.put(_columns(problem))
        state = replace(old, target=target, lower=lower, upper=upper, beta=beta)
        state.epsilon, state.split = float(problem.epsilon), problem.split
        state.residual, state.error = old.residual + (target - old.target), old.error.clone()
        other = self._sibling(problem, state)
        other._cache, other._whole_gram = self._cache, self._whole_gram
        other._apply(beta - old.beta)
        return other

    def move_to(self, beta: Floats) -> None:
        change = self._device.put(beta) - self._state.beta
        self._state.beta.copy_(self._device.put(beta))
        self._apply(change)

    def _apply(self, change: Tensor) -> None:
        """Brings the residuals up to date with a change of any number of variables.

        The passes are interleaved, so that what is done when time runs out is a fair sample.
        """
        started, state = time.perf_counter(), self._state
        sources, amounts = self._net(state, change)
        passes, before = -(-len(sources) // self._at_once(self.size)), state.residual.clone()
        for done in range(1, passes + 1):
            part = slice(done - 1, None, passes)
            self._subtract(slice(None), sources[part], amounts[part])
            if done < passes and self._out_of_time():
                state.residual = before + passes / done * (state.residual - before)
                state.error += passes / done * self.largest_diagonal * amounts.abs().sum()
                break
        self.profile.charge("kernel", started)

    def _net(self, state: Variables, change: Tensor) -> tuple[Tensor, Tensor]:
        net = state.net_by_row(change, self._kernel.size)
        sources = _marked(net)
        return sources, net[sources]

    def _at_once(self, count: int) -> int:
        """How many rows to pair with `count` others between two looks at the clock."""
        if self._kernel.is_linear:
            return 2 * self._kernel.size
        work = max(count, 1) * (self._kernel.width + 32)
        return max(int(_WORK_AT_ONCE[self._device.place.type] / work), 64)

    def _out_of_time(self) -> bool:
        self._device.wait()
        return self._control.out_of_time()

    def _subtract(self, variables: Tensor | slice, sources: Tensor, amounts: Tensor) -> None:
        state = self._state
        targets = state.rows[variables]
        values, error = self._kernel.product(sources, amounts, targets)
        state.residual[variables] -= values
        state.error[variables] += error
        self.profile.kernel_values += len(targets) * (self._kernel.is_linear or len(sources))

    def coefficients(self) -> Floats:
        backend, beta = self, self._state.beta
        while backend._origin is not None:
            backend, positions = backend._origin
            beta = backend._state.beta.index_copy(0, positions, beta)
        return self._device.get(beta)

    def residuals(self) -> Floats:
        return self._device.get(self._state.residual)

    def survey(self, size: int, kept: Indices) -> Survey:
        started = time.perf_counter()
        whole, sides = size >= self.size, 4 if self._state.split else 2
        found = self._device.get(self._state.leaders(1 if whole else -(-size // sides)))
        scores, leaders = found[:-1].reshape(2, sides, -1)
        if not (scores < np.inf).all():
            raise overflow()
        self._contenders = int(found[-1])
        best = np.append(scores[:, 0], [-np.inf] * (4 - sides))
        variables = np.arange(self.size) if whole else _in_turns(scores, leaders, size, kept)
        self.profile.charge("selection", started)
        return Survey(variables, best[::2].tolist(), (-best[1::2]).tolist())

    def block(self, variables: Indices) -> Block:
        started, state, count = time.perf_counter(), self._state, len(variables)
        whole = count == self.size and bool((np.diff(variables) > 0).all())
        gram = self._whole_gram if whole else None
        chosen = self._device.put(variables, np.int64)
        # One parcel: the four columns, then the matrix in the padded rows that the solver reads.
        padded = padded_rows(0, count, np.float64).shape[1]
        parcel = self._device.zeros(4 + count * (gram is None), padded)
        columns = (state.residual, state.beta, state.lower, state.upper)
        parcel[:4, :count] = torch.stack([column[chosen] for column in columns])
        if gram is None:
            self._kernel.store(state.rows[chosen], parcel[4:, :count])
            self.profile.kernel_values += count**2
        arrived = self._device.get(parcel)
        gram = arrived[4:] if gram is None else gram
        if whole:
            self._whole_gram = gram
        self.profile.charge("kernel", started)
        return Block(gram, *arrived[:4, :count])

    def update(self, variables: Indices, beta: Floats) -> None:
        if not len(variables):
            return
        started, state = time.perf_counter(), self._state
        numbers, new = self._device.put([variables, beta])
        moved = numbers.long()
        sources, change = state.rows[moved], new - state.beta[moved]
        state.beta[moved] = new
        if len(variables) <= self._cache.capacity:
            tiles, computed = self._cache.fetch(variables)
            values, error = self._kernel.product(sources, change, state.rows, tiles)
            state.residual -= values
            state.error += error
            self.profile.kernel_values += computed * self.size
        else:
            self._subtract(slice(None), sources, change)
        self.profile.charge("kernel", started)

    def restrict(self, survey: Survey) -> DeviceBackend | None:
        """`survey` must be the latest, which has also counted the contenders."""
        # Shrinking empties the cache, so it is no gain while the active rows fit there.
        few = self._cache.capacity < self._contenders < self.size / 2
        if self.size <= LARGEST_BLOCK or not few:
            return None
        started = time.perf_counter()
        self._cache.clear()
        active = _marked(Variables.contenders(self._state.sides()))
        part = self._sibling(self.given_problem, self._state.take(active))
        part._origin = self, active
        self.profile.charge("selection", started)
        return part

    def absorb(self, part: DeviceBackend) -> None:
        assert part._origin is not None
        started, state, solved = time.perf_counter(), self._state, part._state
        active = part._origin[1]
        part._cache.clear()
        rest = _marked(torch.ones_like(state.beta).index_fill_(0, active, 0.0))
        self._subtract(rest, *self._net(solved, solved.beta - state.beta[active]))
        state.beta[active], state.residual[active] = solved.beta, solved.residual
        state.error[active] = solved.error
        self.profile.charge("kernel", started)

    def verify(self) -> None:
        """Sums afresh, which sheds the noise that the updates have gathered."""
        started, state = time.perf_counter(), self._state
        sources, amounts = self._net(state, state.beta)
        # The objective needs every support vector.
        needed = _marked((state.beta != 0) | state.doubtful())
        for variables in needed.split(self._at_once(len(sources))):
            if self._out_of_time() and time.perf_counter() > started + _GRACE:
                break
            state.residual[variables] = state.target[variables]
            state.error.index_fill_(0, variables, 0.0)
            self._subtract(variables, sources, amounts)
        self.profile.charge("check", started)

    def use_float64(self) -> None:
        """A device computes in float64 from the start."""

    def inflate(self, factor: float) -> bool:
        state, factor = self._state, float(factor)
        beta = factor * state.beta
        if self._device.get(((beta > state.upper) | (beta < state.lower)).any()):
            return False
        state.beta, state.error = beta, factor * state.error
        state.residual = state.target - factor * (state.target - state.residual)
        return True

    def extremes(self) -> list[Extremes]:
        if not self._device.get(self._state.residual.isfinite().all()):
            raise overflow()
        return [Extremes(*group) for group in self._device.get(self._state.extremes()).tolist()]

    def totals(self, offsets: Sequence[float]) -> Totals:
        return Totals(*self._device.get(self._state.totals(offsets)).tolist())


def _columns(problem: DualProblem) -> list[Floats]:
    return [problem.target, problem.lower, problem.upper, problem.start]


def _marked(marks: Tensor) -> Tensor:
    """The positions of the non-zeros. The host waits for their count, so no round calls this."""
    return marks.nonzero().flatten()


def _in_turns(scores: Floats, leaders: Floats, size: int, kept: Indices) -> Indices:
    """Fills a block that starts as `kept` from each side in turn, and always with its first."""
    exists = scores > -np.inf
    firsts = np.union1d(kept, leaders[exists[:, 0], 0])
    queue = np.r_[firsts, leaders.T[exists.T]]
    arrivals = np.sort(np.unique(queue, return_index=True)[1])
    return np.sort(queue[arrivals[: max(size, len(firsts))]]).astype(np.int64)
