"""The function, or the stretch of a script, that an attack is: its name, site and settings."""

import math
from collections.abc import Iterable
from types import FrameType

import numpy as np
from torch import Tensor

from . import frame_variables
from .ball import Numbers
from .frame_variables import Variable, number
from .observing.graphs import is_like
from .observing.query import Frames, Query, site_of

_UNITS = (1, 100, 255, 1000)  # A script may give eps in these fractions of the input range.
_SAME = 1e-3
_LARGEST_BOUND = 2**22  # A tensor with more values is no eps.


class Function:
    """It is `inline` if it was given no batch. Then its site is its own line, not its caller's."""

    def __init__(self, frame: FrameType, first: Query) -> None:
        self.frame = frame
        depth = first.depth_of(frame) or 0
        frames = first.frames[: depth + 1]
        # A patch or a flow field has fewer parameters than the inputs have features.
        self.moves_features = not first.leaves or any(
            is_like(leaf, first.points) for leaf in first.leaves
        )
        variables = list(frame_variables.variables(frames, fields=True))
        given = frame_variables.given_to(frame, variables)
        self.inline = not any(map(_is_passed_array, given))
        self.site = site_of(first.frames, depth if self.inline else depth + 1)
        self.name = _name_of(frame)
        self.arguments = frame_variables.scalars([passed for passed in given if not passed.part])
        self.fields = frame_variables.scalars([passed for passed in given if passed.part])
        others = [other for other in variables if other.frame is frame and not other.argument]
        self.values = frame_variables.scalars(others) | self.fields
        self._steady = {other: number(other.value) for other in others if not other.part}
        self._running: set[str] = set()
        # A number that the function has computed as an array is a measurement, and no setting.
        settings = [variable.value for variable in given]
        settings += [
            other.value
            for other in variables
            if type(other.value) in (int, float) and _is_mentioned(other, frames)
        ]
        settings += [constant for running, _ in frames for constant in running.f_code.co_consts]
        self.numbers = Numbers(
            [value for value in map(number, settings) if value and 0 < value < math.inf],
            frozenset(value for value in settings if type(value) is int),
            [variable.value.detach() for variable in variables if _may_be_bound(variable.value)],
        )

    def stating(self, *measures: float) -> set[str]:
        """Return the names of the values that are one of these measures."""
        names = (
            name
            for name, value in self.values.items()
            if _states(number(value), measures, (1, 255))
        )
        return set(names) - self._running

    def forget_running_values(self) -> None:
        """What has changed while the attack ran is none of its settings."""
        for variable in self._changed():
            self._running.add(variable.name)
            del self._steady[variable]

    def is_reconfigured(self, *measures: float) -> bool:
        """Return whether a variable that stated one of these measures has changed."""
        return any(_states(self._steady[variable], measures) for variable in self._changed())

    def _changed(self) -> list[Variable]:
        steady = self._steady.items()
        return [variable for variable, value in steady if value and number(variable.now()) != value]


def _name_of(frame: FrameType) -> str:
    name = frame.f_code.co_name
    owner = frame_variables.instance_of(frame)
    if name in ("forward", "__call__", "perturb") and owner is not None:
        return type(owner).__name__
    return "inline loop" if name == "<module>" else name


def _is_passed_array(variable: Variable) -> bool:
    is_field = variable.part and "[" not in variable.name
    return issubclass(type(variable.value), Tensor | np.ndarray) and not is_field


def _is_mentioned(variable: Variable, frames: Frames) -> bool:
    """Return False for a field or a dictionary's entry that none of these functions names."""
    if not variable.part or "[" in variable.name:
        return True
    codes = (frame.f_code for frame, _ in frames)
    return any(variable.name in (*code.co_names, *code.co_consts) for code in codes)


def _may_be_bound(value: object) -> bool:
    """Return whether it may hold an eps for each channel, sample or feature."""
    if not issubclass(type(value), Tensor) or not isinstance(value, Tensor):
        return False
    is_fixed = value.is_floating_point() and not value.requires_grad
    return is_fixed and 1 < value.numel() <= _LARGEST_BOUND


def _states(value: float | None, measures: Iterable[float], units: Iterable[int] = _UNITS) -> bool:
    products = (measure * unit for measure in measures for unit in units)
    return bool(value) and any(
        math.isclose(value or 0, product, rel_tol=_SAME) for product in products
    )
