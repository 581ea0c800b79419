"""The flags that several commands share: of the estimator, of running it, and of reading a table.

Each is stored under the name of the parameter or option that it sets.
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any, TypeVar

from maxmargin._idioms import import_extra
from maxmargin.cli.console import UsageError

# The help of LIBSVM's tools needs no options of a table, and `dataclasses` is slow to import.
if TYPE_CHECKING:
    from maxmargin.tables.options import EncodingOptions, TableOptions

#: Each estimator's task. None is novelty detection, which has no target.
ESTIMATORS = {
    "SVC": "classification",
    "NuSVC": "classification",
    "LinearSVC": "classification",
    "ApproximateSVC": "classification",
    "SVR": "regression",
    "ApproximateSVR": "regression",
    "NuSVR": "regression",
    "LinearSVR": "regression",
    "OneClassSVM": None,
    "SVDD": None,
}
_Options = TypeVar("_Options", "TableOptions", "EncodingOptions")
#: Suffixes of other formats, which a saved model must not be given.
_OTHER_FORMATS = (".onnx", ".c", ".libsvm", ".csv", ".tsv", ".xlsx", ".parquet", ".html", ".json")
#: Names for the delimiters that are hard to type in a shell.
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def gamma(text: str) -> float | str:
    """Parse the value of --gamma. argparse puts this function's name in its error message."""
    return text if text in ("scale", "auto") else float(text)


def _number(meaning: str, kind: Any = float) -> dict[str, Any]:
    """Return the argparse options of a flag that takes a number."""
    return {"type": kind, "metavar": "N" if kind is int else "X", "help": meaning}


def _switch(value: bool | str, meaning: str) -> dict[str, Any]:
    """Return the argparse options of a flag that takes no argument and stores `value`."""
    return {"action": "store_const", "const": value, "help": meaning}


#: For each parameter of the model, its flag and argparse options. An absent flag gives None.
_MODEL = {
    "kernel": (
        "--kernel",
        {
            "help": "rbf, laplacian, linear, poly, sigmoid, or an expression over "
            "maxmargin.kernels, such as 'Matern(nu=2.5) + 0.5 * Linear'; a width that is left "
            "out comes from the data"
        },
    ),
    "n_centers": (
        "--centers",
        _number("fit on N centers, streaming a table that may be larger than memory", int),
    ),
    "C": ("-C", _number("the penalty on margin violations (default 1); inf is the hard margin")),
    "gamma": (
        "--gamma",
        _number("for rbf, laplacian, poly, sigmoid: scale (default), auto, a number", gamma),
    ),
    "degree": ("--degree", _number("for poly (default 3)", int)),
    "coef0": ("--coef0", _number("for poly and sigmoid (default 0)")),
    "nu": ("--nu", _number("for NuSVC, NuSVR, SVDD and a OneClassSVM of your own (default 0.5)")),
    "epsilon": (
        "--epsilon",
        _number("epsilon of the epsilon-insensitive loss, in units of the scaled target"),
    ),
    "class_weight": (
        "--class-weight",
        {"action": "append", "metavar": "LABEL=X", "help": "may be repeated; or 'balanced'"},
    ),
    "probability": (
        "--probability",
        _switch(True, "fit calibrated class probabilities, as an automatic fit always does"),
    ),
    "break_ties": (
        "--break-ties",
        _switch(True, "break ties in the vote by the decision function"),
    ),
    "penalty": ("--penalty", {"choices": ("l2", "l1"), "help": "for LinearSVC"}),
    "loss": (
        "--loss",
        {
            "help": "for LinearSVC: squared_hinge (the default) or hinge; for LinearSVR: "
            "epsilon_insensitive (the default) or squared_epsilon_insensitive"
        },
    ),
    "multi_class": (
        "--multi-class",
        {"choices": ("ovr", "crammer_singer"), "help": "for LinearSVC"},
    ),
    "fit_intercept": ("--no-intercept", _switch(False, "for LinearSVC and LinearSVR")),
}
#: The flags for the solver's tolerance and limits, in the same form.
_SOLVER = {
    "tol": ("--tol", _number("the largest KKT violation to accept")),
    "max_iter": ("--max-iter", _number("stop each fit after this many iterations", int)),
    "max_time": (
        "--max-time",
        _number("seconds for an automatic fit in all, or else for each fit"),
    ),
    "cache_size": ("--cache-size", _number("the kernel cache, in megabytes (default 200)")),
}
#: The flags for checkpoints, in the same form.
_CHECKPOINT = {
    "checkpoint": (
        "--checkpoint",
        {"metavar": "FILE", "help": "save progress, and resume from it"},
    ),
    "checkpoint_interval": ("--checkpoint-interval", _number("seconds between saves (default 60)")),
}
#: The flags for threads and device, in the same form. They also apply to prediction.
_HARDWARE = {
    "n_jobs": ("--n-jobs", _number("threads (default: every core)", int)),
    "device": ("--device", {"help": "cpu (the default), cuda or cuda:N"}),
}
#: The flag for each parameter name.
FLAGS = {name: flag for name, (flag, _) in (_MODEL | _SOLVER | _CHECKPOINT | _HARDWARE).items()}


def add_model_flags(parser: ArgumentParser) -> None:
    """Add the flags of `maxmargin fit` that choose, configure and tune the estimator."""
    group = parser.add_argument_group(
        "the model",
        "The fit is automatic unless one of these defines the model: --estimator (other than\n"
        "OneClassSVM), --kernel, -C, --gamma, --epsilon, --nu, --degree, --coef0, --centers,\n"
        "--text, --no-scale, --checkpoint. The rest then has the defaults of SVC or SVR.",
    )
    spellings = {name.lower(): name for name in ESTIMATORS}
    group.add_argument(
        "--estimator",
        type=lambda text: spellings.get(text.lower(), text),
        choices=ESTIMATORS,
        metavar="NAME",
        help=", ".join(ESTIMATORS),
    )
    rate = _number(
        "for an automatic OneClassSVM: the fraction of normal rows to flag (default 0.01)"
    )
    group.add_argument("--false-alarm-rate", **rate)
    tune = "search C, gamma and epsilon of an SVC or SVR that flags define"
    group.add_argument("--tune", action="store_true", help=tune)
    group.add_argument(
        "--per-feature",
        action="store_true",
        help="with --tune, learn a scale for each feature (ARD), as an automatic fit does",
    )
    group.add_argument(
        "--scoring", metavar="NAME", help="the scikit-learn scorer that chooses, such as roc_auc"
    )
    _add(group, _MODEL)
    # A flag of its own, since an optional value would swallow the file in `--probability DATA`.
    calibrated = _switch("calibrated", "another name for --probability")
    group.add_argument("--probability=calibrated", dest="probability", **calibrated)
    _add(parser.add_argument_group("running"), _SOLVER | _CHECKPOINT | _HARDWARE)


def add_running_flags(parser: ArgumentParser, *, trains: bool = False) -> None:
    """Add --n-jobs and --device, and the checkpoint flags if the command `trains`."""
    _add(parser.add_argument_group("running"), _CHECKPOINT | _HARDWARE if trains else _HARDWARE)


def _add(group: Any, flags: dict[str, Any]) -> None:
    for name, (flag, reading) in flags.items():
        group.add_argument(flag, dest=name, **reading)


def given_parameters(arguments: Namespace) -> dict[str, Any]:
    """Return the estimator parameters that flags have set, by name."""
    given = {name: value for name in FLAGS if (value := getattr(arguments, name, None)) is not None}
    if "checkpoint_interval" in given and "checkpoint" not in given:
        raise UsageError("--checkpoint-interval needs --checkpoint FILE")
    return given


def add_table_flags(parser: ArgumentParser) -> None:
    """Add the flags that `options_from(arguments, TableOptions)` reads."""
    from maxmargin.tables.options import FORMATS

    group = parser.add_argument_group("reading the table (needed only where a message asks)")
    add = group.add_argument
    add("--format", choices=FORMATS, help="how to read text; csv stands for any delimiter")
    add("--encoding", metavar="NAME", help="the text encoding, such as cp1251")
    add(
        "--delimiter",
        metavar="CHAR",
        type=lambda text: _DELIMITER_NAMES.get(text, text),
        help="what separates cells: one character, 'tab' or 'space'",
    )
    add("--decimal", metavar="MARK", help="the decimal mark, '.' or ','")
    header = group.add_mutually_exclusive_group().add_argument
    header("--header-line", metavar="N", type=int, help="the line that names the columns")
    header(
        "--no-header",
        dest="header_line",
        action="store_const",
        const=0,
        help="no line does: the columns are called 1, 2, ...",
    )
    add("--footer-rows", metavar="N", type=int, help="skip the last N rows")
    add("--pad-short-rows", action="store_true", help="take the rest of a short row as missing")
    add("--sheet", metavar="NAME", help="the sheet of a workbook")
    add("--missing", metavar="TEXT", action="append", help="one more spelling of a missing value")


def add_encoding_flags(parser: ArgumentParser) -> None:
    """Add the flags that `options_from(arguments, EncodingOptions)` reads."""
    from maxmargin.tables.options import TASKS

    add = parser.add_argument_group("columns").add_argument
    add("--target", metavar="COLUMN", help="the column to predict")
    add("--task", choices=TASKS, help="default: inferred from the target's values")
    for flag, effect in [
        ("--numeric", "use a column as numbers"),
        ("--categorical", "use a column as categories"),
        ("--date", "use a column of dates, as a trend and seasonal features"),
        ("--words", "use a column of free text, by TF-IDF"),
        ("--ignore", "leave a column out"),
    ]:
        name, meaning = "dates" if flag == "--date" else flag[2:], f"{effect} (may be repeated)"
        add(flag, dest=name, metavar="COLUMN", action="append", help=meaning)
    add("--weight", metavar="COLUMN", help="the sample weights")
    add("--group", metavar="COLUMN", help="rows with the same value stay in one fold")
    add("--text", metavar="COLUMN", help="learn from this column alone, with a string kernel")
    add("--no-scale", dest="scale", action="store_false", help="leave numbers as they are")


def check_model_output(arguments: Namespace) -> None:
    """Validate the flags -o and --seed of a command that writes a model."""
    if arguments.output == "-":
        raise UsageError("standard output takes the summary; give -o a file")
    if arguments.output.lower().endswith(_OTHER_FORMATS):
        raise UsageError(
            f"{arguments.output} would hold a saved model, against its suffix; name it .mm, "
            "then use 'maxmargin predict' or 'maxmargin export'"
        )
    if not 0 <= arguments.seed < 2**32:
        raise UsageError("--seed must be from 0 to 2**32 - 1")


def check_report(path: str | None) -> None:
    """Raise if --report names standard output or matplotlib is absent, before any work is done."""
    if path == "-":
        raise UsageError("standard output takes the summary; give --report a file")
    if path is not None:
        import_extra("matplotlib", extra="plots", purpose="--report")


def options_from(arguments: Namespace, kind: type[_Options]) -> _Options:
    """Build the options dataclass `kind` from the flags of the same names."""
    from dataclasses import fields

    given: dict[str, Any] = {}
    for field in fields(kind):
        if (value := getattr(arguments, field.name, None)) is not None:
            given[field.name] = tuple(value) if isinstance(value, list) else value
    try:
        return kind(**given)
    except ValueError as error:
        raise UsageError(error) from None
