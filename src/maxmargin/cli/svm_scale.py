"""Scale each feature of a LIBSVM data file to an interval, and print the result.

Flags, output and range files are those of LIBSVM's svm-scale:
  maxmargin svm-scale -s range train > train.scaled
  maxmargin svm-scale -r range test > test.scaled
"""

import math
from argparse import ArgumentParser, Namespace
from dataclasses import replace

from maxmargin.cli.console import UsageError, refuse_overwriting, tell


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", help="the file to scale, or - for standard input")
    add("-l", dest="lower", type=float, default=-1.0, help="the features' lower limit (default -1)")
    add("-u", dest="upper", type=float, default=1.0, help="the features' upper limit (default 1)")
    add("-y", type=float, nargs=2, metavar=("LOWER", "UPPER"), help="scale the labels too")
    ranges = parser.add_mutually_exclusive_group().add_argument
    ranges("-s", dest="save", metavar="FILE", help="save the ranges and limits")
    ranges("-r", dest="restore", metavar="FILE", help="use saved ranges and limits")


def run(arguments: Namespace) -> None:
    import numpy as np

    from maxmargin._atomic import atomic_write
    from maxmargin.formats import libsvm_scaling
    from maxmargin.tables.read.libsvm_data import read_libsvm

    limits = (arguments.lower, arguments.upper)
    for lower, upper in filter(None, [limits, arguments.y]):
        if not -math.inf < lower < upper < math.inf:
            raise UsageError(f"the limits {lower:g} and {upper:g} must be finite and rising")
    if arguments.save == "-":
        raise UsageError("standard output takes the scaled data; give -s a file")
    refuse_overwriting([arguments.data], [arguments.save])
    data = read_libsvm(arguments.data)
    if arguments.restore is None:
        scaling = libsvm_scaling.measure_scaling(data, limits)
    else:
        scaling = libsvm_scaling.read_scaling(arguments.restore)
        varying = libsvm_scaling.measure_scaling(data, limits).indices
        if len(unknown := np.setdiff1d(varying, scaling.indices)):
            tell(
                "warning",
                f"dropped the features that have no range in {arguments.restore}: "
                f"{len(unknown):,}, starting with index {unknown[0]}",
            )
    if arguments.y and scaling.labels is None:
        scaling = replace(scaling, labels=(arguments.y, (data.labels.min(), data.labels.max())))
    if arguments.save is not None:
        with atomic_write(arguments.save) as file:
            file.write(libsvm_scaling.format_scaling(scaling).encode())
    n_values = 0
    with atomic_write("-") as output:
        for text, count in libsvm_scaling.scaled_text(data, scaling):
            output.write(text)
            n_values += count
    if n_values > len(data.values):
        tell(
            "warning",
            f"scaling turned {len(data.values):,} non-zero values into {n_values:,}; "
            "-l 0 keeps non-negative data sparse",
        )
