"""This module stores each image's pixel counts, and computes the mIoU of a set from them.

In segmentation a sample is an image, and the columns that are named like an accuracy hold its pixel
accuracy. The mIoU is no mean over images: each class's intersection and union are summed over the
whole set first. So each such column has a column of counts beside it, from which the mIoU can be
worked out again after batches or shards are joined.

An image's counts are one text, such as "0:900/850/870 7:100/80/130". It gives, for each class that
occurs, the numbers of pixels that are labelled, rightly predicted and predicted as that class. On a
random model they are means over draws, and so need not be whole.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .data import PIXELS, Accuracy, Records

COUNTS_PREFIX = "counts_"
# A repair holds two points for each image. It chose the second one to lower the mIoU.
REPAIRED_SETS = ("repaired", "lowest_miou")

_NUMBER = r"(\d{1,15}(?:\.\d{1,15})?)"
_ENTRY = re.compile(rf"(\d{{1,9}}):{_NUMBER}/{_NUMBER}/{_NUMBER}", re.ASCII)


class ClassCounts(NamedTuple):
    """These are the numbers of pixels of one class, in one image."""

    labelled: float
    right: float
    predicted: float


ImageCounts = dict[int, ClassCounts]


def counts_column(name: str) -> str:
    """Return the name of the column that has the counts behind the accuracy of this name."""
    return COUNTS_PREFIX + name


def columns_of(name: str, counts: Sequence[Sequence[Sequence[float]]]) -> Records:
    """Return the columns for the accuracy of this name: itself, its counts, and "pixels".

    `counts[image]` has three lists with a number for each class: the labelled, the rightly
    predicted and the predicted pixels. An image with no counted pixel has the accuracy 0.
    """
    columns: Records = {name: [], counts_column(name): [], PIXELS: []}
    for labelled, right, predicted in counts:
        pixels = round(sum(labelled))
        columns[name].append(min(1.0, sum(right) / pixels) if pixels else 0.0)
        columns[counts_column(name)].append(_as_text(labelled, right, predicted))
        columns[PIXELS].append(pixels)
    return columns


def _as_text(labelled: Sequence[float], right: Sequence[float], predicted: Sequence[float]) -> str:
    entries = []
    for label, numbers in enumerate(zip(labelled, right, predicted, strict=True)):
        if any(numbers):
            entries.append(f"{label}:" + "/".join(f"{round(n, 4):.12g}" for n in numbers))
    return " ".join(entries)


def parsed(text: object) -> ImageCounts:
    """Return the counts in an image's text, or raise `ValueError` if it is no such text."""
    if not isinstance(text, str):
        raise ValueError("the counts are no text")
    counts = {}
    for entry in text.split():
        match = _ENTRY.fullmatch(entry)
        if match is None:
            raise ValueError("an entry has the wrong form")
        label, *numbers = match.groups()
        of_class = ClassCounts(*map(float, numbers))
        # Means over draws are rounded one by one, so they get one pixel of room.
        if of_class.right > min(of_class.labelled, of_class.predicted) + 1:
            raise ValueError("more pixels are right than are labelled or predicted")
        counts[int(label)] = of_class
    return counts


def labelled_pixels(text: object) -> tuple[tuple[int, int], ...]:
    """Return each class in an image's mask, with its number of pixels."""
    classes = parsed(text).items()
    return tuple((label, round(counts.labelled)) for label, counts in classes if counts.labelled)


def complete_set(records: Records, name: str) -> list[ImageCounts] | None:
    """Return the counts of the points of this name, or None unless every image has one."""
    texts = records.get(counts_column(name))
    if not texts or None in texts:
        return None
    return [parsed(text) for text in texts]


def iou(labelled: float, right: float, predicted: float) -> float:
    """Return the intersection over the union, for a class that occurs."""
    intersection = min(right, labelled, predicted)
    return intersection / (labelled + predicted - intersection)


def mean_iou(
    labelled: Sequence[float], right: Sequence[float], predicted: Sequence[float]
) -> float:
    """Return the mIoU of a set, from its numbers of pixels by class.

    The mean is over the classes that occur in the labels or the predictions, and is 0 without any.
    """
    ratios = [
        iou(in_labels, intersection, in_predictions)
        for in_labels, intersection, in_predictions in zip(labelled, right, predicted, strict=True)
        if in_labels or in_predictions
    ]
    return sum(ratios) / len(ratios) if ratios else 0.0


def miou_of_set(images: Iterable[ImageCounts]) -> float:
    """Return the mIoU of these images together."""
    labelled: defaultdict[int, float] = defaultdict(float)
    right: defaultdict[int, float] = defaultdict(float)
    predicted: defaultdict[int, float] = defaultdict(float)
    for image in images:
        for label, counts in image.items():
            labelled[label] += counts.labelled
            right[label] += counts.right
            predicted[label] += counts.predicted
    return mean_iou(list(labelled.values()), list(right.values()), list(predicted.values()))


def mious(records: Records) -> Accuracy | None:
    """Return the mIoU on the points of each accuracy, or None if no pixel was counted."""
    if not any(records.get(PIXELS, ())):
        return None
    return Accuracy(
        clean=_lowest_of(records, ["clean"]),
        reported=_lowest_of(records, ["reported"]),
        best_point=_lowest_of(records, ["best_point"]),
        repaired=_lowest_of(records, REPAIRED_SETS),
    )


def _lowest_of(records: Records, names: Iterable[str]) -> float | None:
    sets = [complete_set(records, name) for name in names]
    return min((miou_of_set(images) for images in sets if images), default=None)
