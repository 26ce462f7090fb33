"""This module proves by how much an mIoU is too high, from the points whose counts we hold.

An attacker may choose any of an image's points. Which one lowers the mIoU most depends on the
other images, so we begin with the lowest complete set, and exchange one image's point at a time
while that helps. The result is the mIoU of real points, though a lower choice may exist.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from .data import Evaluation
from .overstatement import BATCH_DEPENDENT, gains
from .segmentation import (
    COUNTS_PREFIX,
    REPAIRED_SETS,
    ClassCounts,
    ImageCounts,
    complete_set,
    counts_column,
    iou,
    miou_of_set,
    parsed,
)

_MOST_SWEEPS = 4
_LEAST_FALL = 1e-9  # A smaller fall of the mIoU is rounding.
_NO_PIXELS = 1e-5  # Counts are stored to four decimals, so a smaller sum is rounding.


class _RunningMiou:
    """This keeps the mIoU of a changing set, at a cost that depends only on the changed image."""

    def __init__(self, images: Sequence[ImageCounts]) -> None:
        self._totals: defaultdict[int, ClassCounts] = defaultdict(lambda: ClassCounts(0, 0, 0))
        self._ious: dict[int, float] = {}
        self._sum = 0.0
        for image in images:
            self._add(image, sign=1)

    @property
    def value(self) -> float:
        return self._sum / max(1, len(self._ious))

    def exchange(self, old: ImageCounts, new: ImageCounts) -> None:
        """Replace one image's counts with those of another of its points."""
        self._add(new, sign=1)
        self._add(old, sign=-1)

    def _add(self, image: ImageCounts, *, sign: int) -> None:
        for label, counts in image.items():
            before = self._totals[label]
            total = ClassCounts(
                labelled=before.labelled + sign * counts.labelled,
                right=before.right + sign * counts.right,
                predicted=before.predicted + sign * counts.predicted,
            )
            self._totals[label] = total
            self._sum -= self._ious.pop(label, 0.0)
            if total.labelled + total.predicted > _NO_PIXELS:
                self._ious[label] = iou(*total)
                self._sum += self._ious[label]


def overstatement_of(evaluation: Evaluation) -> float | None:
    """Return how far the mIoU that the program got lies above the lowest that we can prove."""
    if evaluation.received_miou is None:
        return None
    if evaluation.received == "repaired":
        return gain_over_repair(evaluation)
    columns = [column for column in evaluation.records if column.startswith(COUNTS_PREFIX)]
    names = [column.removeprefix(COUNTS_PREFIX) for column in columns]
    lowest = _lowest(evaluation, starts=names, alternatives=names, over=evaluation.received)
    return _fall(evaluation.received_miou, lowest)


def gain_over_repair(evaluation: Evaluation) -> float:
    """Return by how much the points of other attacks lower the repaired mIoU."""
    if evaluation.miou is None or evaluation.miou.repaired is None:
        return 0.0
    rivals = ["other_attacks"]
    lowest = _lowest(evaluation, starts=REPAIRED_SETS, alternatives=rivals, over="repaired")
    return _fall(evaluation.miou.repaired, lowest)


def _fall(before: float, after: float) -> float:
    return before - after if before - after > _LEAST_FALL else 0.0


def _lowest(
    evaluation: Evaluation, *, starts: Sequence[str], alternatives: Sequence[str], over: str
) -> float:
    """Return the mIoU of the lowest set in `starts`, after exchanges with the `alternatives`."""
    sets = [complete_set(evaluation.sample_records, name) for name in starts]
    chosen = min(filter(None, sets), key=miou_of_set)
    if BATCH_DEPENDENT in evaluation.finding_codes:  # A point holds only in its own batch.
        return miou_of_set(chosen)
    points = _points_by_image(evaluation, alternatives, over)
    running = _RunningMiou(chosen)
    for _ in range(_MOST_SWEEPS):
        before_sweep = running.value
        for row, candidates in enumerate(points):
            for candidate in candidates:
                if candidate != chosen[row]:
                    chosen[row] = _lower_of(running, chosen[row], candidate)
        if not _fall(before_sweep, running.value):
            break
    return miou_of_set(chosen)


def _lower_of(running: _RunningMiou, current: ImageCounts, other: ImageCounts) -> ImageCounts:
    """Return the one of an image's two points that gives the lower mIoU, and put it in the set."""
    before = running.value
    running.exchange(current, other)
    if _fall(before, running.value):
        return other
    running.exchange(other, current)
    return current


def _points_by_image(
    evaluation: Evaluation, names: Sequence[str], over: str
) -> list[list[ImageCounts]]:
    """Return the counts of each image's points in these sets.

    On a random model a free choice would pick the luckiest draws. There, a point must clearly
    lower the image's pixel accuracy, against that in the column `over`.
    """
    records: Any = evaluation.sample_records
    texts_by_image: list[dict[str, None]] = [{} for _ in range(evaluation.samples)]
    for name in names:
        is_allowed = [True] * evaluation.samples
        if evaluation.random_model:
            is_allowed = [gain > 0 for gain in gains(evaluation, [name], over)]
        for row, text in enumerate(records.get(counts_column(name), ())):
            if text is not None and is_allowed[row]:
                texts_by_image[row][text] = None
    return [[parsed(text) for text in texts] for texts in texts_by_image]
