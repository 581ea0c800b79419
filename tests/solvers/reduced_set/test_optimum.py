"""Models on few centers, against a QP solver on the kernel that their centers leave."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

import maxmargin
from maxmargin import SVC, SVR, ApproximateSVC, ApproximateSVR, certify, kernels
from maxmargin.kernels import Laplacian
from maxmargin.solvers.reduced_set import newton, shard
from maxmargin.training import reduced_set_fit
from tests import oracle
from tests.problems import blobs, scores, task, use_thresholds
from tests.stress import false_bounds

KERNELS = [
    kernels.RBF(0.3),
    kernels.RBF(8.0),
    kernels.RBF(0.005),
    kernels.Linear(),
    kernels.Polynomial(2, 0.5, 1.0),
    kernels.Laplacian(0.3),
    kernels.Matern(1.5) + 0.1 * kernels.Linear(),
    kernels.FromFunction(lambda A, B: (1 + oracle.dense(A @ B.T)) ** 2, valid=True),
]


@pytest.fixture(params=["exactly", "by sets", "by Newton"])
def method(request, monkeypatch):
    """Sends a small problem each of the ways that large ones go."""
    if request.param != "exactly":
        use_thresholds(monkeypatch, largest_exact_on_centers=16)
        monkeypatch.setattr(shard, "_MOST_ROWS", 64)
    if request.param == "by Newton":
        monkeypatch.setattr(newton, "FEW_SUPPORT_VECTORS", -1)


def objective(model, kernel, X, y, weight):
    """From the model's attributes, by the definition."""
    c, centers = oracle.dense(model.dual_coef_)[0], model.support_vectors_
    f = kernel(X, centers) @ c + model.intercept_[0]
    if hasattr(model, "classes_"):
        losses = np.maximum(1 - np.where(y == y.max(), f, -f), 0)
    else:
        losses = np.maximum(np.abs(y - f) - model.epsilon, 0)
    return c @ kernel(centers) @ c / 2 + model.C * weight @ losses


def drawn(seed):
    random = np.random.default_rng(seed)
    name, kernel = ("SVC", "SVR")[seed % 2], KERNELS[seed // 2 % len(KERNELS)]
    X, y = task(name, 150, features=3, seed=seed)
    weight = random.choice([0, 0.5, 1, 3], len(y)) if seed % 3 else np.ones(len(y))
    X = sp.csr_array(X * (random.random(X.shape) < 0.7)) if seed % 5 == 0 else X
    settings = {"kernel": kernel, "C": 10 ** random.uniform(-1.5, 1.5), "random_state": seed}
    model = getattr(maxmargin, f"Approximate{name}")(n_centers=random.integers(1, 16), **settings)
    return name, model.fit(X, y, weight), X, y, weight


def optimum(name, model, K, y, weight):
    found = oracle.solve(oracle.dual_of(name, model.get_params(), K, y, weight), K)
    assert found.solved
    return found.objective


@pytest.mark.usefixtures("method")
@pytest.mark.parametrize("seed", range(16))
def test_the_certificate_brackets_the_best_function_in_the_span(seed):
    name, model, X, y, weight = drawn(seed)
    root = np.linalg.cholesky(model.kernel(model.support_vectors_))
    coordinates = np.linalg.solve(root, model.kernel(model.support_vectors_, X))
    best, found = optimum(name, model, coordinates.T @ coordinates, y, weight), model.certificate_
    assert found.status == "approximate"
    assert found.relative_gap <= model.tol
    assert found.dual_objective <= best * (1 + 1e-6)
    assert best <= found.primal_objective * (1 + 1e-6)
    assert found.primal_objective == pytest.approx(objective(model, model.kernel, X, y, weight))


@pytest.mark.parametrize("seed", range(100, 132))
def test_the_exact_optimum_lies_within_the_bounds_of_certify(seed):
    name, model, X, y, weight = drawn(seed)
    best, found = optimum(name, model, model.kernel(X), y, weight), certify(model, X, y, weight)
    assert found.status == "approximate"
    assert best * (1 - 1e-2) <= found.dual_objective <= best * (1 + 1e-8)
    assert best <= found.primal_objective * (1 + 1e-8)
    assert found.primal_objective == pytest.approx(objective(model, model.kernel, X, y, weight))


@pytest.mark.usefixtures("method")
@pytest.mark.parametrize("kernel", KERNELS[:6], ids=repr)
@pytest.mark.parametrize(("exact", "approximate"), [(SVC, ApproximateSVC), (SVR, ApproximateSVR)])
def test_with_every_row_a_center_it_is_the_exact_svm(exact, approximate, kernel):
    X, y = task(exact.__name__, 120)
    best = exact(kernel=kernel, C=3, tol=1e-8).fit(X, y).certificate_.primal_objective
    found = approximate(kernel=kernel, C=3, n_centers=120).fit(X, y).certificate_
    assert best * (1 - 1e-7) <= found.primal_objective <= best * (1 + 1e-3)


def test_each_pair_of_classes_is_the_exact_one_in_the_order_of_svc():
    (X, y), settings = blobs(120, 4), {"decision_function_shape": "ovo", "tol": 1e-7}
    settings["class_weight"] = {0: 3.0}
    exact, model = SVC(**settings).fit(X, y), ApproximateSVC(**settings).fit(X, y)
    assert model.dual_coef_.shape == (6, 120)
    assert_allclose(model.decision_function(X), exact.decision_function(X), atol=1e-4)
    assert len(certify(model, X, y).parts) == 6


@pytest.mark.parametrize("probability", [False, "calibrated"])
def test_many_classes_at_one_go_are_as_pair_by_pair(probability, monkeypatch):
    X, y = blobs(900, 6, spread=2)
    weight = np.random.default_rng(0).choice([0, 1, 2], len(y))
    model = ApproximateSVC(n_centers=40, probability=probability, random_state=0, tol=1e-5)
    output = "predict_proba" if probability else "decision_function"
    found = getattr(model.set_params(decision_function_shape="ovo").fit(X, y, weight), output)(X)
    assert model.certificate_.status == "approximate"
    use_thresholds(monkeypatch, least_batch_on_centers=100)
    expected = getattr(model.fit(X, y, weight), output)(X)
    assert np.abs(found - expected).mean() < (0.005 if probability else 1e-4)


@pytest.mark.parametrize(
    ("estimator", "settings"), [(ApproximateSVC, {"smoothing": 0.5}), (ApproximateSVR, {})]
)
def test_bounds_of_many_problems_at_once_are_as_one_by_one(estimator, settings, monkeypatch):
    monkeypatch.setattr(reduced_set_fit, "_VARIABLES_AT_ONCE", 400)
    X, y = blobs(180, 6, spread=2)
    y = y if estimator is ApproximateSVC else np.sin(np.c_[X, 2 * X]) + 100
    weight = np.random.default_rng(0).choice([0, 1, 2], len(y))
    model = estimator(n_centers=15, random_state=0, tol=1e-7, **settings)
    together = model.fit(X, y, weight).certificate_
    assert (model.plan_.method, together.status) == ("batched SMO on centers", "approximate")
    use_thresholds(monkeypatch, least_batch_on_centers=100)
    for own, alone in zip(together.parts, model.fit(X, y, weight).certificate_.parts, strict=True):
        assert own.dual_objective <= alone.primal_objective <= own.dual_objective * (1 + 3e-7)
        assert alone.dual_objective <= own.primal_objective


@pytest.mark.parametrize("form", [np.array, sp.csr_array])
def test_rows_near_a_lone_huge_center_count_in_the_rounding(form):
    random, gamma = np.random.default_rng(0), np.array([2.5, 0.35])
    X, y = 1e12 + random.normal(size=(30, 2)), random.normal(size=30)
    model = ApproximateSVR(n_centers=1, kernel=Laplacian(gamma=gamma), C=500, random_state=0)
    found = model.set_params(tol=0.05).fit(form(X), y).certificate_
    center, c = oracle.dense(model.support_vectors_), model.dual_coef_[0, 0]
    errors = y - c * np.exp(-abs(X - center) @ gamma) - model.intercept_
    objective = c * c / 2 + 500 * np.maximum(abs(errors) - 0.1, 0).sum()
    assert found.dual_objective <= objective <= found.primal_objective


def test_a_code_for_missing_values_does_not_loosen_the_bounds():
    X, y = blobs(200)
    X[::5, 1] = 1e30
    kernel = Laplacian(gamma=[0.3, 0.1, 0.2, 0.1])
    model = ApproximateSVC(n_centers=30, kernel=kernel, random_state=0).fit(X, y)
    assert model.support_vectors_.max() == 1e30
    assert model.certificate_.status == "approximate"


def test_too_many_coefficients_are_refused_at_once():
    with pytest.raises(ValueError, match="499,500 class pairs"):
        ApproximateSVC().fit(*blobs(3000, 1000))


def test_several_targets_far_from_zero():
    X, y = task("SVR", 100)
    Y = np.c_[y + 1e7, -y]
    found = ApproximateSVR(tol=1e-6).fit(X, Y).predict(X)
    assert_allclose(found, SVR(tol=1e-7).fit(X, Y).predict(X), rtol=0, atol=1e-4)


@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_a_fill_value_among_the_targets_does_not_pass_for_convergence(noise):
    X, _ = blobs(8000, features=2)
    y = np.sin(X[:, 0]) + noise * np.random.default_rng(0).normal(size=len(X))
    model = ApproximateSVR(n_centers=30, random_state=0)
    clean = model.fit(X, np.r_[20, y[1:]]).predict(X)
    assert np.abs(model.fit(X, np.r_[9.97e36, y[1:]]).predict(X) - clean).mean() < 0.01


@pytest.mark.parametrize("seed", range(40))
def test_no_bound_is_false_on_hostile_data(seed):
    assert false_bounds.judge(seed)[1] is None


def test_the_zone_alone_balances_the_multipliers_of_a_large_problem(monkeypatch):
    outcomes, balance = [], newton.SmoothedNewton._balance
    monkeypatch.setattr(
        newton.SmoothedNewton,
        "_balance",
        lambda *given: outcomes.append(balance(*given)) or outcomes[-1],
    )
    X, y = blobs(60_000, spread=0.5)
    loose, tight = (
        ApproximateSVC(n_centers=30, random_state=0, tol=tol).fit(X, y) for tol in (1e-3, 1e-6)
    )
    assert outcomes[0]
    assert loose.certificate_.dual_objective <= tight.certificate_.primal_objective
    found = objective(loose, kernels.RBF(loose._gamma), X, y, np.ones(len(y)))
    assert loose.certificate_.primal_objective == pytest.approx(found, rel=1e-9)


@pytest.mark.parametrize("spread", [0.7, 6.0])
@pytest.mark.parametrize("classes", [2, 4])
def test_the_threads_change_no_bit(classes, spread):
    X, y = blobs(20_000, classes, spread=spread)
    one, two = (
        ApproximateSVC(n_centers=40, probability="calibrated", random_state=0, n_jobs=jobs)
        .fit(X, y)
        .predict_proba(X[:50])
        for jobs in (1, 2)
    )
    assert_array_equal(one, two)


@pytest.mark.parametrize(("rows", "centers"), [(600, 300), (6000, 400), (90_000, 30)])
def test_probabilities_match_how_often_a_rare_class_occurs(rows, centers):
    random = np.random.default_rng(0)
    X = random.normal(size=(rows + 20_000, 2))
    chance = 1 / (1 + np.exp(3 - 4 * X[:, 0]))
    y = random.random(len(X)) < chance
    model = ApproximateSVC(n_centers=centers, probability="calibrated", gamma=0.3, random_state=0)
    found = model.fit(X[:rows], y[:rows]).predict_proba(X[rows:])[:, 1]
    assert found.mean() == pytest.approx(chance[rows:].mean(), abs=0.025)
    assert np.abs(found - chance[rows:]).mean() < 0.07


@pytest.mark.usefixtures("method")
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_rows_that_are_all_alike_give_a_constant(kernel):
    X, y = np.zeros((200, 2)), np.arange(200) % 4 == 0
    model = ApproximateSVC(kernel=kernel, n_centers=5).fit(X, y)
    assert_allclose(scores(model, X), -1, atol=2e-3)


@pytest.mark.parametrize("limit", [{"max_iter": 1}, {"max_iter": 0}, {"max_time": 1e-9}])
def test_a_limit_is_reported(limit):
    X, y = blobs(5000)
    with pytest.warns(ConvergenceWarning, match=next(iter(limit))):
        model = ApproximateSVC(n_centers=20, **limit).fit(X, y)
    assert model.certificate_.status == ("time_limit" if "max_time" in limit else "iteration_limit")
    assert model.predict(X).shape == y.shape


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"C": np.inf}, "finite C"),
        ({"kernel": "precomputed"}, "no precomputed"),
        ({"kernel": "sigmoid", "gamma": 1.0}, "not positive semidefinite"),
        ({"n_centers": 0}, "at least 1"),
        ({"n_centers": 17_000}, "the limit is 16,384"),
    ],
)
def test_what_it_cannot_do_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        ApproximateSVC(**settings).fit(*blobs(18_000))


def test_strings_are_refused():
    with pytest.raises(ValueError, match="not strings"):
        ApproximateSVC(kernel=kernels.Spectrum()).fit(["abcd", "bcde"], [0, 1])


def test_the_plots_take_it_or_say_why_not():
    pytest.importorskip("matplotlib").use("Agg")
    X, y = blobs(features=2)
    model = ApproximateSVC(n_centers=10).fit(X, y)
    assert maxmargin.plots.plot_boundary(model, X, y).has_data()
    with pytest.raises(TypeError, match="exact solver"):
        maxmargin.plots.plot_convergence(model, X, y)


def test_it_has_no_multipliers_and_names_no_rows():
    model = ApproximateSVC(n_centers=10).fit(*blobs())
    assert not any(hasattr(model, name) for name in ("alpha_", "mu_", "support_"))
    assert_allclose(model.explain(blobs()[0]).score, model.decision_function(blobs()[0]))


@parametrize_with_checks([ApproximateSVC(), ApproximateSVR()])
def test_estimator_checks(estimator, check):
    check(estimator)
