"""Our own attacks, and the surrogates that they differentiate. They need no attack library.

A `Problem` holds a model, its samples and the best point of each. `Descent` and `RandomSearch`
attack it, and `moves.py` is the table of their strong settings. A `Surrogate` is the model with a
more useful gradient, and the package `surrogates` chooses one. The package `minimum_norm` uses the
same moves to find each sample's nearest adversarial example.
"""

from .active_set import ActiveSet
from .descent import PGD_STEP, SMALL_START, Descent, best_of_pgd, descend, nes_gradient, pgd
from .problem import Attack, Batch, Problem, accuracy_of
from .random_search import RandomSearch
from .steps import fixed, step, to_surface
from .surrogate import ChangeKind, LayerChange, Surrogate
