"""A new pickle holds plain state, so no private module is pinned by it."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import maxmargin as mm
from maxmargin._migrations import MOVED
from maxmargin.kernels import FromFunction

STORED = sorted(Path(__file__).parent.glob("*/*.joblib"))
X = np.random.default_rng(0).normal(size=(40, 3))
FRAME = pd.DataFrame(X, columns=list("abc"))
Y = X.argmax(axis=1)


class PublicUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        if module.partition(".")[0] == "maxmargin":
            assert module in ("maxmargin", "maxmargin.kernels"), f"{module}.{name} is private"
            assert name in sys.modules[module].__all__
        return super().find_class(module, name)


def round_trip(thing):
    return PublicUnpickler(io.BytesIO(pickle.dumps(thing))).load()


def dot(A, B):
    return np.asarray(A) @ np.asarray(B).T


def test_the_check_refuses_a_private_name():
    with pytest.raises(AssertionError, match="is private"):
        round_trip(mm.SVC().fit(X, Y)._fitted)


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_kind_of_object_pickles_by_public_names(path):
    thing = joblib.load(path)
    assert type(round_trip(thing)) is type(thing)


@pytest.mark.parametrize("samples", [X, FRAME, X.tolist()], ids=["array", "frame", "list"])
def test_samples_stay_in_the_callers_container(samples):
    kernel = FromFunction(dot, valid=True)
    model = mm.SVC(kernel=kernel, probability=True).fit(samples, Y)
    assert_array_equal(round_trip(model).predict_proba(samples), model.predict_proba(samples))
    features = mm.Nystroem(kernel, n_components=3).fit(samples)
    assert_array_equal(round_trip(features).transform(samples), features.transform(samples))
    function = mm.RKHSFunction(kernel, samples, X[:, 0])
    assert_array_equal(round_trip(function)(samples), function(samples))


def test_arguments_and_added_attributes_are_kept_as_they_are():
    model = mm.SVC(random_state=np.random.RandomState(3), checkpoint=None).fit(X, Y)
    model.set_params(C="invalid", device="cuda:7").note = "mine"
    twin = round_trip(model)
    assert (twin.C, twin.device, twin.note) == ("invalid", "cuda:7", "mine")
    assert twin.random_state.rand() == model.random_state.rand()
    assert vars(twin).keys() == vars(model).keys()


def test_joblib_stores_the_large_arrays_once():
    rng = np.random.default_rng(1)
    model = mm.SVC().fit(rng.normal(size=(300, 40)), np.arange(300) % 30)
    joblib.dump(model, file := io.BytesIO())
    for array in (model.support_vectors_, model.dual_coef_):
        assert file.getvalue().count(array.tobytes()) == 1
    twin = joblib.load(io.BytesIO(file.getvalue()))
    assert_array_equal(twin.support_vectors_, model.support_vectors_)
    assert_array_equal(twin.dual_coef_, model.dual_coef_)


def test_a_shallow_copy_shares_the_model():
    model = mm.SVC().fit(X, Y)
    assert copy.copy(model)._fitted is model._fitted


def test_a_pickle_of_a_later_version_is_refused():
    state = mm.SVC().__getstate__()
    state["_maxmargin"]["version"] += 1
    with pytest.raises(ValueError, match="Upgrade maxmargin"):
        mm.SVC().__setstate__(state)


def test_no_stand_in_hides_a_module():
    root = Path(mm.__file__).parent
    paths = (root.joinpath(*name.split(".")) for name in MOVED)
    assert not [path for path in paths if path.is_dir() or path.with_suffix(".py").exists()]


def test_an_old_pickle_opens_before_anything_is_imported():
    path = Path(__file__).parent / "pickles_1" / "table_classes.joblib"
    program = f"import joblib; print(joblib.load({str(path)!r}))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.startswith("TableModel"), done.stderr
