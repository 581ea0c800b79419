"""Hunts for a false certificate or a wrong score, on hostile data, judged in extended precision.

python -m tests.stress.false_certificates [COUNT] [FIRST_SEED] [interpreted|cuda]

With the last argument, every problem that a device can take goes to the fused kernels.
"""

import sys
import warnings
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import pytest
import scipy.sparse as sp

import maxmargin
from maxmargin.model import expansion
from maxmargin.tiles import native as native_tiles
from tests import clusters, extended, oracle
from tests.backends.device.places import device_for, force_device_blocks
from tests.problems import KERNEL_ESTIMATORS, force_blocks, force_general, scores
from tests.stress import hostile_data
from tests.stress.hunt import hunt_as_asked

TOL = 1e-3
#: A score may be off by this share of the sizes of its terms.
SCORE_ERROR = 1e-9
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
NEEDS = {"device": "torch", "cluster": "distributed"}
FUSED = ("interpreted", "cuda")
DEVICES = {"device": "plain"} | {name: name for name in FUSED}
#: Kernels with a part in Python, which neither a device nor ONNX takes.
IN_PYTHON = ("matern 1.2", "function")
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

    def __str__(self):
        form = "sparse" if self.sparse else "dense"
        return f"{self.name}({self.params}) on {form} {self.data} {self.X.shape}, {self.path}"


def draw(seed, fused=None):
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


def given(case, X):
    """X as the model gets it."""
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
    model = getattr(maxmargin, case.name)(**case.params, device=device, max_iter=limit, n_jobs=1)
    arrays = given(case, case.X), case.y, case.weight
    if case.path == "cluster":
        stack.enter_context(clusters._client().as_current())
        arrays = map(clusters.in_chunks, arrays)
    return model.fit(*arrays)


class Truth:
    """A fitted model's function, and how far it is from the optimum."""

    def __init__(self, case, model):
        self.case, self.model = case, model
        # Where the origin is free, the linear kernel's sums would cancel beyond any precision.
        self.beta = oracle.dense(model.dual_coef_)[0].astype(extended.Extended)
        is_free = case.name == "SVDD" or abs(self.beta.sum()) <= 1e-9 * abs(self.beta).sum()
        self.moves = case.family == "linear" and is_free
        self.origin = np.quantile(case.X, 0.5, axis=0, method="lower") * self.moves
        self.vectors = self._moved(case.X[model.support_])
        self.offset = extended.Extended(model.intercept_[0])
        #: The size of the terms that the move takes out of a score.
        self.moved_size = 0.0
        if self.moves and case.name == "SVDD":
            self.offset = -model.offset_[0] - ((self.beta @ self.vectors) ** 2).sum()
        elif self.moves:
            w = oracle.dense(model.coef_)[0, : len(self.origin)].astype(extended.Extended)
            self.offset, self.moved_size = self.offset + w @ self.origin, abs(w) @ abs(self.origin)

    def _moved(self, X):
        return X.astype(extended.Extended) - self.origin if self.moves else X

    def _kernel(self, A, B):
        return A @ B.T if self.moves else self.case.truth.formula(A, B)

    def _diagonal(self, A):
        return extended.diagonal(self._kernel, A) if len(A) else np.zeros(0)

    def scores(self, X):
        """The true scores, and the errors that float64 may leave in them."""
        X = self._moved(X)
        K, own = self._kernel(X, self.vectors), self._diagonal(X)
        sizes = abs(K) + np.sqrt(abs(np.outer(own, self._diagonal(self.vectors))))
        sizes += self.case.family in ("sigmoid", "indefinite")  # these may vanish on the diagonal
        # As documented, a stretched feature is off by a rounding of its own size.
        sizes += 4e-16 / SCORE_ERROR * self.case.truth.steepness * abs(X[:, :1])
        values, size = K @ self.beta, sizes @ abs(self.beta) + abs(self.offset)
        if self.case.name == "SVDD":
            values, size = 2 * values - own, 2 * size + abs(own) + abs(self.model.offset_[0])
        return values + self.offset, SCORE_ERROR * size + 1e-14 * self.moved_size + 1e-300

    def shortfall(self):
        """The KKT violation, the offset's own, the dual objective, and the duality gap."""
        case, X = self.case, self._moved(self.case.X)
        diagonal = np.diag(self._diagonal(X)) if case.name == "SVDD" else np.empty((len(X), 0))
        dual = oracle.dual_of(case.name, case.params, diagonal, case.y, case.weight)
        rescaled = case.name in ("NuSVC", "SVDD")
        scale = dual.b[-1] / abs(self.beta).sum() if rescaled else 1.0
        beta = np.zeros(len(X), extended.Extended)
        beta[self.model.support_] = scale * self.beta
        alpha = np.maximum(dual.sign * beta[dual.row], 0)
        assert (alpha <= dual.bound * (1 + 1e-12)).all(), "outside the box"
        assert abs(dual.sign @ alpha - dual.b[0]) <= 1e-9 * (alpha.sum() + dual.b[-1]), "the sum"

        sums = self._kernel(X, self.vectors) @ (scale * self.beta)
        # A shift of the targets changes nothing, and a large one would cost digits here too.
        middle = np.quantile(case.y, 0.5, method="lower") * case.name.endswith("SVR")
        gain = dual.linear.astype(extended.Extended)
        if case.name.endswith("SVR"):
            gain = dual.sign * (case.y.astype(extended.Extended) - middle)[dual.row] - 0.1 * (
                case.name == "SVR"
            )
        slope = dual.sign * gain - sums[dual.row]
        spread = {"NuSVC": -scale, "NuSVR": getattr(self.model, "epsilon_", 0)}.get(case.name, 0)
        offsets = scale * (self.offset - middle) / (1 + (case.name == "SVDD")) + dual.sign * spread

        below, above = alpha < dual.bound * (1 - 1e-12), alpha > 0
        up, down = np.where(dual.sign > 0, below, above), np.where(dual.sign > 0, above, below)
        groups = [dual.sign > 0, dual.sign < 0] if len(dual.b) == 2 else [True]
        violation = max(
            slope[up & group].max(initial=-np.inf) - slope[down & group].min(initial=np.inf)
            for group in groups
        )
        excess = slope - offsets
        misplacement = max(excess[up].max(initial=0), -excess[down].min(initial=0))
        gap = (dual.bound * np.maximum(dual.sign * excess, 0) - alpha * dual.sign * excess).sum()
        unit = scale if case.name == "NuSVC" else 1.0
        return violation / unit, misplacement / unit, gain @ alpha - beta @ sums / 2, gap


def certificate_faults(case, model, truth):
    claims = {
        "fit": model.certificate_,
        "certify": maxmargin.certify(model, given(case, case.X), case.y, case.weight),
    }
    violation, misplacement, objective, gap = truth.shortfall()
    for source, proof in claims.items():
        # Short of the optimum, a row of ν-regression may hold α and α*, which the model nets.
        is_comparable = case.name != "NuSVR" or proof.status in ("optimal", "stationary")
        if is_comparable and violation > 1.01 * proof.kkt_violation + 1e-3 * TOL:
            yield f"{source} reports a violation of {proof.kkt_violation:.3g}, not {violation:.3g}"
        if proof.status not in ("optimal", "stationary"):
            continue
        if max(violation, misplacement) > 1.01 * TOL:
            yield f"{source} is {proof.status} at {violation:.3g} (offset {misplacement:.3g})"
        # A gap within the rounding of the objectives is reported as it is, and counts as closed.
        allowed = 1.01 * max(
            10 * TOL * max(abs(objective), abs(objective + gap)), proof.duality_gap
        )
        if proof.status == "optimal" and gap > allowed:
            yield f"{source} reports a gap of {proof.duality_gap:.3g}, not {gap:.3g}"
    is_easy = case.truth.bounded and case.params.get("C", 1) <= 100 and abs(case.y).max() < 1e10
    # A device has no exact dot product, and a ν-classifier may have no margin.
    if is_easy and case.name != "NuSVC" and not (case.family == "sigmoid" and case.path in DEVICES):
        for source, proof in claims.items():
            if proof.status in ("stalled", "suboptimal"):
                yield f"{source} is {proof.status} at {proof.kkt_violation:.3g} on an easy problem"


def score_faults(case, model, truth):
    X = np.r_[case.new, case.X[:NEW_ROWS]]
    expected, allowed = truth.scores(X)
    found = {
        "the model": scores(model, given(case, X)),
        "one row": scores(model, given(case, X[:1])),
    }
    exportable = not case.sparse and case.family not in IN_PYTHON and find_spec("onnxruntime")
    if exportable and len(case.y) % 4 == 0:
        import onnxruntime

        session = onnxruntime.InferenceSession(maxmargin.to_onnx(model).SerializeToString())
        found["ONNX"] = session.run(
            ["prediction" if case.name.endswith("SVR") else "scores"], {"X": X}
        )[0]
    for source, values in found.items():
        errors = abs(values - expected[: len(values)])
        if not (errors <= allowed[: len(values)]).all():
            worst = np.argmax(errors / allowed[: len(values)])
            yield f"{source} has a score off by {errors[worst]:.3g}"
    if case.name.endswith("SVC"):
        wrong = model.predict(given(case, X)) != (expected > 0)
        if (wrong & (abs(expected) > allowed)).any():
            yield "predict contradicts the true score"


def faults_of(case, model):
    truth = Truth(case, model)
    return [*certificate_faults(case, model, truth), *score_faults(case, model, truth)]


def judge(seed, fused=None):
    """The fit's status, and what is wrong with it, if anything."""
    case = draw(seed, fused)
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", ".*fused kernels cannot be used")
        try:
            model = fit(case, stack)
            faults = faults_of(case, model)
        except ValueError as error:
            rows = np.r_[case.X, case.new]
            inner = case.truth.formula if case.family != "normalized" else None
            # A polynomial overflows before it is normalised.
            size = abs(extended.diagonal(inner, rows)).max() if inner else abs(rows).max() ** 8
            if "underflows" in str(error) and case.family == "normalized":
                power = case.truth.kernel.kernel
                bases = power.gamma * extended.diagonal(extended.dot, rows) + power.coef0
                if bases[bases > 0].min() ** power.degree < 1e-307:
                    return "refused", None
            if "overflow" in str(error) and size > 1e250:
                return "refused", None
            raise
    return model.certificate_.status, "; ".join(faults) or None


if __name__ == "__main__":
    sys.exit(hunt_as_asked(judge, draw, 20_000))
