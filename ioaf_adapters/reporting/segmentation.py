"""This module stores each image's pixel counts, and computes the mIoU of a set from them.

In segmentation a sample is an image, and the columns that are named like an accuracy hold its pixel
accuracy. The mIoU is no mean over images: each class's intersection and union are summed over the
whole set first. So each such column has a column of counts beside it, from which the mIoU can be
worked out again after batches or shards are joined.

An image's counts are one text, such as "0:900/850/870 7:100/80/130". It gives, for each class that
occurs, the numbers of pixels that are labelled, rightly predicted and predicted as that class. On a
random model they are means over draws, and so need not be whole.
"""

from collections.abc import Sequence

from .data import PIXELS, Records

SEGMENTATION = "segmentation"  # This is in the `task` of such an evaluation.


def columns_of(name: str, counts: Sequence[Sequence[Sequence[float]]]) -> Records:
    """Return the columns for the accuracy of this name: itself, its counts, and "pixels".

    `counts[image]` has three lists with a number for each class: the labelled, the rightly
    predicted and the predicted pixels. An image with no counted pixel has the accuracy 0.
    """
    columns: Records = {name: [], f"counts_{name}": [], PIXELS: []}
    for labelled, right, predicted in counts:
        pixels = round(sum(labelled))
        columns[name].append(min(1.0, sum(right) / pixels) if pixels else 0.0)
        columns[f"counts_{name}"].append(_as_text(labelled, right, predicted))
        columns[PIXELS].append(pixels)
    return columns


def _as_text(labelled: Sequence[float], right: Sequence[float], predicted: Sequence[float]) -> str:
    entries = []
    for label, numbers in enumerate(zip(labelled, right, predicted, strict=True)):
        if any(numbers):
            entries.append(f"{label}:" + "/".join(f"{round(n, 4):.12g}" for n in numbers))
    return " ".join(entries)


def mean_iou(
    labelled: Sequence[float], right: Sequence[float], predicted: Sequence[float]
) -> float:
    """Return the mIoU of a set, from its numbers of pixels by class.

    The mean is over the classes that occur in the labels or the predictions, and is 0 without any.
    """
    ratios = [
        intersection / (in_labels + in_predictions - intersection)
        for in_labels, intersection, in_predictions in zip(labelled, right, predicted, strict=True)
        if in_labels or in_predictions
    ]
    return sum(ratios) / len(ratios) if ratios else 0.0
