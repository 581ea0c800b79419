"""Draws a hostile problem from a seed, and fits it on one of the solve paths."""

from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import pytest
import scipy.sparse as sp

import maxmargin
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.model import expansion
from maxmargin.tiles import native as native_tiles
from maxmargin.training import plan
from tests import clusters, extended
from tests.backends.torch.places import device_for, force_device_blocks
from tests.problems import KERNEL_ESTIMATORS, force_blocks, force_general
from tests.stress import hostile_data

#: The fraction of the problems whose features are in mixed units.
MIXED_UNITS = 0.2
#: The fraction of the problems of `SVC` and `SVR` whose loss is smoothed, where the path allows it.
SMOOTHED = 0.4
NEW_ROWS = 36
#: How the problem is solved, and how often. "large" takes many blocks of the real sizes.
PATHS = {
    "one block": 0.3,
    "blocks": 0.35,
    "cached": 0.2,
    "device": 0.13,
    "cluster": 0.017,
    "large": 0.003,
}
ON_CPU = ("one block", "blocks", "cached", "large")
NEEDS = {"device": "torch", "cluster": "distributed"}
FUSED = ("interpreted", "cuda")
DEVICES = {"device": "plain"} | {name: name for name in FUSED}
#: Kernels with a part in Python, which neither a device nor ONNX takes.
IN_PYTHON = ("matern 1.2", "function", "precomputed")
#: Sparse rows get this many columns, so that rare ones are not made dense.
SPARSE_WIDTH = 1 << 13


class Case(NamedTuple):
    name: str
    params: dict[str, Any]
    family: str
    data: str
    path: str
    sparse: bool
    truth: extended.Family
    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    #: Rows to score, made with the training rows.
    new: np.ndarray
    #: A precomputed kernel's values, for the training rows and then the new ones.
    matrix: np.ndarray | None = None

    def __str__(self):
        form = "sparse" if self.sparse else "dense"
        return f"{self.name}({self.params}) on {form} {self.data} {self.X.shape}, {self.path}"


def draw(seed, fused=None, smoothed=SMOOTHED, *, coded=False):
    random = np.random.default_rng(seed)
    name, path = (
        random.choice(KERNEL_ESTIMATORS),
        random.choice(list(PATHS), p=list(PATHS.values())),
    )
    n = int(random.integers(2100, 2400) if path == "large" else random.integers(8, 110))
    X = random.normal(size=(n + NEW_ROWS, random.choice([1, 2, 3, 6])))
    signal = (
        np.sin(2 * X[:, 0]) + X[:, -1] + random.choice([0, 0.5]) * random.normal(size=len(X))
    )[:n]
    kinds = random.choice(hostile_data.KINDS, random.choice([1, 1, 2]), replace=False)
    # A stream of its own, so that the seeds which tests name keep their problems.
    aside = np.random.default_rng([seed, 1])
    if is_mixed := aside.random() < MIXED_UNITS:
        kinds = [hostile_data.mixed_units, *kinds[1:]]
    if coded:
        kinds = [aside.choice([hostile_data.categories, hostile_data.fingerprints])]
    for kind in kinds[:1] if path == "large" else kinds:
        X = kind(random, X)
    y = signal > np.median(signal)
    if name.endswith("SVR"):
        targets = random.choice(hostile_data.KINDS[:5], p=[0.8, 0.05, 0.05, 0.05, 0.05])
        y = targets(random, signal[:, None])[:, 0]
    weight = 10 ** random.uniform(-1, 1, n) if random.random() < 0.2 else np.ones(n)

    # Mostly a kernel that suits the unit rows, and sometimes one that suits the hostile values.
    spread = max(X.var(), 1e-30) if random.random() < 0.15 else 1.0
    families = extended.families(
        rate=10 ** random.uniform(-2, 1) / (X.shape[1] ** 0.5 * spread),
        degree=int(random.integers(2, 5)),
        shift=float(random.choice([0, 1])),
        alpha=10 ** random.uniform(-1, 6),
    )
    family = random.choice([*families, "rbf", "rbf", "linear", "polynomial"])
    if is_mixed:  # these two kernels grow with the units
        family = aside.choice([family, "linear", "polynomial"], p=[0.4, 0.5, 0.1])
    truth = families[family]
    X = X if truth.takes_negatives else np.abs(X)
    if (path in NEEDS and not find_spec(NEEDS[path])) or (path != "blocks" and family in IN_PYTHON):
        path = "large" if path == "large" else "one block"

    if fused and family not in IN_PYTHON:
        path = fused

    params = {"kernel": truth.kernel}
    if name in ("SVC", "SVR", "NuSVR"):
        params["C"] = 10 ** random.uniform(
            -2, 2 if path in ("large", "cluster") else random.choice([2, 2, 12])
        )
    aside = np.random.default_rng([seed, 2])
    if name in ("SVC", "SVR") and path in ON_CPU and aside.random() < smoothed:
        params["smoothing"] = 10 ** aside.uniform(*aside.choice([(-2, 1), (-12, 6)]))
    if name not in ("SVC", "SVR"):
        most = 2 * min(weight[y].sum(), weight[~y].sum()) / weight.sum() if name == "NuSVC" else 1
        params["nu"] = most * random.uniform(0.1, 0.95)
    sparse = random.random() < (0.8 if hostile_data.rare_large_values in kinds else 0.2)
    data = " and ".join(kind.__name__ for kind in kinds)
    sparse &= family != "function"  # its function would be handed every column
    return Case(
        str(name),
        params,
        str(family),
        data,
        str(path),
        sparse,
        truth,
        X[:n],
        y * 1.0,
        weight,
        X[n:],
    )


def as_precomputed(case, seed):
    """The case with its kernel rounded to a matrix, whose symmetric part is then the truth."""
    random, n = np.random.default_rng([seed, 3]), len(case.X)
    values = case.truth.formula(np.r_[case.X, case.new], case.X)
    dtype = random.choice([np.float32, np.float64]) if abs(values).max() < 1e30 else np.float64
    asymmetry = random.choice([0, 1, 30]) * np.finfo(dtype).eps
    values[:n] = values[:n] / 2 + values[:n].T / 2
    values *= 1 + asymmetry * random.uniform(-1, 1, values.shape)
    matrix = np.asarray(values, dtype, order=random.choice(["C", "F"]))
    exact = matrix.astype(extended.Extended)
    exact[:n] = exact[:n] / 2 + exact[:n].T / 2

    def formula(A, B):
        if A.max() < n:
            return exact[np.ix_(A[:, 0], B[:, 0])]
        # Samples that are scored have the values that they are given.
        return matrix[np.ix_(A[:, 0], B[:, 0])].astype(extended.Extended)

    rows = np.arange(len(matrix))[:, None]
    return case._replace(
        params={**case.params, "kernel": "precomputed"},
        family="precomputed",
        sparse=False,
        truth=extended.Family(Precomputed(), formula, bounded=False),
        X=rows[:n],
        new=rows[n:],
        matrix=matrix,
    )


def given(case, X):
    """X as the model gets it."""
    if case.matrix is not None:
        return case.matrix[: len(X)] if X is case.X else case.matrix[X[:, 0]]
    if not case.sparse:
        return X
    X = sp.csr_array(X)
    return sp.csr_array((X.data, X.indices, X.indptr), (X.shape[0], SPARSE_WIDTH))


def fit(case, stack):
    patch = stack.enter_context(pytest.MonkeyPatch.context())
    patch.setattr(expansion, "_WORTH_FLOAT32", 0)
    patch.setattr(native_tiles, "_LEAST_ORDERED", 0, raising=False)
    if case.path in ("blocks", "cached"):
        force_blocks(patch, cache=case.path == "cached")
    if case.path == "one block" and len(case.y) % 3 == 0:
        force_general(patch)
    device = device_for(DEVICES.get(case.path, "native"), patch)
    if case.path in FUSED and len(case.y) % 5:
        force_device_blocks(patch)
    # An honest stop is as good a test of the certificate, and keeps the hunt quick.
    limit = (10 if case.path == "interpreted" else 200) * len(case.y)
    if (case.name, case.family, case.path) == ("OneClassSVM", "linear", "cached"):
        patch.setattr(plan, "_LEAST_PROJECTED", 0)
        patch.setattr(plan, "_MOST_LIGHT_VALUES", 0)
        limit = -1  # a limit rules the projection out
    model = getattr(maxmargin, case.name)(**case.params, device=device, max_iter=limit, n_jobs=1)
    arrays = given(case, case.X), case.y, case.weight
    if case.path == "cluster":
        stack.enter_context(clusters._client().as_current())
        arrays = map(clusters.in_chunks, arrays)
    if case.path == "one block" and len(case.y) % 3 == 1 and case.params.get("C", np.inf) < np.inf:
        # A path may keep the solution of a smaller C, and raise its primal bound.
        X, y, weight = arrays
        Cs = [model.C / 3, model.C]
        return maxmargin.regularization_path(model, X, y, Cs=Cs, sample_weight=weight).models[-1]
    return model.fit(*arrays)
