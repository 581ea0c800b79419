"""Builds C expressions from ordinary arithmetic, and collects the constant arrays that they read.

A formula that is written for an array namespace, such as a kernel's step or a scaler, thus gives
its own C.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from maxmargin._idioms import lazy

#: C's precedence, lowest first. It decides where an expression needs parentheses.
_SUM = 0
_PRODUCT = 1
_PRIMARY = 2
#: For each operator: its precedence, the right operand that does nothing, and what to call an array
#: of right operands.
_OPERATORS = {
    "+": (_SUM, 0, "offsets"),
    "-": (_SUM, 0, "origins"),
    "*": (_PRODUCT, 1, "factors"),
    "/": (_PRODUCT, 1, "divisors"),
}
#: The types in which an array may be stored, narrowest first.
_C_TYPES: dict[np.dtype, str] = {
    np.dtype(np.uint8): "unsigned char",
    np.dtype(np.int8): "signed char",
    np.dtype(np.uint16): "unsigned short",
    np.dtype(np.int16): "short",
    np.dtype(np.int32): "int",
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
}
#: The room for an array's numbers on a line of 100 columns.
_LINE_WIDTH = 94


def _operator(symbol: str, *, reflected: bool = False) -> Callable[[Code, Any], Code]:
    """Return a method of `Code` for a binary operator."""
    precedence, neutral, array_name = _OPERATORS[symbol]

    def apply(own: Code, operand: Any) -> Code:
        other = own.source.code(operand, array_name)
        if other.value == neutral:
            return own
        if own.value == neutral and symbol in "+*":
            return other
        left, right = (other, own) if reflected else (own, other)
        if precedence == _SUM and (right.value or 0) < 0:
            return left - -right if symbol == "+" else left + -right
        text = f"{left.within(precedence)} {symbol} {right.within(precedence + 1)}"
        return Code(own.source, text, precedence)

    return apply


@dataclass(frozen=True, eq=False)
class Code:
    """A C expression of the source's real type. An array as operand is indexed by C's `j`."""

    source: Source
    text: str
    precedence: int = _PRIMARY
    #: The number, if the expression is a literal.
    value: float | None = None

    __array_ufunc__ = None  # Makes NumPy leave `number * code` to this class.
    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __sub__, __truediv__ = _operator("-"), _operator("/")

    def __neg__(self) -> Code:
        if self.value is not None:
            return self.source.code(-self.value)
        return Code(self.source, f"-{self.within(_PRIMARY)}", _PRODUCT)

    def __pow__(self, exponent: float) -> Code:
        if exponent >= 0 and exponent.is_integer():
            return Code(self.source, f"whole_power({self}, {exponent:.0f})")
        return self.source.math("pow", self, exponent)

    def __eq__(self, other: object) -> str:  # type: ignore[override]
        return f"{self} == {self.source.code(other)}"

    def __str__(self) -> str:
        return self.text

    def within(self, precedence: int) -> str:
        """Return the text, in parentheses if it binds less tightly than `precedence`."""
        return f"({self})" if self.precedence < precedence else self.text


class Declaration(NamedTuple):
    """A ``static const`` array, as the template prints it."""

    about: str
    c_type: str
    name: str
    shape: tuple[int, ...]
    lines: list[str]


@dataclass(frozen=True, eq=False)
class Array:
    """A constant array. It is declared when it is first read, since C warns of an unused one."""

    source: Source
    wanted_name: str
    values: np.ndarray
    about: str

    @lazy
    def name(self) -> str:
        name = self.source.unused_name(self.wanted_name)
        values = self.values if self.values.size else np.zeros(1, self.values.dtype)
        declared = Declaration(
            self.about, _C_TYPES[values.dtype], name, values.shape, _lines(values)
        )
        self.source.declarations.append(declared)
        return name

    def element(self, *indices: Any) -> str:
        """Return an element, in the type in which it is stored."""
        return self.name + "".join(f"[{index}]" for index in indices)

    def __call__(self, *indices: Any) -> Code:
        """Return an element as a real."""
        cast = "" if self.values.dtype == self.source.dtype else f"({self.source.real})"
        return Code(self.source, cast + self.element(*indices))


class Source:
    """The names and constants of a C file under construction, which computes in `dtype`.

    It has the few NumPy functions that formulas call, so it can serve as a namespace.
    """

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype, self.real = dtype, _C_TYPES[dtype]
        #: What C appends to the name of a function of this type.
        self.suffix = "f" if dtype == np.float32 else ""
        self.declarations: list[Declaration] = []
        self._uses: Counter[str] = Counter()

    def unused_name(self, wanted: str) -> str:
        self._uses[wanted] += 1
        return wanted if self._uses[wanted] == 1 else f"{wanted}_{self._uses[wanted]}"

    def rounded(self, values: Any, *, may_vanish: bool = False) -> np.ndarray:
        """Return the values as reals. Raise if one overflows, or underflows unless `may_vanish`."""
        exact = np.asarray(values, dtype=np.float64)
        with np.errstate(over="ignore", under="ignore"):
            reals = exact.astype(self.dtype)
        is_tiny = (np.abs(reals) < np.finfo(self.dtype).tiny) & (not may_vanish)
        if (is_lost := (np.isinf(reals) | is_tiny) & (reals != exact)).any():
            raise ValueError(
                f"The model has the number {exact[is_lost].flat[0]:g}, which is beyond the range "
                "of float32. Export it in float64, or scale the data and fit again."
            )
        return reals

    def code(self, value: Any, array_name: str = "values") -> Code:
        """Return the expression for a number, for C's own text, or for an array's element `j`."""
        if isinstance(value, Code):
            return value
        if isinstance(value, str):
            return Code(self, value)
        if np.ndim(value):
            return self.vector(array_name, value)("j")
        return Code(self, _literals(real := self.rounded([value]))[0], value=float(real[0]))

    def array(self, name: str, values: Any, about: str = "") -> Array:
        """Return an array of reals or integers, in the narrowest type that holds it exactly."""
        return Array(self, name, narrowest(np.asarray(values)), about)

    def vector(
        self, name: str, values: Any, about: str = "", *, may_vanish: bool = False
    ) -> Callable[..., Code]:
        """Return the function from an index to its real. Equal values are stored as one literal."""
        reals = self.rounded(values, may_vanish=may_vanish)
        if reals.size and (reals == reals.flat[0]).all():
            return lambda *_: Code(self, _literals(reals.flat[:1])[0], value=float(reals.flat[0]))
        return self.array(name, reals, about)

    def positions(self, name: str, values: Any, about: str = "") -> Callable[[Any], str]:
        """Return the function from an index to its integer. Consecutive ones are not stored."""
        if (np.diff(values) == 1).all():
            return lambda index: f"{index} + {values[0]}" if values[0] else str(index)
        return self.array(name, values, about).element

    def call(self, function: str, *arguments: Any) -> Code:
        return Code(self, f"{function}({', '.join(str(self.code(each)) for each in arguments)})")

    def math(self, function: str, *arguments: Any) -> Code:
        """Call the function of math.h, in its form for the real type."""
        return self.call(function + self.suffix, *arguments)

    def exp(self, x: Code) -> Code:
        return self.math("exp", x)

    def sin(self, x: Code) -> Code:
        return self.math("sin", x)

    def cos(self, x: Code) -> Code:
        return self.math("cos", x)

    def tanh(self, x: Code) -> Code:
        return self.math("tanh", x)

    def sqrt(self, x: Code) -> Code:
        return self.math("sqrt", x)

    def clip(self, x: Any, low: float, high: float | None) -> Code:
        x = self.call("larger", x, low)
        return x if high is None else self.call("smaller", x, high)

    def where(self, condition: str, yes: Any, no: Any) -> Code:
        return Code(self, f"({condition} ? {self.code(yes)} : {self.code(no)})")


def narrowest(values: np.ndarray) -> np.ndarray:
    """Return the values in the first of `_C_TYPES` that holds them all exactly."""
    with np.errstate(all="ignore"):
        return next(cast for each in _C_TYPES if ((cast := values.astype(each)) == values).all())


def _literals(values: np.ndarray) -> list[str]:
    """Return the shortest literal that reads back as each value of a vector."""
    if values.dtype == np.float32:
        return list(map(_float_literal, values))
    return [repr(each).replace("inf", "HUGE_VAL") for each in values.tolist()]


def _float_literal(value: np.float32) -> str:
    if math.isinf(value):
        return "HUGE_VALF" if value > 0 else "-HUGE_VALF"
    return f"{float(np.format_float_scientific(value, unique=True))!r}f"


def _lines(values: np.ndarray) -> list[str]:
    """Return the lines of the initializer of a vector or a matrix."""
    if values.ndim == 1:
        return [f"{line}," for line in wrapped(_literals(values))]
    return ["{" + ",\n   ".join(wrapped(_literals(row))) + "}," for row in values]


def wrapped(literals: list[str]) -> list[str]:
    """Join the literals with commas, into lines of an equal count."""
    step = _LINE_WIDTH // (max(map(len, literals)) + 2)
    return [", ".join(literals[at : at + step]) for at in range(0, len(literals), step)]
