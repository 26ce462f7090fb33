"""Which of the values around an attack are its labels, and whether they are targets."""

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
from .query import Query

_MOST_ROWS = 0.9
_FEW_SAMPLES = 4  # below which their agreement with the predictions tells nothing
_LONGEST_LIST = 4096


@dataclass(frozen=True, eq=False)
class Labels:
    """They are `paired` if they came in with the inputs: from a loader, or as a data set's."""

    values: Tensor
    slot: Hashable
    frame: FrameType | None
    argument: bool
    paired: bool
    is_number: bool = False  # and so maybe a counter


class Agreement:
    """How often each variable has held the predicted class, over the calls of one attack."""

    def __init__(self) -> None:
        self._right, self._seen = Counter[Hashable](), Counter[Hashable]()

    def add(self, options: Sequence[Labels], predicted: Tensor) -> None:
        for slot, values in {each.slot: each.values for each in options}.items():
            self._right[slot] += int((values == predicted).sum())
            self._seen[slot] += len(predicted)

    def of(self, each: Labels) -> float:
        return self._right[each.slot] / self._seen[each.slot]

    def is_sure(self, each: Labels) -> bool:
        return self._seen[each.slot] >= _FEW_SAMPLES


def _flags(value: Any, width: int) -> Tensor | None:
    """The zeros and ones that a binary loss takes: tags (k, width), or for one output (k,)."""
    if not issubclass(type(value), Tensor) or value.requires_grad or not value.numel():
        return None
    fits = value.shape[1:] == (width,) or (width == 1 == value.ndim)
    if not fits or (width == 1 and not value.is_floating_point()) or value.is_complex():
        return None
    if not ((value == 0) | (value == 1)).all() or (width > 1 and (value.sum(1) == 1).all()):
        return None
    return value.flatten() if width == 1 else value


def _classes(value: Any, width: int) -> Tensor | None:
    """As class numbers, shape (k,), if it may be labels."""
    kind = type(value)
    if kind is int or issubclass(kind, np.integer):
        value = np.array([value]) if 0 <= value < 2**31 else None
    elif kind is list and 0 < len(value) <= _LONGEST_LIST and type(value[0]) is int:
        value = np.array(value) if all(type(each) is int for each in value) else None
    if (
        type(value) is np.ndarray
        and value.dtype.kind in "iu"
        and value.size == max(value.shape, default=1) > 0
    ):
        return as_tensor(value.astype(np.int64)).flatten()
    if not issubclass(type(value), Tensor):
        return None
    if not value.numel() or value.dtype == torch.bool:
        return None
    if value.ndim == 2 and value.shape[1] == width and not value.requires_grad:
        is_one_hot = (value.amax(1) == 1) & (value.amin(1) == 0) & (value.sum(1) == 1)
        if is_one_hot.all():
            return Goal.predicted(value)
    is_list = value.numel() == max(value.shape, default=1)
    return (
        value.flatten()
        if is_list and not value.is_floating_point() and not value.is_complex()
        else None
    )


def lengths(found: Sequence[Variable]) -> set[int]:
    return {len(it) for each in found if (it := _classes(each.value, 0)) is not None}


def candidates(
    found: Sequence[Variable], shares: Mapping[int, Tensor], count: int, query: Query
) -> list[Labels]:
    """For `count` samples, which are these rows of a batch of each length in `shares`."""
    options, scores, width = [], query.scores, query.scores.shape[1]
    for each in found:
        values = _classes(each.value, width)
        if values is None:
            values = _flags(each.value, 1 if query.network.readout.is_single else width)
        if values is None:
            continue
        if (rows := shares.get(len(values))) is None and len(values) != count:
            continue
        paired = each.frame is None or len(values) > count
        values = values if rows is None else values[rows.to(values.device)]
        values = values.to(scores.device, torch.long, copy=True)
        if 0 <= values.min() <= values.max() < width:
            options.append(
                Labels(
                    values, each.slot, each.frame, each.argument, paired, type(each.value) is int
                )
            )
    return options


@dataclass(frozen=True)
class FirstStep:
    """For some `samples`: the `first` scores, the gradient `sent` into them, and the next ones."""

    samples: Tensor
    first: Tensor
    sent: Tensor | None
    then: Tensor

    def pulls_on(self, labels: Tensor) -> bool:
        """Whether the loss pulls hardest on these classes, wherever it pulls at all."""
        if (sent := self.sent) is None:
            return False
        pull = precise(sent).abs()
        active = pull.amax(1) > 0
        # On a confident sample, rounding leaves cross-entropy's pull on the other classes only.
        one_sided = (sent >= 0).all(1) | (sent <= 0).all(1)
        own = score_of(pull, labels[self.samples])
        fits = (own >= 0.5 * pull.amax(1)) | (one_sided & (own == 0) & ((pull > 0).sum(1) > 1))
        return bool(active.any()) and bool(fits[active].float().mean() >= _MOST_ROWS)

    def is_binary_loss_on(self, labels: Tensor) -> bool:
        """Whether the loss moves every output towards these zeros and ones, or every one away."""
        if (sent := self.sent) is None:
            return False
        flags = labels[self.samples].reshape(len(sent), -1)
        signs = sent[:, -flags.shape[1] :].sign() * (1 - 2 * flags)
        return bool(signs.any() and signs.sum().abs() >= (2 * _MOST_ROWS - 1) * signs.abs().sum())

    def agreeing_tags(self, tags: Tensor, scores: Tensor) -> float:
        logits = Readout(tags=True)(scores, len(scores))
        return float(Goal(tags[self.samples]).agreeing_tags(logits).float().mean())

    def approaches(self, labels: Tensor) -> bool:
        goal = Goal(labels[self.samples])
        return bool((goal.margin(self.then) - goal.margin(self.first)).sign().sum() > 0)


def _of_tags(options: Sequence[Labels], step: FirstStep, has_label: bool) -> Goal | None:
    """Those that a binary loss uses, or else that came with the inputs and mostly agree."""

    def agreement(each: Labels) -> float:
        return step.agreeing_tags(each.values, step.first)

    used = [each for each in options if step.is_binary_loss_on(each.values)]
    given = [it for it in options if (it.paired or it.argument) and agreement(it) > 0.5]
    if not (found := used or given * (not has_label)):
        return None
    best = min(found, key=lambda it: (not it.argument, not it.paired, agreement(it) == 1))
    towards = (step.then - step.first) * (2 * best.values[step.samples] - 1)
    is_aimed = bool(used) and towards.sum(1).sign().sum() > 0
    is_reached = Goal(best.values[step.samples]).is_correct(
        Readout(tags=True)(step.first, len(step.first))
    )
    return Goal(best.values, targeted=bool(is_aimed and is_reached.float().mean() < 0.5))


def choose(
    options: Sequence[Labels],
    step: FirstStep,
    attack: FrameType,
    is_inline: bool,
    history: Agreement,
) -> Goal | None:
    """None if the attack has no labels but its own predictions."""
    tags, options = ([it for it in options if it.values.ndim == ndim] for ndim in (2, 1))
    if tags and (goal := _of_tags(tags, step, any(step.pulls_on(it.values) for it in options))):
        return goal
    predicted = Goal.predicted(step.first)
    history.add(
        [Labels(it.values[step.samples], it.slot, None, False, False) for it in options], predicted
    )

    def agreement(each: Labels) -> float:
        return float((each.values[step.samples] == predicted).float().mean())

    def is_passed(each: Labels) -> bool:
        return each.argument and each.frame is attack

    used = [each for each in options if step.pulls_on(each.values)]
    # A number of steps, or a counter, may equal a class by chance. A loss needs a tensor of it.
    if tensors := [it for it in options if it.frame is attack and not it.is_number]:
        held = {tuple(each.values.tolist()) for each in tensors}
        is_idle = (it.is_number and (is_inline or is_passed(it)) for it in used)
        pairs = zip(used, is_idle, strict=True)
        used = [it for it, idle in pairs if not idle or tuple(it.values.tolist()) in held]
    used.sort(key=lambda each: (not is_passed(each), agreement(each) == 1, -agreement(each)))
    if aims := [it for it in used if agreement(it) < 0.5 and step.approaches(it.values)]:
        aims.sort(key=lambda it: it.is_number and is_passed(it))
        # Targets that it picks for itself are a means: its caller knows only the true labels.
        is_local = aims[0].frame is attack and not is_inline
        known = (it for it in options if is_passed(it) or (is_local and it.frame is not attack))
        given = [it for it in known if history.of(it) >= 0.5]
        given.sort(key=lambda it: (not is_passed(it), not it.paired, -history.of(it)))
        if given and not is_passed(aims[0]):
            return Goal(given[0].values)
        if len(predicted) >= _FEW_SAMPLES or is_passed(aims[0]) or aims[0].frame is attack:
            return Goal(aims[0].values, targeted=True)
        used = [each for each in used if each not in aims]
    if used and agreement(used[0]) < 1 and (len(predicted) > 1 or is_passed(used[0])):
        return Goal(used[0].values)
    # The loss names no labels, or it attacks the predictions while the script counts true labels.
    best = max(map(history.of, options), default=0)
    likely = [it for it in options if history.of(it) >= 0.5 * best or not history.is_sure(it)]

    def order(each: Labels) -> tuple[Any, ...]:
        is_sure, share = history.is_sure(each), history.of(each)
        is_own = is_passed(each) and each in used
        return not each.paired, is_sure and share == 1, not is_own, -share, not each.argument

    return Goal(min(likely, key=order).values) if likely else None
