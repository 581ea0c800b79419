"""An SMO round in at most eight launches, which any number of problems can share.

An update is held back, and sent with the working-set selection that follows it. So a round makes
two copies to the device, and waits for two answers: the worst violators, and their kernel block.

Selection is approximate. Variable i goes to bucket i mod `buckets`, and the device returns only the
worst violator of each bucket. The worst of all is always among them.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from maxmargin._types import Floats, Indices
from maxmargin.backends.torch.fused.jobs import JobBuffer, between, cdiv, launch, words_of
from maxmargin.backends.torch.fused.passes import StoreJob, SumJob
from maxmargin.backends.torch.fused.tiles import FusedTiles
from maxmargin.backends.torch.launch_batcher import LaunchBatcher
from maxmargin.backends.torch.tiles import Precision
from maxmargin.backends.torch.variables import Variables, Violators
from maxmargin.tiles.interface import padded_length

#: The buckets for each violator that is wanted. With four, about one violator in eight is hidden by
#: a worse one in its bucket.
_BUCKETS_PER_VIOLATOR = 4
#: The least number of buckets, which is also the size of the sample that estimates the active set.
_FEWEST_BUCKETS = 1024
#: The variables that one Triton program of `move` or `gather` handles.
_WIDTH = 256
#: The depth and the number of buckets of one `scan` program: on a GPU (True), and in the
#: interpreter (False).
SCAN_SHAPES = {True: (16, 32), False: (4, 1024)}
#: A cache line, in doubles. Each kernel block starts on one, as the native SMO expects.
_CACHE_LINE = 8


class _Move(NamedTuple):
    """An update: variables and their new β."""

    variables: Indices
    beta: Floats


class _ScanRequest(NamedTuple):
    """A request to apply an update, if any, and then to scan for violators."""

    state: Variables
    move: _Move | None
    #: With 0 buckets there is no scan.
    buckets: int


class _BlockRequest(NamedTuple):
    """A request for a working set's columns and, if `with_gram`, its kernel block."""

    state: Variables
    variables: Indices
    with_gram: bool


class FusedRounds:
    """Implements `rounds.Rounds` with Triton kernels, whose launches go through a batcher."""

    cached_rows = 0

    def __init__(self, state: Variables, precision: Precision, batcher: LaunchBatcher) -> None:
        self._state, self._precision, self._batcher = state, precision, batcher
        self._held: _Move | None = None

    def on(self, state: Variables) -> "FusedRounds":
        return FusedRounds(state, self._precision, self._batcher)

    @property
    def state(self) -> Variables:
        if self._held is not None:
            _update_and_scan(self._precision, [self._request(buckets=0)])
        return self._state

    def peek(self) -> Tensor:
        if (held := self._held) is None:
            return self._state.beta
        put = self._precision.tiles.device.put
        return self._state.beta.index_copy(0, put(held.variables, np.int64), put(held.beta))

    def empty_cache(self) -> None:
        """Do nothing, since no kernel value is kept."""

    def takes(self, count: int) -> bool:
        return not self._precision.tiles.formula.is_linear

    def move(self, variables: Indices, beta: Floats) -> int:
        size = len(self.state.rows)
        self._held = _Move(np.array(variables, np.int64), np.array(beta, np.float64))
        return size * len(variables)

    def worst_violators(self, count: int) -> Violators:
        size = len(self._state.rows)
        # With an odd number of buckets, classes that alternate by row reach every bucket.
        buckets = min(max(_BUCKETS_PER_VIOLATOR * count, _FEWEST_BUCKETS) | 1, size)
        found = self._batcher.ask(_update_and_scan, self._precision, self._request(buckets))
        scores, variables, sample = found.reshape(-1, 3, buckets).swapaxes(0, 1)
        best = np.arange(len(scores))[:, None], _ranked(scores)[:, :count]
        scores, variables = scores[best], variables[best]
        needed = -scores[:, 0].reshape(-1, 2)[:, ::-1].reshape(-1, 1)
        fraction = ((sample > -np.inf) & (sample >= needed)).any(axis=0).mean()
        return Violators(scores, variables.astype(np.int64), max(round(fraction * size), 1))

    def _request(self, buckets: int) -> _ScanRequest:
        """Return a scan request that takes over the update that was held back."""
        request, self._held = _ScanRequest(self._state, self._held, buckets), None
        return request

    def block(self, variables: Indices, precision: Precision | None) -> tuple[Floats, Floats]:
        request = _BlockRequest(self.state, np.array(variables, np.int64), precision is not None)
        return self._batcher.ask(_fetch_blocks, precision or self._precision, request)


def _ranked(scores: Floats) -> Indices:
    """Return the positions in each row, from the highest score down. Ties go to the first.

    A stable `argsort` would be a third of the host's time in a round. So this sorts the distances
    from the top score as integers, with the positions written over their last bits.
    """
    top, places = scores.max(axis=1, keepdims=True), (1 << scores.shape[1].bit_length()) - 1
    distances = np.subtract(top, scores, out=np.zeros(scores.shape), where=scores < top)
    return np.sort(distances.view(np.int64) & ~places | np.arange(scores.shape[1])) & places


def _update_and_scan(precision: Precision, requests: Sequence[_ScanRequest]) -> list[Floats]:
    """Apply each request's update, and return the output of its scans (see `ScanJob`)."""
    tiles, table = cast(FusedTiles, precision.tiles), precision.table
    moving = [(each.state, each.move) for each in requests if each.move is not None]
    cells = sum(3 * len(move.beta) for _, move in moving)
    buffer = JobBuffer(device := tiles.device, 4 * len(requests), cells)
    moves, sums, scans = [], [], []
    for state, (variables, beta) in moving:
        chosen, new, amounts = map(buffer.add, (variables, beta, beta))
        rows, count = state.rows.data_ptr(), len(variables)
        moves.append(MoveJob(chosen, count, new, rows, state.beta.data_ptr(), amounts))
        results = {"values": state.residual.data_ptr(), "error": state.error.data_ptr()}
        sums.append(SumJob(rows, len(state.rows), chosen, count, amounts, 1, **results))
    sums = tiles.planned_sums(sums)

    ends = np.cumsum([6 * buckets * (1 + state.split) for state, _, buckets in requests]).tolist()
    out = device.empty(ends[-1])
    for (state, _, buckets), start in zip(requests, [0, *ends], strict=False):
        bits = int(np.float64(state.epsilon).view(np.int64))
        for at, group in enumerate((1, -1) if state.split else (0,)):
            address = out.data_ptr() + 8 * (start + 6 * buckets * at)
            scans.append(
                ScanJob(len(state.rows), *_column_addresses(state), bits, group, buckets, address)
            )
    move_table, sum_table, scan_table = buffer.send(moves, sums, scans)

    longest = max((job.chosen_count for job in moves), default=0)
    real = tl.float32 if tiles.dtype == torch.float32 else tl.float64
    launch(move, device, move_table, (cdiv(longest, _WIDTH), 1), REAL=real, WIDTH=_WIDTH)
    tiles.launch_sums(sum_table, sums, table, table)
    (depth, width), most = SCAN_SHAPES[device.is_gpu], max(job.buckets for job in scans)
    launch(scan, device, scan_table, (cdiv(most, width), 1), DEPTH=depth, WIDTH=width)
    return np.split(device.get(out) if most else np.empty(0), ends[:-1])


def _fetch_blocks(
    precision: Precision, requests: Sequence[_BlockRequest]
) -> list[tuple[Floats, Floats]]:
    """Return each working set's residuals, β and bounds, and its kernel block."""
    tiles, table = cast(FusedTiles, precision.tiles), precision.table
    device = tiles.device
    dtype = np.dtype(np.float32 if tiles.dtype == torch.float32 else np.float64)
    counts = [len(each.variables) for each in requests]
    strides = [padded_length(count) for count in counts]
    sizes = [
        (
            _CACHE_LINE * cdiv(4 * count, _CACHE_LINE),
            each.with_gram * count * stride * dtype.itemsize // 8,
        )
        for each, count, stride in zip(requests, counts, strides, strict=True)
    ]
    ends = np.cumsum(sizes)
    out, buffer = device.empty(int(ends[-1])), JobBuffer(device, 2 * len(counts), sum(counts))
    addresses = (out.data_ptr() + 8 * np.append(0, ends[:-1])).reshape(-1, 2).tolist()
    gathers, stores = [], []
    for each, count, stride, (columns, gram) in zip(
        requests, counts, strides, addresses, strict=True
    ):
        chosen, state = buffer.add(each.variables), each.state
        gathers.append(
            GatherJob(chosen, count, state.rows.data_ptr(), *_column_addresses(state), columns)
        )
        if each.with_gram:
            stores.append(StoreJob(chosen, count, chosen, count, gram, stride))
    stores = tiles.planned_stores(stores)
    gather_table, store_table = buffer.send(gathers, stores)

    launch(gather, device, gather_table, (cdiv(max(counts), _WIDTH), 1), WIDTH=_WIDTH)
    tiles.launch_stores(store_table, stores, table, table)
    parts = np.split(device.get(out), ends[:-1])
    return [
        (columns[: 4 * count].reshape(4, count), gram.view(dtype).reshape(-1, stride))
        for columns, gram, count, stride in zip(
            parts[::2], parts[1::2], counts, strides, strict=True
        )
    ]


def _column_addresses(state: Variables) -> tuple[int, int, int, int]:
    """Return the device addresses of the residuals, β, and the lower and upper bounds."""
    residual, beta, lower, upper = state.residual, state.beta, state.lower, state.upper
    return residual.data_ptr(), beta.data_ptr(), lower.data_ptr(), upper.data_ptr()


# The Triton kernels for the steps that compute no kernel value


class MoveJob(NamedTuple):
    """Sets the chosen variables, and prepares the sources and amounts of a `SumJob`."""

    #: The address of the variables' numbers, which are overwritten with their data rows.
    chosen: int
    chosen_count: int
    new_beta: int
    rows: int
    beta: int
    amounts: int


@triton.jit
def move(jobs: tl.tensor, REAL: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """Do a `MoveJob` for `WIDTH` of its variables."""
    chosen, count, new_beta, rows, beta, amounts = words_of(jobs)[:6]
    places = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    exists, names = places < count, chosen.to(tl.pointer_type(tl.int64)) + places
    variables = tl.load(names, exists, 0)
    own = beta.to(tl.pointer_type(tl.float64)) + variables
    new = tl.load(new_beta.to(tl.pointer_type(tl.float64)) + places, exists)
    change, row = new - tl.load(own), tl.load(rows.to(tl.pointer_type(tl.int64)) + variables)
    tl.debug_barrier()  # every thread has read what is now overwritten
    tl.store(amounts.to(tl.pointer_type(REAL)) + places, change.to(REAL), exists)
    tl.store(own, new, exists)
    tl.store(names, row, exists)


class GatherJob(NamedTuple):
    """Copies out the chosen variables' residuals, β and bounds, and prepares a `StoreJob`."""

    #: The address of the variables' numbers, which are overwritten with their data rows.
    chosen: int
    chosen_count: int
    rows: int
    residual: int
    beta: int
    lower: int
    upper: int
    out: int


@triton.jit
def gather(jobs: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Do a `GatherJob` for `WIDTH` of its variables."""
    chosen, count, rows, residual, beta, lower, upper, out = words_of(jobs)[:8]
    places = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    exists, names = places < count, chosen.to(tl.pointer_type(tl.int64)) + places
    variables, cells = tl.load(names, exists, 0), out.to(tl.pointer_type(tl.float64)) + places
    tl.store(cells, tl.load(residual.to(cells.dtype) + variables), exists)
    tl.store(cells + count, tl.load(beta.to(cells.dtype) + variables), exists)
    tl.store(cells + 2 * count, tl.load(lower.to(cells.dtype) + variables), exists)
    tl.store(cells + 3 * count, tl.load(upper.to(cells.dtype) + variables), exists)
    tl.debug_barrier()  # every thread has read what is now overwritten
    tl.store(names, tl.load(rows.to(tl.pointer_type(tl.int64)) + variables), exists)


class ScanJob(NamedTuple):
    """Deals one group's variables into buckets, and finds each bucket's worst violators.

    `out` has six rows with a cell for each bucket. The first three are for the up set and the last
    three for the low set: the highest score, its variable, and the score of one variable of an
    evenly spaced sample.
    """

    size: int
    residual: int
    beta: int
    lower: int
    upper: int
    #: The bits of ε as a float64.
    epsilon: int
    #: 1 for the variables that can be positive, −1 for the others, and 0 for all.
    group: int
    buckets: int
    out: int


@triton.jit
def _sides(jobs: tl.tensor, variables: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the scores of `Variables.sides`, with +∞ for a NaN, which a maximum would hide."""
    size, residuals, betas, lowers, uppers, bits, group = words_of(jobs)[:7]
    at, epsilon = tl.minimum(variables, size - 1), bits.to(tl.float64, bitcast=True)
    residual = tl.load(residuals.to(tl.pointer_type(tl.float64)) + at)
    beta = tl.load(betas.to(tl.pointer_type(tl.float64)) + at)
    lower = tl.load(lowers.to(tl.pointer_type(tl.float64)) + at)
    upper = tl.load(uppers.to(tl.pointer_type(tl.float64)) + at)
    counts = (variables < size) & (tl.where(upper > 0, group, -group) >= 0)
    up = tl.where(beta >= 0, residual - epsilon, residual + epsilon)
    low = tl.where(beta > 0, residual - epsilon, residual + epsilon)
    up = tl.where(residual == residual, up, float("inf"))
    low = tl.where(residual == residual, low, float("-inf"))
    return (
        tl.where(counts & (beta < upper), up, float("-inf")),
        tl.where(counts & (beta > lower), -low, float("-inf")),
    )


@triton.jit
def _report(
    cells: tl.tensor, buckets: tl.tensor, exists: tl.tensor, best: tl.tensor, found: tl.tensor
) -> None:
    """Store each bucket's highest score and its variable. Ties go to the lower variable."""
    top = tl.max(best, 0)
    tl.store(cells, top, exists)
    first = tl.min(tl.where(best == top[None, :], found, tl.max(found, 0)[None, :]), 0)
    tl.store(cells + buckets, first.to(tl.float64), exists)


@triton.jit
def scan(jobs: tl.tensor, DEPTH: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """Do a `ScanJob` for `WIDTH` of its buckets."""
    size, _, _, _, _, _, _, buckets, out = words_of(jobs)[:9]
    if tl.program_id(0) * WIDTH >= buckets:
        return
    bucket = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    dealt = tl.arange(0, DEPTH)[:, None] * buckets + bucket[None, :]
    best_up, up_at = tl.full((DEPTH, WIDTH), float("-inf"), tl.float64), dealt
    best_low, low_at = best_up, dealt
    for first in between(0, size, DEPTH * buckets):
        up, low = _sides(jobs, first + dealt)
        up_at, best_up = tl.where(up > best_up, first + dealt, up_at), tl.maximum(up, best_up)
        low_at, best_low = (
            tl.where(low > best_low, first + dealt, low_at),
            tl.maximum(low, best_low),
        )
    cells, exists = out.to(tl.pointer_type(tl.float64)) + bucket, bucket < buckets
    _report(cells, buckets, exists, best_up, up_at)
    _report(cells + 3 * buckets, buckets, exists, best_low, low_at)
    sample_up, sample_low = _sides(jobs, bucket * size // buckets)
    tl.store(cells + 2 * buckets, sample_up, exists)
    tl.store(cells + 5 * buckets, sample_low, exists)
