"""Chooses the arithmetic of each term, and says how much that arithmetic rounds in float64.

A shortcut is taken only where all the sources allow it, and never on the evidence of a sample.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from maxmargin._native import engine
from maxmargin.tiles import noise
from maxmargin.tiles.expression import Program, Step, Term
from maxmargin.tiles.features import Features, Form
from maxmargin.tiles.noise import Noise

#: In float64, the expanded distance may lose this many units of rounding to cancellation.
CANCELLATION = 1000
#: The units of rounding that integer distances may lose, as values only round to their levels.
_QUANTISATION = 1e6


def form_of(program: Program, term: Term, sources: Features, dtype: Any, *, exact: bool) -> Form:
    """With `exact`, features that are small integers are multiplied as such."""
    exact, single = exact and sources.levels is not None, dtype is np.float32
    if term.primitive == "dot" and not single:
        return Form("dot", exact, guarded_above=_saturation(program, term))
    if term.primitive != "squared_distance":
        return Form(str(term.primitive), exact)
    if single:
        # A square root would magnify the cancellation near zero.
        expand = all(step.operation != "sqrt" for step in program.steps)
        return Form("expanded_distance" if expand else "squared_distance", exact, centred=True)
    if exact:
        blur = noise.blur_of(sources.longest_row)
        exact = blur * noise.steepness(program, term) <= _QUANTISATION
    rate = program.gaussian_rate
    if rate is not None and rate * sources.largest_norm <= CANCELLATION:
        return Form("expanded_distance", exact, centred=True)
    # Centring would round each value at the size of the centre. A plain difference never does.
    return Form("squared_distance", exact)


def _saturation(program: Program, dot: Term) -> float:
    """From what ‖x‖ ‖y‖ the rounding of a dot product is no longer small beside tanh of it."""
    scalings = [step.operands[0] for step in program.steps if step.operation == "tanh"]
    rates = [abs(each.a) for each in scalings if isinstance(each, Step) and dot in each.operands]
    return engine.DOT_LOSS / max(rates) if any(rates) else math.inf


def noise_of(
    term: Term, form: Form, own: Features, sources: Features, least_norm: float = 0.0
) -> Noise:
    """`least_norm` keeps the bound of other rows tight where the sources are all but one point."""
    match form.primitive:
        case "dot" if sources.signed and sources.largest_norm > form.guarded_above:
            return Noise(own.norms, 2 * engine.DOT_LOSS, 2 * form.guarded_above, signed=True)
        case "dot":
            return noise.dot_noise(own.norms, signed=sources.signed)
        case "minimum":
            return noise.minimum_noise(own.norms, own.dense.shape[1] + sources.longest_rare_row)
        case "expanded_distance" if not form.exact:
            distance = noise.expanded_noise(own.norms, max(sources.mean_norm, least_norm))
        case _:
            distance = Noise(0.0, 1.0 if own.rare is None else engine.DISTANCE_LOSS)
    if form.exact or term.rounded:
        return distance._replace(blur=noise.blur_of(sources.longest_row))
    return distance
