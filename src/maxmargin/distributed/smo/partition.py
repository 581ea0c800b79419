"""Divides rows among the workers, so that each gets neighbors.

The rows are clustered by k-means, and the clusters (cells) are divided among the workers. The
partition is drawn afresh for each round. So rows that one partition separates meet in another, and
β moves between regions though each subproblem keeps its sum. A poor partition costs only speed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin import _blas
from maxmargin._arrays import column_medians, concatenated, dense, sample_of
from maxmargin._types import Data, Floats, Indices
from maxmargin.distributed.rows import Rows
from maxmargin.distributed.smo.communicator import Communicator
from maxmargin.kernels.base import Kernel, bind
from maxmargin.tiles.native import NEGLIGIBLE

#: The rows from which a worker judges whether the kernel is narrow.
_SAMPLE_ROWS = 4096
#: Rows are not regrouped if a worker would get none, or over this many times its part of them.
_MOST_IMBALANCE = 2
#: About how many k-means cells make up a worker's region.
_CELLS_PER_WORKER = 8
#: The rows that k-means sees for each worker.
_SAMPLE_PER_WORKER = 256
#: The iterations of k-means. A rough clustering will do.
_KMEANS_ITERATIONS = 4
#: Wider rows are folded into this many columns, which keeps their distances about right.
_SKETCH_WIDTH = 64
#: The rows assigned to cells at a time: few enough that their distances stay in the cache.
_ROWS_AT_ONCE = 192


def regrouped(rows: Rows, kernel: Kernel, communicator: Communicator) -> Rows:
    """Under a narrow kernel, trade rows until each worker has one region's, to skip more tiles."""
    is_narrow = bind(kernel, sample_of(rows.X, _SAMPLE_ROWS), 1).is_narrow()
    count, narrow = np.sum(communicator.gather((len(rows.numbers), is_narrow)), axis=0)
    if not narrow or communicator.size == 1:
        return rows
    owners = regions(rows.X, count, kernel, communicator, np.random.default_rng(0))
    counts = np.sum(communicator.gather(np.bincount(owners, minlength=communicator.size)), axis=0)
    fair = count * np.divide(communicator.threads, sum(communicator.threads))
    if not counts.all() or (counts > _MOST_IMBALANCE * fair).any():
        return rows
    leaving = [rows.take(np.flatnonzero(owners == rank)) for rank in range(communicator.size)]
    return Rows.joined(communicator.exchange(leaving))


@np.errstate(all="ignore")
def regions(
    X: Data, total: int, kernel: Kernel, communicator: Communicator, random: Any
) -> Indices:
    """Return the rank of the worker for each row of X. All workers together give `total` rows."""
    threads = communicator.threads
    own = sample_of(X, _SAMPLE_PER_WORKER * len(threads) * X.shape[0] // total + 1)
    sample = concatenated(communicator.gather(own))
    sample = sample[random.permutation(sample.shape[0])]
    # About half of the work goes with the rows, and half with the values that cannot be skipped.
    near = 1 + (np.abs(kernel(sample, sample[:_SAMPLE_PER_WORKER])) > NEGLIGIBLE[np.float32]).sum(1)
    origin = column_medians((sample := _sketch(sample))[:64])
    centers = (sample := sample - origin)[: _CELLS_PER_WORKER * len(threads)]
    for _ in range(_KMEANS_ITERATIONS):
        cells = np.unique(_nearest(sample, centers, 1), return_inverse=True)[1]
        counts = np.bincount(cells)
        centers = sp.csr_array((1 / counts[cells], (cells, np.arange(len(cells))))) @ sample
    ranks = _bisected(centers, np.bincount(cells, near + near.mean()), threads, random)
    return ranks[_nearest(_sketch(X) - origin, centers, communicator.own_threads)]


def _sketch(X: Data) -> Floats:
    """Return X as a dense array of few columns, by a count sketch if it is wide."""
    if (width := X.shape[1]) <= _SKETCH_WIDTH:
        return dense(X)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], width)
    columns = np.arange(width)
    return dense(X @ sp.csr_array((signs, (columns, columns % _SKETCH_WIDTH))))


def _bisected(centers: Floats, work: np.ndarray, threads: Sequence[int], random: Any) -> Indices:
    """Return a worker for each cell, so that their work is in proportion to their threads.

    The cells are halved across a random direction, and the workers with them, again and again.
    """
    ranks, half = np.zeros(len(centers), np.intp), len(threads) // 2
    if half and len(centers) > 1:
        offsets = centers - centers.mean(axis=0)
        order = np.argsort(offsets @ (random.normal(size=len(centers)) @ offsets))
        fractions, fair = work[order].cumsum() / work.sum(), sum(threads[:half]) / sum(threads)
        low, high = np.split(order, [np.abs(fractions - fair).argmin() + 1])
        ranks[low] = _bisected(centers[low], work[low], threads[:half], random)
        ranks[high] = half + _bisected(centers[high], work[high], threads[half:], random)
    return ranks


def _nearest(points: Floats, centers: Floats, threads: int) -> Indices:
    """Return the nearest center for each point."""
    halves = np.square(centers).sum(axis=1) / 2

    def nearest(start: int) -> Indices:
        return np.argmax(points[start : start + _ROWS_AT_ONCE] @ centers.T - halves, axis=1)

    with _blas.one_thread(numpy_only=True):
        starts = range(0, len(points) or 1, _ROWS_AT_ONCE)
        return np.concatenate(list(_blas.in_order(nearest, starts, threads)))
