"""Reads the name, the site and the settings of the function that is a hand-written attack.

A library's attack has an object that states its settings. A hand-written one has only the variables
of its function, or of the script that it is a loop in. `Function` reads those once, when the attack
is found. `series` uses the named values to tell one evaluation from another, and `ball` looks for
eps among the numbers. A variable that changes while the attack runs is no setting.

A *measure* is something that we have observed of the attack, such as its step size, its number of
steps or its eps. A variable *states* a measure if it has that value.
"""

import math
from collections.abc import Iterable
from types import FrameType

import numpy as np
from torch import Tensor

from . import frame_variables
from .ball import HeldNumbers
from .frame_variables import Variable, number
from .observing.graphs import is_like
from .observing.query import Frames, Query, site_of

_UNITS = (1, 100, 255, 1000)  # A script may give eps in these fractions of the input range.
_SAME = 1e-3  # A variable states a measure if it is the same within this share.
_LARGEST_BOUND = 2**22  # A tensor with more values is no eps.


class Function:
    """Describes the function in a `frame`, as it was when it made the attack's `first` query.

    It is `inline` if it was given no batch. Its site is then its own line, and not its caller's.
    `arguments` are its scalar arguments, `fields` the scalars inside its arguments, such as
    `self.eps`, and `values` those fields and its other scalar variables.
    """

    def __init__(self, frame: FrameType, first: Query) -> None:
        self.frame = frame
        depth = first.depth_of(frame) or 0
        frames = first.frames[: depth + 1]
        # A patch or a flow field has fewer parameters than the inputs have features.
        has_input_leaf = any(is_like(leaf, first.points) for leaf in first.leaves)
        self.moves_features = has_input_leaf or not first.leaves
        variables = list(frame_variables.variables(frames, fields=True))
        given = frame_variables.given_to(frame, variables)
        self.inline = not any(map(_is_passed_array, given))
        site_depth = depth if self.inline else depth + 1
        self.site = site_of(first.frames, site_depth)
        self.name = _name_of(frame)
        self.arguments = frame_variables.scalars([passed for passed in given if not passed.part])
        self.fields = frame_variables.scalars([passed for passed in given if passed.part])
        others = [other for other in variables if other.frame is frame and not other.argument]
        self.values = frame_variables.scalars(others) | self.fields
        self._steady = {other: number(other.value) for other in others if not other.part}
        self._running: set[str] = set()
        self.numbers = _numbers_in(frames, variables, given)

    def stating(self, *measures: float) -> set[str]:
        """Return the names of the values that are one of these measures."""
        names = set()
        for name, value in self.values.items():
            if _states(number(value), measures, units=(1, 255)):
                names.add(name)
        return names - self._running

    def forget_running_values(self) -> None:
        """Stop treating as settings the variables that have changed while the attack ran."""
        for variable in self._changed():
            self._running.add(variable.name)
            del self._steady[variable]

    def is_reconfigured(self, *measures: float) -> bool:
        """Return whether a variable that stated one of these measures has changed."""
        return any(_states(self._steady[variable], measures) for variable in self._changed())

    def _changed(self) -> list[Variable]:
        steady = self._steady.items()
        return [variable for variable, value in steady if value and number(variable.now()) != value]


def _numbers_in(
    frames: Frames, variables: list[Variable], given: Iterable[Variable]
) -> HeldNumbers:
    """Return the numbers that may be eps: arguments, plain numbers, and constants in the code."""
    settings = [variable.value for variable in given]
    for variable in variables:
        # A number that the function has computed as an array is a measurement, and no setting.
        if type(variable.value) in (int, float) and _is_mentioned(variable, frames):
            settings.append(variable.value)
    for frame, _ in frames:
        settings += frame.f_code.co_consts
    return HeldNumbers(
        values=[value for value in map(number, settings) if value and 0 < value < math.inf],
        integers=frozenset(value for value in settings if type(value) is int),
        tensors=[
            variable.value.detach() for variable in variables if _may_be_bound(variable.value)
        ],
    )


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
    """Return whether the value is one of the measures, in one of these units."""
    if not value:
        return False
    products = (measure * unit for measure in measures for unit in units)
    return any(math.isclose(value, product, rel_tol=_SAME) for product in products)
