"""Kernels as values."""

from maxmargin.kernels.base import Kernel
from maxmargin.kernels.custom import FromFunction
from maxmargin.kernels.standard import RBF, Linear, Polynomial, Sigmoid

__all__ = ["RBF", "FromFunction", "Kernel", "Linear", "Polynomial", "Sigmoid"]
