"""Limits how many queries and passes our own checks may make in one evaluation.

The probes of the indicators and the counter-attack share one budget. It is a share of what the
user's attack has cost, so that we never slow a run down much. It also has a floor, so that a short
attack can still be checked. The thresholds state both for the queries, and the passes follow them.

The passes suffice for a model whose own gradient works. To show that a gradient fails takes a rerun
of the user's whole attack, and to get past that takes trials of several surrogates, one after
another. So the floor of the passes is raised once there is a sign of such a model.
"""

from dataclasses import dataclass, field

from ..core import Cost
from ..reporting import Thresholds

_PASS_FLOOR = 80
_PASS_SHARE = 0.5
_RAISED_PASS_FLOOR = 320
_RAISED_PASS_SHARE = 5


@dataclass
class QueryBudget:
    """Holds the cost so far, by what it was for."""

    thresholds: Thresholds
    attack: Cost = field(default_factory=Cost)  # This is the user's attack's.
    scoring: Cost = field(default_factory=Cost)  # The accuracies took this, outside the limit.
    spent: Cost = field(default_factory=Cost)  # Our checks took this.
    query_floor: int = field(init=False)
    is_shared: bool = False  # The other epochs of a training run draw on the same budget.
    is_raised: bool = False  # The higher limit on passes applies.

    def __post_init__(self) -> None:
        self.query_floor = self.thresholds.query_floor

    @property
    def floor(self) -> Cost:
        """This is the limit for a short attack."""
        return self._floor(is_raised=self.is_raised)

    @property
    def limit(self) -> Cost:
        return self._limit(is_raised=self.is_raised)

    @property
    def left(self) -> Cost:
        return (self.limit - self.spent).at_least(Cost())

    @property
    def raised_limit(self) -> Cost:
        """This is the limit for a test that takes long only where the gradient fails."""
        return self._limit(is_raised=True)

    def _floor(self, *, is_raised: bool) -> Cost:
        passes = _RAISED_PASS_FLOOR if is_raised else _PASS_FLOOR
        growth = max(1, self.query_floor / Thresholds.query_floor)
        return Cost(self.query_floor, int(growth * passes))

    def _limit(self, *, is_raised: bool) -> Cost:
        query_share = self.thresholds.query_share
        pass_share = _RAISED_PASS_SHARE if is_raised else _PASS_SHARE
        pass_share *= query_share / Thresholds.query_share
        share = Cost(int(query_share * self.attack.queries), int(pass_share * self.attack.passes))
        return self._floor(is_raised=is_raised).at_least(share)

    @property
    def ours(self) -> Cost:
        """This is all that we have sent to the model."""
        return self.scoring + self.spent
