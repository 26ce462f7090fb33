"""Limits how many rows our own checks may send to the model in one evaluation.

The probes of the indicators and the counter-attack share one budget. It is a share of the queries
that the user's attack has made, so that we never slow a run down much. It also has a floor, so that
a short attack can still be checked.
"""

from dataclasses import dataclass, field

from ..reporting import Thresholds


@dataclass
class QueryBudget:
    """Counts the rows that were sent so far, by what they were for."""

    thresholds: Thresholds
    attack: int = 0  # The user's attack sent these.
    scoring: int = 0  # We sent these to get the accuracies. They do not count against the limit.
    spent: int = 0  # We sent these for our checks.
    floor: int = field(init=False)
    is_shared: bool = False  # The other epochs of a training run draw on the same budget.

    def __post_init__(self) -> None:
        self.floor = self.thresholds.query_floor

    @property
    def limit(self) -> int:
        return max(self.floor, int(self.thresholds.query_share * self.attack))

    @property
    def left(self) -> int:
        return max(0, self.limit - self.spent)
