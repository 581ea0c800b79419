"""Differentiates a kernel matrix with respect to its centers, in reverse mode."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from maxmargin._native import engine
from maxmargin._types import Floats, Indices
from maxmargin.kernels.algebra import Selection
from maxmargin.kernels.stationary import ARDScales
from maxmargin.tiles.evaluation import matrix, run_step
from maxmargin.tiles.expression import Expression, Program, Step, Term, mapped


def has_gradients(expression: Expression) -> bool:
    """Return whether `KernelMatrix` can differentiate this kernel.

    It can if the kernel is a function of dot products, squared distances and Manhattan distances,
    of features that are at most selected and scaled.
    """
    return all(
        term.primitive in ("dot", "squared_distance", "manhattan")
        and all(isinstance(each, ARDScales | Selection) for each in term.maps)
        for term in Program(expression).terms
    )


def largest_scales(expression: Expression, width: int) -> Floats:
    """Return the largest factor by which a term scales each feature, or 0 if none uses it."""
    scales = np.zeros(width)
    for term in Program(expression).terms:
        np.maximum.at(scales, *_columns_and_factors(term, width))
    return scales


class KernelMatrix:
    """The matrix K(centers, X), of which only the parts that a result needs are computed.

    The rows should lie around zero, or the gradient loses digits.
    """

    def __init__(self, expression: Expression, centers: Floats, X: Floats) -> None:
        self._expression, self._centers, self._X = expression, centers, X
        self._known: dict[Expression, Floats] = {}

    @property
    def values(self) -> Floats:
        return self._value(self._expression)

    def scores(self, coefficients: Floats) -> Floats:
        """Return coefficientsᵀ K(centers, X), which has a row for each output."""

        def of(node: Expression) -> Floats:
            match node:
                case Step("affine", (x,), a, b):
                    return a * of(x) + b * coefficients.sum(axis=0)[:, None]
                case Step("add", (x, y)):
                    return of(x) + of(y)
            return coefficients.T @ self._value(node)

        return of(self._expression)

    def gradient(self, amounts: Floats) -> Floats:
        """Return the gradient of Σⱼᵢ amounts[j, i] K(centers[j], X[i]) by each center."""
        total = np.zeros_like(self._centers)
        with np.errstate(all="ignore"):
            for term, factor, weights in self._by_term(self._expression, 1.0, amounts):
                columns, factors = _columns_and_factors(term, total.shape[1])
                np.add.at(total.T, columns, (self._of_term(term, weights) * (factor * factors)).T)
        return total

    def _value(self, node: Expression) -> Floats:
        """Return a node's matrix. The tiles compute a term, and a decay of one in the same pass."""
        if node not in self._known:
            match node:
                case Term() | Step("decay", (Term(),)):
                    self._known[node] = matrix(node, self._centers, self._X)
                case Step(_, operands):
                    x, y = self._value(operands[0]), self._value(operands[-1])
                    with np.errstate(all="ignore"):
                        self._known[node] = run_step(np, node, x, y)
        return self._known[node]

    def _by_term(
        self, node: Expression, factor: float, amounts: Floats
    ) -> Iterator[tuple[Term, float, Floats]]:
        """Carry the derivative factor × amounts from `node` back to each use of a term in it."""
        if isinstance(node, Term):
            yield node, factor, amounts
            return
        for operand, (own, partial) in zip(node.operands, self._partials(node), strict=True):
            carried = amounts if partial is None else amounts * partial
            yield from self._by_term(operand, factor * own, carried)

    def _partials(self, step: Step) -> list[tuple[float, Any]]:
        """Return a step's derivative by each operand, as a number times a matrix or None."""
        value, x, y = self._value, step.operands[0], step.operands[-1]
        match step.operation:
            case "affine":
                return [(step.a, None)]
            case "decay":
                return [(step.a, value(step))]
            case "exp":
                return [(1.0, value(step))]
            case "tanh":
                return [(1.0, 1 - value(step) ** 2)]
            case "sqrt":
                return [(0.5, _finite(1 / value(step)))]
            case "power" | "real_power":
                return [(step.a, _finite(value(x) ** (step.a - 1)))]
            case "add":
                return [(1.0, None), (1.0, None)]
            case "multiply":
                return [(1.0, value(y)), (1.0, value(x))]
            case "ratio":
                inverse = _finite(1 / value(y))
                return [(1.0, inverse), (-1.0, value(step) * inverse)]

    def _of_term(self, term: Term, weights: Floats) -> Floats:
        """Return the gradient of a term's weighted sum, by the centers' mapped features."""
        centers, X = mapped(self._centers, term.maps), mapped(self._X, term.maps)
        if term.primitive == "manhattan":
            engine.manhattan_gradient(centers, X.T, weights, out := np.empty(centers.shape))
            return out
        if term.primitive == "dot":
            return weights @ X
        return 2 * (weights.sum(axis=1)[:, None] * centers - weights @ X)


def _columns_and_factors(term: Term, width: int) -> tuple[Indices, Floats]:
    """Return the feature that each of a term's columns comes from, and the factor on it."""
    selections = tuple(each for each in term.maps if isinstance(each, Selection))
    return mapped(np.arange(width)[None], selections)[0], mapped(np.ones((1, width)), term.maps)[0]


def _finite(derivatives: Floats) -> Floats:
    """Put zeros where a derivative does not exist, as that of a square root at zero."""
    return np.nan_to_num(derivatives, copy=False, posinf=0.0, neginf=0.0)
