"""Tells a training loop from an evaluation of several checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

if TYPE_CHECKING:  # these import torch
    from ..core import ModelState
    from ..reporting import EvaluationKey
    from .identity import Fingerprint

# These hold on the training loops and the checkpoint sweeps of the test suite.
_STEP_SIZE = 0.1  # weights that moved by a larger share were loaded, not stepped
_LONGEST_ACCUMULATION = 16  # calls between two optimiser steps
_STEPS_TO_BE_SURE = 3  # when there are several calls between them


@dataclass
class WeightHistory:
    """The history of one model under one attack at one place in the program."""

    weights: Fingerprint
    first_inputs: int
    training: bool = False
    evaluations: set[EvaluationKey] = field(default_factory=set)  # since the weights began to move
    _calls: int = 0
    _calls_per_step: int = 0
    _steps: int = 0

    def advance(self, weights: Fingerprint, inputs_digest: Callable[[], int]) -> None:
        if weights.digest != self.weights.digest:
            inputs = inputs_digest()
            loaded = inputs == self.first_inputs and weights.change_from(self.weights) > _STEP_SIZE
            if loaded or self._calls > _LONGEST_ACCUMULATION:
                self._steps = 0
                self.evaluations.clear()
            else:
                self._steps += 1
                self.training |= self._calls == 1 or self._steps >= _STEPS_TO_BE_SURE
            self._calls_per_step, self._calls = self._calls, 0
            self.weights, self.first_inputs = weights, inputs
        elif self.training and self._calls > self._calls_per_step:  # the weights have come to rest
            self.training, self._steps = False, 0
        self._calls += 1


class Trainings:
    def __init__(self) -> None:
        self._by_module: WeakKeyDictionary[object, dict[Hashable, WeightHistory]]
        self._by_module = WeakKeyDictionary()
        self._others: dict[Hashable, WeightHistory] = {}

    def advance(
        self, place: Hashable, state: ModelState, weights: Fingerprint, inputs: Callable[[], int]
    ) -> WeightHistory:
        """Note a call. Wrappers may be built anew for each batch, so go by who owns the weights."""
        owners = [module for module in state.modules if len(module._parameters)]
        histories = self._by_module.setdefault(owners[-1], {}) if owners else self._others
        key = place, tuple(map(id, owners))
        if (history := histories.get(key)) is None:
            history = histories[key] = WeightHistory(weights, inputs())
        history.advance(weights, inputs)
        return history
