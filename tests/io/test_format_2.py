"""Files and pickles of version 2 must load for ever. Never write those in format_2/ again."""

import hashlib
import json
from pathlib import Path

import joblib
import pytest

import maxmargin as mm
from maxmargin._arrays import dense
from tests.formats.test_damaged_models import split
from tests.io.recorded import assert_as_recorded

FOLDER = Path(__file__).parent / "format_2"
#: For each model: an input, what each method gave, and what it held before it was written.
RECORDED = json.loads((FOLDER / "recorded.json").read_text())


@pytest.mark.parametrize("name", RECORDED)
def test_an_old_file_holds_and_predicts_what_it_did(name):
    recorded = RECORDED[name]
    manifest, _ = split((FOLDER / f"{name}.mm").read_bytes())
    assert any("packed" in entry for entry in manifest["arrays"])
    for model in (mm.load(FOLDER / f"{name}.mm"), joblib.load(FOLDER / f"{name}.joblib")):
        assert_as_recorded(model, recorded)
        for attribute, digest in recorded["sha256"].items():
            values = dense(getattr(model, attribute)).astype(float)
            assert hashlib.sha256(values.tobytes()).hexdigest() == digest
        parts = [[part.status, part.primal_objective] for part in model.certificate_.parts]
        assert parts == recorded["parts"]
