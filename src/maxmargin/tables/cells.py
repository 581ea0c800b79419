"""Interpreting one cell as a number (with a decimal point or comma), as missing, or as text."""

import datetime
import re
import unicodedata
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np

#: Text, or a number that the file itself stored as one.
Cell: TypeAlias = str | float

#: The spellings of a missing value in text files.
MISSING = frozenset(
    {"", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "-nan", "-NaN", "NULL", "null"}
)
#: Further spellings that mean missing in a numeric column, but may be a category in any other.
#: Compared without case.
MISSING_NUMBER = frozenset(
    {"-", "--", "–", "—", ".", "none", "na", "n/a", "n.a.", "null", "\\n"}
    # NaN as the C libraries print it.
    | {sign + nan for sign in ("", "+", "-") for nan in ("nan", "nan(ind)", "1.#qnan", "1.#ind")}
)
#: An integer below this keeps its spelling when it is converted to a float and back.
EXACT_INTEGERS = 1e15
#: The pattern of a number as a program writes it. It is possessive, so it cannot backtrack.
PLAIN_NUMBER = r"[+-]?+(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][+-]?+[0-9]++)?+"
is_plain_number = re.compile(PLAIN_NUMBER).fullmatch

#: Longer than any float64 written out, and short enough for the patterns to be quick.
_LONGEST_NUMBER = 400
#: The spaces that may separate thousands: ordinary, no-break, narrow no-break and thin.
_SPACES = " \u00a0\u202f\u2009"
_INFINITY = re.compile("[+-]?inf(inity)?", re.IGNORECASE | re.ASCII)
#: The full-width digits of East Asian text.
_FULL_WIDTH = re.compile("[０-９]")
#: A currency sign before or after a number.
_CURRENCY = re.compile(r"^([+-]?)[$€£¥₹]\s*|\s*[$€£¥₹]$")
#: A duration as pandas writes one.
_DURATION = re.compile(r"(-?[0-9]+) days \+?([0-9]{2}):([0-9]{2}):([0-9]{2}(?:\.[0-9]+)?)")


def _number_pattern(mark: str, other: str) -> re.Pattern[str]:
    """Compile the pattern of a number with the decimal `mark`, where `other` may group digits."""
    thousands = rf"[1-9][0-9]{{0,2}}(?:[{other}'’{_SPACES}][0-9]{{3}})+"
    lakhs = rf"[1-9][0-9]?(?:[{other}][0-9]{{2}})+[{other}][0-9]{{3}}"
    digits = rf"(?:(?:[0-9]+|{thousands}|{lakhs})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
    return re.compile(rf"[+-]?{digits}(?:[eE][+-]?[0-9]+)?")


#: The pattern of a number, for each decimal mark.
_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
#: For each decimal mark, the translation of such a number to text that `float` accepts.
_TO_PLAIN = {
    ".": str.maketrans("", "", f",'’{_SPACES}"),
    ",": str.maketrans(",", ".", f".'’{_SPACES}"),
}


def parse_number(cell: Cell, mark: str) -> float | None:
    """Return the value of `cell` with the decimal mark `mark`, or None if it is not a number.

    Thousands separators, a currency sign, a percent sign and accountants' minus signs are read
    as a spreadsheet reads them. A duration gives its seconds.
    """
    if not isinstance(cell, str):
        return cell
    if cell.isascii() and cell.isdigit():
        return float(cell)
    if len(cell) > _LONGEST_NUMBER:
        return None
    if mark == "." and is_plain_number(cell):
        return float(cell)
    text = unicodedata.normalize("NFKC", cell) if _FULL_WIDTH.search(cell) else cell
    text = text.replace("−", "-").replace("–", "-")
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    is_percentage = text.endswith("%")
    text = text[:-1].rstrip() if is_percentage else _CURRENCY.sub(r"\1", text, count=1)
    if not _PATTERNS[mark].fullmatch(text):
        if duration := _DURATION.fullmatch(text):
            days, hours, minutes, seconds = map(float, duration.groups())
            return ((24 * days + hours) * 60 + minutes) * 60 + seconds
        return float(text) if _INFINITY.fullmatch(text) else None
    plain = text.translate(_TO_PLAIN[mark])
    if is_percentage:
        # Shifting the exponent rounds once, so that 12.3% is exactly 0.123.
        digits, _, exponent = plain.lower().partition("e")
        plain = f"{digits}e{int(exponent or 0) - 2}"
    return float(plain)


def looks_numeric(cell: Cell) -> bool:
    """Return whether `cell` is a number with either decimal mark."""
    if not isinstance(cell, str) or is_plain_number(cell):
        return True
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None


def as_cell(value: Any) -> Cell:
    """Convert a value from a workbook, Parquet file or data frame to a cell, "" if missing."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{value.dtype.kind}8[us]").item()
    if value is None or type(value).__name__ in ("NAType", "NaTType"):  # pd.NA and pd.NaT
        return ""
    if isinstance(value, Decimal) and value.as_tuple().exponent == 0:
        value = int(value)
    if isinstance(value, float | np.floating | Decimal):
        return float(value) if value == value else ""
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, datetime.timedelta):
        clock = datetime.datetime.min + datetime.timedelta(0, value.seconds, value.microseconds)
        return f"{value.days} days {'+' * (value.days < 0)}{clock.time()}"
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value)  # As text, a long integer keeps every digit.


def as_text(cell: Cell) -> str:
    """Return `cell` as text, with no ".0" on a whole number."""
    return cell if isinstance(cell, str) else repr(cell).removesuffix(".0")


def normalized(text: str) -> str:
    """Return `text` in Unicode's NFKC form, with uniform spacing and apostrophes."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("’", "'").split())


def fold(text: str) -> str:
    """Return `text` normalized and case-folded, for loose comparison."""
    return normalized(text).casefold()


def quote(cell: Cell) -> str:
    """Format `cell` for a message: quoted, short, and with control characters escaped."""
    text = as_text(cell)
    return repr(text if len(text) <= 40 else text[:37] + "...")


def quote_some(cells: list[str], most: int = 5) -> str:
    """Format the first `most` of `cells` for a message, and count the rest."""
    rest = f" and {len(cells) - most:,} more" if len(cells) > most else ""
    return ", ".join(map(quote, cells[:most])) + rest
