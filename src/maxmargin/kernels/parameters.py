"""Getting, setting, copying and validating a kernel's parameters."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from functools import cache
from inspect import Parameter, signature
from numbers import Integral, Real
from typing import Any, Self

#: `float` comes first, since the test for an abstract class is slow.
_REAL = (float, Real)


class Parametrized:
    """An object with scikit-learn's parameter protocol, so that it can be cloned and tuned."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters by name. With `deep`, add the parts' own, such as ``k1__gamma``."""
        params = {}
        for name in _defaults(type(self).__init__):
            value = getattr(self, name)
            if deep and _has_params(value):
                params.update({f"{name}__{key}": each for key, each in value.get_params().items()})
            params[name] = value
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters, named as `get_params` names them, and return this kernel."""
        names = list(_defaults(type(self).__init__))
        nested: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in params.items():
            name, is_nested, inner = key.partition("__")
            if name not in names:
                raise ValueError(
                    f"Invalid parameter {name!r} for {self!r}. Valid parameters are: {names!r}."
                )
            if is_nested:
                nested[name][inner] = value
            else:
                setattr(self, name, value)
        # Last, since the same call may have replaced the part.
        for name, inner_params in nested.items():
            getattr(self, name).set_params(**inner_params)
        return self

    def __repr__(self) -> str:
        changed = (
            f"{name}={shown}"
            for name, default in _defaults(type(self).__init__).items()
            if (shown := repr(getattr(self, name))) != repr(default)
        )
        return f"{type(self).__name__}({', '.join(changed)})"


def rebuilt(value: Any) -> Any:
    """Copy a value as scikit-learn's `clone` does: from its parameters, or else by a deep copy."""
    if not _has_params(value):
        return deepcopy(value)
    if hasattr(value, "__sklearn_clone__"):  # a user's function may be an estimator
        return value.__sklearn_clone__()
    params = value.get_params(deep=False)
    return type(value)(**{name: rebuilt(each) for name, each in params.items()})


def _has_params(value: Any) -> bool:
    return hasattr(value, "get_params") and not isinstance(value, type)


@cache
def _defaults(constructor: Callable[..., None]) -> dict[str, Any]:
    """Return the default of each of the constructor's parameters, in alphabetical order."""
    named = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    _self, *parameters = signature(constructor).parameters.values()
    return dict(sorted((each.name, each.default) for each in parameters if each.kind in named))


def check_count(value: Any, name: str, least: int) -> None:
    """Raise unless the argument `name` is an integer of at least `least`."""
    if not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer. Got {value!r} instead.")
    if int(value) < least:
        raise ValueError(f"{name} == {value}, must be >= {least}.")


def checked(
    owner: Parametrized, name: str, accepts: Callable[[Any], bool], description: str
) -> Any:
    """Return the parameter `name` if `accepts` passes it, or raise ValueError.

    `description` completes the message "The parameter must be ...".
    """
    value = getattr(owner, name)
    if not accepts(value):
        raise ValueError(
            f"The {name!r} parameter of {type(owner).__name__} must be {description}. "
            f"Got {value!r} instead."
        )
    return value


def number(
    owner: Parametrized, name: str, accepts: Callable[[Any], bool], description: str
) -> float:
    """Return the parameter `name` as a float, checked to be a real number that `accepts` passes."""
    return float(checked(owner, name, lambda x: isinstance(x, _REAL) and accepts(x), description))


def finite(owner: Parametrized, name: str) -> float:
    """Return the parameter `name`, checked to be a finite number."""
    return number(owner, name, math.isfinite, "a finite number")


def non_negative(owner: Parametrized, name: str) -> float:
    """Return the parameter `name`, checked to be finite and at least 0."""
    return number(owner, name, lambda x: 0 <= x < math.inf, "a finite number of at least 0")


def length(owner: Parametrized, name: str, others: str = "") -> float:
    """Return the parameter `name`, checked to be a length whose square is safe in float64.

    `others` is appended to the error's description of what is allowed.
    """
    wanted = f"a number from 1e-100 to 1e100{others}"
    return number(owner, name, lambda x: 1e-100 <= x <= 1e100, wanted)


def is_scale(width: Any) -> bool:
    return isinstance(width, str) and width == "scale"


def gamma_of(owner: Any) -> float:
    """Return a kernel's scalar `gamma`, checked. "scale" gives 1, so the rest can be checked."""
    wanted = "a finite number of at least 0, or 'scale'"
    if is_scale(owner.gamma):
        return 1.0
    return number(owner, "gamma", lambda x: 0 <= x < math.inf, wanted)


def length_scale_of(owner: Any) -> float:
    """Return a kernel's scalar `length_scale`, checked. "scale" gives 1, as in `gamma_of`."""
    return 1.0 if is_scale(owner.length_scale) else length(owner, "length_scale", ", or 'scale'")


def whole(owner: Parametrized, name: str, least: int) -> int:
    """Return the parameter `name`, checked to be an integer of at least `least` that fits int32."""

    def accepts(value: Any) -> bool:
        return isinstance(value, Integral) and least <= int(value) < 2**31

    return int(checked(owner, name, accepts, f"an integer from {least} to 2**31 - 1"))
