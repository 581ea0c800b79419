"""The first pipelines, dates, times and words. Never write the files in pipelines_1/ again."""

from pathlib import Path

import joblib
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import maxmargin as mm

FOLDER = Path(__file__).parent / "pipelines_1"


@pytest.mark.parametrize(
    ("file", "recorded"),
    [
        ("table.mm", "table"),
        ("table.joblib", "table"),
        ("estimator.joblib", "table"),
        ("pipeline.mm", "pipeline"),
        ("patched.joblib", "patched"),
    ],
)
def test_it_predicts_as_it_did(file, recorded):
    model = (mm.load if file.endswith(".mm") else joblib.load)(FOLDER / file)
    rows = pd.read_csv(FOLDER / "new.csv")
    found = model.predict(rows if recorded == "table" else rows[["a", "b"]])
    assert_allclose(found, pd.read_csv(FOLDER / "recorded.csv")[recorded], rtol=1e-9)
