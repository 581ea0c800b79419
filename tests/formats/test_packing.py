"""Packed arrays keep their bits, are as small as their contents, and cannot harm a reader."""

import io
import struct
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp

import maxmargin as mm
from maxmargin.formats.saved import container
from tests.formats.models import loaded, saved
from tests.formats.test_damaged_models import join, split
from tests.formats.test_saving import assert_same_model

ROWS = 1003
#: Both zeros, both infinities, NaNs with payloads, and the ends of float32's range and just beyond.
ODD = np.append(
    np.array([0x7FF0000020000000, 0xFFF8000000000001, 0x7FF8000000000000], "u8").view(float),
    [0.0, -0.0, np.inf, -np.inf, 5e-324, 2.0**-149, 2.0**-127, 2.0**-126, 2.0**127, 2.0**128],
)


def unpacked_by_the_docs(data, dtype, count, columns):
    """Decode a packed array from docs/formats.md alone."""
    stream, n, words = io.BytesIO(data), count // columns, f"<u{dtype.itemsize}"

    def bits(size):
        packed = np.frombuffer(stream.read(-(-size // 8)), np.uint8)
        return np.unpackbits(packed, count=size, bitorder="little")

    matrix = np.zeros((n, columns), words)
    for column in matrix.T:
        width, is_sparse, size = struct.unpack("<BBH", stream.read(4))
        dictionary = np.frombuffer(stream.read(size * dtype.itemsize), words)
        has_code = bits(n) == 1 if is_sparse else np.ones(n, bool)
        codes = bits(has_code.sum() * width).reshape(-1, width) @ 2 ** np.arange(width, dtype="u8")
        if size:
            codes = dictionary[codes]
        elif dtype == np.float64 and width == 32:
            codes = codes.astype("u4").view("f4").astype(float).view(words)
        column[has_code] = codes
    assert stream.read() == bytes(8)
    return matrix.view(dtype).ravel()


def written(array):
    container.write_container(file := io.BytesIO(), {}, [array])
    return file.getvalue()


def read(content):
    return container.unpack(*container.read_container(io.BytesIO(content)))[1][0]


def packed_bits(array):
    """Check that the array is packed and comes back whole. Return the bits that a number took."""
    again = read(content := written(array))
    assert (again.dtype, again.shape, again.flags.fnc) == (
        array.dtype,
        array.shape,
        array.flags.fnc,
    )
    assert again.tobytes() == array.tobytes()
    assert again.flags.writeable
    manifest, body = split(content)
    (entry,) = manifest["arrays"]
    flat = unpacked_by_the_docs(body, array.dtype, array.size, entry["packed"]["columns"])
    assert flat.tobytes() == array.tobytes(entry["order"])
    return 8 * len(body) / array.size


def table(rng):
    """Columns of 1, 1, 4, 32, 64 and about 1 + 6.4 bits, which is 18.2 on average."""
    real = rng.normal(size=ROWS)
    kinds = [real > 0, np.full(ROWS, 0.1), rng.integers(16, size=ROWS) / 7, real.astype("f4"), real]
    return np.column_stack([*kinds, np.where(rng.random(ROWS) < 0.1, real, 0)])


#: For each kind of array, how to draw it, and the bits that its numbers need.
KINDS = {
    "bits": (lambda rng: 1.0 * (rng.random((ROWS, 9)) < 0.03), 1),
    "bits in bytes": (lambda rng: rng.integers(2, size=(ROWS, 9), dtype="u1"), 1),
    "booleans": (lambda rng: rng.random((ROWS, 9)) < 0.5, 1),
    "zeros": (lambda _: np.zeros((ROWS, 9)), 1),
    "negative zeros": (lambda _: np.full((ROWS, 9), -0.0), 1),
    "pixels": (lambda rng: rng.integers(256, size=(ROWS, 40)) / 255, 8.4),
    "standardized": (lambda rng: rng.integers(4, size=(ROWS, 30)) - rng.random(30), 2.3),
    "float32": (lambda rng: rng.normal(size=(ROWS, 9)).astype("f4").astype(float), 32),
    "mostly zeros": (lambda rng: rng.random((ROWS, 9)) * (rng.random((ROWS, 9)) < 0.1), 7.6),
    "table": (table, 18.6),
    "odd numbers": (lambda rng: rng.choice(ODD, (ROWS, 9)), 4.1),
    "Fortran order": (lambda rng: np.asfortranarray(rng.integers(8, size=(ROWS, 9)) / 3), 3.1),
    "strided": (lambda rng: rng.integers(8, size=(ROWS, 4, 6))[:, ::2], 3),
    "indices": (lambda _: np.arange(2048, dtype="i4"), 11),
    "negative integers": (lambda rng: rng.integers(-2, 2, size=9 * ROWS, dtype="i2"), 2),
    "few float32s": (lambda rng: rng.choice(np.float32([0, -0.0, np.nan]), 9 * ROWS), 2),
    "the largest dictionary": (lambda _: (np.arange(4 * 65535) // 4) / 3, 32),
    "a value too many": (lambda _: (np.arange(4 * 65536) // 4) / 2, 32),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_array_keeps_its_bits_in_little_space(kind):
    draw, bits = KINDS[kind]
    assert packed_bits(draw(np.random.default_rng(0))) <= bits + 0.1


def test_every_width_of_code():
    rng = np.random.default_rng(0)
    for width in range(1, 65):
        values = rng.integers(2**width, size=301, dtype="u8")
        packed_bits(np.column_stack([values, values * (values % 3 == 0), 0 * values]))


def test_one_odd_number_among_float32s_is_kept():
    column = np.random.default_rng(0).normal(size=ROWS).astype("f4").astype(float)
    matrix = np.tile(column[:, None], len(ODD) + 1) * 2.0 ** np.arange(len(ODD) + 1) ** 2 / 2.0**90
    matrix[-1] = [*ODD, 1 + 2.0**-24]
    packed_bits(np.column_stack([matrix, np.zeros_like(matrix)]))


@pytest.mark.parametrize("shape", [(), (0, 5), (5, 0), (ROWS, 9)])
def test_real_numbers_are_stored_as_they_are(shape):
    array = np.random.default_rng(0).normal(size=shape)
    assert split(written(array))[1] == array.tobytes()
    assert read(written(array)).shape == shape


@pytest.mark.parametrize("form", [np.uint8, np.float64, sp.csr_array])
def test_a_model_of_fingerprints_is_as_small_as_their_bits(form):
    X = np.random.default_rng(0).random((120, 2048)) < 0.03
    model = mm.SVC().fit(form(1.0 * X), np.arange(120) % 2)
    assert_same_model(model, form(1.0 * X[:5]))
    assert len(saved(model)) < 1.25 * X.size / 8


def test_a_model_of_many_classes_keeps_its_certificates():
    X = np.random.default_rng(0).normal(size=(90, 3))
    with pytest.warns(match="converge"):
        model = mm.SVC(max_iter=4).fit(X, np.arange(90) % 30)
    assert loaded(saved(model)).certificate_ == model.certificate_
    assert {part.status for part in model.certificate_.parts} == {"optimal", "iteration_limit"}
    assert loaded(saved(model)).certificate_ == model.certificate_


@pytest.mark.parametrize("status", [-1, 0.5, 6, np.nan])
def test_an_unknown_status_of_a_part_is_refused(status):
    manifest, body = split(saved(mm.SVR().fit([[0], [1]], [0, 1])))
    assert manifest["arrays"][-1]["shape"] == [1, 4]
    body[-32:-24] = struct.pack("<d", status)
    with pytest.raises(ValueError, match="status is unknown"):
        loaded(join(manifest, body))


def forged(data, shape=(8,), columns=1, dtype="<f8"):
    packed = {"columns": columns, "bytes": len(data) + 8}
    entry = {"dtype": dtype, "shape": shape, "order": "C", "packed": packed}
    return join({"arrays": [entry]}, data + bytes(8))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (forged(b"\1\0\0\0\xff", shape=[2**40]), "larger than the file"),
        (forged(b"\1\0\0\0\xff", shape=[9]), "cut short"),
        (forged(b"\1\1\0\0\xff"), "cut short"),
        (forged(b"\1\0\xff\xff\xff"), "cut short"),
        (forged(b"\1\0\0\0\xff\0"), "left over"),
        (forged(b"\1\0\1\0" + bytes(8) + b"\x80"), "not in its column's dictionary"),
        (forged(b"\0\0\0\0"), "does not allow"),
        (forged(b"\x39\0\0\0" + bytes(57)), "does not allow"),
        (forged(b"\x09\0\0\0" + bytes(9), dtype="|u1"), "does not allow"),
        (forged(b"\1\2\0\0\0"), "does not allow"),
        (forged(b"\1\0\0\0\xff", dtype="<U9999999"), "does not allow"),
        (forged(b"\2\0\0\0\xff\xff", dtype="|b1"), "booleans holds other values"),
        *((forged(b"\1\0\0\0\xff", columns=n), "does not allow") for n in (0, -1, 3, 2**70, 1.0)),
    ],
    ids=range(17),
)
def test_a_forged_array_is_refused_in_little_memory(content, message):
    assert read(forged(b"\1\0\0\0\x05", dtype="<i8")).tolist() == [1, 0, 1, 0, 0, 0, 0, 0]
    tracemalloc.start()
    with pytest.raises(ValueError, match=message):
        read(content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_changed_bytes_with_a_true_checksum_are_read_or_refused():
    array = table(np.random.default_rng(0))[:45, [0, 1, 2, 3, 5, 5]]
    manifest, body = split(written(array))
    refused = 0
    for at in range(len(body)):
        for flip in (1, 64):
            try:
                found = read(join(manifest, body[:at] + bytes([body[at] ^ flip]) + body[at + 1 :]))
            except ValueError:
                refused += 1
            else:
                assert found.shape == array.shape
    assert 30 < refused < len(body)
