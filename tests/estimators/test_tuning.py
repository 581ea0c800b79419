import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.datasets import load_svmlight_files, make_blobs, make_classification, make_friedman1
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, ShuffleSplit
from sklearn.preprocessing import MinMaxScaler
from sklearn.utils.estimator_checks import check_estimator

from maxmargin import SVC, SVCCV, SVR, SVRCV
from maxmargin.estimators.search import cross_validation
from maxmargin.optim.control import Control
from maxmargin.training.cross_validation import Continuation
from tests.problems import force_blocks

SVMGUIDE = Path(__file__).parents[3] / "shared" / "data" / "text" / "svmguide1"
WEIGHT = np.random.default_rng(0).integers(0, 4, 120).astype(float)


def labeled(classes=2, rows=120, features=6):
    return make_classification(
        rows, features, n_informative=4, n_classes=classes, flip_y=0.1, random_state=0
    )


def targets(rows=120):
    return make_friedman1(rows, 5, noise=1, random_state=0)


def assert_matches_cold_search(search, X, y, atol=1e-6, **fit_params):
    params, base = search.get_params(), SVC if isinstance(search, SVCCV) else SVR
    grid = {
        name: params[f"{name}s"] for name in ("C", "epsilon", "gamma") if params.get(f"{name}s")
    }
    estimator = base(**{name: params[name] for name in base().get_params() if name in params})
    cold = GridSearchCV(estimator, grid, cv=search.cv, scoring=search.scoring, error_score="raise")
    expected = cold.fit(X, y, **fit_params).cv_results_
    results = search.fit(X, y, **fit_params).cv_results_
    assert list(results) == [*expected, "status"]
    assert results["params"] == expected["params"]
    assert set(results["status"]) <= {"optimal", "stationary"}
    for key in expected:
        if key.endswith("test_score") and not key.startswith("rank"):
            np.testing.assert_allclose(results[key], expected[key], atol=atol)
    assert search.best_score_ == pytest.approx(cold.best_score_, abs=atol)
    return cold


def mean_score(model, X, y, sample_weight=None):
    """Tells models apart far more finely than accuracy does."""
    return np.average(np.abs(model.decision_function(X)), axis=0, weights=sample_weight).mean()


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("scoring", [None, "f1_macro", mean_score])
def test_cells_match_cold_fits_with_weights_settled_for_each_fold(classes, scoring):
    search = SVCCV(Cs=[5, 0.5], gammas=[0.1, "scale"], class_weight="balanced", cv=3, tol=1e-9)
    X, y = labeled(classes)
    search.set_params(scoring=scoring)
    cold = assert_matches_cold_search(search, X, np.array(list("cab"))[y], sample_weight=WEIGHT)
    assert search.best_params_ == cold.best_params_
    np.testing.assert_array_equal(search.decision_function(X), cold.decision_function(X))
    np.testing.assert_array_equal(search.support_, cold.best_estimator_.support_)


@pytest.mark.parametrize(
    "params",
    [
        {"kernel": "linear"},
        {"gammas": [0.1], "cache_size": 1e-3},
        {
            "gammas": [0.1],
            "scoring": "roc_auc",
            "cv": ShuffleSplit(2, train_size=0.5, random_state=0),
        },
        {"gammas": [0.1], "cv": [(np.arange(150) % 90, np.arange(60, 120))]},
    ],
    ids=["linear", "no memory", "rows left over", "repeated rows"],
)
def test_other_kernels_and_folds(params):
    search = SVCCV(Cs=[0.3, 3, 30], cv=3, tol=1e-9, scoring=mean_score).set_params(**params)
    assert_matches_cold_search(search, *labeled())


def test_sparse_precomputed_and_groups():
    X, y = labeled()
    search = SVCCV(Cs=[0.3, 3], gammas=[0.1], cv=GroupKFold(3), tol=1e-9, scoring=mean_score)
    groups = np.arange(len(y)) % 7
    assert_matches_cold_search(search, sp.csr_matrix(X), y, groups=groups)
    search.set_params(kernel="precomputed", gammas=None)
    assert_matches_cold_search(search, rbf_kernel(X), y, groups=groups)


def test_probabilities_can_be_scored():
    search = SVCCV(Cs=[0.3, 3], gammas=[0.1], cv=3, scoring="neg_log_loss", random_state=0)
    with pytest.raises(ValueError, match="probability=True"):
        search.fit(*labeled())
    # Calibration solves its own folds roughly, so the start leaves a trace.
    assert_matches_cold_search(search.set_params(probability=True), *labeled(), atol=0.01)


def test_many_small_pairs_are_batched_and_match_cold_fits(monkeypatch):
    monkeypatch.delattr(Continuation, "_path")
    X, y = make_blobs(160, 4, centers=8, cluster_std=4, random_state=0)
    search = SVCCV(Cs=[0.3, 3, 30], gammas=[0.02], cv=2, tol=1e-9, scoring=mean_score)
    assert_matches_cold_search(search, X, y)


@pytest.mark.parametrize("options", [{}, {"class_weight": "balanced", "break_ties": True}])
def test_many_small_pairs_are_scored_without_a_model(options, monkeypatch):
    monkeypatch.delattr(Continuation, "model")
    X, y = make_blobs(170, 4, centers=8, cluster_std=4, random_state=0)
    search = SVCCV(Cs=[0.3, 3, 30], gammas=[0.02], cv=3, tol=1e-9, **options)
    assert_matches_cold_search(search, X, y)


@pytest.mark.parametrize("several", [False, True])
def test_regression_cells_match_cold_fits(several):
    X, y = targets()
    search = SVRCV(Cs=[1, 30], gammas=[0.5, 2], epsilons=[1, 0], cv=3, tol=1e-9)
    assert_matches_cold_search(search, X, np.c_[y, 1e3 - y] if several else y)


def test_problems_of_many_blocks_match_cold_fits_and_score_from_their_residuals(monkeypatch):
    found, original = [], Continuation.scores

    def scores(self, rows):
        found.append(original(self, rows))
        return found[-1]

    monkeypatch.setattr(Continuation, "scores", scores)
    search = SVRCV(
        Cs=[0.1, 0.3, 10, 30], gammas=[1], epsilons=[1], cv=list(KFold().split(range(2700)))[:2]
    )
    assert_matches_cold_search(search, *targets(2700), atol=1e-4)
    assert len(found) == 8
    assert all(each is not None for each in found)


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("gamma", [0.1, "scale"])
def test_joint_folds_match_cold_fits(gamma, cache, monkeypatch):
    force_blocks(monkeypatch, cache=cache)
    shared = {"Cs": [0.1, 0.3, 20, 1000], "gammas": [gamma], "cv": 3, "tol": 1e-8}
    shared["cache_size"] = 0.02  # too little for the whole matrix
    search = SVCCV(scoring=mean_score, class_weight="balanced", **shared)
    assert_matches_cold_search(search, *labeled(3), sample_weight=WEIGHT)
    X, y = targets()
    assert_matches_cold_search(SVRCV(epsilons=[0, 1], **shared), X, np.c_[y, 1e3 - y])


@pytest.mark.parametrize("is_joint", [False, True])
@pytest.mark.parametrize("search", [SVCCV(), SVRCV(epsilons=[0.1])], ids=repr)
def test_a_held_out_label_cannot_reach_its_fold(search, is_joint, monkeypatch):
    if is_joint:
        force_blocks(monkeypatch)
    X, y = labeled()

    def decision_values(labels):
        values = []

        def keep(model, rows, _):
            values.append(getattr(model, "decision_function", model.predict)(rows))
            return 0.0

        search.set_params(Cs=[0.5, 5, 50], gammas=[0.2], cv=KFold(3), tol=1e-8, scoring=keep)
        search.fit(X, labels)
        return np.reshape(values, (3, 3, -1))

    before = decision_values(y)
    for row in (3, 50, 100):
        after = decision_values(np.where(np.arange(len(y)) == row, 1 - y, y))
        change = np.abs(after - before).max(axis=(0, 2))
        assert change[row // 40] <= 1e-4
        assert change.max() > 1e-2


def test_results_do_not_depend_on_the_threads():
    X, y = labeled(3, rows=900)
    search = SVCCV(Cs=[1, 10], gammas=[0.03, 0.1], cv=2, scoring=mean_score)
    one, two = (search.set_params(n_jobs=n).fit(X, y).cv_results_ for n in (1, 2))
    np.testing.assert_array_equal(one["mean_test_score"], two["mean_test_score"])


def test_the_default_ranges_follow_the_units_of_the_data():
    X, y = targets(40)
    plain = SVRCV(cv=2, epsilons=[0.5], tol=1e-7).fit(X, y)
    scaled = SVRCV(cv=2, epsilons=[32], tol=1e-7).fit(1024 * X + 5, 64 * y)
    assert scaled.best_params_["C"] == pytest.approx(64 * plain.best_params_["C"])
    assert scaled.best_params_["gamma"] == pytest.approx(plain.best_params_["gamma"] / 1024**2)


@pytest.mark.skipif(not SVMGUIDE.exists(), reason="needs the shared data sets")
def test_the_defaults_do_well_on_svmguide1():
    X, y, X_test, y_test = load_svmlight_files([SVMGUIDE, SVMGUIDE.with_suffix(".t")])
    scaler = MinMaxScaler((-1, 1))
    search = SVCCV().fit(scaler.fit_transform(X.toarray()), y)
    assert search.score(scaler.transform(X_test.toarray()), y_test) >= 0.967


def test_a_device_gives_the_same_cells():
    pytest.importorskip("torch")
    search = SVCCV(Cs=[0.3, 3], gammas=[0.1], cv=2, tol=1e-8, scoring=mean_score)
    for classes in (2, 3):
        cpu, device = (
            search.set_params(device=device).fit(*labeled(classes)).cv_results_
            for device in ("cpu", "torch-cpu")
        )
        np.testing.assert_allclose(device["mean_test_score"], cpu["mean_test_score"], atol=1e-6)


def test_a_cell_at_its_limit_is_marked_and_the_search_goes_on():
    with pytest.warns(ConvergenceWarning) as caught:
        search = SVCCV(Cs=[0.01, 1e3], gammas=[1e-2], cv=2, max_iter=60).fit(*labeled())
    assert "1 iteration_limit" in str(caught[0].message)
    assert search.cv_results_["status"].tolist() == ["optimal", "iteration_limit"]
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()


@pytest.mark.parametrize("cause", ["time", "interrupt"])
def test_finished_cells_are_kept(cause, monkeypatch):
    late = []
    monkeypatch.setattr(Control, "out_of_time", lambda self: bool(late) and self.deadline < np.inf)

    def scoring(model, X, y):
        if model.C == 3:
            if cause == "interrupt":
                raise KeyboardInterrupt
            late.append(True)
        return model.C

    search = SVCCV(Cs=[4, 3, 2, 1], gammas=[0.1], cv=2, scoring=scoring, max_time=1e3)
    with pytest.warns(ConvergenceWarning, match="2 unfinished"):
        search.fit(*labeled())
    np.testing.assert_array_equal(search.cv_results_["mean_test_score"], [np.nan, np.nan, 2, 1])
    assert search.best_estimator_.C == 2
    assert search.certificate_.status == "optimal"


def test_no_time_for_one_cell_leaves_the_estimator_unfitted():
    search = SVCCV(max_time=1e-9)
    with pytest.raises(TimeoutError, match="max_time"):
        search.fit(*labeled())
    assert vars(search) == search.get_params()


def test_the_bar_counts_cells(capsys):
    SVCCV(Cs=2, gammas=2, cv=2, verbose=True).fit(*labeled())
    assert "4/4" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"Cs": []}, "Cs is empty"),
        ({"Cs": 1.5}, "list of values"),
        ({"Cs": [1, np.inf]}, "finite number above 0"),
        ({"Cs": [1e200]}, "Rescale"),
        ({"gammas": [-1]}, "Each of gammas"),
        ({"gammas": [1], "kernel": "linear"}, "does not apply"),
        ({"scoring": ["f1", "recall"]}, "one name or function"),
        ({"cv": 5}, "Class 2 is too rare"),
        ({"cv": KFold(2)}, "Class 2 is too rare.*fold 0"),
        ({"cv": []}, "no folds"),
    ],
)
def test_bad_arguments_are_refused_before_any_fit(params, message, monkeypatch):
    monkeypatch.delattr(Continuation, "solve")
    X, y = labeled()
    y[:3] = 2
    with pytest.raises(ValueError, match=message):
        SVCCV(cv=2).set_params(**params).fit(X, y)


def test_the_fitted_state_is_plain_data():
    search = SVCCV(Cs=2, gammas=2, cv=2).fit(*labeled())
    state = {k: v for k, v in vars(search).items() if k != "best_estimator_"}
    assert b"maxmargin" not in pickle.dumps(state)
    assert b"sklearn" not in pickle.dumps(state)


@pytest.mark.parametrize("search", [SVCCV(), SVRCV(epsilons=[0.1])], ids=repr)
def test_scikit_learn_accepts_it(search):
    check_estimator(search.set_params(Cs=[1, 4], gammas=["scale"], cv=3, tol=1e-10), on_skip=None)


def test_cells_are_spread_over_a_cluster(monkeypatch):
    distributed, da = pytest.importorskip("distributed"), pytest.importorskip("dask.array")
    X, y = labeled()
    search = SVCCV(Cs=[0.3, 3], gammas=[0.03, 0.1, 0.3], cv=2, scoring="roc_auc")
    here = search.fit(X, y).cv_results_["mean_test_score"]
    walk = SVCCV(Cs=[1], cv=2)
    walked = walk.fit(X, y).cv_results_["mean_test_score"]
    monkeypatch.delattr(Continuation, "solve")  # in this process only
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        distributed.Client(cluster),
    ):
        search.fit(da.from_array(X, chunks=50), da.from_array(y, chunks=50))
        np.testing.assert_array_equal(search.cv_results_["mean_test_score"], here)
        np.testing.assert_array_equal(walk.fit(X, y).cv_results_["mean_test_score"], walked)
        monkeypatch.setattr(cross_validation, "COPYABLE_BYTES", 100)
        with pytest.raises(ValueError, match="Tune on a sample"):
            search.fit(da.from_array(X), y)
