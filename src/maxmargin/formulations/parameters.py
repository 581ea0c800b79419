"""The allowed values of each constructor argument. A name means the same on every estimator."""

from __future__ import annotations

import functools
import inspect
import math
import os
import re
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

#: The concrete classes come first, since a test against an abstract one is ten times slower.
_REAL, _INTEGRAL = (float, int, Real), (int, Integral)


class ParameterError(ValueError, TypeError):
    """An argument has the wrong type or is out of range."""


class Rule(NamedTuple):
    """A test of an argument's value, with a description for the error. `a | b` accepts either."""

    accepts: Callable[[Any], bool]
    description: str

    def __or__(self, other: Rule) -> Rule:
        return Rule(
            lambda value: self.accepts(value) or other.accepts(value),
            f"{self.description} or {other.description}",
        )


def number(condition: Callable[[Any], bool], description: str) -> Rule:
    """Return a rule that accepts the real numbers that meet `condition`."""
    return Rule(lambda value: isinstance(value, _REAL) and condition(value), description)


def integer(condition: Callable[[Any], bool], description: str) -> Rule:
    """Return a rule that accepts the integers that meet `condition`."""
    return Rule(lambda value: isinstance(value, _INTEGRAL) and condition(value), description)


def one_of(*options: str) -> Rule:
    """Return a rule that accepts exactly these strings."""
    listed = " or ".join(", ".join(map(repr, options)).rsplit(", ", 1))
    return Rule(lambda value: isinstance(value, str) and value in options, listed)


def _names_a_device(value: Any) -> bool:
    # A torch.device is read by its name. Its "cpu" is refused, since it could mean either our "cpu"
    # or our "torch-cpu".
    own = "cpu|torch-cpu|" if isinstance(value, str) else ""
    return bool(re.fullmatch(own + r"cuda(:\d+)?", str(value)))


NONE = Rule(lambda value: value is None, "None")
BOOLEAN = Rule(lambda value: isinstance(value, bool | np.bool_), "True or False")
POSITIVE = number(lambda value: 0 < value < math.inf, "a finite number above 0")
NON_NEGATIVE = number(lambda value: 0 <= value < math.inf, "a finite number of at least 0")
COUNT = integer(lambda value: value >= 0, "an integer of at least 0")
POSITIVE_OR_INFINITE = number(lambda value: value > 0, "a number above 0")

#: The rule for each argument's name, unless an estimator has its own.
RULES: dict[str, Rule] = {
    "C": POSITIVE_OR_INFINITE,
    "break_ties": BOOLEAN,
    "cache_size": POSITIVE,
    "checkpoint": Rule(lambda value: isinstance(value, str | os.PathLike), "a path") | NONE,
    "checkpoint_interval": NON_NEGATIVE,
    "class_weight": one_of("balanced") | Rule(lambda v: isinstance(v, dict), "a dict") | NONE,
    "coef0": number(math.isfinite, "a finite number"),
    "decision_function_shape": one_of("ovr", "ovo"),
    "degree": COUNT,
    "device": Rule(_names_a_device, "the string 'cpu', 'cuda', 'cuda:N' or 'torch-cpu'"),
    "epsilon": NON_NEGATIVE,
    "gamma": one_of("scale", "auto") | NON_NEGATIVE,
    "kernel": one_of("linear", "poly", "rbf", "laplacian", "sigmoid", "precomputed")
    | Rule(callable, "a kernel from maxmargin.kernels or a function of two batches"),
    "max_iter": integer(lambda value: value >= -1, "an integer of at least 0, or -1 for no limit"),
    "max_time": POSITIVE_OR_INFINITE | NONE,
    "n_centers": integer(lambda value: value > 0, "an integer of at least 1") | NONE,
    "n_jobs": integer(lambda value: value != 0, "an integer other than 0") | NONE,
    "false_alarm_rate": number(
        lambda value: 0 < value < 1, "a number between 0 and 1, such as 0.01"
    ),
    "nu": number(lambda value: 0 < value <= 1, "a number above 0 and at most 1"),
    # "deprecated" is scikit-learn's default, and arrives with parameters copied from there.
    "probability": Rule(
        (BOOLEAN | one_of("calibrated", "deprecated")).accepts, "True or False, or 'calibrated'"
    ),
    "random_state": integer(lambda value: 0 <= value < 2**32, "an integer from 0 to 2**32 - 1")
    | Rule(lambda value: isinstance(value, np.random.RandomState), "a RandomState")
    | NONE,
    "shrinking": BOOLEAN,
    # A larger one, times or over C, could overflow.
    "smoothing": number(lambda value: 0 <= value <= 1e100, "a number from 0 to 1e100"),
    "tol": POSITIVE,
    "verbose": BOOLEAN | COUNT,
    "warm_start": BOOLEAN,
}


@functools.cache
def _defaults(kind: type) -> list[tuple[str, Any]]:
    """Return the name and the default of each constructor argument of a class."""
    return [
        (name, each.default)
        for name, each in inspect.signature(kind).parameters.items()
        if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]


def check_parameters(estimator: object, own_rules: Mapping[str, Rule] | None = None) -> None:
    """Check each argument against `own_rules` or, failing that, the common rule for its name."""
    kind: type = type(estimator)
    for name, default in _defaults(kind):
        if (value := getattr(estimator, name)) is default:
            continue
        if (rule := (own_rules or {}).get(name) or RULES.get(name)) is not None:
            check_argument(kind.__name__, name, value, rule)


def check_argument(owner: str, name: str, value: Any, rule: Rule) -> None:
    """Raise `ParameterError` unless `rule` accepts the value. The message names `owner`."""
    if not rule.accepts(value):
        raise ParameterError(
            f"The {name!r} parameter of {owner} must be {rule.description}. Got {value!r} instead."
        )
