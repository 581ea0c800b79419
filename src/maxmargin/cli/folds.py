"""Dealing rows into folds."""

import numpy as np

from maxmargin._types import Indices


def deal_folds(strata: np.ndarray, n_folds: int, seed: int) -> Indices:
    """Each row's fold. Every fold gets its share of each stratum, however small that is."""
    rows = np.random.default_rng(seed).permutation(len(strata))
    folds = np.empty(len(strata), dtype=np.intp)
    folds[rows[np.argsort(strata[rows], kind="stable")]] = np.arange(len(rows)) % n_folds
    return folds


def deal_groups(groups: Indices, strata: np.ndarray, n_folds: int, seed: int) -> Indices:
    """Each row's fold, with a group in one fold. Groups of like size and stratum take turns."""
    _, firsts, codes, sizes = np.unique(groups, True, True, True)
    if len(sizes) < 2:
        raise ValueError("--group needs at least two groups, one to fit on and one to score")
    order = np.random.default_rng(seed).permutation(len(sizes))
    order = order[np.lexsort((-np.log2(sizes[order]).round(), strata[firsts[order]]))]
    folds = np.empty(len(sizes), dtype=np.intp)
    folds[order] = np.arange(len(order)) % n_folds
    return folds[codes]
