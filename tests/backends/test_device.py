"""Estimators with `device`, against the native back end and an independent KKT check."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import maxmargin
from benchmarks.kkt import kkt_violation
from benchmarks.workloads import WORKLOADS, load
from maxmargin import SVC, SVDD, SVR, NotSeparableError, NuSVC, NuSVR, OneClassSVM, kernels
from tests.backends.torch.devices import (
    assert_same_optimum,
    at_full_speed,
    needs_cuda,
    on_each_device,
    torch,
    two_classes,
)

# isort: split
from maxmargin.backends.torch import Device

DATA = Path(__file__).resolve().parents[3] / "shared/data"

MODELS = [
    SVC(C=5),
    SVC(kernel="linear"),
    SVC(kernel=kernels.Laplacian(0.3), cache_size=12),
    SVR(epsilon=0.5),
    NuSVC(nu=0.2),
    NuSVR(nu=0.1, C=0.2),
    OneClassSVM(nu=0.1),
    SVDD(nu=0.1, kernel="poly", degree=2, coef0=1),
]


def scores(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def fit_both(model, device, X, y):
    return clone(model).set_params(device=device).fit(X, y), clone(model).fit(X, y)


@on_each_device
@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize("count", [150, 2400], ids=["one block", "many blocks"])
def test_reaches_the_native_optimum_and_predicts_as_the_host_does(model, count, device):
    X, y = two_classes(count)
    # A tensor made without naming its device would land on this one, which holds no values.
    with torch.device("meta"):
        ours, native = fit_both(model, device, X, y)
        there = scores(ours, X[:100])
    assert_same_optimum(ours, native)
    np.testing.assert_allclose(there, scores(ours.set_params(device="cpu"), X[:100]), atol=1e-9)


@on_each_device
def test_the_reported_violation_is_the_true_one(device):
    X, y = two_classes(4000)
    model = SVC(C=100, gamma=0.2, device=device).fit(X, y)
    assert model.certificate_.kkt_violation == pytest.approx(kkt_violation(model, X, y), abs=1e-8)


@on_each_device
def test_hard_margin(device):
    X, _ = two_classes(2600)
    X = X[np.abs(X[:, 0]) > 0.1]
    assert_same_optimum(*fit_both(SVC(C=np.inf), device, X, X[:, 0] > 0))
    with pytest.raises(NotSeparableError):
        SVC(C=np.inf, kernel="linear", device=device).fit(*two_classes(100))


@on_each_device
@pytest.mark.parametrize("setting", [True, "calibrated"])
@pytest.mark.parametrize("least_work", [0, 1e9], ids=["on the device", "in a batch"])
def test_probabilities_of_several_classes_from_sparse_rows(
    device, setting, least_work, monkeypatch
):
    monkeypatch.setattr("maxmargin.backends.placement._LEAST_MATRIX_WORK", least_work)
    X, y = two_classes(300)
    X, y = sp.csr_array(X * (np.abs(X) > 0.3)), y + (X[:, 2] > 0)
    ours, native = fit_both(SVC(probability=setting, random_state=0), device, X, y)
    np.testing.assert_allclose(ours.predict_proba(X), native.predict_proba(X), atol=0.02)
    np.testing.assert_array_equal(ours.predict(X), native.predict(X))


@on_each_device
def test_strings(device):
    random = np.random.default_rng(0)
    X = ["".join(random.choice(list("acgt"), 12)) for _ in range(80)]
    y = ["ac" in text for text in X]
    ours, native = fit_both(SVC(kernel=kernels.Spectrum(2)), device, X, y)
    new = ["acacxyz", "tttt", ""]
    np.testing.assert_allclose(scores(ours, new), scores(native, new), atol=1e-6)


@on_each_device
def test_a_warm_start_from_the_optimum_has_little_left_to_do(device):
    X, y = two_classes(2400)
    model = SVC(warm_start=True, device=device).fit(X, y)
    cold = model.n_iter_.sum()
    assert model.fit(X, y).n_iter_.sum() < cold / 10


@on_each_device
@pytest.mark.parametrize(("search", "count"), [("SVCCV", 2200), ("SVRCV", 200)])
def test_a_search_scores_its_grid_as_the_native_one_does(search, count, device):
    model = getattr(maxmargin, search)(Cs=[0.5, 4], gammas=[0.3], cv=2)
    ours, native = fit_both(model, device, *two_classes(count))
    means = [each.cv_results_["mean_test_score"] for each in (ours, native)]
    np.testing.assert_allclose(*means, atol=2e-3)
    assert_same_optimum(ours, native)


@on_each_device
def test_a_checkpoint_resumes(device, tmp_path):
    X, y = two_classes(2400)
    cold = SVC(device=device).fit(X, y)
    steps = int(cold.n_iter_.sum())
    model = SVC(device=device, checkpoint=tmp_path / "fit", max_iter=3 * steps // 4)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model.fit(X, y)
    assert model.set_params(max_iter=-1).fit(X, y).n_iter_.sum() < 3 * steps // 4
    assert_same_optimum(model, cold)


@on_each_device
def test_a_start_that_time_cuts_short_claims_no_more_than_is_true(device, monkeypatch):
    monkeypatch.setattr("maxmargin.backends.torch.products._WORK_AT_ONCE", {"cpu": 1, "cuda": 1})
    monkeypatch.setattr("maxmargin.optim.control._VERIFICATION_GRACE", -1)
    X, _ = two_classes(2400)
    with pytest.warns(ConvergenceWarning, match="max_time"):
        cut = OneClassSVM(max_time=1e-9, device=device).fit(X).certificate_
    optimum = OneClassSVM().fit(X).certificate_
    assert cut.dual_objective < optimum.dual_objective < cut.primal_objective


@on_each_device
def test_global_precision_settings_neither_matter_nor_change(device):
    X, y = two_classes(2400)
    plain = SVC(device=device).fit(X, y)
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.float16)
    try:
        with torch.autocast(Device(device).place.type, dtype=torch.bfloat16):
            loose = SVC(device=device).fit(X, y)
            values = loose.decision_function(X)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision(precision)
        torch.set_default_dtype(torch.float32)
    np.testing.assert_array_equal(loose.dual_coef_, plain.dual_coef_)
    np.testing.assert_array_equal(values, plain.decision_function(X))


@on_each_device
def test_tensors_are_accepted(device):
    X, y = two_classes(100)
    rows, labels = (torch.from_numpy(each).to(Device(device).place) for each in (X, y))
    model = SVC(device=device).fit(rows.requires_grad_(), labels)
    np.testing.assert_allclose(scores(model, rows), scores(SVC().fit(X, y), X), atol=1e-6)


@on_each_device
def test_bytes_are_scored_as_their_numbers(device):
    X = np.random.default_rng(0).integers(256, size=(60, 5), dtype=np.uint8)
    model = SVC(kernel="sigmoid", gamma=1e-6, device=device).fit(X, X[:, 0] > 128)
    there = scores(model, X)
    np.testing.assert_allclose(there, scores(model.set_params(device="cpu"), 1.0 * X), atol=1e-9)


@on_each_device
def test_the_model_loads_and_predicts_without_torch(device, monkeypatch):
    X, y = two_classes(100)
    model = SVC(device=device).fit(X, y)
    expected, saved = model.decision_function(X), pickle.dumps(model)
    assert b"torch." not in saved
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.warns(UserWarning, match="Predicting on the CPU"):
        np.testing.assert_allclose(pickle.loads(saved).decision_function(X), expected, atol=1e-12)


def test_torch_is_imported_only_when_asked_for():
    script = (
        "import sys, maxmargin.model.device; from maxmargin import SVC;"
        "SVC().fit([[0], [1]], [0, 1]).predict([[0]]); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_without_torch_fit_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"needs torch: pip install 'maxmargin\[gpu\]'"):
        SVC(device="cuda").fit(*two_classes(20))


@pytest.mark.parametrize(("built", "cause"), [(True, "finds no GPU"), (False, "without CUDA")])
def test_without_a_gpu_fit_says_why(built, cause, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    with pytest.raises(ValueError, match=rf"torch .*{cause}.*maxmargin\[gpu\]"):
        SVC(device="cuda").fit(*two_classes(20))


def test_a_gpu_number_that_does_not_exist(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(ValueError, match="up to 'cuda:1'"):
        SVC(device="cuda:2").fit(*two_classes(20))


@needs_cuda
def test_every_cuda_gpu_can_be_named(monkeypatch):
    names = {f"cuda:{number}" for number in range(torch.cuda.device_count())}
    monkeypatch.setattr("maxmargin.backends.placement.ALWAYS_USED", names)
    for name in names:
        ours, native = fit_both(SVC(), name, *two_classes(2400))
        assert ours.plan_.device == name
        assert_same_optimum(ours, native)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [("precomputed", "precomputed"), (lambda A, B: A @ B.T, "only the host can call")],
)
def test_a_kernel_that_cannot_run_there_is_refused(kernel, reason):
    with pytest.raises(ValueError, match=f"cannot run on device='torch-cpu'.*{reason}"):
        SVC(kernel=kernel, device="torch-cpu").fit(np.eye(4), [0, 1, 0, 1])


@on_each_device
def test_data_that_does_not_fit_is_refused_before_any_is_sent(device, monkeypatch):
    monkeypatch.setattr(Device, "free_bytes", lambda self: 2.0**27)
    monkeypatch.delattr(Device, "put")
    with pytest.raises(ValueError, match=r"does not fit.*sparse.*128 MB are free"):
        SVC(device=device).fit(sp.eye_array(5000, format="csr"), np.arange(5000) % 2)


@on_each_device
def test_overflow_is_an_error(device):
    X, y = two_classes(50)
    model = SVC(kernel="poly", degree=9, device=device).fit(X, y)
    with pytest.raises(ValueError, match="overflow"):
        model.predict(1e60 * X)


@pytest.mark.skipif(not DATA.is_dir(), reason="needs the data sets in ../shared/data")
@at_full_speed
@pytest.mark.parametrize("name", ["a9a", "ijcnn1", "california"])
def test_real_data_reaches_the_native_optimum(name, device):
    workload, data = WORKLOADS[name], load(name, DATA)
    model = getattr(maxmargin, workload.estimator)(**workload.params)
    ours, native = fit_both(model, device, data.X_train, data.y_train)
    assert_same_optimum(ours, native)
    predicted = ours.score(data.X_test, data.y_test)
    assert predicted == pytest.approx(workload.score, abs=0.002)


def test_pytorch_s_own_cpu_device_is_not_taken_for_a_gpu():
    with pytest.raises(ValueError, match="'device' parameter of SVC must be the string 'cpu'"):
        SVC(device=torch.device("cpu")).fit([[0], [1]], [0, 1])
