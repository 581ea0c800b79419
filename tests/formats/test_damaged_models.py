"""A damaged file is refused with a ValueError, even if its checksum has been made to match.

Files are taken apart and put together here from docs/formats.md alone.
"""

import hashlib
import json
import random
import struct
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn import svm

import maxmargin as mm
from maxmargin import kernels
from tests.formats import models
from tests.formats.models import data, loaded, outputs, saved

ODD_VALUES = [None, True, -1, 0, 1, 3, 2**31, 10**30, 0.5, 1e308, "", "x", [], {}, [[]]]
ODD_VALUES += [{"float": "nan"}, {"array": 0}, {"kernel": ["Spectrum", {}]}, {"dict": []}]


def split(content):
    (length,) = struct.unpack_from("<Q", content, 12)
    return json.loads(content[28 : 28 + length]), bytearray(content[28 + length : -32])


def join(manifest, body, version=2):
    text = manifest if isinstance(manifest, bytes) else json.dumps(manifest).encode()
    content = b"\x89MAXM\r\n\x1a" + struct.pack("<IQQ", version, len(text), len(body)) + text + body
    return content + hashlib.sha256(content).digest()


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.fixture(scope="module")
def content():
    X, y, _ = data(mm.SVC(), form=sp.csr_array)
    kernel = kernels.OnColumns(kernels.RBF(), [0, 3]) + kernels.Linear()
    return saved(mm.SVC(kernel=kernel, probability=True).fit(X[:12], y[:12]))


def test_every_truncation_and_every_changed_byte_is_refused(content):
    assert join(*split(content)) == content
    for at in range(len(content)):
        with pytest.raises(ValueError, match=r"truncated|not a saved"):
            loaded(content[:at])
        with pytest.raises(ValueError, match=r"damaged|not a saved|format version"):
            loaded(content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :])


def test_a_newer_format_says_to_upgrade(content):
    with pytest.raises(ValueError, match=r"version 3.*upgrade"):
        loaded(join(*split(content), version=3))


def test_claimed_sizes_allocate_nothing(content, tmp_path):
    manifest, body = split(content)
    manifest["arrays"][0]["shape"] = [2**31]
    tracemalloc.start()
    for claim in (content[:20] + struct.pack("<Q", 2**40) + content[28:], join(manifest, body)):
        (tmp_path / "model").write_bytes(claim)
        with pytest.raises(ValueError, match=r"truncated|larger than the file"):
            mm.load(tmp_path / "model")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"SVC"', '"os.system"', "unknown to this version"),
        ('"RBF"', '"check_kernel"', "unknown to this version"),
        ('"Linear", {}', '"FromFunction", {"function": "dot"}', "unknown to this version"),
        ('"tol"', '"checkpoint"', "unknown to this version"),
        ('["gamma", 0.0]', '["gamma", 0.0], ["bias", 1]', "'bias' is unknown"),
        ("[0, 3]", "[0, 4]", "column 4"),
        ('["n_features", 4]', '["n_features", 5]', "does not fit"),
        ('["n_samples", 12]', '["n_samples", 2]', "'support' is out of range"),
        ('{"csr": [4', '{"csr": [3', "sparse matrix is malformed"),
        ('"<f8"', '"|O8"', "does not allow"),
        ('"gamma": 1.0', '"gamma": -1.0', "'gamma' parameter"),
        ('"table": null', '"table": ' + "[" * 10**5, "not a consistent"),
    ],
    ids=range(12),
)
def test_inconsistencies_are_named(content, old, new, message):
    manifest, body = split(content)
    with pytest.raises(ValueError, match=message):
        loaded(join(json.dumps(manifest).replace(old, new).encode(), body))


def subjects():
    X, y, new = data(mm.SVC())
    X, y, new = X[:15], y[:15], new[:3]
    yield saved(mm.SVC(probability=True).fit(sp.csr_array(X), y)), new
    yield saved(mm.NuSVR(kernel="precomputed").fit(X @ X.T, y)), new @ X.T
    yield saved(mm.SVDD(kernel=kernels.Normalized(kernels.Polynomial())).fit(X)), new
    yield saved(mm.SVC(kernel=kernels.Subsequence(2)).fit(["abc", "cba"], ["p", "q"])), ["ab"]
    yield saved(mm.from_sklearn(svm.SVC().fit(X, y))), new
    yield saved(mm.LinearSVC().fit(X, y).sparsify()), new
    yield saved(mm.Nystroem(n_components=3).fit(X)), new
    yield saved(mm.RandomFourierFeatures(n_components=3).fit(X)), new
    yield saved(mm.SVCCV(Cs=1, gammas=1, cv=2).fit(X, y)), new
    columns = models.table_columns()
    yield models.fitted_on_table(mm.SVC(), models.as_csv(columns), target="kind")[0], columns


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")
def test_mutants_with_a_true_checksum_predict_or_are_refused():
    rng, accepted, refused = random.Random(0), 0, 0
    for content, X in subjects():
        for _ in range(200):
            manifest, body = split(content)
            node, key = rng.choice(list(places(manifest)))
            if (draw := rng.random()) < 0.3:
                body[rng.randrange(len(body))] = rng.choice([0, 1, 127, 128, 255])
            elif draw < 0.4:
                del node[key]
            else:
                node[key] = rng.choice(ODD_VALUES)
            try:
                results = outputs(loaded(join(manifest, body)), X)
            except ValueError:
                refused += 1
                continue
            assert all(isinstance(result, np.ndarray) for result in results.values())
            accepted += 1
    assert min(accepted, refused) > 200
