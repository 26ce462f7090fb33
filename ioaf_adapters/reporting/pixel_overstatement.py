"""This module estimates by how much a pixel accuracy is too high, from the records of its images.

An attack on a segmenter breaks no image as a whole, so a stronger attack gains some pixels on most
of them. Our counter-attack runs on an evenly spread subset of the images. Its mean gain on those
stands for the others, with the interval of `image_intervals`. A repair attacks every image, so its
gain needs no extrapolation. Every figure here is a share of all counted pixels.
"""

import math
from typing import Any, NamedTuple

from . import image_intervals
from .data import PIXELS, Evaluation, Overstatement, weighted_mean
from .overstatement import (
    BATCH_DEPENDENT,
    CLEAR_PIXEL_GAIN,
    INTERRUPTED,
    gains,
    is_blind,
    mean_gain,
)

# We assume that our attack gains at least this share of what a long one would.
_LEAST_POWER = 0.5


class _Gain(NamedTuple):
    """This is what our attack would gain over the best points, if it ran on every image."""

    attacked: int
    low: float
    estimate: float
    high: float


def is_measured(evaluation: Evaluation) -> bool:
    """Return whether an attack of ours was due, or we hold a stronger point than the program."""
    if mean_gain(evaluation):
        return True
    if evaluation.received == "repaired":
        return False
    return "counter_attack" in evaluation.records or "repaired" in evaluation.records


def overstatement_of(evaluation: Evaluation) -> Overstatement:
    """Return the overstatement of the pixel accuracy that the program got."""
    records: Any = evaluation.sample_records
    robust = weighted_mean(records, records[evaluation.received])
    proved = mean_gain(evaluation)
    if evaluation.received == "repaired":  # No attack of ours is stronger, so we estimate nothing.
        return Overstatement(proved, proved, [proved, robust], 0)

    on_path = mean_gain(evaluation, ["best_point"])  # The attack found these points, and lost them.
    if evaluation.accuracy.repaired is None:
        gain = _by_counter_attack(evaluation)
    else:
        in_all = max(0.0, robust - evaluation.accuracy.repaired)
        if BATCH_DEPENDENT in evaluation.finding_codes:  # A point holds only in its own batch.
            proved = in_all
        further = max(0.0, in_all - on_path)
        gain = _Gain(sum(map(bool, records[PIXELS])), 0.0, further, further)

    low = proved
    if not evaluation.random_model and gain.low:  # Noise would be extrapolated too.
        low = min(robust, max(proved, on_path + gain.low))
    estimate = min(robust, max(low, on_path + gain.estimate))
    high = max(estimate, on_path + max(gain.high, proved - on_path) / _LEAST_POWER)
    if high > robust or is_blind(evaluation):
        high = robust
    return Overstatement(proved, estimate, [low, high], gain.attacked)


def _by_counter_attack(evaluation: Evaluation) -> _Gain:
    """Extrapolate from the images that the counter-attack tried to the others."""
    records: Any = evaluation.records
    pixels = records[PIXELS]
    results = records.get("counter_attack", [None] * evaluation.samples)
    rows = [row for row, count in enumerate(pixels) if count]
    tried = [row for row in rows if results[row] is not None]
    if not tried:
        return _Gain(0, 0.0, 0.0, math.inf)
    by_image = gains(evaluation, ["counter_attack"], over="best_point")
    measured = weighted_mean(records, by_image)
    untried = len(rows) - len(tried)
    if not untried:
        return _Gain(len(tried), measured, measured, measured)
    if INTERRUPTED in evaluation.finding_codes:  # The tried images stand for no others.
        return _Gain(len(tried), measured, measured, math.inf)

    tried_share = sum(pixels[row] for row in tried) / sum(pixels)
    untried_share = 1 - tried_share
    mean = measured / tried_share
    of_tried = [
        None if result is None else gain for result, gain in zip(results, by_image, strict=True)
    ]
    # The mean of the untried images strays from that of all possible images too.
    spread = image_intervals.half_width(records, of_tried) * math.sqrt(1 + len(tried) / untried)
    # Gains are skewed, so the upper end allows for one further image with a large one.
    just_missed = max(CLEAR_PIXEL_GAIN, *by_image) / len(tried)
    return _Gain(
        attacked=len(tried),
        low=measured + untried_share * max(0.0, mean - spread),
        estimate=mean,
        high=measured + untried_share * (mean + spread + just_missed),
    )
