"""svm-train and svm-predict, with LIBSVM's own tools as the oracle."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

needs_libsvm = pytest.mark.skipif(not shutil.which("svm-train"), reason="needs LIBSVM's tools")


def libsvm(line):
    return subprocess.run(line.split(), capture_output=True, text=True, check=True).stdout


def write_data(svm_type=0, kernel=2, labels=(7, -2, 3), n=120):
    """Files `train` and `test`. The first label is the commonest, and the first to appear."""
    rng = np.random.default_rng(0)
    classes = np.append(0, rng.integers(-1, len(labels), 2 * n - 1).clip(0))
    X = rng.normal(size=(2 * n, 4)) * 0.6 + np.eye(4)[classes]
    values = rng.normal(X[:, 0] * X[:, 1] + X[:, 2], 0.2).round(3)
    y = values if svm_type > 2 else np.array(labels)[classes]
    if kernel == 4:
        X = np.column_stack([np.arange(1, 2 * n + 1), (X @ X[:n].T + 1) ** 2 / 8])
    first = 0 if kernel == 4 else 1
    lines = [
        " ".join([str(label), *(f"{j}:{x:.17g}" for j, x in enumerate(row, first)), "\n"])
        for label, row in zip(y, X, strict=True)
    ]
    Path("train").write_text("".join(lines[:n]))
    Path("test").write_text("".join(lines[n:]))


def header(path):
    lines = Path(path).read_text().partition("\nSV")[0].splitlines()
    return {key: words for key, *words in map(str.split, lines)}


def printed(text, name):
    return [float(value) for value in re.findall(rf"\b{name} ?= ?([-\d.e]+)", text)]


def test_the_practical_guide_s_results(run, real_data):
    def n_right(flags):
        run(f"svm-train -q {flags} train")
        return int(re.search(r"\((\d+)/4000", run("svm-predict test train.model out").out)[1])

    shutil.copyfile(real_data / "svmguide1", "train")
    shutil.copyfile(real_data / "svmguide1.t", "test")
    assert n_right("") == pytest.approx(0.66925 * 4000, abs=2)
    Path("train").write_text(run("svm-scale -s range train").out)
    Path("test").write_text(run("svm-scale -r range test").out)
    assert n_right("") == pytest.approx(0.9615 * 4000, abs=2)
    assert n_right("-c 2 -g 2") == pytest.approx(0.96875 * 4000, abs=2)


@needs_libsvm
@pytest.mark.parametrize("kernel", range(5))
@pytest.mark.parametrize("svm_type", range(5))
def test_same_models_and_each_reads_the_other_s(run, svm_type, kernel):
    write_data(svm_type, kernel)
    flags = f"-s {svm_type} -t {kernel} -e 1e-7 -n 0.55 {'-g 0.02' if kernel == 3 else '-r 1'}"
    ours, theirs = run(f"svm-train {flags} train a").out, libsvm(f"svm-train {flags} train b")
    for name in ("obj", "rho", "C", "epsilon"):
        assert printed(ours, name) == pytest.approx(printed(theirs, name), rel=1e-3, abs=1e-3)
    assert header("a").keys() == header("b").keys()
    assert header("a").get("label") == header("b").get("label")
    predictions = []
    for model in "ab":
        assert run(f"svm-predict test {model} ours").out == libsvm(
            f"svm-predict test {model} theirs"
        )
        np.testing.assert_allclose(np.loadtxt("ours"), np.loadtxt("theirs"), atol=1e-10)
        predictions.append(np.loadtxt("ours"))
    np.testing.assert_allclose(*predictions, atol=1e-3)


@needs_libsvm
@pytest.mark.parametrize("labels", [(-1, 1), (1, -1), (2, 1)])
def test_weights_and_the_order_of_labels(run, labels):
    write_data(labels=labels)
    flags = f"-h 0 -e 1e-7 -w{labels[0]} 0.5 -w+{abs(labels[1])} 2 -w1 3 -w9 2"
    ours, theirs = run(f"svm-train {flags} train a"), libsvm(f"svm-train {flags} train b")
    assert "-w9 is ignored" in ours.err
    assert header("a")["label"] == header("b")["label"]
    for name in ("obj", "rho", "nSV", "nBSV"):
        assert printed(ours.out, name) == pytest.approx(printed(theirs, name), abs=1e-4)


@needs_libsvm
@pytest.mark.parametrize("labels", [(1, 2), (2, 1), (7, -2, 3)])
@pytest.mark.parametrize("svm_type", [0, 1])
def test_probabilities(run, svm_type, labels):
    write_data(labels=labels, n=600)
    # The weight moves the boundary, which only the sigmoid's offset can make up for.
    flags = f"-q -b 1 -s {svm_type} -w{labels[0]} 4"
    run(f"svm-train {flags} train a")
    libsvm(f"svm-train {flags} train b")
    tables = []
    for model in "ab":
        line = f"svm-predict -b 1 test {model}"
        assert run(f"{line} ours").out == libsvm(f"{line} theirs")
        assert Path("ours").read_text() == Path("theirs").read_text()
        tables.append(np.loadtxt("ours", skiprows=1)[:, 1:])
    # The folds differ.
    assert np.abs(np.subtract(*tables)).mean() < 0.02


@needs_libsvm
def test_one_class_probabilities(run):
    write_data(2)
    command = ["svm-train", "-q", "-s", "2", "-b", "1", "train"]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs LIBSVM 3.3 or later")
    libsvm("svm-train -q -s 2 -b 1 -e 1e-9 train theirs")
    run("svm-train -q -s 2 -b 1 -e 1e-9 train ours")
    marks = [np.array(header(name)["prob_density_marks"], float) for name in ("ours", "theirs")]
    # The rows on the boundary fall on either side of it, which moves each mark by a few rows.
    np.testing.assert_allclose(*marks, atol=0.1 * np.ptp(marks[1]))
    for model in ("ours", "theirs"):
        assert run(f"svm-predict -b 1 test {model} a").out == libsvm(
            f"svm-predict -b 1 test {model} b"
        )
        assert Path("a").read_text() == Path("b").read_text()


@needs_libsvm
@pytest.mark.parametrize("labels", [(1, -1), (-1, 1), (7, 1, 3)])
def test_a_class_of_weight_zero_and_blanks_after_colons(run, labels):
    write_data(labels=labels)
    for name in ("train", "test"):
        Path(name).write_text(Path(name).read_text().replace(":", ": "))
    libsvm("svm-train -q -w1 0 -e 1e-7 train theirs")
    libsvm("svm-predict test theirs expected")
    run("svm-train -w1 0 -e 1e-7 train ours")
    Path("cut").write_text(Path("theirs").read_text().rstrip())
    for model in ("ours", "theirs", "cut"):
        run(f"svm-predict test {model} found")
        assert Path("found").read_text() == Path("expected").read_text()


@needs_libsvm
def test_regression_noise(run):
    write_data(svm_type=3, n=600)
    ours, theirs = run("svm-train -s 3 -b 1 train a").out, libsvm("svm-train -s 3 -b 1 train b")
    assert printed(ours, "sigma") == pytest.approx(printed(theirs, "sigma"), rel=0.05)
    for flag in "01":
        assert run(f"svm-predict -b {flag} test a o").out == libsvm(
            f"svm-predict -b {flag} test a o"
        )


@needs_libsvm
@pytest.mark.parametrize(("svm_type", "kernel"), [(0, 2), (0, 4), (2, 2), (3, 2)])
def test_leaving_one_out_prints_libsvm_s_lines(run, svm_type, kernel):
    write_data(svm_type, kernel, labels=(1, -1), n=25)
    line = f"svm-train -q -e 1e-9 -s {svm_type} -t {kernel} -v 25 train"
    assert run(line).out == libsvm(line)
    assert not Path("train.model").exists()


@needs_libsvm
@pytest.mark.parametrize(
    "train", ["1 0:1 2000000000:1\n-1 3:1\n-1 0:-1 3:2\n", "5 1:1\n5 1:2\n", "1\n-1\n1\n"]
)
def test_odd_indices_and_widths(run, train):
    Path("train").write_text(train)
    Path("trainé").write_bytes(f"# a comment\n{train}".replace("\n", "\r\n").encode())
    Path("test").write_text("1 0:1 2000000000:1\n-1 3:1 2000000001:0.5\n1\n")
    run("svm-train -g 1 trainé")
    libsvm("svm-train -g 1 train b")
    assert run("svm-predict test trainé.model ours").out == libsvm("svm-predict test b theirs")
    libsvm("svm-predict test trainé.model crossed")
    assert len({Path(name).read_text() for name in ("ours", "theirs", "crossed")}) == 1


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("svm-train -c 0 train", 2, "above 0"),
        ("svm-train -v 1 train", 2, "at least 2 folds"),
        ("svm-train -w1 -1 train", 2, "at least 0"),
        ("svm-train -s 1 -n 0.99 train", 1, "infeasible"),
        ("svm-train -t 4 train", 1, "line 1: a precomputed kernel"),
        ("svm-train train train", 2, "overwritten"),
        ("svm-train bad", 1, "line 2: the class 0.5"),
        ("svm-predict -b 1 test train.model out", 1, "no probabilities"),
        ("svm-predict test train out", 1, "train"),
    ],
)
def test_refusals(run, line, status, message):
    write_data()
    Path("bad").write_text("1 1:1\n0.5 1:2\n")
    run("svm-train train")
    assert message in run(line, status=status).err


@pytest.mark.parametrize(
    ("name", "line"), [("train", "svm-train -b 1 train m"), ("m", "svm-predict -b 1 test m out")]
)
def test_mutated_files_work_or_get_one_line(run, name, line):
    write_data(n=20)
    run("svm-train -b 1 train m")
    original, rng = Path(name).read_text(), np.random.default_rng(0)
    n_refused = 0
    for _ in range(40):
        words = re.split(r"([\s:])", original)
        words[rng.integers(90)] = rng.choice(["", "0", "-1", "1e300", "nan", "x", "\n", "9" * 12])
        Path(name).write_text("".join(words))
        n_refused += "error:" in run(line, status=None).err
    assert 5 < n_refused < 40
