"""Threads, processes, limits and interruption."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import maxmargin
from maxmargin import SVC, _native
from maxmargin._threads import thread_count
from maxmargin.optim.control import Control
from tests import oracle
from tests.problems import KERNEL_ESTIMATORS, blobs, scores, task


@pytest.mark.parametrize(
    ("name", "params", "shape"),
    [
        ("SVC", {}, (3000, 2, 8)),
        ("SVC", {"gamma": 30.0}, (5000, 2, 2)),
        ("SVC", {"probability": True, "random_state": 0}, (3300, 3, 120)),
        ("SVC", {"C": 10}, (1000, 5, 120)),
        ("SVC", {"kernel": "linear", "C": 0.1}, (3000, 2, 8)),
        ("NuSVR", {}, (1500, 2, 8)),
    ],
    ids=[
        "blocks",
        "skipped tiles",
        "pairs and cache",
        "class cache",
        "linear",
        "two groups",
    ],
)
def test_any_n_jobs_gives_the_same_bits(name, params, shape):
    X, y = blobs(*shape)
    one, three = (getattr(maxmargin, name)(**params, n_jobs=n).fit(X, y) for n in (1, 3))
    assert one.certificate_ == three.certificate_
    assert_array_equal(one.dual_coef_, three.dual_coef_)
    assert_array_equal(scores(one, X), scores(three, X))
    assert_array_equal(getattr(one, "probA_", 0), getattr(three, "probA_", 0))


FIT_AND_PRINT = """
import json, maxmargin, numpy as np
from maxmargin._native import INSTRUCTION_SET
X = np.random.default_rng(0).normal(size=(2500, 40))
y = X[:, 0] * X[:, 1] > 0
fits = [maxmargin.SVC().fit(X[:, :7], y), maxmargin.SVC().fit((8 * X).round(), y),
        maxmargin.SVR(kernel="poly").fit(X[:300] * (X[:300] > 1), y[:300]),
        maxmargin.LinearSVC().fit(X, y)]
bounds = [(fit.certificate_.dual_objective, fit.certificate_.primal_objective) for fit in fits]
print(json.dumps([INSTRUCTION_SET, [fit.certificate_.status for fit in fits], bounds]))
"""


def run_with(instruction_set):
    environment = {**os.environ, "MAXMARGIN_SIMD": instruction_set}
    command = [sys.executable, "-c", FIT_AND_PRINT]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def test_instruction_sets_agree_within_their_gaps():
    results = [json.loads(run_with(name).stdout) for name in _native.SUPPORTED]
    assert [name for name, _, _ in results] == _native.SUPPORTED
    assert {status for _, statuses, _ in results for status in statuses} == {"optimal"}
    dual, primal = np.array([bounds for _, _, bounds in results]).T
    assert (dual.max(axis=1) <= primal.min(axis=1)).all()


def test_unknown_instruction_set_is_refused():
    assert "set it to one of" in run_with("mmx").stderr


def test_omp_num_threads_caps_the_default(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert (thread_count(None), thread_count(2)) == (1, 2)
    monkeypatch.setenv("OMP_NUM_THREADS", "100000")
    assert thread_count(None) == thread_count(-1) <= os.cpu_count()


def test_in_a_parallel_grid_search():
    X, y = blobs(200, classes=3)
    pipeline, grid = make_pipeline(StandardScaler(), SVC()), {"svc__C": [0.1, 10]}
    serial, parallel = (GridSearchCV(pipeline, grid, n_jobs=n).fit(X, y) for n in (1, 2))
    assert_array_equal(*(search.cv_results_["mean_test_score"] for search in (serial, parallel)))


def fitted_scores(_=None):
    X, y = blobs(2500)
    return SVC(n_jobs=2).fit(X, y).decision_function(X)


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")
def test_in_a_forked_child():
    expected = fitted_scores()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(fitted_scores).get(timeout=120), expected)


def test_from_several_threads():
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(fitted_scores, range(3)):
            assert_array_equal(result, fitted_scores())


@pytest.mark.parametrize("name", KERNEL_ESTIMATORS)
@pytest.mark.parametrize("n", [150, 2500])
@pytest.mark.parametrize(
    ("limit", "status"), [({"max_iter": 7}, "iteration_limit"), ({"max_time": 1e-9}, "time_limit")]
)
def test_a_limit_gives_a_model_and_a_true_certificate(name, n, limit, status):
    X, y = task(name, n=n)
    with pytest.warns(ConvergenceWarning, match=f"{next(iter(limit))}.*KKT violation of"):
        model = getattr(maxmargin, name)(gamma=0.5, **limit).fit(X, y)
    found = model.certificate_
    assert (found.status, model.fit_status_) == (status, 1)
    assert np.max(model.n_iter_) <= limit.get("max_iter", 0)
    assert np.isfinite(scores(model, X)).all()
    optimum = getattr(maxmargin, name)(gamma=0.5).fit(X, y).certificate_
    assert found.dual_objective <= optimum.primal_objective
    assert found.primal_objective >= optimum.dual_objective
    if name != "NuSVC":  # its violation is infinite until there is a margin
        K, beta = oracle.gram({"gamma": 0.5}, X, X), oracle.signed_coefficients(model, n)
        assert oracle.kkt_violation(name, {}, K, y, np.ones(n), beta) <= found.kkt_violation + 1e-9


@pytest.mark.parametrize("classes", [2, 4])
def test_ctrl_c_leaves_the_estimator_as_it_was(classes, monkeypatch):
    model = SVC(n_jobs=2).fit(*blobs(features=3))
    before, rounds = dict(vars(model)), []

    def interrupt(*_):
        rounds.append(None)
        if len(rounds) == 3:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(Control, "report", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(*blobs(20_000, classes, features=20))
    assert vars(model).keys() == before.keys()
    assert all(getattr(model, name) is value for name, value in before.items())


def test_verbose_shows_the_violation(capsys):
    SVC().fit(*blobs())
    assert capsys.readouterr() == ("", "")
    SVC(verbose=True).fit(*blobs())
    assert "100%" in (shown := capsys.readouterr().err)
    assert "KKT violation" in shown
