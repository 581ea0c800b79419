"""A kernel's lowered form: pairwise terms, and an elementwise program over them.

For example, the RBF kernel is the term ‖x − y‖² followed by the step exp(−γ ·). Every backend
evaluates kernels from this form.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from maxmargin._idioms import lazy
from maxmargin._types import Data, Floats, record

#: The built-in pairwise terms, each a sum over the features. `chi_squared` sums (x − y)² / (x + y),
#: and `minimum` sums min(x, y).
Primitive = Literal["dot", "squared_distance", "manhattan", "chi_squared", "minimum"]
#: The elementwise operations, which are defined in native/engine/tiles/program.hpp.
Operation = Literal[
    "affine", "decay", "exp", "tanh", "sqrt", "power", "real_power", "add", "multiply", "ratio"
]
#: A function that gives each sample new features, which depend on that sample alone. Terms that are
#: equal, with equal maps, are computed once.
FeatureMap = Callable[[Data], Data]
#: A function that returns the matrix of values between two batches of samples.
BatchFunction = Callable[[Data, Data], Floats]


class ThreadedFunction(ABC):
    """A built-in function of two batches, which can use threads and computes its own diagonal."""

    @property
    def roundings(self) -> float:
        """The relative error of a value, in units of float64's roundoff."""
        return 8.0

    @property
    def steepness(self) -> float:
        """About the largest relative change of a value per unit of distance between two rows."""
        return 0.0

    @abstractmethod
    def __call__(self, A: Data, B: Data, threads: int = 1) -> Floats: ...

    @abstractmethod
    def diagonal(self, X: Data) -> Floats: ...


class ColumnwiseMap(ABC):
    """A feature map that rounds each value by itself, so that equal values stay equal."""

    @abstractmethod
    def __call__(self, X: Data) -> Data: ...

    @abstractmethod
    def effective_length(self, X: Data, steepness: float) -> float:
        """Return the row length to use in bounding how the map's rounding changes the kernel.

        It replaces the length of the longest mapped row. It discounts values that are far from all
        others in their column, for a kernel of this steepness, since their rounding hardly matters.
        """


@record()
class Term:
    """A pairwise term: a primitive or a function of two batches, applied after `maps` in order."""

    primitive: Primitive | BatchFunction
    maps: tuple[FeatureMap, ...] = ()
    #: Whether the maps round the features. It matters for a distance, since it moves the rows.
    rounded: bool = False


@record()
class Step:
    """An operation on one or two expressions, with the constants a and b."""

    operation: Operation
    operands: tuple[Expression, ...]
    a: float = 0.0
    b: float = 0.0


Expression = Term | Step


def affine(x: Expression, scale: float, shift: float = 0.0) -> Step:
    """Return the expression scale × x + shift."""
    return Step("affine", (x,), float(scale), float(shift))


def decay(distance: Expression, rate: float) -> Step:
    """Return the expression exp(−rate × distance). Neither factor may be negative."""
    return Step("decay", (distance,), -float(rate))


def root(square: Expression, sensitivity: float = 0.0) -> Step:
    """Return the expression √square.

    A root magnifies an error near zero, but a kernel that is flat there does not. It may give a
    `sensitivity` s, if an error δ in the square moves it by no more than the bound that follows
    from an error s δ in the root.
    """
    return Step("sqrt", (square,), b=float(sensitivity))


def add(x: Expression, y: Expression) -> Step:
    return Step("add", (x, y))


def multiply(x: Expression, y: Expression) -> Step:
    return Step("multiply", (x, y))


def after_map(
    expression: Expression, feature_map: FeatureMap, *, rounded: bool = False
) -> Expression:
    """Return the same kernel applied to `feature_map` of the samples."""
    if isinstance(expression, Term):
        return Term(
            expression.primitive, (feature_map, *expression.maps), rounded or expression.rounded
        )
    operands = tuple(after_map(each, feature_map, rounded=rounded) for each in expression.operands)
    return replace(expression, operands=operands)


def mapped(X: Data, maps: tuple[FeatureMap, ...]) -> Data:
    """Apply the feature maps to X, in order."""
    for feature_map in maps:
        X = feature_map(X)
    return X


class Program:
    """An expression in straight-line form: its distinct terms, then its steps, each once."""

    def __init__(self, expression: Expression) -> None:
        self.terms: list[Term] = []
        self.steps: list[Step] = []
        self._visit(expression)

    def _visit(self, node: Expression) -> None:
        """Append the node after its operands, unless it is already listed."""
        if isinstance(node, Term):
            if node not in self.terms:
                self.terms.append(node)
        elif node not in self.steps:
            for operand in node.operands:
                self._visit(operand)
            self.steps.append(node)

    def register(self, node: Expression) -> int:
        """Return the number of the node's register: the terms come first, then the steps."""
        if isinstance(node, Term):
            return self.terms.index(node)
        return len(self.terms) + self.steps.index(node)

    def inputs(self, step: Step) -> tuple[int, int]:
        """Return the registers of a step's two operands, which are the same if it has only one."""
        return self.register(step.operands[0]), self.register(step.operands[-1])

    @property
    def is_native(self) -> bool:
        """Whether the native tiles can compute every term, so that none is a Python function."""
        return all(isinstance(term.primitive, str) for term in self.terms)

    @lazy
    def gaussian_rate(self) -> float | None:
        """γ if the kernel is exp(−γ‖x − y‖²), which has much sharper error bounds, or None."""
        match self.steps:
            case [Step("decay", (Term("squared_distance"),), a)]:
                return -a
        return None
