"""Writes a user's text into C as a string, a comment or a name, so that it cannot become code."""

import re

from maxmargin._idioms import printable

#: The most bytes in a string literal that every C99 compiler must accept.
LONGEST_LITERAL = 4095
#: A comment quotes at most this many characters of a text, to stay near one line.
_LONGEST_QUOTE = 60
#: How a literal spells each byte. An octal escape ends after three digits, where a hexadecimal one
#: would swallow the digits that follow.
_SPELLINGS = [
    f"\\{chr(byte)}" if byte in b'"\\' else chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}"
    for byte in range(256)
]


def utf8(text: str) -> bytes:
    """Encode any string, even one with half of a surrogate pair."""
    return text.encode("utf-8", "surrogatepass")


def string_literal(text: str) -> str:
    """Return an ASCII literal for the UTF-8 bytes of `text`, with no trigraph in it."""
    spelled = "".join(_SPELLINGS[byte] for byte in utf8(text))
    return '"' + re.sub(r"(?<=\?)\?", r"\\?", spelled) + '"'


def character_literals(text: str) -> list[str]:
    """Return a literal for each UTF-8 byte of `text`, and for the zero that ends it."""
    return [f"'\\{byte:o}'" for byte in utf8(text) + b"\0"]


def in_comment(text: str) -> str:
    """Return the start of `text` on one line, with nothing that opens or closes a comment."""
    start = text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."
    return re.sub(r"\*(?=/)|/(?=\*)|\?(?=\?)", r"\g<0> ", printable(start))


def prefix_of(stem: str) -> str:
    """Return the start of the C names for a file's stem.

    It may be a keyword, since more always follows. C reserves the names that start with _.
    """
    prefix = "_".join(re.findall("[A-Za-z0-9]+", stem))
    return prefix if prefix[:1].isalpha() else f"model_{prefix}".rstrip("_")
