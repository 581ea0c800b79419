"""Compares a model from an earlier release with what it gave then."""

import numpy as np

from tests.formats.models import outputs


def assert_as_recorded(model, recorded):
    found = outputs(model, recorded["X"])
    for method, expected in recorded["outputs"].items():
        if found[method].dtype.kind == "f":
            np.testing.assert_allclose(found[method], expected, rtol=1e-10, atol=1e-10)
        else:
            assert found[method].tolist() == expected
