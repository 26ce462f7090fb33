"""Finds each sample's nearest adversarial example, in any of the four norms.

`Nearest` holds the verified examples, and `minimise` brings them closer (schedule.py). It runs our
usual moves (runs.py) in a ball that shrinks while its point is a success (ball.py). Robustness
curves and the sanity checks use it, with different efforts. `rough_distances` is one short run in
the same ball, for the finding on a negligible eps.
"""

from .ball import with_radii
from .effort import BRIEF, THOROUGH
from .nearest import Nearest
from .rough import ROUGH_STEPS, rough_distances
from .schedule import Shortfall, minimise

__all__ = [
    "BRIEF",
    "ROUGH_STEPS",
    "THOROUGH",
    "Nearest",
    "Shortfall",
    "minimise",
    "rough_distances",
    "with_radii",
]
