"""Tells from a module call's arguments and output whether it may be a pass of a classifier.

Our hook sees every call of an `nn.Module`, and those include losses, normalisations, text encoders
and attacks that are written as modules. `tap` uses these quick tests to decide which calls to treat
as the model, which to look inside, and which to ignore.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...core.scores import is_single, scores_in
from .heads import Heads


def tensors_among(values: Sequence[Any] | None) -> list[Tensor]:
    return [value for value in values or () if isinstance(value, Tensor)]


def inputs_among(tensors: list[Tensor], args: Any) -> Tensor | None:
    """Return the batch that a model is called on: its first tensor, or the images beside tokens."""
    images = [tensor for tensor in tensors if tensor.is_floating_point() and tensor.ndim > 2]
    if not tensors or (args and args[0] is not tensors[0]):
        return None
    inputs = tensors[0]
    if images and not inputs.is_floating_point():
        inputs = images[0]
    is_dense = inputs.layout == torch.strided and not inputs.is_nested and not inputs.is_meta
    is_batch = is_dense and inputs.is_floating_point() and inputs.ndim > 1 and len(inputs) > 0
    return inputs if is_batch else None


def is_encoder(model: Any, tensors: list[Tensor]) -> bool:
    """Return whether the module cannot hold an attack, being PyTorch's own or given only tokens."""
    has_only_tokens = bool(tensors) and not any(tensor.is_floating_point() for tensor in tensors)
    return has_only_tokens or type(model).__module__.startswith("torch.nn.modules.")


def is_weightless(model: Any) -> bool:
    """Return whether the model is a module that surely has no parameters."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        return False
    return next(model.parameters(), None) is None


def only_normalises(model: Any, inputs: Tensor, output: Any) -> bool:
    """Return whether the module only normalises, which its values show without a replay."""
    return getattr(output, "shape", None) == inputs.shape and is_weightless(model)


def is_loss(output: Any, inputs: Tensor) -> bool:
    """Return whether a module has returned one number, or one for each row."""
    return isinstance(output, Tensor) and output.shape in ((), inputs.shape[:1])


def are_scores(output: Any, inputs: Tensor, heads: Heads) -> bool:
    """Return whether the output may be scores. One number for each row is mostly a loss."""
    try:
        scores = scores_in(output, len(inputs))
    except (TypeError, ValueError, IndexError):
        return False
    if is_single(scores):
        return id(scores) in heads.nodes and heads.nodes[id(scores)].has_score_shape
    return scores.shape != inputs.shape
