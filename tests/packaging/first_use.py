"""What a newcomer does after installing without extras. It writes to the current folder."""

import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import maxmargin


def command(line):
    program = Path(sys.executable).with_name("maxmargin")
    return subprocess.run([program, *line.split()], capture_output=True, text=True)


assert Path(maxmargin.__file__).is_relative_to(sys.prefix)
assert files("maxmargin").joinpath("py.typed").is_file()
assert all(hasattr(maxmargin, name) for name in maxmargin.__all__)

X, y = load_breast_cancer(return_X_y=True)
X = scale(X)
for model in (maxmargin.SVC(), maxmargin.LinearSVC()):
    assert model.fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    assert model.certificate_.status == "optimal"

header = ",".join([*(f"x{column}" for column in range(X.shape[1])), "benign"])
np.savetxt("table.csv", np.c_[X, y], fmt="%g", delimiter=",", header=header, comments="")
fit = command("fit table.csv --target benign -o model.mm")
assert fit.returncode == 0, fit.stderr
assert "optimal" in fit.stdout
predict = command("predict model.mm table.csv -o predicted.csv")
assert predict.returncode == 0, predict.stderr
assert np.mean(np.loadtxt("predicted.csv", skiprows=1) == y) > 0.95

for extra, line in {
    "onnx": "export model.mm -o model.onnx",
    "plots": "evaluate model.mm table.csv --report report.html",
    "tables": "predict model.mm table.csv -o predicted.parquet",
    "gpu": "fit table.csv --target benign -o other.mm --device cuda",
}.items():
    refusal = command(line)
    assert refusal.returncode != 0
    assert f"maxmargin[{extra}]" in refusal.stderr, refusal.stderr
