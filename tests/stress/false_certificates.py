"""Hunts for a false certificate or a wrong score, on hostile data, judged in extended precision.

python -m tests.stress.false_certificates [COUNT] [FIRST_SEED] [interpreted|cuda]

With the last argument, every problem that a device can take goes to the fused kernels.
"""

import sys
import warnings
from contextlib import ExitStack
from importlib.util import find_spec

import numpy as np
import pytest

import maxmargin
from tests import extended, oracle
from tests.problems import scores
from tests.stress.hostile_problems import (
    IN_PYTHON,
    NEW_ROWS,
    ON_CPU,
    SMOOTHED,
    as_precomputed,
    draw,
    fit,
    given,
)
from tests.stress.hunt import hunt_as_asked
from tests.stress.truth import Truth

TOL = 1e-3
#: The relative gap of an optimal model.
GAP = 10 * TOL
#: An objective is zero if it is under this fraction of the sizes of the terms that cancel in it.
ZERO = 2e-13
#: Under this fraction, it is too near the rounding of the kernel for a gap of 1% to be proved.
UNRESOLVED = 1e-10
#: One seed in this many is also fitted as a precomputed matrix.
PRECOMPUTED_EVERY = 8
#: One seed in this many is also fitted on one-hot columns or on bits.
CODED_EVERY = 7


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
