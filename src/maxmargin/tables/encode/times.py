"""Columns of dates and of times of day, as a trend and as points on circles."""

import datetime
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from maxmargin._require import require
from maxmargin._types import Floats
from maxmargin.tables.cells import quote
from maxmargin.tables.encode.columns import Findings
from maxmargin.tables.table import Table

ORDERS = ("dmy", "mdy")
#: In days.
SEASONS = {"year": 365.2425, "week": 7.0, "day": 1.0}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?:{'|'.join(_MONTHS)})[a-z]*\.?"
_DATE = re.compile(
    r"(?P<day>\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(?:\d\d){1,2}"
    rf"|(?:\d\d?\.?[- ]{_MONTH}|{_MONTH} \d\d?),?[- ](?:\d\d){{1,2}})(?:[T ](?P<time>\d\d?:.*))?",
    re.IGNORECASE,
)
#: Dates in which the order is never in doubt, and which only --date takes for such.
_TERSE = re.compile(r"(\d{4})(?:-(\d\d)|(\d\d)(\d\d))?")
_TIME = re.compile(
    r"(\d\d?)(?::|\.(?=\d\d\.))([0-5]\d)(?:[:.]([0-5]\d(?:\.\d+)?))? ?([ap])?(?(4)\.?m\.?)"
    r" ?(?:z|utc|[+-]\d\d:?\d\d)?",
    re.IGNORECASE,
)
_EPOCH = datetime.date(1970, 1, 1)


def looks_like_date(text: str) -> bool:
    return bool(_DATE.fullmatch(text))


def hours_of(text: str) -> float | None:
    """Since midnight, on the clock as it is written."""
    if not (found := _TIME.fullmatch(text)) or int(found[1]) > (12 if found[4] else 24):
        return None
    hour = int(found[1]) % 12 + 12 * (found[4] in "pP") if found[4] else int(found[1])
    hours = hour + int(found[2]) / 60 + float(found[3] or 0) / 3600
    return hours if hours <= 24 else None


def days_of(text: str, order: str) -> float | None:
    """Since 1970. `order` settles a date that starts with neither its year nor a month's name."""
    hours: float | None = 0.0
    if terse := _TERSE.fullmatch(text):
        year, month, day = terse[1], terse[2] or terse[3] or "1", terse[4] or "1"
    elif found := _DATE.fullmatch(text):
        hours = hours_of(found["time"]) if found["time"] else 0.0
        year, month, day = _fields(re.findall(r"\d+|[a-z]+", found["day"].lower()), order)
    else:
        return None
    century = (2000 if int(year) < 69 else 1900) * (len(year) == 2)
    try:
        date = datetime.date(century + int(year), int(month), int(day))
    except ValueError:
        return None
    return None if hours is None else (date - _EPOCH).days + hours / 24


def _fields(words: list[str], order: str) -> tuple[str, str, str]:
    """The year, the month and the day."""
    first, second, last = words
    if first.isalpha() or second.isalpha():
        name, day = (first, second) if first.isalpha() else (second, first)
        return last, str(_MONTHS.index(name[:3]) + 1), day
    if len(first) == 4:
        return first, second, last
    return (last, second, first) if order == "dmy" else (last, first, second)


def order_of(table: Table, name: str) -> str:
    """The order that reads more of the dates. Points, too, mean that the day comes first."""
    texts = list(filter(None, table.categories(name)[1]))
    readings = [[days_of(text, order) for text in texts] for order in ORDERS]
    failures = [each.count(None) for each in readings]
    if failures[0] == failures[1]:
        for text, *days in zip(texts, *readings, strict=True):
            if days[0] != days[1] and "." not in text[:3]:
                raise ValueError(
                    f"{table.origin.name}, column {quote(name)}: nothing shows whether "
                    f"{quote(text)} starts with the day or the month; write dates as 2024-12-31"
                )
    return ORDERS[failures[1] < failures[0]]


def read(table: Table, name: str, parse: Callable[[str], float | None], kind: str) -> Floats:
    """With NaN for a gap."""
    codes, texts = table.categories(name)
    values = [parse(text) if text else math.nan for text in texts]
    if failed := [code for code, value in enumerate(values) if value is None]:
        row = int(np.isin(codes, failed).argmax())
        raise table.error(row, name, f"is not {kind}; correct it, or name it with --missing")
    return np.array(values, dtype=float)[codes]


def waves(xp: Any, values: Any, periods: Iterable[float]) -> list[Any]:
    """For each period a sine and a cosine, in the namespace `xp`."""
    angles = [values * (2 * math.pi / period) for period in periods]
    return [function(angle) for angle in angles for function in (xp.sin, xp.cos)]


def _with_gaps_as_zeros(name: str, parts: list[Floats], findings: Findings) -> Floats:
    gaps = int(np.isnan(parts[0]).sum())
    findings.add(f"Gaps in {quote(name)} count as no particular time", gaps)
    return np.nan_to_num(np.column_stack(parts))


@dataclass(frozen=True)
class TimeColumn:
    kind: ClassVar[str] = "time"
    name: str

    @property
    def feature_names(self) -> list[str]:
        return [f"{self.name} (sine)", f"{self.name} (cosine)"]

    def features(self, xp: Any, hours: Any) -> list[Any]:
        return waves(xp, hours, [24.0])

    def encode(self, table: Table, findings: Findings) -> Floats:
        hours = read(table, self.name, hours_of, "a time of day")
        return _with_gaps_as_zeros(self.name, self.features(np, hours), findings)


@dataclass(frozen=True)
class DateColumn:
    """The trend (days − center) / scale, and the phase in each of the seasons."""

    kind: ClassVar[str] = "date"
    name: str
    order: str
    center: float
    scale: float
    seasons: tuple[str, ...]

    def __post_init__(self) -> None:
        is_known = self.order in ORDERS and SEASONS.keys() >= set(self.seasons)
        require(is_known and self.scale > 0, "has an unknown order or season, or no scale")

    @classmethod
    def learned(cls, table: Table, name: str) -> "DateColumn":
        order = order_of(table, name)
        days = read(table, name, lambda text: days_of(text, order), "a date")
        if not len(days := days[~np.isnan(days)]):
            raise ValueError(f"{table.origin.name}: {quote(name)} holds no date")
        # A season that the rows do not go round would only repeat the trend.
        seasons = tuple(
            season
            for season, period in SEASONS.items()
            if np.ptp(days) >= 0.9 * period and np.ptp(days % period) > period / 100
        )
        return cls(name, order, float(days.mean()), float(days.std()) or 1.0, seasons)

    @property
    def feature_names(self) -> list[str]:
        phases = (f"{season}, {wave}" for season in self.seasons for wave in ("sine", "cosine"))
        return [f"{self.name} ({part})" for part in ("trend", *phases)]

    def features(self, xp: Any, days: Any) -> list[Any]:
        return [
            (days - self.center) / self.scale,
            *waves(xp, days, map(SEASONS.__getitem__, self.seasons)),
        ]

    def encode(self, table: Table, findings: Findings) -> Floats:
        days = read(table, self.name, lambda text: days_of(text, self.order), "a date")
        return _with_gaps_as_zeros(self.name, self.features(np, days), findings)
