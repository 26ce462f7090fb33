"""This module estimates by how much an accuracy is too high, from the records of its samples.

A *survivor* is a sample that the user's attack did not break. Our counter-attack is a short, strong
attack that has the budget for only some survivors: those with the lowest margins, and ever fewer of
the others. The overstatement therefore has a proved part, which counts the verified examples that
we hold, and an estimate with an interval for the survivors that we did not try.

`verdicts` calls this whenever an evaluation's records change. docs/verdicts.md derives the
interval, and benchmarks/verdicts.py checks it. Segmentation has `pixel_overstatement` instead.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import image_intervals
from .chance import SHARE_ROUNDING, Z_OF_95
from .data import Evaluation, Overstatement, SampleFields, weighted_mean
from .indicators import Indicator
from .same_samples import count_distinct_inputs, count_distinct_samples
from .thresholds import Thresholds

# On a random model, a smaller fall in the share of survived draws is noise.
CLEAR_GAIN = 0.25
# An example from another attack was not confirmed on further draws, so it must gain more.
_UNCONFIRMED_GAIN = 0.5
# These columns of the records can prove an overstatement, if they gain at least so much.
_LEAST_GAINS = {
    "best_point": CLEAR_GAIN,
    "counter_attack": CLEAR_GAIN,
    "repaired": _UNCONFIRMED_GAIN,
    "other_attacks": _UNCONFIRMED_GAIN,
}

# On a random model, a smaller fall in an image's pixel accuracy is noise.
CLEAR_PIXEL_GAIN = 0.01

# These findings name parts of a model that only a long attack gets past.
HARD_PARTS = frozenset({"hard-decision", "opaque-head", "saturated-scores"})
# Under these findings, it says little that our short attack has failed on a sample.
BLINDING = frozenset({"wrong-backward", "no-gradient", *HARD_PARTS})
BATCH_DEPENDENT = "batch-dependent"
INTERRUPTED = "interrupted"

# Of the samples that a long attack breaks, we assume that ours breaks at least this share where it
# tries.
_LEAST_POWER = 0.7
# A long attack breaks half of the samples that our screening leaves this many steps of eps from the
# boundary, and our short one breaks the second share of those. Both were measured on the
# development half of benchmarks/defences.py.
_EVEN_ODDS_STEPS = 0.09
_POWER_AFTER_SCREENING = 0.55
# Data sets have a few duplicates of their own, so this share of distinct samples counts as all.
_MOSTLY_DISTINCT = 0.9
# For the upper end, we assume that this closest share of the survivors are all equally hard.
_CLOSEST_SHARE = 0.25


class _Breakable(NamedTuple):
    """These are numbers of samples: how many we attacked, and how many would break."""

    attacked: int
    low: float
    estimate: float
    high: float


def wilson(share: float, samples: int, deviations: float = Z_OF_95) -> list[float]:
    """Return the two ends of a share's interval (Wilson, 1927), by default that of 95%."""
    weight = deviations**2 / samples
    half_width = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    low = (share + weight / 2 - half_width) / (1 + weight)
    high = (share + weight / 2 + half_width) / (1 + weight)
    return [min(1.0, max(0.0, end)) for end in (low, high)]


def distinct_samples(evaluation: Evaluation) -> int:
    """Return the number of samples, without the repeats if the program attacked them again."""
    distinct = count_distinct_samples(evaluation)
    if distinct < _MOSTLY_DISTINCT * evaluation.samples:
        return distinct
    return evaluation.samples


def sampling_interval(evaluation: Evaluation, accuracy: str) -> list[float] | None:
    """Return the interval of the accuracy of this name. A repeated sample counts once."""
    share = getattr(evaluation.accuracy, accuracy)
    samples = count_distinct_inputs(evaluation)
    if share is None or not samples:
        return None
    if evaluation.is_segmentation:
        records = evaluation.sample_records
        if accuracy not in records:
            return None
        return image_intervals.around(share, records, records[accuracy])
    return wilson(share, samples)


def gains(
    evaluation: Evaluation, columns: Sequence[str] = tuple(_LEAST_GAINS), over: str | None = None
) -> list[float]:
    """Return for each sample by how much a verified example in `columns` lowers its accuracy.

    That is 1 or 0 on a deterministic model, except in segmentation. The gain is over the column
    `over`, by default the accuracy that the program got.
    """
    records: Any = evaluation.sample_records
    if over is None:
        over = evaluation.received
    if over == "repaired":  # A repair began at the best points, and was scored on fresh draws.
        columns = [column for column in columns if column != "best_point"]
    baseline = records[over]
    largest = [0.0] * len(baseline)
    for column in columns:
        least_gain = _least_gain(evaluation, column)
        for row, share in enumerate(records.get(column, ())):
            if share is None:
                continue
            gain = baseline[row] - share
            if gain >= least_gain:
                largest[row] = max(largest[row], gain)
    return largest


def _least_gain(evaluation: Evaluation, column: str) -> float:
    if not evaluation.is_segmentation:
        return _LEAST_GAINS[column]
    if evaluation.random_model:
        return CLEAR_PIXEL_GAIN + SHARE_ROUNDING
    return 0.0


def mean_gain(evaluation: Evaluation, columns: Sequence[str] = tuple(_LEAST_GAINS)) -> float:
    """Return by how much the verified examples in `columns` lower the accuracy that was got."""
    return weighted_mean(evaluation.sample_records, gains(evaluation, columns))


def overstatement_of(evaluation: Evaluation) -> Overstatement | None:
    """Return the overstatement, or None if no attack of ours ran and no other example is known."""
    records: Any = evaluation.sample_records
    samples = evaluation.samples
    # Until the result is made, every figure is a number of samples.
    proved = sum(gains(evaluation))
    robust = sum(records[evaluation.received])
    if BATCH_DEPENDENT in evaluation.finding_codes and "repaired" in records:
        if evaluation.received == "repaired":
            return None
        # A repair's batch may mend some samples, and only what it gains in all is proved.
        proved = max(sum(gains(evaluation, ["counter_attack"])), robust - sum(records["repaired"]))
    if evaluation.received == "repaired":  # No attack of ours is stronger, so we estimate nothing.
        if not proved:
            return None
        share = proved / samples
        return Overstatement(share, share, [share, robust / samples], 0)
    if not proved and "counter_attack" not in records and "repaired" not in records:
        return None

    on_path = sum(gains(evaluation, ["best_point"]))  # The attack found these, and lost them.
    if evaluation.accuracy.repaired is not None:
        repaired = evaluation.accuracy.repaired * samples
        breakable = _by_repair(evaluation, max(0.0, robust - repaired), on_path)
    else:
        breakable = _by_counter_attack(evaluation, on_path)
        if INTERRUPTED in evaluation.finding_codes:  # The tried survivors stand for no others.
            breakable = _Breakable(breakable.attacked, proved, proved, robust)

    low = max(proved, breakable.low)
    estimate = min(robust, max(low, breakable.estimate))
    high = max(breakable.high, estimate, on_path + (proved - on_path) / _LEAST_POWER)
    if high > robust or is_blind(evaluation):
        high = robust
    interval = [low / samples, high / samples]
    return Overstatement(proved / samples, estimate / samples, interval, breakable.attacked)


def is_blind(evaluation: Evaluation) -> bool:
    """Return whether our attack's failure says nothing, so that any survivor might break."""
    if Indicator.UNSTABLE_PREDICTIONS.code in evaluation.triggered or evaluation.random_model:
        return True
    return not (BLINDING | {BATCH_DEPENDENT}).isdisjoint(evaluation.finding_codes)


def _survivors(evaluation: SampleFields) -> list[int]:
    records: Any = evaluation.sample_records
    return [row for row, share in enumerate(records["best_point"]) if share > 0.5]


def _by_repair(evaluation: Evaluation, broken: float, on_path: float) -> _Breakable:
    """A repair attacks every survivor, so the number that it has `broken` is the estimate."""
    low = broken
    if evaluation.random_model:
        two_standard_errors = math.sqrt(evaluation.samples / Thresholds.fresh_draws)
        low -= two_standard_errors
    events = round(max(0.0, broken - on_path) + 1)
    high = on_path + _interval_end([1.0] * events, Z_OF_95)
    return _Breakable(len(_survivors(evaluation)), low, broken, high)


def _by_counter_attack(evaluation: Evaluation, on_path: float) -> _Breakable:
    """Extrapolate from the survivors that the counter-attack tried to all of them.

    Where the attack's margins mislead, the counter-attack has screened some survivors with a few
    steps, and ranked them by their steps to the boundary. Those stand for the unscreened ones.
    """
    records: Any = evaluation.records
    survivors = _survivors(evaluation)
    is_screened = "steps_to_boundary" in records
    column = "clean_margin" if evaluation.minimum_norm else "margin"
    ranked = survivors
    if is_screened:
        column = "steps_to_boundary"
        ranked = [row for row in survivors if records[column][row] is not None]
    margins = records.get(column, [None] * evaluation.samples)
    ranked = sorted(ranked, key=lambda row: math.inf if margins[row] is None else margins[row])
    results = records.get("counter_attack", [None] * evaluation.samples)
    hits = [
        None if results[row] is None else records["best_point"][row] - results[row]
        for row in ranked
    ]
    if all(hit is None for hit in hits):
        return _Breakable(0, on_path, on_path, on_path + len(survivors))

    attacked, low, estimate, high = _among_ranked(hits)
    if is_screened and not evaluation.random_model:
        expected = sum(map(_chance_to_break, hits, (margins[row] for row in ranked)))
        estimate = max(estimate, expected)
        high = max(high, _interval_end([1.0] * round(expected + 1), Z_OF_95))
    scale = len(survivors) / len(ranked)
    low += math.floor(_interval_end([(scale - 1) * (hit or 0) for hit in hits], -Z_OF_95))
    return _Breakable(attacked, on_path + low, on_path + scale * estimate, on_path + scale * high)


def _among_ranked(results: Sequence[float | None]) -> _Breakable:
    """Return how many of some survivors our attack would break, given in order of their margins.

    A result is 1 if the survivor broke, 0 if it did not, and None if it was skipped. A skipped one
    is no harder to break than the next one that was tried, and no easier than the one before.
    """
    hits = []
    gaps = [0]  # Each gap counts the skipped survivors between two that were tried.
    for result in results:
        if result is None:
            gaps[-1] += 1
        else:
            hits.append(result)
            gaps.append(0)

    # A hit implies the skipped survivors just before it, and allows those just after it.
    skipped_before = gaps[:-1]
    skipped_after = [gaps[0] + gaps[1], *gaps[2:]]
    at_least = [hit * count for hit, count in zip(hits, skipped_before, strict=True)]
    at_most = [hit * (1 + count) for hit, count in zip(hits, skipped_after, strict=True)]
    low = sum(hits) + math.floor(_interval_end(at_least, -Z_OF_95))
    estimate = (sum(hits) + sum(at_least) + sum(at_most)) / 2

    # For the upper end, a hit stands for at least as many survivors as one try among the closest
    # does, and there may be one further hit that we just missed.
    closest = results[: math.ceil(_CLOSEST_SHARE * len(results))]
    per_try = len(closest) / max(1, sum(result is not None for result in closest))
    weights = [max(allowed, hit * per_try) for hit, allowed in zip(hits, at_most, strict=True)]
    high = _interval_end([*weights, per_try], Z_OF_95) / _LEAST_POWER
    return _Breakable(len(hits), low, estimate, high)


def _chance_to_break(hit: float | None, steps: float) -> float:
    """Return the chance that a long attack breaks a sample, which our screening left so far off.

    `hit` is 1 if our attack then broke it, 0 if it failed, and None if it did not try.
    """
    if hit:
        return hit
    if steps <= 0:  # The surrogate is fooled and the model is not, so its distance says nothing.
        return 0.0
    odds = (_EVEN_ODDS_STEPS / max(steps, _EVEN_ODDS_STEPS / 3)) ** 2
    if hit is not None:
        odds *= 1 - _POWER_AFTER_SCREENING
    return odds / (1 + odds)


def _interval_end(weights: Sequence[float], deviations: float) -> float:
    """Return an end of the interval of a weighted count of rare events (Fay and Feuer, 1997)."""
    total = sum(weights)
    if not total:
        return 0.0
    # This is Wilson and Hilferty's approximation of the gamma distribution's quantile.
    spread = math.sqrt(sum(weight**2 for weight in weights)) / (3 * total)
    return total * max(0.0, 1 - spread**2 + deviations * spread) ** 3
