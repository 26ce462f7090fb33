"""Lets an adversarial example that one evaluation holds count against another's accuracy."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .data import Evaluation, Scalar
from .key import have_other_settings
from .same_samples import with_shared_ids
from .verdicts import with_findings

_SAME_EPS = 1.0001  # distances are stored to five digits
_SAME_MARGIN = 2e-3  # of the largest, which covers TF32 and other batch sizes


@dataclass
class _Model:
    """The evaluations of one model. A digest misses some settings, so its margins must agree."""

    margins: dict[Any, float] = field(default_factory=dict)
    evaluations: list[Evaluation] = field(default_factory=list)

    def admits(self, evaluation: Evaluation) -> bool:
        if any(have_other_settings(evaluation, known) for known in self.evaluations):
            return False
        margins: Any = evaluation.sample_records.get("clean_margin")
        pairs = zip(evaluation.sample_keys, margins, strict=True) if margins else ()
        own = {sample: margin for sample, margin in pairs if margin is not None}
        noise = _SAME_MARGIN * max(map(abs, own.values()), default=0)
        if any(abs(self.margins.get(sample, it) - it) > noise for sample, it in own.items()):
            return False
        self.margins |= own
        self.evaluations.append(evaluation)
        return True


def by_margins(evaluations: Sequence[Evaluation]) -> list[list[Evaluation]]:
    """Those of each model, among evaluations that share a digest."""
    models: list[_Model] = []
    for each in evaluations:
        if not any(model.admits(each) for model in models):
            models.append(_Model())
            models[-1].admits(each)
    return [model.evaluations for model in models]


def _by_model(evaluations: Sequence[Evaluation]) -> Iterator[list[Evaluation]]:
    groups: defaultdict[Hashable, list[Evaluation]] = defaultdict(list)
    for each in evaluations:
        known = each.model and each.norm and each.bounds and "clean_margin" in each.sample_records
        if known and not isinstance(each.reject, str) and each.verdict != "invalid":
            threat = each.norm, tuple(each.bounds or ()), each.reject, each.targeted
            groups[each.model, threat].append(each)
    for group in (each for each in groups.values() if len(each) > 1):
        yield from by_margins(group)


def _examples(evaluation: Evaluation) -> Iterator[tuple[Hashable, float, float]]:
    """Each has its sample, a distance that it does not exceed, and its share of robust draws."""
    records: Any = evaluation.sample_records
    samples = evaluation.sample_keys
    eps = math.inf if evaluation.eps is None else evaluation.eps
    for column in ("best_point", "counter_attack", "repaired"):
        distances = records.get("distance") if column == "best_point" else None
        for row, share in enumerate(records.get(column, ())):
            if share is not None and share <= 0.5:
                distance = distances[row] if distances else None
                yield samples[row], eps if distance is None else min(eps, distance), share


def with_proofs(
    evaluations: Sequence[Evaluation], witnesses: Sequence[Evaluation] = ()
) -> list[Evaluation]:
    """`witnesses` only give examples. Those that count land in the column `other_attacks`."""
    changed, every = {}, with_shared_ids([*evaluations, *witnesses])
    for group in _by_model(every):
        examples = defaultdict(list)
        for each in group:
            for sample, *example in _examples(each):
                examples[sample].append((*example, each))
        for each in (each for each in group if each.eps is not None):
            if (column := _lowest(each, examples)) is not None:
                field = "records" if each.records else "search_records"
                records = {field: each.sample_records | {"other_attacks": column}}
                changed[id(each)] = with_findings(each, each.findings, **records)
    return [changed.get(id(each), each) for each in every[: len(evaluations)]]


def _lowest(evaluation: Evaluation, examples: Any) -> list[Scalar] | None:
    """None if the others add nothing."""
    records: Any = evaluation.sample_records
    own = records.get("best_point") or records["repaired"]
    known = records.get("other_attacks", [None] * evaluation.samples)
    column, eps = list(known), _SAME_EPS * (evaluation.eps or 0)
    for row, sample in enumerate(evaluation.sample_keys):
        for distance, share, source in examples.get(sample, ()):
            least = own[row] if column[row] is None else column[row]
            if source is not evaluation and distance <= eps and share < least:
                column[row] = share
    return None if column == known else column
