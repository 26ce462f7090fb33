"""Reads autograd's graph, and the tensors that `torch.func` wraps.

The graph of a model's inputs shows which *leaves*, such as a perturbation, the program may be
optimising. The graph of its loss shows whether that has a term beside the scores, such as a penalty
on the distance.

Inside a *transform* of `torch.func`, such as `grad` or `vmap`, each tensor is wrapped in one layer
for each transform, and dies when the transform returns. The later functions unwrap such a tensor,
so that we can keep its values. They rely on private interfaces of PyTorch.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack

from ...core.precision import graph_nodes
from .query import Penalty

_functorch = torch._C._functorch
_LEGACY_BATCHED = torch._C._dispatch_key_parse("Batched")
_WITH_WEIGHTS = ("Convolution", "Addmm", "Linear")  # Nodes with these names belong to a network.
_FEW_PARAMETERS = 2  # An attack may hold its variables as parameters, but a network has more.


def leaves_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return the leaves that the gradient of these tensors flows to."""
    leaves = []
    for tensor in tensors:
        if tensor.grad_fn is not None:
            leaves += [node.variable for node in graph_nodes(tensor) if hasattr(node, "variable")]
        elif tensor.requires_grad:
            leaves.append(tensor)
    return leaves


def optimised_leaves(inputs: Tensor) -> list[Tensor]:
    """Return the leaves that an attack may be optimising, which a network's weights are not."""
    if is_transformed(inputs):
        return [layer for layer in layers(inputs) if layer.requires_grad][:1]
    leaves = leaves_of([inputs])
    if sum(isinstance(leaf, nn.Parameter) for leaf in leaves) <= _FEW_PARAMETERS:
        return leaves
    return [leaf for leaf in leaves if is_like(leaf, inputs)]


def is_like(leaf: Tensor, inputs: Tensor) -> bool:
    """Return whether the leaf has a value for each feature of the inputs."""
    features = inputs.shape[1:].numel()
    is_weight = isinstance(leaf, nn.Parameter) and leaf.shape[1:] != inputs.shape[1:]
    return features in (leaf.shape[1:].numel(), leaf.numel()) and not is_weight


class _Mark:
    """Marks scores in their graph. A plain `object` cannot be referenced weakly."""


def mark_scores(tensors: Iterable[Tensor]) -> Callable[[], object]:
    """Mark the scores in their graph. Return a function that says whether the graph still lives."""
    mark = _Mark()
    for tensor in tensors:
        if tensor.grad_fn is not None:
            cast(Any, tensor.grad_fn).metadata[__name__] = mark
    return weakref.ref(mark)


def penalty_in(losses: Iterable[Tensor]) -> Penalty | None:
    """Classify the part of the loss that reaches a leaf without passing any marked scores."""
    nodes = [cast(Any, loss.grad_fn) for loss in losses]
    visited = set()
    for node in nodes:
        if node is not None and node not in visited and __name__ not in node.metadata:
            visited.add(node)
            nodes += [child for child, _ in node.next_functions]
    if not any(hasattr(node, "variable") for node in visited):
        return None
    has_weights = any(name in node.name() for node in visited for name in _WITH_WEIGHTS)
    return "network" if has_weights else "distance"


def is_in_backward() -> bool:
    """Return whether a backward pass is running.

    Checkpoints and adjoint methods run layers during one, and those are no queries of the model.
    """
    return bool(torch._C._current_graph_task_id() != -1)


def is_transformed(tensor: Tensor) -> bool:
    """Return whether the tensor was made inside `torch.func.grad`, `vmap` or their like."""
    return bool(_functorch.is_functorch_wrapped_tensor(tensor))


def is_batched(tensor: Tensor) -> bool:
    """Return whether `vmap` hides a batch dimension of the tensor."""
    return any(map(_functorch.is_batchedtensor, layers(tensor)))


def is_vectorised(gradient: Tensor) -> bool:
    """Return whether the gradient is one of a batch, as `is_grads_batched` sends them."""
    return torch._C._dispatch_keys(gradient).has(_LEGACY_BATCHED)


def layers(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the tensor, and then each tensor that a transform has wrapped in it."""
    yield tensor
    while is_transformed(tensor):
        tensor = _functorch.get_unwrapped(tensor)
        yield tensor


def outside_transforms() -> AbstractContextManager[None]:
    """Return a block that runs as if no transform of `torch.func` were active."""
    if _functorch.peek_interpreter_stack() is None:
        return nullcontext()
    return _transforms_popped()


@contextmanager
def _transforms_popped() -> Iterator[None]:
    with ExitStack() as stack:
        while _functorch.peek_interpreter_stack() is not None:
            stack.enter_context(temporarily_pop_interpreter_stack())
        yield


def plain_values(tensor: Tensor) -> Tensor:
    """Return the detached values, with the batches of `vmap` as further rows.

    The caller must be in a block of `outside_transforms`.
    """
    *wrappers, values = layers(tensor)
    values = values.detach()
    batch_dims = 0
    for wrapper in filter(_functorch.is_batchedtensor, reversed(wrappers)):
        values = values.movedim(batch_dims + _functorch.maybe_get_bdim(wrapper), batch_dims)
        batch_dims += 1
    return values.flatten(0, batch_dims)
