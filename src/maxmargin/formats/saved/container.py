"""The layout of a saved model: a header, a JSON manifest, arrays and a checksum.

docs/formats.md is the specification. In the manifest, a type that JSON lacks becomes an object with
one key, such as {"tuple": [...]}. No size that the file claims is allocated in advance, and a
packed number takes at least a bit, so memory stays in proportion to the bytes really read.
"""

import hashlib
import json
import math
import os
import re
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import scipy.sparse as sp

from maxmargin import kernels
from maxmargin._arrays import canonical_csr
from maxmargin._atomic import File, atomic_write
from maxmargin.formats.saved import packing

#: The file's first bytes. As in PNG, they reveal a transfer that changed line ends or high bits.
MAGIC = b"\x89MAXM\r\n\x1a"
#: The version of the format. A file with a higher one is refused.
VERSION = 2
#: The largest manifest that is written or read.
MAX_MANIFEST_BYTES = 1 << 30
#: The magic, the version, and the lengths of the manifest and of the arrays.
_HEADER = struct.Struct("<8sIQQ")
#: The length of the SHA-256 digest that ends the file.
_CHECKSUM_BYTES = 32
#: The most bytes in one read or write.
_CHUNK_BYTES = 1 << 24
#: The allowed array types: booleans, little-endian numbers, fixed-width text, dates and durations.
_DTYPE = re.compile(r"\|[biu]1|<[iuf][248]|(?:<U|\|S)[1-9][0-9]{0,7}|<[Mm]8\[[0-9]{0,9}[A-Za-z]+\]")
#: The types that JSON has for single values, beside None.
_SCALARS = (str, float, int)
#: The deepest nesting that is decoded. It is enough for a sum of fifty kernels.
MAX_DEPTH = 64
#: The kernels that wrap a Python function, and so cannot be saved.
_MADE_OF_CODE = (kernels.FromDifference, kernels.FromFeatures, kernels.FromFunction)
#: The kernels that their parameters describe in full, by name.
PLAIN_KERNELS: dict[str, type[kernels.Kernel]] = {
    name: kind
    for name in kernels.__all__
    if isinstance(kind := getattr(kernels, name), type)
    and issubclass(kind, kernels.Kernel)
    and kind not in (kernels.Kernel, *_MADE_OF_CODE)
}


def write_container(file: File, manifest: dict[str, Any], arrays: Sequence[np.ndarray]) -> None:
    """Write the manifest and the arrays atomically, with a header and a checksum."""
    stored = [_stored(array) for array in arrays]
    entries, bodies = [entry for entry, _ in stored], [body.data for _, body in stored]
    text = json.dumps(manifest | {"arrays": entries}, allow_nan=False).encode()
    if len(text) > MAX_MANIFEST_BYTES:
        raise ValueError(f"The model holds more text than the limit of {MAX_MANIFEST_BYTES:,} B.")
    header = _HEADER.pack(MAGIC, VERSION, len(text), sum(map(len, bodies)))
    chunks: list[bytes | memoryview] = [header, text, *bodies]
    checksum = hashlib.sha256()
    with atomic_write(file) as stream:
        for chunk in chunks:
            checksum.update(chunk)
            _write_all(stream, chunk)
        _write_all(stream, checksum.digest())


def _write_all(stream: BinaryIO, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        # An unbuffered file may take only a part.
        written = stream.write(rest[:_CHUNK_BYTES])
        rest = rest[_CHUNK_BYTES if written is None else written :]


def _stored(array: np.ndarray) -> tuple[dict[str, Any], np.ndarray]:
    """Return the manifest's description of an array, and its bytes, packed if that pays."""
    array = array.astype(array.dtype.newbyteorder("<"), copy=False)
    if not _DTYPE.fullmatch(array.dtype.str):
        raise TypeError(f"Arrays of {array.dtype} cannot be saved. Use numbers, strings or dates.")
    # BLAS rounds differently in the two orders, and a loaded model must give the same bits.
    order: Any = "F" if array.flags.fnc else "C"
    entry = {"dtype": array.dtype.str, "shape": list(array.shape), "order": order}
    flat, row_length = array.ravel(order), (array.shape or (1,))[-1 if order == "C" else 0]
    if (packed := packing.pack(flat, row_length)) is None:
        return entry, flat.view(np.uint8)
    return entry | {"packed": {"columns": packed.columns, "bytes": len(packed.data)}}, packed.data


@contextmanager
def opened(file: File) -> Iterator[BinaryIO]:
    """Yield a binary stream for a path, an open file, or "-" for standard input."""
    if file == "-":
        yield sys.stdin.buffer
    elif isinstance(file, str | os.PathLike):
        with open(file, "rb") as stream:
            yield stream
    elif hasattr(file, "read") and not hasattr(file, "encoding"):
        yield file
    else:
        raise TypeError(f"Expected a path or a file opened with 'rb', not {type(file).__name__}.")


def name_of(file: File) -> str:
    """Return the file's name as error messages show it."""
    if isinstance(file, str | os.PathLike):
        return "standard input" if file == "-" else os.fspath(file)
    return str(getattr(file, "name", "the input"))


def read_container(file: File) -> tuple[bytes, bytes]:
    """Return the manifest's text and the arrays' bytes, after verifying the checksum."""
    name = name_of(file)
    with opened(file) as stream:
        header = _read_up_to(stream, _HEADER.size)
        if not header or not MAGIC.startswith(header[: len(MAGIC)]):
            raise ValueError(f"{name} is not a saved maxmargin model{_format_hint(header)}")
        cut_short = ValueError(f"{name} is truncated or damaged; copy or save it again")
        if len(header) < _HEADER.size:
            raise cut_short
        _, version, text_size, body_size = _HEADER.unpack(header)
        if version > VERSION:
            raise ValueError(
                f"{name} has format version {version}, and this maxmargin reads up to {VERSION}; "
                "upgrade maxmargin"
            )
        if version < 1 or text_size > MAX_MANIFEST_BYTES:
            raise cut_short
        text, body = _read_up_to(stream, text_size), _read_up_to(stream, body_size)
        stored = _read_up_to(stream, _CHECKSUM_BYTES)
        # A file that the caller opened may hold other data after the model.
        has_more = stream is not file and stream.read(1)
    if len(stored) < _CHECKSUM_BYTES or has_more:
        raise cut_short
    checksum = hashlib.sha256(header + text)
    checksum.update(body)
    if checksum.digest() != stored:
        raise ValueError(f"{name} is damaged: its checksum does not match; copy or save it again")
    return text, body


def _format_hint(header: bytes) -> str:
    """Return a hint for an error message if the header is a LIBSVM model's or a pickle's."""
    if header.startswith(b"svm_type"):
        return "; it is a LIBSVM model, which from_libsvm and svm-predict read"
    return "; it looks like a pickle, which is never loaded" if header[:1] == b"\x80" else ""


def _read_up_to(stream: BinaryIO, size: int) -> bytes:
    """Read `size` bytes, or fewer at the end of the file. Memory grows only as bytes arrive."""
    chunks = []
    while size > 0 and (chunk := stream.read(min(size, _CHUNK_BYTES))):
        chunks.append(chunk)
        size -= len(chunk)
    return b"".join(chunks)


def unpack(text: bytes, body: bytes) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Return the parsed manifest, without its field "arrays", and the validated arrays."""
    manifest = json.loads(text)
    arrays, rest = [], np.frombuffer(body, np.uint8)
    for entry in manifest.pop("arrays"):
        shape, order, packed = entry["shape"], entry["order"], entry.get("packed")
        is_shape = len(shape) <= 4 and all(type(size) is int and size >= 0 for size in shape)
        if not (is_shape and _DTYPE.fullmatch(entry["dtype"]) and order in ("C", "F")):
            raise ValueError("an array has a type or a shape that the format does not allow")
        dtype, count = np.dtype(entry["dtype"]), math.prod(shape)
        size = count * dtype.itemsize if packed is None else packed["bytes"]
        if not 0 <= size <= len(rest):
            raise ValueError("the arrays are larger than the file")
        data, rest = rest[:size], rest[size:]
        if packed is None:
            flat = data.view(dtype).copy()
        else:
            flat = packing.unpack(packing.Packed(packed["columns"], data), dtype, count)
        if dtype.kind == "U" and flat.view("<u4").max(initial=0) > sys.maxunicode:
            raise ValueError("an array of text is not Unicode")
        if dtype.kind == "b" and flat.view(np.uint8).max(initial=0) > 1:
            raise ValueError("an array of booleans holds other values")
        arrays.append(flat.reshape(shape, order=order))
    if len(rest):
        raise ValueError("the arrays are smaller than the file")
    return manifest, arrays


def encode(value: Any, arrays: list[np.ndarray], depth: int = 0) -> Any:
    """Return `value` as JSON, and append its arrays to `arrays`. Raise TypeError if not data."""

    def inner(item: Any) -> Any:
        return encode(item, arrays, depth + 1)

    if isinstance(value, np.generic):
        if isinstance(value, np.datetime64 | np.timedelta64):
            return {"scalar": inner(np.array([value]))}
        value = float(value) if isinstance(value, np.floating) else value.item()
    match value:
        case float() if not math.isfinite(value):
            return {"float": repr(value)}
        case None | bool() | int() | float() | str():
            return value
        case list():
            return list(map(inner, value))
        case tuple():
            return {"tuple": list(map(inner, value))}
        case dict():
            return {"dict": [[inner(key), inner(item)] for key, item in value.items()]}
        case range():
            return list(value)
        case np.ndarray() if value.dtype.kind in "OT" and value.ndim == 1:
            return {"objects": list(map(inner, value))}
        case np.ndarray():
            arrays.append(np.asarray(value))
            return {"array": len(arrays) - 1}
        case kernels.Kernel() if PLAIN_KERNELS.get(type(value).__name__) is type(value):
            parameters = {name: inner(item) for name, item in value.get_params(deep=False).items()}
            return {"kernel": [type(value).__name__, parameters]}
        case _ if sp.issparse(value):
            csr = canonical_csr(value)
            return {"csr": list(map(inner, (csr.shape[1], csr.indptr, csr.indices, csr.data)))}
        case _ if callable(value):
            raise TypeError(
                f"The model holds the callable {getattr(value, '__name__', type(value).__name__)}, "
                "and a saved model holds no code. Build the kernel from maxmargin.kernels, "
                "precompute it, or use pickle for a file that you trust."
            )
        case _ if hasattr(value, "__array__"):
            return encode(np.asarray(value), arrays, depth)
    raise TypeError(f"The model holds a {type(value).__name__}, which is not plain data.")


def decode(data: Any, arrays: Sequence[np.ndarray]) -> Any:
    """Invert `encode`, on untrusted data."""
    # Each array may be used only once, or a short manifest could multiply a large array.
    unused = dict(enumerate(arrays))

    def value_of(data: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"values are nested deeper than the limit of {MAX_DEPTH}")
        if data is None or isinstance(data, _SCALARS):
            return data
        inner = partial(value_of, depth=depth + 1)
        match data:
            case {"array": int(number)} if number in unused:
                return unused.pop(number)
            case list():
                return list(map(inner, data))
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"tuple": list(items)}:
                return tuple(map(inner, items))
            case {"dict": list(items)}:
                return {inner(key): inner(item) for key, item in items}
            case {"objects": list(items)}:
                return np.fromiter(map(inner, items), dtype=object)
            case {"scalar": array}:
                return inner(array)[0]
            case {"kernel": [str(name), dict(parameters)]}:
                if (kernel := PLAIN_KERNELS.get(name)) is None:
                    raise ValueError(f"the kernel {name[:40]!r} is unknown to this version")
                return kernel(**{name: inner(item) for name, item in parameters.items()})
            case {"csr": [int(width), starts, columns, values]}:
                return _checked_csr(width, inner(starts), inner(columns), inner(values))
        raise ValueError(f"{str(data)[:60]} is not a value of this format")

    return value_of(data, 0)


def _checked_csr(width: int, starts: Any, columns: Any, values: Any) -> sp.csr_array:
    """Validate the parts of a CSR array, and build it. SciPy's loops would follow bad indices."""
    if not (
        starts.ndim == columns.ndim == values.ndim == 1
        and starts.dtype.kind == columns.dtype.kind == "i"
        and values.dtype == np.float64
        and starts[0] == 0
        and starts[-1] == len(columns) == len(values)
        and (starts[:-1] <= starts[1:]).all()
        and ((columns >= 0) & (columns < width)).all()
        and np.isin(np.flatnonzero(np.diff(columns) <= 0) + 1, starts).all()
    ):
        raise ValueError("a sparse matrix is malformed")
    return sp.csr_array((values, columns, starts), shape=(len(starts) - 1, width))
