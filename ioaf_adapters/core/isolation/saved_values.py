"""Keeps the values of one tensor or variable for a `Snapshot`, and puts them back in place."""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.grad_mode import _unsafe_preserve_version_counter

from ..errors import is_out_of_memory
from ..frameworks import variables

ChangeKind = Literal["number", "record", "weight"]
"""A single value has moved, a tensor or a container has taken something in, or a parameter has."""

_SMALL = 2**16  # A quick look compares the values of no tensor with more elements.


class SavedGradient:
    """A tensor's gradient, and whether it takes one."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._is_leaf = tensor.is_leaf
        self._requires_grad = tensor.requires_grad
        self._grad = tensor.grad if tensor.is_leaf else None

    def drop(self) -> None:
        if self._tensor.is_leaf and self._tensor.grad is not None:
            self._tensor.grad = None

    def restore(self) -> None:
        tensor = self._tensor
        if self._is_leaf and tensor.is_leaf:
            if tensor.requires_grad != self._requires_grad:
                tensor.requires_grad_(self._requires_grad)
            if tensor.grad is not self._grad:
                tensor.grad = self._grad


class SavedTensor:
    """A tensor's values, the memory in which they lie, and its count of in-place writes."""

    def __init__(self, name: str, tensor: Tensor, on_host: bool) -> None:
        self.name = name
        self.tensor = tensor
        self.was_written = False
        self._on_host = on_host
        self._was_leaf = tensor.is_leaf
        self.copy_values()

    def copy_values(self) -> None:
        tensor = self.tensor
        self._data = tensor.data
        self._version = None  # A tensor that was made in inference mode counts no writes.
        if not tensor.is_inference():
            self._version = tensor._version
            self._version_keeper = _unsafe_preserve_version_counter(tensor)
        try:
            self._values = self._data.to("cpu", copy=True) if self._on_host else self._data.clone()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._values = self._data.cpu()

    def was_touched(self, quickly: bool = False) -> bool:
        """Return whether the tensor was written to or given other memory, even with equal values.

        A write through `.data` shows only in the values. With `quickly`, we compare those only if
        the tensor is small.
        """
        tensor = self.tensor
        data = self._data
        if self._version is not None and tensor._version != self._version:
            return True
        if data.layout != torch.strided:
            return False
        if tensor.data_ptr() != data.data_ptr() or tensor.shape != data.shape:
            return True
        if quickly and data.numel() > _SMALL:
            return False
        return self._differs_from(data)

    @property
    def kind_of_change(self) -> ChangeKind:
        if isinstance(self.tensor, nn.Parameter):
            return "weight"
        return "number" if self.tensor.numel() == 1 else "record"

    def has_other_values(self) -> bool:
        """Return whether its values are others now, wherever they lie."""
        if not self.was_touched():
            return False
        return self._data.is_sparse or self._differs_from(self.tensor.data)

    def _differs_from(self, tensor: Tensor) -> bool:
        old = self._values
        new = tensor if tensor.device == old.device else tensor.to(old.device)
        if torch.equal(old, new):
            return False
        return old.shape != new.shape or not ((old == new) | (old.isnan() & new.isnan())).all()

    def restore_values(self, quickly: bool) -> None:
        if not self.was_touched(quickly=quickly and not self.was_written):
            return
        self.was_written = True
        if self._was_leaf and not self.tensor.is_leaf:
            self.tensor.detach_()
        with torch.inference_mode(self._version is None):
            self.tensor.data = self._data.copy_(self._values)
        if self._version is not None:
            # With a higher count of writes, a graph of the program's would refuse a backward pass.
            self._version_keeper.__exit__()


class SavedVariable:
    """The values of a variable of TensorFlow or Keras."""

    def __init__(self, variable: Any) -> None:
        self.variable = variable
        self._was_written = False
        self.copy_values()

    def copy_values(self) -> None:
        self._values = variables.value_of(self.variable)

    def has_other_values(self) -> bool:
        return not variables.have_same_values(self._values, variables.value_of(self.variable))

    def restore_values(self, quickly: bool) -> None:
        if self._was_written or (not quickly and self.has_other_values()):
            self._was_written = True
            self.variable.assign(self._values)

    @property
    def kind_of_change(self) -> ChangeKind:
        if variables.is_trainable(self.variable):
            return "weight"
        return "number" if math.prod(self._values.shape) == 1 else "record"
