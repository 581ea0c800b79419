"""From the flags and the table's encoding to an estimator. No flag is ignored in silence."""

from argparse import Namespace
from typing import Any

import maxmargin
from maxmargin.cli.console import UsageError, shows_progress
from maxmargin.cli.model_flags import FLAGS, given_parameters
from maxmargin.cli.table.kernel_expression import parse_kernel
from maxmargin.kernels.base import takes_objects
from maxmargin.machines.parameters import ParameterError, check_parameters
from maxmargin.tables.cells import quote, quote_some
from maxmargin.tables.encode.columns import ClassTarget
from maxmargin.tables.encode.encoding import TableEncoding

#: The kernels that are given by name, and the flags that each reads.
_NAMED_KERNELS = {
    "linear": (),
    "poly": ("gamma", "degree", "coef0"),
    "rbf": ("gamma",),
    "sigmoid": ("gamma", "coef0"),
}
_TEXT_KERNEL = "Normalized(Spectrum(3))"
_TUNERS = {"SVC": "SVCCV", "SVR": "SVRCV"}
#: A search over a parameter that was given has only that value to try.
_GRIDS = {"C": "Cs", "gamma": "gammas", "epsilon": "epsilons"}


def choose_estimator(arguments: Namespace, encoding: TableEncoding) -> Any:
    name = arguments.estimator or ("SVC" if isinstance(encoding.target, ClassTarget) else "SVR")
    estimator, parameters = getattr(maxmargin, name)(), given_parameters(arguments)
    if arguments.text is not None:
        parameters.setdefault("kernel", _TEXT_KERNEL)
    _refuse_unknown(estimator, parameters)
    if "kernel" in estimator.get_params():
        parameters["kernel"] = _kernel(parameters, encoding, on_text=arguments.text is not None)
    if "class_weight" in parameters and isinstance(encoding.target, ClassTarget):
        parameters["class_weight"] = _class_weights(parameters["class_weight"], encoding.target)
    if arguments.tune:
        if name not in _TUNERS:
            raise UsageError(f"--tune searches for SVC and SVR, and not for {name}")
        estimator = getattr(maxmargin, _TUNERS[name])()
        for parameter in _GRIDS.keys() & parameters.keys():
            if isinstance(parameters[parameter], str):
                raise UsageError("with --tune, give --gamma a number or leave it out")
            parameters[_GRIDS[parameter]] = [parameters.pop(parameter)]
        _refuse_unknown(estimator, parameters)
    implied = {"verbose": shows_progress(), "random_state": arguments.seed}
    parameters |= {key: value for key, value in implied.items() if key in estimator.get_params()}
    return _configured(estimator, parameters)


def apply_running_flags(estimator: Any, arguments: Namespace) -> None:
    """Set a loaded model's threads and device. Those that it was fitted with do not carry over."""
    parameters = {"n_jobs": None} | given_parameters(arguments)
    _refuse_unknown(estimator, parameters)
    _configured(estimator, parameters)
    if parameters.get("device", "cpu") != "cpu":
        from maxmargin.model import device

        device._open(estimator.device)  # Without it the model would only warn, and use the CPU.


def _configured(estimator: Any, parameters: dict[str, Any]) -> Any:
    try:
        check_parameters(estimator.set_params(**parameters))
    except ParameterError as error:
        raise UsageError(error) from None
    return estimator


def _refuse_unknown(estimator: Any, parameters: dict[str, Any]) -> None:
    known = estimator.get_params(deep=False)
    if "device" not in known and parameters.get("device") == "cpu":
        del parameters["device"]
    for name in parameters:
        if name not in known:
            raise UsageError(
                f"{FLAGS.get(name, name)} does not apply to {type(estimator).__name__}; "
                "leave it out, or fit another --estimator"
            )


def _kernel(parameters: dict[str, Any], encoding: TableEncoding, *, on_text: bool) -> Any:
    text = parameters.get("kernel", "rbf")
    name = text.lower()
    if name == "precomputed":
        raise UsageError("for a precomputed kernel, use 'maxmargin svm-train -t 4'")
    for parameter in _NAMED_KERNELS["poly"]:
        if parameter in parameters and parameter not in _NAMED_KERNELS.get(name, ()):
            raise UsageError(
                f"{FLAGS[parameter]} does not apply to --kernel {quote(text)}; an expression "
                "holds its own parameters, as in 'Laplacian(gamma=0.1)'"
            )
    kernel: Any = name if name in _NAMED_KERNELS else parse_kernel(text, encoding)
    if (name not in _NAMED_KERNELS and takes_objects(kernel, [[0.0]])) != on_text:
        raise UsageError(
            "--text COLUMN and a string kernel (Spectrum, WeightedDegree, Subsequence) go together"
        )
    return kernel


def _class_weights(given: list[str], target: ClassTarget) -> str | dict[int, float]:
    if given == ["balanced"]:
        return "balanced"
    weights = {}
    for text in given:
        label, _, weight = text.rpartition("=")
        try:
            weights[target.labels.index(label)] = float(weight)
        except ValueError:
            raise UsageError(
                f"--class-weight {quote(text)} is neither 'balanced' alone nor LABEL=NUMBER; "
                f"the labels are {quote_some(list(target.labels), 10)}"
            ) from None
    return weights
