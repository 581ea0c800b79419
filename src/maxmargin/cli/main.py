"""The entry point: choose a command, run it, and report any failure in one line."""

import argparse
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

import maxmargin
from maxmargin.cli.console import Parser, UsageError, tell

#: A command's module defines `add_arguments(parser)` and `run(arguments)`. It imports the library
#: inside `run`, so that its help appears at once. Its docstring heads that help.
COMMANDS = {
    "fit": "train a model on a table, validate it and save it",
    "predict": "apply a saved model to a table of any length",
    "evaluate": "score a saved model on a table that has the answers",
    "inspect": "show a saved model's columns, parameters and certificate",
    "compress": "make a saved model smaller and faster, with far fewer centers",
    "export": "convert a model to ONNX, to C or to LIBSVM's format",
    "svm-train": "train on LIBSVM data, as LIBSVM's svm-train does",
    "svm-predict": "apply a LIBSVM model, as LIBSVM's svm-predict does",
    "svm-scale": "scale LIBSVM data to an interval, as LIBSVM's svm-scale does",
}

#: The exit status of a command that failed.
FAILURE = 1
#: The exit status for an error in the arguments, as in argparse.
BAD_USAGE = 2
#: 128 + SIGINT, as a shell reports a process that the signal ended.
INTERRUPTED = 130
#: 128 + SIGPIPE.
BROKEN_PIPE = 141
#: 128 + SIGTERM.
TERMINATED = 143


class _Terminated(KeyboardInterrupt):
    """Raised on SIGTERM. Like Ctrl-C, it stops a fit and removes an unfinished file."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), _unwinding_on_sigterm():
            warnings.showwarning = lambda message, *_: tell("warning", message)
            try:
                _dispatch(list(sys.argv[1:] if argv is None else argv))
            finally:
                _flush_output()
    except _Terminated:
        tell("error", "terminated")
        return TERMINATED
    except KeyboardInterrupt:
        tell("error", "interrupted")
        return INTERRUPTED
    except BrokenPipeError:
        return BROKEN_PIPE
    except UsageError as error:
        tell("error", error)
        return BAD_USAGE
    except Exception as error:
        if os.environ.get("MAXMARGIN_TRACEBACK"):
            raise
        tell("error", _error_message(error))
        return FAILURE
    return 0


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Raise `_Terminated` on SIGTERM, unless a handler is set or this is not the main thread."""

    def stop(*_: object) -> None:
        raise _Terminated

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def module_of(command: str) -> ModuleType:
    """Import and return the module that implements `command`."""
    return import_module(f"maxmargin.cli.{command.replace('-', '_')}")


def _dispatch(argv: list[str]) -> None:
    """Run the command that `argv` names, or else handle --help, --version or a wrong command."""
    if argv and argv[0] in COMMANDS:
        command = module_of(argv[0])
        parser = Parser(f"maxmargin {argv[0]}", command.__doc__ or "")
        command.add_arguments(parser)
        command.run(parser.parse_args(argv[1:]))
        return
    headline = (maxmargin.__doc__ or "").partition("\n")[0]
    listing = "".join(f"  {name:<13}{summary}\n" for name, summary in COMMANDS.items())
    parser = Parser(
        "maxmargin",
        f"{headline}\n\ncommands:\n{listing}",
        epilog="'maxmargin COMMAND --help' describes a command.",
    )
    parser.usage = "maxmargin COMMAND [options]"
    parser.add_argument("command", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    arguments = parser.parse_args(argv[:1])
    if arguments.version:
        print(f"maxmargin {maxmargin.__version__}")
    else:
        problem = f"{arguments.command!r} is not a command" if argv else "name a command"
        parser.error(f"{problem}; choose from {', '.join(COMMANDS)}")


def _flush_output() -> None:
    """Flush standard output, so that a failed write is reported once, as the command's error."""
    try:
        sys.stdout.flush()
    except OSError:
        # Python flushes again on exit, and would report the same failure in its own words.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _error_message(error: Exception) -> str:
    """Return the message to print for an exception."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return f"out of memory. {error}".strip()
    if isinstance(error, ValueError | TypeError | ImportError | OSError):
        return str(error)
    return f"unexpected {type(error).__name__}: {error} (MAXMARGIN_TRACEBACK=1 shows where)"
