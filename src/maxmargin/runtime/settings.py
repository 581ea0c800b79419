"""How to train: the settings of a fit, and the spec that builds them and its formulation."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import MISSING, field, fields
from typing import Any, ClassVar

from maxmargin._idioms import lazy
from maxmargin._threads import thread_count
from maxmargin._types import record
from maxmargin.formulations.base import Formulation
from maxmargin.formulations.classification import CClassification, NuClassification
from maxmargin.formulations.linear import LinearClassification, LinearFormulation, LinearRegression
from maxmargin.formulations.novelty import EnclosingSphere, OneClass
from maxmargin.formulations.parameters import RULES, check_argument
from maxmargin.formulations.regression import EpsilonRegression, NuRegression
from maxmargin.optim.paths import Thresholds

#: Every formulation, by the name of its estimator.
FORMULATIONS: dict[str, type[Formulation] | type[LinearFormulation]] = {
    "SVC": CClassification,
    "NuSVC": NuClassification,
    "SVR": EpsilonRegression,
    "NuSVR": NuRegression,
    "OneClassSVM": OneClass,
    "SVDD": EnclosingSphere,
    "LinearSVC": LinearClassification,
    "LinearSVR": LinearRegression,
    "ApproximateSVC": CClassification,
    "ApproximateSVR": EpsilonRegression,
}
#: The reduced-set estimators, each with its exact counterpart.
ON_CENTERS = {"ApproximateSVC": "SVC", "ApproximateSVR": "SVR"}


@record(kw_only=True)
class Limits:
    """The settings of every fit. All but the first two are the estimator's parameters."""

    #: What messages and checkpoints call the model.
    title: str = "SVM"
    thresholds: Thresholds = field(default_factory=Thresholds)
    tol: float = 1e-3
    max_iter: int = -1
    max_time: float | None = None
    n_jobs: int | None = None
    verbose: bool | int = False

    @lazy
    def threads(self) -> int:
        return thread_count(self.n_jobs)


@record(kw_only=True)
class Settings(Limits):
    """The settings of an exact kernel fit."""

    #: A name, a `Kernel`, or a function of two batches.
    kernel: Any = "rbf"
    degree: int = 3
    gamma: float | str = "scale"
    coef0: float = 0.0
    shrinking: bool = True
    cache_size: float = 200
    warm_start: bool = False
    device: str = "cpu"
    checkpoint: Any = None
    checkpoint_interval: float = 60.0

    @property
    def cache_bytes(self) -> float:
        return self.cache_size * 2**20


@record(kw_only=True)
class CenterSettings(Settings):
    """The settings of a reduced-set fit. Those that only an exact fit can use are fixed."""

    n_centers: int | None = None
    random_state: Any = None
    shrinking: bool = field(default=True, init=False)
    cache_size: float = field(default=200, init=False)


@record(kw_only=True)
class LinearSettings(Limits):
    """The settings of `LinearSVC` and `LinearSVR`."""

    tol: float = 1e-4
    max_iter: int = 1000
    verbose: bool | int = 0
    random_state: Any = None


@record()
class EstimatorSpec:
    """An estimator as plain values, from which its formulation and settings are built."""

    #: No parameter sets these. Every fit gets them from here, through its settings.
    thresholds: ClassVar[Thresholds] = Thresholds()

    name: str
    parameters: Mapping[str, Any]

    @classmethod
    def of(cls, name: str, **given: Any) -> EstimatorSpec:
        """Return a checked spec, with defaults for the parameters that are not given."""
        return cls(name, {**defaults(name), **given}).checked()

    def checked(self) -> EstimatorSpec:
        """Return the spec, or raise ParameterError for a value that breaks its parameter's rule."""
        for parameter, value in self.parameters.items():
            if parameter in RULES:
                check_argument(self.name, parameter, value, RULES[parameter])
        return self

    @property
    def is_linear(self) -> bool:
        return issubclass(FORMULATIONS[self.name], LinearFormulation)

    def but(self, **changes: Any) -> EstimatorSpec:
        """Return a copy with these changes, ignoring parameters that this estimator lacks."""
        known = {name: changes[name] for name in changes.keys() & self.parameters.keys()}
        return EstimatorSpec(self.name, {**self.parameters, **known})

    def limits(self) -> Limits:
        """Return the settings, of whichever class this estimator has."""
        return (self.linear_parts() if self.is_linear else self.kernel_parts())[1]

    def kernel_parts(self, title: str = "") -> tuple[Formulation, Settings]:
        """Return the formulation and settings for `fit`, of a spec that is not linear."""
        settings = self._built(
            _settings_of(self.name), title=title or self.name, thresholds=self.thresholds
        )
        return self._built(FORMULATIONS[self.name]), settings

    def linear_parts(self, title: str = "") -> tuple[LinearFormulation, LinearSettings]:
        """Return the formulation and settings for `fit_linear`."""
        settings = self._built(LinearSettings, title=title or self.name, thresholds=self.thresholds)
        return self._built(FORMULATIONS[self.name]), settings

    def _built(self, kind: type, **more: Any) -> Any:
        """Construct the dataclass `kind` from the parameters that it has as fields."""
        for name in _defaults_of(kind):
            more[name] = self.parameters[name]
        return kind(**more)


@functools.cache
def defaults(name: str) -> Mapping[str, Any]:
    """Return the default parameters of the estimator of this name."""
    return dict(
        sorted((_defaults_of(FORMULATIONS[name]) | _defaults_of(_settings_of(name))).items())
    )


def _settings_of(name: str) -> type:
    """Return the settings class of the estimator of this name."""
    if issubclass(FORMULATIONS[name], LinearFormulation):
        return LinearSettings
    return CenterSettings if name in ON_CENTERS else Settings


@functools.cache
def _defaults_of(kind: type) -> dict[str, Any]:
    """Return the defaults of those fields of a dataclass that are estimator parameters."""
    given = (each for each in fields(kind) if each.init and each.default is not MISSING)
    return {each.name: each.default for each in given if each.name != "title"}
