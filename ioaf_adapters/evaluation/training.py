"""Tells an attack that is trained on from a validation after each epoch, and from checkpoints.

Before a call, `outlook` reads in the program's code what will become of its results. This module
adds what has happened between two calls from one place in the program:

- Any model's optimiser has stepped, and the code trains on the results: it is training.
- The attacked weights have taken a step or a few, and other inputs follow: it is training.
- They have taken many steps, and the same inputs or a further set of batches follow: it is a
  validation. The steps of any optimiser count, since an average of the weights shows none itself.
- They were loaded, and the same inputs follow: it is a checkpoint, and a new evaluation.
- Another model has stepped, and the code does not show why: the call is measured, and not fixed.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from .validation import Validation

if TYPE_CHECKING:  # these import torch
    from ..core import ModelState
    from ..reporting import EvaluationKey
    from .identity import Fingerprint
    from .outlook import Outlook

# These hold on the training loops and the checkpoint sweeps of the test suite.
_STEP_SIZE = 0.1  # weights that moved by a larger share were loaded, not stepped
_LONGEST_ACCUMULATION = 16  # calls between two optimiser steps
_STEPS_TO_BE_SURE = 3  # when there are several calls between them
# In-place writes to a weight. Loading it makes one, and a step of AdamW two, or three if it is then
# clipped. Free adversarial training takes up to eight steps on one batch.
_WRITES_OF_A_STEP, _WRITES_OF_A_BATCH = 2, 32
_STEPS_ON_A_BATCH = 8


@dataclass
class Place:
    """The calls of one attack from one place in the program, on whichever model.

    `steps` is the count of all optimiser steps when the latest call ended, and `weights` is the
    digest of the model that it attacked. `evaluations` are those that may turn out to be training.
    """

    steps: int
    weights: int
    training: bool = False
    has_steps_between: bool = False
    evaluations: dict[EvaluationKey, None] = field(default_factory=dict)

    def advance(self, steps: int, weights: int, outlook: Outlook) -> None:
        """A further call begins, so many `steps` after the latest."""
        if steps:
            self.training |= outlook.is_trained_on
            is_unexplained = not outlook.updates and steps <= _STEPS_ON_A_BATCH
            self.has_steps_between = is_unexplained or weights == self.weights
        self.weights = weights


@dataclass
class WeightHistory:
    """The history of one model under one attack at one place in the program.

    `evaluations` are those since the weights began to move, each with a digest of its weights.
    """

    validation: Validation
    weights: Fingerprint
    first_inputs: int
    writes: int
    training: bool = False
    validating: bool = False
    evaluations: dict[EvaluationKey, int] = field(default_factory=dict)
    _has_optimiser: bool | None = None
    _calls: int = 0
    _calls_per_step: int = 0
    _steps: int = 0

    def advance(
        self,
        weights: Fingerprint,
        state: ModelState,
        inputs: Callable[[], int],
        steps: int,
        outlook: Outlook,
    ) -> None:
        """A further call begins, so many optimiser `steps` after the latest."""
        if weights.digest != self.weights.digest:
            digest, writes = inputs(), _writes(state)
            is_again, is_long = digest == self.first_inputs, self._calls > _LONGEST_ACCUMULATION
            written = max(writes - self.writes, steps)
            is_epoch = self._is_epoch(written, is_again or is_long, outlook)
            self.validating = is_epoch and not self.training
            is_far = self._calls > 1 or weights.change_from(self.weights) > _STEP_SIZE
            if self.validating:
                self._steps = 0
            elif is_long or (is_again and is_far):  # a checkpoint was loaded
                self._steps = 0
                self.evaluations.clear()
            else:
                self._steps += 1
                self.training |= self._calls == 1 or self._steps >= _STEPS_TO_BE_SURE
            self._calls_per_step, self._calls = self._calls, 0
            self.weights, self.first_inputs, self.writes = weights, digest, writes
        elif self.training and self._calls > self._calls_per_step:  # the weights have come to rest
            self.training, self._steps = False, 0
        self._calls += 1

    def _is_epoch(self, written: int, is_a_set: bool, outlook: Outlook) -> bool:
        """Whether many steps lie between this call and the last, which may have ended a set."""
        if not written:  # as under an update by hand, through `.data`
            return is_a_set and (self.validating or outlook.updates)
        if is_a_set:
            return written > _WRITES_OF_A_STEP
        return written > (_WRITES_OF_A_STEP + 1 if self._calls > 1 else _WRITES_OF_A_BATCH)

    def has_optimiser(self, state: ModelState) -> bool:
        """Return whether the program holds one for these weights. We look only once."""
        if self._has_optimiser is None:
            self._has_optimiser = _has_optimiser(state)
        return self._has_optimiser


def _writes(state: ModelState) -> int:
    made = filterfalse(sys.modules["torch"].nn.parameter.is_lazy, state.parameters())
    return max((it._version for it in made if not it.is_inference()), default=0)


def _has_optimiser(state: ModelState) -> bool:
    """This takes a walk over all objects."""
    kind, own = sys.modules["torch"].optim.Optimizer, set(map(id, state.parameters()))
    found = (each for each in gc.get_objects() if issubclass(type(each), kind))
    groups = (group for each in found for group in vars(each).get("param_groups", ()))
    return any(not own.isdisjoint(map(id, group["params"])) for group in groups)


def is_rehearsal(state: ModelState) -> bool:
    """Before it trains, Lightning runs two batches of the validation, only to see that it works."""
    trainers = (vars(module).get("_trainer") for module in state.modules)
    return any(getattr(each, "sanity_checking", False) is True for each in trainers if each)


@dataclass
class _Histories:
    """Of one model's weights, by place."""

    validation: Validation = field(default_factory=Validation)
    places: dict[Hashable, WeightHistory] = field(default_factory=dict)


class Trainings:
    def __init__(self) -> None:
        self._by_module = WeakKeyDictionary[object, dict[Hashable, _Histories]]()
        self._others: dict[Hashable, _Histories] = {}
        self.places: dict[Hashable, Place] = {}
        self.outlooks: dict[Hashable, Any] = {}  # for each stack that has called an attack

    def history(
        self,
        name: str | None,
        place: Hashable,
        state: ModelState,
        weights: Fingerprint,
        inputs: Callable[[], int],
    ) -> WeightHistory:
        """Wrappers may be built anew for each batch, so go by who owns the weights."""
        owners = [module for module in state.modules if len(module._parameters)]
        models = self._by_module.setdefault(owners[-1], {}) if owners else self._others
        known = models.get(key := (name, *map(id, owners))) or models.setdefault(key, _Histories())
        if place not in known.places:
            known.places[place] = WeightHistory(known.validation, weights, inputs(), _writes(state))
        return known.places[place]
