"""Records what each layer of an unknown model takes and gives.

The surrogate chooser uses that to find the layers that withhold a gradient, and the binarization
test to find the last layer.
"""

from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..core import Threat
from .overriding import Function, overriding
from .problem import Batch, Problem
from .surrogate import layers

SAMPLES = 8

_MOST_CHANNELS = 4  # of an image


@dataclass(frozen=True)
class LayerCall:
    """A layer's first call in a pass over random points of the ball.

    `function` repeats that call on other inputs. `calls` counts the layer's calls in the pass, and
    `spread` is how far its inputs are from those that the clean samples give.
    """

    name: str
    layer: nn.Module
    inputs: Tensor
    output: Tensor
    function: Function
    calls: int
    spread: float

    @property
    def keeps_shape(self) -> bool:
        return self.inputs.shape == self.output.shape

    @property
    def is_stock(self) -> bool:
        """Whether the layer's class is one of PyTorch's own."""
        return type(self.layer).__module__.startswith("torch.nn")

    @property
    def is_leaf(self) -> bool:
        return next(self.layer.children(), None) is None

    @property
    def weightless(self) -> bool:
        return next(self.layer.parameters(), None) is None

    @property
    def expands(self) -> bool:
        """Whether the layer turns each feature, or each pixel of a few channels, into several."""
        before = self.inputs.shape
        after = self.output.shape
        by_feature = after[: len(before)] == before
        by_pixel = len(before) > 2 and before[2:] == after[2:] and before[1] <= _MOST_CHANNELS
        return by_feature or by_pixel

    def contains(self, name: str) -> bool:
        """Return whether the layer of that name is a part of this one."""
        return name.startswith(f"{self.name}.")


class _FirstCall(NamedTuple):
    inputs: Tensor
    output: Tensor
    function: Function


def layer_calls(
    problem: Problem, samples: int = SAMPLES, only: Collection[str] | None = None
) -> list[LayerCall]:
    """Return the calls in the order in which they finish, so each layer comes after its parts.

    It takes two passes over the first `samples`. With `only`, the other layers' tensors are not
    kept. Layers that do not map a batch of floats to a batch of floats are left out.
    """
    named_layers = layers(problem.state)
    if only is not None:
        named_layers = {name: layer for name, layer in named_layers.items() if name in only}
    work = partial(_layer_calls, problem, named_layers)
    return problem.on_one_batch(work, problem.all_rows[:samples])


def _layer_calls(
    problem: Problem, named_layers: dict[str, nn.Module], batch: Batch
) -> list[LayerCall]:
    threat = batch.threat
    perturbed, counts = _record(problem, named_layers, threat, threat.random_point())
    clean, _ = _record(problem, named_layers, threat, threat.clean)
    calls = []
    for name, (inputs, output, function) in perturbed.items():
        spread = 0.0
        if name in clean and clean[name].inputs.shape == inputs.shape:
            spread = float((inputs - clean[name].inputs).abs().max())
        layer = named_layers[name]
        calls.append(LayerCall(name, layer, inputs, output, function, counts[name], spread))
    return calls


def _record(
    problem: Problem, named_layers: dict[str, nn.Module], threat: Threat, points: Tensor
) -> tuple[dict[str, _FirstCall], Counter[str]]:
    """Make one pass, and return each layer's first call and its number of calls, by its name."""
    first_calls: dict[str, _FirstCall] = {}
    counts: Counter[str] = Counter()

    def record(name: str, original: Function, *args: Any, **kwargs: Any) -> Any:
        counts[name] += 1
        inputs = None
        if args and _is_batch_of_floats(args[0]):
            inputs = args[0].clone()  # The layer may work in place.
        output = original(*args, **kwargs)
        if inputs is not None and _is_batch_of_floats(output) and name not in first_calls:

            def repeat(other_inputs: Tensor) -> Any:
                return original(other_inputs, *args[1:], **kwargs)

            first_calls[name] = _FirstCall(inputs, output.clone(), repeat)
        return output

    def record_first_replica(name: str, replica_number: int) -> Function | None:
        return None if replica_number else partial(record, name)

    with ExitStack() as stack:
        for name, layer in named_layers.items():
            for_replica = partial(record_first_replica, name)
            stack.enter_context(overriding(layer, partial(record, name), for_replica))
        problem.model.under(threat)(points.to(problem.model.device, copy=True))
    return first_calls, counts


def _is_batch_of_floats(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 1
