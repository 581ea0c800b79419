"""The entry point of the `maxmargin` command, and of `python -m maxmargin`."""

import gc
import sys

from maxmargin.cli.main import main

#: The new objects between two collections of garbage: more than a command's imports create.
_OBJECTS_PER_COLLECTION = 200_000


def run() -> int:
    """Run the command line as a whole process, and return its exit status.

    The modules' objects last until the end, so searching them for garbage, while they load and
    again on exit, would only cost time.
    """
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    status = main()
    gc.freeze()
    return status


if __name__ == "__main__":
    sys.exit(run())
