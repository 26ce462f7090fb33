"""Limits how many queries and passes our own checks may make in one evaluation.

The probes of the indicators and the counter-attack share one budget. It is a share of what the
user's attack has cost, so that we never slow a run down much. It also has a floor, so that a short
attack can still be checked.
"""

from dataclasses import dataclass, field

from ..core import Cost
from ..reporting import Thresholds


@dataclass
class QueryBudget:
    """Holds the cost so far, by what it was for."""

    thresholds: Thresholds
    attack: Cost = field(default_factory=Cost)  # This is the user's attack's.
    scoring: Cost = field(default_factory=Cost)  # The accuracies took this, outside the limit.
    spent: Cost = field(default_factory=Cost)  # Our checks took this.
    floor: Cost = field(init=False)
    is_shared: bool = False  # The other epochs of a training run draw on the same budget.

    def __post_init__(self) -> None:
        self.floor = Cost(self.thresholds.query_floor, 80)

    @property
    def limit(self) -> Cost:
        queries = int(self.thresholds.query_share * self.attack.queries)
        passes = int(0.5 * self.attack.passes)
        return self.floor.at_least(Cost(queries, passes))

    @property
    def left(self) -> Cost:
        return (self.limit - self.spent).at_least(Cost())

    @property
    def ours(self) -> Cost:
        """This is all that we have sent to the model."""
        return self.scoring + self.spent
