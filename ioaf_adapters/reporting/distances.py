"""This module reads a robustness curve from the records of a minimum-norm attack.

Such an attack finds each sample's nearest adversarial example. The accuracy at any eps is then the
share of samples whose example lies further away. That holds for `robustness_curve`, and for a
watched attack such as DDN, whose curve is that of the best points on its path.
"""

import bisect
import math
import statistics
from collections.abc import Iterator
from typing import Any

from . import names
from .answer import counted
from .data import Evaluation
from .names import GREY_LEVELS

_QUOTED_RADII = 4
# Papers give a smaller Linf distance between images as a fraction of 255, and a larger one, such
# as MNIST's, as a decimal.
_LARGEST_IN_GREY_LEVELS = 0.1


def has_distances(evaluation: Evaluation) -> bool:
    """Return whether the evaluation's records make a robustness curve."""
    if evaluation.is_segmentation or evaluation.verdict == "invalid" or not evaluation.norm:
        return False
    return evaluation.minimum_norm and bool(evaluation.sample_records.get("distance"))


class Distances:
    """These are the distances from an evaluation's samples to their nearest known examples.

    A misclassified sample has the distance 0, and one that was never broken an infinite one.
    """

    def __init__(self, evaluation: Evaluation) -> None:
        self._evaluation = evaluation
        self._sorted = sorted(_distance_of_each_sample(evaluation))
        self._of_correct = [distance for distance in self._sorted if distance > 0]
        self._of_broken = [distance for distance in self._of_correct if distance < math.inf]

    def accuracy(self, eps: float) -> float:
        """Return the share of samples that have no known example within eps."""
        samples = len(self._sorted)
        return (samples - bisect.bisect(self._sorted, eps)) / samples

    def corners(self) -> list[tuple[float, float]]:
        """Return the accuracy at 0, at each distance where it falls, and at the attack's eps."""
        radii = {0.0, *self._of_broken, self._evaluation.eps or 0.0}
        return [(radius, self.accuracy(radius)) for radius in sorted(radii)]

    @property
    def is_in_grey_levels(self) -> bool:
        """Whether a paper would give these distances as fractions of 255."""
        evaluation = self._evaluation
        if evaluation.norm != "Linf" or evaluation.bounds != [0, 1] or not self._of_broken:
            return False
        if evaluation.eps:
            return names.is_in_grey_levels(evaluation.eps)
        return statistics.median(self._of_broken) < _LARGEST_IN_GREY_LEVELS

    def _in_words(self, distance: float) -> str:
        """Return a distance as a decimal, or as a fraction of 255."""
        if self.is_in_grey_levels:
            return f"{distance * GREY_LEVELS:.3g}/{GREY_LEVELS}"
        return f"{distance:.4g}"

    def _round_radii(self) -> list[float]:
        """Return a few round values of eps around the median distance of the broken samples."""
        if not self._of_broken:
            return []
        median = statistics.median(self._of_broken)
        if self.is_in_grey_levels:
            nearest_power = round(math.log2(median * GREY_LEVELS))
            powers = range(nearest_power - 4, nearest_power + 3)
            radii = [2.0**power / GREY_LEVELS for power in powers]
        else:
            decade = math.floor(math.log10(median))
            powers = range(decade - 2, decade + 2)
            radii = [float(f"{digit}e{power}") for power in powers for digit in (1, 2, 5)]
        if self._evaluation.norm == "L0":
            radii = [radius for radius in radii if radius >= 1]
        nearest_first = sorted(radii, key=lambda radius: abs(radius - median) / (radius + median))
        return sorted(nearest_first[:_QUOTED_RADII])

    def on_median(self) -> str:
        """Return a sentence on the median distance, and on the samples that were never broken."""
        if not self._of_correct:
            return "No sample is classified correctly, so every distance is 0."
        correct = counted(len(self._of_correct), "correctly classified sample")
        unbroken = len(self._of_correct) - len(self._of_broken)
        median = statistics.median(self._of_correct)
        if median == math.inf:
            return (
                f"No adversarial example was found for {unbroken:,} of the {correct}, so their "
                "median distance is unknown."
            )
        sentence = (
            f"The median {self._evaluation.norm} distance to the nearest adversarial example found "
            f"is {self._in_words(median)}, over {correct}"
        )
        if unbroken:
            return f"{sentence}, of which {unbroken:,} could not be broken."
        return f"{sentence}."

    def summary(self) -> str:
        """Return the sentence on the median, and any on the accuracies."""
        return " ".join([self.on_median(), *self.on_accuracies()])

    def on_accuracies(self) -> Iterator[str]:
        """Yield a sentence on the accuracy at a few round radii, unless the attack has its eps."""
        if self._evaluation.eps is not None:
            return
        phrases = [
            f"{self.accuracy(radius):.1%} at eps={self._in_words(radius)}"
            for radius in self._round_radii()
        ]
        if phrases:
            yield f"With these examples, the robust accuracy is at most {names.listed(phrases)}."


def _distance_of_each_sample(evaluation: Evaluation) -> Iterator[float]:
    """A watched attack also stores the distance of a point that failed, which is often 0."""
    records: Any = evaluation.sample_records
    # A rejected input is not correct, and yet robust until it has an example that is accepted.
    is_wrong_unless_correct = "clean" in records and evaluation.reject is None
    for row, distance in enumerate(records["distance"]):
        if is_wrong_unless_correct and records["clean"][row] <= 0.5:
            yield 0.0
        elif distance is None or ("best_point" in records and records["best_point"][row] > 0.5):
            yield math.inf
        else:
            yield distance
