"""Compiles exported models, many at a time, and calls them through ctypes."""

import ctypes
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

STRICT = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]
#: Warnings that firmware projects often add.
STRICTER = ["-Wconversion", "-Wdouble-promotion", "-Wshadow", "-Wmissing-prototypes", "-Wvla"]
CORTEX_M4 = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]


def run(folder, program, *arguments, fails=False):
    """Return what a tool prints. Without it the test skips, or fails under REQUIRE_COMPILERS."""
    if not shutil.which(program):
        (pytest.fail if os.environ.get("REQUIRE_COMPILERS") else pytest.skip)(f"needs {program}")
    done = subprocess.run([program, *arguments], cwd=folder, capture_output=True, text=True)
    assert (done.returncode != 0) == fails, done.stderr[:4000]
    return done.stdout + done.stderr


def library(folder, compiler, files, *flags):
    """Compile the files with every warning as an error, and load them."""
    shared = ["-shared", "-fPIC", "-o", f"{compiler}.so"]
    run(folder, compiler, *STRICT, *STRICTER, *flags, *shared, *files, "-lm")
    return ctypes.CDLL(str(folder / f"{compiler}.so"))


def sizes(header):
    """Return the numbers that a header defines, by the ends of their names."""
    pattern = r"^#define \w+?_(N_FEATURES|N_SCORES|N_CLASSES|STACK_BYTES) (\d+)$"
    return {key: int(value) for key, value in re.findall(pattern, header.read_text("utf-8"), re.M)}


def answers(compiled, header, rows, dtype=np.float64):
    """Return what each of a model's functions gives for the rows, by the end of its name."""
    defined, rows, found = sizes(header), np.ascontiguousarray(rows, dtype), {}
    assert rows.shape[1] == defined["N_FEATURES"]
    widths = {"scores": defined["N_SCORES"], "probabilities": defined.get("N_CLASSES", 2)}
    for kind, width in widths.items():
        if function := getattr(compiled, f"{header.stem}_{kind}", None):
            results = np.full((len(rows), width + 1), np.nan, dtype)
            for row, result in zip(rows, results, strict=True):
                function(row.ctypes, result.ctypes)
            assert np.isnan(results[:, -1]).all(), "wrote past the end"
            found[kind] = results[:, :-1]
    if function := getattr(compiled, f"{header.stem}_label", None):
        found["label"] = np.array([function(row.ctypes) for row in rows])
    return found
