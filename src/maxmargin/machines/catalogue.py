"""Every formulation, by the name of its estimator."""

from maxmargin.machines.base import Machine
from maxmargin.machines.classification import CClassification, NuClassification
from maxmargin.machines.linear import LinearClassification, LinearMachine, LinearRegression
from maxmargin.machines.novelty import EnclosingSphere, OneClass
from maxmargin.machines.regression import EpsilonRegression, NuRegression

MACHINES: dict[str, type[Machine] | type[LinearMachine]] = {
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
#: Those whose functions are confined to few centres, and the exact estimator of each.
ON_CENTRES = {"ApproximateSVC": "SVC", "ApproximateSVR": "SVR"}
