"""Gradients for a defence that is written inline, where no layer can be swapped.

The model runs as it does at evaluation. Beside each tensor that depends on the input we compute a
shadow: the same values, on a graph of our own that nothing in the model can cut.
"""

from .obstacles import Obstacle, obstacles
from .tracer import Trace, trace

__all__ = ["Obstacle", "Trace", "obstacles", "trace"]
