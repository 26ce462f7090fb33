"""Defines an obstacle: a line of a model at which its gradient stops, or is replaced."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Obstacle:
    """What stops or bends the gradient, such as "no_grad" or "round", and where it is written."""

    kind: str
    file: str
    line: int

    @property
    def replaces_gradient(self) -> bool:
        """Whether the model gives a gradient of its own making here, instead of none."""
        return self.kind in ("custom backward", "gradient hook")
