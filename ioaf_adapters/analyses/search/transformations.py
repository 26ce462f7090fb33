"""The learned substitutes now live with the surrogate chooser."""

from ...attacks.surrogates import substitute_network

__all__ = ["substitute_network"]
