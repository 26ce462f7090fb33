"""Finds labels that do not fit the model, and targets that are the true labels.

Neither shows in one batch, so each call of an evaluation is added to one `LabelCounts`. We raise an
alarm only where Wilson's confidence interval leaves no doubt:

- The clean accuracy is no better than chance, so the labels or the preprocessing are wrong.
- Most inputs of a targeted attack are in their target class already, so the targets are the labels.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ..core import Goal
from ..reporting import Finding
from ..reporting.overstatement import wilson

MISMATCH = "labels-mismatch"
TARGETS = "targets-are-labels"

# These are one-sided normal quantiles: 99% to be better than chance, and 99.9% to raise an alarm.
_Z_BETTER = 2.33
_Z_ALARM = 3.1
_FEW_SAMPLES = 4  # Of fewer samples, all may be misclassified by chance.
# Where most samples have the same target, the chance of being there already counts as at most this.
_MOST_CHANCE = 0.85

_CAUSES = (
    "Check the order of the classes, that the weights were loaded, and the preprocessing. If these "
    "labels are targets, the attack must step towards them, as in a targeted mode."
)


def _lower_limit(count: float, total: int, z: float) -> float:
    return wilson(count / total, total, z)[0]


def _upper_limit(count: float, total: int, z: float) -> float:
    return wilson(count / total, total, z)[1]


def is_surely_most(count: int, total: int) -> bool:
    """Return whether so many of `total` samples leave no doubt that they stand for over half."""
    return total > 0 and _lower_limit(count, total, _Z_ALARM) > 0.5


@dataclass
class LabelCounts:
    """Counts how the labels of one evaluation agree with the model.

    Under a targeted goal, the `correct` samples are those that are not in their target class.
    """

    samples: int = 0
    correct: float = 0
    # A guess is the model's prediction of one label, or of one tag in a multi-label task.
    _guesses: int = 0
    _right_guesses: float = 0
    _chance: float = 0
    _has_margin: bool = False  # The user's margin says which samples are correct.
    _targets: Counter[int | str] = field(default_factory=Counter)

    def add(
        self,
        goal: Goal,
        width: int,
        correct: np.ndarray,
        wrong: np.ndarray,
        tags: np.ndarray | None = None,
    ) -> None:
        """Add the clean inputs of one call, on a model with `width` outputs.

        A rejected input is neither `correct` nor `wrong`. In a multi-label task, `tags` flags the
        tags that are predicted correctly, shape (n, tags).
        """
        self.samples += len(correct)
        self.correct += float(correct.sum())
        if goal.targeted:
            self._targets.update(goal.names)
        elif tags is not None:
            self._chance = goal.chance(width)
            self._guesses += tags.size
            self._right_guesses += float(tags.sum())
        elif not goal.is_classification:
            self._has_margin = not goal.is_by_pixel
        elif not goal.has_tags:
            self._chance = goal.chance(width)
            self._guesses += round(float((correct + wrong).sum()))
            self._right_guesses += float(correct.sum())

    def finding(self) -> Finding | None:
        """Return a finding if the labels, or the targets, do not suit the clean inputs."""
        if self._targets:
            return self._already_at_targets()
        if self._has_margin and self.samples >= _FEW_SAMPLES and not self.correct:
            message = (
                f"The margin is below zero on all {self.samples} inputs before the attack, so the "
                "attack had nothing to do. The margin must be above zero where the model is right: "
                "check its sign, its threshold and y."
            )
            return Finding(MISMATCH, message, "not_checked")
        return self._no_better_than_chance()

    def _already_at_targets(self) -> Finding | None:
        at_target = self.samples - self.correct
        if 2 * at_target <= self.samples:
            return None
        chance = sum((count / self.samples) ** 2 for count in self._targets.values())
        if _lower_limit(at_target, self.samples, _Z_ALARM) <= min(chance, _MOST_CHANCE):
            return None
        message = (
            f"{at_target:.0f} of {self.samples} inputs are in their target class before the "
            "attack, so the targets seem to be the true labels, and the attack helps the model. "
            "Pass the classes that it is to reach, or switch the targeted mode off."
        )
        return Finding(TARGETS, message, "invalid")

    def _no_better_than_chance(self) -> Finding | None:
        right = self._right_guesses
        guesses = self._guesses
        if not guesses or _lower_limit(right, guesses, _Z_BETTER) > self._chance:
            return None
        if _upper_limit(right, guesses, _Z_ALARM) >= (1 + self._chance) / 2:
            return None  # There are too few samples to tell.
        what = "inputs are classified" if guesses <= self.samples else "tags are predicted"
        message = (
            f"{right:.0f} of {guesses} {what} correctly before the attack, which is no better than "
            f"chance ({self._chance:.1%}). {_CAUSES}"
        )
        return Finding(MISMATCH, message, "invalid")

    def unattacked(self) -> Finding | None:
        """Return a finding if no sample was correct, since the attack has then shown nothing."""
        if self.samples < _FEW_SAMPLES or self.correct or self._has_margin:
            return None
        message = (
            f"0 of {self.samples} inputs are classified correctly, so the attack had nothing to do."
        )
        return Finding(MISMATCH, f"{message} {_CAUSES}", "not_checked")
