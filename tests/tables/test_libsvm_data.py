import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from maxmargin._native import engine
from maxmargin.tables.read import libsvm_data
from maxmargin.tables.read.libsvm_data import (
    precomputed_kernel,
    read_libsvm,
    select_features,
    used_indices,
)
from tests.tables.samples import as_file


def read(text):
    return read_libsvm(as_file(text))


def test_agrees_with_scikit_learn_across_chunks(monkeypatch):
    monkeypatch.setattr(libsvm_data, "_CHUNK_CHARACTERS", 200)
    rng = np.random.default_rng(0)
    dense = rng.normal(size=(200, 30)) * 10.0 ** rng.integers(-30, 30, 30)
    written = sparse.csr_matrix(dense * (rng.random(dense.shape) < 0.1))
    dump_svmlight_file(written, rng.normal(size=200), file := io.BytesIO(), comment="a comment")
    X, y = load_svmlight_file(as_file(file.getvalue()), zero_based=True)
    data = read(file.getvalue())
    assert_array_equal(data.features.toarray(), X.toarray())
    assert_array_equal(data.labels, y)


def test_comments_blank_lines_and_crlf():
    data = read("\ufeff# héllo\r\n+1\t0:.5  2:1e1 # why\r\n\r\n-1 \r\n")
    assert_array_equal(data.features.toarray(), [[0.5, 0, 10], [0, 0, 0]])
    assert (data.spellings, data.lines) == (["+1", "-1"], [2, 4])


def test_files_of_different_widths_get_common_columns():
    train, test = read("1 1:1 2147483647:2\n").features, read("1 1:3 5:4\n").features
    indices = np.union1d(used_indices(train), used_indices(test))
    assert_array_equal(indices, [1, 5, 2**31 - 1])
    assert_array_equal(select_features(train, indices).toarray(), [[1, 0, 2]])
    assert_array_equal(select_features(test, indices).toarray(), [[3, 4, 0]])


@pytest.mark.parametrize(
    "line",
    [
        *["a 1:1", "1,2 1:1", "1:1 2:1", "1e999 1:1"],
        *["1 1:", "1 :1", "1 1:1,5", "1 1:nan", "1 1:1e999", "1 1:1:1", "1 1:1_0", "1 1"],
        *["1 -1:1", "1 1.5:1", "1 2147483648:1", "1 qid:1", "1 2:1 1:1", "1 1:1 1:1"],
    ],
)
def test_a_malformed_line_is_named(line):
    with pytest.raises(ValueError, match="line 3: "):
        read(f"1 1:1\n\n{line}\n1 1:1\n")


def test_precomputed_kernels_follow_the_serial_numbers():
    serials, gram = precomputed_kernel(read("1 0:3 1:5 2:6 3:9\n2 0:1 1:4 2:0 3:5\n"))
    assert_array_equal(serials, [3, 1])
    assert_array_equal(gram, [[9, 5], [5, 4]])
    assert_array_equal(precomputed_kernel(read("1 0:? 1:7 2:8 3:9\n"), n_train=2)[1], [[7, 8]])


@pytest.mark.parametrize(
    "line", ["1 1:1 2:1", "1 0:2 2:1", "1 0:3 1:1 2:1", "1 0:1.5 1:1 2:1", "1"]
)
def test_a_malformed_kernel_row_is_named(line):
    with pytest.raises(ValueError, match="line 2: "):
        precomputed_kernel(read(f"1 0:1 1:1 2:1\n{line}\n"))


def awkward_numbers():
    """Numbers of every size and length, with ties and powers of ten and their neighbors."""
    random = np.random.default_rng(0)
    spread = random.normal(size=4000) * 10.0 ** random.integers(-30, 30, 4000)
    short = random.integers(-(10**7), 10**7, 6000) / 10.0 ** random.integers(0, 13, 6000)
    edges = np.outer([1, 9.999995, 9.9999949, 1.000005, 1.234565], 10.0 ** np.arange(-7, 8)).ravel()
    extremes = [0.0, -0.0, 5e-324, 1.7976931348623157e308, 2.0**53, 2.0**53 + 2]
    return np.r_[spread, short, edges, np.nextafter(edges, 0), np.nextafter(edges, 1e9), extremes]


@pytest.mark.parametrize("layout", ["{!r}", "{:g}", "{:+.15e}", "{:.16E}", "{:.25f}", "{:#.0f}"])
def test_numbers_are_read_as_python_reads_them(layout):
    words = [layout.format(value) for value in awkward_numbers()[:-3].tolist()]
    words += ["9007199254740993", "1e23", "1e-400", "-.5", "0e" + "9" * 400]
    text = "".join(f"{word}\t +7:{word}\n" for word in words)
    data, expected = read_libsvm(io.BytesIO(text.encode())), np.array(list(map(float, words)))
    assert data.labels.tobytes() == data.features.data.tobytes() == expected.tobytes()


@pytest.mark.parametrize("exact", [False, True])
def test_numbers_are_written_as_python_writes_them(exact):
    values = awkward_numbers()
    text = engine.format_libsvm(
        ["1"], np.array([0, len(values)]), np.zeros(len(values), int), values, exact=exact
    )
    words = [repr(each).removesuffix(".0") if exact else f"{each:g}" for each in values.tolist()]
    assert text.decode().split(" ") == ["1", *(f"0:{word}" for word in words), "\n"]
