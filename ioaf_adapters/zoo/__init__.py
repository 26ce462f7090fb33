"""Small defended and undefended classifiers of real MNIST digits, trained on first use."""

from .data import mnist
from .store import NAMES, load

__all__ = ["NAMES", "load", "mnist"]
