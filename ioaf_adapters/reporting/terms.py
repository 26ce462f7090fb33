"""This module gives each kind of task its own words, so that every view uses the same ones.

A classifier has samples and an accuracy, and a segmenter has images and a pixel accuracy. Where the
user states a margin, or where we cannot judge success at all, the model need not have any classes.
"""

from collections.abc import Iterable

from .data import ROBUSTNESS_CURVE, AttackFields, Evaluation, ThreatFields

ACCURACY = "accuracy"
PIXEL_ACCURACY = "pixel accuracy"
MIOU = "mIoU"
BEST_KNOWN = "best known"  # RobustBench has this name for the lowest accuracy of any attack.
CERTIFIED = "certified"

_ON_PIXELS = (
    "Pixel accuracy and mIoU are over the counted pixels of all images together. Only the pixel "
    "accuracy has an interval, which is that of a ratio estimator over images."
)


def measure(threat: ThreatFields) -> str:
    """Return what the evaluation's `accuracy` is called."""
    return PIXEL_ACCURACY if threat.is_segmentation else ACCURACY


def sample(threat: ThreatFields) -> str:
    """Return what one of the evaluation's samples is called."""
    return "image" if threat.is_segmentation else "sample"


def is_our_curve(evaluation: AttackFields) -> bool:
    """Return whether this is the result of `robustness_curve`, which is at no one eps."""
    return evaluation.is_ours and evaluation.attack == ROBUSTNESS_CURVE


def was_repaired(evaluation: Evaluation) -> bool:
    """Return whether this is an attack of the program's that a repair or a search has followed."""
    return evaluation.repaired_verdict is not None and evaluation.received != "repaired"


def has_classes(evaluation: Evaluation) -> bool:
    """Return whether the model's outputs are known to be class scores."""
    return evaluation.is_judged and not evaluation.has_margin


def margin(threat: ThreatFields) -> str:
    """Return the stated margin with its name, as in "margin=same_person"."""
    return f"margin={threat.margin}" if threat.margin else "a stated margin"


def on_margin(threat: ThreatFields) -> str:
    """Return the sentence that says what an accuracy is under a stated margin."""
    return (
        f"Under {margin(threat)}, the accuracy is the share of samples whose margin stays at "
        "or above zero."
    )


def on_measures(threats: Iterable[ThreatFields]) -> list[str]:
    """Return a sentence on each kind of figure in these evaluations, apart from a classifier's."""
    sentences = []
    for threat in threats:
        if threat.has_margin:
            sentences.append(on_margin(threat))
        elif threat.is_segmentation:
            sentences.append(_ON_PIXELS)
    return list(dict.fromkeys(sentences))
