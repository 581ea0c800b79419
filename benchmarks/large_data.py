"""The two workloads of about ten million rows, whose features lie in files mapped into memory."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from scipy.io import netcdf_file
from scipy.special import logsumexp

from benchmarks.workloads import Data

#: Where Debian's package ferret-datasets puts NOAA's ETOPO5 relief.
RELIEF = Path("/usr/share/ferret-vis/data/etopo5.cdf")
TEST_ROWS = 200_000
EVENTS = {"C": 1, "gamma": 1 / 18}
EARTH = {"C": 1, "gamma": 200, "n_centers": 4000}
_ROWS_AT_ONCE = 500_000


def _mixture() -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(2026)
    means = 0.8 * random.normal(size=(48, 8))
    return means, random.normal(size=(8, 18)) / np.sqrt(8) / 1.28


def _draw(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows before the map to 18 features, and their classes."""
    random = np.random.default_rng([2026, seed])
    component = random.integers(48, size=count)
    return _mixture()[0][component] + random.normal(size=(count, 8)), component % 2


def events(rows: int, folder: Path) -> Data:
    """Two overlapping classes. Fewer rows are the first of more."""
    path, labels = folder / f"events-{rows}.npy", folder / f"events-{rows}-labels.npy"
    mapping = _mixture()[1]
    if not labels.exists():
        folder.mkdir(parents=True, exist_ok=True)
        X = np.lib.format.open_memmap(path, "w+", np.float32, (rows, 18))
        y = np.empty(rows, dtype=np.int8)
        for seed, start in enumerate(range(0, rows, _ROWS_AT_ONCE), 1):
            hidden, classes = (each[: rows - start] for each in _draw(_ROWS_AT_ONCE, seed))
            X[start : start + len(classes)] = hidden @ mapping
            y[start : start + len(classes)] = classes
        X.flush()
        np.save(labels, y)
    hidden, classes = _draw(TEST_ROWS, 0)
    X_test = (hidden @ mapping).astype(np.float32)
    return Data(np.load(path, mmap_mode="r"), np.load(labels), X_test, classes)


def bayes_accuracy() -> float:
    """Of the best possible rule, on the test rows of `events`."""
    (hidden, classes), means = _draw(TEST_ROWS, 0), _mixture()[0]
    fit = hidden @ means.T - (means**2).sum(axis=1) / 2
    return float(np.mean((logsumexp(fit[:, 1::2], 1) > logsumexp(fit[:, ::2], 1)) == classes))


def earth(rows: int | None, folder: Path) -> Data:
    """The elevation at each point's unit vector, in a random order."""
    if not RELIEF.exists():
        raise FileNotFoundError(f"No {RELIEF}. Install Debian's ferret-datasets.")
    path, targets = folder / "earth.npy", folder / "earth-elevations.npy"
    if not targets.exists():
        with netcdf_file(RELIEF, mmap=False) as file:
            east, north = (np.radians(file.variables[f"ETOPO05_{axis}"][:]) for axis in "XY")
            height = file.variables["ROSE"][:].astype(np.float64).ravel()
        east, north = (each.ravel() for each in np.meshgrid(east, north))
        X = np.c_[np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)]
        order = np.random.default_rng(2026).permutation(len(height))
        training = height[order[TEST_ROWS:]]
        folder.mkdir(parents=True, exist_ok=True)
        np.save(path, X[order].astype(np.float32))
        np.save(targets, (height[order] - training.mean()) / training.std())
    X, y = np.load(path, mmap_mode="r"), np.load(targets)
    train = slice(TEST_ROWS, rows and TEST_ROWS + rows)
    return Data(X[train], y[train], np.array(X[:TEST_ROWS]), y[:TEST_ROWS])
