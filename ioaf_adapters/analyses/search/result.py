"""The result of a search, which holds the attack that was found and the points that it gave."""

from dataclasses import dataclass
from typing import Any

from ...reporting.extras import under
from .attack import AdaptiveAttack, Attacked


@dataclass(frozen=True, repr=False)
class Searched(Attacked):
    """The result of a search.

    Attributes:
        attack: The attack that was found, which can be saved and run on other samples.
        held_out_accuracy: Its robust accuracy on the samples that the search did not see, or None
            if there were too few to hold any out, or no time was left to attack them.
        trials: The result of each candidate that was tried.
        by_trials: How many samples a trial broke and the `attack` did not.
        queries: The model queries that were made in all.
        passes: The batches that held those queries.
        cut_short: Whether `seconds` ran out, so that the accuracy may be too high.
    """

    attack: AdaptiveAttack
    held_out_accuracy: float | None
    trials: list[dict[str, Any]]
    by_trials: int = 0
    queries: int = 0
    passes: int = 0
    cut_short: bool = False

    def __str__(self) -> str:
        held_out = ""
        if self.held_out_accuracy is not None:
            held_out = f" ({self.held_out_accuracy:.1%} held out)"
        description = str(self.attack)
        if self.report.evaluations and self.report.evaluations[0].search:
            description = self.report.evaluations[0].search.attack
        return f"{self.robust_accuracy:.1%} robust accuracy{held_out} {under(description)}"
