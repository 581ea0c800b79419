"""Convert a saved model or a LIBSVM model to another format.

For example:
  maxmargin export model.mm -o model.onnx
  maxmargin export model.mm -o model.c --float32
  maxmargin export saved-in-python.mm -o svm.model --to libsvm
"""

import os
from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

from maxmargin.cli.console import UsageError, refuse_overwriting

#: The choices of --to.
_FORMATS = ("onnx", "c", "libsvm", "maxmargin")
#: The format that each file suffix implies, if --to is not given.
_SUFFIXES = {
    ".onnx": "onnx",
    ".c": "c",
    ".model": "libsvm",
    ".libsvm": "libsvm",
    ".mm": "maxmargin",
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a saved model, or a LIBSVM model file")
    add("-o", "--output", metavar="FILE", required=True, help="where to write")
    add("--float32", action="store_true", help="ONNX takes float32, and C also computes in it")
    add("--to", choices=_FORMATS, help=f"default: by the suffix ({', '.join(_SUFFIXES)})")


def run(arguments: Namespace) -> None:
    from maxmargin.cli.saved import open_model
    from maxmargin.formats.c.export import export_c
    from maxmargin.formats.libsvm import write_libsvm_bundle
    from maxmargin.formats.onnx_export import export_onnx
    from maxmargin.formats.saved.files import write_bundle

    format = arguments.to or _SUFFIXES.get(os.path.splitext(arguments.output)[1].lower())
    if format is None:
        raise UsageError(f"name the format with --to: {', '.join(_FORMATS)}")
    refuse_overwriting([arguments.model], [arguments.output])
    if arguments.float32 and format not in ("onnx", "c"):
        raise UsageError("--float32 applies to ONNX and C alone; leave it out")
    dtype = "float32" if arguments.float32 else "float64"
    writers: Any = {
        "onnx": partial(export_onnx, input_dtype=dtype),
        "c": partial(export_c, dtype=dtype),
        "libsvm": write_libsvm_bundle,
        "maxmargin": write_bundle,
    }
    writers[format](open_model(arguments.model), arguments.output)
