"""This module lets one evaluation's adversarial examples count against another's accuracy.

If APGD breaks a sample that FGSM did not, FGSM's accuracy is proved too high. An example counts
where the two evaluations share the model, the norm, the box and the goal, and where it lies within
the other's eps. It is entered in the column `other_attacks` of the other's records.

A model's digest misses some settings, such as one that is read from the environment. So two
evaluations are of the same model only if they also give their shared samples the same margins on
the clean inputs.

A stated margin is known only by its name, so its evaluations share nothing. In segmentation, an
example is any point with a lower pixel accuracy, and it brings its counts of pixels with it.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

from . import segmentation
from .candidates import SettingsIndex, ValueIndex, all_groups, largest_magnitude, numbers_in
from .data import Evaluation, SampleFields, Scalar
from .examples import Example
from .overstatement import BATCH_DEPENDENT
from .same_samples import largest_clean_margin, sample_keys, with_shared_ids
from .segmentation import counts_column
from .verdicts import with_findings

_SAME_EPS = 1.0001  # Distances are stored to five digits.
_SAME_MARGIN = 2e-3  # This share of the largest margin covers TF32 and other batch sizes.


class _KnownExample(NamedTuple):
    """The example lies within `distance`, and its sample survives `robust_share` of the draws.

    In segmentation that share is the pixel accuracy, and `counts` are the pixels behind it.
    """

    sample: Hashable
    distance: float
    robust_share: float
    source: Evaluation
    counts: Scalar


@dataclass
class _ModelGroup:
    """This collects the evaluations of one model, with the clean margins of all their samples."""

    margins: dict[Hashable, float] = field(default_factory=dict)
    evaluations: list[Evaluation] = field(default_factory=list)

    def matches(self, margins: Mapping[Hashable, float]) -> bool:
        noise = _SAME_MARGIN * largest_magnitude(margins.values())
        shared = margins.keys() & self.margins.keys()
        return not any(abs(self.margins[sample] - margins[sample]) > noise for sample in shared)


class _ExamplesInBall:
    """This keeps each sample's strongest examples from some evaluations, in a ball that grows.

    An evaluation's own examples do not count against it. So a sample has two examples here, from
    two evaluations, and at least one of them is the strongest of any evaluation's others.
    """

    def __init__(self, evaluations: Sequence[Evaluation]) -> None:
        examples = [example for evaluation in evaluations for example in _examples_of(evaluation)]
        self._outside = sorted(examples, key=attrgetter("distance"), reverse=True)
        self._strongest: dict[Hashable, list[_KnownExample]] = {}

    def grow_to(self, radius: float) -> None:
        """Take in the examples that lie within this radius."""
        while self._outside and self._outside[-1].distance <= radius:
            example = self._outside.pop()
            kept = self._strongest.get(example.sample, [])
            strongest, *weaker = sorted([*kept, example], key=attrgetter("robust_share"))
            of_others = [other for other in weaker if other.source is not strongest.source]
            self._strongest[example.sample] = [strongest, *of_others[:1]]

    def strongest(self, sample: Hashable, *, apart_from: Evaluation) -> _KnownExample | None:
        """Return the sample's strongest example from the other evaluations, if there is one."""
        for example in self._strongest.get(sample, ()):
            if example.source is not apart_from:
                return example
        return None


def split_by_model(evaluations: Sequence[Evaluation]) -> list[list[Evaluation]]:
    """Split evaluations that share a model's digest into those of each distinct model."""
    if len(evaluations) == 1:
        return [list(evaluations)]
    largest_margin = max(map(largest_clean_margin, evaluations), default=0)
    by_margins = ValueIndex(_SAME_MARGIN * largest_margin)
    by_settings = SettingsIndex()
    groups: list[_ModelGroup] = []
    for evaluation in evaluations:
        margins = _clean_margins(evaluation)
        candidates = by_settings.narrow(all_groups(len(groups)), evaluation)
        candidates = by_margins.narrow(candidates, margins)
        matching = (number for number in numbers_in(candidates) if groups[number].matches(margins))
        number = next(matching, len(groups))
        if number == len(groups):
            groups.append(_ModelGroup())
        group = groups[number]
        group.margins |= margins
        group.evaluations.append(evaluation)
        by_margins.add(number, group.margins)
        by_settings.add(number, evaluation)
    return [group.evaluations for group in groups]


def has_clean_margins(evaluation: SampleFields) -> bool:
    """Return whether the evaluation has the column without which it shares no examples."""
    return "clean_margin" in evaluation.sample_records


def _clean_margins(evaluation: Evaluation) -> dict[Hashable, float]:
    margins: Any = evaluation.sample_records.get("clean_margin")
    # Stated margins may differ because their functions do, so they say nothing about the model.
    if not margins or evaluation.has_margin:
        return {}
    pairs = zip(keys_with_masks(evaluation), margins, strict=True)
    return {sample: margin for sample, margin in pairs if margin is not None}


def keys_with_masks(evaluation: Evaluation) -> Sequence[Hashable]:
    """Return each row's key. An image has no one label, so its pixels by class stand for one."""
    keys = sample_keys(evaluation)
    if not evaluation.is_segmentation:
        return keys
    texts = _counts_of(evaluation, "clean" if evaluation.records else "repaired")
    masks = [segmentation.labelled_pixels(text or "") for text in texts]
    return list(zip(keys, masks, strict=True))


def _counts_of(evaluation: Evaluation, column: str) -> list[Scalar]:
    return evaluation.sample_records.get(counts_column(column), [None] * evaluation.samples)


def with_proofs(
    evaluations: Sequence[Evaluation], witnesses: Sequence[Evaluation] = ()
) -> list[Evaluation]:
    """Return the evaluations, each judged again with the examples of all the others.

    The `witnesses` are further evaluations, which give their examples and are not returned.
    """
    everything = with_shared_ids([*evaluations, *witnesses])
    updated: dict[int, Evaluation] = {}
    for group in _groups_that_share_examples(everything):
        examples = _ExamplesInBall(group)
        with_eps = [evaluation for evaluation in group if evaluation.eps is not None]
        for evaluation in sorted(with_eps, key=_eps_of):
            examples.grow_to(_SAME_EPS * _eps_of(evaluation))
            updated[id(evaluation)] = _with_examples(evaluation, examples)
    wanted = everything[: len(evaluations)]
    return [updated.get(id(evaluation), evaluation) for evaluation in wanted]


def _groups_that_share_examples(evaluations: Sequence[Evaluation]) -> Iterator[list[Evaluation]]:
    groups: defaultdict[Hashable, list[Evaluation]] = defaultdict(list)
    for evaluation in filter(_can_share_examples, evaluations):
        box = tuple(evaluation.bounds or ())
        key = (evaluation.model, evaluation.norm, box, evaluation.reject, evaluation.targeted)
        groups[key].append(evaluation)
    for group in groups.values():
        if len(group) > 1:
            yield from split_by_model(group)


def _can_share_examples(evaluation: Evaluation) -> bool:
    if not (evaluation.model and evaluation.norm and evaluation.bounds):
        return False
    if isinstance(evaluation.reject, str) or evaluation.has_margin:
        return False  # A function is known only by its name.
    if BATCH_DEPENDENT in evaluation.finding_codes:  # An example holds only in its own batch.
        return False
    return has_clean_margins(evaluation) and evaluation.verdict != "invalid"


def _eps_of(evaluation: Evaluation) -> float:
    return math.inf if evaluation.eps is None else evaluation.eps


def _examples_of(evaluation: Evaluation) -> Iterator[_KnownExample]:
    """Yield each adversarial example that the evaluation knows of."""
    records: Any = evaluation.sample_records
    samples = keys_with_masks(evaluation)
    eps = _eps_of(evaluation)
    distances = records.get("distance")  # These are the distances of the best points.
    for column in ("best_point", "counter_attack", "repaired"):
        counts = _counts_of(evaluation, column)
        for row, share in enumerate(records.get(column, ())):
            if share is None or (share > 0.5 and not evaluation.is_segmentation):
                continue
            distance = eps
            if column == "best_point" and distances and distances[row] is not None:
                distance = min(eps, distances[row])
            yield _KnownExample(samples[row], distance, share, evaluation, counts[row])


def _with_examples(evaluation: Evaluation, examples: _ExamplesInBall) -> Evaluation:
    """Return the evaluation with those of the others' examples that beat its own results."""
    records: Any = evaluation.sample_records
    results = records["best_point"] if "best_point" in records else records["repaired"]
    before = records.get("other_attacks", [None] * evaluation.samples)
    after: list[Scalar] = list(before)
    counts = list(_counts_of(evaluation, "other_attacks"))
    points: dict[Hashable, Example] = {}
    for row, sample in enumerate(keys_with_masks(evaluation)):
        lowest = results[row] if before[row] is None else before[row]
        example = examples.strongest(sample, apart_from=evaluation)
        if example and example.robust_share < lowest:
            after[row] = example.robust_share
            counts[row] = example.counts
            held = example.source.examples
            if held and sample in held.best:
                points[sample] = held.best[sample]
    if points and evaluation.examples:
        best = {**evaluation.examples.best, **points}
        evaluation = replace(evaluation, examples=replace(evaluation.examples, best=best))
    if after == before:
        return evaluation
    records = records | {"other_attacks": after}
    if evaluation.is_segmentation:
        records[counts_column("other_attacks")] = counts
    if evaluation.records:
        return with_findings(evaluation, evaluation.findings, records=records)
    return with_findings(evaluation, evaluation.findings, search_records=records)
