"""Evaluation of a kernel's expression on data: by native tiles if possible, or else in NumPy."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import entry_rows, row_squares
from maxmargin._types import Data, Floats
from maxmargin.tiles.expression import Expression, Program, Step, Term, ThreadedFunction, mapped
from maxmargin.tiles.features import arrange
from maxmargin.tiles.forms import Form, noise_of
from maxmargin.tiles.interface import KernelRows, require_finite
from maxmargin.tiles.native import NativeRows
from maxmargin.tiles.python_kernel import BatchRows, call_checked
from maxmargin.tiles.rounding import Noise, displacement_of, float64_rounding

#: A Python function's diagonal is read from square batches of this size. It is small, since the
#: rest of each square is wasted.
_DIAGONAL_BATCH = 32
#: Sources packed at a time for a whole matrix, which bounds the memory of their copy.
_SOURCES_AT_ONCE = 512


def bind(expression: Expression, X: Data, threads: int, *, exact: bool = True) -> KernelRows:
    """Bind the kernel to the rows of X.

    With `exact`, features on a grid are multiplied as integers, and `Tiles.alongside` then refuses
    samples that are off the grid. Without it, any samples are accepted.
    """
    program = Program(expression)
    if program.is_native:
        return NativeRows(program, X, threads, exact=exact)
    rows = BatchRows(partial(matrix, expression, threads=threads), X)
    terms = [_noise(term, X, threads, alone=not program.steps) for term in program.terms]
    rows.rounding = float64_rounding(program, terms, X.shape[0])
    return rows


def _noise(term: Term, X: Data, threads: int, *, alone: bool) -> Noise:
    """Return the rounding noise of one term, as `_in_numpy` computes it.

    A user's function counts as exact to one rounding, since it defines its own values. `alone` says
    that the term is the whole kernel, so that no later step needs a bound on its size.
    """
    if isinstance(term.primitive, str):
        features = arrange(mapped(X, term.maps), term.primitive, threads)
        return noise_of(Program(term), term, Form(term.primitive), features, features)
    size = 0.0 if alone else np.abs(diagonal(term, X))
    if isinstance(term.primitive, ThreadedFunction):
        longest = math.sqrt(row_squares(mapped(X, term.maps)).max()) if term.rounded else 0.0
        return Noise(
            size, term.primitive.roundings + displacement_of(longest) * term.primitive.steepness
        )
    return Noise(size, signed=True)


def matrix(expression: Expression, A: Data, B: Data, threads: int = 1) -> Floats:
    """Return the whole matrix K(A, B) in float64, or raise if it is not finite."""
    evaluate = _native_matrix if Program(expression).is_native else _in_numpy
    return require_finite(evaluate(expression, A, B, threads))


def _in_numpy(expression: Expression, A: Data, B: Data, threads: int) -> Floats:
    """Return K(A, B) by computing each term whole and running the steps in NumPy."""
    if isinstance(expression, Step):
        operands = [_in_numpy(operand, A, B, threads) for operand in expression.operands]
        with np.errstate(all="ignore"):
            return run_step(np, expression, operands[0], operands[-1])
    function = expression.primitive
    if isinstance(function, str):
        return _native_matrix(expression, A, B, threads)
    if isinstance(function, ThreadedFunction):
        function = partial(function, threads=threads)
    return call_checked(function, mapped(A, expression.maps), mapped(B, expression.maps))


def diagonal(expression: Expression, X: Data) -> Floats:
    """Return K(x, x) for each sample.

    The tiles are not used, since their layout would make the rounding depend on the batch.
    """
    if isinstance(expression, Step):
        operands = [diagonal(operand, X) for operand in expression.operands]
        with np.errstate(all="ignore"):
            return run_step(np, expression, operands[0], operands[-1])
    match expression.primitive:
        case "dot":
            return _row_sums(mapped(X, expression.maps), power=2)
        case "minimum":
            return _row_sums(mapped(X, expression.maps), power=1)
        case "squared_distance" | "manhattan" | "chi_squared":
            return np.zeros(X.shape[0])
        case ThreadedFunction() as function:
            return function.diagonal(mapped(X, expression.maps))
    step = _DIAGONAL_BATCH
    batches = (X[start : start + step] for start in range(0, X.shape[0], step))
    return np.concatenate([matrix(expression, A, A).diagonal() for A in batches])


def _row_sums(X: Data, power: int) -> Floats:
    """Return the sum of x ** power over each row."""
    with np.errstate(over="ignore"):
        if not sp.issparse(X):
            return np.power(X, power, order="C").sum(axis=1)
        return np.bincount(entry_rows(X), X.data**power, X.shape[0]).astype(float)


def _native_matrix(expression: Expression, A: Data, B: Data, threads: int) -> Floats:
    """Return K(A, B) from the native float64 tiles."""
    left = bind(expression, A, threads, exact=False).float64()
    right = left if B is A else left.alongside(B, threads)
    assert right is not None
    values = np.empty((A.shape[0], B.shape[0]))
    targets = right.targets(np.arange(B.shape[0]), threads)
    for start in range(0, A.shape[0], _SOURCES_AT_ONCE):
        rows = np.arange(start, min(start + _SOURCES_AT_ONCE, A.shape[0]))
        targets.store(left.sources(rows), values[start : start + _SOURCES_AT_ONCE])
    return values


def run_step(xp: Any, step: Step, x: Any, y: Any) -> Any:
    """Apply one step of a program to the arrays x and y, of the array namespace `xp`."""
    match step.operation:
        case "affine":
            return step.a * x + step.b
        case "decay":
            return xp.exp(step.a * x)
        case "exp":
            return xp.exp(x)
        case "tanh":
            return xp.tanh(x)
        case "sqrt":
            return xp.sqrt(xp.clip(x, 0, None))
        case "power" | "real_power":
            return x**step.a
        case "add":
            return x + y
        case "multiply":
            return x * y
        case "ratio":
            return xp.where(y == 0, 1.0, x / y)
