"""The client's side of the cluster back end. It holds a block, and the non-zeros of β."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from maxmargin._arrays import concatenated
from maxmargin._types import Floats, Indices
from maxmargin.backends.cluster.crew import Crew
from maxmargin.backends.cluster.shard import Candidates, Outline, Shard, Update
from maxmargin.backends.cluster.share import Sources
from maxmargin.backends.cluster.shared_kernel import SharedKernel
from maxmargin.backends.cpu.backend import CpuBackend, Residuals
from maxmargin.backends.policy import Policy
from maxmargin.solver.backend import Block, Extremes, Survey, Totals
from maxmargin.solver.control import Control
from maxmargin.solver.problem import HARD_KINDS, DualProblem
from maxmargin.solver.profile import Profile
from maxmargin.solver.sparse_beta import SparseBeta, variable_names
from maxmargin.solver.starts import starting_near

#: A round pays for a message to every worker and back, so blocks are large, and the client solves
#: each as one machine would solve a whole problem.
BLOCK_SIZES = (2048, 32768)
#: Wide rows make for smaller blocks, so that the client holds about this many bytes of them.
_BLOCK_BYTES = 2**26
#: However small its share, a worker may offer this many candidates.
_LEAST_OFFER = 8
_NONE: Indices = np.empty(0, dtype=np.int64)


class ClusterBackend:
    """Implements `solver.backend.Backend`. The variables are numbered worker after worker."""

    def __init__(
        self,
        crew: Crew,
        kernel: SharedKernel,
        build: Callable[[Shard], DualProblem],
        guess: SparseBeta | None,
        policy: Policy,
        control: Control,
        threads: int,
    ) -> None:
        """`build` gives a shard's variables. Their starts together must be feasible."""
        self._crew, self._kernel, self._control, self._threads = crew, kernel, control, threads
        self._policy, self.profile = policy, Profile()
        posed = crew.ask(Shard.pose, build, _NONE if guess is None else guess.names)
        outlines: dict[str, Outline] = {
            member: outline for member, outline in zip(crew.members, posed, strict=True) if outline
        }
        row_bytes = max(each.row_bytes for each in outlines.values())
        self._largest_block = int(np.clip(_BLOCK_BYTES / row_bytes, *BLOCK_SIZES))
        self._arrange(0, {member: outline.size for member, outline in outlines.items()})
        self.largest_diagonal = max(each.largest_diagonal for each in outlines.values())
        self.largest_target = max(each.largest_target for each in outlines.values())
        self.precise = self.size <= BLOCK_SIZES[0] or any(
            each.precise for each in outlines.values()
        )

        # The variables of the cold start are among the seeds, so the seeds can be feasible.
        seeds = _joined([each.seeds for each in outlines.values()])
        self.kind, self.epsilon, names = seeds.kind, seeds.epsilon, variable_names(seeds)
        if guess is not None and seeds.size:
            seeds = starting_near(seeds, guess.at(names))
        start = SparseBeta.of(names, seeds.start)
        #: A copy of β by the variables' names, which outlives any worker.
        self._beta = dict(zip(start.names.tolist(), start.values.tolist(), strict=True))
        self._ask(Shard.begin, start, self.precise)
        if self._beta:
            self._ask(Shard.subtract, self._changes())

    def _arrange(self, depth: int, sizes: dict[str, int]) -> None:
        self._depth, self._members = depth, [member for member in sizes if sizes[member]]
        self._edges = np.cumsum([0, *filter(None, sizes.values())])
        self.size = int(self._edges[-1])
        #: The variables last fetched, and whether their values have changed since.
        self._offer: Candidates | None = None
        self._stale = True
        #: An update that travels with the next request.
        self._pending: dict[str, Update] = {}

    @property
    def block_sizes(self) -> tuple[int, int]:
        """A block is as large as the model so far, which the client must hold in the end."""
        largest = min(self._largest_block, self.size)
        return min(max(len(self._beta), BLOCK_SIZES[0]), largest), largest

    def coefficients(self) -> SparseBeta:
        """β of the whole problem. Needs no worker."""
        names = np.fromiter(self._beta, np.int64)
        return SparseBeta.of(names, np.fromiter(self._beta.values(), np.float64))

    def support(self) -> DualProblem:
        """The problem in the variables that are not zero, which start at their values."""
        return _joined(self._ask(Shard.support))

    def survey(self, size: int, kept: Indices) -> Survey:
        # Each worker fills its share of the block, so the bytes do not grow with their number.
        started, room = time.perf_counter(), max(size - len(kept), 0) / self.size
        held = (self._held(kept) or self._fetch(kept)) if len(kept) else None
        requests = {}
        for member, count, own in zip(
            self._members, np.diff(self._edges), self._split(kept), strict=True
        ):
            offer = len(own) + max(math.ceil(room * count), min(size, _LEAST_OFFER))
            offer = int(count) if size >= self.size else offer
            requests[member] = (self._depth, self._pending.pop(member, None), offer, own)
        surveys, offers, computed = zip(*self._crew.ask_each(Shard.advance, requests), strict=True)
        fresh = self._merged(offers)
        if held is not None:
            last, at = held
            is_kept = np.isin(fresh.positions, kept)
            place = np.argsort(np.argsort(is_kept, kind="stable"))
            fresh = fresh._replace(X=concatenated([fresh.X, last.X[np.sort(at)]])[place])
        self._offer, self._stale = fresh, False
        self.profile.kernel_values += sum(computed)
        self.profile.charge("workers", started)
        return _overall(surveys)._replace(variables=fresh.positions)

    def block(self, variables: Indices) -> Block:
        offer, at = self._fetch(variables)
        residual, beta, lower, upper = offer.columns.take(at, axis=1)
        # A hard margin's β may be scaled only as a whole, so a block of it is an ordinary box.
        kind = "soft" if self.kind in HARD_KINDS else self.kind
        problem = DualProblem(at, residual, lower, upper, beta, self.epsilon, kind)
        policy = replace(self._policy, float32_allowed=not self.precise)
        rows = self._kernel.bind(offer.X, self._threads)
        known = Residuals(residual, np.zeros(len(at)))  # it only proposes, so errors are harmless
        inner = CpuBackend.load(problem, rows, policy, self._control, self._threads, known)
        return Block(None, residual, beta.copy(), lower, upper, inner)

    def update(self, variables: Indices, beta: Floats) -> None:
        if len(variables) == 0:
            return
        offer, at = self._fetch(variables)
        sources = Sources(offer.X[at], beta - offer.columns[1, at])
        for member, first, own in zip(
            self._members, self._edges[:-1], self._owned(variables), strict=True
        ):
            self._pending[member] = Update(sources, variables[own] - first, beta[own])
        self._stale = True
        names = offer.names[at]
        self._beta.update(zip(names.tolist(), beta.tolist(), strict=True))
        for name in names[beta == 0].tolist():
            del self._beta[name]

    def restrict(self, survey: Survey) -> ClusterBackend | None:
        if self.size <= self.block_sizes[0]:
            return None
        survey = survey._replace(variables=_NONE)
        counts = dict(zip(self._members, self._call("count_contenders", survey), strict=True))
        if not 0 < 2 * sum(counts.values()) < self.size:
            return None
        part = copy.copy(self)
        part._arrange(self._depth + 1, counts)
        part._ask(Shard.narrow, self._depth, survey)
        return part

    def absorb(self, part: ClusterBackend) -> None:
        self._ask(Shard.widen, self._depth, part._changes())
        self._stale = True

    def verify(self, *, everything: bool = False) -> None:
        if self._control.out_of_time():
            return  # the bounds on the errors still make the certificate a true one
        surveys = self._ask(Shard.check_support, self._changes(), everything)
        self._call("check_doubtful", _overall(surveys))
        self._stale = True

    def use_float64(self) -> None:
        self._call("switch_to_float64")
        self.precise = True
        self.verify(everything=True)

    def inflate(self, factor: float) -> bool:
        if not all(self._call("can_inflate", factor)):
            return False
        self._call("inflate", factor)
        self._beta.update({name: factor * value for name, value in self._beta.items()})
        self._stale = True
        return True

    def extremes(self) -> list[Extremes]:
        combine: list[Any] = [max, min, max, min, sum, sum, max]
        return [
            Extremes(*(f(each) for f, each in zip(combine, zip(*group, strict=True), strict=True)))
            for group in zip(*self._call("extremes"), strict=True)
        ]

    def totals(self, offsets: Sequence[float]) -> Totals:
        return Totals(*map(sum, zip(*self._call("totals", offsets), strict=True)))

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        started = time.perf_counter()
        self._flush()
        replies = self._crew.ask_each(function, dict.fromkeys(self._members, arguments))
        self.profile.charge("workers", started)
        return replies

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        return self._ask(Shard.call, self._depth, method, *arguments)

    def _flush(self) -> None:
        if self._pending:
            requests = {member: (self._depth, each) for member, each in self._pending.items()}
            self._pending = {}
            self._crew.ask_each(Shard.update, requests)

    def _changes(self) -> Sources:
        X, amounts = zip(*self._ask(Shard.changes, self._depth), strict=True)
        return Sources(concatenated(X), np.concatenate(amounts))

    def _owned(self, variables: Indices) -> list[np.ndarray]:
        """For each member, which of the variables are its own."""
        owners = np.searchsorted(self._edges, variables, side="right") - 1
        return [owners == member for member in range(len(self._members))]

    def _split(self, variables: Indices) -> list[Indices]:
        masks = zip(self._owned(variables), self._edges[:-1], strict=True)
        return [variables[own] - first for own, first in masks]

    def _merged(self, offers: Sequence[Candidates]) -> Candidates:
        positions, names, X, columns = zip(*offers, strict=True)
        variables = [own + first for own, first in zip(positions, self._edges[:-1], strict=True)]
        return Candidates(
            np.concatenate(variables), np.concatenate(names), concatenated(X), np.hstack(columns)
        )

    def _held(self, variables: Indices) -> tuple[Candidates, Indices] | None:
        """The last candidates if they include all of `variables`, and each variable's place."""
        if self._offer is not None and len(held := self._offer.positions):
            at = np.searchsorted(held, variables).clip(max=len(held) - 1)
            if np.array_equal(held[at], variables):
                return self._offer, at
        return None

    def _fetch(self, variables: Indices) -> tuple[Candidates, Indices]:
        """Candidates that include `variables` with their present values, and each one's place."""
        if not self._stale and (held := self._held(variables)):
            return held
        self._flush()
        shares = zip(self._members, self._split(np.sort(variables)), strict=True)
        requests = {member: (self._depth, own, _NONE) for member, own in shares}
        self._offer = self._merged(self._crew.ask_each(Shard.describe, requests))
        self._stale = False
        return self._offer, np.searchsorted(self._offer.positions, variables)


def _overall(surveys: Sequence[Survey]) -> Survey:
    rise = np.max([survey.highest_rise for survey in surveys], axis=0)
    fall = np.min([survey.lowest_fall for survey in surveys], axis=0)
    return Survey(_NONE, rise.tolist(), fall.tolist())


def _joined(problems: Sequence[DualProblem]) -> DualProblem:
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(problem, name) for problem in problems])
        for name in ("rows", "target", "lower", "upper", "start")
    }
    return replace(problems[0], **arrays)
