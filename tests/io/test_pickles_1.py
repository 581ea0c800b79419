"""What commit 2165331 pickled must open for ever. Never write the files in pickles_1/ again."""

import json
import pickle
import shutil
from pathlib import Path

import joblib
import numpy as np
import pytest
from sklearn.base import BaseEstimator, clone
from sklearn.metrics.pairwise import laplacian_kernel

import maxmargin as mm
from maxmargin.kernels import RBF, FromFunction
from tests.formats.models import loaded, saved
from tests.io.recorded import assert_as_recorded

FOLDER = Path(__file__).parent / "pickles_1"
#: For each file: an input, and what each method gave when the file was written.
RECORDED = json.loads((FOLDER / "recorded.json").read_text())
#: The data of the checkpoint and of most models, and the scores of the checkpoint's fit.
TRAINING = json.loads((FOLDER / "training.json").read_text())
HOLDING_CODE = ("svc_callable", "svc_custom_kernels")


def opened(name):
    return joblib.load(FOLDER / f"{name}.joblib")


@pytest.mark.parametrize("name", RECORDED)
def test_an_old_pickle_predicts_what_it_did(name):
    model = opened(name)
    assert_as_recorded(model, RECORDED[name])
    assert_as_recorded(pickle.loads(pickle.dumps(model)), RECORDED[name])
    if name not in HOLDING_CODE:
        assert_as_recorded(loaded(saved(model)), RECORDED[name])


@pytest.mark.parametrize("name", RECORDED)
def test_an_old_pickle_has_every_parameter(name):
    model = opened(name)
    estimator = model if isinstance(model, BaseEstimator) else model.estimator
    assert repr(clone(estimator)) == repr(estimator)


@pytest.mark.parametrize("name", ["svc_custom_kernels", "nu_svc_sparse"])
def test_an_old_pickle_can_be_judged_and_trained_on(name):
    model, X, y = opened(name), np.array(TRAINING["X"]), TRAINING["y"]
    status = model.certificate_.status
    assert mm.certify(model, X, y).status == status
    assert model.slack_report(X, y).margin.shape == (len(X), 2)
    assert model.set_params(warm_start=True).fit(X, y).certificate_.status == status


def test_an_old_checkpoint_resumes(tmp_path):
    path = shutil.copy(FOLDER / "svc.checkpoint", tmp_path)
    kernel = RBF(0.5) + FromFunction(laplacian_kernel, valid=True)
    model = mm.SVC(C=10, kernel=kernel, class_weight={0: 2.0}, checkpoint=path, max_iter=0)
    model.fit(np.array(TRAINING["X"]), np.array(TRAINING["y"]))
    assert model.certificate_.status == "optimal"
    np.testing.assert_allclose(
        model.decision_function(TRAINING["X"]), TRAINING["scores"], atol=1e-9
    )
