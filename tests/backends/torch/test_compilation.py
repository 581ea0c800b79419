"""Every kernel family compiles for the cards, with no card present."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from tests.backends.torch.families import KERNELS
from tests.backends.torch.ptx import conflict

pytestmark = pytest.mark.skipif(
    not (find_spec("torch") and find_spec("triton")), reason="needs PyTorch and Triton"
)

#: What a block may have on the least of the supported cards. An A100 has 163 kB, an H100 227.
SHARED_BYTES = 99 * 1024
#: A few values may spill from the registers, but no tile.
SPILLED_BYTES = 256
#: The multiprocessors of an H100.
MULTIPROCESSORS = 132


@pytest.mark.parametrize("capability", [80, 90])
def test_every_family_fits_the_card(capability, tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    extent = ["all"] if os.environ.get("COMPILE_ALL") == "1" else []
    done = subprocess.run(
        [sys.executable, "-m", "tests.backends.torch.compilation", str(capability), *extent],
        cwd=Path(__file__).parents[3],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    *built, grid = map(json.loads, done.stdout.splitlines())
    passes, steps = {"pack", "store", "partial_sums", "subtract"}, {"move", "gather", "scan"}
    assert {each["kernel"] for each in built} == passes | steps
    # Families with the same steps have the same code.
    assert len({each["family"] for each in built}) >= len(KERNELS) - 2
    # The self-check at first use relies on it: other sizes and constants compile nothing new.
    assert not [each for each in built if each["family"] == "known code"]
    for each in built:
        assert each["shared"] <= SHARED_BYTES, each
        assert each["spilled"] <= SPILLED_BYTES, each
        assert not each["tf32"], each  # which no bound counts
        assert not each["atomics"], each  # whose order is not fixed
        for product in each["products"]:
            assert product["conflict"] == 1, each
            assert product["in flight"] > 0, each
            assert not each["in a loop"], each
            # With several terms or outputs, a few values may wait in memory until the loops end.
            assert not each["spilled"] or each["terms"] * (each["columns"] or 1) > 1, each
    in_float32 = {(each["kernel"], each["columns"]) for each in built if each["products"]}
    assert in_float32 == {("store", None), *(("partial_sums", each) for each in (1, 16, 32, 64))}
    # The fewest active rows that are not one working set, and the least working set.
    assert grid["programs of a small round"] >= MULTIPROCESSORS


@pytest.mark.parametrize(
    ("step", "size", "expected"),
    [(4, 4, 1), (0, 4, 1), (8, 4, 2), (128, 4, 32), (16, 16, 1), (256, 8, 16), (256, 16, 8)],
)
def test_bank_conflicts_of_evenly_spaced_threads(step, size, expected):
    assert conflict(step * np.arange(32), size) == expected
