"""Finds and opens the obstacles in a function of this framework."""

from ...errors import NoGradient
from ...obstacle import Obstacle
from ..backend import Array, FlatFunction, Pullback


def differentiate_through(
    function: FlatFunction, inputs: list[Array]
) -> tuple[list[Array], Pullback]:
    raise NoGradient("obstacles are not opened in this framework")


def locate(function: FlatFunction, inputs: list[Array]) -> list[Obstacle]:
    return []
