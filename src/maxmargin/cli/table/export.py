"""Convert a saved model or a LIBSVM model to another format.

For example:
  maxmargin export model.mm -o model.onnx
  maxmargin export saved-in-python.mm -o svm.model --to libsvm
"""

import os
from argparse import ArgumentParser, Namespace

import maxmargin
from maxmargin.cli.console import UsageError, refuse_overwriting

_WRITERS = {"onnx": "to_onnx", "libsvm": "to_libsvm", "maxmargin": "save"}
_SUFFIXES = {".onnx": "onnx", ".model": "libsvm", ".libsvm": "libsvm", ".mm": "maxmargin"}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a saved model, or a LIBSVM model file")
    add("-o", "--output", metavar="FILE", required=True, help="where to write")
    add("--to", choices=_WRITERS, help=f"default: by the suffix ({', '.join(_SUFFIXES)})")


def run(arguments: Namespace) -> None:
    from maxmargin.cli.table.saved import open_model
    from maxmargin.estimators.exchange.table_model import TableModel

    format = arguments.to or _SUFFIXES.get(os.path.splitext(arguments.output)[1].lower())
    if format is None:
        raise UsageError(f"name the format with --to: {', '.join(_WRITERS)}")
    refuse_overwriting([arguments.model], [arguments.output])
    estimator, encoding = open_model(arguments.model)
    model = estimator if encoding is None else TableModel(estimator, encoding)
    getattr(maxmargin, _WRITERS[format])(model, arguments.output)
