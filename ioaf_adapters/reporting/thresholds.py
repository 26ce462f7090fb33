"""Every threshold of the verdict. Needs no torch, so that options are checked at once."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    """The paper's values where it has them. benchmarks/calibration.py measures those of I2."""

    tolerance: float = 0.01  # the overstatement, as a share of the samples, that passes
    query_floor: int = 3000  # we may send the model this many rows per evaluation,
    query_share: float = 0.05  # or this share of the attack's own if that is more
    probe_samples: int = 10
    variability_draws: int = 100  # the paper's s
    variability_side: float = 1e-3  # r, as a share of the input range
    variability_limit: float = 0.1  # tau
    fidelity_step: float = 0.03  # as a share of eps
    fidelity_limit: float = 0.5
    convergence_window: int = 10  # k
    convergence_limit: float = 0.01  # mu
    convergence_share: float = 0.05  # of the unbroken samples
    fresh_draws: int = 16  # passes per accuracy on a random model, for any attack, ours too

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            whole = isinstance(getattr(Thresholds, name), int)
            if isinstance(value, bool) or not isinstance(value, int if whole else int | float):
                kind = "a whole number" if whole else "a number"
                raise TypeError(f"the threshold {name} must be {kind}, not {value!r}")
            least = 10 if name == "fresh_draws" else int(whole)
            if not least <= value < math.inf:
                raise ValueError(f"the threshold {name} must be {least} or more, not {value!r}")
        if self.tolerance >= 1:
            share = f"such as 0.01 for one point, not {self.tolerance!r}"
            raise ValueError(f"the threshold tolerance must be a share below 1, {share}")
