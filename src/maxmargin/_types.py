"""The array types that every layer uses, and the decorator of its internal records."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.floating[Any]]
Indices: TypeAlias = NDArray[np.integer[Any]]
#: Samples, one in each row: a dense array, a CSR matrix, or a one-dimensional array of objects.
Data: TypeAlias = Any
Class = TypeVar("Class")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(*, eq: bool = True, kw_only: bool = False) -> Callable[[type[Class]], type[Class]]:
    """Make a dataclass that is frozen to the type checker, but has no guard at run time.

    With that guard each field takes five times as long to set, and a fit sets over a hundred.
    """
    return dataclass(eq=eq, kw_only=kw_only, unsafe_hash=eq)
