"""The choice of path as a table, and what a fitted model says of it."""

import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn import svm
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import maxmargin as mm
from maxmargin.estimators.base import checked_samples, dataset_for, parts_of
from maxmargin.optim.control import Observer
from maxmargin.runtime.settings import EstimatorSpec
from maxmargin.training.fit import fit
from maxmargin.training.plan import CPathLoad, LinearKernel, Workload, choose_plan
from tests.problems import blobs, force_blocks, scores, use_thresholds

BATCHED, BLOCK = "batched SMO", "block SMO"
LINEAR = "coordinate descent and Newton"
NARROW = LinearKernel(features=20, cells=10**5, stored=10**5, stiffness=200)
WIDE = LinearKernel(features=10**5, cells=5 * 10**8, stored=10**6, stiffness=200)
WARM = ("warm start",)


def path(stores=False, kept_bytes=1.0, outputs=1, **others):
    return CPathLoad(np.full(outputs, stores), np.full(outputs, kept_bytes), 2.5, **others)


# fmt: off
#: The estimator, its parameters, its problems' sizes, the rest of the workload, and the choice.
TABLE = [
    # The method
    ("SVC", {}, [2048], {}, {"method": BATCHED, "start": "zero", "precision": "float64"}),
    ("SVR", {}, [500] * 3, {}, {"method": BATCHED}),
    ("SVC", {}, [2049], {}, {"method": BLOCK}),
    ("SVC", {}, [100, 3000, 3000], {}, {"method": BLOCK, "largest_small": 2048}),
    ("SVC", {"C": math.inf}, [100], {}, {"method": BATCHED}),
    ("NuSVC", {}, [100], {}, {"method": BATCHED}),
    ("OneClassSVM", {}, [100], {}, {"method": BATCHED}),
    ("NuSVR", {"nu": 0.2}, [4096], {}, {"method": BATCHED}),
    ("NuSVR", {"nu": 0.2, "cache_size": 100}, [4096], {}, {"method": BLOCK}),
    ("NuSVR", {"nu": 0.5}, [4096], {}, {"method": BLOCK}),
    ("SVC", {}, [4096], {"is_stored": True}, {"method": BATCHED}),
    ("OneClassSVM", {"nu": 0.05}, [4096], {"linear_kernel": NARROW}, {"method": BATCHED}),
    ("NuSVC", {"nu": 0.05}, [4096], {"linear_kernel": NARROW}, {"method": BLOCK}),
    ("SVC", {}, [100], {"can_batch": False}, {"method": BLOCK}),
    ("SVC", {}, [900] * 6, {"kernel_cost": 300}, {"method": BATCHED}),
    ("SVC", {"device": "cuda"}, [99] * 3, {"least_device_size": 100},
        {"method": BATCHED, "device": "cpu"}),
    ("SVC", {"device": "cuda"}, [99, 100, 100], {"least_device_size": 100},
        {"method": BLOCK, "device": "cuda", "largest_small": 0}),
    ("SVC", {"checkpoint": "file", "verbose": True}, [100], {}, {"method": BATCHED}),
    # Precision and parallelism
    ("SVC", {}, [5000], {"suits_float32": True}, {"precision": "mixed"}),
    ("SVC", {}, [5000], {}, {"precision": "float64"}),
    ("SVC", {}, [5000] * 3, {"most_workers": 3}, {"workers": 3, "threads": 4}),
    # The start
    ("SVC", {}, [100], {"earlier": WARM}, {"method": BATCHED, "start": "warm start"}),
    ("SVC", {}, [5000], {"earlier": ("checkpoint", *WARM)}, {"start": "checkpoint"}),
    ("SVC", {}, [5000], {"linear_kernel": NARROW}, {"start": "interior point"}),
    ("NuSVR", {}, [2500], {"linear_kernel": NARROW}, {"start": "interior point"}),
    ("OneClassSVM", {}, [900], {"ranks_outliers": True}, {"start": "outlying rows"}),
    ("OneClassSVM", {}, [5000], {"ranks_outliers": True}, {"start": "greedy"}),
    ("NuSVC", {}, [5000], {"earlier": WARM}, {"start": "warm start", "cold_start": "greedy"}),
    ("NuSVC", {}, [5000], {"is_valid_kernel": False}, {"start": "zero"}),
    ("NuSVC", {"device": "cuda"}, [5000], {"least_device_size": 100}, {"start": "zero"}),
    ("OneClassSVM", {}, [2500], {"linear_kernel": NARROW}, {"start": "coordinate descent"}),
    ("OneClassSVM", {}, [900], {"surrounds_origin": True},
        {"method": BLOCK, "start": "projection"}),
    ("OneClassSVM", {"max_iter": 9}, [900], {"surrounds_origin": True}, {"start": "zero"}),
    ("SVC", {}, [2000], {"linear_kernel": NARROW}, {"start": "zero"}),
    ("SVC", {"max_iter": 50_000}, [5000], {"linear_kernel": NARROW}, {"start": "zero"}),
    ("SVC", {"C": math.inf}, [5000], {"linear_kernel": NARROW}, {"start": "zero"}),
    ("SVC", {}, [5000], {"linear_kernel": NARROW._replace(stiffness=20)},
        {"start": "coordinate descent"}),
    ("SVC", {}, [5000], {"linear_kernel": WIDE}, {"start": "coordinate descent"}),
    ("NuSVC", {}, [5000], {"linear_kernel": WIDE}, {"start": "coordinate descent"}),
    ("NuSVC", {}, [5000], {"linear_kernel": NARROW._replace(stiffness=20)}, {"start": "zero"}),
    ("SVC", {}, [5000], {"linear_kernel": NARROW, "earlier": WARM},
        {"start": "warm start", "cold_start": "interior point"}),
    ("SVC", {}, [5000], {"linear_kernel": NARROW, "earlier": WARM, "has_new_rows": True},
        {"start": "interior point"}),
    ("SVC", {}, [5000], {"linear_kernel": WIDE, "earlier": WARM, "has_new_rows": True},
        {"start": "warm start"}),
    ("SVC", {}, [70_000], {}, {"start": "reduced-set model"}),
    ("SVC", {}, [60_000], {}, {"start": "zero"}),
    ("SVC", {}, [70_000] * 3, {}, {"start": "zero"}),
    ("SVC", {}, [70_000], {"kernel_cost": 65}, {"start": "zero"}),
    ("SVC", {}, [70_000], {"is_valid_kernel": False}, {"start": "zero"}),
    ("SVC", {"max_iter": 10**9}, [70_000], {}, {"start": "zero"}),
    ("NuSVC", {}, [70_000], {}, {"start": "greedy"}),
    # The forecast
    ("SVC", {}, [20_000], {}, {"forecasts": False}),
    ("SVC", {}, [200_000], {}, {"forecasts": True}),
    ("SVC", {"max_time": 5}, [20_000], {}, {"forecasts": True}),
    ("SVC", {"max_time": 5}, [20_000], {"earlier": ("checkpoint",)}, {"forecasts": True}),
    ("SVC", {"max_time": 5}, [20_000], {"earlier": WARM}, {"forecasts": False}),
    ("SVC", {"kernel": "precomputed"}, [200_000], {}, {"forecasts": False}),
    # A C path
    ("SVC", {}, [5000], {"c_path": path()}, {"folds": ("joint",), "start": "previous C"}),
    ("SVC", {}, [50] * 2, {"c_path": path(True, outputs=2)}, {"method": BATCHED, "folds": ()}),
    ("SVC", {}, [400], {"c_path": path(True)}, {"method": BATCHED, "start": "previous C"}),
    ("SVC", {}, [2000] * 2, {"c_path": path(True, outputs=2)}, {"folds": ("chained",) * 2}),
    ("SVC", {}, [2000] * 3, {"c_path": path(True, outputs=3)}, {"method": BATCHED}),
    ("SVC", {}, [50, 50, 3000], {"c_path": path(outputs=3)}, {"largest_small": 2048}),
    ("SVC", {}, [3000] * 3, {"c_path": path(True, outputs=3), "suits_float32": True},
        {"folds": ("chained", "chained", "joint"), "kept": 2, "precision": "float64"}),
    ("SVC", {}, [5000], {"c_path": path(calibrates=True)}, {"folds": ("chained",)}),
    ("NuSVR", {}, [5000], {"c_path": path()}, {"folds": ("chained",)}),
    ("SVC", {}, [5000] * 2, {"c_path": path(outputs=2, holds_several=False, fold_workers=5)},
        {"folds": ("parallel", "parallel"), "kept": 1}),
    ("SVC", {}, [5000], {"c_path": path(), "linear_kernel": WIDE}, {"cold_start": "zero"}),
    ("SVC", {}, [5000], {"c_path": path(), "linear_kernel": NARROW}, {"start": "interior point"}),
    # A cluster
    ("SVC", {}, [9000], {"cluster_threads": 8}, {"method": "distributed SMO", "largest_small": 0}),
    ("SVC", {}, [9000] * 10, {"cluster_threads": 8}, {"largest_small": 9000, "workers": 8}),
    ("SVC", {}, [2000, 9000, 9000], {"cluster_threads": 8}, {"largest_small": 2000, "workers": 1}),
    ("SVC", {"C": math.inf}, [100] * 10, {"cluster_threads": 8}, {"largest_small": 0}),
    # On centers
    ("ApproximateSVC", {}, [2048] * 5, {"centers": 50}, {"method": "SMO on centers"}),
    ("ApproximateSVC", {}, [2048] * 6, {"centers": 50}, {"method": "batched SMO on centers"}),
    ("ApproximateSVC", {}, [2048] * 6, {"centers": 2000}, {"method": "SMO on centers"}),
    ("ApproximateSVR", {}, [2049], {"most_workers": 4},
        {"method": "smoothed Newton on centers", "workers": 1}),
    ("ApproximateSVR", {}, [2049] * 8, {"most_workers": 4}, {"workers": 4}),
    ("ApproximateSVR", {"max_iter": 0}, [100], {}, {"method": "smoothed Newton on centers"}),
    # Linear models
    ("LinearSVC", {}, [30_000], {}, {"method": f"batched {LINEAR}"}),
    ("LinearSVC", {}, [30_001], {}, {"method": LINEAR, "largest_small": 0}),
    ("LinearSVR", {}, [100], {"least_work": 1e10}, {"method": LINEAR}),
    ("LinearSVC", {}, [100], {"is_l1": True}, {"method": "batched proximal Newton"}),
    ("LinearSVC", {}, [40_000] * 3, {"is_l1": True}, {"method": "proximal Newton", "workers": 1}),
    ("LinearSVC", {}, [40_000] * 3, {"product_work": 1e6}, {"workers": 3}),
]
# fmt: on


def plan_of(name, parameters, sizes, facts):
    spec = EstimatorSpec.of(name, **{"n_jobs": 4, **parameters})
    formulation, settings = spec.linear_parts() if spec.is_linear else spec.kernel_parts()
    rows = sizes[0] if spec.is_linear else sum(sizes)
    workload = Workload(np.array(sizes), rows, one_working_set=2048, **facts)
    return choose_plan(formulation, workload, settings)


@pytest.mark.parametrize(("name", "parameters", "sizes", "facts", "expected"), TABLE)
def test_the_table(name, parameters, sizes, facts, expected):
    plan = plan_of(name, parameters, sizes, facts)
    assert {field: getattr(plan, field) for field in expected} == expected
    # Any n_jobs must give the same bits.
    alone = plan_of(name, parameters | {"n_jobs": 1}, sizes, facts)
    for field in ("method", "start", "precision", "largest_small", "cold_start", "folds"):
        assert getattr(alone, field) == getattr(plan, field)


@pytest.mark.parametrize(
    ("model", "method", "start", "precision"),
    [
        (mm.SVC(), BLOCK, "zero", "mixed"),
        (mm.SVC(C=1e5), BLOCK, "zero", "float64"),
        (mm.NuSVC(kernel="linear", nu=0.9), BLOCK, "zero", "float64"),
        (mm.SVR(kernel="linear", C=10), BLOCK, "interior point", "float64"),
        (mm.SVC(kernel="linear", C=0.1), BLOCK, "coordinate descent", "float64"),
        (mm.ApproximateSVC(n_centers=10), "SMO on centers", "zero", "float64"),
        (mm.LinearSVC(), f"batched {LINEAR}", "zero", "float64"),
        (mm.LinearSVC(penalty="l1"), "batched proximal Newton", "zero", "float64"),
        (mm.SVCCV(Cs=[1], gammas=[1], cv=2), BLOCK, "zero", "mixed"),
    ],
    ids=repr,
)
def test_a_fitted_model_says_what_it_chose(model, method, start, precision, monkeypatch):
    force_blocks(monkeypatch)
    X, y = blobs(300)
    plan = clone(model).fit(X / 1.5, y).plan_
    assert (plan.method, plan.start, plan.precision) == (method, start, precision)
    assert str(plan).startswith(f"{method}, start: {start}, precision: {precision}, device: cpu")


def test_it_names_the_start_that_was_taken(tmp_path, monkeypatch):
    X, y = blobs(300, spread=6)
    model = mm.SVC(warm_start=True)
    assert [model.fit(X, y).plan_.start for _ in range(2)] == ["zero", "warm start"]
    model = mm.SVC(checkpoint=tmp_path / "state")
    assert [model.fit(X, y).plan_.start for _ in range(2)] == ["zero", "checkpoint"]
    use_thresholds(monkeypatch, least_reduced_set_start=100, largest_batched=0)
    assert mm.SVC().fit(X, y).plan_.start == "zero"  # the trial finds no noise
    assert mm.SVC(C=0.1).fit(*blobs(300, spread=0.2)).plan_.start == "reduced-set model"


@pytest.mark.parametrize("make", [mm.SVC, mm.LinearSVC])
def test_a_pickle_keeps_the_plan_and_a_file_or_an_import_has_none(make, tmp_path):
    with pytest.raises(NotFittedError):
        _ = make().plan_
    model = make().fit(*blobs())
    assert model.plan_ is not None
    assert pickle.loads(pickle.dumps(model)).plan_ == model.plan_
    mm.save(model, tmp_path / "model")
    assert mm.load(tmp_path / "model").plan_ is None
    assert mm.from_sklearn(getattr(svm, make.__name__)().fit(*blobs())).plan_ is None


def test_an_observer_or_a_checkpoint_leaves_the_path_as_it_is(tmp_path):
    class Logger(Observer):
        seen = ()

        def after_batch(self, outputs, batch):
            self.seen += tuple(outputs)

    X, y = blobs(120, 4)
    plain, logger = mm.SVC().fit(X, y), Logger()
    data = dataset_for(plain, checked_samples(plain, X, reset=False), y, None)
    formulation, settings = parts_of(plain)
    observed = fit(formulation, data, settings, observer=logger)
    saving = mm.SVC(checkpoint=tmp_path / "state").fit(X, y)
    assert plain.plan_.method == BATCHED
    assert observed.diagnostics.plan == saving.plan_ == plain.plan_
    assert logger.seen == tuple(range(6))
    assert_array_equal(observed.dual_coef(), plain.dual_coef_)
    assert_array_equal(scores(saving, X), scores(plain, X))
