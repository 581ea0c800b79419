"""Parsing of dates and times of day, as people, spreadsheets and databases write them.

ISO 8601 goes to the standard library, and the names of months come from Unicode's CLDR. General
parsers such as dateutil's do not suit the rest: they see one cell at a time, so they silently swap
day and month, and fix the century by a constant. Here `parse_date` yields all the possible readings
of a cell, and `DateCells` infers the order and the century from the whole column.
"""

import datetime
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from maxmargin._types import Floats
from maxmargin.tables.cells import fold, normalized, quote
from maxmargin.tables.table import Table

#: The orders in which a date's day, month and year may stand.
ORDERS = ("dmy", "mdy", "ymd")

#: The suffix AM or PM, with or without points.
_AM_PM = r" ?(?P<half>[ap])(?:\. ?)?m\b\.?"
#: Hours and minutes, with optional seconds, their fraction, and AM or PM.
_CLOCK = (
    r"(?P<hour>\d\d?)(?::|\.(?=\d\d\.))(?P<minute>[0-5]\d)"
    rf"(?:[:.](?P<second>[0-5]\d|60)(?:[.,:](?P<fraction>\d+))?)?(?:{_AM_PM})?"
)
#: Short forms that count as a time only after a date, such as 15.30 and 3 PM.
_SHORT_CLOCK = re.compile(r"(?i)(?<=\d\d) (\d\d?)(?:\.(\d\d)$|(?= ?[ap]\.? ?m\.?$))")
#: An optional time zone, by name or offset. It is matched only to be skipped.
_ZONE = (
    r"(?: ?(?:z\b|utc|gmt|(?-i:[A-Z]{2,4}T)\b|[a-z]+/[\w/]+))?"
    r"(?: ?[+-]\d\d?(?::?\d\d)?)?(?: ?[(\[][^()]*[)\]]| (?-i:[A-Z]{2,4}[TC]))?"
)
#: A whole cell that is a time of day. pandas and MySQL write one as a duration, after "0 days".
_TIME = re.compile(rf"(?:0 days )?{_CLOCK}{_ZONE}", re.IGNORECASE)
#: A time of day within a cell that also has a date.
_TIME_IN_DATE = re.compile(
    rf"(?:^(?=\d+:)|[\s:_]|(?<=\d)T|(?<=-\d\d-\d\d)-){_CLOCK}{_ZONE}(?!\d)", re.IGNORECASE
)
#: A date as programs write it, which needs none of the slower tests.
_ISO = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[ T][0-9:.+Z-]{5,30})?")
#: Digits alone: a year, then perhaps a month and a day, then perhaps a time.
_COMPACT = re.compile(r"(\d{4})(?:(\d\d)(\d\d)(?:(\d\d)(\d\d)(\d\d)?)?)?(?:\.0)?")
#: The pattern, epoch and unit of numeric timestamps, in the ranges where they are unambiguous: a
#: spreadsheet's days from 1982 to 2064, and Unix seconds and milliseconds from 2001 to 2030.
_TIMESTAMPS = [
    (re.compile(r"[3-5]\d{4}(\.\d+)?"), datetime.datetime(1899, 12, 30), datetime.timedelta(1)),
    (re.compile(r"1[0-8]\d{8}(\.\d+)?"), datetime.datetime(1970, 1, 1), datetime.timedelta(0, 1)),
    (re.compile(r"1[0-8]\d{11}"), datetime.datetime(1970, 1, 1), datetime.timedelta(0, 0.001)),
]
#: A numeric month without a day, such as 2024-03 or 3/2024.
_MONTH_AND_YEAR = re.compile(r"(\d{4})[-/m](\d\d?)|(\d\d?)[-/.](\d{4})|(\d{4})年(\d\d?)月")
#: A quarter, such as 2024Q1 or Q1 2024, in lower case.
_QUARTER = re.compile(r"(\d{4})[- ]?q([1-4])|q([1-4])[-/ ]?(\d{4})")
#: Three numbers with the same separator, such as 31/12/2024.
_THREE_NUMBERS = re.compile(r"\d+([-/.]) ?\d+\1 ?\d+")
#: One token of a date: a year such as '24, a number or a word.
_TOKEN = re.compile(r"'\d\d\b|\d+|[^\d\s,./-]+")
#: Text with more characters than this is not searched for a date.
_MAX_LENGTH = 100
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august", "september"),
    *("october", "november", "december"),
)
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
#: Words that may occur in a date and are ignored, such as the "th" of "4th".
_FILLERS = ("st", "nd", "rd", "th", "of", "at", "de", "er", "г")
#: The languages, besides English, whose names of months and weekdays are recognized.
_LANGUAGES = "de fr es pt it nl sv da nb fi pl cs sk hu ro tr id ru uk bg el he ar hi th ja zh ko"
#: The ordinal of 1970-01-01, from which days are counted.
_EPOCH = datetime.date(1970, 1, 1).toordinal()
#: Sorting and spacing count as evidence for an order only with at least this many distinct days.
_MIN_DAYS_FOR_PATTERN = 10
#: Days are evenly spaced if no step between them is over this many times the median one.
_LONGEST_STEP = 4
#: An unconventional order stays possible if it gives this many times fewer distinct years.
_FEWER_YEARS = 3
#: Contracts run for up to this many years, so a longer range is not taken for future dates.
_LONGEST_TERM = 40
#: Two-digit years must leave a run of this many years unused, to show where their range begins.
_MIN_UNUSED_YEARS = 5
#: A table's dates are taken to lie mostly before this many years from now.
_YEARS_AHEAD = 5


class Day(NamedTuple):
    """A calendar day as it was written, possibly with a two-digit year."""

    year: int
    month: int
    day: int
    #: Whether the year has only two digits.
    lacks_century: bool


class Readings(NamedTuple):
    """A date's possible meanings: for each of `ORDERS`, a day or None if there is no such day."""

    days: tuple[Day | None, ...]
    #: The separator or style of an ambiguous date, and otherwise "".
    separator: str = ""
    #: False for a year, a quarter or a month, and for digits alone.
    is_full: bool = True


_NO_DATE = Readings((None,) * len(ORDERS), is_full=False)


def hours_of(text: str) -> float | None:
    """Parse a time of day into hours since midnight, ignoring any zone. Return None if invalid."""
    return _hours(found) if (found := _TIME.fullmatch(normalized(text))) else None


def _hours(found: re.Match[str]) -> float | None:
    """Return the hours since midnight for a match of `_CLOCK`, or None if out of range."""
    hour, half = int(found["hour"]), found["half"]
    if hour > (12 if half else 24):
        return None
    hour = hour % 12 + 12 * (half in "pP") if half else hour
    seconds = float(f"{found['second'] or 0}.{found['fraction'] or 0}")
    hours = hour + int(found["minute"]) / 60 + seconds / 3600
    return hours if hours <= 24 else None


def looks_like_date(text: str) -> bool:
    """Return whether `text` names a single day in a way that no code or number would."""
    readings = parse_date(text)[0]
    return readings.is_full and any(readings.days)


def parse_date(text: str) -> tuple[Readings, float]:
    """Return the possible readings of a date, and its time of day in hours."""
    if _ISO.fullmatch(text):
        with suppress(ValueError):
            return _from_datetime(datetime.datetime.fromisoformat(text), is_full=True)
    if len(text := normalized(text)) > _MAX_LENGTH:
        return _NO_DATE, 0.0
    if compact := _COMPACT.fullmatch(text):
        year, month, day, *clock = compact.groups()
        hours = hours_of(":".join(filter(None, clock))) if clock[0] else 0.0
        readings = _unambiguous(year, month or 1, day or 1, is_full=False)
        return (_NO_DATE, 0.0) if hours is None else (readings, hours)
    for pattern, epoch, unit in _TIMESTAMPS:
        if pattern.fullmatch(text):
            return _from_datetime(epoch + float(text) * unit, is_full=False)
    if text[4:5] == "-" or text[8:9] == "T":
        with suppress(ValueError):
            return _from_datetime(datetime.datetime.fromisoformat(text), is_full=True)
    if ":" not in text and any((readings := _day_readings(text)).days):
        return readings, 0.0
    text = _SHORT_CLOCK.sub(lambda found: f" {found[1]}:{found[2] or '00'}", text)
    if not (found := _TIME_IN_DATE.search(text)) or (hours := _hours(found)) is None:
        return _NO_DATE, 0.0
    return _day_readings(f"{text[: found.start()]} {text[found.end() :]}".strip()), hours


def _from_datetime(moment: datetime.datetime, *, is_full: bool) -> tuple[Readings, float]:
    """Convert a datetime to its one reading and its time of day in hours."""
    hours = moment.hour + moment.minute / 60 + (moment.second + moment.microsecond / 1e6) / 3600
    return _unambiguous(f"{moment.year:04}", moment.month, moment.day, is_full=is_full), hours


@lru_cache(1 << 16)
def _day_readings(text: str) -> Readings:
    """Return the possible readings of a date that has no time of day."""
    text = fold(text)
    if len(text) == 8 and text.isdecimal():
        return _unambiguous(text[:4], text[4:6], text[6:])
    if found := _MONTH_AND_YEAR.fullmatch(text):
        return _unambiguous(*sorted(filter(None, found.groups()), key=len)[::-1], 1, is_full=False)
    if found := _QUARTER.fullmatch(text):
        quarter, year = sorted(filter(None, found.groups()), key=len)
        return _unambiguous(year, 3 * int(quarter) - 2, 1, is_full=False)
    tokens = _TOKEN.findall(re.sub(r"(?<=\d)[年月日년월일]", " ", text))
    numbers = [token for token in tokens if token.lstrip("'").isdecimal()]
    words = [token for token in tokens if token not in numbers and token not in _FILLERS]
    if len(numbers) == 3:
        return _from_numbers(text, *numbers) if _are_weekdays(words) else _NO_DATE
    if not 0 < len(numbers) < 3 or len(numbers[0] + numbers[-1]) < 3:
        return _NO_DATE
    if len(numbers) == 1 and not _may_be_year(numbers[0], text):
        return _NO_DATE  # such as "11th", which then need not wait for `_foreign_names`
    # The search starts at the end, since a weekday in front may be spelled as a month is.
    name = next((word for word in words[::-1] if len(word.encode()) > 2 and _month(word)), "")
    if not (name and (month := _month(name))):
        return _NO_DATE
    words.remove(name)
    if not _are_weekdays(words):
        return _NO_DATE
    first, last = numbers[0], numbers[-1]
    if len(numbers) == 1:
        if len(last) > 2:
            return _unambiguous(last, month, 1, is_full=False)
        # Spreadsheets write a month as Mar-24. That could also be the 24th of March of some year.
        days = _day(last, month, 1), _day(last, month, 1), _day("2000", month, last)
        return Readings(days, "month and year", False) if text == f"{name}-{last}" else _NO_DATE
    if len(first) > 2:
        return _unambiguous(first, month, last)
    if len(last) > 2 or tokens.index(name) < tokens.index(first):
        return _unambiguous(last, month, first)
    day_first = _day(last, month, first)
    return Readings((day_first, day_first, _day(first, month, last)), separator="month")


def _may_be_year(number: str, text: str) -> bool:
    """Return whether the only number in `text` is written as a year beside a month's name is."""
    if len(number) == 2:
        return text.endswith(f"-{number}")
    return len(number.lstrip("'")) in (2, 4)


def _from_numbers(text: str, first: str, second: str, last: str) -> Readings:
    """Return the readings of a date made of three numbers, given in their written order."""
    found = _THREE_NUMBERS.search(text)
    if len(first) == 4 and (found or not text.isascii()):
        return _unambiguous(first, second, last)
    if not found:
        return _NO_DATE
    days = _day(last, second, first), _day(last, first, second), _day(first, second, last)
    return Readings(days, separator=found[1])


@lru_cache(1 << 16)
def _unambiguous(year: str, month: str | int, day: str | int, *, is_full: bool = True) -> Readings:
    """Return the readings of an unambiguous date, which are the same in every order."""
    return Readings((_day(year, month, day),) * len(ORDERS), is_full=is_full)


def _day(year: str, month: str | int, day: str | int) -> Day | None:
    """Return the `Day` with these fields, or None if there is no such day."""
    year = year.lstrip("'")
    if len(year) not in (2, 4) or max(len(str(month)), len(str(day))) > 2:
        return None
    try:
        datetime.date(int(year) + 2000 * (len(year) == 2), int(month), int(day))
    except ValueError:
        return None
    return Day(int(year), int(month), int(day), lacks_century=len(year) == 2)


def _month(word: str) -> int | None:
    """Return the number of the month that `word` names, or None.

    English comes first. A word from other languages counts only if they all agree on its month.
    """
    if english := [number for number, name in enumerate(_MONTHS, 1) if name.startswith(word)]:
        return english[0]
    numbers = _foreign_names()[0].get(word, set())
    return min(numbers) if len(numbers) == 1 else None


def _are_weekdays(words: list[str]) -> bool:
    """Return whether every word is the name of a weekday, or an abbreviation of one."""

    def is_weekday(word: str) -> bool:
        return any(name.startswith(word) for name in _WEEKDAYS) or word in _foreign_names()[1]

    return all(len(word) > 1 and is_weekday(word) for word in words)


@cache
def _foreign_names() -> tuple[dict[str, set[int]], set[str]]:
    """Return the months that each word may mean in `_LANGUAGES`, and the words for weekdays."""
    from babel import Locale

    months: dict[str, set[int]] = {"mrz": {3}}  # German Excel's own spelling
    weekdays = {"feira"}  # the second half of Portuguese weekdays
    for locale in map(Locale, _LANGUAGES.split()):
        for context in ("format", "stand-alone"):
            for width in ("wide", "abbreviated"):
                for number, name in locale.months[context][width].items():
                    word = fold(name).rstrip(".")
                    for spelling in (word, word[:3]):
                        months.setdefault(spelling, set()).add(number)
                names = locale.days[context][width].values()
                weekdays.update(_TOKEN.findall(fold(" ".join(names))))
    return months, weekdays


class Order(NamedTuple):
    """One of `ORDERS`, and the separator of the dates that showed it. "" means any separator."""

    fields: str
    separator: str


class DateCells:
    """The parsed cells of a date column, with all the possible readings of each."""

    def __init__(self, table: Table, name: str) -> None:
        self._table, self._name = table, name
        self._codes, self._texts = table.categories(name)
        parsed = [parse_date(text) if text.strip() else (None, math.nan) for text in self._texts]
        self._hours = np.array([hours for _, hours in parsed])
        places: dict[Readings | None, int] = {}
        #: For each distinct text, its index in `_days`.
        self._places = np.array([places.setdefault(day, len(places)) for day, _ in parsed])
        self._days = list(places)

    def order(self, known: Order | None = None, years: range = range(0)) -> Order | None:
        """Infer the order of day, month and year, or return None if no date depends on it.

        The `known` order is kept if it fits the dates as well as any. `years` are those in which
        dates are expected. Raise a ValueError if the order remains ambiguous.
        """
        unsettled = [day for day in self._days if day and len(set(day.days)) > 1]
        if not unsettled:
            return None
        separator = unsettled[0].separator
        readings = dict(
            zip(ORDERS, zip(*(day.days for day in unsettled), strict=True), strict=True)
        )
        fewest = min(days.count(None) for days in readings.values())
        viable = [fields for fields in ORDERS if readings[fields].count(None) == fewest]
        if known and known.fields in viable and known.separator in ("", separator):
            return known
        # By convention the year comes last, and with points the day first. The dates may overrule.
        for rival in ["ymd", "mdy"] if separator == "." else ["ymd"]:
            if rival in viable[1:] and not _is_more_plausible(
                readings[rival], readings[viable[0]], years
            ):
                viable.remove(rival)
        for day in unsettled:
            if not fewest and len({day.days[ORDERS.index(fields)] for fields in viable}) > 1:
                text = self._texts[int((self._places == self._days.index(day)).argmax())]
                other = "year" if "ymd" in viable else "month"
                raise ValueError(
                    f"{self._place()}: nothing shows whether {quote(text)} starts with the day or "
                    f"the {other}; write dates as 2024-12-31"
                )
        return Order(viable[0], separator)

    def first_year(self, order: Order | None) -> int:
        """Return the first year of the 100-year window in which two-digit years are taken to lie.

        Return 0 if there is no such window, and raise a ValueError if the century is ambiguous.
        """
        days = list(filter(None, self._days_in_order(order)))
        short = sorted({day.year for day in days if day.lacks_century})
        if full := [day.year for day in days if not day.lacks_century]:
            if not short:
                return _century_around(min(full), max(full))
            short = sorted({*short, *(year % 100 for year in full)})
        if not short:
            return 0
        now = datetime.date.today().year
        # Each run of unused years, as its length and the year after it.
        pairs = zip(np.roll(short, 1).tolist(), short, strict=True)
        breaks = [((after - before - 1) % 100, after) for before, after in pairs]
        if not (
            breaks := [(length, after) for length, after in breaks if length >= _MIN_UNUSED_YEARS]
        ):
            raise self._lacking_century()
        # A run that covers the coming years separates the recent past from the distant one.
        coming = [
            (length, after)
            for length, after in breaks
            if any((after - 1 - year) % 100 < length for year in range(now + 1, now + _YEARS_AHEAD))
        ]
        length, after = max(coming or breaks)
        span = 99 - length
        latest = min(full) if full else now + _YEARS_AHEAD - span // 2
        start = latest - (latest - after) % 100
        may_be_ahead = start + 100 <= now + _YEARS_AHEAD and span <= _LONGEST_TERM
        if may_be_ahead and not full:
            raise self._lacking_century()
        return _century_around(start, start + span)

    def days(self, order: Order | None, first_year: int) -> Floats:
        """Return each row's days since 1970, with the time of day as a fraction. NaN is missing."""
        numbers = []
        for readings, day in zip(self._days, self._days_in_order(order), strict=True):
            if day and day.lacks_century and not first_year:
                raise self._lacking_century()
            numbers.append(_ordinal(day, first_year) - _EPOCH if readings else 0.0)
        values = np.array(numbers)[self._places]
        if (failed := np.isnan(values)[self._codes]).any():
            problem = "is not a date, in the order of the others" if order else "is not a date"
            advice = "write it as 2024-12-31, or name it with --missing"
            raise self._table.error(int(failed.argmax()), self._name, f"{problem}; {advice}")
        return (values + self._hours / 24)[self._codes]

    def _days_in_order(self, order: Order | None) -> list[Day | None]:
        """Return the day that each distinct date means in `order`, or None where there is none."""
        at = ORDERS.index(order.fields) if order else 0
        return [day.days[at] if day else None for day in self._days]

    def _place(self) -> str:
        """Return the file's and the column's names, to start an error message."""
        return f"{self._table.origin.name}, column {quote(self._name)}"

    def _lacking_century(self) -> ValueError:
        """Return the error for two-digit years whose century cannot be inferred."""
        return ValueError(
            f"{self._place()}: nothing shows the century of the years with two digits; write "
            "dates as 2024-12-31"
        )


def _ordinal(day: Day | None, first_year: int) -> float:
    """Return the Gregorian ordinal of `day`, or NaN if there is no such day.

    A two-digit year lies in the hundred years from `first_year` on.
    """
    if day is None:
        return math.nan
    year = first_year + (day.year - first_year) % 100 if day.lacks_century else day.year
    try:
        return datetime.date(year, day.month, day.day).toordinal()
    except ValueError:
        return math.nan


def _century_around(first: int, last: int) -> int:
    """Return the start of the 100-year window centered on these years, or 0 if they do not fit."""
    return max((first + last - 98) // 2, 0) if last - first < 100 else 0


def _is_more_plausible(
    rival: Sequence[Day | None], usual: Sequence[Day | None], years: range
) -> bool:
    """Return whether a column's days look more plausible in the `rival` order than in the usual."""

    def pattern(days: Sequence[Day | None]) -> tuple[bool, bool, bool, int]:
        """Return (in the expected years, sorted, evenly spaced, number of distinct years)."""
        own = {day.year % 100 for day in days if day}
        is_expected = own <= {year % 100 for year in years}
        numbers = [_ordinal(day, 1950) for day in days if day]
        if len(numbers) < _MIN_DAYS_FOR_PATTERN:
            return is_expected, False, False, 1
        steps, spacing = np.diff(numbers), np.diff(np.sort(numbers))
        is_sorted = bool((steps >= 0).all() or (steps <= 0).all())
        return is_expected, is_sorted, spacing.max() <= _LONGEST_STEP * np.median(spacing), len(own)

    (*ours, n_ours), (*theirs, n_theirs) = pattern(rival), pattern(usual)
    return ours > theirs or (ours == theirs and _FEWER_YEARS * n_ours <= n_theirs)
