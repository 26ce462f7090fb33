"""Reads autograd's graph, and the tensors that `torch.func` wraps."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack

from ..core.precision import graph_nodes
from .query import Penalty

_functorch = torch._C._functorch
_WITH_WEIGHTS = ("Convolution", "Addmm", "Linear")
_FEW_PARAMETERS = 2  # an attack may hold its variables as parameters, and a network has more


def leaves_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """All that the gradient of these tensors flows to."""
    found = []
    for each in tensors:
        if each.grad_fn is None:
            found += [each] * each.requires_grad
        else:
            found += [node.variable for node in graph_nodes(each) if hasattr(node, "variable")]
    return found


def optimised_leaves(inputs: Tensor) -> list[Tensor]:
    """What an attack may be optimising. Nothing, if these inputs are a network's features."""
    if is_transformed(inputs):
        return [each for each in layers(inputs) if each.requires_grad][:1]
    leaves = leaves_of([inputs])
    if sum(isinstance(each, nn.Parameter) for each in leaves) <= _FEW_PARAMETERS:
        return leaves
    return [each for each in leaves if is_like(each, inputs)]


def is_like(leaf: Tensor, inputs: Tensor) -> bool:
    """Whether it has a value for each feature of the inputs."""
    features = inputs.shape[1:].numel()
    is_weight = isinstance(leaf, nn.Parameter) and leaf.shape[1:] != inputs.shape[1:]
    return features in (leaf.shape[1:].numel(), leaf.numel()) and not is_weight


class _Mark:
    pass


def mark_scores(scores: Tensor) -> Callable[[], object]:
    """Returns a function that says whether their graph is still alive."""
    mark, node = _Mark(), cast(Any, scores.grad_fn)
    if node is not None:
        node.metadata[__name__] = mark
    return weakref.ref(mark)


def penalty_in(losses: Iterable[Tensor]) -> Penalty | None:
    """What leads from a loss to a leaf without passing any scores that were marked."""
    nodes, met = [cast(Any, each.grad_fn) for each in losses], set()
    for node in nodes:
        if node is not None and node not in met and __name__ not in node.metadata:
            met.add(node)
            nodes += [each for each, _ in node.next_functions]
    if not any(hasattr(node, "variable") for node in met):
        return None
    has_weights = any(name in node.name() for node in met for name in _WITH_WEIGHTS)
    return "network" if has_weights else "distance"


def is_in_backward() -> bool:
    """Checkpoints and adjoint methods run layers there, which are no queries."""
    return bool(torch._C._current_graph_task_id() != -1)


def is_transformed(tensor: Tensor) -> bool:
    """Whether it is made inside `torch.func.grad`, `vmap` or their like."""
    return bool(_functorch.is_functorch_wrapped_tensor(tensor))


def layers(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, and what each transform has wrapped in it."""
    yield tensor
    while is_transformed(tensor):
        yield (tensor := _functorch.get_unwrapped(tensor))


@contextmanager
def outside_transforms() -> Iterator[None]:
    with ExitStack() as stack:
        while _functorch.peek_interpreter_stack() is not None:
            stack.enter_context(temporarily_pop_interpreter_stack())
        yield


def plain(tensor: Tensor) -> Tensor:
    """Its values, off the graph, with `vmap`'s batches as rows. Use `outside_transforms`."""
    *wrappers, values = layers(tensor)
    values, batches = values.detach(), 0
    for each in filter(_functorch.is_batchedtensor, reversed(wrappers)):
        values = values.movedim(batches + _functorch.maybe_get_bdim(each), batches)
        batches += 1
    return values.flatten(0, batches)
