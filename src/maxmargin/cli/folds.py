"""Dealing rows into folds."""

import numpy as np

from maxmargin._types import Indices


def deal_folds(strata: np.ndarray, n_folds: int, seed: int) -> Indices:
    """Each row's fold. Every fold gets its share of each stratum, however small that is."""
    rows = np.random.default_rng(seed).permutation(len(strata))
    folds = np.empty(len(strata), dtype=np.intp)
    folds[rows[np.argsort(strata[rows], kind="stable")]] = np.arange(len(rows)) % n_folds
    return folds
