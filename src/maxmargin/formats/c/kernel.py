"""Translates a kernel's lowered form into C, between a row x and the stored center i.

The centers are stored once, as they are. So a term's feature maps are not applied to them
beforehand, but become part of its sum over the features.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from maxmargin._types import Data
from maxmargin.formats.c.rows import SparseRows, stored_rows
from maxmargin.formats.c.source import Code, Source
from maxmargin.formats.exportable import python_feature_map
from maxmargin.kernels.algebra import InverseNorm, Selection, unit_rows
from maxmargin.kernels.standard import refuse_negative
from maxmargin.kernels.stationary import ARDScales, OnCircle
from maxmargin.tiles.evaluation import run_step
from maxmargin.tiles.expression import Expression, Program, Term, after_map

#: The terms that are zero between a row and itself, and to which a center's zeros contribute.
_DISTANCES = ("squared_distance", "manhattan", "chi_squared")
#: A longer expression gets a name, which keeps the lines short.
_LONGEST_UNNAMED = 40


class Sum(NamedTuple):
    """A term as a sum over features."""

    source: Source
    primitive: str
    length: int
    #: The functions from a summand's index to its feature, and to its factor.
    column: Callable[[Any], str]
    scale: Callable[[Any], Code]
    #: The period of features that are wrapped around a circle.
    period: float | None

    @property
    def is_distance(self) -> bool:
        return self.primitive in _DISTANCES

    def summand(self, j: str, other: Any) -> Code:
        """Return summand j between x and a sample that has the value `other` in that feature."""
        source, scale = self.source, self.scale(j)
        x = source.code(f"x[{self.column(j)}]")
        match self.primitive:
            case "dot":
                return scale * x * other
            case "minimum":
                return scale * source.call("smaller", x, other)
            case "manhattan":
                return scale * source.math("fabs", x - other)
            case "chi_squared":
                return scale * source.call("chi_squared_summand", x, other)
        if self.period is None:
            return source.call("square", scale * (x - other))
        # The chord between two points of the unit circle.
        return source.call("square", scale * 2 * source.sin((x - other) * (math.pi / self.period)))


class Function(NamedTuple):
    """A C function that computes a `Sum` between x and "center", "itself" or "zero"."""

    name: str
    sum: Sum
    other: str


class KernelCode:
    """The functions and statements that compute one kernel, for the templates to print."""

    def __init__(self, source: Source, expression: Expression, centers: Data, name: str) -> None:
        """Translate the kernel. `name` is what the C calls one of the `centers`."""
        self._source, self._centers = source, centers
        self.name, self.rows = name, stored_rows(source, name, centers)
        self.is_sparse = isinstance(self.rows, SparseRows)
        self.functions: list[Function] = []
        #: The values, by name, that are computed once for x, and those for each center.
        self.per_row: dict[str, Code] = {}
        self.per_center: dict[str, Code] = {}
        self._sums: dict[Term, Sum] = {}
        self._known: dict[tuple[Term, str], Code] = {}
        self._expression = expression
        self.value = self._between(expression)

    def diagonal(self) -> Code:
        """Return K(x, x)."""
        return self._source.code(self._diagonal(self._expression))

    def _between(self, expression: Expression) -> Code:
        return self._run(Program(expression), self._term_between, self.per_center)

    def _diagonal(self, expression: Expression) -> Code | float:
        return self._run(Program(expression), self._term_diagonal, self.per_row)

    def _run(self, program: Program, of_term: Callable[[Term], Any], named: dict[str, Code]) -> Any:
        """Run the program, and add to `named` the values that it reads twice or that grow long."""
        reads: Counter[int] = Counter()
        for step in program.steps:
            reads.update(map(program.register, step.operands))
            reads[program.inputs(step)[1]] += step.operation == "ratio"  # It tests the divisor.
        values: list[Any] = []

        def keep(value: Any) -> None:
            count = reads[len(values)]
            if isinstance(value, Code) and (
                count > 1 or count * len(value.text) > _LONGEST_UNNAMED
            ):
                value = self._named(named, "part", value)
            values.append(value)

        for term in program.terms:
            keep(of_term(term))
        for step in program.steps:
            x, y = (values[register] for register in program.inputs(step))
            if isinstance(x, Code) or isinstance(y, Code):
                keep(run_step(self._source, step, self._source.code(x), self._source.code(y)))
            else:
                with np.errstate(all="ignore"):
                    keep(float(run_step(np, step, np.float64(x), np.float64(y))))
        return values[-1]

    def _named(self, named: dict[str, Code], name: str, value: Code) -> Code:
        named[name := self._source.unused_name(name)] = value
        return self._source.code(name)

    def _term_between(self, term: Term) -> Code:
        if (normalized := _normalized_by(term)) is None:
            return self._call(term, "center")
        inverse_norms = InverseNorm(normalized)(self._centers)[:, 0]
        of_center = self._source.vector("inverse_norms", inverse_norms, "1 / sqrt(K(z, z)).")
        factor = self._inverse_norm(term, normalized) * of_center("i")
        return self._between(normalized) * factor if term.maps[-1] is unit_rows else factor

    def _term_diagonal(self, term: Term) -> Code | float:
        if (normalized := _normalized_by(term)) is None:
            return 0.0 if term.primitive in _DISTANCES else self._call(term, "itself")
        factor = self._source.call("square", self._inverse_norm(term, normalized))
        return self._diagonal(normalized) * factor if term.maps[-1] is unit_rows else factor

    def _inverse_norm(self, term: Term, normalized: Expression) -> Code:
        """Return 1 / √K(x, x) of the kernel that the term normalizes."""
        if (key := (term, "norm")) not in self._known:
            value = self._source.call("inverse_root", self._diagonal(normalized))
            self._known[key] = self._named(self.per_row, "inverse_norm", value)
        return self._known[key]

    def _call(self, term: Term, other: str) -> Code:
        """Return the term between x and `other`. The first call adds the function for it."""
        if (term, other) not in self._known:
            if term not in self._sums:
                self._sums[term] = self._sum_of(term)
            own, arguments = self._sums[term], ["x", "i"] if other == "center" else ["x"]
            if other == "center" and self.is_sparse and own.is_distance:
                arguments.append(
                    str(self._named(self.per_row, "to_zero", self._call(term, "zero")))
                )
            name = self._source.unused_name(f"{own.primitive}_to_{other}")
            self.functions.append(Function(name, own, other))
            self._known[term, other] = self._source.call(name, *arguments)
        return self._known[term, other]

    def _sum_of(self, term: Term) -> Sum:
        """Fold the term's feature maps into the columns, scales and period of one sum."""
        source, width, primitive = self._source, self._centers.shape[1], str(term.primitive)
        columns, scales, period = None, None, None
        for feature_map in term.maps:
            count = width if columns is None else len(columns)
            if isinstance(feature_map, Selection):
                chosen = np.array(feature_map.within(count))
                columns = chosen if columns is None else columns[chosen]
            elif isinstance(feature_map, ARDScales):
                scales = feature_map.factors(feature_map.copies * count)[:count]
            elif isinstance(feature_map, OnCircle):
                period = feature_map.period
            elif feature_map is not refuse_negative:
                raise python_feature_map("C")
        if self.is_sparse and columns is not None:
            # A sparse center's entries may be in any column, so each column gets a scale.
            combine = np.hypot if primitive == "squared_distance" else np.add
            combine.at(spread := np.zeros(width), columns, 1.0 if scales is None else scales)
            columns, scales = None, spread
        about = f"of each summand of the term {primitive}."
        return Sum(
            source,
            primitive,
            width if columns is None else len(columns),
            str
            if columns is None
            else source.positions("columns", columns, f"The feature {about}"),
            source.vector(
                "scales", [1] if scales is None else scales, f"The scale {about}", may_vanish=True
            ),
            period,
        )


def _normalized_by(term: Term) -> Expression | None:
    """Return the kernel K if the term's last map divides by √K(x, x), and otherwise None."""
    if not term.maps:
        return None
    *earlier, last = term.maps
    if last is unit_rows:
        return Term("dot", tuple(earlier))
    if not isinstance(last, InverseNorm):
        return None
    expression = last.expression
    for feature_map in reversed(earlier):
        expression = after_map(expression, feature_map)
    return expression
