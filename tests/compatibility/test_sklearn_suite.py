import os
import re
import subprocess
import sys
from pathlib import Path

from sklearn import svm

ROOT = Path(__file__).parents[2]


def test_scikit_learns_own_tests_pass(tmp_path):
    """In a process of its own, since the plugin replaces the classes in `sklearn.svm`."""
    folder = Path(svm.__file__).parent / "tests"
    files = [folder / f"test_{name}.py" for name in ("svm", "sparse")]
    options = ["-q", "-c", os.devnull, "-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    plugin = ["-p", "tests.compatibility.sklearn_suite"]
    command = [sys.executable, "-m", "pytest", *options, *plugin, *files]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-4000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 200
