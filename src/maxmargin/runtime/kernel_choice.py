"""Turns scikit-learn's `kernel`, `gamma`, `degree` and `coef0` into a `Kernel`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from maxmargin._types import Data, Floats
from maxmargin.kernels import RBF, FromFunction, Kernel, Laplacian, Linear, Polynomial, Sigmoid
from maxmargin.kernels.base import copy_of
from maxmargin.kernels.precomputed import Precomputed
from maxmargin.kernels.widths import (
    WeightedRows,
    laplacian_gamma,
    moments_of,
    pooled_variance,
    scaled_gamma,
    weighted_variance,
    with_widths,
)
from maxmargin.runtime.settings import Settings

#: The kernels that are given by name and read the estimator's `gamma`.
WITH_GAMMA = ("laplacian", "poly", "rbf", "sigmoid")


class KernelChoice(Protocol):
    """The parameters that name a kernel, which both `Settings` and an estimator have."""

    @property
    def kernel(self) -> Any: ...
    @property
    def degree(self) -> int: ...
    @property
    def coef0(self) -> float: ...


def fitted_kernel(
    settings: Settings, X: Data, weight: Floats, threads: int
) -> tuple[Kernel, float]:
    """Return the kernel with every width resolved to a number on these rows, and the value of γ."""
    rows = WeightedRows.of(X, weight)
    return fitted_kernel_on(
        settings, rows, X.shape[-1], lambda: weighted_variance(X, weight, threads)
    )


def fitted_kernel_on(
    settings: Settings,
    rows: WeightedRows,
    n_features: int,
    variance: Callable[[], float] | None = None,
) -> tuple[Kernel, float]:
    """Do as `fitted_kernel`, for rows that may be on a cluster.

    `variance`, if given, is a quicker way to the variance of all entries.
    """
    if not isinstance(settings.gamma, str):
        gamma = float(settings.gamma)
    elif settings.kernel not in WITH_GAMMA:
        gamma = 0.0
    elif settings.gamma == "auto":
        gamma = 1 / n_features
    elif settings.kernel == "laplacian":
        gamma = laplacian_gamma(rows)
    else:
        found = variance() if variance else pooled_variance(rows.summaries(moments_of))
        gamma = scaled_gamma(found, n_features)
    return with_widths(resolve_kernel(settings, gamma), rows), gamma


def resolve_kernel(settings: KernelChoice, gamma: float) -> Kernel:
    """Return the `Kernel` that the parameter `kernel` means, with this numeric γ."""
    match settings.kernel:
        case "linear":
            return Linear()
        case "poly":
            return Polynomial(int(settings.degree), gamma, float(settings.coef0))
        case "rbf":
            return RBF(gamma)
        case "laplacian":
            return Laplacian(gamma)
        case "sigmoid":
            return Sigmoid(gamma, float(settings.coef0))
        case "precomputed":
            return Precomputed()
        case Kernel():
            return copy_of(settings.kernel)
        case type() as kind if issubclass(kind, Kernel):
            raise TypeError(
                f"kernel is the class {kind.__name__}. Pass an instance: {kind.__name__}(...)."
            )
    return FromFunction(settings.kernel)
