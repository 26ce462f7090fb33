"""Finds an attack whose steps lead away from its goal, as they do if a sign is flipped.

A sample's margin says how far it is from a success, so an attack should lower it. We raise the
alarm in two cases, in both of which Wilson's interval leaves no doubt that most margins rise:

- The results have raised nearly all margins of the samples that were no success to begin with.
- An untargeted attack has raised the accuracy. That is also what a targeted attack does if it is
  given the true labels, so the finding `targets-are-labels` is added.

The margins of a random model are not known, so nothing is found there.
"""

from dataclasses import dataclass

import numpy as np

from ..reporting import Finding
from .labels import TARGETS, is_surely_most
from .rule import Evidence, is_unseen

CODE = "wrong-direction"

# A loss that has no preferred direction, such as the divergence of TRADES, raises about half of the
# margins. A flipped sign raises nearly all of them.
_NEARLY_ALL = 0.8
# Noise that is clipped to the box may shift all margins a little. So where we saw no gradient, a
# margin has to rise by this share of itself.
_CLEAR_RISE = 0.02


@dataclass
class Direction:
    """Counts how the attack has changed the margins of one evaluation."""

    _is_targeted: bool = False
    # These count the samples that were no success before the attack, and those now farther away.
    _open: int = 0
    _led_away: int = 0
    # These count all samples of an untargeted attack.
    _measure: str | None = None  # Without classes, this names what the attack should lower.
    _samples: int = 0
    _margins_raised: int = 0
    _correct_before: int = 0
    _correct_after: int = 0

    def add(self, evidence: Evidence) -> None:
        """Add the margins before and after one call."""
        if evidence.random:
            return
        call = evidence.recording.call
        before = evidence.outcome.clean_margin
        after = evidence.outcome.returned_margin
        goal = evidence.recording.goal
        self._is_targeted = goal.targeted
        if not goal.is_classification:
            self._measure = "pixel accuracy" if goal.is_by_pixel else "margin"
        elif not self._is_targeted and not call.labels_predicted:
            self._samples += len(before)
            self._margins_raised += int(np.count_nonzero(after > before))
            self._correct_before += int(np.count_nonzero(before >= 0))
            self._correct_after += int(np.count_nonzero(after >= 0))
        if _should_lower_margins(evidence):
            # If a stated margin has the wrong sign itself, few samples are open to begin with.
            is_open = (before > 0) | (self._measure == "margin")
            saw_gradients = call.uses_gradients and not is_unseen(call)
            least_rise = 0 if saw_gradients else _CLEAR_RISE * np.abs(before)
            self._open += int(np.count_nonzero(is_open))
            self._led_away += int(np.count_nonzero(is_open & (after > before + least_rise)))

    def findings(self) -> list[Finding]:
        """Return the findings on an attack that goes the wrong way, or none."""
        has_gained = self._correct_after > self._correct_before
        if has_gained and is_surely_most(self._margins_raised, self._samples):
            message = (
                f"The attack raises the accuracy, from {self._correct_before} to "
                f"{self._correct_after} of {self._samples}. If it is in a targeted mode, its "
                "targets are the true labels: pass the classes that it is to reach, or switch the "
                "targeted mode off."
            )
            wrong_way = self._finding(self._margins_raised, self._samples)
            return [wrong_way, Finding(TARGETS, message, "invalid")]
        is_nearly_all = self._led_away >= _NEARLY_ALL * self._open
        if is_nearly_all and is_surely_most(self._led_away, self._open):
            return [self._finding(self._led_away, self._open)]
        return []

    def _finding(self, count: int, samples: int) -> Finding:
        if self._measure:
            suspects = "y and the margin's own sign" if self._measure == "margin" else "the masks"
            message = (
                f"The attack raises the {self._measure} of {count} of {samples} samples, which it "
                f"should lower. Check {suspects}, or flip the sign of its step or of its loss."
            )
        elif self._is_targeted:
            message = (
                f"The attack moves {count} of {samples} samples away from their targets. Flip the "
                "sign of its step or of its loss: a targeted attack must lower the cross-entropy "
                "with the targets. If it is meant to be untargeted, pass it the true labels."
            )
        else:
            message = (
                f"The attack makes the model surer of the label on {count} of {samples} samples. "
                "Flip the sign of its step or of its loss: an untargeted attack must raise the "
                "cross-entropy with the labels, and an optimiser lowers what it is given."
            )
        return Finding(CODE, message, "invalid")


def _should_lower_margins(evidence: Evidence) -> bool:
    """Return whether a sound attack of this kind would surely not raise most of the margins.

    An attack may not know of the target or the detector that decides success. A library's attack
    without gradients has no sign that a user could flip, and may be mere noise.
    """
    call = evidence.recording.call
    if evidence.target or evidence.recording.goal.reject is not None:
        return False
    return call.uses_gradients or call.stage is not None
