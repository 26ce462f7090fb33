"""The budget of a search: what it may spend, and how the user's `budget` argument is read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

KEPT_IN_HALVING = 1 / 4  # This share of the candidates stays in each step, as in Yao et al.

_COUNTS = ("length", "trials", "samples", "queries")
_DURATIONS = ("seconds", "total_seconds")


@dataclass(frozen=True)
class Budget:
    """The limits of a search. The letters are those of Yao et al. (2021).

    length: the number of attacks in the sequence (m). Each is chosen in a round of its own.
    trials: the number of candidates that a round draws (k).
    samples: the number of samples on which a candidate is first scored (n).
    seconds: the time that one attack may take for each sample.
    total_seconds: the time after which no further trial starts.
    queries: the model's queries for each sample, over the whole search.
    argument: the user's `budget` argument, by which a stored search is looked up.
    """

    length: int = 3
    trials: int = 12
    samples: int = 12
    seconds: float = math.inf
    total_seconds: float = math.inf
    queries: float = 10_000
    argument: str | Mapping[str, float] = field(default="default", compare=False)

    def runs(self, survivors: int) -> int:
        """Return on how many samples a round runs an attack, if so many are still unbroken.

        The round scores its trials, halves them on more and more samples, and runs the winner.
        """
        size = min(self.samples, survivors)
        total = self.trials * size + survivors
        candidates = math.ceil(self.trials * KEPT_IN_HALVING)
        while candidates > 1 and size < survivors:
            size = min(2 * size, survivors)
            total += candidates * size
            candidates = math.ceil(candidates * KEPT_IN_HALVING)
        return total


_NAMED = {
    "default": Budget(),
    "paper": Budget(length=3, trials=64, samples=100, queries=1_000_000, argument="paper"),
}


def budget_of(argument: Any) -> Budget:
    """Return the budget of this name, or the default with the changes in this dictionary."""
    if isinstance(argument, str) and argument in _NAMED:
        return _NAMED[argument]
    limits = _COUNTS + _DURATIONS
    if not isinstance(argument, Mapping) or not all(name in limits for name in argument):
        raise ValueError(
            f"unknown budget {argument!r}: choose from {', '.join(_NAMED)}, "
            f"or give a dict with any of {', '.join(limits)}"
        )
    for name, value in argument.items():
        _check_limit(name, value)
    return replace(Budget(), **argument, argument=dict(argument))


def _check_limit(name: str, value: Any) -> None:
    is_positive = isinstance(value, int | float) and not isinstance(value, bool) and value > 0
    if name in _DURATIONS:
        if not is_positive:
            raise ValueError(f"the budget's {name} must be a number above 0, not {value!r}")
        return
    is_unlimited = name == "queries" and is_positive and value == math.inf
    if not is_unlimited and not (is_positive and isinstance(value, int)):
        raise ValueError(f"the budget's {name} must be a whole number above 0, not {value!r}")
