"""The reader of LIBSVM's data format: on each line a label, then `index:value` pairs in order."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import scipy

from maxmargin._atomic import File
from maxmargin._idioms import lazy
from maxmargin._native import engine
from maxmargin._types import Data, Floats, Indices
from maxmargin.tables import limits
from maxmargin.tables.cells import PLAIN_NUMBER, is_plain_number, quote
from maxmargin.tables.read.streams import open_input, text_lines

#: This many characters are converted at a time, which bounds the memory of a stream.
_CHUNK_CHARACTERS = 1 << 20
#: One `index:value` pair.
_PAIR = re.compile(rf"\+?+[0-9]++:{PLAIN_NUMBER}")
#: A line of multi-label data, which starts with a list of labels or with none.
_SEVERAL_LABELS = re.compile(
    rf"(?:-?[0-9]++(?:,-?[0-9]++)++|{_PAIR.pattern})(?:[ \t]++{_PAIR.pattern})++"
)
#: The ? in `0:?`, which a precomputed kernel's test file may have for the serial number.
_UNKNOWN_SERIAL = re.compile(r"(?<=[ \t]0:)\?")


@dataclass(frozen=True)
class LibsvmData:
    """Samples read from LIBSVM text."""

    name: str
    labels: Floats
    #: The labels as they were written.
    spellings: list[str]
    #: Each sample's line in the file.
    lines: list[int]
    #: Where each sample's pairs start in `indices` and `values`, and where the last ends.
    starts: Indices
    indices: Indices
    values: Floats

    @lazy
    def features(self) -> Data:
        """CSR, with feature index j in column j: column 0 is empty in most files.

        It is built on first use, since importing SciPy's classes would double svm-scale's start.
        """
        shape = len(self.lines), int(self.indices.max(initial=0)) + 1
        return scipy.sparse.csr_array((self.values, self.indices, self.starts), shape)

    def take(self, rows: Indices) -> "LibsvmData":
        """Return the samples with the numbers `rows`."""
        spellings, lines = [self.spellings[row] for row in rows], [self.lines[row] for row in rows]
        X = self.features[rows]
        return LibsvmData(
            self.name, self.labels[rows], spellings, lines, X.indptr, X.indices, X.data
        )


def read_libsvm(source: File) -> LibsvmData:
    """Read a whole file. Memory follows the number of values, however large the indices are."""
    return join_chunks(list(stream_libsvm(source)))


def stream_libsvm(source: File) -> Iterator[LibsvmData]:
    """Read a file in chunks of bounded size, each as wide as its own largest index needs."""
    with open_input(source) as opened:
        yield from parse_libsvm(text_lines(opened), opened.name)


def is_libsvm(lines: Iterable[str]) -> bool:
    """Return whether the first lines of a file begin with a label and an `index:value` pair."""
    for line in lines:
        words = line.partition("#")[0].split(maxsplit=2)
        if words and not (is_plain_number(words[0]) or _SEVERAL_LABELS.fullmatch(line.strip())):
            return False
        if len(words) > 1:
            return bool(re.fullmatch(r"\w+:[^,;]*", words[1]))
    return False


def parse_libsvm(lines: Iterable[str], name: str) -> Iterator[LibsvmData]:
    """Parse lines in chunks. Blank lines and comments are skipped."""
    texts: list[str] = []
    numbers: list[int] = []
    size = 0
    for number, line in enumerate(lines, 1):
        text = line.partition("#")[0].strip()
        if not text:
            continue
        if size > _CHUNK_CHARACTERS:
            yield _convert(texts, numbers, name)
            texts, numbers, size = [], [], 0
        texts.append(text)
        numbers.append(number)
        size += len(text)
    if not texts:
        raise ValueError(f"{name} holds no samples")
    yield _convert(texts, numbers, name)


def _tidied(text: str, place: str) -> str:
    """Return a line with plain spacing, or raise an error that names its first malformed word."""
    # The test file of a precomputed kernel may leave the serial number open.
    text = _UNKNOWN_SERIAL.sub("0", " ".join(text.split()).replace(": ", ":"))
    label, *pairs = text.split()
    if _SEVERAL_LABELS.fullmatch(text):
        raise ValueError(
            f"{place}: this is multi-label LIBSVM text, which is not read; write a file for each "
            "label, in which a line starts with 1 or -1"
        )
    if pairs and pairs[0].startswith("qid:"):
        raise ValueError(f"{place}: this is SVMlight's ranking format; delete the qid: fields")
    if not is_plain_number(label):
        raise ValueError(f"{place}: the label {quote(label)} is not a number")
    for pair in pairs:
        if not _PAIR.fullmatch(pair):
            raise ValueError(f"{place}: {quote(pair)} is not index:number, such as 3:0.5")
    return text


def _convert(texts: list[str], lines: list[int], name: str) -> LibsvmData:
    """Turn lines into arrays. They are checked word by word only if the native parser declines."""
    if (parsed := engine.parse_libsvm("\n".join(texts))) is None:
        places = (f"{name}, line {line}" for line in lines)
        texts = [_tidied(*each) for each in zip(texts, places, strict=True)]
        parsed = engine.parse_libsvm("\n".join(texts))
    labels, starts, indices, values = parsed

    def refuse(is_bad: np.ndarray, problem: str, row_starts: Indices = starts) -> None:
        if is_bad.any():
            row = row_starts.searchsorted(is_bad.argmax(), side="right") - 1
            raise ValueError(f"{name}, line {lines[row]}: {problem}")

    refuse(np.isinf(labels), "the label is too large for float64", np.arange(len(labels)))
    refuse(np.isinf(values), "a value is too large for float64")
    most = limits.MAX_FEATURE_INDEX
    refuse(indices > most, f"a feature index is over the limit of {most:,}")
    falls = np.zeros(len(indices) + 1, bool)
    falls[1:-1] = indices[1:] <= indices[:-1]
    falls[starts] = False
    refuse(falls, "feature indices must rise from left to right, with no repeats")
    spellings = [text.split(maxsplit=1)[0] for text in texts]
    return LibsvmData(name, labels, spellings, lines, starts, indices.astype(np.int32), values)


def join_chunks(chunks: list[LibsvmData]) -> LibsvmData:
    """Concatenate chunks."""
    lengths = np.concatenate([[0], *(np.diff(chunk.starts) for chunk in chunks)])
    index_type = np.int32 if lengths.sum() < 2**31 else np.int64
    return LibsvmData(
        chunks[0].name,
        np.concatenate([chunk.labels for chunk in chunks]),
        [spelling for chunk in chunks for spelling in chunk.spellings],
        [line for chunk in chunks for line in chunk.lines],
        lengths.cumsum(dtype=index_type),
        np.concatenate([chunk.indices for chunk in chunks], dtype=index_type),
        np.concatenate([chunk.values for chunk in chunks]),
    )


def used_indices(features: Data) -> Indices:
    """Return the sorted feature indices that occur in a CSR matrix."""
    return np.unique(features.indices)


def select_features(features: Data, indices: Indices) -> Data:
    """Return the columns `indices` (sorted) of a CSR matrix. A column beyond its width is empty.

    Unlike SciPy's indexing, it allocates no array whose size grows with the matrix's width.
    """
    kept = np.isin(features.indices, indices)
    columns = np.searchsorted(indices, features.indices[kept])
    starts = features.indptr - np.flatnonzero(~kept).searchsorted(features.indptr)
    index_type = np.int32 if len(columns) < 2**31 else np.int64
    return scipy.sparse.csr_array(
        (features.data[kept], columns.astype(index_type), starts.astype(index_type)),
        shape=(features.shape[0], len(indices)),
    )


def precomputed_kernel(data: LibsvmData, n_train: int | None = None) -> tuple[Indices, Floats]:
    """Read samples of the form `label 0:serial 1:K(x, x₁) 2:K(x, x₂) ...`, as for `-t 4`.

    Without `n_train` they are training samples: the result is their serial numbers, counted from
    1, and their Gram matrix. With it they are test samples, whose serial numbers mean nothing:
    the result is 1, ..., n_train, and the kernel values against those training samples.
    """
    features = data.features
    counts = np.diff(features.indptr)
    # Indices rise, so a row is complete exactly when its last index is its length less one.
    last = np.append(-1, features.indices)[features.indptr[1:]]
    incomplete = (last != counts - 1) | (counts <= (n_train or 1))
    if incomplete.any():
        raise ValueError(
            f"{data.name}, line {data.lines[incomplete.argmax()]}: a precomputed kernel needs "
            "0:serial and then a value for every training sample, zeros included"
        )
    if n_train is None:
        written = features.data[features.indptr[:-1]]
        invalid = (written != np.floor(written)) | (written < 1) | (written >= counts.min())
        if invalid.any():
            raise ValueError(
                f"{data.name}, line {data.lines[invalid.argmax()]}: the serial number at index 0 "
                f"must be a whole number from 1 to {counts.min() - 1}, the length of a kernel row"
            )
        serials = written.astype(np.int64)
    else:
        serials = np.arange(1, n_train + 1)
    return serials, features.data[features.indptr[:-1, None] + serials]
