"""From a path or standard input to bytes, decompressed, and from bytes to lines of text."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

from maxmargin._atomic import File
from maxmargin.tables import limits
from maxmargin.tables.read.foreign import refuse_foreign

#: Enough of a file's start to tell its format and its encoding.
_HEAD_BYTES = 4096
#: A table may be compressed twice over. The limit stops an archive that contains itself.
_MAX_LAYERS = 3
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
#: Characters in a block of text.
_FIRST_BLOCK, _LARGEST_BLOCK = 1 << 14, 1 << 22
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class Input:
    """Decompressed bytes. `kind` is "text", "parquet" or "xlsx"; the last two can seek."""

    name: str
    kind: str
    head: bytes
    stream: BinaryIO


class _Layer(io.RawIOBase):
    """A stream whose first bytes are known. Given the `packed` layer below, it limits expansion."""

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
            refuse_foreign(name, head)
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
    if layer.head.startswith(b"\x1f\x8b"):
        return gzip.open(io.BufferedReader(layer))
    if layer.head.startswith(b"BZh") and layer.head[4:10] == b"1AY&SY":
        return bz2.open(io.BufferedReader(layer))
    if layer.head.startswith(b"\xfd7zXZ\x00"):
        return lzma.open(io.BufferedReader(layer))
    return None


def _only_member(name: str, file: BinaryIO) -> Any:
    """The one file in a zip archive, or None if the archive is a workbook."""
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


def text_lines(
    source: Input, encoding: str | None = None, notes: list[str] | None = None
) -> Iterator[str]:
    """Yield the lines of `source`, each line break as "\\n"."""
    for block in text_blocks(source, encoding, notes):
        yield from lines_of(block)


def lines_of(block: str) -> list[str]:
    return io.StringIO(block, newline="\n").readlines()


def text_blocks(source: Input, encoding: str | None, notes: list[str] | None) -> Iterator[str]:
    """Yield runs of whole lines, which start short and grow.

    With no `encoding` and no sign of UTF-16 or UTF-32, the first line that is not ASCII decides
    between UTF-8 and Windows-1252 (the printable superset of Latin-1) for the whole file. No
    detector of encodings can wait for that line, however far down a stream it is.
    """
    if source.kind != "text":
        raise ValueError(f"{source.name} is in {source.kind} format, where text was expected")
    declared = encoding or _wide_encoding(source.head)
    # Latin-1 keeps every byte, so the text can still be decoded once the encoding is known.
    text = io.TextIOWrapper(source.stream, declared or "latin-1", errors="surrogateescape")
    detected, number, size, block = None, 1, _FIRST_BLOCK, ""
    try:
        while block := text.read(min(size, limits.MAX_LINE_LENGTH)):
            block += text.readline(limits.MAX_LINE_LENGTH + 1)
            if len(block) - block.rfind("\n", 0, -1) > limits.MAX_LINE_LENGTH + 1:
                last = number + block.count("\n", 0, -1)
                raise ValueError(
                    f"{source.name}, line {last}: longer than the limit of "
                    f"{limits.MAX_LINE_LENGTH:,} characters"
                )
            if (null := block.find("\0")) >= 0:
                raise UnicodeEncodeError("", block, null, null, "")
            if not block.isascii():
                if declared:
                    block.encode()  # Fails on the bytes that could not be decoded.
                else:
                    raw = block.encode("latin-1")
                    first = next(line for line in io.BytesIO(raw) if not line.isascii())
                    detected = detected or _narrow_encoding(first, notes)
                    block = raw.decode(detected)
                block = block.lstrip("\ufeff").replace("\n\ufeff", "\n")
            yield block
            number, size = number + block.count("\n"), min(2 * size, _LARGEST_BLOCK)
    except UnicodeError as error:
        number += block.count("\n", 0, getattr(error, "start", 0))
        raise ValueError(
            f"{source.name}, line {number}: not {declared or detected or 'utf-8'} text; "
            "if the file is text at all, name its encoding with --encoding"
        ) from None


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _narrow_encoding(line: bytes, notes: list[str] | None) -> str:
    try:
        line.decode()
    except UnicodeDecodeError:
        if notes is not None:
            notes.append("Read the text as Windows-1252 (Latin-1); --encoding names another.")
        return "cp1252"
    return "utf-8"
