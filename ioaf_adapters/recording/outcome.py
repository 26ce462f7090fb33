"""What a call has achieved on each sample, once its best points are chosen."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class Fix:
    """What a patch writes back: `points` where `changed`, and what the library derives, (n,)."""

    points: Tensor
    changed: Tensor
    predicted: Tensor
    success: Tensor


@dataclass(frozen=True)
class Outcome:
    """Arrays have shape (n,). The first four are 0 or 1, or shares of a random model's draws."""

    correct: np.ndarray
    broken_as_returned: np.ndarray
    broken_at_best: np.ndarray
    fools_attacked_model: np.ndarray
    fix: Fix
    margin: np.ndarray  # at the best point; NaN for a minimum-norm attack
    clean_margin: np.ndarray  # NaN on a random model
    returned_margin: np.ndarray
    borderline: np.ndarray  # never attacked, and misclassified at another batch size perhaps
    returned_scores: Tensor  # the attacked model's, shape (n, classes)
    distance: np.ndarray  # of the best point
    is_feasible: bool  # whether all inputs and all returned points are
    unscored: int  # finite inputs or returned points on which the scores are NaN or infinite
    tags: dict[str, np.ndarray] = field(default_factory=dict)  # that are the labels', by accuracy

    @cached_property
    def unbroken(self) -> np.ndarray:
        return self.broken_at_best <= 0.5

    @cached_property
    def robust(self) -> np.ndarray:
        """The samples that make up the claimed accuracy."""
        return self.unbroken & (self.correct > 0.5)
