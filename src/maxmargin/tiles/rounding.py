"""Bounds on the rounding error of sums of kernel values, propagated through a kernel's program.

In float32 the bound is a worst case, found by interval arithmetic.

In float64 every operation counts in full, with whatever magnifies it later. A sum over features
counts as a quarter of its longest chain of additions (see `roundings_of`). So the result, the
noise, is an estimate and not a worst case.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxmargin._arrays import filled
from maxmargin._types import Floats, Indices, record
from maxmargin.tiles.expression import Program, Step, Term

#: The unit roundoff of float32.
FLOAT32 = 2.0**-24
#: The unit roundoff of float64.
FLOAT64 = 2.0**-53
#: Magnitudes above this stay clear of float32's subnormal numbers.
_TINY = 1e-25
#: Magnitudes below this stay clear of float32's overflow.
HUGE = 1e25
#: A bound on the absolute error of a float32 exponential near underflow. The native one never
#: returns less than 2⁻⁸⁰.
_EXP_FLOOR = 2.0**-78
#: The limit on the error of a Gaussian's exponent. It keeps e^δ − 1 ≤ 1.1 δ, with room to spare.
_MOST_EXPONENT_ERROR = 0.025
#: float32 is not used if its error may exceed this fraction of a typical K(x, x).
_MOST_ERROR = 0.02
#: A bound for each pair of rows: one number for all, or an array a that stands for √(aᵢ aⱼ) between
#: rows i and j. By Cauchy–Schwarz, sums and products of envelopes bound those of what they stand
#: for.
Envelope = float | Floats

#: The relative error of exp(−t) is t times that of t. It is counted at this t, beyond which the
#: absolute error is falling.
_COUNTED_EXPONENT = 2
#: The roundings in each value of a feature that was quantized, or computed by a map.
_FEATURE_ROUNDINGS = 4
#: The least value of γ × typical squared norm. It keeps the noise of other rows tight where the
#: sources nearly coincide.
_LEAST_EXPONENT = 1e-3


@record()
class Rounding:
    """A bound on the rounding error of the sums Σⱼ cⱼ K(xᵢ, xⱼ).

    The error in row i is at most

        scaleᵢ Σⱼ scaleⱼ |cⱼ K(xᵢ, xⱼ)|  +  floor Σⱼ |cⱼ|  +  spreadᵢ Σⱼ spreadⱼ |cⱼ|.

    The first sum is called the mass.
    """

    scale: Floats
    floor: float = 0.0
    spread: Floats | None = None

    def weigh(self, rows: Indices, amounts: Floats) -> Floats:
        """Return Σ |cⱼ| and Σ spreadⱼ |cⱼ|, for the coefficients `amounts` of these source rows."""
        sizes = np.abs(amounts)
        spread = 0.0 if self.spread is None else (sizes * self.spread[rows]).sum()
        return np.array([sizes.sum(), spread])

    def error(self, rows: Indices, mass: Floats, weights: Floats) -> Floats:
        """Return the bound at these rows, given their mass and the two sums from `weigh`."""
        error = self.scale[rows] * mass + self.floor * weights[0]
        return error if self.spread is None else error + self.spread[rows] * weights[1]


# The worst case in float32


class Extent(NamedTuple):
    """The statistics of one term's features that the float32 bounds need, on any backend."""

    #: Each row's squared length, from the center if the term is a distance.
    norms: Floats
    largest_norm: float
    mean_norm: float
    #: The longest chain of floating-point operations behind one value of the term.
    chain: int
    #: An upper bound on the non-zero features of a row.
    filled: int
    #: Whether a distance that is not expanded is summed from differences alone.
    is_plain: bool = True
    #: The part of `chain` that adds up products alone, before an expanded distance's norms join.
    dot_chain: int = 0


def float32_rounding(
    program: Program, own: Sequence[Extent], reference: Sequence[Extent], batch: int
) -> Rounding | None:
    """Return the worst-case float32 rounding between the rows `own` and `reference`, or None.

    Each has an extent for each term. Sums move to float64 after every `batch` summands. None means
    that no bound holds.
    """
    if (rate := program.gaussian_rate) is not None:
        return _gaussian_rounding(rate, own[0], reference[0], batch)
    error = _float32_error(program, list(zip(own, reference, strict=True)), batch)
    return Rounding(np.zeros(len(own[0].norms)), error) if error < math.inf else None


def is_accurate_enough(rounding: Rounding, diagonal: Floats) -> bool:
    """Return whether the bound's floor is small beside the median of these values of K(x, x)."""
    return bool(rounding.floor <= _MOST_ERROR * np.median(np.abs(diagonal)))


def _gaussian_rounding(rate: float, own: Extent, reference: Extent, batch: int) -> Rounding | None:
    """Return the float32 rounding of exp(−rate × (‖x‖² + ‖y‖² − 2⟨x, y⟩)), or None if too large.

    The exponent is off by δ ≤ of_dot × 2‖x‖ ‖y‖ + of_norms × (‖x‖² + ‖y‖²), and so the value by the
    factor e^δ. Any a > 0 makes the last sum a product too: it is at most (a + ‖x‖²)(a + ‖y‖²) / a.
    """
    if not _TINY < reference.largest_norm < HUGE or rate > HUGE:
        return None
    unit, sides = 1.1 * rate * FLOAT32, (own, reference)
    of_dot = unit * max(side.dot_chain for side in sides)
    of_norms = unit * (max(side.chain - side.dot_chain for side in sides) + 4)
    if (of_dot + of_norms) * reference.largest_norm > _MOST_EXPONENT_ERROR:
        return None
    # The exponential, the coefficient, and the sum over a batch of sources.
    a = FLOAT32 * (batch + 8) + of_norms * reference.mean_norm
    scales = np.sqrt(2 * of_dot * own.norms), (a + of_norms * own.norms) / math.sqrt(a)
    return Rounding(np.hypot(*scales), _EXP_FLOOR)


class _Interval(NamedTuple):
    """The range of the true values, and a bound on the error of the computed ones."""

    low: float
    high: float
    error: float

    @property
    def size(self) -> float:
        """A bound on the magnitude of the computed values."""
        return max(abs(self.low), abs(self.high)) + self.error


def _float32_error(program: Program, sides: Sequence[Sequence[Extent]], batch: int) -> float:
    """Return a bound on the float32 error of any kernel's value, by interval arithmetic.

    `sides` holds, for each term, the extents of the two sets of rows. The bound may be infinite.
    """
    registers = []
    for term, both in zip(program.terms, sides, strict=True):
        chain = max(side.chain for side in both)
        norm = max(side.largest_norm for side in both)
        if not _TINY < norm < HUGE:
            return math.inf
        if term.primitive == "dot":
            registers.append(_Interval(-norm, norm, chain * FLOAT32 * norm))
        elif term.primitive == "squared_distance":
            registers.append(_Interval(0, 4 * norm, 4 * chain * FLOAT32 * norm))
        else:
            filled = max(side.filled for side in both)
            most = 2 * math.sqrt(filled * norm)
            registers.append(_Interval(0, most, 2 * chain * FLOAT32 * most))
    for step in program.steps:
        if step.a and not 1e-30 < abs(step.a) < 1e30:
            return math.inf  # float32 cannot hold the constant
        first, last = program.inputs(step)
        try:
            result = _propagate_interval(step, registers[first], registers[last])
        except (OverflowError, ZeroDivisionError):
            return math.inf
        if step.operation == "sqrt" and _is_plain_distance(program, first, sides):
            # Summed from differences, a distance is as accurate near zero as anywhere.
            result = result._replace(error=registers[first].error / result.high)
        if not _TINY < result.size < HUGE:
            return math.inf
        registers.append(result)
    return float(registers[-1].error + FLOAT32 * (batch + 2) * registers[-1].size)


def _is_plain_distance(program: Program, at: int, sides: Sequence[Sequence[Extent]]) -> bool:
    """Return whether register `at` is a squared distance that is summed from differences alone."""
    is_distance = at < len(program.terms) and program.terms[at].primitive == "squared_distance"
    return is_distance and all(side.is_plain for side in sides[at])


def _propagate_interval(step: Step, x: _Interval, y: _Interval) -> _Interval:
    """Return the interval of a step's result in float32, given the intervals of its operands."""
    u, a, b = FLOAT32, step.a, step.b
    match step.operation:
        case "affine":
            low, high = sorted((a * x.low + b, a * x.high + b))
            return _Interval(low, high, abs(a) * x.error + 3 * u * (abs(a) * x.size + abs(b)))
        case "decay":
            return _Interval(0, 1, math.expm1(-a * x.error) + 8 * u)
        case "exp":
            high = math.exp(x.high)
            error = high * math.expm1(x.error + u * (2 * x.size + 8))
            return _Interval(0, high, error + _EXP_FLOOR)
        case "tanh":
            return _Interval(-1, 1, x.error + 16 * u)
        case "sqrt":
            inherited = min(math.sqrt(x.error), b * x.error if b else math.inf)
            return _Interval(0, math.sqrt(x.size), inherited + u * math.sqrt(x.size))
        case "power":
            most = x.size**a
            return _Interval(0 if x.low >= 0 else -most, most, a * most * (x.error / x.size + u))
        case "real_power" if a < 0 and x.low >= 1 and x.error < 0.5:
            return _Interval(0, 1, (1 - x.error) ** a - 1 + u * (16 - 8 * a))
        case "add":
            error = x.error + y.error + u * (x.size + y.size)
            return _Interval(x.low + y.low, x.high + y.high, error)
        case "multiply":
            most = x.size * y.size
            error = x.error * y.size + y.error * x.size + u * most
            return _Interval(0 if min(x.low, y.low) >= 0 else -most, most, error)
    return _Interval(-math.inf, math.inf, math.inf)


# The noise in float64


class Noise(NamedTuple):
    """The error of a value v: at most relative × |v| + absolute, in units of the roundoff."""

    #: A bound on |v| if v is a kernel, and zero if it is a distance.
    size: Envelope
    relative: Envelope = 1.0
    absolute: Envelope = 0.0
    #: Whether v may be negative.
    signed: bool = False
    #: For a distance, how far the rounding of their features may have moved the rows.
    displacement: float = 0.0


def roundings_of(additions: int) -> float:
    """Return the number of roundings that a chain of so many additions counts as.

    Flags with an inexact value give equal summands, whose roundings add up and do not cancel.
    So the count is in proportion to the chain's length, and half of its worst case for them.
    """
    return max(additions / 4, 1.0)


def dot_roundings(additions: int) -> float:
    """Return the number of roundings that a sum of products counts as."""
    return 1 + roundings_of(additions)


def dot_noise(norms: Floats, additions: int, *, signed: bool) -> Noise:
    """Return the noise of a dot product between rows with these squared norms.

    With `signed` features it can cancel, so its error is proportional to ‖x‖ ‖y‖.
    """
    count = dot_roundings(additions)
    return Noise(norms, 0.0, count * norms, signed=True) if signed else Noise(norms, count)


def minimum_noise(norms: Floats, additions: int, width: int) -> Noise:
    """Return the noise of Σ min(x, y) between rows with these squared norms and `width` values."""
    return Noise(np.sqrt(width * norms), 1 + roundings_of(additions))


def expanded_noise(norms: Floats, typical_norm: float, rate: float | None) -> Noise:
    """Return the noise of the expanded distance d = ‖x‖² + ‖y‖² − 2⟨x, y⟩ under exp(−rate × d).

    It uses ‖x‖² + ‖y‖² ≤ (a + ‖x‖²)(a + ‖y‖²) / a, which holds for any a > 0. The expanded
    Manhattan distance has the same noise, with L1 norms in place of the squared ones.
    """
    a = max(typical_norm, _LEAST_EXPONENT / max(rate or 0.0, 1e-100), 1e-300)
    return Noise(0.0, 0.0, (a + norms) * (1 + norms / a))


def summed_over(additions: int, distance: Noise) -> Noise:
    """Return the noise of a distance whose longest chain has so many additions."""
    count = roundings_of(additions)
    return Noise(0.0, count * distance.relative, count * distance.absolute)


def displacement_of(longest_row: float) -> float:
    """Return how far the rounding of its features may move a row, in units of the roundoff."""
    return _FEATURE_ROUNDINGS * longest_row


def steepness(program: Program, distance: Term) -> float:
    """Return about the largest relative change of the kernel per unit of this distance term.

    It is one over the kernel's length scale, read from the steps that use the term.
    """
    roots = [
        step for step in program.steps if step.operation == "sqrt" and distance in step.operands
    ]
    readers = [step for step in program.steps if step.operands[0] in (distance, *roots)]
    return max(map(_steepness, readers), default=0.0)


def _steepness(step: Step) -> float:
    """Return a step's rate per unit of distance: √|a| on a squared distance, and otherwise |a|."""
    is_square = getattr(step.operands[0], "primitive", None) == "squared_distance"
    return math.sqrt(abs(step.a)) if is_square else abs(step.a)


def summation_rounding(size: int) -> Rounding:
    """Return the rounding of float64 sums over `size` rows whose kernel values count as exact."""
    return Rounding(filled(size, math.sqrt(2 * FLOAT64)))


def float64_rounding(program: Program, terms: Sequence[Noise], rows: int) -> Rounding:
    """Return the rounding of sums of the program's values, given the noise of each term."""
    registers = list(terms)
    with np.errstate(over="ignore", invalid="ignore"):  # the diagonal reports an overflow
        for step in program.steps:
            x, y = program.inputs(step)
            registers.append(_propagate_noise(step, registers[x], registers[y]))
    _, relative, absolute, *_ = registers[-1]
    # The product with a coefficient is one more rounding.
    square = FLOAT64 * (relative + 1.0)
    scale = np.sqrt(square) if isinstance(square, np.ndarray) else filled(rows, math.sqrt(square))
    if isinstance(absolute, np.ndarray):
        return Rounding(scale, spread=np.sqrt(FLOAT64 * absolute))
    return Rounding(scale, FLOAT64 * absolute)


def _propagate_noise(step: Step, x: Noise, y: Noise) -> Noise:
    """Return the noise of a step's result, given the noise of its operands."""
    a, b = abs(step.a), abs(step.b)
    match step.operation:
        case "affine":
            signed = x.signed or min(step.a, step.b) < 0
            # Where the two parts cancel, the error of the first is no longer small beside the sum.
            absolute = a * x.absolute + (x.relative * b if signed else 0.0)
            relative = x.relative + 1 + x.displacement * _steepness(step)
            return Noise(a * x.size + b, relative, absolute, signed)
        case "decay":
            inherited = _COUNTED_EXPONENT * x.relative + a * x.absolute
            return Noise(1.0, 1 + inherited + x.displacement * _steepness(step))
        case "exp":
            return Noise(np.exp(x.size), 1 + (x.relative + 1) * x.size + x.absolute)
        case "tanh":  # its slope is at most 1, and at most 1 / 2|x|
            return Noise(1.0, 0.0, x.absolute + x.relative / 2 + 2, signed=True)
        case "sqrt":
            return x._replace(relative=np.maximum(x.relative, 1.0), absolute=b * x.absolute)
        case "power":
            absolute = (
                a * x.absolute * np.power(x.size, a - 1)
                if a and np.count_nonzero(x.absolute)
                else 0.0
            )
            return Noise(np.power(x.size, a), a * x.relative + 1, absolute, x.signed)
        case "real_power":  # of a base of at least 1
            return Noise(1.0, a * x.relative + 2 * _COUNTED_EXPONENT)
        case "add" if x.signed or y.signed:
            absolute = x.absolute + y.absolute + x.relative * x.size + y.relative * y.size
            return Noise(x.size + y.size, 1.0, absolute, signed=True)
        case "add":
            relative = np.maximum(x.relative, y.relative) + 1
            return Noise(x.size + y.size, relative, x.absolute + y.absolute)
        case "multiply":
            absolute = _times(x.absolute, y.size) + _times(y.absolute, x.size)
            return Noise(
                x.size * y.size, x.relative + y.relative + 1, absolute, x.signed or y.signed
            )
        case "ratio":  # Tanimoto's, whose denominator is at least ‖x‖ ‖y‖
            relative = x.relative + y.relative + 2 * _FEATURE_ROUNDINGS
            return Noise(1.0, relative, 4.0 * x.signed, x.signed)


def _times(error: Envelope, size: Envelope) -> Envelope:
    """Return error × size. A zero error stays a scalar, which saves each sum an array."""
    return error * size if np.any(error) else 0.0
