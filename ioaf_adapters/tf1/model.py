"""Presents a model in a graph as an `nn.Module`, so that all our checks work on it.

A `TensorFlowGraph` replays the model's operations (see `replay.py`). Its parameters hold
the values of the variables, and the models of one session share them. So whatever tells PyTorch's
models apart by their weights, or notices their training, does the same for these.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy as np
import tensorflow as tf
import torch
from tensorflow.python.eager import context
from torch import Tensor, nn

from ..core import CPU, Bridge, as_tensor, backend_named
from ..core.frameworks.graph_module import GraphModule
from ..handwritten.matching import are_alike
from . import roles
from .replay import Replay, Unsupported
from .wiring import GraphTensor

_OTHER_SCORES = "our replay of the model's operations does not give the scores that the program got"


def _eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function for a program that has switched eager execution off."""

    @wraps(function)
    def in_eager_mode(*args: Any, **kwargs: Any) -> Any:
        with context.eager_mode():
            result = function(*args, **kwargs)
        if isinstance(result, tuple) and callable(result[-1]):  # It ends with a pullback.
            return (*result[:-1], _eagerly(result[-1]))
        return result

    return in_eager_mode


class _EagerBackend:
    """Acts as the back end for TensorFlow does, in such a program."""

    def __getattr__(self, name: str) -> Any:
        member = getattr(backend_named("tensorflow"), name)
        return _eagerly(member) if callable(member) else member


class Weight:
    """Holds one variable's value, as an eager tensor and as a parameter."""

    def __init__(self, value: np.ndarray, *, is_trainable: bool) -> None:
        self.is_trainable = is_trainable
        self.parameter = nn.Parameter(as_tensor(value), requires_grad=False)
        self.value = _eagerly(tf.constant)(value)

    def update(self, value: np.ndarray) -> None:
        self.parameter.copy_(as_tensor(value))
        self.value = _eagerly(tf.constant)(value)


@dataclass(slots=True)  # With slots, the model walker does not look inside.
class GraphFunction:
    """Computes the scores of any number of points, although the graph may take only one size.

    The replay's further inputs are `weights`, or `settings` that the program feeds, such as a rate
    of dropout. The graph's points lack the batch's axis if it `is_single`.
    """

    replay: Replay
    weights: dict[GraphTensor, Weight]
    settings: dict[GraphTensor, np.ndarray]
    is_single: bool
    expected: tuple[Tensor, Tensor] | None = None  # The program got these points and scores.
    is_tested: bool = False

    def scores(self, points: Tensor) -> Any:
        backend: Any = _EagerBackend()
        bridge = Bridge(_eagerly(self._of_any_batch), backend)
        if self.expected:
            known_points, known_scores = self.expected
            if not are_alike(bridge(known_points), known_scores):
                raise Unsupported(_OTHER_SCORES)
            self.expected = None
            self.is_tested = True
        return bridge(points)

    def _of_any_batch(self, points: Any) -> Any:
        if self.is_single:
            return tf.concat(list(map(self._of_batch, tf.unstack(points))), axis=0)
        rows = len(points)
        shape = self.replay.points.shape
        size = shape.as_list()[0] if shape.ndims else None
        if size in (None, rows):
            return self._of_batch(points)
        starts = range(0, rows, size)
        batches = [tf.gather(points, (start + np.arange(size)) % rows) for start in starts]
        return tf.concat(list(map(self._of_batch, batches)), axis=0)[:rows]

    def _of_batch(self, points: Any) -> Any:
        values = {tensor: weight.value for tensor, weight in self.weights.items()}
        values |= {tensor: tf.constant(value) for tensor, value in self.settings.items()}
        return self.replay(points, [values[tensor] for tensor in self.replay.further_inputs])


class TensorFlowGraph(GraphModule):
    """Gives the scores of a `GraphFunction`."""

    def __init__(self, function: GraphFunction) -> None:
        super().__init__()
        self._function = function
        replay = function.replay
        # These two tell it from another model with the same weights.
        self.operations = replay.digest()
        self.settings = repr([value.tolist() for value in function.settings.values()])
        variables = sorted(function.weights, key=lambda variable: variable.name)
        for number, variable in enumerate(variables):
            weight = function.weights[variable]
            register = self.register_parameter if weight.is_trainable else self.register_buffer
            register(f"variable_{number}", weight.parameter)
        if not variables:  # A frozen graph has its weights among its constants.
            digest = torch.tensor(list(bytes.fromhex(self.operations)), device=CPU)
            self.register_buffer("constants", digest.float())
        # The model walker has to find the program's functions, to restore what they change.
        self.functions = replay.python_functions()
        self._may_be_random = bool(self.functions) or any(map(roles.is_random, replay.operations))
        self.eval()

    def expect(self, points: Tensor, scores: Tensor) -> None:
        """Note a pass of the program, against which our first query will test the replay."""
        if not self._may_be_random and not self._function.is_tested:
            self._function.expected = points, scores

    def forget_expected(self) -> None:
        """Drop that pass, since the weights have changed."""
        self._function.expected = None

    def forward(self, points: Tensor) -> Any:
        return self._function.scores(points)
