"""Parses and writes the text of a LIBSVM model file, keeping LIBSVM's own conventions."""

import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import scipy.sparse as sp

from maxmargin._atomic import File, atomic_write
from maxmargin._native import engine
from maxmargin._types import Data, Floats, Indices
from maxmargin.tables.cells import PLAIN_NUMBER, quote
from maxmargin.tables.read.libsvm_data import join_chunks, parse_libsvm
from maxmargin.tables.read.streams import open_input, text_lines

#: The formulations, in the order of the flag -s.
SVM_TYPES = ("c_svc", "nu_svc", "one_class", "epsilon_svr", "nu_svr")
#: The kernels with their parameters, in the order of the flag -t.
KERNEL_TYPES = {
    "linear": (),
    "polynomial": ("degree", "gamma", "coef0"),
    "rbf": ("gamma",),
    "sigmoid": ("gamma", "coef0"),
    "precomputed": (),
}
#: The words with which a line of the header may start.
_KEYS = (
    *("svm_type", "kernel_type", "degree", "gamma", "coef0", "nr_class", "total_sv", "rho"),
    *("label", "probA", "probB", "prob_density_marks", "nr_sv"),
)
#: The number of score thresholds from which LIBSVM estimates a novelty detector's probabilities.
N_DENSITY_MARKS = 10
#: About how many numbers are written at a time, which bounds the memory of their text.
_VALUES_AT_ONCE = 1 << 17
_NUMBER = re.compile(PLAIN_NUMBER)
#: One past the largest C int, the type of LIBSVM's labels and counts.
_INT_END = 2**31
#: For each non-finite rho, a finite one that casts the same vote. A score of NaN is not positive.
_FINITE_RHO = {"inf": "1e30", "-inf": "-1e30", "nan": "1e30", "-nan": "1e30"}


def _empty() -> np.ndarray:
    return np.empty(0)


@dataclass(frozen=True)
class LibsvmModel:
    """The fields of a LIBSVM model file.

    Pair (i, j) of `labels` has the score Σ coefficient K − rho, which is positive for label i.
    """

    svm_type: str
    kernel_type: str
    #: Whichever of `degree`, `gamma` and `coef0` the kernel has.
    kernel_parameters: dict[str, float]
    rho: Floats
    #: Shape (n_classes − 1, n_vectors), or one row without classes.
    coefficients: Floats
    #: CSR, with feature index j in column j. For a precomputed kernel, the serial in column 0.
    vectors: Data
    labels: Indices = field(default_factory=_empty)
    n_support: Indices = field(default_factory=_empty)
    #: Platt scaling's A and B for each pair. In regression `prob_a` is the scale of the noise.
    prob_a: Floats = field(default_factory=_empty)
    prob_b: Floats = field(default_factory=_empty)
    density_marks: Floats = field(default_factory=_empty)

    @property
    def is_classifier(self) -> bool:
        return self.svm_type in SVM_TYPES[:2]


def write_libsvm_model(model: LibsvmModel, file: File) -> None:
    """Write a model file atomically, with enough digits to restore every number exactly."""
    header = {
        "svm_type": [model.svm_type],
        "kernel_type": [model.kernel_type],
        **{name: [model.kernel_parameters[name]] for name in KERNEL_TYPES[model.kernel_type]},
        "nr_class": [len(model.labels) if model.is_classifier else 2],
        "total_sv": [model.vectors.shape[0]],
        "rho": model.rho.tolist(),
        "label": model.labels.tolist(),
        "probA": model.prob_a.tolist(),
        "probB": model.prob_b.tolist(),
        "prob_density_marks": model.density_marks.tolist(),
        "nr_sv": model.n_support.tolist(),
    }
    lines = [
        " ".join([key, *map(_format_value, row)])
        for key, row in header.items()
        if row or key == "rho"
    ]
    count, size = model.vectors.shape[0], model.vectors.nnz + model.coefficients.size
    step = max(_VALUES_AT_ONCE * count // max(size, 1), 1)
    with atomic_write(file) as stream:
        stream.write("\n".join([*lines, "SV\n"]).encode())
        for start in range(0, count, step):
            part = model.vectors[start : start + step]
            rows = model.coefficients[:, start : start + step].T.tolist()
            heads = [" ".join(map(_format_value, row)) for row in rows]
            stream.write(
                engine.format_libsvm(heads, part.indptr, part.indices, part.data, exact=True)
            )


def _format_value(value: str | float) -> str:
    """Format a value with its shortest exact digits, and no ".0" on a whole number."""
    return str(value).removesuffix(".0")


class _Header:
    """The lines of a model file up to "SV", with accessors that validate their values."""

    def __init__(self, name: str, lines: Iterator[str]) -> None:
        self.name, self.length = name, 0
        self._entries: dict[str, tuple[int, list[str]]] = {}
        for self.length, line in enumerate(lines, 1):
            if not line.strip():
                continue
            key, *words = line.split()
            if key == "SV" and not words:
                return
            if key == "solver_type":
                raise ValueError(f"{name} is a LIBLINEAR model, and not a LIBSVM model")
            if key not in _KEYS or key in self._entries:
                raise ValueError(
                    f"{name}, line {self.length}: {quote(key)} does not belong here in the header "
                    "of a LIBSVM model"
                )
            self._entries[key] = self.length, words
        raise ValueError(f"{name} is truncated, or is not a LIBSVM model: it has no line 'SV'")

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def error(self, key: str, problem: str) -> ValueError:
        return ValueError(f"{self.name}, line {self._entries[key][0]}: {key} {problem}")

    def _words(self, key: str, count: int) -> list[str]:
        if key not in self:
            raise ValueError(f"{self.name} lacks the line {key!r}, which this model needs")
        words = self._entries[key][1]
        if len(words) != count:
            raise self.error(key, f"has {len(words):,} values, where {count:,} are needed")
        return words

    def choice(self, key: str, options: tuple[str, ...]) -> str:
        if (word := self._words(key, 1)[0]) not in options:
            raise self.error(key, f"is {quote(word)}, and must be one of {', '.join(options)}")
        return word

    def floats(self, key: str, count: int) -> Floats:
        for word in (words := self._words(key, count)):
            if not _is_finite_number(word):
                raise self.error(key, f"holds {quote(word)}, which is not a finite number")
        return np.array(words, dtype=float)

    def intercepts(self, count: int) -> Floats:
        """Return rho, made finite. Under `-w1 0` a pair has no vectors, and an infinite rho."""
        line, words = self._entries.get("rho", (0, []))
        if "rho" in self:
            self._entries["rho"] = line, [_FINITE_RHO.get(word, word) for word in words]
        return self.floats("rho", count)

    def optional_floats(self, key: str, count: int) -> Floats:
        return self.floats(key, count) if key in self else _empty()

    def integers(self, key: str, count: int, least: int) -> Indices:
        values = self.floats(key, count)
        if ((values != np.floor(values)) | (values < least) | (values >= _INT_END)).any():
            raise self.error(key, f"must be whole, from {least:,} to {_INT_END - 1:,}")
        return values.astype(np.int64)


def _is_finite_number(word: str) -> bool:
    return bool(_NUMBER.fullmatch(word)) and math.isfinite(float(word))


def read_libsvm_model(file: File) -> LibsvmModel:
    """Read and validate a model file. Memory follows the text, whatever sizes the header claims."""
    with open_input(file) as source:
        lines = text_lines(source)
        header = _Header(source.name, lines)
        svm_type = header.choice("svm_type", SVM_TYPES)
        kernel_type = header.choice("kernel_type", tuple(KERNEL_TYPES))
        parameters = {key: _kernel_parameter(header, key) for key in KERNEL_TYPES[kernel_type]}
        k = int(header.integers("nr_class", 1, least=1)[0])
        total = int(header.integers("total_sv", 1, least=0)[0])
        n_pairs = k * (k - 1) // 2
        rho, labels, n_support = header.intercepts(n_pairs), _empty(), _empty()
        prob_a, prob_b = (header.optional_floats(key, n_pairs) for key in ("probA", "probB"))
        if svm_type in SVM_TYPES[:2]:
            labels = header.integers("label", k, least=-_INT_END)
            n_support = header.integers("nr_sv", k, least=0)
            if len(np.unique(labels)) < k:
                raise header.error("label", "names a class twice")
            if n_support.sum() != total or (k == 1 and total):
                raise header.error("nr_sv", "does not fit total_sv and nr_class")
            if len(prob_a) != len(prob_b):
                raise ValueError(f"{source.name} needs both probA and probB, or neither")
        elif k != 2:
            raise header.error("nr_class", f"must be 2 for {svm_type}")
        coefficients, vectors = _read_vectors(header, lines, k - 1, total)
    if kernel_type == "precomputed":
        _check_serials(source.name, vectors)
    marks = header.optional_floats("prob_density_marks", N_DENSITY_MARKS)
    parts = rho, coefficients, vectors, labels, n_support, prob_a, prob_b, marks
    return LibsvmModel(svm_type, kernel_type, parameters, *parts)


def _kernel_parameter(header: _Header, key: str) -> float:
    if key == "degree":
        return int(header.integers(key, 1, least=0)[0])
    value = float(header.floats(key, 1)[0])
    if key == "gamma" and value < 0:
        raise header.error(key, "must not be negative")
    return value


def _read_vectors(
    header: _Header, lines: Iterator[str], width: int, total: int
) -> tuple[Floats, Data]:
    """Parse `total` lines of `width` coefficients and a support vector each. Return both."""
    rows: list[list[float]] = []
    unended: list[str] = []  # the place of the last vector, if its line has no line break

    def as_samples() -> Iterator[str]:
        """Yield the lines as a data file has them, with a label in place of the coefficients."""
        yield from [""] * header.length
        for number, line in enumerate(lines, header.length + 1):
            if not (words := line.split(maxsplit=width)):
                yield ""
                continue
            place = f"{header.name}, line {number}"
            if len(rows) == total:
                raise ValueError(f"{place}: more support vectors than total_sv, which is {total:,}")
            has_coefficients = len(words) >= width and all(map(_is_finite_number, words[:width]))
            if not line.endswith("\n"):
                if len(rows) + 1 < total or not has_coefficients:
                    raise ValueError(f"{place}: the line has no end, so the file is truncated")
                unended.append(place)
            if not has_coefficients:
                raise ValueError(f"{place}: must start with {width:,} finite coefficients")
            rows.append(list(map(float, words[:width])))
            yield " ".join(["0", *words[width:]])
        if len(rows) < total:
            raise ValueError(
                f"{header.name} is truncated: it has {len(rows):,} of {total:,} support vectors"
            )

    if total == 0:
        list(as_samples())
        return np.zeros((width, 0)), sp.csr_array((0, 1))
    try:
        vectors = join_chunks(list(parse_libsvm(as_samples(), header.name))).features
    except ValueError as error:
        if unended and str(error).startswith(unended[0] + ":"):
            raise ValueError(f"{error}. The line has no end, so the file is truncated") from None
        raise
    if unended:
        _check_unended(unended[0], vectors)
    return np.array(rows).T.copy(), vectors


def _check_unended(place: str, vectors: Data) -> None:
    """Handle a last line that has no line break: raise if it looks truncated, else warn.

    It looks truncated if the model is dense, and the last vector ends before all the others do.
    """
    others, last = vectors[:-1], vectors[-1:]
    is_dense = 2 * others.nnz > others.shape[0] * len(np.unique(vectors.indices))
    ends = others.indices[others.indptr[1:][np.diff(others.indptr) > 0] - 1]
    if is_dense and last.indices.max(initial=-1) < ends.min():
        raise ValueError(
            f"{place}: the line has no end, and its vector stops before feature {ends.min():,}, "
            "which all the others reach, so the file is truncated. Copy it again, or add a line "
            "break if it is whole"
        )
    message = "has no end. If the file is truncated, its last vector is incomplete."
    warnings.warn(f"{place} {message}", stacklevel=2)


def _check_serials(name: str, vectors: Data) -> None:
    """Raise unless each support vector is a single entry 0:serial, as precomputed kernels need."""
    serials = vectors.data
    is_serial = (serials == np.floor(serials)) & (serials >= 1) & (serials < _INT_END)
    if vectors.shape[1] != 1 or len(serials) != vectors.shape[0] or not is_serial.all():
        raise ValueError(f"{name}: with a precomputed kernel, each support vector must be 0:serial")
