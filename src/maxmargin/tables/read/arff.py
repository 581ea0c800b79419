"""Weka's ARFF: declared attributes, then dense or sparse rows."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from maxmargin.tables import limits
from maxmargin.tables.cells import quote
from maxmargin.tables.read.rows import Row
from maxmargin.tables.table import Origin

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_START = re.compile(r"@relation\b", re.IGNORECASE)
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]++)\s*+(\S.*)", re.IGNORECASE)
_CELL = re.compile(rf" *+({_QUOTED}|[^,\t]*+) *+(?:[,\t]\s*+|$)")
_ENTRY = re.compile(rf"\s*+([0-9]{{1,9}})\s++({_QUOTED}|[^,]++)\s*+(?:,|$)")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}


class Arff(NamedTuple):
    names: list[str]
    nominal: frozenset[str]
    rows: Iterator[Row]


def is_arff(lines: Iterable[str]) -> bool:
    return bool(_START.match(next((text for _, text in _statements(lines)), "")))


def is_comment(line: str) -> bool:
    return line.lstrip()[:1] in ("", "%")


def _statements(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    return ((at, line.strip()) for at, line in enumerate(lines, 1) if not is_comment(line))


def parse_arff(lines: Iterable[str], origin: Origin) -> Arff:
    statements = _statements(lines)
    names, zeros, nominal = list[str](), list[str](), set[str]()
    next(statements)
    for number, text in statements:
        if text.lower() == "@data":
            return Arff(names, frozenset(nominal), _rows(statements, zeros, origin))
        if not (found := _ATTRIBUTE.fullmatch(text)) or found[2].lower().startswith("relational"):
            raise ValueError(
                f"{origin.at(number)}: {quote(text)} is neither @data nor a numeric, nominal, "
                "string or date @attribute"
            )
        names.append(_unquoted(found[1]))
        limits.check_width(origin.at(number), len(names))
        if is_nominal := found[2].startswith("{"):
            nominal.add(names[-1])
        zeros.append(_cells(found[2].strip("{}"), origin, number)[0] if is_nominal else "0")
    raise ValueError(f"{origin.name} is ARFF with no line @data, so it is truncated")


def _rows(statements: Iterable[tuple[int, str]], zeros: list[str], origin: Origin) -> Iterator[Row]:
    """`zeros` has what a sparse row's absent entries stand for."""
    for number, text in statements:
        if text.startswith("{") and text.endswith("}"):
            row = list(zeros)
            for entry in _tokens(_ENTRY, text[1:-1].strip(), origin, number):
                if int(entry[1]) >= len(row):
                    raise ValueError(f"{origin.at(number)}: there is no attribute {entry[1]}")
                row[int(entry[1])] = _unquoted(entry[2])
        elif len(row := _cells(text, origin, number)) != len(zeros):
            raise ValueError(
                f"{origin.at(number)}: {len(row)} values for {len(zeros)} attributes; write ? for "
                "a gap, quote a value with a comma, and give a row's weight an attribute"
            )
        yield number, row


def _cells(text: str, origin: Origin, number: int) -> list[str]:
    return [_unquoted(cell[1]) for cell in _tokens(_CELL, text, origin, number)] or [""]


def _tokens(
    pattern: re.Pattern[str], text: str, origin: Origin, number: int
) -> list[re.Match[str]]:
    tokens, start = [], 0
    while start < len(text):
        if not (found := pattern.match(text, start)):
            raise ValueError(f"{origin.at(number)}: {quote(text[start:])} is not a value of ARFF")
        tokens.append(found)
        start = found.end()
    return tokens


def _unquoted(text: str) -> str:
    if len(text := text.strip()) < 2 or text[0] != text[-1] or text[0] not in "'\"":
        return text
    return re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[1]), text[1:-1]).strip()
