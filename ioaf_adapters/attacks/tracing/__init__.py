"""Gradients for a defence that is written inline, where no layer can be swapped.

The model runs as it does at evaluation. Beside each tensor that depends on the input we compute a
*shadow*: the same values, on a graph of our own that nothing in the model can cut. Where an
operation has no useful gradient, the shadow gets a smooth one (`core/smooth_gradients.py`). Where
values leave PyTorch and come back, they are joined to the tensor that they resemble
(`core/anchors.py`).

`trace` returns the model's scores with such a gradient. `obstacles` returns the lines of the model
at which its own gradient stops. `overrule` forces the outcomes of its gates and votes, and
`trace_with_cuts` changes the features that it hands to a head without a gradient.
"""

from .cuts import Cut, find_cuts, seeming_larger, trace_with_cuts
from .decisions import Decision, Overruled, overrule
from .merits import Bracket
from .obstacles import obstacles
from .tracer import Trace, trace

__all__ = [
    "Bracket",
    "Cut",
    "Decision",
    "Overruled",
    "Trace",
    "find_cuts",
    "obstacles",
    "overrule",
    "seeming_larger",
    "trace",
    "trace_with_cuts",
]
