"""A fit that `max_time` has changed in any way ends "time_limit", whichever step was cut short."""

import time
import warnings

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import maxmargin as mm
from maxmargin.calibration.platt_scaling import Calibration
from maxmargin.optim.control import Control
from maxmargin.solvers.reduced_set.centers import CenterSelector
from tests.clusters import client  # noqa: F401
from tests.problems import blobs, force_general, use_thresholds

LIMIT = 1000


def outputs(model, X):
    return getattr(model, "predict_proba", model.predict)(X)


@pytest.mark.parametrize(
    ("model", "n_classes"),
    [
        (mm.SVC(probability=True), 3),
        (mm.NuSVC(probability=True), 2),
        (mm.ApproximateSVC(n_centers=10, probability=True), 2),
        (mm.ApproximateSVC(n_centers=10, probability=True), 4),
        (mm.ApproximateSVR(n_centers=10), 3),
    ],
    ids=repr,
)
@pytest.mark.parametrize("is_general", [False, True])
@pytest.mark.parametrize("delay", [LIMIT / 2, LIMIT])
def test_a_delay_at_any_point_is_harmless_or_reported(
    model, n_classes, is_general, delay, monkeypatch
):
    if is_general:
        force_general(monkeypatch)
    looks, late_from, out_of_time = [], np.inf, Control.out_of_time
    monkeypatch.setattr(Control, "out_of_time", lambda self: looks.append(0) or out_of_time(self))
    monkeypatch.setattr(time, "monotonic", lambda: delay * (len(looks) > late_from))
    X, y = blobs(120, n_classes)
    model = clone(model).set_params(max_time=LIMIT, random_state=0, n_jobs=1)
    expected = outputs(model.fit(X, y), X)
    for late_from in np.unique(np.linspace(0, len(looks) - 1, 16).astype(int)):  # noqa: B007
        looks.clear()
        with warnings.catch_warnings(record=True, action="always") as caught:
            model.fit(X, y)
        is_reported = model.certificate_.status == "time_limit"
        assert is_reported == any(each.category is ConvergenceWarning for each in caught)
        assert is_reported or np.array_equal(outputs(model, X), expected)


def delay_after(monkeypatch, owner, name, seconds):
    """Moves the clock on whenever that function returns."""
    function, clock, delays = getattr(owner, name), time.monotonic, []

    def slow(*arguments):
        result = function(*arguments)
        delays.append(seconds)
        return result

    monkeypatch.setattr(owner, name, slow)
    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(delays))


@pytest.mark.parametrize("n_centers", [100, 200])
def test_only_a_choice_of_centers_that_is_left_unfinished_is_reported(n_centers, monkeypatch):
    X = np.random.default_rng(0).uniform(size=(1500, 2))
    delay_after(monkeypatch, CenterSelector, "_take", LIMIT / 2)
    model = mm.ApproximateSVR(n_centers=n_centers, gamma=200, max_time=LIMIT, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        model.fit(X, np.sin(20 * X).prod(axis=1))
    is_whole = len(model.support_vectors_) == n_centers
    assert is_whole == (n_centers == 100)  # one batch of candidates gives 128
    assert model.certificate_.status == ("approximate" if is_whole else "time_limit")


@pytest.mark.usefixtures("client")
@pytest.mark.parametrize("step", ["centers", "calibration"])
def test_on_a_cluster(step, monkeypatch):
    X, y = blobs(400)
    X = pytest.importorskip("dask.array").from_array(X, chunks=(200, -1))
    if step == "centers":
        model = mm.ApproximateSVC(n_centers=10, max_time=LIMIT)
        use_thresholds(monkeypatch, selection_time_fraction=0.0)
    else:
        model, is_late = mm.SVC(probability=True, max_time=LIMIT), []
        # The workers calibrate, and time runs out before their sigmoids are put to use.
        apply, out_of_time = Calibration.applied_to, Control.out_of_time
        monkeypatch.setattr(Calibration, "applied_to", lambda *a: is_late.append(1) or apply(*a))
        monkeypatch.setattr(Control, "out_of_time", lambda self: bool(is_late) or out_of_time(self))
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model.fit(X, y)
    assert model.certificate_.status == "time_limit"
    assert model.certificate_.relative_gap < 0.01
