"""Tells an attack that is trained on from a validation after each epoch, and from checkpoints.

An attack that is trained on must be left alone, a validation is measured but not fixed, and each
checkpoint is an evaluation of its own. `grouping.py` asks this module which of them a call is.

Before a call, `outlook` reads in the program's code what will become of its results. This module
adds what has happened between two calls from the same caller, which is one attack that is reached
through the same lines of the program:

- Any model's optimiser has stepped, and the code trains on the results: it is training.
- The attacked weights have taken a step or a few, and other inputs follow: it is training.
- They have taken many steps, and the same inputs or a further set of batches follow: it is a
  validation. The steps of any optimiser count, since an average of the weights shows none itself.
- They were loaded, and the same inputs follow: it is a checkpoint, and a new evaluation.
- Another model has stepped, and the code does not show why: the call is measured, and not fixed.

JAX makes new arrays at each step, so nothing but their values says whether two calls attack one
model. Weights that are far from the latest count as another model's, unless the program trains.

This module is imported before torch is, so it finds torch in `sys.modules`.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from .steps import STEPS
from .validation import Validation

if TYPE_CHECKING:  # These import torch.
    from ..core import ModelState
    from ..reporting import EvaluationKey
    from .identity import Fingerprint
    from .outlook import Outlook

# These hold on the training loops and the checkpoint sweeps of the test suite.
_LARGEST_STEP = 0.1  # Weights that moved by a larger share of their size were loaded, not stepped.
_LONGEST_ACCUMULATION = 16  # A training makes at most this many calls between two steps.
_STEPS_TO_BE_SURE = 3  # This many steps show a training, if there are several calls between them.
_STEPS_ON_A_BATCH = 8  # Free adversarial training takes up to this many steps on one batch.

# These count in-place writes to a weight. Loading it makes one, and a step of AdamW makes two, or
# three if the weight is then clipped.
_WRITES_OF_A_STEP = 2
_WRITES_OF_A_CLIPPED_STEP = 3
_WRITES_OF_A_BATCH = 32


@dataclass
class CallerHistory:
    """The history of one caller, on whichever model."""

    steps: int  # All optimisers had taken this many steps when the latest call ended.
    weights_digest: int  # The latest call attacked a model with these weights.
    is_training: bool = False
    has_unexplained_steps: bool = False  # An optimiser steps between the calls, for no seen reason.
    # These evaluations may yet turn out to be training. The dict serves as an ordered set.
    evaluations: dict[EvaluationKey, None] = field(default_factory=dict)

    def advance(self, new_steps: int, weights_digest: int, outlook: Outlook) -> None:
        """Note that a further call begins, this many optimiser steps after the latest."""
        if new_steps:
            self.is_training |= outlook.is_trained_on
            are_few_and_unforeseen = not outlook.updates and new_steps <= _STEPS_ON_A_BATCH
            are_of_another_model = weights_digest == self.weights_digest
            self.has_unexplained_steps = are_few_and_unforeseen or are_of_another_model
        self.weights_digest = weights_digest


@dataclass
class WeightHistory:
    """The history of one model's weights, as one caller has met them."""

    validation: Validation
    weights: Fingerprint
    first_inputs: int  # This is a digest of the inputs of the first call on these weights.
    writes: int  # The weights had been written this often at that call.
    has_no_owner: bool = False  # The weights are another framework's, and belong to no layer.
    is_training: bool = False
    is_validating: bool = False
    # These evaluations were made since the weights began to move, each on weights with this digest.
    evaluations: dict[EvaluationKey, int] = field(default_factory=dict)
    _has_optimiser: bool | None = None
    _may_be_other_model: bool = False  # The latest call may have attacked another model of JAX.
    _calls: int = 0  # This many calls have been made on the present weights.
    _calls_per_step: int = 0  # This many were made on the weights before them.
    _steps_in_a_row: int = 0  # The latest changes of the weights that looked like steps.

    def advance(
        self,
        weights: Fingerprint,
        state: ModelState,
        inputs_digest: Callable[[], int],
        new_steps: int,
        outlook: Outlook,
    ) -> None:
        """Note that a further call begins, this many optimiser steps after the latest.

        `inputs_digest` is called only if the weights have changed.
        """
        if weights.digest != self.weights.digest:
            is_far = weights.change_from(self.weights) > _LARGEST_STEP
            self._may_be_other_model = self.has_no_owner and is_far and not outlook.updates
            self._note_change(weights, inputs_digest(), _writes(state), new_steps, outlook)
        elif self.is_training and self._calls > self._calls_per_step:
            # The weights have come to rest.
            self.is_training = False
            self._steps_in_a_row = 0
        self._calls += 1

    def _note_change(
        self, weights: Fingerprint, inputs: int, writes: int, new_steps: int, outlook: Outlook
    ) -> None:
        """Decide whether the weights have changed by an epoch, by a checkpoint or by a step."""
        has_same_inputs = inputs == self.first_inputs
        had_many_calls = self._calls > _LONGEST_ACCUMULATION
        new_writes = max(writes - self.writes, new_steps)
        is_epoch = self._is_epoch(new_writes, outlook, ended_set=has_same_inputs or had_many_calls)
        self.is_validating = is_epoch and not self.is_training
        may_be_loaded = self._calls > 1 or weights.change_from(self.weights) > _LARGEST_STEP
        is_checkpoint = had_many_calls or (has_same_inputs and may_be_loaded)

        if self.is_validating:
            self._steps_in_a_row = 0
        elif is_checkpoint or self._may_be_other_model:
            self._steps_in_a_row = 0
            self.evaluations.clear()
        else:
            self._steps_in_a_row += 1
            self.is_training |= self._calls == 1 or self._steps_in_a_row >= _STEPS_TO_BE_SURE

        self._calls_per_step = self._calls
        self._calls = 0
        self.weights = weights
        self.first_inputs = inputs
        self.writes = writes

    def _is_epoch(self, new_writes: int, outlook: Outlook, *, ended_set: bool) -> bool:
        """Return whether many steps lie between the latest call and this one.

        `ended_set` says that the latest call seems to have been the last on a whole set of samples.
        """
        if not new_writes:  # An update by hand, through `.data`, counts no write.
            return ended_set and (self.is_validating or outlook.updates)
        if ended_set:
            return new_writes > _WRITES_OF_A_STEP
        if self._calls > 1:
            return new_writes > _WRITES_OF_A_CLIPPED_STEP
        return new_writes > _WRITES_OF_A_BATCH

    def has_optimiser(self, state: ModelState) -> bool:
        """Return whether the program holds an optimiser for these weights. We look only once."""
        if state.variables:  # An optimiser of Keras gets its weights only with its first step.
            return STEPS.follows_keras
        if self._has_optimiser is None:
            self._has_optimiser = _has_optimiser(state)
        return self._has_optimiser


def _writes(state: ModelState) -> int:
    """Return how often the most written weight has been written in place."""
    is_lazy = sys.modules["torch"].nn.parameter.is_lazy
    most_writes = 0
    for weight in state.parameters():
        if not is_lazy(weight) and not weight.is_inference():
            most_writes = max(most_writes, weight._version)
    return most_writes


def _owns_variables(layer: Any) -> bool:
    """Return False for a layer of Keras that only holds others, or has no weights."""
    return bool(vars(layer).get("_trainable_variables", True))


def _has_optimiser(state: ModelState) -> bool:
    """Walk over all of Python's objects, and return whether an optimiser has these weights."""
    optimiser_class = sys.modules["torch"].optim.Optimizer
    weight_ids = set(map(id, state.parameters()))
    for candidate in gc.get_objects():
        if not issubclass(type(candidate), optimiser_class):
            continue
        for group in vars(candidate).get("param_groups", ()):
            if not weight_ids.isdisjoint(map(id, group["params"])):
                return True
    return False


def is_lightning_sanity_check(state: ModelState) -> bool:
    """Return whether Lightning is trying two batches of the validation, before it trains."""
    for module in state.modules:
        trainer = vars(module).get("_trainer")
        if trainer and getattr(trainer, "sanity_checking", False) is True:
            return True
    return False


@dataclass
class _ModelHistories:
    """One model has a history for each caller, and they all share its validation."""

    validation: Validation = field(default_factory=Validation)
    by_caller: dict[Hashable, WeightHistory] = field(default_factory=dict)


class Trainings:
    """Keeps all the histories of one session."""

    def __init__(self) -> None:
        self.callers: dict[Hashable, CallerHistory] = {}
        self.outlooks: dict[Hashable, Any] = {}  # Each stack that has called an attack has one.
        # A model's histories live as long as the last of its modules that has weights.
        self._by_module = WeakKeyDictionary[object, dict[Hashable, _ModelHistories]]()
        self._without_weights: dict[Hashable, _ModelHistories] = {}

    def weight_history(
        self,
        name: str | None,
        caller: Hashable,
        state: ModelState,
        weights: Fingerprint,
        inputs_digest: Callable[[], int],
        *,
        is_of_pytorch: bool,
    ) -> WeightHistory:
        """Return this caller's history of the model, which is begun if there is none.

        `name` is the one that the user has given the evaluation. Wrappers may be built anew for
        each batch, so a model is known by the modules or layers that own its weights.
        """
        owners = [module for module in state.modules if len(module._parameters)]
        owners = owners or [layer for layer in state.layers if _owns_variables(layer)]
        models = self._without_weights
        if owners:
            models = self._by_module.setdefault(owners[-1], {})
        key = (name, *map(id, owners))
        if key not in models:
            models[key] = _ModelHistories()
        histories = models[key]
        if caller not in histories.by_caller:
            histories.by_caller[caller] = WeightHistory(
                histories.validation,
                weights,
                inputs_digest(),
                _writes(state),
                has_no_owner=not owners and not is_of_pytorch,
            )
        return histories.by_caller[caller]
