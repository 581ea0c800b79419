"""Kernels, one-vs-one voting, Platt scaling and pairwise coupling, as float64 ONNX nodes.

A kernel is translated from its lowered form. The other functions mirror those of the same names in
`model.voting` and `model.pairwise_coupling`. Throughout, k is the number of classes.
"""

import math
from typing import Any

import numpy as np

from maxmargin._arrays import dense, row_squares
from maxmargin._types import Data, Floats, Indices
from maxmargin.formats.exportable import python_feature_map
from maxmargin.formats.onnx_graph import Tensor
from maxmargin.kernels import algebra, standard, stationary
from maxmargin.kernels.stationary import ARDScales
from maxmargin.model.pairwise_coupling import (
    LEAST_INLIER_PROBABILITY,
    LEAST_PROBABILITY,
    LEAST_SWEEPS,
    SWEEP_TOLERANCE,
    platt_exponents,
)
from maxmargin.model.voting import Conventions, pairs, pairs_of_labels
from maxmargin.tiles.evaluation import run_step
from maxmargin.tiles.expression import Expression, FeatureMap, Program, Term, mapped

#: A Gaussian kernel takes its distances from one matrix product while γ‖x − center‖² is below
#: this, which keeps the rounding of its exponent near 1e-12.
_SAFE_EXPONENT = 4096
#: Up to this many classes, votes are counted fastest by a product with a pairs × classes matrix.
_MOST_DENSE_VOTES = 32


def kernel_values(expression: Expression, X: Tensor, vectors: Data) -> Tensor:
    """Return K(X, vectors), of shape (n_samples, n_vectors)."""
    program = Program(expression)
    X.graph.check_room(vectors.shape)
    vectors, values, stored = dense(vectors), [], {}
    for term in program.terms:
        features, own = _features(term, X, vectors.shape[1]), mapped(vectors, term.maps)
        if term.maps not in stored:  # A row for each feature, since each has its narrowest type.
            stored[term.maps] = X.graph.constant(own.T)
        values.append(_pairwise(term, features, own, stored[term.maps], program.gaussian_rate))
    return _run(program, values)


def kernel_diagonal(expression: Expression, X: Tensor, width: int) -> Tensor:
    """Return K(x, x) for each row, of shape (n_samples, 1)."""
    program, values = Program(expression), []
    for term in program.terms:
        features = _features(term, X, width)
        values.append(_summands(term, features, features).sum(1))
    return _run(program, values)


def _run(program: Program, values: list[Tensor]) -> Tensor:
    """Apply the program's elementwise steps to the `values` of its pairwise terms."""
    for step in program.steps:
        operands = [values[program.register(operand)] for operand in step.operands]
        values.append(run_step(values[0].graph, step, operands[0], operands[-1]))
    return values[-1]


def _pairwise(
    term: Term, X: Tensor, vectors: Floats, columns: Tensor, gaussian_rate: float | None
) -> Tensor:
    """Return a pairwise term, such as a dot product or distance, for all rows and vectors.

    `columns` is the graph's constant for the transpose of the vectors.
    """
    graph = X.graph
    if term.primitive == "dot":
        return X @ columns
    if gaussian_rate is not None:
        center = vectors.mean(axis=0)
        norms = row_squares(vectors - center)
        if gaussian_rate * norms.max() < _SAFE_EXPONENT:
            X, columns = X - center, columns - center[:, None]
            return graph.clip((X * X).sum(1) + norms - (X + X) @ columns, 0, None)
    stored = columns.transposed()
    return graph.row_by_row(lambda x: _summands(term, x, stored).sum(1, keepdims=False), X)


def _summands(term: Term, x: Tensor, y: Tensor) -> Tensor:
    """Return each feature's contribution to the pairwise term between x and y."""
    graph = x.graph
    if term.primitive == "dot":
        return x * y
    if term.primitive == "minimum":
        return graph.op("Min", x, y)
    difference = x - y
    if term.primitive == "manhattan":
        return graph.op("Abs", difference)
    if term.primitive == "chi_squared":
        total = x + y
        return graph.where(total > 0, difference * difference / total, 0)
    return difference * difference


def _features(term: Term, X: Tensor, width: int) -> Tensor:
    """Apply the term's feature maps to X, in order."""
    for feature_map in term.maps:
        X, width = _apply(feature_map, X, width)
    return X


def _apply(feature_map: FeatureMap, X: Tensor, width: int) -> tuple[Tensor, int]:
    """Apply one feature map to X of `width` columns. Return the result and its width."""
    graph = X.graph
    match feature_map:
        case standard.refuse_negative:
            return X, width  # A graph cannot raise.
        case algebra.unit_rows:
            return X * _inverse_root((X * X).sum(1)), width
        case algebra.InverseNorm(expression):
            return _inverse_root(kernel_diagonal(expression, X, width)), 1
        case algebra.Selection(columns):
            return X.take(np.array(columns) % width, axis=1), len(columns)
        case ARDScales():
            return X * feature_map.factors(width), width
        case stationary.OnCircle(period):
            phase = graph.op("Mod", X, period, fmod=1)
            angle = (phase - period * graph.op("Round", phase / period)) * (2 * math.pi / period)
            parts = graph.op("Sin", angle), 2 * graph.op("Sin", angle / 2) ** 2
            return graph.op("Concat", *parts, axis=1), 2 * width
    raise python_feature_map("ONNX")


def _inverse_root(squares: Tensor) -> Tensor:
    """Return 1 / √squares, or 0 where `squares` is not positive."""
    return squares.graph.where(squares > 0, 1 / squares.graph.sqrt(squares), 0)


def pair_sums(values: Tensor, dual_coef: Floats, counts: Indices) -> Tensor:
    """Return each class pair's sum of coefficients times kernel `values`, from LIBSVM's layout.

    Each class's vectors are summed against every other class, and a pair adds its two sides.
    Classes of similar `counts` are padded to one length, and share a batched product.
    """
    k, by_vector = len(counts), values.transposed()
    starts, groups = counts.cumsum() - counts, np.frexp(counts)[1]
    sides = []
    for group in np.unique(groups):
        own = np.flatnonzero(groups == group)
        places = np.arange(max(counts[own].max(), 1))
        is_real = places < counts[own, None]
        vectors = (starts[own, None] + places) * is_real
        coefficients = (dual_coef[:, vectors] * is_real).transpose(1, 0, 2)
        sides.append(values.graph.constant(coefficients) @ by_vector.take(vectors, axis=0))
    by_side = values.graph.op("Concat", *sides, axis=0).reshape(k * (k - 1), -1)
    (first, second), row = pairs(k), groups.argsort(kind="stable").argsort() * (k - 1)
    sums = by_side.take(row[first] + second - 1, axis=0) + by_side.take(row[second] + first, axis=0)
    return sums.transposed()


def _signed_sums(values: Tensor, k: int) -> Tensor:
    """Sum for each class the values of its pairs, negated where it is the pair's second class."""
    if k <= _MOST_DENSE_VOTES:
        first, second = pairs(k)
        return values @ (np.eye(k)[first] - np.eye(k)[second])
    own, signs = pairs_of_labels(np.arange(k), k)
    sums = values.graph.constant(signs[:, None]) @ values.transposed().take(own, axis=0)
    return sums.reshape(k, -1).transposed()


def _votes(first_wins: Tensor, k: int) -> Tensor:
    """Count each class's votes. Class c is the second of c pairs, and has those that it keeps."""
    return _signed_sums(first_wins.astype(float), k) + np.arange(k, dtype=float)


def winners(scores: Tensor, k: int) -> Tensor:
    """Return the index of the class with the most votes. Ties go to the first."""
    if k == 2:
        return (scores.take(0, axis=1) >= 0).astype(np.int64)
    return _votes(scores > 0, k).argmax()


def one_against_rest(scores: Tensor, k: int) -> Tensor:
    """Return each class's votes, plus a confidence in (−1/3, 1/3) that breaks ties."""
    confidence = _signed_sums(scores, k)
    return _votes(scores >= 0, k) + confidence / (3 * (scores.graph.op("Abs", confidence) + 1))


def class_probabilities(
    scores: Tensor, slopes: Floats, shifts: Floats, k: int, conventions: Conventions | None = None
) -> Tensor:
    """Apply Platt's sigmoid to each pair's score, and couple the pairs into class probabilities.

    An imported model, which has `conventions`, is coupled by LIBSVM's iteration, and others
    exactly.
    """
    graph = scores.graph
    exponent = platt_exponents(scores, slopes, shifts, k)
    sides = [
        graph.clip(1 / (1 + graph.exp(z)), LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
        for z in (exponent, 0 - exponent)
    ]
    both = graph.op("Concat", *sides, axis=1)
    if k == 2 and not (conventions and conventions.couples_two_classes):
        return both
    first, second = pairs(k)
    places, eye = np.zeros((k, k), dtype=int), np.eye(k)
    places[first, second], places[second, first] = np.arange(2 * len(first)).reshape(2, -1)
    beats, beaten = both.take(places, axis=1) * (1 - eye), both.take(places.T, axis=1)
    quadratic = eye * (beats * beats).sum(1) - beats * beaten
    if conventions:
        return _couple_by_sweeps(quadratic, conventions.order)
    return _normalized(graph.clip(_normalized(_solve(quadratic + 1, k)), 1e-14, None))


def _couple_by_sweeps(quadratic: Tensor, order: tuple[int, ...]) -> Tensor:
    """Run LIBSVM's coupling iteration over the classes in `order`, and stop where it stops.

    This is Algorithm 2 of Wu, Lin and Weng (2004), "Probability Estimates for Multi-class
    Classification by Pairwise Coupling".
    """
    graph, k = quadratic.graph, len(order)

    def sweep(start: Tensor) -> tuple[Tensor, Tensor]:
        p, gradient = start, (quadratic * start.new_axis(1)).sum(2, keepdims=False)
        violated = graph.op("Abs", gradient - (p * gradient).sum(1)) >= SWEEP_TOLERANCE / k
        unsettled = violated.astype(float).sum(1)
        for c in order:
            row = quadratic.take(c, axis=1)
            step = ((p * gradient).sum(1) - gradient.take([c], axis=1)) / row.take([c], axis=1)
            p, gradient = (
                (p + step * np.eye(k)[c]) / (1 + step),
                (gradient + step * row) / (1 + step),
            )
        goes_on = graph.op("ReduceSum", unsettled, keepdims=0) > 0
        return goes_on, graph.where(unsettled > 0, p, start)

    return graph.repeat(sweep, 0 * quadratic.take(0, axis=1) + 1 / k, max(LEAST_SWEEPS, k))


def inlier_probabilities(scores: Tensor, marks: Floats) -> Tensor:
    """Return a novelty detector's probabilities of inlier and outlier, from LIBSVM's marks."""
    graph, fraction = scores.graph, (scores >= marks).astype(float).sum(1) / len(marks)
    inside = graph.clip(fraction, LEAST_INLIER_PROBABILITY, 1 - LEAST_INLIER_PROBABILITY)
    return graph.op("Concat", inside, 1 - inside, axis=1)


def _solve(matrices: Tensor, k: int) -> Tensor:
    """Return A⁻¹1 for each row's matrix A by Gauss–Jordan elimination, since ONNX has no solver.

    A positive definite A needs no pivoting.
    """
    ones = 0 * matrices.take([0], axis=2) + 1
    system = matrices.graph.op("Concat", matrices, ones, axis=2)
    for c, unit in enumerate(np.eye(k)):
        row = system.take([c], axis=1)
        system = system - (system.take([c], axis=2) - unit[:, None]) * (row / row.take([c], axis=2))
    return system.take(k, axis=2)


def _normalized(p: Tensor) -> Tensor:
    return p / p.sum(1)


def softmax(logits: Tensor) -> Tensor:
    """Return each row's softmax. ONNX Runtime's own operator is approximate."""
    graph = logits.graph
    largest = graph.op("GatherElements", logits, logits.argmax().new_axis(1), axis=1)
    return _normalized(graph.exp(logits - largest))


def make_likeliest(p: Tensor, chosen: Tensor, k: int) -> Tensor:
    """Return the probabilities nearest to p in which each row's chosen class is the likeliest."""
    graph = p.graph
    is_chosen: Any = chosen.new_axis(1) == np.arange(k)
    mark = is_chosen.astype(float)
    # Row j of a sample's `sharing` marks the chosen class and all that are as likely as class j.
    as_likely = (p.new_axis(1) >= p.new_axis(2)).astype(float)
    sharing = graph.op("Max", as_likely, mark.new_axis(1))
    averages = (sharing * p.new_axis(1)).sum(2, keepdims=False) / sharing.sum(2, keepdims=False)
    # ReduceMax takes its axes in one way up to opset 17, and in another from then on.
    level = graph.op("GatherElements", averages, averages.argmax().new_axis(1), axis=1)
    moved = _normalized(graph.where(is_chosen, level + 1e-12, graph.op("Min", p, level)))
    return graph.where((p.argmax() == chosen).new_axis(1), p, moved)
