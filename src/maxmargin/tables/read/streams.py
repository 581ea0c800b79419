"""Opening and decompressing an input, and decoding its bytes into lines of text."""

import bz2
import codecs
import gzip
import io
import lzma
import math
import os
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, BinaryIO

from maxmargin._atomic import File
from maxmargin.tables import limits

#: Enough of a file's start to tell its format.
_HEAD_BYTES = 4096
#: A table may be compressed twice over. The limit stops an archive that contains itself.
_MAX_LAYERS = 3
#: The exceptions that reading a truncated or damaged stream may raise.
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
#: The bytes in the first block of text. It is small, since the header is sought line by line.
_FIRST_BLOCK = 1 << 14
#: The second block has this many times as many, so that a long file soon reaches the fast parser.
_GROWTH = 64
#: Blocks grow up to this many bytes, which bounds the memory.
_LARGEST_BLOCK = 1 << 22
#: The encodings that need no flag, in order of preference. The first two need a byte-order mark.
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252"]
#: The candidates for text with many zero bytes, which digits and delimiters have in these
#: encodings.
_WIDE_ENCODINGS = ["utf_32", "utf_16", "utf_16_le", "utf_16_be"]


@dataclass(frozen=True)
class Input:
    """An open, decompressed input. `kind` is "text", "parquet" or "xlsx"; the last two can seek."""

    name: str
    kind: str
    head: bytes
    stream: BinaryIO


class _Layer(io.RawIOBase):
    """A raw or decompressed stream, whose first bytes are available as `head`.

    Given the compressed layer `packed` that it is read from, it enforces the limit on expansion.
    """

    def __init__(self, name: str, stream: Any, packed: "_Layer | None" = None) -> None:
        self._name, self._stream, self._packed = name, stream, packed
        self.consumed = 0
        # Decompressing well ahead refuses a bomb before any time is spent on parsing it.
        ahead = _HEAD_BYTES if packed is None else 4 * limits.FREE_EXPANSION_BYTES
        pieces = []
        while self.consumed < ahead and (piece := self._fetch(min(ahead, 1 << 16))):
            pieces.append(piece)
        start = b"".join(pieces)
        self.head, self._pending = start[:_HEAD_BYTES], io.BytesIO(start)

    def _fetch(self, size: int) -> bytes:
        """Read up to `size` bytes from the underlying stream, and check the expansion so far."""
        try:
            data = self._stream.read(size)
        except _DAMAGE as error:
            raise ValueError(f"{self._name} is truncated or damaged: {error}") from error
        if isinstance(data, str):
            raise TypeError(f"{self._name} is open in text mode; open it with 'rb'")
        self.consumed += len(data)
        if self._packed is not None:
            limits.check_expansion(self._name, self._packed.consumed, self.consumed)
        return data

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._pending.read(len(buffer)) or self._fetch(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def open_input(source: File) -> Iterator[Input]:
    """Open `source`, undoing gzip, bzip2, xz and zip. Contents decide, never the file's name."""
    with ExitStack() as opened:
        if source == "-":
            name, file = "standard input", sys.stdin.buffer
        elif isinstance(source, str | os.PathLike):
            name, file = os.fspath(source), opened.enter_context(open(source, "rb"))
        else:
            name, file = str(getattr(source, "name", "the input")), source
        can_rewind = file.seekable() and file.tell() == 0
        outermost = layer = _Layer(name, file)

        def seekable() -> BinaryIO:
            """Rewind the current layer, copying it to a temporary file if it cannot seek."""
            whole = file
            if layer is not outermost or not can_rewind:
                whole = opened.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(layer, whole)
            else:
                outermost.consumed = whole.seek(0, os.SEEK_END)
            whole.seek(0)
            return whole

        for _ in range(_MAX_LAYERS):
            head = layer.head
            limits.refuse_foreign(name, head)
            if head.startswith(b"PAR1\x15"):
                yield Input(name, "parquet", head, seekable())
                return
            if head.startswith(b"PK\x03\x04"):
                archive = seekable()
                inner = _only_member(name, archive)
                if inner is None:
                    yield Input(name, "xlsx", head, archive)
                    return
            elif (inner := _decompressor(layer)) is None:
                yield Input(name, "text", head, io.BufferedReader(layer, 1 << 16))
                return
            layer = _Layer(name, opened.enter_context(inner), packed=outermost)
        raise ValueError(f"{name} is compressed several times over; decompress it first")


def _decompressor(layer: _Layer) -> Any:
    """Return a decompressing stream if `layer` is gzip, bzip2 or xz, and otherwise None."""
    if layer.head.startswith(b"\x1f\x8b"):
        return gzip.open(io.BufferedReader(layer))
    if layer.head.startswith(b"BZh") and layer.head[4:10] == b"1AY&SY":
        return bz2.open(io.BufferedReader(layer))
    if layer.head.startswith(b"\xfd7zXZ\x00"):
        return lzma.open(io.BufferedReader(layer))
    return None


def _only_member(name: str, file: BinaryIO) -> Any:
    """Open the one file in a zip archive, or return None if the archive is a workbook."""
    try:
        archive = zipfile.ZipFile(file)
        members = [
            member
            for member in archive.infolist()
            if not member.filename.endswith("/") and not member.filename.startswith("__MACOSX/")
        ]
        if len(members) == 1:
            return archive.open(members[0])
    except (*_DAMAGE, RuntimeError, ValueError) as error:
        raise ValueError(f"{name} is not a readable zip archive or workbook: {error}") from error
    if "[Content_Types].xml" not in archive.namelist():
        raise ValueError(f"{name} is an archive of {len(members)} files; extract the table first")
    unpacked = sum(member.file_size for member in members)
    limits.check_expansion(name, file.seek(0, os.SEEK_END), unpacked)
    if unpacked > limits.MAX_UNPACKED_BYTES:
        raise ValueError(f"{name} unpacks to {unpacked:,} bytes, over the limit; save it as CSV")
    return None


def text_lines(source: Input) -> Iterator[str]:
    """Yield the lines of `source`, each line break as "\\n"."""
    for block in text_blocks(source, None, []):
        yield from lines_of(block)


def lines_of(block: str) -> list[str]:
    """Split `block` at newlines only, keeping them. `str.splitlines` splits at more characters."""
    return io.StringIO(block, newline="\n").readlines()


def text_blocks(source: Input, encoding: str | None, notes: list[str]) -> Iterator[str]:
    """Yield the decoded text in blocks of whole lines, which start short and grow."""
    if source.kind != "text":
        raise ValueError(f"{source.name} is in {source.kind} format, where text was expected")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    number, unfinished = 1, ""
    for text in chain(_decoded(source, encoding, notes), [None]):
        text = unfinished + newlines.decode(text or "", final=(is_last := text is None))
        end = len(text) if is_last else text.rfind("\n") + 1
        block, unfinished = text[:end], text[end:]
        if max(block.find("\n"), len(unfinished)) > limits.MAX_LINE_LENGTH:
            raise ValueError(
                f"{source.name}, line {number}: longer than the limit of "
                f"{limits.MAX_LINE_LENGTH:,} characters"
            )
        try:
            if (zero := block.find("\0")) >= 0:
                raise UnicodeEncodeError("", block, zero, zero, "")
            if not block.isascii():
                block.encode()  # This fails on the bytes that could not be decoded.
                block = block.lstrip("\ufeff").replace("\n\ufeff", "\n")
        except UnicodeEncodeError as error:
            line = number + block.count("\n", 0, error.start)
            raise ValueError(
                f"{source.name}, line {line}: not text in the encoding of the rest; if the file "
                "is text at all, name its encoding with --encoding"
            ) from None
        if block:
            yield block
        number += block.count("\n")


def _decoded(source: Input, encoding: str | None, notes: list[str]) -> Iterator[str]:
    """Yield the text in pieces. The first piece that is not plain ASCII settles the encoding.

    Bytes that cannot be decoded become surrogates or a NUL, which `text_blocks` reports.
    """
    decoder, size = None, _FIRST_BLOCK
    while data := _whole_characters(source.stream, min(size, limits.MAX_LINE_LENGTH)):
        if decoder is None and (encoding or not data.isascii() or b"\0" in data):
            name = encoding or _encoding_of(data)
            decoder = codecs.getincrementaldecoder(name)("surrogateescape")
            if name == "cp1252" and not encoding:
                notes.append("Read the text as Windows-1252 (Latin-1); --encoding names another.")
        try:
            yield data.decode() if decoder is None else decoder.decode(data)
        except UnicodeError:
            yield "\0"
        size = min(_GROWTH * size, _LARGEST_BLOCK)
    if decoder is not None and decoder.getstate()[0]:
        yield "\0"  # The file ends within a character.


def _whole_characters(stream: BinaryIO, size: int) -> bytes:
    """Read `size` bytes, and then a few more so as not to end within a character.

    Two ASCII bytes end a character in each of the encodings that are detected.
    """
    parts = [stream.read(size)]
    while not parts[-1][-2:].isascii() and len(parts) < size:
        parts.append(stream.read(4))
    return b"".join(parts)


def _encoding_of(data: bytes) -> str:
    """Return the first of the candidate encodings that fits `data`.

    The order of preference is ours, since charset_normalizer's ranking can misread short files.
    """
    from charset_normalizer import from_bytes

    # The first non-ASCII line decides, so a stray byte in UTF-8 is an error and garbles nothing.
    data = data if b"\0" in data else next(line for line in io.BytesIO(data) if not line.isascii())
    names = _WIDE_ENCODINGS if 8 * data.count(0) > len(data) else _ENCODINGS
    matches = from_bytes(data, cp_isolation=names, threshold=math.inf, preemptive_behaviour=False)
    ranks = {
        match.encoding: (*_ENCODINGS, match.encoding).index(match.encoding) for match in matches
    }
    return min(ranks, key=ranks.__getitem__, default="utf_8")
