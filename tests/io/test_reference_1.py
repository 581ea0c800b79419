"""The first model with scales and stored rows. Never write the files in reference_1/ again."""

from pathlib import Path

import joblib
import pandas as pd
import pytest

import maxmargin as mm
from maxmargin.cli.main import main

FOLDER = Path(__file__).parent / "reference_1"


@pytest.mark.parametrize("is_pickled", [False, True])
def test_it_explains_and_bounds_as_it_did(is_pickled, tmp_path):
    model, out = FOLDER / "model.mm", tmp_path / "out.csv"
    if is_pickled:
        mm.save(joblib.load(FOLDER / "model.joblib"), model := tmp_path / "model.mm")
    flags = ["-o", out, "--explain", 2, "--interval", 0.8]
    assert main(list(map(str, ["predict", model, FOLDER / "new.csv", *flags]))) == 0
    pd.testing.assert_frame_equal(pd.read_csv(out), pd.read_csv(FOLDER / "recorded.csv"), rtol=1e-9)
