"""What several evaluations of one model on the same samples say together."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .data import Evaluation, Finding
from .names import distance
from .proofs import by_margins
from .verdicts import with_findings

RISES = "accuracy-rises-with-eps"
_NOISE_SAMPLES, _NOISE_SHARE = 2, 0.01  # by which random starts alone move an accuracy


@dataclass(frozen=True)
class WorstCase:
    """The share of samples that no attack with this norm, and at most this eps, broke."""

    model: str
    norm: str
    eps: float
    samples: int
    attacks: list[str]
    accuracy: float


def _families(evaluations: Iterable[Evaluation]) -> list[list[Evaluation]]:
    groups: dict[Hashable, list[Evaluation]] = {}
    for each in evaluations:
        bounded = each.model and each.norm and each.eps is not None
        if bounded and each.records and not each.targeted and each.verdict != "invalid":
            samples = frozenset(each.sample_keys)
            groups.setdefault((each.model, each.norm, samples), []).append(each)
    families = []
    for group in groups.values():
        families += [group] if group[0].random_model else by_margins(group)
    return [family for family in families if len(family) > 1]


def _eps(evaluation: Evaluation) -> float:
    return float(f"{evaluation.eps:.6g}")


def per_sample(evaluation: Evaluation, column: Sequence[Any]) -> dict[Hashable, float]:
    """Each distinct sample's lowest value in a column like those of the records."""
    lowest: dict[Hashable, float] = {}
    for sample, value in zip(evaluation.sample_keys, column, strict=True):
        lowest[sample] = min(lowest.get(sample, value), value)
    return lowest


def worst_cases(evaluations: Iterable[Evaluation]) -> list[WorstCase]:
    found = []
    for group in _families(evaluations):
        robust: dict[Hashable, float] = {}
        attacks: dict[str, None] = {}
        for eps in sorted(set(map(_eps, group))):
            for each in (each for each in group if _eps(each) == eps):
                attacks[f"{each.library} {each.attack}"] = None
                column = "repaired" if each.received == "repaired" else "best_point"
                for sample, value in per_sample(each, each.records[column]).items():
                    robust[sample] = min(robust.get(sample, 1), value)
            accuracy = sum(robust.values()) / len(robust)
            model, norm = str(group[0].model), str(group[0].norm)
            found.append(WorstCase(model, norm, eps, len(robust), list(attacks), accuracy))
    return found


def flag_rises(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """Give a finding to each evaluation whose accuracy is higher than in a smaller ball."""
    flagged = {}
    for group in _families(evaluations):
        lowest: dict[Hashable, Evaluation] = {}
        for each in sorted((it for it in group if not it.is_ours), key=_eps):
            earlier = lowest.setdefault(_attack(each), each)
            before, now = earlier.accuracy.reported or 0, each.accuracy.reported or 0
            draws = bool(each.random_model) / math.sqrt(each.samples)
            noise = max(_NOISE_SAMPLES / each.samples, _NOISE_SHARE, draws)
            if now < before:
                lowest[_attack(each)] = each
            elif _eps(earlier) < _eps(each) and now - before > noise + 1e-9:
                message = (
                    f"The accuracy is {now:.1%} here and {before:.1%} at "
                    f"eps={distance(_eps(earlier))}. A larger ball holds the smaller one, so the "
                    "attack fails here: check its step size, and keep the successes of smaller "
                    "balls."
                )
                flagged[id(each)] = Finding(RISES, message, "unreliable")
    return [_with(each, flagged[id(each)]) if id(each) in flagged else each for each in evaluations]


def _attack(evaluation: Evaluation) -> Hashable:
    kept = (it for it in evaluation.settings.items() if isinstance(it[1], int | str))
    counts = sorted((name, value) for name, value in kept if "eps" not in name)
    return evaluation.library, evaluation.attack, *counts


def _with(evaluation: Evaluation, finding: Finding) -> Evaluation:
    findings = [*(each for each in evaluation.findings if each.code != RISES), finding]
    return with_findings(evaluation, findings)
