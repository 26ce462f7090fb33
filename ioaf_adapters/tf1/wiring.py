"""Walks a graph as one run of a session computes it.

A run does not compute a tensor that it is fed, nor anything that only leads to one. But the program
may have fetched that value from another tensor just before, as when it runs a defence by itself and
feeds the output to the classifier. A *link* then joins the two parts (see `links.py`).
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

GraphTensor = Any
"""A symbolic `tf.Tensor`, which is an output of an operation."""

Operation = Any
"""A `tf.Operation`."""


@dataclass(frozen=True)
class Wiring:
    """Holds the tensors that a run is `fed`. `links` maps some of them to where they came from."""

    fed: frozenset[GraphTensor] = frozenset()
    links: Mapping[GraphTensor, GraphTensor] = field(default_factory=dict)

    def inputs(self, tensor: GraphTensor) -> list[GraphTensor]:
        """Return the tensors that this one is computed from."""
        if tensor in self.links:
            return [self.links[tensor]]
        return [] if tensor in self.fed else list(tensor.op.inputs)

    def upstream(
        self, *tensors: GraphTensor, stop: Callable[[GraphTensor], bool] = lambda _: False
    ) -> dict[GraphTensor, None]:
        """Return these tensors and all that they are computed from, as an ordered set.

        The walk takes in a tensor at which it is to `stop`, and does not go beyond it.
        """
        return dict.fromkeys(
            inputs_first(tensors, lambda tensor: [] if stop(tensor) else self.inputs(tensor))
        )

    def between(self, source: GraphTensor, *targets: GraphTensor) -> dict[GraphTensor, None]:
        """Return the tensors on the ways from the source to the targets, as an ordered set."""
        upstream = self.upstream(*targets, stop=lambda tensor: tensor is source)
        if source not in upstream:
            return {}
        consumers: dict[GraphTensor, list[GraphTensor]] = {tensor: [] for tensor in upstream}
        for tensor in upstream:
            if tensor is not source:
                for operand in self.inputs(tensor):
                    consumers[operand].append(tensor)
        reached = set(inputs_first([source], consumers.__getitem__))
        return {tensor: None for tensor in upstream if tensor in reached}

    def executed(self, fetched: Iterable[Operation], stop: Collection[str] = ()) -> list[Operation]:
        """Return the operations that a run needs for these, up to those of the types in `stop`."""

        def needed(operation: Operation) -> list[Operation]:
            if operation.type in stop:
                return []
            operands = [tensor.op for tensor in operation.inputs if tensor not in self.fed]
            return operands + operation.control_inputs

        return inputs_first(fetched, needed)


def inputs_first(starts: Iterable[Any], inputs_of: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """Return all that can be reached from the starts, each after its inputs unless they loop.

    It does not recurse, since a deep network would exceed Python's limit.
    """
    ordered: list[Any] = []
    met = set()
    stack = [(None, iter(starts))]
    while stack:
        item, waiting = stack[-1]
        unmet = next((other for other in waiting if other not in met), None)
        if unmet is None:
            stack.pop()
            ordered.append(item)
        else:
            met.add(unmet)
            stack.append((unmet, iter(inputs_of(unmet))))
    return ordered[:-1]
