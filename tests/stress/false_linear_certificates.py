"""Hunts for a false certificate of `LinearSVC` or `LinearSVR`, on hostile and on ordinary data.

python -m tests.stress.false_linear_certificates [COUNT] [FIRST_SEED]
"""

import sys

import numpy as np
import pytest
import scipy.sparse as sp

from tests.solvers.linear import test_bounds
from tests.stress.hunt import hunt

DATA = test_bounds.DATA | {
    "plain values": lambda X, rng: X * 10 ** rng.uniform(-2, 2),
    "an offset": lambda X, rng: X + 10 ** rng.uniform(0, 4),
    "repeated rows": lambda X, rng: X[rng.integers(len(X) // 3, size=len(X))],
    "repeated columns": lambda X, rng: np.tile(X.round(), 2),
    "empty rows and columns": lambda X, rng: sp.csr_array(X * (rng.random(X.shape) < 0.08)),
}


def draw(seed):
    random = np.random.default_rng([seed, 1])
    return str(random.choice(list(DATA))), str(random.choice(list(test_bounds.MODELS)))


def judge(seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(test_bounds, "DATA", DATA)
        return test_bounds.assert_honest(*draw(seed), seed, patch), None


def describe(seed):
    return "{1} on {0}".format(*draw(seed))


if __name__ == "__main__":
    sys.exit(hunt(judge, describe, 3000, *map(int, sys.argv[1:3])))
