"""How much work the costly sanity checks do, by default and with `thorough=True`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CheckEffort:
    """The sizes of the checks in sanity.py, and of the gradient-free attacks in black_box.py.

    samples: how many of the unbroken samples are attacked, the closest misses first. None is all.
    square: the queries of the Square attack, for each sample.
    spsa: SPSA's iterations, and the samples for each of them.
    hop_skip_jump: HopSkipJump's iterations, and the most queries for each of them.
    random_points: the random points that are drawn around each sample.
    planted: the samples that take the binarization test.
    stops_early: whether samples that are plainly far from breaking are spared the longest run.
    """

    samples: int | None
    square: int
    spsa: tuple[int, int]
    hop_skip_jump: tuple[int, int]
    random_points: int
    planted: int = 20
    stops_early: bool = True


QUICK = CheckEffort(
    samples=40, square=1000, spsa=(20, 16), hop_skip_jump=(5, 40), random_points=500
)
THOROUGH = CheckEffort(
    samples=None,
    square=5000,
    spsa=(100, 128),
    hop_skip_jump=(64, 1000),
    random_points=200_000,
    planted=100,
    stops_early=False,
)
