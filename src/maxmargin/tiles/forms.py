"""The arithmetic by which the native tiles compute one pairwise term, and its rounding.

A shortcut in the arithmetic is taken only if all the sources allow it.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from maxmargin._arrays import row_squares
from maxmargin._native import engine
from maxmargin._types import Data
from maxmargin.tiles import rounding
from maxmargin.tiles.expression import ColumnwiseMap, Program, Step, Term, mapped
from maxmargin.tiles.features import Features
from maxmargin.tiles.rounding import Extent, Noise

#: A dot product under tanh that loses this many units of roundoff is still accurate to 1e-10.
_HARMLESS_DOT_LOSS = 1e6
#: The largest γ‖x − center‖² at which float64 uses the expanded distance ‖x‖² + ‖y‖² − 2⟨x, y⟩, and
#: likewise γ‖x − center‖₁. It is about the units of roundoff that a kernel value then loses.
CANCELLATION = 1000
#: Under a Gaussian, a row with γ‖x − center‖² over this is an outlier. If `CANCELLATION` is
#: exceeded, only the distances among outliers are summed from differences.
_OUTLYING = 250
#: Where γ‖x − center‖² is over this, the Gaussian of x with any row within `_OUTLYING` underflows.
_OUT_OF_REACH = 2000
#: The largest fraction of rows beyond `_OUTLYING` at which distances are still expanded. With more,
#: recomputing their pairs would be slower than summing every distance from differences.
_MOST_OUTLIERS = 0.05
#: The units of roundoff that a kernel value may lose to integer distances, since the features equal
#: their levels only to within rounding.
_MOST_QUANTIZATION_LOSS = 1e6
#: The error that the float32 bounds have to spare: an eighth of its roundoff, in units of
#: float64's.
_SPARE_IN_FLOAT32 = 2.0**26
#: While the longest row is under this many of the kernel's length scales, a tighter bound on a
#: map's rounding is not worth computing.
_HARMLESS_LENGTH = 1e4
#: The expanded form of each distance, in which only the overlap of two rows is summed.
_EXPANDED = {"squared_distance": "expanded_distance", "manhattan": "expanded_manhattan"}
#: The forms to which a zero in a source adds nothing.
_SKIPPING = ("dot", "minimum", *_EXPANDED.values())
#: The roundings of an exact term in float32: the count, its unit, their product and one to spare.
_EXACT_CHAIN = 4
#: The roundings of an inexact term in float32 besides its additions, with some to spare.
_OTHER_ROUNDINGS = 10


class Form(NamedTuple):
    """The arithmetic by which the native tiles compute a term."""

    primitive: str
    #: Whether the products are taken in integers.
    exact: bool = False
    #: Whether the layout's center is subtracted first.
    centered: bool = False
    #: Where ‖x‖ ‖y‖ is above this, a dot product that cancels is recomputed without rounding. Where
    #: both rows' squared norms are above it, an expanded distance is summed from differences.
    guarded_above: float = math.inf


def form_of(program: Program, term: Term, sources: Features, dtype: Any, *, exact: bool) -> Form:
    """Choose the arithmetic for a term in this precision.

    With `exact`, features that have integer levels are multiplied as integers where that is safe.
    """
    exact, single = exact and sources.levels is not None, dtype is np.float32
    primitive = str(term.primitive)
    if exact and sources.has_bits:
        return Form(primitive, exact)
    if primitive == "dot" and not single:
        return Form("dot", exact, guarded_above=_guard_threshold(program, term))
    if primitive not in _EXPANDED:
        return Form(primitive, exact)
    expanded = _EXPANDED[primitive]
    saves_columns = sources.layout.skip_zeros and may_expand(program, term)
    if single and saves_columns:
        return Form(expanded, exact, centered=True)
    if single:
        return Form(float32_primitive(program, term), exact, centered=primitive != "manhattan")
    if exact:
        displacement = rounding.displacement_of(sources.longest_row)
        exact = displacement * rounding.steepness(program, term) <= _MOST_QUANTIZATION_LOSS
    if (rate := program.gaussian_rate) is not None:
        loss = rate * sources.largest_norm
    else:
        loss = _cancellation(program, term, sources) if saves_columns else math.inf
    # Centering would round each value at the size of the center. A plain difference never does.
    if loss <= CANCELLATION:
        return Form(expanded, exact, centered=True)
    if rate is not None and not exact and _has_few_above(sources, far := _OUTLYING / rate):
        return Form(expanded, centered=True, guarded_above=far)
    return Form(primitive, exact)


def _has_few_above(features: Features, norm: float) -> bool:
    return bool(np.count_nonzero(features.norms > norm) <= _MOST_OUTLIERS * len(features.norms))


def may_expand(program: Program, term: Term) -> bool:
    """Return False for a distance under a square root that would magnify its error near zero."""
    return all(
        step.b for step in program.steps if step.operation == "sqrt" and term in step.operands
    )


def _cancellation(program: Program, distance: Term, sources: Features) -> float:
    """Return the units of roundoff that the kernel loses to an expanded distance, or infinity."""
    readers = {step.operation for step in program.steps if distance in step.operands}
    # The noise of other steps does not follow an absolute error.
    has_power = any(step.operation == "real_power" for step in program.steps)
    if has_power or not readers or not readers <= {"decay", "affine", "sqrt"}:
        return math.inf
    steepness = rounding.steepness(program, distance)
    if distance.primitive == "manhattan":
        return steepness * math.sqrt(sources.filled * sources.largest_norm)
    return steepness * steepness * sources.largest_norm


def table_of(features: Features, form: Form) -> Any:
    """Return the native view of the features, for computing the term in this form."""
    layout, primitive = features.layout, engine.Primitive[form.primitive]
    if form.exact and layout.bit_width:
        words, norms = features.levels, features.norms
        return engine.Table(primitive, words, layout.bit_width, layout.quantum, norms)
    return engine.Table(
        primitive,
        features.dense,
        layout.center if form.centered else np.zeros(len(layout.center)),
        features.norms,
        features.rare,
        (features.levels, layout.quantum, layout.in_bytes) if form.exact else None,
        _skips_zeros(features, form),
        form.guarded_above,
    )


def extent_of(features: Features, form: Form) -> Extent:
    """Return what the float32 bounds need of the features, for the term in this form."""
    with np.errstate(over="ignore"):
        norms = features.norms, features.largest_norm, features.mean_norm
    if form.exact:
        return Extent(*norms, _EXACT_CHAIN, features.filled)
    rare = features.longest_rare_row
    width = features.most_departures if _skips_zeros(features, form) else features.dense.shape[1]
    is_plain = features.rare is None and form.primitive not in _EXPANDED.values()
    chain = _additions(features, form) + _OTHER_ROUNDINGS
    return Extent(*norms, chain, width + rare, is_plain, _longest_run(features, form))


def _skips_zeros(features: Features, form: Form) -> bool:
    return features.layout.skip_zeros and form.primitive in _SKIPPING


def _additions(features: Features, form: Form) -> int:
    """Return the longest chain of rounded additions behind one value of the term."""
    if form.exact:
        return 0
    runs = 0 if _skips_zeros(features, form) else features.dense.shape[1] // engine.FEATURE_RUN
    return int(_longest_run(features, form) + 2 * runs)


def _longest_run(features: Features, form: Form) -> int:
    """Return the most summands that are added up before their sum joins the rest of the term."""
    if _skips_zeros(features, form):
        return features.most_departures + features.longest_rare_row
    return int(min(features.dense.shape[1], engine.FEATURE_RUN) + features.longest_rare_row)


def float32_primitive(program: Program, term: Term) -> str:
    """Return the primitive for a term in float32, where distances are expanded if possible."""
    # A square root would magnify the expanded distance's cancellation near zero.
    expand = all(step.operation != "sqrt" for step in program.steps)
    is_distance = term.primitive == "squared_distance"
    return "expanded_distance" if is_distance and expand else str(term.primitive)


def maps_round_too_much(program: Program, term: Term, longest_row: float) -> bool:
    """Return whether the rounding in a term's feature maps is too large for the float32 bounds."""
    return (
        rounding.displacement_of(longest_row) * rounding.steepness(program, term)
        > _SPARE_IN_FLOAT32
    )


def effective_length(program: Program, term: Term, X: Data, longest_row: float) -> float:
    """Return a tighter row length for bounding a feature map's rounding, or infinity if none.

    It keeps one huge value, such as a code for missing data, from loosening every row's bound.
    """
    if not (term.rounded and isinstance(last := term.maps[-1], ColumnwiseMap)):
        return math.inf
    if longest_row * (steepness := rounding.steepness(program, term)) < _HARMLESS_LENGTH:
        return math.inf
    return last.effective_length(mapped(X, term.maps[:-1]), steepness)


def _guard_threshold(program: Program, dot: Term) -> float:
    """Return the ‖x‖ ‖y‖ above which a dot product's rounding can matter to a tanh of it.

    It is infinite if no tanh reads the term.
    """
    scalings = [step.operands[0] for step in program.steps if step.operation == "tanh"]
    rates = [abs(each.a) for each in scalings if isinstance(each, Step) and dot in each.operands]
    return engine.DOT_LOSS / max(rates) if any(rates) else math.inf


def needs_exact_dots(program: Program, X: Data, Y: Data) -> bool:
    """Return whether a dot product between X and Y may cancel enough to spoil a tanh of it."""
    limit = min((_guard_threshold(program, term) for term in program.terms), default=math.inf)
    if limit == math.inf:
        return False
    with np.errstate(over="ignore"):
        lengths = [math.sqrt(row_squares(each).max(initial=0.0)) for each in (X, Y)]
    return math.prod(lengths) > _HARMLESS_DOT_LOSS / engine.DOT_LOSS * limit


def noise_of(program: Program, term: Term, form: Form, own: Features, sources: Features) -> Noise:
    """Return the float64 rounding noise of a term between the rows `own` and the `sources`."""
    additions = _additions(sources, form)
    if own is not sources:
        additions = max(additions, _additions(own, form))
    match form.primitive:
        case "dot" if sources.signed and sources.largest_norm > form.guarded_above:
            count = rounding.dot_roundings(additions)
            return Noise(own.norms, count * engine.DOT_LOSS, count * form.guarded_above, True)
        case "dot":
            return rounding.dot_noise(own.norms, additions, signed=sources.signed)
        case "minimum":
            return rounding.minimum_noise(own.norms, additions, sources.filled)
        case "expanded_distance" if form.guarded_above < math.inf:
            most = _OUT_OF_REACH / _OUTLYING * form.guarded_above
            typical = float(sources.norms.clip(max=form.guarded_above).mean())
            norms = own.norms.clip(max=most)
            distance = rounding.expanded_noise(norms, typical, program.gaussian_rate)
        case "expanded_distance" if not form.exact:
            rate = program.gaussian_rate or rounding.steepness(program, term) ** 2
            distance = rounding.expanded_noise(own.norms, sources.mean_norm, rate)
        case "expanded_manhattan":  # by Cauchy–Schwarz, these bound the rows' L1 norms
            typical = math.sqrt(sources.filled * sources.mean_norm)
            lengths = np.sqrt(max(own.filled, sources.filled) * own.norms)
            distance = rounding.expanded_noise(lengths, typical, rounding.steepness(program, term))
        case _:
            distance = Noise(0.0, 1.0 if form.exact or own.rare is None else engine.DISTANCE_LOSS)
    distance = rounding.summed_over(additions, distance)
    if term.rounded or (form.exact and not sources.has_bits):
        effective = math.inf if form.exact else sources.effective_length
        return distance._replace(
            displacement=rounding.displacement_of(min(sources.longest_row, effective))
        )
    return distance
