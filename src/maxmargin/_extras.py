"""Importing the libraries that only an optional extra installs."""

from importlib import import_module
from types import ModuleType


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
