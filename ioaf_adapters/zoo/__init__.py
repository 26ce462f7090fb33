"""Offers small defended and undefended classifiers, with their trained weights.

The demo, the tests and the benchmarks attack these models. `load` gives the model of one of the
`NAMES`, `data` its inputs and labels, and `threat` the threat model to attack it under. Most are
trained on the digits that `mnist` returns.

A stored report identifies its model by a digest, which covers the module path and the name of each
class, and the names of its float attributes. So those must not change in this package.
"""

from .digits import mnist
from .store import NAMES, data, load, threat

__all__ = ["NAMES", "data", "load", "mnist", "threat"]
