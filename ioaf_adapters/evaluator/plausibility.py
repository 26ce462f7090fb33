"""Says whether a clean accuracy can be the model's own, or comes from data that was misread.

We cannot know how good a model is meant to be. So we look for evidence of a mistake:

- The accuracy is near chance, or the model predicts one class throughout.
- The model would do far better if the classes had other numbers.
- It does far better on inputs in another range, or with their channels in another order.

Such evidence only stops the run. We never evaluate on a guess of ours.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..core.progress import Show
from ..indicators import constant_model, labels
from ..reporting import Finding
from ..reporting.overstatement import wilson
from ..sources.errors import listed
from ..sources.networks import Normalised
from ..sources.subject import Subject
from .clean_pass import CleanPass, CleanScorer

FINDING_CODES = (labels.MISMATCH, constant_model.CODE)

_DEVIATIONS = 3.1  # Chance exceeds so many standard deviations once in 1,000 times.
_NEAR_CHANCE = 0.1  # This is a share of the way from chance to 100%.
_LARGE_GAIN = 0.1  # Another reading must get so large a share of the samples right in addition.
_TRIED_SAMPLES = 256
_DARK = 0.5  # Inputs that all stay below this may have been divided by too much.
_LEAST_OF_CLASS = 3  # So many samples of a class must all get the same other class.

# Most published networks take their inputs normalised in one of these ways, by mean and deviation.
_NORMALISATIONS = {
    "ImageNet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "CIFAR-10": ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    "MNIST": ((0.1307,), (0.3081,)),
    "the range [-1, 1]": ((0.5,), (0.5,)),
}
_USUAL_CAUSES = (
    "The usual causes are classes in another order than the model's (--classes), inputs in another "
    "range (--divide-by, --mean, --std), channels in another order, and weights that were not "
    "loaded"
)


def findings_on(clean: CleanPass) -> list[Finding]:
    """Return the findings on the labels and on a constant model. One chunk might mislead them."""
    counts = labels.LabelCounts()
    counts.add(clean.goal, clean.outputs, clean.correct, clean.wrong)
    predictions = constant_model.PredictedClasses()
    predictions.add(
        clean.goal,
        clean.correct,
        lambda rows: torch.from_numpy(clean.predicted[rows]),
        most_queries=len(clean.correct),
    )
    finding = predictions.finding() or counts.finding() or counts.unattacked()
    return [finding] if finding else []


def doubt_about(clean: CleanPass, subject: Subject, scorer: CleanScorer, show: Show) -> str | None:
    """Return why the clean accuracy cannot be believed, with the likely cause, or else None."""
    if clean.correct.mean() > 1 - _LARGE_GAIN and not findings_on(clean):
        return None
    cause = _other_numbering(clean) or _better_reading(clean, subject, scorer, show)
    if cause:
        return cause
    if any(finding.code == constant_model.CODE for finding in findings_on(clean)):
        return f"The model predicts class {clean.predicted[0]} for every input. {_USUAL_CAUSES}"
    chance = clean.goal.chance(clean.outputs)
    _, highest = wilson(clean.correct.mean(), len(clean.correct), _DEVIATIONS)
    is_near_chance = clean.goal.has_one_label and highest < chance + _NEAR_CHANCE * (1 - chance)
    if is_near_chance or findings_on(clean):
        return f"A blind guess would get {chance:.1%}. {_USUAL_CAUSES}"
    return None


def _other_numbering(clean: CleanPass) -> str | None:
    """Say so if the model tells the classes apart well, but gives several of them other numbers."""
    if not clean.goal.has_one_label:
        return None
    predictions_by_label: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for label, predicted in zip(clean.goal.labels.tolist(), clean.predicted.tolist(), strict=True):
        predictions_by_label[label][predicted] += 1
    usual = {label: counts.most_common(1)[0] for label, counts in predictions_by_label.items()}
    labels_per_prediction = Counter(predicted for predicted, _ in usual.values())
    moves = []
    gained = 0
    lost = 0
    for label, (predicted, count) in sorted(usual.items()):
        counts = predictions_by_label[label]
        is_clear = count >= _LEAST_OF_CLASS and count >= 2 / 3 * counts.total()
        # A weak model merges classes, whereas another numbering keeps them apart.
        if is_clear and predicted != label and labels_per_prediction[predicted] == 1:
            moves.append(f"label {label} as {predicted}")
            gained += count
            lost += counts[label]
    if len(moves) < 2 or not _is_large_gain(gained, lost, len(clean.correct)):
        return None
    accuracy = (clean.correct.sum() + gained - lost) / len(clean.correct)
    return (
        f"The model numbers the classes in another way, by which it would get {accuracy:.1%}: it "
        f"takes {listed(moves)}. Renumber the labels. For folders, give --classes sorted, or "
        "--classes FILE with their names in the model's order"
    )


def _better_reading(
    clean: CleanPass, subject: Subject, scorer: CleanScorer, show: Show
) -> str | None:
    """Try other readings of some inputs, and describe the best one if it is far better."""
    count = min(len(subject), _TRIED_SAMPLES)
    x, y = subject.samples(np.linspace(0, len(subject) - 1, count).round().astype(int).tolist())
    correct = scorer.correct(x, y)
    best = None
    most_right = 0
    readings = list(_other_readings(x, clean, subject.framework))
    for number, (advice, change) in enumerate(readings):
        show("trying other readings of the inputs", number / len(readings))
        with suppress(Exception):  # The model may refuse such inputs.
            changed = scorer.correct(change(x), y)
            gained = int((changed & ~correct).sum())
            lost = int((correct & ~changed).sum())
            if _is_large_gain(gained, lost, count) and changed.sum() > most_right:
                most_right = int(changed.sum())
                best = advice
    if best is None:
        return None
    return f"Of {count} inputs the model gets {correct.sum()} right, but {most_right} if {best}"


def _other_readings(
    x: Tensor, clean: CleanPass, framework: str | None
) -> Iterator[tuple[str, Callable[..., Tensor]]]:
    """Yield what to tell the user about each other reading, and the function that makes it."""
    if clean.low < 0 or clean.high > 1:
        advice = "they are scaled to [0, 1]. Give pixels that are not normalised, or --divide-by"
        yield advice, lambda x: (x - clean.low) / (clean.high - clean.low)
        return
    if 0 < clean.high < _DARK:
        levels = f"{255 * clean.high:.3g}"
        advice = (
            f"they fill [0, 1]. If they are bytes from 0 to {levels}, give --divide-by {levels}"
        )
        yield advice, lambda x: x / clean.high
    advice = "they are in 0 to 255. Give --std 0.00392156863, which multiplies them in the model"
    yield advice, lambda x: 255 * x
    for name, (mean, std) in _NORMALISATIONS.items():
        axis = -1 if framework and x.shape[-1] == len(mean) else 1  # There --mean would apply.
        if len(mean) in (1, x.shape[axis]):
            options = f"--mean {','.join(map(str, mean))} --std {','.join(map(str, std))}"
            advice = (
                f"they are normalised as for {name}. Give the mean and deviation of its training, "
                f"as in {options}"
            )
            yield advice, partial(_normalised, mean=mean, std=std, axis=axis)
    if x.ndim != 4:
        return
    yield "black and white are exchanged. Invert the images", lambda x: 1 - x
    channel_axis = 1 if x.shape[1] <= x.shape[3] else 3
    if x.shape[channel_axis] == 3:
        advice = "red and blue are exchanged. OpenCV reads images as BGR: reverse their channels"
        yield advice, lambda x: x.flip(channel_axis)
    sides = (2, 3) if channel_axis == 1 else (1, 2)
    yield "rows and columns are exchanged. Transpose the images", lambda x: x.transpose(*sides)


def _normalised(x: Tensor, mean: tuple[float, ...], std: tuple[float, ...], axis: int) -> Tensor:
    normalise = Normalised(torch.nn.Identity(), mean, std)
    return normalise(x.movedim(axis, 1)).movedim(1, axis).to(x.dtype)


def _is_large_gain(gained: int, lost: int, samples: int) -> bool:
    """Return whether the gain is large, and beyond chance by McNemar's test."""
    net_gain = gained - lost
    return net_gain >= _LARGE_GAIN * samples and net_gain > _DEVIATIONS * (gained + lost) ** 0.5
