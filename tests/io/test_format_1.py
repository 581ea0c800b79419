"""Files of format version 1 must load for ever. Never write those in format_1/ again."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import maxmargin as mm
from tests.formats.test_damaged_models import split
from tests.io.recorded import assert_as_recorded

FOLDER = Path(__file__).parent / "format_1"
#: For each file: an input, and what each method gave when the file was written.
RECORDED = json.loads((FOLDER / "recorded.json").read_text())


@pytest.mark.parametrize("name", RECORDED)
def test_an_old_file_predicts_what_it_did(name):
    assert_as_recorded(mm.load(FOLDER / f"{name}.mm"), RECORDED[name])


def test_the_documentation_is_enough_to_evaluate_a_file():
    manifest, body = split((FOLDER / "svr.mm").read_bytes())
    arrays, start = [], 0
    for entry in manifest["arrays"]:
        flat = np.frombuffer(body, entry["dtype"], np.prod(entry["shape"]), start)
        arrays.append(flat.reshape(entry["shape"], order=entry["order"]))
        start += flat.nbytes
    fitted = dict(dict(manifest["model"]["dict"])["fitted"]["dict"])
    vectors, coefficients, intercept = (
        arrays[fitted[name]["array"]] for name in ("support_vectors", "dual_coef", "intercept")
    )
    name, parameters = fitted["kernel"]["kernel"]
    assert name == "RBF"
    gram = np.exp(-parameters["gamma"] * cdist(RECORDED["svr"]["X"], vectors, "sqeuclidean"))
    expected = RECORDED["svr"]["outputs"]["predict"]
    np.testing.assert_allclose(gram @ coefficients.T + intercept, expected, atol=1e-12)
