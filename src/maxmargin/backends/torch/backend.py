"""The SMO backend that keeps a dual problem on a PyTorch device, and its factory.

A round waits for the device twice: for the worst violators, and for their block of the kernel
matrix. The host runs SMO on that working set, since its iterations are too small and sequential for
a GPU, and sends back the variables that moved.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from maxmargin._types import Floats, Indices
from maxmargin.backends.factory import BackendFactory, Sizes
from maxmargin.backends.placement import LARGEST_WORKING_SET, least_device_size
from maxmargin.backends.policy import LARGEST_NEWTON_SET, Policy
from maxmargin.backends.torch.launch_batcher import LaunchBatcher
from maxmargin.backends.torch.products import DeviceProducts, SumTerms, Verified, verify
from maxmargin.backends.torch.rounds import DeviceKernelCache, PlainRounds, Rounds
from maxmargin.backends.torch.rows import CELLS_PER_ROW, DeviceRows
from maxmargin.backends.torch.tiles import Precision
from maxmargin.backends.torch.variables import Variables, Violators, nonzero_positions
from maxmargin.optim.backend import Extremes, Snapshot, Totals, WorkingSet, WorkingSetProblem
from maxmargin.optim.control import Control
from maxmargin.optim.problem import DualProblem
from maxmargin.tiles.interface import overflow

#: The least and the largest size of a working set. The least is larger than on the CPU, since a
#: round's launches and waits cost the same whatever its size. A still larger kernel block would
#: take longer to copy and to solve than the rounds that it saves.
WORKING_SET_SIZES = (512, 1024)
#: The most problems that are solved in parallel and share their launches.
_MOST_WORKERS = 16


@dataclass(frozen=True)
class DeviceContext:
    """What a problem has in common with its shrunken problems and its variants."""

    products: DeviceProducts
    policy: Policy
    batcher: LaunchBatcher
    #: The host threads that SMO on a working set may use.
    threads: int

    def rounds(self, state: Variables, precision: Precision) -> Rounds:
        """Return the fused steps of a round if the kernel is fused, and else the plain ones."""
        if not (kernel := self.products.kernel).is_fused:
            return PlainRounds(
                state, kernel, DeviceKernelCache(kernel, state.rows, self.policy.cache_bytes)
            )
        from maxmargin.backends.torch.fused.rounds import FusedRounds

        return FusedRounds(state, precision, self.batcher)


class DeviceBackend:
    """Implements `optim.backend.LocalBackend` on a device. Make one with `load`."""

    def __init__(
        self, problem: DualProblem, rounds: Rounds, precision: Precision, context: DeviceContext
    ) -> None:
        """Wrap `rounds`, which holds all variables of `problem`, or those left by shrinking."""
        self.given_problem, self.kind, self.epsilon = problem, problem.kind, problem.epsilon
        self.size = len(rounds.state.rows)
        self.working_set_sizes = (
            (self.size, self.size) if self.size <= LARGEST_WORKING_SET else WORKING_SET_SIZES
        )
        self.largest_diagonal = context.products.largest_diagonal
        self.profile = context.products.profile
        self.largest_target = float(np.abs(problem.target).max())
        self._rounds, self._precision, self._context = rounds, precision, context
        self._products, self._kernel = context.products, context.products.kernel
        self._device, self.precise = self._kernel.device, precision is self._kernel.float64
        self._is_stiff = context.policy.is_stiff(problem, self.largest_diagonal)
        #: The backend that this one was shrunk from, and the positions of its variables there.
        self._parent: tuple[DeviceBackend, Tensor] | None = None
        #: The kernel matrix of a problem that is one working set. The host fetches it only once.
        self._whole_gram: Floats | None = None
        self._verified: Verified | None = None
        self._active_set = self.size

    @classmethod
    def load(cls, problem: DualProblem, context: DeviceContext) -> DeviceBackend:
        """Copy a problem to the device, choose its precision, and compute its residuals."""
        kernel = context.products.kernel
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
        is_moderate = context.policy.suits_float32(problem, context.products.largest_diagonal)
        single = kernel.float32 if is_moderate and problem.size > LARGEST_WORKING_SET else None
        precision = single or kernel.float64
        backend = cls(problem, context.rounds(state, precision), precision, context)
        if problem.start.any():
            backend._apply(beta)
        return backend

    @property
    def _state(self) -> Variables:
        return self._rounds.state

    def variant(self, problem: DualProblem) -> DeviceBackend:
        old = self._state
        target, lower, upper, beta = self._device.put(_columns(problem))
        state = replace(old, target=target, lower=lower, upper=upper, beta=beta)
        state.epsilon, state.split = float(problem.epsilon), problem.split
        state.residual, state.error = old.residual + (target - old.target), old.error.clone()
        other = DeviceBackend(problem, self._rounds.on(state), self._precision, self._context)
        other._whole_gram, other._verified = self._whole_gram, self._verified
        other._apply(beta - old.beta)
        return other

    def move_to(self, beta: Floats) -> None:
        state, new = self._state, self._device.put(beta)
        change, state.beta = new - state.beta, new
        self._apply(change)

    def _apply(self, change: Tensor) -> None:
        """Update the residuals for a change of β in any number of variables.

        The passes are interleaved, so that those done when time runs out are a fair sample. The
        rest are then extrapolated from them, and the error bounds are widened to match.
        """
        started, state = time.perf_counter(), self._state
        sources, amounts = self._products.terms(state, change)
        passes = -(-len(sources) // self._products.at_once(self.size))
        before = state.residual.clone()
        for done in range(1, passes + 1):
            part = slice(done - 1, None, passes)
            self._subtract(slice(None), SumTerms(sources[part].contiguous(), amounts[part]))
            if done < passes and self._products.out_of_time():
                state.residual = before + passes / done * (state.residual - before)
                state.error += passes / done * self.largest_diagonal * amounts.abs().sum()
                break
        self.profile.charge("kernel", started)

    def _subtract(self, variables: Tensor | slice, terms: SumTerms) -> None:
        """Subtract a kernel sum from these variables' residuals, and add its error bound."""
        state = self._state
        values, error = self._products.at(self._precision, state.rows[variables], terms)
        state.residual[variables] -= values
        state.error[variables] += error

    def coefficients(self) -> Floats:
        backend, beta = self, self._rounds.peek()
        while backend._parent is not None:
            backend, positions = backend._parent
            beta = backend._rounds.peek().index_copy(0, positions, beta)
        return self._device.get(beta)

    def residuals(self) -> Floats:
        return self._device.get(self._state.residual)

    def snapshot(self) -> Snapshot:
        problem = replace(self.given_problem, start=self.coefficients())
        return Snapshot(problem, self.residuals(), self._device.get(self._state.error))

    def select_working_set(self, size: int, kept: Indices) -> WorkingSet:
        started = time.perf_counter()
        whole, sides = size >= self.size, 4 if self.given_problem.split else 2
        violators = self._rounds.worst_violators(1 if whole else -(-size // sides))
        if not (violators.scores < np.inf).all():
            raise overflow()
        self._active_set = violators.active_set
        best = np.append(violators.scores[:, 0], [-np.inf] * (4 - sides))
        variables = np.arange(self.size) if whole else _fill_working_set(violators, size, kept)
        self.profile.charge("selection", started)
        return WorkingSet(variables, best[::2].tolist(), (-best[1::2]).tolist())

    def working_set_problem(self, variables: Indices) -> WorkingSetProblem:
        started, count = time.perf_counter(), len(variables)
        whole = count == self.size and bool((np.diff(variables) > 0).all())
        if whole and self._whole_gram is not None:
            columns, gram = self._rounds.block(variables, None)[0], self._whole_gram
        else:
            precision = self._newton_precision if count <= LARGEST_NEWTON_SET else self._precision
            columns, gram = self._rounds.block(variables, precision)
            self.profile.kernel_values += count**2
            self._whole_gram = gram if whole else self._whole_gram
        self.profile.charge("kernel", started)
        residual, beta, lower, upper = columns
        return WorkingSetProblem(gram, residual, beta, lower, upper, self._context.threads)

    @property
    def _newton_precision(self) -> Precision:
        """The precision of a kernel block small enough for Newton steps: float64 if stiff."""
        return self._kernel.float64 if self._is_stiff else self._precision

    def update(self, variables: Indices, beta: Floats) -> None:
        if not len(variables):
            return
        started = time.perf_counter()
        if self._rounds.takes(len(variables)):
            self.profile.kernel_values += self._rounds.move(variables, beta)
        else:
            terms = SumTerms(*self._state.assign(*self._device.put([variables, beta])))
            self._subtract(slice(None), terms)
        self.profile.charge("kernel", started)

    def shrink(self, working_set: WorkingSet) -> DeviceBackend | None:
        """Return the problem on the active set, or None if shrinking would not pay.

        The active set's size is taken from the last call of `select_working_set`.
        """
        # Shrinking empties the cache, so it is no gain while the active rows fit there.
        few = self._rounds.cached_rows < self._active_set < self.size / 2
        if self.size <= LARGEST_WORKING_SET or not few:
            return None
        started, state = time.perf_counter(), self._state
        active, part = nonzero_positions(Variables.active_set(state.sides())), None
        # An estimate may be wrong, and a shrunken problem must be smaller than this one.
        if 0 < len(active) < 0.75 * self.size:
            self._rounds.empty_cache()
            precision = (
                self._newton_precision if len(active) <= LARGEST_WORKING_SET else self._precision
            )
            rounds = self._context.rounds(state.take(active), precision)
            part = DeviceBackend(self.given_problem, rounds, precision, self._context)
            part._parent = self, active
        self.profile.charge("selection", started)
        return part

    def unshrink(self, part: DeviceBackend) -> None:
        assert part._parent is not None
        started, state, solved = time.perf_counter(), self._state, part._state
        active = part._parent[1]
        part._rounds.empty_cache()
        rest = nonzero_positions(torch.ones_like(state.beta).index_fill_(0, active, 0.0))
        self._subtract(rest, self._products.terms(solved, solved.beta - state.beta[active]))
        state.beta[active], state.residual[active] = solved.beta, solved.residual
        state.error[active] = solved.error
        self.profile.charge("kernel", started)

    def verify(self, *, everything: bool = False) -> None:
        """Recompute in float64 the residuals on which the certificate could depend.

        A float64 backend sums them afresh, which sheds the noise that the updates have gathered. A
        float32 one may build on the last verification.
        """
        started, last = time.perf_counter(), None if self.precise else self._verified
        self._verified = verify(self._state, self._products, last, everything=everything)
        self.profile.charge("check", started)

    def use_float64(self) -> None:
        if not self.precise:
            self._precision, self.precise, self._whole_gram = self._kernel.float64, True, None
            self._rounds = self._context.rounds(self._state, self._precision)
            self.verify(everything=True)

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

    def totals(self, intercepts: Sequence[float]) -> Totals:
        return Totals(*self._device.get(self._state.totals(intercepts)).tolist())


def _columns(problem: DualProblem) -> list[Floats]:
    return [problem.target, problem.lower, problem.upper, problem.start]


def _fill_working_set(violators: Violators, size: int, kept: Indices) -> Indices:
    """Return a working set of `kept` and the worst violators, taken from each side in turn.

    Each side's worst violator is included even if that exceeds `size`.
    """
    queue = np.concatenate([kept, violators.variables.T[-np.inf < violators.scores.T]])
    # Each variable's first place in the queue. This is several times faster than `np.unique`.
    variables, places = np.divmod(np.sort(queue * len(queue) + np.arange(len(queue))), len(queue))
    arrivals = np.sort(places[np.diff(variables, prepend=-1) > 0])
    return np.sort(queue[arrivals[: max(size, len(kept) + len(violators.scores))]])


@dataclass(frozen=True)
class TorchBackendFactory(BackendFactory):
    """Makes a `DeviceBackend` for each problem of one data set.

    The host keeps its own `rows`, for the diagonal, a linear kernel's start, and batches of small
    problems.
    """

    on_device: DeviceRows
    batcher: LaunchBatcher

    @property
    def shares_passes(self) -> bool:
        return self.on_device.is_fused

    def load(self, problem: DualProblem, control: Control, threads: int) -> DeviceBackend:
        largest = float(np.abs(self.rows.diagonal()[problem.rows]).max())
        products = DeviceProducts(self.on_device, control, largest)
        context = DeviceContext(products, self.policy, self.batcher, threads)
        return DeviceBackend.load(problem, context)

    def n_workers(self, sizes: Sizes, threads: int) -> int:
        """Return how many problems to solve at once, within the device's and the host's memory.

        This may exceed `threads`, since about half of the workers are waiting for the device.
        """
        if not self.shares_passes:
            return 1
        size = max(sizes)
        matrix = 8 * (size if size <= LARGEST_WORKING_SET else WORKING_SET_SIZES[1]) ** 2
        on_device = self.on_device.spare_bytes / 2 / (8 * CELLS_PER_ROW * size + matrix)
        return max(
            int(min(_MOST_WORKERS, len(sizes), on_device, self.policy.cache_bytes / matrix)), 1
        )

    def worker(self) -> AbstractContextManager[None]:
        return self.batcher.joined()

    @property
    def least_device_size(self) -> int:
        return least_device_size(self.rows)
