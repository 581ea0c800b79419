"""Reads a kernel's parameters, and refuses those out of range."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any


def checked(owner: Any, name: str, accepts: Callable[[Any], bool], description: str) -> Any:
    value = getattr(owner, name)
    if not accepts(value):
        raise ValueError(
            f"The {name!r} parameter of {type(owner).__name__} must be {description}. "
            f"Got {value!r} instead."
        )
    return value


def number(owner: Any, name: str, accepts: Callable[[Any], bool], description: str) -> float:
    return float(checked(owner, name, lambda x: isinstance(x, Real) and accepts(x), description))


def finite(owner: Any, name: str) -> float:
    return number(owner, name, math.isfinite, "a finite number")


def non_negative(owner: Any, name: str) -> float:
    return number(owner, name, lambda x: 0 <= x < math.inf, "a finite number of at least 0")


def length(owner: Any, name: str) -> float:
    """A positive number whose square and its inverse are far from overflowing."""
    return number(owner, name, lambda x: 1e-100 <= x <= 1e100, "a number from 1e-100 to 1e100")


def whole(owner: Any, name: str, least: int) -> int:
    def accepts(value: Any) -> bool:
        return isinstance(value, Integral) and least <= int(value) < 2**31

    return int(checked(owner, name, accepts, f"an integer from {least} to 2**31 - 1"))
