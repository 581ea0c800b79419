"""Hunts for a false certificate or a wrong score, on hostile data, judged in extended precision.

python -m tests.stress.false_certificates [COUNT] [FIRST_SEED] [interpreted|cuda]

With the last argument, every problem that a device can take goes to the fused kernels.
"""

import sys
import warnings
from contextlib import ExitStack
from fractions import Fraction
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
from tests import clusters, extended, oracle
from tests.backends.torch.places import device_for, force_device_blocks
from tests.problems import KERNEL_ESTIMATORS, force_blocks, force_general, scores
from tests.stress import hostile_data
from tests.stress.hunt import hunt_as_asked

TOL = 1e-3
#: A score may be off by this fraction of the sizes of its terms.
SCORE_ERROR = 1e-9
#: The relative gap of an optimal model.
GAP = 10 * TOL
#: An objective is zero if it is under this fraction of the sizes of the terms that cancel in it.
ZERO = 2e-13
#: Under this fraction, it is too near the rounding of the kernel for a gap of 1% to be proved.
UNRESOLVED = 1e-10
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
#: One seed in this many is also fitted as a precomputed matrix.
PRECOMPUTED_EVERY = 8
#: One seed in this many is also fitted on one-hot columns or on bits.
CODED_EVERY = 7
#: Sparse rows get this many columns, so that rare ones are not made dense.
SPARSE_WIDTH = 1 << 13


class Shortfall(NamedTuple):
    """How far a model truly is from the optimum."""

    violation: float
    #: The violation of the intercept alone.
    misplacement: float
    dual: float
    gap: float
    #: The gap once ν-regression has the tube that suits its function best.
    least_gap: float
    #: Of a novelty detector: an upper bound on the optimum that no misplaced intercept loosens.
    highest: float
    #: The sizes of the terms of ‖w‖².
    terms: float

    def relative(self, gap):
        return gap / max(abs(self.dual), abs(self.dual + gap)) if gap > 0 else 0.0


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
        self.intercept = extended.Extended(model.intercept_[0])
        #: The size of the terms that the move takes out of a score.
        self.moved_size = 0.0
        if self.moves and case.name == "SVDD":
            self.intercept = -model.offset_[0] - ((self.beta @ self.vectors) ** 2).sum()
        elif self.moves:
            w = oracle.dense(model.coef_)[0, : len(self.origin)].astype(extended.Extended)
            self.intercept, self.moved_size = (
                self.intercept + w @ self.origin,
                abs(w) @ abs(self.origin),
            )

    def _moved(self, X):
        return X.astype(extended.Extended) - self.origin if self.moves else X

    def _kernel(self, A, B):
        if not len(B):  # a constant has no support vectors
            return np.zeros((len(A), 0))
        return A @ B.T if self.moves else self.case.truth.formula(A, B)

    def _diagonal(self, A):
        if self.case.matrix is not None:  # its values are exact, and a new row has no K(x, x)
            return np.zeros(len(A))
        return extended.diagonal(self._kernel, A) if len(A) else np.zeros(0)

    def _sums(self, X):
        """Kβ. The terms of a linear kernel's w cancel, so they are summed as fractions."""
        if self.case.family != "linear":
            return self._kernel(X, self.vectors) @ self.beta
        beta, w = [Fraction(float(each)) for each in self.beta], []
        for column, origin in zip(self.case.X[self.model.support_].T, self.origin, strict=True):
            exact = sum(b * Fraction(x) for b, x in zip(beta, column, strict=True))
            exact -= sum(beta) * Fraction(origin)
            w.append(extended.Extended(float(exact)) + float(exact - Fraction(float(exact))))
        return X @ np.array(w)

    def scores(self, X):
        """The true scores, and the errors that float64 may leave in them."""
        X = self._moved(X)
        K, own = self._kernel(X, self.vectors), self._diagonal(X)
        sizes = abs(K) + np.sqrt(abs(np.outer(own, self._diagonal(self.vectors))))
        sizes += self.case.family in ("sigmoid", "indefinite")  # these may vanish on the diagonal
        # As documented, a stretched feature is off by a rounding of its own size.
        sizes += 4e-16 / SCORE_ERROR * self.case.truth.steepness * abs(X[:, :1])
        values, size = K @ self.beta, sizes @ abs(self.beta) + abs(self.intercept)
        if self.case.name == "SVDD":
            values, size = 2 * values - own, 2 * size + abs(own) + abs(self.model.offset_[0])
        return values + self.intercept, SCORE_ERROR * size + 1e-14 * self.moved_size + 1e-300

    def shortfall(self):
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

        sums = scale * self._sums(X)
        # A shift of the targets changes nothing, and a large one would cost digits here too.
        middle = float(self.intercept) * case.name.endswith("SVR")
        gain = dual.linear.astype(extended.Extended)
        if case.name.endswith("SVR"):
            gain = dual.sign * (case.y.astype(extended.Extended) - middle)[dual.row] - 0.1 * (
                case.name == "SVR"
            )
        smoothing = case.params.get("smoothing", 0)
        ridged = smoothing * alpha / dual.bound
        slope = dual.sign * (gain - ridged) - sums[dual.row]
        spread = {"NuSVC": -scale, "NuSVR": getattr(self.model, "epsilon_", 0)}.get(case.name, 0)
        offsets = (
            scale * (self.intercept - middle) / (1 + (case.name == "SVDD")) + dual.sign * spread
        )

        below, above = alpha < dual.bound * (1 - 1e-12), alpha > 0
        up, down = np.where(dual.sign > 0, below, above), np.where(dual.sign > 0, above, below)
        groups = [dual.sign > 0, dual.sign < 0] if len(dual.b) == 2 else [True]
        violation = max(
            slope[up & group].max(initial=-np.inf) - slope[down & group].min(initial=np.inf)
            for group in groups
        )
        excess = slope - offsets
        misplacement = max(excess[up].max(initial=0), -excess[down].min(initial=0))

        def gap(widening):
            """Once the tube of ν-regression is so much wider."""
            errors = dual.sign * excess + ridged - widening
            unspent = (spread + widening) * (dual.b[-1] - alpha.sum()) * (case.name == "NuSVR")
            losses = dual.bound * oracle.huber(errors, smoothing)
            return (losses - alpha * (errors - ridged / 2)).sum() + unspent

        def gap_at_best_offset():
            """The best intercept has a row on the boundary."""
            moved = excess - excess[:, None]
            return (dual.bound * np.maximum(moved, 0) - alpha * moved).sum(axis=1).min()

        # The best tube has a row on its edge, or no width.
        widenings = np.maximum(dual.sign * excess, -spread) if case.name == "NuSVR" else [0]
        unit = scale if case.name == "NuSVC" else 1.0
        objective = (gain - ridged / 2) @ alpha - beta @ sums / 2
        highest = 0.0 if case.name == "OneClassSVM" else np.inf  # w = 0 is feasible there
        if case.name == "SVDD":
            highest = objective + gap_at_best_offset()
        lengths = np.sqrt(abs(self._diagonal(self.vectors)))
        return Shortfall(
            violation / unit,
            misplacement / unit,
            dual=objective,
            gap=gap(0),
            least_gap=min(map(gap, widenings)),
            highest=highest,
            terms=(scale * abs(self.beta) @ lengths) ** 2,
        )


def has_objective_of_zero(case, model, found):
    """A regression has one only if a constant fits every row, and a classification never."""
    if case.name.endswith("SVR"):
        width = 0.2 * (case.name == "SVR")
        return not len(model.support_) and np.ptp(case.y) <= width * (1 + ZERO)
    return max(abs(found.dual), abs(found.highest)) <= ZERO * found.terms


def nearly_overflows(case):
    rows = np.r_[case.X, case.new]
    if case.family == "normalized":  # a polynomial overflows before it is normalized
        return abs(rows).max() > 1e250 ** (1 / 8)
    return abs(extended.diagonal(case.truth.formula, rows)).max() > 1e250


def certificate_faults(case, model, truth):
    claims = {
        "fit": model.certificate_,
        "certify": certified(case, model),
    }
    if case.name == "NuSVC" and not len(model.support_):  # a constant, which has no multipliers
        if any(claim.kkt_violation < np.inf for claim in claims.values()):
            yield "a constant has a claim"
        return
    found = truth.shortfall()
    violation, misplacement = found.violation, found.misplacement
    for source, claim in claims.items():
        # Short of the optimum, a row of ν-regression may hold α and α*, which the model nets.
        is_comparable = case.name != "NuSVR" or claim.status in ("optimal", "stationary")
        if is_comparable and violation > 1.01 * claim.kkt_violation + 1e-3 * TOL:
            yield f"{source} reports a violation of {claim.kkt_violation:.3g}, not {violation:.3g}"
        if claim.status not in ("optimal", "stationary"):
            continue
        if max(violation, misplacement) > 1.01 * TOL:
            yield f"{source} is {claim.status} at {violation:.3g} (intercept {misplacement:.3g})"
        if claim.status != "optimal" or has_objective_of_zero(case, model, found):
            continue
        # `certify` sees only the function, and chooses the tube for itself.
        gap = found.relative(found.gap if source == "fit" else found.least_gap)
        if gap > 1.01 * GAP or claim.relative_gap > GAP:
            yield f"{source} is optimal at a relative gap of {claim.relative_gap:.3g} ({gap:.3g})"
    # A kernel in Python has no extended precision, so both claims rest on estimates of its
    # rounding. They may then fall on either side of the limit, though not by far.
    check = claims["certify"]
    is_near = check.kkt_violation <= 2 * TOL and check.relative_gap <= 2 * GAP
    may_differ = case.family in IN_PYTHON and is_near
    if (claims["fit"].status, check.status) == ("optimal", "suboptimal") and not may_differ:
        yield f"certify refuses an optimal fit, at a gap of {check.relative_gap:.3g}"
    is_easy = case.truth.bounded and case.params.get("C", 1) <= 100 and abs(case.y).max() < 1e10
    # Where a novelty detector's terms all but cancel, float64 can settle only the violation.
    # The rational kernel's power multiplies its rounding by alpha.
    unresolved = UNRESOLVED * max(getattr(case.truth.kernel, "alpha", 0) / 100, 1)
    is_lost = found.highest < np.inf and abs(found.dual) <= unresolved * found.terms
    is_easy &= not (is_lost and violation <= TOL)
    # A periodic kernel's sines and cosines are rounded, and then divided by its length scale.
    is_steep = hasattr(case.truth.kernel, "periodicity") and case.truth.kernel.length_scale < 1e-7
    is_easy &= not (is_steep and violation <= TOL)
    if is_easy and case.name != "NuSVC":  # which may have no margin
        for source, claim in claims.items():
            if claim.status in ("stalled", "suboptimal") and not nearly_overflows(case):
                yield f"{source} is {claim.status} at {claim.kkt_violation:.3g} on an easy problem"


def certified(case, model):
    """The verdict of `certify`. Half of the cases are checked as wide rows are, by products."""
    with pytest.MonkeyPatch.context() as patch:
        if len(case.y) % 2:
            patch.setattr("maxmargin.verify.reference._LEAST_PRODUCT_WIDTH", 1)
        return maxmargin.certify(model, given(case, case.X), case.y, case.weight)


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


def training_loss(case, values):
    """Of a function with these values on the training rows. ν-regression has its best tube."""
    smoothing = case.params.get("smoothing", 0)
    if case.name.endswith("SVC"):
        return case.weight @ oracle.huber(1 - (2 * case.y - 1) * values, smoothing)
    errors = abs(case.y.astype(extended.Extended) - values)
    if case.name == "SVR":
        return case.weight @ oracle.huber(errors - 0.1, smoothing)
    epsilon_cost = case.params["nu"] * case.weight.sum()
    return min(
        epsilon_cost * epsilon + case.weight @ np.maximum(errors - epsilon, 0)
        for epsilon in [0, *errors]
    )


def smoothed_best_constant(case):
    """By bisection on the loss's slope."""
    is_classifier, smoothing = case.name == "SVC", case.params["smoothing"]
    y = 2 * case.y - 1 if is_classifier else case.y
    low, high = y.min(), y.max()
    while low < (middle := low / 2 + high / 2) < high:
        slack = (abs(y - middle) - 0.1 * (not is_classifier)).clip(0, smoothing)
        is_too_low = case.weight @ (np.sign(y - middle) * slack) > 0
        low, high = (middle, high) if is_too_low else (low, middle)
    return min(low, high, key=lambda constant: training_loss(case, constant))


def best_constant(case):
    """A loss that is piecewise linear in the constant is least at a kink."""
    if "smoothing" in case.params:
        return smoothed_best_constant(case)
    if case.name.endswith("SVC"):
        kinks = [-1.0, 1.0]
    elif case.name == "SVR":
        kinks = np.r_[case.y - 0.1, case.y + 0.1]
    else:  # midway between the two quantiles that the tube's edges lie on
        fraction, options = (
            case.params["nu"] / 2,
            {"weights": case.weight, "method": "inverted_cdf"},
        )
        kinks = [np.quantile(case.y, [fraction, 1 - fraction], **options).mean()]
    return min(kinks, key=lambda constant: training_loss(case, constant))


def constant_faults(case, model, truth):
    """A model that is not known to be near the optimum must be as good as a constant."""
    certificate = model.certificate_
    is_near = certificate.status in ("optimal", "stationary") or (
        certificate.relative_gap <= GAP and case.truth.kernel.is_valid
    )
    if is_near or not case.name.endswith(("SVC", "SVR")):
        return
    # A stationary point of an indefinite kernel may lose to a constant. It is the same point where
    # the status is "stalled" only because float64 cannot hold its intercept.
    is_rounded = case.name.endswith("SVR") and np.spacing(abs(model.intercept_[0])) > TOL
    if is_rounded and not case.truth.kernel.is_valid:
        found = truth.shortfall()
        if found.violation <= TOL and found.misplacement <= np.spacing(abs(model.intercept_[0])):
            return
    X, constant = given(case, case.X), best_constant(case)
    if case.name.endswith("SVC"):
        wrong = case.weight @ (model.predict(X) != case.y)
        if wrong > (least := case.weight @ ((constant > 0) != case.y)) * (1 + 1e-9):
            yield f"the model gets {wrong:.6g} wrong, and a constant {least:.6g}"
    # A classifier that a limit has stopped is judged by its mistakes alone.
    if case.name.endswith("SVR") or certificate.status == "stalled":
        loss, least = training_loss(case, scores(model, X)), training_loss(case, constant)
        # An intercept is held only to its last digit.
        if loss > least * (1 + 1e-9) + 2 * case.weight.sum() * np.spacing(abs(constant)):
            yield f"the model has a loss of {loss:.6g}, and a constant {least:.6g}"


def faults_of(case, model):
    truth = Truth(case, model)
    return [
        *certificate_faults(case, model, truth),
        *score_faults(case, model, truth),
        *constant_faults(case, model, truth),
    ]


def judge(seed, fused=None, smoothed=SMOOTHED):
    """The fit's status, and what is wrong with it, if anything."""
    case = draw(seed, fused, smoothed)
    status, faults = judge_case(case)
    may_store = case.path in ON_CPU and case.name != "SVDD" and status != "refused"
    if may_store and not faults and seed % PRECOMPUTED_EVERY == 0:
        faults = judge_case(as_precomputed(case, seed))[1]
        faults = faults and f"precomputed: {faults}"
    if not (faults or fused) and seed % CODED_EVERY == 0:
        faults = judge_case(coded := draw(seed, fused, smoothed, coded=True))[1]
        faults = faults and f"{coded}: {faults}"
    return status, faults


def judge_case(case):
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", ".*fused kernels cannot be used")
        try:
            model = fit(case, stack)
            faults = faults_of(case, model)
        except ValueError as error:
            if "underflows" in str(error) and case.family == "normalized":
                power = case.truth.kernel.kernel
                bases = (
                    power.gamma * extended.diagonal(extended.dot, np.r_[case.X, case.new])
                    + power.coef0
                )
                if bases[bases > 0].min() ** power.degree < 1e-307:
                    return "refused", None
            if "overflow" in str(error) and nearly_overflows(case):
                return "refused", None
            raise
    return model.certificate_.status, "; ".join(faults) or None


if __name__ == "__main__":
    sys.exit(hunt_as_asked(judge, draw, 20_000))
