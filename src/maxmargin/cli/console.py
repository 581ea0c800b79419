"""What every command shares: its argument parser, and messages on standard error."""

import argparse
import re
import sys
from typing import NoReturn

_NEGATIVE_NUMBER = re.compile(r"-\.?\d")


class UsageError(Exception):
    """The command line itself is wrong."""


class Parser(argparse.ArgumentParser):
    """A parser with one-line errors. Flags are never abbreviated, so new ones break no script."""

    def __init__(self, prog: str, description: str, epilog: str | None = None) -> None:
        super().__init__(
            prog=prog,
            description=description,
            epilog=epilog,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        # Before Python 3.14, argparse takes a value such as -1e-3 for a flag.
        self._negative_number_matcher = _NEGATIVE_NUMBER

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see '{self.prog} --help')")


def tell(kind: str, message: object) -> None:
    """Print one line on standard error. Text from a file cannot steer the terminal."""
    line = " ".join(str(message).splitlines())
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
    print(f"maxmargin: {kind}: {shown}", file=sys.stderr)
