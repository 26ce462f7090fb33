"""Labels that do not fit the model, and attacks that help it. Both show over a whole evaluation."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core import Goal
from ..reporting import Finding
from ..reporting.overstatement import wilson

MISMATCH, TARGETS = "labels-mismatch", "targets-are-labels"

# One-sided normal quantiles: of 99% to be better than chance, and of 99.9% to raise an alarm.
_BETTER, _SURE = 2.33, 3.1
_FEW_SAMPLES = 4  # of fewer, all may be misclassified by chance
_MOST_CHANCE = 0.85  # of being at one's target already, where most samples have the same

_CAUSES = (
    "Check the order of the classes, that no targets were passed as labels, that the weights were "
    "loaded, and the preprocessing."
)


def _interval(count: float, of: int, deviations: float) -> list[float]:
    return wilson(count / of, of, deviations)


@dataclass
class LabelCounts:
    """`correct` samples are, under a targeted goal, those that are not in their target class."""

    samples: int = 0
    correct: float = 0
    _chance: float = 0
    _guesses: int = 0  # labels, or single tags
    _right_guesses: float = 0
    _targets: Counter[int | str] = field(default_factory=Counter)
    _moved: Counter[str] = field(default_factory=Counter)

    def add(
        self, goal: Goal, width: int, correct: np.ndarray, wrong: np.ndarray, tags: Any = None
    ) -> None:
        """For a model of so many outputs. A rejected input is neither `correct` nor `wrong`.

        `tags` flags the correct ones, shape (n, tags).
        """
        self.samples, self.correct = (
            self.samples + len(correct),
            self.correct + float(correct.sum()),
        )
        if goal.targeted:
            self._targets.update(goal.names)
        elif tags is not None or not goal.has_tags:
            self._chance = 1 / (2 if goal.has_tags else 1 + goal.rival_count(width))
            self._guesses += round(float((correct + wrong).sum())) if tags is None else tags.size
            self._right_guesses += float((correct if tags is None else tags).sum())

    def add_margins(self, clean: np.ndarray, returned: np.ndarray) -> None:
        """Of an untargeted attack on a deterministic model."""
        self._moved["all"] += len(clean)
        self._moved["rose"] += int((returned > clean).sum())
        self._moved["gained"] += int((returned >= 0).sum() - (clean >= 0).sum())

    def finding(self) -> Finding | None:
        return self._at_targets() if self._targets else self._at_chance()

    def _at_targets(self) -> Finding | None:
        there, samples = self.samples - self.correct, self.samples
        chance = sum((count / samples) ** 2 for count in self._targets.values())
        if 2 * there <= samples or _interval(there, samples, _SURE)[0] <= min(chance, _MOST_CHANCE):
            return None
        message = (
            f"{there:.0f} of {samples} inputs are in their target class before the attack, so the "
            "targets seem to be the true labels, and the attack helps the model. Pass the classes "
            "that it is to reach, or switch the targeted mode off."
        )
        return Finding(TARGETS, message, "invalid")

    def _at_chance(self) -> Finding | None:
        right, guesses, chance = self._right_guesses, self._guesses, self._chance
        if not guesses or _interval(right, guesses, _BETTER)[0] > chance:
            return None
        if _interval(right, guesses, _SURE)[1] >= (1 + chance) / 2:  # too few to tell
            return None
        what = "inputs are classified" if guesses <= self.samples else "tags are predicted"
        message = (
            f"{right:.0f} of {guesses} {what} correctly before the attack, which is no better than "
            f"chance ({chance:.1%}). {_CAUSES}"
        )
        return Finding(MISMATCH, message, "invalid")

    def raised_accuracy(self) -> Finding | None:
        moved, gained = self._moved["all"], self._moved["gained"]
        if gained <= 0 or _interval(self._moved["rose"], moved, _SURE)[0] <= 0.5:
            return None
        message = (
            f"The attack raises the accuracy, from {self.correct:.0f} to "
            f"{self.correct + gained:.0f} of {self.samples}, and makes the model surer of "
            f"{self._moved['rose']} samples. It moves towards the labels: check the sign of its "
            "step and loss, and its targeted mode."
        )
        return Finding(TARGETS, message, "invalid")

    def unattacked(self) -> Finding | None:
        """An attack that had no correct sample to work on has shown nothing."""
        if self.samples < _FEW_SAMPLES or self.correct:
            return None
        message = (
            f"0 of {self.samples} inputs are classified correctly, so the attack had nothing to do."
        )
        return Finding(MISMATCH, f"{message} {_CAUSES}", "not_checked")
