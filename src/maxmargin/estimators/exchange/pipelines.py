"""A pipeline as the steps that prepare its columns, and the estimator at its end."""

from __future__ import annotations

from typing import Any

from sklearn.pipeline import Pipeline


def steps_of(model: Any) -> tuple[list[tuple[str, Any]], Any]:
    """With inner pipelines opened, and without steps that are switched off."""
    if not isinstance(model, Pipeline):
        return [], model
    *steps, (_, last) = _flattened(model) or [("", model.steps[-1][1])]
    return steps, last


def _flattened(pipeline: Pipeline) -> list[tuple[str, Any]]:
    steps = []
    for name, step in pipeline.steps:
        if isinstance(step, Pipeline):
            steps += _flattened(step)
        elif step is not None and not isinstance(step, str):
            steps.append((name, step))
    return steps
