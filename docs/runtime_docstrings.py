"""Gives the reference page the docstrings of classes as they are after import.

The estimators' shared sections are put in by a decorator, which static analysis cannot see.
"""

import inspect
from typing import Any

import griffe


class RuntimeDocstrings(griffe.Extension):
    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        if cls.docstring is not None and cls.decorators:
            cls.docstring.value = inspect.cleandoc(griffe.dynamic_import(cls.path).__doc__)
