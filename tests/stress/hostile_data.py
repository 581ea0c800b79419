"""Legal tables that strain the arithmetic. Each takes a generator and rows of about unit size."""

import numpy as np

#: Stand-ins for a missing value: of netCDF, GDAL, GRIB, integers, and people.
FILLS = [9.96921e36, -3.4028235e38, 1e20, 9.999e20, 2.0**63, -(2.0**31), 1.7e15, -9999, 1e10]
#: Now, in seconds, milliseconds and microseconds, and as a Julian day.
EPOCHS = [1.7e9, 1.7e12, 1.7e15, 2.46e6]


def plain(random, X):
    return X


def _filled(random, X, fraction):
    rows = random.random(len(X)) < fraction
    rows[random.integers(len(X))] = True
    columns = random.random(X.shape[1]) < random.choice([0, 0.5, 1])
    columns[random.integers(X.shape[1])] = True
    cells = np.outer(rows, columns) & (random.random(X.shape) < random.choice([0.7, 1]))
    return np.where(cells, random.choice(FILLS), X)


def few_fills(random, X):
    return _filled(random, X, random.choice([0, 0.05]))


def many_fills(random, X):
    return _filled(random, X, random.choice([0.5, 0.8]))


def far_clusters(random, X):
    count = random.integers(2, 6)
    centers = random.normal(size=(count, X.shape[1])) * 10 ** random.uniform(1, 13)
    return X + centers[random.integers(count, size=len(X))]


def timestamps(random, X):
    known = random.random(len(X)) < random.choice([1, 1, 0.9, 0.3])
    X[:, 0] = known * (X[:, 0] + random.choice(EPOCHS))
    return X


def uneven_scales(random, X):
    return X * 10 ** (random.uniform(-1, 1, X.shape[1]) * random.choice([3, 8, 20]))


def nearly_integers(random, X):
    """Wide enough for integer products, with values on, a rounding from, or just off a grid."""
    X = np.tile(X, -(-32 // X.shape[1]))
    steps = random.choice([1, 4, 40, 3000])
    X = (steps * X).round() / steps if steps > 1 else 1.0 * (X > 1)
    off = random.random(X.shape) < random.choice([1 / X.size, 0.3])
    return X * (1 + off * random.choice([0, 2.0**-52, 1e-14, 1e-9, 1e-4]))


def rare_large_values(random, X):
    """Each row has its first value, far from zero, in one of many columns."""
    count = random.choice([12, 40])
    rare, size = np.zeros((len(X), count)), 10 ** random.uniform(2, 13)
    signs = random.choice([1, random.choice([1, -1])], count)
    rare[np.arange(len(X)), random.integers(count, size=len(X))] = size + X[:, 0]
    return np.c_[rare * signs, X[:, 1:] * (random.random(X[:, 1:].shape) < random.choice([0.1, 1]))]


def near_duplicates(random, X):
    half = len(X) // 2
    X[:half] = X[half : 2 * half] * (1 + random.choice([0, 2.0**-52, 1e-12, 1e-7]))
    return X


def scaled_flags(random, X):
    """One-hot columns as a scaler leaves them: mostly one value, which is not zero."""
    flags = random.random((len(X), 14)) < 0.1
    steps, origins = 10 ** random.uniform(-1, random.choice([0, 4]), (2, 14))
    return np.c_[X, flags * steps - origins]


def categories(random, X):
    """Numbers beside one-hot groups that have a scale of either sign for each column."""
    sizes = random.integers(2, 30, random.integers(2, 5))
    flags = np.hstack([np.eye(size)[random.geometric(0.4, len(X)) % size] for size in sizes])
    steps = 10 ** random.uniform(-2, random.choice([0, 1.5, 3]), flags.shape[1])
    steps *= random.choice([1, random.choice([1, -1])], len(steps))
    origins = random.choice([0, 1, 1e6]) * random.normal(size=len(steps))
    return near_duplicates(random, np.c_[X, flags * steps - origins])


def fingerprints(random, X):
    """Bits of any density, with empty and repeated rows, and at times one value that is no bit."""
    directions = random.normal(size=(X.shape[1], random.choice([32, 67, 300])))
    bits = 1.0 * (X @ directions > random.uniform(-1, 3))
    bits[random.integers(len(X))] = 0
    bits[random.integers(len(X)), 0] = random.choice([1, 1, 0.5])
    return bits * random.choice([1, 1, 0.1, 1e5])


def mixed_units(random, X):
    """Columns in units of up to 1e13, at times with more columns of noise, or a distant origin."""
    X = np.c_[X, random.normal(size=(len(X), random.choice([0, 0, 3, 10])))]
    least = random.choice([-3, 0, 3, 7])
    units = 10 ** random.uniform(least, random.choice([random.uniform(least, 13), 13]), X.shape[1])
    origins = random.choice([0, 0, 17]) * (random.random(X.shape[1]) < 0.3)
    return (X + origins) * units


KINDS = [
    plain,
    few_fills,
    many_fills,
    far_clusters,
    timestamps,
    uneven_scales,
    nearly_integers,
    rare_large_values,
    near_duplicates,
    scaled_flags,
]
