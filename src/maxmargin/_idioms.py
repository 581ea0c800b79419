"""Small idioms of plain Python that every layer uses. Importing them loads no library."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any, Generic, TypeVar

Named = TypeVar("Named", bound=Callable[..., Any])
Value = TypeVar("Value")


def public(thing: Named) -> Named:
    """Set ``__module__`` to the public module from which users import the class or function.

    Pickles, reprs and tracebacks then never name a private module.
    """
    package, part, *_ = thing.__module__.split(".")
    thing.__module__ = f"{package}.{part}" if part in ("kernels", "plots") else package
    return thing


class lazy(Generic[Value]):
    """A `functools.cached_property` without Python 3.11's lock, which all instances share.

    That lock would make class pairs wait for each other, and could be left held in a forked child.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self._name = compute, compute.__name__

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        return instance.__dict__.setdefault(self._name, self._compute(instance))


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def import_extra(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise an ImportError that says how to install it.

    `purpose` is the subject of the message, such as "Reading Parquet".
    """
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{purpose} needs {module.partition('.')[0]}: pip install 'maxmargin[{extra}]'"
        ) from error


def printable(line: str) -> str:
    """Escape unprintable characters, so that text from a file cannot control the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
