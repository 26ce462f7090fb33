"""How many rows we may send to the model in one evaluation."""

from dataclasses import dataclass, field

from ..reporting import Thresholds


@dataclass
class Budget:
    """Rows so far: the `attack`'s own, those that gave the accuracies, and our `spent` others."""

    thresholds: Thresholds
    attack: int = 0
    scoring: int = 0
    spent: int = 0
    floor: int = field(init=False)
    is_shared: bool = False  # with the other epochs of a training run

    def __post_init__(self) -> None:
        self.floor = self.thresholds.query_floor

    @property
    def limit(self) -> int:
        return max(self.floor, int(self.thresholds.query_share * self.attack))

    @property
    def left(self) -> int:
        return max(0, self.limit - self.spent)
