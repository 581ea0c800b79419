"""Opens the pickles of release 0.1.0, whose estimators held their models in several attributes."""

from typing import Any

import numpy as np

from maxmargin.model.fitted import FittedModel, Schema
from maxmargin.model.readouts import Readout, Region, Sphere, Targets, Vote

_GONE = "_model _support_weight _prices _tubes _profile _traffic _conventions _ballot"


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """A kernel estimator's state as it is kept today."""
    if "_model" not in state:
        return state
    model = FittedModel(
        expansion=state["_model"],
        readout=_readout(state),
        schema=Schema(state.get("n_features_in_"), state.get("feature_names_in_")),
        gamma=state["_gamma"],
        shape=state["shape_fit_"],
        support=state["support_"],
        weights=state["_support_weight"],
        prices=state["_prices"],
        tubes=state["_tubes"],
        iterations=np.atleast_1d(state["n_iter_"]),
        certificate=state["certificate_"],
    )
    return {name: state[name] for name in state if name not in _GONE.split()} | {"_fitted": model}


def _readout(state: dict[str, Any]) -> Readout:
    if "classes_" in state:
        parts = (
            state[name] for name in ("classes_", "class_weight_", "n_support_", "probA_", "probB_")
        )
        return Vote(*parts, conventions=state.get("_conventions"))  # type: ignore[misc]
    if "radius_" in state:
        return Sphere(-float(state["offset_"][0]))
    if "offset_" in state:
        return Region(holds_boundary=state["certificate_"] is not None)
    return Targets()
