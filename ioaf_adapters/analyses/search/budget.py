"""What a search may spend, and how that is shared among its attacks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

KEPT_IN_HALVING = 1 / 4  # as in the paper


@dataclass(frozen=True)
class Budget:
    length: int = 3  # the paper's m: attacks in the sequence
    trials: int = 12  # k, for each of them
    samples: int = 12  # n, on which a trial is first scored
    seconds: float = math.inf  # per sample and attack
    total_seconds: float = math.inf  # after which no further trial starts
    queries: float = 10_000  # per sample, in all

    def runs(self, survivors: int) -> int:
        """On how many samples a round runs an attack: in its trials, its halving and at its end."""
        candidates, size = self.trials, min(self.samples, survivors)
        total = candidates * size + survivors
        while (candidates := math.ceil(candidates * KEPT_IN_HALVING)) > 1 and size < survivors:
            size = min(2 * size, survivors)
            total += candidates * size
        return total


BY_THE_CLOCK = Budget(2, 8, 12, 0.04, 150, math.inf)
"""The defaults of a budget that gives `seconds` and no `queries`."""

_NAMED = {"default": Budget(), "paper": Budget(3, 64, 100, queries=1_000_000)}
_NAMED_BY_THE_CLOCK = {"default": BY_THE_CLOCK, "paper": Budget(3, 64, 100, 1.0, queries=math.inf)}


def budget_of(given: Any) -> Budget:
    if isinstance(given, str) and given in _NAMED:
        return _NAMED[given]
    names = vars(Budget())
    if not isinstance(given, Mapping) or not given.keys() <= names.keys():
        raise ValueError(
            f"unknown budget {given!r}: choose from {', '.join(_NAMED)}, "
            f"or give a dict with any of {', '.join(names)}"
        )
    for name, value in given.items():
        if (
            not isinstance(value, int | float if "seconds" in name else int)
            or isinstance(value, bool)
            or not value > 0
        ):
            kind = "a number" if "seconds" in name else "a whole number"
            raise ValueError(f"the budget's {name} must be {kind} above 0, not {value!r}")
    is_timed = "seconds" in given and "queries" not in given
    return replace(BY_THE_CLOCK if is_timed else Budget(), **given)


def as_once_stored(given: Any) -> Budget | None:
    """What a valid budget means in a search that was stored before budgets counted queries."""
    if isinstance(given, str):
        return _NAMED_BY_THE_CLOCK[given]
    return None if "queries" in given else replace(BY_THE_CLOCK, **given)
