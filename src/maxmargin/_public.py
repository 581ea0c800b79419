"""Gives a public class or function the module that users import it from."""

from collections.abc import Callable
from typing import Any, TypeVar

Named = TypeVar("Named", bound=Callable[..., Any])


def public(thing: Named) -> Named:
    """Pickles, reprs and tracebacks then name the public module, and never a private file."""
    package, part, *_ = thing.__module__.split(".")
    thing.__module__ = f"{package}.{part}" if part in ("kernels", "plots") else package
    return thing
