"""This module finds what changed between two reports, and tests whether that is beyond noise.

It pairs each evaluation of the new report with its counterpart in the old one. Where the two share
samples, a paired test compares their accuracies on those, and otherwise a test of two proportions.
In segmentation both tests are on the pixel accuracy, with the images as the independent draws.
`ioaf compare` prints the result, and docs/comparing.md describes it for users.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from . import image_intervals, names, terms, wording
from .chance import Z_OF_95, standard_error
from .data import OUR_LIBRARY, PIXELS, Evaluation
from .proofs import split_by_model
from .rows import BEST_FIRST
from .same_samples import paired_rows, sample_keys, with_shared_ids
from .shards import differing_samples
from .sign_flips import p_of_differences, two_sided_p

LEVEL = 0.05  # This is the significance level of all a comparison's tests together (Holm, 1979).

_Key = Callable[[Evaluation], Hashable]

# These are the ways to recognise a model in the other report, the strictest first. An evaluation
# with neither a name nor a digest gets its `id`, which matches nothing.
_MODEL_KEYS: list[_Key] = [
    lambda evaluation: (evaluation.given_name, evaluation.model),
    lambda evaluation: evaluation.given_name or evaluation.model or id(evaluation),
    lambda evaluation: evaluation.model or id(evaluation),
    lambda evaluation: evaluation.given_name or evaluation.model_class,
]
# These are the ways to recognise an attack. Its line and its library's version may have changed.
_ATTACK_KEYS: list[_Key] = [
    lambda attack: (attack.library, attack.attack, frozenset(attack.settings.items())),
    names.attack,
    lambda attack: (attack.library, attack.attack),
]


@dataclass(frozen=True)
class Shift:
    """This is one accuracy in both reports.

    Attributes:
        old: The accuracy in the old report, on the shared samples if there are any.
        new: The same in the new report.
        p: The p-value of their difference.
        shared: The number of samples that both evaluations have.
        fell: The rows, in the new evaluation, of the samples that are newly broken.
        rose: The rows of the samples that are newly robust.
    """

    old: float
    new: float
    p: float
    shared: int = 0
    fell: list[int] = field(default_factory=list)
    rose: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Change:
    """This is one evaluation in both reports.

    Attributes:
        old: The evaluation in the old report, or None if it was added.
        new: The evaluation in the new report, or None if it is missing there.
        shift: How its accuracy moved, if both have one.
        is_same_model: Whether the two have the same weights, settings and clean scores.
        is_beyond_noise: Whether the shift is significant.
    """

    old: Evaluation | None
    new: Evaluation | None
    shift: Shift | None = None
    is_same_model: bool = False
    is_beyond_noise: bool = False

    @property
    def regressions(self) -> Iterator[str]:
        """The ways in which the evaluation got worse, in words."""
        if self.old is None or wording.is_aside(self.old):
            return
        if self.new is None:
            yield "it is missing from the new report"
            return
        if BEST_FIRST.index(self.new.verdict) > BEST_FIRST.index(self.old.verdict):
            yield "its verdict got worse"
        if self.shift is None and self.old.received_accuracy is not None:
            yield "its accuracy is no longer measured"
        if self.shift and self.is_beyond_noise:
            has_risen = self.shift.new > self.shift.old
            if self.is_same_model and has_risen:
                yield "the attack got weaker"
            if not self.is_same_model and not has_risen:
                yield "the model got less robust"


def with_repairs_apart(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """Return the evaluations, each followed by its repair as a further one, if it has a repair.

    The repaired accuracy has its own verdict in the table, and so gets its own comparison.
    """
    apart = []
    for evaluation in evaluations:
        apart.append(evaluation)
        if terms.was_repaired(evaluation):
            repair = replace(
                evaluation,
                library=OUR_LIBRARY,
                library_version=None,
                attack=f"repair of {evaluation.attack}",
                verdict=evaluation.repaired_verdict or "not_checked",
            )
            apart.append(repair)
    return apart


def between(old: Sequence[Evaluation], new: Sequence[Evaluation]) -> list[Change]:
    """Return a change for each new evaluation in order, and then for each missing one."""
    both = with_shared_ids([*old, *new])
    new = both[len(old) :]
    old = both[: len(old)]
    partners = _partners(old, new)
    shifts = {index: _shift(old[partner], new[index]) for index, partner in partners.items()}
    significant = _significant({index: shift.p for index, shift in shifts.items() if shift})

    changes = []
    for index, evaluation in enumerate(new):
        if index not in partners:
            changes.append(Change(old=None, new=evaluation))
            continue
        counterpart = old[partners[index]]
        change = Change(
            old=counterpart,
            new=evaluation,
            shift=shifts[index],
            is_same_model=_is_same_model(counterpart, evaluation),
            is_beyond_noise=index in significant,
        )
        changes.append(change)
    missing = sorted(set(range(len(old))) - set(partners.values()))
    return changes + [Change(old=old[index], new=None) for index in missing]


def _is_same_model(old: Evaluation, new: Evaluation) -> bool:
    if not new.model or new.model != old.model:
        return False
    # Other clean margins show that either the model or the stated function has changed.
    is_under_margin = new.has_margin and old.records and new.records and not new.random_model
    if is_under_margin and differing_samples(old, new, paired_rows(old, new), ["clean_margin"]):
        return False
    return len(split_by_model([old, new])) == 1


def _partners(old: Sequence[Evaluation], new: Sequence[Evaluation]) -> dict[int, int]:
    """Return the index in `old` of each new evaluation's counterpart, by its index in `new`."""
    partners: dict[int, int] = {}

    def pair(model_key: _Key, attack_key: _Key, *, only_if_unique: bool) -> None:
        unpaired_old = _indices_by_key(old, set(partners.values()), model_key, attack_key)
        unpaired_new = _indices_by_key(new, set(partners), model_key, attack_key)
        for key, new_indices in unpaired_new.items():
            old_indices = unpaired_old.get(key, [])
            if not only_if_unique or len(new_indices) == len(old_indices) == 1:
                partners.update(zip(new_indices, old_indices, strict=False))

    for model_key in _MODEL_KEYS:
        for attack_key in _ATTACK_KEYS:
            pair(model_key, attack_key, only_if_unique=False)
    # If one evaluation is left on each side, another attack may have replaced the old one,
    pair(
        lambda evaluation: evaluation.model or id(evaluation),
        lambda evaluation: evaluation.is_ours,
        only_if_unique=True,
    )
    # or another model may have.
    for attack_key in _ATTACK_KEYS:
        pair(lambda _: None, attack_key, only_if_unique=True)
    return partners


def _indices_by_key(
    evaluations: Sequence[Evaluation], taken: set[int], model_key: _Key, attack_key: _Key
) -> dict[Hashable, list[int]]:
    """Group the indices that are not `taken`. Partners always share the threat model and epoch."""
    indices: dict[Hashable, list[int]] = {}
    for index, evaluation in enumerate(evaluations):
        if index not in taken:
            setting = (names.threat(evaluation), evaluation.epoch)
            key = (setting, model_key(evaluation), attack_key(evaluation))
            indices.setdefault(key, []).append(index)
    return indices


def _shift(old: Evaluation, new: Evaluation) -> Shift | None:
    shift = _shift_of_samples(old, new)
    if shift is None:
        return None
    return replace(shift, p=max(shift.p, _p_of_draws(old, new, shift)))


def _shift_of_samples(old: Evaluation, new: Evaluation) -> Shift | None:
    old_accuracy = old.received_accuracy
    new_accuracy = new.received_accuracy
    if old_accuracy is None or new_accuracy is None:
        return None
    if new.is_segmentation:
        return _shift_of_pixels(old, new, Shift(old_accuracy, new_accuracy, p=1.0))
    if old.sample_records and new.sample_records:
        shared_rows = paired_rows(old, new)
        if shared_rows:
            return _shift_on_shared_samples(old, new, shared_rows)
    p = _p_of_two_proportions(old_accuracy, max(1, old.samples), new_accuracy, max(1, new.samples))
    return Shift(old_accuracy, new_accuracy, p)


def _shift_on_shared_samples(
    old: Evaluation, new: Evaluation, shared_rows: list[tuple[int, int]]
) -> Shift:
    old_results: Any = old.sample_records[old.received]
    new_results: Any = new.sample_records[new.received]
    keys = sample_keys(new)
    fell = []
    rose = []
    differences_by_sample: defaultdict[Hashable, list[float]] = defaultdict(list)
    for old_row, new_row in shared_rows:
        before = old_results[old_row]
        after = new_results[new_row]
        differences_by_sample[keys[new_row]].append(after - before)
        if before > 0.5 >= after:
            fell.append(new_row)
        elif after > 0.5 >= before:
            rose.append(new_row)
    # The repeats of a sample are no further evidence, so each sample has one mean difference.
    differences = [sum(repeats) / len(repeats) for repeats in differences_by_sample.values()]
    count = len(shared_rows)
    return Shift(
        old=sum(old_results[row] for row, _ in shared_rows) / count,
        new=sum(new_results[row] for _, row in shared_rows) / count,
        p=p_of_differences(differences),
        shared=count,
        fell=fell,
        rose=rose,
    )


def _shift_of_pixels(old: Evaluation, new: Evaluation, untested: Shift) -> Shift:
    """Compare two pixel accuracies, on the shared images if there are any."""
    if not old.sample_records or not new.sample_records:
        return untested
    old_results: Any = old.sample_records[old.received]
    new_results: Any = new.sample_records[new.received]
    pixels: Any = new.sample_records[PIXELS]
    shared_rows = paired_rows(old, new)
    shared_pixels = sum(pixels[row] for _, row in shared_rows)
    if not shared_pixels:
        half_width = math.hypot(
            image_intervals.half_width(old.sample_records, old_results),
            image_intervals.half_width(new.sample_records, new_results),
        )
        if not half_width:
            return untested
        deviations = Z_OF_95 * (untested.new - untested.old) / half_width
        return replace(untested, p=two_sided_p(deviations))

    keys = sample_keys(new)
    gains_by_image: defaultdict[Hashable, float] = defaultdict(float)
    old_right = 0.0
    for old_row, row in shared_rows:
        old_right += old_results[old_row] * pixels[row]
        gains_by_image[keys[row]] += (new_results[row] - old_results[old_row]) * pixels[row]
    new_right = old_right + sum(gains_by_image.values())
    largest = max(1.0, *map(abs, gains_by_image.values()))  # The test takes sizes of up to 1.
    p = p_of_differences([gain / largest for gain in gains_by_image.values()])
    return Shift(old_right / shared_pixels, new_right / shared_pixels, p, len(shared_rows))


def _p_of_draws(old: Evaluation, new: Evaluation, shift: Shift) -> float:
    """Return how often a random model's draws alone would give this shift, or 0 if we cannot tell.

    Where a batch's rows share their draws, chance moves all of them the same way. The tests that
    take the samples to be independent would then see a change.
    """
    errors = [standard_error(side.sample_records, side.received) or 0 for side in (old, new)]
    if not any(errors):
        return 0.0
    return two_sided_p((shift.new - shift.old) / math.hypot(*errors))


def _p_of_two_proportions(old: float, old_samples: int, new: float, new_samples: int) -> float:
    """Test two proportions of independent samples, with Yates's correction."""
    pooled = (old * old_samples + new * new_samples) / (old_samples + new_samples)
    weight = 1 / old_samples + 1 / new_samples
    standard_error = math.sqrt(pooled * (1 - pooled) * weight)
    corrected_gap = abs(new - old) - weight / 2
    if not standard_error or corrected_gap <= 0:
        return 1.0
    return two_sided_p(corrected_gap / standard_error)


def _significant(p_values: dict[int, float]) -> set[int]:
    """Return the keys of the p-values that Holm's method accepts at `LEVEL`."""
    accepted: set[int] = set()
    for key in sorted(p_values, key=lambda key: p_values[key]):
        if p_values[key] > LEVEL / (len(p_values) - len(accepted)):
            break
        accepted.add(key)
    return accepted
