"""How far an accuracy is too high, from the records of its samples. docs/verdicts.md derives it."""

import math
from collections.abc import Sequence
from typing import Any

from .data import Evaluation, Overstatement
from .indicators import Indicator
from .thresholds import Thresholds

# On a random model, a smaller gain in the share of draws is noise. That of an example from
# elsewhere was not confirmed on further draws, so it must be larger.
CLEAR_GAIN, _UNCONFIRMED_GAIN = 0.25, 0.5
_PROOFS = {
    "best_point": CLEAR_GAIN,
    "counter_attack": CLEAR_GAIN,
    "repaired": _UNCONFIRMED_GAIN,
    "other_attacks": _UNCONFIRMED_GAIN,
}
# Findings under which our own attack is as blind as the user's.
BLINDING = frozenset({"wrong-backward", "no-gradient"})

_Z = 1.96  # two-sided, 95%
# Of the samples that a long attack breaks, ours is taken to break this share or more where it
# tries. benchmarks/verdicts.py checks the intervals that follow.
_LEAST_POWER = 0.7
_MOSTLY_DISTINCT = 0.9  # data sets have a few duplicates of their own
_NEAR = 0.25  # for the upper end, this closest share of the survivors is taken to be all alike


def wilson(share: float, samples: int, deviations: float = _Z) -> list[float]:
    """The interval of a share (Wilson, 1927), by default that of 95%."""
    weight = deviations**2 / samples
    half = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return [min(1.0, max(0.0, (share + weight / 2 + it) / (1 + weight))) for it in (-half, half)]


def distinct_samples(evaluation: Evaluation) -> int:
    """Fewer than its `samples` if the program attacked the same ones again."""
    distinct = len(set(evaluation.sample_keys)) if evaluation.sample_records else evaluation.samples
    return distinct if distinct < _MOSTLY_DISTINCT * evaluation.samples else evaluation.samples


def sampling_interval(evaluation: Evaluation, accuracy: str) -> list[float] | None:
    """A sample that was attacked several times counts once."""
    share, records = getattr(evaluation.accuracy, accuracy), evaluation.sample_records
    samples = len(set(records["id"])) if records else evaluation.samples
    return wilson(share, samples) if share is not None and samples else None


def gains(
    evaluation: Evaluation, columns: Sequence[str] = tuple(_PROOFS), over: str | None = None
) -> list[float]:
    """For each sample, by how much a verified example beats what the program got, or `over`."""
    records: Any = evaluation.sample_records
    received = records[over := over or evaluation.received]
    if over == "repaired":  # which began at the best points, and was scored on fresh draws
        columns = [each for each in columns if each != "best_point"]
    found = [0.0] * len(received)
    for column in columns:
        for row, share in enumerate(records.get(column, ())):
            if share is not None and (gain := received[row] - share) >= _PROOFS[column]:
                found[row] = max(found[row], gain)
    return found


def overstatement_of(evaluation: Evaluation) -> Overstatement | None:
    """None where no attack of ours ran and no other example is known."""
    records: Any = evaluation.sample_records
    proved, accuracy = sum(gains(evaluation)), sum(records[evaluation.received])
    if evaluation.received == "repaired":  # no attack of ours is stronger
        share, whole = proved / evaluation.samples, accuracy / evaluation.samples
        return Overstatement(share, share, [share, whole], 0) if proved else None
    if not proved and not records.keys() & {"counter_attack", "repaired"}:
        return None
    on_path = sum(gains(evaluation, ["best_point"]))
    if evaluation.accuracy.repaired is not None:
        attacked = sum(share > 0.5 for share in records["best_point"])
        found = max(0.0, accuracy - evaluation.accuracy.repaired * evaluation.samples)
        noise = math.sqrt(evaluation.samples / Thresholds.fresh_draws)  # two standard errors
        low, estimate = found - noise * bool(evaluation.random_model), found
        high = on_path + _quantile([1.0] * round(max(0.0, found - on_path) + 1), _Z)
    else:
        attacked, *counts = _extrapolated(evaluation)
        low, estimate, high = (on_path + each for each in counts)
    if _is_blind(evaluation):
        high = accuracy
    low = max(proved, low)
    estimate = min(accuracy, max(low, estimate))
    high = min(accuracy, max(high, estimate, on_path + (proved - on_path) / _LEAST_POWER))
    proved, estimate, low, high = (it / evaluation.samples for it in (proved, estimate, low, high))
    return Overstatement(proved, estimate, [low, high], attacked)


def _is_blind(evaluation: Evaluation) -> bool:
    unstable = Indicator.UNSTABLE_PREDICTIONS.code in evaluation.triggered
    blinded = any(each.code in BLINDING for each in evaluation.findings)
    return unstable or blinded or bool(evaluation.random_model)


def _extrapolated(evaluation: Evaluation) -> tuple[int, float, float, float]:
    """The samples attacked, and the lower end, estimate and upper end of those that would break.

    A survivor that we did not attack is no harder to break than the next attacked one by margin,
    and no easier than the one before.
    """
    records: Any = evaluation.records
    unknown = [None] * evaluation.samples
    results = records.get("counter_attack", unknown)
    margins = records.get("clean_margin" if evaluation.minimum_norm else "margin", unknown)
    survivors = [row for row, share in enumerate(records["best_point"]) if share > 0.5]
    survivors.sort(key=lambda row: math.inf if margins[row] is None else margins[row])
    hits, gaps = [], [0]  # a gap counts the survivors between two attacked ones
    for row in survivors:
        if results[row] is None:
            gaps[-1] += 1
        else:
            hits.append(records["best_point"][row] - results[row])
            gaps.append(0)
    if not hits:
        return 0, 0, 0, len(survivors)
    closer, farther = gaps[:-1], [gaps[0] + gaps[1], *gaps[2:]]
    at_least = [hit * count for hit, count in zip(hits, closer, strict=True)]
    at_most = [hit * (1 + count) for hit, count in zip(hits, farther, strict=True)]
    near = survivors[: math.ceil(_NEAR * len(survivors))]
    weight = len(near) / max(1, sum(results[row] is not None for row in near))
    low = sum(hits) + math.floor(_quantile(at_least, -_Z))
    weights = [max(each, hit * weight) for hit, each in zip(hits, at_most, strict=True)]
    high = _quantile([*weights, weight], _Z) / _LEAST_POWER
    return len(hits), low, (sum(hits) + sum(at_least) + sum(at_most)) / 2, high


def _quantile(weights: Sequence[float], deviations: float) -> float:
    """An end of the interval of a weighted count of rare events (Fay and Feuer, 1997)."""
    if not (total := sum(weights)):
        return 0.0
    spread = math.sqrt(sum(each**2 for each in weights)) / (3 * total)
    return total * max(0.0, 1 - spread**2 + deviations * spread) ** 3  # Wilson and Hilferty's
