"""Decides which values around a hand-written attack are its labels, and whether they are targets.

Names tell us nothing, so `origin` lists as a *candidate* each variable that has a class for each
sample, or a row of zeros and ones (*tags*, as in a multi-label task). `loop` then has one chosen,
from what the attack's first step shows. The loss *pulls on* a class if its gradient with respect to
the scores is largest there. The first of these rules that applies decides:

1. Tags that a binary loss uses are the labels.
2. Classes that the loss pulls on, that are mostly not predicted, and that the first step approaches
   are targets. If the attack was not passed them and true labels are at hand, it is untargeted.
3. Other classes that the loss pulls on are the labels, unless they merely equal the predictions.
4. The labels are the classes that came with the inputs, or that the model most often predicts.

Under rule 2, the step may also lead away from the classes, if `missed_targets` takes them for
targets.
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
from ..core.tensors import extremes
from . import missed_targets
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
    name: str
    slot: Hashable  # This identifies the variable across the calls of its function.
    frame: FrameType | None
    argument: bool  # The values came from the frame's caller.
    paired: bool  # They came with the inputs, from a data loader or a data set.
    is_number: bool = False  # The variable is a plain int, and so may be a counter.


class Agreement:
    """Counts how often each variable has held the predicted class, over the calls of one attack."""

    def __init__(self) -> None:
        self.unused: set[Hashable] = set()  # The loss has left these variables aside in some call.
        self.missed_targets: set[Hashable] = set()  # The steps have led away from these targets.
        self._right: Counter[Hashable] = Counter()
        self._seen: Counter[Hashable] = Counter()

    def add(self, classes_by_slot: Mapping[Hashable, Tensor], predicted: Tensor) -> None:
        """Add one call. The classes and the `predicted` ones have shape (n,)."""
        if not classes_by_slot:
            return
        counts = (torch.stack(list(classes_by_slot.values())) == predicted).sum(1)
        for slot, right in zip(classes_by_slot, counts.tolist(), strict=True):
            self._right[slot] += right
            self._seen[slot] += len(predicted)

    def of(self, option: Labels) -> float:
        """Return the share of the samples so far on which the variable held the prediction."""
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
    is_one_hot = (value.sum(1) == 1).all()
    return None if is_one_hot else value


def _as_classes(value: Any, width: int) -> Tensor | None:
    """Read integers, or one-hot rows of this width, as class numbers of shape (k,)."""
    value = _as_array(value)
    if type(value) is np.ndarray:
        if value.shape[1:] == (width,) and value.dtype.kind in "bfiu":
            if value.size > _LARGEST_TABLE:
                return None
            value = as_tensor(value.astype(np.float32))
        elif value.dtype.kind in "iu" and value.size == max(value.shape, default=1) > 0:
            return as_tensor(value.astype(np.int64)).flatten()
    if not issubclass(type(value), Tensor) or not value.numel():
        return None
    is_table = value.ndim == 2 and value.shape[1] == width and not value.requires_grad
    if is_table and _is_one_hot(value):
        return Goal.predicted(value.float())
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        return None
    is_vector = value.numel() == max(value.shape, default=1)
    return value.flatten() if is_vector else None


def _is_one_hot(table: Tensor) -> bool:
    if not (table.amax(1) == 1).all():
        return False
    return bool(((table.amin(1) == 0) & (table.sum(1) == 1)).all())


def _as_array(value: Any) -> Any:
    """Turn an integer or a list of integers into an array. Return any other value as it is."""
    kind = type(value)
    if (kind is int or issubclass(kind, np.integer)) and 0 <= value < 2**31:
        return np.array([value])
    is_short_list = kind is list and 0 < len(value) <= _LONGEST_LIST
    if is_short_list and all(type(item) is int for item in value):
        return np.array(value)
    return value


def lengths(variables: Sequence[Variable]) -> set[int]:
    """Return the lengths of the variables that may be class numbers."""
    vectors = (_as_classes(variable.value, width=0) for variable in variables)
    return {len(classes) for classes in vectors if classes is not None}


def candidates(
    variables: Sequence[Variable], rows_by_length: Mapping[int, Tensor], count: int, query: Query
) -> list[Labels]:
    """List the variables that may hold the labels of a query's `count` samples.

    A variable may hold the labels of a larger batch or of a data set. `rows_by_length` says which
    rows the samples are in a batch of each length.
    """
    options = []
    width = Goal.class_count(query.scores)
    flag_count = 1 if query.network.readout.is_single else width
    for variable in variables:
        is_number = type(variable.value) is int
        if is_number and variable.value >= width:
            continue
        values = _as_classes(variable.value, width)
        if values is None:
            values = _as_flags(variable.value, flag_count)
        if values is None:
            continue
        paired = variable.frame is None or len(values) > count
        if len(values) in rows_by_length:
            values = values[rows_by_length[len(values)].to(values.device)]
        elif len(values) != count:
            continue
        values = values.to(query.scores.device, torch.long, copy=True)
        lowest, highest = extremes(values)
        if 0 <= lowest <= highest < width:
            options.append(
                Labels(
                    values,
                    variable.name,
                    variable.slot,
                    variable.frame,
                    variable.argument,
                    paired,
                    is_number=is_number,
                )
            )
    return options


@dataclass(frozen=True)
class FirstStep:
    """Holds what the attack's first step shows about its labels."""

    samples: Tensor  # The rows below are those of these samples.
    first: Tensor  # These are the scores before the step.
    score_gradient: Tensor | None  # This is the gradient of the loss with respect to those scores.
    then: Tensor  # These are the scores after the step.
    loss_labels: Tensor | None = None  # We saw the loss take these.
    ascent: float = 0  # This is the cosine of the step with the gradient of the loss.

    def pulls_on(self, labels: Tensor) -> bool:
        """Return whether the loss pulls hardest on these classes, wherever it pulls at all."""
        if self.loss_labels is not None:
            return torch.equal(labels[self.samples], self.loss_labels.to(labels))
        if self.score_gradient is None:
            return False
        pull = precise(self.score_gradient).abs()
        on_label = score_of(pull, labels[self.samples])
        fits = on_label >= 0.5 * pull.amax(1)
        # On a confident sample, rounding leaves cross-entropy's pull on the other classes only.
        is_one_sided = (self.score_gradient >= 0).all(1) | (self.score_gradient <= 0).all(1)
        fits |= is_one_sided & (on_label == 0) & ((pull > 0).sum(1) > 1)
        active = pull.amax(1) > 0
        return bool(active.any()) and bool(fits[active].float().mean() >= _MOST_ROWS)

    def is_binary_loss_on(self, labels: Tensor) -> bool:
        """Return whether the loss moves all outputs towards these zeros and ones, or all away."""
        if self.score_gradient is None:
            return False
        flags = labels[self.samples].reshape(len(self.score_gradient), -1)
        signs = self.score_gradient[:, -flags.shape[1] :].sign() * (1 - 2 * flags)
        return bool(signs.any() and signs.sum().abs() >= (2 * _MOST_ROWS - 1) * signs.abs().sum())

    def approaches(self, labels: Tensor) -> bool:
        """Return whether the step has moved towards these classes, and not away from them."""
        if self.score_gradient is not None and abs(self.ascent) > _FOLLOWS:
            pull = score_of(precise(self.score_gradient), labels[self.samples]).sign().sum()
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


def choose_goal(
    options: Sequence[Labels],
    step: FirstStep,
    attack: FrameType,
    *,
    is_inline: bool,
    history: Agreement,
) -> Goal | None:
    """Return the attack's goal, or None if it has no labels but its own predictions.

    `attack` is the frame of its function. It `is_inline` if that function was given no batch.
    `history` covers the attack's earlier calls, and this call is added to it.
    """
    tags = [option for option in options if option.values.ndim == 2]
    classes = [option for option in options if option.values.ndim == 1]
    used = [option for option in classes if step.pulls_on(option.values)]
    if tags:
        goal = _choose_tags(tags, step, uses_classes=bool(used))
        if goal:
            return goal
    predicted = Goal.predicted(step.first)
    history.add({option.slot: option.values[step.samples] for option in classes}, predicted)
    return _ClassChoice(classes, step, predicted, attack, is_inline, history).choose(used)


@dataclass(frozen=True)
class _ClassChoice:
    """Applies rules 2 to 4 to the candidates that have one of the `classes` for each sample."""

    classes: list[Labels]
    step: FirstStep
    predicted: Tensor
    attack: FrameType
    is_inline: bool
    history: Agreement

    def choose(self, used: list[Labels]) -> Goal | None:
        """Return the goal, given the candidates that the loss pulls on."""
        used = self._likeliest_first(used)
        samples = len(self.predicted)
        targets = [option for option in used if self._may_be_target(option)]
        if not targets and used and self._are_missed_targets(used):
            targets = used
        if targets:
            target = min(targets, key=lambda option: option.is_number and self._is_passed(option))
            # Targets that the attack picks for itself are only a means: its caller knows the true
            # labels alone.
            is_local = target.frame is self.attack and not self.is_inline
            outer = []
            if is_local:
                outer = [option for option in self.classes if option.frame is not self.attack]
            true_labels = self._true_labels(outer)
            if true_labels and not self._is_passed(target):
                return Goal(true_labels.values)
            if is_local and not self._come_from_caller(targets, outer):
                return None
            if samples >= _FEW_SAMPLES or target.frame is self.attack:
                return Goal(target.values, targeted=True)
            used = [option for option in used if option not in targets]
        if used:
            likeliest = used[0]
            if self.step.loss_labels is not None and samples < _FEW_SAMPLES:
                return Goal(likeliest.values)
            if self._agreement(likeliest) < 1 and (samples > 1 or self._is_passed(likeliest)):
                return Goal(likeliest.values)
        # The loss names no labels, or attacks the predictions while the program counts true ones.
        return self._by_predictions(used)

    def _is_passed(self, option: Labels) -> bool:
        return option.argument and option.frame is self.attack

    def _agreement(self, option: Labels) -> float:
        """Return the share of this call's samples on which the candidate is the prediction."""
        return float((option.values[self.step.samples] == self.predicted).float().mean())

    def _likeliest_first(self, used: list[Labels]) -> list[Labels]:
        """Sort the candidates that the loss pulls on, without the numbers that fit by chance."""

        def rank(option: Labels) -> tuple[bool, bool, float]:
            agreement = self._agreement(option)
            return not self._is_passed(option), agreement == 1, -agreement

        used = sorted((option for option in used if not self._is_counter(option)), key=rank)
        unused = self.history.unused
        unused.update(option.slot for option in self.classes if option not in used)
        return [option for option in used if not (option.is_number and option.slot in unused)]

    def _is_counter(self, option: Labels) -> bool:
        """Return whether a plain number, such as a count of steps, equals a class by chance.

        A loss needs its class as a tensor, so one of the attack's tensors would hold it too.
        """
        if not option.is_number or not (self.is_inline or self._is_passed(option)):
            return False
        in_tensors = [
            other.values.tolist()
            for other in self.classes
            if other.frame is self.attack and not other.is_number
        ]
        return bool(in_tensors) and option.values.tolist() not in in_tensors

    def _may_be_target(self, option: Labels) -> bool:
        is_unpredicted = max(self._agreement(option), self.history.of(option)) < 0.5
        return is_unpredicted and self.step.approaches(option.values)

    def _are_missed_targets(self, used: list[Labels]) -> bool:
        """Return whether the loss pulls on targets, although the step leads away from them."""
        if any(option.slot in self.history.missed_targets for option in used):
            return True
        if any(option.paired or self.history.of(option) >= 0.5 for option in used):
            return False
        true_labels = self._true_labels(self.classes)
        if true_labels is None:
            return False
        for option in used:
            if missed_targets.are_targets(
                option.values,
                true_labels.values,
                Goal.class_count(self.step.first),
                function_name=self.attack.f_code.co_name,
                variable_name=option.name,
                were_both_passed=self._is_passed(option) and self._is_passed(true_labels),
            ):
                self.history.missed_targets.add(option.slot)
                return True
        return False

    def _true_labels(self, outer: list[Labels]) -> Labels | None:
        """Return mostly predicted classes that the attack was passed, or else that are `outer`."""
        passed = [option for option in self.classes if self._is_passed(option)]
        for options in (passed, outer):
            predicted = [option for option in options if self.history.of(option) >= 0.5]
            if predicted:
                return max(predicted, key=lambda option: (option.paired, self.history.of(option)))
        return None

    def _come_from_caller(self, targets: list[Labels], outer: list[Labels]) -> bool:
        """Return whether the attack was passed its targets, or an `outer` function has them."""
        sources = [option for option in targets if self._is_passed(option) or option in outer]
        if any(option.is_number and option not in sources for option in targets):
            # The attack has drawn a number itself, which an argument equals by chance.
            sources = [option for option in sources if not option.is_number]
        return bool(sources)

    def _by_predictions(self, used: list[Labels]) -> Goal | None:
        """Choose the classes that came with the inputs, or that the model most often predicts."""
        history = self.history
        best_share = max(map(history.of, self.classes), default=0)

        def is_likely(option: Labels) -> bool:
            return not history.is_sure(option) or history.of(option) >= 0.5 * best_share

        def rank(option: Labels) -> tuple[Any, ...]:
            share = history.of(option)
            is_the_prediction = history.is_sure(option) and share == 1
            is_passed_and_used = self._is_passed(option) and option in used
            return option.paired, not is_the_prediction, is_passed_and_used, share, option.argument

        best = max(filter(is_likely, self.classes), key=rank, default=None)
        if best is None:
            return None
        return Goal(best.values)
