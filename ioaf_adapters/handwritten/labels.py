"""Decides which of the values around an attack are its labels, and whether they are targets.

A candidate has a class, or a row of zeros and ones (tags), for each sample. The first of these
rules that applies decides:

1. Tags that a binary loss uses are the labels.
2. Classes that the loss pulls on, that are mostly not predicted, and that the first step approaches
   are targets. If the attack was not passed them and true labels are at hand, it is untargeted.
3. Other classes that the loss pulls on are the labels, unless they merely equal the predictions.
4. The labels are the classes that came with the inputs, or that the model most often predicts.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import Goal, Readout, as_tensor, precise
from ..core.losses import score_of
from .frame_variables import Variable
from .observing.query import Query

_MOST_ROWS = 0.9  # The loss uses a candidate if its gradient fits on this share of the rows.
_FEW_SAMPLES = 4  # On fewer samples, agreement with the predictions tells nothing.
_FOLLOWS = 0.2  # A step with this cosine surely goes along the gradient, or against it.
_LARGEST_TABLE = 2**24  # A larger NumPy array is not read as one-hot labels.
_LONGEST_LIST = 4096  # A longer Python list is not read as labels.


@dataclass(frozen=True, eq=False)
class Labels:
    """A variable's `values` are a candidate for the labels."""

    values: Tensor
    slot: Hashable
    frame: FrameType | None
    argument: bool
    paired: bool  # They came with the inputs, from a data loader or a data set.
    is_number: bool = False  # The variable is a plain int, and so may be a counter.


class Agreement:
    """Counts how often each variable has held the predicted class, over the calls of one attack."""

    def __init__(self) -> None:
        self.unused: set[Hashable] = set()  # The loss has left these variables aside in some call.
        self._right: Counter[Hashable] = Counter()
        self._seen: Counter[Hashable] = Counter()

    def add(self, classes_by_slot: Mapping[Hashable, Tensor], predicted: Tensor) -> None:
        for slot, classes in classes_by_slot.items():
            self._right[slot] += int((classes == predicted).sum())
            self._seen[slot] += len(predicted)

    def of(self, option: Labels) -> float:
        return self._right[option.slot] / self._seen[option.slot]

    def is_sure(self, option: Labels) -> bool:
        return self._seen[option.slot] >= _FEW_SAMPLES


def _as_flags(value: Any, width: int) -> Tensor | None:
    """Read the zeros and ones of a binary loss: tags (k, width), or (k,) for a single output."""
    if not issubclass(type(value), Tensor) or value.requires_grad or not value.numel():
        return None
    if width == 1:
        fits = value.shape[1:] == (1,) or value.ndim == 1
        fits = fits and value.is_floating_point()
    else:
        fits = value.shape[1:] == (width,) and not value.is_complex()
    if not fits or not ((value == 0) | (value == 1)).all():
        return None
    if width == 1:
        return value.flatten()
    return None if (value.sum(1) == 1).all() else value


def _as_classes(value: Any, width: int) -> Tensor | None:
    """Read integers, or one-hot rows of this width, as class numbers of shape (k,)."""
    kind = type(value)
    if kind is int or issubclass(kind, np.integer):
        value = np.array([value]) if 0 <= value < 2**31 else None
    elif kind is list and 0 < len(value) <= _LONGEST_LIST:
        value = np.array(value) if all(type(item) is int for item in value) else None
    if type(value) is np.ndarray and value.shape[1:] == (width,) and value.dtype.kind in "bfiu":
        value = as_tensor(value.astype(np.float32)) if value.size <= _LARGEST_TABLE else None
    elif type(value) is np.ndarray and value.dtype.kind in "iu":
        is_vector = value.size == max(value.shape, default=1) > 0
        return as_tensor(value.astype(np.int64)).flatten() if is_vector else None
    if not issubclass(type(value), Tensor) or not value.numel():
        return None
    if value.ndim == 2 and value.shape[1] == width and not value.requires_grad:
        is_one_hot = (value.amax(1) == 1) & (value.amin(1) == 0) & (value.sum(1) == 1)
        if is_one_hot.all():
            return Goal.predicted(value.float())
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        return None
    return value.flatten() if value.numel() == max(value.shape, default=1) else None


def lengths(variables: Sequence[Variable]) -> set[int]:
    """Return the lengths of the variables that may be class numbers."""
    vectors = (_as_classes(variable.value, width=0) for variable in variables)
    return {len(classes) for classes in vectors if classes is not None}


def candidates(
    variables: Sequence[Variable], rows_by_length: Mapping[int, Tensor], count: int, query: Query
) -> list[Labels]:
    """List the candidates for `count` samples, which are these rows of a batch of each length."""
    options = []
    width = query.scores.shape[1]
    for variable in variables:
        values = _as_classes(variable.value, width)
        if values is None:
            values = _as_flags(variable.value, 1 if query.network.readout.is_single else width)
        if values is None:
            continue
        paired = variable.frame is None or len(values) > count
        if len(values) in rows_by_length:
            values = values[rows_by_length[len(values)].to(values.device)]
        elif len(values) != count:
            continue
        values = values.to(query.scores.device, torch.long, copy=True)
        if 0 <= values.min() <= values.max() < width:
            is_number = type(variable.value) is int
            options.append(
                Labels(values, variable.slot, variable.frame, variable.argument, paired, is_number)
            )
    return options


@dataclass(frozen=True)
class FirstStep:
    """These `samples` had the `first` scores, were `sent` this gradient, and `then` had those."""

    samples: Tensor
    first: Tensor
    sent: Tensor | None
    then: Tensor
    loss_labels: Tensor | None = None  # We saw the loss take these.
    ascent: float = 0  # This is the cosine of the step with the gradient of the loss.

    def pulls_on(self, labels: Tensor) -> bool:
        """Return whether the loss pulls hardest on these classes, wherever it pulls at all."""
        if self.loss_labels is not None:
            return torch.equal(labels[self.samples], self.loss_labels.to(labels))
        if self.sent is None:
            return False
        pull = precise(self.sent).abs()
        on_label = score_of(pull, labels[self.samples])
        fits = on_label >= 0.5 * pull.amax(1)
        # On a confident sample, rounding leaves cross-entropy's pull on the other classes only.
        is_one_sided = (self.sent >= 0).all(1) | (self.sent <= 0).all(1)
        fits |= is_one_sided & (on_label == 0) & ((pull > 0).sum(1) > 1)
        active = pull.amax(1) > 0
        return bool(active.any()) and bool(fits[active].float().mean() >= _MOST_ROWS)

    def is_binary_loss_on(self, labels: Tensor) -> bool:
        """Return whether the loss moves all outputs towards these zeros and ones, or all away."""
        if self.sent is None:
            return False
        flags = labels[self.samples].reshape(len(self.sent), -1)
        signs = self.sent[:, -flags.shape[1] :].sign() * (1 - 2 * flags)
        return bool(signs.any() and signs.sum().abs() >= (2 * _MOST_ROWS - 1) * signs.abs().sum())

    def approaches(self, labels: Tensor) -> bool:
        if self.sent is not None and abs(self.ascent) > _FOLLOWS:
            pull = score_of(precise(self.sent), labels[self.samples]).sign().sum()
            if pull:
                return bool(pull * self.ascent > 0)
        goal = Goal(labels[self.samples])
        return bool((goal.margin(self.then) - goal.margin(self.first)).sign().sum() > 0)


def _choose_tags(options: Sequence[Labels], step: FirstStep, uses_classes: bool) -> Goal | None:
    """Choose the tags that a binary loss uses, or else given ones that are mostly predicted."""
    logits = Readout(tags=True)(step.first, len(step.first))

    def agreement(tags: Labels) -> float:
        return float(Goal(tags.values[step.samples]).agreeing_tags(logits).float().mean())

    used = [tags for tags in options if step.is_binary_loss_on(tags.values)]
    given = [tags for tags in options if (tags.paired or tags.argument) and agreement(tags) > 0.5]
    if not used and (uses_classes or not given):
        return None
    best = max(used or given, key=lambda tags: (tags.argument, tags.paired, agreement(tags) != 1))
    flags = best.values[step.samples]
    progress = ((step.then - step.first) * (2 * flags - 1)).sum(1)
    is_approached = bool(used) and progress.sign().sum() > 0
    share_reached = Goal(flags).is_correct(logits).float().mean()
    return Goal(best.values, targeted=bool(is_approached and share_reached < 0.5))


def are_sure(goal: Goal | None, options: Sequence[Labels], step: FirstStep) -> bool:
    """Return whether the loss uses these labels, or the program passed them with the inputs."""
    if goal is None or goal.has_tags:
        return True
    same = (option for option in options if torch.equal(option.values, goal.labels))
    return step.pulls_on(goal.labels) or any(option.argument or option.paired for option in same)


def choose(
    options: Sequence[Labels],
    step: FirstStep,
    attack: FrameType,
    is_inline: bool,
    history: Agreement,
) -> Goal | None:
    """Return the attack's goal, or None if it has no labels but its own predictions."""
    tags = [option for option in options if option.values.ndim == 2]
    classes = [option for option in options if option.values.ndim == 1]
    used = [option for option in classes if step.pulls_on(option.values)]
    if tags and (goal := _choose_tags(tags, step, uses_classes=bool(used))):
        return goal
    predicted = Goal.predicted(step.first)
    history.add({option.slot: option.values[step.samples] for option in classes}, predicted)
    passed = [option for option in classes if option.argument and option.frame is attack]

    def agreement(option: Labels) -> float:
        return float((option.values[step.samples] == predicted).float().mean())

    # A number of steps, or a counter, may equal a class by chance. A loss needs a tensor of it.
    tensors = [option for option in classes if option.frame is attack and not option.is_number]
    numbers = [option for option in used if option.is_number and (is_inline or option in passed)]
    for number in numbers:
        if tensors and all(number.values.tolist() != tensor.values.tolist() for tensor in tensors):
            used.remove(number)
    used.sort(key=lambda option: (option not in passed, agreement(option) == 1, -agreement(option)))

    history.unused.update(option.slot for option in classes if option not in used)
    used = [option for option in used if not (option.is_number and option.slot in history.unused)]
    unpredicted = [option for option in used if max(agreement(option), history.of(option)) < 0.5]
    aims = [option for option in unpredicted if step.approaches(option.values)]
    if aims:
        target = min(aims, key=lambda option: option.is_number and option in passed)
        # Targets that the attack picks for itself are a means: its caller knows only true labels.
        is_local = target.frame is attack and not is_inline
        outer = [option for option in classes if is_local and option.frame is not attack]
        true_labels = [option for option in passed if history.of(option) >= 0.5]
        true_labels = true_labels or [option for option in outer if history.of(option) >= 0.5]
        sources = [option for option in aims if option in passed or option in outer]
        if any(option.is_number and option not in sources for option in aims):
            # It has drawn a number itself, which an argument equals by chance.
            sources = [option for option in sources if not option.is_number]
        if true_labels and target not in passed:
            likeliest = max(true_labels, key=lambda option: (option.paired, history.of(option)))
            return Goal(likeliest.values)
        if is_local and not sources:
            return None
        if len(predicted) >= _FEW_SAMPLES or target.frame is attack:
            return Goal(target.values, targeted=True)
        used = [option for option in used if option not in aims]
    if used and step.loss_labels is not None and len(predicted) < _FEW_SAMPLES:
        return Goal(used[0].values)
    if used and agreement(used[0]) < 1 and (len(predicted) > 1 or used[0] in passed):
        return Goal(used[0].values)

    # The loss names no labels, or it attacks the predictions while the script counts true labels.
    def rank(option: Labels) -> tuple[Any, ...]:
        share = history.of(option)
        is_the_prediction = history.is_sure(option) and share == 1
        is_passed_and_used = option in passed and option in used
        return option.paired, not is_the_prediction, is_passed_and_used, share, option.argument

    def is_likely(option: Labels) -> bool:
        return not history.is_sure(option) or history.of(option) >= 0.5 * best_share

    best_share = max(map(history.of, classes), default=0)
    best = max(filter(is_likely, classes), key=rank, default=None)
    return Goal(best.values) if best else None
