import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from maxmargin.cli.main import main
from maxmargin.formats import libsvm_scaling


@pytest.fixture
def scale(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(flags, status=0):
        assert main(["svm-scale", *flags.split()]) == status
        return capsys.readouterr()

    return run


def write_random(name, width, seed):
    """Sparse, dense, constant, negative and absent features."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60, width)).round(4) * (rng.random((60, width)) < rng.random(width))
    X[:, :5] = np.abs(X[:, :5]) * [1, -1, 0, 0, 0] + [0, 0, 0, 5, 0]
    X[:, 4] = rng.uniform(3, 9e6, 60)
    lines = (
        " ".join([f"{rng.normal():.3f}", *(f"{j}:{x}" for j, x in enumerate(row, 1) if x)])
        for row in X
    )
    Path(name).write_text("\n".join(lines) + "\n")


# Debian's svm-scale rounds the limits to float32, so these are exact in it.
@pytest.mark.skipif(not shutil.which("svm-scale"), reason="needs LIBSVM's svm-scale")
@pytest.mark.parametrize("flags", ["", "-l 0", "-l -125e-3 -u 2.5", "-y -1 1", "-l 0 -y 0 10"])
def test_same_bytes_as_libsvm(scale, flags, monkeypatch):
    def libsvm(flags):
        arguments = ["svm-scale", *flags.split()]
        return subprocess.run(arguments, capture_output=True, text=True, check=True).stdout

    monkeypatch.setattr(libsvm_scaling, "_CHUNK_VALUES", 100)
    write_random("train", 12, seed=0)
    assert scale(f"{flags} -s ours train").out == libsvm(f"{flags} -s theirs train")
    assert Path("ours").read_text() == Path("theirs").read_text()
    for width in (7, 12, 16):
        write_random("test", width, seed=width)
        assert scale("-r theirs test").out == libsvm("-r ours test")


def test_index_zero_and_huge_indices_are_ordinary(scale):
    Path("données").write_text("1 0:4 2000000000:1\r\n2 0:2 # comment\r\n3 2000000000:4\r\n")
    expected = "1 0:1 2000000000:0.25 \n2 0:0.5 \n3 2000000000:1 \n"
    assert scale("-l 0 -s range données") == (expected, "")
    assert scale("-r range données") == (expected, "")


def test_warnings(scale):
    Path("range").write_text("x\n-1 1\n1 0 4\n2 0 4\n3 0 4\n")
    Path("data").write_text("1 1:1 9:1\n2 1:2\n")
    output, errors = scale("-r range data")
    assert output == "1 1:-0.5 2:-1 3:-1 \n2 2:-1 3:-1 \n"
    assert "starting with index 9" in errors
    assert "-l 0" in errors


def test_it_starts_without_scipys_sparse_matrices(tmp_path):
    (data := tmp_path / "data").write_text("1 1:2\n2 1:4\n")
    arguments = [sys.executable, "-X", "importtime", "-m", "maxmargin", "svm-scale", data]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True, timeout=60)
    assert result.stdout == "1 1:-1 \n2 1:1 \n"
    assert "scipy.sparse" not in result.stderr


def test_labels_alone(scale):
    Path("data").write_text("1\n3\n")
    assert scale("-y 0 1 -s range data").out == scale("-r range data").out == "0 \n1 \n"


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("-l 1 data", 2, "finite and rising"),
        ("-y 0 nan data", 2, "finite and rising"),
        ("-s a -r b data", 2, "not allowed with"),
        ("-r data data", 1, "not a range file"),
        ("-s range bad", 1, "bad, line 2"),
        ("-s nowhere/range data", 1, "nowhere/range cannot be written"),
        ("-s data data", 2, "would be overwritten"),
        ("-s - data", 2, "give -s a file"),
    ],
)
def test_refusals_leave_nothing_behind(scale, flags, status, message):
    Path("data").write_text("1 1:1\n2 1:2\n")
    Path("bad").write_text("1 1:1\n2 1:two\n")
    output, errors = scale(flags, status)
    assert message in errors
    assert (output, sorted(path.name for path in Path().iterdir())) == ("", ["bad", "data"])
