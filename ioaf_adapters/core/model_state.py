"""Gives the weights and the modes of a model, whether a module, a closure or a library's wrapper.

`state_of(model)` has the model walker take an outline of the model (see `walker/outline.py`). The
result refers to the model's own objects and copies none. Evaluations use it to tell models apart,
and our attacks to find a model's layers.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from .frameworks.variables import is_trainable, value_of
from .tensors import as_tensor
from .walker.outline import Outline, fill_in

BatchNorm = nn.modules.batchnorm._BatchNorm
_Dropout = nn.modules.dropout._DropoutNd

_HUGE_ARRAY = 2**22  # Of an array with more values than this, we take only a sample.
_SAMPLE_LENGTH = 4096
_FEW_VALUES = 16  # Beside larger ones, an array of JAX with so few values may be a mere setting.

NamedWeight = tuple[object, str, Tensor]
"""A weight, after the module that has it and its name there. A loose tensor is its own owner."""


class ModelState(Outline):
    """The outline of a model, with what follows from it about weights and modes."""

    def parameters(self) -> list[Tensor]:
        """Return the parameters of all its modules."""
        values = (value for module in self.modules for value in module._parameters.values())
        return [value for value in values if value is not None]

    def weights(self) -> list[Tensor]:
        """Return the tensors that identify the model, as `named_weights` chooses them."""
        return [tensor for _, _, tensor in self.named_weights()]

    def named_weights(self) -> list[NamedWeight]:
        """Return the parameters, or else the buffers, loose tensors and arrays.

        The latter may change as the model runs, so they count only if there are no parameters.
        Another framework's variables are copied, and its trainable ones count as parameters.
        """
        parameters = self._tensors_in("_parameters")
        if parameters:
            return parameters
        if self.variables:
            large = [weight for weight in self.variables if math.prod(weight.shape) > _FEW_VALUES]
            variables = list(filter(is_trainable, self.variables)) or large or self.variables
            copies = [as_tensor(_sampled(np.asarray(value_of(variable)))) for variable in variables]
            return [(copy, "", copy) for copy in copies]
        loose = [*self.tensors, *map(_as_weight, self.arrays)]
        return self._tensors_in("_buffers") + [(tensor, "", tensor) for tensor in loose]

    def _tensors_in(self, table_name: str) -> list[NamedWeight]:
        weights: list[NamedWeight] = []
        for module in self.modules:
            for name, tensor in vars(module)[table_name].items():
                if tensor is not None:
                    weights.append((module, name, tensor))
        return weights

    def modes(self) -> dict[nn.Module, bool]:
        """Return for each module whether it is in training mode."""
        return {module: module.training for module in self.modules}

    def mixes_rows(self) -> bool:
        """Return whether BatchNorm makes a sample's scores depend on the rest of its batch."""
        return any(isinstance(module, BatchNorm) and module.training for module in self.modules)

    def drops_out(self) -> bool:
        """Return whether a dropout layer is active."""
        layers = (module for module in self.modules if isinstance(module, _Dropout))
        return any(layer.training and layer.p for layer in layers)


def state_of(source: object) -> ModelState:
    """Return the state of a model, or of a tuple of models."""
    state = ModelState(source)
    fill_in(state)
    return state


@contextmanager
def in_modes(modes: dict[nn.Module, bool]) -> Iterator[None]:
    """Put each of these modules in training mode or not, as given, for the length of a block."""
    before = {module: module.training for module in modes}
    try:
        _set_modes(modes)
        yield
    finally:
        _set_modes(before)


def _set_modes(modes: dict[nn.Module, bool]) -> None:
    for module, training in modes.items():
        if module.training is not training:  # Setting a module's attribute is slow.
            module.training = training


def _as_weight(array: np.ndarray) -> Tensor:
    return torch.from_numpy(_sampled(array).astype(np.float64))


def _sampled(array: np.ndarray) -> np.ndarray:
    """Return the array, or evenly spaced values of a huge one."""
    if array.size > _HUGE_ARRAY:
        return array.flat[:: array.size // _SAMPLE_LENGTH]
    return array
