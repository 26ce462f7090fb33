"""How much work the costly checks do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    samples: int | None  # of the survivors, the closest misses
    square: int
    spsa: tuple[int, int]  # iterations, and samples for each
    hop_skip_jump: tuple[int, int]  # iterations, and queries for each
    random_points: int
    planted: int = 20  # samples of the binarization test


QUICK = Effort(40, 1000, (20, 16), (5, 40), 500)
THOROUGH = Effort(None, 5000, (100, 128), (64, 1000), 200_000, 100)
