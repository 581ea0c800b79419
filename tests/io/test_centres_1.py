"""The first files and pickles of models on few centres. Never write those in centres_1/ again."""

import json
from pathlib import Path

import joblib
import pytest

import maxmargin as mm
from tests.io.recorded import assert_as_recorded

FOLDER = Path(__file__).parent / "centres_1"
RECORDED = json.loads((FOLDER / "recorded.json").read_text())


@pytest.mark.parametrize("name", RECORDED)
def test_it_predicts_what_it_did(name):
    for model in (mm.load(FOLDER / f"{name}.mm"), joblib.load(FOLDER / f"{name}.joblib")):
        assert_as_recorded(model, RECORDED[name])
        assert model.certificate_.status == "approximate"
        assert hasattr(model, "compression_") == (name in ("detector", "compressed"))
