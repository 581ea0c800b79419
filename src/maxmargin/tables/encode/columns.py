"""The encoders of numeric, categorical, text and indexed columns, and of the target.

Each records in `Findings` the missing and unknown values that it meets.
"""

import datetime
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from maxmargin._idioms import lazy, require
from maxmargin._types import Data, Floats, Indices
from maxmargin.tables import cells, limits
from maxmargin.tables.cells import quote, quote_some
from maxmargin.tables.dates import Order
from maxmargin.tables.read.libsvm_data import select_features
from maxmargin.tables.table import Table

#: From this many columns, a table may hold pixels or counts, and an automatic fit centers none.
_LEAST_UNCENTERED = 64
#: The most example values to quote for each kind of finding, which keeps a note short.
_MAX_EXAMPLES = 5
#: Sums of squares of larger values would overflow.
LARGEST_VALUE = 1e140
#: What an error says of a cell whose standardized value overflows.
TOO_LARGE = "is too large to be scaled"
#: An ISO date, with an optional time of day and no time zone.
NAIVE_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}( [0-9:.]+)?")


@dataclass
class Findings:
    """What encoding has met so far, accumulated over the chunks of one file."""

    #: For each kind of finding, keyed by its sentence, the number of cells affected.
    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)
    #: The columns in which each kind was found, in order.
    columns: dict[str, dict[str, None]] = field(default_factory=dict)
    #: The order in which each column's dates have been read.
    date_orders: dict[str, Order] = field(default_factory=dict)
    #: The columns whose findings are expected, and so are not recorded.
    expected: Collection[str] = ()

    def add(
        self, finding: str, count: int, examples: Sequence[str] = (), *, column: str | None = None
    ) -> None:
        """Record `count` more cases of the sentence `finding`, with some example values.

        If `column` is given, the sentence must have {} where the columns' names belong.
        """
        if count and column not in self.expected:
            self.counts[finding] += count
            known = dict.fromkeys([*self.examples.get(finding, ()), *examples])
            self.examples[finding] = list(known)[:_MAX_EXAMPLES]
            if column is not None:
                self.columns.setdefault(finding, {})[column] = None

    def describe(self) -> list[str]:
        """Return a sentence for each kind of finding."""
        sentences = []
        for finding, count in self.counts.items():
            examples, columns = self.examples[finding], list(self.columns.get(finding, ()))
            start = finding.format(quote_some(columns)) if columns else finding
            unit = "cell" if len(columns) > 1 else "row"
            such_as = f", such as {quote_some(examples)}" if examples else ""
            sentences.append(f"{start}: {count:,} {unit}{'s' * (count > 1)}{such_as}.")
        return sentences


def spelling_key(text: str, mark: str) -> str | float:
    """Return a key that is equal for spellings of one value: 1, +1.0 and true, or Yes and YES."""
    if (number := cells.parse_number(text, mark)) is None:
        for kind in (datetime.datetime, datetime.time) if text[:1].isdigit() else ():
            with suppress(ValueError):
                return str(kind.fromisoformat(text))
        return {"false": 0.0, "true": 1.0}.get(folded := cells.fold(text), folded)
    if not abs(number) < 2**53:
        return text  # Long codes would collide as floats.
    is_single = not number.is_integer() and float(np.float32(number)) == number
    return float(str(np.float32(number))) if is_single else number


class _KnownTexts:
    """Categories or labels, in which other spellings are looked up. Its tables are built once.

    If both sides are declared to be strings, numbers are compared as text, so 007 is not 7.
    """

    def __init__(self, known: Sequence[str], *, are_strings: bool) -> None:
        self._known, self._are_strings = known, are_strings
        self._exact = {text: position for position, text in enumerate(known)}

    def positions(self, table: Table, name: str, texts: list[str]) -> Indices:
        """Return each text's index, or -1. Another spelling counts if it matches just one."""
        exact = self._exact
        if all(text in exact for text in texts):
            return np.array([exact[text] for text in texts], dtype=np.intp)
        as_strings = self._are_strings and table.column(name).dtype == "string"

        def position_of(text: str) -> int:
            found = exact.get(text, exact.get(text.strip()))
            if found is None and (found := self._near.get(text := cells.normalized(text))) is None:
                if as_strings:
                    return self._folded.get(cells.fold(text), -1)
                return self._loose.get(spelling_key(text, table.decimal_mark(name)), -1)
            return found

        return np.array(list(map(position_of, texts)), dtype=np.intp)

    @lazy
    def _near(self) -> dict[str | float, int]:
        return self._by(str)

    @lazy
    def _folded(self) -> dict[str | float, int]:
        return self._by(cells.fold)

    @lazy
    def _loose(self) -> dict[str | float, int]:
        return self._by(
            lambda text: spelling_key(text, "," if cells.parse_number(text, ".") is None else ".")
        )

    def _by(self, key: Callable[[str], str | float]) -> dict[str | float, int]:
        """Index the normalized texts by `key`. -1 marks a key that several of them have."""
        positions: dict[str | float, int] = {}
        for position, own in enumerate(map(key, map(cells.normalized, self._known))):
            positions[own] = -1 if own in positions else position
        return positions


def center_and_scale(
    table: Table, name: str, values: Floats, weights: Floats | None, scale: bool
) -> tuple[float, float]:
    """Return the mean and standard deviation, or (0, 1) without `scale`. Raise on a huge value."""
    if np.abs(values).max() > LARGEST_VALUE:
        row = int(np.nanargmax(np.abs(table.numbers(name))))
        raise table.error(row, name, "is too large; correct it, or name it with --missing")
    return mean_and_deviation(values, weights) if scale else (0.0, 1.0)


def mean_and_deviation(values: Floats, weights: Floats | None) -> tuple[float, float]:
    """Return the weighted mean and standard deviation. The latter is 1 for constant values."""
    weights = None if weights is None else weights / weights.max()
    mean = np.average(values, weights=weights)
    deviation = np.sqrt(np.average(np.square(values - mean), weights=weights))
    return float(mean), float(deviation) if deviation and np.ptp(values) else 1.0


def median(values: Floats, weights: Floats | None) -> Any:
    """Return the weighted median along the first axis, midway between the lower and upper ones."""
    if weights is None:
        return np.median(values, axis=0)
    order = values.argsort(axis=0)
    totals, ranked = weights[order].cumsum(axis=0), np.take_along_axis(values, order, axis=0)
    lower, upper = (
        np.take_along_axis(ranked, is_below.sum(axis=0, keepdims=True), axis=0)[0]
        for is_below in (totals < totals[-1] / 2, totals <= totals[-1] / 2)
    )
    return (lower + upper) / 2


def automatic_center(values: Floats, weights: Floats | None, n_columns: int) -> float:
    """Return the center of a column in an automatic encoding: its mean, without missing values.

    It is rounded to float32's digits, so that the order of the rows does not matter. Flags and the
    columns of a wide table get 0, since their zeros make kernels quick, and Tanimoto needs them.
    """
    if n_columns >= _LEAST_UNCENTERED:
        return 0.0
    is_known = ~np.isnan(values := values.astype(float))
    values = values[is_known]
    if not ((values != 0) & (values != 1)).any():
        return 0.0
    mean = np.average(values, weights=None if weights is None else weights[is_known])
    fraction, exponent = math.frexp(mean)
    return math.ldexp(float(np.float32(fraction)), exponent)


@dataclass(frozen=True)
class NumericColumn:
    """The feature (value − center) / scale, where a missing value counts as `fill`."""

    kind: ClassVar[str] = "numeric"
    name: str
    center: float
    scale: float
    fill: float
    #: Whether a second feature is 1 where the value is missing, and 0 elsewhere.
    has_indicator: bool = False

    def __post_init__(self) -> None:
        require(self.scale > 0, "the scale must be positive")

    @property
    def feature_names(self) -> list[str]:
        return [self.name, f"{self.name} (missing)"] if self.has_indicator else [self.name]


@dataclass(frozen=True)
class CategoricalColumn:
    """A one-hot encoding, with a feature for each category. The category "" is a missing value."""

    kind: ClassVar[str] = "categorical"
    name: str
    categories: tuple[str, ...]
    #: Whether the file declared categories to be strings that would pass for numbers.
    are_strings: bool = False
    #: Whether a last feature is 1 for an unknown category.
    has_indicator: bool = False

    def __post_init__(self) -> None:
        require(0 < len(set(self.categories)) == len(self.categories), "needs distinct categories")

    @property
    def feature_names(self) -> list[str]:
        names = [f"{self.name}={category or '(missing)'}" for category in self.categories]
        return names + [f"{self.name} (unknown)"] * self.has_indicator

    @lazy
    def _known(self) -> _KnownTexts:
        return _KnownTexts(self.categories, are_strings=self.are_strings)

    @lazy
    def _missing_spellings(self) -> frozenset[str]:
        """If NA was missing in the training text, it is missing in a data frame's strings too."""
        return cells.MISSING.difference(self.categories)

    def places(self, table: Table, findings: Findings) -> Indices:
        """Return the feature that is 1 in each row. An unknown value has the indicator, or -1."""
        codes, texts = table.categories(self.name, self.categories)
        texts = ["" if text.strip() in self._missing_spellings else text for text in texts]
        found = self._known.positions(table, self.name, texts)
        is_unseen = (places := found[codes]) < 0
        unseen = [texts[at] or "(missing)" for at in (found < 0).nonzero()[0]]
        finding = "Unseen or rare categories in {} count as none of the known ones"
        findings.add(finding, int(np.count_nonzero(is_unseen)), unseen, column=self.name)
        if self.has_indicator:
            places[is_unseen] = len(self.categories)
        return places

    def plain_spellings(self, missing: Collection[str], *, stripped: bool) -> dict[str | None, int]:
        """Return the texts for which `places` gives one category, whatever their column's type.

        `missing` has the further spellings of a missing value. `stripped` says that the cells will
        have lost the spaces around them.
        """
        numbers = {cells.parse_number(text, ".") for text in missing} - {None}
        spellings: dict[str | None, int] = {
            text: at
            for at, text in enumerate(self.categories)
            if not (stripped and text != text.strip())
            and not (text.strip() in cells.MISSING or text in missing)
            and not (numbers and cells.parse_number(text, ".") in numbers)
        }
        if "" in self.categories:
            spellings |= dict.fromkeys(["", *self._missing_spellings], self.categories.index(""))
        return spellings


@dataclass(frozen=True)
class TextColumn:
    """Strings as they are written, for a string kernel. "NA" is two letters, and not missing."""

    kind: ClassVar[str] = "text"
    name: str

    @property
    def feature_names(self) -> list[str]:
        return [self.name]

    def strings(self, table: Table) -> Data:
        return np.array([cells.as_text(cell).strip() for cell in table.column(self.name)], object)


@dataclass(frozen=True)
class IndexedFeatures:
    """The features of LIBSVM text, each divided by its scale so that zeros stay zero."""

    kind: ClassVar[str] = "indexed"
    indices: tuple[int, ...]
    scales: tuple[float, ...]
    is_sparse: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require(0 < len(self.indices) == len(self.scales), "needs one scale for each index")
        require(list(self.indices) == sorted(set(self.indices)), "indices must rise")
        in_range = self.indices[0] >= 0 and self.indices[-1] <= limits.MAX_FEATURE_INDEX
        require(in_range, "an index is out of range")
        require(min(self.scales) > 0, "scales must be positive")

    @property
    def owners(self) -> Indices:
        """For each feature, its position in `indices`."""
        return np.arange(len(self.indices))

    @lazy
    def _arrays(self) -> tuple[Indices, Floats]:
        return np.array(self.indices), np.array(self.scales)

    def encode(self, table: Table, findings: Findings) -> Data:
        """Return the scaled CSR matrix of the training indices. Other indices are dropped."""
        indices, scales = self._arrays
        matrix = select_features(table.sparse, indices)
        with np.errstate(over="ignore"):
            matrix.data /= scales[matrix.indices]
        require(bool(np.isfinite(matrix.data).all()), "a feature is too large to be scaled")
        n_wider = np.count_nonzero(np.diff(matrix.indptr) < np.diff(table.sparse.indptr))
        findings.add("Ignored feature indices that training never saw", int(n_wider))
        return matrix


@dataclass(frozen=True)
class ClassTarget:
    """A classification target.

    Class k is `labels[k]`, in its first spelling in the training file.
    """

    kind: ClassVar[str] = "classification"
    name: str
    labels: tuple[str, ...]
    #: Whether the file declared labels to be strings that would pass for numbers or booleans.
    are_strings: bool = False
    #: Whether the file declared labels to be dates, and they have no time zone.
    are_dates: bool = False

    def __post_init__(self) -> None:
        is_valid = not self.are_dates or all(map(NAIVE_DATE.fullmatch, self.labels))
        require(is_valid, "has a label that is no date")
        require(1 < len(set(self.labels)) == len(self.labels), "needs two or more distinct labels")

    def encode(self, table: Table, findings: Findings) -> tuple[Indices, NDArray[np.bool_]]:
        """Return each row's class number (-1 if unknown), and a mask of the rows with a label."""
        codes, texts = table.categories(self.name, self.labels)
        found = _KnownTexts(self.labels, are_strings=self.are_strings).positions(
            table, self.name, texts
        )
        is_filled = np.array(list(map(bool, texts)))
        is_unseen = is_filled & (found < 0)
        unseen = [texts[at] for at in np.flatnonzero(is_unseen)]
        finding = f"Labels in {quote(self.name)} that training never saw"
        findings.add(finding, int(is_unseen[codes].sum()), unseen)
        return found[codes], is_filled[codes]

    def position(self, text: str) -> int:
        """Return the class number of a label in any unambiguous spelling, or raise ValueError."""
        if text in self.labels:
            return self.labels.index(text)
        key = spelling_key(text, ".")
        (found,) = (at for at, label in enumerate(self.labels) if spelling_key(label, ".") == key)
        return found

    def decode(self, codes: Indices) -> NDArray[Any]:
        """Return the labels of the class numbers `codes`, as they were spelled."""
        return np.array(self.labels, dtype=object)[codes]

    def typed_labels(self) -> NDArray[Any]:
        """Return the labels as dates, booleans or numbers if all are such, and else as strings."""
        return self._typed_labels.copy()

    @lazy
    def _typed_labels(self) -> NDArray[Any]:
        if self.are_dates:
            return np.array(self.labels, dtype="datetime64")
        values: list[Any] = []
        if {label.lower() for label in self.labels} == {"false", "true"}:
            values = [label.lower() == "true" for label in self.labels]
        elif all(re.fullmatch("[+-]?[0-9]{1,20}", label) for label in self.labels):
            values = [int(label) for label in self.labels]
            if max(map(abs, values)) >= 2**63:  # NumPy would turn these into floats.
                values = (
                    list(np.array(values, np.uint64))
                    if 0 <= min(values) <= max(values) < 2**64
                    else []
                )
        elif all(map(cells.is_plain_number, self.labels)):
            values = [float(label) for label in self.labels]
        is_typed = len(set(values)) == len(self.labels) and not self.are_strings
        return np.array(values) if is_typed else np.array(self.labels, dtype=object)

    def describe(self) -> str:
        labels = quote_some(list(self.labels), 10)
        return f"Classification of {quote(self.name)} into {len(self.labels)} classes: {labels}."


@dataclass(frozen=True)
class NumericTarget:
    """A regression target, which the model learns as (value − center) / scale."""

    kind: ClassVar[str] = "regression"
    name: str
    center: float
    scale: float

    def __post_init__(self) -> None:
        require(self.scale > 0, "the scale must be positive")

    def encode(self, table: Table, findings: Findings) -> tuple[Floats, NDArray[np.bool_]]:
        """Return the scaled targets, and a mask of the rows that have one."""
        values = table.numbers(self.name)
        with np.errstate(over="ignore"):
            scaled = (values - self.center) / self.scale
        if (overflowed := np.isinf(scaled)).any():
            raise table.error(int(overflowed.argmax()), self.name, TOO_LARGE)
        return scaled, ~np.isnan(values)

    def decode(self, values: Floats) -> Floats:
        """Convert scaled values back to the target's units."""
        return values * self.scale + self.center

    def describe(self) -> str:
        if (self.center, self.scale) == (0, 1):
            return f"Regression of {quote(self.name)}."
        return (
            f"Regression of {quote(self.name)}, standardized for the fit by its mean "
            f"{self.center:g} and standard deviation {self.scale:g}."
        )
