"""The four kernels that every SVM library has."""

from __future__ import annotations

from maxmargin.kernels.base import Kernel
from maxmargin.kernels.expression import Expression, Step, Term, affine, decay


class Linear(Kernel):
    """⟨x, x′⟩."""

    is_valid = True

    def _lower(self) -> Expression:
        return Term("dot")


class Polynomial(Kernel):
    """(gamma ⟨x, x′⟩ + coef0) ** degree. Valid when ``coef0 >= 0``."""

    def __init__(self, degree: int = 3, gamma: float = 1.0, coef0: float = 1.0) -> None:
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0

    @property
    def is_valid(self) -> bool:
        return bool(self.coef0 >= 0)

    def _lower(self) -> Expression:
        return Step("power", (affine(Term("dot"), self.gamma, self.coef0),), float(self.degree))


class RBF(Kernel):
    """exp(−gamma ‖x − x′‖²), the Gaussian kernel."""

    is_valid = True

    def __init__(self, gamma: float = 1.0) -> None:
        self.gamma = gamma

    def _lower(self) -> Expression:
        return decay(Term("squared_distance"), self.gamma)


class Sigmoid(Kernel):
    """tanh(gamma ⟨x, x′⟩ + coef0). Not valid in general."""

    is_valid = False

    def __init__(self, gamma: float = 1.0, coef0: float = 0.0) -> None:
        self.gamma = gamma
        self.coef0 = coef0

    def _lower(self) -> Expression:
        return Step("tanh", (affine(Term("dot"), self.gamma, self.coef0),))
