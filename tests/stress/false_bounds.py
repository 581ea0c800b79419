"""Hunts for a false bound on a model on few centers, on the data of `hostile_problems`.

python -m tests.stress.false_bounds [COUNT] [FIRST_SEED] [interpreted|cuda]
"""

import sys
import warnings

import numpy as np
import pytest
from sklearn.base import clone

import maxmargin
from maxmargin.solvers.reduced_set import newton, shard
from tests import oracle
from tests.backends.torch.places import device_for
from tests.extended import Extended
from tests.problems import use_thresholds
from tests.stress import hostile_problems
from tests.stress.hunt import hunt_as_asked

METHODS = ("exactly", "by sets", "by Newton")


def draw(seed):
    """The next case of SVC or SVR with a valid kernel, a number of centers, and a method."""
    random = np.random.default_rng([seed, 1])
    while True:
        case = hostile_problems.draw(int(random.integers(2**40)))
        if case.name in ("SVC", "SVR") and case.truth.kernel.is_valid and case.path != "large":
            return case, int(random.choice([1, 3, 10, 30, 200])), str(random.choice(METHODS))


def objective(model, case):
    """In extended precision."""
    centers = oracle.dense(model.support_vectors_)[:, : case.X.shape[1]]
    c = oracle.dense(model.dual_coef_)[0].astype(Extended)
    f = case.truth.formula(case.X, centers) @ c
    if case.name == "SVC":
        losses = 1 - (2 * case.y - 1) * (f + model.intercept_[0])
    else:
        losses = abs(case.y.astype(Extended) - model.intercept_[0] - f) - model.epsilon
    squared_norm = c @ case.truth.formula(centers, centers) @ c
    return squared_norm / 2 + model.C * (case.weight * oracle.huber(losses, model.smoothing)).sum()


def judge(seed, fused=None):
    case, count, method = draw(seed)
    X, make = hostile_problems.given(case, case.X), getattr(maxmargin, f"Approximate{case.name}")
    model = make(n_centers=count, random_state=0, n_jobs=1, **case.params)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("error", RuntimeWarning)
        warnings.filterwarnings("error", ".*fused kernels cannot be used")
        if fused and case.family not in hostile_problems.IN_PYTHON:
            model.set_params(device=device_for(fused, patch))
        if method != "exactly":
            use_thresholds(patch, largest_exact_on_centers=4)
            patch.setattr(shard, "_MOST_ROWS", 64)
        elif seed % 2:
            use_thresholds(patch, least_batch_on_centers=1)
        if method == "by Newton":
            patch.setattr(newton, "FEW_SUPPORT_VECTORS", -1)
        try:
            found = model.fit(X, case.y, case.weight).certificate_
            patch.undo()
            model.set_params(device="cpu")
            rival = clone(model).set_params(tol=1e-6).fit(X, case.y, case.weight)
            bounds = maxmargin.certify(model.set_params(max_time=0.5), X, case.y, case.weight)
        except ValueError as error:
            if "overflow" in str(error) or "so large" in str(error):
                return "refused", None
            raise
    own = objective(model, case)
    best = min(own, objective(rival, case))
    for name, each in (("the fit", found), ("certify", bounds)):
        if not each.primal_objective >= own - 1e-9 * abs(own):
            return found.status, f"{name} bounds {own:.10g} by {each.primal_objective:.10g}"
        if not each.dual_objective <= best + 1e-9 * abs(best):
            return found.status, f"{name} has {each.dual_objective:.10g} under {best:.10g}"
    return found.status, None


def describe(seed, fused=None):
    return "{} with {} centers, {}".format(*draw(seed))


if __name__ == "__main__":
    sys.exit(hunt_as_asked(judge, describe, 3000))
