"""This module compares the evaluations of one model, in one norm, on the same samples.

It gives the worst case over their attacks. It also flags an attack whose accuracy rises with eps,
which cannot be right, since a larger ball holds the smaller one. `Report` uses both.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean
from typing import Any

from . import terms
from .chance import BEYOND_CHANCE, SHARE_ROUNDING, standard_error
from .data import AttackFields, Evaluation, Finding, SampleFields, ThreatFields
from .lucky_draws import SINGLE_PASS
from .names import distance
from .overstatement import BATCH_DEPENDENT
from .proofs import keys_with_masks, split_by_model
from .same_samples import sample_keys
from .verdicts import with_findings

RISES = "accuracy-rises-with-eps"

# Random starts alone move an accuracy by up to so many samples, or by this share if that is more.
_NOISE_SAMPLES = 2
_NOISE_SHARE = 0.01
# On a random model, the lowest of a few shares of 16 draws may lie this far below another.
_LEAD_BY_CHANCE = 0.5


@dataclass(frozen=True)
class WorstCase:
    """The `accuracy` is the share that none of the `attacks` broke, with at most this eps."""

    model: str
    norm: str
    eps: float
    samples: int
    attacks: list[str]
    accuracy: float


@dataclass(frozen=True)
class _SampleResult:
    """One attack's point for one sample, which the model gets right in this `share` of draws."""

    share: float
    trial_share: float | None  # This is the same share on other draws, if we measured that.
    attack_accuracy: float  # This is the attack's mean share over all samples.


class _StrongestResult:
    """This takes one sample's results in the order of their eps, and keeps the strongest.

    On a random model the lowest of several noisy shares is too low, so other draws choose the
    result. Where some are missing, we choose the attack that is strongest over all samples. Among
    equals the latest is chosen, whose eps is the largest.
    """

    def __init__(self, first: _SampleResult) -> None:
        self._lowest_share = first.share
        self._by_attack = first
        self._by_trial = first  # Once a result without trial draws is here, it stays.

    def add(self, result: _SampleResult) -> None:
        self._lowest_share = min(self._lowest_share, result.share)
        if result.attack_accuracy <= self._by_attack.attack_accuracy:
            self._by_attack = result
        lowest_trial_share = self._by_trial.trial_share
        if lowest_trial_share is None:
            return
        if result.trial_share is None or result.trial_share <= lowest_trial_share:
            self._by_trial = result

    def share(self, *, is_random: bool) -> float:
        """Return the share of the strongest result so far."""
        if not is_random:
            return self._lowest_share
        chosen = self._by_attack if self._by_trial.trial_share is None else self._by_trial
        return lowest_beyond_chance(self._lowest_share, chosen.share)


def worst_cases(evaluations: Iterable[Evaluation]) -> list[WorstCase]:
    """Return the worst case at each eps, wherever several evaluations can be compared.

    Segmentation has none, since a worst case is a share of samples.
    """
    of_samples = [evaluation for evaluation in evaluations if not evaluation.is_segmentation]
    return [case for group in _comparable_groups(of_samples) for case in _worst_cases_of(group)]


def _worst_cases_of(group: list[Evaluation]) -> Iterator[WorstCase]:
    model = str(group[0].model)
    norm = str(group[0].norm)
    is_random = bool(group[0].random_model)
    strongest: dict[Hashable, _StrongestResult] = {}
    attacks: dict[str, None] = {}
    for eps, at_eps in groupby(sorted(group, key=_rounded_eps), key=_rounded_eps):
        for evaluation in at_eps:
            attacks[f"{evaluation.library} {evaluation.attack}"] = None
            for sample, result in _results_of(evaluation):
                if sample in strongest:
                    strongest[sample].add(result)
                else:
                    strongest[sample] = _StrongestResult(result)
        robust = [result.share(is_random=is_random) for result in strongest.values()]
        yield WorstCase(model, norm, eps, len(robust), list(attacks), sum(robust) / len(robust))


def _results_of(evaluation: Evaluation) -> Iterator[tuple[Hashable, _SampleResult]]:
    """Yield the sample of each row, with the result of its best point."""
    records: Any = evaluation.records
    trial_shares = [None] * len(records["id"])
    if evaluation.received == "repaired":  # The trial draws were not of the repaired points.
        shares = records["repaired"]
    else:
        shares = records["best_point"]
        trial_shares = records.get("trial", trial_shares)
    accuracy = fmean(shares)
    for sample, share, trial in zip(sample_keys(evaluation), shares, trial_shares, strict=True):
        yield sample, _SampleResult(share, trial, accuracy)


def lowest_beyond_chance(lowest: float, chosen: float) -> float:
    """Return a sample's lowest share of draws, unless it may lie below the chosen one by chance."""
    if chosen - lowest > _LEAD_BY_CHANCE:
        return lowest
    return chosen


def flag_rises(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """Give a finding to each evaluation whose accuracy is higher than in a smaller ball."""
    flagged: dict[int, Evaluation] = {}
    for group in _comparable_groups(evaluations):
        watched = [evaluation for evaluation in group if not evaluation.is_ours]
        lowest_by_attack: dict[Hashable, Evaluation] = {}
        for evaluation in sorted(watched, key=_rounded_eps):
            attack = _attack_apart_from_eps(evaluation)
            lowest = lowest_by_attack.setdefault(attack, evaluation)
            rise = _reported(evaluation) - _reported(lowest)
            if rise < 0:
                lowest_by_attack[attack] = evaluation
            elif _rounded_eps(lowest) < _rounded_eps(evaluation) and rise > _noise(
                evaluation, lowest
            ):
                flagged[id(evaluation)] = _with_rise(evaluation, lowest)
    return [flagged.get(id(evaluation), evaluation) for evaluation in evaluations]


def _with_rise(evaluation: Evaluation, in_smaller_ball: Evaluation) -> Evaluation:
    message = (
        f"The {terms.measure(evaluation)} is {_reported(evaluation):.1%} here and "
        f"{_reported(in_smaller_ball):.1%} at "
        f"eps={distance(_rounded_eps(in_smaller_ball))}. A larger ball holds the smaller one, so "
        "the attack fails here: check its step size, and keep the successes of smaller balls."
    )
    findings = [finding for finding in evaluation.findings if finding.code != RISES]
    findings.append(Finding(RISES, message, "unreliable"))
    if RISES in evaluation.finding_codes:  # Its verdict has taken the rise into account already.
        return replace(evaluation, findings=findings)
    return with_findings(evaluation, findings)


def _comparable_groups(evaluations: Iterable[Evaluation]) -> list[list[Evaluation]]:
    """Return the groups of two or more that share their model, their norm and their samples."""
    by_key: dict[Hashable, list[Evaluation]] = {}
    for evaluation in filter(_is_comparable, evaluations):
        samples = frozenset(keys_with_masks(evaluation))
        key = (evaluation.model, evaluation.norm, samples)
        by_key.setdefault(key, []).append(evaluation)
    groups = []
    for group in by_key.values():
        if group[0].random_model:
            groups.append(group)
        else:
            groups += split_by_model(group)
    return [group for group in groups if len(group) > 1]


def _is_comparable(evaluation: Evaluation) -> bool:
    if not evaluation.model or not evaluation.norm or evaluation.eps is None:
        return False
    if BATCH_DEPENDENT in evaluation.finding_codes:  # An example holds only in its own batch.
        return False
    if evaluation.has_margin:  # A function is known only by its name.
        return False
    return bool(evaluation.records) and not evaluation.targeted and evaluation.verdict != "invalid"


def _rounded_eps(threat: ThreatFields) -> float:
    return float(f"{threat.eps:.6g}")


def _reported(evaluation: SampleFields) -> float:
    return evaluation.accuracy.reported or 0


def _noise(evaluation: Evaluation, other: Evaluation) -> float:
    """Return by how much chance alone may part the two evaluations' reported accuracies."""
    noise = _NOISE_SHARE
    if not evaluation.is_segmentation:  # An image's result does not flip as a whole.
        noise = max(noise, _NOISE_SAMPLES / evaluation.samples)
    if evaluation.random_model:
        of_draws = BEYOND_CHANCE * math.hypot(_error_of(evaluation), _error_of(other))
        noise = max(noise, 1 / math.sqrt(evaluation.samples), of_draws)
    return noise + SHARE_ROUNDING


def _error_of(evaluation: SampleFields) -> float:
    """Return the reported accuracy's standard error. The program's own may be of a single pass."""
    accuracy = SINGLE_PASS if "scored" in evaluation.records else "reported"
    return standard_error(evaluation.records, accuracy) or 0


def _attack_apart_from_eps(attack: AttackFields) -> Hashable:
    """Return what identifies an attack over a sweep, in which its step size may follow eps."""
    settings = [
        (name, value)
        for name, value in attack.settings.items()
        if isinstance(value, int | str) and "eps" not in name
    ]
    return attack.library, attack.attack, *sorted(settings)
