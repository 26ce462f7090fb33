"""Defines what we need to know of a framework other than PyTorch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from ..obstacle import Obstacle

Array = Any
"""An array of the framework, such as a `tf.Tensor` or a `jax.Array`."""

FlatFunction = Callable[[list[Array]], list[Array]]
"""It maps the arrays that take a gradient to the arrays of floats among a function's outputs."""

Pullback = Callable[[list[Array]], Sequence[Array | None]]
"""It maps a loss's gradient for each output to that for each input, or to None if there is none."""


class Backend(ABC):
    """One framework. `name` is that of its package, and `title` is what a message calls it."""

    name: str
    title: str
    compiles_each_size = False
    """Whether each new batch size takes as long as many passes."""

    @abstractmethod
    def is_array(self, value: object) -> bool:
        """Return whether this is one of the framework's arrays."""

    @abstractmethod
    def is_floating(self, array: Array) -> bool:
        """Return whether one of the framework's arrays holds floats."""

    @abstractmethod
    def array(self, values: Tensor) -> Array:
        """Return a copy of a tensor as an array of the framework. `as_tensor` is the way back."""

    @abstractmethod
    def differentiate(
        self, function: FlatFunction, inputs: list[Array]
    ) -> tuple[list[Array], Pullback]:
        """Call the function, and return its outputs with the framework's own backward pass.

        The pullback can be used more than once. Either may raise `NoGradient`.
        """

    @abstractmethod
    def differentiate_through_obstacles(
        self, function: FlatFunction, inputs: list[Array]
    ) -> tuple[list[Array], Pullback]:
        """Do as `differentiate` does, with a smooth gradient wherever the function has none.

        The outputs are followed by any tables that may hold the scores of a network inside it.
        """

    @abstractmethod
    def obstacles(self, function: FlatFunction, inputs: list[Array]) -> list[Obstacle]:
        """Return the lines between the inputs and the outputs at which the gradient stops."""

    @abstractmethod
    def isolate(self, undo: ExitStack, is_ours: Callable[[], bool]) -> None:
        """Shield the state that the model walker cannot see, until `undo` closes.

        `is_ours()` says whether the calling thread is making our queries.
        """
