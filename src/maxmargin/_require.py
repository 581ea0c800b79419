"""A check that reads as one line."""

from typing import Any


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
