"""Each numeric kernel by its formula in extended precision, beside the same kernel of ours."""

from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from scipy.special import gamma, kv

from maxmargin import kernels as k

Extended = np.longdouble
PI = 4 * np.arctan(Extended(1))


class Family(NamedTuple):
    kernel: k.Kernel
    formula: Callable
    #: Whether its values stay moderate for any data, so that float64 can always find the optimum.
    bounded: bool = True
    takes_negatives: bool = True
    #: If it rounds the first column by stretching it: how fast its values change along that.
    steepness: float = 0.0


def summed(summand, A, B):
    total = np.zeros((len(A), len(B)), Extended)
    for x, y in zip(A.T.astype(Extended), B.T.astype(Extended), strict=True):
        total += summand(x[:, None], y)
    return total


def dot(A, B):
    values, sizes = summed(np.multiply, A, B), summed(np.multiply, abs(A), abs(B))
    for i, j in np.argwhere(sizes > 1e4 * np.maximum(abs(values), 1)):
        values[i, j] = float(
            sum(Fraction(x) * Fraction(y) for x, y in zip(A[i], B[j], strict=True))
        )
    return values


def squared(A, B):
    return summed(lambda x, y: (x - y) ** 2, A, B)


def gaussian(rate):
    return lambda A, B: np.exp(-rate * squared(A, B))


def laplacian(rate):
    return lambda A, B: np.exp(-rate * summed(lambda x, y: abs(x - y), A, B))


def chi_squared(rate):
    def summand(x, y):
        return (x - y) ** 2 / np.where(x + y > 0, x + y, 1)

    return lambda A, B: np.exp(-rate * summed(summand, A, B))


def matern(length, nu):
    def formula(A, B):
        z = np.sqrt(2 * nu * squared(A, B)) / length
        if factor := {0.5: [1], 1.5: [1, 1], 2.5: [1 / Extended(3), 1, 1]}.get(nu):
            return np.polyval(factor, z) * np.exp(-z)
        z = np.clip(z, 1e-30, 1e4)
        return 2 ** (1 - nu) / gamma(nu) * z**nu * kv(nu, z.astype(float))

    return formula


def periodic(length, period):
    def summand(x, y):
        return np.sin(PI * (np.fmod(x, period) - np.fmod(y, period)) / period) ** 2

    return lambda A, B: np.exp(-2 * summed(summand, A, B) / length**2)


def tanimoto(A, B):
    union = dot(A, B) + squared(A, B)
    return np.where(union > 0, dot(A, B) / np.where(union > 0, union, 1), 1)


def diagonal(formula, A):
    return np.concatenate(
        [formula(A[i : i + 40], A[i : i + 40]).diagonal() for i in range(0, len(A), 40)]
    )


def normalized(formula):
    def lengths(A):
        squares = diagonal(formula, A)
        return np.sqrt(np.where(squares > 0, squares, np.inf))

    return lambda A, B: formula(A, B) / lengths(A)[:, None] / lengths(B)


def families(rate, degree=3, shift=1.0, alpha=0.7):
    """By name, kernels that vary over squared distances of about 1 / rate."""
    length = rate**-0.5
    rbf, bell = k.RBF(rate), gaussian(rate)
    polynomial = k.Polynomial(degree, rate, shift)

    def power(A, B):
        return (rate * dot(A, B) + shift) ** degree

    def rational(A, B):
        return (1 + squared(A, B) / (2 * Extended(alpha) * length**2)) ** -alpha

    def cauchy(D):
        return 1 / (1 + rate * (D * D).sum(axis=1))

    def on_the_first(kernel):
        """Twice, since only that column is sure to be there, and to keep its place when sparse."""
        return lambda A, B: kernel(Extended(rates[0]) + rates[1])(A[:, :1], B[:, :1])

    rates = [rate, rate / 7]
    return {
        "rbf": Family(rbf, bell),
        **{
            f"{kind.__name__} per feature": Family(
                k.OnColumns(kind(rates), [0, 0]), on_the_first(formula), False, steepness=steepness
            )
            for kind, formula, steepness in [
                (k.RBF, gaussian, rate**0.5),
                (k.Laplacian, laplacian, rate),
            ]
        },
        "scaled": Family(2 * rbf, lambda A, B: 2 * bell(A, B)),
        "shifted": Family(rbf + 1, lambda A, B: bell(A, B) + 1),
        "power": Family(k.RBF(rate / 50) ** 50, lambda A, B: gaussian(rate / 50)(A, B) ** 50),
        "exp": Family(k.Exp(3 * rbf), lambda A, B: np.exp(3 * bell(A, B))),
        "laplacian": Family(k.Laplacian(rate), laplacian(rate)),
        **{
            f"matern {nu}": Family(k.Matern(length, nu), matern(length, nu))
            for nu in (0.5, 1.5, 2.5, 1.2)
        },
        "rational": Family(k.RationalQuadratic(length, alpha), rational),
        "periodic": Family(k.Periodic(length, 7.0), periodic(length, 7.0)),
        "chi squared": Family(k.ChiSquared(rate), chi_squared(rate), takes_negatives=False),
        "tanimoto": Family(k.Tanimoto(), tanimoto),
        "cosine": Family(k.Normalized(k.Linear()), normalized(dot)),
        "normalized": Family(k.Normalized(polynomial), normalized(power)),
        "sigmoid": Family(k.Sigmoid(rate, -shift), lambda A, B: np.tanh(rate * dot(A, B) - shift)),
        "columns": Family(
            k.OnColumns(rbf, [0]) * k.Laplacian(rate) + rbf,
            lambda A, B: bell(A[:, :1], B[:, :1]) * laplacian(rate)(A, B) + bell(A, B),
        ),
        "function": Family(
            k.FromDifference(cauchy, valid=True) + rbf,
            lambda A, B: 1 / (1 + rate * squared(A, B)) + bell(A, B),
        ),
        "linear": Family(k.Linear(), dot, bounded=False),
        "polynomial": Family(polynomial, power, bounded=False),
        "indefinite": Family(
            k.Polynomial(degree, rate, -1.0),
            lambda A, B: (rate * dot(A, B) - 1) ** degree,
            bounded=False,
        ),
        "intersection": Family(
            k.Intersection(), lambda A, B: summed(np.minimum, A, B), False, False
        ),
        "with linear": Family(rbf + k.Linear(), lambda A, B: bell(A, B) + dot(A, B), bounded=False),
        "times linear": Family(
            rbf * k.Linear(), lambda A, B: bell(A, B) * dot(A, B), bounded=False
        ),
    }
