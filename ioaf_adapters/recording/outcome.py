"""Holds what one call of an attack has achieved on each sample, once its best points are chosen.

`Choice` makes an `Outcome`. The indicators and an evaluation's totals read it, and with `fix=True`
a patch writes its `Fix` into the library's result. A margin is below zero at a success.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from torch import Tensor

from ..core import is_broken


@dataclass(frozen=True)
class Fix:
    """Holds what a patch writes back: the best `points`, in the rows that are `changed`.

    `predicted` and `success` are what the library would derive from those points, shape (n,).
    """

    points: Tensor
    changed: Tensor
    predicted: Tensor
    success: Tensor


@dataclass(frozen=True)
class Spread:
    """Says how a random model's draws move one call's counts of surviving samples.

    `variances` are those of the mean counts, under the name of each accuracy. A single pass over
    the points that the program gets has at most the `pass_variance`, and one unlucky draw was seen
    to cost it at most `largest_loss` samples.

    `trial` has each best point's share of the passes on which it was chosen, shape (n,). Those are
    not the passes behind the accuracies, so it can choose among restarts without flattering one.
    """

    trial: np.ndarray
    variances: dict[str, float]
    pass_variance: float
    largest_loss: float


@dataclass(frozen=True)
class Outcome:
    """Arrays have shape (n,). The first four are 0 or 1, or shares of a random model's draws."""

    correct: np.ndarray
    broken_as_returned: np.ndarray
    broken_at_best: np.ndarray
    fools_attacked_model: np.ndarray  # This differs from `broken_as_returned` only with a target.
    fix: Fix
    margin: np.ndarray  # This is the best point's, or NaN for a minimum-norm attack.
    clean_margin: np.ndarray  # It is NaN on a random model.
    returned_margin: np.ndarray
    # These samples were never attacked, and may have been misclassified at another batch size.
    borderline: np.ndarray
    returned_scores: Tensor  # These are the attacked model's, shape (n, classes).
    distance: np.ndarray  # This is the best point's.
    is_feasible: bool  # All inputs and all returned points are feasible.
    unscored: int  # So many finite inputs or returned points got NaN or infinity for scores.
    # In a multi-label task, this flags the tags that are right, under the name of each accuracy.
    tags: dict[str, np.ndarray] = field(default_factory=dict)
    # In a segmentation, these are `Segmentation.counts`, under the name of each accuracy.
    pixels: dict[str, np.ndarray] = field(default_factory=dict)
    spread: Spread | None = None  # A random model has one.

    @cached_property
    def unbroken(self) -> np.ndarray:
        """This flags the samples whose best point is a success on at most half of the draws."""
        return ~is_broken(1 - self.broken_at_best)

    def pixel_accuracies(self, name: str) -> np.ndarray:
        """Return each image's pixel accuracy at the points of the accuracy with this name."""
        labelled, right, _ = self.pixels[name].sum(2).T
        return np.divide(right, labelled.clip(min=1))

    @cached_property
    def robust(self) -> np.ndarray:
        """This flags the samples that make up the claimed accuracy."""
        return self.unbroken & (self.correct > 0.5)
