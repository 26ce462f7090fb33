"""How many rows we may send to the model in one evaluation."""

from dataclasses import dataclass

from ..reporting import Thresholds


@dataclass
class Budget:
    """Rows so far: the `attack`'s own, those that gave the accuracies, and our `spent` others."""

    thresholds: Thresholds
    attack: int = 0
    scoring: int = 0
    spent: int = 0

    @property
    def limit(self) -> int:
        return max(self.thresholds.query_floor, int(self.thresholds.query_share * self.attack))

    @property
    def left(self) -> int:
        return max(0, self.limit - self.spent)
