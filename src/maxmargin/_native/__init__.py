"""Loads the build of the inner loops that suits this processor."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

_VARIABLE = "MAXMARGIN_SIMD"

#: Those that the processor has and that were built, widest first.
SUPPORTED: list[str] = [
    name
    for name in import_module(f"{__name__}.cpu").instruction_sets()
    if find_spec(f"{__name__}.engine_{name}")
]
if not SUPPORTED:
    raise ImportError("maxmargin was built for another processor. Build it without MAXMARGIN_SETS.")
INSTRUCTION_SET = os.environ.get(_VARIABLE, "").strip().lower() or SUPPORTED[0]
if INSTRUCTION_SET not in SUPPORTED:
    raise ValueError(
        f"{_VARIABLE}={INSTRUCTION_SET} is not an instruction set of this processor and build. "
        f"Unset it, or set it to one of: {', '.join(SUPPORTED)}."
    )

engine: Any = import_module(f"{__name__}.engine_{INSTRUCTION_SET}")
linear: Any = import_module(f"{__name__}.linear_{INSTRUCTION_SET}")
