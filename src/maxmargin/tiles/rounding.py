"""Bounds on how far a sum of kernel values in finite precision is from the true one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from maxmargin._native import engine
from maxmargin._types import Floats, Indices
from maxmargin.tiles.expression import Program, Step
from maxmargin.tiles.features import Features

#: Unit roundoffs.
FLOAT32, FLOAT64 = 2.0**-24, 2.0**-53
#: Sizes in this range stay clear of float32's overflow and of its subnormal numbers.
_TINY, _HUGE = 1e-25, 1e25
#: Bounds the error of the native float32 exponential where it stops falling, at 2⁻⁸⁰.
_EXP_FLOOR = 2.0**-78
#: The largest error of an exponent for which e^δ − 1 is within 1.1 δ, with room to spare.
_MOST_GROWTH = 0.025


@dataclass(frozen=True)
class Rounding:
    """Σⱼ cⱼ K(xᵢ, xⱼ) is off by at most

        scaleᵢ Σⱼ scaleⱼ |cⱼ K(xᵢ, xⱼ)|  +  floor Σⱼ |cⱼ|  +  spreadᵢ Σⱼ spreadⱼ |cⱼ|.

    In float32 this is a worst-case bound. In float64 it is the level of the noise: see `noise`.
    """

    scale: Floats
    floor: float = 0.0
    spread: Floats | None = None

    def weigh(self, rows: Indices, amounts: Floats) -> Floats:
        """The two sums over the sources that need no kernel value."""
        sizes = np.abs(amounts)
        spread = 0.0 if self.spread is None else (sizes * self.spread[rows]).sum()
        return np.array([sizes.sum(), spread])

    def error(self, rows: Indices, mass: Floats, weights: Floats) -> Floats:
        """The bound at these rows. `mass` is its first sum, and `weigh` gives the other two."""
        error = self.scale[rows] * mass + self.floor * weights[0]
        return error if self.spread is None else error + self.spread[rows] * weights[1]


def float64_noise(size: int) -> Rounding:
    """The rounding of sums whose kernel values are taken as exact."""
    return Rounding(np.full(size, math.sqrt(2 * FLOAT64)))


def _roundings(features: Features, exact: bool = False) -> int:
    """The longest chain of float operations behind one value of a term."""
    if exact:
        return 3
    width = features.dense.shape[1]
    runs = -(-width // engine.FEATURE_RUN)
    in_turn = width if features.layout.skip_zeros else min(width, engine.FEATURE_RUN) + 2 * runs
    return int(in_turn + features.longest_rare_row + 8)


def gaussian_rounding(
    rate: float, features: Features, reference: Features, *, exact: bool
) -> Rounding | None:
    """For exp(−rate × (‖x‖² + ‖y‖² − 2⟨x, y⟩)) in float32. None if that is not good enough.

    The exponent is off by δ ≤ growth × (‖x‖² + ‖y‖²), so the value by the factor e^δ. Any
    a > 0 splits that sum into a product: it is at most (a + ‖x‖²)(a + ‖y‖²) / a.
    """
    if not _TINY < reference.largest_norm < _HUGE or rate > _HUGE:
        return None
    chain = max(_roundings(features, exact), _roundings(reference, exact))
    growth = 1.1 * rate * FLOAT32 * (chain + 4)
    if growth * reference.largest_norm > _MOST_GROWTH:
        return None
    # The exponential, the coefficient, and the sum over a batch of sources.
    a = FLOAT32 * (engine.BATCH + 8) + growth * reference.mean_norm
    return Rounding((a + growth * features.norms) / math.sqrt(a), _EXP_FLOOR)


class _Interval(NamedTuple):
    """Where the true values lie, and how far the computed ones may be from them."""

    low: float
    high: float
    error: float

    @property
    def size(self) -> float:
        return max(abs(self.low), abs(self.high)) + self.error


def float32_error(program: Program, sides: Sequence[Sequence[Features]]) -> float:
    """A bound for any kernel, by interval arithmetic. `sides` holds each term's features."""
    registers = []
    for term, both in zip(program.terms, sides, strict=True):
        chain = max(_roundings(features) for features in both)
        norm = max(features.largest_norm for features in both)
        if not _TINY < norm < _HUGE:
            return math.inf
        if term.primitive == "dot":
            registers.append(_Interval(-norm, norm, chain * FLOAT32 * norm))
        elif term.primitive == "squared_distance":
            registers.append(_Interval(0, 4 * norm, 4 * chain * FLOAT32 * norm))
        else:
            filled = max(side.dense.shape[1] + side.longest_rare_row for side in both)
            most = 2 * math.sqrt(filled * norm)
            registers.append(_Interval(0, most, 2 * chain * FLOAT32 * most))
    for step in program.steps:
        if step.a and not 1e-30 < abs(step.a) < 1e30:
            return math.inf  # float32 cannot hold the constant
        first, last = (program.register(step.operands[end]) for end in (0, -1))
        try:
            result = _propagate(step, registers[first], registers[last])
        except (OverflowError, ZeroDivisionError):
            return math.inf
        if step.operation == "sqrt" and _is_plain_distance(program, first, sides):
            # Summed from differences, a distance is as accurate near zero as anywhere.
            result = result._replace(error=registers[first].error / result.high)
        if not _TINY < result.size < _HUGE:
            return math.inf
        registers.append(result)
    return float(registers[-1].error + FLOAT32 * (engine.BATCH + 2) * registers[-1].size)


def _is_plain_distance(program: Program, at: int, sides: Sequence[Sequence[Features]]) -> bool:
    is_distance = at < len(program.terms) and program.terms[at].primitive == "squared_distance"
    return is_distance and all(side.rare is None for side in sides[at])


def _propagate(step: Step, x: _Interval, y: _Interval) -> _Interval:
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
            return _Interval(0, math.sqrt(x.size), math.sqrt(x.error) + u * math.sqrt(x.size))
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
