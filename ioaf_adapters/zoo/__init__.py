"""Small defended and undefended classifiers, trained on first use."""

from .digits import mnist
from .store import NAMES, data, load, threat

__all__ = ["NAMES", "data", "load", "mnist", "threat"]
