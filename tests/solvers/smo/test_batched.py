"""Small problems are solved many at a time in native code, to the general solver's results."""

import pickle
import warnings

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel

from maxmargin import (
    SVC,
    SVDD,
    SVR,
    LinearSVC,
    LinearSVR,
    NuSVC,
    NuSVR,
    OneClassSVM,
    certify,
    regularization_path,
)
from maxmargin.backends.choice import factory_for
from maxmargin.backends.cpu.factory import CpuBackendFactory
from maxmargin.backends.policy import Policy
from maxmargin.calibration import held_out
from maxmargin.estimators.base import model_of
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.optim import duals
from maxmargin.optim.control import Control
from maxmargin.optim.problem import ProblemBatch
from maxmargin.solvers.smo.batched import BatchedSolver
from maxmargin.training import linear_fit as fit
from maxmargin.training import plan
from tests.problems import blobs, force_general, scores, task, use_thresholds


def several_targets(n):
    X, y = task("SVR", n)
    return X, np.c_[y, 100 - 3 * y, X[:, 2]]


def uneven_classes():
    X, y = blobs(900, 9)
    kept = (y > 5) | (np.arange(900) < 40)
    return X[kept], y[kept]


KERNEL_CASES = {
    "two classes": (SVC(C=10), blobs(400)),
    "many classes": (SVC(class_weight="balanced"), blobs(200, 25)),
    "uneven classes": (SVC(kernel="poly", coef0=1), uneven_classes()),
    "wide": (SVC(kernel="linear"), blobs(90, 3, features=700)),
    "far from zero": (SVC(kernel="linear"), (blobs(90, 3)[0] + 1e5, blobs(90, 3)[1])),
    "targets": (SVR(C=3), several_targets(150)),
    "nu, many classes": (NuSVC(nu=0.3), blobs(200, 12)),
    "nu, two classes": (NuSVC(nu=0.4, kernel="linear"), blobs(300)),
    "nu, targets": (NuSVR(C=3), several_targets(150)),
    "nu, rows on demand": (NuSVR(nu=0.2), task("SVR", 300)),
    "one class": (OneClassSVM(nu=0.2), blobs(250)),
    "sphere": (SVDD(nu=0.2, kernel="poly", coef0=1), blobs(100)),
    "hard margin": (SVC(C=np.inf, gamma=2), blobs(90, 5)),
    "hard tube": (SVR(C=np.inf, gamma=2), task("SVR", 60)),
}


def general_fit(model, X, y, monkeypatch):
    with monkeypatch.context() as patch:
        force_general(patch)
        return clone(model).fit(X, y)


def assert_same_optimum(model, other):
    """Each certificate brackets the one optimum."""
    for a, b in zip(model.certificate_.parts, other.certificate_.parts, strict=True):
        assert a.status == b.status == "optimal"
        slack = 1e-12 * abs(a.primal_objective)
        assert a.dual_objective <= b.primal_objective + slack
        assert b.dual_objective <= a.primal_objective + slack


@pytest.mark.parametrize("case", KERNEL_CASES)
def test_a_batch_needs_no_backend_and_finds_the_same_optimum(case, monkeypatch):
    model, (X, y) = KERNEL_CASES[case]
    general = general_fit(model, X, y, monkeypatch)
    monkeypatch.setattr(CpuBackendFactory, "load", None)
    use_thresholds(monkeypatch, batch_variables=700)
    model = clone(model).fit(X, y)
    assert_same_optimum(model, general)
    assert_allclose(scores(model, X), scores(general, X), atol=1e-2)
    assert certify(model, X, y).status == "optimal"


@pytest.mark.parametrize("model", [SVC(), NuSVC(nu=0.3), NuSVR(), OneClassSVM()], ids=str)
@pytest.mark.parametrize("shape", [(250, 2), (1100, 30)], ids=str)
@pytest.mark.parametrize("kernel", ["precomputed", rbf_kernel])
def test_a_batch_reads_given_kernel_values(model, shape, kernel, monkeypatch):
    X, y = blobs(*shape)
    expected = clone(model).set_params(gamma="auto").fit(X, y)
    monkeypatch.setattr(CpuBackendFactory, "load", None)
    given = rbf_kernel(X) if kernel == "precomputed" else X
    model = clone(model).set_params(kernel=kernel).fit(given, y)
    assert model.certificate_.status == "stationary"
    assert_allclose(scores(model, given[:50]), scores(expected, X[:50]), atol=1e-2)


@pytest.fixture
def exact_folds(monkeypatch):
    """Where a rough fold stops depends on the solver's path, and so on the last bits."""
    for name in ("_FOLD_VIOLATION", "_FRACTION_OF_SPREAD"):
        monkeypatch.setattr(held_out, name, 1e-5 * getattr(held_out, name))


@pytest.mark.parametrize("model", [SVR(), NuSVR(), OneClassSVM()], ids=repr)
def test_a_matrix_read_in_place_gives_the_bits_of_one_that_is_copied(model):
    X, y = task("SVR", 203)
    wider = np.full((203, 210), np.nan)
    wider[:, :203] = gram = rbf_kernel(X)
    model = clone(model).set_params(kernel="precomputed")
    assert_array_equal(
        model.fit(gram, y).dual_coef_, clone(model).fit(wider[:, :203], y).dual_coef_
    )


@pytest.mark.parametrize(("noise", "is_whole"), [(0.0, False), (1.0, True)])
def test_a_regression_computes_its_whole_matrix_only_if_it_needs_most(noise, is_whole):
    random = np.random.default_rng(0)
    X = random.uniform(-1, 1, size=(301, 2))
    y = X[:, 0] + noise * random.normal(size=301)
    model = SVR().fit(X, y)
    assert (model_of(model).diagnostics.profile.kernel_values > 301**2) == is_whole
    assert certify(model, X, y).status == "optimal"


@pytest.mark.parametrize("model", [OneClassSVM(), SVDD(kernel="laplacian")], ids=repr)
def test_a_detector_starts_on_outlying_rows(model, monkeypatch):
    X = np.random.default_rng(0).normal(size=(300, 6))
    ranked = clone(model).fit(X)
    monkeypatch.setattr(plan, "_LEAST_RANKED", np.inf)
    plain = clone(model).fit(X)
    assert (ranked.plan_.start, plain.plan_.start) == ("outlying rows", "zero")
    assert ranked.n_iter_ < plain.n_iter_
    assert certify(ranked, X).status == "optimal"


@pytest.mark.usefixtures("exact_folds")
def test_a_nu_batch_is_calibrated_as_single_pairs_are(monkeypatch):
    X, y = blobs(240, 6)
    model = NuSVC(nu=0.4, probability="calibrated", random_state=0, tol=1e-8)
    general = general_fit(model, X, y, monkeypatch)
    monkeypatch.setattr(CpuBackendFactory, "load", None)
    assert_allclose(model.fit(X, y).predict_proba(X), general.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("model", [NuSVC(nu=0.3), NuSVR(), OneClassSVM()], ids=str)
def test_a_warm_nu_batch_keeps_its_own_sums(model, monkeypatch):
    X, y = blobs(150, 5)
    monkeypatch.setattr(CpuBackendFactory, "load", None)
    warm = clone(model).set_params(warm_start=True).fit(X, y)
    assert np.max(warm.fit(X, y).n_iter_) == 0
    cold = clone(model).set_params(nu=0.6).fit(X, y)
    assert_same_optimum(warm.set_params(nu=0.6).fit(X, y), cold)


@pytest.mark.usefixtures("exact_folds")
@pytest.mark.parametrize("probability", [True, "calibrated"])
@pytest.mark.parametrize("C", [0.01, 1])
def test_a_batch_is_calibrated_as_single_pairs_are(probability, C, monkeypatch):
    X, y = uneven_classes()
    model = SVC(C=C, probability=probability, random_state=0, tol=1e-8)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        general = general_fit(model, X, y, monkeypatch)
        monkeypatch.setattr(CpuBackendFactory, "load", None)
        model.fit(X, y)
    assert_allclose(model.predict_proba(X), general.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("kernel", ["linear", "sigmoid"])
def test_pairs_with_no_margin_get_their_fallback_in_the_batch(kernel, monkeypatch):
    random = np.random.default_rng(0)
    y, weight = np.arange(240) % 6, random.uniform(0.5, 2, 240)
    X = random.normal(size=(6, 4))[y] + random.normal(size=(240, 4))
    model = NuSVC(nu=0.05, kernel=kernel, decision_function_shape="ovo", probability="calibrated")
    monkeypatch.setattr(CpuBackendFactory, "load", None)
    with pytest.warns(ConvergenceWarning, match="margin is zero"):
        model.fit(X, y, sample_weight=weight)
    assert np.isfinite(model.predict_proba(X)).all()
    parts, values, gains = model.certificate_.parts, model.decision_function(X).T, []
    for part, f, first, second in zip(parts, values, *np.triu_indices(6, 1), strict=True):
        if part.status == "stalled":
            sign = 1.0 * (y == first) - (y == second)
            # The least hinge loss of t f + b, for t ≥ 0, is a linear program.
            own, margins = sign != 0, np.c_[sign * f, sign]
            best = linprog(
                np.r_[0, 0, weight[own]],
                A_ub=-np.c_[margins[own], np.eye(own.sum())],
                b_ub=-np.ones(own.sum()),
                bounds=[(0, None), (None, None)] + [(0, None)] * own.sum(),
            )
            loss = weight[own] @ (1 - sign * f)[own].clip(0)
            assert loss == pytest.approx(best.fun, rel=1e-6)
            gains.append(2 * min(weight[sign > 0].sum(), weight[sign < 0].sum()) - loss)
    assert min(gains) > -1e-9
    assert (max(gains) > 1) == (kernel == "sigmoid")


def test_a_problem_that_a_batch_cannot_finish_takes_the_general_path(monkeypatch):
    X, y = uneven_classes()
    expected = SVC(C=10).fit(X, y)
    use_thresholds(monkeypatch, batch_work=4000)
    load, loaded = CpuBackendFactory.load, []
    monkeypatch.setattr(CpuBackendFactory, "load", lambda *given: loaded.append(1) or load(*given))
    assert_same_optimum(SVC(C=10).fit(X, y), expected)
    assert 0 < len(loaded) < 36


def test_a_batch_begins_no_problem_once_time_is_up(monkeypatch):
    looks = iter(range(10**6))
    use_thresholds(monkeypatch, batch_seconds=0.0)
    monkeypatch.setattr(Control, "out_of_time", lambda self: next(looks) >= 5)
    with pytest.warns(ConvergenceWarning, match="took no step"):
        model = SVC(max_time=1, n_jobs=1, probability="calibrated").fit(*blobs(160, 8))
    statuses = [part.status for part in model.certificate_.parts]
    assert statuses == ["optimal"] * 5 + ["time_limit"] * 23


def test_a_warm_batch_starts_each_pair_from_its_own_labels(monkeypatch):
    X, y = blobs(240, 12)
    monkeypatch.setattr(CpuBackendFactory, "load", None)
    model = SVC(gamma=0.3, warm_start=True).fit(X, y)
    cold_steps = model.n_iter_.min()
    # Rows of class 3 leave with their weight, so every later pair has another number.
    model.fit(X, y, sample_weight=y != 3)
    assert model.n_iter_.max() <= 2 < cold_steps
    assert_same_optimum(model, SVC(gamma=0.3).fit(X, y, sample_weight=y != 3))


@pytest.mark.parametrize("name", ["SVC", "SVR"])
def test_a_path_keeps_a_solution_that_no_bound_holds_and_still_bounds_its_primal(name):
    # Too many variables are free for the final exact solve, so the rows have small losses.
    X, y = task(name, 380, 8)
    model = {"SVC": SVC, "SVR": SVR}[name](gamma=3, tol=1e-4)
    first, second = regularization_path(model, X, y, Cs=[20, 22]).models
    assert np.max(second.n_iter_) == 0
    assert_array_equal(second.dual_coef_, first.dual_coef_)
    f, beta = scores(second, X).ravel(), second.dual_coef_[0]
    slack = 1 - (2 * y - 1) * f if name == "SVC" else np.abs(y - f) - 0.1
    primal = (
        beta @ rbf_kernel(second.support_vectors_, gamma=3) @ beta / 2 + 22 * slack.clip(0).sum()
    )
    assert first.certificate_.primal_objective < primal <= second.certificate_.primal_objective


def test_the_parts_of_a_certificate_survive_a_pickle():
    certificate = SVC().fit(*blobs(60, 4)).certificate_
    copied = pickle.loads(pickle.dumps(certificate))
    assert len(copied.parts) == 6
    assert copied == certificate
    assert sum(part.dual_objective for part in copied.parts) == pytest.approx(copied.dual_objective)


def linear_data(model, shape):
    X, y = (
        blobs(shape[0], 4, shape[1], spread=2)
        if isinstance(model, LinearSVC)
        else task("SVR", *shape)
    )
    return X / np.sqrt(shape[1]) + 0.1, y


LINEAR_MODELS = [
    LinearSVC(C=10, class_weight={0: 3}),
    LinearSVC(loss="hinge", fit_intercept=False),
    LinearSVR(epsilon=0.1),
    LinearSVR(loss="squared_epsilon_insensitive", epsilon=0.2),
]


@pytest.mark.parametrize("model", LINEAR_MODELS, ids=str)
@pytest.mark.parametrize("shape", [(300, 5), (400, 70), (60, 300)], ids=str)
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_small_linear_problems_find_the_same_optimum(model, shape, form, monkeypatch):
    X, y = linear_data(model, shape)
    general = general_fit(model, form(X), y, monkeypatch)
    monkeypatch.setattr(fit, "solve_problem", None)
    model = clone(model).fit(form(X), y)
    assert_same_optimum(model, general)
    assert_allclose(scores(model, X), scores(general, X), atol=1e-2)


@pytest.mark.parametrize(
    "model", [SVC(probability="calibrated", random_state=0), NuSVC(), LinearSVC()]
)
def test_same_bits_for_any_n_jobs(model):
    X, y = blobs(600, 20, features=30, spread=4)
    answers = [scores(clone(model).set_params(n_jobs=n).fit(X, y), X) for n in (1, 2, 5)]
    assert_array_equal(answers[0], answers[1])
    assert_array_equal(answers[0], answers[2])


@pytest.mark.parametrize("value", [0.1, 0.37, 0.9])
def test_the_roundings_of_repeated_rows_do_not_add_up(value):
    size, policy = 1500, Policy(2**27)
    kernel = factory_for(Precomputed(), np.full((size, size), value), "cpu", policy, 1).rows
    batch = ProblemBatch.single(duals.one_class(np.arange(size), np.ones(size), nu=1.0))
    solver = BatchedSolver(kernel, policy, 1)
    _, _, residual, _ = solver.solve(batch, Control(1e-3), valid_kernel=True, shifted=False)
    assert_allclose(residual, -size * value, rtol=3e-16)
