"""Small defended and undefended classifiers, with their trained weights."""

from .digits import mnist
from .store import NAMES, data, load, threat

__all__ = ["NAMES", "data", "load", "mnist", "threat"]
